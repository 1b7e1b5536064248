//! The peers, listed or members. Each lane is told of a peer and its addresses as they come and go.

mod announced;
mod members;

use std::net::IpAddr;
use std::ops::{Index, IndexMut};
use std::sync::Arc;
use std::time::Instant;

use ipnet::IpNet;
use rustc_hash::FxHashMap;
use slotmap::SlotMap;

pub(super) use self::announced::Announced;
use super::Lanes;
use super::peer::Peer;
use crate::config::{self, Config};
use crate::lane::message::Command;
use crate::link::dial::Dialer;
use crate::routing::{Change, Claim, Directory, Floating, PeerId};
use crate::schedule::Schedule;

pub(super) struct PeerTable {
    peers: SlotMap<PeerId, Peer>,
    pub directory: Directory,
    /// The claims that lie in `floating_ranges`.
    pub floating: Floating,
    floating_ranges: Vec<IpNet>,
    /// When the connector next has to poll each peer.
    pub due: Schedule<PeerId>,
    lanes: Lanes,
    /// The local ports for connections that are set up over TCP, while any is usable.
    rails: Option<usize>,
}

fn entries(config: &Config) -> FxHashMap<&str, &config::Peer> {
    config.peers.iter().map(|entry| (entry.name.as_str(), entry)).collect()
}

impl PeerTable {
    pub fn new(lanes: Lanes) -> Self {
        let (peers, directory, floating, floating_ranges, due) = Default::default();
        Self { peers, directory, floating, floating_ranges, due, lanes, rails: None }
    }

    pub fn all(&self) -> impl Iterator<Item = &Peer> {
        self.peers.values()
    }

    pub fn ids(&self) -> impl Iterator<Item = PeerId> {
        self.peers.keys()
    }

    pub fn get(&self, id: PeerId) -> Option<&Peer> {
        self.peers.get(id)
    }

    pub fn get_mut(&mut self, id: PeerId) -> Option<&mut Peer> {
        self.peers.get_mut(id)
    }

    pub fn set_rails(&mut self, rails: Option<usize>, now: Instant) {
        if std::mem::replace(&mut self.rails, rails) != rails
            && let Some(rails) = rails
        {
            self.peers.values_mut().for_each(|peer| peer.set_rails(rails, now));
            self.redial_all(Dialer::start_afresh, now);
        }
    }

    /// The peers that `config` drops or reaches in another way, and those that are `affected`.
    pub fn outdated(&self, config: &Config, affected: impl Fn(&Peer) -> bool) -> Vec<PeerId> {
        let entries = entries(config);
        let is_current = |old: &config::Peer| {
            let new = entries.get(old.name.as_str());
            new.is_some_and(|new| {
                (&new.endpoints, new.transport, new.setup)
                    == (&old.endpoints, old.transport, old.setup)
            })
        };
        self.peers
            .iter()
            .filter(|(_, it)| affected(it) || it.member.is_none() && !is_current(&it.config))
            .map(|(id, _)| id)
            .collect()
    }

    /// Takes a new config, once the `outdated` peers have no connection left. A peer whose entry is
    /// unchanged is not touched. Returns those whose proved identity is no longer theirs.
    pub fn apply(&mut self, config: &Config, outdated: &[PeerId], now: Instant) -> Vec<PeerId> {
        let mut entries = entries(config);
        let (mut changed, mut removed) = (Vec::new(), Vec::new());
        for (id, peer) in self.peers.iter_mut().filter(|(_, peer)| peer.member.is_none()) {
            match entries.remove(peer.config.name.as_str()) {
                Some(entry) if *entry == peer.config => continue,
                Some(entry) => peer.config = entry.clone(),
                None => {
                    (peer.identity, peer.config.allowed_ips) = (None, Vec::new());
                    removed.push(id);
                }
            }
            changed.push(id);
        }
        outdated.iter().for_each(|&id| self.peers[id].start_over(now));
        for entry in config.peers.iter().filter(|entry| entries.contains_key(entry.name.as_str())) {
            changed.push(self.insert(entry.clone(), now));
        }
        for &id in changed.iter().chain(outdated) {
            self.peers[id].set_rails(self.rails.unwrap_or(1), now);
            self.redial(id, Dialer::start_afresh, now);
        }

        let config::Interface { addresses, broadcast, source_check, .. } = &config.interface;
        let local = Change::Local { addresses: addresses.clone(), broadcast: *broadcast };
        self.publish(&changed, vec![local, Change::SourceCheck(*source_check)]);
        self.set_floating_ranges(&config.interface.floating);
        removed.into_iter().for_each(|id| self.remove_unrouted(id));
        let is_disowned = |id, identity| self.directory.peer(identity) != Some(id);
        let disowned = self.peers.iter().filter(|(id, peer)| {
            peer.member.is_none() && peer.identity.is_some_and(|it| is_disowned(*id, it))
        });
        let disowned = Vec::from_iter(disowned.map(|(id, _)| id));
        disowned.iter().for_each(|&id| self.set_identity(id, None));
        disowned
    }

