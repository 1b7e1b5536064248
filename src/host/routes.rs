//! Kernel routes, as netlink describes and changes them.

use std::collections::BTreeSet;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use libc::{EACCES, EAGAIN, EHOSTUNREACH, EINVAL, ENETUNREACH};
use netlink_packet_route::route::{
    RouteAddress, RouteAttribute, RouteFlags, RouteMessage, RouteMetric, RouteNextHopFlags,
    RouteScope, RouteType,
};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage as Message};

use super::links::Link;
use super::netlink::{Netlink, PROTOCOL, family};
pub(super) use crate::routing::MAIN_TABLE;

/// `RTAX_FEATURE_ECN`: TCP asks for ECN on this route, whatever `net.ipv4.tcp_ecn` says.
const FEATURE_ECN: u32 = 1;
/// The least value of a [`Route::tag`].
pub(super) const MIN_TAG: u32 = 1 << 30;
/// A lookup's errors for no route, and for the types unreachable, prohibit, blackhole and throw.
const NO_ROUTE: [i32; 5] = [ENETUNREACH, EHOSTUNREACH, EACCES, EINVAL, EAGAIN];

#[derive(Clone, Debug)]
pub(super) struct Route {
    pub table: u32,
    pub prefix: IpNet,
    pub metric: u32,
    pub protocol: u8,
    /// `None` where the route forwards nothing. Unless it is `unreachable`, it is then written as a
    /// `throw` route, which sends the lookup on to the next table.
    pub next_hop: Option<NextHop>,
    pub is_unreachable: bool,
    /// Marks a route of rctun's whose metric cannot. The kernel keeps it as the route's `ssthresh`,
    /// where so large a number limits nothing.
    pub tag: Option<u32>,
    /// The scope and the nexthop object's id, as the kernel reports them. Neither is written.
    pub scope: u8,
    pub object: Option<u32>,
    /// Whether only packets with a certain source or type of service take the route.
    pub is_partial: bool,
}

/// A route's interface or gateways, with its source address, encapsulation and metrics. If the kernel
/// reports only the id of a nexthop object, that stands in for the gateways.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct NextHop {
    pub attributes: Vec<RouteAttribute>,
    onlink: bool,
}

impl NextHop {
    /// The index of each path's interface.
    pub fn interfaces(&self) -> impl Iterator<Item = u32> {
        self.attributes.iter().flat_map(|attribute| {
            let (only, hops) = match attribute {
                RouteAttribute::Oif(index) => (Some(*index), &[][..]),
                RouteAttribute::MultiPath(hops) => (None, &hops[..]),
                _ => (None, &[][..]),
            };
            only.into_iter().chain(hops.iter().map(|it| it.interface_index))
        })
    }

    /// A copy with ECN enabled for TCP. The lanes can then slow a flow with marks, not drops.
    fn with_ecn(&self) -> Self {
        let mut attributes = self.attributes.clone();
        change_metrics(&mut attributes, |metrics| {
            match metrics.iter_mut().find(|it| matches!(it, RouteMetric::Features(_))) {
                Some(RouteMetric::Features(features)) => *features |= FEATURE_ECN,
                _ => metrics.push(RouteMetric::Features(FEATURE_ECN)),
            }
        });
        Self { attributes, onlink: self.onlink }
    }
}

impl Route {
    /// A route of rctun's.
    pub fn new(table: u32, prefix: IpNet, metric: u32, next_hop: Option<NextHop>) -> Self {
        Self {
            table,
            prefix,
            metric,
            protocol: PROTOCOL,
            next_hop,
            is_unreachable: false,
            tag: None,
            scope: 0,
            object: None,
            is_partial: false,
        }
    }

    /// A route of rctun's into the interface with this index, at the family's usual metric.
    pub fn into_interface(table: u32, prefix: IpNet, index: u32) -> Self {
        let metric = if prefix.addr().is_ipv4() { 0 } else { 1024 };
        let hop = NextHop { attributes: vec![RouteAttribute::Oif(index)], onlink: false };
        Self::new(table, prefix, metric, Some(hop.with_ecn()))
    }

    /// If the kernel made this route for one of `subnets` and it lacks ECN, the same route with it.
    pub fn subnet_route_with_ecn(&self, subnets: &[IpNet]) -> Option<Self> {
        let is_subnet = self.protocol == libc::RTPROT_KERNEL
            && self.table == MAIN_TABLE
            && subnets.iter().any(|subnet| subnet.trunc() == self.prefix);
        let next_hop = self.next_hop.as_ref().map(NextHop::with_ecn);
        (is_subnet && next_hop != self.next_hop).then_some(Self { next_hop, ..*self })
    }

    /// The routes of every table with a path into the interface with this index. A kernel that hides
    /// a route's paths is one that applies the filter.
    pub fn all_into(netlink: &Netlink, index: u32) -> io::Result<Vec<Self>> {
        Self::all_through(netlink, index, |route| !route.is_partial && route.may_pass(index))
    }

