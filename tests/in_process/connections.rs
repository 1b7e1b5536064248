//! The life of connections: first contact, restarts, failover, devices, reloads and many peers.

use std::time::Duration;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use rctun::config::{self, Transport};
use rctun::daemon::status::PeerState;
use rctun::fabric::PortChange;
use rctun::link::timers::HANDOVER;
use rctun_testkit::{Fault, Options, Profile};

use crate::support::cluster::{Cluster, Plan, SECOND};
use crate::support::host::{self, Host, overlay, underlay};
use crate::support::tun::{Packet, icmp};

fn two_lanes(host: &mut Host) {
    host.config.tuning.lanes = Some(2);
}

/// The path that each of host 0's connections to host 1 takes.
fn paths(cluster: &Cluster) -> Vec<usize> {
    let path = |local| (0..).find(|&path| underlay(0, path) == local).unwrap();
    cluster.peer(0, 1).connections.iter().map(|it| path(it.local.ip())).collect()
}

/// Starts a pair, and gives its hosts and the fabric `turns` turns at random. No time passes.
fn start_in_random_order(cluster: &mut Cluster, turns: usize) {
    (0..2).for_each(|host| cluster.start(host));
    for _ in 0..turns {
        match cluster.rng.usize(..4) {
            host @ ..2 => cluster.hosts[host].turn(cluster.now),
            _ => cluster.rdma.step(),
        };
    }
}

fn last_error(cluster: &Cluster) -> String {
    cluster.peer(0, 1).last_error.unwrap()
}

#[test]
fn either_side_may_start_first() {
    for (plan, first) in Plan::every_pair().zip([0, 1].into_iter().cycle()) {
        let mut cluster = plan.mesh(two_lanes);
        cluster.start(first);
        cluster.run(20 * SECOND);
        assert_eq!(cluster.peer(first, 1 - first).state, PeerState::Down);
        cluster.start(1 - first);
        cluster.converge(SECOND / 10);
        cluster.ping(0, 1);
    }
}

#[test]
fn of_crossed_calls_exactly_one_survives_and_that_is_no_error() {
    for seed in 0..120 {
        let profile = Profile::ALL[seed % Profile::ALL.len()];
        let options = Options { watch: 64, ..Options::stepped(seed as u64) };
        let mut cluster = Plan { options, ..Plan::pair(profile) }.mesh(two_lanes);
        start_in_random_order(&mut cluster, 200);
        // No time passes, so no back-off or deadline has a part in this.
        cluster.converge(Duration::ZERO);
        cluster.run(10 * SECOND);
        for peer in [cluster.peer(0, 1), cluster.peer(1, 0)] {
            assert_eq!((peer.connections.len(), peer.last_error), (2, None), "seed {seed}");
            assert!(peer.state_seconds >= 10.0);
        }
        cluster.ping(0, 1);
    }
}

#[test]
fn a_hundred_joint_restarts_leak_nothing() {
    let plan = Plan { options: Options { watch: 64, ..Options::stepped(1) }, ..Plan::TRIO };
    let mut cluster = plan.up(two_lanes);
    let mut sizes = Vec::new();
    for round in 0..100 {
        cluster.offer_all(2, 0, &[9000; 10]);
        cluster.hosts[2].turn(cluster.now);
        (0..2)
            .for_each(|host| if round % 2 == 0 { cluster.kill(host) } else { cluster.stop(host) });
        (0..2).for_each(|host| cluster.start(host));
        cluster.converge(SECOND);
        cluster.delivered(0);
        [(0, 1), (1, 2), (2, 0)].into_iter().for_each(|(a, b)| cluster.ping(a, b));
        assert_eq!([0, 1, 2].map(|host| cluster.census(host).pairs), [4; 3]);
        sizes.push((cluster.census(2), cluster.rdma.registered_bytes(underlay(2, 0))));
    }
    assert_eq!(sizes[99], sizes[9]);
    cluster.stop(2);
}

