//! Frames through the TUN's queues.

use std::fs;
use std::net::Ipv6Addr;

use etherparse::PacketBuilder;
use ipnet::Ipv6Net;
use nix::sys::socket::{setsockopt, sockopt};

use super::*;
use crate::buffer::Span;
use crate::packet::{Fit, Offloads, icmp};

/// Each own address with a peer's, and where a frame holds the two.
const PAIRS: [(&str, &str, std::ops::Range<usize>); 2] =
    [("198.51.100.1", "198.51.100.2", 22..30), ("2001:db8::1", "2001:db8::2", 18..50)];

/// Writes what a peer with `mtu` and `offloads` would be sent.
fn write_fitted(queue: &mut TunQueue, frame: &[u8], mtu: u16, offloads: Offloads) {
    match Frame::parse(frame).unwrap().fit(mtu, offloads) {
        Fit::Whole => queue.write(&frame.chunks(700).map(Span::from).collect::<Vec<_>>()).unwrap(),
        Fit::Pieces(mut pieces) => {
            let mut piece = [0; 4000];
            while let Some(len) = pieces.next(&mut piece) {
                queue.write(&[piece[..len].into()]).unwrap();
            }
        }
        other => panic!("{other:?}"),
    }
}

fn expect_datagrams<'a>(socket: &UdpSocket, datagrams: impl Iterator<Item = &'a [u8]>) {
    let mut received = [0; 4000];
    for datagram in datagrams {
        let len = socket.recv(&mut received).unwrap();
        assert_eq!(&received[..len], datagram);
    }
}

#[test]
fn the_kernel_takes_frames_whole_scattered_and_cut() {
    let interface = start(&desired(&[], &[]));
    let mut queue = interface.queue().unwrap();
    for (own, peer, addresses) in PAIRS {
        let socket = socket(own, peer);
        let sent: Vec<u8> = (0..=250).cycle().take(3000).collect();
        for (segment, mtu, offloads) in [
            (3000_u16, 9000, Offloads::ALL),
            (3000, 9000, Offloads::NONE),
            (1001, 1280, Offloads::ALL),
            (1001, 1280, Offloads::NONE),
        ] {
            setsockopt(&socket, sockopt::UdpGsoSegment, &i32::from(segment)).unwrap();
            socket.send(&sent).unwrap();
            let mut frame = next_frame(&mut queue);
            // Swapping the addresses turns the frame around and keeps its sums.
            frame[addresses.clone()].rotate_left(addresses.len() / 2);
            write_fitted(&mut queue, &frame, mtu, offloads);
            expect_datagrams(&socket, sent.chunks(segment.into()));
        }
    }
}

fn is_linux_at_least(wanted: [u32; 2]) -> bool {
    let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
    parsed::<u32>(&release.split(['.', '-']).take(2).collect::<Vec<_>>())[..] >= wanted[..]
}

/// Without ARP, a VXLAN sends to its own Ethernet address, so its frames can be turned around.
#[test]
fn the_kernel_takes_tunnel_frames_whole_and_cut() {
    let interface = start(&desired(&[], &[]));
    let mut queue = interface.queue().unwrap();
    let has_offload = is_linux_at_least([6, 17]);
    assert_eq!(interface.offloads().contains(Offloads::UDP_TUNNEL), has_offload);
    for (_, peer, addresses) in PAIRS {
        for checksum in ["udpcsum", "noudpcsum udp6zerocsumtx udp6zerocsumrx"] {
            ip(&format!("link add inner type vxlan id 1 remote {peer} dstport 4789 {checksum}"));
            ip("link set inner address 02:00:00:00:00:01 arp off up");
            ip("address add 203.0.113.1/24 dev inner");
            let socket = socket("203.0.113.1", "203.0.113.2");
            setsockopt(&socket, sockopt::UdpGsoSegment, &1001).unwrap();
            let sent: Vec<u8> = (0..=250).cycle().take(3000).collect();
            for (offloads, shift) in [(Offloads::ALL, 0), (Offloads::ALL, 14), (Offloads::NONE, 0)]
            {
                socket.send(&sent).unwrap();
                queue.long.as_mut().into_iter().for_each(|long| long.shift = shift);
                for _ in 0..if has_offload { 1 } else { 3 } {
                    let mut frame = next_ipv4_in_vxlan(&mut queue, addresses.end);
                    let inner = addresses.end + 30 + 12;
                    frame[addresses.clone()].rotate_left(addresses.len() / 2);
                    frame[inner..inner + 8].rotate_left(4);
                    // A VXLAN drops what comes from its own address. Swapping words keeps the sums.
                    frame[inner - 20..inner - 14].rotate_left(2);
                    write_fitted(&mut queue, &frame, 1500, offloads);
                }
                expect_datagrams(&socket, sent.chunks(1001));
            }
            ip("link del inner");
        }
    }
}

