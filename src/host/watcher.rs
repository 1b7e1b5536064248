//! Following the routes and addresses that others give the interface, one change at a time.

use std::collections::{BTreeSet, HashSet};
use std::io;
use std::net::IpAddr;

use ipnet::IpNet;
use netlink_packet_core::NLM_F_REPLACE;
use netlink_packet_route::link::LinkFlags;

use super::addresses::Address;
use super::links;
use super::netlink::Netlink;
use super::next_hops::{OBJECT_HEADER_LEN, RTM_GETNEXTHOP, describe, place, read_object};
use super::notifications::{Notification, Subject};
use super::routes::Route;
use crate::routing::{Mirror, Place};

/// What is known of the interface beside its routes, which go into a [`Mirror`].
#[derive(Debug, Default)]
pub struct Watcher {
    index: u32,
    has_routes: bool,
    addresses: BTreeSet<IpNet>,
    /// The preferred sources and the interfaces of every route mirrored since the last dump.
    sources: HashSet<IpAddr>,
    links: HashSet<u32>,
    /// Whether something may have changed without notice, which calls for a dump.
    pub is_stale: bool,
    link_changed: bool,
    /// A prefix with a route through a gateway that only some packets take, which is not mirrored.
    partial: Option<IpNet>,
}

impl Watcher {
    /// A stale watcher of the interface with this index.
    pub(super) fn new(index: u32) -> Self {
        Self { index, is_stale: true, ..Self::default() }
    }

    /// Reads the addresses anew, and if `has_routes` the routes.
    pub(super) fn dump(
        netlink: &Netlink,
        index: u32,
        has_routes: bool,
        mirror: &mut Mirror,
    ) -> io::Result<Self> {
        links::await_changes(netlink, index)?;
        let addresses = Address::all(netlink)?.into_iter().filter(|it| it.index == index);
        let addresses = addresses.map(|it| it.net).collect();
        let mut watcher = Self { index, has_routes, addresses, ..Self::default() };
        let mut fresh = Mirror::default();
        if has_routes {
            dump_objects(netlink, index, &mut fresh)?;
            let is_mirrored = |route: &Route| describe(route, index).route.next_hop.is_some();
            for route in Route::all_through(netlink, index, is_mirrored)? {
                watcher.add_route(&route, Place::Last, &mut fresh);
            }
        }
        mirror.replace_with(fresh);
        Ok(watcher)
    }

    /// Whether the last dump included the routes, which are then followed.
    pub fn has_routes(&self) -> bool {
        self.has_routes
    }

    pub fn warning(&self) -> Option<String> {
        Some(format!(
            "a route to {} depends on the source or the type of service, and rctun does not follow it; \
             route by the destination alone, or use Ethernet mode",
            self.partial?
        ))
    }

    /// The addresses on the interface, whoever added them.
    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.addresses.iter().map(IpNet::addr)
    }

    /// Whether the interface's flags may have changed since the last call, and its multicast
    /// groups with them.
    pub fn take_link_change(&mut self) -> bool {
        std::mem::take(&mut self.link_changed)
    }

    pub(super) fn note(&mut self, notification: &Notification, mirror: &mut Mirror) {
        let &Notification { ref subject, exists, flags, .. } = notification;
        match subject {
            Subject::Route(_) | Subject::Object(_) if !self.has_routes => {}
            Subject::Route(route) if route.is_partial && !exists => {
                self.is_stale |= self.partial == Some(route.prefix);
            }
            Subject::Route(route) if exists => {
                self.add_route(route, place(flags, route.prefix), mirror);
            }
            Subject::Route(route) => {
                mirror.remove(route.prefix, &describe(route, self.index).route)
            }
            Subject::Object(payload) => match read_object(payload, self.index) {
                Some((id, object)) => {
                    let has_arrived = mirror.set_object(id, object.filter(|_| exists));
                    // The object's routes were not kept while it led elsewhere.
                    self.is_stale |= has_arrived && flags & NLM_F_REPLACE != 0;
                }
                None => self.is_stale = true,
            },
            Subject::Address(address) if !exists => self.address_removed(address),
            Subject::Address(address) if address.index == self.index => {
                self.addresses.insert(address.net);
            }
            Subject::Address(_) | Subject::Rule => {}
            Subject::Link(link) => {
                let is_ours = link.header.index == self.index;
                if exists && link.header.flags.contains(LinkFlags::Up | LinkFlags::LowerUp) {
                    self.link_changed |= is_ours;
                } else {
                    self.is_stale |= is_ours || self.links.contains(&link.header.index);
                }
            }
        }
    }

    fn add_route(&mut self, route: &Route, place: Place, mirror: &mut Mirror) {
        let described = describe(route, self.index);
        if route.is_partial {
            let has_gateway = described.route.next_hop.is_some_and(|it| !it.is_on_link());
            self.partial = self.partial.or(has_gateway.then_some(route.prefix));
            return;
        }
        if described.route.next_hop.is_some() {
            self.sources.extend(described.source);
            self.links.extend(described.links);
        }
        mirror.add(route.prefix, described.route, place);
    }

    /// IPv4 silently removes the routes that have the address as their source, and all routes of an
    /// interface that has lost its last address.
    fn address_removed(&mut self, address: &Address) {
        let is_ipv4 = |net: &IpNet| net.addr().is_ipv4();
        let was_ours = address.index == self.index && self.addresses.remove(&address.net);
        let was_last = was_ours && !self.addresses.iter().any(is_ipv4);
        self.is_stale |=
            is_ipv4(&address.net) && (was_last || self.sources.contains(&address.net.addr()));
    }
}

fn dump_objects(netlink: &Netlink, index: u32, mirror: &mut Mirror) -> io::Result<()> {
    let outcome = netlink.dump_undecoded(RTM_GETNEXTHOP, OBJECT_HEADER_LEN, |payload| {
        if let Some((id, object)) = read_object(payload, index) {
            mirror.set_object(id, object);
        }
    });
    match outcome {
        Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => Ok(()),
        outcome => outcome,
    }
}
