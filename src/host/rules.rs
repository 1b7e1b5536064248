//! The kernel's routing rules, as far as they decide which tables route the daemon's own packets.

use std::collections::BTreeSet;
use std::io;

use ipnet::IpNet;
use netlink_packet_route::rule::{RuleAttribute, RuleFlags, RuleMessage};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage as Message};

use super::HostAddress;
use super::netlink::Netlink;

/// The tables that may be asked for an unmarked packet that this host sends from one of `sources`.
pub(super) fn tables_for_own_packets(
    netlink: &Netlink,
    sources: &[HostAddress],
) -> io::Result<BTreeSet<u32>> {
    let tables = netlink.dump(&Message::GetRule(RuleMessage::default()), |answer| match answer {
        Message::NewRule(rule) => table_if_selected(&rule, sources),
        _ => None,
    });
    Ok(tables?.into_iter().collect())
}

fn table_if_selected(
    RuleMessage { header, attributes, .. }: &RuleMessage,
    sources: &[HostAddress],
) -> Option<u32> {
    let (mut table, mut may_match) = (header.table.into(), true);
    for attribute in attributes {
        match attribute {
            RuleAttribute::Table(number) => table = *number,
            RuleAttribute::FwMark(mark) => may_match &= *mark == 0,
            RuleAttribute::Iifname(name) => may_match &= name == "lo",
            RuleAttribute::Source(address) => {
                let prefix = IpNet::new(*address, header.src_len).ok()?;
                may_match &= sources.iter().any(|own| prefix.contains(&own.ip()));
            }
            _ => {}
        }
    }
    let is_ip = matches!(header.family, AddressFamily::Inet | AddressFamily::Inet6);
    (is_ip && (may_match || header.flags.contains(RuleFlags::Invert))).then_some(table)
}
