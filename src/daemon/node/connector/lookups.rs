//! Which host names to look up, and when. A call asks for a look-up, so these are paced with calls.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::time::{Duration, Instant};

use crate::routing::PeerId;

/// The most look-ups under way. Each has a thread, and a slow one may keep it for minutes.
const MAX_RUNNING: usize = 512;
/// A name whose last look-up failed starts only while fewer than this many are under way.
const MAX_RUNNING_FOR_FAILED: usize = 64;
/// The pause after an answer. It doubles with each further one.
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(16);

#[derive(Default)]
struct Name {
    /// Who gets the next answer.
    peers: BTreeSet<PeerId>,
    /// Whether it is queued or under way.
    is_pending: bool,
    has_failed: bool,
    /// When it was last answered, and the pause after that.
    answered: Option<(Instant, Duration)>,
}

#[derive(Default)]
pub struct Lookups {
    names: HashMap<String, Name>,
    queue: VecDeque<String>,
    failed_queue: VecDeque<String>,
    running: usize,
}

impl Lookups {
    /// Asks for `name`, unless it is pausing. A first try shortens the pause to the least.
    pub fn request(&mut self, name: &str, peer: PeerId, is_first_try: bool, now: Instant) {
        let entry = self.names.entry(name.into()).or_default();
        entry.peers.insert(peer);
        entry.answered.take_if(|(when, _)| is_first_try && now >= *when + FIRST_PAUSE);
        let is_due = entry.answered.is_none_or(|(when, pause)| now >= when + pause);
        if is_due && !std::mem::replace(&mut entry.is_pending, true) {
            let queue = if entry.has_failed { &mut self.failed_queue } else { &mut self.queue };
            queue.push_back(name.into());
        }
    }

    pub fn start_next(&mut self) -> Option<String> {
        let name = self.queue.pop_front_if(|_| self.running < MAX_RUNNING);
        let name = name.or_else(|| {
            self.failed_queue.pop_front_if(|_| self.running < MAX_RUNNING_FOR_FAILED)
        })?;
        self.running += 1;
        Some(name)
    }

    /// Notes the end of a look-up, and returns the peers that wanted it.
    pub fn answered(&mut self, name: &str, has_failed: bool, now: Instant) -> BTreeSet<PeerId> {
        let Some(entry) = self.names.get_mut(name).filter(|entry| entry.is_pending) else {
            return BTreeSet::new();
        };
        self.running -= 1;
        let pause = entry.answered.map_or(FIRST_PAUSE, |(_, pause)| (2 * pause).min(LONGEST_PAUSE));
        (entry.is_pending, entry.has_failed, entry.answered) =
            (false, has_failed, Some((now, pause)));
        std::mem::take(&mut entry.peers)
    }

    /// Drops what is known of a name that may no longer be in the config.
    pub fn forget(&mut self, name: &str) {
        if self.names.get(name).is_some_and(|entry| !entry.is_pending) {
            self.names.remove(name);
        }
    }
}
