//! Ethernet frames, as a TAP gives and takes them: a virtio-net header whose offsets count from
//! the Ethernet header, that header with up to two VLAN tags, and any payload.

use std::fmt;
use std::hash::BuildHasher;

use arrayvec::ArrayVec;
use etherparse::{EtherType, Ethernet2Header, SingleVlanHeader};
use rustc_hash::FxBuildHasher;
use zerocopy::FromBytes;

use super::fit::{Fit, Pieces};
use super::segments::Transport;
use super::{FloodKind, Frame, Handling, Malformed, OFFLOAD_LEN, Offloads, ip, offload};

const MAX_LINK_LEN: usize = Ethernet2Header::LEN + 2 * SingleVlanHeader::LEN;
const MIN_PAYLOAD: usize = 46;
/// The EtherType of the frames that a switch sends to itself.
const LOOPBACK: u16 = 0x9000;

/// A MAC address within a VLAN.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct VlanMac {
    mac: u64,
    /// The outer and the inner VLAN id, or zero where there is no tag.
    pub vlans: [u16; 2],
}

impl VlanMac {
    #[inline]
    pub fn new([a, b, c, d, e, f]: [u8; 6], vlans: [u16; 2]) -> Self {
        Self { mac: u64::from_be_bytes([0, 0, a, b, c, d, e, f]), vlans }
    }

    /// Whether the address is a broadcast or multicast one.
    #[inline]
    pub fn is_group(self) -> bool {
        self.mac >> 40 & 1 != 0
    }

    pub fn is_broadcast(self) -> bool {
        self.mac == 0xffff_ffff_ffff
    }

    /// Whether the address is one of the groups that bridges use among themselves, as for spanning tree.
    #[inline]
    pub fn is_for_bridges(self) -> bool {
        self.mac & !0xf == 0x0180_c200_0000
    }

    pub fn mac(self) -> String {
        Vec::from_iter(self.mac.to_be_bytes()[2..].iter().map(|it| format!("{it:02x}"))).join(":")
    }
}

impl fmt::Display for VlanMac {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.vlans {
            [0, 0] => write!(f, "{}", self.mac()),
            [outer, 0] => write!(f, "{} in VLAN {outer}", self.mac()),
            [outer, inner] => write!(f, "{} in VLAN {outer}.{inner}", self.mac()),
        }
    }
}

/// The Ethernet header and its tags.
#[derive(Clone, Copy, Debug)]
struct Link<'a> {
    bytes: &'a [u8],
    vlans: [u16; 2],
    ether_type: EtherType,
}

impl<'a> Link<'a> {
    /// Also returns what follows it.
    #[inline]
    fn read(start: &'a [u8]) -> Option<(Self, &'a [u8])> {
        let mut len = Ethernet2Header::LEN;
        let mut ether_type = EtherType(ip::word(start.get(..len)?, len - 2));
        let mut vlans = [0; 2];
        for vlan in &mut vlans {
            let is_tag =
                matches!(ether_type, EtherType::VLAN_TAGGED_FRAME | EtherType::PROVIDER_BRIDGING);
            let Some(tag) = start.get(len..len + SingleVlanHeader::LEN).filter(|_| is_tag) else {
                break;
            };
            (*vlan, ether_type) = (ip::word(tag, 0) & 0xfff, EtherType(ip::word(tag, 2)));
            len += tag.len();
        }
        let (bytes, payload) = start.split_at(len);
        Some((Self { bytes, vlans, ether_type }, payload))
    }

    #[inline]
    fn ip(self, payload: &'a [u8]) -> Option<ip::Header<'a>> {
        ip::Header::read(payload).filter(|ip| match ip {
            ip::Header::V4(_) => self.ether_type == EtherType::IPV4,
            ip::Header::V6(_) => self.ether_type == EtherType::IPV6,
        })
    }
}

/// How long the Ethernet header is, if the frame that begins with `start` holds an IP packet. With
/// that many bytes skipped, the IP header lies where it does in a frame of a TUN.
pub fn link_len_before_ip(start: &[u8]) -> Option<usize> {
    let (link, payload) = Link::read(start.get(OFFLOAD_LEN..)?)?;
    link.ip(payload).map(|_| link.bytes.len())
}

/// A frame whose offload header agrees with its content. One without offloads may hold anything.
#[derive(Debug)]
pub struct EthernetFrame<'a> {
    bytes: &'a [u8],
    link: Link<'a>,
    payload: &'a [u8],
    payload_len: usize,
    /// With offsets that count from the payload.
    offload: offload::Header,
    /// None unless the payload is a sound IP packet, which padding may follow.
    ip: Option<ip::Header<'a>>,
    needs: Offloads,
}

impl<'a> EthernetFrame<'a> {
    #[inline]
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Malformed> {
        Self::parse_start(bytes, bytes.len())
    }

