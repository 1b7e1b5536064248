//! The host names of endpoints and seeds: their addresses, and when to look them up.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::io;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use crate::routing::PeerId;

/// The most look-ups under way. Each has a thread, and a slow one may keep it for minutes.
const MAX_RUNNING: usize = 512;
/// A name whose last look-up failed starts only while fewer than this many are under way.
const MAX_RUNNING_FOR_FAILED: usize = 64;
/// The pause after an answer, for a name that calls ask for. It doubles with each further answer.
const MIN_PAUSE: Duration = Duration::from_millis(250);
const MAX_PAUSE: Duration = Duration::from_secs(16);
/// The pause for a seed's name, after a look-up that failed and after one that did not.
const SEED_RETRY: Duration = Duration::from_secs(2);
const SEED_REFRESH: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct Name {
    /// Sorted, since name servers rotate their answers. A failure keeps the old ones.
    pub addresses: Vec<IpAddr>,
    /// The addresses that the daemon before this one knew. They serve if the first look-up fails.
    pub inherited: Vec<IpAddr>,
    /// Why the last look-up failed.
    pub error: Option<String>,
    /// The peers that get the next answer.
    peers: BTreeSet<PeerId>,
    /// Whether a look-up is queued or under way.
    is_pending: bool,
    /// The time of the last answer, and the pause after that.
    answered: Option<(Instant, Duration)>,
}

impl Name {
    pub fn is_answered(&self) -> bool {
        self.error.is_some() || !self.addresses.is_empty()
    }
}

#[derive(Default)]
pub(super) struct Names {
    names: HashMap<String, Name>,
    queue: VecDeque<String>,
    failed_queue: VecDeque<String>,
    running: usize,
}

impl Names {
    pub fn get(&self, name: &str) -> Option<&Name> {
        self.names.get(name)
    }

    pub fn entry(&mut self, name: &str) -> &mut Name {
        self.names.entry(name.into()).or_default()
    }

    /// Asks for a name that a peer is being called at. A first try shortens the pause to the least.
    pub fn request_for_call(&mut self, name: &str, peer: PeerId, is_first_try: bool, now: Instant) {
        let entry = self.entry(name);
        entry.peers.insert(peer);
        entry.answered.take_if(|(when, _)| is_first_try && now >= *when + MIN_PAUSE);
        let pause = entry.answered.map_or(Duration::ZERO, |(_, pause)| pause);
        self.request(name, pause, now);
    }

    pub fn request_for_seed(&mut self, name: &str, now: Instant) {
        let pause = if self.entry(name).error.is_some() { SEED_RETRY } else { SEED_REFRESH };
        self.request(name, pause, now);
    }

    /// Queues a look-up, unless one is pending or was answered within `pause`.
    fn request(&mut self, name: &str, pause: Duration, now: Instant) {
        let entry = self.entry(name);
        let is_due = entry.answered.is_none_or(|(when, _)| now >= when + pause);
        if is_due && !std::mem::replace(&mut entry.is_pending, true) {
            let has_failed = entry.error.is_some();
            let queue = if has_failed { &mut self.failed_queue } else { &mut self.queue };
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

    /// Notes the end of a look-up. Returns the peers that wanted it, and whether the addresses changed.
    pub fn answered(
        &mut self,
        name: &str,
        answer: io::Result<Vec<IpAddr>>,
        now: Instant,
    ) -> (BTreeSet<PeerId>, bool) {
        let Some(entry) = self.names.get_mut(name).filter(|entry| entry.is_pending) else {
            return Default::default();
        };
        self.running -= 1;
        let pause = entry.answered.map_or(MIN_PAUSE, |(_, pause)| (2 * pause).min(MAX_PAUSE));
        entry.is_pending = false;
        entry.answered = Some((now, pause));
        entry.error = answer.as_ref().err().map(ToString::to_string);
        let mut addresses = answer.unwrap_or_else(|_| entry.inherited.clone());
        entry.inherited.clear();
        addresses.sort_unstable();
        let has_changed = !addresses.is_empty() && addresses != entry.addresses;
        if has_changed {
            entry.addresses = addresses;
        }
        (std::mem::take(&mut entry.peers), has_changed)
    }

    /// Forgets the names that are not `wanted`.
    pub fn retain(&mut self, wanted: &BTreeSet<&str>) {
        self.names.retain(|name, entry| entry.is_pending || wanted.contains(name.as_str()));
    }
}
