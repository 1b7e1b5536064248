//! Which peer a packet goes to.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;

use super::table::Table;
use super::{Change, Claim, PeerId};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    Peer(PeerId),
    AllPeers,
    /// A broadcast or multicast, while the config has those turned off.
    BroadcastOff,
    NoRoute,
}

#[derive(Debug, Default)]
pub struct Forwarding {
    prefixes: Table,
    link_local: HashMap<Ipv6Addr, PeerId>,
    subnet_broadcasts: Vec<Ipv4Addr>,
    broadcast: bool,
}

impl Forwarding {
    pub fn apply(&mut self, change: &Change) {
        self.prefixes.apply(change);
        match *change {
            Change::Add(peer, Claim::LinkLocal(address)) => {
                _ = self.link_local.insert(address, peer)
            }
            Change::Remove(peer, Claim::LinkLocal(address))
                if self.link_local.get(&address) == Some(&peer) =>
            {
                self.link_local.remove(&address);
            }
            Change::Local { ref addresses, broadcast } => {
                // RFC 3021: a /31 has no broadcast address.
                let subnets = addresses.iter().filter_map(|own| match own {
                    IpNet::V4(subnet) if subnet.prefix_len() < 31 => Some(subnet.broadcast()),
                    _ => None,
                });
                (self.subnet_broadcasts, self.broadcast) = (subnets.collect(), broadcast);
            }
            _ => {}
        }
    }

    #[inline]
    pub fn target(&self, destination: IpAddr) -> Target {
        let is_for_all = destination.is_multicast()
            || matches!(destination, IpAddr::V4(v4) if v4.is_broadcast() || self.subnet_broadcasts.contains(&v4));
        match (is_for_all, self.broadcast) {
            (true, true) => Target::AllPeers,
            (true, false) => Target::BroadcastOff,
            (false, _) => self.peer(destination).map_or(Target::NoRoute, Target::Peer),
        }
    }

    #[inline]
    pub(super) fn peer(&self, address: IpAddr) -> Option<PeerId> {
        let derived = match address {
            IpAddr::V6(v6) if v6.is_unicast_link_local() => self.link_local.get(&v6).copied(),
            _ => None,
        };
        derived.or_else(|| self.prefixes.peer(address))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn broadcasts_are_recognised() {
        let addresses = ["198.51.100.1/25", "203.0.113.0/31"].map(|net| net.parse().unwrap());
        let mut forwarding = Forwarding::default();
        forwarding.apply(&Change::Local { addresses: addresses.into(), broadcast: true });
        let target = |address: &str| forwarding.target(address.parse().unwrap());
        for address in ["198.51.100.127", "255.255.255.255", "224.0.0.1", "ff02::1"] {
            assert_eq!(target(address), Target::AllPeers, "{address}");
        }
        for address in ["198.51.100.255", "203.0.113.1", "fe80::1"] {
            assert_eq!(target(address), Target::NoRoute, "{address}");
        }
    }
}
