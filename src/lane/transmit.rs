//! From the TUN to a peer's queue: read, route, fit to the peer's terms, pack.

use std::io;
use std::time::Instant;

use arrayvec::ArrayVec;
use zerocopy::IntoBytes;

use super::Lane;
use super::counters::{Load, Reason};
use super::peer::{MAX_QUEUE, MAX_WAITING, Message};
use super::ring::PLACED_AT;
use crate::buffer::TxBuffer;
use crate::host::{BATCH, Tun};
use crate::link::wire::{self, FIRST_FRAME, FULL_MESSAGE, HEADER_LEN, Header, Kind, LENGTH_LEN};
use crate::packet::{Fit, Frame, OFFLOAD_LEN, Pieces, icmp};

/// Packets read in one turn.
const READ_BUDGET: usize = 128;
/// Just less than a full offloaded frame.
const STRIDE: usize = 63 << 10;
/// What is queued for a peer is posted once it is this many messages.
const POST_MESSAGES: usize = 16;
/// The longest frame that is copied in order to share a message.
const PACK_LIMIT: usize = 4096;

/// Where a frame goes in a buffer, so that the buffer can be sent as it is.
fn frame_space(buffer: &mut TxBuffer) -> &mut [u8] {
    &mut buffer.bytes_mut()[FIRST_FRAME..PLACED_AT]
}

fn frame_in(buffer: &TxBuffer, len: usize) -> &[u8] {
    &buffer.bytes()[FIRST_FRAME..][..len]
}

/// Makes a buffer that holds a frame of `len` bytes a message.
fn message(mut buffer: TxBuffer, len: usize, choice: usize) -> Message {
    buffer.bytes_mut()[HEADER_LEN..FIRST_FRAME].copy_from_slice(wire::frame_prefix(len).as_bytes());
    let load = Load { packets: 1, bytes: len - OFFLOAD_LEN };
    Message { buffer, len: FIRST_FRAME + len, load, choice, broadcast: false }
}

impl<T: Tun> Lane<T> {
    pub(super) fn wants_tun(&self) -> bool {
        self.counters.tun_failed.get() == 0
            && !self.peers.all_congested()
            && !self.is_out_of_buffers()
    }

    /// Whether the next packet would find no buffer, whichever peer it is for. That ends with a
    /// completion, a grant or a stall, each of which wakes the lane.
    fn is_out_of_buffers(&self) -> bool {
        // No peer can have had its share yet, even at two work requests for each buffer.
        if self.tx.available() > self.tx.total() * 2 / 3 {
            return false;
        }
        // An empty pool is refilled from a backlog, but a live peer's only message is none.
        let mut responsive = self
            .peers
            .iter()
            .filter(|(_, peer)| !peer.active.is_empty() && !peer.stalled)
            .peekable();
        (responsive.peek().is_some() && responsive.all(|(index, _)| !self.has_room(index)))
            || (self.tx.available() == 0
                && self
                    .peers
                    .iter()
                    .all(|(_, peer)| peer.queue.len() <= usize::from(!peer.stalled)))
    }

    /// The bytes to read in one turn. An idle device gets each large frame at once, and the same
    /// few buffers go round and stay in the cache. One with a backlog loses nothing by waiting for a
    /// longer chain, which saves doorbells and completions.
    fn read_allowance(&self) -> usize {
        STRIDE * (1 + self.in_flight()).min(POST_MESSAGES)
    }

