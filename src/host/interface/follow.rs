//! Following the host. Each notification is read once, and goes both to the watcher and into the
//! changes that call for a repair.

use std::collections::BTreeSet;
use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};

use ipnet::IpNet;

use super::{Interface, MAX_NAMED};
use crate::host::links::Link;
use crate::host::monitor::Applied;
use crate::host::owner::Owner;
use crate::host::{Changes, Error, Watcher, notifications};
use crate::routing::Mirror;

/// The most notifications read in one call, so that a storm does not hold up the connections.
const BATCH: usize = 256;
/// More notifications than the socket can hold.
const BACKLOG: usize = 1 << 16;

impl Interface {
    /// Readable when [`Self::read_notifications`] has work.
    pub fn fd(&self) -> BorrowedFd<'_> {
        self.subscription.socket.as_fd()
    }

    /// With `netns`, a second such descriptor.
    pub fn outside_fd(&self) -> Option<BorrowedFd<'_>> {
        self.outside.as_ref().map(|[_, subscription]| subscription.socket.as_fd())
    }

    /// Applies the waiting notifications, up to a bound.
    pub fn read_notifications(&mut self, mirror: &mut Mirror) {
        self.read_inside(BATCH, Some(mirror));
        if let Some([_, subscription]) = &self.outside {
            let (nobody, nothing) = (Owner::new(&self.spec.name, 0), &mut Applied::default());
            let outcome = notifications::read(subscription, BATCH, |notification| {
                self.changes_outside.note(notification, nobody, &self.watched, nothing);
            });
            self.changes_outside.underlay |= outcome.is_err();
        }
    }

    /// Without a mirror, the watcher is not told.
    fn read_inside(&mut self, max: usize, mut mirror: Option<&mut Mirror>) {
        let outcome = notifications::read(&self.subscription, max, |notification| {
            if let Some(mirror) = &mut mirror {
                self.watcher.note(notification, mirror);
            }
            // The kernel does not always name the sender. That causes one needless `apply`, which
            // changes nothing and so triggers no other.
            if notification.port != self.netlink.port {
                self.changes.note(notification, self.owner, &self.watched, &mut self.applied);
            }
        });
        // If notifications were lost, anything may have happened.
        if outcome.is_err() {
            self.watcher.is_stale = true;
            self.changes = Changes { drifted: true, underlay: true, ..self.changes };
        }
    }

    /// Reads the addresses anew, and if `has_routes` the routes.
    pub fn dump(&mut self, has_routes: bool, mirror: &mut Mirror) -> Result<(), Error> {
        // The dump is newer than all the waiting notifications.
        self.read_inside(BACKLOG, None);
        let action = "read the interface's routes and addresses".into();
        self.watcher = Watcher::dump(&self.netlink, self.owner.index, has_routes, mirror)
            .map_err(|cause| Error::System { action, cause })?;
        Ok(())
    }

    /// The multicast groups that the interface has joined. `None` if it takes them all, as that of a
    /// multicast router does.
    pub fn groups(&mut self) -> io::Result<Option<Vec<IpAddr>>> {
        if Link::by_index(&self.netlink, self.owner.index)?.takes_all_multicast {
            return Ok(None);
        }
        self.groups.read(self.owner.index).map(Some)
    }

    /// Takes note of endpoints that have come or gone. Returns whether that may change the pins.
    pub fn note_endpoints(&mut self, endpoints: &BTreeSet<IpAddr>) -> bool {
        self.watched.extend(endpoints);
        let is_stacked = || !self.interfaces_above().is_empty();
        self.namespace.is_none()
            && !endpoints.is_empty()
            && (endpoints.iter().any(|&it| self.applied.may_cover(it)) || is_stacked())
    }

    /// The table and the prefix of each route that rctun has made into the interface.
    pub fn own_routes(&self) -> &[(u32, IpNet)] {
        &self.own_routes
    }

    /// What others have changed, by the notifications read since the last call.
    pub fn take_changes(&mut self) -> Changes {
        let mut changes = std::mem::take(&mut self.changes);
        changes.drifted |= changes.underlay
            && (self.depends_on_underlay
                || self.neighbouring_addresses().is_ok_and(|now| now != self.attached));
        let Applied { foreign_routes, has_unlisted_routes, .. } = &self.applied;
        changes.drifted |= std::mem::take(&mut changes.may_move_pins)
            && (self.depends_on_underlay || *has_unlisted_routes || !foreign_routes.is_empty());
        changes.deleted = changes.drifted && self.is_deleted();
        if self.outside.is_some() {
            changes.underlay = std::mem::take(&mut self.changes_outside).underlay;
        }
        self.log_damage(changes);
        changes
    }

    fn log_damage(&mut self, changes: Changes) {
        let what = match changes {
            Changes { moved: true, deleted: true, .. } => {
                "was moved to another namespace; making it again here (to keep it there, set \
                 interface.netns)"
            }
            Changes { deleted: true, .. } => "was deleted; making it again",
            Changes { was_down: true, .. } => "was set down; bringing it up again",
            _ => return,
        };
        log::warn!("{} {what}", self.spec.name);
        let lost = std::mem::take(&mut self.applied.foreign_routes);
        if !lost.is_empty() {
            let named =
                Vec::from_iter(lost.iter().take(MAX_NAMED).map(IpNet::to_string)).join(", ");
            let more = if lost.len() > MAX_NAMED { " and more" } else { "" };
            log::warn!(
                "the routes that others had added through {} are gone: {named}{more}",
                self.spec.name
            );
        }
    }
}
