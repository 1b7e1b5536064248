//! The next hops of routes, and nexthop objects, as netlink describes them.

use std::hash::{DefaultHasher, Hasher};
use std::net::IpAddr;

use ipnet::IpNet;
use netlink_packet_core::{
    Emitable, NLM_F_APPEND, NLM_F_EXCL, NLM_F_REPLACE, NlasIterator, parse_ip, parse_u32,
};
use netlink_packet_route::route::{RouteAddress, RouteAttribute, RouteVia};

use super::netlink::PROTOCOL;
use super::routes::Route;
use crate::routing::{Gateway, KernelRoute, NextHop, Object, Place};

// From linux/nexthop.h and linux/rtnetlink.h. The netlink crates lack nexthop objects.
pub(super) const RTM_NEWNEXTHOP: u16 = 104;
pub(super) const RTM_DELNEXTHOP: u16 = 105;
pub(super) const RTM_GETNEXTHOP: u16 = 106;
pub(super) const RTNLGRP_NEXTHOP: u32 = 32;
/// The size of `struct nhmsg`.
pub(super) const OBJECT_HEADER_LEN: usize = 8;
const NHA_ID: u16 = 1;
const NHA_GROUP: u16 = 2;
const NHA_OIF: u16 = 5;
const NHA_GATEWAY: u16 = 6;

/// A route, as seen from one interface.
pub(super) struct Described {
    pub route: KernelRoute,
    /// The preferred source, and the interfaces of the paths. If one of them goes, the kernel may
    /// remove the route without notice.
    pub source: Option<IpAddr>,
    pub links: Vec<u32>,
}

/// `route`, as seen from the interface with this index.
pub(super) fn describe(route: &Route, index: u32) -> Described {
    let attributes = route.next_hop.as_ref().map_or(&[][..], |hop| &hop.attributes);
    let mut source = None;
    // Each path's interface, weight and attributes.
    let mut paths = Vec::new();
    for attribute in attributes {
        match attribute {
            RouteAttribute::PrefSource(address) => source = ip(address),
            RouteAttribute::Oif(link) => paths.push((*link, 1, attributes)),
            RouteAttribute::MultiPath(hops) => paths.extend(
                hops.iter()
                    .map(|it| (it.interface_index, u32::from(it.hops) + 1, &it.attributes[..])),
            ),
            _ => {}
        }
    }
    let here = paths.iter().filter(|path| path.0 == index);
    let mut gateways = Vec::from_iter(here.clone().filter_map(|&(_, weight, attributes)| {
        Some(Gateway { address: attributes.iter().find_map(gateway)?, weight })
    }));
    gateways.sort_unstable();
    let next_hop = match route.object {
        // rctun's own routes stand for `allowed-ips`, which the lanes have already.
        _ if route.next_hop.is_none() || route.protocol == PROTOCOL => None,
        Some(id) => Some(NextHop::Object(id)),
        None => (here.count() > 0).then(|| NextHop::Gateways(gateways.into())),
    };
    let has_variants = route.prefix.addr().is_ipv4() && next_hop.is_some();
    let variant = if has_variants { variant(route, attributes) } else { 0 };
    Described {
        route: KernelRoute { table: route.table, metric: route.metric, next_hop, variant },
        source,
        links: paths.iter().map(|path| path.0).collect(),
    }
}

fn ip(address: &RouteAddress) -> Option<IpAddr> {
    match *address {
        RouteAddress::Inet(v4) => Some(v4.into()),
        RouteAddress::Inet6(v6) => Some(v6.into()),
        _ => None,
    }
}

fn gateway(attribute: &RouteAttribute) -> Option<IpAddr> {
    match attribute {
        RouteAttribute::Gateway(address) => ip(address),
        RouteAttribute::Via(RouteVia::Inet(v4)) => Some((*v4).into()),
        RouteAttribute::Via(RouteVia::Inet6(v6)) => Some((*v6).into()),
        _ => None,
    }
}

/// A hash of what else lets two IPv4 routes with the same next hop exist side by side.
fn variant(route: &Route, attributes: &[RouteAttribute]) -> u64 {
    let mut hasher = DefaultHasher::new();
    hasher.write(&[route.protocol, route.scope]);
    for attribute in attributes {
        if matches!(attribute, RouteAttribute::PrefSource(_) | RouteAttribute::Metrics(_)) {
            let mut bytes = vec![0; attribute.buffer_len()];
            attribute.emit(&mut bytes);
            hasher.write(&bytes);
        }
    }
    hasher.finish()
}

/// What the flags of a notification say about where its new route went.
pub(super) fn place(flags: u16, prefix: IpNet) -> Place {
    match flags {
        _ if flags & NLM_F_REPLACE != 0 => Place::InsteadOfFirst,
        _ if flags & NLM_F_EXCL != 0 => Place::Only,
        _ if flags & NLM_F_APPEND != 0 || prefix.addr().is_ipv6() => Place::Last,
        _ => Place::First,
    }
}

/// A nexthop object's id, and the object unless it leads to another interface or nowhere.
pub(super) fn read_object(payload: &[u8], index: u32) -> Option<(u32, Option<Object>)> {
    let (mut id, mut link, mut gateway, mut group) = (None, None, None, None);
    for attribute in NlasIterator::new(payload.get(OBJECT_HEADER_LEN..)?) {
        let attribute = attribute.ok()?;
        let value = attribute.value();
        match attribute.kind() {
            NHA_ID => id = parse_u32(value).ok(),
            NHA_OIF => link = parse_u32(value).ok(),
            NHA_GATEWAY => gateway = parse_ip(value).ok(),
            NHA_GROUP => group = Some(value.as_chunks().0.iter().map(member).collect()),
            _ => {}
        }
    }
    let single = (link == Some(index)).then_some(Object::Here(gateway));
    Some((id?, group.map(Object::Group).or(single)))
}

/// The id and the weight in a `struct nexthop_grp`.
fn member(&[a, b, c, d, low, high, _, _]: &[u8; 8]) -> (u32, u32) {
    (u32::from_ne_bytes([a, b, c, d]), u32::from(u16::from_le_bytes([low, high])) + 1)
}
