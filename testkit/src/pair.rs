//! The device's side of a queue pair: it moves messages, completes work, and fails.
//!
//! Locks nest in one order: a pair's `sends`, its peer's `landing`, the peer's `receives`, a
//! completion queue. A lane that posts receives or polls never waits for a copy.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, Weak};

use arrayvec::ArrayVec;

use super::audit::prefix;
use super::card::Card;
use super::cq::{Cq, Entry, Side};
use super::wire::Move;
use super::{Fault, Rule, lock};
use rctun::buffer::Sge;
use rctun::fabric::{Access, Capacity, Cause, Completion, ReceiveRequest, SendOp, SendRequest};

const FLUSHED: &str = "work request flushed";

/// Room for the longest scatter list of any profile.
type List = ArrayVec<Sge, 96>;

struct Send {
    request: SendRequest,
    /// The bytes of an inline send that outlived its post.
    copy: Option<Box<[u8]>>,
}

#[derive(Default)]
struct Sends {
    peer: Weak<Pair>,
    queue: VecDeque<Send>,
    /// How many sends at the front have reached the peer.
    arrived: usize,
    /// Unsignalled sends that are done, but keep their slots until a later one is polled.
    unreported: usize,
    failed: bool,
}

#[derive(Default)]
struct Receives {
    /// Each receive's id, and how many of `entries` are its own.
    queue: VecDeque<(u64, usize)>,
    entries: VecDeque<Sge>,
    failed: bool,
}

impl Receives {
    fn pop(&mut self, list: &mut List) -> Option<u64> {
        let (wr_id, len) = self.queue.pop_front()?;
        list.clear();
        list.extend(self.entries.drain(..len));
        Some(wr_id)
    }
}

pub(super) struct Pair {
    pub serial: u32,
    pub card: Arc<Card>,
    pub cq: Arc<Cq>,
    /// The index that its lane knows it by.
    pub index: AtomicUsize,
    /// Set on the connecting side by the acceptance, and on the other by the first message. Only
    /// iWARP demands the latter, but code that is right everywhere has to obey it everywhere.
    pub may_send: AtomicBool,
    cut: AtomicBool,
    /// Whether its work is flushed when it fails. Nothing may wait for that.
    flushes: bool,
    sends: Mutex<Sends>,
    /// Held while a message is copied in, so that failing or destroying the pair waits for it.
    /// It holds whether the pair has stopped taking messages.
    landing: Mutex<bool>,
    receives: Mutex<Receives>,
}

impl Pair {
    pub fn new(card: Arc<Card>, cq: Arc<Cq>, capacity: Capacity) -> Self {
        let (mut sends, mut receives) = (Sends::default(), Receives::default());
        if !card.wire.audit.thorough() {
            sends.queue.reserve(capacity.sends);
            receives.queue.reserve(capacity.receives);
            receives.entries.reserve(capacity.receives * capacity.receive_entries);
        }
        cq.pairs.fetch_add(1, Relaxed);
        Self {
            serial: card.wire.serial(),
            flushes: card.wire.random_below(2) == 0 || card.profile.completions_point_to_pair,
            card,
            cq,
            index: AtomicUsize::new(0),
            may_send: AtomicBool::new(false),
            cut: AtomicBool::new(false),
            sends: Mutex::new(sends),
            landing: Mutex::new(false),
            receives: Mutex::new(receives),
        }
    }

    pub fn join(&self, peer: Weak<Pair>) {
        lock(&self.sends).peer = peer;
    }

    /// Holds back sends and acknowledgements, or lets them go on.
    pub fn set_cut(self: &Arc<Self>, cut: bool) {
        if self.cut.swap(cut, Relaxed) && !cut {
            let sends = lock(&self.sends);
            let (arrived, waiting) = (sends.arrived, sends.queue.len() - sends.arrived);
            drop(sends);
            for _ in 0..arrived {
                self.card.wire.schedule(Move::Acknowledge(Arc::downgrade(self)));
            }
            for _ in 0..waiting {
                self.card.wire.schedule(Move::Transmit(Arc::downgrade(self)));
            }
        }
    }

    /// # Safety
    /// As for [`Queues::post_receive`](rctun::fabric::Queues::post_receive).
    pub unsafe fn post_receives(&self, requests: &[ReceiveRequest]) {
        let mut receives = lock(&self.receives);
        for request in requests {
            receives.queue.push_back((request.wr_id, request.entries.len()));
            receives.entries.extend(request.entries);
        }
        self.flush_receives(&mut receives);
    }

