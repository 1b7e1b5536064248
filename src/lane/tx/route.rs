//! From a frame to a connection's queue: find the peer, and fit the frame to its terms.

use std::time::Instant;

use zerocopy::IntoBytes;

use super::queues::SMALL_FRAME;
use super::{FlowKey, Message};
use crate::buffer::TxBuffer;
use crate::host::Tun;
use crate::lane::Lane;
use crate::lane::conn::Conn;
use crate::lane::counters::{Load, Reason};
use crate::lane::ring::PLACED_AT;
use crate::link::wire::{self, FIRST_FRAME, HEADER_LEN, Header, Kind, LENGTH_LEN};
use crate::packet::{Fit, Frame, OFFLOAD_LEN, Pieces, icmp};

/// Where a frame goes in a buffer, so that the buffer can be sent as it is.
pub(super) fn frame_space(buffer: &mut TxBuffer) -> &mut [u8] {
    &mut buffer.bytes_mut()[FIRST_FRAME..PLACED_AT]
}

fn frame_in(buffer: &TxBuffer, len: usize) -> &[u8] {
    &buffer.bytes()[FIRST_FRAME..][..len]
}

/// Puts its length before a frame that lies behind the first `end` bytes of a message. Returns the
/// message's new length, and what the frame adds to its load.
fn append(buffer: &mut TxBuffer, end: usize, len: usize) -> (usize, Load) {
    buffer.bytes_mut()[end..][..LENGTH_LEN].copy_from_slice(wire::frame_prefix(len).as_bytes());
    (end + LENGTH_LEN + len, Load { packets: 1, bytes: len - OFFLOAD_LEN })
}

impl<T: Tun> Lane<T> {
    /// Queues the frame in `buffer`. If the buffer itself is kept, a free one takes its place.
    pub(super) fn route(&mut self, buffer: &mut TxBuffer, len: usize, now: Instant) {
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
        let flow = FlowKey::new(frame.flow_hash());
        let Some(conn) = self.peers[peer].conn_for(flow) else {
            return self.wait_for_peer(peer, buffer, len, now);
        };
        self.lone_flow.packet_queued(conn, flow, now);
        let record = &mut self.conns[conn];
        if len > SMALL_FRAME {
            record.bulk_flow = Some(flow);
        } else if record.bulk_flow != Some(flow) {
            record.flight.small_packet_queued(now);
        }
        if self.fit(conn, flow, &frame, now) {
            let (len, load) = append(buffer, HEADER_LEN, len);
            self.tx.enqueue(conn, flow, buffer, len, load, now);
        }
    }

    /// Returns whether a connection's peer takes the frame whole. If not, the frame is dealt with.
    fn fit(&mut self, conn: usize, flow: FlowKey, frame: &Frame, now: Instant) -> bool {
        let index = self.conns[conn].peer;
        let peer = &self.peers[index];
        match frame.fit(peer.mtu, peer.offloads) {
            Fit::Whole => return true,
            Fit::Pieces(pieces) => self.enqueue_pieces(conn, flow, pieces, now),
            Fit::TooBig => self.refuse(Some(index), frame, Reason::TooBig, now),
            Fit::Malformed => self.counters.dropped(Some(&peer.counters), Reason::Malformed, 1),
        }
        false
    }

    /// Queues the pieces of a frame, as many to a message as fit.
    fn enqueue_pieces(&mut self, conn: usize, flow: FlowKey, mut pieces: Pieces, now: Instant) {
        let mut buffer = self.piece_buffer.take().expect("put back after each use");
        let (mut end, mut load) = (HEADER_LEN, Load::default());
        loop {
            // A first piece may be as long as a frame. One that is packed must leave a full message.
            let limit = if end == HEADER_LEN { PLACED_AT } else { wire::FULL_MESSAGE };
            let room = buffer.bytes_mut().get_mut(end + LENGTH_LEN..limit).unwrap_or_default();
            if let Some(len) = pieces.next(room) {
                let (new_end, added) = append(&mut buffer, end, len);
                end = new_end;
                load += added;
            } else if end > HEADER_LEN {
                self.tx.enqueue(conn, flow, &mut buffer, end, load, now);
                (end, load) = (HEADER_LEN, Load::default());
            } else {
                break;
            }
        }
        self.piece_buffer = Some(buffer);
    }

    /// Gives every connected peer a handle to the same message.
    fn flood(&mut self, buffer: &mut TxBuffer, frame_len: usize, now: Instant) {
        if !self.broadcast {
            return self.counters.dropped(None, Reason::BroadcastOff, 1);
        }
        if self.peers.iter().all(|peer| peer.active.is_empty()) {
            return self.counters.dropped(None, Reason::PeerDown, 1);
        }
        let Some(mut buffer) = self.tx.swap(buffer) else {
            return self.counters.dropped(None, Reason::QueueFull, 1);
        };
        let lacks_credit = |(index, conn): (usize, &Conn)| {
            !conn.stalled && !conn.credits.may_send(false) && self.tx.backlog(index).packets > 0
        };
        let header = Header::new(Kind::Data, None, self.conns.iter().any(lacks_credit));
        buffer.bytes_mut()[..HEADER_LEN].copy_from_slice(header.as_bytes());
        let (len, load) = append(&mut buffer, HEADER_LEN, frame_len);
        let message = Message { buffer, len, load, shared: true };
        let frame = Frame::parse(frame_in(&message.buffer, frame_len)).expect("it parsed before");
        let flow = FlowKey::new(frame.flow_hash());

        for peer in 0..self.peers.bound() {
            if let Some(conn) = self.peers.get(peer).and_then(|peer| peer.conn_for(flow))
                && self.fit(conn, flow, &frame, now)
            {
                self.tx.enqueue_shared(conn, flow, &message, now);
            }
        }
        self.tx.pool_mut().release(message.buffer);
    }

    /// Keeps a frame for a peer that may be about to connect, or else refuses it.
    fn wait_for_peer(&mut self, peer: usize, buffer: &mut TxBuffer, len: usize, now: Instant) {
        let grace = self.peers[peer].grace;
        if now < grace && self.tx.keep_waiting(peer, buffer, len) {
            self.next_tick = self.next_tick.min(grace);
        } else {
            self.refuse_for_down_peer(peer, buffer, len, now);
        }
    }

    /// Queues what waited for a peer that is now connected.
    pub(in crate::lane) fn release_waiting(&mut self, peer: usize, now: Instant) {
        while let Some((mut buffer, len)) = self.tx.take_waiting(peer) {
            self.route(&mut buffer, len, now);
            self.tx.pool_mut().release(buffer);
        }
    }

    /// Answers what waited for a peer that did not come.
    pub(in crate::lane) fn give_up_waiting(&mut self, peer: usize, now: Instant) {
        while let Some((buffer, len)) = self.tx.take_waiting(peer) {
            self.refuse_for_down_peer(peer, &buffer, len, now);
            self.tx.pool_mut().release(buffer);
        }
    }

    fn refuse_for_down_peer(&mut self, peer: usize, buffer: &TxBuffer, len: usize, now: Instant) {
        let frame = Frame::parse(frame_in(buffer, len)).expect("it parsed before");
        self.refuse(Some(peer), &frame, Reason::PeerDown, now);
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
