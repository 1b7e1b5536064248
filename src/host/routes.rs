//! Kernel routes, as netlink describes and changes them.

use std::collections::BTreeSet;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use netlink_packet_route::route::{
    RouteAddress, RouteAttribute, RouteFlags, RouteMessage, RouteMetric, RouteNextHopFlags,
    RouteScope, RouteType,
};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage as Message};

use super::links::Link;
use super::netlink::{Netlink, PROTOCOL, family};

pub(super) const MAIN_TABLE: u32 = 254;
/// `RTAX_FEATURE_ECN`: TCP asks for ECN on this route, whatever `net.ipv4.tcp_ecn` says.
const FEATURE_ECN: u32 = 1;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Route {
    pub table: u32,
    pub prefix: IpNet,
    pub metric: u32,
    pub protocol: u8,
    /// `None` where the route forwards nothing. It is written as a `throw` route, which sends the
    /// lookup on to the next table.
    pub next_hop: Option<NextHop>,
}

/// A route's interface or gateways, with its source address and metrics.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct NextHop {
    attributes: Vec<RouteAttribute>,
    onlink: bool,
}

impl NextHop {
    fn through(index: u32) -> Self {
        Self { attributes: vec![RouteAttribute::Oif(index)], onlink: false }
    }

    /// A copy with ECN enabled for TCP. The lanes can then slow a flow with marks, not drops.
    fn with_ecn(&self) -> Self {
        let mut attributes = self.attributes.clone();
        let is_metrics =
            |attribute: &RouteAttribute| matches!(attribute, RouteAttribute::Metrics(_));
        if !attributes.iter().any(is_metrics) {
            // The kernel lists them first, and attributes are compared in order.
            attributes.insert(0, RouteAttribute::Metrics(Vec::new()));
        }
        if let Some(RouteAttribute::Metrics(metrics)) =
            attributes.iter_mut().find(|it| is_metrics(it))
        {
            let features = metrics.iter_mut().find_map(|metric| match metric {
                RouteMetric::Features(features) => Some(features),
                _ => None,
            });
            match features {
                Some(features) => *features |= FEATURE_ECN,
                None => metrics.push(RouteMetric::Features(FEATURE_ECN)),
            }
        }
        Self { attributes, onlink: self.onlink }
    }
}

impl Route {
    /// A route of rctun's into the interface with this index, at the family's usual metric.
    pub fn into_interface(table: u32, prefix: IpNet, index: u32) -> Self {
        let metric = if prefix.addr().is_ipv4() { 0 } else { 1024 };
        Self {
            table,
            prefix,
            metric,
            protocol: PROTOCOL,
            next_hop: Some(NextHop::through(index).with_ecn()),
        }
    }

    /// If the kernel made this route for one of `subnets` and it lacks ECN, the same route with it.
    pub fn subnet_route_with_ecn(&self, subnets: &[IpNet]) -> Option<Self> {
        let is_subnet = self.protocol == libc::RTPROT_KERNEL
            && self.table == MAIN_TABLE
            && subnets.iter().any(|subnet| subnet.trunc() == self.prefix);
        let next_hop = self.next_hop.as_ref().filter(|_| is_subnet).map(NextHop::with_ecn);
        next_hop
            .filter(|next_hop| Some(next_hop) != self.next_hop.as_ref())
            .map(|next_hop| Self { next_hop: Some(next_hop), ..*self })
    }

    /// The routes of every table that lead into the interface with this index.
    pub fn all_into(netlink: &Netlink, index: u32) -> io::Result<Vec<Self>> {
        let mut filter = RouteMessage::default();
        filter.attributes.push(RouteAttribute::Oif(index));
        Self::list(netlink, filter, |route| route.leads_to(index))
    }

    /// The routes of every table that any rctun daemon has made.
    pub fn all_marked(netlink: &Netlink) -> io::Result<Vec<Self>> {
        let mut filter = RouteMessage::default();
        filter.header.protocol = PROTOCOL.into();
        Self::list(netlink, filter, |route| route.protocol == PROTOCOL)
    }