    /// Reads what the TUN has, up to a bound, and sends it. Returns whether it had anything.
    pub(super) fn transmit(&mut self, now: Instant) -> bool {
        let mut buffer = self.read_buffer.take().expect("put back after each use");
        let (mut packets, mut bytes) = (0, 0);
        // Each empty read in a batch costs what a full one saves, so batches wait for a long run
        // of small packets, which may have begun in a turn that was cut short.
        let mut small = std::mem::take(&mut self.small_run);
        let allowance = self.read_allowance();
        let is_spent = |packets, bytes| packets >= READ_BUDGET || bytes >= allowance;
        while !is_spent(packets, bytes) && self.wants_tun() {
            if small >= BATCH && self.tx.available() > BATCH + self.tx.total() / 2 {
                let (read, all_small) = self.transmit_batch(now);
                packets += read;
                small *= usize::from(all_small);
                if read < BATCH {
                    break;
                }
                continue;
            }
            let Some(len) = self.read(&mut buffer) else { break };
            small = if len <= PACK_LIMIT { small + 1 } else { 0 };
            self.route(&mut buffer, len, now);
            packets += 1;
            bytes += len;
            // After a quiet spell the packet is probably alone: it goes before we look for more.
            if self.tx.available() == 0 || (packets == 1 && !self.flowing) {
                self.drain_ready(now);
            }
        }
        self.read_buffer = Some(buffer);
        self.drain_ready(now);
        if is_spent(packets, bytes) {
            (self.cut_short, self.small_run) = (true, small);
        }
        self.flowing = packets > 0;
        self.flowing
    }

    /// Reads and routes a batch. Returns how many packets it had, and whether all were small.
    fn transmit_batch(&mut self, now: Instant) -> (usize, bool) {
        let mut buffers: ArrayVec<_, BATCH> =
            std::iter::from_fn(|| self.tx.take()).take(BATCH).collect();
        let mut spaces: ArrayVec<_, BATCH> = buffers.iter_mut().map(frame_space).collect();
        let lens = &mut [0; BATCH][..spaces.len()];
        self.tun.read_many(&mut spaces, lens);
        drop(spaces);
        for (buffer, &len) in buffers.iter_mut().zip(&*lens).filter(|(_, len)| **len > 0) {
            self.route(buffer, len, now);
        }
        buffers.into_iter().rev().for_each(|buffer| self.tx.release(buffer));
        (lens.iter().filter(|&&len| len > 0).count(), lens.iter().all(|&len| len <= PACK_LIMIT))
    }

