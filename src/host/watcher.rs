//! Following the routes and addresses that others give the interface, one change at a time.

use std::collections::{BTreeSet, HashSet};
use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};

use ipnet::IpNet;
use netlink_packet_core::{NLM_F_REPLACE, NetlinkBuffer};
use netlink_packet_route::link::LinkFlags;
use netlink_packet_route::route::{RouteAttribute, RouteMessage};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage as Message};

use super::addresses::Address;
use super::groups::GroupFiles;
use super::links::{self, Link};
use super::netlink::{Netlink, decode};
use super::next_hops::{
    Described, OBJECT_HEADER_LEN, RTM_DELNEXTHOP, RTM_GETNEXTHOP, RTM_NEWNEXTHOP, RTNLGRP_NEXTHOP,
    place, read_object, read_route,
};
use crate::routing::{Mirror, Place};

/// The most notifications read in one call, so that a storm does not hold up the connections.
const BATCH: usize = 256;
/// More notifications than the socket can hold.
const BACKLOG: usize = 1 << 16;

/// Its descriptor is readable when [`read`](Self::read) has notifications to read.
#[derive(Debug)]
pub struct Watcher {
    requests: Netlink,
    notifications: Netlink,
    groups: GroupFiles,
    has_routes: bool,
    known: Known,
}

#[derive(Debug, Default)]
struct Known {
    index: u32,
    addresses: BTreeSet<IpNet>,
    /// Those of every mirrored route since the last dump. See [`Described`].
    sources: HashSet<IpAddr>,
    links: HashSet<u32>,
    is_stale: bool,
    link_changed: bool,
}

impl Watcher {
    /// For the interface with this index in the calling thread's namespace. It starts stale.
    pub(super) fn open(index: u32, has_routes: bool) -> io::Result<Self> {
        let mut groups =
            vec![libc::RTNLGRP_LINK, libc::RTNLGRP_IPV4_IFADDR, libc::RTNLGRP_IPV6_IFADDR];
        if has_routes {
            groups.extend([libc::RTNLGRP_IPV4_ROUTE, libc::RTNLGRP_IPV6_ROUTE]);
        }
        let notifications = Netlink::open(&groups)?;
        if has_routes {
            // This fails before Linux 5.3, which has no nexthop objects.
            let _ = notifications.socket.add_membership(RTNLGRP_NEXTHOP);
        }
        Ok(Self {
            requests: Netlink::open(&[])?,
            notifications,
            groups: GroupFiles::open(),
            has_routes,
            known: Known { index, is_stale: true, ..Known::default() },
        })
    }

    pub fn has_routes(&self) -> bool {
        self.has_routes
    }

    /// Whether something may have changed without notice, which calls for [`Self::dump`].
    pub fn is_stale(&self) -> bool {
        self.known.is_stale
    }