#[test]
fn a_new_run_of_a_peer_replaces_connections_that_never_ended() {
    let mut cluster = Plan::PAIR.up(two_lanes);
    cluster.hosts[0].frozen = true;
    cluster.rdma.cut(underlay(0, 0), underlay(1, 0));
    cluster.kill(1);
    cluster.start(1);
    cluster.settle();
    cluster.rdma.heal(underlay(0, 0), underlay(1, 0));
    cluster.hosts[0].frozen = false;
    cluster.converge(SECOND);
    cluster.ping(0, 1);
}

#[test]
fn completions_that_a_destroyed_pair_left_do_not_touch_its_successor() {
    // Only some seeds flush.
    for seed in 0..8 {
        let mut cluster = Plan { options: Options::stepped(seed), ..Plan::PAIR }.up(|_| ());
        let peers = std::mem::take(&mut cluster.hosts[0].config.peers);
        cluster.reload(0);
        cluster.hosts[0].config.peers = peers;
        cluster.reload(0);
        let now = cluster.now;
        cluster.daemon(0).lanes[0].turn(now);
        // The lane does not poll between the end of one pair and the start of the next.
        for _ in 0..2 {
            cluster.daemon(0).node.turn(now);
            cluster.rdma.settle();
        }
        cluster.converge(SECOND);
        assert_eq!(cluster.peer(0, 1).last_error, None);
    }
}

#[test]
fn a_silent_peer_is_stalled_after_two_seconds_and_closed_after_thirty() {
    let mut cluster = Plan::PAIR.up(|_| ());
    cluster.ping(0, 1);
    cluster.rdma.cut(underlay(0, 0), underlay(1, 0));
    let cut = cluster.now;
    for (state, seconds) in [(PeerState::Stalled, 2), (PeerState::Down, 30)] {
        assert!(cluster.run_until(40 * SECOND, |cluster| cluster.peer(0, 1).state == state));
        assert_eq!((cluster.now - cut).as_secs(), seconds);
    }
    cluster.rdma.heal(underlay(0, 0), underlay(1, 0));
    cluster.converge(5 * SECOND);
    cluster.ping(0, 1);
}

#[test]
fn traffic_leaves_a_dead_path_within_three_seconds_and_returns_to_it() {
    for (plan, lanes) in Plan::every_pair().zip([1, 2, 4].into_iter().cycle()) {
        let mut cluster =
            Plan { paths: 2, ..plan }.up(|host| host.config.tuning.lanes = Some(lanes));
        let spread = Vec::from_iter((0..lanes.max(2)).map(|number| number % 2));
        assert_eq!(paths(&cluster), spread);
        for dead in 0..2 {
            cluster.rdma.cut(underlay(0, dead), underlay(1, dead));
            cluster.run(3 * SECOND);
            assert_eq!(paths(&cluster), vec![1 - dead; spread.len()]);
            cluster.ping(0, 1);
            cluster.run(40 * SECOND);
            cluster.rdma.heal(underlay(0, dead), underlay(1, dead));
            assert!(cluster.run_until(10 * SECOND, |cluster| paths(cluster) == spread));
            cluster.converge(3 * SECOND);
            cluster.ping(0, 1);
        }
    }
}

/// A pair with both connections on path 1. Path 0 has just begun to work.
fn about_to_move(plan: Plan) -> Cluster {
    let mut cluster = Plan { paths: 2, ..plan }.mesh(|_| ());
    cluster.rdma.cut(underlay(0, 0), underlay(1, 0));
    (0..2).for_each(|host| cluster.start(host));
    cluster.run(10 * SECOND);
    assert_eq!(paths(&cluster), [1, 1]);
    cluster.rdma.heal(underlay(0, 0), underlay(1, 0));
    cluster
}

#[test]
fn a_move_to_a_better_path_loses_no_packet_and_keeps_each_flow_in_order() {
    for (seed, plan) in (0..30).zip(Vec::from_iter(Plan::every_pair()).into_iter().cycle()) {
        let mut cluster = about_to_move(Plan { options: Options::stepped(seed), ..plan });
        let (now, mut sent) = (cluster.now, [Vec::new(), Vec::new()]);
        (0..2).for_each(|host| cluster.daemon(host).node.underlay_changed(now));
        for _ in 0..4000 {
            match cluster.rng.usize(..16) {
                from @ ..2 => {
                    let flow = cluster.rng.u8(..8).into();
                    let packet = Packet { flow, ..cluster.packet(from, 1 - from, 100) };
                    sent[from].push(cluster.offer(from, packet));
                }
                turn @ ..8 => _ = cluster.hosts[turn % 2].turn(now),
                _ => _ = cluster.rdma.step(),
            }
        }
        assert_eq!(paths(&cluster), [0, 1], "seed {seed}");
        cluster.converge(3 * SECOND);
        for (from, sent) in sent.iter().enumerate() {
            cluster.expect_flows(1 - from, sent);
            assert_eq!(cluster.drops(from), []);
        }
    }
}

