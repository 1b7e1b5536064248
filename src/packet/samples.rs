//! Frames for this module's tests, built by etherparse and so independent of the code under test.

use std::net::IpAddr;

use etherparse::{
    IpHeaders, IpNumber, Ipv4Header, Ipv6Extensions, Ipv6Header, Ipv6RawExtHeader, PacketBuilder,
    TcpHeader, TcpOptionElement,
};
use proptest::prelude::*;
use zerocopy::{FromBytes, IntoBytes};

use super::offload::{
    self, GSO_ECN, GSO_TCP4, GSO_TCP6, GSO_TUNNEL4, GSO_TUNNEL6, GSO_UDP, NEEDS_CHECKSUM,
    TUNNEL_CHECKSUM,
};
use super::{Fit, Frame, OFFLOAD_LEN, Offloads, Pieces, ip};

/// "Record route", which only a first fragment keeps, then a no-op and "router alert".
const V4_OPTIONS: [u8; 12] = [7, 7, 4, 0, 0, 0, 0, 1, 0x94, 4, 0, 0];
pub const RECORD_ROUTE_LEN: usize = 7;
/// Expedited forwarding, and "congestion experienced".
const TRAFFIC_CLASS: u8 = 46 << 2 | 3;

/// A TCP or UDP packet.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sample {
    pub v6: bool,
    pub tcp: bool,
    /// IPv4 options or an extension header, and TCP options.
    pub options: bool,
    pub may_fragment: bool,
    pub cwr: bool,
    /// FIN and PSH.
    pub last: bool,
    pub port: u16,
    pub id: u16,
    /// The place of the payload in its stream, which also decides its bytes.
    pub sequence: u32,
    pub payload: usize,
}

impl Sample {
    /// The source and the destination.
    pub fn addresses(&self) -> (IpAddr, IpAddr) {
        let prefix = if self.v6 { "2001:db8::" } else { "198.51.100." };
        (format!("{prefix}1").parse().unwrap(), format!("{prefix}2").parse().unwrap())
    }

    fn protocol(&self) -> IpNumber {
        if self.tcp { IpNumber::TCP } else { IpNumber::UDP }
    }

    fn ip_headers(&self) -> IpHeaders {
        match self.addresses() {
            (IpAddr::V4(from), IpAddr::V4(to)) => {
                let mut ip =
                    Ipv4Header::new(0, 64, self.protocol(), from.octets(), to.octets()).unwrap();
                ip.dscp = (TRAFFIC_CLASS >> 2).try_into().unwrap();
                ip.ecn = (TRAFFIC_CLASS & 3).try_into().unwrap();
                (ip.identification, ip.dont_fragment) = (self.id, !self.may_fragment);
                if self.options {
                    ip.options = V4_OPTIONS.into();
                }
                IpHeaders::Ipv4(ip, Default::default())
            }
            (IpAddr::V6(from), IpAddr::V6(to)) => {
                let (source, destination) = (from.octets(), to.octets());
                let traffic_class = TRAFFIC_CLASS;
                let ip = Ipv6Header { traffic_class, source, destination, ..Default::default() };
                let padding = Ipv6RawExtHeader::new_raw(self.protocol(), &[1, 4, 0, 0, 0, 0]);
                let destination_options = padding.ok().filter(|_| self.options);
                IpHeaders::Ipv6(ip, Ipv6Extensions { destination_options, ..Default::default() })
            }
            _ => unreachable!(),
        }
    }

    /// The frame, relying on no offload.
    pub fn finished(&self) -> Vec<u8> {
        let byte = |at| self.sequence.wrapping_add(at).wrapping_mul(0x9e37_79b9).to_be_bytes()[0];
        self.carrying(&(0..).map(byte).take(self.payload).collect::<Vec<_>>())
    }

