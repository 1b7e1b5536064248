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
use crate::link::timers::HANDOVER;
use crate::link::wire::MAX_CONNECTIONS;
use crate::routing::PeerId;

impl Connections {
    /// Picks the connections that carry a peer's traffic, after one came, went or stalled.
    pub fn choose_active(&mut self, id: PeerId, tx: &mut TxQueues, now: Instant) {
        let peer = &mut self.peers[id];
        let all_stalled = peer.conns.iter().all(|&conn| self.conns[conn].stalled);
        let usable = peer.conns.iter().filter(|&&conn| all_stalled || !self.conns[conn].stalled);
        let active = usable.map(|&index| Active { index, number: self.conns[index].number });
        let before = std::mem::replace(&mut peer.active, active.take(MAX_CONNECTIONS).collect());

        if peer.active.iter().any(|active| !before.contains(active)) {
            peer.held_until = Some(now + HANDOVER);
            for active in peer.active.clone() {
                if before.contains(&active) {
                    self.service(active.index).flight.flush();
                } else {
                    self.conns[active.index].held = true;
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
            let peer = conn.peer;
            self.release_held(peer, tx, now);
        }
    }

    /// Lets a peer's held connections start, if the others have delivered or the time is up.
    pub fn release_held(&mut self, id: PeerId, tx: &mut TxQueues, now: Instant) {
        let peer = &mut self.peers[id];
        let Some(deadline) = peer.held_until else { return };
        let mut conns = peer.active.iter().map(|active| &self.conns[active.index]);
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
