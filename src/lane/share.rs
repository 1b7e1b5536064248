//! A lane's share of one device: when its receive pool grows, and when its interrupts are moderated.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::counters::PortCounters;
use super::message::DeviceKey;
use crate::fabric::DeviceQueues;
use crate::link::wire::MIN_WINDOW;

/// What a connection takes from the pool to start with: its receives, and a head for notes.
const PER_CONNECTION: usize = MIN_WINDOW as usize + 1;
/// Kept back to replace a filled receive. Delivery is synchronous, so one is enough.
const SPARE: usize = 1;
/// The most receives in one chunk: they fill two 2 MiB pages.
const CHUNK: usize = 60;

/// Changing the moderation is a firmware command, so the load is judged at this interval.
const MODERATION_INTERVAL: Duration = Duration::from_millis(100);
/// Completions per interval above which moderation starts, and below which it ends.
const HEAVY: usize = 10_000;
const LIGHT: usize = 2_000;
/// Under load, one interrupt for this many completions or microseconds.
const MODERATION: (u16, u16) = (16, 8);

pub(super) struct Share {
    pub device: DeviceKey,
    pub port: DeviceQueues,
    pub numa_node: Option<usize>,
    pub counters: Arc<PortCounters>,
    /// Connections that are attached, or not yet reclaimed.
    pub conns: usize,
    /// Set from a request for memory until its answer; after a refusal, until the next review.
    pub growing: Growth,
    pub dead: bool,
    /// The connections that the last tick found to want a part of the allowance.
    pub claimants: usize,
    /// Whether a notification has been asked for and not yet taken.
    pub armed: bool,
    /// The setting that bounds [`Self::allowance`].
    receive_buffers: usize,
    completions: usize,
    judged: Instant,
    moderated: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Growth {
    Idle,
    Asked,
    Refused,
}

impl Share {
    pub fn new(
        device: DeviceKey,
        port: DeviceQueues,
        numa_node: Option<usize>,
        counters: Arc<PortCounters>,
        receive_buffers: usize,
        now: Instant,
    ) -> Self {
        Self {
            device,
            port,
            numa_node,
            counters,
            conns: 0,
            growing: Growth::Idle,
            dead: false,
            claimants: 0,
            armed: false,
            receive_buffers,
            completions: 0,
            judged: now,
            moderated: false,
        }
    }

    /// The receives that windows may hold together beyond their first ones. They take at most half
    /// of what those leave of the completion queue; the rest is for sends and new connections.
    pub fn allowance(&self) -> usize {
        let unused = self.port.entries().saturating_sub(self.conns * MIN_WINDOW as usize);
        self.receive_buffers.min(unused / 2)
    }

    fn budget(&self) -> usize {
        self.conns * PER_CONNECTION + self.allowance()
    }

    pub fn can_start_connection(&self) -> bool {
        self.port.pool.available() >= PER_CONNECTION + SPARE
    }

    /// Whether a window may grow by one.
    pub fn may_widen(&self) -> bool {
        let pool = &self.port.pool;
        pool.total() - pool.available() < self.budget() && self.port.has_room_for(1)
    }

    pub fn can_widen(&self) -> bool {
        self.port.pool.available() > SPARE
    }

    /// The receives to ask the control thread for, unless a request is open.
    pub fn ask_for_memory(&mut self) -> Option<usize> {
        (self.growing == Growth::Idle).then(|| {
            self.growing = Growth::Asked;
            let total = self.port.pool.total();
            let missing = (self.budget() + SPARE).saturating_sub(total);
            // For new connections the pool only doubles. They may stay idle, and should not wait
            // for huge pages to be cleared.
            let only_starting = total < self.conns * PER_CONNECTION + SPARE;
            let wanted = if only_starting { missing.min(total) } else { missing };
            wanted.clamp(PER_CONNECTION + SPARE, CHUNK)
        })
    }

    /// Counts completions, and turns moderation on or off as the load demands.
    pub fn track_load(&mut self, completions: usize, now: Instant) {
        self.completions += completions;
        let elapsed = now - self.judged;
        if elapsed < MODERATION_INTERVAL {
            return;
        }
        let threshold = if self.moderated { LIGHT } else { HEAVY };
        let heavy = self.completions as u128 * MODERATION_INTERVAL.as_millis()
            >= threshold as u128 * elapsed.as_millis();
        if heavy != self.moderated {
            let (count, micros) = if heavy { MODERATION } else { (0, 0) };
            self.moderated = self.port.moderate(count, micros) && heavy;
        }
        (self.completions, self.judged) = (0, now);
    }

    pub fn publish(&self) {
        self.counters.receive_buffers.set(self.port.pool.total());
        self.counters.receive_buffers_free.set(self.port.pool.available());
    }
}
