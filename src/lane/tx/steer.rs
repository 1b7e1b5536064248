//! Moving flows between a peer's connections without reordering them.
//!
//! A flow moves only off a connection that has ended or stalled, or onto one that is new or has
//! recovered. In the second case its earlier packets are still on their way, so the newcomer is
//! held until the others have delivered all that they had sent.

use std::time::Instant;

use crate::host::Tun;
use crate::lane::Lane;
use crate::lane::peer::Active;
use crate::link::timers::HANDOVER;
use crate::link::wire::MAX_CONNECTIONS;

impl<T: Tun> Lane<T> {
    /// Picks the connections that carry a peer's traffic, after one came, went or stalled.
    pub(in crate::lane) fn choose_active(&mut self, index: usize, now: Instant) {
        let peer = &mut self.peers[index];
        let all_stalled = peer.conns.iter().all(|&conn| self.conns[conn].stalled);
        let usable = peer.conns.iter().filter(|&&conn| all_stalled || !self.conns[conn].stalled);
        let active = usable.map(|&index| Active { index, number: self.conns[index].number });
        let before = std::mem::replace(&mut peer.active, active.take(MAX_CONNECTIONS).collect());

        if peer.active.iter().any(|active| !before.contains(active)) {
            for active in &peer.active {
                let conn = &mut self.conns[active.index];
                if before.contains(active) {
                    conn.flight.flush();
                    conn.touch(active.index, &mut self.touched);
                } else {
                    conn.held = true;
                }
            }
            peer.held_until = Some(now + HANDOVER);
            self.next_tick = self.next_tick.min(now + HANDOVER);
        }
        for Active { index: from, .. } in before {
            self.tx.move_flows(from, |flow| peer.conn_for(flow).unwrap_or(from));
        }
        self.release_held(index, now);
    }

    /// Lets a peer's held connections start, if the others have delivered or the time is up.
    pub(in crate::lane) fn release_held(&mut self, index: usize, now: Instant) {
        let peer = &mut self.peers[index];
        let Some(deadline) = peer.held_until else { return };
        let mut conns = peer.active.iter().map(|active| &self.conns[active.index]);
        if now >= deadline || conns.all(|conn| conn.stalled || conn.flight.is_flushed()) {
            peer.held_until = None;
            for &conn in &peer.conns {
                self.conns[conn].held = false;
                self.tx.wake(conn);
            }
        }
    }
}