/// A pair whose first connection has just moved to path 0. The replaced one is still open.
fn just_moved(plan: Plan) -> Cluster {
    let mut cluster = about_to_move(plan);
    assert!(cluster.run_until(20 * SECOND, |cluster| paths(cluster) == [0, 1]));
    assert_eq!([cluster.census(0).pairs, cluster.census(1).pairs], [3, 3]);
    cluster
}

#[test]
fn no_connection_stays_on_an_endpoint_that_was_removed() {
    let mut cluster = Plan { paths: 2, ..Plan::PAIR }.up(|host| {
        host.keys = vec![host::KEY.clone()];
        host.config.peers[0].endpoints.truncate(2 - host.index);
    });
    assert_eq!(paths(&cluster), [0, 1]);
    cluster.hosts[0].config.peers[0].endpoints.truncate(1);
    cluster.reload(0);
    cluster.run(3 * SECOND);
    assert_eq!(paths(&cluster), [0]);
}

#[test]
fn a_replaced_connection_is_kept_if_its_replacement_fails() {
    for plan in Plan::every_pair() {
        let mut cluster = just_moved(plan);
        let connects = cluster.peer(0, 1).connects;
        cluster.rdma.disconnect(underlay(0, 0), underlay(1, 0));
        cluster.settle();
        cluster.rdma.cut(underlay(0, 0), underlay(1, 0));
        cluster.run(2 * HANDOVER);
        assert_eq!((paths(&cluster), cluster.peer(0, 1).connects), (vec![1, 1], connects));
        cluster.ping(0, 1);

        cluster.rdma.heal(underlay(0, 0), underlay(1, 0));
        assert!(cluster.run_until(20 * SECOND, |cluster| paths(cluster) == [0, 1]));
    }
}

#[test]
fn a_replaced_connection_that_stalls_is_shown_as_stalled_when_it_is_kept() {
    let mut cluster = just_moved(Plan::PAIR);
    cluster.rdma.cut(underlay(0, 1), underlay(1, 1));
    cluster.rdma.announce(underlay(0, 1), PortChange::Down);
    cluster.settle();
    cluster.rdma.disconnect(underlay(0, 0), underlay(1, 0));
    cluster.settle();
    assert_eq!((paths(&cluster)[0], cluster.peer(0, 1).connections[0].stalled), (1, true));
}

#[test]
fn calls_that_cross_put_no_connection_on_its_second_choice_of_path() {
    for seed in 0..100 {
        let plan = Plan { options: Options::stepped(seed), paths: 2, ..Plan::PAIR };
        let mut cluster = plan.mesh(|host| host.config.tuning.lanes = Some(4));
        start_in_random_order(&mut cluster, 2000);
        cluster.run(5 * SECOND);
        let connects = [cluster.peer(0, 1).connects, cluster.peer(1, 0).connects];
        assert_eq!((paths(&cluster), connects), (vec![0, 1, 0, 1], [4; 2]), "seed {seed}");
    }
}

#[test]
fn endpoint_lists_in_different_orders_come_to_rest() {
    let mut cluster = Plan { paths: 2, ..Plan::PAIR }.started(|host| {
        host.config.peers[0].endpoints.rotate_left(host.index);
    });
    cluster.run(5 * SECOND);
    let connects = cluster.peer(0, 1).connects;
    cluster.run(30 * SECOND);
    assert_eq!(cluster.peer(0, 1).connects, connects);
    assert_eq!(paths(&cluster).iter().sum::<usize>(), 1);
}

