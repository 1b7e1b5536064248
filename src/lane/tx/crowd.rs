//! What a lane does when so many TCP flows wait that even their smallest windows fill its pages.
//!
//! A drop cannot slow such a flow, and only has it send the same bytes again. So every packet is
//! marked, and what does not fit stays in the kernel, where it costs no memory that the flow does
//! not hold anyway. That queue is first in, first out for all peers, so nothing else may cause this.

use std::time::{Duration, Instant};

use super::packet::Usage;

/// Retransmissions are not ECN-capable, and for about this long a crowd may send little else.
const REMEMBERED_FOR: Duration = Duration::from_secs(2);
/// A connection holds up the others only while it sends a sixteenth of its pages in this time.
const LONGEST_PAUSE: Duration = Duration::from_millis(100);

pub struct Crowd {
    /// Of all the lane's pages.
    eighth: usize,
    /// When ECN-capable TCP last had half of the pages.
    seen: Option<Instant>,
    /// When a frame last found a quarter of them free.
    had_room: Option<Instant>,
}

impl Crowd {
    pub fn new(pages: usize) -> Self {
        Self { eighth: pages / 8, seen: None, had_room: None }
    }

    /// Notes the lane's usage before a frame goes into pages.
    pub fn note(&mut self, usage: Usage, now: Instant) {
        if usage.ecn_tcp_pages >= 4 * self.eighth {
            self.seen = Some(now);
        }
        if usage.pages < 6 * self.eighth {
            self.had_room = Some(now);
        }
    }

    /// Whether every packet that waits is to be marked.
    pub fn is_present(&self, usage: Usage, now: Instant) -> bool {
        usage.ecn_tcp_pages >= 2 * self.eighth
            || usage.pages >= 4 * self.eighth && self.was_seen(now)
    }

    /// Until when, at the latest, new packets stay in the kernel. `largest` gives the progress of
    /// the connection with the most pages.
    pub fn pause_until(
        &self,
        usage: Usage,
        largest: impl FnOnce() -> Option<Progress>,
        now: Instant,
    ) -> Option<Instant> {
        if usage.pages < 7 * self.eighth || !self.was_seen(now) {
            return None;
        }
        Some(largest()?.latest.max(self.had_room)? + LONGEST_PAUSE).filter(|&end| now < end)
    }

    fn was_seen(&self, now: Instant) -> bool {
        self.seen.is_some_and(|seen| now - seen < REMEMBERED_FOR)
    }
}

/// How quickly a connection's pages leave.
#[derive(Clone, Copy, Default)]
pub struct Progress {
    /// When it last completed a sixteenth of them, and how many have left since.
    latest: Option<Instant>,
    pages: usize,
}

impl Progress {
    pub fn note(&mut self, left: usize, queued: usize, now: Instant) {
        self.pages += left;
        if self.pages > queued / 16 {
            *self = Self { latest: Some(now), pages: 0 };
        }
    }
}
