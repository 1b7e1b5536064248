//! How large a receive pool has had to be lately, and so whether it should shrink.

use std::time::{Duration, Instant};

use super::device::{LARGEST_CHUNK, PER_CONNECTION, SPARE};

/// A pool is sized for the greatest use of this long.
pub(super) const PERIOD: Duration = Duration::from_secs(10);

/// The greatest use of a pool since some time.
#[derive(Clone, Copy)]
pub(super) struct PeakUse {
    since: Instant,
    conns: usize,
    /// Receives in use beyond those that each connection starts with.
    extra: usize,
}

impl PeakUse {
    pub fn new(since: Instant) -> Self {
        Self { since, conns: 0, extra: 0 }
    }

    pub fn note(&mut self, conns: usize, in_use: usize) {
        self.conns = self.conns.max(conns);
        self.extra = self.extra.max(in_use.saturating_sub(conns * PER_CONNECTION));
    }

    pub fn period_end(&self) -> Instant {
        self.since + PERIOD
    }

    pub fn had_connections(&self) -> bool {
        self.conns > 0
    }

    /// Whether any window was wider than at its start.
    pub fn had_load(&self) -> bool {
        self.extra > 0
    }

    /// The receives to keep. Under load there is room for the windows to double, and a chunk more,
    /// so that a load which merely varies does not make the pool shrink and grow in turn.
    pub fn receives(&self) -> usize {
        let for_load = if self.had_load() { 2 * self.extra + LARGEST_CHUNK } else { 0 };
        self.conns * PER_CONNECTION + SPARE + for_load
    }
}
