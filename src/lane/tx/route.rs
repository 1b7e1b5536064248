//! From a frame to a connection's queue: find the peer, and fit the frame to its terms.

use std::time::Instant;

use zerocopy::IntoBytes;

use super::lone_flow::LoneFlow;
use super::parked::Parked;
use super::queues::SMALL_FRAME;
use super::{FlowKey, Message, TxQueues};
use crate::buffer::{TxBuffer, TxPool};
use crate::host::Tun;
use crate::lane::Lane;
use crate::lane::conn::{Conn, ConnIndex};
use crate::lane::connections::Connections;
use crate::lane::counters::{LaneCounters, Load, Reason};
use crate::lane::deadlines::Timer;
use crate::lane::learner::Learner;
use crate::lane::message::Event;
use crate::lane::peer::{Demand, Peer};
use crate::lane::ring::PLACED_AT;
use crate::link::wire::{self, FIRST_FRAME, HEADER_LEN, Header, Kind, LENGTH_LEN};
use crate::mailbox::Bell;
use crate::packet::{EthernetFrame, Fit, Frame, OFFLOAD_LEN, Pieces, icmp};
use crate::routing::{Forwarding, PeerId, Target};

/// Where a frame goes in a buffer, so that the buffer can be sent as it is. An Ethernet frame
/// can be too long for that, and is then cut.
pub(super) fn frame_space(buffer: &mut TxBuffer) -> &mut [u8] {
    &mut buffer.bytes_mut()[FIRST_FRAME..]
}

pub(super) fn frame_in(buffer: &TxBuffer, len: usize) -> &[u8] {
    &buffer.bytes()[FIRST_FRAME..][..len]
}

/// Adds a frame to a message of `end` bytes, by writing its length in front of it. Returns the
/// message's new length, and what the frame adds to its load.
pub(super) fn append(buffer: &mut TxBuffer, end: usize, len: usize) -> (usize, Load) {
    buffer.bytes_mut()[end..][..LENGTH_LEN].copy_from_slice(wire::frame_prefix(len).as_bytes());
    (end + LENGTH_LEN + len, Load { packets: 1, bytes: len - OFFLOAD_LEN })
}

/// What routing keeps from one packet to the next.
pub struct RouterState {
    pub forwarding: Forwarding,
    /// In Ethernet mode, what takes the place of `forwarding`.
    pub learner: Option<Box<Learner>>,
    pub(super) lone_flow: LoneFlow,
    parked: Parked,
    groups_changed: Option<Bell>,
    refit: Refit,
}

/// What it takes to cut or refuse a frame.
struct Refit {
    /// Packets for a dead peer must not use up the messages that path MTU discovery depends on.
    unreachable: icmp::Limiter,
    too_big: icmp::Limiter,
    /// What a frame's pieces are built in.
    piece_buffer: TxBuffer,
}

impl RouterState {
    pub fn new(pool: &mut TxPool, now: Instant) -> Self {
        let (forwarding, lone_flow, parked) = Default::default();
        let piece_buffer = pool.take().expect("a pool has more than two buffers");
        let [unreachable, too_big] = [now; 2].map(icmp::Limiter::new);
        let refit = Refit { unreachable, too_big, piece_buffer };
        Self { forwarding, learner: None, lone_flow, parked, groups_changed: None, refit }
    }
}

impl<T: Tun> Lane<T> {
    fn router(&mut self, now: Instant) -> (Router<'_, T>, &mut Connections, Option<&mut Learner>) {
        let Self { router, tun, tx, counters, connections, .. } = self;
        let RouterState { forwarding, learner, lone_flow, parked, groups_changed, refit } = router;
        let groups_changed = groups_changed.as_ref();
        (
            Router { forwarding, lone_flow, parked, groups_changed, refit, tun, tx, counters, now },
            connections,
            learner.as_deref_mut(),
        )
    }

    /// Has `bell` rung whenever the kernel sends a report of its multicast groups.
    pub fn ring_when_groups_change(&mut self, bell: Bell) {
        self.router.groups_changed = Some(bell);
    }

