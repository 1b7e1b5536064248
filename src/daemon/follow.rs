//! Passing on what others do with the interface: its routes to the lanes, and its addresses and
//! multicast groups to the peers.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant, SystemTime};

use super::Daemon;
use super::node::Node;
use super::status::Status;
use super::throttle::Throttle;
use crate::host::{self, Interface, Watcher};
use crate::mailbox::Bell;
use crate::routing::Mirror;
use crate::warnings::Warnings;

/// The most routes that a lane applies in one command, so that packets pass in between.
const CHANGES_PER_COMMAND: usize = 256;
const MIN_DUMP_PAUSE: Duration = Duration::from_millis(10);
const RETRY: Duration = Duration::from_secs(1);
/// How often the groups are read unprompted. Nothing announces one whose report was filtered out.
const GROUPS_INTERVAL: Duration = Duration::from_secs(10);

pub(super) struct Follower {
    watcher: Option<Watcher>,
    mirror: Mirror,
    /// The pause between dumps, and how many there have been.
    throttle: Throttle,
    dumps: u64,
    /// The lanes ring it when the kernel reports that it has joined or left a group.
    pub groups_changed: Bell,
    groups_due: Instant,
    /// Why the last dump failed.
    fault: Warnings,
    /// The last warning of the mirror's that was logged.
    logged: Warnings,
}

impl Follower {
    pub fn new(now: Instant) -> io::Result<Self> {
        Ok(Self {
            watcher: None,
            mirror: Mirror::default(),
            throttle: Throttle::new(MIN_DUMP_PAUSE, Duration::MAX),
            dumps: 0,
            groups_changed: Bell::new()?,
            groups_due: now + GROUPS_INTERVAL,
            fault: Warnings::default(),
            logged: Warnings::default(),
        })
    }

    /// Gives the lanes all routes in one command, so that they have them before their first packet.
    pub fn start(&mut self, interface: &Interface, node: &mut Node) {
        self.dump(interface, node);
        node.route(&self.mirror.take_changes());
    }

    /// Starts over, with a device that was made anew.
    pub fn interface_replaced(&mut self) {
        self.watcher = None;
    }

    pub fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.watcher.as_ref().map(Watcher::as_fd)
    }

    /// When the next dump is due, if one is needed.
    pub fn deadline(&self) -> Option<Instant> {
        self.watcher.as_ref().is_none_or(Watcher::is_stale).then_some(self.throttle.pause_ends)
    }

    pub fn report(&self, status: &mut Status) {
        (status.next_hop_routes, status.route_dumps) = (self.mirror.count() as u64, self.dumps);
        status.warnings.extend(self.fault.iter().cloned().chain(self.mirror.warning()));
    }

    fn dump(&mut self, interface: &Interface, node: &mut Node) {
        let Self { watcher, mirror, dumps, .. } = self;
        let outcome = self.throttle.run(|_| {
            let watcher = match watcher {
                Some(watcher) => watcher,
                none => none.insert(interface.watcher(node.config().interface.next_hops)?),
            };
            *dumps += 1;
            let action = "read the interface's routes and addresses".into();
            watcher.dump(mirror).map_err(|cause| host::Error::System { action, cause })
        });
        if outcome.is_err() {
            self.throttle.pause_ends += RETRY;
        }
        // A deleted device is reported, and made again, elsewhere.
        self.fault.set(outcome.err().filter(|_| !interface.is_deleted()).map(|it| it.to_string()));
        self.announce_addresses(node);
        self.announce_groups(node);
    }

    fn announce_addresses(&self, node: &mut Node) {
        if let Some(watcher) = &self.watcher {
            node.set_own_addresses(watcher.addresses(), SystemTime::now());
        }
    }

    /// If the groups cannot be read, peers are asked for all of them.
    pub fn announce_groups(&mut self, node: &mut Node) {
        self.groups_changed.acknowledge();
        if let Some(watcher) = &mut self.watcher {
            node.set_own_groups(watcher.groups().ok().flatten());
        }
    }

    /// Call this every second or so.
    pub fn reconcile(&mut self, node: &mut Node, now: Instant) {
        if now >= self.groups_due {
            self.groups_due = now + GROUPS_INTERVAL;
            self.announce_groups(node);
        }
        self.logged.set(self.mirror.warning());
    }

    /// Takes the node's new `next-hops` and `floating`.
    pub fn reconfigure(&mut self, node: &mut Node) {
        self.announce_addresses(node);
        self.watcher.take_if(|it| it.has_routes() != node.config().interface.next_hops);
    }
}

impl Daemon {
    /// Reads the notifications if `is_notified`, and makes a dump if one is due.
    pub(super) fn follow_interface(&mut self, is_notified: bool, now: Instant) {
        let Self { follower, interface, node, .. } = self;
        if let Some(watcher) = follower.watcher.as_mut().filter(|_| is_notified) {
            watcher.read(&mut follower.mirror);
            if watcher.take_link_change() {
                follower.groups_changed.ring();
            }
            follower.announce_addresses(node);
        }
        if follower.deadline().is_some_and(|due| due <= now) {
            follower.dump(interface, node);
        }
        follower.mirror.take_changes().chunks(CHANGES_PER_COMMAND).for_each(|it| node.route(it));
    }
}