#[test]
fn auto_falls_back_to_tcp_and_returns_unaided() {
    let mut cluster = Plan::PAIR.up(|host| host.set_transport(Transport::Auto));
    assert_eq!(cluster.peer(0, 1).connections[0].transport, "rdma");
    cluster.rdma.cut(underlay(0, 0), underlay(1, 0));
    cluster.run(3 * SECOND);
    for peer in [cluster.peer(0, 1), cluster.peer(1, 0)] {
        assert!(peer.fallback && peer.connections[0].transport == "tcp");
    }
    cluster.ping(0, 1);
    cluster.run(60 * SECOND);
    cluster.rdma.heal(underlay(0, 0), underlay(1, 0));
    cluster.converge(10 * SECOND);
    cluster.ping(0, 1);
}

#[test]
fn tcp_is_never_used_unless_both_configs_allow_it() {
    let mut cluster = Plan::PAIR.started(|host| {
        host.set_transport([Transport::Tcp, Transport::Rdma][host.index]);
    });
    cluster.run(10 * SECOND);
    assert_eq!(cluster.peer(1, 0).connects, 0);
    cluster.hosts[1].set_transport(Transport::Tcp);
    cluster.reload(1);
    cluster.converge(SECOND);
    cluster.ping(0, 1);
    assert_eq!(cluster.rdma.census(underlay(1, 0)).pairs, 0);
}

#[test]
fn a_device_may_go_and_come_back_under_traffic() {
    for plan in Plan::every_pair() {
        let mut cluster = plan.up(two_lanes);
        cluster.offer_all(0, 1, &[9000; 10]);
        cluster.hosts[0].turn(cluster.now);
        cluster.rdma.remove_device(underlay(0, 0));
        cluster.run(5 * SECOND);
        assert_eq!(cluster.census(0), Default::default());
        assert!(cluster.status(0).warnings[0].contains("no RDMA device"));
        cluster.check_whole(0);

        cluster.rdma.restore_device(underlay(0, 0));
        cluster.converge(2 * SECOND);
        assert_eq!(cluster.status(0).warnings, [""; 0]);
        (0..2).for_each(|host| drop(cluster.delivered(host)));
        cluster.ping(0, 1);
    }
}

#[test]
fn a_device_without_reliable_connections_is_named_in_status() {
    let cluster = Plan::pair(Profile::EFA).started(|_| ());
    assert!(cluster.status(0).warnings[0].contains("no reliable connections"));
    assert!(last_error(&cluster).contains("no reliable connections"));
}

#[test]
fn a_completion_queue_that_is_refused_is_made_smaller() {
    let affording =
        |entries| Plan::pair(Profile { affordable_completions: entries, ..Profile::CXGB4 });
    for entries in [5000, 1024] {
        affording(entries).up(|_| ()).ping(0, 1);
    }
    assert!(last_error(&affording(1023).started(|_| ())).contains("1024 entries"));
}

#[test]
fn each_failure_of_a_device_is_survived() {
    for (fault, host) in Fault::ALL.into_iter().flat_map(|fault| [(fault, 0), (fault, 1)]) {
        println!("{fault:?} at host {host}");
        let mut cluster = Plan::PAIR.mesh(|_| ());
        (0..2).for_each(|host| cluster.start(host));
        // Once during the handshake, and once under traffic.
        for _ in 0..2 {
            cluster.rdma.inject(underlay(host, 0), fault);
            cluster.offer_all(0, 1, &[9000; 20]);
            cluster.run(2 * SECOND);
            cluster.converge(SECOND);
            (0..2).for_each(|host| drop(cluster.delivered(host)));
            cluster.ping(0, 1);
        }
        (0..2).for_each(|host| cluster.stop(host));
    }
}

#[test]
fn a_host_name_is_looked_up_again_when_its_address_fails() {
    let mut cluster = Plan::PAIR.started(|host| {
        host.keys = vec![config::Key([1; 32])];
        let endpoints = &mut host.config.peers[0].endpoints;
        endpoints[0].host = config::Host::Name("b.example".into());
        endpoints.truncate(1 - host.index);
    });
    let unknown = Err(std::io::Error::other("no such host"));
    for answer in [unknown, Ok(vec![underlay(7, 0)]), Ok(vec![underlay(1, 0)])] {
        assert_eq!(cluster.peer(0, 1).state, PeerState::Down);
        let now = cluster.now;
        let node = &mut cluster.daemon(0).node;
        assert_eq!(Vec::from_iter(std::iter::from_fn(|| node.next_lookup())), ["b.example"]);
        node.name_resolved("b.example", answer, now);
        cluster.run(5 * SECOND);
    }
    cluster.ping(0, 1);
}