    /// The routes of every table that cover one of `addresses`. This has to read them all.
    pub fn all_covering(netlink: &Netlink, addresses: &BTreeSet<IpAddr>) -> io::Result<Vec<Self>> {
        Self::list(netlink, RouteMessage::default(), |route| route.covers_any(addresses))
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
            routes.extend(netlink.dump(
                &Message::GetRoute(filter.clone()),
                |answer| match answer {
                    Message::NewRoute(it) if it.header.address_family == family => {
                        Self::read(it).filter(&wanted)
                    }
                    _ => None,
                },
            )?);
        }
        Ok(routes)
    }

    /// `None` for cached entries, and for routes that only some packets to the prefix take.
    pub fn read(message: RouteMessage) -> Option<Self> {
        let header = message.header;
        if header.flags.contains(RouteFlags::Cloned)
            || header.source_prefix_length != 0
            || header.tos != 0
        {
            return None;
        }
        let mut network: IpAddr = match header.address_family {
            AddressFamily::Inet => Ipv4Addr::UNSPECIFIED.into(),
            _ => Ipv6Addr::UNSPECIFIED.into(),
        };
        let (mut table, mut metric) = (header.table.into(), 0);
        let mut next_hop =
            NextHop { attributes: Vec::new(), onlink: header.flags.contains(RouteFlags::Onlink) };
        for attribute in message.attributes {
            match attribute {
                RouteAttribute::Destination(address) => network = ip_address(&address)?,
                RouteAttribute::Table(number) => table = number,
                RouteAttribute::Priority(number) => metric = number,
                RouteAttribute::MultiPath(mut hops) => {
                    // The other flags report a state, and are refused in a request.
                    hops.iter_mut().for_each(|hop| hop.flags &= RouteNextHopFlags::Onlink);
                    next_hop.attributes.push(RouteAttribute::MultiPath(hops));
                }
                RouteAttribute::Oif(_)
                | RouteAttribute::Gateway(_)
                | RouteAttribute::Via(_)
                | RouteAttribute::PrefSource(_)
                | RouteAttribute::Metrics(_) => next_hop.attributes.push(attribute),
                _ => {}
            }
        }
        let prefix = IpNet::new(network, header.destination_prefix_length).ok()?;
        let next_hop = (header.kind == RouteType::Unicast).then_some(next_hop);
        Some(Self { table, prefix, metric, protocol: header.protocol.into(), next_hop })
    }

    pub fn leads_to(&self, index: u32) -> bool {
        self.next_hop
            .as_ref()
            .is_some_and(|next_hop| next_hop.attributes.contains(&RouteAttribute::Oif(index)))
    }

    pub fn covers_any(&self, addresses: &BTreeSet<IpAddr>) -> bool {
        addresses.range(self.prefix.network()..=self.prefix.broadcast()).next().is_some()
    }

    pub fn message(&self) -> RouteMessage {
        let mut message = lookup(self.prefix);
        message.header.protocol = self.protocol.into();
        message.header.kind = RouteType::Throw;
        message
            .attributes
            .extend([RouteAttribute::Table(self.table), RouteAttribute::Priority(self.metric)]);
        if let Some(NextHop { attributes, onlink }) = &self.next_hop {
            let has_gateway = attributes.iter().any(|attribute| {
                use RouteAttribute::{Gateway, MultiPath, Via};
                matches!(attribute, Gateway(_) | Via(_) | MultiPath(_))
            });
            message.header.kind = RouteType::Unicast;
            message.header.scope =
                if has_gateway { RouteScope::Universe } else { RouteScope::Link };
            message.header.flags.set(RouteFlags::Onlink, *onlink);
            message.attributes.extend_from_slice(attributes);
        }
        message
    }
}

/// How packets to an address leave this host.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Egress {
    pub interface: String,
    /// The interface's MTU.
    pub mtu: u32,
    pub source: Option<IpAddr>,
}

/// Asks the kernel, as `ip route get` does. `None` means that there is no route.
pub fn route_to(address: IpAddr) -> io::Result<Option<Egress>> {
    let netlink = Netlink::open(&[])?;
    let attributes = match netlink.get(Message::GetRoute(lookup(address.into()))) {
        Ok(Message::NewRoute(route)) => route.attributes,
        Ok(_) => return Err(io::ErrorKind::InvalidData.into()),
        // No route at all, or one of the types unreachable, prohibit, blackhole and throw.
        Err(error) => {
            use libc::{EACCES, EAGAIN, EHOSTUNREACH, EINVAL, ENETUNREACH};
            return match error.raw_os_error() {
                Some(ENETUNREACH | EHOSTUNREACH | EACCES | EINVAL | EAGAIN) => Ok(None),
                _ => Err(error),
            };
        }
    };
    let (mut index, mut source) = (0, None);
    for attribute in attributes {
        match attribute {
            RouteAttribute::Oif(number) => index = number,
            RouteAttribute::PrefSource(address) => source = ip_address(&address),
            _ => {}
        }
    }
    let link = Link::by_index(&netlink, index)?;
    Ok(Some(Egress { interface: link.name, mtu: link.mtu, source }))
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

fn ip_address(address: &RouteAddress) -> Option<IpAddr> {
    match *address {
        RouteAddress::Inet(address) => Some(address.into()),
        RouteAddress::Inet6(address) => Some(address.into()),
        _ => None,
    }
}
