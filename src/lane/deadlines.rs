//! The lane's timers: keepalives, stalls, handovers, and shrinking windows and pools.

use std::time::{Duration, Instant};

use super::Lane;
use super::conn::{ConnIndex, Surplus, Use};
use super::message::Failure;
use crate::host::Tun;
use crate::link::timers::{Health, WINDOW_REVIEW};
use crate::routing::PeerId;
use crate::schedule::Schedule;

/// The wait before something is tried again that no event will announce. It is the one timer that a
/// packet can wait for: when a completion queue is full of the entries of destroyed queue pairs.
const SOON: Duration = Duration::from_millis(50);
/// The most timers in one turn, so that thousands of keepalives do not hold up packets.
const TIMER_BUDGET: usize = 64;

/// What to check. Checking early does no harm, and what a timer names may be gone by then.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Timer {
    Conn(ConnIndex),
    /// Some of the peer's connections are held back.
    Peer(PeerId),
    /// The device's allowance of receives has to be divided anew.
    Device(usize),
    /// The device's receive pool may be larger than it needs to be.
    Pool(usize),
    /// The wait for a flush ends. It only has to cause a turn.
    Flush(ConnIndex),
}

pub(super) struct Deadlines {
    schedule: Schedule<Timer>,
    /// A wake-up that later timers join if they can.
    shared: Instant,
}

impl Deadlines {
    pub fn new(now: Instant) -> Self {
        Self { schedule: Schedule::default(), shared: now }
    }

    pub fn next_time(&self) -> Option<Instant> {
        self.schedule.next_time()
    }

    /// Has `timer` checked at `when`, or sooner.
    pub fn set(&mut self, timer: Timer, when: Instant) {
        self.schedule.set_at_latest(timer, when);
    }

    pub fn set_soon(&mut self, timer: Timer, now: Instant) {
        self.set(timer, now + SOON);
    }

    /// Picks a time in the second half of the wait until `latest`, so that idle connections come to
    /// share one wake-up.
    fn set_shared(&mut self, timer: Timer, latest: Instant, now: Instant) {
        let wait = (latest - now).max(SOON);
        if !(now + wait / 2..=now + wait).contains(&self.shared) {
            self.shared = now + wait;
        }
        self.set(timer, self.shared);
    }
}

impl<T: Tun> Lane<T> {
    pub(super) fn run_timers(&mut self, now: Instant) {
        for _ in 0..TIMER_BUDGET {
            let connections = &mut self.connections;
            match connections.deadlines.schedule.pop_due(now) {
                None => return,
                Some(Timer::Conn(index)) if connections.conns.contains_key(index) => {
                    self.check_conn(index, now);
                }
                Some(Timer::Peer(id)) if connections.peers.contains_key(id) => {
                    connections.release_held(id, &mut self.tx, now);
                }
                Some(Timer::Device(index)) if self.devices.contains(index) => {
                    self.devices[index].divide_allowance(&mut connections.conns);
                    for &index in &self.devices[index].sharers {
                        if connections.conns[index].credits.has_surplus() {
                            connections.deadlines.set(Timer::Conn(index), now);
                        }
                    }
                }
                Some(Timer::Pool(index)) if self.devices.contains(index) => {
                    self.review_pool(index, now);
                }
                Some(_) => {}
            }
        }
    }

    fn check_conn(&mut self, index: ConnIndex, now: Instant) {
        // A send that found the completion queue full gets another try.
        self.tx.wake(index);
        let conn = self.connections.service(index);
        let Some(session) = conn.session.as_ref().filter(|_| conn.usage == Use::Packets) else {
            return;
        };
        let (health, silence) = (session.timers.health(now), session.timers.silence(now));
        let next = session.timers.deadline(now).into_iter().fold(now + WINDOW_REVIEW, Ord::min);
        conn.keepalive_due |= session.timers.keepalive_is_due(now);

        if now >= conn.next_window_review {
            conn.next_window_review = now + WINDOW_REVIEW;
            conn.credits.shrink_if_idle();
            conn.counters.queue_delay.set(self.tx.take_mean_delay(index));
        }
        conn.counters.flight_limit.set(conn.flight.limit().try_into().unwrap_or(usize::MAX));
        let key_changes = conn.seal.as_ref().map_or(0, |seal| seal.key_changes());
        conn.counters.key_changes.set(key_changes.try_into().unwrap_or(usize::MAX));
        conn.counters.round_trip.set(conn.flight.round_trip());
        conn.surplus = match conn.surplus {
            _ if !conn.credits.has_surplus() => Surplus::None,
            Surplus::None => Surplus::Seen,
            Surplus::Seen | Surplus::Recalling(_) => Surplus::RECALL,
        };

        // If this thread was paused, the peer's messages may be waiting in the completion queue.
        let has_unread = self.devices[conn.device].queues.may_have_more();
        conn.timeout_postponed = health != Health::Alive && has_unread && !conn.timeout_postponed;
        let postponed = conn.timeout_postponed;
        if postponed || conn.surplus == Surplus::Seen {
            self.connections.deadlines.set_soon(Timer::Conn(index), now);
        } else {
            self.connections.deadlines.set_shared(Timer::Conn(index), next, now);
        }
        if health == Health::Stalled && !postponed {
            self.connections.stall(index, &mut self.tx, now);
        } else if health == Health::Dead && !postponed {
            self.connections.fail(index, Failure::Silent(silence.as_secs()), &mut self.tx, now);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn timers_that_start_apart_come_to_share_one_wake_up_and_are_never_late() {
        let (start, interval) = (Instant::now(), Duration::from_millis(800));
        let mut deadlines = Deadlines::new(start);
        let mut last = Vec::from_iter((0..100).map(|n| start + interval * n / 100));
        (0..100).for_each(|n| deadlines.set(Timer::Device(n), last[n]));
        for _ in 0..1000 {
            let now = deadlines.next_time().unwrap();
            let Some(Timer::Device(n)) = deadlines.schedule.pop_due(now) else { panic!() };
            assert!(now - std::mem::replace(&mut last[n], now) <= interval);
            deadlines.set_shared(Timer::Device(n), now + interval, now);
        }
        assert!(BTreeSet::from_iter(last).len() <= 2);
    }
}