    /// # Safety
    /// As for [`Queues::post_send`](rctun::fabric::Queues::post_send).
    pub unsafe fn post_sends(self: &Arc<Self>, requests: &[SendRequest]) {
        let mut sends = lock(&self.sends);
        sends.queue.extend(requests.iter().map(|&request| Send { request, copy: None }));
        let was_sound = !sends.failed;
        if self.card.wire.stepped {
            for _ in requests {
                self.card.wire.schedule(Move::Transmit(Arc::downgrade(self)));
            }
        } else {
            while self.send_next(&mut sends) {}
        }
        self.flush_sends(&mut sends);
        for send in sends.queue.iter_mut().rev().take(requests.len()) {
            if send.request.inline && !self.card.profile.ignores_inline {
                // SAFETY: an inline send is readable until its post returns.
                send.copy = Some(unsafe { bytes(&send.request.data) }.into());
            }
        }
        if was_sound && sends.failed {
            drop(sends);
            self.fail();
        }
    }

    /// Makes one [`Move::Transmit`].
    pub fn transmit(self: &Arc<Self>) {
        let mut sends = lock(&self.sends);
        if self.send_next(&mut sends) && self.card.wire.stepped {
            self.card.wire.schedule(Move::Acknowledge(Arc::downgrade(self)));
        }
        if sends.failed {
            drop(sends);
            self.fail();
        }
    }

    /// Makes one [`Move::Acknowledge`].
    pub fn acknowledge(&self) {
        let mut sends = lock(&self.sends);
        if sends.arrived > 0 && !sends.failed && !self.cut.load(Relaxed) {
            self.finish_send(&mut sends, None);
        }
    }

    /// Takes the oldest waiting send to the peer, and returns whether one got there.
    fn send_next(&self, sends: &mut Sends) -> bool {
        let Some(send) = sends.queue.get(sends.arrived) else { return false };
        if sends.failed || self.cut.load(Relaxed) {
            return false;
        }
        let outcome = match sends.peer.upgrade() {
            _ if self.card.strikes(Fault::SendError) => Err("local protection error"),
            None => Err("transport retry counter exceeded"),
            Some(peer) => {
                // SAFETY: a send without a copy is readable until it completes.
                let posted = || unsafe { bytes(&send.request.data) };
                peer.land(send.request.op, send.copy.as_deref().unwrap_or_else(posted))
            }
        };
        match outcome {
            Ok(()) if self.card.wire.stepped => sends.arrived += 1,
            Ok(()) => self.finish_send(sends, None),
            Err(error) => {
                while sends.arrived > 0 {
                    self.finish_send(sends, None);
                }
                self.finish_send(sends, Some(error));
                sends.failed = true;
            }
        }
        outcome.is_ok()
    }

    fn finish_send(&self, sends: &mut Sends, error: Option<&'static str>) {
        let Some(Send { request, .. }) = sends.queue.pop_front() else { return };
        sends.arrived = sends.arrived.saturating_sub(1);
        sends.unreported += 1;
        if request.signalled || error.is_some() {
            let frees = std::mem::take(&mut sends.unreported);
            self.complete(Side::Send, frees, bare(request.wr_id, error));
        }
    }

