//! The safe interface to [`Queues`]: posting moves a buffer into a queue, and completion gives it back.

mod shrink;

use std::collections::VecDeque;
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::mpsc;

use arrayvec::ArrayVec;

use super::{
    Capacity, Chunk, Completion, Failed, MAX_CHAIN, QueuePair, Queues, ReceiveRequest,
    Registration, SendOp, SendRequest,
};
use crate::buffer::{Chain, Layout, RxPool, Sge, TxBuffer, TxPool};

/// One send in this many is signalled, and so is the last of every chain.
pub const SIGNAL_EVERY: usize = 16;
/// Completions taken in one poll.
const POLL_BATCH: usize = 32;

/// A `wr_id` is the pair's generation, these two bits, and the pair's index.
const SEND_BIT: u64 = 1 << 31;
const UNSIGNALLED_BIT: u64 = 1 << 30;

/// What a completion means for the lane.
#[derive(Debug)]
#[allow(clippy::large_enum_variant, reason = "boxing a chain would allocate per message")]
pub enum Done {
    /// The oldest receive of the pair holds a message, or a WRITE completed it.
    Received {
        chain: Chain,
        byte_len: usize,
        immediate: Option<u32>,
    },
    /// Sends are finished, and their buffers are back in the pool.
    Sent,
    Failed(Failed),
}

/// A queue pair that is no longer polled, and may still be using its buffers.
#[derive(Debug)]
pub struct Detached {
    pair: QueuePair,
    key: PairKey,
    /// Whether all of the pair's work has had its completion.
    is_drained: bool,
}

/// A queue pair that is being destroyed. On iWARP that can wait for an unanswered handshake.
#[derive(Debug)]
pub struct Destroying {
    outcome: mpsc::Receiver<io::Result<()>>,
    key: PairKey,
    is_drained: bool,
}

/// Proof that a queue pair's buffers may be used again: the pair is gone, or the device has
/// completed all its work and no more can be posted.
#[derive(Debug)]
pub struct Destroyed(PairKey);

/// A pool's id and a pair's. The pair's alone is unique only within one [`DeviceQueues`].
type PairKey = (u64, u64);

impl Detached {
    /// Destroying can take milliseconds, so the control thread does it.
    pub fn destroy(self) -> Destroying {
        let (sender, outcome) = mpsc::channel();
        self.pair.object.destroy(sender);
        Destroying { outcome, key: self.key, is_drained: self.is_drained }
    }
}

impl Destroying {
    /// The outcome, which is given once. `None` while the pair exists and may have work posted.
    pub fn poll(&self) -> Option<io::Result<Destroyed>> {
        let outcome = self.outcome.try_recv().ok().or(self.is_drained.then_some(Ok(())))?;
        Some(outcome.map(|()| Destroyed(self.key)))
    }
}

#[derive(Debug)]
struct Sent {
    /// None for a control message.
    buffer: Option<TxBuffer>,
    packets: usize,
    signalled: bool,
}

#[derive(Debug)]
struct Pair {
    /// The `wr_id` of its receives.
    id: u64,
    attached: bool,
    failed: bool,
    capacity: Capacity,
    max_inline: usize,
    /// In the order of posting. The last `unposted` are still to be posted.
    receives: VecDeque<Chain>,
    unposted: usize,
    sends: VecDeque<Sent>,
    /// The posted receives and signalled sends that have had no completion, good or bad.
    awaited: usize,
    /// Memory for control messages, so that they never wait for a transmit buffer.
    control_buffer: Option<Chain>,
    /// The bytes of it that sends have taken since it was last free, and those of them that are
    /// unfinished. Even an inline send holds its bytes: MANA takes the flag, and reads them later.
    control_used: usize,
    control_sends: usize,
    /// Whether the receives had memory that is leaving the pool, at the last check.
    is_vacating: bool,
}

/// What one lane has on one device: a completion queue, a receive pool and the queue pairs.
pub struct DeviceQueues {
    // Declared first: the queue pairs must be destroyed before any of their memory goes.
    queues: Box<dyn Queues>,
    pairs: Vec<Option<Pair>>,
    generation: u32,
    pub pool: RxPool,
    /// The pool whose memory `chunks` keeps mapped. Callers could replace `pool` with another.
    pool_id: u64,
    chunks: Vec<Registration>,
    has_lost_buffers: bool,
    tx: Registration,
    /// The completion queue's size, and the work that could complete into it. Flushed sends
    /// complete whether they were signalled or not, so all count.
    entries: usize,
    outstanding: usize,
    /// The part of `outstanding` that destroyed pairs may have left in the completion queue.
    stale: usize,
    staged: ArrayVec<SendRequest, MAX_CHAIN>,
    staged_for: usize,
    max_unsignalled_len: usize,
    completions: Vec<Completion>,
    taken: usize,
}