    /// Queues the frame in `buffer`. If the buffer itself is kept, a free one takes its place.
    pub(super) fn route(&mut self, buffer: &mut TxBuffer, len: usize, now: Instant) {
        match self.router(now) {
            (mut router, connections, None) => router.route(connections, buffer, len),
            (mut router, connections, Some(learner)) => {
                router.switch(learner, connections, buffer, len)
            }
        }
    }

    /// Lets a connection carry packets, starting with those that waited for its peer.
    pub(in crate::lane) fn start_sending(&mut self, index: ConnIndex, now: Instant) {
        let peer = self.connections.start(index, &mut self.tx, now);
        let mut buffer = self.reader.buffer.take().expect("put back after each use");
        let (mut router, connections, learner) = self.router(now);
        for bytes in router.parked.take(peer).iter() {
            let peer = &connections.peers[peer];
            let place = |hash| {
                let flow = FlowKey::new(hash);
                (peer.conn_for(flow).unwrap_or(index), flow)
            };
            let whole = if learner.is_some() {
                let frame = EthernetFrame::parse(bytes).expect("it parsed before");
                let (conn, flow) = place(frame.flow_hash());
                router.fit_ethernet(peer, conn, flow, &frame).then_some((conn, flow))
            } else {
                let frame = Frame::parse(bytes).expect("it parsed before");
                let (conn, flow) = place(frame.flow_hash());
                router.fit(peer, conn, flow, &frame).then_some((conn, flow))
            };
            if let Some((conn, flow)) = whole {
                frame_space(&mut buffer)[..bytes.len()].copy_from_slice(bytes);
                let (len, load) = append(&mut buffer, HEADER_LEN, bytes.len());
                router.tx.enqueue(conn, flow, &mut buffer, len, load, now);
            }
        }
        self.reader.buffer = Some(buffer);
    }

    /// Drops the frames that waited for a peer which did not connect.
    pub(in crate::lane) fn drop_waiting(&mut self, peer: PeerId, now: Instant) {
        let (mut router, connections, learner) = self.router(now);
        for bytes in router.parked.take(peer).iter() {
            let peer = &connections.peers[peer];
            if learner.is_some() {
                router.counters.dropped_frame(Some(&peer.counters), Reason::PeerDown, bytes);
            } else {
                let frame = Frame::parse(bytes).expect("it parsed before");
                router.refuse(Some(peer), &frame, Reason::PeerDown);
            }
        }
    }
}

pub(super) struct Router<'a, T> {
    forwarding: &'a Forwarding,
    lone_flow: &'a mut LoneFlow,
    parked: &'a mut Parked,
    groups_changed: Option<&'a Bell>,
    refit: &'a mut Refit,
    tun: &'a mut T,
    pub tx: &'a mut TxQueues,
    pub counters: &'a LaneCounters,
    pub now: Instant,
}

