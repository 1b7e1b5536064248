//! Converts between the usual virtio-net header and the longer one of a TUN with UDP tunnel offload.

use zerocopy::little_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::{OFFLOAD_LEN, ip, link_len_before_ip, offload};

/// `struct virtio_net_hdr_v1_hash_tunnel`.
#[repr(C)]
#[derive(Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
pub struct LongHeader {
    short: offload::Header,
    /// A count of buffers and a flow hash, for virtual machines.
    unused: [u8; 10],
    outer_transport: U16,
    inner_network: U16,
}

impl LongHeader {
    pub const LEN: usize = size_of::<Self>();

    /// The header for the frame that begins with `start`. For a tunnel frame, the offset given for
    /// the outer UDP header is its true one, right after the IP header, plus `shift`.
    #[inline]
    pub fn new(start: &[u8], shift: u8) -> Option<Self> {
        let (short, packet) = offload::Header::read_from_prefix(start).ok()?;
        let mut header = Self { short, ..Self::default() };
        if header.is_tunnel() {
            let udp_start = ip::Header::read(packet)?.len() + usize::from(shift);
            header.outer_transport = u16::try_from(udp_start).ok()?.into();
            header.inner_network = header.short.hdr_len;
        }
        Some(header)
    }

    /// The header for the Ethernet frame that begins with `start`.
    #[inline]
    pub fn for_ethernet(start: &[u8]) -> Option<Self> {
        let (short, _) = offload::Header::read_from_prefix(start).ok()?;
        let mut header = Self { short, ..Self::default() };
        if header.is_tunnel() {
            header.outer_transport = transport_on_ethernet(start)?.into();
            header.inner_network = header.short.hdr_len;
        }
        Some(header)
    }

    /// A TAP may insert a VLAN tag as it is read, and leave that out of a tunnel frame's two
    /// offsets. The true place of the outer UDP header in `frame` shows whether it has.
    #[inline]
    pub fn count_inserted_tag(&mut self, frame: &[u8]) {
        const TAG_LEN: u16 = 4;
        if self.is_tunnel()
            && transport_on_ethernet(frame) == self.outer_transport.get().checked_add(TAG_LEN)
        {
            self.inner_network = self.inner_network.get().saturating_add(TAG_LEN).into();
        }
    }

    #[inline]
    pub fn is_tunnel(&self) -> bool {
        self.short.is_tunnel()
    }

    /// The header that the frame has everywhere else.
    #[inline]
    pub fn shortened(&self) -> [u8; OFFLOAD_LEN] {
        let hdr_len = if self.is_tunnel() { self.inner_network } else { self.short.hdr_len };
        zerocopy::transmute!(offload::Header { hdr_len, ..self.short })
    }
}

/// The offset of what follows the IP header of an Ethernet frame.
fn transport_on_ethernet(start: &[u8]) -> Option<u16> {
    let link_len = link_len_before_ip(start)?;
    (link_len + ip::Header::read(&start[OFFLOAD_LEN + link_len..])?.len()).try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::super::samples::{Sample, Wrapping};
    use super::*;

    #[test]
    fn only_a_tunnel_frame_has_offsets() {
        let inner = Sample { tcp: true, payload: 3000, ..Sample::default() };
        let tunnel = |v6| Wrapping::vxlan(v6).segmented(inner, 1000);
        for (frame, shift, offsets) in [
            (inner.segmented(1000), 14, [0, 0, 0, 0]),
            (tunnel(false), 0, [20, 0, 50, 0]),
            (tunnel(false), 14, [34, 0, 50, 0]),
            (tunnel(true), 0, [40, 0, 70, 0]),
        ] {
            let mut header = LongHeader::new(&frame, shift).unwrap();
            assert_eq!(header.as_bytes(), [&frame[..OFFLOAD_LEN], &[0; 10], &offsets].concat());
            if header.is_tunnel() {
                header.short.hdr_len = 102.into();
            }
            assert_eq!(header.shortened(), frame[..OFFLOAD_LEN]);
        }
    }
}
