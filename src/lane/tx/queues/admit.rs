//! Where a new packet is kept, and when the lane should take no more.

use std::time::Instant;

use super::{ConnIndex, FlowKey, Load, Message, Packet, Reason, SMALL_FRAME, TxQueues};
use crate::buffer::TxBuffer;
use crate::lane::tx::store::{Body, CELL, PAGE};
use crate::link::wire::{FIRST_FRAME, HEADER_LEN};
use crate::packet::is_ecn_capable_tcp;

impl TxQueues {
    /// Queues the message of `len` bytes in `buffer`. If the buffer is kept, another takes its place.
    pub fn enqueue(
        &mut self,
        conn: ConnIndex,
        key: FlowKey,
        buffer: &mut TxBuffer,
        len: usize,
        load: Load,
        now: Instant,
    ) {
        if is_small(len) || !self.may_hold_a_buffer(conn) {
            return self.enqueue_copy(conn, key, &buffer.bytes()[..len], load, now);
        }
        self.free_cells(1);
        let body = Body::Own(self.swap(buffer).expect("one is free"));
        self.push(conn, key, Packet::new(body, len, load, now));
    }

    /// Queues a broadcast, whose header is written. It is copied only behind a backlog.
    pub fn enqueue_shared(
        &mut self,
        conn: ConnIndex,
        key: FlowKey,
        message: &Message,
        now: Instant,
    ) {
        let &Message { ref buffer, len, load, .. } = message;
        // One buffer serves all peers, so a broadcast keeps it for longer than other frames do.
        let pool_is_short = self.pool().available() < self.pool().total() / 4;
        let is_better_copied = self.packing && is_small(len) || pool_is_short;
        if is_better_copied && self.backlog(conn).packets > 0 {
            return self.enqueue_copy(conn, key, &buffer.bytes()[..len], load, now);
        }
        self.free_cells(1);
        self.push(conn, key, Packet::new(Body::Shared(buffer.share()), len, load, now));
    }

    /// However many connections have a backlog, they leave buffers for the next one, and an eighth
    /// of the pool to send copies from.
    fn may_hold_a_buffer(&self, conn: ConnIndex) -> bool {
        2 * self.backlog(conn).buffers + self.pool().total() / 8 < self.pool().available()
    }

    fn enqueue_copy(
        &mut self,
        conn: ConnIndex,
        key: FlowKey,
        message: &[u8],
        load: Load,
        now: Instant,
    ) {
        let (len, bytes, frame) = (message.len(), &message[HEADER_LEN..], &message[FIRST_FRAME..]);
        if is_small(len) {
            self.free_cells(bytes.len().div_ceil(CELL));
            let body = self.store.copy_to_cells(bytes);
            return self.push(conn, key, Packet::new(body, len, load, now));
        }
        self.crowd.note(self.usage, now);
        self.shorten_flow(conn, key, self.store.pool_bytes() - bytes.len());
        self.free_cells(1);
        self.free_pages(bytes.len().div_ceil(PAGE));
        let Some(body) = self.store.copy_to_pages(bytes) else {
            self.counters.keep_example(Reason::QueueFull, frame);
            return self.count_drop(conn, Reason::QueueFull, load);
        };
        let is_ecn_tcp =
            self.plane.link_len(frame).is_some_and(|skip| is_ecn_capable_tcp(&frame[skip..]));
        self.push(conn, key, Packet { is_ecn_tcp, ..Packet::new(body, len, load, now) });
    }

    /// Takes `buffer` and leaves a free one in its place, unless devices hold all the others.
    pub fn swap(&mut self, buffer: &mut TxBuffer) -> Option<TxBuffer> {
        self.free_buffer().map(|free| std::mem::replace(buffer, free))
    }

    /// Whether the pool can lend `count` buffers for a moment, and have as many left.
    pub fn can_lend(&self, count: usize) -> bool {
        self.store.pool.available() >= 2 * count
    }

    pub fn is_crowded(&self, now: Instant) -> bool {
        self.crowd.is_present(self.usage, now)
    }

    /// Until when, at the latest, new packets should stay in the kernel.
    pub fn pause_until(&self, now: Instant) -> Option<Instant> {
        let queues = self.backlogged.iter().map(|&conn| &self.queues[conn]);
        let largest = || queues.max_by_key(|queue| queue.usage.pages).map(|queue| queue.progress);
        self.crowd.pause_until(self.usage, largest, now)
    }
}

/// Whether a message of `len` bytes is one to copy into cells.
fn is_small(len: usize) -> bool {
    len <= FIRST_FRAME + SMALL_FRAME
}
