//! Everything between a routed packet and a message to post: what is admitted, what goes next, and
//! who holds the transmit buffers. Nothing here does I/O or reads a clock.
//!
//! Each connection has a queue for each flow. There is no limit for a peer or a flow, only for the
//! lane's memory as a whole.

mod evict;

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use slab::Slab;
use slotmap::SecondaryMap;

use super::cells::{CELL, Cells, Stored};
use super::codel::Verdict;
use super::flows::{FlowKey, Flows};
use super::packet::{Body, Packet, Usage};
use crate::buffer::{TxBuffer, TxPool};
use crate::lane::conn::ConnIndex;
use crate::lane::counters::{LaneCounters, Load, PeerCounters, Reason};
use crate::lane::plane::Plane;
use crate::link::wire::{FIRST_FRAME, FULL_MESSAGE, HEADER_LEN, LENGTH_LEN};
use crate::packet::{is_ecn_capable, mark_congestion};

/// The longest frame that is copied, and can then share a message with others.
pub const SMALL_FRAME: usize = 4096;
/// The cells of a lane: 4 MiB.
pub const CELLS: usize = 16_384;

/// A data message. Its header is still to be written, unless it is shared.
pub struct Message {
    pub buffer: TxBuffer,
    pub len: usize,
    pub load: Load,
    /// Whether the message is a broadcast, whose buffer other connections send too.
    pub shared: bool,
}

/// What a connection can take now.
#[derive(Clone, Copy)]
pub struct Request {
    pub sparse_only: bool,
    pub may_be_shared: bool,
    /// Whether the connection needs a broadcast in a buffer of its own, to encrypt it there.
    pub copies_shared: bool,
    /// Whether none of the connection's sends is unfinished.
    pub idle: bool,
    pub round_trip: Duration,
}

/// One connection's packets.
struct Queue {
    flows: Flows,
    usage: Usage,
    peer: Arc<PeerCounters>,
    /// The connection's place in `backlogged`, while it has packets.
    place: usize,
    is_ready: bool,
    is_deferred: bool,
    /// The packets that left since [`TxQueues::take_mean_delay`], and their delays summed.
    departures: (u32, Duration),
}

pub struct TxQueues {
    pool: TxPool,
    cells: Cells,
    packets: Slab<Packet>,
    usage: Usage,
    queues: SecondaryMap<ConnIndex, Queue>,
    /// The connections that have packets.
    backlogged: Vec<ConnIndex>,
    /// The connections that may be able to send.
    ready: VecDeque<ConnIndex>,
    /// The connections that lack something which any connection's completion may free.
    deferred: Vec<ConnIndex>,
    packing: bool,
    plane: Plane,
    counters: Arc<LaneCounters>,
}

impl TxQueues {
    pub fn new(
        buffers: usize,
        packing: bool,
        plane: Plane,
        counters: Arc<LaneCounters>,
    ) -> io::Result<Self> {
        Ok(Self {
            pool: TxPool::new(buffers)?,
            cells: Cells::with_capacity(CELLS),
            packets: Slab::with_capacity(CELLS),
            usage: Usage::default(),
            queues: SecondaryMap::new(),
            backlogged: Vec::new(),
            ready: VecDeque::new(),
            deferred: Vec::new(),
            packing,
            plane,
            counters,
        })
    }

    pub fn pool(&self) -> &TxPool {
        &self.pool
    }

    pub fn pool_mut(&mut self) -> &mut TxPool {
        &mut self.pool
    }

    /// Gives a connection its queues.
    pub fn open(&mut self, conn: ConnIndex, peer: Arc<PeerCounters>) {
        self.backlogged.reserve(self.queues.len() + 1);
        self.ready.reserve(self.queues.len() + 1);
        self.deferred.reserve(self.queues.len() + 1);
        self.queues.insert(
            conn,
            Queue {
                flows: Flows::new(),
                usage: Usage::default(),
                peer,
                place: 0,
                is_ready: false,
                is_deferred: false,
                departures: Default::default(),
            },
        );
    }

    /// Removes a connection's queues, and counts what they still hold as lost.
    pub fn close(&mut self, conn: ConnIndex) {
        for flow in Vec::from_iter(self.queues[conn].flows.iter().map(|(index, _)| index)) {
            while let Some(packet) = self.pop(conn, flow) {
                self.discard(conn, packet, Reason::ConnectionLost);
            }
        }
        self.ready.retain(|&other| other != conn);
        self.deferred.retain(|&other| other != conn);
        self.queues.remove(conn);
    }

