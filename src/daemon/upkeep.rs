//! Self-healing: keeping the interface, the listeners and systemd in step with the host.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use super::Daemon;
use crate::config::Config;
use crate::host::{self, Desired, systemd};
use crate::link::timers::FIRST_RETRY;

/// How often to retry what nothing announces, such as a new RDMA device or a failed repair.
const INTERVAL: Duration = Duration::from_secs(1);

/// After following a change of the host, the daemon looks at no other for this long, or for ten
/// times as long as that took, up to `INTERVAL`. A storm of changes thus costs little, and hurries
/// no peer's calls more often than a first retry would.
const SHORTEST_REST: Duration = FIRST_RETRY;

pub(super) struct Upkeep {
    due: Instant,
    rest_ends: Instant,
    /// The host's addresses, outside the tunnel.
    local: Vec<IpAddr>,
    /// The lanes' queues have failed, or are of a device that was deleted.
    needs_queues: bool,
    /// Why the interface is not as it should be.
    fault: Option<String>,
    summary: String,
    watchdog: Option<Duration>,
    /// When the watchdog was last fed, and the lanes' heartbeats then.
    fed: (Instant, Vec<u64>),
}

impl Upkeep {
    pub fn new(now: Instant) -> Self {
        Self {
            due: now,
            rest_ends: now,
            local: Vec::new(),
            needs_queues: false,
            fault: None,
            summary: String::new(),
            watchdog: systemd::watchdog_interval(),
            fed: (now, Vec::new()),
        }
    }

    pub fn due(&self) -> Instant {
        self.due
    }

    /// When the host's changes are to be looked at again, if not at once.
    pub fn rests_until(&self, now: Instant) -> Option<Instant> {
        Some(self.rest_ends).filter(|&end| now < end)
    }

    pub fn warnings(&self) -> impl Iterator<Item = &String> {
        self.fault.iter()
    }
}

impl Daemon {
    pub(super) fn keep_up(&mut self, now: Instant) {
        // It may go early, and so shares the wake-up of the fabric's own look at its devices.
        if now + INTERVAL / 2 < self.upkeep.due {
            return;
        }
        self.upkeep.due = now + INTERVAL;
        self.upkeep.needs_queues |= self.node.needs_tun();
        if self.upkeep.fault.is_some() || self.upkeep.needs_queues {
            self.repair();
        }
        self.node.listen(&self.upkeep.local, now);

        let summary = self.node.summary();
        if summary != self.upkeep.summary {
            systemd::status(&summary);
            self.upkeep.summary = summary;
        }
        self.feed_watchdog(now);
    }

    /// Feeds it only if every lane has turned since the last time.
    fn feed_watchdog(&mut self, now: Instant) {
        let (when, before) = &self.upkeep.fed;
        if self.upkeep.watchdog.is_some_and(|interval| now - *when + INTERVAL >= interval / 2) {
            let beats = self.node.heartbeats();
            if before.iter().zip(&beats).all(|(before, now)| before != now) {
                systemd::ping_watchdog();
                self.upkeep.fed = (now, beats);
            }
        }
    }

    pub(super) fn host_changed(&mut self, now: Instant) {
        let changes = self.interface.changes();
        if changes.deleted {
            log::warn!("{} was deleted; making it again", self.node.config().interface.name);
            self.upkeep.needs_queues = true;
        }
        if changes.drifted {
            self.repair();
        }
        if changes.underlay {
            self.follow_underlay(now);
            self.node.hurry(now);
        }
        self.upkeep.rest_ends =
            Instant::now() + (10 * now.elapsed()).clamp(SHORTEST_REST, INTERVAL);
    }

    pub(super) fn follow_underlay(&mut self, now: Instant) {
        match self.interface.local_addresses() {
            // No peer calls there, and rdma_cm would bind it to whichever device comes first.
            Ok(local) => {
                self.upkeep.local = local.into_iter().filter(|ip| !ip.is_loopback()).collect()
            }
            Err(error) => log::warn!("cannot list the host's addresses: {error}"),
        }
        self.node.listen(&self.upkeep.local, now);
    }

    pub(super) fn names_resolved(&mut self, now: Instant) {
        let desired = Desired::new(self.node.config());
        let mut changed = false;
        for (name, answer) in self.resolver.answers() {
            let outside = answer.and_then(|mut addresses| {
                addresses.retain(|&address| !desired.loops(address));
                let inside =
                    "it names only addresses inside the tunnel; use the peer's underlay name";
                if addresses.is_empty() {
                    Err(std::io::Error::other(inside))
                } else {
                    Ok(addresses)
                }
            });
            changed |= self.node.name_resolved(&name, outside, now);
        }
        if changed {
            self.repair();
        }
    }

    /// What the interface should be like under `config`, given the names resolved so far.
    pub(super) fn desired(&self, config: &Config) -> Desired {
        let mut desired = Desired::new(config);
        let resolved: Vec<_> =
            self.node.resolved_addresses().filter(|&address| !desired.loops(address)).collect();
        desired.endpoints.extend(resolved);
        desired
    }

    /// Brings the interface back to what the running config says.
    pub(super) fn repair(&mut self) {
        let fault = self.try_repair().err().map(|error| error.to_string());
        if fault != self.upkeep.fault {
            fault.iter().for_each(|fault| log::warn!("{fault}"));
            self.upkeep.fault = fault;
        }
    }

    fn try_repair(&mut self) -> Result<(), host::Error> {
        if self.upkeep.needs_queues {
            if self.interface.is_deleted() {
                self.interface.recreate()?;
                systemd::store(self.interface.keeper());
            }
            for lane in &self.lanes {
                lane.replace_tun(self.interface.queue()?);
            }
            self.upkeep.needs_queues = false;
        }
        let outcome = self.interface.apply(&self.desired(self.node.config()));
        self.upkeep.needs_queues = matches!(outcome, Err(host::Error::Deleted(_)));
        outcome
    }
}
