//! The virtio-net header: the checksum and segmentation work still to be done on a frame.

use etherparse::{IpNumber, TcpHeader, UdpHeader};
use zerocopy::little_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::{Malformed, ip};

/// The length of the header in front of every packet.
pub const OFFLOAD_LEN: usize = size_of::<Header>();

pub(super) const NEEDS_CHECKSUM: u8 = 1;
/// Set on forwarded packets that a card has verified. The receiving TUN ignores it.
const CHECKSUM_VALID: u8 = 2;
/// The outer UDP header of a tunnel frame has a checksum, which is unfinished too.
pub(super) const TUNNEL_CHECKSUM: u8 = 8;

const GSO_NONE: u8 = 0;
pub(super) const GSO_TCP4: u8 = 1;
pub(super) const GSO_TCP6: u8 = 4;
pub(super) const GSO_UDP: u8 = 5;
/// Added to one of the above, for a UDP tunnel over IPv4 or over IPv6.
pub(super) const GSO_TUNNEL4: u8 = 0x20;
pub(super) const GSO_TUNNEL6: u8 = 0x40;
const GSO_TUNNEL: u8 = GSO_TUNNEL4 | GSO_TUNNEL6;
pub(super) const GSO_ECN: u8 = 0x80;

bitflags::bitflags! {
    /// A set of offloads. The bits are part of the wire protocol.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Offloads: u32 {
        /// Transport checksums may be left unfinished.
        const CHECKSUM = 1;
        /// TCP segmentation, over IPv4 and IPv6 and with ECN.
        const TSO = 2;
        /// UDP segmentation.
        const USO = 4;
        /// Either segmentation inside a UDP tunnel, with or without an outer checksum.
        const UDP_TUNNEL = 8;
    }
}

impl Offloads {
    pub const NONE: Self = Self::empty();
    pub const ALL: Self = Self::all();

    /// What the setting `offload` asks for.
    pub fn all_if(offload: bool) -> Self {
        if offload { Self::ALL } else { Self::NONE }
    }
}

/// `struct virtio_net_hdr`. Offsets count from the start of the IP packet.
#[repr(C)]
#[derive(Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
pub(super) struct Header {
    pub flags: u8,
    pub gso_type: u8,
    /// A hint for the kernel's allocation, and not the length of any protocol header. In a tunnel
    /// frame, where the inner IP header starts.
    pub hdr_len: U16,
    pub gso_size: U16,
    pub csum_start: U16,
    pub csum_offset: U16,
}

impl Header {
    /// The offloads that the frame relies on, if this header suits the packet behind it.
    #[inline]
    pub fn needs(&self, ip: ip::Header) -> Result<Offloads, Malformed> {
        let flags =
            NEEDS_CHECKSUM | if self.is_tunnel() { TUNNEL_CHECKSUM } else { CHECKSUM_VALID };
        if self.flags & !flags != 0 || usize::from(self.hdr_len) > ip.packet_len() {
            return Err(Malformed);
        }
        let checksum = match self.checksum() {
            None => Offloads::NONE,
            // The kernel writes the checksum where it is told to. Inside the IP header, that would
            // change the source address after it has been checked.
            Some((start, field)) if start >= ip.len() && field + 2 <= ip.packet_len() => {
                Offloads::CHECKSUM
            }
            Some(_) => return Err(Malformed),
        };
        if !self.is_segmented() {
            return Ok(checksum);
        }
        let segmentation = match self.segmentation() {
            _ if self.gso_size == 0 || ip.is_fragment() => return Err(Malformed),
            GSO_TCP4 | GSO_TCP6 => Offloads::TSO,
            GSO_UDP if self.gso_type & GSO_ECN == 0 => Offloads::USO,
            _ => return Err(Malformed),
        };
        let tunnel = match (self.gso_type & GSO_TUNNEL, ip) {
            (0, _) if self.can_segment(ip) => Offloads::NONE,
            _ if checksum == Offloads::NONE => return Err(Malformed),
            (GSO_TUNNEL4, ip::Header::V4(_)) | (GSO_TUNNEL6, ip::Header::V6(_)) => {
                Offloads::UDP_TUNNEL
            }
            _ => return Err(Malformed),
        };
        Ok(segmentation | tunnel | Offloads::CHECKSUM)
    }

    /// The offloads needed by a frame that is not segmented, and whose `len` bytes need not be IP.
    #[inline]
    pub fn needs_unsegmented(&self, len: usize) -> Result<Offloads, Malformed> {
        match self.checksum() {
            _ if self.flags & !(NEEDS_CHECKSUM | CHECKSUM_VALID) != 0 => Err(Malformed),
            None => Ok(Offloads::NONE),
            Some((_, field)) if field + 2 <= len => Ok(Offloads::CHECKSUM),
            Some(_) => Err(Malformed),
        }
    }