    /// The `wanted` routes among those with a path through the interface with this index.
    pub fn all_through(
        netlink: &Netlink,
        index: u32,
        wanted: impl Fn(&Self) -> bool,
    ) -> io::Result<Vec<Self>> {
        let mut filter = RouteMessage::default();
        filter.attributes.push(RouteAttribute::Oif(index));
        Self::list(netlink, filter, wanted)
    }

    /// The routes of every table that any rctun daemon has made.
    pub fn all_marked(netlink: &Netlink) -> io::Result<Vec<Self>> {
        let mut filter = RouteMessage::default();
        filter.header.protocol = PROTOCOL.into();
        Self::list(netlink, filter, |route| route.protocol == PROTOCOL)
    }

    /// The routes of every table that cover one of `addresses`. This has to read them all.
    pub fn all_covering(netlink: &Netlink, addresses: &BTreeSet<IpAddr>) -> io::Result<Vec<Self>> {
        Self::list(netlink, RouteMessage::default(), |route| {
            !route.is_partial && route.covers_any(addresses)
        })
    }

    /// A router may have millions of routes. The kernel applies `filter` if it can, and only the
    /// `wanted` ones are kept.
    fn list(
        netlink: &Netlink,
        mut filter: RouteMessage,
        wanted: impl Fn(&Self) -> bool,
    ) -> io::Result<Vec<Self>> {
        let mut routes = Vec::new();
        for family in [AddressFamily::Inet, AddressFamily::Inet6] {
            filter.header.address_family = family;
            // A kernel without IPv6 answers with the routes of every other family.
            let pick = |answer| match answer {
                Message::NewRoute(it) if it.header.address_family == family => {
                    Self::read(it).filter(&wanted)
                }
                _ => None,
            };
            routes.extend(netlink.dump(&Message::GetRoute(filter.clone()), pick)?);
        }
        Ok(routes)
    }

    /// `None` for cached entries.
    pub fn read(message: RouteMessage) -> Option<Self> {
        let header = message.header;
        if header.flags.contains(RouteFlags::Cloned) {
            return None;
        }
        let mut network: IpAddr = match header.address_family {
            AddressFamily::Inet => Ipv4Addr::UNSPECIFIED.into(),
            AddressFamily::Inet6 => Ipv6Addr::UNSPECIFIED.into(),
            _ => return None,
        };
        let (mut table, mut metric, mut object, mut tag) = (header.table.into(), 0, None, None);
        let mut next_hop =
            NextHop { attributes: Vec::new(), onlink: header.flags.contains(RouteFlags::Onlink) };
        for attribute in message.attributes {
            match attribute {
                RouteAttribute::Destination(RouteAddress::Inet(v4)) => network = v4.into(),
                RouteAttribute::Destination(RouteAddress::Inet6(v6)) => network = v6.into(),
                RouteAttribute::Destination(_) => return None,
                RouteAttribute::Table(number) => table = number,
                RouteAttribute::Priority(number) => metric = number,
                RouteAttribute::NhId(id) => object = Some(id),
                RouteAttribute::MultiPath(mut hops) => {
                    // The other flags report a state, and are refused in a request.
                    hops.iter_mut().for_each(|hop| hop.flags &= RouteNextHopFlags::Onlink);
                    next_hop.attributes.push(RouteAttribute::MultiPath(hops));
                }
                RouteAttribute::Metrics(mut metrics) if u8::from(header.protocol) == PROTOCOL => {
                    metrics.retain(|metric| match *metric {
                        RouteMetric::SsThresh(value @ MIN_TAG..) => tag.replace(value).is_some(),
                        _ => true,
                    });
                    next_hop
                        .attributes
                        .extend((!metrics.is_empty()).then_some(RouteAttribute::Metrics(metrics)));
                }
                RouteAttribute::Oif(_)
                | RouteAttribute::EncapType(_)
                | RouteAttribute::Encap(_)
                | RouteAttribute::Gateway(_)
                | RouteAttribute::Via(_)
                | RouteAttribute::PrefSource(_)
                | RouteAttribute::Metrics(_) => next_hop.attributes.push(attribute),
                _ => {}
            }
        }
        if next_hop.interfaces().next().is_none() {
            next_hop.attributes.extend(object.map(RouteAttribute::NhId));
        }
        let prefix = IpNet::new(network, header.destination_prefix_length).ok()?;
        let next_hop = (header.kind == RouteType::Unicast).then_some(next_hop);
        let is_unreachable = header.kind == RouteType::Unreachable;
        Some(Self {
            table,
            prefix,
            metric,
            protocol: header.protocol.into(),
            next_hop,
            is_unreachable,
            scope: header.scope.into(),
            tag,
            object,
            is_partial: header.source_prefix_length != 0 || header.tos != 0,
        })
    }