impl DeviceQueues {
    /// `tx` is the lane's transmit pool, registered with this device.
    pub fn new(queues: Box<dyn Queues>, entries: usize, layout: Layout, tx: Registration) -> Self {
        let pool = RxPool::new(layout);
        Self {
            max_unsignalled_len: queues.max_unsignalled_len(),
            queues,
            pairs: Vec::new(),
            generation: 0,
            pool_id: pool.id(),
            pool,
            chunks: Vec::new(),
            has_lost_buffers: false,
            tx,
            entries,
            outstanding: 0,
            stale: 0,
            staged: ArrayVec::new(),
            staged_for: 0,
            completions: Vec::with_capacity(POLL_BATCH),
            taken: 0,
        }
    }

    pub fn grow(&mut self, chunk: Chunk) {
        assert_eq!(self.pool.id(), self.pool_id);
        self.chunks.push(chunk.add_to(&mut self.pool));
    }

    /// Whether `receives` more would leave an eighth of the completion queue to sends.
    pub fn has_room_for(&self, receives: usize) -> bool {
        self.outstanding + receives <= self.entries - self.entries / 8
    }

    /// The size of the completion queue.
    pub fn entries(&self) -> usize {
        self.entries
    }

    /// Takes over a pair under an index that is not in use.
    pub fn attach(&mut self, index: usize, pair: QueuePair, capacity: Capacity) {
        self.pairs.resize_with(self.pairs.len().max(index + 1), || None);
        assert!(self.pairs[index].is_none() && (index as u64) < UNSIGNALLED_BIT);
        self.generation = self.generation.wrapping_add(1);
        self.pairs[index] = Some(Pair {
            id: u64::from(self.generation) << 32 | index as u64,
            attached: true,
            failed: false,
            capacity,
            max_inline: pair.max_inline,
            receives: VecDeque::with_capacity(capacity.receives),
            unposted: 0,
            sends: VecDeque::with_capacity(capacity.sends),
            awaited: 0,
            control_buffer: None,
            control_used: 0,
            control_sends: 0,
            is_vacating: false,
        });
        self.queues.adopt(index, pair);
    }

    /// Whether the pair can be destroyed without leaving completions that the device cannot bear.
    /// The last send of a chain is signalled, so no unsignalled one can complete after this holds.
    pub fn is_flushed(&self, index: usize) -> bool {
        !self.queues.must_flush() || self.pairs[index].as_ref().is_none_or(|it| it.awaited == 0)
    }

    /// Stops using a pair. Its completions are ignored from here on.
    pub fn detach(&mut self, index: usize) -> Detached {
        assert!(self.staged.is_empty());
        let pair = attached(&mut self.pairs, index);
        pair.attached = false;
        let key = (self.pool_id, pair.id);
        Detached { pair: self.queues.release(index), key, is_drained: pair.awaited == 0 }
    }

    /// Removes a detached pair, and returns how many of its packets were unacknowledged. Without
    /// `proof` the device may still use the pair's buffers, so they never return to their pools.
    pub fn reclaim(&mut self, index: usize, proof: Option<Destroyed>, tx: &mut TxPool) -> usize {
        let pair = self.pairs[index].take_if(|pair| !pair.attached).expect("the pair is detached");
        let packets = pair.sends.iter().map(|sent| sent.packets).sum();
        let requests = pair.receives.len() + pair.sends.len();
        let buffers = pair.sends.into_iter().filter_map(|sent| sent.buffer);
        let Some(proof) = proof else {
            // Dropping the handle of a shared buffer would let its other handle write or free it.
            buffers.for_each(std::mem::forget);
            self.has_lost_buffers = true;
            return packets;
        };
        assert_eq!(proof.0, (self.pool_id, pair.id), "the proof is for another pair");
        self.stale += requests;
        for chain in pair.receives.into_iter().chain(pair.control_buffer) {
            self.pool.release(chain);
        }
        buffers.for_each(|buffer| tx.release_sent(buffer));
        packets
    }

    /// Gives the pair a head from the pool to send its control messages from.
    pub fn set_control_buffer(&mut self, index: usize, control_buffer: Chain) {
        assert!(control_buffer.pool_id() == self.pool_id);
        let previous = attached(&mut self.pairs, index).control_buffer.replace(control_buffer);
        assert!(previous.is_none());
    }

    /// Queues a whole receive for [`Self::post_receives`].
    pub fn stage_receive(&mut self, index: usize, chain: Chain) {
        assert!(chain.pool_id() == self.pool_id);
        let pair = attached(&mut self.pairs, index);
        pair.receives.push_back(chain);
        pair.unposted += 1;
        self.outstanding += 1;
    }

