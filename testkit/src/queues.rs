//! The lane's side of queue pairs: every post is checked here before the device sees it.

use std::collections::VecDeque;
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, mpsc};

use super::audit::Claim;
use super::card::{Card, Counted};
use super::cq::{Cq, Side};
use super::pair::Pair;
use super::{Fault, Rule, lock};
use rctun::buffer::Sge;
use rctun::fabric::{
    Access, Capacity, Completion, MAX_CHAIN, PairObject, PostError, QueuePair, Queues,
    ReceiveRequest, SendOp, SendRequest,
};

/// The slots of one work queue. A slot is taken from the post until a poll frees it.
#[derive(Default)]
struct Slots {
    taken: usize,
    /// One for each taken slot while buffers are watched. An inline send has no claim.
    claims: VecDeque<Option<Claim>>,
}

impl Slots {
    fn free(&mut self, count: usize, card: &Card) {
        self.taken -= count;
        let claims = self.claims.drain(..count.min(self.claims.len()));
        claims.flatten().for_each(|claim| card.wire.audit.release(claim));
    }
}

/// The owner of a pair, which is destroyed with it.
pub(super) struct Handle {
    pair: Arc<Pair>,
    capacity: Capacity,
    sends: Slots,
    receives: Slots,
    /// The connection holds this weakly, to tell whether the pair has been dropped.
    _counted: Arc<Counted>,
}

impl PairObject for Handle {
    fn destroy(self: Box<Self>, outcome: mpsc::Sender<io::Result<()>>) {
        let fails = self.pair.card.strikes(Fault::DestroyPair);
        drop(self);
        let _ = outcome.send(if fails { Err(io::ErrorKind::ResourceBusy.into()) } else { Ok(()) });
    }
}

impl Handle {
    pub fn wrap(pair: Arc<Pair>, capacity: Capacity, counted: Arc<Counted>) -> QueuePair {
        let (sends, receives) = Default::default();
        Box::new(Self { pair, capacity, sends, receives, _counted: counted }).into_pair()
    }

    fn into_pair(self: Box<Self>) -> QueuePair {
        QueuePair { max_inline: self.pair.card.profile.max_inline, object: self }
    }

    fn check_entry(&self, entry: &Sge, keyed: bool) -> Result<(), Rule> {
        let card = &self.pair.card;
        require(entry.length > 0, Rule::ZeroLengthEntry)?;
        let covered = || card.with_access(entry, Access::Local, || ()).is_some();
        require(!keyed || !card.wire.audit.thorough() || covered(), Rule::BadKey)
    }

    /// # Safety
    /// As for [`Queues::post_send`].
    unsafe fn admit_send(&mut self, send: &SendRequest) -> Result<(), Rule> {
        let card = &self.pair.card;
        let immediate = matches!(send.op, SendOp::Write { immediate: Some(_), .. });
        let too_long = send.inline && send.data.length as usize > card.profile.max_inline;
        require(self.pair.may_send.load(Acquire), Rule::SentTooEarly)?;
        require(self.sends.taken < self.capacity.sends, Rule::SendQueueFull)?;
        require(!too_long && (!immediate || card.profile.write_immediate), Rule::BeyondDevice)?;
        let is_read_later = !send.inline || card.profile.ignores_inline;
        self.check_entry(&send.data, is_read_later)?;
        let is_short = send.data.length as usize <= card.profile.max_unsignalled_len();
        require(send.signalled || is_short, Rule::LongSendUnsignalled)?;
        if card.wire.audit.thorough() {
            // SAFETY: the caller vouches for the entry, and its key has been checked as well.
            let claim = is_read_later.then(|| unsafe { card.wire.audit.claim_send(send.data) });
            self.sends.claims.push_back(claim.transpose()?);
            let mut traffic = lock(&card.counts.traffic);
            traffic.sends += usize::from(send.op == SendOp::Send);
            traffic.writes += usize::from(send.op != SendOp::Send);
            traffic.immediates += usize::from(immediate);
            traffic.signalled += usize::from(send.signalled);
            traffic.inline += usize::from(send.inline);
        }
        self.sends.taken += 1;
        Ok(())
    }

    /// # Safety
    /// As for [`Queues::post_receive`].
    unsafe fn admit_receive(&mut self, entries: &[Sge]) -> Result<(), Rule> {
        let audit = &self.pair.card.wire.audit;
        require(self.receives.taken < self.capacity.receives, Rule::ReceiveQueueFull)?;
        require(entries.len() <= self.capacity.receive_entries, Rule::BeyondDevice)?;
        entries.iter().try_for_each(|entry| self.check_entry(entry, true))?;
        if audit.thorough() {
            // SAFETY: the caller vouches for the entries, and their keys have been checked as well.
            self.receives.claims.push_back(Some(unsafe { audit.claim_receive(entries) }?));
        }
        self.receives.taken += 1;
        Ok(())
    }

    /// Admits the requests of a chain up to the first that fails, and returns how many those are.
    fn admit_chain<T: std::fmt::Debug>(
        &mut self,
        chain: &[T],
        fault: Fault,
        mut admit: impl FnMut(&mut Self, &T) -> Result<(), Rule>,
    ) -> usize {
        let mut admitted = chain.len();
        if admitted > 0 && self.pair.card.strikes(fault) {
            admitted = self.pair.card.wire.random_below(admitted);
        }
        for (position, request) in chain[..admitted].iter().enumerate() {
            let short = require(position < MAX_CHAIN, Rule::BeyondDevice);
            if let Err(rule) = short.and_then(|()| admit(self, request)) {
                self.pair.card.report(rule, format_args!("a post of {request:?}"));
                admitted = position;
                break;
            }
        }
        let Pair { cq, card, .. } = &*self.pair;
        let outstanding = cq.outstanding.fetch_add(admitted, Relaxed) + admitted;
        if outstanding > cq.capacity {
            let what = format_args!("{outstanding} requests for {} entries", cq.capacity);
            card.report(Rule::CompletionOverrun, what);
        }
        admitted
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.pair.destroy();
        for slots in [&mut self.sends, &mut self.receives] {
            slots.free(slots.taken, &self.pair.card);
        }
    }
}

