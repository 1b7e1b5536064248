//! The lane's timers: keepalives, stalls, shrinking windows, and packets that waited too long.

use std::time::{Duration, Instant};

use super::Lane;
use super::conn::Stage;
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

        let mut next = now + LONGEST;
        for index in 0..self.conns.capacity() {
            next = self.tick_conn(index, review, now).map_or(next, |deadline| next.min(deadline));
        }
        for index in 0..self.peers.bound() {
            match self.peers.get(index).filter(|peer| !peer.waiting.is_empty()) {
                Some(peer) if now < peer.grace => next = next.min(peer.grace),
                Some(_) => self.give_up_waiting(index, now),
                None => {}
            }
        }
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
        if review {
            conn.credits.review();
        }
        let peer = conn.peer;
        self.peers.wake(peer);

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
                self.choose_active(peer);
            }
            _ => {}
        }
        deadline
    }
}