    pub fn leads_to(&self, index: u32) -> bool {
        self.next_hop.iter().any(|hop| hop.attributes.contains(&RouteAttribute::Oif(index)))
    }

    /// Whether any path leads to the interface with this index, or the kernel hides where they lead.
    pub fn may_pass(&self, index: u32) -> bool {
        self.next_hop.as_ref().is_some_and(|hop| {
            hop.interfaces().any(|it| it == index) || hop.interfaces().next().is_none()
        })
    }

    pub fn covers_any(&self, addresses: &BTreeSet<IpAddr>) -> bool {
        addresses.range(self.prefix.network()..=self.prefix.broadcast()).next().is_some()
    }

    pub fn message(&self) -> RouteMessage {
        let mut message = lookup(self.prefix);
        message.header.protocol = self.protocol.into();
        message.header.kind =
            if self.is_unreachable { RouteType::Unreachable } else { RouteType::Throw };
        message.attributes.push(RouteAttribute::Table(self.table));
        message.attributes.push(RouteAttribute::Priority(self.metric));
        if let Some(NextHop { attributes, onlink }) = &self.next_hop {
            let has_gateway = attributes.iter().any(|attribute| {
                use RouteAttribute::{Gateway, MultiPath, NhId, Via};
                matches!(attribute, Gateway(_) | Via(_) | MultiPath(_) | NhId(_))
            });
            message.header.kind = RouteType::Unicast;
            message.header.scope =
                if has_gateway { RouteScope::Universe } else { RouteScope::Link };
            message.header.flags.set(RouteFlags::Onlink, *onlink);
            message.attributes.extend_from_slice(attributes);
        }
        if let Some(tag) = self.tag {
            change_metrics(&mut message.attributes, |it| it.push(RouteMetric::SsThresh(tag)));
        }
        message
    }
}

/// Changes the metrics among `attributes`, which may have none yet.
fn change_metrics(
    attributes: &mut Vec<RouteAttribute>,
    change: impl FnOnce(&mut Vec<RouteMetric>),
) {
    for attribute in attributes.iter_mut() {
        if let RouteAttribute::Metrics(metrics) = attribute {
            return change(metrics);
        }
    }
    let mut metrics = Vec::new();
    change(&mut metrics);
    // The kernel lists them first, and attributes are compared in order.
    attributes.insert(0, RouteAttribute::Metrics(metrics));
}

/// Whether `prefix` is a default route, or one of the two halves that stand in for one.
pub fn is_default(prefix: IpNet) -> bool {
    prefix.prefix_len() <= 1
}

/// Removes routes, in order. One that is gone already is no error.
pub(super) fn remove<'a>(
    netlink: &Netlink,
    routes: impl IntoIterator<Item = &'a Route>,
) -> io::Result<()> {
    let requests = routes.into_iter().map(|route| (Message::DelRoute(route.message()), 0));
    let mut errors = netlink.change_all(requests)?.into_iter().filter_map(Result::err);
    errors.find(|error| error.raw_os_error() != Some(libc::ESRCH)).map_or(Ok(()), Err)
}

/// How packets to an address leave this host.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Egress {
    pub interface: String,
}

/// Asks the kernel, as `ip route get` does. `None` means that there is no route.
pub fn route_to(address: IpAddr) -> io::Result<Option<Egress>> {
    let netlink = Netlink::open(&[])?;
    let route = match netlink.get(Message::GetRoute(lookup(address.into()))) {
        Ok(Message::NewRoute(route)) => route,
        Ok(_) => return Err(io::ErrorKind::InvalidData.into()),
        Err(error) if NO_ROUTE.contains(&error.raw_os_error().unwrap_or(0)) => return Ok(None),
        Err(error) => return Err(error),
    };
    let index = route.attributes.iter().find_map(|attribute| match attribute {
        RouteAttribute::Oif(index) => Some(*index),
        _ => None,
    });
    Ok(Some(Egress { interface: Link::by_index(&netlink, index.unwrap_or(0))?.name }))
}

/// Whether the kernel has a local route for this address on the interface with this index.
pub(super) fn is_local(netlink: &Netlink, index: u32, address: IpAddr) -> bool {
    let mut request = lookup(address.into());
    request.attributes.push(RouteAttribute::Oif(index));
    let answer = netlink.get(Message::GetRoute(request));
    matches!(answer, Ok(Message::NewRoute(route)) if route.header.kind == RouteType::Local)
}

fn lookup(prefix: IpNet) -> RouteMessage {
    let mut message = RouteMessage::default();
    message.header.address_family = family(prefix.addr());
    message.header.destination_prefix_length = prefix.prefix_len();
    message.attributes.push(RouteAttribute::Destination(prefix.addr().into()));
    message
}
