//! Keeping the interface, the listeners and systemd up to date as the host changes.

use std::collections::HashSet;
use std::path::Path;
use std::time::{Duration, Instant};

use ipnet::IpNet;

use super::Daemon;
use super::node::ClusterRoutes;
use super::record::Record;
use crate::config::Config;
use crate::fabric::verbs::preflight;
use crate::host::{self, Changes, Desired, HostAddress, Interface, systemd};
use crate::warnings::Warnings;

/// How often to retry what nothing announces, such as a new RDMA device or a failed repair.
const INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct Reconciler {
    pub due: Instant,
    /// The host's addresses, outside the tunnel.
    local: Vec<HostAddress>,
    /// The lanes' queues have failed, or are of a device that was deleted.
    needs_queues: bool,
    /// Why the interface is not as it should be.
    fault: Warnings,
    /// The warning that librdmacm would wait for ibacm.
    ibacm: Warnings,
    /// The record, as last written.
    record: Record,
    summary: String,
    watchdog: Option<Duration>,
    /// When the watchdog was last fed, and how often each lane had turned by then.
    fed: (Instant, Vec<u64>),
}

impl Reconciler {
    pub fn new(record: Record, now: Instant) -> Self {
        Self {
            due: now,
            local: Vec::new(),
            needs_queues: false,
            fault: Warnings::default(),
            ibacm: Warnings::default(),
            record,
            summary: String::new(),
            watchdog: systemd::watchdog_interval(),
            fed: (now, Vec::new()),
        }
    }

    pub fn warnings(&self) -> impl Iterator<Item = &String> {
        self.fault.iter().chain(self.ibacm.iter())
    }
}

/// The MTU under `config`: that of its bridge while there is one.
pub(super) fn mtu(interface: &Interface, config: &Config) -> u16 {
    let bridge = config.interface.bridge.as_deref();
    bridge.and_then(|name| interface.bridge_mtu(name)).unwrap_or(config.interface.mtu)
}

impl Daemon {
    pub(super) fn reconcile(&mut self, now: Instant) {
        // Running early shares a wake-up with the fabric's check of its devices.
        if now + INTERVAL / 2 < self.reconciler.due {
            return;
        }
        self.reconciler.due = now + INTERVAL;
        self.reconciler.needs_queues |=
            self.node.lane_counters().any(|it| it.tun_failed.get() != 0);
        self.reconciler.needs_queues |= self.interface.namespace_is_replaced();
        if !self.reconciler.fault.is_empty() || self.reconciler.needs_queues {
            self.repair();
        }
        self.listen(now);
        self.follower.reconcile(&mut self.interface, &mut self.node, now);
        let ibacm = self.node.asks_for_paths().then(|| preflight::ibacm(Path::new("/"))).flatten();
        self.reconciler.ibacm.set(ibacm);

        let name = &self.node.config().interface.name;
        self.remembered.update(name, self.node.join_digest(), self.node.contacts());

        let summary = self.node.summary();
        if summary != self.reconciler.summary {
            systemd::status(&summary);
            self.reconciler.summary = summary;
        }
        self.feed_watchdog(now);
        self.server.restore();
        self.serve_clients(now);
    }

    /// Feeds the watchdog only if every lane has turned since the last time.
    fn feed_watchdog(&mut self, now: Instant) {
        let (when, before) = &self.reconciler.fed;
        if self.reconciler.watchdog.is_some_and(|interval| now - *when + INTERVAL >= interval / 2) {
            let beats = Vec::from_iter(self.node.lane_counters().map(|it| it.turns.get()));
            if before.iter().zip(&beats).all(|(before, now)| before != now) {
                systemd::ping_watchdog();
                self.reconciler.fed = (now, beats);
            }
        }
    }

