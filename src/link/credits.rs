//! Flow control. A credit is one receive posted at the peer, and every message spends one.

use super::Violation;
use super::wire::{Header, Kind, MAX_WINDOW, MIN_WINDOW};

/// A window is halved after this many windows of messages, if the peer never ran out meanwhile.
const WINDOWS_UNTIL_SHRINK: u32 = 64;

/// Both directions of one connection. The counts run from its start, and wrap.
#[derive(Debug)]
pub struct Credits {
    sent: u32,
    /// What the peer has granted.
    limit: u32,
    posted: u32,
    /// What the peer has been told of `posted`.
    granted: u32,
    received: u32,
    /// Receives that are posted, but are not granted until the control thread has caught up.
    withheld: u32,
    /// The window to keep, between `MIN_WINDOW` and `cap`.
    target: u32,
    cap: u32,
    /// Its part of the receives that a lane's connections share. The target stays within this too.
    fair_share: u32,
    /// Whether the peer has asked for a larger window since [`Self::shrink_if_idle`].
    was_asked: bool,
    /// Messages still to come that the peer may have sent before it heard of the last growth.
    sent_before_growth: u32,
    /// Messages since the peer last asked, or the target last fell for that reason.
    since_request: u32,
}

impl Credits {
    /// For a connection that has [`MIN_WINDOW`] receives posted, and may grow to `cap`.
    pub fn new(cap: u32) -> Self {
        Self {
            sent: 0,
            limit: 0,
            posted: MIN_WINDOW,
            granted: MIN_WINDOW,
            received: 0,
            withheld: 0,
            target: MIN_WINDOW,
            cap,
            fair_share: cap,
            was_asked: false,
            sent_before_growth: 0,
            since_request: 0,
        }
    }

    /// Takes the credits that the peer's handshake gave.
    pub fn open(&mut self, credits: u32) {
        self.limit = credits;
    }

    /// Messages that may be sent now.
    pub fn available(&self) -> u32 {
        self.limit.wrapping_sub(self.sent)
    }

    /// Receives posted and not yet filled.
    pub fn window(&self) -> u32 {
        self.posted.wrapping_sub(self.received) + self.withheld
    }

    /// Receives to post to bring the window to its target.
    pub fn shortfall(&self) -> u32 {
        self.target.saturating_sub(self.window())
    }

    /// Whether the window is above its target. Only a message from the peer can lower it.
    pub fn has_surplus(&self) -> bool {
        self.window() > self.target
    }

    /// Whether it has, or wants, more than the window that every connection is sure of.
    pub fn wants_a_share(&self) -> bool {
        self.target > MIN_WINDOW
    }

    /// Lets the window grow by at most `extra` receives beyond its first ones.
    pub fn set_fair_share(&mut self, extra: usize) {
        self.fair_share = u32::try_from(extra).unwrap_or(MAX_WINDOW).saturating_add(MIN_WINDOW);
        self.target = self.target.min(self.fair_share);
    }

    /// When this returns false, the receive that was just filled is not reposted, and the window
    /// shrinks.
    pub fn keeps_receive(&self) -> bool {
        !self.has_surplus()
    }

    fn owed(&self) -> u32 {
        self.posted.wrapping_sub(self.granted)
    }

    /// Whether a message may go. The last credit is kept for one that grants credit, or two nodes
    /// could each wait for the other.
    pub fn may_send(&self, can_grant: bool) -> bool {
        self.available() > 1 || (self.available() == 1 && can_grant && self.owed() > 0)
    }

    /// Whether a grant should go without waiting for data to carry it. Never for fewer than two,
    /// so that credit messages cannot keep answering each other.
    pub fn grant_is_due(&self) -> bool {
        self.owed() >= (self.window() / 2).max(2)
    }

