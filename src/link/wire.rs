//! The messages that cross an established connection, and the protocol's limits.
//!
//! Every number is little-endian. Unknown flags are sent as zero and ignored.

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use super::Violation;
use super::seal::TAG_LEN;
use crate::buffer::{CAPACITY, Cursor, Ring};
use crate::packet::OFFLOAD_LEN;

/// The receives that a connection starts with, and never falls below.
pub const MIN_WINDOW: u32 = 4;
/// The most credits that a peer may hold.
pub const MAX_WINDOW: u32 = 1024;
/// The most receipts in one header, and the most that a sender waits for at once.
pub const MAX_RECEIPTS: usize = 7;
/// The most connections between two nodes.
pub const MAX_CONNECTIONS: usize = 32;

pub const HEADER_LEN: usize = size_of::<Header>();
/// The length that precedes each frame of a data message.
pub const LENGTH_LEN: usize = size_of::<U16>();
/// Where the first frame of a data message starts.
pub const FIRST_FRAME: usize = HEADER_LEN + LENGTH_LEN;
/// What a message with one IP packet is longer than the packet.
pub const OVERHEAD: usize = FIRST_FRAME + OFFLOAD_LEN;
/// A message with a packet of the largest MTU. One byte more would take a further packet on the
/// wire and a further page at the receiver, so packing stops here too.
pub const FULL_MESSAGE: usize = 65_536;
const _: () = assert!(FULL_MESSAGE == 65_520 + OVERHEAD);
/// The longest message, without a tag.
pub const MAX_MESSAGE: usize = Ring::SLOT;
pub const MAX_SEALED: usize = MAX_MESSAGE + TAG_LEN;
const _: () = assert!(MAX_SEALED <= CAPACITY);
/// The longest body of a message without packets, any tag included. With its header it fits a
/// receive's head.
pub const MAX_CONTROL_BODY: usize = 4096 - HEADER_LEN;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Kind {
    /// One or more frames, each behind its length.
    Data = 1,
    /// Nothing but the header. Also the keepalive.
    Credit = 2,
    /// The last step of the handshake.
    Confirm = 3,
    /// A [`RingOffer`].
    Ring = 4,
    /// The length of the data message that was just written to the ring.
    Placed = 5,
    /// [`Record`](super::control::Record)s.
    Control = 6,
    /// As `Data`, with Ethernet frames. A connection carries one of the two.
    Ethernet = 7,
}

/// The start of every message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Header {
    kind: u8,
    flags: u8,
    credit: U16,
}

impl Header {
    const GRANT: u8 = 1;
    const WANTS_CREDIT: u8 = 2;
    const WANTS_RECEIPT: u8 = 4;
    /// The three bits from this one on hold a number of receipts.
    const RECEIPTS_SHIFT: u8 = 3;

    /// `grant` is the number of receives that the sender has ever posted, wrapping. A broadcast
    /// has none, since the same bytes go to every peer. `wants_credit` asks for a larger window.
    pub fn new(kind: Kind, grant: Option<u16>, wants_credit: bool) -> Self {
        let flags = (u8::from(grant.is_some()) * Self::GRANT)
            | (u8::from(wants_credit) * Self::WANTS_CREDIT);
        Self { kind: kind as u8, flags, credit: grant.unwrap_or(0).into() }
    }

    /// Asks for a receipt once this message is delivered, and gives `count` for earlier messages.
    #[must_use]
    pub fn with_receipts(mut self, wanted: bool, count: usize) -> Self {
        let count = u8::try_from(count & MAX_RECEIPTS).expect("three bits");
        self.flags |= (u8::from(wanted) * Self::WANTS_RECEIPT) | (count << Self::RECEIPTS_SHIFT);
        self
    }

    #[must_use]
    pub fn with_kind(self, kind: Kind) -> Self {
        Self { kind: kind as u8, ..self }
    }

    pub fn wants_receipt(&self) -> bool {
        self.flags & Self::WANTS_RECEIPT != 0
    }

    pub fn receipts(&self) -> usize {
        usize::from(self.flags >> Self::RECEIPTS_SHIFT) & MAX_RECEIPTS
    }

    pub fn kind(&self) -> Result<Kind, Violation> {
        [
            Kind::Data,
            Kind::Credit,
            Kind::Confirm,
            Kind::Ring,
            Kind::Placed,
            Kind::Control,
            Kind::Ethernet,
        ]
        .into_iter()
        .find(|&kind| kind as u8 == self.kind)
        .ok_or(Violation::UnknownKind(self.kind))
    }

    pub fn grant(&self) -> Option<u16> {
        (self.flags & Self::GRANT != 0).then(|| self.credit.get())
    }

    pub fn wants_credit(&self) -> bool {
        self.flags & Self::WANTS_CREDIT != 0
    }
}