    /// As [`check_received`](super::check_received). The frame that it returns has only its headers.
    #[inline]
    pub fn check_received(
        headers: &'a [u8],
        frame_len: usize,
        offloads: Offloads,
    ) -> Result<(Self, Handling), Malformed> {
        let frame = Self::parse_start(headers, frame_len)?;
        let handling = offloads.contains(frame.needs).then(|| frame.handling()).ok_or(Malformed)?;
        Ok((frame, handling))
    }

    #[inline]
    fn parse_start(start: &'a [u8], frame_len: usize) -> Result<Self, Malformed> {
        let (mut offload, rest) =
            offload::Header::read_from_prefix(start).map_err(|_| Malformed)?;
        let (link, payload) = Link::read(rest).ok_or(Malformed)?;
        let payload_len = frame_len.checked_sub(OFFLOAD_LEN + link.bytes.len()).ok_or(Malformed)?;
        offload.skip(link.bytes.len())?;
        let is_sound = |ip: &ip::Header| {
            (ip::V4_LEN..=ip.packet_len()).contains(&ip.len()) && ip.packet_len() <= payload_len
        };
        let ip = link.ip(payload).filter(is_sound);
        let needs = match ip {
            _ if !offload.is_segmented() => offload.needs_unsegmented(payload_len)?,
            Some(ip) if ip.packet_len() == payload_len => offload.needs(ip)?,
            _ => return Err(Malformed),
        };
        Ok(Self { bytes: start, link, payload, payload_len, offload, ip, needs })
    }

