//! When to call a peer, and on which path.
//!
//! One mechanism serves first contact, failover, the return to a mended path and the TCP
//! fallback: each connection ranks the peer's paths, and keeps calling on those that would be
//! better than what it has. A call that succeeds replaces the connection.

use std::time::{Duration, Instant};

use super::timers::{FIRST_RETRY, HEAD_START, LAST_RETRY, SETTLED};

/// One way to reach a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DialTarget {
    /// The peer's endpoint, by its place in the config. Where the set-up is over TCP this counts
    /// the local ports as well, and wraps around the shorter of the two lists.
    pub endpoint: usize,
    /// Whether this is the TCP fallback for an RDMA endpoint.
    pub fallback: bool,
}

/// The connection that is in place.
#[derive(Clone, Copy, Debug)]
pub struct Current {
    /// Unknown if the peer called from an address that is none of its endpoints.
    pub endpoint: Option<usize>,
    pub fallback: bool,
    pub stalled: bool,
    /// Whether it is to be replaced even by a connection on the same path.
    pub outdated: bool,
    /// Whether this node spreads the connections over the endpoints. Only one of the two may, or
    /// two lists in different orders would replace each other's choice for ever.
    pub steers: bool,
}

#[derive(Debug)]
struct Candidate {
    target: DialTarget,
    calling: bool,
    due: Instant,
    backoff: Duration,
    /// Calls since the last [`Dialer::start_afresh`].
    attempts: u32,
}

/// The calls for one of a peer's connections.
#[derive(Debug)]
pub struct Dialer {
    /// Best first.
    candidates: Vec<Candidate>,
    /// The end of the latest call's head start.
    quiet_until: Instant,
}

impl Dialer {
    /// For connection number `index`, which prefers endpoint `index mod endpoints`.
    pub fn new(index: usize, endpoints: usize, with_fallback: bool, now: Instant) -> Self {
        let ranks = endpoints * (1 + usize::from(with_fallback));
        let candidates = (0..ranks).map(|rank| Candidate {
            target: DialTarget {
                endpoint: (index + rank) % endpoints,
                fallback: rank >= endpoints,
            },
            calling: false,
            due: now,
            backoff: FIRST_RETRY,
            attempts: 0,
        });
        Self { candidates: candidates.collect(), quiet_until: now }
    }

    /// The ranks worth calling on that have no call under way, and whether each is the current one.
    /// That is worth a call while it is stalled, since another node may have taken its place.
    fn wanted(&self, current: Option<Current>) -> impl Iterator<Item = (usize, bool)> {
        let mut passed_current = false;
        self.candidates.iter().enumerate().filter_map(move |(rank, candidate)| {
            let target = candidate.target;
            let mut is_current = false;
            let wanted = current.is_none_or(|current| {
                let same_kind = target.fallback == current.fallback;
                // An unknown address is taken for the preferred endpoint's.
                is_current = same_kind
                    && current.endpoint.map_or(!passed_current, |known| known == target.endpoint);
                passed_current |= is_current;
                current.stalled
                    || current.outdated && is_current
                    || !passed_current && (current.steers || !same_kind)
            });
            (wanted && !candidate.calling).then_some((rank, is_current))
        })
    }

    /// The target to call on now, if any. The call must be reported as failed or abandoned.
    pub fn poll(&mut self, current: Option<Current>, now: Instant) -> Option<DialTarget> {
        let is_due =
            |&(rank, _): &(usize, _)| self.candidates[rank].due.max(self.quiet_until) <= now;
        // When calls are paced, all targets may be overdue each time, and must then take turns.
        // The current path goes last if it is stalled, and first if it works.
        let stalled = current.is_some_and(|it| it.stalled);
        let (rank, _) = self.wanted(current).filter(is_due).min_by_key(|&(rank, is_current)| {
            (self.candidates[rank].attempts, is_current == stalled)
        })?;
        self.candidates[rank].attempts += 1;
        self.candidates[rank].calling = true;
        self.quiet_until = now + HEAD_START;
        Some(self.candidates[rank].target)
    }

    /// When [`Self::poll`] will next have something.
    pub fn deadline(&self, current: Option<Current>) -> Option<Instant> {
        self.wanted(current).map(|(rank, _)| self.candidates[rank].due.max(self.quiet_until)).min()
    }

    /// Whether no call has been made since [`Self::start_afresh`].
    pub fn is_first_try(&self) -> bool {
        self.candidates.iter().all(|candidate| candidate.attempts == 0)
    }

    /// A call failed. `jitter` is random, and keeps a cluster from calling in step.
    pub fn call_failed(&mut self, target: DialTarget, jitter: u8, now: Instant) {
        self.quiet_until = now;
        if let Some(candidate) = self.candidate(target) {
            candidate.calling = false;
            candidate.due = now + candidate.backoff + candidate.backoff * jitter.into() / 1024;
            candidate.backoff = (candidate.backoff * 2).min(LAST_RETRY);
        }
    }

    /// The call on `target` met one of the peer's, which gets the head start in its place. A call on
    /// a worse path could overtake it, and the later move to the better one would lose packets.
    pub fn call_crossed(&mut self, target: DialTarget, now: Instant) {
        for other in self.candidates.iter_mut().filter(|it| it.target != target) {
            other.due = other.due.max(now + HEAD_START);
        }
    }

    /// A call became the connection, or was closed for a reason that is not its target's fault.
    pub fn call_ended(&mut self, target: DialTarget, now: Instant) {
        self.quiet_until = now;
        if let Some(candidate) = self.candidate(target) {
            candidate.calling = false;
        }
    }

