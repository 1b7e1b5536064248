//! How many bytes a connection may have on their way.
//!
//! Whatever has been posted waits first in, first out: in the device, on the wire, and at a receiver
//! that is busy. So a connection posts only what keeps its path busy, and the rest stays in the flow
//! queues, where a small packet can pass it.
//!
//! Now and then a message is made a *checkpoint*, which is confirmed once it has arrived. The bytes
//! confirmed while it was on its way give the path's rate. The limit is what the
//! path carries at that rate in two of its shortest round trips and a late wake-up. While the limit
//! is what holds the rate down, this at least doubles it in each round trip.

use std::time::{Duration, Instant};

use arrayvec::ArrayVec;

use super::timers::PROBE;
use super::wire::{FULL_MESSAGE, Header, MAX_RECEIPTS, MAX_WINDOW};

/// The lowest limit: two checkpoints' worth, so that one is on its way while the other is confirmed.
const MIN_LIMIT: u64 = 7 * FULL_MESSAGE as u64 / 2;
/// How late either lane may be, on a busy host, without the path running dry.
const LATE_WAKE_UP: Duration = Duration::from_millis(1);
/// The most that is allowed for this, so that on a short path the buffers in use fit in a cache.
const MAX_FOR_WAKE_UP: u64 = 16 * FULL_MESSAGE as u64;
/// No window lets more be on its way.
const MAX_LIMIT: u64 = MAX_WINDOW as u64 * FULL_MESSAGE as u64;
/// How far sparse flows may exceed the limit. A bulk flow's last message takes up to half of this.
const SPARSE_EXTRA: u64 = 2 * FULL_MESSAGE as u64;
/// The fewest bytes between two checkpoints: more than one message, and less than two large ones.
const MIN_SPACING: u64 = 3 * FULL_MESSAGE as u64 / 2;

/// A busy connection always queues behind itself, so it cannot see that its path has become longer.
/// It lets the path run empty once in this time, or in this many round trips if that is longer.
const REMEASURE_AFTER: Duration = Duration::from_millis(250);
const REMEASURE_ROUND_TRIPS: u32 = 64;

/// Which packets may be sent now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Room {
    Any,
    SparseOnly,
    None,
}

#[derive(Debug)]
struct Checkpoint {
    /// The bytes sent up to and including its message.
    sent: u64,
    when: Instant,
    /// The latest confirmation at that time.
    before: Confirmation,
}

#[derive(Clone, Copy, Debug)]
struct Confirmation {
    /// The bytes sent up to and including the checkpoint that it confirmed.
    bytes: u64,
    sent: Instant,
    received: Instant,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Sending,
    /// Bulk flows wait until the path is empty.
    Emptying,
    /// The next message has the path to itself, and is to be timed.
    Empty,
}

/// The sending direction of one connection. Bytes count from its start.
#[derive(Debug)]
pub struct Flight {
    sent: u64,
    confirmed: Confirmation,
    limit: u64,
    /// Oldest first.
    checkpoints: ArrayVec<Checkpoint, MAX_RECEIPTS>,
    /// `sent` at the last call of [`Self::flush`].
    flush_until: u64,
    /// The shortest round trip since the path was last emptied, and in the period before. One late
    /// wake-up must not make the path seem long.
    shortest: [Option<Duration>; 2],
    emptied: Instant,
    phase: Phase,
    /// When the unconfirmed probe was sent. It is older than every checkpoint.
    probe: Option<Instant>,
    next_probe: Instant,
    latest_round_trip: Duration,
}

impl Flight {
    pub fn new(now: Instant) -> Self {
        Self {
            sent: 0,
            confirmed: Confirmation { bytes: 0, sent: now, received: now },
            limit: MIN_LIMIT,
            checkpoints: ArrayVec::new(),
            flush_until: 0,
            shortest: [None; 2],
            emptied: now,
            phase: Phase::Sending,
            probe: None,
            next_probe: now,
            latest_round_trip: Duration::ZERO,
        }
    }

    pub fn limit(&self) -> u64 {
        self.limit
    }

    fn in_flight(&self) -> u64 {
        self.sent - self.confirmed.bytes
    }

    /// The path's round trip without any queue. Zero until it has been measured.
    pub fn round_trip(&self) -> Duration {
        self.shortest.into_iter().flatten().min().unwrap_or_default()
    }

    /// What the latest probe or checkpoint took, with any queue on the path.
    pub fn latest_round_trip(&self) -> Duration {
        self.latest_round_trip
    }

    /// Has the next short message be a probe, unless a confirmation is on its way already.
    pub fn probe_soon(&mut self, now: Instant) {
        self.next_probe = now;
    }

