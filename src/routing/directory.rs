//! Which configured peer a node is, going by the identity that it gives in its handshake.

use std::net::{IpAddr, Ipv6Addr};

use super::table::Table;
use super::{Change, PeerId};

/// A node is the peer whose `allowed-ips` hold its identity.
#[derive(Debug, Default)]
pub struct Directory(Table);

impl Directory {
    pub fn apply(&mut self, change: &Change) {
        self.0.apply(change);
    }

    pub fn peer(&self, identity: IpAddr) -> Option<PeerId> {
        self.0.peer(identity)
    }

    /// The peer whose identity or link-local address this is.
    pub fn owner(&self, address: IpAddr) -> Option<PeerId> {
        self.0.owner(address)
    }

    /// Whether this is one of this node's configured addresses, or its link-local one.
    pub fn is_own(&self, address: IpAddr) -> bool {
        self.0.is_own(address)
    }
}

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

/// The MAC address of the node with this identity, in Ethernet mode. A bridge takes the lowest
/// address of its ports, so this one starts with the highest byte that a local address can have.
pub fn mac_address(identity: IpAddr) -> [u8; 6] {
    mac_of_link_local(link_local(identity))
}

/// The same for the node with this link-local address.
pub fn mac_of_link_local(address: Ipv6Addr) -> [u8; 6] {
    let [.., a, b, c, d, e] = address.octets();
    [0xfe, a, b, c, d, e]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn link_local_addresses_never_change() {
        let derived = ["198.51.100.1", "2001:db8::1"].map(|ip| link_local(ip.parse().unwrap()));
        assert_eq!(
            derived.map(|address| address.to_string()),
            ["fe80::48bc:34bd:4d02:f534", "fe80::6748:ea4d:355b:301d"]
        );
        assert_eq!(mac_address([198, 51, 100, 1].into()), [0xfe, 0xbd, 0x4d, 0x02, 0xf5, 0x34]);
    }
}
