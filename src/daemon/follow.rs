//! Passing on what others do with the interface: its routes to the lanes, and its addresses and
//! multicast groups to the peers.

use std::io;
use std::time::{Duration, Instant, SystemTime};

use super::Daemon;
use super::node::Node;
use super::status::Status;
use super::throttle::Throttle;
use crate::host::{Interface, limits};
use crate::mailbox::Bell;
use crate::routing::Mirror;
use crate::warnings::Warnings;

/// The most routes that a lane applies in one command, so that packets pass in between.
const CHANGES_PER_COMMAND: usize = 256;
/// The memory of this many deleted routes is worth giving back to the system.
const MANY_ROUTES: usize = 4096;
const MIN_DUMP_PAUSE: Duration = Duration::from_millis(10);
const RETRY: Duration = Duration::from_secs(1);
/// How often the groups are read unprompted. Nothing announces one whose report was filtered out.
const GROUPS_INTERVAL: Duration = Duration::from_secs(10);

pub(super) struct Follower {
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
    /// Whether any route has changed since then.
    pub has_news: bool,
    /// The most prefixes in the mirror since memory was last given back.
    peak: usize,
}

impl Follower {
    pub fn new(now: Instant) -> io::Result<Self> {
        Ok(Self {
            mirror: Mirror::default(),
            throttle: Throttle::new(MIN_DUMP_PAUSE, Duration::MAX),
            dumps: 0,
            groups_changed: Bell::new()?,
            groups_due: now + GROUPS_INTERVAL,
            fault: Warnings::default(),
            logged: Warnings::default(),
            has_news: true,
            peak: 0,
        })
    }

    /// Gives the lanes all routes in one command, so that they have them before their first packet.
    pub fn start(&mut self, interface: &mut Interface, node: &mut Node) {
        self.dump(interface, node);
        node.route(&self.mirror.take_changes());
        self.peak = self.mirror.prefixes();
    }

    /// When the next dump is due, if one is needed.
    pub fn deadline(&self, interface: &Interface) -> Option<Instant> {
        interface.watcher.is_stale.then_some(self.throttle.pause_ends)
    }

    pub fn report(&self, interface: &Interface, status: &mut Status) {
        status.next_hop_routes = self.mirror.count() as u64;
        status.route_dumps = self.dumps;
        status.warnings.extend(self.fault.iter().cloned().chain(self.warnings(interface)));
    }

    /// About the routes that the lanes cannot follow.
    fn warnings(&self, interface: &Interface) -> impl Iterator<Item = String> + use<> {
        self.mirror.warning(interface.own_routes()).into_iter().chain(interface.watcher.warning())
    }

    fn dump(&mut self, interface: &mut Interface, node: &mut Node) {
        let next_hops = node.config().interface.next_hops;
        let outcome = self.throttle.run(|_| interface.dump(next_hops, &mut self.mirror));
        self.dumps += 1;
        if outcome.is_err() {
            self.throttle.pause_ends += RETRY;
        }
        // A deleted device is reported, and made again, elsewhere.
        self.fault.set(outcome.err().filter(|_| !interface.is_deleted()).map(|it| it.to_string()));
        announce_addresses(interface, node);
        self.announce_groups(interface, node);
    }

    /// If the groups cannot be read, peers are asked for all of them.
    pub fn announce_groups(&mut self, interface: &mut Interface, node: &mut Node) {
        self.groups_changed.acknowledge();
        node.set_own_groups(interface.groups().ok().flatten());
    }

    /// Call this every second or so.
    pub fn reconcile(&mut self, interface: &mut Interface, node: &mut Node, now: Instant) {
        if now >= self.groups_due {
            self.groups_due = now + GROUPS_INTERVAL;
            self.announce_groups(interface, node);
        }
        if std::mem::take(&mut self.has_news) {
            self.logged.set(self.warnings(interface));
        } else if self.peak >= self.mirror.prefixes() + MANY_ROUTES {
            // The routes have been at rest for a while, so the lanes have freed their copies too.
            self.peak = self.mirror.prefixes();
            limits::return_freed_memory();
        }
    }
}

fn announce_addresses(interface: &Interface, node: &mut Node) {
    node.set_own_addresses(interface.watcher.addresses(), SystemTime::now());
}

impl Daemon {
    /// Takes the node's new `next-hops` and `floating`.
    pub(super) fn follow_config(&mut self) {
        announce_addresses(&self.interface, &mut self.node);
        let watcher = &mut self.interface.watcher;
        watcher.is_stale |= watcher.has_routes() != self.node.config().interface.next_hops;
    }

    /// Reads the notifications if `is_notified`, and makes a dump if one is due.
    pub(super) fn follow_interface(&mut self, is_notified: bool, now: Instant) {
        let Self { follower, interface, node, .. } = self;
        if is_notified {
            interface.read_notifications(&mut follower.mirror);
            if interface.watcher.take_link_change() {
                follower.groups_changed.ring();
            }
            announce_addresses(interface, node);
            follower.has_news |=
                interface.watcher.is_stale || interface.watcher.warning().is_some();
        }
        if follower.deadline(interface).is_some_and(|due| due <= now) {
            follower.dump(interface, node);
        }
        for changes in follower.mirror.take_changes().chunks(CHANGES_PER_COMMAND) {
            node.route(changes);
            follower.has_news = true;
            follower.peak = follower.peak.max(follower.mirror.prefixes());
        }
    }
}
