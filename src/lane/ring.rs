//! `bulk = "write"`: large messages go by RDMA WRITE into a ring that the receiver offers.
//!
//! The rest of the lane treats a written message like a sent one. The two ways part only in
//! [`read_header`] and [`RemoteRing::stage`].
//!
//! The ring needs no flow control of its own. Every written message also spends a credit, through
//! its immediate data or the SEND behind it; a credit is granted only after the message before it
//! was delivered; and the ring has a slot for each receive of the largest window.

use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, IntoBytes};

use super::counters::{LaneCounters, PeerCounters};
use super::tx::Message;
use crate::buffer::{Cursor, TxPool};
use crate::fabric::{DeviceQueues, SendOp, WritableChunk};
use crate::link::Violation;
use crate::link::handshake::Features;
use crate::link::wire::{self, HEADER_LEN, Header, Kind, MAX_MESSAGE, Placed, RingOffer};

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
    fn take(&mut self, len: u32) -> Result<Cursor<'_>, Violation> {
        let slot = self.next;
        self.next = (slot + 1) % self.memory.ring.slots();
        self.memory.ring.read(slot, len as usize).ok_or(Violation::BadWrite)
    }
}

/// Reads a received message's header and kind, and leaves `message` at the body. The body of a
/// written message is in `ring`, and its kind is `data_kind`, as if it had been sent.
#[inline]
pub(super) fn read_header<'a>(
    message: &mut Cursor<'a>,
    immediate: Option<u32>,
    ring: &'a mut Option<LocalRing>,
    data_kind: Kind,
    counters: [&PeerCounters; 2],
) -> Result<(Header, Kind), Violation> {
    let (sent_header, len) = match immediate {
        Some(len) => (None, len),
        None => {
            let header: Header = wire::read(message)?;
            match header.kind()? {
                Kind::Placed => (Some(header), wire::read::<U32>(message)?.get()),
                kind => return Ok((header, kind)),
            }
        }
    };
    *message = ring.as_mut().ok_or(Violation::OutOfTurn)?.take(len)?;
    let written_header: Header = wire::read(message)?;
    if sent_header.is_none() && written_header.kind()? != data_kind {
        return Err(Violation::OutOfTurn);
    }
    for counters in counters {
        counters.rx.writes.add(1);
    }
    Ok((sent_header.unwrap_or(written_header), data_kind))
}

/// The ring that we write.
pub(super) struct RemoteRing {
    offer: RingOffer,
    immediate: bool,
    next: u32,
}

impl RemoteRing {
    /// Takes the peer's offer, on a connection with these features.
    pub fn new(offer: RingOffer, features: Features) -> Result<Self, Violation> {
        let immediate = features.contains(Features::WRITE_IMMEDIATE);
        let size = u64::from(offer.slots.get()) * MAX_MESSAGE as u64;
        let valid = size > 0 && offer.addr.get().checked_add(size).is_some();
        valid.then_some(Self { offer, immediate, next: 0 }).ok_or(Violation::BadWrite)
    }

    /// The work requests that writing a message takes.
    pub fn requests(&self) -> usize {
        2 - usize::from(self.immediate)
    }

    /// Whether `message` is one to write.
    pub fn takes(&self, message: &Message) -> bool {
        message.len >= SHORTEST && !message.shared
    }

    /// Stages `message`, which is ready for a SEND, as a WRITE to the next slot.
    pub fn stage(
        &mut self,
        queues: &mut DeviceQueues,
        index: usize,
        pool: &mut TxPool,
        message: Message,
        counters: &LaneCounters,
        peer: &PeerCounters,
    ) {
        peer.tx.writes.add(1);
        counters.total.tx.writes.add(1);
        let Message { mut buffer, len, load, .. } = message;
        let addr = self.offer.addr.get() + u64::from(self.next) * MAX_MESSAGE as u64;
        self.next = (self.next + 1) % self.offer.slots.get();
        let immediate = self.immediate.then_some(wire::length(len).get());
        let write = SendOp::Write { addr, rkey: self.offer.rkey.get(), immediate };

        let placed = (!self.immediate).then(|| {
            let (header, _) = Header::read_from_prefix(buffer.bytes()).expect("a buffer is longer");
            let header = header.with_kind(Kind::Placed);
            buffer.bytes_mut()[..HEADER_LEN].copy_from_slice(header.as_bytes());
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
