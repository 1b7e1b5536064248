//! Frames for this module's tests, built by etherparse and so independent of the code under test.

use std::net::IpAddr;

use etherparse::{
    IpHeaders, IpNumber, Ipv4Header, Ipv6Extensions, Ipv6Header, Ipv6RawExtHeader, PacketBuilder,
    TcpHeader, TcpOptionElement,
};
use proptest::prelude::*;
use zerocopy::IntoBytes;

use super::offload::{self, GSO_ECN, GSO_TCP4, GSO_TCP6, GSO_UDP, NEEDS_CHECKSUM};
use super::{Fit, Frame, OFFLOAD_LEN, Offloads, ip};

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
        let payload: Vec<u8> = (0..).map(byte).take(self.payload).collect();
        let builder = PacketBuilder::ip(self.ip_headers());
        let mut frame = vec![0; OFFLOAD_LEN];
        if self.tcp {
            let mut tcp = TcpHeader::new(self.port, 9, self.sequence, 1000);
            (tcp.ack, tcp.cwr, tcp.fin, tcp.psh) = (true, self.cwr, self.last, self.last);
            if self.options {
                tcp.set_options(&[TcpOptionElement::Timestamp(1, 2)]).unwrap();
            }
            builder.tcp_header(tcp).write(&mut frame, &payload).unwrap();
            // Zero has two forms. Like the kernel, rctun writes the one that UDP allows.
            let field = OFFLOAD_LEN + self.ip_headers().header_len() + 16;
            if ip::word(&frame, field) == 0 {
                ip::set_word(&mut frame, field, 0xffff);
            }
        } else {
            builder.udp(self.port, 9).write(&mut frame, &payload).unwrap();
        }
        frame
    }

    /// The frame with only the pseudo-header summed.
    pub fn unfinished(&self) -> Vec<u8> {
        let mut frame = self.finished();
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

/// The frames that carry `frame` to a peer.
pub fn pieces(frame: &[u8], mtu: u16, offloads: Offloads) -> Vec<Vec<u8>> {
    let mut out = vec![0xff; frame.len()];
    match Frame::parse(frame).unwrap().fit(mtu, offloads) {
        Fit::Whole => vec![frame.to_vec()],
        Fit::Pieces(mut pieces) => {
            std::iter::from_fn(|| pieces.next(&mut out).map(|len| out[..len].to_vec())).collect()
        }
        other => panic!("the frame is {other:?}"),
    }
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

/// Frames with a few bytes of their headers changed. Random bytes would hardly ever parse.
pub fn damaged() -> impl Strategy<Value = Vec<u8>> {
    let place = prop_oneof![0..OFFLOAD_LEN, 0..80_usize];
    let edits = prop::collection::vec((place, prop_oneof![0..64_u8, any::<u8>()]), 0..4);
    (any_sample(), 0..3, edits).prop_map(|(sample, kind, edits)| {
        let sample = Sample { payload: sample.payload % 500, ..sample };
        let mut frame = match kind {
            0 => sample.finished(),
            1 => sample.unfinished(),
            _ => sample.segmented(100),
        };
        let len = frame.len();
        edits.into_iter().for_each(|(at, value)| frame[at % len] = value);
        frame
    })
}