    pub fn bytes(&self) -> &'a [u8] {
        self.bytes
    }

    #[inline]
    pub fn destination(&self) -> VlanMac {
        VlanMac::new(self.link.bytes.as_chunks().0[0], self.link.vlans)
    }

    #[inline]
    pub fn source(&self) -> VlanMac {
        VlanMac::new(self.link.bytes.as_chunks().0[1], self.link.vlans)
    }

    pub fn flood_kind(&self) -> FloodKind {
        FloodKind::of(self.destination(), self.link.ether_type, self.ip, self.payload)
    }

    /// The shortest frame from this one's source to that same address, in the same VLANs.
    /// A switch learns the address from it, and passes it nowhere.
    pub fn learning_frame(&self) -> ArrayVec<u8, { OFFLOAD_LEN + MAX_LINK_LEN + MIN_PAYLOAD }> {
        let (source, tags) =
            (&self.link.bytes[6..12], &self.link.bytes[12..self.link.bytes.len() - 2]);
        let parts =
            [&[0; OFFLOAD_LEN], source, source, tags, &LOOPBACK.to_be_bytes(), &[0; MIN_PAYLOAD]];
        parts.into_iter().flatten().copied().collect()
    }

    /// The IP packet, as the code for a TUN's frames sees one.
    #[inline]
    fn packet(&self) -> Option<Frame<'_>> {
        let Self { bytes, payload, needs, .. } = *self;
        self.ip.map(|ip| Frame { bytes, offload: &self.offload, ip, packet: payload, needs })
    }

    #[inline]
    fn handling(&self) -> Handling {
        match self.packet() {
            Some(packet) => packet.handling(),
            None if self.needs == Offloads::NONE => Handling::Whole,
            None => Handling::Pieces,
        }
    }

    /// A hash of the VLANs and the IP flow. Without one, of the VLANs, addresses and type.
    #[inline]
    pub fn flow_hash(&self) -> u32 {
        let hash = match self.packet() {
            Some(packet) => FxBuildHasher.hash_one((packet.flow_hash(), self.link.vlans)),
            None => {
                FxBuildHasher.hash_one((self.source(), self.destination(), self.link.ether_type.0))
            }
        };
        (hash.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as u32
    }

    /// How this frame reaches a peer that has `mtu` and takes `offloads`, in frames of at most
    /// `longest` bytes. As in a switch, nothing is fragmented.
    #[inline]
    pub fn fit(&self, mtu: u16, offloads: Offloads, longest: usize) -> Fit<'_> {
        let segmented = self.packet().filter(|_| self.offload.is_segmented());
        let on_wire =
            match segmented.map(|it| Transport::find(&it).map(|at| at.longest_segment(&it))) {
                None => self.payload_len,
                Some(Ok(len)) => len,
                Some(Err(Malformed)) => return Fit::Malformed,
            };
        if on_wire > mtu.into() {
            Fit::TooBig
        } else if offloads.contains(self.needs)
            && self.handling() != Handling::Pieces
            && self.bytes.len() <= longest
        {
            Fit::Whole
        } else {
            self.pieces(Frame::segments).map_or(Fit::Malformed, Fit::Pieces)
        }
    }

    /// The pieces of a frame from a peer, for a TAP that is not given it whole.
    pub fn received_pieces(&self) -> Result<Pieces<'_>, Malformed> {
        self.pieces(Frame::received_pieces)
    }

    fn pieces<'s>(
        &'s self,
        segment: fn(&Frame<'s>) -> Result<Pieces<'s>, Malformed>,
    ) -> Result<Pieces<'s>, Malformed> {
        let pieces = match self.packet().filter(|_| self.offload.is_segmented()) {
            Some(packet) => segment(&packet)?,
            None => Pieces::finished(self.payload, self.offload.checksum()),
        };
        Ok(pieces.behind(self.link.bytes))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::super::samples::{self, Sample, Wrapping};
    use super::super::{HEADERS_LEN, mark_congestion};
    use super::*;

    const TAGS: [&[u8]; 3] = [&[], &[0x81, 0, 0xa0, 7], &[0x88, 0xa8, 0, 7, 0x81, 0, 0, 9]];

    /// A TUN's frame as a TAP would give it.
    fn on_ethernet(frame: &[u8], tags: &[u8]) -> Vec<u8> {
        let (mut offload, packet) = offload::Header::read_from_prefix(frame).unwrap();
        let ether_type = if packet[0] >> 4 == 4 { [8, 0] } else { [0x86, 0xdd] };
        let link = [&[2, 0, 0, 0, 0, 2, 2, 0, 0, 0, 0, 1], tags, &ether_type].concat();
        let len = u16::try_from(link.len()).unwrap();
        offload.csum_start += len * u16::from(offload.checksum().is_some());
        offload.hdr_len += len * u16::from(offload.hdr_len != 0);
        [zerocopy::IntoBytes::as_bytes(&offload), &link, packet].concat()
    }

    fn cut(bytes: &[u8], offloads: Offloads, longest: usize) -> Vec<Vec<u8>> {
        match EthernetFrame::parse(bytes).unwrap().fit(9000, offloads, longest) {
            Fit::Pieces(pieces) => samples::collect(pieces, bytes),
            other => panic!("{other:?}"),
        }
    }

    proptest! {
        #[test]
        fn offloads_pass_whole_or_give_the_pieces_of_ip_mode(sample in samples::any_sample()) {
            let tunnel = Wrapping::vxlan(false).segmented(sample, 100);
            for (frame, tags) in [sample.unfinished(), sample.segmented(100), tunnel].iter().zip(TAGS) {
                let pieces = samples::pieces(frame, 9000, Offloads::NONE);
                let expected = Vec::from_iter(pieces.iter().map(|it| on_ethernet(it, tags)));
                let bytes = on_ethernet(frame, tags);
                prop_assert_eq!(cut(&bytes, Offloads::NONE, usize::MAX), expected);
                let start = &bytes[..bytes.len().min(HEADERS_LEN)];
                let (_, handling) = EthernetFrame::check_received(start, bytes.len(), Offloads::ALL).unwrap();
                if Frame::parse(frame).unwrap().handling() == Handling::Whole {
                    prop_assert_eq!(handling, Handling::Whole);
                }
            }
        }
    }

    #[test]
    fn the_largest_offload_frame_is_cut_to_fit_a_message() {
        let sample = Sample { v6: true, tcp: true, payload: 65_515, ..Sample::default() };
        let bytes = on_ethernet(&sample.segmented(8000), TAGS[2]);
        assert_eq!(cut(&bytes, Offloads::ALL, bytes.len() - 1).len(), 9);
    }

    #[test]
    fn the_mtu_is_exact_and_tags_do_not_count() {
        let sample = Sample { tcp: true, payload: 1460, may_fragment: true, ..Sample::default() };
        for frame in [sample.finished(), Sample { payload: 9000, ..sample }.segmented(1460)] {
            for bytes in TAGS.map(|tags| on_ethernet(&frame, tags)) {
                let frame = EthernetFrame::parse(&bytes).unwrap();
                assert!(matches!(frame.fit(1500, Offloads::ALL, usize::MAX), Fit::Whole));
                assert!(matches!(frame.fit(1499, Offloads::ALL, usize::MAX), Fit::TooBig));
            }
        }
    }

    #[test]
    fn flows_are_told_apart_behind_tags_and_before_padding() {
        let hash = |port, tags, padding| {
            let mut bytes = on_ethernet(&Sample { port, ..Sample::default() }.finished(), tags);
            bytes.resize(bytes.len() + padding, 0);
            EthernetFrame::parse(&bytes).unwrap().flow_hash()
        };
        for tags in TAGS {
            assert_eq!(hash(1, tags, 0), hash(1, tags, 18));
            assert_ne!(hash(1, tags, 0), hash(2, tags, 0));
        }
        assert_ne!(hash(1, TAGS[1], 0), hash(1, TAGS[2], 0));
    }

    #[test]
    fn only_an_ip_packet_is_marked() {
        let mut frame = Sample::default().finished();
        frame[OFFLOAD_LEN + 1] = 2;
        let mut bytes = on_ethernet(&frame, TAGS[2]);
        let skip = link_len_before_ip(&bytes).unwrap();
        assert!(mark_congestion(&mut bytes[skip..]) && mark_congestion(&mut frame));
        assert_eq!(bytes, on_ethernet(&frame, TAGS[2]));
        let source = EthernetFrame::parse(&bytes).unwrap().source();
        assert_eq!(source.to_string(), "02:00:00:00:00:01 in VLAN 7.9");
        bytes[OFFLOAD_LEN + 21] = 6;
        assert_eq!(link_len_before_ip(&bytes), None);
    }
}
