//! Taking a new config. A connection ends only if the new one would not have allowed it, or
//! would have made it elsewhere.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use super::Node;
use super::conn::Step;
use super::peer::Peer;
use crate::config::{Config, Key};
use crate::lane::message::Command;
use crate::link::handshake::Identity;
use crate::packet::Routes;

impl Node {
    /// Applies all of `config`, whose name, MTU and tuning must be those that the node has.
    /// Listeners follow at the next [`Self::listen`].
    pub fn reconfigure(&mut self, config: Config, keys: Vec<Key>, now: Instant) {
        let (old, new) = (&self.config.interface, &config.interface);
        let renamed = old.identity() != new.identity();
        let moved = (old.port, old.tcp_port) != (new.port, new.tcp_port);
        let entries: BTreeMap<_, _> = config.peers.iter().map(|peer| (&peer.name, peer)).collect();
        let is_rewired = |peer: &Peer| {
            entries.get(&peer.config.name).is_none_or(|entry| {
                let same = (&entry.endpoints, entry.transport)
                    == (&peer.config.endpoints, peer.config.transport);
                renamed || moved || !same
            })
        };
        let rewired: BTreeSet<_> = self
            .peers
            .iter()
            .filter(|(_, peer)| is_rewired(peer))
            .map(|(index, _)| index)
            .collect();
        let rekeyed = keys != self.keys;
        self.close_where(
            |(_, conn)| {
                rewired.contains(&conn.peer)
                    || match &conn.step {
                        Step::Up { key: Some(key), .. } => !keys.contains(key),
                        _ => rekeyed,
                    }
            },
            now,
        );

        for &index in &rewired {
            self.unschedule(index);
            if !entries.contains_key(&self.peers[index].config.name) {
                self.peers.remove(index);
            }
        }
        let mut additions = entries;
        for (index, peer) in &mut self.peers {
            peer.config = additions.remove(&peer.config.name).expect("it was not removed").clone();
            if rewired.contains(&index) {
                peer.start_over(now);
            }
        }
        for entry in additions.into_values() {
            self.peers.insert(Peer::new(entry.clone(), self.lanes.len(), now));
        }

        if renamed {
            self.identity =
                Identity::new(new.identity(), u64::from_le_bytes(super::random(&mut self.entropy)));
        }
        (self.config, self.keys) = (config, keys);
        self.publish_routes(now);
        self.hurry(now);
    }

    fn publish_routes(&mut self, now: Instant) {
        let prefixes = self
            .peers
            .iter()
            .flat_map(|(index, peer)| peer.config.allowed_ips.iter().map(move |&net| (net, index)));
        self.routes = Arc::new(Routes::new(prefixes, &self.config.interface.addresses));

        let is_disowned = |&(index, peer): &(usize, &Peer)| {
            peer.known
                .is_some_and(|(identity, _)| self.routes.peer(identity.address()) != Some(index))
        };
        let disowned: BTreeSet<_> =
            self.peers.iter().filter(is_disowned).map(|(index, _)| index).collect();
        self.close_where(|(_, conn)| disowned.contains(&conn.peer), now);

        let bound = self.peers.iter().next_back().map_or(0, |(index, _)| index + 1);
        for lane in 0..self.lanes.len() {
            let peers = (0..bound)
                .map(|index| Some(self.peers.get(index)?.counters[lane].clone()))
                .collect();
            let broadcast = self.config.interface.broadcast;
            self.tell(lane, Command::Configure { routes: self.routes.clone(), peers, broadcast });
        }
    }
}
