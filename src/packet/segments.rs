//! TCP and UDP segmentation in software.

use etherparse::checksum::Sum16BitWords;
use etherparse::{IpNumber, TcpHeader, UdpHeader};

use super::ip::{self, set_word, word};
use super::offload::{GSO_UDP, plain_frame};
use super::{Frame, Malformed, OFFLOAD_LEN};

const TCP_SEQUENCE: usize = 4;
const TCP_DATA_OFFSET: usize = 12;
const TCP_FLAGS: usize = 13;
const TCP_CHECKSUM: usize = 16;
const UDP_LENGTH: usize = 4;
const UDP_CHECKSUM: usize = 6;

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
        let (protocol, checksum) = match frame.offload.gso_type {
            GSO_UDP => (IpNumber::UDP, UDP_CHECKSUM),
            _ => (IpNumber::TCP, TCP_CHECKSUM),
        };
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
        let end = len.map(|len| start + len).filter(|&end| end <= frame.packet.len());
        Ok(Self { protocol, start, checksum: start + checksum, end: end.ok_or(Malformed)? })
    }

    /// The length of the first packet that the frame stands for.
    pub fn longest_segment(&self, frame: &Frame) -> usize {
        frame.packet.len().min(self.end + usize::from(frame.offload.gso_size))
    }
}

/// The packets that a segmented frame stands for.
#[derive(Debug)]
pub(super) struct Segments<'a> {
    frame: Frame<'a>,
    transport: Transport,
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
        Ok(Self { frame: *frame, transport, pseudo_header, written: 0 })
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

        match self.frame.ip {
            ip::Header::V4(first) => {
                set_word(packet, 4, word(first, 4).wrapping_add(self.written));
                ip::seal_v4(&mut packet[..self.frame.ip.len()], len.try_into().ok()?);
            }
            ip::Header::V6(_) => set_word(packet, 4, (len - ip::V6_LEN).try_into().ok()?),
        }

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
        set_word(packet, checksum, add(self.pseudo_header, transport_len));
        let sum = ip::transport_checksum(&packet[start..]);
        set_word(packet, checksum, sum);

        self.written += 1;
        Some(OFFLOAD_LEN + len)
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
    use super::super::samples::{self, Sample};

    /// The packets that a sender without offloads would have built.
    fn expected(whole: Sample, size: usize) -> Vec<Vec<u8>> {
        let offsets = (0..whole.payload.max(1)).step_by(size);
        let segment = |(offset, index): (usize, u16)| Sample {
            payload: size.min(whole.payload - offset),
            id: whole.id.wrapping_add(index),
            sequence: whole.sequence.wrapping_add(offset.try_into().unwrap()),
            cwr: whole.cwr && offset == 0,
            last: whole.last && offset + size >= whole.payload,
            ..whole
        };
        offsets.zip(0..).map(|at| segment(at).finished()).collect()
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
        fn a_frame_with_a_verified_checksum_is_cut_too(whole in samples::any_sample()) {
            let whole = Sample { options: whole.options && !whole.v6, ..whole };
            let mut frame = whole.finished();
            frame[..6].copy_from_slice(&whole.segmented(333)[..6]);
            frame[0] = 2;
            prop_assert_eq!(samples::pieces(&frame, 9000, Offloads::NONE), expected(whole, 333));
        }
    }
}
