//! ICMP errors: writing one for a packet that cannot be delivered, and reading what one quotes.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use etherparse::icmpv4::DestUnreachableHeader;
use etherparse::icmpv6::DestUnreachableCode;
use etherparse::{
    Icmpv4Type, Icmpv6Type, IpNumber, Ipv6ExtensionSlice, Ipv6ExtensionsSlice, PacketBuilder,
};

use super::offload::plain_frame;
use super::{Frame, OFFLOAD_LEN, ip};

/// The longest frame that [`reply`] writes.
pub const MAX_LEN: usize = OFFLOAD_LEN + V6_MIN_MTU as usize;

/// An error must fit the packet size that every host accepts.
const V4_MAX_LEN: usize = 576;
const V6_MIN_MTU: u16 = 1280;
const ICMP_LEN: usize = 8;
const HOP_LIMIT: u8 = 64;

/// Why a packet was not delivered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Error {
    Unreachable,
    /// The packet exceeds this MTU.
    TooBig(u16),
}

/// Writes the frame that tells the sender of `frame` about `error`, and returns its length.
/// Returns `None` where RFC 1812 and RFC 4443 forbid an answer, or if `out` is too short.
///
/// The error's source address is the packet's destination. The kernel would discard one from an
/// address of its own, and this one passes reverse-path filtering.
pub fn reply(frame: &Frame, error: Error, out: &mut [u8]) -> Option<usize> {
    let quote = |room: usize| &frame.packet[..frame.packet.len().min(room - ICMP_LEN)];
    let len = match (frame.ip.destination(), frame.ip.source()) {
        (IpAddr::V4(from), IpAddr::V4(to)) if may_answer_v4(frame, [from, to]) => {
            let message = Icmpv4Type::DestinationUnreachable(match error {
                Error::Unreachable => DestUnreachableHeader::Host,
                Error::TooBig(next_hop_mtu) => {
                    DestUnreachableHeader::FragmentationNeeded { next_hop_mtu }
                }
            });
            let builder = PacketBuilder::ipv4(from.octets(), to.octets(), HOP_LIMIT);
            let builder = builder.icmpv4(message);
            let quote = quote(V4_MAX_LEN - ip::V4_LEN);
            let len = builder.size(quote.len());
            builder.write(&mut plain_frame(out, len)?, quote).ok()?;
            len
        }
        (IpAddr::V6(from), IpAddr::V6(to)) if may_answer_v6(frame, [from, to]) => {
            let message = match error {
                Error::TooBig(mtu @ V6_MIN_MTU..) => Icmpv6Type::PacketTooBig { mtu: mtu.into() },
                // A link with a smaller MTU carries no IPv6, and senders ignore such a figure.
                _ => Icmpv6Type::DestinationUnreachable(DestUnreachableCode::Address),
            };
            let builder = PacketBuilder::ipv6(from.octets(), to.octets(), HOP_LIMIT);
            let builder = builder.icmpv6(message);
            let quote = quote(usize::from(V6_MIN_MTU) - ip::V6_LEN);
            let len = builder.size(quote.len());
            builder.write(&mut plain_frame(out, len)?, quote).ok()?;
            len
        }
        _ => return None,
    };
    Some(OFFLOAD_LEN + len)
}

/// If the frame that begins with `start` is an ICMP error on its way to the sender of the packet that
/// it quotes: where that packet was going. A redirect is not such an error.
pub fn quoted_destination(start: &[u8]) -> Option<IpAddr> {
    let packet = start.get(OFFLOAD_LEN..)?;
    let ip = ip::Header::read(packet).filter(|ip| !ip.is_fragment())?;
    let (&[kind, ..], quote) = packet.get(ip.len()..)?.split_first_chunk::<ICMP_LEN>()?;
    // Destination unreachable, time exceeded and parameter problem; and in IPv6, packet too big.
    let is_error = matches!(
        (ip, ip.protocol(), kind),
        (ip::Header::V4(_), IpNumber::ICMP, 3 | 11 | 12)
            | (ip::Header::V6(_), IpNumber::IPV6_ICMP, 1..=4)
    );
    let quoted = ip::Header::read(quote)?;
    (is_error && quoted.source() == ip.destination()).then(|| quoted.destination())
}

fn may_answer_v4(frame: &Frame, addresses: [Ipv4Addr; 2]) -> bool {
    let is_host = |address: &Ipv4Addr| {
        !(address.is_unspecified()
            || address.is_loopback()
            || address.is_multicast()
            || address.is_broadcast())
    };
    // Echo, router discovery, and the timestamp, information and mask queries; and extended echo.
    let is_query = matches!(frame.packet.get(frame.ip.len()), Some(0 | 8..=10 | 13..=18 | 42 | 43));
    addresses.iter().all(is_host)
        && ip::word(frame.packet, ip::FRAGMENT_WORD) & ip::FRAGMENT_OFFSET == 0
        && (frame.ip.protocol() != IpNumber::ICMP || is_query)
}