    /// The addresses on the interface, whoever added them.
    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.known.addresses.iter().map(IpNet::addr)
    }

    /// The multicast groups that the interface has joined. `None` if it takes them all, as that of a
    /// multicast router does.
    pub fn groups(&mut self) -> io::Result<Option<Vec<IpAddr>>> {
        if Link::by_index(&self.requests, self.known.index)?.takes_all_multicast {
            return Ok(None);
        }
        self.groups.read(self.known.index).map(Some)
    }

    /// Applies the waiting notifications, up to a bound.
    pub fn read(&mut self, mirror: &mut Mirror) {
        let outcome = self.notifications.drain(BATCH, |it| self.known.notified(it, mirror));
        self.known.is_stale |= outcome.is_err();
    }

    /// Whether the interface's flags may have changed since the last call, and [`Self::groups`]
    /// with them.
    pub fn take_link_change(&mut self) -> bool {
        std::mem::take(&mut self.known.link_changed)
    }

    /// Reads everything anew.
    pub fn dump(&mut self, mirror: &mut Mirror) -> io::Result<()> {
        // The dump is newer than all of these, whether or not some were lost.
        let _ = self.notifications.drain(BACKLOG, |_| Ok(()));
        let index = self.known.index;
        links::await_changes(&self.requests, index)?;
        let addresses = Address::all(&self.requests)?.into_iter().filter(|it| it.index == index);
        let addresses = addresses.map(|it| it.net).collect();
        let mut known = Known { index, addresses, ..Known::default() };
        let mut fresh = Mirror::default();
        if self.has_routes {
            self.dump_objects(&mut fresh)?;
            for described in self.dump_routes()? {
                known.add_route(described, Place::Last, &mut fresh);
            }
        }
        mirror.replace_with(fresh);
        self.known = known;
        Ok(())
    }

    fn dump_objects(&self, mirror: &mut Mirror) -> io::Result<()> {
        let outcome = self.requests.dump_undecoded(RTM_GETNEXTHOP, OBJECT_HEADER_LEN, |payload| {
            if let Some((id, object)) = read_object(payload, self.known.index) {
                mirror.set_object(id, object);
            }
        });
        match outcome {
            Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => Ok(()),
            outcome => outcome,
        }
    }

    fn dump_routes(&self) -> io::Result<Vec<Described>> {
        let (index, mut routes) = (self.known.index, Vec::new());
        let mut filter = RouteMessage::default();
        filter.attributes.push(RouteAttribute::Oif(index));
        for family in [AddressFamily::Inet, AddressFamily::Inet6] {
            filter.header.address_family = family;
            let pick = |answer| match answer {
                Message::NewRoute(it) if it.header.address_family == family => {
                    read_route(&it, index).filter(|it| it.route.next_hop.is_some())
                }
                _ => None,
            };
            routes.extend(self.requests.dump(&Message::GetRoute(filter.clone()), pick)?);
        }
        Ok(routes)
    }
}

impl Known {
    fn notified(&mut self, message: NetlinkBuffer<&[u8]>, mirror: &mut Mirror) -> io::Result<()> {
        let (kind, flags) = (message.message_type(), message.flags());
        if let RTM_NEWNEXTHOP | RTM_DELNEXTHOP = kind {
            let object = read_object(message.payload(), self.index);
            let (id, object) = object.ok_or(io::ErrorKind::InvalidData)?;
            let has_arrived = mirror.set_object(id, object.filter(|_| kind == RTM_NEWNEXTHOP));
            // It may have had routes while it led elsewhere, and those were not kept.
            self.is_stale |= has_arrived && flags & NLM_F_REPLACE != 0;
            return Ok(());
        }
        match decode(message)? {
            Some(Message::NewRoute(it)) => {
                if let Some(described) = read_route(&it, self.index) {
                    let place = place(flags, described.prefix);
                    self.add_route(described, place, mirror);
                }
            }
            Some(Message::DelRoute(it)) => {
                if let Some(Described { prefix, route, .. }) = read_route(&it, self.index) {
                    mirror.remove(prefix, &route);
                }
            }
            Some(Message::NewAddress(it)) => {
                let address = Address::read(it).filter(|it| it.index == self.index);
                self.addresses.extend(address.map(|it| it.net));
            }
            Some(Message::DelAddress(it)) => {
                Address::read(it).into_iter().for_each(|it| self.address_removed(&it));
            }
            Some(Message::NewLink(it))
                if it.header.flags.contains(LinkFlags::Up | LinkFlags::LowerUp) =>
            {
                self.link_changed |= it.header.index == self.index;
            }
            Some(Message::NewLink(it) | Message::DelLink(it)) => {
                let index = it.header.index;
                self.is_stale |= index == self.index || self.links.contains(&index);
            }
            _ => {}
        }
        Ok(())
    }

    fn add_route(&mut self, described: Described, place: Place, mirror: &mut Mirror) {
        if described.route.next_hop.is_some() {
            self.sources.extend(described.source);
            self.links.extend(described.links);
        }
        mirror.add(described.prefix, described.route, place);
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

impl AsFd for Watcher {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.notifications.socket.as_fd()
    }
}
