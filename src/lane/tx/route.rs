//! From a frame to a connection's queue: find the peer, and fit the frame to its terms.

use std::time::Instant;

use zerocopy::IntoBytes;

use super::parked::Parked;
use super::{FlowKey, TxQueues};
use crate::buffer::{TxBuffer, TxPool};
use crate::host::Tun;
use crate::lane::Lane;
use crate::lane::conn::ConnIndex;
use crate::lane::connections::Connections;
use crate::lane::counters::{LaneCounters, Load, Reason};
use crate::lane::message::{Event, Unknown};
use crate::lane::peer::Peer;
use crate::lane::plane::{AnyFrame, Plane};
use crate::lane::ring::PLACED_AT;
use crate::lane::switch::Switch;
use crate::link::wire::{self, FIRST_FRAME, HEADER_LEN, LENGTH_LEN};
use crate::mailbox::Bell;
use crate::packet::{Fit, Frame, OFFLOAD_LEN, Pieces, icmp, is_housekeeping};
use crate::routing::{Forwarding, PeerId, Target};
use crate::token_bucket::{Rate, TokenBucket};

/// The kernel's default rate of ICMP errors.
const ICMP_ERRORS: Rate = Rate::per_second(1000, 50);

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
    pub unknown: Unknown,
    parked: Parked,
    receivers: Vec<PeerId>,
    groups_changed: Option<Bell>,
    refit: Refit,
}

/// What it takes to cut or refuse a frame.
struct Refit {
    /// Packets for a dead peer must not use up the messages that path MTU discovery depends on.
    unreachable: TokenBucket,
    too_big: TokenBucket,
    /// What a frame's pieces are built in.
    piece_buffer: TxBuffer,
}

impl RouterState {
    pub fn new(pool: &mut TxPool, now: Instant) -> Self {
        let (forwarding, unknown, parked, receivers) = Default::default();
        let piece_buffer = pool.take().expect("a pool has more than two buffers");
        let [unreachable, too_big] = [TokenBucket::new(ICMP_ERRORS, now); 2];
        let refit = Refit { unreachable, too_big, piece_buffer };
        Self { forwarding, unknown, parked, receivers, groups_changed: None, refit }
    }
}

impl<T: Tun> Lane<T> {
    fn router(&mut self, now: Instant) -> (Router<'_, T>, &Connections, &mut Switch) {
        let router = Router {
            plane: self.plane,
            unknown: self.router.unknown,
            forwarding: &self.router.forwarding,
            parked: &mut self.router.parked,
            receivers: &mut self.router.receivers,
            groups_changed: self.router.groups_changed.as_ref(),
            refit: &mut self.router.refit,
            tun: &mut self.tun,
            tx: &mut self.tx,
            counters: &self.counters,
            now,
        };
        (router, &self.connections, &mut self.switch)
    }

    /// Has `bell` rung whenever the kernel sends a report of its multicast groups.
    pub fn ring_when_groups_change(&mut self, bell: Bell) {
        self.router.groups_changed = Some(bell);
    }

    /// Queues the frame in `buffer`. If the buffer itself is kept, a free one takes its place.
    pub(super) fn route(&mut self, buffer: &mut TxBuffer, len: usize, now: Instant) {
        let (mut router, connections, switch) = self.router(now);
        match router.plane {
            Plane::Ip => router.route(connections, buffer, len),
            Plane::Ethernet => router.switch(switch, connections, buffer, len),
        }
    }

    /// Takes the frames that wait for `peer`, or for a route. Each goes to `each` as if it had just
    /// been read: in a buffer, and with its length.
    fn replay(&mut self, peer: Option<PeerId>, each: impl Fn(&mut Self, &mut TxBuffer, usize)) {
        let mut buffer = self.reader.buffer.take().expect("put back after each use");
        for bytes in self.router.parked.take(peer).iter() {
            frame_space(&mut buffer)[..bytes.len()].copy_from_slice(bytes);
            each(self, &mut buffer, bytes.len());
        }
        self.reader.buffer = Some(buffer);
    }

