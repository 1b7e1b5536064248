//! Connecting a member when a packet needs it, and parting from it when none has for a while.
//!
//! Parting loses no packet. Each side stops putting packets on a connection, and says goodbye behind
//! the last one. Each goodbye is answered, and a connection is closed only on an answer. Packets that
//! come meanwhile wait for the next connection.

use std::time::Instant;

use super::{Connector, Context};
use crate::daemon::node::peer::Peer;
use crate::lane::message::{Command, ConnKey};
use crate::link::control::Record;
use crate::link::handshake::Features;
use crate::link::timers::{GRACE, PARTING};
use crate::routing::PeerId;

/// A connected member's traffic is looked at this many times in one `idle-timeout`.
const IDLE_CHECKS: u32 = 4;

impl Connector {
    /// A lane has a packet for a member to which it has no connection.
    pub fn wanted(&mut self, cx: &mut Context, id: PeerId) {
        let Some(peer) = cx.peers.get_mut(id) else { return };
        let is_unconnected = peer.conns().is_empty();
        if let Some(member) = &mut peer.member {
            member.wanted_until = Some(cx.now + GRACE);
            if is_unconnected {
                peer.forget_failures(cx.now);
            }
            cx.peers.poll_soon(id, cx.now);
        }
    }

    /// Whether its connections are closing by agreement.
    pub(super) fn is_parting(&self, peer: &Peer) -> bool {
        peer.current().any(|key| self.conns[&key].parting_since.is_some())
    }

    /// Does what is due for a member, and returns when to look again.
    pub(super) fn poll_member(&mut self, cx: &mut Context, id: PeerId) -> Option<Instant> {
        let (peer, now) = (&mut cx.peers[id], cx.now);
        let works = peer.current().any(|key| !self.conns[&key].stalled);
        let member = peer.member.as_mut()?;
        member.wanted_until.take_if(|until| now >= *until);
        let wanted_until = member.wanted_until;
        let moved = member.next_endpoints.take_if(|_| !works);
        if moved.is_some() || !member.is_alive && !works {
            peer.conns().into_iter().for_each(|key| self.close(cx, key));
        }
        if let Some(endpoints) = moved {
            cx.peers.move_peer(id, endpoints, now);
        }

        wanted_until.into_iter().chain(self.check_idle(cx, id)).min()
    }

    /// Closes the connections whose goodbyes are overdue, and returns when the next one is.
    pub(super) fn poll_parting(&mut self, cx: &mut Context, id: PeerId) -> Option<Instant> {
        let end = |this: &Self, key| Some(this.conns.get(&key)?.parting_since? + PARTING);
        for key in cx.peers[id].conns() {
            if end(self, key).is_some_and(|end| cx.now >= end) {
                self.close(cx, key);
            }
        }
        let peer = &mut cx.peers[id];
        peer.renewing_until.take_if(|until| cx.now >= *until);
        peer.current().filter_map(|key| end(self, key)).chain(peer.renewing_until).min()
    }

    /// Parts from a member that has been idle for long enough, or returns when to check again.
    fn check_idle(&mut self, cx: &mut Context, id: PeerId) -> Option<Instant> {
        let (peer, timeout) = (&mut cx.peers[id], cx.config.cluster.as_ref()?.idle_timeout?);
        let may_part = peer.current().next().is_some()
            && peer.known?.1.features.contains(Features::IDLE)
            && !self.is_parting(peer);
        let packets = peer.counters.iter().map(|it| it.activity()).sum();
        let quiet = &mut peer.member.as_mut()?.quiet;
        quiet.take_if(|(_, before)| !may_part || *before != packets);
        if !may_part {
            return None;
        }
        let end = quiet.get_or_insert((cx.now, packets)).0 + timeout;
        if cx.now < end {
            return Some(end.min(cx.now + timeout / IDLE_CHECKS));
        }
        self.part(cx, id);
        None
    }

    /// Says goodbye on each of the peer's current connections, and closes its others.
    pub(super) fn part(&mut self, cx: &mut Context, id: PeerId) {
        cx.peers[id].renewing_until = cx.peers[id].member.is_none().then_some(cx.now + GRACE);
        let pending = cx.peers[id].slots.iter().flat_map(|slot| slot.pending.clone());
        let others = pending.chain(cx.peers[id].draining().map(|(key, _)| key));
        Vec::from_iter(others).into_iter().for_each(|key| self.close(cx, key));
        for key in cx.peers[id].current() {
            let conn = self.conns.get_mut(&key).expect("a current connection is open");
            if conn.parting_since.is_none() {
                conn.parting_since = Some(cx.now);
                self.tell_lane(cx, key, Command::Part(key));
                self.conns[&key].send_record(cx.lanes, key, &Record::Goodbye);
            }
        }
        cx.peers.poll_soon(id, cx.now);
    }

    pub(super) fn goodbye_received(&mut self, cx: &mut Context, key: ConnKey, id: PeerId) {
        let has_answered =
            |conn: &mut super::Conn| std::mem::replace(&mut conn.has_answered_goodbye, true);
        if self.conns.get_mut(&key).map(has_answered) == Some(false) {
            self.part(cx, id);
            // Parting closes a connection that was only draining.
            if let Some(conn) = self.conns.get(&key) {
                conn.send_record(cx.lanes, key, &Record::GoodbyeHeard);
            }
        }
    }

    pub(super) fn goodbye_answered(&mut self, cx: &mut Context, key: ConnKey) {
        if self.conns.get(&key).is_some_and(|conn| conn.parting_since.is_some()) {
            self.close(cx, key);
        }
    }
}
