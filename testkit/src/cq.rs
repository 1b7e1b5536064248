//! A completion queue: any thread adds to it, and one lane takes from it.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};

use super::bell::Bell;
use super::lock;
use rctun::fabric::Completion;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Side {
    Send,
    Receive,
}

pub(super) struct Entry {
    pub completion: Completion,
    /// The index that the pair was adopted under, and its serial number.
    pub pair: (usize, u32),
    pub side: Side,
    /// The work requests that polling this frees: its own, and the unsignalled ones before it.
    pub frees: usize,
}

pub(super) struct Cq {
    pub capacity: usize,
    /// Work that is posted and not yet freed, and the completions that destroyed pairs left.
    pub outstanding: AtomicUsize,
    /// The live pairs that report here.
    pub pairs: AtomicUsize,
    pub bell: Bell,
    entries: Mutex<VecDeque<Entry>>,
    /// Spares an empty poll the lock. A lane that arms and then finds this false is sure to be
    /// notified, because both sides use sequentially consistent accesses in opposite orders.
    filled: AtomicBool,
    armed: AtomicBool,
}

impl Cq {
    pub fn new(capacity: usize, reserve: bool) -> Self {
        let entries = Mutex::new(VecDeque::with_capacity(if reserve { capacity } else { 0 }));
        let (outstanding, pairs, bell, filled, armed) = Default::default();
        Self { capacity, outstanding, pairs, bell, entries, filled, armed }
    }

    pub fn push(&self, entry: Entry) {
        let mut entries = lock(&self.entries);
        entries.push_back(entry);
        self.filled.store(true, SeqCst);
        drop(entries);
        if self.armed.load(SeqCst) && self.armed.swap(false, SeqCst) {
            self.bell.set(true);
        }
    }

    pub fn arm(&self) {
        self.armed.store(true, SeqCst);
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        !self.filled.load(SeqCst)
    }

    pub fn take(&self, max: usize, mut each: impl FnMut(Entry)) {
        let mut entries = lock(&self.entries);
        let count = max.min(entries.len());
        let mut freed = 0;
        for entry in entries.drain(..count) {
            freed += entry.frees;
            each(entry);
        }
        self.filled.store(!entries.is_empty(), SeqCst);
        self.outstanding.fetch_sub(freed, Relaxed);
    }

    /// Writes off the `unfinished` work of a destroyed pair. Its completions stay, one slot each.
    pub fn write_off(&self, serial: u32, mut unfinished: usize) {
        for entry in lock(&self.entries).iter_mut().filter(|entry| entry.pair.1 == serial) {
            unfinished += std::mem::replace(&mut entry.frees, 1) - 1;
        }
        self.outstanding.fetch_sub(unfinished, Relaxed);
        self.pairs.fetch_sub(1, Relaxed);
    }
}
