//! A peer that breaks the protocol loses its own connection, and harms no other.

use etherparse::PacketBuilder;
use rctun::daemon::status::PeerState;
use rctun::fabric::{SendOp, SendRequest};
use rctun::link::handshake::{Ends, Identity, Matched, Request};
use rctun::link::refusal::Refusal;
use rctun::link::timers::HANDSHAKE;
use rctun::link::wire::{HEADER_LEN, Header, Kind, MAX_MESSAGE, MAX_WINDOW, OVERHEAD, RingOffer};
use rctun::packet::{Fit, Frame, Offloads};
use rctun_testkit::{Profile, Rule};
use zerocopy::IntoBytes;

use crate::support::cluster::{Cluster, Plan, SECOND};
use crate::support::endpoint::Endpoint;
use crate::support::host::{overlay, underlay};
use crate::support::puppet::{Puppet, TERMS, data, initiator, message, ring_offer, scene};

/// Checks that the puppet has lost its connection for `reason`, and that host 1 noticed nothing.
#[track_caller]
fn is_ejected(cluster: &mut Cluster, puppet: &mut Puppet, end: &Endpoint, reason: &str) {
    assert!(puppet.was_dropped(cluster, end), "still connected, despite {reason}");
    let error = cluster.peer(0, 2).last_error.unwrap();
    assert!(error.contains(reason), "{error:?} does not say {reason:?}");
    is_unharmed(cluster);
}

#[track_caller]
fn is_unharmed(cluster: &mut Cluster) {
    cluster.expect(0, &[]);
    cluster.ping(0, 1);
    cluster.pass(1, 0, &[9000; 3]);
    let census = cluster.census(0);
    assert_eq!((census.pairs, census.writable, cluster.peer(0, 1).connects), (1, 1, 1));
}

#[test]
fn each_malformed_message_ends_its_own_connection() {
    let grant = |limit| Header::new(Kind::Credit, Some(limit), false).as_bytes().to_vec();
    let ring = |addr: u64, slots: u32| {
        let offer = RingOffer { addr: addr.into(), rkey: 1.into(), slots: slots.into() };
        message(Kind::Ring, offer.as_bytes())
    };
    let cases = [
        (vec![1; HEADER_LEN - 1], "truncated"),
        (message(Kind::Data, &[]), "truncated"),
        (message(Kind::Data, &[100, 0]), "truncated"),
        (data(&[0; 100])[..100].to_vec(), "truncated"),
        (data(&[0; 10]), "truncated"),
        (message(Kind::Data, &[0xff; 9000]), "truncated"),
        (message(Kind::Placed, &[1]), "truncated"),
        (message(Kind::Ring, &[1; 15]), "truncated"),
        (data(&[0; MAX_MESSAGE]), "longer than"),
        (vec![0; HEADER_LEN], "unknown kind 0"),
        ([&[99][..], &[0; 9000]].concat(), "unknown kind 99"),
        (message(Kind::Confirm, &[0; 48]), "out of turn"),
        (grant(0), "impossible credit"),
        (grant((2 * MAX_WINDOW).try_into().unwrap()), "impossible credit"),
        (message(Kind::Placed, &[0xff; 4]), "outside its ring"),
        (ring(0, 0), "outside its ring"),
        (ring(u64::MAX, 1), "outside its ring"),
    ];
    for plan in Plan::every_pair() {
        let (mut cluster, mut puppet) = scene(plan.profile);
        for (bytes, reason) in &cases {
            let mut end = puppet.connect(&mut cluster, &[]);
            end.send(0, bytes);
            is_ejected(&mut cluster, &mut puppet, &end, reason);
        }
        cluster.stop(0);
    }
}

#[test]
fn a_malformed_or_forged_packet_is_only_dropped() {
    let (mut cluster, mut puppet) = scene(Profile::RXE);
    let mut end = puppet.connect(&mut cluster, &[]);
    let honest = cluster.packet(2, 0, 9000).frame();
    let mut bad_offload = honest.clone();
    bad_offload[..10].copy_from_slice(&[1, 0, 0, 0, 0, 0, 0xff, 0xff, 0, 0]);
    let forged = cluster.packet(1, 0, 100).frame();
    let frames = [&honest[..5000], &bad_offload, &[0xff; 100], &forged, &honest];
    let packed = frames.map(|frame| data(frame)[HEADER_LEN..].to_vec()).concat();
    end.send(0, &message(Kind::Data, &packed));
    cluster.expect(0, &[honest]);
    assert_eq!(cluster.drops(0), [("malformed", 3), ("foreign_source", 1)]);
    assert!(!puppet.was_dropped(&mut cluster, &end));
}

