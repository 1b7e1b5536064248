//! Copying entries from a node whose roster differs, for what gossip has missed or cannot carry.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use super::Gossip;
use super::auth::MAX_BODY;
use super::limits::{FIRST_PULL, LAST_PULL, PAGE};
use super::wire::{BUCKETS, Body, EMPTY_ENTRIES};

/// The pace of this node's pulls.
pub struct Pulls {
    /// The run that was last pulled from, and the start of the page that it was asked for.
    last: Option<(u64, u64)>,
    sent: Instant,
    pause: Duration,
}

impl Pulls {
    pub fn new(now: Instant) -> Self {
        Self { last: None, sent: now, pause: Duration::ZERO }
    }
}

impl Gossip {
    /// Pulls from a node whose digest is not ours, unless the last pull is too recent.
    pub(super) fn pull(&mut self, run: u64, from: SocketAddr) {
        if self.now >= self.pulls.sent + self.pulls.pause {
            self.pulls.pause = (self.pulls.pause * 2).clamp(FIRST_PULL, LAST_PULL);
            self.ask_for_page(run, from, 0);
        }
    }

    /// Follows up entries that have come from `run`.
    pub(super) fn pulled(&mut self, run: u64, from: SocketAddr, next: u64, had_news: bool) {
        if had_news {
            self.pulls.pause = self.pulls.pause.min(FIRST_PULL);
        }
        if self.pulls.last.is_some_and(|(last, start)| last == run && next > start) {
            self.ask_for_page(run, from, next);
        }
    }

    fn ask_for_page(&mut self, run: u64, from: SocketAddr, start: u64) {
        self.pulls.last = Some((run, start));
        self.pulls.sent = self.now;
        self.send(from, run, &Body::Pull { start, digests: self.roster.digests() }.encode());
    }

    /// The bodies that answer a pull.
    pub(super) fn page(&self, start: u64, theirs: &[u32; BUCKETS]) -> Vec<Vec<u8>> {
        let mut differing = self.roster.differing(start, theirs).peekable();
        let mut bodies = Vec::new();
        while differing.peek().is_some() && bodies.len() < PAGE {
            let mut entries = Vec::new();
            let mut room = MAX_BODY - EMPTY_ENTRIES;
            while let Some(entry) = differing.next_if(|entry| entry.size() <= room) {
                room -= entry.size();
                entries.push(entry);
            }
            let cut_off = differing.peek().filter(|_| bodies.len() + 1 == PAGE);
            let next = cut_off.map_or(0, |entry| entry.id.run);
            bodies.push(Body::Entries { next, entries }.encode());
        }
        bodies
    }
}