/// The next frame with UDP over IPv4 in VXLAN, whose outer IP header ends at `udp`.
fn next_ipv4_in_vxlan(queue: &mut TunQueue, udp: usize) -> Vec<u8> {
    let mut frames = std::iter::repeat_with(|| next_frame(queue));
    frames.find(|frame| frame.get(udp + 28..udp + 31) == Some(&[8, 0, 0x45])).unwrap()
}

/// Returns whether the frames went through io_uring.
fn turn_batches_around(offload: bool) -> bool {
    enter_namespace();
    fs::write("/proc/sys/net/ipv6/conf/default/disable_ipv6", "1").unwrap();
    let mut interface = Interface::open(&spec("rct0"), offload).unwrap();
    let mut v4 = desired(&[], &[]);
    v4.addresses.truncate(1);
    interface.apply(&v4).unwrap();
    let mut queue = interface.queue().unwrap();
    let (own, peer, addresses) = PAIRS[0].clone();
    let socket = socket(own, peer);
    let mut buffers = [[0; 100]; BATCH + 2];
    for count in 0..=buffers.len() {
        (0..count).for_each(|len| assert_eq!(socket.send(&[7; 50][..len]).unwrap(), len));
        let mut lens = [usize::MAX; BATCH + 2];
        queue.read_many(&mut buffers.each_mut().map(|buffer| &mut buffer[..]), &mut lens);
        assert_eq!(lens, std::array::from_fn(|n| if n < count { 38 + n } else { 0 }));

        // Every third frame is scattered, and every fifth is no IP packet.
        let is_sound = |n: &usize| n % 5 != 4;
        let frames =
            buffers.iter_mut().zip(lens).take(count).enumerate().map(|(n, (frame, len))| {
                frame[addresses.clone()].rotate_left(4);
                frame[10] *= u8::from(is_sound(&n));
                frame[..len].chunks(if n % 3 == 0 { 7 } else { len }).map(Span::from).collect()
            });
        let frames: Vec<Vec<Span>> = frames.collect();
        let mut written: Vec<_> = (0..count).map(|n| !is_sound(&n)).collect();
        queue.write_many(&frames.iter().map(Vec::as_slice).collect::<Vec<_>>(), &mut written);
        assert!(written.into_iter().eq((0..count).map(|n| is_sound(&n))));
        for len in (0..count).filter(is_sound) {
            assert_eq!(socket.recv(&mut [0; 100]).unwrap(), len);
        }
    }
    ip("link del rct0");
    let mut lens = [1; BATCH + 2];
    queue.read_many(&mut buffers.each_mut().map(|buffer| &mut buffer[..]), &mut lens);
    assert_eq!(lens, [0; BATCH + 2]);
    queue.batcher.is_on()
}

#[test]
fn batches_keep_their_order_and_use_io_uring_where_it_serves() {
    let serves = is_linux_at_least([6, 4]) && io_uring::IoUring::new(1).is_ok();
    assert_eq!([true, false].map(turn_batches_around), [serves; 2]);
}

#[test]
fn batches_keep_their_order_without_io_uring() {
    if alone_after("export RCTUN_IO_URING=0") {
        assert_eq!([true, false].map(turn_batches_around), [false; 2]);
    }
}

