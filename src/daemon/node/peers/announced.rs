//! The floating addresses and multicast groups that peers announce. None of this needs a connection.
//!
//! Each announcement is a whole set with a serial number, so it may arrive twice or out of order.

use std::net::IpAddr;
use std::time::Instant;

use ipnet::IpNet;
use log::Level;

use super::PeerTable;
use crate::link::announce::{Claims, Memberships};
use crate::routing::{Change, Claim, FloatingClaim, PeerId};

/// The most addresses that get a warning each, and the most that one peer's problems name.
const MOST_NAMED: usize = 8;

/// What one peer has last announced.
#[derive(Default)]
pub(in crate::daemon::node) struct Announced {
    claims: Claims,
    /// Those of the claims that lie in `floating`.
    accepted: Vec<FloatingClaim>,
    pub memberships: Memberships,
}

/// What the lanes hold for a peer that has joined these groups.
fn group_claims(memberships: &Memberships) -> Vec<Claim> {
    match &memberships.groups {
        Some(groups) => groups.iter().copied().map(Claim::Group).collect(),
        None => vec![Claim::EveryGroup],
    }
}

impl PeerTable {
    /// The peer now claims exactly these floating addresses, unless a newer set is known.
    pub fn set_claims(&mut self, id: PeerId, claims: Claims, now: Instant) {
        if claims.serial <= self.peers[id].announced.claims.serial {
            return;
        }
        let old = std::mem::replace(&mut self.peers[id].announced.claims, claims).claims;
        self.accept_claims(id);
        let new = self.peers[id].announced.claims.claims.iter().filter(|it| !old.contains(it));
        for address in Vec::from_iter(new.map(|it| it.address)) {
            let is_shared = self.floating.claimants(address).count() > 1;
            let (level, text) = match self.refusal(id, address) {
                Some(refusal) => (Level::Warn, format!(" {refusal}")),
                None if is_shared => (Level::Warn, format!(" claims {address}, as another does")),
                None => (Level::Info, format!(" claims {address}")),
            };
            let peer = &mut self.peers[id];
            peer.claim_log.announce(level, &peer.config.name, &text, now);
        }
    }

    /// The peer has now joined exactly these groups, unless a newer set is known.
    pub fn set_groups(&mut self, id: PeerId, memberships: Memberships) {
        if memberships.serial > self.peers[id].announced.memberships.serial {
            self.replace_groups(id, memberships);
        }
    }

    /// For a peer that is down or has restarted. Its claims end, it gets every group until it says
    /// otherwise, and its serial numbers may start again.
    pub fn forget_announcements(&mut self, id: PeerId) {
        self.peers[id].announced.claims = Claims::default();
        self.accept_claims(id);
        self.replace_groups(id, Memberships::default());
    }

    /// For a peer without a connection: a live member has what gossip says, and any other nothing.
    pub fn fall_back_on_gossip(&mut self, id: PeerId) {
        let peer = &mut self.peers[id];
        let Some(member) = peer.member.as_ref().filter(|it| it.is_alive) else {
            return self.forget_announcements(id);
        };
        let memberships = Memberships { serial: 0, groups: member.groups.clone() };
        peer.announced.claims = Claims { serial: 0, claims: member.floating.clone() };
        self.accept_claims(id);
        self.replace_groups(id, memberships);
    }

    /// Call this before a peer is removed.
    pub(super) fn end_announcements(&mut self, id: PeerId) {
        self.forget_announcements(id);
        self.route(&[Change::Remove(id, Claim::EveryGroup)]);
    }

    /// Takes the config's `floating`, and judges the standing claims by it.
    pub(super) fn set_floating_ranges(&mut self, ranges: &[IpNet]) {
        if self.floating_ranges != ranges {
            self.floating_ranges = ranges.to_vec();
            Vec::from_iter(self.peers.keys()).into_iter().for_each(|id| self.accept_claims(id));
        }
    }

    pub fn may_float(&self, address: IpAddr) -> bool {
        self.floating_ranges.iter().any(|range| range.contains(&address))
    }

    fn accept_claims(&mut self, id: PeerId) {
        let Announced { claims, accepted, .. } = &self.peers[id].announced;
        let new =
            Vec::from_iter(claims.claims.iter().copied().filter(|it| self.may_float(it.address)));
        let changes = self.floating.replace(id, accepted, &new);
        self.peers[id].announced.accepted = new;
        self.route(&changes);
    }

    fn replace_groups(&mut self, id: PeerId, memberships: Memberships) {
        let known = &mut self.peers[id].announced.memberships;
        let (old, new) = (group_claims(known), group_claims(&memberships));
        *known = memberships;
        let left = old.iter().filter(|it| !new.contains(it)).map(|&it| Change::Remove(id, it));
        let joined = new.iter().filter(|it| !old.contains(it)).map(|&it| Change::Add(id, it));
        self.route(&Vec::from_iter(left.chain(joined)));
    }

    /// Why a peer's claim has no effect, if it has none. Identities change with the peers, so the
    /// lanes check those for each packet.
    fn refusal(&self, id: PeerId, address: IpAddr) -> Option<String> {
        let why = match self.directory.owner(address).filter(|&owner| owner != id) {
            _ if !self.may_float(address) => "is outside interface.floating; add it there".into(),
            _ if self.directory.is_own(address) => "is this node's own".into(),
            Some(owner) => format!("is peer {}'s own", self.peers[owner].config.name),
            None => return None,
        };
        Some(format!("claims {address}, which is refused: it {why}"))
    }

    /// The peer's refused claims, in words.
    pub fn refused_claims(&self, id: PeerId) -> impl Iterator<Item = String> {
        let claims = self.peers[id].announced.claims.claims.iter();
        claims.filter_map(move |it| self.refusal(id, it.address)).take(MOST_NAMED)
    }

    /// The floating addresses whose packets go to this peer.
    pub fn floating_addresses(&self, id: PeerId) -> Vec<IpAddr> {
        let addresses = self.peers[id].announced.accepted.iter().map(|it| it.address);
        let holds = |&address: &IpAddr| {
            self.floating.claimants(address).next() == Some(id)
                && self.refusal(id, address).is_none()
        };
        addresses.filter(holds).collect()
    }

    /// A warning for each address with two standing claims. `own` are this node's.
    pub fn rival_claims(&self, own: &Claims) -> impl Iterator<Item = String> {
        let warning = |address| {
            let peers = self.floating.claimants(address);
            let peers = peers.filter(|&id| self.refusal(id, address).is_none());
            let peers = peers.map(|id| format!("peer {}", self.peers[id].config.name));
            let here =
                own.claims.iter().find(|it| it.address == address).map(|_| "this node".into());
            let names = Vec::from_iter(here.into_iter().chain(peers).take(MOST_NAMED));
            let [first, _, ..] = &names[..] else { return None };
            Some(format!(
                "{address} is claimed by {}, and goes to {first}; take it off all nodes but one",
                names.join(" and ")
            ))
        };
        self.floating.addresses().filter_map(warning).take(MOST_NAMED)
    }
}
