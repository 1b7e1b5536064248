//! Which peer a packet goes to.
//!
//! A node's identity and link-local address are its own. For any other address the longest prefix
//! wins, and at equal length a kernel route, then a floating address, then `allowed-ips`. Tables
//! other than the main one count only where that has no route.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr};

use ipnet::IpNet;

use super::groups::{Groups, is_control_group};
use super::next_hops::{NextHops, in_order};
use super::table::Table;
use super::{Change, Destination, Gateway, PeerId};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    Peer(PeerId),
    /// For every peer.
    Broadcast,
    /// A link-local control group, which is for every peer too.
    ControlGroup,
    /// Any other multicast group. It is for its [`listeners`](Forwarding::listeners).
    Group(IpAddr),
    /// A broadcast or multicast, while the config has those turned off.
    BroadcastOff,
    NoRoute,
}

/// The way to a unicast address.
pub(super) enum Path<'a> {
    Direct(Option<PeerId>),
    Via(&'a [Gateway]),
}

#[derive(Debug, Default)]
pub struct Forwarding {
    prefixes: Table,
    /// Peers choose these keys, so they are not hashed.
    floating: BTreeMap<IpAddr, PeerId>,
    /// The prefixes that each gateway advertises.
    sources: BTreeSet<(PeerId, IpNet)>,
    last_resorts: BTreeSet<PeerId>,
    next_hops: NextHops,
    groups: Groups,
    subnet_broadcasts: Vec<Ipv4Addr>,
    broadcast: bool,
    prefixes_in_main: bool,
    pub(super) admits_any_source: bool,
}

impl Forwarding {
    pub fn apply(&mut self, change: &Change) {
        self.prefixes.apply(change);
        self.next_hops.apply(change);
        self.groups.apply(change);
        match *change {
            Change::Add(peer, Destination::Floating(address)) => {
                _ = self.floating.insert(address, peer)
            }
            Change::Remove(peer, Destination::Floating(address))
                if self.floating.get(&address) == Some(&peer) =>
            {
                self.floating.remove(&address);
            }
            Change::Add(peer, Destination::Source(prefix)) => {
                _ = self.sources.insert((peer, prefix))
            }
            Change::Remove(peer, Destination::Source(prefix)) => {
                _ = self.sources.remove(&(peer, prefix))
            }
            Change::Add(peer, Destination::LastResort) => _ = self.last_resorts.insert(peer),
            Change::Remove(peer, Destination::LastResort) => _ = self.last_resorts.remove(&peer),
            Change::Local { ref addresses, broadcast } => {
                // RFC 3021: a /31 has no broadcast address.
                let subnets = addresses.iter().filter_map(|own| match own {
                    IpNet::V4(subnet) if subnet.prefix_len() < 31 => Some(subnet.broadcast()),
                    _ => None,
                });
                (self.subnet_broadcasts, self.broadcast) = (subnets.collect(), broadcast);
            }
            Change::SourceCheck(is_on) => self.admits_any_source = !is_on,
            Change::PrefixesInMain(are_there) => self.prefixes_in_main = are_there,
            _ => {}
        }
    }

    /// `flow_hash` chooses among the gateways of a multipath route.
    #[inline]
    pub fn target(&self, destination: IpAddr, flow_hash: u32) -> Target {
        let is_broadcast = matches!(destination, IpAddr::V4(v4) if v4.is_broadcast() || self.subnet_broadcasts.contains(&v4));
        if is_broadcast || destination.is_multicast() {
            return match destination {
                _ if !self.broadcast => Target::BroadcastOff,
                _ if is_broadcast => Target::Broadcast,
                group if is_control_group(group) => Target::ControlGroup,
                group => Target::Group(group),
            };
        }
        let peer = match self.path(destination) {
            Path::Direct(peer) => peer,
            Path::Via([only]) => self.neighbour(only.address),
            Path::Via(all) => {
                let peers = || in_order(all, flow_hash).filter_map(|it| self.neighbour(it.address));
                peers().find(|it| !self.last_resorts.contains(it)).or_else(|| peers().next())
            }
        };
        peer.map_or(Target::NoRoute, Target::Peer)
    }

