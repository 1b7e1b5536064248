//! A frame as a peer or the TUN gives it: checked, fitted to a peer, and answered with ICMP.
//!
//! The input is the peer's MTU (two bytes), its offloads, a number of 256-byte blocks to append,
//! and the frame. With [`MEND`] among the offloads the IP length is put right.

use std::net::IpAddr;

use etherparse::PacketBuilder;
use etherparse::checksum::Sum16BitWords;
use rctun::packet::{
    Fit, Frame, HEADERS_LEN, Handling, OFFLOAD_LEN, Offloads, Pieces, check_received, icmp,
};

use crate::support::pattern;

pub const MEND: u8 = 0x80;

pub fn seeds() -> Vec<Vec<u8>> {
    let v6 = |last: u128| ((0x2001_0db8 << 96) | last).to_be_bytes();
    let mut seeds = Vec::new();
    for (is_v6, is_tcp) in [(false, false), (false, true), (true, false), (true, true)] {
        let (ip, start, tcp_type) = match is_v6 {
            true => (PacketBuilder::ipv6(v6(1), v6(2), 64), 40, 4),
            false => (PacketBuilder::ipv4([192, 0, 2, 1], [192, 0, 2, 2], 64), 20, 1),
        };
        let mut packet = Vec::new();
        let (gso_type, field) = if is_tcp { (tcp_type, 16) } else { (5, 6) };
        match is_tcp {
            true => ip.tcp(1, 2, 3, 4).write(&mut packet, b"data").unwrap(),
            false => ip.udp(1, 2).write(&mut packet, b"data").unwrap(),
        }
        for gso_type in [0, gso_type] {
            let offload = [1, gso_type, 0, 0, 0, 2, start, 0, field, 0];
            seeds.push([&[0, 5, MEND, 8], &offload[..], &packet].concat());
        }

        // The same in VXLAN, as one packet and as segments, for a peer with and without offloads.
        let mut outer = Vec::new();
        let udp = PacketBuilder::ipv4([192, 0, 2, 3], [192, 0, 2, 4], 64).udp(1, 4789);
        udp.write(&mut outer, &[&[0; 22], &packet[..]].concat()).unwrap();
        for (flags, gso_type, offloads) in
            [(1, 0, 15), (9, 0x20 | gso_type, 15), (9, 0x20 | gso_type, 0)]
        {
            let offload = [flags, gso_type, 50, 0, 3, 0, 50 + start, 0, field, 0];
            seeds.push([&[0, 5, offloads, 0], &offload[..], &outer].concat());
        }
    }
    seeds
}

/// The source and the destination, read without the product's help.
pub fn addresses(frame: &[u8]) -> [IpAddr; 2] {
    let packet = &frame[OFFLOAD_LEN..];
    [0, 1].map(|which| match packet[0] >> 4 {
        4 => packet[12..].as_chunks::<4>().0[which].into(),
        _ => packet[8..].as_chunks::<16>().0[which].into(),
    })
}

pub fn check(data: &[u8]) -> bool {
    let &[low, high, flags, blocks, ref start @ ..] = data else { return false };
    let mtu = u16::from_le_bytes([low, high]).max(576);
    let offloads = Offloads::from_bits_truncate(flags.into());
    let mut bytes = [start, &pattern(0, 256 * usize::from(blocks))].concat();
    if flags & MEND != 0 {
        mend(&mut bytes);
    }

    let received =
        |taken| check_received(&bytes[..bytes.len().min(HEADERS_LEN)], bytes.len(), taken);
    let Ok(frame) = Frame::parse(&bytes) else {
        assert!(received(Offloads::ALL).is_err());
        return false;
    };
    let [source, destination] = addresses(&bytes);
    let (checked, handling) = received(Offloads::ALL).unwrap();
    assert_eq!((checked, frame.destination()), (source, destination));
    if handling != Handling::Pieces {
        checksum_follows_an_ip_header(&bytes, handling);
    }
    if let Ok(pieces) = frame.received_pieces() {
        add_up(&collect(pieces, &bytes), &bytes);
    }
    let is_segmented = bytes[1] != 0;
    match frame.fit(mtu, offloads) {
        Fit::Whole => {
            assert!(received(offloads).is_ok(), "the peer would refuse it");
            assert_ne!(handling, Handling::Pieces, "the peer would have to cut it");
            assert!(is_segmented || bytes.len() - OFFLOAD_LEN <= mtu.into());
        }
        Fit::Pieces(pieces) => {
            let pieces = collect(pieces, &bytes);
            assert!(is_segmented || pieces.iter().all(|it| it.len() - OFFLOAD_LEN <= mtu.into()));
            add_up(&pieces, &bytes);
        }
        Fit::TooBig => assert!(bytes.len() - OFFLOAD_LEN > mtu.into()),
        Fit::Malformed => assert!(is_segmented || bytes.len() - OFFLOAD_LEN > mtu.into()),
    }
    for error in [icmp::Error::Unreachable, icmp::Error::TooBig(mtu)] {
        answer(&frame, &bytes, error);
    }
    true
}

