//! Limiting the share of the control thread that one kind of work takes.

use std::time::{Duration, Instant};

/// A pause lasts this many times as long as the work before it.
const PAUSE_FACTOR: u32 = 4;

/// The pause after work whose cost grows with the peers or the routes, so that such work cannot
/// crowd out the connections.
pub(super) struct Throttle {
    pub pause_ends: Instant,
    min_pause: Duration,
    max_pause: Duration,
}

impl Throttle {
    pub fn new(min_pause: Duration, max_pause: Duration) -> Self {
        Self { pause_ends: Instant::now(), min_pause, max_pause }
    }

    /// Does `work`, which is told the time, and starts the pause.
    pub fn run<T>(&mut self, work: impl FnOnce(Instant) -> T) -> T {
        let start = Instant::now();
        let outcome = work(start);
        let pause = (start.elapsed() * PAUSE_FACTOR).clamp(self.min_pause, self.max_pause);
        self.pause_ends = Instant::now() + pause;
        outcome
    }

    pub fn paused_until(&self, now: Instant) -> Option<Instant> {
        Some(self.pause_ends).filter(|&end| now < end)
    }
}
