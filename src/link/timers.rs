//! Every interval of the protocol, and the timers of one connection.

use std::time::{Duration, Instant};

use crate::config::Tuning;

/// From the first step of a connection to the proof of its peer, and from a confirmation to its answer.
pub const HANDSHAKE: Duration = Duration::from_secs(5);
/// An unanswered confirmation is followed by an empty message, a *nudge*, after this long.
/// Soft-iWARP can leave a connection's first message unread until a second one arrives.
pub const NUDGE: Duration = Duration::from_millis(250);
/// The wait after a first failure to connect. It doubles with each further one.
pub const FIRST_RETRY: Duration = Duration::from_millis(100);
pub const LAST_RETRY: Duration = Duration::from_secs(4);
/// How long a call runs alone before another path is tried beside it.
pub const HEAD_START: Duration = Duration::from_millis(500);
/// A connection that lasted this long is retried at once when it ends.
pub const SETTLED: Duration = Duration::from_secs(2);
/// How long packets wait for a listed peer that is new or has just lost its connections.
pub const GRACE: Duration = Duration::from_secs(3);
/// How long packets wait for a peer that has said goodbye or left, and so may be restarting.
pub const RESTART: Duration = Duration::from_secs(10);
/// A member is unreachable once calls to it have made no progress for this long.
pub const WAKE: Duration = Duration::from_secs(7);
/// The longest wait for a member, whatever progress its calls make.
pub const MAX_WAKE: Duration = Duration::from_secs(30);
/// How long a connection whose terms no longer hold stays in use while its replacement is made.
pub const RENEWAL: Duration = Duration::from_secs(2);
/// The age at which an encrypted connection is replaced, for the sake of a new key agreement.
pub const REKEY: Duration = Duration::from_secs(4 * 3600);
/// The longest wait for the answer to a goodbye.
pub const PARTING: Duration = Duration::from_secs(2);
/// The same for a node that stops, so that a frozen peer does not hold up a restart.
pub const LAST_PARTING: Duration = Duration::from_millis(200);
/// The longest that flows which move to a new connection wait for their earlier packets to arrive.
/// A working connection that is replaced stays open this long.
pub const HANDOVER: Duration = Duration::from_secs(2);
/// How long the device may take to give back the work of a closed connection. Cards do so at once,
/// but Soft-RoCE and Soft-iWARP may never.
pub const FLUSH: Duration = Duration::from_millis(250);
/// How often an idle connection measures its round trip.
pub const PROBE: Duration = Duration::from_secs(10);
/// The `idle-timeout` of connections that were made only for `rctun ping`.
pub const PINGED: Duration = Duration::from_secs(2);
/// How often a window may shrink.
pub const WINDOW_REVIEW: Duration = Duration::from_secs(1);
/// The shortest keepalive interval that a peer can ask for.
pub const MIN_KEEPALIVE: Duration = Duration::from_millis(100);

/// How long this node lets a connection be silent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Timeouts {
    pub stall: Duration,
    pub dead: Duration,
}

impl Timeouts {
    /// None if keepalives are off, since a healthy peer is then silent too.
    pub fn of(tuning: &Tuning) -> Option<Self> {
        tuning.keepalive.then_some(Self { stall: tuning.stall_timeout, dead: tuning.dead_timeout })
    }

    /// The keepalive interval to ask for. One keepalive can be late by a whole interval.
    pub fn keepalive(&self) -> Duration {
        self.stall * 2 / 5
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Health {
    Alive,
    Stalled,
    Dead,
}

/// When a connection last sent a message, and last received one.
#[derive(Debug)]
pub struct Timers {
    timeouts: Option<Timeouts>,
    /// What the peer asked for.
    keepalive: Option<Duration>,
    heard: Instant,
    sent: Instant,
}

impl Timers {
    pub fn new(timeouts: Option<Timeouts>, keepalive: Option<Duration>, now: Instant) -> Self {
        Self { timeouts, keepalive, heard: now, sent: now }
    }

    pub fn message_received(&mut self, now: Instant) {
        self.heard = now;
    }

    pub fn message_sent(&mut self, now: Instant) {
        self.sent = now;
    }

    pub fn silence(&self, now: Instant) -> Duration {
        now - self.heard
    }

    pub fn health(&self, now: Instant) -> Health {
        match self.timeouts {
            Some(timeouts) if self.silence(now) >= timeouts.dead => Health::Dead,
            Some(timeouts) if self.silence(now) >= timeouts.stall => Health::Stalled,
            _ => Health::Alive,
        }
    }

    /// Whether to send a keepalive. It may go early, so that one wake-up serves many connections.
    pub fn keepalive_is_due(&self, now: Instant) -> bool {
        self.keepalive.is_some_and(|interval| now - self.sent >= interval / 2)
    }

    /// When to look again, given that a keepalive that is due now is being sent.
    pub fn deadline(&self, now: Instant) -> Option<Instant> {
        let sent = if self.keepalive_is_due(now) { now } else { self.sent };
        let silent = self.timeouts.map(|timeouts| match self.health(now) {
            Health::Alive => self.heard + timeouts.stall,
            _ => self.heard + timeouts.dead,
        });
        self.keepalive.map(|interval| sent + interval).into_iter().chain(silent).min()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TIMEOUTS: Timeouts =
        Timeouts { stall: Duration::from_secs(2), dead: Duration::from_secs(30) };

    #[test]
    fn silence_stalls_then_kills_and_a_message_revives() {
        let start = Instant::now();
        let mut timers = Timers::new(Some(TIMEOUTS), None, start);
        let stall = timers.deadline(start).unwrap();
        assert_eq!((stall - start, timers.health(stall)), (TIMEOUTS.stall, Health::Stalled));
        let dead = timers.deadline(stall).unwrap();
        assert_eq!((dead - start, timers.health(dead)), (TIMEOUTS.dead, Health::Dead));
        timers.message_received(dead);
        assert_eq!(timers.health(dead), Health::Alive);
    }

    #[test]
    fn traffic_puts_the_keepalive_off() {
        let start = Instant::now();
        let mut timers = Timers::new(None, Some(TIMEOUTS.keepalive()), start);
        let due = timers.deadline(start).unwrap();
        assert!(timers.keepalive_is_due(due));
        timers.message_sent(due);
        assert!(!timers.keepalive_is_due(due));
    }

    #[test]
    fn without_keepalives_nothing_expires() {
        let start = Instant::now();
        let timers = Timers::new(None, None, start);
        assert_eq!(timers.deadline(start), None);
        assert_eq!(timers.health(start + TIMEOUTS.dead), Health::Alive);
    }
}
