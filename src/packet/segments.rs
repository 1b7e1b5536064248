//! TCP and UDP segmentation in software, also inside a UDP tunnel.

use etherparse::checksum::Sum16BitWords;
use etherparse::{IpNumber, TcpHeader, UdpHeader};

use super::ip::{self, TCP_CHECKSUM, UDP_CHECKSUM, UDP_LENGTH, set_word, word};
use super::offload::{TUNNEL_CHECKSUM, plain_frame};
use super::tunnel::Tunnel;
use super::{Frame, Malformed, OFFLOAD_LEN};

const TCP_SEQUENCE: usize = 4;
const TCP_DATA_OFFSET: usize = 12;
const TCP_FLAGS: usize = 13;

const FIN: u8 = 0x01;
const PSH: u8 = 0x08;
const CWR: u8 = 0x80;

/// Where the transport header of a segmented frame lies in its packet.
#[derive(Clone, Copy, Debug)]
pub(super) struct Transport {
    protocol: IpNumber,
    start: usize,
    checksum: usize,
    end: usize,
}

impl Transport {
    #[inline]
    pub fn find(frame: &Frame) -> Result<Self, Malformed> {
        let protocol = frame.offload.protocol();
        let checksum = if protocol == IpNumber::UDP { UDP_CHECKSUM } else { TCP_CHECKSUM };
        let start = match frame.offload.checksum() {
            Some((start, field)) if field == start + checksum => start,
            // A card that merges packets may have verified their checksums instead.
            None if frame.ip.protocol() == protocol => frame.ip.len(),
            _ => return Err(Malformed),
        };
        let len = if protocol == IpNumber::UDP {
            Some(UdpHeader::LEN)
        } else {
            let words = frame.packet.get(start + TCP_DATA_OFFSET);
            words.map(|words| usize::from(words >> 4) * 4).filter(|&len| len >= TcpHeader::MIN_LEN)
        };
        let end = len.map(|len| start + len).filter(|&end| end <= frame.ip.packet_len());
        Ok(Self { protocol, start, checksum: start + checksum, end: end.ok_or(Malformed)? })
    }

    /// How many packets the frame's payload fills.
    pub fn segments(&self, frame: &Frame) -> usize {
        (frame.ip.packet_len() - self.end).div_ceil(frame.offload.gso_size.into())
    }

    /// The length of the first packet that the frame is split into.
    pub fn longest_segment(&self, frame: &Frame) -> usize {
        frame.packet.len().min(self.end + usize::from(frame.offload.gso_size))
    }
}

/// The packets that a segmented frame is split into.
#[derive(Debug)]
pub(super) struct Segments<'a> {
    frame: Frame<'a>,
    transport: Transport,
    tunnel: Option<Tunnel<'a>>,
    /// The sum of the pseudo-header without its length.
    pseudo_header: u16,
    /// How many packets have been written.
    written: u16,
}

impl<'a> Segments<'a> {
    pub fn new(frame: &Frame<'a>, transport: Transport) -> Result<Self, Malformed> {
        let pseudo_header = if frame.offload.checksum().is_some() {
            // The sender's own sum is right even where a routing header hides the destination.
            let len = u16::try_from(frame.packet.len() - transport.start).map_err(|_| Malformed)?;
            add(word(frame.packet, transport.checksum), !len)
        } else {
            let addresses = Sum16BitWords::new().add_slice(frame.ip.addresses());
            add(!u16::from_be(addresses.ones_complement()), transport.protocol.0.into())
        };
        let tunnel = frame.offload.is_tunnel().then(|| Tunnel::find(frame)).transpose()?;
        Ok(Self { frame: *frame, transport, tunnel, pseudo_header, written: 0 })
    }

    pub fn next(&mut self, out: &mut [u8]) -> Option<usize> {
        let Transport { protocol, start, checksum, end } = self.transport;
        let (headers, payload) = self.frame.packet.split_at(end);
        let size = usize::from(self.frame.offload.gso_size);
        let offset = usize::from(self.written) * size;
        let rest = payload.get(offset..).filter(|rest| !rest.is_empty() || offset == 0)?;
        let (data, rest) = rest.split_at(size.min(rest.len()));

        let len = end + data.len();
        let packet = plain_frame(out, len)?;
        packet[..end].copy_from_slice(headers);
        packet[end..].copy_from_slice(data);

        self.finish_ip(self.frame.ip, packet)?;

        let transport_len = (len - start).try_into().ok()?;
        let header = &mut packet[start..end];
        if protocol == IpNumber::UDP {
            set_word(header, UDP_LENGTH, transport_len);
        } else {
            let sequence = header[TCP_SEQUENCE..].first_chunk_mut()?;
            let advanced = u32::from_be_bytes(*sequence).wrapping_add(offset.try_into().ok()?);
            *sequence = advanced.to_be_bytes();
            if offset > 0 {
                header[TCP_FLAGS] &= !CWR;
            }
            if !rest.is_empty() {
                header[TCP_FLAGS] &= !(FIN | PSH);
            }
        }
        let pseudo_header = add(self.pseudo_header, transport_len);
        set_word(packet, checksum, pseudo_header);
        let sum = ip::transport_checksum(&packet[start..]);
        set_word(packet, checksum, sum);
        if let Some(tunnel) = self.tunnel {
            self.finish_ip(tunnel.inner, &mut packet[tunnel.inner_start..])?;
            self.finish_outer_udp(tunnel, packet, pseudo_header)?;
        }

        self.written += 1;
        Some(OFFLOAD_LEN + len)
    }