    /// Posts the staged receives. After an error the pair is good only for detaching.
    pub fn post_receives(&mut self, index: usize) -> io::Result<()> {
        let pair = attached(&mut self.pairs, index);
        while pair.unposted > 0 {
            let first = pair.receives.len() - pair.unposted;
            if pair.is_vacating {
                pair.receives.range_mut(first..).for_each(|chain| self.pool.trade_leaving(chain));
            }
            let chains = pair.receives.range(first..).take(MAX_CHAIN);
            let requests: ArrayVec<_, MAX_CHAIN> = chains
                .map(|chain| ReceiveRequest { wr_id: pair.id, entries: chain.entries() })
                .collect();
            pair.unposted -= requests.len();
            pair.awaited += requests.len();
            // SAFETY: the chains come from `pool`, whose chunks stay registered while any chain has
            // a part of them. Their handles stay in `receives`, unchanged, until they complete or
            // the pair is destroyed.
            unsafe { self.queues.post_receive(index, &requests) }.map_err(|error| error.source)?;
        }
        Ok(())
    }

    /// Sends posted or staged, and not yet known to be finished.
    pub fn in_flight(&self, index: usize) -> usize {
        self.pairs[index].as_ref().map_or(0, |pair| pair.sends.len())
    }

    /// Whether the send queue and the completion queue have room for `sends` more.
    pub fn can_send(&self, index: usize, sends: usize) -> bool {
        let depth = self.pairs[index].as_ref().map_or(0, |pair| pair.capacity.sends);
        self.in_flight(index) + sends <= depth && self.outstanding + sends <= self.entries
    }

    /// Whether the chain being staged has room for `sends` more.
    pub fn can_stage(&self, sends: usize) -> bool {
        self.staged.remaining_capacity() >= sends
    }

    /// Adds `range` of `buffer`, holding `packets`, to the chain for [`Self::post_sends`].
    /// Returns whether it goes inline.
    pub fn stage_send(
        &mut self,
        index: usize,
        tx: &mut TxPool,
        buffer: TxBuffer,
        range: std::ops::Range<usize>,
        op: SendOp,
        packets: usize,
    ) -> bool {
        let data = buffer.entry(range.start, range.len(), self.tx.region(), self.tx.lkey);
        tx.count_send(&buffer);
        self.stage(index, data, op, Some(buffer), packets)
    }

    /// Whether there is room for a control message of `len` bytes.
    pub fn can_send_control(&self, index: usize, len: usize) -> bool {
        let fits = |pair: &Pair| pair.control_used + len <= self.pool.layout().head();
        self.can_send(index, 1) && self.pairs[index].as_ref().is_some_and(fits)
    }

    /// Posts a short message made of `parts`. Returns whether it went inline.
    pub fn send_control(&mut self, index: usize, parts: [&[u8]; 3]) -> io::Result<bool> {
        let pair = attached(&mut self.pairs, index);
        let buffer = pair.control_buffer.as_mut().expect("the pair was given one");
        let (bytes, mut len) = (self.pool.head_mut(buffer, pair.control_used), 0);
        for part in parts {
            bytes[len..][..part.len()].copy_from_slice(part);
            len += part.len();
        }
        let head = buffer.entries()[0];
        let data = Sge::new(head.addr + pair.control_used as u64, len, head.lkey);
        pair.control_used += len;
        pair.control_sends += 1;
        let inline = self.stage(index, data, SendOp::Send, None, 0);
        self.post_sends().map(|()| inline)
    }

    fn stage(
        &mut self,
        index: usize,
        data: Sge,
        op: SendOp,
        buffer: Option<TxBuffer>,
        packets: usize,
    ) -> bool {
        assert!(self.can_send(index, 1) && (self.staged.is_empty() || self.staged_for == index));
        let pair = attached(&mut self.pairs, index);
        let inline = data.length as usize <= pair.max_inline;
        let signalled = (self.staged.len() + 1).is_multiple_of(SIGNAL_EVERY)
            || data.length as usize > self.max_unsignalled_len;
        pair.sends.push_back(Sent { buffer, packets, signalled });
        self.staged.push(SendRequest { wr_id: pair.id | SEND_BIT, op, data, signalled, inline });
        self.staged_for = index;
        self.outstanding += 1;
        inline
    }

