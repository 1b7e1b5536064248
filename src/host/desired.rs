//! The state that the interface should be in, and the kernel routes that follow from it.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ipnet::IpNet;

use super::owner::Owner;
use super::routes::{MAIN_TABLE, Route};
use super::{Error, HostAddress};
use crate::config::Config;
use crate::routing::{link_local, mac_address};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Desired {
    pub mtu: u16,
    /// The first is the node's identity.
    pub addresses: Vec<IpNet>,
    /// Where routes go. With `None` there are none.
    pub table: Option<u32>,
    /// Every peer's `allowed-ips`, and `floating`.
    pub prefixes: BTreeSet<IpNet>,
    /// Whether those and the interface's subnets get guard routes.
    pub is_guarded: bool,
    /// The peers' addresses on the underlay, which must stay out of the tunnel.
    pub endpoints: Vec<IpAddr>,
    /// Whether the interface is in another namespace than the underlay, so that nothing can loop.
    pub is_isolated: bool,
    /// In Ethernet mode, its MAC address, and the bridge that it is to be a port of.
    pub mac: Option<[u8; 6]>,
    pub bridge: Option<String>,
}

impl Desired {
    /// Endpoints that are host names are left out, for the caller to add once resolved.
    pub fn new(config: &Config) -> Self {
        // A bridge must be known to carry the underlay before any member is.
        let cluster = config.cluster.iter().filter(|_| config.interface.bridge.is_some());
        let endpoints = config
            .peers
            .iter()
            .flat_map(|peer| &peer.endpoints)
            .chain(cluster.flat_map(|it| &it.join));
        let endpoints =
            endpoints.filter(|it| it.host.zone().is_none()).filter_map(|it| it.host.ip());
        let routed_peers = config.peers.iter().filter(|_| !config.interface.is_ethernet());
        let allowed = routed_peers.flat_map(|peer| &peer.allowed_ips);
        Self {
            mtu: config.interface.mtu,
            addresses: config.interface.addresses.clone(),
            table: config.interface.table,
            prefixes: allowed.chain(&config.interface.floating).copied().collect(),
            is_guarded: config.encrypts(),
            endpoints: endpoints.collect(),
            is_isolated: config.interface.netns.is_some(),
            mac: config.interface.is_ethernet().then(|| mac_address(config.interface.identity())),
            bridge: config.interface.bridge.clone(),
        }
    }

    /// Whether `endpoint` is an address inside the tunnel. One that merely lies in a peer's wider
    /// prefix is not: it gets a route of its own.
    pub fn loops(&self, endpoint: IpAddr) -> bool {
        self.loop_through(endpoint).is_some()
    }

    /// Fails if any of the endpoints [`loops`](Self::loops).
    pub fn check(&self) -> Result<(), Error> {
        self.endpoints.iter().try_for_each(|&endpoint| {
            let prefix = self.loop_through(endpoint);
            prefix.map_or(Ok(()), |prefix| Err(Error::Loop { endpoint, prefix }))
        })
    }

    fn loop_through(&self, endpoint: IpAddr) -> Option<IpNet> {
        let subnet = self.addresses.iter().copied().find(|own| own.contains(&endpoint));
        subnet
            .or(Some(endpoint.into())
                .filter(|host| self.table.is_some() && self.prefixes.contains(host)))
            .filter(|_| !self.is_isolated)
    }

    /// The prefixes that would take all or part of a network that the host is attached to, each with
    /// that network's address. A wider prefix takes nothing, since the longest one wins.
    pub fn overlaps<'a>(&self, attached: &'a [HostAddress]) -> Vec<(IpNet, &'a HostAddress)> {
        let attached =
            attached.iter().filter(|it| self.table == Some(MAIN_TABLE) && !it.is_link_local());
        let inside = |own: &'a HostAddress| {
            let all = self.prefixes.range(own.net.trunc()..=IpNet::from(own.net.broadcast()));
            all.filter(|it| !self.addresses.iter().any(|subnet| subnet.contains(*it)))
                .map(move |&it| (it, own))
        };
        attached.flat_map(inside).collect()
    }

    /// What to say of one of the [`Self::overlaps`].
    pub fn overlap_warning((prefix, own): (IpNet, &HostAddress)) -> String {
        let (network, interface) = (own.net.trunc(), &own.interface);
        let outcome = match prefix == network {
            true => format!("is the network of {interface}, and so gets no route into the tunnel"),
            false => format!("takes that part of {network} away from {interface}"),
        };
        format!("allowed-ips {prefix} {outcome}; remove the prefix, or set another interface.table")
    }

    /// The configured addresses, and the link-local one.
    pub(super) fn all_addresses(&self) -> impl Iterator<Item = IpNet> {
        let identity = self.addresses.first();
        let link_local = identity.map(|own| IpNet::new_assert(link_local(own.addr()).into(), 64));
        self.addresses.iter().copied().chain(link_local)
    }

    /// The prefixes that need a route into the tunnel.
    fn routed(&self, has_ipv6: bool) -> BTreeSet<IpNet> {
        let subnets: Vec<_> = self.all_addresses().collect();
        let mut routed = BTreeSet::new();
        for prefix in self.prefixes.iter().filter(|prefix| has_ipv6 || prefix.addr().is_ipv4()) {
            if self.table != Some(MAIN_TABLE) {
                routed.insert(prefix.trunc());
            } else if prefix.prefix_len() == 0 {
                // Two /1 routes override the host's default route without replacing it.
                routed.extend(prefix.subnets(1).into_iter().flatten());
            } else if !subnets.iter().any(|subnet| subnet.contains(prefix)) {
                routed.insert(prefix.trunc());
            }
        }
        routed
    }

    /// The prefixes that the tunnel takes. One that an interface without IPv6 cannot carry must still
    /// not leave by another.
    pub(super) fn taken(&self, has_ipv6: bool) -> BTreeSet<IpNet> {
        self.routed(has_ipv6 || self.is_guarded)
    }

    /// The routes into the interface and the guards that `owner` should have, given the host's other
    /// addresses.
    pub(super) fn routes(
        &self,
        owner: Owner,
        has_ipv6: bool,
        attached: &[HostAddress],
    ) -> Vec<Route> {
        let mut routes = Vec::new();
        let mut guarded = Vec::from_iter(self.addresses.iter().map(|it| (MAIN_TABLE, it.trunc())));
        if let Some(table) = self.table {
            let taken = self.taken(has_ipv6);
            let routed = taken.iter().filter(|prefix| has_ipv6 || prefix.addr().is_ipv4());
            routes.extend(routed.map(|&it| Route::into_interface(table, it, owner.index)));
            guarded.extend(taken.into_iter().map(|prefix| (table, prefix)));
        }
        if self.is_guarded {
            guarded.retain(|(_, prefix)| !attached.iter().any(|own| own.net.contains(prefix)));
            let guarded = BTreeSet::from_iter(guarded);
            routes.extend(guarded.into_iter().map(|(table, prefix)| owner.guard(table, prefix)));
        }
        routes
    }
}