    /// Spends a credit on a message, and makes its header, which grants all that is owed. It asks
    /// for a larger window if the credits are running out and the sender `could_use_more`.
    pub fn spend(&mut self, kind: Kind, could_use_more: bool) -> Header {
        self.spend_without_grant();
        self.granted = self.posted;
        Header::new(kind, Some(on_the_wire(self.granted)), could_use_more && self.available() <= 1)
    }

    /// Spends a credit on a broadcast, whose header is shared with other connections.
    pub fn spend_without_grant(&mut self) {
        debug_assert!(self.available() > 0);
        self.sent = self.sent.wrapping_add(1);
    }

    pub fn receive_posted(&mut self) {
        self.posted = self.posted.wrapping_add(1);
    }

    /// Keeps back the credit for the receive that was just posted.
    pub fn withhold(&mut self) {
        (self.posted, self.withheld) = (self.posted.wrapping_sub(1), self.withheld + 1);
    }

    /// Lets one credit that was kept back be granted.
    pub fn release(&mut self) {
        if self.withheld > 0 {
            (self.posted, self.withheld) = (self.posted.wrapping_add(1), self.withheld - 1);
        }
    }

    /// Accounts for a receive that a message filled, whatever the message turns out to be.
    pub fn receive_filled(&mut self) -> Result<(), Violation> {
        let had_credit = self.received != self.granted;
        self.received = self.received.wrapping_add(1);
        had_credit.then_some(()).ok_or(Violation::NoCredit)
    }

    /// Takes the grant, and any request for a larger window, from a message's header.
    pub fn header_received(&mut self, header: &Header) -> Result<(), Violation> {
        if let Some(limit) = header.grant() {
            let available = limit.wrapping_sub(on_the_wire(self.sent)).into();
            if !(self.available()..=MAX_WINDOW).contains(&available) {
                return Err(Violation::BadGrant);
            }
            self.limit = self.sent.wrapping_add(available);
        }
        self.was_asked |= header.wants_credit();
        self.since_request = if header.wants_credit() { 0 } else { self.since_request + 1 };
        if self.since_request >= WINDOWS_UNTIL_SHRINK * self.target {
            self.since_request = 0;
            self.halve();
        }
        // One receive is missing because of this message. More mean that the last growth still
        // waits for memory.
        let is_growing = self.shortfall() > 1;
        let grows = header.wants_credit() && self.sent_before_growth == 0 && !is_growing;
        if grows {
            self.target = (self.target * 2).min(self.cap).min(self.fair_share);
        }
        self.sent_before_growth = if grows || is_growing {
            self.granted.wrapping_sub(self.received)
        } else {
            self.sent_before_growth.saturating_sub(1)
        };
        Ok(())
    }

    /// Halves the target, unless the peer has run out of credits since the last call. Messages fill
    /// the posted receives in turn, so a window that is larger than needed only wastes cache.
    pub fn shrink_if_idle(&mut self) {
        if !std::mem::take(&mut self.was_asked) {
            self.halve();
        }
    }

    fn halve(&mut self) {
        self.target = (self.target / 2).max(MIN_WINDOW);
    }
}

