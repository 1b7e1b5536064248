//! Which peer an address belongs to.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use prefix_trie::joint::JointPrefixMap;
use rustc_hash::FxHashMap;

/// The link-local address of the node with this identity. Peers work it out for each other, so the
/// derivation is part of the wire protocol.
pub fn link_local(identity: IpAddr) -> Ipv6Addr {
    let identity = match identity {
        IpAddr::V4(address) => address.to_ipv6_mapped(),
        IpAddr::V6(address) => address,
    };
    let hash = blake3::derive_key("rctun 1 link-local address", &identity.octets());
    let mut octets = Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 0).octets();
    octets[8..].copy_from_slice(&hash[..8]);
    octets.into()
}

/// A routing table from prefixes to the numbers of peers.
#[derive(Clone, Debug, Default)]
pub struct Routes {
    /// Host routes, and `None` for this node's addresses. The keys come from the configuration, so
    /// the hash need not withstand chosen ones.
    hosts: FxHashMap<IpAddr, Option<usize>>,
    networks: JointPrefixMap<IpNet, usize>,
    broadcasts: Vec<Ipv4Addr>,
}

impl Routes {
    pub fn new(
        prefixes: impl IntoIterator<Item = (IpNet, usize)>,
        own_addresses: &[IpNet],
    ) -> Self {
        let mut routes = Self::default();
        for (prefix, peer) in prefixes {
            if prefix.prefix_len() == prefix.max_prefix_len() {
                routes.hosts.insert(prefix.addr(), Some(peer));
            } else {
                routes.networks.insert(prefix.trunc(), peer);
            }
        }
        for own in own_addresses {
            routes.hosts.insert(own.addr(), None);
            // RFC 3021: a /31 has no broadcast address.
            if let IpNet::V4(subnet) = own
                && subnet.prefix_len() < 31
            {
                routes.broadcasts.push(subnet.broadcast());
            }
        }
        routes
    }

    /// The peer with the longest prefix that holds `address`, unless it is this node's own.
    #[inline]
    pub fn peer(&self, address: IpAddr) -> Option<usize> {
        match self.hosts.get(&address) {
            Some(&peer) => peer,
            None => self.networks.get_lpm(&address.into()).map(|(_, &peer)| peer),
        }
    }

    /// Whether a packet to `address` is meant for every peer.
    #[inline]
    pub fn is_broadcast(&self, address: IpAddr) -> bool {
        address.is_multicast()
            || matches!(address, IpAddr::V4(v4) if v4.is_broadcast() || self.broadcasts.contains(&v4))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn ip(text: &str) -> IpAddr {
        text.parse().unwrap()
    }

    #[test]
    fn link_local_addresses_never_change() {
        assert_eq!(
            [link_local(ip("198.51.100.1")), link_local(ip("2001:db8::1"))].map(|a| a.to_string()),
            ["fe80::48bc:34bd:4d02:f534", "fe80::6748:ea4d:355b:301d"]
        );
    }

    #[test]
    fn broadcasts_are_recognised() {
        let own = ["198.51.100.1/25", "203.0.113.0/31"].map(|net| net.parse().unwrap());
        let routes = Routes::new([], &own);
        for address in ["198.51.100.127", "255.255.255.255", "224.0.0.1", "ff02::1"] {
            assert!(routes.is_broadcast(ip(address)), "{address}");
        }
        for address in ["198.51.100.255", "203.0.113.1", "fe80::1"] {
            assert!(!routes.is_broadcast(ip(address)), "{address}");
        }
    }

    /// Prefixes from two small ranges, so that they often nest.
    fn prefix() -> impl Strategy<Value = IpNet> {
        (any::<bool>(), 0..32_u8, prop_oneof![0..8_u8, Just(128)]).prop_map(|(v6, host, bits)| {
            let text = if v6 { format!("2001:db8::{host:x}") } else { format!("192.0.2.{host}") };
            let len = IpNet::from(ip(&text)).prefix_len().saturating_sub(bits);
            IpNet::new(ip(&text), len).unwrap()
        })
    }

    proptest! {
        #[test]
        fn a_lookup_equals_a_search(
            prefixes in prop::collection::vec(prefix(), 0..20),
            own in prefix(),
            address in prefix().prop_map(|prefix| prefix.addr()),
        ) {
            let routes = Routes::new(prefixes.iter().copied().zip(0..), &[own]);
            let holders = (0..prefixes.len()).filter(|&peer| prefixes[peer].contains(&address));
            let longest = holders.max_by_key(|&peer| prefixes[peer].prefix_len());
            prop_assert_eq!(routes.peer(address), longest.filter(|_| address != own.addr()));
            prop_assert_eq!(routes.peer(own.addr()), None);
        }
    }
}
