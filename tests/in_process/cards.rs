//! What real cards do that no software device does.

use std::net::IpAddr;
use std::time::Duration;

use rctun::daemon::status::PeerState;
use rctun::fabric::PortChange;
use rctun_testkit::{Network, Options, Profile};

use crate::support::cluster::{Cluster, Plan, SECOND};
use crate::support::host::{entry, roomy, underlay};
use crate::support::tun::Packet;

/// The fabric fails the test if a completion of a destroyed pair is polled.
#[test]
fn a_pair_is_destroyed_only_after_its_completions_are_polled() {
    let mut cluster = Plan::pair(Profile::QEDR).up(roomy);
    for _ in 0..5 {
        cluster.pass(1, 0, &[9000; 100]);
        cluster.rdma.cut(underlay(0, 0), underlay(1, 0));
        cluster.offer_all(0, 1, &[9000; 40]);
        cluster.settle();
        let peers = std::mem::take(&mut cluster.hosts[0].config.peers);
        cluster.reload(0);
        cluster.settle();
        cluster.check_whole(0);
        cluster.rdma.heal(underlay(0, 0), underlay(1, 0));
        cluster.hosts[0].config.peers = peers;
        cluster.reload(0);
        cluster.converge(10 * SECOND);
    }
}

#[test]
fn of_two_unequal_ports_the_smaller_ones_call_survives() {
    for small in 0..2 {
        let mut cluster = Plan::PAIR
            .mesh(|host| host.profile.mtu = if host.index == small { 1024 } else { 4096 });
        let endpoints = std::mem::take(&mut cluster.hosts[small].config.peers[0].endpoints);
        (0..2).for_each(|host| cluster.hosts[host].keys = vec![rctun::config::Key([1; 32])]);
        (0..2).for_each(|host| cluster.start(host));
        cluster.run(SECOND);
        let error = cluster.peer(1 - small, small).last_error.unwrap();
        assert!(error.contains("4096 bytes, and the other's port takes 1024"), "{error}");
        cluster.hosts[small].config.peers[0].endpoints = endpoints;
        cluster.reload(small);
        cluster.converge(2 * SECOND);
        assert_eq!(cluster.peer(small, 1 - small).connections[0].path_mtu, Some(1024));
    }
}

#[test]
fn a_port_that_goes_down_loses_its_traffic_before_any_timeout() {
    let mut cluster = Plan { paths: 2, ..Plan::PAIR }.up(|host| host.config.tuning.lanes = Some(2));
    cluster.run(5 * SECOND);
    cluster.rdma.cut(underlay(0, 0), underlay(1, 0));
    cluster.rdma.announce(underlay(0, 0), PortChange::Down);
    cluster.run(Duration::from_millis(100));
    cluster.ping(0, 1);
    assert!(cluster.peer(0, 1).last_error.unwrap().contains("port 1 of rxe went down"));
}

/// The peer's own port stays up, and its packets on the old path are never acknowledged.
#[test]
fn the_peer_does_not_wait_for_a_path_that_this_node_knows_to_be_lost() {
    let losses: [fn(&Network, IpAddr); 2] =
        [|rdma, port| rdma.announce(port, PortChange::Down), Network::remove_device];
    for (loss, lose) in losses.into_iter().enumerate() {
        for (host, lanes) in [(0, 1), (0, 2), (1, 1), (1, 2)] {
            let plan = Plan { paths: 2, ..Plan::PAIR };
            let mut cluster = plan.up(|host| host.config.tuning.lanes = Some(lanes));
            cluster.run(5 * SECOND);
            cluster.rdma.cut(underlay(0, 0), underlay(1, 0));
            let offer_every_flow = |cluster: &mut Cluster| {
                Vec::from_iter((0..16).map(|flow| {
                    let packet = Packet { flow, ..cluster.packet(1 - host, host, 100) };
                    cluster.offer(1 - host, packet)
                }))
            };
            let sent = offer_every_flow(&mut cluster);
            cluster.settle();
            assert!(cluster.delivered(host).len() < sent.len(), "loss {loss}, host {host}");

            lose(&cluster.rdma, underlay(host, 0));
            cluster.run(Duration::from_millis(100));
            cluster.delivered(host);
            let sent = offer_every_flow(&mut cluster);
            cluster.expect_flows(host, &sent);
        }
    }
}

#[test]
fn a_ports_changed_table_has_the_connections_tried_and_keeps_those_that_work() {
    let mut cluster = Plan::PAIR.up(|host| host.config.tuning.keepalive = false);
    for change in [PortChange::Gids, PortChange::Partitions] {
        cluster.run(60 * SECOND);
        let (sends, connects) = (cluster.status(0).lanes[0].sends, cluster.peer(0, 1).connects);
        cluster.rdma.announce(underlay(0, 0), change);
        cluster.run(SECOND);
        assert!(cluster.status(0).lanes[0].sends > sends, "{change}");
        assert_eq!(cluster.peer(0, 1).connects, connects);
        cluster.ping(0, 1);
    }
}

#[test]
fn a_new_lid_has_the_connections_made_anew() {
    let mut cluster = Plan::PAIR.up(|_| ());
    let before = cluster.peer(0, 1).connects;
    cluster.rdma.announce(underlay(0, 0), PortChange::Lid);
    cluster.run(SECOND);
    assert!(cluster.peer(0, 1).connects > before);
    cluster.ping(0, 1);
}

#[test]
fn a_completion_queue_fits_the_peers_and_a_reload_that_outgrows_it_adds_another() {
    const HOSTS: usize = 12;
    let options = Options { watch: 0, ..Options::stepped(1) };
    let mut cluster = Plan { hosts: HOSTS, options, ..Plan::PAIR }.strangers();
    for host in &mut cluster.hosts[1..] {
        (host.config.peers, host.config.tuning.lanes) = (vec![entry(0, 1)], Some(32));
        host.config.tuning.send_buffers = 16;
    }
    cluster.hosts[0].config.peers = vec![entry(1, 1)];
    (0..HOSTS).for_each(|host| cluster.start(host));
    cluster.run(SECOND);
    assert!(cluster.rdma.traffic(underlay(0, 0)).completion_entries < 4096);
    let before = cluster.peer(0, 1).connects;

    cluster.hosts[0].config.peers = (1..HOSTS).map(|host| entry(host, 1)).collect();
    cluster.reload(0);
    cluster.converge(20 * SECOND);
    assert_eq!((cluster.census(0).queues, cluster.peer(0, 1).connects), (2, before));
    assert_eq!(cluster.peer(0, HOSTS - 1).state, PeerState::Up);
    (1..HOSTS).for_each(|host| cluster.pass(host, 0, &[9000]));
    cluster.rdma.remove_device(underlay(0, 0));
    cluster.settle();
    assert_eq!(cluster.census(0).queues, 0);
}
