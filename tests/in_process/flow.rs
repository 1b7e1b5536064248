//! How messages flow: credits, windows, signalling, packing, lanes and bulk writes.

use std::collections::BTreeMap;

use rctun::config::Bulk;
use rctun::daemon::status::PeerState;
use rctun::link::wire::OVERHEAD;
use rctun_testkit::{Options, Profile};

use crate::support::cluster::{Plan, SECOND};
use crate::support::host::{roomy, underlay};
use crate::support::tun::Packet;

#[test]
fn a_paused_receiver_under_a_flood_keeps_its_connection() {
    for plan in Plan::every_pair() {
        let mut cluster = plan.up(|_| ());
        cluster.hosts[1].frozen = true;
        let offered = cluster.offer_all(0, 1, &[30_000; 100]);
        cluster.run(10 * SECOND);
        assert_eq!(cluster.peer(0, 1).state, PeerState::Stalled);
        cluster.hosts[1].frozen = false;
        cluster.converge(SECOND);

        // What was in flight arrives, and the newest packets: the queue drops its oldest.
        let delivered = cluster.delivered(1);
        let in_flight = delivered.iter().zip(&offered).take_while(|(a, b)| a == b).count();
        assert!(delivered.len() > 4 && offered.ends_with(&delivered[in_flight..]));
        assert_eq!(cluster.drops(0), [("queue_full", 100 - delivered.len() as u64)]);
        assert_eq!([cluster.peer(0, 1).connects, cluster.peer(1, 0).connects], [1, 1]);
        cluster.ping(0, 1);
    }
}

#[test]
fn a_sender_without_credit_keeps_reading_its_tun_and_loses_nothing_that_fits() {
    let mut cluster = Plan::PAIR.up(roomy);
    cluster.hosts[1].frozen = true;
    let offered = cluster.offer_all(0, 1, &[9000; 100]);
    cluster.run(SECOND / 2);
    assert!(cluster.tun(0, 0).waiting.is_empty() && cluster.peer(0, 1).queue.bytes > 90 * 9000);
    cluster.hosts[1].frozen = false;
    cluster.expect(1, &offered);
}

#[test]
fn floods_in_both_directions_pass_through_the_smallest_window() {
    for plan in Plan::every_pair() {
        let mut cluster = plan.up(|host| {
            roomy(host);
            host.config.tuning.window = 4;
        });
        let offered = [(1, 0), (0, 1)].map(|(from, to)| cluster.offer_all(from, to, &[5000; 60]));
        (0..2).for_each(|host| cluster.expect(host, &offered[host]));
        assert_eq!(cluster.window(1, 0), 4);
    }
}

#[test]
fn a_window_grows_under_load_and_shrinks_when_idle() {
    for plan in Plan::every_pair() {
        let mut cluster = plan.up(|host| {
            roomy(host);
            host.config.tuning.window = 16;
        });
        assert_eq!(cluster.window(1, 0), 4);
        cluster.pass(0, 1, &[5000; 100]);
        assert_eq!(cluster.window(1, 0), 16);
        assert!(cluster.run_until(30 * SECOND, |cluster| cluster.window(1, 0) == 4));
        cluster.ping(0, 1);
        cluster.stop(1);
    }
}

#[test]
fn an_idle_connection_sends_keepalives_and_little_else() {
    for (keepalive, messages) in [(true, 75..=150), (false, 0..=0)] {
        let mut cluster = Plan::PAIR.up(|host| host.config.tuning.keepalive = keepalive);
        cluster.rdma.traffic(underlay(0, 0));
        cluster.run(60 * SECOND);
        let sends = cluster.rdma.traffic(underlay(0, 0)).sends;
        assert!(messages.contains(&sends), "{sends} messages");
        assert!(cluster.peer(0, 1).state_seconds >= 60.0);
        cluster.ping(0, 1);
    }
}

#[test]
fn a_burst_is_chained_and_only_one_send_in_many_is_signalled() {
    for plan in Plan::every_pair() {
        let plan = Plan { options: Options { watch: 64, ..plan.options }, ..plan };
        let mut cluster = plan.up(|host| {
            roomy(host);
            host.config.tuning.packing = false;
        });
        cluster.pass(0, 1, &[3000; 200]);
        cluster.rdma.traffic(underlay(0, 0));
        cluster.pass(0, 1, &[3000; 32]);
        let traffic = cluster.rdma.traffic(underlay(0, 0));
        assert!(traffic.sends >= 32 && traffic.signalled.max(traffic.chains) <= 4, "{traffic:?}");
        // The last send was signalled, or its buffer would still be out.
        assert_eq!(cluster.status(0).lanes[0].send_buffers_free, 256);
    }
}

