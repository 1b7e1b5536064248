//! The floating addresses and multicast groups that peers announce.
//!
//! A set that came on a connection counts while there is a connection, and afterwards until
//! gossip's is as new. Gossip has no room for a large set of floating addresses, so that one is
//! fetched by connecting.

use std::net::IpAddr;
use std::time::Instant;

use log::Level;

use super::PeerTable;
use crate::cluster::{MAX_FLOATING, Member};
use crate::daemon::node::log::MAX_NAMED;
use crate::link::announce::{FloatingSet, GroupSet};
use crate::link::control::Record;
use crate::link::peer::{Input, PeerState};
use crate::routing::{Destination, FloatingClaim, PeerId, Standing};

#[derive(Default)]
pub(in crate::daemon::node) struct Announced {
    /// The newest sets that came on a connection. Those of an earlier run have the serial number 0.
    floating_set: Option<FloatingSet>,
    group_set: Option<GroupSet>,
    /// What counts now. No groups stand for every group.
    pub floating: Vec<FloatingClaim>,
    pub groups: Option<Vec<IpAddr>>,
}

impl Announced {
    /// The peer's serial numbers start again. Its old claims serve until it has made new ones.
    pub fn restarted(&mut self) {
        self.group_set = None;
        if let Some(set) = &mut self.floating_set {
            set.serial = 0;
        }
    }

    /// Gossip no longer speaks for the peer. Its claims serve until a connection brings new ones.
    pub fn keep_claims(&mut self) {
        self.floating_set.get_or_insert(FloatingSet { serial: 0, claims: self.floating.clone() });
    }

    fn floating_serial(&self) -> u64 {
        self.floating_set.as_ref().map_or(0, |set| set.serial)
    }
}

impl PeerTable {
    /// Takes a record from one of the peer's connections. A set may arrive twice or out of order.
    pub fn receive(&mut self, id: PeerId, record: Record) {
        let peer = &mut self.peers[id];
        let announced = &mut peer.announced;
        match record {
            Record::Floating(set) if set.serial > announced.floating_serial() => {
                announced.floating_set = Some(set);
            }
            Record::Groups(set)
                if announced.group_set.as_ref().is_none_or(|old| set.serial > old.serial) =>
            {
                announced.group_set = Some(set);
            }
            // A version follows the sender's sets, so this run has made no claim.
            Record::Version(version) => {
                peer.version = Some(version);
                announced.floating_set.take_if(|set| set.serial == 0);
            }
            Record::Keys(fingerprints) => peer.key_fingerprints = fingerprints,
            _ => {}
        }
        self.changed.insert(id);
    }

    /// Works out which of a peer's announcements count. `member` is what gossip says of it.
    pub fn review_announcements(&mut self, id: PeerId, member: Option<&Member>, now: Instant) {
        let peer = &mut self.peers[id];
        let announced = &mut peer.announced;
        let serial = member.and_then(|it| it.serial);
        let is_partial =
            serial.is_some() && member.is_some_and(|it| it.floating.len() == MAX_FLOATING);
        if peer.link.current().next().is_none() {
            let is_outdated = |told| member.is_some() && serial.is_none_or(|it| it >= told);
            announced.floating_set.take_if(|set| is_outdated(set.serial) && !is_partial);
            announced.group_set.take_if(|set| is_outdated(set.serial) || !peer.link.packets_wait());
        }
        announced.groups = match &announced.group_set {
            Some(set) => set.groups.clone(),
            None => member.and_then(|it| it.groups.clone()),
        };
        let claims = announced.floating_set.as_ref().map(|set| &set.claims);
        let claims = claims.or(member.map(|it| &it.floating)).cloned().unwrap_or_default();
        let old = std::mem::replace(&mut announced.floating, claims.clone());

        let is_behind = is_partial && serial > Some(announced.floating_serial());
        if is_behind && peer.link.state() == PeerState::Idle {
            self.handle(id, Input::Needed, now);
        }
        for claim in claims.iter().filter(|it| !old.contains(it)) {
            let address = claim.address;
            let is_shared = self.claimants(address).any(|other| other != id);
            let (level, text) = match self.refusal(id, address) {
                Some(refusal) => (Level::Warn, format!(" {refusal}")),
                None if is_shared => (Level::Warn, format!(" claims {address}, as another does")),
                None => (Level::Info, format!(" claims {address}")),
            };
            let peer = &mut self.peers[id];
            peer.address_log.announce(level, &peer.entry.name, &text, now);
        }
    }

    pub fn may_float(&self, address: IpAddr) -> bool {
        self.floating_ranges.iter().any(|range| range.contains(&address))
    }

    /// The present peers that claim a floating address, the newest claim first.
    fn claimants(&self, address: IpAddr) -> impl Iterator<Item = PeerId> {
        let candidates = self.owners.candidates(Destination::Floating(address));
        candidates.filter(|(rank, _)| rank.standing == Standing::Present).map(|(_, id)| id)
    }

    /// Why a peer's claim has no effect, if it has none. Identities change with the peers, so the
    /// lanes check those for each packet.
    fn refusal(&self, id: PeerId, address: IpAddr) -> Option<String> {
        let why =
            match self.directory.owner(address).and_then(|it| self.get(it).filter(|_| it != id)) {
                _ if !self.may_float(address) => {
                    "is outside interface.floating; add it there".into()
                }
                _ if self.directory.is_own(address) => "is this node's own".into(),
                Some(owner) => format!("is peer {}'s own", owner.entry.name),
                None => return None,
            };
        Some(format!("claims {address}, which is refused: it {why}"))
    }

    /// The refused claims of a peer that is present, in words.
    pub fn refused_claims(&self, id: PeerId) -> impl Iterator<Item = String> {
        let peer = &self.peers[id];
        let claims = peer.announced.floating.iter().filter(|_| !peer.link.state().is_absent());
        claims.filter_map(move |it| self.refusal(id, it.address)).take(MAX_NAMED)
    }

    /// The floating addresses whose packets go to this peer.
    pub fn floating_addresses(&self, id: PeerId) -> Vec<IpAddr> {
        let holds = |&address: &IpAddr| {
            self.owners.owner(Destination::Floating(address)) == Some(id)
                && self.refusal(id, address).is_none()
        };
        self.peers[id].announced.floating.iter().map(|it| it.address).filter(holds).collect()
    }

    /// A warning for each address with two standing claims. `own` are this node's.
    pub fn rival_claims(&self, own: &[FloatingClaim]) -> impl Iterator<Item = String> {
        let warning = |address| {
            let peers = self.claimants(address).filter(|&id| self.refusal(id, address).is_none());
            let peers = peers.map(|id| format!("peer {}", self.peers[id].entry.name));
            let here = own.iter().find(|it| it.address == address).map(|_| "this node".into());
            let names = Vec::from_iter(here.into_iter().chain(peers).take(MAX_NAMED));
            let [first, _, ..] = &names[..] else { return None };
            Some(format!(
                "{address} is claimed by {}, and goes to {first}; take it off all nodes but one",
                names.join(" and ")
            ))
        };
        self.owners.floating().filter_map(warning).take(MAX_NAMED)
    }
}
