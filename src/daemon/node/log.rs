//! Limits on logging. The latest error is always kept for `status`, but repeats are not logged.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use log::Level;

use super::peer::Peer;
use crate::daemon::status::Reasons;
use crate::link::refusal::Refusal;

/// The most addresses or members that get a warning each, for one kind of mistake.
pub(super) const MAX_NAMED: usize = 8;
/// The same words about the same peer are not logged again within this time.
const REPEAT_AFTER: Duration = Duration::from_secs(600);
/// The most lines about one peer's errors within that time, and the same about its state.
const REMEMBERED: usize = 16;
/// Anyone can call, so the errors of strangers are logged no more often than this, whatever they say.
const STRANGER_INTERVAL: Duration = Duration::from_secs(60);
/// Over all peers, errors are logged for this many reasons in an interval, with this many lines each.
const SUMMARY_INTERVAL: Duration = Duration::from_secs(60);
const MAX_REASONS: usize = 32;
const LINES_PER_REASON: usize = 8;

/// One peer's errors and changes of state.
#[derive(Default)]
pub(super) struct PeerLog {
    pub last: Option<(String, Instant)>,
    logged: VecDeque<(String, Instant)>,
    changes: VecDeque<Instant>,
}

impl PeerLog {
    /// Keeps an error, and returns whether it is one to log.
    fn record(&mut self, error: String, now: Instant) -> bool {
        self.logged.retain(|(_, when)| now - *when < REPEAT_AFTER);
        let is_new =
            self.logged.len() < REMEMBERED && self.logged.iter().all(|(text, _)| *text != error);
        self.logged.extend(is_new.then(|| (error.clone(), now)));
        self.last = Some((error, now));
        is_new
    }

    /// Logs a change of state, unless the peer is flapping.
    pub fn announce(&mut self, level: Level, peer: &str, change: &str, now: Instant) {
        self.changes.retain(|when| now - *when < REPEAT_AFTER);
        let room = REMEMBERED - self.changes.len();
        if room > 0 {
            let last = if room == 1 {
                "; it keeps changing, so the log leaves it out for a while: see `rctun status`"
            } else {
                ""
            };
            log::log!(level, "peer {peer}{change}{last}");
            self.changes.push_back(now);
        }
    }
}

/// The errors of all peers. When many have the same reason, one line stands for most of them.
#[derive(Default)]
pub(super) struct ErrorLog {
    interval_ends: Option<Instant>,
    /// The errors of this interval, by reason.
    counts: BTreeMap<String, usize>,
    /// When an error of no peer's was last logged.
    stranger_logged: Option<Instant>,
}

impl ErrorLog {
    /// Notes an error of a peer's, or of a caller that need not be the peer that it claims to be.
    pub fn record(&mut self, peer: Option<&mut Peer>, place: &str, reason: &str, now: Instant) {
        let Some(peer) = peer else {
            if self.stranger_logged.is_none_or(|when| now - when >= STRANGER_INTERVAL) {
                log::warn!("{place}: {reason}");
                self.stranger_logged = Some(now);
            }
            return;
        };
        if !peer.log.record(format!("{place}: {reason}"), now) {
            return;
        }
        self.interval_ends.get_or_insert(now + SUMMARY_INTERVAL);
        let has_room = self.counts.len() < MAX_REASONS || self.counts.contains_key(reason);
        let count =
            self.counts.entry(if has_room { reason } else { "other reasons" }.into()).or_default();
        *count += 1;
        if *count <= LINES_PER_REASON {
            log::warn!("peer {}: {place}: {reason}", peer.entry.name);
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.interval_ends
    }

    /// At the end of an interval, logs how many errors were left out.
    pub fn summarise(&mut self, now: Instant) {
        if self.interval_ends.take_if(|end| now >= *end).is_some() {
            for (reason, count) in std::mem::take(&mut self.counts) {
                if let more @ 1.. = count.saturating_sub(LINES_PER_REASON) {
                    log::warn!(
                        "{more} more errors in the last minute, see `rctun status`: {reason}"
                    );
                }
            }
        }
    }
}

/// Refused handshakes, ours and theirs.
#[derive(Default)]
pub(super) struct Refusals {
    counts: Reasons,
    pub last: Option<String>,
}

impl Refusals {
    pub fn count(&mut self, refusal: Refusal, text: String) {
        if let Some(name) = refusal.name() {
            *self.counts.entry(name.into()).or_default() += 1;
            self.last = Some(text);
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
        let (mut log, now) = (PeerLog::default(), Instant::now());
        (0..100).for_each(|_| log.announce(Level::Info, "b", " is up", now));
        assert_eq!(log.changes.len(), REMEMBERED);
        log.announce(Level::Info, "b", " is up", now + REPEAT_AFTER);
        assert_eq!(log.changes, [now + REPEAT_AFTER]);
    }

    #[test]
    fn repeats_and_floods_are_kept_but_not_logged() {
        let (mut log, now) = (PeerLog::default(), Instant::now());
        (0..100).for_each(|n| _ = log.record(format!("error {}", n % 2), now));
        assert_eq!(log.logged.len(), 2);
        (0..100).for_each(|n| _ = log.record(format!("error {n}"), now));
        assert_eq!((log.logged.len(), &*log.last.clone().unwrap().0), (REMEMBERED, "error 99"));
        log.record("error 0".into(), now + REPEAT_AFTER);
        assert_eq!(log.logged.len(), 1);
    }
}