    /// Posts the staged chain. After an error the pair is good only for detaching.
    pub fn post_sends(&mut self) -> io::Result<()> {
        let Some(last) = self.staged.last_mut() else { return Ok(()) };
        // Only a completion frees these buffers, and there may be no later send to produce one.
        last.signalled = true;
        let sends = &mut attached(&mut self.pairs, self.staged_for).sends;
        sends.back_mut().expect("each staged send has its record").signalled = true;
        // A header may grant a receive that is only staged. If posting it fails, nothing is sent.
        self.post_receives(self.staged_for).inspect_err(|_| self.staged.clear())?;
        let pair = attached(&mut self.pairs, self.staged_for);
        for request in &mut self.staged {
            pair.awaited += usize::from(request.signalled);
            request.wr_id |= if request.signalled { 0 } else { UNSIGNALLED_BIT };
        }
        // SAFETY: each entry lies in `tx` or in a head of `pool`, both registered while it is
        // lent. Its handle stays in `sends`, or its part of the control buffer stays used, until a
        // completion covers it or the pair is destroyed.
        let posted = unsafe { self.queues.post_send(self.staged_for, &self.staged) };
        self.staged.clear();
        posted.map_err(|error| error.source)
    }

    /// Fetches a batch for [`Self::next`], and returns its size.
    pub fn poll(&mut self) -> io::Result<usize> {
        assert_eq!(self.taken, self.completions.len(), "a batch was left unread");
        self.completions.clear();
        self.taken = 0;
        self.queues.poll(&mut self.completions, POLL_BATCH)?;
        if !self.may_have_more() {
            self.outstanding -= std::mem::take(&mut self.stale);
        }
        Ok(self.completions.len())
    }

    /// Whether the last poll may have left completions in the queue.
    pub fn may_have_more(&self) -> bool {
        self.completions.len() == POLL_BATCH
    }

    /// The batch's next completion, with the index of its pair.
    pub fn next(&mut self, tx: &mut TxPool) -> Option<(usize, Done)> {
        loop {
            let completion = *self.completions.get(self.taken)?;
            self.taken += 1;
            let index = (completion.wr_id % UNSIGNALLED_BIT) as usize;
            let id = completion.wr_id & !(SEND_BIT | UNSIGNALLED_BIT);
            let pair = self.pairs.get_mut(index).and_then(Option::as_mut);
            let Some(pair) = pair.filter(|pair| pair.attached && pair.id == id) else { continue };
            let was_awaited = completion.wr_id & UNSIGNALLED_BIT == 0;
            pair.awaited = pair.awaited.saturating_sub(was_awaited.into());
            // After a failure the order of completions is unreliable, so no buffer is freed.
            pair.failed |= completion.error.is_some();
            let done = match completion.error {
                Some(cause) => Done::Failed(Failed { cause, vendor_code: completion.vendor_code }),
                None if pair.failed => continue,
                None if completion.wr_id & SEND_BIT != 0 => {
                    self.outstanding -= pair.finish_sends(tx);
                    Done::Sent
                }
                None => {
                    let Some(chain) = pair.receives.pop_front() else { continue };
                    self.outstanding -= 1;
                    let Completion { byte_len, immediate, .. } = completion;
                    Done::Received { chain, byte_len: byte_len as usize, immediate }
                }
            };
            return Some((index, done));
        }
    }

    pub fn arm(&mut self) -> io::Result<()> {
        self.queues.arm()
    }

    pub fn acknowledge(&mut self) {
        self.queues.acknowledge();
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.queues.fd()
    }

    pub fn moderate(&mut self, count: u16, micros: u16) -> bool {
        self.queues.moderate(count, micros)
    }
}

impl Pair {
    /// Frees the sends up to the oldest signalled one, and counts them.
    fn finish_sends(&mut self, tx: &mut TxPool) -> usize {
        let count = self.sends.iter().position(|sent| sent.signalled).map_or(0, |at| at + 1);
        for sent in self.sends.drain(..count) {
            match sent.buffer {
                Some(buffer) => tx.release_sent(buffer),
                None => self.control_sends -= 1,
            }
        }
        if self.control_sends == 0 {
            self.control_used = 0;
        }
        count
    }
}

fn attached(pairs: &mut [Option<Pair>], index: usize) -> &mut Pair {
    pairs[index].as_mut().filter(|pair| pair.attached).expect("the pair is attached")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fabric::PairObject;

    /// A pair that the test destroys, in place of a handshake's thread.
    struct Held(mpsc::Sender<mpsc::Sender<io::Result<()>>>);

    impl PairObject for Held {
        fn destroy(self: Box<Self>, outcome: mpsc::Sender<io::Result<()>>) {
            self.0.send(outcome).unwrap();
        }
    }

    #[test]
    fn a_pair_that_a_thread_holds_keeps_its_buffers_unless_it_is_drained() {
        let (holder, held) = mpsc::channel();
        let destroy = |is_drained| {
            let pair = QueuePair { max_inline: 0, object: Box::new(Held(holder.clone())) };
            Detached { pair, key: (0, 0), is_drained }.destroy()
        };
        let busy = destroy(false);
        assert!(busy.poll().is_none());
        held.recv().unwrap().send(Ok(())).unwrap();
        assert!(matches!(busy.poll(), Some(Ok(_))));
        assert!(matches!(destroy(true).poll(), Some(Ok(_))));
    }
}
