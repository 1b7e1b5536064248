//! The gateways of the kernel's routes, as a lane looks them up.
//!
//! A gateway is kept as an address, and resolved for each packet. No route has to change when a
//! peer comes or goes, or when a floating address moves.

use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;
use prefix_trie::joint::JointPrefixMap;
use rustc_hash::FxHashMap;

use super::Change;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Gateway {
    pub address: IpAddr,
    /// Its share of the flows. At least 1.
    pub weight: u32,
}

/// Where a route leads on this interface.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum NextHop {
    /// With no gateway, the destinations are on the link itself.
    Gateways(Arc<[Gateway]>),
    /// The id of a nexthop object, which many routes may share.
    Object(u32),
}

impl NextHop {
    pub fn is_on_link(&self) -> bool {
        matches!(self, Self::Gateways(gateways) if gateways.is_empty())
    }
}

/// A prefix trie that gives its memory back once most of its entries are gone.
#[derive(Debug)]
struct Routes<T> {
    trie: JointPrefixMap<IpNet, T>,
    /// The most entries since the trie was built.
    peak: usize,
}

/// A trie that never had more entries than this is not worth building anew.
const SMALL_TRIE: usize = 1024;

impl<T> Default for Routes<T> {
    fn default() -> Self {
        Self { trie: JointPrefixMap::new(), peak: 0 }
    }
}

impl<T> Routes<T> {
    /// Returns the earlier value.
    fn set(&mut self, prefix: IpNet, value: Option<T>) -> Option<T> {
        let old = match value {
            Some(value) => self.trie.insert(prefix, value),
            None => self.trie.remove(&prefix),
        };
        self.peak = self.peak.max(self.trie.len());
        if self.peak > SMALL_TRIE && self.trie.len() < self.peak / 8 {
            self.trie = std::mem::take(self).trie.into_iter().collect();
        }
        old
    }
}

#[derive(Debug, Default)]
pub struct NextHops {
    main: Routes<NextHop>,
    other: Routes<NextHop>,
    standby: Routes<Vec<NextHop>>,
    objects: FxHashMap<u32, Arc<[Gateway]>>,
    /// How many routes of `main` and `other` are not on-link. With none, a lookup is skipped.
    indirect: usize,
}

impl NextHops {
    pub fn apply(&mut self, change: &Change) {
        match change {
            Change::Route(prefix, new) | Change::OtherRoute(prefix, new) => {
                let is_main = matches!(change, Change::Route(..));
                let routes = if is_main { &mut self.main } else { &mut self.other };
                let old = routes.set(*prefix, new.clone());
                self.indirect += usize::from(new.as_ref().is_some_and(|it| !it.is_on_link()));
                self.indirect -= usize::from(old.is_some_and(|it| !it.is_on_link()));
            }
            Change::Standby(prefix, all) => {
                self.standby.set(*prefix, (!all.is_empty()).then(|| all.clone()));
            }
            Change::Object(id, Some(gateways)) => _ = self.objects.insert(*id, gateways.clone()),
            Change::Object(id, None) => _ = self.objects.remove(id),
            _ => {}
        }
    }

    #[inline]
    pub fn is_unused(&self) -> bool {
        self.indirect == 0
    }

    /// The prefix length and the gateways of the longest route to `address`, unless it is on-link.
    /// Other tables count only if the main one has no route, and not at all with `only_main`.
    #[inline]
    pub fn lookup(&self, address: IpAddr, only_main: bool) -> Option<(u8, &[Gateway])> {
        let (prefix, next_hop) = match self.main.trie.get_lpm(&address.into()) {
            None if !only_main => self.other.trie.get_lpm(&address.into()),
            found => found,
        }?;
        let gateways = self.gateways(next_hop);
        (!gateways.is_empty()).then_some((prefix.prefix_len(), gateways))
    }

    /// The gateways of the routes to `address` that [`Self::lookup`] may have passed over, for their
    /// metric or their table, if their prefixes are at least `length` bits long, and no shorter than the main table's.
    pub fn spare_gateways(&self, address: IpAddr, length: u8) -> impl Iterator<Item = &Gateway> {
        let host = IpNet::from(address);
        let length =
            self.main.trie.get_lpm(&host).map_or(length, |it| length.max(it.0.prefix_len()));
        let other = self.other.trie.get_lpm(&host).map(|(net, it)| (net, std::slice::from_ref(it)));
        let standby = self.standby.trie.get_lpm(&host).map(|(net, all)| (net, &all[..]));
        let routes = other.into_iter().chain(standby).filter(move |it| it.0.prefix_len() >= length);
        routes.flat_map(|(_, all)| all).flat_map(|next_hop| self.gateways(next_hop))
    }

    #[inline]
    fn gateways<'a>(&'a self, next_hop: &'a NextHop) -> &'a [Gateway] {
        match next_hop {
            NextHop::Gateways(gateways) => gateways,
            NextHop::Object(id) => self.objects.get(id).map_or(&[], |gateways| gateways),
        }
    }
}

/// The gateways in the order in which a flow tries them. Each is first for its share of the hashes.
#[inline]
pub fn in_order(gateways: &[Gateway], flow_hash: u32) -> impl Iterator<Item = &Gateway> {
    let total: u64 = gateways.iter().map(|it| u64::from(it.weight)).sum();
    let (point, mut end) = ((u128::from(flow_hash) * u128::from(total)) >> 32, 0);
    let first = gateways.iter().position(|gateway| {
        end += u128::from(gateway.weight);
        point < end
    });
    let (before, from_first) = gateways.split_at(first.unwrap_or(0));
    from_first.iter().chain(before)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flows_are_shared_by_weight() {
        let gateways =
            [1, 3, 4].map(|n| Gateway { address: [198, 51, 100, n].into(), weight: n.into() });
        let firsts = (0..=255).map(|n| in_order(&gateways, n << 24).next().unwrap());
        let shares = gateways.map(|gateway| firsts.clone().filter(|&&it| it == gateway).count());
        assert_eq!(shares, [32, 96, 128]);
        assert_eq!(Vec::from_iter(in_order(&gateways, u32::MAX).map(|it| it.weight)), [4, 1, 3]);
    }
}
