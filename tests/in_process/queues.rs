//! Flow queues, bytes in flight, and how connections share a lane's buffers and receives.

use std::collections::BTreeMap;

use etherparse::IpNumber;
use rctun::packet::OFFLOAD_LEN;
use rctun_testkit::{Fault, Options, Profile};

use crate::support::cluster::{Cluster, Plan, SECOND};
use crate::support::host::{roomy, underlay};
use crate::support::tun::Packet;

const WATCHED: Options = Options { watch: 64, ..Options::stepped(1) };

fn offer(cluster: &mut Cluster, to: usize, flow: u16, len: usize) -> u32 {
    let packet = Packet { flow, ..cluster.packet(0, to, len) };
    cluster.offer(0, packet);
    packet.serial
}

fn serials(cluster: &mut Cluster, host: usize) -> Vec<u32> {
    cluster.delivered(host).iter().map(|frame| Packet::serial_of(frame)).collect()
}

#[test]
fn a_small_packet_waits_only_behind_the_few_frames_in_flight() {
    for hosts in [2, 3] {
        let mut cluster = Plan { hosts, options: WATCHED, ..Plan::PAIR }.up(roomy);
        cluster.pass(0, 1, &[5000; 200]);
        assert_eq!(cluster.window(1, 0), 64);

        // A receiver that takes 100 µs for each message.
        let mut arrived = Vec::new();
        let mut step = |cluster: &mut Cluster| {
            cluster.hosts[1].frozen = true;
            cluster.settle();
            let waiting =
                cluster.peer(0, 1).traffic.tx_messages - cluster.peer(1, 0).traffic.rx_messages;
            cluster.now += u32::try_from(waiting).unwrap() * SECOND / 10_000;
            cluster.hosts[1].frozen = false;
            cluster.hosts[1].turn(cluster.now);
            arrived.extend(serials(cluster, 1));
            arrived.clone()
        };
        (0..240).for_each(|n| _ = offer(&mut cluster, 1, n % 4, 65_520));
        let before = (0..12).map(|_| step(&mut cluster)).last().unwrap().len();
        let ping = offer(&mut cluster, 1, 9, 100);
        let place = step(&mut cluster).iter().position(|&serial| serial == ping).unwrap();
        assert!(place - before <= 20 && cluster.peer(0, 1).queue.bytes > 0, "{place}, {before}");
        assert_eq!(cluster.drops(0), []);
    }
}

#[test]
fn a_lane_that_falls_behind_its_tun_reads_more_than_it_sends() {
    let mut cluster = Plan { options: WATCHED, ..Plan::PAIR }.up(roomy);
    let offered = cluster.offer_all(0, 1, &[65_520; 200]);
    let mut read_after = |time| {
        cluster.now += time;
        let before = cluster.tun(0, 0).read;
        cluster.hosts[0].turn(cluster.now);
        cluster.tun(0, 0).read - before
    };
    let counts = [0, 4, 1].map(|millis| read_after(millis * SECOND / 1000));
    assert!(counts[0] == 1 && counts[1] <= 16 && counts[2] > 60, "{counts:?}");
    cluster.expect(1, &offered);
}

/// Offers host 1 a large ECN-capable packet in each of 400 flows, which is more than a lane holds.
fn offer_a_crowd(cluster: &mut Cluster, protocol: IpNumber) {
    for flow in 0..400 {
        let mut frame = Packet { flow, ..cluster.packet(0, 1, 60_000) }.frame();
        (frame[OFFLOAD_LEN + 1], frame[OFFLOAD_LEN + 9]) = (2, protocol.0);
        cluster.tun(0, 0).waiting.push_back(frame);
    }
}

#[test]
fn tcp_flows_beyond_a_lanes_memory_wait_in_the_tun_unless_their_peer_is_frozen() {
    for stays_frozen in [false, true] {
        let mut cluster = Plan { hosts: 3, options: WATCHED, ..Plan::PAIR }.up(|_| ());
        cluster.hosts[1].frozen = true;
        offer_a_crowd(&mut cluster, IpNumber::TCP);
        let behind = offer(&mut cluster, 2, 9, 100);
        cluster.settle();
        assert!(cluster.tun(0, 0).waiting.len() > 100);

        cluster.hosts[1].frozen = stays_frozen;
        cluster.now += SECOND / if stays_frozen { 10 } else { 20 };
        cluster.settle();
        assert_eq!(serials(&mut cluster, 2), [behind]);
        assert_eq!(cluster.peer(0, 1).drops.contains_key("queue_full"), stays_frozen);
        assert_eq!(cluster.delivered(1).len(), if stays_frozen { 0 } else { 400 });
    }
}

#[test]
fn a_flood_of_many_flows_never_waits_in_the_tun() {
    let mut cluster = Plan { options: WATCHED, ..Plan::PAIR }.up(|_| ());
    cluster.hosts[1].frozen = true;
    offer_a_crowd(&mut cluster, IpNumber::UDP);
    cluster.settle();
    assert!(cluster.tun(0, 0).waiting.is_empty() && cluster.peer(0, 1).drops["queue_full"] > 100);
}