#[test]
fn a_reload_touches_only_the_peers_that_changed() {
    let mut cluster = Plan::TRIO.up(two_lanes);
    let connects = cluster.peer(0, 1).connects;
    let stream = cluster.offer_all(0, 1, &[9000; 12]);
    cluster.hosts[0].turn(cluster.now);
    let removed = cluster.hosts[0].config.peers.pop().unwrap();
    cluster.hosts[0].config.peers[0].allowed_ips.push("203.0.113.0/24".parse().unwrap());
    cluster.reload(0);
    cluster.expect(1, &stream);

    let packet = Packet { to: "203.0.113.9".parse().unwrap(), ..cluster.packet(0, 1, 100) };
    let frame = cluster.offer(0, packet);
    cluster.expect(1, &[frame]);
    cluster.offer_all(0, 2, &[100]);
    cluster.run(5 * SECOND);
    assert_eq!(icmp(&cluster.delivered(0)[0]), Some((3, 1, 0)));
    assert_eq!((cluster.census(0).pairs, cluster.peer(2, 0).state), (2, PeerState::Down));

    cluster.hosts[0].config.peers.push(removed);
    cluster.reload(0);
    cluster.converge(SECOND);
    cluster.ping(0, 2);
    assert_eq!(cluster.peer(0, 1).connects, connects);
}

#[test]
fn a_reload_can_change_a_nodes_identity() {
    let mut cluster = Plan::PAIR.up(|_| ());
    assert_eq!(cluster.peer(0, 1).identity, Some(overlay(1)));
    cluster.hosts[1].config.interface.addresses.reverse();
    cluster.reload(1);
    cluster.converge(SECOND);
    assert_eq!(cluster.peer(0, 1).identity, Some(host::overlay6(1)));
    cluster.ping(0, 1);
}

#[test]
fn one_node_serves_a_thousand_peers() {
    // Every peer is a whole node, whose mailboxes take two descriptors.
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
    let options = Options { watch: 64, ..Options::stepped(1) };
    let mut cluster = Plan { options, hosts: 1001, ..Plan::PAIR }.strangers();
    for peer in 1..=1000 {
        cluster.hosts[0].config.peers.push(host::entry(peer, 1));
        cluster.hosts[peer].config.peers.push(host::entry(0, 1));
    }
    (0..=1000).for_each(|host| cluster.start(host));
    cluster.converge(5 * SECOND);
    assert!(cluster.status(0).peers.iter().all(|peer| peer.connections[0].window == 4));

    let mut packet = |from, to| {
        let addresses = (host::overlay6(from), host::overlay6(to));
        let packet = Packet { from: addresses.0, to: addresses.1, ..cluster.packet(0, 0, 100) };
        cluster.offer(from, packet)
    };
    let (out, mut back): (Vec<_>, Vec<_>) =
        (1..=1000).map(|n| (packet(0, n), packet(n, 0))).unzip();
    cluster.settle();
    assert_eq!(cluster.drops(0), []);
    assert!((1..=1000).flat_map(|peer| cluster.delivered(peer)).eq(out));
    let mut arrived = cluster.delivered(0);
    [&mut arrived, &mut back].into_iter().for_each(|frames| frames.sort());
    assert!(arrived == back);
    cluster.stop(0);
}

#[test]
fn a_peer_that_loses_its_identity_in_a_reload_while_down_is_still_called() {
    let mut cluster = Plan::PAIR.up(|_| ());
    cluster.stop(1);
    cluster.hosts[0].config.peers[0].allowed_ips.remove(0);
    cluster.reload(0);
    cluster.settle();
    cluster.rdma.traffic(underlay(0, 0));
    cluster.run(10 * SECOND);
    assert!(cluster.rdma.traffic(underlay(0, 0)).calls > 1);
}