#[test]
fn a_message_goes_inline_exactly_when_the_device_takes_it() {
    for plan in Plan::every_pair() {
        let mut cluster = plan.up(|_| ());
        let longest = plan.profile.max_inline.saturating_sub(OVERHEAD).max(Packet::SHORTEST);
        for len in [longest, longest + 1] {
            cluster.rdma.traffic(underlay(0, 0));
            cluster.offer_all(0, 1, &[len]);
            cluster.hosts[0].turn(cluster.now);
            let traffic = cluster.rdma.traffic(underlay(0, 0));
            let inline = len + OVERHEAD <= plan.profile.max_inline;
            assert_eq!((traffic.sends, traffic.inline), (1, inline.into()));
            cluster.settle();
        }
    }
}

#[test]
fn waiting_packets_share_messages_only_with_packing() {
    let pattern = [1024, 1024, 2048, 1024].repeat(10);
    for plan in Plan::every_pair() {
        for (packing, lengths) in [(true, &[64; 100][..]), (true, &pattern), (false, &[64; 100])] {
            let mut cluster = plan.up(|host| host.config.tuning.packing = packing);
            cluster.pass(0, 1, lengths);
            let (sent, received) = (cluster.peer(0, 1).traffic, cluster.peer(1, 0).traffic);
            // The first packet after a quiet spell goes alone.
            let messages = if packing { 1..=2 } else { 100..=100 };
            assert!(messages.contains(&sent.tx_messages), "{sent:?}");
            let load = (lengths.len() as u64, lengths.iter().sum::<usize>() as u64);
            assert_eq!((sent.tx_packets, sent.tx_bytes), load);
            assert_eq!((received.rx_packets, received.rx_bytes), load);
            assert_eq!(received.rx_messages, sent.tx_messages);
        }
    }
}

#[test]
fn lone_packets_never_wait_for_a_later_one_or_a_timer() {
    for plan in Plan::every_pair() {
        let mut cluster = plan.up(|host| host.config.tuning.keepalive = false);
        for _ in 0..100 {
            let (from, len) = (cluster.rng.usize(..2), cluster.rng.usize(Packet::SHORTEST..9000));
            cluster.pass(from, 1 - from, &[len]);
        }
    }
}

#[test]
fn large_packets_go_by_write_and_keep_their_place_among_small_ones() {
    for plan in Plan::every_pair() {
        let mut cluster = plan.up(|host| {
            (host.config.tuning.bulk, host.config.tuning.window) = (Bulk::Write, 8);
        });
        assert_eq!(cluster.peer(0, 1).connections[0].bulk, "write");
        // Several times round the ring.
        cluster.pass(0, 1, &[65_520, 64, 5000, 1500].repeat(15));
        let traffic = cluster.rdma.traffic(underlay(0, 0));
        let immediates = if plan.profile.write_immediate { 30 } else { 0 };
        assert_eq!((traffic.writes, traffic.immediates), (30, immediates));
        assert_eq!(cluster.peer(1, 0).traffic.rx_writes, 30);

        assert_eq!(cluster.census(1).writable, 1);
        cluster.stop(0);
        cluster.run(SECOND);
        assert_eq!(cluster.census(1).writable, 0);
    }
}

#[test]
fn writes_are_negotiated() {
    let mut cluster = Plan::PAIR.up(|host| {
        host.config.tuning.bulk = [Bulk::Write, Bulk::Send][host.index];
    });
    cluster.pass(0, 1, &[65_520]);
    assert_eq!(cluster.rdma.traffic(underlay(0, 0)).writes, 0);
    assert_eq!([0, 1].map(|host| cluster.census(host).writable), [0, 0]);

    let mut cluster = Plan::PAIR.up(|host| {
        host.config.tuning.bulk = Bulk::Write;
        host.profile = [Profile::IRDMA1, Profile::SIW][host.index];
    });
    cluster.pass(0, 1, &[65_520]);
    let traffic = cluster.rdma.traffic(underlay(0, 0));
    assert_eq!((traffic.writes, traffic.immediates), (1, 0));
}