    /// Adds a peer that has no routes yet.
    fn insert(&mut self, entry: config::Peer, now: Instant) -> PeerId {
        let id = self.peers.insert(Peer::new(entry, self.lanes.len(), now));
        self.peers[id].set_rails(self.rails.unwrap_or(1), now);
        for (lane, counters) in self.lanes.iter().zip(&self.peers[id].counters) {
            lane.commands.send(Command::AddPeer(id, counters.clone()));
        }
        id
    }

    fn remove_unrouted(&mut self, id: PeerId) {
        self.end_announcements(id);
        self.peers.remove(id);
        self.due.remove(id);
        self.lanes.iter().for_each(|lane| lane.commands.send(Command::RemovePeer(id)));
    }

    /// Gives the peer the link-local address that goes with the identity which it has proved.
    pub fn set_identity(&mut self, id: PeerId, identity: Option<IpAddr>) {
        if std::mem::replace(&mut self.peers[id].identity, identity) != identity {
            self.publish(&[id], Vec::new());
        }
    }

    /// Replaces these peers' routes, in one step with the other `changes`.
    fn publish(&mut self, ids: &[PeerId], mut changes: Vec<Change>) {
        for &id in ids {
            let peer = &mut self.peers[id];
            let old = std::mem::take(&mut peer.published);
            // A new peer has announced nothing yet.
            changes.extend(old.is_empty().then_some(Change::Add(id, Claim::EveryGroup)));
            peer.published = peer.claims();
            changes.extend(old.into_iter().map(|claim| Change::Remove(id, claim)));
            changes.extend(peer.published.iter().map(|&claim| Change::Add(id, claim)));
        }
        changes.iter().for_each(|change| self.directory.apply(change));
        self.route(&changes);
    }

    /// Has each lane apply `changes` in one step.
    pub fn route(&self, changes: &[Change]) {
        if !changes.is_empty() {
            let changes = Arc::<[_]>::from(changes);
            self.lanes.iter().for_each(|lane| lane.commands.send(Command::Route(changes.clone())));
        }
    }

    /// Has the peer polled in this turn.
    pub fn poll_soon(&mut self, id: PeerId, now: Instant) {
        self.due.set_at_latest(id, now);
    }

    /// Makes a peer's calls due, by applying `reset` to each of its dialers.
    pub fn redial(&mut self, id: PeerId, reset: fn(&mut Dialer, Instant), now: Instant) {
        self.peers[id].slots.iter_mut().for_each(|slot| reset(&mut slot.dialer, now));
        self.poll_soon(id, now);
    }

    pub fn redial_all(&mut self, reset: fn(&mut Dialer, Instant), now: Instant) {
        Vec::from_iter(self.peers.keys()).into_iter().for_each(|id| self.redial(id, reset, now));
    }
}

impl Index<PeerId> for PeerTable {
    type Output = Peer;

    fn index(&self, id: PeerId) -> &Peer {
        &self.peers[id]
    }
}

impl IndexMut<PeerId> for PeerTable {
    fn index_mut(&mut self, id: PeerId) -> &mut Peer {
        &mut self.peers[id]
    }
}