    /// The peers that have joined `group`, and those that take every group.
    #[inline]
    pub fn listeners(&self, group: IpAddr) -> impl Iterator<Item = PeerId> {
        self.groups.listeners(group)
    }

    #[inline]
    pub(super) fn path(&self, address: IpAddr) -> Path<'_> {
        if self.next_hops.is_unused() {
            return Path::Direct(self.neighbour(address));
        }
        if let Some(peer) = self.prefixes.owner(address) {
            return Path::Direct(Some(peer));
        }
        let holder = self.holder(address);
        match self.next_hops.lookup(address, self.prefixes_in_main && holder.is_some()) {
            Some((length, gateways))
                if holder.is_none_or(|(other, _)| length >= other)
                    && !self.prefixes.is_own(address) =>
            {
                Path::Via(gateways)
            }
            _ => Path::Direct(holder.map(|(_, peer)| peer)),
        }
    }

    /// The peer that has `address` on the link. The kernel's routes play no part in this.
    #[inline]
    pub(super) fn neighbour(&self, address: IpAddr) -> Option<PeerId> {
        self.prefixes.by_link_local(address).or_else(|| Some(self.holder(address)?.1))
    }

    /// Whether `peer` is a gateway of the very prefix by which `address` goes to another: it
    /// advertises that prefix, or a route to it that is not in force leads to the peer.
    #[cold]
    pub(super) fn is_standby_for(&self, address: IpAddr, peer: PeerId) -> bool {
        let holder = self.holder(address).map(|(length, _)| length);
        let route = self.next_hops.lookup(address, self.prefixes_in_main && holder.is_some());
        let length = holder.max(route.map(|(length, _)| length)).unwrap_or(0);
        let prefix = IpNet::new_assert(address, length).trunc();
        let mut spares = self.next_hops.spare_gateways(address, length);
        !self.is_reserved(address, peer)
            && (self.sources.contains(&(peer, prefix))
                || spares.any(|it| self.neighbour(it.address) == Some(peer)))
    }

    /// Whether `address` is this node's, or the identity or link-local address of another than `peer`.
    pub(super) fn is_reserved(&self, address: IpAddr, peer: PeerId) -> bool {
        self.prefixes.is_own(address)
            || self.prefixes.owner(address).is_some_and(|owner| owner != peer)
    }

    /// The peer that has claimed `address` or is allowed it, and the length of the prefix that says so.
    #[inline]
    fn holder(&self, address: IpAddr) -> Option<(u8, PeerId)> {
        match self.floating.get(&address) {
            Some(&peer) if !self.is_reserved(address, peer) => {
                Some((IpNet::from(address).prefix_len(), peer))
            }
            _ => self.prefixes.longest(address),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn broadcasts_and_groups_are_told_apart() {
        let addresses = ["198.51.100.1/25", "203.0.113.0/31"].map(|net| net.parse().unwrap());
        let mut forwarding = Forwarding::default();
        forwarding.apply(&Change::Local { addresses: addresses.into(), broadcast: true });
        let target = |address: &str| forwarding.target(address.parse().unwrap(), 0);
        for address in ["198.51.100.127", "255.255.255.255"] {
            assert_eq!(target(address), Target::Broadcast, "{address}");
        }
        for address in ["224.0.0.1", "224.0.0.255", "ff02::1", "ff02::1:2"] {
            assert_eq!(target(address), Target::ControlGroup, "{address}");
        }
        for address in ["224.0.1.1", "233.252.0.1", "ff12::1", "ff05::2"] {
            assert_eq!(target(address), Target::Group(address.parse().unwrap()));
        }
        for address in ["198.51.100.255", "203.0.113.1", "fe80::1"] {
            assert_eq!(target(address), Target::NoRoute, "{address}");
        }
    }
}
