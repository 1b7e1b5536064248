//! Any messages from a proved peer, through a real lane, while another peer is connected.
//!
//! The first byte picks the device. Each step is then an operation, a number of 256-byte blocks
//! to append, a length and that many bytes. An odd operation writes to the ring; an even one sends.

use rctun::fabric::{SendOp, SendRequest};
use rctun::link::wire::{self, HEADER_LEN, Header, Kind, MAX_MESSAGE, RingOffer};
use rctun::packet::{Frame, OFFLOAD_LEN};
use rctun::routing::link_local;
use rctun_testkit::Profile;
use zerocopy::IntoBytes;

use super::frames::addresses;
use crate::support::host::{overlay, overlay6};
use crate::support::puppet::{data, message, ring_offer, scene};
use crate::support::tun::Packet;

const PROFILES: [Profile; 3] = [Profile::RXE, Profile::SIW, Profile::ERDMA];
/// The node cannot answer so few messages with more than the puppet has receives for.
const MOST_STEPS: usize = 12;

pub fn seeds() -> Vec<Vec<u8>> {
    let packet = |from, to, len| Packet { from, to, flow: 0, serial: 0, len, may_fragment: true };
    let v4 = |len| data(&packet(overlay(2), overlay(0), len).frame());
    let v6 = data(&packet(overlay6(2), overlay6(0), 60).frame());
    let step = |operation: u8, blocks: u8, bytes: &[u8]| {
        [&[operation, blocks, bytes.len().try_into().unwrap()], bytes].concat()
    };
    let large = |operation| step(operation, 32, &v4(60 + 32 * 256)[..v4(60).len()]);
    let packed = [&v4(60), &v6[HEADER_LEN..]].concat();
    let grant = Header::new(Kind::Credit, Some(17), true);
    let ring = RingOffer { addr: 4096.into(), rkey: 1.into(), slots: 4.into() };
    let placed = message(Kind::Placed, wire::length(v6.len()).as_bytes());
    vec![
        [vec![0], step(0, 0, &packed), step(0, 0, grant.as_bytes()), large(1)].concat(),
        [vec![1], step(1, 0, &v6), step(0, 0, &placed)].concat(),
        [vec![2], step(0, 0, &message(Kind::Ring, ring.as_bytes())), large(0)].concat(),
    ]
}

pub fn check(input: &[u8]) -> bool {
    let Some((&device, mut input)) = input.split_first() else { return false };
    let profile = PROFILES[usize::from(device) % PROFILES.len()];
    let (mut cluster, mut puppet) = scene(profile);
    let mut end = puppet.connect(&mut cluster, &[]);
    let ring = ring_offer(&mut end);
    let (mut sent, mut wrote, mut dropped) = (Vec::new(), false, false);
    for n in 0..MOST_STEPS {
        let &[operation, blocks, len, ref rest @ ..] = input else { break };
        let (start, rest) = rest.split_at(rest.len().min(len.into()));
        let bytes = [start, &vec![0; 256 * usize::from(blocks)]].concat();
        if bytes.is_empty() || dropped {
            break;
        }
        let mut request = end.request(n, &bytes);
        if operation % 2 == 1 {
            let slot = u32::from(operation / 2) % ring.slots.get();
            let addr = ring.addr.get() + u64::from(slot) * MAX_MESSAGE as u64;
            let immediate = profile.write_immediate.then(|| wire::length(bytes.len()).get());
            let op = SendOp::Write { addr, rkey: ring.rkey.get(), immediate };
            (request, wrote) = (SendRequest { op, ..request }, true);
        }
        end.post(&[request]).unwrap();
        dropped = puppet.was_dropped(&mut cluster, &end);
        sent.extend(bytes);
        input = rest;
    }

    let delivered = cluster.delivered(0);
    for frame in &delivered {
        assert!(Frame::parse(frame).is_ok());
        let [source, _] = addresses(frame);
        assert!([overlay(2), overlay6(2), link_local(overlay(2)).into()].contains(&source));
        // A slot of the ring may hold the remains of several writes.
        assert!(wrote || sent.windows(frame.len()).any(|bytes| bytes == frame));
    }
    let peer = cluster.peer(0, 2);
    let bytes = delivered.iter().map(|frame| (frame.len() - OFFLOAD_LEN) as u64).sum();
    assert_eq!((peer.traffic.rx_packets, peer.traffic.rx_bytes), (delivered.len() as u64, bytes));
    assert!(!dropped || peer.last_error.is_some(), "the connection ended without a reason");
    cluster.ping(0, 1);
    assert_eq!(cluster.peer(0, 1).connects, 1);
    cluster.stop(0);
    !dropped && !delivered.is_empty()
}
