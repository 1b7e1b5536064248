//! The peers that stand for members of the cluster. They come and go one at a time.

use std::time::Instant;

use super::PeerTable;
use crate::config::{self, Endpoint};
use crate::daemon::node::peer::MemberState;
use crate::daemon::status::PeerState;
use crate::lane::message::Command;
use crate::routing::PeerId;

impl PeerTable {
    /// Adds a member's peer, or changes the one with `id`. New endpoints wait while a connection works.
    pub fn set_member(
        &mut self,
        id: Option<PeerId>,
        mut entry: config::Peer,
        mut state: MemberState,
        now: Instant,
    ) -> PeerId {
        let id = id.unwrap_or_else(|| self.insert(entry.clone(), now));
        let (peer, is_alive) = (&mut self.peers[id], state.is_alive);
        let old = peer.member.take();
        for problem in
            state.problems.iter().filter(|it| old.iter().all(|old| !old.problems.contains(it)))
        {
            peer.claim_log.announce(log::Level::Warn, &entry.name, &format!(": {problem}"), now);
        }
        if old.as_ref().map(|it| it.is_alive) != Some(is_alive) && !state.stays_connected {
            self.lanes.iter().for_each(|lane| lane.commands.send(Command::OnDemand(id, is_alive)));
        }
        let is_new = old.is_none();
        match old {
            Some(old) => (state.wanted_until, state.quiet) = (old.wanted_until, old.quiet),
            None => {
                (peer.state, peer.identity) = (PeerState::Idle, Some(entry.allowed_ips[0].addr()))
            }
        }
        let endpoints = std::mem::replace(&mut entry.endpoints, peer.config.endpoints.clone());
        let goes_another_way =
            (entry.transport, entry.setup) != (peer.config.transport, peer.config.setup);
        state.next_endpoints =
            Some(endpoints).filter(|it| *it != entry.endpoints || goes_another_way);
        let has_other_routes = is_new || entry.allowed_ips != peer.config.allowed_ips;
        (peer.config, peer.member) = (entry, Some(state));
        if has_other_routes {
            self.publish(&[id], Vec::new());
        }
        self.poll_soon(id, now);
        id
    }

    /// Gives a peer that has no connection other endpoints.
    pub fn move_peer(&mut self, id: PeerId, endpoints: Vec<Endpoint>, now: Instant) {
        let peer = &mut self.peers[id];
        peer.config.endpoints = endpoints;
        peer.start_over(now);
        peer.set_rails(self.rails.unwrap_or(1), now);
    }

    /// Removes a peer that has no connection, with its routes.
    pub fn remove(&mut self, id: PeerId) {
        let peer = &mut self.peers[id];
        (peer.identity, peer.config.allowed_ips) = (None, Vec::new());
        self.publish(&[id], Vec::new());
        self.remove_unrouted(id);
    }
}