/// A header has a count's low half, which is enough: the two ends are at most a window apart.
fn on_the_wire(count: u32) -> u16 {
    (count & 0xffff) as u16
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    struct End {
        credits: Credits,
        backlog: u32,
        inbox: VecDeque<Header>,
    }

    /// Two ends whose counts are about to wrap.
    fn pair(cap: u32) -> [End; 2] {
        let start = u32::MAX - 20;
        let open = start + MIN_WINDOW;
        [(); 2].map(|()| End {
            credits: Credits {
                sent: start,
                limit: open,
                posted: open,
                granted: open,
                received: start,
                ..Credits::new(cap)
            },
            backlog: 0,
            inbox: VecDeque::new(),
        })
    }

    fn send(ends: &mut [End; 2], from: usize, keepalive: bool) -> bool {
        let end = &mut ends[from];
        let wanted = end.backlog > 0 || keepalive || end.credits.grant_is_due();
        if !(wanted && end.credits.may_send(true)) {
            return false;
        }
        let kind = if end.backlog > 0 { Kind::Data } else { Kind::Credit };
        let header = end.credits.spend(kind, kind == Kind::Data);
        end.backlog = end.backlog.saturating_sub(1);
        let to = &mut ends[1 - from];
        to.inbox.push_back(header);
        assert!(to.inbox.len() <= to.credits.window() as usize, "a message without a receive");
        true
    }

    fn receive(end: &mut End) -> bool {
        let Some(header) = end.inbox.pop_front() else { return false };
        end.credits.receive_filled().unwrap();
        end.credits.header_received(&header).unwrap();
        (0..end.credits.shortfall()).for_each(|_| end.credits.receive_posted());
        true
    }

    /// Runs until nothing moves, which fails if credit messages answer each other for ever.
    fn settle(ends: &mut [End; 2]) {
        for _ in 0..100_000 {
            let mut moved = false;
            for side in 0..2 {
                while send(ends, side, false) {}
                while receive(&mut ends[1 - side]) {
                    moved = true;
                }
            }
            if !moved {
                return;
            }
        }
        panic!("the ends never fell silent");
    }

    #[test]
    fn a_window_grows_under_load_and_shrinks_when_idle() {
        let mut ends = pair(64);
        ends[0].backlog = 1000;
        settle(&mut ends);
        assert_eq!((ends[0].credits.window(), ends[1].credits.window()), (MIN_WINDOW, 64));
        for _ in 0..70 {
            ends[1].credits.shrink_if_idle();
            send(&mut ends, 0, true);
            settle(&mut ends);
        }
        assert_eq!(ends[1].credits.window(), MIN_WINDOW);
    }

    #[test]
    fn a_busy_window_that_never_runs_out_shrinks() {
        let mut ends = pair(64);
        ends[0].backlog = 1000;
        settle(&mut ends);
        for _ in 0..WINDOWS_UNTIL_SHRINK * 64 + 64 {
            ends[0].backlog = 1;
            settle(&mut ends);
        }
        assert_eq!(ends[1].credits.window(), 32);
    }

    #[test]
    fn credit_messages_make_a_silent_peer_spend_its_surplus() {
        let mut ends = pair(64);
        (ends[0].backlog, ends[1].backlog) = (1000, 1000);
        settle(&mut ends);
        ends[1].credits.set_fair_share(6);
        for _ in 0..64 * 32 {
            let is_due = ends[1].credits.has_surplus();
            send(&mut ends, 1, is_due);
            settle(&mut ends);
        }
        assert_eq!(ends[1].credits.window(), MIN_WINDOW + 6);
    }

    #[test]
    fn a_peer_cannot_overdraw_or_take_a_grant_back() {
        let mut credits = Credits::new(64);
        credits.open(MIN_WINDOW);
        let grant = |limit| Header::new(Kind::Credit, Some(on_the_wire(limit)), false);
        assert_eq!(credits.header_received(&grant(3)), Err(Violation::BadGrant));
        assert_eq!(credits.header_received(&grant(MAX_WINDOW + 1)), Err(Violation::BadGrant));
        for _ in 0..MIN_WINDOW {
            credits.receive_filled().unwrap();
            credits.receive_posted();
        }
        assert_eq!(credits.receive_filled(), Err(Violation::NoCredit));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn every_order_of_events_delivers_everything(
            cap in MIN_WINDOW..40,
            steps in prop::collection::vec((0..2usize, 0..5u8), 0..400),
        ) {
            let mut ends = pair(cap);
            for (side, step) in steps {
                match step {
                    0 => ends[side].backlog += 3,
                    1 | 2 => drop(send(&mut ends, side, step == 2)),
                    3 => drop(receive(&mut ends[side])),
                    _ => ends[side].credits.shrink_if_idle(),
                }
            }
            settle(&mut ends);
            for end in &ends {
                prop_assert_eq!(end.backlog, 0);
                prop_assert!(end.credits.may_send(true));
            }
        }
    }
}
