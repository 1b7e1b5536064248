//! The kinds of frame that go to every peer. Each has an allowance of its own, so that data cannot
//! crowd out what the network needs in order to work.

use etherparse::{EtherType, IpNumber};

use super::{VlanMac, ip};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FloodKind {
    /// Spanning tree and others for 01:80:c2:00:00:0x. A bridge that misses them opens a loop.
    Bridges,
    /// ARP, and ICMPv6 for neighbours, routers and multicast listeners.
    Neighbours,
    /// DHCP, IGMP, VRRP and routing protocols.
    Control,
    Broadcast,
    Multicast,
    /// For an address that has not been learnt.
    Unicast,
}

const REVERSE_ARP: EtherType = EtherType(0x8035);
/// A smaller number in place of the EtherType is a length. IS-IS sends such frames.
const FIRST_ETHER_TYPE: u16 = 0x0600;
/// Those of DHCP, RIP, RIPng, DHCPv6, LDP, HSRP and Babel.
const CONTROL_PORTS: [u16; 10] = [67, 68, 520, 521, 546, 547, 646, 1985, 2029, 6696];
/// IGMP; AH, under which VRRP and OSPFv3 may run; EIGRP, OSPF, PIM and VRRP.
const CONTROL_PROTOCOLS: [u8; 6] = [2, 51, 88, 89, 103, 112];

impl FloodKind {
    pub const COUNT: usize = Self::Unicast as usize + 1;

    /// `ip` is the header at the start of `payload`, if that is an IP packet.
    pub(super) fn of(
        destination: VlanMac,
        ether_type: EtherType,
        ip: Option<ip::Header>,
        payload: &[u8],
    ) -> Self {
        let transport = ip
            .filter(|ip| !ip.is_fragment())
            .map(|ip| (ip.protocol(), payload.get(ip.len()..).unwrap_or_default()));
        match transport {
            _ if destination.is_for_bridges() => Self::Bridges,
            _ if matches!(ether_type, EtherType::ARP | REVERSE_ARP) => Self::Neighbours,
            _ if ether_type.0 < FIRST_ETHER_TYPE => Self::Control,
            // Reports of multicast listeners have a hop-by-hop option.
            Some(
                (IpNumber::IPV6_ICMP, &[130..=143, ..]) | (IpNumber::IPV6_HEADER_HOP_BY_HOP, _),
            ) => Self::Neighbours,
            Some((IpNumber::UDP, &[_, _, high, low, ..]))
                if CONTROL_PORTS.contains(&u16::from_be_bytes([high, low])) =>
            {
                Self::Control
            }
            Some((protocol, _)) if CONTROL_PROTOCOLS.contains(&protocol.0) => Self::Control,
            _ if destination.is_broadcast() => Self::Broadcast,
            _ if destination.is_group() => Self::Multicast,
            _ => Self::Unicast,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::FloodKind::{Bridges, Broadcast, Control, Multicast, Neighbours, Unicast};
    use super::*;

    #[test]
    fn the_protocol_decides_and_then_the_destination() {
        let (all, group, host) = ([0xff; 6], [1, 0, 0x5e, 0, 0, 18], [2, 0, 0, 0, 0, 1]);
        let v4 =
            |protocol, next: &[u8]| [&[0x45; 1][..], &[0; 8], &[protocol], &[0; 10], next].concat();
        let v6 =
            |protocol, next: &[u8]| [&[0x60; 1][..], &[0; 5], &[protocol], &[0; 33], next].concat();
        for (to, ether_type, payload, kind) in [
            ([1, 0x80, 0xc2, 0, 0, 0], 38, vec![], Bridges),
            ([1, 0x80, 0xc2, 0, 0, 0x14], 1497, vec![], Control),
            (all, 0x0806, vec![], Neighbours),
            (group, 0x86dd, v6(58, &[135]), Neighbours),
            (group, 0x86dd, v6(58, &[128]), Multicast),
            (all, 0x0800, v4(17, &[0, 68, 0, 67]), Control),
            (group, 0x86dd, v6(17, &[2, 34, 2, 35]), Control),
            (group, 0x0800, v4(112, &[]), Control),
            (group, 0x86dd, v6(89, &[]), Control),
            (group, 0x0800, v4(17, &[0, 67, 20, 0]), Multicast),
            (all, 0x0800, v4(17, &[]), Broadcast),
            (host, 0x0800, v4(6, &[0; 20]), Unicast),
        ] {
            let (to, ip) = (VlanMac::new(to, [0; 2]), ip::Header::read(&payload));
            assert_eq!(FloodKind::of(to, EtherType(ether_type), ip, &payload), kind, "{payload:?}");
        }
    }
}
