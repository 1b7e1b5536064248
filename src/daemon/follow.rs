//! Passing on what others do with the interface: its routes to the lanes, and its addresses and
//! multicast groups to the peers.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant, SystemTime};

use super::Daemon;
use super::node::Node;
use super::status::Status;
use crate::host::{self, Interface, Watcher};
use crate::mailbox::Bell;
use crate::routing::Mirror;

/// The most routes that a lane applies in one command, so that packets pass in between.
const CHANGES_PER_COMMAND: usize = 256;
/// After a dump, the next waits for this many times as long as it took.
const DUMP_PAUSE_FACTOR: u32 = 4;
const SHORTEST_DUMP_PAUSE: Duration = Duration::from_millis(10);
const RETRY: Duration = Duration::from_secs(1);
/// How often the groups are read unprompted. Nothing announces one whose report was filtered out.
const GROUPS_INTERVAL: Duration = Duration::from_secs(10);

pub(super) struct Follower {
    watcher: Option<Watcher>,
    mirror: Mirror,
    /// The earliest time for the next dump, and how many there have been.
    next_dump: Instant,
    dumps: u64,
    /// The lanes ring it when the kernel reports that it has joined or left a group.
    pub groups_changed: Bell,
    groups_due: Instant,
    /// Why the last dump failed.
    fault: Option<String>,
    /// The last warning of the mirror's that was logged.
    logged: Option<String>,
}

impl Follower {
    pub fn new(now: Instant) -> io::Result<Self> {
        Ok(Self {
            watcher: None,
            mirror: Mirror::default(),
            next_dump: now,
            dumps: 0,
            groups_changed: Bell::new()?,
            groups_due: now + GROUPS_INTERVAL,
            fault: None,
            logged: None,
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
        self.watcher.as_ref().is_none_or(Watcher::is_stale).then_some(self.next_dump)
    }

    pub fn report(&self, status: &mut Status) {
        (status.next_hop_routes, status.route_dumps) = (self.mirror.count() as u64, self.dumps);
        status.warnings.extend(self.fault.iter().cloned().chain(self.mirror.warning()));
    }

    fn dump(&mut self, interface: &Interface, node: &mut Node) {
        let start = Instant::now();
        let outcome = self.try_dump(interface, node.config().interface.next_hops);
        let pause = if outcome.is_ok() { SHORTEST_DUMP_PAUSE } else { RETRY };
        self.next_dump = Instant::now() + pause.max(start.elapsed() * DUMP_PAUSE_FACTOR);
        // A deleted device is reported, and made again, elsewhere.
        let fault = outcome.err().filter(|_| !interface.is_deleted()).map(|it| it.to_string());
        if fault != self.fault {
            fault.iter().for_each(|fault| log::warn!("{fault}"));
            self.fault = fault;
        }
        self.announce_addresses(node);
        self.announce_groups(node);
    }

    fn try_dump(&mut self, interface: &Interface, next_hops: bool) -> Result<(), host::Error> {
        let watcher = match &mut self.watcher {
            Some(watcher) => watcher,
            none => none.insert(interface.watcher(next_hops)?),
        };
        self.dumps += 1;
        let action = "read the interface's routes and addresses".into();
        watcher.dump(&mut self.mirror).map_err(|cause| host::Error::System { action, cause })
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
        let warning = self.mirror.warning();
        if warning != self.logged {
            warning.iter().for_each(|warning| log::warn!("{warning}"));
            self.logged = warning;
        }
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
