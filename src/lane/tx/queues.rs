//! Everything between a routed packet and a message to post: what is admitted, what goes next, and
//! who holds the transmit buffers. Nothing here does I/O or reads a clock.

mod admit;
mod evict;

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use slab::Slab;
use slotmap::SecondaryMap;

use super::codel::{Verdict, Wait};
use super::crowd::{Crowd, Progress};
use super::flows::{FlowKey, Flows};
use super::packet::{Packet, Usage};
use super::store::{Body, CELLS, Store};
use crate::buffer::{TxBuffer, TxPool};
use crate::lane::conn::ConnIndex;
use crate::lane::counters::{LaneCounters, Load, PeerCounters, Reason};
use crate::lane::plane::Plane;
use crate::link::wire::{FIRST_FRAME, FULL_MESSAGE, HEADER_LEN, LENGTH_LEN};
use crate::packet::{is_ecn_capable, mark_congestion};

/// The longest frame that is copied even without a backlog, so that it can share a message.
pub const SMALL_FRAME: usize = 4096;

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

impl Request {
    fn has_to_copy(self, body: &Body) -> bool {
        body.is_copy() || self.copies_shared && matches!(body, Body::Shared(_))
    }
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
    progress: Progress,
}

pub struct TxQueues {
    store: Store,
    packets: Slab<Packet>,
    usage: Usage,
    queues: SecondaryMap<ConnIndex, Queue>,
    /// The connections that have packets.
    backlogged: Vec<ConnIndex>,
    /// The connections that may be able to send.
    ready: VecDeque<ConnIndex>,
    /// The connections that lack something which any connection's completion may free.
    deferred: Vec<ConnIndex>,
    crowd: Crowd,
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
        let store = Store::new(buffers)?;
        Ok(Self {
            crowd: Crowd::new(store.max_pages()),
            store,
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
        &self.store.pool
    }

    pub fn pool_mut(&mut self) -> &mut TxPool {
        &mut self.store.pool
    }

    /// Gives back the memory of a long backlog, if that is over.
    pub fn shrink(&mut self) {
        self.store.shrink();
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
                progress: Progress::default(),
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
        if !request.idle && self.pool().posted() >= self.pool().total() * 3 / 4 {
            return None;
        }
        // A connection with unfinished sends can wait for those, and leaves the last free buffers to
        // the others. Freeing one can drop packets, so it comes before any is chosen.
        let reserved = if request.idle { 0 } else { self.pool().total() / 16 };
        if self.pool().available() <= reserved
            && self.next_is_copied(conn, request)
            && !(request.idle && self.drop_a_buffer())
        {
            self.defer(conn);
            return None;
        }
        let can_copy = self.pool().available() > reserved;
        let can_lead = |packet: &Packet| match packet.body {
            _ if request.has_to_copy(&packet.body) => can_copy,
            Body::Shared(_) => request.may_be_shared,
            _ => true,
        };
        let Some(Packet { body, len, load, .. }) = self.next_packet(conn, request, can_lead, now)
        else {
            // CoDel may have dropped the packet that needed no buffer.
            if !can_copy && self.next_is_copied(conn, request) {
                self.wake(conn);
            }
            return None;
        };
        let (buffer, shared) = match body {
            Body::Shared(buffer) if !request.copies_shared => (buffer, true),
            Body::Own(buffer) => (buffer, false),
            body => (self.copy_to_buffer(body, len), false),
        };
        let mut message = Message { buffer, len: HEADER_LEN + len, load, shared };
        while self.packing && !message.shared {
            let room = FULL_MESSAGE.saturating_sub(message.len);
            let fits = |it: &Packet| it.body.is_copy() && it.len <= room;
            let Some(Packet { body, len, load, .. }) = self.next_packet(conn, request, fits, now)
            else {
                break;
            };
            self.store.copy_out(body, len, &mut message.buffer.bytes_mut()[message.len..]);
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
        self.next_flow(conn, request).is_some_and(|(_, packet)| request.has_to_copy(&packet.body))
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
            let is_crowded = self.is_crowded(now);
            let flow = self.queues[conn].flows.get_mut(index);
            let delay = now - packet.queued;
            let newest_delay = flow.ends.map_or(delay, |(_, it)| now - self.packets[it].queued);
            let wait = Wait { delay, newest_delay, behind: flow.usage.packets, is_crowded };
            let verdict = flow.codel.judge(wait, request.round_trip, now);
            let marked = verdict != Verdict::Pass && self.mark(&mut packet);
            if verdict == Verdict::MarkOrDrop && !marked {
                self.discard(conn, packet, Reason::Codel);
                continue;
            }
            let queue = &mut self.queues[conn];
            queue.flows.get_mut(index).charge(packet.len);
            queue.departures = (queue.departures.0.saturating_add(1), queue.departures.1 + delay);
            queue.progress.note(packet.usage().pages, queue.usage.pages, now);
            queue.peer.left_queue(packet.load, delay, marked);
            return Some(packet);
        }
    }

    /// Sets a packet's ECN mark, if it can take one. A broadcast is marked in a copy, since the other
    /// connections may have no queue.
    fn mark(&mut self, packet: &mut Packet) -> bool {
        let plane = self.plane;
        let frame_len = packet.len - LENGTH_LEN;
        let link_len = |start: &[u8]| plane.link_len(&start[..start.len().min(frame_len)]);
        if let Body::Shared(shared) = &packet.body {
            let start = &shared.bytes()[FIRST_FRAME..];
            let is_capable = link_len(start).is_some_and(|skip| is_ecn_capable(&start[skip..]));
            if !is_capable || self.store.pool.available() == 0 {
                return false;
            }
            let copy = Body::Own(self.copy_to_buffer(Body::Shared(shared.share()), packet.len));
            self.store.release(std::mem::replace(&mut packet.body, copy));
        }
        let start = self.store.start_mut(&mut packet.body);
        link_len(start).is_some_and(|skip| mark_congestion(&mut start[skip..]))
    }

    /// Moves a body of `len` bytes into a free buffer, of which there must be one.
    fn copy_to_buffer(&mut self, body: Body, len: usize) -> TxBuffer {
        let mut buffer = self.store.pool.take().expect("one was free");
        self.store.copy_out(body, len, &mut buffer.bytes_mut()[HEADER_LEN..]);
        buffer
    }

    fn discard(&mut self, conn: ConnIndex, mut packet: Packet, reason: Reason) {
        self.counters.keep_example(reason, self.store.start(&mut packet.body));
        self.store.release(packet.body);
        self.count_drop(conn, reason, packet.load);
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

    /// What all queues take up, and the cells and pages that really are in use.
    #[cfg(test)]
    pub fn census(&self) -> (Usage, (usize, Option<usize>)) {
        (self.usage, self.store.in_use())
    }
}
