//! A checked view of a frame: one from the TUN, or the start of one from a peer.

use std::net::IpAddr;

use etherparse::IpNumber;
use etherparse::icmpv6::TYPE_ROUTER_ADVERTISEMENT;
use zerocopy::FromBytes;

use super::segments::Transport;
use super::tunnel::Tunnel;
use super::{Malformed, OFFLOAD_LEN, Offloads, ip, offload};

/// How much of a received frame [`check_received`] looks at. It holds the headers of a tunnel
/// frame, with IPv6 outside and inside and some options of the tunnel's.
pub const HEADERS_LEN: usize = 192;

/// How a kernel may be given a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Handling {
    /// As it is.
    Whole,
    /// As it is, or in pieces if the kernel refuses that: kernels differ in the tunnels they take.
    Tunnel,
    /// Only in pieces. A kernel writes an unfinished checksum wherever it is told to, and may do so
    /// after the firewall has passed the packet.
    Pieces,
}

/// A frame whose offload header and IP header agree with each other and with its length.
#[derive(Clone, Copy, Debug)]
pub struct Frame<'a> {
    pub(super) bytes: &'a [u8],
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
        Ok(Self { bytes: start, offload, ip, packet, needs: offload.needs(ip)? })
    }

    pub fn bytes(&self) -> &'a [u8] {
        self.bytes
    }

    #[inline]
    pub fn destination(&self) -> IpAddr {
        self.ip.destination()
    }

    /// Whether a multicast packet may be IGMP or MLD, which has a hop-by-hop header.
    pub fn may_report_membership(&self) -> bool {
        matches!(self.ip.protocol(), IpNumber::IGMP | IpNumber::IPV6_HEADER_HOP_BY_HOP)
    }

    /// Looks only at the first [`HEADERS_LEN`] bytes, so that sender and receiver agree.
    #[inline]
    pub(super) fn handling(&self) -> Handling {
        if self.offload.is_tunnel() {
            let packet = &self.packet[..self.packet.len().min(HEADERS_LEN - OFFLOAD_LEN)];
            let is_simple = Self { packet, ..*self }.is_simple_tunnel();
            if is_simple { Handling::Tunnel } else { Handling::Pieces }
        } else if self.offload.checksum().is_none() || self.offload.checksum_follows(self.ip, 0) {
            Handling::Whole
        } else {
            Handling::Pieces
        }
    }

    /// Whether each transport header lies right behind its IP header. There must also be several
    /// segments, as the kernel would not finish the outer checksum of a lone one.
    fn is_simple_tunnel(&self) -> bool {
        let (Ok(tunnel), Ok(transport)) = (Tunnel::find(self), Transport::find(self)) else {
            return false;
        };
        tunnel.udp_start == self.ip.len()
            && self.offload.checksum_follows(tunnel.inner, tunnel.inner_start)
            && transport.segments(self) > 1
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
        // After one multiplication, consecutive ports give evenly spaced hashes, which a small
        // modulus would map to few buckets.
        ((hash ^ (hash >> 32)).wrapping_mul(GOLDEN_RATIO) >> 32) as u32
    }
}

/// The source and the destination of a frame that starts with `start`, however faulty the rest is.
pub fn addresses(start: &[u8]) -> Option<[IpAddr; 2]> {
    ip::Header::read(start.get(OFFLOAD_LEN..)?).map(|ip| [ip.source(), ip.destination()])
}

/// Whether a host may take a frame that has passed [`check_received`] for a router advertisement.
/// A host takes only one from a link-local address with a hop limit of 255 (RFC 4861), and unfragmented
/// (RFC 6980). Other extension headers could hide one, and so count too.
#[inline]
pub fn may_advertise_a_router(headers: &[u8]) -> bool {
    const HOP_LIMIT: usize = 7;
    let packet = &headers[OFFLOAD_LEN..];
    let Some(ip @ ip::Header::V6(fixed)) = ip::Header::read(packet) else { return false };
    fixed[HOP_LIMIT] == u8::MAX
        && matches!(ip.source(), IpAddr::V6(source) if source.is_unicast_link_local())
        && match ip.protocol() {
            IpNumber::IPV6_ICMP => packet.get(ip.len()) == Some(&TYPE_ROUTER_ADVERTISEMENT),
            IpNumber::IPV6_HEADER_HOP_BY_HOP
            | IpNumber::IPV6_ROUTE_HEADER
            | IpNumber::IPV6_DESTINATION_OPTIONS => true,
            _ => false,
        }
}

