//! Longest-prefix matching over the peers' prefixes, and the addresses that are each node's own.

use std::net::{IpAddr, Ipv6Addr};

use ipnet::IpNet;
use prefix_trie::joint::JointPrefixMap;
use rustc_hash::FxHashMap;

use super::{Change, Destination, PeerId, link_local};

#[derive(Debug, Default)]
pub struct Table {
    /// Single addresses. They come from the config, so the hash need not withstand chosen keys.
    hosts: FxHashMap<IpAddr, PeerId>,
    networks: JointPrefixMap<IpNet, PeerId>,
    link_local: FxHashMap<Ipv6Addr, PeerId>,
    identities: FxHashMap<IpAddr, PeerId>,
    /// This node's addresses, which belong to no peer.
    own: Vec<IpAddr>,
}

impl Table {
    pub fn apply(&mut self, change: &Change) {
        let is_host = |net: IpNet| net.prefix_len() == net.max_prefix_len();
        match *change {
            Change::Add(peer, Destination::Prefix(net)) if is_host(net) => {
                _ = self.hosts.insert(net.addr(), peer)
            }
            Change::Add(peer, Destination::Prefix(net)) => {
                _ = self.networks.insert(net.trunc(), peer)
            }
            Change::Remove(peer, Destination::Prefix(net)) => {
                if is_host(net) && self.hosts.get(&net.addr()) == Some(&peer) {
                    self.hosts.remove(&net.addr());
                } else if self.networks.get(&net.trunc()) == Some(&peer) {
                    self.networks.remove(&net.trunc());
                }
            }
            Change::Add(peer, Destination::LinkLocal(address)) => {
                _ = self.link_local.insert(address, peer)
            }
            Change::Remove(peer, Destination::LinkLocal(address))
                if self.link_local.get(&address) == Some(&peer) =>
            {
                self.link_local.remove(&address);
            }
            Change::Add(peer, Destination::Identity(address)) => {
                _ = self.identities.insert(address, peer)
            }
            Change::Remove(peer, Destination::Identity(address))
                if self.identities.get(&address) == Some(&peer) =>
            {
                self.identities.remove(&address);
            }
            Change::Local { ref addresses, .. } => {
                let derived = addresses.first().map(|identity| link_local(identity.addr()).into());
                self.own = addresses.iter().map(IpNet::addr).chain(derived).collect();
            }
            _ => {}
        }
    }

    /// The peer whose link-local address this is.
    #[inline]
    pub fn by_link_local(&self, address: IpAddr) -> Option<PeerId> {
        match address {
            IpAddr::V6(v6) if v6.is_unicast_link_local() => self.link_local.get(&v6).copied(),
            _ => None,
        }
    }

    /// The peer with the longest prefix that holds `address`, unless it is this node's own.
    #[inline]
    pub fn peer(&self, address: IpAddr) -> Option<PeerId> {
        self.longest(address).map(|(_, peer)| peer)
    }

    /// The same, with the length of that prefix.
    #[inline]
    pub fn longest(&self, address: IpAddr) -> Option<(u8, PeerId)> {
        let host = IpNet::from(address);
        let found = match self.hosts.get(&address) {
            Some(&peer) => Some((host.prefix_len(), peer)),
            None => self.networks.get_lpm(&host).map(|(net, &peer)| (net.prefix_len(), peer)),
        };
        found.filter(|_| !self.is_own(address))
    }

    /// The peer whose identity or link-local address this is.
    #[inline]
    pub fn owner(&self, address: IpAddr) -> Option<PeerId> {
        // The identity of an absent member may have become another member's second address.
        let holds_it = |peer: &PeerId| self.hosts.get(&address).is_none_or(|holder| holder == peer);
        self.by_link_local(address)
            .or_else(|| self.identities.get(&address).copied().filter(holds_it))
    }

    #[inline]
    pub fn is_own(&self, address: IpAddr) -> bool {
        self.own.contains(&address)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::prelude::*;
    use slotmap::KeyData;

    use super::*;

    /// Prefixes from two small ranges, so that they often nest.
    fn prefix() -> impl Strategy<Value = IpNet> {
        (any::<bool>(), 0..32_u8, prop_oneof![0..8_u8, Just(128)]).prop_map(|(v6, host, bits)| {
            let text = if v6 { format!("2001:db8::{host:x}") } else { format!("192.0.2.{host}") };
            let address: IpAddr = text.parse().unwrap();
            IpNet::new(address, IpNet::from(address).prefix_len().saturating_sub(bits)).unwrap()
        })
    }

    proptest! {
        #[test]
        fn after_any_changes_a_lookup_equals_a_search(
            changes in prop::collection::vec((prefix(), 0..3_u64, any::<bool>()), 0..60),
            own in prefix(),
            address in prefix().prop_map(|prefix| prefix.addr()),
        ) {
            let (mut table, mut model) = (Table::default(), BTreeMap::new());
            table.apply(&Change::Local { addresses: vec![own], broadcast: true });
            for (net, peer, adds) in changes {
                let peer = PeerId::from(KeyData::from_ffi(peer));
                if adds {
                    table.apply(&Change::Add(peer, Destination::Prefix(net)));
                    model.insert(net.trunc(), peer);
                } else {
                    table.apply(&Change::Remove(peer, Destination::Prefix(net)));
                    model.retain(|&other, &mut owner| (other, owner) != (net.trunc(), peer));
                }
            }
            let holders = model.into_iter().filter(|(net, _)| net.contains(&address));
            let longest = holders.max_by_key(|(net, _)| net.prefix_len()).map(|(_, peer)| peer);
            prop_assert_eq!(table.peer(address), longest.filter(|_| address != own.addr()));
            prop_assert_eq!(table.peer(own.addr()), None);
        }
    }
}