#[test]
fn what_the_kernel_must_not_or_cannot_take_whole_arrives_in_pieces_and_in_order() {
    let (mut cluster, mut puppet) = scene(Profile::RXE);
    let mut end = puppet.connect(&mut cluster, &[]);
    let ip = || PacketBuilder::ipv4([198, 51, 100, 3], [198, 51, 100, 1], 64);
    let mut vxlan = vec![0; 22];
    ip().tcp(1, 2, 3, 4).write(&mut vxlan, &[7; 9000]).unwrap();
    let [segments, deep_checksum] =
        [[9, 0x21, 50, 0, 0xe8, 3, 70, 0, 16, 0], [1, 0, 0, 0, 0, 0, 70, 0, 16, 0]].map(|header| {
            let mut frame = header.to_vec();
            ip().udp(1, 4789).write(&mut frame, &vxlan).unwrap();
            frame
        });
    let cut = |frame: &[u8]| {
        let Fit::Pieces(mut pieces) = Frame::parse(frame).unwrap().fit(u16::MAX, Offloads::NONE)
        else {
            panic!("it relies on no offload")
        };
        let mut out = frame.to_vec();
        Vec::from_iter(std::iter::from_fn(|| pieces.next(&mut out).map(|len| out[..len].to_vec())))
    };
    let plain = cluster.packet(2, 0, 100).frame();
    let frames = [&plain, &deep_checksum, &plain, &segments, &plain];
    let packed = frames.map(|frame| data(frame)[HEADER_LEN..].to_vec()).concat();
    for (number, refuses) in [(0, false), (1, true)] {
        cluster.tun(0, 0).refuses_segments = refuses;
        end.send(number, &message(Kind::Data, &packed));
        let segments = if refuses { cut(&segments) } else { vec![segments.clone()] };
        let plain = || vec![plain.clone()];
        cluster.expect(0, &[plain(), cut(&deep_checksum), plain(), segments, plain()].concat());
    }
    assert_eq!(cluster.drops(0), []);
}

#[test]
fn a_frame_that_would_make_megabytes_of_pieces_is_given_up() {
    let (mut cluster, mut puppet) = scene(Profile::RXE);
    let mut end = puppet.connect(&mut cluster, &[]);
    // Segments of one byte, each behind 30,000 bytes of headers.
    let mut frame = vec![1, 1, 0, 0, 1, 0, 0x30, 0x75, 16, 0];
    let builder = PacketBuilder::ipv4([198, 51, 100, 3], [198, 51, 100, 1], 64);
    builder.tcp(1, 2, 3, 4).write(&mut frame, &[0x50; 32_000]).unwrap();
    end.send(0, &data(&frame));
    cluster.settle();
    assert_eq!(cluster.delivered(0).len(), (1 << 20) / 30_031);
    assert_eq!(cluster.drops(0), [("malformed", 1)]);
    assert!(!puppet.was_dropped(&mut cluster, &end));
}

#[test]
fn random_messages_harm_nobody_else() {
    let (mut cluster, mut puppet) = scene(Profile::SIW);
    for _ in 0..200 {
        let mut end = puppet.connect(&mut cluster, &[]);
        let len = cluster.rng.usize(60..6000);
        let mut bytes = data(&cluster.packet(2, 0, len).frame());
        for _ in 0..3 {
            bytes[cluster.rng.usize(..OVERHEAD + 20)] = cluster.rng.u8(..6);
        }
        end.send(0, &bytes);
        cluster.settle();
        let from_the_puppet = |frame: &Vec<u8>| frame[22..26] == [198, 51, 100, 3];
        assert!(cluster.delivered(0).iter().all(from_the_puppet));
    }
    cluster.ping(0, 1);
    assert_eq!(cluster.peer(0, 1).connects, 1);
    cluster.stop(0);
}

#[test]
fn a_peer_that_exceeds_its_credits_is_dropped() {
    for plan in Plan::every_pair() {
        // One message at a time meets receives that are posted and not yet granted. The node
        // cannot grant them, for the puppet never gives it credit to do so.
        let (mut cluster, mut puppet) = scene(plan.profile);
        let mut end = puppet.connect(&mut cluster, &[]);
        for n in 0..100 {
            end.poll();
            end.send(n, &message(Kind::Credit, &[]));
            cluster.settle();
            if cluster.peer(0, 2).state == PeerState::Down {
                break;
            }
        }
        is_ejected(&mut cluster, &mut puppet, &end, "no credit");

        // A burst meets no receive at all, and the device ends the connection.
        let mut end = puppet.connect(&mut cluster, &[]);
        (0..10).for_each(|n| end.send(n, &message(Kind::Credit, &[])));
        cluster.rdma.settle();
        assert_eq!(cluster.rdma.violations()[0].rule, Rule::MissingReceive);
        cluster.run(SECOND);
        assert!(puppet.was_dropped(&mut cluster, &end));
        is_unharmed(&mut cluster);
    }
}

