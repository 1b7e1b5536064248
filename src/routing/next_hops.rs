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
    pub(super) fn is_on_link(&self) -> bool {
        matches!(self, Self::Gateways(gateways) if gateways.is_empty())
    }
}

#[derive(Debug, Default)]
pub struct NextHops {
    routes: JointPrefixMap<IpNet, NextHop>,
    objects: FxHashMap<u32, Arc<[Gateway]>>,
    /// How many of the routes are not on-link. With none, a lookup is skipped.
    indirect: usize,
}

impl NextHops {
    pub fn apply(&mut self, change: &Change) {
        match change {
            Change::Route(prefix, new) => {
                let old = match new {
                    Some(next_hop) => self.routes.insert(*prefix, next_hop.clone()),
                    None => self.routes.remove(prefix),
                };
                self.indirect += usize::from(new.as_ref().is_some_and(|it| !it.is_on_link()));
                self.indirect -= usize::from(old.is_some_and(|it| !it.is_on_link()));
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
    #[inline]
    pub fn lookup(&self, address: IpAddr) -> Option<(u8, &[Gateway])> {
        let (prefix, next_hop) = self.routes.get_lpm(&address.into())?;
        let gateways = match next_hop {
            NextHop::Gateways(gateways) => gateways,
            NextHop::Object(id) => self.objects.get(id)?,
        };
        (!gateways.is_empty()).then_some((prefix.prefix_len(), gateways))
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
