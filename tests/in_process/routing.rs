//! Where packets go, and what becomes of those that cannot: routes, MTUs, ICMP and broadcast.

use std::net::IpAddr;

use etherparse::{
    IpNumber, Ipv4Header, Ipv4HeaderSlice, PacketBuilder, SlicedPacket, TransportSlice,
};
use rctun::packet::{OFFLOAD_LEN, Offloads};
use rctun::routing::link_local;

use crate::support::cluster::{Cluster, Plan, SECOND};
use crate::support::host::{overlay, overlay6};
use crate::support::tun::{Packet, icmp};
use crate::support::{ip, pattern};

/// Offers a packet at host 0, and returns its frame.
fn offer(cluster: &mut Cluster, from: IpAddr, to: IpAddr, len: usize) -> Vec<u8> {
    let packet = Packet { from, to, ..cluster.packet(0, 0, len) };
    cluster.offer(0, packet)
}

/// The ICMP errors that host 0 has been given.
fn errors(cluster: &mut Cluster) -> Vec<(u8, u8, u16)> {
    cluster.settle();
    cluster.delivered(0).iter().map(|frame| icmp(frame).unwrap()).collect()
}

#[test]
fn the_longest_prefix_wins_and_sources_are_filtered_by_it() {
    let mut cluster = Plan::TRIO.up(|host| {
        if host.index == 0 {
            host.config.peers[0].allowed_ips.push("203.0.113.0/24".parse().unwrap());
            host.config.peers[1].allowed_ips.push("203.0.113.128/25".parse().unwrap());
        }
    });
    for (address, owner) in [(ip("203.0.113.127"), 1), (ip("203.0.113.128"), 2)] {
        let frame = offer(&mut cluster, overlay(0), address, 1500);
        cluster.expect(owner, &[frame]);
        let frames = [1, 2].map(|sender| {
            let packet = Packet { from: address, ..cluster.packet(sender, 0, 1500) };
            cluster.offer(sender, packet)
        });
        cluster.expect(0, &frames[owner - 1..owner]);
    }
    assert_eq!(cluster.drops(0), [("foreign_source", 2)]);
    let frame = offer(&mut cluster, overlay6(0), overlay6(2), 65_520);
    cluster.expect(2, &[frame]);
}

#[test]
fn a_packet_beyond_the_peers_mtu_is_fragmented_or_answered() {
    let mut cluster = Plan::PAIR.up(|host| host.config.interface.mtu = [65_520, 1500][host.index]);
    assert_eq!(cluster.peer(0, 1).mtu, Some(1500));
    cluster.pass(0, 1, &[1500]);
    offer(&mut cluster, overlay(0), overlay(1), 1501);
    offer(&mut cluster, overlay6(0), overlay6(1), 1501);
    assert_eq!(errors(&mut cluster), [(3, 4, 1500), (2, 0, 1500)]);
    assert_eq!(cluster.drops(0), [("too_big", 2)]);

    let packet = Packet { may_fragment: true, ..cluster.packet(0, 1, 65_520) };
    let whole = cluster.offer(0, packet);
    cluster.settle();
    let (mut joined, mut more) = (Vec::<u8>::new(), true);
    for frame in cluster.delivered(1) {
        let packet = &frame[OFFLOAD_LEN..];
        let header = Ipv4HeaderSlice::from_slice(packet).unwrap();
        assert!(more && packet.len() <= 1500);
        assert_eq!(usize::from(header.fragments_offset().value()) * 8, joined.len());
        more = header.more_fragments();
        joined.extend(&packet[20..]);
    }
    assert!(!more && joined == whole[OFFLOAD_LEN + 20..]);
}

#[test]
fn an_offloaded_frame_passes_whole_or_is_cut_for_a_peer_without_offloads() {
    let mut cluster = Plan::TRIO.up(|host| {
        host.config.interface.mtu = 1500;
        host.offloads = if host.index == 2 { Offloads::NONE } else { Offloads::ALL };
    });
    let payload = pattern(1, 60_000);
    let frames = [2, 3].map(|last| {
        // An unfinished checksum at 20 + 16, and TCP segments of 1,000 bytes.
        let mut frame = vec![1, 1, 40, 0, 0xe8, 3, 20, 0, 16, 0];
        let builder = PacketBuilder::ipv4([198, 51, 100, 1], [198, 51, 100, last], 64);
        builder.tcp(1, 2, 0, 1000).write(&mut frame, &payload).unwrap();
        cluster.tun(0, 0).waiting.push_back(frame.clone());
        frame
    });
    cluster.expect(1, &frames[..1]);

    let segments = cluster.delivered(2);
    assert_eq!(segments.len(), 60);
    for (frame, payload) in segments.iter().zip(payload.chunks(1000)) {
        assert_eq!(frame[..OFFLOAD_LEN], [0; OFFLOAD_LEN]);
        let packet = SlicedPacket::from_ip(&frame[OFFLOAD_LEN..]).unwrap();
        assert!(
            matches!(packet.transport, Some(TransportSlice::Tcp(tcp)) if tcp.payload() == payload)
        );
    }
}