    fn read(&mut self, buffer: &mut TxBuffer) -> Option<usize> {
        match self.tun.read(frame_space(buffer)) {
            Ok(len) => Some(len),
            Err(error) => {
                if !matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) {
                    self.counters.tun_failed.set(1);
                }
                None
            }
        }
    }

    /// Sends on the frame in `buffer`. If the buffer itself is kept, a free one takes its place.
    fn route(&mut self, buffer: &mut TxBuffer, len: usize, now: Instant) {
        let Ok(frame) = Frame::parse(frame_in(buffer, len)) else {
            return self.counters.dropped(None, Reason::Malformed, 1);
        };
        let destination = frame.destination();
        if self.routes.is_broadcast(destination) {
            return self.flood(buffer, len, now);
        }
        let neighbour = match destination {
            std::net::IpAddr::V6(v6) if v6.is_unicast_link_local() => {
                self.neighbours.get(&destination)
            }
            _ => None,
        };
        let Some(peer) = neighbour.copied().or_else(|| self.routes.peer(destination)) else {
            return self.refuse(None, &frame, Reason::NoRoute, now);
        };
        if self.peers[peer].active.is_empty() {
            if !self.may_wait(peer, now) {
                return self.refuse(Some(peer), &frame, Reason::PeerDown, now);
            }
            let fresh = self.tx.take().expect("half the pool is free");
            self.peers[peer].waiting.push_back((std::mem::replace(buffer, fresh), len));
            self.next_tick = self.next_tick.min(self.peers[peer].grace);
        } else if let Some(choice) = self.fit(peer, &frame, now)
            && !(self.packs(len) && self.pack(peer, choice, frame_in(buffer, len)))
        {
            self.enqueue(peer, choice, buffer, len, self.has_room(peer), now);
        }
    }

    fn packs(&self, len: usize) -> bool {
        self.tuning.packing && len <= PACK_LIMIT
    }

    /// Picks the frame's connection, if the peer takes the frame whole. Otherwise deals with it.
    fn fit(&mut self, index: usize, frame: &Frame, now: Instant) -> Option<usize> {
        let peer = &self.peers[index];
        let choice = match peer.active.len() {
            1 => 0,
            several => frame.flow_hash() as usize % several,
        };
        match frame.fit(peer.mtu, peer.offloads) {
            Fit::Whole => return Some(choice),
            Fit::Pieces(pieces) => self.enqueue_pieces(index, choice, pieces, now),
            Fit::TooBig => self.refuse(Some(index), frame, Reason::TooBig, now),
            Fit::Malformed => self.counters.dropped(Some(&peer.counters), Reason::Malformed, 1),
        }
        None
    }

    fn enqueue_pieces(&mut self, peer: usize, choice: usize, mut pieces: Pieces, now: Instant) {
        let mut buffer = self.piece_buffer.take().expect("put back after each use");
        // A frame is worth little without all its pieces, so room is judged once for the lot.
        let room = self.has_room(peer);
        while let Some(len) = pieces.next(frame_space(&mut buffer)) {
            // One frame can make hundreds of small pieces, more than any queue holds unpacked.
            if !(len <= PACK_LIMIT && self.pack(peer, choice, frame_in(&buffer, len))) {
                let room = room && self.peers[peer].queue.len() < MAX_QUEUE;
                self.enqueue(peer, choice, &mut buffer, len, room, now);
            }
        }
        self.piece_buffer = Some(buffer);
    }

    fn enqueue(
        &mut self,
        peer: usize,
        choice: usize,
        buffer: &mut TxBuffer,
        len: usize,
        room: bool,
        now: Instant,
    ) {
        match room.then(|| self.fresh_buffer()).flatten() {
            Some(fresh) => {
                self.push(peer, message(std::mem::replace(buffer, fresh), len, choice), now)
            }
            None => self.counters.dropped(Some(&self.peers[peer].counters), Reason::QueueFull, 1),
        }
    }

    /// Adds a frame to the newest message queued for its connection, if there is one with room.
    fn pack(&mut self, peer: usize, choice: usize, frame: &[u8]) -> bool {
        let newest = self.peers[peer].queue.iter_mut().rfind(|message| message.choice == choice);
        let needed = LENGTH_LEN + frame.len();
        let Some(message) = newest.filter(|m| !m.broadcast && m.len + needed <= FULL_MESSAGE)
        else {
            return false;
        };
        let (length, rest) =
            message.buffer.bytes_mut()[message.len..][..needed].split_at_mut(LENGTH_LEN);
        length.copy_from_slice(wire::frame_prefix(frame.len()).as_bytes());
        rest.copy_from_slice(frame);
        message.len += needed;
        message.load.packets += 1;
        message.load.bytes += frame.len() - OFFLOAD_LEN;
        true
    }

    fn push(&mut self, peer: usize, message: Message, now: Instant) {
        self.peers[peer].queue.push_back(message);
        self.peers.wake(peer);
        if self.peers[peer].queue.len() >= POST_MESSAGES.min(self.tx.total() / 4) {
            self.drain(peer, now);
        }
    }

    /// Whether a peer may have one more buffer. None gets more than are left free, so peers that
    /// have stopped taking messages share the pool instead of emptying it.
    fn has_room(&self, peer: usize) -> bool {
        let peer = &self.peers[peer];
        let in_flight = |&conn: &usize| self.shares[self.conns[conn].share].port.in_flight(conn);
        let held = peer.queue.len() + peer.conns.iter().map(in_flight).sum::<usize>();
        peer.queue.len() < MAX_QUEUE && held < self.tx.available().max(self.tx.total() / 8)
    }

    /// A free buffer; if need be, at the expense of the peer with the longest queue.
    fn fresh_buffer(&mut self) -> Option<TxBuffer> {
        while self.tx.available() == 0 {
            let (index, _) = self.peers.iter().max_by_key(|(_, peer)| peer.queue.len())?;
            let peer = &mut self.peers[index];
            let message = peer.queue.pop_back()?;
            self.counters.dropped(Some(&peer.counters), Reason::QueueFull, message.load.packets);
            self.tx.release(message.buffer);
            self.peers.recount(index);
        }
        self.tx.take()
    }

    /// Gives every connected peer a handle to the same message.
    fn flood(&mut self, buffer: &mut TxBuffer, len: usize, now: Instant) {
        if !self.broadcast {
            return self.counters.dropped(None, Reason::BroadcastOff, 1);
        }
        if self.peers.iter().all(|(_, peer)| peer.active.is_empty()) {
            return self.counters.dropped(None, Reason::PeerDown, 1);
        }
        let Some(fresh) = self.fresh_buffer() else {
            return self.counters.dropped(None, Reason::QueueFull, 1);
        };
        let mut shared = message(std::mem::replace(buffer, fresh), len, 0);
        let hungry = self.peers.iter().any(|(_, peer)| !peer.stalled && peer.queue.len() > 1);
        let header = Header::new(Kind::Data, None, hungry);
        shared.buffer.bytes_mut()[..HEADER_LEN].copy_from_slice(header.as_bytes());
        let bytes = frame_in(&shared.buffer, len);
        let frame = Frame::parse(bytes).expect("it parsed a moment ago");

        for peer in 0..self.peers.bound() {
            if self.peers.get(peer).is_none_or(|peer| peer.active.is_empty()) {
                continue;
            }
            let Some(choice) = self.fit(peer, &frame, now) else { continue };
            if self.packs(len) && self.pack(peer, choice, bytes) {
                continue;
            }
            if self.has_room(peer) {
                let copy =
                    Message { buffer: shared.buffer.share(), choice, broadcast: true, ..shared };
                self.push(peer, copy, now);
            } else {
                self.counters.dropped(Some(&self.peers[peer].counters), Reason::QueueFull, 1);
            }
        }
        self.tx.release(shared.buffer);
    }

    fn may_wait(&self, peer: usize, now: Instant) -> bool {
        let peer = &self.peers[peer];
        now < peer.grace
            && peer.waiting.len() < MAX_WAITING
            && self.tx.available() > self.tx.total() / 2
    }

    /// Sends what waited for a peer that is now connected.
    pub(super) fn release_waiting(&mut self, peer: usize, now: Instant) {
        for _ in 0..self.peers[peer].waiting.len() {
            let Some((mut buffer, len)) = self.peers[peer].waiting.pop_front() else { break };
            self.route(&mut buffer, len, now);
            self.tx.release(buffer);
        }
    }

    /// Answers what waited for a peer that did not come.
    pub(super) fn give_up_waiting(&mut self, peer: usize, now: Instant) {
        while let Some((buffer, len)) = self.peers[peer].waiting.pop_front() {
            if let Ok(frame) = Frame::parse(frame_in(&buffer, len)) {
                self.refuse(Some(peer), &frame, Reason::PeerDown, now);
            }
            self.tx.release(buffer);
        }
    }

    /// Drops a frame, and tells its sender why if ICMP and the rate limit allow.
    fn refuse(&mut self, peer: Option<usize>, frame: &Frame, reason: Reason, now: Instant) {
        let peer = peer.map(|peer| &self.peers[peer]);
        self.counters.dropped(peer.map(|peer| &*peer.counters), reason, 1);
        let error = match peer {
            Some(peer) if reason == Reason::TooBig => icmp::Error::TooBig(peer.mtu),
            _ => icmp::Error::Unreachable,
        };
        let mut reply = [0; icmp::MAX_LEN];
        if let Some(len) = icmp::reply(frame, error, &mut reply)
            && self.icmp.allow(now)
        {
            // The drop is counted already, and an error about it is a courtesy.
            let _ = self.tun.write(&[reply[..len].into()]);
        }
    }
}
