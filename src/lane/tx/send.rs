//! From the queues to the wire: spend credits, and post chains.

use std::io;
use std::time::Instant;

use zerocopy::IntoBytes;

use super::TxQueues;
use super::queues::Request;
use crate::fabric::{DeviceQueues, SendOp};
use crate::host::Tun;
use crate::lane::Lane;
use crate::lane::conn::{Conn, ConnIndex, Use};
use crate::lane::counters::LaneCounters;
use crate::lane::deadlines::Timer;
use crate::lane::message::Failure;
use crate::lane::ring::RemoteRing;
use crate::link::flight::Room;
use crate::link::seal::TAG_LEN;
use crate::link::wire::{HEADER_LEN, Kind};

/// A longer message does not fit one frame of a 1,500-byte underlay.
const LARGE: usize = 1400;

/// Why a connection sends no more for now.
#[derive(PartialEq, Eq)]
enum Stop {
    /// The connection has nothing to send, or waits for the peer.
    Done,
    ChainFull,
    /// The send queue or the completion queue has no room.
    QueueFull,
}

impl<T: Tun> Lane<T> {
    /// Posts as much as each connection may, of those that have been woken.
    pub(in crate::lane) fn send_ready(&mut self, now: Instant) {
        let data_kind = self.plane.data_kind();
        while let Some(index) = self.tx.next_ready() {
            let conn = &mut self.connections.conns[index];
            let queues = &mut self.devices[conn.device].queues;
            let stop =
                conn.stage_chain(index, queues, &mut self.tx, &self.counters, data_kind, now);
            conn.counters.queued_bytes.set(self.tx.backlog(index).bytes);
            if conn.flight.checkpoint_is_due() || conn.is_parting() {
                self.connections.service(index);
            }
            match stop {
                Stop::Done => {}
                Stop::ChainFull => self.tx.wake(index),
                Stop::QueueFull => self.tx.defer(index),
            }
            let posted = queues.post_sends().map(|()| stop);
            self.finish_post(index, posted, now);
        }
    }

    /// Sends the messages without packets that are due on the connections that need service.
    pub(in crate::lane) fn send_control_messages(&mut self, now: Instant) {
        let mut kept = 0;
        while kept < self.connections.needs_service.len() {
            let index = self.connections.needs_service[kept];
            let conn = &mut self.connections.conns[index];
            let queues = &mut self.devices[conn.device].queues;
            let outbox_waits = conn.is_parting() && self.tx.backlog(index).packets > 0;
            let posted = conn.send_control_message(queues, outbox_waits, &self.counters, now);
            // If others have filled the completion queue, any turn may find room again.
            conn.needs_service =
                matches!(posted, Ok(Stop::QueueFull)) && queues.in_flight(conn.pair) == 0;
            if conn.needs_service {
                kept += 1;
            } else {
                self.connections.needs_service.swap_remove(kept);
            }
            self.finish_post(index, posted, now);
        }
    }

    fn finish_post(&mut self, index: ConnIndex, posted: io::Result<Stop>, now: Instant) {
        let conn = &self.connections.conns[index];
        conn.publish();
        match posted {
            // No completion of its own will come and prompt another try.
            Ok(Stop::QueueFull) if self.devices[conn.device].queues.in_flight(conn.pair) == 0 => {
                self.connections.deadlines.set_soon(Timer::Conn(index), now);
            }
            Ok(_) => {}
            Err(error) => {
                self.connections.fail(index, Failure::Call("post a send", error), &mut self.tx, now)
            }
        }
    }
}

impl Conn {
    /// Stages as many of the connection's queued packets as it may send now.
    fn stage_chain(
        &mut self,
        index: ConnIndex,
        queues: &mut DeviceQueues,
        tx: &mut TxQueues,
        counters: &LaneCounters,
        data_kind: Kind,
        now: Instant,
    ) -> Stop {
        let requests = self.remote_ring.as_ref().map_or(1, RemoteRing::requests);
        while tx.backlog(index).packets > 0 {
            let room = self.flight.room();
            if self.held || room == Room::None || !self.credits.may_send(true) {
                break;
            }
            if !queues.can_send(self.pair, requests) {
                return Stop::QueueFull;
            }
            if !queues.can_stage(requests) {
                return Stop::ChainFull;
            }
            let request = Request {
                sparse_only: room == Room::SparseOnly,
                may_be_shared: self.credits.may_send(false),
                copies_shared: self.seal.is_some(),
                idle: queues.in_flight(self.pair) == 0,
                round_trip: self.flight.round_trip(),
            };
            let Some(mut message) = tx.dequeue(index, request, now) else { break };
            counters.sent(&self.peer_counters, message.load);
            self.counters.large_sends.add((message.len > LARGE).into());
            self.flight.message_sent(message.len);
            self.message_sent(now);

            if message.shared {
                self.credits.spend_without_grant();
            } else {
                let header = self.next_header(data_kind, now);
                message.buffer.bytes_mut()[..HEADER_LEN].copy_from_slice(header.as_bytes());
            }
            if let Some(seal) = &mut self.seal {
                message.len = seal.encrypt_in_place(message.buffer.bytes_mut(), message.len);
            }
            let (pool, pair) = (tx.pool_mut(), self.pair);
            if let Some(ring) = self.remote_ring.as_mut().filter(|ring| ring.takes(&message)) {
                ring.stage(queues, pair, pool, message, counters, &self.peer_counters);
            } else {
                let (range, packets) = (0..message.len, message.load.packets);
                counters.posted(queues.stage_send(
                    pair,
                    pool,
                    message.buffer,
                    range,
                    SendOp::Send,
                    packets,
                ));
            }
        }
        Stop::Done
    }

    /// Sends at most one message, whose completion has the connection serviced again.
    fn send_control_message(
        &mut self,
        queues: &mut DeviceQueues,
        outbox_waits: bool,
        counters: &LaneCounters,
        now: Instant,
    ) -> io::Result<Stop> {
        let is_due = !(self.outbox.is_empty() || outbox_waits) || self.credit_message_is_due();
        if !is_due || self.usage == Use::Closed || !self.credits.may_send(true) {
            return Ok(Stop::Done);
        }
        let body_len = self.outbox.front().map_or(0, |(_, body)| body.len());
        if !queues.can_send_control(self.pair, HEADER_LEN + body_len + TAG_LEN) {
            return Ok(Stop::QueueFull);
        }
        let (kind, mut body) = self.outbox.pop_front_if(|_| !outbox_waits).unwrap_or_else(|| {
            self.surplus.credit_message_sent();
            (Kind::Credit, Vec::new())
        });
        let header = self.next_header(kind, now);
        self.message_sent(now);
        let seal = self.seal.as_mut().filter(|_| kind != Kind::Confirm);
        let tag = seal.map(|seal| seal.encrypt(header.as_bytes(), &mut body));
        let parts = [header.as_bytes(), &body, tag.as_slice().as_flattened()];
        counters.posted(queues.send_control(self.pair, parts)?);
        Ok(Stop::Done)
    }
}
