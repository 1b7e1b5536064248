//! A checked view of a frame: one from the TUN, or the start of one from a peer.

use std::net::IpAddr;

use etherparse::IpNumber;
use zerocopy::FromBytes;

use super::{Malformed, OFFLOAD_LEN, Offloads, ip, offload};

/// How much of a received frame [`check_received`] looks at.
pub const HEADERS_LEN: usize = OFFLOAD_LEN + ip::V6_LEN;

/// A frame whose offload header and IP header agree with each other and with its length.
#[derive(Clone, Copy, Debug)]
pub struct Frame<'a> {
    pub(super) offload: &'a offload::Header,
    pub(super) ip: ip::Header<'a>,
    pub(super) packet: &'a [u8],
    pub(super) needs: Offloads,
}

impl<'a> Frame<'a> {
    #[inline]
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Malformed> {
        Self::parse_start(bytes, bytes.len())
    }

    /// `packet` is whole only if `start` is.
    #[inline]
    fn parse_start(start: &'a [u8], frame_len: usize) -> Result<Self, Malformed> {
        let (offload, packet) = offload::Header::ref_from_prefix(start).map_err(|_| Malformed)?;
        let ip = ip::Header::parse(packet, frame_len.saturating_sub(OFFLOAD_LEN))?;
        Ok(Self { offload, ip, packet, needs: offload.needs(ip)? })
    }

    #[inline]
    pub fn destination(&self) -> IpAddr {
        self.ip.destination()
    }

    /// A hash of the addresses and, where every packet of the flow shows them, the ports.
    #[inline]
    pub fn flow_hash(&self) -> u32 {
        const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
        let has_ports =
            matches!(self.ip.protocol(), IpNumber::TCP | IpNumber::UDP | IpNumber::SCTP)
                && !self.ip.is_fragment();
        let ports = self.packet[self.ip.len()..].first_chunk().filter(|_| has_ports);
        let words = self.ip.addresses().as_chunks().0.iter().chain(ports);
        let hash = words.fold(0, |hash: u64, word| {
            (hash.rotate_left(32) ^ u64::from(u32::from_be_bytes(*word))).wrapping_mul(GOLDEN_RATIO)
        });
        // One product leaves neighbouring ports in step, and a small modulus would bunch them.
        ((hash ^ (hash >> 32)).wrapping_mul(GOLDEN_RATIO) >> 32) as u32
    }
}

/// Checks a frame of `frame_len` bytes from a peer that may use `offloads`, and returns its source.
///
/// `headers` is a private copy of the frame's first [`HEADERS_LEN`] bytes, or of all of a shorter
/// one. If the peer can still write to the frame, the TUN must be given that copy.
#[inline]
pub fn check_received(
    headers: &[u8],
    frame_len: usize,
    offloads: Offloads,
) -> Result<IpAddr, Malformed> {
    let frame = Frame::parse_start(headers, frame_len)?;
    if offloads.contains(frame.needs) { Ok(frame.ip.source()) } else { Err(Malformed) }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::super::samples::{self, Sample};
    use super::*;

    fn check(frame: &[u8], offloads: Offloads) -> Result<IpAddr, Malformed> {
        check_received(&frame[..frame.len().min(HEADERS_LEN)], frame.len(), offloads)
    }

    fn hash(frame: &[u8]) -> u32 {
        Frame::parse(frame).unwrap().flow_hash()
    }

    #[test]
    fn a_frame_needs_the_offloads_that_it_uses() {
        let (tso, uso) = (Offloads::CHECKSUM | Offloads::TSO, Offloads::CHECKSUM | Offloads::USO);
        for v6 in [false, true] {
            let udp = Sample { v6, payload: 3000, ..Sample::default() };
            let tcp = Sample { tcp: true, ..udp };
            for (frame, needs) in [
                (udp.finished(), Offloads::NONE),
                (udp.unfinished(), Offloads::CHECKSUM),
                (tcp.segmented(1000), tso),
                (udp.segmented(1000), uso),
            ] {
                assert_eq!(Frame::parse(&frame).unwrap().destination(), udp.addresses().1);
                for agreed in (0..8).map(Offloads::from_bits_truncate) {
                    let expected = agreed.contains(needs).then_some(udp.addresses().0);
                    assert_eq!(check(&frame, agreed).ok(), expected);
                }
            }
        }
    }

    #[test]
    fn a_checksum_may_lie_only_behind_the_ip_header() {
        for (v6, options, header_len) in [(false, false, 20), (false, true, 32), (true, false, 40)]
        {
            let mut frame = Sample { v6, options, ..Sample::default() }.unfinished();
            for (start, offset) in (0..60).flat_map(|start| (0..60).map(move |o| (start, o))) {
                (frame[6], frame[8]) = (start, offset);
                let inside = start >= header_len && start + offset + 2 <= header_len + 8;
                assert_eq!(check(&frame, Offloads::ALL).is_ok(), inside, "{start}+{offset}");
            }
        }
    }

    #[test]
    fn contradictions_are_refused() {
        let good = Sample { tcp: true, payload: 300, ..Sample::default() }.segmented(100);
        assert!(check(&good, Offloads::ALL).is_ok());
        for (what, at, value) in [
            ("unknown flag", 0, 5),
            ("IPv6 segmentation", 1, offload::GSO_TCP6),
            ("UDP fragmentation", 1, 3),
            ("ECN alone", 1, offload::GSO_ECN),
            ("UDP with ECN", 1, offload::GSO_ECN | offload::GSO_UDP),
            ("hint beyond the end", 3, 2),
            ("empty segments", 4, 0),
            ("version", 10, 0x55),
            ("short header", 10, 0x44),
            ("length", 13, 0),
            ("segmented fragment", 16, 0x20),
        ] {
            let mut frame = good.clone();
            frame[at] = value;
            assert_eq!(check(&frame, Offloads::ALL), Err(Malformed), "{what}");
        }
        for len in 0..good.len() {
            assert_eq!(check(&good[..len], Offloads::ALL), Err(Malformed));
        }
    }

    #[test]
    fn flows_are_stable_and_spread() {
        for v6 in [false, true] {
            let mut lanes = [0; 4];
            for port in 40_000..40_400 {
                let flow = Sample { v6, port, tcp: true, ..Sample::default() };
                let later = Sample { payload: 900, sequence: 77, ..flow };
                assert_eq!(hash(&flow.finished()), hash(&later.segmented(100)));
                lanes[hash(&flow.finished()) as usize % 4] += 1;
            }
            assert!(lanes.iter().all(|&flows| flows > 70), "{lanes:?}");
        }
    }

    #[test]
    fn fragments_hash_alike() {
        let datagram = Sample { payload: 3000, may_fragment: true, ..Sample::default() };
        let fragments = samples::pieces(&datagram.finished(), 576, Offloads::NONE);
        assert!(fragments.len() > 1);
        assert!(fragments.iter().all(|fragment| hash(fragment) == hash(&fragments[0])));
    }

    proptest! {
        #[test]
        fn sender_and_receiver_judge_alike(frame in samples::damaged()) {
            let parsed = Frame::parse(&frame).map(|frame| frame.ip.source());
            prop_assert_eq!(check(&frame, Offloads::ALL), parsed);
        }
    }
}
