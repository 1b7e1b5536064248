//! One frame for many peers: a broadcast, a multicast, or an Ethernet frame for an unknown address.

use zerocopy::IntoBytes;

use super::route::{Router, append, frame_in};
use super::{FlowKey, Message};
use crate::buffer::TxBuffer;
use crate::host::Tun;
use crate::lane::conn::ConnIndex;
use crate::lane::connections::Connections;
use crate::lane::counters::Reason;
use crate::link::wire::{HEADER_LEN, Header};

impl<T: Tun> Router<'_, T> {
    /// Gives the frame in `buffer` to each of [`Self::receivers`]. The connected ones share one
    /// message. The frame counts as dropped only if no receiver is connected or waited for.
    pub(super) fn flood(
        &mut self,
        connections: &Connections,
        flow: FlowKey,
        is_housekeeping: bool,
        buffer: &mut TxBuffer,
        len: usize,
    ) {
        let bytes = frame_in(buffer, len);
        let any_waits = self.park_for_unconnected(connections, (!is_housekeeping).then_some(bytes));
        if self.receivers.is_empty() {
            if !any_waits {
                self.counters.dropped_frame(None, Reason::PeerDown, bytes);
            }
            return;
        }
        let Some(buffer) = self.tx.swap(buffer) else {
            return self.counters.dropped_frame(None, Reason::QueueFull, frame_in(buffer, len));
        };
        let message = self.shared_message(connections, buffer, len);
        let bytes = frame_in(&message.buffer, len);
        let frame = self.plane.parse(bytes).expect("it parsed before");
        for place in 0..self.receivers.len() {
            let peer = &connections.peers[self.receivers[place]];
            if !is_housekeeping {
                peer.counters.note_activity();
            }
            if let Some(conn) = peer.conn_for(flow)
                && self.fit(peer, conn, flow, frame.fit(peer.mtu, peer.offloads), bytes)
            {
                self.tx.enqueue_shared(conn, flow, &message, self.now);
            }
        }
        self.tx.pool_mut().release(message.buffer);
    }

    /// Takes the peers without a connection out of [`Self::receivers`], and parks `frame` for each
    /// whose frames wait. Returns whether there was such a peer.
    pub(super) fn park_for_unconnected(
        &mut self,
        connections: &Connections,
        frame: Option<&[u8]>,
    ) -> bool {
        let mut receivers = std::mem::take(self.receivers);
        let mut any_waits = false;
        receivers.retain(|&id| {
            let peer = &connections.peers[id];
            let is_connected = !peer.active.is_empty();
            if !is_connected && peer.frames_wait {
                any_waits = true;
                if let Some(frame) = frame {
                    self.park(connections, id, frame);
                }
            }
            is_connected
        });
        *self.receivers = receivers;
        any_waits
    }

    /// Makes the frame in `buffer` a message that each of [`Self::receivers`] can be sent as it is.
    fn shared_message(
        &self,
        connections: &Connections,
        mut buffer: TxBuffer,
        frame_len: usize,
    ) -> Message {
        let lacks_credit = |&index: &ConnIndex| {
            let conn = &connections.conns[index];
            !conn.stalled && !conn.credits.may_send(false) && self.tx.backlog(index).packets > 0
        };
        let mut conns = self.receivers.iter().flat_map(|&id| &connections.peers[id].conns);
        let header = Header::new(self.plane.data_kind(), None, conns.any(lacks_credit));
        buffer.bytes_mut()[..HEADER_LEN].copy_from_slice(header.as_bytes());
        let (len, load) = append(&mut buffer, HEADER_LEN, frame_len);
        Message { buffer, len, load, shared: true }
    }
}
