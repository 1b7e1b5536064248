//! The fixed part of an IP header, read in place, and the Internet checksum.

use std::net::IpAddr;

use etherparse::IpNumber;
use etherparse::checksum::Sum16BitWords;

use super::Malformed;

pub(super) const V4_LEN: usize = 20;
pub(super) const V6_LEN: usize = 40;

/// Where IPv4 keeps its flags and fragment offset, and the bits of that word.
pub(super) const FRAGMENT_WORD: usize = 6;
const DONT_FRAGMENT: u16 = 0x4000;
pub(super) const MORE_FRAGMENTS: u16 = 0x2000;
pub(super) const FRAGMENT_OFFSET: u16 = 0x1fff;

/// Where TCP and UDP keep their checksums, and UDP its length.
pub(super) const TCP_CHECKSUM: usize = 16;
pub(super) const UDP_CHECKSUM: usize = 6;
pub(super) const UDP_LENGTH: usize = 4;

/// A header whose lengths agree with its packet. It needs no byte beyond the fixed part, so that a
/// received packet can be checked from a short copy.
#[derive(Clone, Copy, Debug)]
pub(super) enum Header<'a> {
    V4(&'a [u8; V4_LEN]),
    V6(&'a [u8; V6_LEN]),
}

impl<'a> Header<'a> {
    /// `start` is the beginning of a packet of `packet_len` bytes.
    #[inline]
    pub fn parse(start: &'a [u8], packet_len: usize) -> Result<Self, Malformed> {
        Self::read(start)
            .filter(|ip| ip.packet_len() == packet_len && (V4_LEN..=packet_len).contains(&ip.len()))
            .ok_or(Malformed)
    }

    /// The header of a packet whose lengths have been checked before.
    #[inline]
    pub fn read(start: &'a [u8]) -> Option<Self> {
        match start.first()? >> 4 {
            4 => start.first_chunk().map(Self::V4),
            6 => start.first_chunk().map(Self::V6),
            _ => None,
        }
    }

    /// The length with IPv4's options, but without IPv6's extension headers.
    #[inline]
    pub fn len(self) -> usize {
        match self {
            Self::V4(bytes) => usize::from(bytes[0] & 0xf) * 4,
            Self::V6(_) => V6_LEN,
        }
    }

    #[inline]
    pub fn packet_len(self) -> usize {
        match self {
            Self::V4(bytes) => word(bytes, 2).into(),
            Self::V6(bytes) => V6_LEN + usize::from(word(bytes, 4)),
        }
    }

    /// What follows this header.
    #[inline]
    pub fn protocol(self) -> IpNumber {
        match self {
            Self::V4(bytes) => IpNumber(bytes[9]),
            Self::V6(bytes) => IpNumber(bytes[6]),
        }
    }

    /// The source, then the destination.
    #[inline]
    pub fn addresses(self) -> &'a [u8] {
        match self {
            Self::V4(bytes) => &bytes[12..],
            Self::V6(bytes) => &bytes[8..],
        }
    }

    #[inline]
    pub fn source(self) -> IpAddr {
        self.address(0)
    }

    #[inline]
    pub fn destination(self) -> IpAddr {
        self.address(1)
    }

    #[inline]
    fn address(self, which: usize) -> IpAddr {
        match self {
            Self::V4(_) => self.addresses().as_chunks::<4>().0[which].into(),
            Self::V6(_) => self.addresses().as_chunks::<16>().0[which].into(),
        }
    }

    /// Whether this is a fragment of an IPv4 datagram.
    #[inline]
    pub fn is_fragment(self) -> bool {
        matches!(self, Self::V4(bytes)
            if word(bytes, FRAGMENT_WORD) & (MORE_FRAGMENTS | FRAGMENT_OFFSET) != 0)
    }

    /// Whether a router may fragment the packet.
    #[inline]
    pub fn may_fragment(self) -> bool {
        matches!(self, Self::V4(bytes) if word(bytes, FRAGMENT_WORD) & DONT_FRAGMENT == 0)
    }
}

/// The big-endian word at `at`.
#[inline]
pub(super) fn word(bytes: &[u8], at: usize) -> u16 {
    u16::from_be_bytes([bytes[at], bytes[at + 1]])
}

pub(super) fn set_word(bytes: &mut [u8], at: usize, value: u16) {
    bytes[at..at + 2].copy_from_slice(&value.to_be_bytes());
}

/// Sets the length and the checksum of an IPv4 `header` for a packet of `len` bytes.
pub(super) fn finish_v4(header: &mut [u8], len: u16) {
    set_word(header, 2, len);
    set_word(header, 10, 0);
    let sum = Sum16BitWords::new().add_slice(header).ones_complement();
    set_word(header, 10, u16::from_be(sum));
}

/// The transport checksum of `bytes`, whose checksum field holds the sum of the pseudo-header.
/// The checksum is never zero, which UDP takes for no checksum.
pub(super) fn transport_checksum(bytes: &[u8]) -> u16 {
    u16::from_be(Sum16BitWords::new().add_slice(bytes).to_ones_complement_with_no_zero())
}
