//! `bulk = "write"`: large messages go by RDMA WRITE into a ring that the receiver offers.
//!
//! The ring needs no flow control of its own. Every written message also spends a credit, through
//! its immediate data or the SEND behind it; a credit is granted only after the message before it
//! was delivered; and the ring has a slot for each receive of the largest window.

use zerocopy::IntoBytes;

use super::counters::LaneCounters;
use super::peer::Message;
use crate::buffer::{Cursor, Ring};
use crate::fabric::{Chunk, Port, Registration, SendOp};
use crate::link::Violation;
use crate::link::credits::Credits;
use crate::link::wire::{self, HEADER_LEN, Kind, MAX_MESSAGE, Placed, RingOffer};

/// Shorter messages go by SEND: they fill only a head, and a second work request would not pay.
const SHORTEST: usize = 4097;
/// The end of a transmit buffer is kept for the [`Placed`] message that may follow it.
pub(super) const PLACED_AT: usize = MAX_MESSAGE - size_of::<Placed>();

/// The ring that the peer writes.
pub(super) struct LocalRing {
    ring: Ring,
    pub registration: Registration,
    pub offered: bool,
    next: usize,
}

impl LocalRing {
    pub fn new(chunk: Chunk) -> Self {
        let (ring, registration) = chunk.into_ring();
        Self { ring, registration, offered: false, next: 0 }
    }

    pub fn offer(&mut self) -> RingOffer {
        self.offered = true;
        RingOffer {
            addr: self.registration.region().addr().into(),
            rkey: self.registration.rkey.into(),
            slots: wire::length(self.ring.slots()),
        }
    }

    /// The next message, which the peer says is `len` bytes long.
    pub fn take(ring: &mut Option<Self>, len: u32) -> Result<Cursor<'_>, Violation> {
        let this = ring.as_mut().filter(|ring| ring.offered).ok_or(Violation::OutOfTurn)?;
        let slot = this.next;
        this.next = (slot + 1) % this.ring.slots();
        this.ring.read(slot, len as usize).ok_or(Violation::BadWrite)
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

    /// The work requests that writing `message` takes, if it is one to write.
    pub fn requests_for(&self, message: &Message) -> Option<usize> {
        (message.len >= SHORTEST && !message.broadcast).then_some(2 - usize::from(self.immediate))
    }

    /// Stages `message` for the next slot.
    pub fn stage(
        &mut self,
        port: &mut Port,
        index: usize,
        mut message: Message,
        credits: &mut Credits,
        counters: &LaneCounters,
    ) {
        let addr = self.offer.addr.get() + u64::from(self.next) * MAX_MESSAGE as u64;
        self.next = (self.next + 1) % self.offer.slots.get();
        let len = wire::length(message.len);
        let immediate = self.immediate.then_some(len.get());
        let write = SendOp::Write { addr, rkey: self.offer.rkey.get(), immediate };

        let header = credits.spend(if self.immediate { Kind::Data } else { Kind::Placed });
        let bytes = message.buffer.bytes_mut();
        bytes[..HEADER_LEN].copy_from_slice(header.as_bytes());
        let placed = (!self.immediate).then(|| {
            message.buffer.bytes_mut()[PLACED_AT..]
                .copy_from_slice(Placed { header, len }.as_bytes());
            message.buffer.share()
        });
        counters.posted(port.stage_send(
            index,
            message.buffer,
            0..message.len,
            write,
            message.load.packets,
        ));
        if let Some(buffer) = placed {
            counters.posted(port.stage_send(
                index,
                buffer,
                PLACED_AT..MAX_MESSAGE,
                SendOp::Send,
                0,
            ));
        }
    }
}