#[test]
fn the_kernel_believes_icmp_errors() {
    let interface = start(&desired(&[], &[]));
    fs::write("/proc/sys/net/ipv4/conf/all/rp_filter", "1").unwrap();
    let mut queue = interface.queue().unwrap();
    for (own, peer, _) in PAIRS {
        socket(own, peer).send(&[0; 3000]).unwrap();
        let (frame, mut out) = (next_frame(&mut queue), [0; icmp::MAX_LEN]);
        let len = icmp::reply(&Frame::parse(&frame).unwrap(), icmp::Error::TooBig(1400), &mut out);
        queue.write(&[out[..len.unwrap()].into()]).unwrap();
        eventually(|| ip(&format!("route get {peer}")).contains("mtu 1400"));
    }
}

#[test]
fn offloads_are_set_anew_and_drops_are_counted() {
    let mut first = start(&desired(&[], &[]));
    assert!(first.offloads().contains(Offloads::CHECKSUM | Offloads::TSO));
    let socket = socket("198.51.100.1", "198.51.100.2");
    first.set_persistent(true).unwrap();
    drop(first);

    let second = Interface::open(&spec("rct0"), false).unwrap();
    let mut queue = second.queue().unwrap();
    assert_eq!(second.offloads(), Offloads::NONE);
    socket.send(b"x").unwrap();
    assert_eq!(next_frame(&mut queue)[..10], [0; 10]);

    let before = second.kernel_drops().unwrap();
    (0..10_000).for_each(|_| drop(socket.send(b"x")));
    assert!(second.kernel_drops().unwrap() >= before + 1000);
    drop((second, queue));

    let mut third = open();
    let mut queue = third.queue().unwrap();
    socket.send(b"x").unwrap();
    assert_eq!(next_frame(&mut queue)[..11], [1, 0, 0, 0, 0, 0, 20, 0, 6, 0, 0x45]);
    third.set_persistent(false).unwrap();
    drop((third, queue));
    eventually(|| !ip("link").contains("rct0"));
}

#[test]
fn a_write_does_not_move_its_flow() {
    let interface = start(&desired(&[], &[]));
    let mut queues = [interface.queue().unwrap(), interface.queue().unwrap()];
    let (own, peer, addresses) = PAIRS[0].clone();
    let socket = socket(own, peer);
    let send = |queues: &mut [TunQueue]| {
        socket.send(b"x").unwrap();
        let (mut frame, mut taker) = ([0; 200], None);
        eventually(|| {
            taker =
                queues.iter_mut().position(|queue| queue.read(&mut frame).is_ok_and(|n| n == 39));
            taker.is_some()
        });
        (taker.unwrap(), frame)
    };
    let (usual, mut frame) = send(&mut queues);
    frame[addresses].rotate_left(4);
    queues[1 - usual].write(&[frame[..39].into()]).unwrap();
    assert_eq!(socket.recv(&mut frame).unwrap(), 1);
    assert_eq!(send(&mut queues).0, usual);
}

#[test]
fn an_address_receives_as_soon_as_it_is_applied() {
    let mut desired = desired(&[], &[]);
    let mut interface = start(&desired);
    let mut queue = interface.queue().unwrap();
    let socket = UdpSocket::bind("[::]:7").unwrap();
    socket.set_read_timeout(Some(Duration::from_secs(20))).unwrap();
    let peer: Ipv6Addr = PAIRS[1].1.parse().unwrap();
    // The kernel is late for about one address in a hundred.
    for round in 1..=1000 {
        let own = Ipv6Addr::new(0x2001, 0xdb8, round, 0, 0, 0, 0, 1);
        let mut frame = vec![0; 10];
        let packet = PacketBuilder::ipv6(peer.octets(), own.octets(), 64).udp(7, 7);
        packet.write(&mut frame, b"x").unwrap();
        desired.addresses[1] = Ipv6Net::new(own, 64).unwrap().into();
        interface.apply(&desired).unwrap();
        queue.write(&[frame[..].into()]).unwrap();
        assert_eq!(socket.recv(&mut [0; 2]).ok(), Some(1), "the packet to {own}");
    }
}