    /// Makes the offsets count from behind a header of `len` bytes, which holds no checksum.
    #[inline]
    pub fn skip(&mut self, len: usize) -> Result<(), Malformed> {
        let len = u16::try_from(len).map_err(|_| Malformed)?;
        self.hdr_len = self.hdr_len.get().saturating_sub(len).into();
        if self.checksum().is_some() {
            self.csum_start = self.csum_start.get().checked_sub(len).ok_or(Malformed)?.into();
        }
        Ok(())
    }

    #[inline]
    fn segmentation(&self) -> u8 {
        self.gso_type & !(GSO_ECN | GSO_TUNNEL)
    }

    /// Whether the segmentation suits the packet of `ip`, which in a tunnel is the inner one.
    #[inline]
    pub fn can_segment(&self, ip: ip::Header) -> bool {
        let tcp = if matches!(ip, ip::Header::V4(_)) { GSO_TCP4 } else { GSO_TCP6 };
        [tcp, GSO_UDP].contains(&self.segmentation()) && !ip.is_fragment()
    }

    /// The protocol of a segmented frame's segments.
    #[inline]
    pub fn protocol(&self) -> IpNumber {
        if self.segmentation() == GSO_UDP { IpNumber::UDP } else { IpNumber::TCP }
    }

    /// Whether the unfinished checksum is that of a whole TCP or UDP header right behind `ip`,
    /// which starts at `at`.
    #[inline]
    pub fn checksum_follows(&self, ip: ip::Header, at: usize) -> bool {
        let (field, len) = match ip.protocol() {
            IpNumber::TCP => (ip::TCP_CHECKSUM, TcpHeader::MIN_LEN),
            IpNumber::UDP => (ip::UDP_CHECKSUM, UdpHeader::LEN),
            _ => return false,
        };
        let start = at + ip.len();
        self.checksum() == Some((start, start + field))
            && ip.len() + len <= ip.packet_len()
            && !ip.is_fragment()
            && (!self.is_segmented() || self.protocol() == ip.protocol())
    }

    /// Where an unfinished checksum starts, and where its field lies.
    #[inline]
    pub fn checksum(&self) -> Option<(usize, usize)> {
        let start = usize::from(self.csum_start);
        (self.flags & NEEDS_CHECKSUM != 0).then(|| (start, start + usize::from(self.csum_offset)))
    }

    /// Whether the frame is to be split into several packets.
    pub fn is_segmented(&self) -> bool {
        self.gso_type != GSO_NONE
    }

    /// Whether those packets travel in a UDP tunnel.
    #[inline]
    pub fn is_tunnel(&self) -> bool {
        self.gso_type & GSO_TUNNEL != 0
    }
}

/// Has the kernel keep a large frame in pages. Given no `hdr_len`, Linux before 6.6 allocates the
/// whole frame in one piece, unless it has an unfinished checksum. `start` is the frame's.
#[inline]
pub fn ask_for_pages(start: &mut [u8], frame_len: usize) {
    const ONE_PAGE: usize = 4096;
    const LINEAR_PART: u16 = 128;
    if frame_len > ONE_PAGE
        && let Ok((header, _)) = Header::mut_from_prefix(start)
        && header.hdr_len == 0
        && header.checksum().is_none()
    {
        header.hdr_len = LINEAR_PART.into();
    }
}

/// Starts a frame that relies on no offload, and returns the room for its `len`-byte packet.
pub(super) fn plain_frame(out: &mut [u8], len: usize) -> Option<&mut [u8]> {
    let (header, packet) = out.get_mut(..OFFLOAD_LEN + len)?.split_at_mut(OFFLOAD_LEN);
    header.fill(0);
    Some(packet)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_large_plain_frame_without_a_hint_is_given_one() {
        let hint = |flags, hdr_len: u16, len| {
            let mut header = Header { flags, hdr_len: hdr_len.into(), ..Header::default() };
            ask_for_pages(header.as_mut_bytes(), len);
            header.hdr_len.get()
        };
        let hints =
            [hint(0, 0, 9000), hint(0, 0, 1500), hint(0, 40, 9000), hint(NEEDS_CHECKSUM, 0, 9000)];
        assert_eq!(hints, [128, 0, 40, 0]);
    }

    #[test]
    fn unknown_bits_are_dropped() {
        let offloads = Offloads::from_bits_truncate(0xf5);
        assert_eq!(offloads.bits(), 5);
        assert_eq!(crate::link::names(offloads), ["checksum", "uso"]);
        assert_eq!(offloads & (Offloads::TSO | Offloads::USO), Offloads::USO);
        assert!(!offloads.contains(Offloads::CHECKSUM | Offloads::TSO));
    }
}
