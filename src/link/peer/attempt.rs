//! How long packets wait while a peer's connections are being made.

use std::time::{Duration, Instant};

use crate::link::timers::{MAX_WAKE, WAKE};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Attempt {
    /// No connection is missing.
    None,
    /// The attempt fails at `until`. A call or a sign of progress can move that, up to `limit`.
    Running { until: Instant, limit: Instant, has_called: bool },
    /// Calls go on, but packets no longer wait for them.
    Failed,
}

impl Attempt {
    /// An attempt that lasts for `wait`, whatever its calls do.
    pub fn fixed(wait: Duration, now: Instant) -> Self {
        Self::Running { until: now + wait, limit: now + wait, has_called: true }
    }

    /// An attempt that lasts while it makes progress. A wait for its first call does not count.
    pub fn patient(now: Instant) -> Self {
        Self::Running { until: now + MAX_WAKE, limit: now + MAX_WAKE, has_called: false }
    }

    pub fn call_started(&mut self, now: Instant) {
        if let Self::Running { has_called: false, .. } = self {
            self.progressed(now);
        }
    }

    /// The peer has shown that it is reachable, and only busy.
    pub fn progressed(&mut self, now: Instant) {
        if let Self::Running { until, limit, has_called } = self {
            let least = if *has_called { *until } else { now };
            *until = (now + WAKE).clamp(least.min(*limit), *limit);
            *has_called = true;
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        match *self {
            Self::Running { until, .. } => Some(until),
            Self::None | Self::Failed => None,
        }
    }
}
