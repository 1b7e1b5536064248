//! The lane's timers: keepalives, stalls, shrinking windows, and packets that waited too long.

use std::time::{Duration, Instant};

use super::Lane;
use super::conn::{Stage, Surplus};
use super::message::{Event, Failure};
use super::share::Growth;
use crate::host::Tun;
use crate::link::timers::{Health, WINDOW_REVIEW};

/// A tick visits every connection, so deadlines closer together than this share one.
pub(super) const SHORTEST: Duration = Duration::from_millis(50);
const LONGEST: Duration = Duration::from_secs(1);

impl<T: Tun> Lane<T> {
    pub(super) fn tick(&mut self, now: Instant) {
        let review = now >= self.next_review;
        if review {
            self.next_review = now + WINDOW_REVIEW;
            for (_, share) in self.shares.iter_mut().filter(|(_, s)| s.growing == Growth::Refused) {
                share.growing = Growth::Idle;
            }
        }

        self.shares.iter_mut().for_each(|(_, share)| share.claimants = 0);
        for (_, conn) in &self.conns {
            let claims = conn.stage == Stage::Up && conn.credits.wants_a_share();
            self.shares[conn.share].claimants += usize::from(claims);
        }

        let mut next = now + LONGEST;
        for index in 0..self.conns.capacity() {
            next = self.tick_conn(index, review, now).map_or(next, |deadline| next.min(deadline));
        }
        let overdue = |lane: &Self| lane.tx.waiting_peers().find(|&it| lane.peers[it].grace <= now);
        while let Some(peer) = overdue(self) {
            self.give_up_waiting(peer, now);
        }
        next = self.tx.waiting_peers().map(|peer| self.peers[peer].grace).fold(next, Ord::min);
        self.next_tick = next.max(now + SHORTEST);
    }

    /// Returns when the connection next needs a look.
    fn tick_conn(&mut self, index: usize, review: bool, now: Instant) -> Option<Instant> {
        let conn = self.conns.get_mut(index)?;
        // Whatever found the completion queue full gets another try.
        conn.touch(index, &mut self.touched);
        if let (Stage::Confirming, Some(session)) = (conn.stage, &conn.session) {
            let nudge = session.timers.nudge();
            conn.keepalive_due |= now >= nudge;
            return Some(nudge).filter(|&nudge| now < nudge);
        }
        let timers = &conn.session.as_ref().filter(|_| conn.stage == Stage::Up)?.timers;
        let (health, silence, deadline) =
            (timers.health(now), timers.silence(now), timers.deadline(now));
        conn.keepalive_due |= timers.keepalive_is_due(now);
        let peer = conn.peer;
        let deadline = deadline.into_iter().chain(self.tick_window(index, review, now));
        self.release_held(peer, now);
        let deadline = deadline.chain(self.peers[peer].held_until).min();
        self.tx.wake(index);

        let conn = &mut self.conns[index];
        // After a pause of our own, the peer's messages may be behind a batch not yet polled.
        if self.shares[conn.share].port.may_have_more() && health != Health::Alive && !conn.excused
        {
            conn.excused = true;
            return Some(now);
        }
        conn.excused = false;
        match health {
            Health::Dead => self.fail(index, Failure::Silent(silence.as_secs()), now),
            Health::Stalled if !conn.stalled => {
                conn.stalled = true;
                self.events.send(Event::Stalled { conn: conn.key });
                self.choose_active(peer, now);
            }
            _ => {}
        }
        deadline
    }

    /// Keeps a window to what its peer needs and is entitled to. Returns when to look again.
    fn tick_window(&mut self, index: usize, review: bool, now: Instant) -> Option<Instant> {
        let conn = &mut self.conns[index];
        if review {
            conn.credits.shrink_if_unused();
            conn.counters.queue_delay.set(self.tx.take_mean_delay(index));
        }
        conn.counters.flight_limit.set(conn.flight.limit().try_into().unwrap_or(usize::MAX));
        conn.counters.round_trip.set(conn.flight.round_trip());

        let share = &self.shares[conn.share];
        conn.credits.set_fair_share(share.allowance().div_ceil(share.claimants.max(1)));
        conn.surplus = match conn.surplus {
            _ if !conn.credits.has_surplus() => Surplus::None,
            Surplus::None => Surplus::Seen,
            Surplus::Seen | Surplus::Recalling(_) => Surplus::RECALL,
        };
        (conn.surplus == Surplus::Seen).then_some(now)
    }
}