    /// Takes in a message. An error is the one that the sender gets.
    fn land(&self, op: SendOp, message: &[u8]) -> Result<(), &'static str> {
        let mut stopped = lock(&self.landing);
        if *stopped {
            return Err("transport retry counter exceeded");
        }
        self.may_send.store(true, Release);
        let outcome = match op {
            SendOp::Send => self.receive(message, None),
            SendOp::Write { addr, rkey, immediate } => self
                .write(Sge::new(addr, message.len(), !rkey), message)
                .and_then(|()| immediate.map_or(Ok(()), |_| self.receive(&[], immediate))),
        };
        if outcome.is_err() {
            self.stop_receiving(&mut stopped);
        }
        outcome
    }

    fn write(&self, target: Sge, message: &[u8]) -> Result<(), &'static str> {
        // SAFETY: `with_access` runs this only while the target is mapped and open to peers.
        let copy = || unsafe { target.as_ptr().copy_from(message.as_ptr(), message.len()) };
        self.card.with_access(&target, Access::RemoteWrite, copy).ok_or_else(|| {
            self.card.report(Rule::BadRemoteWrite, format_args!("a write to {target:?}"));
            "remote access error"
        })
    }

    fn receive(&self, mut message: &[u8], immediate: Option<u32>) -> Result<(), &'static str> {
        let mut list = List::new();
        let Some(wr_id) = lock(&self.receives).pop(&mut list) else {
            self.card.report(Rule::MissingReceive, "a message arrived");
            return Err("RNR retry counter exceeded");
        };
        // SAFETY: the receive was posted until now.
        unsafe { self.card.wire.audit.check_receive(&list) };
        let room: usize = list.iter().map(|entry| entry.length as usize).sum();
        let fits = u32::try_from(message.len()).ok().filter(|_| message.len() <= room);
        if fits.is_none() {
            self.card.report(Rule::MessageTooLong, format_args!("{} bytes", message.len()));
        }
        let Some(byte_len) = fits.filter(|_| !self.card.strikes(Fault::ReceiveError)) else {
            self.complete(Side::Receive, 1, bare(wr_id, Some("local length error")));
            return Err("remote invalid request error");
        };
        self.card.wire.time_copy(message.len(), || {
            for (start, len) in prefix(&list, message.len()) {
                // SAFETY: the entry belongs to the device until its completion, and `landing` keeps
                // the pair from being destroyed meanwhile.
                unsafe { start.copy_from_nonoverlapping(message.as_ptr(), len) };
                message = &message[len..];
            }
        });
        // The length means nothing after a WRITE, so it must not look like an empty message.
        let byte_len = if immediate.is_some() { u32::MAX } else { byte_len };
        self.complete(
            Side::Receive,
            1,
            Completion { wr_id, error: None, vendor_code: 0, byte_len, immediate },
        );
        Ok(())
    }

    fn complete(&self, side: Side, frees: usize, completion: Completion) {
        let pair = (self.index.load(Acquire), self.serial);
        self.cq.push(Entry { completion, pair, side, frees });
    }

    /// Moves the pair to the error state.
    pub fn fail(&self) {
        self.stop_receiving(&mut lock(&self.landing));
        let mut sends = lock(&self.sends);
        sends.failed = true;
        self.flush_sends(&mut sends);
    }

    fn stop_receiving(&self, stopped: &mut bool) {
        *stopped = true;
        let mut receives = lock(&self.receives);
        receives.failed = true;
        self.flush_receives(&mut receives);
    }

    fn flush_sends(&self, sends: &mut Sends) {
        while sends.failed && self.flushes && !sends.queue.is_empty() {
            self.finish_send(sends, Some(FLUSHED));
        }
    }

    fn flush_receives(&self, receives: &mut Receives) {
        if receives.failed && self.flushes {
            self.drain_receives(receives, |wr_id| {
                self.complete(Side::Receive, 1, bare(wr_id, Some(FLUSHED)));
            });
        }
    }

    fn drain_receives(&self, receives: &mut Receives, mut each: impl FnMut(u64)) {
        let mut list = List::new();
        while let Some(wr_id) = receives.pop(&mut list) {
            // SAFETY: the receive was posted until now.
            unsafe { self.card.wire.audit.check_receive(&list) };
            each(wr_id);
        }
    }

    /// Lets go of every buffer. Completions that are already queued stay.
    pub fn destroy(&self) {
        self.fail();
        let sends = std::mem::take(&mut *lock(&self.sends));
        let mut unfinished = sends.queue.len() + sends.unreported;
        self.drain_receives(&mut lock(&self.receives), |_| unfinished += 1);
        self.cq.write_off(self.serial, unfinished);
    }
}

/// A completion that carries no message. Its length is one that no caller could act on unnoticed.
fn bare(wr_id: u64, error: Option<&'static str>) -> Completion {
    Completion {
        wr_id,
        error: error.map(Cause::Other),
        vendor_code: 0,
        byte_len: u32::MAX,
        immediate: None,
    }
}

/// # Safety
/// The entry must be readable, and stay unchanged while the result is used.
unsafe fn bytes<'a>(entry: &Sge) -> &'a [u8] {
    // SAFETY: the caller vouches for it.
    unsafe { std::slice::from_raw_parts(entry.as_ptr(), entry.length as usize) }
}
