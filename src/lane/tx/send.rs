//! From the queues to the wire: spend credits, and post chains.

use std::time::Instant;

use zerocopy::IntoBytes;

use super::queues::Request;
use crate::fabric::SendOp;
use crate::host::Tun;
use crate::lane::Lane;
use crate::lane::conn::Stage;
use crate::lane::message::Failure;
use crate::lane::ring::RemoteRing;
use crate::lane::tick::SHORTEST;
use crate::link::flight::Room;
use crate::link::wire::{HEADER_LEN, Kind};

/// A longer message does not fit one frame of a 1,500-byte underlay.
const LARGE: usize = 1400;

impl<T: Tun> Lane<T> {
    /// Posts as much as each connection may, of those that have been woken.
    pub(in crate::lane) fn send_ready(&mut self, now: Instant) {
        while let Some(index) = self.tx.next_ready() {
            if self.stage_chain(index, now) {
                self.tx.wake(index);
            }
            let conn = &mut self.conns[index];
            if conn.flight.checkpoint_is_due() {
                conn.touch(index, &mut self.touched);
            }
            conn.counters.queued_bytes.set(self.tx.backlog(index).bytes);
            conn.publish();
            if let Err(error) = self.shares[conn.share].port.post_sends() {
                self.fail(index, Failure::Call("post a send", error), now);
            }
        }
    }

    /// Stages a connection's messages. Returns whether it stopped only because the chain is full.
    fn stage_chain(&mut self, index: usize, now: Instant) -> bool {
        let conn = &mut self.conns[index];
        let port = &mut self.shares[conn.share].port;
        let requests = conn.remote_ring.as_ref().map_or(1, RemoteRing::requests);
        while self.tx.backlog(index).packets > 0 {
            let room = conn.flight.room();
            if conn.held || room == Room::None || !conn.credits.may_send(true) {
                break;
            }
            if !port.can_send(index, requests) {
                self.tx.defer(index);
                // The entries that a destroyed pair has left are freed without any completion.
                if port.in_flight(index) == 0 {
                    self.next_tick = self.next_tick.min(now + SHORTEST);
                }
                break;
            }
            if !port.can_stage(requests) {
                return true;
            }
            let request = Request {
                sparse_only: room == Room::SparseOnly,
                may_be_shared: conn.credits.may_send(false),
                idle: port.in_flight(index) == 0,
                round_trip: conn.flight.round_trip(),
            };
            let Some(mut message) = self.tx.dequeue(index, request, now) else { break };
            let written = conn.remote_ring.as_ref().and_then(|ring| ring.kind_for(&message));
            self.counters.sent(&conn.peer_counters, message.load, written.is_some());
            conn.counters.large_sends.add((message.len > LARGE).into());
            conn.flight.message_sent(message.len);
            conn.spoke(now);

            if message.shared {
                conn.credits.spend_without_grant();
            } else {
                let header = conn.next_header(written.unwrap_or(Kind::Data), now);
                message.buffer.bytes_mut()[..HEADER_LEN].copy_from_slice(header.as_bytes());
            }
            let pool = self.tx.pool_mut();
            if let Some(ring) = conn.remote_ring.as_mut().filter(|_| written.is_some()) {
                ring.stage(port, index, pool, message, &self.counters);
            } else {
                let (range, packets) = (0..message.len, message.load.packets);
                let inline =
                    port.stage_send(index, pool, message.buffer, range, SendOp::Send, packets);
                self.counters.posted(inline);
            }
            if conn.receipts.is_none() && conn.flight.take_checkpoint(now) {
                port.report_last_send(index);
            }
        }
        false
    }

    /// Takes the news that a connection's oldest `count` checkpoints have arrived.
    pub(in crate::lane) fn confirm_checkpoints(
        &mut self,
        index: usize,
        count: usize,
        now: Instant,
    ) {
        let conn = &mut self.conns[index];
        if count > 0 && conn.stage == Stage::Up {
            conn.flight.confirm(count, now);
            let peer = conn.peer;
            self.release_held(peer, now);
        }
    }

    /// Sends the messages without packets that the touched connections owe.
    pub(in crate::lane) fn send_notes(&mut self, now: Instant) {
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
        if !(matches!(conn.stage, Stage::Confirming | Stage::Up) && conn.credits.may_send(true)) {
            return Ok(());
        }
        if !port.can_send_control(index) {
            // Others have filled the completion queue, and no completion of this one will follow.
            if port.in_flight(index) == 0 {
                self.next_tick = self.next_tick.min(now + SHORTEST);
            }
            return Ok(());
        }
        let (confirm, offer);
        let (kind, body) = if let Some(due) = conn.confirm.take() {
            confirm = due;
            (Kind::Confirm, confirm.as_bytes())
        } else if let Some(ring) = conn.local_ring.as_mut().filter(|ring| !ring.offered) {
            offer = ring.offer();
            (Kind::Ring, offer.as_bytes())
        } else if conn.credit_message_is_due() {
            conn.surplus.credit_message_sent();
            (Kind::Credit, &[][..])
        } else {
            return Ok(());
        };
        let header = conn.next_header(kind, now);
        conn.spoke(now);
        self.counters.posted(port.send_control(index, [header.as_bytes(), body])?);
        if conn.receipts.is_none() && conn.flight.take_checkpoint(now) {
            port.report_last_send(index);
        }
        Ok(())
    }
}
