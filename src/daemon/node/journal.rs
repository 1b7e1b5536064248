//! What goes wrong is always kept for `status`, but logged only while it is news.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use log::Level;

use crate::daemon::status::Reasons;
use crate::link::refusal::Refusal;

/// The same words about the same peer are not logged again within this time.
const REPEAT_AFTER: Duration = Duration::from_secs(600);
/// The most lines about one peer's errors within that time, and the same about its state.
const REMEMBERED: usize = 16;
/// Anyone can cause a refusal, so they are logged no more often than this, whatever they say.
const REFUSAL_INTERVAL: Duration = Duration::from_secs(60);

/// One peer's errors and changes of state.
#[derive(Default)]
pub(super) struct Journal {
    pub last: Option<(String, Instant)>,
    logged: VecDeque<(String, Instant)>,
    changes: VecDeque<Instant>,
}

impl Journal {
    pub fn record(&mut self, peer: &str, error: String, now: Instant) {
        self.logged.retain(|(_, when)| now - *when < REPEAT_AFTER);
        if self.logged.len() < REMEMBERED && self.logged.iter().all(|(text, _)| *text != error) {
            log::warn!("peer {peer}: {error}");
            self.logged.push_back((error.clone(), now));
        }
        self.last = Some((error, now));
    }

    /// Logs a change of state, unless the peer is flapping.
    pub fn announce(&mut self, level: Level, peer: &str, change: &str, now: Instant) {
        self.changes.retain(|when| now - *when < REPEAT_AFTER);
        let room = REMEMBERED - self.changes.len();
        if room > 0 {
            let last = if room == 1 {
                "; it keeps changing, so see `rctun status` for a while"
            } else {
                ""
            };
            log::log!(level, "peer {peer}{change}{last}");
            self.changes.push_back(now);
        }
    }
}

/// Refused handshakes, ours and theirs.
#[derive(Default)]
pub(super) struct Refusals {
    counts: Reasons,
    pub last: Option<String>,
    logged: Option<Instant>,
}

impl Refusals {
    pub fn count(&mut self, refusal: Refusal, text: &str) {
        if let Some(name) = refusal.name() {
            *self.counts.entry(name.into()).or_default() += 1;
            self.last = Some(text.into());
        }
    }

    /// Logs a refusal that no peer's journal has.
    pub fn log(&mut self, text: &str, now: Instant) {
        if self.logged.is_none_or(|when| now - when >= REFUSAL_INTERVAL) {
            log::warn!("{text}");
            self.logged = Some(now);
        }
    }

    pub fn counts(&self) -> Reasons {
        let count = |name: &str| self.counts.get(name).copied().unwrap_or(0);
        Refusal::COUNTED.into_iter().map(|name| (name.into(), count(name))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flapping_peer_falls_silent_for_a_while() {
        let (mut journal, now) = (Journal::default(), Instant::now());
        (0..100).for_each(|_| journal.announce(Level::Info, "b", " is up", now));
        assert_eq!(journal.changes.len(), REMEMBERED);
        journal.announce(Level::Info, "b", " is up", now + REPEAT_AFTER);
        assert_eq!(journal.changes, [now + REPEAT_AFTER]);
    }

    #[test]
    fn repeats_and_floods_are_kept_but_not_logged() {
        let (mut journal, now) = (Journal::default(), Instant::now());
        (0..100).for_each(|n| journal.record("b", format!("error {}", n % 2), now));
        assert_eq!(journal.logged.len(), 2);
        (0..100).for_each(|n| journal.record("b", format!("error {n}"), now));
        assert_eq!(
            (journal.logged.len(), &*journal.last.clone().unwrap().0),
            (REMEMBERED, "error 99")
        );
        journal.record("b", "error 0".into(), now + REPEAT_AFTER);
        assert_eq!(journal.logged.len(), 1);
    }
}
