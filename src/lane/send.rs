//! From a peer's queue to the wire: spend credits, and post chains.

use std::time::Instant;

use zerocopy::IntoBytes;

use super::Lane;
use super::conn::Stage;
use super::message::Failure;
use crate::fabric::SendOp;
use crate::host::Tun;
use crate::link::wire::{HEADER_LEN, Kind};

/// A longer message does not fit one frame of a 1,500-byte underlay.
const LARGE: usize = 1400;

impl<T: Tun> Lane<T> {
    pub(super) fn drain_ready(&mut self, now: Instant) {
        while let Some(peer) = self.peers.next_ready() {
            self.drain(peer, now);
        }
    }

    /// Posts as much of a peer's queue as credits and send queues allow.
    pub(super) fn drain(&mut self, peer: usize, now: Instant) {
        let mut choice = 0;
        while let Some(&index) = self.peers[peer].active.get(choice) {
            let more = self.stage_chain(peer, choice, now);
            if let Err(error) = self.shares[self.conns[index].share].port.post_sends() {
                self.fail(index, Failure::Call("post a send", error), now);
            } else if !more {
                choice += 1;
            }
        }
        self.peers.recount(peer);
    }

    /// The sends that the devices have not yet reported as finished.
    pub(super) fn in_flight(&self) -> usize {
        self.shares.iter().map(|(_, share)| share.port.all_in_flight()).sum()
    }

    /// Stages the messages for one of a peer's connections. Returns whether the chain got full.
    fn stage_chain(&mut self, peer: usize, choice: usize, now: Instant) -> bool {
        // Nothing takes a posted buffer back before the device gives up on a dead host. So the last
        // quarter of the pool goes out one to a connection, and a lost rack cannot take it all.
        let mut plenty = (self.tx.total() * 3 / 4).saturating_sub(self.in_flight());
        let peer = &mut self.peers[peer];
        let (index, choices) = (peer.active[choice], peer.active.len());
        let conn = &mut self.conns[index];
        let port = &mut self.shares[conn.share].port;
        // A connection may have gone since a message chose, hence the remainder.
        while let Some(at) =
            peer.queue.iter().position(|m| choices == 1 || m.choice % choices == choice)
        {
            let next = &peer.queue[at];
            let writes = conn.remote_ring.as_ref().and_then(|ring| ring.requests_for(next));
            let requests = writes.unwrap_or(1);
            if !conn.credits.may_send(!next.broadcast) || (plenty == 0 && port.in_flight(index) > 0)
            {
                break;
            }
            if !port.can_send(index, requests) {
                // If other connections have filled the completion queue, no completion of this
                // one need follow.
                self.next_tick = self.next_tick.min(now + super::tick::SHORTEST);
                break;
            }
            if !port.can_stage(requests) {
                return true;
            }
            plenty = plenty.saturating_sub(requests);
            let mut message = peer.queue.remove(at).expect("it was just found");
            self.counters.sent(&peer.counters, message.load, writes.is_some());
            conn.counters.large_sends.add((message.len > LARGE).into());
            conn.spoke(now);
            if let Some(ring) = conn.remote_ring.as_mut().filter(|_| writes.is_some()) {
                ring.stage(port, index, message, &mut conn.credits, &self.counters);
                continue;
            }
            if message.broadcast {
                conn.credits.spend_without_grant();
            } else {
                let header = conn.credits.spend(Kind::Data);
                message.buffer.bytes_mut()[..HEADER_LEN].copy_from_slice(header.as_bytes());
            }
            let packets = message.load.packets;
            self.counters.posted(port.stage_send(
                index,
                message.buffer,
                0..message.len,
                SendOp::Send,
                packets,
            ));
        }
        conn.publish();
        false
    }

    /// Sends the messages without packets that the touched connections owe.
    pub(super) fn send_notes(&mut self, now: Instant) {
        while let Some(index) = self.touched.pop() {
            self.conns[index].touched = false;
            if let Err(error) = self.send_note(index, now) {
                self.fail(index, Failure::Call("post a send", error), now);
            }
            self.conns[index].publish();
        }
    }

    /// Sends at most one. Its completion touches the connection again.
    fn send_note(&mut self, index: usize, now: Instant) -> std::io::Result<()> {
        let conn = &mut self.conns[index];
        let port = &mut self.shares[conn.share].port;
        if !(matches!(conn.stage, Stage::Confirming | Stage::Up)
            && conn.credits.may_send(true)
            && port.can_send_note(index))
        {
            return Ok(());
        }
        let (confirm, offer);
        let (kind, body) = if let Some(due) = conn.confirm.take() {
            confirm = due;
            (Kind::Confirm, confirm.as_bytes())
        } else if let Some(ring) = conn.local_ring.as_mut().filter(|ring| !ring.offered) {
            offer = ring.offer();
            (Kind::Ring, offer.as_bytes())
        } else if conn.keepalive_due || conn.credits.grant_is_due() {
            (Kind::Credit, &[][..])
        } else {
            return Ok(());
        };
        let header = conn.credits.spend(kind);
        conn.spoke(now);
        self.counters.posted(port.send_note(index, [header.as_bytes(), body])?);
        Ok(())
    }
}