impl<T: Tun> Router<'_, T> {
    fn route(&mut self, connections: &mut Connections, buffer: &mut TxBuffer, len: usize) {
        let bytes = frame_in(buffer, len);
        let Ok(frame) = Frame::parse(bytes) else {
            return self.counters.dropped_frame(None, Reason::Malformed, bytes);
        };
        let hash = frame.flow_hash();
        let target = self.forwarding.target(frame.destination(), hash);
        if !matches!(target, Target::Peer(_)) && frame.may_report_membership() {
            self.groups_changed.into_iter().for_each(Bell::ring);
        }
        let id = match target {
            Target::Peer(id) => id,
            Target::Broadcast | Target::ControlGroup => {
                let members = std::mem::take(&mut connections.members);
                let others_may_take_it =
                    self.park_for_all(connections, members.iter().copied(), &frame);
                connections.members = members;
                return self.flood(
                    connections,
                    || connections.peers.values(),
                    others_may_take_it,
                    buffer,
                    len,
                );
            }
            Target::Group(group) => {
                let forwarding = self.forwarding;
                let others_may_take_it = !connections.members.is_empty()
                    && self.park_for_all(connections, forwarding.listeners(group), &frame);
                let listeners =
                    || forwarding.listeners(group).filter_map(|id| connections.peers.get(id));
                if listeners().next().is_none() {
                    return self.counters.dropped_frame(None, Reason::NoListener, bytes);
                }
                return self.flood(connections, listeners, others_may_take_it, buffer, len);
            }
            Target::BroadcastOff => {
                return self.counters.dropped_frame(None, Reason::BroadcastOff, bytes);
            }
            Target::NoRoute => return self.refuse(None, &frame, Reason::NoRoute),
        };
        let (peer, flow) = (&connections.peers[id], FlowKey::new(hash));
        let Some(index) = peer.conn_for(flow) else {
            return match peer.demand != Demand::Off || self.now < peer.wait_until {
                true => self.park(connections, id, bytes),
                false => self.refuse(Some(peer), &frame, Reason::PeerDown),
            };
        };
        self.note_flow(&mut connections.conns[index], index, flow, len);
        if self.fit(peer, index, flow, &frame) {
            let (len, load) = append(buffer, HEADER_LEN, len);
            self.tx.enqueue(index, flow, buffer, len, load, self.now);
        }
    }

    /// Notes that a frame of `len` bytes is about to be queued on a connection.
    #[inline]
    pub(super) fn note_flow(
        &mut self,
        conn: &mut Conn,
        index: ConnIndex,
        flow: FlowKey,
        len: usize,
    ) {
        self.lone_flow.packet_queued(index, flow, self.now);
        if len > SMALL_FRAME {
            conn.bulk_flow = Some(flow);
        } else if conn.bulk_flow != Some(flow) {
            conn.flight.small_packet_queued(self.now);
        }
    }

    /// Keeps a frame for a peer that has no connection. For a member, it asks for one.
    #[cold]
    pub(super) fn park(&mut self, connections: &mut Connections, id: PeerId, frame: &[u8]) {
        let peer = &mut connections.peers[id];
        if peer.demand != Demand::Off && peer.ask(self.now) {
            connections.events.send(Event::Wanted(id));
        }
        connections.deadlines.set(Timer::Peer(id), peer.wait_until);
        if !self.parked.push(id, frame) {
            self.counters.dropped_frame(Some(&peer.counters), Reason::QueueFull, frame);
        }
    }

    /// The same for each idle member among `receivers`. Returns whether there is any.
    fn park_for_all(
        &mut self,
        connections: &mut Connections,
        receivers: impl Iterator<Item = PeerId>,
        frame: &Frame,
    ) -> bool {
        let (is_housekeeping, mut any) = (frame.is_housekeeping(), false);
        for id in receivers {
            if connections
                .peers
                .get(id)
                .is_some_and(|it| it.demand != Demand::Off && it.active.is_empty())
            {
                any = true;
                if !is_housekeeping {
                    self.park(connections, id, frame.bytes());
                }
            }
        }
        any
    }

    /// Returns whether the peer takes the frame whole. If not, it is queued in pieces or dropped.
    fn fit(&mut self, peer: &Peer, conn: ConnIndex, flow: FlowKey, frame: &Frame) -> bool {
        match frame.fit(peer.mtu, peer.offloads) {
            Fit::Whole => return true,
            Fit::Pieces(pieces) => self.enqueue_pieces(conn, flow, pieces),
            Fit::TooBig => self.refuse(Some(peer), frame, Reason::TooBig),
            Fit::Malformed => {
                self.counters.dropped_frame(Some(&peer.counters), Reason::Malformed, frame.bytes())
            }
        }
        false
    }

    /// Queues the pieces of a frame, as many to a message as fit.
    pub(super) fn enqueue_pieces(&mut self, conn: ConnIndex, flow: FlowKey, mut pieces: Pieces) {
        let buffer = &mut self.refit.piece_buffer;
        let (mut end, mut load) = (HEADER_LEN, Load::default());
        loop {
            // A message's first piece may be as long as any frame. Further ones stop at 64 KiB.
            let limit = if end == HEADER_LEN { PLACED_AT } else { wire::FULL_MESSAGE };
            let room = buffer.bytes_mut().get_mut(end + LENGTH_LEN..limit).unwrap_or_default();
            if let Some(len) = pieces.next(room) {
                let (new_end, added) = append(buffer, end, len);
                end = new_end;
                load += added;
            } else if end > HEADER_LEN {
                self.tx.enqueue(conn, flow, buffer, end, load, self.now);
                (end, load) = (HEADER_LEN, Load::default());
            } else {
                break;
            }
        }
    }

    /// Gives each of `peers` that is connected a handle to the same message.
    fn flood<'p, I: Iterator<Item = &'p Peer>>(
        &mut self,
        connections: &Connections,
        peers: impl Fn() -> I,
        others_may_take_it: bool,
        buffer: &mut TxBuffer,
        frame_len: usize,
    ) {
        let Some(message) = self.share(connections, &peers, others_may_take_it, buffer, frame_len)
        else {
            return;
        };
        let frame = Frame::parse(frame_in(&message.buffer, frame_len)).expect("it parsed before");
        let flow = FlowKey::new(frame.flow_hash());

        for peer in peers() {
            if let Some(conn) = peer.conn_for(flow)
                && self.fit(peer, conn, flow, &frame)
            {
                self.tx.enqueue_shared(conn, flow, &message, self.now);
            }
        }
        self.tx.pool_mut().release(message.buffer);
    }

    /// Makes the frame in `buffer` a message for all of `peers`. With none connected the frame counts
    /// as dropped, unless it also waits for others, or they are only idle.
    pub(super) fn share<'p, I: Iterator<Item = &'p Peer>>(
        &mut self,
        connections: &Connections,
        peers: impl Fn() -> I,
        others_may_take_it: bool,
        buffer: &mut TxBuffer,
        frame_len: usize,
    ) -> Option<Message> {
        if peers().all(|peer| peer.active.is_empty()) {
            if !others_may_take_it {
                self.counters.dropped_frame(None, Reason::PeerDown, frame_in(buffer, frame_len));
            }
            return None;
        }
        let Some(mut buffer) = self.tx.swap(buffer) else {
            self.counters.dropped_frame(None, Reason::QueueFull, frame_in(buffer, frame_len));
            return None;
        };
        let lacks_credit = |&index: &ConnIndex| {
            let conn = &connections.conns[index];
            !conn.stalled && !conn.credits.may_send(false) && self.tx.backlog(index).packets > 0
        };
        let wants_credit = peers().flat_map(|peer| &peer.conns).any(lacks_credit);
        let kind = if self.counters.is_ethernet.get() == 0 { Kind::Data } else { Kind::Ethernet };
        let header = Header::new(kind, None, wants_credit);
        buffer.bytes_mut()[..HEADER_LEN].copy_from_slice(header.as_bytes());
        let (len, load) = append(&mut buffer, HEADER_LEN, frame_len);
        Some(Message { buffer, len, load, shared: true })
    }

    /// Drops a frame, and tells its sender why if ICMP and the rate limit allow.
    fn refuse(&mut self, peer: Option<&Peer>, frame: &Frame, reason: Reason) {
        self.counters.dropped_frame(peer.map(|peer| &*peer.counters), reason, frame.bytes());
        let (error, limiter) = match peer {
            Some(peer) if reason == Reason::TooBig => {
                (icmp::Error::TooBig(peer.mtu), &mut self.refit.too_big)
            }
            _ => (icmp::Error::Unreachable, &mut self.refit.unreachable),
        };
        let mut reply = [0; icmp::MAX_LEN];
        if let Some(len) = icmp::reply(frame, error, &mut reply)
            && limiter.allow(self.now)
        {
            // The drop is counted whether or not the TUN takes the error.
            let _ = self.tun.write(&[reply[..len].into()]);
        }
    }
}
