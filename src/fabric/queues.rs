//! A lane's half of a fabric: post, poll and arm.

use std::os::fd::BorrowedFd;
use std::{fmt, io};

use super::QueuePair;
use crate::buffer::Sge;

/// What a send does at the peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SendOp {
    /// Fills the peer's next receive.
    Send,
    /// Writes the peer's memory. With `immediate` it also completes the peer's next receive,
    /// without filling it.
    Write { addr: u64, rkey: u32, immediate: Option<u32> },
}

/// A send work request.
#[derive(Clone, Copy, Debug)]
pub struct SendRequest {
    pub wr_id: u64,
    pub op: SendOp,
    pub data: Sge,
    /// Whether success is reported. A completion also frees the slots of the sends before it.
    pub signalled: bool,
    /// Whether the device may copy the bytes during the post. Not all that offer this do.
    pub inline: bool,
}

/// A receive work request.
#[derive(Clone, Copy, Debug)]
pub struct ReceiveRequest<'a> {
    pub wr_id: u64,
    pub entries: &'a [Sge],
}

/// A finished work request. Each queue of a pair completes in the order it was posted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Completion {
    pub wr_id: u64,
    /// Why the request failed. The pair is then of no more use, and the fields below mean nothing.
    pub error: Option<Cause>,
    /// The card's own code for that failure, or zero.
    pub vendor_code: u32,
    /// Of a receive that a SEND filled: the message's length.
    pub byte_len: u32,
    /// Of a receive that a WRITE completed: its immediate data, in host order.
    pub immediate: Option<u32>,
}

/// Why a work request failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Cause {
    /// The message was lost on the way each time it was sent.
    #[error("the peer acknowledged nothing, up to the retry limit")]
    Unacknowledged,
    #[error("{0}")]
    Other(&'static str),
}

/// A failed work request, in words.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Failed {
    pub cause: Cause,
    pub vendor_code: u32,
}

impl fmt::Display for Failed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.vendor_code {
            0 => write!(f, "{}", self.cause),
            code => write!(f, "{} (vendor error {code:#x})", self.cause),
        }
    }
}

/// A chain of which only the first `posted` requests were accepted.
#[derive(Debug)]
pub struct PostError {
    pub posted: usize,
    pub source: io::Error,
}

/// One completion queue and its queue pairs, used by one thread. Only `adopt` may allocate.
///
/// Dropping the value destroys the queue pairs that are still held, then the completion queue.
///
/// # Safety
/// Callers reuse buffers based on completions. So an implementation must touch only posted memory,
/// and report each queue's completions in the order of posting, under the posted `wr_id`. It must
/// be done with a request's memory when it reports success for it or for a later send. `release`
/// must return the adopted pair, whose [`destroy`](super::PairObject::destroy) may succeed only if
/// the device is done with all its memory.
pub unsafe trait Queues: Send {
    /// The longest send that is known to be finished once a later send completes. Longer ones must
    /// be signalled.
    fn max_unsignalled_len(&self) -> usize {
        usize::MAX
    }

    /// Whether a pair's completions must be polled before it is destroyed. qedr's point to the pair.
    fn must_flush(&self) -> bool {
        false
    }

    /// Takes over a pair that was created for these queues, under a small, unused `index`.
    fn adopt(&mut self, index: usize, pair: QueuePair);

    /// Gives back the pair adopted under `index`, to be destroyed.
    fn release(&mut self, index: usize) -> QueuePair;

    /// Posts at most [`MAX_CHAIN`] sends as one chain.
    ///
    /// # Safety
    /// Each entry must lie in memory registered under its key. The memory must stay mapped and
    /// unchanged until this or a later send of the pair completes, or the pair is destroyed.
    unsafe fn post_send(&mut self, index: usize, sends: &[SendRequest]) -> Result<(), PostError>;

    /// Posts at most [`MAX_CHAIN`] receives as one chain. The lists themselves are copied.
    ///
    /// # Safety
    /// Each entry must lie in memory registered under its key. The memory must stay mapped and
    /// untouched until the receive completes or the pair is destroyed.
    unsafe fn post_receive(
        &mut self,
        index: usize,
        receives: &[ReceiveRequest],
    ) -> Result<(), PostError>;

    /// Appends up to `max` completions. Fewer than `max` means that the queue was empty; an error,
    /// that it is dead.
    fn poll(&mut self, into: &mut Vec<Completion>, max: usize) -> io::Result<()>;

    /// Asks for [`Self::fd`] to become readable at the next completion. That happens once, and
    /// perhaps not for completions already queued: poll again before sleeping.
    fn arm(&mut self) -> io::Result<()>;

    /// Takes the notification that made [`Self::fd`] readable, if there is one.
    fn acknowledge(&mut self);

    /// The descriptor to sleep on, level-triggered. It never changes.
    fn fd(&self) -> BorrowedFd<'_>;

    /// Delays a notification until `count` completions or `micros` have passed; zeros turn
    /// that off. Returns false if the device cannot.
    fn moderate(&mut self, count: u16, micros: u16) -> bool;
}

/// The most work requests in one post.
pub const MAX_CHAIN: usize = 32;
