//! A lane's connections and peers, and the changes of their state.

use std::time::Instant;

use rustc_hash::FxHashMap;
use slotmap::{SecondaryMap, SlotMap};

use super::conn::{Conn, ConnIndex, Session, Use};
use super::deadlines::{Deadlines, Timer};
use super::message::{Event, Failure};
use super::peer::Peer;
use super::tx::TxQueues;
use crate::link::control;
use crate::link::handshake::Terms;
use crate::link::peer::{ConnKey, Role};
use crate::link::timers::{Timeouts, Timers};
use crate::link::wire::Kind;
use crate::mailbox::Sender;
use crate::routing::PeerId;

pub(super) struct Connections {
    pub conns: SlotMap<ConnIndex, Conn>,
    by_key: FxHashMap<ConnKey, ConnIndex>,
    pub peers: SecondaryMap<PeerId, Peer>,
    /// The connections that may have receives to post or a control message to send in this turn.
    pub needs_service: Vec<ConnIndex>,
    /// The closed connections whose devices still hold work, and until when each is waited for.
    pub flushing: Vec<(ConnIndex, Instant)>,
    pub deadlines: Deadlines,
    pub events: Sender<Event>,
}

impl Connections {
    pub fn new(events: Sender<Event>, now: Instant) -> Self {
        let (conns, by_key, peers, needs_service, flushing) = Default::default();
        Self {
            conns,
            by_key,
            peers,
            needs_service,
            flushing,
            deadlines: Deadlines::new(now),
            events,
        }
    }

    pub fn insert(&mut self, conn: Conn) -> ConnIndex {
        let (key, index) = (conn.key, self.conns.insert(conn));
        self.by_key.insert(key, index);
        self.needs_service.reserve(self.conns.len());
        index
    }

    pub fn remove(&mut self, key: ConnKey) -> Conn {
        let index = self.by_key.remove(&key).expect("a connection is reclaimed once");
        self.needs_service.retain(|&other| other != index);
        self.conns.remove(index).expect("both maps have the same connections")
    }

    pub fn index(&self, key: ConnKey) -> ConnIndex {
        self.by_key[&key]
    }

    /// Puts a connection on the list [`Self::needs_service`].
    pub fn service(&mut self, index: ConnIndex) -> &mut Conn {
        let conn = &mut self.conns[index];
        if !std::mem::replace(&mut conn.needs_service, true) {
            self.needs_service.push(index);
        }
        conn
    }

    /// Queues a message without packets. A peer that gives no credit cannot make announcements
    /// pile up, since each replaces the last.
    pub fn send(&mut self, key: ConnKey, kind: Kind, body: Vec<u8>) {
        let outbox = &mut self.service(self.index(key)).outbox;
        if kind == Kind::Control {
            outbox.retain(|old| !(old.0 == kind && control::is_outdated(&old.1, &body)));
        }
        outbox.push_back((kind, body));
    }

    /// Takes a proved peer's terms. Returns whether the connection is ready for [`Self::start`].
    pub fn activate(
        &mut self,
        index: ConnIndex,
        terms: Terms,
        timeouts: Option<Timeouts>,
        now: Instant,
    ) -> bool {
        let conn = self.service(index);
        conn.credits.open(terms.credits);
        conn.session = Some(Session { terms, timers: Timers::new(timeouts, terms.keepalive, now) });
        conn.usage == Use::ControlOnly && conn.has_heard
    }

    /// Notes a valid message from the peer. Returns whether the connection has become ready for
    /// [`Self::start`].
    pub fn heard(&mut self, index: ConnIndex, tx: &mut TxQueues, now: Instant) -> bool {
        let conn = &mut self.conns[index];
        conn.has_heard = true;
        let Some(session) = &mut conn.session else { return false };
        session.timers.message_received(now);
        if conn.usage == Use::ControlOnly {
            self.events.send(Event::Heard(conn.key));
            return true;
        }
        if std::mem::take(&mut conn.stalled) {
            self.events.send(Event::Resumed(conn.key));
            let peer = conn.peer;
            self.deadlines.set(Timer::Conn(index), now);
            self.choose_active(peer, tx, now);
        }
        false
    }

    /// Readies a connection for packets. It gets them once its role is that of a current one.
    pub fn start(&mut self, index: ConnIndex, tx: &mut TxQueues, now: Instant) {
        let conn = &mut self.conns[index];
        conn.usage = Use::Packets;
        tx.open(index, conn.peer_counters.clone());
        self.deadlines.set(Timer::Conn(index), now);
    }

    pub fn set_roles(
        &mut self,
        id: PeerId,
        roles: &[(ConnKey, Role)],
        tx: &mut TxQueues,
        now: Instant,
    ) {
        for &(key, role) in roles {
            let (index, peer) = (self.by_key[&key], &mut self.peers[id]);
            let conn = &mut self.conns[index];
            let Some(session) = conn.session.as_ref().filter(|_| conn.usage == Use::Packets) else {
                continue;
            };
            if !std::mem::replace(&mut conn.role, role).is_established() {
                peer.conns.push(index);
                peer.mtu = session.terms.mtu;
                peer.offloads = session.terms.offloads;
            }
            tx.wake(index);
        }
        self.choose_active(id, tx, now);
    }

    /// Moves a connection's traffic to the peer's others, until it is heard from again.
    pub fn stall(&mut self, index: ConnIndex, tx: &mut TxQueues, now: Instant) {
        let conn = &mut self.conns[index];
        if conn.usage == Use::Packets && !std::mem::replace(&mut conn.stalled, true) {
            self.events.send(Event::Stalled(conn.key));
            let peer = conn.peer;
            self.choose_active(peer, tx, now);
        }
    }

    /// Stops using a connection, and tells the control thread why.
    pub fn fail(&mut self, index: ConnIndex, failure: Failure, tx: &mut TxQueues, now: Instant) {
        if self.conns[index].usage != Use::Closed {
            self.close(index, tx, now);
            self.events.send(Event::Failed(self.conns[index].key, failure));
        }
    }

    pub fn close(&mut self, index: ConnIndex, tx: &mut TxQueues, now: Instant) {
        let conn = &mut self.conns[index];
        if std::mem::replace(&mut conn.usage, Use::Closed) != Use::Packets {
            return;
        }
        if conn.shares_allowance {
            self.deadlines.set_soon(Timer::Device(conn.device), now);
        }
        let id = conn.peer;
        self.peers[id].conns.retain(|&other| other != index);
        self.choose_active(id, tx, now);
        // Packets that no other connection took over are dropped. They were cut to fit this
        // connection's terms, and the next one may have others.
        tx.close(index);
    }
}
