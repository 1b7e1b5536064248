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
}

impl Applied {
    /// Notes a change of somebody else's route into the interface, and returns whether it matters.
    fn route_changed(&mut self, route: &Route, exists: bool) -> bool {
        if !exists {
            self.foreign_routes.remove(&route.prefix);
        } else if route.protocol != libc::RTPROT_KERNEL {
            self.foreign_routes.insert(route.prefix);
        }
        self.prefixes.contains(&route.prefix)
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
            Subject::Route(route) if owner.owns(route) => self.drifted = true,
            Subject::Route(route) if route.leads_to(owner.index) => {
                // The routes that go down with the link are the ones to name.
                self.drifted |= self.was_down || applied.route_changed(route, notification.exists);
            }
            Subject::Route(route) => self.underlay |= route.covers_any(watched),
            Subject::Object(_) => {}
        }
    }
}
