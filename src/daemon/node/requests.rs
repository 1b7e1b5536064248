//! What `rctun ping` and `rctun forget` ask of a node.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Instant;

use ipnet::IpNet;

use super::Node;
use crate::cluster::CannotForget;
use crate::daemon::status;
use crate::lane::message::Command;
use crate::link::peer::Input;

impl Node {
    /// Wakes the peers whose `allowed_ips` start with one of `wanted`, and has each of their connections
    /// measure its round trip. Returns their status from before that.
    pub fn ping(&mut self, wanted: &[IpNet], now: Instant) -> Vec<status::Peer> {
        let wanted = BTreeSet::from_iter(wanted);
        let is_wanted = |&id: &_| {
            self.peers[id].entry.allowed_ips.first().is_some_and(|first| wanted.contains(first))
        };
        let mut statuses = Vec::new();
        for id in Vec::from_iter(self.peers.ids().filter(is_wanted)) {
            statuses.push(self.peer_status(id, now));
            for conn in self.peers[id].link.current() {
                self.connector.tell_lane(conn.key, Command::Probe(conn.key));
            }
            self.peers.handle(id, Input::Pinged, now);
        }
        self.settle(now);
        statuses
    }

    /// Has every node forget the absent member `identity`. None if this node is in no cluster.
    pub fn forget(&mut self, identity: IpAddr, now: Instant) -> Option<Result<(), CannotForget>> {
        let outcome = self.members.forget(identity, now)?;
        if outcome.is_ok() {
            log::info!("telling every node to forget {identity}");
        }
        Some(outcome)
    }
}