#[test]
fn no_route_gives_unreachable_at_a_limited_rate_and_never_about_an_error() {
    let mut cluster = Plan::PAIR.up(|_| ());
    offer(&mut cluster, overlay(0), overlay(7), 100);
    offer(&mut cluster, overlay6(0), overlay6(7), 100);
    assert_eq!(errors(&mut cluster), [(3, 1, 0), (1, 3, 0)]);

    offer(&mut cluster, overlay(7), overlay(8), 100);
    cluster.settle();
    let error = cluster.delivered(0).pop().unwrap();
    cluster.tun(0, 0).waiting.push_back(error);
    assert_eq!(errors(&mut cluster), []);

    cluster.run(SECOND);
    cluster.offer_all(0, 7, &[100; 500]);
    assert_eq!(errors(&mut cluster).len(), 50);
    assert_eq!(cluster.drops(0), [("no_route", 504)]);
}

#[test]
fn a_wide_window_of_packets_waits_for_a_peer_that_is_connecting() {
    let mut cluster = Plan::PAIR.mesh(|host| host.config.tuning.send_buffers = 256);
    cluster.start(0);
    let offered = cluster.offer_all(0, 1, &[65_500; 130]);
    cluster.run(SECOND);
    assert_eq!((errors(&mut cluster), cluster.drops(0)), (vec![], vec![("queue_full", 2)]));
    cluster.start(1);
    cluster.converge(SECOND);
    cluster.expect(1, &offered[..128]);
}

#[test]
fn a_peer_that_stays_down_gives_unreachable() {
    let mut cluster = Plan::PAIR.up(|_| ());
    cluster.kill(1);
    cluster.settle();
    cluster.offer_all(0, 1, &[100]);
    assert_eq!(errors(&mut cluster), []);
    cluster.run(4 * SECOND);
    assert_eq!(errors(&mut cluster), [(3, 1, 0)]);
    cluster.offer_all(0, 1, &[100]);
    assert_eq!(errors(&mut cluster), [(3, 1, 0)]);
    assert_eq!(cluster.drops(0), [("peer_down", 2)]);
}

#[test]
fn broadcast_and_multicast_reach_every_peer_unless_turned_off() {
    let groups = ["198.51.100.255", "255.255.255.255", "224.0.0.1", "ff02::1"].map(ip);
    let source = |to: IpAddr| if to.is_ipv4() { overlay(0) } else { link_local(overlay(0)).into() };
    for plan in Plan::every_pair() {
        // A peer that lags may hold half of the pool, and all the frames have to fit in that.
        let mut cluster = Plan { hosts: 3, ..plan }.up(|host| host.config.tuning.send_buffers = 64);
        // More than a window of them, and no broadcast can carry a grant.
        let frames: Vec<_> = (0..24)
            .map(|n| {
                offer(&mut cluster, source(groups[n % 4]), groups[n % 4], [100, 9000, 9000][n % 3])
            })
            .collect();
        (1..3).for_each(|host| cluster.expect_flows(host, &frames));

        cluster.hosts[0].config.interface.broadcast = false;
        cluster.reload(0);
        for to in groups {
            offer(&mut cluster, source(to), to, 100);
        }
        (0..3).for_each(|host| cluster.expect(host, &[]));
        assert_eq!(cluster.drops(0), [("broadcast_off", 4)]);
        cluster.stop(0);
    }
}

#[test]
fn a_broadcast_waits_for_a_listed_peer_that_is_reconnecting() {
    let mut cluster = Plan::TRIO.up(|_| ());
    let groups = ["198.51.100.255", "224.0.0.1"].map(ip);
    cluster.stop(2);
    let frames = groups.map(|to| offer(&mut cluster, overlay(0), to, 100));
    cluster.expect_flows(1, &frames);
    cluster.start(2);
    cluster.run(SECOND);
    cluster.expect_flows(2, &frames);
    assert_eq!(cluster.drops(0), []);

    // A broadcast that has waited in vain is counted, and its sender gets no ICMP error.
    cluster.stop(2);
    for to in groups {
        offer(&mut cluster, overlay(0), to, 100);
    }
    cluster.run(60 * SECOND);
    assert_eq!((cluster.drops(0), cluster.delivered(0).len()), (vec![("peer_down", 2)], 0));
}

#[test]
fn a_link_local_packet_reaches_only_its_neighbour() {
    let mut cluster = Plan::TRIO.up(|_| ());
    let [from, to] = [0, 2].map(|host| link_local(overlay(host)).into());
    let frame = offer(&mut cluster, from, to, 100);
    cluster.expect(2, &[frame]);
    cluster.expect(1, &[]);
}

#[test]
fn nonsense_from_the_tun_is_counted() {
    let mut cluster = Plan::PAIR.up(|_| ());
    let cut_short = cluster.packet(0, 1, 100).frame()[..50].to_vec();
    cluster.tun(0, 0).waiting.extend([vec![0; 3], vec![0xff; 100], cut_short]);
    cluster.ping(0, 1);
    assert_eq!(cluster.drops(0), [("malformed", 3)]);
}