    /// Makes the short message being sent a probe, if one is due. A probe is confirmed as a
    /// checkpoint is, but has no bearing on the limit.
    pub fn take_probe(&mut self, now: Instant) -> bool {
        let is_due = now >= self.next_probe && self.probe.is_none() && self.checkpoints.is_empty();
        if is_due {
            (self.probe, self.next_probe) = (Some(now), now + PROBE);
        }
        is_due
    }

    pub fn room(&self) -> Room {
        if self.in_flight() < self.limit() && self.phase != Phase::Emptying {
            Room::Any
        } else if self.in_flight() < self.limit() + SPARSE_EXTRA {
            Room::SparseOnly
        } else {
            Room::None
        }
    }

    pub fn message_sent(&mut self, len: usize) {
        self.sent += len as u64;
    }

    /// Asks for a confirmation of all that has been sent: see [`Self::is_flushed`].
    pub fn flush(&mut self) {
        self.flush_until = self.sent;
    }

    /// Whether all that was sent before the last [`Self::flush`] has arrived.
    pub fn is_flushed(&self) -> bool {
        self.confirmed.bytes >= self.flush_until
    }

    /// Whether the message being sent should be a checkpoint. If there is none, one has to be made.
    pub fn checkpoint_is_due(&self) -> bool {
        let covered = self.checkpoints.last().map_or(self.confirmed.bytes, |last| last.sent);
        let spacing =
            if self.phase == Phase::Empty { 1 } else { (self.limit() / 3).max(MIN_SPACING) };
        (self.sent - covered >= spacing || covered < self.flush_until)
            && self.checkpoints.remaining_capacity() > self.probe.iter().len()
    }

    /// Makes the message being sent a checkpoint, if one is due. Returns whether it did.
    pub fn take_checkpoint(&mut self, now: Instant) -> bool {
        if !self.checkpoint_is_due() {
            return false;
        }
        self.checkpoints.push(Checkpoint { sent: self.sent, when: now, before: self.confirmed });
        if self.phase == Phase::Empty {
            self.phase = Phase::Sending;
        }
        true
    }

    /// Takes the confirmation of the oldest `count` checkpoints. Any beyond those made are ignored.
    pub fn confirm(&mut self, mut count: usize, now: Instant) {
        if let Some(sent) = self.probe.take_if(|_| count > 0) {
            (self.latest_round_trip, count) = (now - sent, count - 1);
        }
        let count = count.min(self.checkpoints.len());
        let Some(newest) = self.checkpoints.drain(..count).next_back() else { return };
        self.confirmed = Confirmation { bytes: newest.sent, sent: newest.when, received: now };
        let taken = now - newest.when;
        self.latest_round_trip = taken;
        self.shortest[0] = Some(self.shortest[0].map_or(taken, |shortest| shortest.min(taken)));

        // Either sends or confirmations may have come in a burst, so the slower of the two counts.
        let before = newest.before;
        let time = (newest.when - before.sent).max(now - before.received);
        let rate = Rate { bytes: newest.sent - before.bytes, time };
        let round_trip = self.round_trip();
        let needed =
            rate.bytes_in(2 * round_trip) + rate.bytes_in(LATE_WAKE_UP).min(MAX_FOR_WAKE_UP);
        let needed = needed.clamp(MIN_LIMIT, MAX_LIMIT);
        // The limit rises at once, and falls by degrees.
        self.limit = needed.max(self.limit - self.limit.saturating_sub(needed) / 8);

        let period = REMEASURE_AFTER.max(round_trip * REMEASURE_ROUND_TRIPS);
        if self.phase == Phase::Sending && now - self.emptied >= period {
            self.phase = Phase::Emptying;
            self.flush();
        }
        if self.phase == Phase::Emptying && self.is_flushed() {
            (self.phase, self.emptied) = (Phase::Empty, now);
            self.shortest = [None, self.shortest[0]];
        }
    }
}

/// Receipts: how a peer confirms checkpoints, once it has delivered them.
#[derive(Debug, Default)]
pub struct Receipts {
    /// Those that the peer has asked for and not been sent.
    owed: usize,
    /// Those that it has sent since [`Self::take_received`].
    received: usize,
}

impl Receipts {
    pub fn header_received(&mut self, header: &Header) {
        self.owed = self.owed.saturating_add(header.wants_receipt().into());
        self.received += header.receipts();
    }

    pub fn any_owed(&self) -> bool {
        self.owed > 0
    }

    /// The receipts for the next header to carry.
    pub fn take_owed(&mut self) -> usize {
        let count = self.owed.min(MAX_RECEIPTS);
        self.owed -= count;
        count
    }

    pub fn take_received(&mut self) -> usize {
        std::mem::take(&mut self.received)
    }
}

