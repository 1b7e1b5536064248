//! Keeping the daemon's own packets out of the tunnel, whoever has made the routes into it.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ipnet::IpNet;
use prefix_trie::joint::JointPrefixMap;

use super::owner::{Owner, is_pin_or_guard};
use super::routes::Route;

/// The prefixes that lead into the tunnel, by table.
#[derive(Default)]
pub(super) struct TunnelRoutes(BTreeMap<u32, JointPrefixMap<IpNet, Entry>>);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Entry {
    /// The route leads into the interface.
    Direct,
    /// The route leads into a bridge or a bond that has the interface as a port. It may have others.
    Shared,
}

impl TunnelRoutes {
    pub fn insert(&mut self, table: u32, prefix: IpNet, entry: Entry) {
        self.0.entry(table).or_default().insert(prefix, entry);
    }

    pub fn cover_any(&self, endpoints: &BTreeSet<IpAddr>) -> bool {
        self.0.values().any(|table| endpoints.iter().any(|&it| table.get_lpm(&it.into()).is_some()))
    }

    /// A pin for each endpoint that one of the prefixes would take from the `underlay`, which are the
    /// routes that lead elsewhere.
    pub fn pins(
        &self,
        owner: Owner,
        endpoints: &BTreeSet<IpAddr>,
        underlay: &[&Route],
    ) -> Vec<Route> {
        let mut pins = Vec::new();
        for (&table, tunnel) in &self.0 {
            let underlay = best_routes(underlay.iter().copied().filter(|it| it.table == table));
            pins.extend(endpoints.iter().filter_map(|&endpoint| {
                let host = IpNet::from(endpoint);
                let (covering, &entry) = tunnel.get_lpm(&host)?;
                let route = underlay.get_lpm(&host).map(|(_, route)| *route);
                if route.map_or(entry == Entry::Shared, |it| {
                    it.prefix.prefix_len() > covering.prefix_len()
                }) {
                    return None;
                }
                let pin = if covering == host { Owner::overriding_pin } else { Owner::pin };
                Some(pin(owner, table, host, route.and_then(|it| it.next_hop.clone())))
            }));
        }
        pins
    }
}

/// Other daemons' pins are left out: two daemons that copied each other's would keep a next hop that
/// the underlay no longer has.
fn best_routes<'a>(routes: impl Iterator<Item = &'a Route>) -> JointPrefixMap<IpNet, &'a Route> {
    let mut best = JointPrefixMap::<IpNet, &Route>::new();
    for route in routes.filter(|route| !is_pin_or_guard(route)) {
        if best.get(&route.prefix).is_none_or(|best| route.metric < best.metric) {
            best.insert(route.prefix, route);
        }
    }
    best
}