#[test]
fn unequal_lanes_use_every_connection_and_keep_each_flow_in_order() {
    for (plan, lanes) in Plan::every_pair().zip([[1, 3], [4, 2], [2, 3], [2, 2]].iter().cycle()) {
        let mut cluster = plan.up(|host| {
            roomy(host);
            host.config.tuning.lanes = Some(lanes[host.index]);
        });
        for (from, to) in [(0, 1), (1, 0)] {
            let connections = cluster.peer(from, to).connections;
            let places = Vec::from_iter(connections.iter().map(|it| (it.index, it.lane)));
            let numbers = 0..lanes[0].max(lanes[1]) as u64;
            assert_eq!(places, Vec::from_iter(numbers.map(|k| (k, k % lanes[from] as u64))));

            let mut flows = BTreeMap::<_, Vec<_>>::new();
            let mut flow_of = BTreeMap::new();
            for n in 0..256 {
                let len = [64, 1500, 9000][cluster.rng.usize(..3)];
                let packet = Packet { flow: n % 32, ..cluster.packet(from, to, len) };
                flow_of.insert(packet.serial, packet.flow);
                flows.entry(packet.flow).or_default().push(cluster.offer(from, packet));
            }
            cluster.settle();
            let mut arrived = BTreeMap::<_, Vec<_>>::new();
            for frame in cluster.delivered(to) {
                arrived.entry(flow_of[&Packet::serial_of(&frame)]).or_default().push(frame);
            }
            assert!(arrived == flows, "{:?}", cluster.drops(from));
            let shares =
                Vec::from_iter(cluster.status(to).lanes.iter().map(|it| it.traffic.rx_packets));
            assert!(!shares.contains(&0), "from {lanes:?}, the lanes got {shares:?}");
        }
    }
}

#[test]
fn a_frozen_and_flooded_peer_costs_the_others_nothing() {
    for plan in Plan::every_pair() {
        let mut cluster = Plan { hosts: 3, ..plan }.up(|_| ());
        cluster.hosts[2].frozen = true;
        for _ in 0..8 {
            cluster.offer_all(0, 2, &[9000; 40]);
            cluster.pass(0, 1, &[9000, 64, 9000]);
            cluster.ping(0, 1);
            cluster.run(SECOND / 2);
        }
        assert!(cluster.peer(0, 2).drops["queue_full"] > 0);
        assert!(cluster.peer(0, 1).drops.is_empty());
    }
}

#[test]
fn hosts_that_are_cut_off_at_full_window_do_not_starve_a_healthy_one() {
    let options = Options { watch: 64, ..Options::stepped(1) };
    let mut cluster = Plan { options, hosts: 10, ..Plan::PAIR }.up(roomy);
    for lost in 2..10 {
        cluster.pass(0, lost, &[5000; 100]);
        assert_eq!(cluster.window(lost, 0), 64);
    }
    for lost in 2..10 {
        cluster.rdma.cut(underlay(0, 0), underlay(lost, 0));
        cluster.offer_all(0, lost, &[5000; 100]);
    }
    // Before they count as stalled, and after.
    for _ in 0..3 {
        cluster.pass(0, 1, &[5000; 8]);
        cluster.ping(0, 1);
        cluster.run(2 * SECOND);
    }
}

#[test]
fn a_small_completion_queue_is_never_overrun() {
    let plan = Plan { profile: Profile { max_completions: 48, ..Profile::MLX5 }, ..Plan::TRIO };
    let mut cluster = plan.up(roomy);
    let offered = [1, 2].map(|from| cluster.offer_all(from, 0, &[5000; 100]));
    cluster.pass(0, 1, &[5000; 50]);
    let mut delivered = cluster.delivered(0);
    delivered.sort_by_key(|frame| Packet::serial_of(frame));
    assert!(delivered == offered.concat());
}

#[test]
fn moderation_is_on_only_under_load_and_only_where_the_device_has_it() {
    for profile in [Profile::MLX5, Profile::RXE] {
        let plan = Plan { options: Options::FAST, ..Plan::pair(profile) };
        let mut cluster = plan.up(|host| host.config.tuning.packing = false);
        cluster.pass(0, 1, &[64; 12_000]);
        cluster.run(SECOND / 10);
        assert_eq!(cluster.census(1).moderated, usize::from(profile.moderation));
        cluster.run(2 * SECOND);
        assert_eq!(cluster.census(1).moderated, 0);
    }
}

#[test]
fn a_packet_that_the_tun_refuses_is_counted_and_ends_nothing() {
    let mut cluster = Plan::PAIR.up(|_| ());
    cluster.tun(1, 0).down = true;
    cluster.offer_all(0, 1, &[64, 64, 9000]);
    cluster.expect(1, &[]);
    assert_eq!(cluster.drops(1), [("tun_refused", 3)]);

    cluster.tun(1, 0).deleted = true;
    cluster.run(5 * SECOND);
    assert!(cluster.daemon(1).node.lane_counters().any(|lane| lane.tun_failed.get() != 0));
    cluster.daemon(1).lanes[0].replace_tun(Default::default());
    cluster.ping(0, 1);
    assert_eq!(cluster.peer(0, 1).connects, 1);
}