    fn carrying(&self, payload: &[u8]) -> Vec<u8> {
        let builder = PacketBuilder::ip(self.ip_headers());
        let mut frame = vec![0; OFFLOAD_LEN];
        if self.tcp {
            let mut tcp = TcpHeader::new(self.port, 9, self.sequence, 1000);
            (tcp.ack, tcp.cwr, tcp.fin, tcp.psh) = (true, self.cwr, self.last, self.last);
            if self.options {
                tcp.set_options(&[TcpOptionElement::Timestamp(1, 2)]).unwrap();
            }
            builder.tcp_header(tcp).write(&mut frame, payload).unwrap();
            // Zero has two forms. Like the kernel, rctun writes the one that UDP allows.
            let field = OFFLOAD_LEN + self.ip_headers().header_len() + 16;
            if ip::word(&frame, field) == 0 {
                ip::set_word(&mut frame, field, 0xffff);
            }
        } else {
            builder.udp(self.port, 9).write(&mut frame, payload).unwrap();
        }
        frame
    }

    /// The frame with only the pseudo-header summed.
    pub fn unfinished(&self) -> Vec<u8> {
        self.unfinish(self.finished())
    }

    fn unfinish(&self, mut frame: Vec<u8>) -> Vec<u8> {
        let (start, offset) = (self.ip_headers().header_len(), if self.tcp { 16 } else { 6 });
        let parsed = Frame::parse(&frame).unwrap();
        let addresses = parsed.ip.addresses().chunks(2).map(|it| usize::from(ip::word(it, 0)));
        let sum = addresses.sum::<usize>() + usize::from(self.protocol().0) + parsed.packet.len();
        let sum = u16::try_from((sum - start) % 0xffff).unwrap();
        ip::set_word(&mut frame, OFFLOAD_LEN + start + usize::from(offset), sum);
        let header = offload::Header {
            flags: NEEDS_CHECKSUM,
            csum_start: u16::try_from(start).unwrap().into(),
            csum_offset: zerocopy::U16::new(offset),
            ..Default::default()
        };
        header.write_to_prefix(&mut frame).unwrap();
        frame
    }

    /// The frame, standing for packets with `size` bytes of payload.
    pub fn segmented(&self, size: usize) -> Vec<u8> {
        let mut frame = self.unfinished();
        let tcp = if self.v6 { GSO_TCP6 } else { GSO_TCP4 } | if self.cwr { GSO_ECN } else { 0 };
        frame[1] = if self.tcp { tcp } else { GSO_UDP };
        frame[4..6].copy_from_slice(&u16::try_from(size).unwrap().to_le_bytes());
        frame
    }
}

/// A UDP tunnel around samples.
#[derive(Clone, Copy, Debug)]
pub struct Wrapping {
    /// A UDP packet, whose payload does not count.
    pub outer: Sample,
    pub checksum: bool,
    /// The length of the tunnel's own headers.
    pub between: usize,
}

impl Wrapping {
    pub fn vxlan(v6: bool) -> Self {
        Self { outer: Sample { v6, ..Sample::default() }, checksum: true, between: 22 }
    }

    fn around(&self, frame: &[u8]) -> Vec<u8> {
        self.outer.carrying(&[&vec![0xa5; self.between], &frame[OFFLOAD_LEN..]].concat())
    }

    fn drop_unwanted_checksum(&self, mut frame: Vec<u8>) -> Vec<u8> {
        if !self.checksum {
            ip::set_word(&mut frame, OFFLOAD_LEN + self.outer.ip_headers().header_len() + 6, 0);
        }
        frame
    }

    fn inner_start(&self) -> u16 {
        (self.outer.ip_headers().header_len() + 8 + self.between).try_into().unwrap()
    }

