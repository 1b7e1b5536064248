//! Which of other processes' changes to links, addresses and routes call for a repair.

use std::collections::{BTreeSet, HashSet};
use std::net::IpAddr;

use ipnet::IpNet;
use netlink_packet_route::link::{LinkAttribute, LinkFlags};

use super::notifications::{Notification, Subject};
use super::owner::Owner;
use super::routes::Route;

/// What has changed since the changes were last taken.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Changes {
    /// The device is gone, or was renamed. It has to be recreated.
    pub deleted: bool,
    /// The device has gone to another network namespace.
    pub moved: bool,
    /// The device was set down, which removes every route through it.
    pub was_down: bool,
    /// The interface may differ from the desired state, which has to be applied again.
    pub drifted: bool,
    /// Another interface, one of its addresses, or a route that matters to this one has changed.
    pub underlay: bool,
    /// A routing rule or a nexthop object has changed. Taking the changes turns this into `drifted`.
    pub(super) may_move_pins: bool,
}

/// What the last `apply` put on the interface. Others may add and remove anything else without
/// causing another, whose cost grows with the routes.
#[derive(Debug, Default)]
pub(super) struct Applied {
    /// The addresses that this process has asked for, since older kernels keep no mark on them.
    pub addresses: HashSet<IpNet>,
    /// The prefixes of its routes, and its subnets.
    pub prefixes: HashSet<IpNet>,
    /// The prefixes that others have routed through the interface, to be named if they are lost.
    pub foreign_routes: BTreeSet<IpNet>,
    /// Whether other routes may lead into the tunnel too: multipath ones, those by nexthop objects,
    /// and those of addresses that others have added.
    pub has_unlisted_routes: bool,
}

impl Applied {
    pub fn set_foreign_routes(&mut self, routes: &[Route], index: u32) {
        (self.foreign_routes, self.has_unlisted_routes) = Default::default();
        for route in routes {
            self.note_foreign_route(route, true, index);
        }
    }

    /// Notes a change of somebody else's route that may pass the interface with this index.
    fn note_foreign_route(&mut self, route: &Route, exists: bool, index: u32) {
        let address = route.prefix.addr();
        if route.protocol == libc::RTPROT_KERNEL || !route.leads_to(index) {
            let is_usual = self.prefixes.contains(&route.prefix)
                || route.protocol == libc::RTPROT_KERNEL && route.prefix == address.into()
                || matches!(address, IpAddr::V6(v6) if v6.is_unicast_link_local() || v6.is_multicast());
            self.has_unlisted_routes |= exists && !is_usual;
        } else if exists {
            self.foreign_routes.insert(route.prefix);
        } else {
            self.foreign_routes.remove(&route.prefix);
        }
    }

    /// Whether a route of the interface may cover `address`.
    pub fn may_cover(&self, address: IpAddr) -> bool {
        let mut prefixes = std::iter::successors(Some(IpNet::from(address)), IpNet::supernet);
        self.has_unlisted_routes
            || prefixes.any(|it| self.prefixes.contains(&it) || self.foreign_routes.contains(&it))
    }
}

impl Changes {
    /// Adds what `notification` means to the interface of `owner`.
    pub(super) fn note(
        &mut self,
        notification: &Notification,
        owner: Owner,
        watched: &BTreeSet<IpAddr>,
        applied: &mut Applied,
    ) {
        match &notification.subject {
            Subject::Link(link) if link.header.index == owner.index => {
                self.moved |=
                    link.attributes.iter().any(|it| matches!(it, LinkAttribute::NewNetnsId(_)));
                // A link that is new or deleted is announced with every bit of the mask set.
                self.was_down |= link.header.change_mask.contains(LinkFlags::Up)
                    && link.header.change_mask.bits() != u32::MAX
                    && !link.header.flags.contains(LinkFlags::Up);
                self.drifted = true;
            }
            Subject::Address(address) if address.index == owner.index => {
                self.drifted |= address.automatic || applied.addresses.contains(&address.net);
            }
            Subject::Link(_) | Subject::Address(_) => self.underlay = true,
            Subject::Route(route) if route.is_partial => {}
            Subject::Route(route) if owner.owns(route) => self.drifted = true,
            // The routes that go down with the link are the ones to name.
            Subject::Route(route) if self.was_down && route.leads_to(owner.index) => {
                self.drifted = true
            }
            Subject::Route(route) => {
                let covers_endpoint = route.covers_any(watched);
                self.underlay |= covers_endpoint && !route.leads_to(owner.index);
                if route.may_pass(owner.index) {
                    applied.note_foreign_route(route, notification.exists, owner.index);
                    self.drifted |= covers_endpoint || applied.prefixes.contains(&route.prefix);
                }
            }
            // Either can move an endpoint's way, and a deleted object takes its pins along.
            Subject::Rule | Subject::Object(_) => self.may_move_pins = true,
        }
    }
}
