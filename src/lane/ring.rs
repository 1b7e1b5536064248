//! `bulk = "write"`: large messages go by RDMA WRITE into a ring that the receiver offers.
//!
//! The ring needs no flow control of its own. Every written message also spends a credit, through
//! its immediate data or the SEND behind it; a credit is granted only after the message before it
//! was delivered; and the ring has a slot for each receive of the largest window.

use zerocopy::{FromBytes, IntoBytes};

use super::counters::LaneCounters;
use super::tx::Message;
use crate::buffer::{Cursor, TxPool};
use crate::fabric::{DeviceQueues, SendOp, WritableChunk};
use crate::link::Violation;
use crate::link::wire::{self, Header, Kind, MAX_MESSAGE, Placed, RingOffer};

/// Shorter messages go by SEND: they fill only a head, and a second work request costs more than it saves.
const SHORTEST: usize = 4097;
/// The end of a transmit buffer is kept for the [`Placed`] message that may follow it.
pub(super) const PLACED_AT: usize = MAX_MESSAGE - size_of::<Placed>();

/// The ring that the peer writes.
pub(super) struct LocalRing {
    pub memory: WritableChunk,
    next: usize,
}

impl LocalRing {
    /// Also returns the offer to send.
    pub fn new(memory: WritableChunk) -> (Self, RingOffer) {
        let offer = RingOffer {
            addr: memory.registration.region().addr().into(),
            rkey: memory.registration.rkey.into(),
            slots: wire::length(memory.ring.slots()),
        };
        (Self { memory, next: 0 }, offer)
    }

    /// The next message, which the peer says is `len` bytes long.
    pub fn take(ring: &mut Option<Self>, len: u32) -> Result<Cursor<'_>, Violation> {
        let this = ring.as_mut().ok_or(Violation::OutOfTurn)?;
        let slot = this.next;
        this.next = (slot + 1) % this.memory.ring.slots();
        this.memory.ring.read(slot, len as usize).ok_or(Violation::BadWrite)
    }
}

/// The ring that we write.
pub(super) struct RemoteRing {
    offer: RingOffer,
    immediate: bool,
    next: u32,
}

impl RemoteRing {
    pub fn new(offer: RingOffer, immediate: bool) -> Result<Self, Violation> {
        let size = u64::from(offer.slots.get()) * MAX_MESSAGE as u64;
        let valid = size > 0 && offer.addr.get().checked_add(size).is_some();
        valid.then_some(Self { offer, immediate, next: 0 }).ok_or(Violation::BadWrite)
    }

    /// The work requests that writing a message takes.
    pub fn requests(&self) -> usize {
        2 - usize::from(self.immediate)
    }

    /// The kind for the header of `message`, if it is one to write.
    pub fn kind_for(&self, message: &Message, data_kind: Kind) -> Option<Kind> {
        let kind = if self.immediate { data_kind } else { Kind::Placed };
        (message.len >= SHORTEST && !message.shared).then_some(kind)
    }

    /// Stages `message`, whose header is written, for the next slot.
    pub fn stage(
        &mut self,
        queues: &mut DeviceQueues,
        index: usize,
        pool: &mut TxPool,
        message: Message,
        counters: &LaneCounters,
    ) {
        let Message { mut buffer, len, load, .. } = message;
        let addr = self.offer.addr.get() + u64::from(self.next) * MAX_MESSAGE as u64;
        self.next = (self.next + 1) % self.offer.slots.get();
        let immediate = self.immediate.then_some(wire::length(len).get());
        let write = SendOp::Write { addr, rkey: self.offer.rkey.get(), immediate };

        let placed = (!self.immediate).then(|| {
            let (header, _) = Header::read_from_prefix(buffer.bytes()).expect("a buffer is longer");
            let placed = Placed { header, len: wire::length(len) };
            buffer.bytes_mut()[PLACED_AT..MAX_MESSAGE].copy_from_slice(placed.as_bytes());
            buffer.share()
        });
        counters.posted(queues.stage_send(index, pool, buffer, 0..len, write, load.packets));
        if let Some(buffer) = placed {
            let range = PLACED_AT..MAX_MESSAGE;
            counters.posted(queues.stage_send(index, pool, buffer, range, SendOp::Send, 0));
        }
    }
}
