//! The control thread's record of one connection, and how a connection fails and closes.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use super::{Node, random};
use crate::config::Key;
use crate::fabric::{Cause, Destroyed, Path};
use crate::lane::counters::ConnCounters;
use crate::lane::message::{Command, ConnKey, DeviceKey, Failure};
use crate::link::dial::Route;
use crate::link::handshake::{Initiator, Proved, Responder};

pub(super) enum Step {
    /// Our call: the fabric is finding a path.
    Resolving,
    /// Our call: the lane is posting receives, or the request is on its way.
    Calling(Initiator),
    /// Our call: the peer is proved, and has yet to answer our confirmation.
    Confirming(Proved),
    /// The peer's call, not yet proved.
    Answering(Box<Responder>),
    Up {
        key: Option<Key>,
        stalled: bool,
    },
    /// The lane has been told to give the queue pair back.
    Closing,
}

pub(super) struct Conn {
    /// The peer's index, until it is closing.
    pub peer: usize,
    pub number: usize,
    pub lane: usize,
    pub remote: SocketAddr,
    /// Set from when it has a queue pair.
    pub path: Option<Path>,
    /// The route that we called on. None for the peer's call.
    pub route: Option<Route>,
    pub step: Step,
    /// When it began, or came up.
    pub since: Instant,
    pub counters: Arc<ConnCounters>,
    pub ring_bytes: usize,
}

impl Conn {
    pub fn is_stalled(&self) -> bool {
        matches!(self.step, Step::Up { stalled: true, .. })
    }

    pub fn is_on(&self, key: ConnKey, device: DeviceKey) -> bool {
        self.path.as_ref().is_some_and(|path| DeviceKey(key.0, path.device.id) == device)
    }

    /// Small messages that pass and large ones that do not are the mark of an MTU black hole.
    fn mtu_hint(&self) -> &'static str {
        if self.counters.large_sends.get() == 0 {
            return "";
        }
        "; if only large packets fail, check that the underlay's MTU is the same from end to end"
    }
}

impl Node {
    /// The connection, unless it is unknown or closing: events about those come too late.
    pub(super) fn open_conn(&mut self, key: ConnKey) -> Option<&mut Conn> {
        self.conns.get_mut(&key).filter(|conn| !matches!(conn.step, Step::Closing))
    }

    pub(super) fn set_stalled(&mut self, key: ConnKey, is_stalled: bool, now: Instant) {
        let Some(conn) = self.open_conn(key) else { return };
        let Step::Up { stalled, .. } = &mut conn.step else { return };
        *stalled = is_stalled;
        let (index, number, hint) = (conn.peer, conn.number, conn.mtu_hint());
        if is_stalled {
            self.peers[index].slots[number].dialer.hurry(now);
            self.record(key, &format!("stalled{hint}"), now);
        }
        self.schedule(index, now);
    }

    pub(super) fn lane_failed(&mut self, key: ConnKey, failure: &Failure, now: Instant) {
        let Some(conn) = self.open_conn(key) else { return };
        match failure {
            Failure::Silent(_) => {
                let reason = format!("{failure}{}", conn.mtu_hint());
                self.fail(key, &reason, now);
            }
            Failure::Completion(reason) => {
                let lost_in_transit = *reason == Cause::Unacknowledged;
                let reason =
                    format!("{reason}{}", if lost_in_transit { conn.mtu_hint() } else { "" });
                self.broke(key, &reason, now);
            }
            _ => self.fail(key, &failure.to_string(), now),
        }
    }

