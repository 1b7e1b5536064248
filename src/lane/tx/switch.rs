//! From an Ethernet frame to a connection's queue: that of the peer which has its destination, or
//! else every peer's. Only frames from the TAP come here, so none passes from one peer to another.

use super::FlowKey;
use super::route::{Router, append, frame_in};
use crate::buffer::TxBuffer;
use crate::host::Tun;
use crate::lane::conn::ConnIndex;
use crate::lane::connections::Connections;
use crate::lane::counters::Reason;
use crate::lane::learner::Learner;
use crate::lane::peer::Peer;
use crate::lane::ring::PLACED_AT;
use crate::link::wire::{FIRST_FRAME, HEADER_LEN};
use crate::packet::{EthernetFrame, Fit, OFFLOAD_LEN, Pieces};
use crate::routing::PeerId;

impl<T: Tun> Router<'_, T> {
    pub(super) fn switch(
        &mut self,
        learner: &mut Learner,
        connections: &mut Connections,
        buffer: &mut TxBuffer,
        len: usize,
    ) {
        let bytes = frame_in(buffer, len);
        let Ok(frame) = EthernetFrame::parse(bytes) else {
            return self.counters.dropped_frame(None, Reason::Malformed, bytes);
        };
        let flow = FlowKey::new(frame.flow_hash());
        let is_new_here = learner.learn_local(frame.source(), self.now);
        let target = learner.peer_of(frame.destination(), self.now);
        if let Some(id) = target.filter(|&id| connections.peers.contains_key(id)) {
            if is_new_here {
                self.tell_peers(connections, Some(id), flow, &frame);
            }
            let peer = &connections.peers[id];
            if let Some(index) = peer.conn_for(flow) {
                self.note_flow(&mut connections.conns[index], index, flow, len);
                if self.fit_ethernet(peer, index, flow, &frame) {
                    let (len, load) = append(buffer, HEADER_LEN, len);
                    self.tx.enqueue(index, flow, buffer, len, load, self.now);
                }
                return;
            }
            // Once its peer is down, the address may be anywhere.
            if self.now < peer.wait_until {
                return self.park(connections, id, bytes);
            }
        }
        if !learner.may_flood(frame.source(), frame.destination(), self.now) {
            if is_new_here {
                self.tell_peers(connections, None, flow, &frame);
            }
            return self.counters.dropped_frame(None, Reason::FloodLimit, bytes);
        }
        let is_kept = self.keep_for_awaited_peers(connections, None, bytes);
        let peers = || connections.peers.values();
        let Some(message) = self.share(connections, peers, is_kept, buffer, len) else { return };
        let frame = EthernetFrame::parse(frame_in(&message.buffer, len)).expect("it parsed before");
        for peer in peers() {
            if let Some(conn) = peer.conn_for(flow)
                && self.fit_ethernet(peer, conn, flow, &frame)
            {
                self.tx.enqueue_shared(conn, flow, &message, self.now);
            }
        }
        self.tx.pool_mut().release(message.buffer);
    }

    /// Shows the source of `frame` to all peers but `receiver`, which gets the frame itself. They
    /// may still know that address on the node from which it has moved.
    #[cold]
    fn tell_peers(
        &mut self,
        connections: &mut Connections,
        receiver: Option<PeerId>,
        flow: FlowKey,
        frame: &EthernetFrame,
    ) {
        let learning = frame.learning_frame();
        self.keep_for_awaited_peers(connections, receiver, &learning);
        let others = connections.peers.iter().filter(|&(id, _)| Some(id) != receiver);
        for conn in others.filter_map(|(_, peer)| peer.conn_for(flow)) {
            self.enqueue_pieces(conn, flow, Pieces::finished(&learning[OFFLOAD_LEN..], None));
        }
    }

    /// Keeps a copy of a frame for each peer that is expected to connect at any moment, and says
    /// whether there is one.
    fn keep_for_awaited_peers(
        &mut self,
        connections: &mut Connections,
        except: Option<PeerId>,
        frame: &[u8],
    ) -> bool {
        let awaited = connections.peers.iter().filter(|&(id, peer)| {
            peer.active.is_empty() && self.now < peer.wait_until && Some(id) != except
        });
        let awaited = Vec::from_iter(awaited.map(|(id, _)| id));
        awaited.iter().for_each(|&id| self.park(connections, id, frame));
        !awaited.is_empty()
    }

    /// Returns whether the peer takes the frame whole. If not, it is queued in pieces or dropped.
    pub(super) fn fit_ethernet(
        &mut self,
        peer: &Peer,
        conn: ConnIndex,
        flow: FlowKey,
        frame: &EthernetFrame,
    ) -> bool {
        let drop =
            |reason| self.counters.dropped_frame(Some(&peer.counters), reason, frame.bytes());
        match frame.fit(peer.mtu, peer.offloads, PLACED_AT - FIRST_FRAME) {
            Fit::Whole => return true,
            Fit::Pieces(pieces) => self.enqueue_pieces(conn, flow, pieces),
            Fit::TooBig => drop(Reason::TooBig),
            Fit::Malformed => drop(Reason::Malformed),
        }
        false
    }
}
