//! Moving flows between a peer's connections without reordering them.
//!
//! A flow moves only off a connection that has ended or stalled, or onto one that is new or has
//! recovered. In the second case its earlier packets are still on their way, so the new connection
//! is held back until the others have delivered all that they had sent.

use std::time::Instant;

use super::conn::{ConnIndex, Use};
use super::connections::Connections;
use super::deadlines::Timer;
use super::peer::Active;
use super::tx::TxQueues;
use crate::link::peer::Role;
use crate::link::timers::HANDOVER;
use crate::routing::PeerId;

impl Connections {
    /// Picks the connections that carry a peer's traffic, after one went, stalled or changed its role.
    pub fn choose_active(&mut self, id: PeerId, tx: &mut TxQueues, now: Instant) {
        let peer = &mut self.peers[id];
        let is_current =
            |&&index: &&ConnIndex| matches!(self.conns[index].role, Role::Current { .. });
        let current = peer.conns.iter().filter(is_current);
        let all_stalled = current.clone().all(|&index| self.conns[index].stalled);
        let usable = current.filter(|&&index| all_stalled || !self.conns[index].stalled);
        let active = usable.map(|&index| Active { index, number: self.conns[index].number });
        let before = std::mem::replace(&mut peer.active, active.collect());

        let new =
            Vec::from_iter(peer.active.iter().filter(|it| !before.contains(it)).map(|it| it.index));
        if !new.is_empty() {
            peer.held_until = Some(now + HANDOVER);
            for index in peer.conns.clone() {
                if new.contains(&index) {
                    self.conns[index].held = true;
                } else {
                    self.service(index).flight.flush();
                }
            }
        }
        for Active { index: from, .. } in before {
            tx.move_flows(from, |flow| self.peers[id].conn_for(flow).unwrap_or(from));
        }
        self.release_held(id, tx, now);
    }

    /// Takes the news that a connection's oldest `count` checkpoints have arrived.
    pub fn confirm_checkpoints(
        &mut self,
        index: ConnIndex,
        count: usize,
        tx: &mut TxQueues,
        now: Instant,
    ) {
        let conn = &mut self.conns[index];
        if count > 0 && conn.usage == Use::Packets {
            conn.flight.confirm(count, now);
            conn.counters.latest_round_trip.set(conn.flight.latest_round_trip());
            conn.counters.round_trips.add(1);
            let peer = conn.peer;
            self.release_held(peer, tx, now);
        }
    }

    /// Lets a peer's held connections start, if the others have delivered or the time is up.
    pub fn release_held(&mut self, id: PeerId, tx: &mut TxQueues, now: Instant) {
        let peer = &mut self.peers[id];
        let Some(deadline) = peer.held_until else { return };
        let mut conns = peer.conns.iter().map(|&index| &self.conns[index]);
        if now < deadline && !conns.all(|conn| conn.stalled || conn.flight.is_flushed()) {
            return self.deadlines.set(Timer::Peer(id), deadline);
        }
        peer.held_until = None;
        for &conn in &peer.conns {
            self.conns[conn].held = false;
            tx.wake(conn);
        }
    }
}