pub fn collect(mut pieces: Pieces, whole: &[u8]) -> Vec<Vec<u8>> {
    let mut out = vec![0; whole.len()];
    let next = || pieces.next(&mut out).map(|len| out[..len].to_vec());
    std::iter::from_fn(next).take(whole.len()).collect()
}

/// A field of the offload header.
fn field(frame: &[u8], at: usize) -> usize {
    u16::from_le_bytes([frame[at], frame[at + 1]]).into()
}

/// Checks that the kernel would write nothing but the checksum of a TCP or UDP header.
fn checksum_follows_an_ip_header(frame: &[u8], handling: Handling) {
    if frame[0] & 1 == 0 {
        return assert_eq!(handling, Handling::Whole);
    }
    let start = if handling == Handling::Tunnel { field(frame, 2) } else { 0 };
    let ip = &frame[OFFLOAD_LEN + start..];
    let (len, protocol) = match ip[0] >> 4 {
        4 => (usize::from(ip[0] & 0xf) * 4, ip[9]),
        _ => (40, ip[6]),
    };
    assert_eq!(field(frame, 6), start + len);
    assert!(matches!((protocol, field(frame, 8)), (6, 16) | (17, 6)));
}

pub fn mend(frame: &mut [u8]) {
    let Some(packet @ [_, _, _, _, _, _, ..]) = frame.get_mut(OFFLOAD_LEN..) else { return };
    let (at, uncounted) = if packet[0] >> 4 == 4 { (2, 0) } else { (4, 40) };
    let len = u16::try_from(packet.len().saturating_sub(uncounted)).unwrap_or(0);
    packet[at..at + 2].copy_from_slice(&len.to_be_bytes());
}

/// Checks that any peer takes each piece, and that together they hold the payload of `whole`.
fn add_up(pieces: &[Vec<u8>], whole: &[u8]) {
    for piece in pieces {
        assert_eq!(addresses(piece), addresses(whole));
        assert!(check_received(piece, piece.len(), Offloads::NONE).is_ok());
    }
    if let [only] = pieces {
        return assert_eq!(only.len(), whole.len());
    }
    let repeated = (pieces.iter().map(Vec::len).sum::<usize>() - whole.len()) / (pieces.len() - 1);
    let mut joined = whole[..repeated].to_vec();
    for piece in pieces {
        joined.extend(&piece[repeated..]);
        if let version @ 0x40..0x50 = piece[OFFLOAD_LEN] {
            let header = &piece[OFFLOAD_LEN..][..usize::from(version & 0xf) * 4];
            assert_eq!(Sum16BitWords::new().add_slice(header).ones_complement(), 0);
        }
    }
    if whole[0] & 1 != 0 {
        let checksum = OFFLOAD_LEN + field(whole, 6) + field(whole, 8);
        joined[checksum..][..2].copy_from_slice(&whole[checksum..][..2]);
    }
    assert!(joined == whole, "the pieces hold another payload");
}

/// Checks that an ICMP error goes back to the sender, quotes its packet, and draws no error itself.
fn answer(frame: &Frame, bytes: &[u8], error: icmp::Error) {
    let mut out = [0; icmp::MAX_LEN];
    let Some(len) = icmp::reply(frame, error, &mut out) else { return };
    let (reply, [source, destination]) = (&out[..len], addresses(bytes));
    assert_eq!(addresses(reply), [destination, source]);
    assert!(!source.is_multicast() && !destination.is_multicast());
    let quote = &reply[OFFLOAD_LEN + if source.is_ipv4() { 28 } else { 48 }..];
    assert!(quote.len() >= 20 && bytes[OFFLOAD_LEN..].starts_with(quote));
    assert_eq!(icmp::reply(&Frame::parse(reply).unwrap(), error, &mut [0; icmp::MAX_LEN]), None);
}
