//! The kernel's routing rules, as far as they decide which tables route the daemon's own packets.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use netlink_packet_route::rule::{RuleAttribute, RuleFlags, RuleMessage};
use netlink_packet_route::{AddressFamily, IpProtocol, RouteNetlinkMessage as Message};

use super::HostAddress;
use super::netlink::Netlink;

/// Each table that may be asked for the daemon's packets, with the destinations that it is asked for.
pub(super) struct OwnTables(Vec<(u32, IpNet)>);

impl OwnTables {
    /// The packets leave from one of `sources`.
    pub fn read(netlink: &Netlink, sources: &[HostAddress]) -> io::Result<Self> {
        let pick = |answer| match answer {
            Message::NewRule(rule) => selection(&rule, sources),
            _ => None,
        };
        netlink.dump(&Message::GetRule(RuleMessage::default()), pick).map(Self)
    }

    pub fn route(&self, table: u32, destination: IpAddr) -> bool {
        self.0.iter().any(|(it, prefix)| *it == table && prefix.contains(&destination))
    }
}

/// A rule for certain marks, ports or interfaces is taken to be for other traffic.
fn selection(rule: &RuleMessage, sources: &[HostAddress]) -> Option<(u32, IpNet)> {
    let RuleMessage { header, attributes, .. } = rule;
    let everything = match header.family {
        AddressFamily::Inet => IpNet::new_assert(Ipv4Addr::UNSPECIFIED.into(), 0),
        AddressFamily::Inet6 => IpNet::new_assert(Ipv6Addr::UNSPECIFIED.into(), 0),
        _ => return None,
    };
    let (mut table, mut destinations, mut may_match) = (header.table.into(), everything, true);
    for attribute in attributes {
        match attribute {
            RuleAttribute::Table(number) => table = *number,
            RuleAttribute::Destination(address) => {
                destinations = IpNet::new(*address, header.dst_len).ok()?
            }
            RuleAttribute::Source(address) => {
                let prefix = IpNet::new(*address, header.src_len).ok()?;
                may_match &= sources.iter().any(|own| prefix.contains(&own.ip()));
            }
            // The kernel looks up the routes of rdma_cm as root.
            RuleAttribute::UidRange(users) => {
                may_match &= users.start == 0
                    || (users.start..=users.end).contains(&nix::unistd::geteuid().as_raw());
            }
            RuleAttribute::IpProtocol(protocol) => {
                may_match &= matches!(protocol, IpProtocol::Tcp | IpProtocol::Udp)
            }
            RuleAttribute::FwMark(mark) => may_match &= *mark == 0,
            RuleAttribute::Iifname(name) => may_match &= name == "lo",
            RuleAttribute::Oifname(_)
            | RuleAttribute::SourcePortRange(_)
            | RuleAttribute::DestinationPortRange(_) => may_match = false,
            _ => {}
        }
    }
    match header.flags.contains(RuleFlags::Invert) {
        true => Some((table, everything)),
        false => may_match.then_some((table, destinations)),
    }
}