    /// Routes the frames that waited for what the node had yet to learn.
    pub(in crate::lane) fn route_again(&mut self, now: Instant) {
        self.replay(None, |lane, buffer, len| lane.route(buffer, len, now));
    }

    /// Lets the packets that wait for a peer go to the one that now has their destination.
    pub(in crate::lane) fn reroute_waiting(&mut self, id: PeerId, now: Instant) {
        self.replay(Some(id), |lane, buffer, len| {
            let target = match lane.plane.parse(frame_in(buffer, len)) {
                Ok(AnyFrame::Ip(frame)) => {
                    Some(lane.router.forwarding.target(frame.destination(), frame.flow_hash()))
                }
                _ => None,
            };
            if matches!(target, Some(Target::Peer(other)) if other != id) {
                return lane.route(buffer, len, now);
            }
            let (mut router, connections, _) = lane.router(now);
            router.park(connections, id, frame_in(buffer, len));
        });
    }

    /// Queues the frames that waited for a peer, if it now has a connection.
    pub(in crate::lane) fn send_waiting(&mut self, id: PeerId, now: Instant) {
        if self.connections.peers[id].active.is_empty() {
            return;
        }
        self.replay(Some(id), |lane, buffer, len| {
            let (mut router, connections, _) = lane.router(now);
            let peer = &connections.peers[id];
            let frame = router.plane.parse(frame_in(buffer, len)).expect("it parsed before");
            let flow = FlowKey::new(frame.flow_hash());
            let conn = peer.conn_for(flow).expect("the peer has a connection");
            peer.counters.note_activity();
            if router.fit(
                peer,
                conn,
                flow,
                frame.fit(peer.mtu, peer.offloads),
                frame_in(buffer, len),
            ) {
                router.enqueue(conn, flow, buffer, len);
            }
        });
    }

    /// Drops the frames that waited for a peer which did not connect.
    pub(in crate::lane) fn drop_waiting(&mut self, peer: PeerId, now: Instant) {
        let (mut router, connections, _) = self.router(now);
        for bytes in router.parked.take(Some(peer)).iter() {
            router.refuse(Some(&connections.peers[peer]), bytes, Reason::PeerDown);
        }
    }
}

pub(super) struct Router<'a, T> {
    pub plane: Plane,
    pub unknown: Unknown,
    forwarding: &'a Forwarding,
    parked: &'a mut Parked,
    /// The peers that the frame being flooded is for. The list keeps its memory between frames.
    pub receivers: &'a mut Vec<PeerId>,
    groups_changed: Option<&'a Bell>,
    refit: &'a mut Refit,
    tun: &'a mut T,
    pub tx: &'a mut TxQueues,
    pub counters: &'a LaneCounters,
    pub now: Instant,
}