    /// The connection ended from outside. That is no error if the peer is replacing it.
    pub(super) fn broke(&mut self, key: ConnKey, reason: &str, now: Instant) {
        let Some(&mut Conn { peer, number, .. }) = self.open_conn(key) else { return };
        let conn = &self.conns[&key];
        let slot = &self.peers[peer].slots[number];
        let rival = |other: &ConnKey| {
            *other != key
                && matches!(self.conns[other].step, Step::Confirming(_) | Step::Answering(_))
        };
        let superseded = match conn.step {
            Step::Answering(_) => slot.current.is_some() || slot.pending.len() > 1,
            Step::Up { .. } | Step::Confirming(_) => slot.pending.iter().any(rival),
            _ => false,
        };
        if !superseded {
            self.record(key, reason, now);
        }
        self.give_up(key, now);
    }

    pub(super) fn fail(&mut self, key: ConnKey, reason: &str, now: Instant) {
        self.record(key, reason, now);
        self.give_up(key, now);
    }

    fn record(&mut self, key: ConnKey, reason: &str, now: Instant) {
        let conn = &self.conns[&key];
        let peer = &mut self.peers[conn.peer];
        // The port of a caller changes with every call, and would make each error news.
        let text = match conn.route {
            Some(_) => format!("{} to {}: {reason}", key.0.name(), conn.remote),
            None => format!("{} from {}: {reason}", key.0.name(), conn.remote.ip()),
        };
        peer.journal.record(&peer.config.name, text, now);
    }

    /// Closes a connection that did not work out, so that the next call waits its turn.
    pub(super) fn give_up(&mut self, key: ConnKey, now: Instant) {
        let [jitter] = random(&mut self.entropy);
        let conn = &self.conns[&key];
        let peer = &mut self.peers[conn.peer];
        match (&conn.step, conn.route) {
            (Step::Up { .. }, _) => {
                peer.slots[conn.number].dialer.connection_lost(now - conn.since, now)
            }
            (_, Some(route)) => {
                peer.slots[conn.number].dialer.call_failed(route, jitter, now);
                peer.pass_over(route, conn.remote.ip());
            }
            (_, None) => {}
        }
        self.close(key, now);
    }

    /// Starts to close an open connection. Without a queue pair, that is all there is to it.
    pub(super) fn close(&mut self, key: ConnKey, now: Instant) {
        let conn = self.conns.get_mut(&key).expect("the connection is open");
        let slot = &mut self.peers[conn.peer].slots[conn.number];
        slot.pending.retain(|&pending| pending != key);
        slot.current.take_if(|current| *current == key);
        match (std::mem::replace(&mut conn.step, Step::Closing), conn.route) {
            (Step::Answering(_), _) => self.unproved -= 1,
            (Step::Up { .. }, _) | (_, None) => {}
            (_, Some(route)) => slot.dialer.call_ended(route, now),
        }
        let (peer, lane) = (conn.peer, conn.lane);
        if conn.path.is_some() {
            self.tell(lane, Command::Detach { conn: key });
        } else {
            self.conns.remove(&key);
            self.fabrics.get(key.0).close(key.1);
        }
        self.schedule(peer, now);
    }

    pub(super) fn open_conns(&self, matching: impl Fn((ConnKey, &Conn)) -> bool) -> Vec<ConnKey> {
        let open = self.conns.iter().filter(|(_, conn)| !matches!(conn.step, Step::Closing));
        open.filter(|&(&key, conn)| matching((key, conn))).map(|(&key, _)| key).collect()
    }

    pub(super) fn close_where(
        &mut self,
        matching: impl Fn((ConnKey, &Conn)) -> bool,
        now: Instant,
    ) {
        self.open_conns(matching).into_iter().for_each(|key| self.close(key, now));
    }

    /// The queue pair is destroyed: close the id, and let the lane have its buffers back.
    pub(super) fn finish_closing(&mut self, key: ConnKey, proof: Option<Destroyed>) {
        let conn = self.conns.remove(&key).expect("only a closing connection is detached");
        self.fabrics.get(key.0).close(key.1);
        self.tell(conn.lane, Command::Reclaim { conn: key, proof });
        let path = conn.path.expect("it had a queue pair");
        self.leave_port(DeviceKey(key.0, path.device.id), conn.lane);
    }
}