    /// Sets the length in the copy of `header` that starts `packet`, and for IPv4 the id and checksum.
    fn finish_ip(&self, header: ip::Header, packet: &mut [u8]) -> Option<()> {
        let len = packet.len();
        match header {
            ip::Header::V4(first) => {
                set_word(packet, 4, word(first, 4).wrapping_add(self.written));
                ip::finish_v4(&mut packet[..header.len()], len.try_into().ok()?);
            }
            ip::Header::V6(_) => set_word(packet, 4, (len - ip::V6_LEN).try_into().ok()?),
        }
        Some(())
    }

    /// Sets the length and the checksum of the tunnel's UDP header, once all later bytes are final.
    fn finish_outer_udp(
        &self,
        tunnel: Tunnel,
        packet: &mut [u8],
        inner_pseudo_header: u16,
    ) -> Option<()> {
        let len = (packet.len() - tunnel.udp_start).try_into().ok()?;
        let headers = &mut packet[tunnel.udp_start..self.transport.start];
        let whole_len = word(headers, UDP_LENGTH);
        set_word(headers, UDP_LENGTH, len);
        if self.frame.offload.flags & TUNNEL_CHECKSUM != 0 {
            let pseudo_header = add(add(word(headers, UDP_CHECKSUM), !whole_len), len);
            // Bytes with a finished checksum add up to the complement of their pseudo-header, so
            // the payload is not summed again. At an odd offset, the halves of that sum swap.
            let rest = !inner_pseudo_header;
            let rest = if headers.len().is_multiple_of(2) { rest } else { rest.swap_bytes() };
            set_word(headers, UDP_CHECKSUM, add(pseudo_header, rest));
            let sum = ip::transport_checksum(headers);
            set_word(headers, UDP_CHECKSUM, sum);
        }
        Some(())
    }
}

/// Ones' complement addition.
fn add(a: u16, b: u16) -> u16 {
    let (sum, carry) = a.overflowing_add(b);
    sum + u16::from(carry)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::super::Offloads;
    use super::super::samples::{self, Sample, Wrapping};

    /// The packets that a sender without offloads would have built.
    fn one_by_one(whole: Sample, size: usize) -> impl Iterator<Item = Sample> {
        let offsets = (0..whole.payload.max(1)).step_by(size);
        let segment = move |(offset, index): (usize, u16)| Sample {
            payload: size.min(whole.payload - offset),
            id: whole.id.wrapping_add(index),
            sequence: whole.sequence.wrapping_add(offset.try_into().unwrap()),
            cwr: whole.cwr && offset == 0,
            last: whole.last && offset + size >= whole.payload,
            ..whole
        };
        offsets.zip(0..).map(segment)
    }

    fn expected(whole: Sample, size: usize) -> Vec<Vec<u8>> {
        one_by_one(whole, size).map(|segment| segment.finished()).collect()
    }

    #[test]
    fn the_largest_frame_is_cut_into_single_bytes() {
        let whole = Sample { payload: 65_507, id: 65_000, ..Sample::default() };
        assert!(samples::pieces(&whole.segmented(1), 576, Offloads::NONE) == expected(whole, 1));
    }

    proptest! {
        #[test]
        fn segments_equal_packets_built_one_by_one(
            whole in samples::any_sample(),
            size in 1..1500_usize,
        ) {
            let pieces = samples::pieces(&whole.segmented(size), 9000, Offloads::CHECKSUM);
            prop_assert_eq!(pieces, expected(whole, size));
        }

        #[test]
        fn segments_in_a_tunnel_equal_packets_built_one_by_one(
            wrapping in samples::any_wrapping(),
            whole in samples::any_sample(),
            size in 1..1500_usize,
        ) {
            let wrap = |(segment, index)| {
                let outer = Sample { id: wrapping.outer.id.wrapping_add(index), ..wrapping.outer };
                Wrapping { outer, ..wrapping }.finished(segment)
            };
            let expected: Vec<_> = one_by_one(whole, size).zip(0..).map(wrap).collect();
            let offloads = Offloads::CHECKSUM | Offloads::TSO | Offloads::USO;
            let pieces = samples::pieces(&wrapping.segmented(whole, size), 9000, offloads);
            prop_assert_eq!(pieces, expected);
        }

        #[test]
        fn a_frame_with_a_verified_checksum_is_cut_too(whole in samples::any_sample()) {
            let whole = Sample { options: whole.options && !whole.v6, ..whole };
            let mut frame = whole.finished();
            frame[..6].copy_from_slice(&whole.segmented(333)[..6]);
            frame[0] = 2;
            prop_assert_eq!(samples::pieces(&frame, 9000, Offloads::NONE), expected(whole, 333));
        }
    }
}
