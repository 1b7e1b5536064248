//! The record of broken rules, and the watch on posted buffers.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use super::lock;
use rctun::buffer::{CAPACITY, Region, Sge};

/// A rule of verbs that some card punishes, though others may let it pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule {
    MissingReceive,
    /// A message was longer than the receive that it met.
    MessageTooLong,
    SendQueueFull,
    ReceiveQueueFull,
    /// More work was outstanding than the completion queue holds.
    CompletionOverrun,
    ZeroLengthEntry,
    /// A list, a chain, a queue, inline or private data was too long, or an operation is missing.
    BeyondDevice,
    /// An entry lay outside what its key covers.
    BadKey,
    BadRemoteWrite,
    TouchedWhilePosted,
    PostedTwice,
    /// On iWARP a long send was unsignalled, so nothing would say when its buffer is free.
    LongSendUnsignalled,
    /// A send came before the acceptance, or the accepting side sent first.
    SentTooEarly,
    /// An id was closed, memory deregistered or a device forgotten while still in use.
    DestroyedTooEarly,
    /// A call did not fit the state of its connection, or mixed the objects of two devices.
    WrongCall,
}

/// A broken rule, and where it was broken.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Violation {
    pub rule: Rule,
    pub detail: String,
}

/// What posted receives are filled with. It also spoils data that is read after a repost.
static POISON: [u8; 4096] = [0xa5; 4096];

/// A posted buffer: a receive's entries, or a send's entry with a copy of its watched bytes.
pub(super) enum Claim {
    Receive(Vec<Sge>),
    Send { entry: Sge, serial: u64, bytes: Vec<u8> },
}

#[derive(Default)]
struct Posted {
    /// By address. They never overlap.
    receives: BTreeMap<u64, Sge>,
    /// By address and serial number, since a broadcast posts one buffer many times.
    sends: BTreeMap<(u64, u64), Sge>,
    serial: u64,
    /// Deregistered while posted, and kept mapped so that the test fails without a crash.
    orphans: Vec<Arc<Region>>,
}

impl Posted {
    fn receiving(&self, entry: &Sge) -> bool {
        let before = self.receives.range(..end(entry)).next_back();
        before.is_some_and(|(_, other)| end(other) > entry.addr)
    }

    fn sending(&self, entry: &Sge) -> bool {
        let near = (entry.addr.saturating_sub(CAPACITY as u64), 0)..(end(entry), 0);
        self.sends.range(near).any(|(_, other)| end(other) > entry.addr)
    }
}

pub(super) struct Audit {
    /// See [`Options::watch`](super::Options::watch).
    watch: usize,
    violations: Mutex<Vec<Violation>>,
    posted: Mutex<Posted>,
}

impl Audit {
    pub fn new(watch: usize) -> Self {
        Self { watch, violations: Mutex::default(), posted: Mutex::default() }
    }

    /// Whether the checks that take locks and allocate are on.
    pub fn thorough(&self) -> bool {
        self.watch > 0
    }

    #[cold]
    pub fn report(&self, rule: Rule, detail: String) {
        lock(&self.violations).push(Violation { rule, detail });
    }

    pub fn take_violations(&self) -> Vec<Violation> {
        std::mem::take(&mut lock(&self.violations))
    }

    /// Claims and poisons a receive, unless some of it is posted already.
    ///
    /// # Safety
    /// The entries must be writable, and stay mapped until the claim is released.
    pub unsafe fn claim_receive(&self, entries: &[Sge]) -> Result<Claim, Rule> {
        let mut runs: Vec<Sge> = Vec::new();
        for entry in entries {
            match runs.last_mut() {
                Some(run) if end(run) == entry.addr => run.length += entry.length,
                _ => runs.push(*entry),
            }
        }
        let mut posted = lock(&self.posted);
        for (claimed, run) in runs.iter().enumerate() {
            if posted.receiving(run) || posted.sending(run) {
                for run in &runs[..claimed] {
                    posted.receives.remove(&run.addr);
                }
                return Err(Rule::PostedTwice);
            }
            posted.receives.insert(run.addr, *run);
        }
        for (start, len) in prefix(entries, self.watch) {
            // SAFETY: the caller vouches for the entry.
            unsafe { start.write_bytes(POISON[0], len) };
        }
        Ok(Claim::Receive(runs))
    }

    /// Checks that a receive still holds its poison.
    ///
    /// # Safety
    /// The entries must be those of a claimed receive.
    pub unsafe fn check_receive(&self, entries: &[Sge]) {
        for (start, len) in prefix(entries, self.watch) {
            // SAFETY: claimed memory is mapped, and belongs to the device.
            let bytes = unsafe { std::slice::from_raw_parts(start, len) };
            if bytes.chunks(POISON.len()).any(|chunk| chunk != &POISON[..chunk.len()]) {
                return self.report(Rule::TouchedWhilePosted, format!("a receive at {start:?}"));
            }
        }
    }

    /// Claims a send, unless some of it is posted as a receive.
    ///
    /// # Safety
    /// The entry must be readable, and stay mapped until the claim is released.
    pub unsafe fn claim_send(&self, entry: Sge) -> Result<Claim, Rule> {
        let mut posted = lock(&self.posted);
        if posted.receiving(&entry) {
            return Err(Rule::PostedTwice);
        }
        posted.serial += 1;
        let serial = posted.serial;
        posted.sends.insert((entry.addr, serial), entry);
        let len = self.watch.min(entry.length as usize);
        // SAFETY: the caller vouches for the entry.
        let bytes = unsafe { std::slice::from_raw_parts(entry.as_ptr(), len) }.to_vec();
        Ok(Claim::Send { entry, serial, bytes })
    }

    /// Gives a buffer back to its owner.
    pub fn release(&self, claim: Claim) {
        let mut posted = lock(&self.posted);
        match claim {
            Claim::Receive(runs) => {
                for run in runs {
                    posted.receives.remove(&run.addr);
                }
            }
            Claim::Send { entry, serial, bytes } => {
                posted.sends.remove(&(entry.addr, serial));
                // SAFETY: the memory stays mapped until its claim is released.
                if unsafe { std::slice::from_raw_parts(entry.as_ptr(), bytes.len()) } != bytes {
                    self.report(Rule::TouchedWhilePosted, format!("a send of {entry:?}"));
                }
            }
        }
    }

    /// Checks that nothing is posted under a key that is going away.
    pub fn deregister(&self, region: &Arc<Region>, lkey: u32) {
        let mut posted = lock(&self.posted);
        let (start, end) = (region.addr(), region.addr() + region.size() as u64);
        let receives = posted.receives.range(start..end).map(|(_, entry)| entry);
        let sends = posted.sends.range((start, 0)..(end, 0)).map(|(_, entry)| entry);
        if receives.chain(sends).any(|entry| entry.lkey == lkey) {
            posted.orphans.push(region.clone());
            self.report(Rule::DestroyedTooEarly, format!("key {lkey} was dropped while posted"));
        }
    }
}

fn end(entry: &Sge) -> u64 {
    entry.addr + u64::from(entry.length)
}

/// The pieces of a scatter list that hold its first `len` bytes.
pub(super) fn prefix(entries: &[Sge], mut len: usize) -> impl Iterator<Item = (*mut u8, usize)> {
    entries.iter().map_while(move |entry| {
        let part = len.min(entry.length as usize);
        len -= part;
        (part > 0).then(|| (entry.as_ptr(), part))
    })
}
