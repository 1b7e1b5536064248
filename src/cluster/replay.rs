//! The cluster's clock, and the memory of what has been received.
//!
//! Each node's clock starts at its wall clock, runs with its monotonic clock, and jumps forward to
//! any later stamp that it accepts. So members agree on the time, whatever their hosts think.

use std::collections::{BTreeSet, VecDeque};
use std::time::{Duration, Instant, SystemTime};

use super::auth::Envelope;
use super::counters::Refusal;
use super::limits::{REMEMBERED, STALE};

/// The cluster's clock, in nanoseconds. It never goes back.
pub struct Clock {
    started: Instant,
    wall_at_start: u64,
    at_start: u64,
    last_stamp: u64,
}

impl Clock {
    pub fn new(now: Instant, wall: SystemTime) -> Self {
        let wall = nanos(wall.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default());
        // However wrong the wall clock is, this one has centuries left to run.
        Self { started: now, wall_at_start: wall, at_start: wall.min(u64::MAX / 2), last_stamp: 0 }
    }

    /// When this node started, by the clock as it is set now.
    pub fn at_start(&self) -> u64 {
        self.at_start
    }

    pub fn read(&self, now: Instant) -> u64 {
        self.at_start.saturating_add(nanos(now.saturating_duration_since(self.started)))
    }

    /// A reading that is later than all that this has given.
    pub fn stamp(&mut self, now: Instant) -> u64 {
        self.last_stamp = self.read(now).max(self.last_stamp.saturating_add(1));
        self.last_stamp
    }

    /// The latest stamp to accept. It leaves the clock room to run, and grows twice as fast, so that a
    /// clock that was pushed up to it falls behind it again.
    pub fn limit(&self, now: Instant) -> u64 {
        let elapsed = nanos(now.saturating_duration_since(self.started));
        self.wall_at_start.saturating_add(elapsed).saturating_mul(2).saturating_add(u64::MAX / 2)
    }

    pub fn advance_to(&mut self, stamp: u64, now: Instant) {
        self.at_start += stamp.saturating_sub(self.read(now));
    }
}

fn nanos(duration: Duration) -> u64 {
    duration.as_nanos().try_into().unwrap_or(u64::MAX)
}

/// Datagrams by stamp and sender.
#[derive(Default)]
pub struct Seen {
    /// All that were accepted with a stamp above `floor`.
    recent: BTreeSet<(u64, u64)>,
    floor: u64,
    hellos: VecDeque<(u64, u64)>,
}

impl Seen {
    /// Accepts each datagram at most once.
    pub fn accept(&mut self, envelope: Envelope, clock: u64) -> Result<(), Refusal> {
        self.floor = self.floor.max(clock.saturating_sub(nanos(STALE)));
        if envelope.stamp <= self.floor {
            return Err(Refusal::Stale);
        }
        if !self.recent.insert((envelope.stamp, envelope.sender)) {
            return Err(Refusal::Replayed);
        }
        while let Some(&(oldest, _)) = self.recent.first()
            && (oldest <= self.floor || self.recent.len() > REMEMBERED)
        {
            self.floor = self.floor.max(oldest);
            self.recent.pop_first();
        }
        Ok(())
    }

    /// A hello's sender may not have the cluster's clock yet, so no hello is too old.
    pub fn accept_hello(&mut self, envelope: Envelope) -> Result<(), Refusal> {
        let hello = (envelope.stamp, envelope.sender);
        if self.hellos.contains(&hello) {
            return Err(Refusal::Replayed);
        }
        if self.hellos.len() == REMEMBERED {
            self.hellos.pop_front();
        }
        self.hellos.push_back(hello);
        Ok(())
    }
}