    /// Moves each of a connection's flows, with its packets, to the connection that `choose` names.
    pub fn move_flows(&mut self, from: ConnIndex, choose: impl Fn(FlowKey) -> ConnIndex) {
        let flows = self.queues[from].flows.iter().map(|(index, flow)| (index, flow.key));
        for (flow, key) in Vec::from_iter(flows.filter(|&(_, key)| choose(key) != from)) {
            while let Some(packet) = self.pop(from, flow) {
                self.push(choose(key), key, packet);
            }
        }
    }

    pub fn backlog(&self, conn: ConnIndex) -> Usage {
        self.queues.get(conn).map_or_else(Usage::default, |queue| queue.usage)
    }

    /// The mean delay of the packets that have left a connection's queues since the last call.
    pub fn take_mean_delay(&mut self, conn: ConnIndex) -> Duration {
        let (packets, delays) = std::mem::take(&mut self.queues[conn].departures);
        delays.checked_div(packets).unwrap_or_default()
    }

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
        let body = if is_small(len) {
            self.copy(buffer, len)
        } else if let Some(own) = self.swap(buffer) {
            self.free_cells(1);
            Body::Own(own)
        } else {
            self.counters.keep_example(Reason::QueueFull, &buffer.bytes()[FIRST_FRAME..]);
            return self.count_drop(conn, Reason::QueueFull, load);
        };
        self.push(conn, key, Packet { body, len: len - HEADER_LEN, load, queued: now, next: 0 });
    }

    /// Queues a broadcast, whose header is written. It is copied only where it can share a message.
    pub fn enqueue_shared(
        &mut self,
        conn: ConnIndex,
        key: FlowKey,
        message: &Message,
        now: Instant,
    ) {
        let &Message { ref buffer, len, load, .. } = message;
        let body = if self.packing && is_small(len) && self.backlog(conn).packets > 0 {
            self.copy(buffer, len)
        } else {
            self.free_cells(1);
            Body::Shared(buffer.share())
        };
        self.push(conn, key, Packet { body, len: len - HEADER_LEN, load, queued: now, next: 0 });
    }

    /// Takes `buffer` and leaves a free one in its place, unless devices hold all the others.
    pub fn swap(&mut self, buffer: &mut TxBuffer) -> Option<TxBuffer> {
        self.free_buffer().map(|free| std::mem::replace(buffer, free))
    }

    /// Whether the pool can lend `count` buffers for a moment, and have as many left.
    pub fn can_lend(&self, count: usize) -> bool {
        self.pool.available() >= 2 * count
    }

    /// Notes that a connection may be able to send, if it has anything queued.
    pub fn wake(&mut self, conn: ConnIndex) {
        if let Some(queue) = self.queues.get_mut(conn)
            && queue.usage.packets > 0
            && !std::mem::replace(&mut queue.is_ready, true)
        {
            self.ready.push_back(conn);
        }
    }

    /// Has a connection woken by the next [`Self::wake_deferred`].
    pub fn defer(&mut self, conn: ConnIndex) {
        if !std::mem::replace(&mut self.queues[conn].is_deferred, true) {
            self.deferred.push(conn);
        }
    }

    /// To be called when buffers or entries of a completion queue have been freed.
    pub fn wake_deferred(&mut self) {
        for place in 0..self.deferred.len() {
            let conn = self.deferred[place];
            self.queues[conn].is_deferred = false;
            self.wake(conn);
        }
        self.deferred.clear();
    }

    pub fn any_ready(&self) -> bool {
        !self.ready.is_empty()
    }

    pub fn next_ready(&mut self) -> Option<ConnIndex> {
        let conn = self.ready.pop_front()?;
        self.queues[conn].is_ready = false;
        Some(conn)
    }

    /// A connection's next message: the packet whose turn it is, and the small ones that follow.
    pub fn dequeue(&mut self, conn: ConnIndex, request: Request, now: Instant) -> Option<Message> {
        // A buffer posted to a dead host stays posted until the device gives up. So each connection
        // gets only one from the last quarter of the pool, and many dead hosts cannot take it all.
        if !request.idle && self.pool.posted() >= self.pool.total() * 3 / 4 {
            return None;
        }
        // Freeing a buffer can drop packets, so it comes before any is chosen.
        if self.pool.available() == 0 && self.next_is_copied(conn, request) && !self.drop_a_buffer()
        {
            self.defer(conn);
            return None;
        }
        let can_copy = self.pool.available() > 0;
        let can_lead = |packet: &Packet| match packet.body {
            Body::Copied(_) => can_copy,
            Body::Own(_) => true,
            Body::Shared(_) if request.copies_shared => can_copy,
            Body::Shared(_) => request.may_be_shared,
        };
        let Some(Packet { body, len, load, .. }) = self.next_packet(conn, request, can_lead, now)
        else {
            // CoDel may have dropped the packet that needed no buffer.
            if !can_copy && self.next_is_copied(conn, request) {
                self.wake(conn);
            }
            return None;
        };
        let message = |buffer, shared| Message { buffer, len: HEADER_LEN + len, load, shared };
        let mut message = match body {
            Body::Shared(shared) if request.copies_shared => {
                let buffer = self.copy_shared(&shared, len);
                self.pool.release(shared);
                message(buffer, false)
            }
            Body::Shared(buffer) => message(buffer, true),
            Body::Own(buffer) => message(buffer, false),
            Body::Copied(stored) => {
                let mut buffer = self.pool.take().expect("one was free");
                self.copy_out(stored, &mut buffer, HEADER_LEN);
                message(buffer, false)
            }
        };
        while self.packing && !message.shared {
            let room = FULL_MESSAGE.saturating_sub(message.len);
            let fits = |it: &Packet| matches!(it.body, Body::Copied(_)) && it.len <= room;
            let Some(Packet { body: Body::Copied(stored), len, load, .. }) =
                self.next_packet(conn, request, fits, now)
            else {
                break;
            };
            self.copy_out(stored, &mut message.buffer, message.len);
            message.len += len;
            message.load += load;
        }
        Some(message)
    }

    /// The flow whose turn it is, and its oldest packet.
    fn next_flow(&mut self, conn: ConnIndex, request: Request) -> Option<(usize, &Packet)> {
        let (queue, packets) = (self.queues.get_mut(conn)?, &self.packets);
        if queue.usage.packets == 0 {
            queue.flows.clear();
            return None;
        }
        let flow = match queue.flows.next_sparse(|flow| Some(packets[flow.ends?.0].len)) {
            None if !request.sparse_only => queue.flows.next_in_round(),
            sparse => sparse,
        }?;
        Some((flow, &packets[queue.flows.get_mut(flow).ends?.0]))
    }

    fn next_is_copied(&mut self, conn: ConnIndex, request: Request) -> bool {
        self.next_flow(conn, request).is_some_and(|(_, packet)| match packet.body {
            Body::Copied(_) => true,
            Body::Shared(_) => request.copies_shared,
            Body::Own(_) => false,
        })
    }

    /// Takes the packet whose turn it is, if it is `wanted`, and lets CoDel mark or drop it.
    fn next_packet(
        &mut self,
        conn: ConnIndex,
        request: Request,
        wanted: impl Fn(&Packet) -> bool,
        now: Instant,
    ) -> Option<Packet> {
        loop {
            let (index, _) = self.next_flow(conn, request).filter(|(_, packet)| wanted(packet))?;
            let mut packet = self.pop(conn, index)?;
            let flow = self.queues[conn].flows.get_mut(index);
            let delay = now - packet.queued;
            let verdict = flow.codel.judge(delay, flow.usage.packets, request.round_trip, now);
            let marked = verdict != Verdict::Pass && self.mark(&mut packet);
            if verdict == Verdict::MarkOrDrop && !marked {
                self.discard(conn, packet, Reason::Codel);
                continue;
            }
            let queue = &mut self.queues[conn];
            queue.flows.get_mut(index).charge(packet.len);
            queue.departures = (queue.departures.0.saturating_add(1), queue.departures.1 + delay);
            queue.peer.left_queue(packet.load, delay, marked);
            return Some(packet);
        }
    }

    /// Sets a packet's ECN mark, if it can take one. A broadcast is marked in a copy, since the other
    /// connections may have no queue.
    fn mark(&mut self, packet: &mut Packet) -> bool {
        let frame_len = packet.len - LENGTH_LEN;
        let link_len = |start: &[u8]| self.plane.link_len(&start[..start.len().min(frame_len)]);
        let start = match &mut packet.body {
            Body::Copied(it) => &mut self.cells.start_mut(it)[LENGTH_LEN..],
            Body::Own(buffer) => &mut buffer.bytes_mut()[FIRST_FRAME..],
            Body::Shared(shared) => {
                let start = &shared.bytes()[FIRST_FRAME..];
                let is_capable = link_len(start).is_some_and(|skip| is_ecn_capable(&start[skip..]));
                if !is_capable || self.pool.available() == 0 {
                    return false;
                }
                let copy = Body::Own(self.copy_shared(shared, packet.len));
                let shared = std::mem::replace(&mut packet.body, copy);
                self.release(shared);
                return self.mark(packet);
            }
        };
        link_len(start).is_some_and(|skip| mark_congestion(&mut start[skip..]))
    }

    /// Copies the `len` bytes after a broadcast's header into a free buffer, of which there must be one.
    fn copy_shared(&mut self, shared: &TxBuffer, len: usize) -> TxBuffer {
        let mut buffer = self.pool.take().expect("one was free");
        let body = HEADER_LEN..HEADER_LEN + len;
        buffer.bytes_mut()[body.clone()].copy_from_slice(&shared.bytes()[body]);
        buffer
    }

    fn copy(&mut self, buffer: &TxBuffer, len: usize) -> Body {
        let body = &buffer.bytes()[HEADER_LEN..len];
        self.free_cells(body.len().div_ceil(CELL));
        Body::Copied(self.cells.store(body))
    }

    fn copy_out(&mut self, stored: Stored, buffer: &mut TxBuffer, mut offset: usize) {
        let bytes = buffer.bytes_mut();
        self.cells.remove(stored, |part| {
            bytes[offset..][..part.len()].copy_from_slice(part);
            offset += part.len();
        });
    }

    fn discard(&mut self, conn: ConnIndex, packet: Packet, reason: Reason) {
        self.counters.keep_example(
            reason,
            match &packet.body {
                Body::Copied(stored) => &self.cells.start_mut(stored)[LENGTH_LEN..],
                Body::Own(buffer) | Body::Shared(buffer) => &buffer.bytes()[FIRST_FRAME..],
            },
        );
        self.release(packet.body);
        self.count_drop(conn, reason, packet.load);
    }

    fn release(&mut self, body: Body) {
        match body {
            Body::Copied(stored) => self.cells.remove(stored, |_| ()),
            Body::Own(buffer) | Body::Shared(buffer) => self.pool.release(buffer),
        }
    }

    fn count_drop(&self, conn: ConnIndex, reason: Reason, load: Load) {
        self.counters.dropped(Some(&self.queues[conn].peer), reason, load.packets);
    }

    fn push(&mut self, conn: ConnIndex, key: FlowKey, packet: Packet) {
        let (usage, len) = (packet.usage(), packet.len);
        let newest = self.packets.insert(packet);
        let queue = &mut self.queues[conn];
        if queue.usage.packets == 0 {
            queue.place = self.backlogged.len();
            self.backlogged.push(conn);
        }
        let flow = queue.flows.join(key, len);
        let oldest = flow.ends.map_or(newest, |(oldest, previous)| {
            self.packets[previous].next = newest;
            oldest
        });
        flow.ends = Some((oldest, newest));
        flow.usage += usage;
        queue.usage += usage;
        self.usage += usage;
        self.wake(conn);
    }

    fn pop(&mut self, conn: ConnIndex, flow: usize) -> Option<Packet> {
        let queue = &mut self.queues[conn];
        let flow = queue.flows.get_mut(flow);
        let (oldest, newest) = flow.ends?;
        let packet = self.packets.remove(oldest);
        flow.ends = (oldest != newest).then_some((packet.next, newest));
        let usage = packet.usage();
        flow.usage -= usage;
        queue.usage -= usage;
        self.usage -= usage;
        if queue.usage.packets == 0 {
            let place = queue.place;
            self.backlogged.swap_remove(place);
            if let Some(&moved) = self.backlogged.get(place) {
                self.queues[moved].place = place;
            }
        }
        Some(packet)
    }

    /// What all queues take up, and the cells that really are in use.
    #[cfg(test)]
    pub fn census(&self) -> (Usage, usize) {
        (self.usage, self.cells.in_use())
    }
}

/// Whether a message of `len` bytes is one to copy.
fn is_small(len: usize) -> bool {
    len <= FIRST_FRAME + SMALL_FRAME
}