/// Where the peer may write large messages: message `n` goes to slot `n mod slots`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct RingOffer {
    pub addr: U64,
    pub rkey: U32,
    pub slots: U32,
}

/// Sent after a WRITE on devices that have no immediate data.
#[derive(Clone, Copy, Debug, IntoBytes, Immutable)]
#[repr(C)]
pub struct Placed {
    pub header: Header,
    pub len: U32,
}

/// Takes a private copy of the next field of a message.
pub fn read<T: FromBytes + IntoBytes>(message: &mut Cursor) -> Result<T, Violation> {
    let mut value = <T as FromZeros>::new_zeroed();
    message.read(value.as_mut_bytes()).then_some(value).ok_or(Violation::Truncated)
}

/// Reads the length of a data message's next frame, and checks that the message holds the frame.
pub fn frame_len(message: &mut Cursor) -> Result<usize, Violation> {
    let len = match read::<U16>(message)?.get() {
        0 => message.remaining(),
        len => len.into(),
    };
    (len > OFFLOAD_LEN && len <= message.remaining()).then_some(len).ok_or(Violation::Truncated)
}

/// What precedes a frame. One that is too long for the field gets zero, and must end its message.
pub fn frame_prefix(len: usize) -> U16 {
    u16::try_from(len).unwrap_or(0).into()
}

/// The field for a message's length, which is at most [`MAX_MESSAGE`].
pub fn length(len: usize) -> U32 {
    u32::try_from(len).expect("no message comes near 4 GiB").into()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::buffer::Span;

    fn cursor(bytes: &[u8]) -> Cursor<'_> {
        Span::from(bytes).into()
    }

    #[test]
    fn golden_bytes() {
        let header =
            |kind, grant, wants_credit| Header::new(kind, grant, wants_credit).as_bytes().to_vec();
        assert_eq!(header(Kind::Data, Some(0x0201), true), [1, 3, 1, 2]);
        assert_eq!(header(Kind::Data, None, false), [1, 0, 0, 0]);
        assert_eq!(header(Kind::Credit, Some(5), false), [2, 1, 5, 0]);
        assert_eq!(header(Kind::Confirm, Some(4), false), [3, 1, 4, 0]);
        assert_eq!(header(Kind::Ring, Some(6), false), [4, 1, 6, 0]);
        assert_eq!(header(Kind::Control, Some(7), false), [6, 1, 7, 0]);
        assert_eq!(header(Kind::Ethernet, None, false), [7, 0, 0, 0]);
        let receipts = Header::new(Kind::Credit, Some(5), false).with_receipts(true, 6);
        assert_eq!(receipts.as_bytes(), [2, 0b11_0101, 5, 0]);
        assert_eq!((receipts.wants_receipt(), receipts.receipts()), (true, 6));
        assert_eq!(frame_prefix(65_530).as_bytes(), [0xfa, 0xff]);
        assert_eq!(frame_prefix(65_545).as_bytes(), [0, 0]);

        let offer =
            RingOffer { addr: 0x0807_0605_0403_0201.into(), rkey: 9.into(), slots: 64.into() };
        assert_eq!(offer.as_bytes(), [1, 2, 3, 4, 5, 6, 7, 8, 9, 0, 0, 0, 64, 0, 0, 0]);
        let placed = Placed { header: Header::new(Kind::Placed, Some(7), false), len: length(258) };
        assert_eq!(placed.as_bytes(), [5, 1, 7, 0, 2, 1, 0, 0]);
    }

    #[test]
    fn unknown_flags_are_ignored_and_unknown_kinds_are_not() {
        let header: Header = read(&mut cursor(&[2, 0xfd, 5, 0])).unwrap();
        assert_eq!(
            (header.kind(), header.grant(), header.wants_credit()),
            (Ok(Kind::Credit), Some(5), false)
        );
        let header: Header = read(&mut cursor(&[8, 0, 0, 0])).unwrap();
        assert_eq!(header.kind(), Err(Violation::UnknownKind(8)));
    }

    #[test]
    fn a_frame_must_fit_its_message_and_hold_a_packet() {
        let message = |len: u8, present| [&[len, 0][..], &vec![0; present]].concat();
        assert_eq!(frame_len(&mut cursor(&message(30, 30))), Ok(30));
        assert_eq!(frame_len(&mut cursor(&message(30, 29))), Err(Violation::Truncated));
        assert_eq!(frame_len(&mut cursor(&message(10, 10))), Err(Violation::Truncated));
        assert_eq!(frame_len(&mut cursor(&[30])), Err(Violation::Truncated));
        assert_eq!(frame_len(&mut cursor(&message(0, 65_545))), Ok(65_545));
        assert_eq!(frame_len(&mut cursor(&message(0, 10))), Err(Violation::Truncated));
    }
}
