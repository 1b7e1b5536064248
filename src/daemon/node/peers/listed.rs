//! The peers that the config lists.

use std::collections::BTreeSet;
use std::time::Instant;

use rustc_hash::FxHashMap;

use super::PeerTable;
use crate::config::Config;
use crate::daemon::node::peer::{Entry, Peer};
use crate::link::peer::{Input, Liveness, Local, Settings, Want};
use crate::routing::{Change, MAIN_TABLE, PeerId};

impl PeerTable {
    /// Gives the listed peers a new config. A node keeps its connections when its entry is renamed,
    /// or when it was a member. Returns the peers that are no longer listed, to be reused or removed.
    pub fn apply(&mut self, config: &Config, local: Local, now: Instant) -> BTreeSet<PeerId> {
        self.local = local.into();
        let listed = self.peers.iter().filter(|(_, peer)| peer.entry.member.is_none());
        let mut by_name = FxHashMap::from_iter(listed.map(|(id, it)| (it.entry.name.clone(), id)));
        let named = Vec::from_iter(config.peers.iter().map(|peer| by_name.remove(&peer.name)));
        let mut dropped = BTreeSet::from_iter(by_name.into_values());

        for (peer, named) in config.peers.iter().zip(named) {
            let same_node = Peer::hosts(&peer.allowed_ips).find_map(|host| {
                let id = self.directory.peer(host)?;
                let is_free = self.peers[id].entry.member.is_some() || dropped.contains(&id);
                (is_free && self.peers[id].identity == Some(host)).then_some(id)
            });
            if let Some(id) = same_node {
                self.peers[id].announced.keep_claims();
            }
            let entry = Entry {
                name: peer.name.clone(),
                allowed_ips: peer.allowed_ips.clone(),
                ..Entry::default()
            };
            let settings = Settings {
                spares: Vec::new(),
                local: self.local.clone(),
                endpoints: peer.endpoints.clone(),
                transport: peer.transport,
                setup: peer.setup,
                encrypt: peer.encrypt,
                want: Want::Always,
                liveness: Liveness::Unknown,
            };
            dropped.remove(&self.set(named.or(same_node), entry, settings, now));
        }

        let interface = &config.interface;
        self.route([
            Change::Local {
                addresses: interface.addresses.clone(),
                broadcast: interface.broadcast,
            },
            Change::SourceCheck(interface.source_check),
            Change::PrefixesInMain(interface.table == Some(MAIN_TABLE)),
        ]);
        if self.floating_ranges != interface.floating {
            self.floating_ranges.clone_from(&interface.floating);
            self.changed.extend(self.peers.keys());
        }
        dropped
    }

    /// Disconnects each listed peer whose proved identity is no longer among its `allowed-ips`.
    pub fn drop_foreign_identities(&mut self, now: Instant) {
        for id in Vec::from_iter(self.ids()) {
            let peer = &mut self.peers[id];
            let is_foreign = |identity: &mut _| self.directory.peer(*identity) != Some(id);
            if peer.entry.member.is_none() && peer.identity.take_if(is_foreign).is_some() {
                self.handle(id, Input::Disconnect, now);
            }
        }
    }
}
