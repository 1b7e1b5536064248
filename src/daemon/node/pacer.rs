//! Whose turn it is to be called, so that thousands of dead peers cost little and delay no live one.
//!
//! A *first try* is a peer's first call since something changed. Those go as fast as earlier calls
//! are answered. Every other call is a retry, and retries share a fixed rate.

use std::hash::Hash;
use std::time::{Duration, Instant};

use crate::link::timers::HANDSHAKE;
use crate::schedule::Schedule;
use crate::token_bucket::{Rate, TokenBucket};

/// The most calls in flight. See [`Progress`] for how long a call counts as that.
const MAX_IN_FLIGHT: usize = 48;
/// The most unfinished calls, each of which may hold a descriptor or a queue pair.
const MAX_OPEN: usize = 512;
const RETRIES: Rate = Rate::per_second(100, 256);

#[derive(Clone, Copy)]
pub enum Priority {
    FirstTry,
    /// A retry for a peer that has been connected before. These get at least half of the rate.
    HasWorked,
    NeverWorked,
}

/// How far a call has come.
#[derive(Clone, Copy)]
pub enum Progress {
    Started,
    FindingPath,
    Requesting,
}

impl Progress {
    /// How long the call counts as in flight, unless it gets further.
    fn in_flight_for(self) -> Duration {
        match self {
            // A live host on a local fabric has answered by then, and a dead one loads nothing.
            Self::Started => Duration::from_millis(8),
            // On InfiniBand this is a query to the subnet manager, which the whole cluster shares.
            Self::FindingPath => HANDSHAKE,
            Self::Requesting => Duration::from_millis(40),
        }
    }
}

/// `P` names a peer, and `C` a call.
pub struct Pacer<P, C> {
    /// By priority, when each peer wants its next call.
    waiting: [Schedule<P>; 3],
    /// The two kinds of retry, with the one whose turn it is first.
    retry_order: [Priority; 2],
    retries: TokenBucket,
    /// Until when each call counts as in flight.
    in_flight: Schedule<C>,
    /// When each unfinished call last made progress.
    open: Schedule<C>,
}

impl<P: Copy + Ord + Hash, C: Copy + Ord + Hash> Pacer<P, C> {
    pub fn new(now: Instant) -> Self {
        let (waiting, in_flight, open) = Default::default();
        let retry_order = [Priority::HasWorked, Priority::NeverWorked];
        Self { waiting, retry_order, retries: TokenBucket::new(RETRIES, now), in_flight, open }
    }

    /// Asks for a call to `peer`, from `due` on.
    pub fn request(&mut self, peer: P, priority: Priority, due: Instant) {
        self.waiting[priority as usize].set_at_latest(peer, due);
    }

    pub fn withdraw(&mut self, peer: P) {
        for waiting in &mut self.waiting {
            waiting.remove(peer);
        }
    }

    /// A peer that may be called now.
    pub fn next_caller(&mut self, now: Instant) -> Option<P> {
        while self.in_flight.pop_due(now).is_some() {}
        if self.in_flight.count() >= MAX_IN_FLIGHT {
            return None;
        }
        let first_try = self.waiting[Priority::FirstTry as usize].pop_due(now);
        if first_try.is_some() || now < self.retries.next_token() || self.open.count() >= MAX_OPEN {
            return first_try;
        }
        let peer =
            self.retry_order.iter().find_map(|&it| self.waiting[it as usize].pop_due(now))?;
        self.retry_order.reverse();
        self.retries.take(now);
        Some(peer)
    }

    /// When [`Self::next_caller`] may next have one, unless a call ends before that.
    pub fn deadline(&self) -> Option<Instant> {
        let [first_try, retries @ ..] = self.waiting.each_ref().map(Schedule::next_time);
        let retry = retries.into_iter().flatten().min().filter(|_| self.open.count() < MAX_OPEN);
        let due = first_try
            .into_iter()
            .chain(retry.map(|due| due.max(self.retries.next_token())))
            .min()?;
        let room = self.in_flight.next_time().filter(|_| self.in_flight.count() >= MAX_IN_FLIGHT);
        Some(room.map_or(due, |room| due.max(room)))
    }

    pub fn progressed(&mut self, call: C, progress: Progress, now: Instant) {
        self.in_flight.set(call, now + progress.in_flight_for());
        self.open.set(call, now);
    }

    /// If too many calls are open, the one to give up: that which has made no progress for longest.
    pub fn one_too_many(&mut self, now: Instant) -> Option<C> {
        (self.open.count() > MAX_OPEN).then(|| self.open.pop_due(now))?
    }

    pub fn ended(&mut self, call: C) {
        self.in_flight.remove(call);
        self.open.remove(call);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Every peer refuses at once, and wants another call. Returns who was called in ten seconds.
    fn refused(priority: impl Fn(u32) -> Priority) -> Vec<u32> {
        let start = Instant::now();
        let (mut pacer, mut now, mut called) = (Pacer::<u32, u32>::new(start), start, Vec::new());
        (0..4000).for_each(|peer| pacer.request(peer, priority(peer), now));
        while now <= start + Duration::from_secs(10) {
            let peer = pacer.next_caller(now).expect("the deadline is exact");
            pacer.request(peer, priority(peer), now + Duration::from_millis(100));
            called.push(peer);
            now = now.max(pacer.deadline().unwrap());
        }
        called
    }

    #[test]
    fn retries_share_one_rate_in_which_neither_kind_starves_the_other() {
        for (rare, others) in [
            (Priority::HasWorked, Priority::NeverWorked),
            (Priority::NeverWorked, Priority::HasWorked),
        ] {
            let called = refused(|peer| if peer == 3999 { rare } else { others });
            assert_eq!(called.len(), 256 + 1000);
            assert!(called.iter().filter(|&&peer| peer == 3999).count() >= 80);
        }
    }

    #[test]
    fn silent_peers_are_all_tried_within_a_second_with_a_bounded_number_of_calls_open() {
        let start = Instant::now();
        let (mut pacer, mut now) = (Pacer::new(start), start);
        (0..4000).for_each(|peer| pacer.request(peer, Priority::FirstTry, now));
        let mut given_up = Vec::new();
        while let Some(deadline) = pacer.deadline() {
            now = deadline.max(now);
            let peer = pacer.next_caller(now).unwrap();
            pacer.progressed(peer, Progress::Started, now);
            given_up.extend(pacer.one_too_many(now));
        }
        assert!(now - start < Duration::from_secs(1));
        assert_eq!(given_up, Vec::from_iter(0..4000 - MAX_OPEN));
    }
}