#[derive(Clone, Copy)]
struct Rate {
    bytes: u64,
    time: Duration,
}

impl Rate {
    /// A very short time says little about the rate, so this is at most four times what was seen.
    fn bytes_in(self, span: Duration) -> u64 {
        let nanos = self.time.max(span / 4).as_nanos().max(1);
        u64::try_from(u128::from(self.bytes) * span.as_nanos() / nanos).unwrap_or(MAX_LIMIT)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    const MILLISECOND: Duration = Duration::from_millis(1);

    /// A sender that always has more, behind a bottleneck and a delay.
    struct Path {
        flight: Flight,
        now: Instant,
        /// What the bottleneck takes for one full message.
        service: Duration,
        delay: Duration,
        busy_until: Instant,
        confirmations: VecDeque<Instant>,
    }

    impl Path {
        fn new(service: Duration, delay: Duration) -> Self {
            let now = Instant::now();
            let (flight, confirmations) = (Flight::new(now), VecDeque::new());
            Self { flight, now, service, delay, busy_until: now, confirmations }
        }

        /// Returns the share of the time that the bottleneck was busy, and its longest queue.
        fn run(&mut self, time: Duration) -> (f64, Duration) {
            let (start, mut busy, mut queue) = (self.now, Duration::ZERO, Duration::ZERO);
            while self.now - start < time {
                while self.flight.room() == Room::Any {
                    self.flight.message_sent(FULL_MESSAGE);
                    self.busy_until = self.busy_until.max(self.now) + self.service;
                    (busy, queue) = (busy + self.service, queue.max(self.busy_until - self.now));
                    self.checkpoint();
                }
                self.checkpoint();
                let due = self.confirmations.pop_front().expect("a full path has a checkpoint");
                self.now = self.now.max(due);
                self.flight.confirm(1, self.now);
            }
            (busy.div_duration_f64(self.now - start), queue)
        }

        fn checkpoint(&mut self) {
            if self.flight.take_checkpoint(self.now) {
                self.confirmations.push_back(self.busy_until.max(self.now) + self.delay);
            }
        }

        /// Checks that the path is full, with no more queued than two round trips and 21 messages.
        #[track_caller]
        fn expect_full_and_short(&mut self) {
            let (service, delay) = (self.service, self.delay);
            self.run(1000 * MILLISECOND + 200 * (delay + service));
            let (busy, queue) = self.run(1000 * MILLISECOND + 300 * (delay + service));
            assert!(busy > 0.95, "{busy} of {service:?} a message, over {delay:?}");
            assert!(queue <= 2 * delay + 21 * service, "{queue:?} at {service:?}, over {delay:?}");
        }
    }

    #[test]
    fn any_path_is_filled_and_keeps_a_short_queue() {
        for service in [5, 30, 260, 1500, 50_000].map(Duration::from_micros) {
            for messages in [0, 1, 3, 10, 40, 300] {
                Path::new(service, service * messages).expect_full_and_short();
            }
        }
    }

    #[test]
    fn the_limit_follows_a_path_that_changes() {
        let mut path = Path::new(MILLISECOND / 4, MILLISECOND / 20);
        for (service, delay) in [(250, 10_000), (250, 50), (30, 2000), (2000, 2000)] {
            [path.service, path.delay] = [service, delay].map(Duration::from_micros);
            path.expect_full_and_short();
        }
    }

    #[test]
    fn a_slow_path_keeps_only_a_few_messages() {
        let mut path = Path::new(2 * MILLISECOND, MILLISECOND / 10);
        path.run(500 * MILLISECOND);
        let (busy, queue) = path.run(500 * MILLISECOND);
        assert!(busy > 0.95 && queue <= 5 * path.service, "{busy}, {queue:?}");
    }

    #[test]
    fn sparse_flows_may_exceed_the_limit_by_a_little() {
        let mut flight = Flight::new(Instant::now());
        let rooms = [(); 6].map(|()| {
            flight.message_sent(FULL_MESSAGE);
            flight.room()
        });
        assert_eq!(rooms[2..], [Room::Any, Room::SparseOnly, Room::SparseOnly, Room::None]);
    }

    #[test]
    fn a_flush_covers_what_was_sent_before_it() {
        let now = Instant::now();
        let mut flight = Flight::new(now);
        flight.message_sent(100);
        assert!(!flight.take_checkpoint(now));
        flight.flush();
        flight.confirm(1, now);
        assert!(!flight.is_flushed() && flight.take_checkpoint(now));
        flight.message_sent(100);
        flight.confirm(5, now);
        assert!(flight.is_flushed() && !flight.checkpoint_is_due());
    }
}