impl<T: Tun> Router<'_, T> {
    fn route(&mut self, connections: &Connections, buffer: &mut TxBuffer, len: usize) {
        let bytes = frame_in(buffer, len);
        let Ok(frame) = Frame::parse(bytes) else {
            return self.counters.dropped_frame(None, Reason::Malformed, bytes);
        };
        let hash = frame.flow_hash();
        let flow = FlowKey::new(hash);
        let target = self.forwarding.target(frame.destination(), hash);
        if let Target::Peer(id) = target {
            let peer = &connections.peers[id];
            let Some(index) = peer.conn_for(flow) else {
                return match peer.frames_wait {
                    true => self.park(connections, id, bytes),
                    false => self.refuse(Some(peer), bytes, Reason::PeerDown),
                };
            };
            peer.counters.note_activity();
            if self.fit(peer, index, flow, frame.fit(peer.mtu, peer.offloads), bytes) {
                self.enqueue(index, flow, buffer, len);
            }
            return;
        }
        if let Some(bell) = self.groups_changed.filter(|_| frame.may_report_membership()) {
            bell.ring();
        }
        self.receivers.clear();
        match target {
            Target::BroadcastOff => {
                return self.counters.dropped_frame(None, Reason::BroadcastOff, bytes);
            }
            Target::NoRoute if self.unknown != Unknown::Nothing => {
                return self.park_unrouted(bytes);
            }
            _ if self.unknown == Unknown::Peers && !is_housekeeping(bytes) => {
                return self.park_unrouted(bytes);
            }
            Target::Broadcast | Target::ControlGroup => {
                self.receivers.extend(connections.peers.keys());
            }
            Target::Group(group) => {
                let listeners = self.forwarding.listeners(group);
                self.receivers.extend(listeners.filter(|&id| connections.peers.contains_key(id)));
                if self.receivers.is_empty() {
                    return self.counters.dropped_frame(None, Reason::NoListener, bytes);
                }
            }
            Target::NoRoute | Target::Peer(_) => return self.refuse(None, bytes, Reason::NoRoute),
        }
        self.flood(connections, flow, is_housekeeping(bytes), buffer, len);
    }

    /// Queues the frame in `buffer` whole.
    #[inline]
    pub(super) fn enqueue(
        &mut self,
        conn: ConnIndex,
        flow: FlowKey,
        buffer: &mut TxBuffer,
        len: usize,
    ) {
        let (len, load) = append(buffer, HEADER_LEN, len);
        self.tx.enqueue(conn, flow, buffer, len, load, self.now);
    }

    /// Keeps a frame for a peer that has no connection, and asks for one.
    #[cold]
    pub(super) fn park(&mut self, connections: &Connections, id: PeerId, frame: &[u8]) {
        if !self.parked.has_waiting(id) {
            connections.events.send(Event::Wanted(id));
        }
        if !self.parked.push(Some(id), frame) {
            self.counters.dropped_frame(
                Some(&connections.peers[id].counters),
                Reason::QueueFull,
                frame,
            );
        }
    }

    /// Keeps a frame until the node has learnt where it goes.
    #[cold]
    pub(super) fn park_unrouted(&mut self, frame: &[u8]) {
        if !self.parked.push(None, frame) {
            self.counters.dropped_frame(None, Reason::QueueFull, frame);
        }
    }

    /// Returns whether the peer takes `frame` whole. If not, the frame is queued in pieces or dropped.
    #[inline]
    pub(super) fn fit(
        &mut self,
        peer: &Peer,
        conn: ConnIndex,
        flow: FlowKey,
        fit: Fit,
        frame: &[u8],
    ) -> bool {
        match fit {
            Fit::Whole => return true,
            Fit::Pieces(pieces) => self.enqueue_pieces(conn, flow, pieces),
            Fit::TooBig => self.refuse(Some(peer), frame, Reason::TooBig),
            Fit::Malformed => {
                self.counters.dropped_frame(Some(&peer.counters), Reason::Malformed, frame)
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

    /// Drops a frame. In IP mode its sender is told why, if ICMP and the rate limit allow.
    #[cold]
    fn refuse(&mut self, peer: Option<&Peer>, bytes: &[u8], reason: Reason) {
        self.counters.dropped_frame(peer.map(|peer| &*peer.counters), reason, bytes);
        let Ok(AnyFrame::Ip(frame)) = self.plane.parse(bytes) else { return };
        // `icmp::reply` cannot tell a subnet's broadcast address from a host's.
        if self.forwarding.target(frame.destination(), 0) == Target::Broadcast {
            return;
        }
        let (error, limiter) = match peer {
            Some(peer) if reason == Reason::TooBig => {
                (icmp::Error::TooBig(peer.mtu), &mut self.refit.too_big)
            }
            _ => (icmp::Error::Unreachable, &mut self.refit.unreachable),
        };
        let mut reply = [0; icmp::MAX_LEN];
        if let Some(len) = icmp::reply(&frame, error, &mut reply)
            && limiter.take(self.now)
        {
            // The drop is counted whether or not the TUN takes the error.
            let _ = self.tun.write(&[reply[..len].into()]);
        }
    }
}