#[test]
fn keepalives_to_many_dead_peers_do_not_hold_a_healthy_one_to_single_sends() {
    let plan = Plan { hosts: 24, options: WATCHED, ..Plan::PAIR };
    let mut cluster = plan.up(|host| host.config.tuning.send_buffers = 30);
    (2..24).for_each(|lost| cluster.rdma.cut(underlay(0, 0), underlay(lost, 0)));
    // The window has to be open, so that only the budget for sends can hold the burst back.
    cluster.run(4 * SECOND);
    cluster.pass(0, 1, &[5000; 20]);
    let before = cluster.peer(0, 1).traffic.tx_messages;
    let offered = cluster.offer_all(0, 1, &[9000; 6]);
    cluster.hosts[0].turn(cluster.now);
    assert_eq!(cluster.peer(0, 1).traffic.tx_messages - before, 6);
    cluster.expect(1, &offered);
}

#[test]
fn idle_peers_give_their_receives_back_even_without_keepalives() {
    let mut cluster = Plan::TRIO.up(|host| {
        roomy(host);
        (host.config.tuning.receive_buffers, host.config.tuning.keepalive) = (60, false);
    });
    cluster.pass(1, 0, &[5000; 200]);
    assert_eq!(cluster.window(0, 1), 64);

    cluster.pass(2, 0, &[5000; 50]);
    cluster.run(SECOND / 4);
    cluster.pass(2, 0, &[5000; 200]);
    assert_eq!([1, 2].map(|peer| cluster.window(0, peer)), [34, 34]);
    cluster.run(10 * SECOND);
    assert_eq!([1, 2].map(|peer| cluster.window(0, peer)), [4, 4]);
}

#[test]
fn a_window_grows_while_first_receives_fill_half_of_the_completion_queue() {
    let profile = Profile { max_completions: 64, ..Profile::MLX5 };
    let mut cluster = Plan { hosts: 9, profile, options: WATCHED, ..Plan::PAIR }.up(roomy);
    cluster.pass(1, 0, &[5000; 100]);
    assert_eq!(cluster.window(0, 1), 4 + (64 - 8 * 4) / 2);
}

/// Host 0 has one lane with four connections. Host 1 has a lane for each, of which one is slow.
#[test]
fn a_connection_that_goes_and_comes_reorders_no_flow_of_another() {
    let mut cluster = Plan::PAIR.up(|host| host.config.tuning.lanes = Some([1, 4][host.index]));
    let mut flows = BTreeMap::new();
    let mut offer_each = |cluster: &mut Cluster| {
        (0..64).for_each(|flow| _ = flows.insert(offer(cluster, 1, flow, 100), flow));
    };
    // Each packet with the lane that delivered it. Lane `slow` gets no turn.
    let mut arrived = Vec::new();
    let mut run = |cluster: &mut Cluster, slow: Option<usize>| {
        for _ in 0..200 {
            cluster.hosts[0].turn(cluster.now);
            cluster.rdma.settle();
            let now = cluster.now;
            let daemon = cluster.daemon(1);
            daemon.node.turn(now);
            for (index, lane) in daemon.lanes.iter_mut().enumerate() {
                if slow != Some(index) {
                    lane.turn(now);
                    let frames = lane.tun_mut().take_written();
                    arrived.extend(frames.iter().map(|frame| (Packet::serial_of(frame), index)));
                }
            }
        }
    };
    offer_each(&mut cluster);
    run(&mut cluster, None);

    cluster.rdma.disconnect(underlay(0, 0), underlay(1, 0));
    run(&mut cluster, None);
    let left = Vec::from_iter(cluster.peer(0, 1).connections.iter().map(|it| it.index));
    assert_eq!(left.len(), 3);
    let slow = Some(usize::try_from(left[0]).unwrap());
    offer_each(&mut cluster);
    run(&mut cluster, slow);

    cluster.now += SECOND / 2;
    run(&mut cluster, slow);
    assert_eq!(cluster.peer(0, 1).connections.len(), 4);
    offer_each(&mut cluster);
    run(&mut cluster, slow);
    run(&mut cluster, None);

    let mut moved = 0;
    for flow in 0..64 {
        let own = arrived.iter().filter(|(serial, _)| flows[serial] == flow);
        let (serials, lanes): (Vec<_>, Vec<_>) = own.copied().unzip();
        assert!(serials.len() == 3 && serials.is_sorted(), "flow {flow}: {serials:?} on {lanes:?}");
        let kept_its_connection = left.contains(&(lanes[0] as u64));
        assert!(lanes[2] == lanes[0] && (lanes[1] == lanes[0]) == kept_its_connection, "{lanes:?}");
        moved += usize::from(!kept_its_connection && Some(lanes[1]) == slow);
    }
    assert!(moved > 0, "no flow returned from the slow lane");
}

#[test]
fn pieces_do_not_outlive_the_connection_that_they_were_cut_for() {
    let mut cluster = Plan::PAIR.up(|host| host.config.interface.mtu = [65_520, 5000][host.index]);
    for _ in 0..5 {
        let packet = Packet { may_fragment: true, ..cluster.packet(0, 1, 65_520) };
        cluster.offer(0, packet);
    }
    cluster.rdma.inject(underlay(0, 0), Fault::PostSend);
    cluster.hosts[0].turn(cluster.now);
    assert_eq!(cluster.peer(0, 1).queue.bytes, 0);
    cluster.hosts[0].config.peers.clear();
    cluster.reload(0);
    cluster.settle();
    cluster.check_whole(0);
    assert_eq!(cluster.drops(0), [("no_route", 4), ("connection_lost", 14)]);
}