/// Checks a frame of `frame_len` bytes from a peer that may use `offloads`. Returns its source,
/// and how the TUN may be given it.
///
/// `headers` is a private copy of the frame's first [`HEADERS_LEN`] bytes, or of all of a shorter
/// one. If the peer can still write to the frame, the TUN must be given that copy.
#[inline]
pub fn check_received(
    headers: &[u8],
    frame_len: usize,
    offloads: Offloads,
) -> Result<(IpAddr, Handling), Malformed> {
    let frame = Frame::parse_start(headers, frame_len)?;
    offloads.contains(frame.needs).then(|| (frame.ip.source(), frame.handling())).ok_or(Malformed)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::super::samples::{self, Sample, Wrapping};
    use super::*;

    fn check(frame: &[u8], offloads: Offloads) -> Result<(IpAddr, Handling), Malformed> {
        check_received(&frame[..frame.len().min(HEADERS_LEN)], frame.len(), offloads)
    }

    fn handling(frame: &[u8]) -> Result<Handling, Malformed> {
        check(frame, Offloads::ALL).map(|(_, handling)| handling)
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
                (Wrapping::vxlan(v6).segmented(tcp, 1000), tso | Offloads::UDP_TUNNEL),
                (Wrapping::vxlan(v6).segmented(udp, 1000), uso | Offloads::UDP_TUNNEL),
            ] {
                assert_eq!(Frame::parse(&frame).unwrap().destination(), udp.addresses().1);
                for agreed in (0..16).map(Offloads::from_bits_truncate) {
                    let expected = agreed.contains(needs).then_some(udp.addresses().0);
                    assert_eq!(check(&frame, agreed).ok().map(|(source, _)| source), expected);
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
                let is_udps = (start, offset) == (header_len, 6);
                let expected = if is_udps { Handling::Whole } else { Handling::Pieces };
                assert_eq!(handling(&frame).ok(), inside.then_some(expected), "{start}+{offset}");
            }
        }
    }

    #[test]
    fn only_the_checksum_of_the_first_transport_header_is_left_to_the_kernel() {
        use Handling::{Pieces, Tunnel, Whole};
        let udp = Sample { payload: 300, ..Sample::default() };
        let tcp = Sample { tcp: true, ..udp };
        let (tcp6, options) = (Sample { v6: true, ..tcp }, Sample { options: true, ..tcp });
        let extended = Sample { options: true, ..tcp6 };
        let (vxlan, vxlan6) = (Wrapping::vxlan(false), Wrapping::vxlan(true));
        let with_options =
            |it: Wrapping| Wrapping { outer: Sample { options: true, ..it.outer }, ..it };
        let edited = |mut frame: Vec<u8>, at: usize, value| {
            frame[OFFLOAD_LEN + at] = value;
            frame
        };
        let short_tcp = edited(Sample { payload: 0, ..tcp }.unfinished(), 3, 38)[..48].to_vec();
        for (what, frame, expected) in [
            ("TCP", tcp.unfinished(), Whole),
            ("TCP segments", tcp6.segmented(100), Whole),
            ("IPv4 options", options.segmented(100), Whole),
            ("a finished extension header", extended.finished(), Whole),
            ("an extension header", extended.unfinished(), Pieces),
            ("segments with an extension header", extended.segmented(100), Pieces),
            ("a first fragment", edited(udp.unfinished(), 6, 0x20), Pieces),
            ("a later fragment", edited(udp.unfinished(), 7, 1), Pieces),
            ("UDP's field in TCP", edited(udp.unfinished(), 9, 6), Pieces),
            ("TCP's field in UDP", edited(tcp.unfinished(), 9, 17), Pieces),
            ("another protocol", edited(udp.unfinished(), 9, 47), Pieces),
            ("TCP cut short", short_tcp, Pieces),
            ("one packet in a tunnel", vxlan.unfinished(tcp), Pieces),
            ("one segment in a tunnel", vxlan.segmented(tcp, 300), Pieces),
            ("two segments in a tunnel", vxlan.segmented(tcp, 299), Tunnel),
            ("UDP in a tunnel", vxlan6.segmented(udp, 100), Tunnel),
            ("IPv6 in IPv6", vxlan6.segmented(tcp6, 100), Tunnel),
            ("IPv4 options twice", with_options(vxlan).segmented(options, 100), Tunnel),
            ("an outer extension header", with_options(vxlan6).segmented(tcp, 100), Pieces),
            ("an inner extension header", vxlan.segmented(extended, 100), Pieces),
            ("another inner protocol", edited(vxlan.segmented(tcp, 100), 59, 17), Pieces),
            ("long tunnel options", Wrapping { between: 150, ..vxlan }.segmented(tcp, 100), Pieces),
        ] {
            assert_eq!(handling(&frame), Ok(expected), "{what}");
        }
    }

    #[test]
    fn a_tunnel_frame_that_contradicts_itself_is_neither_passed_nor_cut() {
        let inner = Sample { tcp: true, payload: 300, ..Sample::default() };
        let good = Wrapping::vxlan(false).segmented(inner, 100);
        let is_taken = |bytes: &[u8]| match handling(bytes) {
            Ok(Handling::Pieces) => Frame::parse(bytes).unwrap().received_pieces().is_ok(),
            other => other.is_ok(),
        };
        assert!(is_taken(&good));
        for (what, at, value) in [
            ("a finished checksum", 0, offload::TUNNEL_CHECKSUM),
            ("a verified checksum", 0, 3),
            ("no tunnel for the outer checksum", 1, offload::GSO_TCP4),
            ("no segmentation", 1, offload::GSO_TUNNEL4),
            ("outer IPv6", 1, offload::GSO_TUNNEL6 | offload::GSO_TCP4),
            ("both outer versions", 1, good[1] | offload::GSO_TUNNEL6),
            ("inner IPv6", 1, offload::GSO_TUNNEL4 | offload::GSO_TCP6),
            ("the outer header as the inner", 2, 0),
            ("an inner header elsewhere", 2, 49),
            ("a checksum in the outer UDP header", 6, 20),
            ("a checksum in the inner IP header", 6, 50),
            ("another field", 8, 2),
            ("an outer fragment", 16, 0x20),
            ("outer TCP", 19, 6),
            ("UDP length", 35, 0),
            ("inner length", 63, 0),
            ("an inner fragment", 66, 0x20),
            ("a short TCP header", 92, 0x40),
        ] {
            let mut frame = good.clone();
            frame[at] = value;
            assert!(!is_taken(&frame), "{what}");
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
            let parsed = Frame::parse(&frame).map(|frame| (frame.ip.source(), frame.handling()));
            prop_assert_eq!(check(&frame, Offloads::ALL), parsed);
        }
    }
}
