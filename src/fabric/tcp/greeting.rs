//! The one frame that each side sends before any message, in place of rdma_cm's private data.

use crate::fabric::verbs::{ADDRESS_LEN, OPTIONS_LEN};
use crate::fabric::{MAX_ACCEPT_DATA, MAX_CONNECT_DATA, MAX_REJECT_DATA};

const MAGIC: &[u8; 4] = b"rctn";
const HEADER: usize = MAGIC.len() + 2;

/// More than any greeting's length, so that a read of this size shows trailing bytes.
pub(super) const READ_SIZE: usize = HEADER + ADDRESS_LEN + MAX_ACCEPT_DATA + OPTIONS_LEN + 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Request = 1,
    Accept = 2,
    Reject = 3,
    /// The two set-up kinds open an RDMA connection. Their data starts with the queue pair's address.
    SetupRequest = 4,
    SetupAccept = 5,
    /// Asks the caller to repeat its set-up request, with its queue pair's options at the end.
    SendOptions = 6,
}

impl Kind {
    const ALL: [Self; 6] = [
        Self::Request,
        Self::Accept,
        Self::Reject,
        Self::SetupRequest,
        Self::SetupAccept,
        Self::SendOptions,
    ];

    fn max_data(self) -> usize {
        match self {
            Self::Request => MAX_CONNECT_DATA,
            Self::Accept => MAX_ACCEPT_DATA,
            Self::Reject => MAX_REJECT_DATA,
            Self::SetupRequest => ADDRESS_LEN + MAX_CONNECT_DATA + OPTIONS_LEN,
            Self::SetupAccept => ADDRESS_LEN + MAX_ACCEPT_DATA + OPTIONS_LEN,
            Self::SendOptions => 0,
        }
    }
}

/// The frame, unless `data` is too long for its kind.
pub(super) fn encode(kind: Kind, data: &[u8]) -> Option<Vec<u8>> {
    let len = u8::try_from(data.len()).ok().filter(|_| data.len() <= kind.max_data())?;
    Some([MAGIC, &[kind as u8, len][..], data].concat())
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Decoded<'a> {
    Partial,
    Whole(Kind, &'a [u8]),
    Malformed,
}

/// Decodes all the bytes received so far. Nothing may follow a greeting until it is answered.
pub(super) fn decode(bytes: &[u8]) -> Decoded<'_> {
    let Some((header, data)) = bytes.split_first_chunk::<HEADER>() else { return Decoded::Partial };
    let [magic @ .., code, len] = *header;
    let len = usize::from(len);
    match Kind::ALL.into_iter().find(|kind| *kind as u8 == code) {
        Some(kind) if magic == *MAGIC && len <= kind.max_data() && data.len() <= len => {
            if data.len() == len { Decoded::Whole(kind, data) } else { Decoded::Partial }
        }
        _ => Decoded::Malformed,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn greetings_keep_their_bytes() {
        assert_eq!(encode(Kind::Request, b"ab").unwrap(), b"rctn\x01\x02ab");
        assert_eq!(encode(Kind::Accept, b"").unwrap(), b"rctn\x02\x00");
        assert_eq!(encode(Kind::Reject, b"c").unwrap(), b"rctn\x03\x01c");
        assert_eq!(encode(Kind::Request, &[1; MAX_CONNECT_DATA + 1]), None);
    }

    #[test]
    fn only_a_whole_greeting_and_nothing_more_is_taken() {
        let frame = b"rctn\x01\x02ab";
        (0..frame.len()).for_each(|len| assert_eq!(decode(&frame[..len]), Decoded::Partial));
        assert_eq!(decode(frame), Decoded::Whole(Kind::Request, b"ab"));
        for bad in [&b"rctn\x01\x02abc"[..], b"rctn\x07\x00", b"rctn\x01\x39", b"GET / HTTP/1.1"] {
            assert_eq!(decode(bad), Decoded::Malformed);
        }
    }
}