    /// Gives `frame` the packet and the offload header of `inner`, and returns that header.
    fn insert<'a>(&self, frame: &'a mut [u8], inner: &[u8]) -> &'a mut offload::Header {
        frame[..OFFLOAD_LEN].copy_from_slice(&inner[..OFFLOAD_LEN]);
        let (header, packet) = offload::Header::mut_from_prefix(frame).unwrap();
        packet[self.inner_start().into()..].copy_from_slice(&inner[OFFLOAD_LEN..]);
        header.csum_start += self.inner_start();
        header
    }

    /// The frame, relying on no offload.
    pub fn finished(&self, inner: Sample) -> Vec<u8> {
        self.drop_unwanted_checksum(self.around(&inner.finished()))
    }

    /// The frame, whose outer checksum is right once the inner one has been finished.
    pub fn unfinished(&self, inner: Sample) -> Vec<u8> {
        let mut frame = self.finished(inner);
        self.insert(&mut frame, &inner.unfinished());
        frame
    }

    /// The frame, standing for packets with `size` bytes of inner payload.
    pub fn segmented(&self, inner: Sample, size: usize) -> Vec<u8> {
        let inner = inner.segmented(size);
        let mut frame = self.drop_unwanted_checksum(self.outer.unfinish(self.around(&inner)));
        let header = self.insert(&mut frame, &inner);
        header.flags |= if self.checksum { TUNNEL_CHECKSUM } else { 0 };
        header.gso_type |= if self.outer.v6 { GSO_TUNNEL6 } else { GSO_TUNNEL4 };
        header.hdr_len = self.inner_start().into();
        frame
    }
}

/// The frames that carry `frame` to a peer.
pub fn pieces(frame: &[u8], mtu: u16, offloads: Offloads) -> Vec<Vec<u8>> {
    match Frame::parse(frame).unwrap().fit(mtu, offloads) {
        Fit::Whole => vec![frame.to_vec()],
        Fit::Pieces(pieces) => collect(pieces, frame),
        other => panic!("the frame is {other:?}"),
    }
}

/// All the pieces of `frame`, each made in a buffer no longer than that.
pub fn collect(mut pieces: Pieces, frame: &[u8]) -> Vec<Vec<u8>> {
    let mut out = vec![0xff; frame.len()];
    std::iter::from_fn(|| pieces.next(&mut out).map(|len| out[..len].to_vec())).collect()
}

pub fn any_sample() -> impl Strategy<Value = Sample> {
    let sequence = prop_oneof![any::<u32>(), u32::MAX - 2000..];
    (any::<([bool; 6], u16, u16)>(), sequence, prop_oneof![0..4_usize, 0..4000_usize]).prop_map(
        |(([v6, tcp, options, may_fragment, cwr, last], port, id), sequence, payload)| Sample {
            v6,
            tcp,
            options,
            may_fragment,
            cwr,
            last,
            port,
            id,
            sequence,
            payload,
        },
    )
}

pub fn any_wrapping() -> impl Strategy<Value = Wrapping> {
    (any_sample(), any::<bool>(), prop_oneof![Just(22), 0..300_usize]).prop_map(
        |(outer, checksum, between)| Wrapping {
            outer: Sample { tcp: false, ..outer },
            checksum,
            between,
        },
    )
}

/// Frames with a few bytes of their headers changed. Random bytes would hardly ever parse.
pub fn damaged() -> impl Strategy<Value = Vec<u8>> {
    let place = prop_oneof![0..OFFLOAD_LEN, 0..80_usize, 0..160_usize];
    let edits = prop::collection::vec((place, prop_oneof![0..64_u8, any::<u8>()]), 0..4);
    (any_sample(), any_wrapping(), 0..6, edits).prop_map(|(sample, wrapping, kind, edits)| {
        let sample = Sample { payload: sample.payload % 500, ..sample };
        let mut frame = match kind {
            0 => sample.finished(),
            1 => sample.unfinished(),
            2 => sample.segmented(100),
            3 => wrapping.unfinished(sample),
            _ => wrapping.segmented(sample, 100),
        };
        let len = frame.len();
        edits.into_iter().for_each(|(at, value)| frame[at % len] = value);
        frame
    })
}
