//! The `memory` fabric: a network of simulated devices in one process, for tests and benchmarks.
//!
//! It is stricter than any card: whatever one of them would punish is recorded as a
//! [`Violation`]. Unsignalled sends keep their slots until a later completion is polled, a failed
//! pair may never flush, and a destroyed pair leaves its completions behind.
#![allow(unsafe_code, reason = "a device reads and writes the memory that is posted to it")]

mod audit;
mod bell;
mod card;
mod cq;
pub mod gossip;
mod node;
mod pair;
mod profile;
mod queues;
mod switch;
mod wire;

use std::net::IpAddr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

pub use audit::{Rule, Violation};
pub use card::{Census, Fault, Traffic};
pub use node::Memory;
pub use profile::Profile;
use switch::{Signal, Switch};
use wire::Wire;

/// How a network moves, and how closely it looks.
#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// Whether nothing moves except in [`Network::step`]. Otherwise a post copies straight into
    /// the peer's receive, on the caller's thread.
    pub stepped: bool,
    /// Decides the order of moves, which pairs flush, and where a failing chain breaks.
    pub seed: u64,
    /// How many leading bytes of each posted buffer are watched for changes. Zero also turns off
    /// the checks of local keys and double posts, and with them all allocation per message.
    pub watch: usize,
    /// Whether [`Network::copy_time`] is kept.
    pub time_copies: bool,
}

impl Options {
    /// For benchmarks: immediate, with only the checks that cost next to nothing.
    pub const FAST: Self = Self { stepped: false, seed: 0, watch: 0, time_copies: false };
    /// Immediate, with every check.
    pub const IMMEDIATE: Self = Self { watch: usize::MAX, ..Self::FAST };

    /// Deterministic, with every check.
    pub const fn stepped(seed: u64) -> Self {
        Self { stepped: true, seed, ..Self::IMMEDIATE }
    }
}

/// The network, and the test's hand on it. A device is named by its address.
///
/// Dropping it panics if there are violations that nobody took.
pub struct Network {
    switch: Arc<Mutex<Switch>>,
    wire: Arc<Wire>,
}

impl Network {
    pub fn new(options: Options) -> Self {
        let wire = Arc::new(Wire::new(options));
        Self { switch: Arc::new(Mutex::new(Switch::new(wire.clone()))), wire }
    }

    /// A node with one device for each address. It can take over from a node that was dropped.
    pub fn node(&self, devices: &[(IpAddr, Profile)]) -> Memory {
        let mailbox = Arc::default();
        let mut switch = lock(&self.switch);
        for &(address, profile) in devices {
            let taken = switch.ports.get(&address).is_some_and(|p| p.mailbox.strong_count() > 0);
            assert!(!taken, "another node has {address}");
            switch.plug(address, profile, Arc::downgrade(&mailbox));
        }
        Memory::new(self.switch.clone(), mailbox, devices.iter().map(|device| device.0).collect())
    }

    /// Moves one event, message or acknowledgement. Returns false if none was on its way.
    pub fn step(&self) -> bool {
        lock(&self.switch).step()
    }

    /// Steps until nothing is on its way, and returns whether anything was.
    pub fn settle(&self) -> bool {
        let mut switch = lock(&self.switch);
        std::iter::from_fn(|| switch.step().then_some(())).count() > 0
    }

    /// Takes the rules that were broken since the last call.
    #[must_use]
    pub fn violations(&self) -> Vec<Violation> {
        self.wire.audit.take_violations()
    }

    /// What is alive on every device that has ever had `address`.
    pub fn census(&self, address: IpAddr) -> Census {
        *lock(&lock(&self.switch).port(address).card.counts.census)
    }

    /// The memory that a card would lock for the registrations at `address`.
    pub fn registered_bytes(&self, address: IpAddr) -> usize {
        lock(&self.switch).port(address).card.registered_bytes()
    }

    /// Takes the counts of what `address` has sent since the last call.
    pub fn traffic(&self, address: IpAddr) -> Traffic {
        std::mem::take(&mut lock(&lock(&self.switch).port(address).card.counts.traffic))
    }

    /// The CPU time of copying large messages into receives, which a card would do by DMA.
    pub fn copy_time(&self) -> Duration {
        self.wire.copy_time.as_ref().map_or(Duration::ZERO, |time| *lock(time))
    }

    /// Holds back everything between two addresses, and tells nobody.
    pub fn cut(&self, a: IpAddr, b: IpAddr) {
        lock(&self.switch).set_cut(a, b, true);
    }

    /// Holds back the messages of the connections that two addresses have now. New ones work.
    pub fn cut_pairs(&self, a: IpAddr, b: IpAddr) {
        let switch = lock(&self.switch);
        for id in [switch.ends_between(a, b), switch.ends_between(b, a)].concat() {
            switch.ends[&id].pair.upgrade().inspect(|pair| pair.set_cut(true));
        }
    }

    /// Lets what was held back go on.
    pub fn heal(&self, a: IpAddr, b: IpAddr) {
        let mut switch = lock(&self.switch);
        switch.set_cut(a, b, false);
        switch.run_on();
    }

    /// Ends one connection between two addresses, in whatever state it is, if there is any.
    pub fn disconnect(&self, a: IpAddr, b: IpAddr) {
        let mut switch = lock(&self.switch);
        let ends = switch.ends_between(a, b);
        if !ends.is_empty() {
            let id = ends[self.wire.random_below(ends.len())];
            for end in [Some(id), switch.ends[&id].peer].into_iter().flatten() {
                switch.signal(end, Signal::Failed("the connection was reset"));
            }
        }
        switch.run_on();
    }

    /// Answers the oldest `count` queries for a path, and returns how many are left. From the first
    /// call on, no query is answered in any other way.
    pub fn answer_path_queries(&self, count: usize) -> usize {
        let mut switch = lock(&self.switch);
        let queries = switch.path_queries.get_or_insert_default();
        let answered = Vec::from_iter(queries.drain(..count.min(queries.len())));
        let left = queries.len();
        answered.into_iter().for_each(|id| switch.signal(id, Signal::Resolved));
        switch.run_on();
        left
    }

    /// Has a device report a change of its port. Nothing else happens to it.
    pub fn announce(&self, address: IpAddr, change: rctun::fabric::PortChange) {
        lock(&self.switch).announce(address, change);
    }

    pub fn inject(&self, address: IpAddr, fault: Fault) {
        lock(&self.switch).port(address).card.inject(fault);
    }

    /// Withdraws the faults that have not struck yet.
    pub fn clear_faults(&self) {
        lock(&self.switch).ports.values().for_each(|port| port.card.clear_faults());
    }

    /// Removes a device. Its peers find out only when they send, or when it closes its ends.
    pub fn remove_device(&self, address: IpAddr) {
        lock(&self.switch).unplug(address);
    }

    /// Brings a device back under a new id, if it was removed.
    pub fn restore_device(&self, address: IpAddr) {
        let mut switch = lock(&self.switch);
        let port = switch.port(address);
        if port.card.removed.load(Relaxed) {
            let (profile, mailbox) = (port.card.profile, port.mailbox.clone());
            switch.plug(address, profile, mailbox);
        }
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        let violations = self.violations();
        assert!(violations.is_empty() || std::thread::panicking(), "{violations:#?}");
    }
}

/// Locks without minding poison, so that a failed test unwinds without a second panic.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