#[test]
fn a_frame_too_long_for_its_prefix_arrives_and_takes_no_other_along() {
    let mut cluster = Plan::PAIR.up(|_| ());
    // The longest IPv6 packet, as UDP segments of 1,000 bytes.
    let packet = Packet { from: overlay6(0), to: overlay6(1), ..cluster.packet(0, 1, 65_575) };
    let mut long = packet.frame();
    long[..OFFLOAD_LEN].copy_from_slice(&[1, 5, 48, 0, 0xe8, 3, 40, 0, 6, 0]);
    let mut barely = Packet { len: 65_526, ..packet }.frame();
    barely[..OFFLOAD_LEN].copy_from_slice(&long[..OFFLOAD_LEN]);
    // An IPv4 header and nothing else, which the buffer would have room for.
    let mut short = vec![0; OFFLOAD_LEN];
    let header = Ipv4Header::new(0, 64, IpNumber(253), [198, 51, 100, 1], [198, 51, 100, 2]);
    header.unwrap().write(&mut short).unwrap();

    // Without credit they wait in the queue. There are enough short ones to follow each long one.
    cluster.hosts[1].frozen = true;
    let mut frames = cluster.offer_all(0, 1, &[9000; 4]);
    for frame in [vec![barely, long], vec![short; 5000]].concat() {
        cluster.tun(0, 0).waiting.push_back(frame.clone());
        frames.push(frame);
    }
    cluster.settle();
    cluster.hosts[1].frozen = false;
    cluster.expect_flows(1, &frames);
}

#[test]
fn a_link_local_address_is_its_nodes_alone_even_beside_a_default_route() {
    let mut cluster = Plan::TRIO.up(|host| {
        if host.index == 0 {
            host.config.peers[0].allowed_ips.push("::/0".parse().unwrap());
        }
    });
    let [of_0, of_2] = [0, 2].map(|host| IpAddr::from(link_local(overlay(host))));
    for is_up in [true, false] {
        let before = cluster.status(0).drops["foreign_source"];
        for from in [of_2, of_0] {
            let forged = Packet { from, to: overlay6(0), ..cluster.packet(1, 0, 100) };
            cluster.offer(1, forged);
        }
        cluster.expect(0, &[]);
        assert_eq!(cluster.status(0).drops["foreign_source"], before + 2);
        offer(&mut cluster, of_0, of_2, 100);
        cluster.expect(1, &[]);
        if is_up {
            cluster.stop(2);
        }
    }
}

#[test]
fn a_peer_cannot_advertise_itself_as_a_router() {
    const ICMP: u8 = 58;
    let mut cluster = Plan::PAIR.up(|_| ());
    let [to, from] = [0, 1].map(|host| IpAddr::from(link_local(overlay(host))));
    let mut send = |next_header: u8, hop_limit: u8, first_byte: u8| {
        let mut frame = Packet { from, to, ..cluster.packet(1, 0, 100) }.frame();
        frame[OFFLOAD_LEN + 6..][..2].copy_from_slice(&[next_header, hop_limit]);
        frame[OFFLOAD_LEN + 40] = first_byte;
        cluster.tun(1, 0).waiting.push_back(frame);
        cluster.settle();
        cluster.delivered(0).len()
    };
    // Plain, and behind each extension header that a host would skip.
    for (next_header, first_byte) in [(ICMP, 134), (0, ICMP), (43, ICMP), (60, ICMP)] {
        assert_eq!(send(next_header, 255, first_byte), 0, "{next_header}");
    }
    // A neighbour solicitation, VRRP, and a report of multicast groups.
    assert_eq!([send(ICMP, 255, 135), send(112, 255, 134), send(0, 1, ICMP)], [1; 3]);
    assert_eq!(cluster.drops(0), [("foreign_source", 4)]);
}

#[test]
fn two_peers_can_swap_prefixes_and_a_removed_peers_place_is_not_its_successors() {
    let mut cluster = Plan::TRIO.up(|_| ());
    let nets =
        ["203.0.113.0/25", "203.0.113.128/25"].map(|net| net.parse::<ipnet::IpNet>().unwrap());
    let original = cluster.hosts[0].config.peers.clone();
    for owners in [[1, 2], [2, 1]] {
        cluster.hosts[0].config.peers = original.clone();
        for (net, owner) in nets.into_iter().zip(owners) {
            cluster.hosts[0].config.peers[owner - 1].allowed_ips.push(net);
        }
        cluster.reload(0);
        for (net, owner) in nets.into_iter().zip(owners) {
            let frame = offer(&mut cluster, overlay(0), net.addr(), 100);
            cluster.expect(owner, &[frame]);
        }
    }
    cluster.hosts[0].config.peers = original;
    cluster.hosts[0].config.peers[1].name = "renamed".into();
    cluster.reload(0);
    cluster.converge(10 * SECOND);
    cluster.ping(0, 2);
    offer(&mut cluster, overlay(0), nets[0].addr(), 100);
    cluster.expect(2, &[]);
    assert_eq!(cluster.drops(0), [("no_route", 1)]);
}
