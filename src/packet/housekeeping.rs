//! The multicast that hosts send by themselves, which is no reason to make or keep a connection.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use etherparse::IpNumber;
use etherparse::icmpv6::{
    TYPE_NEIGHBOR_ADVERTISEMENT, TYPE_NEIGHBOR_SOLICITATION, TYPE_ROUTER_SOLICITATION,
};

use super::{OFFLOAD_LEN, ip};

/// The UDP port and the two groups of mDNS, and those of LLMNR.
const NAME_SERVICES: [(u16, Ipv4Addr, Ipv6Addr); 2] = [
    (5353, Ipv4Addr::new(224, 0, 0, 251), Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 0xfb)),
    (5355, Ipv4Addr::new(224, 0, 0, 252), Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 1, 3)),
];

/// Whether the IP frame that begins with `start` is a multicast of IGMP, MLD, mDNS, LLMNR or
/// neighbour discovery. A router's advertisement is not housekeeping.
#[inline]
pub fn is_housekeeping(start: &[u8]) -> bool {
    let packet = start.get(OFFLOAD_LEN..).unwrap_or_default();
    ip::Header::read(packet)
        .is_some_and(|ip| ip.destination().is_multicast() && is_housekeeping_multicast(ip, packet))
}

fn is_housekeeping_multicast(ip: ip::Header, packet: &[u8]) -> bool {
    match (ip.protocol(), packet.get(ip.len()..).unwrap_or_default()) {
        (IpNumber::IGMP | IpNumber::IPV6_HEADER_HOP_BY_HOP, _) => true,
        (IpNumber::IPV6_ICMP, &[kind, ..]) => matches!(
            kind,
            TYPE_ROUTER_SOLICITATION | TYPE_NEIGHBOR_SOLICITATION | TYPE_NEIGHBOR_ADVERTISEMENT
        ),
        (IpNumber::UDP, &[_, _, high, low, ..]) if !ip.is_fragment() => {
            NAME_SERVICES.iter().any(|&(port, v4, v6)| {
                port == u16::from_be_bytes([high, low])
                    && [IpAddr::V4(v4), IpAddr::V6(v6)].contains(&ip.destination())
            })
        }
        _ => false,
    }
}