fn may_answer_v6(frame: &Frame, addresses: [Ipv6Addr; 2]) -> bool {
    const REDIRECT: u8 = 137;
    let is_host = |address: &Ipv6Addr| {
        !(address.is_unspecified() || address.is_loopback() || address.is_multicast())
    };
    let Ok((extensions, protocol, payload)) =
        Ipv6ExtensionsSlice::from_slice(frame.ip.protocol(), &frame.packet[ip::V6_LEN..])
    else {
        return false;
    };
    let is_later_fragment = extensions.into_iter().any(|extension| {
        matches!(extension, Ipv6ExtensionSlice::Fragment(it) if it.fragment_offset().value() != 0)
    });
    let is_query = matches!(payload.first(), Some(&kind @ 128..) if kind != REDIRECT);
    addresses.iter().all(is_host)
        && !is_later_fragment
        && (protocol != IpNumber::IPV6_ICMP || is_query)
}

#[cfg(test)]
mod tests {
    use etherparse::{SlicedPacket, TransportSlice};

    use super::super::samples::Sample;
    use super::*;

    fn answer(frame: &[u8], error: Error) -> Option<Vec<u8>> {
        let mut out = [0xff; MAX_LEN];
        let len = reply(&Frame::parse(frame).unwrap(), error, &mut out)?;
        Some(out[..len].to_vec())
    }

    #[test]
    fn an_error_goes_back_and_quotes_the_packet() {
        for (v6, error, len, header) in [
            (false, Error::Unreachable, 576, [3, 1, 0, 0]),
            (false, Error::TooBig(1500), 576, [3, 4, 5, 220]),
            (true, Error::Unreachable, 1280, [1, 3, 0, 0]),
            (true, Error::TooBig(1500), 1280, [2, 0, 5, 220]),
            (true, Error::TooBig(1279), 1280, [1, 3, 0, 0]),
        ] {
            let sample = Sample { v6, options: true, payload: 2000, ..Sample::default() };
            let sent = sample.segmented(1600);
            let bytes = answer(&sent, error).unwrap();
            let frame = Frame::parse(&bytes).unwrap();
            assert_eq!((frame.destination(), frame.ip.source()), sample.addresses());
            assert_eq!(frame.packet.len(), len);
            let icmp = &frame.packet[frame.ip.len()..];
            assert_eq!([icmp[0], icmp[1], icmp[6], icmp[7]], header);
            assert!(sent[OFFLOAD_LEN..].starts_with(&icmp[ICMP_LEN..]));
            match (SlicedPacket::from_ip(frame.packet).unwrap().transport, sample.addresses()) {
                (Some(TransportSlice::Icmpv6(it)), (IpAddr::V6(to), IpAddr::V6(from))) => {
                    assert!(it.is_checksum_valid(from.octets(), to.octets()));
                }
                _ => assert_eq!(ip::transport_checksum(icmp), 0xffff),
            }
            assert_eq!(answer(&bytes, error), None, "an error about an error");
            assert_eq!(quoted_destination(&bytes), Some(sample.addresses().1));
            assert_eq!(quoted_destination(&sent), None);
            let mut for_another = bytes.clone();
            for_another[OFFLOAD_LEN + frame.ip.len() - 1] ^= 1;
            assert_eq!(quoted_destination(&for_another), None);
        }
    }

    #[test]
    fn some_packets_get_no_answer() {
        // Each edit is a place in the packet, and its new value.
        let cases: [(_, _, &[(usize, u8)], _); _] = [
            ("later fragment", false, &[(7, 1)], false),
            ("first fragment", false, &[(6, 0x20)], true),
            ("to a group", false, &[(16, 224)], false),
            ("from nowhere", false, &[(12, 0), (13, 0), (14, 0), (15, 0)], false),
            ("echo", false, &[(9, 1), (32, 8)], true),
            ("time exceeded", false, &[(9, 1), (32, 11)], false),
            ("to a group", true, &[(24, 0xff)], false),
            ("later fragment", true, &[(6, 44), (42, 1), (43, 0)], false),
            ("first fragment", true, &[(6, 44), (42, 0), (43, 1)], true),
            ("echo behind options", true, &[(40, 58), (48, 128)], true),
            ("error behind options", true, &[(40, 58), (48, 3)], false),
        ];
        for (what, v6, edits, answered) in cases {
            let mut frame = Sample { v6, options: true, ..Sample::default() }.finished();
            edits.iter().for_each(|&(at, value)| frame[OFFLOAD_LEN + at] = value);
            assert_eq!(answer(&frame, Error::Unreachable).is_some(), answered, "{what}, {v6}");
        }
    }
}