#[test]
fn writes_reach_only_the_ring_and_are_checked_like_any_message() {
    let (mut cluster, mut puppet) = scene(Profile::MLX5);
    let write = |end: &mut Endpoint, offset: u64, bytes: &[u8], len: usize| {
        let RingOffer { addr, rkey, .. } = ring_offer(end);
        let immediate = Some(len.try_into().unwrap());
        let op = SendOp::Write { addr: addr.get() + offset, rkey: rkey.get(), immediate };
        let request = SendRequest { op, ..end.request(0, bytes) };
        end.post(&[request]).unwrap();
    };
    let frame = cluster.packet(2, 0, 9000).frame();
    let (honest, credit) = (data(&frame), message(Kind::Credit, &[]));
    for (bytes, len, reason) in [
        (&honest, MAX_MESSAGE + 1, "outside its ring"),
        (&honest, honest.len() - 1, "truncated"),
        (&honest, 0, "truncated"),
        (&credit, credit.len(), "out of turn"),
    ] {
        let mut end = puppet.connect(&mut cluster, &[]);
        write(&mut end, 0, bytes, len);
        is_ejected(&mut cluster, &mut puppet, &end, reason);
    }
    let mut end = puppet.connect(&mut cluster, &[]);
    write(&mut end, 0, &honest, honest.len());
    cluster.expect(0, &[frame]);

    let mut end = puppet.connect(&mut cluster, &[]);
    write(&mut end, 8 * MAX_MESSAGE as u64, &honest, honest.len());
    cluster.rdma.settle();
    assert_eq!(cluster.rdma.violations()[0].rule, Rule::BadRemoteWrite);
    cluster.run(31 * SECOND);
    assert!(puppet.was_dropped(&mut cluster, &end));
    is_unharmed(&mut cluster);
}

#[test]
fn no_packet_passes_before_the_handshake_is_done() {
    let (mut cluster, mut puppet) = scene(Profile::RXE);
    let (initiator, packet) = (initiator(2, 0, &[]), data(&cluster.packet(2, 0, 100).frame()));
    for confirms in [false, true] {
        let (mut end, acceptance) = puppet.call(&mut cluster, initiator.request()).unwrap();
        if confirms {
            end.send(0, &puppet.confirmation(&initiator, &acceptance));
        }
        end.send(1, &packet);
        cluster.rdma.settle();
        assert!(puppet.was_dropped(&mut cluster, &end));
        is_unharmed(&mut cluster);
    }
}

#[test]
fn silence_at_any_step_of_a_handshake_meets_a_deadline() {
    for step in ["after its request", "after ours", "after its acceptance"] {
        let (mut cluster, mut puppet) = scene(Profile::SIW);
        let (end, data) = match step {
            "after its request" => {
                puppet.call(&mut cluster, initiator(2, 0, &[]).request()).unwrap()
            }
            _ => puppet.await_call(&mut cluster),
        };
        if step == "after its acceptance" {
            let ends = Ends { connecting: underlay(0, 0), accepting: underlay(2, 0) };
            let matched = Matched::new(Request::parse(&data).unwrap(), &[]).unwrap();
            let identity = Identity::new(overlay(2), 7);
            puppet.accept(&end, matched.answer(identity, [0; 16], ends, TERMS).accept());
        }
        cluster.run(HANDSHAKE - SECOND / 10);
        assert!(!puppet.was_dropped(&mut cluster, &end), "{step}");
        cluster.run(SECOND / 10);
        assert!(puppet.was_dropped(&mut cluster, &end), "{step}");
        is_unharmed(&mut cluster);
    }
}

#[test]
fn calls_that_prove_nothing_are_bounded_and_displace_nobody() {
    let (mut cluster, mut puppet) = scene(Profile::RXE);
    let live = puppet.connect(&mut cluster, &[]);
    let mut calls = Vec::new();
    for n in 0..200 {
        calls.push(puppet.call(&mut cluster, initiator(2, n % 32, &[]).request()));
        assert!(cluster.census(0).pairs <= 2 + 32);
    }
    assert!(!puppet.was_dropped(&mut cluster, &live));
    cluster.run(HANDSHAKE);
    assert_eq!(cluster.census(0).pairs, 2);
    cluster.ping(0, 1);
}

#[test]
fn nonsense_and_future_versions_are_refused_with_a_reason() {
    let (mut cluster, mut puppet) = scene(Profile::SIW);
    let honest = initiator(2, 0, &[]).request().to_vec();
    let with =
        |at: usize, bytes: &[u8]| [&honest[..at], bytes, &honest[at + bytes.len()..]].concat();
    for request in [&[][..], b"GET / HTTP/1.1", &honest[..30], &with(6, &[32]), &with(7, &[3])] {
        assert_eq!(puppet.call(&mut cluster, request).err(), Some(Refusal::Malformed));
    }
    let future = puppet.call(&mut cluster, &with(4, &[2, 3])).err();
    assert_eq!(future, Some(Refusal::Version { oldest: 1, newest: 1 }));
    let status = cluster.status(0);
    assert_eq!((status.refusals["malformed"], status.refusals["version"]), (5, 1));
    assert!(status.last_refusal.unwrap().contains("the peer speaks 2 to 3"));
    is_unharmed(&mut cluster);
    // A later version that still speaks this one is welcome.
    assert!(puppet.call(&mut cluster, &with(4, &[1, 3])).is_ok());
}