fn require(holds: bool, rule: Rule) -> Result<(), Rule> {
    if holds { Ok(()) } else { Err(rule) }
}

fn outcome(posted: usize, wanted: usize) -> Result<(), PostError> {
    let source = io::Error::from_raw_os_error(libc::ENOMEM);
    if posted == wanted { Ok(()) } else { Err(PostError { posted, source }) }
}

pub(super) struct MemoryQueues {
    handles: Vec<Option<Box<Handle>>>,
    card: Arc<Card>,
    cq: Arc<Cq>,
    dead: bool,
    moderated: Option<Counted>,
    _counted: Counted,
}

impl MemoryQueues {
    pub fn new(card: Arc<Card>, cq: Arc<Cq>) -> Self {
        let counted = card.count(|census| &mut census.queues);
        Self { handles: Vec::new(), card, cq, dead: false, moderated: None, _counted: counted }
    }

    fn handle(&mut self, index: usize) -> &mut Handle {
        self.handles[index].as_mut().expect("a pair was adopted under this index")
    }
}

impl Drop for MemoryQueues {
    fn drop(&mut self) {
        self.handles.clear();
        if self.cq.pairs.load(Relaxed) > 0 {
            self.card.report(Rule::DestroyedTooEarly, "a completion queue went before its pairs");
        }
    }
}

// SAFETY: a pair serves its requests in order, and copies a message before it completes it. Dropping
// a handle fails the pair, which then touches no memory.
unsafe impl Queues for MemoryQueues {
    fn adopt(&mut self, index: usize, pair: QueuePair) {
        let handle: Box<Handle> = pair.downcast();
        assert!(Arc::ptr_eq(&handle.pair.cq, &self.cq), "a pair met other queues");
        handle.pair.index.store(index, Release);
        self.handles.resize_with(self.handles.len().max(index + 1), || None);
        assert!(self.handles[index].replace(handle).is_none(), "index {index} was in use");
    }

    fn release(&mut self, index: usize) -> QueuePair {
        self.handles[index].take().expect("a pair was adopted under this index").into_pair()
    }

    unsafe fn post_send(&mut self, index: usize, sends: &[SendRequest]) -> Result<(), PostError> {
        if self.card.wire.audit.thorough() {
            lock(&self.card.counts.traffic).chains += 1;
        }
        let handle = self.handle(index);
        // SAFETY: the caller's promise is the one that both calls need.
        let posted = unsafe {
            let posted = handle.admit_chain(sends, Fault::PostSend, |to, send| to.admit_send(send));
            handle.pair.post_sends(&sends[..posted]);
            posted
        };
        outcome(posted, sends.len())
    }

    unsafe fn post_receive(
        &mut self,
        index: usize,
        receives: &[ReceiveRequest],
    ) -> Result<(), PostError> {
        let handle = self.handle(index);
        // SAFETY: the caller's promise is the one that both calls need.
        let posted = unsafe {
            let admit =
                |to: &mut Handle, receive: &ReceiveRequest| to.admit_receive(receive.entries);
            let posted = handle.admit_chain(receives, Fault::PostReceive, admit);
            handle.pair.post_receives(&receives[..posted]);
            posted
        };
        outcome(posted, receives.len())
    }

    fn poll(&mut self, into: &mut Vec<Completion>, max: usize) -> io::Result<()> {
        if self.cq.is_empty() {
            return Ok(());
        }
        self.dead |= self.card.strikes(Fault::Poll);
        if self.dead {
            return Err(io::Error::from_raw_os_error(libc::EIO));
        }
        self.cq.take(max, |entry| {
            let (index, serial) = entry.pair;
            if let Some(Some(handle)) = self.handles.get_mut(index)
                && handle.pair.serial == serial
            {
                match entry.side {
                    Side::Send => handle.sends.free(entry.frees, &self.card),
                    Side::Receive => handle.receives.free(entry.frees, &self.card),
                }
            } else if self.card.profile.completions_point_to_pair {
                self.card
                    .report(Rule::DestroyedTooEarly, "a completion was polled after its pair left");
            }
            into.push(entry.completion);
        });
        Ok(())
    }

    fn must_flush(&self) -> bool {
        self.card.profile.completions_point_to_pair
    }

    fn max_unsignalled_len(&self) -> usize {
        self.card.profile.max_unsignalled_len()
    }

    fn arm(&mut self) -> io::Result<()> {
        self.cq.arm();
        Ok(())
    }

    fn acknowledge(&mut self) {
        self.cq.bell.set(false);
    }

    fn fd(&self) -> BorrowedFd<'_> {
        self.cq.bell.fd()
    }

    /// There is no clock here, so a moderated queue is only counted as such.
    fn moderate(&mut self, count: u16, micros: u16) -> bool {
        let on = self.card.profile.moderation && (count, micros) != (0, 0);
        self.moderated = on.then(|| self.card.count(|census| &mut census.moderated));
        self.card.profile.moderation
    }
}