    pub(super) fn host_changed(&mut self, changes: Changes, now: Instant) {
        self.reconciler.needs_queues |= changes.deleted;
        if changes.drifted {
            self.repair();
        }
        if changes.underlay {
            self.follow_underlay(now);
            self.node.underlay_changed(now);
        }
    }

    pub(super) fn follow_underlay(&mut self, now: Instant) {
        match self.interface.local_addresses() {
            Ok(local) => self.reconciler.local = local,
            Err(error) => log::warn!("cannot list the host's addresses: {error}"),
        }
        let sources = self.node.seeds().into_iter().filter_map(|it| host::routed_source(it).ok());
        let sources = HashSet::<_>::from_iter(sources.map(|it| it.ip()));
        for own in &mut self.reconciler.local {
            own.leads_to_seed = sources.contains(&own.ip());
        }
        self.listen(now);
    }

    fn listen(&mut self, now: Instant) {
        // A reload may have left farewells for the sockets that are about to close.
        self.gossip.send(&mut self.node);
        self.gossip.listen(self.node.config());
        self.node.listen(&self.reconciler.local, now);
    }

    pub(super) fn names_resolved(&mut self, now: Instant) {
        let desired = Desired::new(self.node.config());
        let mut changed = false;
        self.names.acknowledge();
        while let Some((name, answer)) = self.names.take() {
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
            self.follow_underlay(now);
        }
    }

    /// What the interface should be like under `config`, with the endpoints that are known so far.
    /// The members' prefixes are left out.
    pub(super) fn desired(&self, config: &Config) -> Desired {
        let mut desired = Desired::new(config);
        let learnt = Vec::from_iter(self.node.learnt_endpoints().filter(|&it| !desired.loops(it)));
        desired.endpoints.extend(learnt);
        desired
    }

    /// [`Self::desired`] under the running config, with the members' prefixes.
    fn desired_with(&self, cluster: &ClusterRoutes) -> Desired {
        let mut desired = self.desired(self.node.config());
        if self.node.config().interface.is_ethernet() {
            return desired;
        }
        let of_members = cluster.members.iter().flat_map(|it| &it.endpoints).copied();
        let of_members = Vec::from_iter(of_members.filter(|&it| !desired.loops(it)));
        desired.endpoints.extend(of_members);
        // No pin can get an endpoint past a host route to it.
        let endpoints = HashSet::<IpNet>::from_iter(desired.endpoints.iter().map(|&it| it.into()));
        let is_routed = |it: &&IpNet| desired.is_isolated || !endpoints.contains(it);
        let advertised = cluster.members.iter().flat_map(|it| &it.prefixes);
        let entries = self.node.member_addresses();
        desired.prefixes.extend(advertised.chain(entries).filter(is_routed));
        desired
    }

    /// Brings the interface back to what the running config says.
    pub(super) fn repair(&mut self) {
        let fault = self.try_repair().err().map(|error| error.to_string());
        self.reconciler.fault.set(fault);
        self.follower.has_news = true;
    }

    fn try_repair(&mut self) -> Result<(), host::Error> {
        if self.reconciler.needs_queues {
            if self.interface.is_deleted() {
                self.interface.recreate()?;
            }
            for lane in &self.lanes {
                lane.replace_tun(self.interface.queue()?);
            }
            self.reconciler.needs_queues = false;
        }
        let mtu = mtu(&self.interface, self.node.config());
        if mtu != self.node.config().interface.mtu {
            log::info!("taking the bridge's MTU, {mtu}");
            self.node.set_mtu(mtu, Instant::now());
        }
        let routes = self.node.cluster_routes();
        let desired = self.desired_with(&routes);
        // The record goes ahead of the routes, in case of a crash between the two.
        if routes != self.reconciler.record.routes {
            self.reconciler.record.routes = routes;
            self.reconciler.record.write_or_warn();
        }
        let outcome = self.interface.apply(&desired);
        self.reconciler.needs_queues = matches!(outcome, Err(host::Error::Deleted(_)));
        outcome
    }
}