    /// Has the next call on `target` wait until `due`.
    pub fn postpone(&mut self, target: DialTarget, due: Instant) {
        if let Some(candidate) = self.candidate(target) {
            candidate.due = due;
        }
    }

    /// The connection ended after `lifetime`. One that ends at once backs off like a failed call.
    pub fn connection_lost(&mut self, lifetime: Duration, now: Instant) {
        if lifetime >= SETTLED {
            for candidate in &mut self.candidates {
                candidate.backoff = FIRST_RETRY;
            }
            return self.start_afresh(now);
        }
        for candidate in &mut self.candidates {
            candidate.due = now + candidate.backoff;
            candidate.backoff = (candidate.backoff * 2).min(LAST_RETRY);
        }
    }

    /// Makes every target due, because something has changed that may let a call succeed.
    pub fn reset_backoff(&mut self, now: Instant) {
        for candidate in &mut self.candidates {
            candidate.due = candidate.due.min(now);
        }
    }

    /// The same when earlier calls say nothing about the next one, which so counts as a first try.
    pub fn start_afresh(&mut self, now: Instant) {
        for candidate in &mut self.candidates {
            candidate.due = now;
            candidate.attempts = 0;
        }
    }

    fn candidate(&mut self, target: DialTarget) -> Option<&mut Candidate> {
        self.candidates.iter_mut().find(|candidate| candidate.target == target)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const fn rdma(endpoint: usize) -> DialTarget {
        DialTarget { endpoint, fallback: false }
    }

    const fn tcp(endpoint: usize) -> DialTarget {
        DialTarget { endpoint, fallback: true }
    }

    fn on(target: DialTarget, stalled: bool, steers: bool) -> Option<Current> {
        Some(Current {
            endpoint: Some(target.endpoint),
            fallback: target.fallback,
            stalled,
            outdated: false,
            steers,
        })
    }

    /// Every target that connection 1 of a two-endpoint `auto` peer calls on, in order.
    fn calls(current: Option<Current>) -> Vec<DialTarget> {
        let mut dialer = Dialer::new(1, 2, true, Instant::now());
        std::iter::from_fn(|| dialer.poll(current, dialer.deadline(current)?)).collect()
    }

    #[test]
    fn only_better_targets_are_called() {
        assert_eq!(calls(None), [rdma(1), rdma(0), tcp(1), tcp(0)]);
        assert_eq!(calls(on(rdma(1), false, true)), []);
        assert_eq!(calls(on(rdma(0), false, true)), [rdma(1)]);
        assert_eq!(calls(on(tcp(0), false, true)), [rdma(1), rdma(0), tcp(1)]);
    }

    #[test]
    fn the_side_that_does_not_steer_only_leaves_the_fallback() {
        assert_eq!(calls(on(rdma(0), false, false)), []);
        assert_eq!(calls(on(tcp(0), false, false)), [rdma(1), rdma(0)]);
    }

    #[test]
    fn a_stall_calls_on_every_target_and_on_its_own_last() {
        assert_eq!(calls(on(rdma(1), true, false)), [rdma(0), tcp(1), tcp(0), rdma(1)]);
    }

    #[test]
    fn an_outdated_connection_is_renewed_on_its_own_path_first() {
        let outdated = on(tcp(0), false, false).map(|it| Current { outdated: true, ..it });
        assert_eq!(calls(outdated), [tcp(0), rdma(1), rdma(0)]);
    }

    #[test]
    fn a_call_has_a_head_start_until_it_fails() {
        let now = Instant::now();
        let mut dialer = Dialer::new(0, 2, false, now);
        assert_eq!(dialer.poll(None, now), Some(rdma(0)));
        assert_eq!(dialer.poll(None, now), None);
        dialer.call_failed(rdma(0), 0, now);
        assert_eq!(dialer.poll(None, now), Some(rdma(1)));
    }

    #[test]
    fn a_crossed_call_leaves_its_head_start_to_the_peers() {
        let now = Instant::now();
        let mut dialer = Dialer::new(0, 2, false, now);
        assert_eq!(dialer.poll(None, now), Some(rdma(0)));
        dialer.call_crossed(rdma(0), now);
        dialer.call_failed(rdma(0), 0, now);
        assert_eq!(dialer.poll(None, now), None);
        assert_eq!(dialer.poll(None, now + HEAD_START), Some(rdma(1)));
    }

    #[test]
    fn overdue_targets_take_turns() {
        let mut now = Instant::now();
        let mut dialer = Dialer::new(0, 3, false, now);
        let called = [(); 5].map(|()| {
            now += 10 * LAST_RETRY;
            let target = dialer.poll(None, now).unwrap();
            dialer.call_failed(target, 0, now);
            target.endpoint
        });
        assert_eq!(called, [0, 1, 2, 0, 1]);
    }

    #[test]
    fn retries_back_off_to_a_bound() {
        let mut now = Instant::now();
        let mut dialer = Dialer::new(0, 1, false, now);
        let waits = [(); 8].map(|()| {
            let target = dialer.poll(None, now).unwrap();
            dialer.call_failed(target, 0, now);
            let before = std::mem::replace(&mut now, dialer.deadline(None).unwrap());
            (now - before).as_millis()
        });
        assert_eq!(waits, [100, 200, 400, 800, 1600, 3200, 4000, 4000]);
        dialer.connection_lost(SETTLED, now);
        assert_eq!(dialer.deadline(None), Some(now));
    }
}
