//! When to tell a flow's sender to slow down: CoDel (RFC 8289), once for marks and once for drops.
//!
//! A drop costs up to 64 KiB and a retransmission, so it keeps to CoDel's usual times. An ECN mark
//! costs nothing, and comes sooner: at an RDMA port's rate, a queue of 5 ms is many times the
//! size of a processor's cache. Marks that come sooner still leave a flow too small a window to ride
//! out a late wake-up.

use std::time::{Duration, Instant};

/// A delay that stays at or above `target` for `interval` is a standing queue.
#[derive(Clone, Copy)]
struct Times {
    target: Duration,
    interval: Duration,
}

const MARK: Times = Times { target: Duration::from_millis(1), interval: Duration::from_millis(20) };
const DROP: Times =
    Times { target: Duration::from_millis(5), interval: Duration::from_millis(100) };

/// A flow with fewer packets than this behind the one that leaves has no queue to give up. With
/// the largest MTU, two packets are TCP's smallest window.
const MIN_BACKLOG: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Pass,
    /// Mark the packet if it can be marked, and else let it pass.
    Mark,
    MarkOrDrop,
}

/// What is known of a packet that leaves its queue.
#[derive(Clone, Copy)]
pub struct Wait {
    pub delay: Duration,
    /// How long the newest packet of its flow has waited.
    pub newest_delay: Duration,
    /// The packets of its flow that are still queued.
    pub behind: usize,
    /// Whether every flow that waits at all has to stay at its smallest window.
    pub is_crowded: bool,
}

#[derive(Default)]
pub struct Codel {
    marks: Schedule,
    drops: Schedule,
}

impl Codel {
    pub fn judge(&mut self, wait: Wait, round_trip: Duration, now: Instant) -> Verdict {
        if wait.is_crowded && wait.delay >= MARK.target {
            // What cannot be marked is then mostly a retransmission, whose loss stalls its flow.
            return Verdict::Mark;
        }
        let delay = if wait.behind < MIN_BACKLOG { Duration::ZERO } else { wait.delay };
        let mark = self.marks.is_due(delay, MARK.over(round_trip), now);
        // What is left of a burst drains by itself, and its sender cannot slow down any further.
        let is_over = delay >= DROP.target && wait.newest_delay > delay / 2;
        if !is_over && self.drops.is_due(delay, DROP.over(round_trip), now) {
            Verdict::MarkOrDrop
        } else if mark {
            Verdict::Mark
        } else {
            Verdict::Pass
        }
    }
}

impl Times {
    /// A sender needs a round trip to react, and the queue another to show it.
    fn over(self, round_trip: Duration) -> Self {
        Self { interval: self.interval.max(4 * round_trip), ..self }
    }
}

/// Signals that come closer together for as long as the delay stays high.
#[derive(Default)]
struct Schedule {
    /// When the next signal is due. None while the delay is low.
    next: Option<Instant>,
    /// The signals since the delay was last low.
    count: u32,
    /// The time of the latest signal, and the count then.
    latest: Option<(Instant, u32)>,
}

impl Schedule {
    fn is_due(&mut self, delay: Duration, times: Times, now: Instant) -> bool {
        if delay < times.target {
            (self.next, self.count) = (None, 0);
            return false;
        }
        let due = *self.next.get_or_insert(now + times.interval);
        if now < due {
            return false;
        }
        // A queue that returns soon will need about the rate of signals that ended the last one.
        let recent = self.latest.filter(|&(when, _)| now - when < 16 * times.interval);
        self.count = match (self.count, recent) {
            (0, Some((_, count))) => count.div_ceil(2),
            (count, _) => count.saturating_add(1),
        };
        self.latest = Some((now, self.count));
        // The flow may have been unable to send for a while. That time earns it no signals.
        let from = if now - due > times.interval { now } else { due };
        self.next = Some(from + times.interval.div_f64(f64::from(self.count).sqrt()));
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MILLISECOND: Duration = Duration::from_millis(1);

    /// The milliseconds at which `verdict` is given, to a flow with a packet in each.
    fn times_of(verdict: Verdict, delay: impl Fn(u32) -> u32, behind: usize, rtt: u32) -> Vec<u32> {
        let (mut codel, start) = (Codel::default(), Instant::now());
        let mut judge = |at| {
            let (delay, newest_delay) = (delay(at) * MILLISECOND, Duration::ZERO);
            let wait = Wait { delay, newest_delay, behind, is_crowded: false };
            codel.judge(wait, rtt * MILLISECOND, start + at * MILLISECOND)
        };
        (0..350).filter(|&at| judge(at) == verdict).collect()
    }

    #[test]
    fn a_standing_queue_gets_drops_at_codels_times() {
        assert_eq!(times_of(Verdict::MarkOrDrop, |_| 5, 9, 0), [100, 200, 271, 329]);
        assert_eq!(times_of(Verdict::MarkOrDrop, |_| 4, 9, 0), [0; 0]);
    }

    #[test]
    fn marks_come_sooner_but_not_within_a_few_round_trips() {
        assert_eq!(times_of(Verdict::Mark, |_| 1, 9, 0)[..3], [20, 40, 55]);
        assert_eq!(times_of(Verdict::Mark, |_| 1, 9, 10)[..3], [40, 80, 109]);
    }

    #[test]
    fn in_a_crowd_every_packet_that_waits_is_marked_and_none_dropped() {
        let (mut codel, start) = (Codel::default(), Instant::now());
        for (at, delay) in (0..350).zip([0, 9, 9].into_iter().cycle()) {
            let (delay, newest_delay) = (delay * MILLISECOND, Duration::ZERO);
            let wait = Wait { delay, newest_delay, behind: 0, is_crowded: true };
            let verdict = codel.judge(wait, Duration::ZERO, start + at * MILLISECOND);
            assert_eq!(verdict, if delay.is_zero() { Verdict::Pass } else { Verdict::Mark });
        }
    }

    #[test]
    fn bursts_and_the_smallest_window_pass() {
        assert_eq!(times_of(Verdict::Pass, |at| 50 * (at % 20), 9, 0).len(), 350);
        assert_eq!(times_of(Verdict::Pass, |_| 50, 1, 0).len(), 350);
    }
}
