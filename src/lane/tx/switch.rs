//! From an Ethernet frame to a connection's queue: that of the peer which has its destination, or
//! else every peer's. Only frames from the TAP come here, so none passes from one peer to another.

use super::FlowKey;
use super::route::{Router, frame_in};
use crate::buffer::TxBuffer;
use crate::host::Tun;
use crate::lane::connections::Connections;
use crate::lane::counters::Reason;
use crate::lane::message::Unknown;
use crate::lane::plane::MAX_ETHERNET_FRAME;
use crate::lane::switch::Switch;
use crate::packet::{EthernetFrame, OFFLOAD_LEN, Pieces};
use crate::routing::PeerId;

impl<T: Tun> Router<'_, T> {
    pub(super) fn switch(
        &mut self,
        switch: &mut Switch,
        connections: &Connections,
        buffer: &mut TxBuffer,
        len: usize,
    ) {
        let bytes = frame_in(buffer, len);
        let Ok(frame) = EthernetFrame::parse(bytes) else {
            return self.counters.dropped_frame(None, Reason::Malformed, bytes);
        };
        let flow = FlowKey::new(frame.flow_hash());
        let is_new_here = switch.learn_local(frame.source(), self.now);
        let target = switch.peer_of(frame.destination(), self.now);
        if let Some(id) = target.filter(|&id| connections.peers.contains_key(id)) {
            if is_new_here {
                self.tell_peers(connections, Some(id), flow, &frame);
            }
            let peer = &connections.peers[id];
            if let Some(index) = peer.conn_for(flow) {
                peer.counters.note_activity();
                let fit = frame.fit(peer.mtu, peer.offloads, MAX_ETHERNET_FRAME);
                if self.fit(peer, index, flow, fit, bytes) {
                    self.enqueue(index, flow, buffer, len);
                }
                return;
            }
            // Once its peer is down, the address may be anywhere.
            if peer.frames_wait {
                return self.park(connections, id, bytes);
            }
        }
        if self.unknown == Unknown::Peers {
            return self.park_unrouted(bytes);
        }
        if !switch.may_flood(&frame, self.now) {
            if is_new_here {
                self.tell_peers(connections, None, flow, &frame);
            }
            return self.counters.dropped_frame(None, Reason::FloodLimit, bytes);
        }
        self.receivers.clear();
        self.receivers.extend(connections.peers.keys());
        // No Ethernet frame is housekeeping: hosts on a switch depend on neighbour discovery.
        self.flood(connections, flow, false, buffer, len);
    }

    /// Shows the source of `frame` to all peers but `receiver`, which gets the frame itself. They
    /// may still know that address on the node from which it has moved.
    #[cold]
    fn tell_peers(
        &mut self,
        connections: &Connections,
        receiver: Option<PeerId>,
        flow: FlowKey,
        frame: &EthernetFrame,
    ) {
        let learning = frame.learning_frame();
        self.receivers.clear();
        self.receivers.extend(connections.peers.keys().filter(|&id| Some(id) != receiver));
        self.park_for_unconnected(connections, Some(&learning));
        for place in 0..self.receivers.len() {
            if let Some(conn) = connections.peers[self.receivers[place]].conn_for(flow) {
                self.enqueue_pieces(conn, flow, Pieces::finished(&learning[OFFLOAD_LEN..], None));
            }
        }
    }
}
