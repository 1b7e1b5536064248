//! What an operator does on purpose loses no packet, and has none refused.

use std::net::IpAddr;
use std::time::{Duration, SystemTime};

use rctun::config::{Encrypt, Key};
use rctun::link::timers::RESTART;

use crate::members::joined;
use crate::support::cluster::{Cluster, Plan, SECOND};
use crate::support::host::{self, Host, KEY, overlay};
use crate::support::ip;
use crate::support::tun::Packet;

const SHARED: &str = "198.51.100.200";

/// A pair of listed peers, and one of members.
fn both_kinds(adjust: fn(&mut Host)) -> [Cluster; 2] {
    [Plan::PAIR.up(adjust), joined(Plan::PAIR, adjust)]
}

/// Offers a packet to each of `destinations`, and returns the frames.
fn offer(cluster: &mut Cluster, from: usize, destinations: &[IpAddr]) -> Vec<Vec<u8>> {
    let offer = |&to| {
        let packet = Packet { to, ..cluster.packet(from, from, 100) };
        cluster.offer(from, packet)
    };
    destinations.iter().map(offer).collect()
}

fn everything_at(host: usize) -> [IpAddr; 3] {
    [overlay(host), ip("198.51.100.255"), ip("233.252.0.1")]
}

#[test]
fn packets_wait_on_both_sides_of_a_restart() {
    for restarting in [0, 1] {
        for absence in [Duration::ZERO, RESTART - 3 * SECOND] {
            for mut cluster in both_kinds(|_| ()) {
                let other = 1 - restarting;
                cluster.ping(0, 1);
                cluster.stop(restarting);
                let inward = offer(&mut cluster, other, &everything_at(restarting));
                cluster.run(absence);
                cluster.start(restarting);
                let outward = offer(&mut cluster, restarting, &everything_at(other));
                cluster.run(3 * SECOND);
                cluster.expect_flows(restarting, &inward);
                cluster.expect_flows(other, &outward);
            }
        }
    }
}

#[test]
fn packets_for_a_floating_address_wait_while_either_node_restarts() {
    let hold = |cluster: &mut Cluster| {
        cluster.daemon(1).node.set_own_addresses([ip(SHARED)], SystemTime::UNIX_EPOCH);
    };
    for mut cluster in both_kinds(|host| host.config.interface.floating = vec![ip(SHARED).into()]) {
        hold(&mut cluster);
        cluster.run(5 * SECOND);
        cluster.stop(1);
        let mut sent = offer(&mut cluster, 0, &[ip(SHARED)]);
        cluster.run(SECOND);
        cluster.start(1);
        hold(&mut cluster);
        cluster.run(3 * SECOND);

        cluster.stop(0);
        cluster.start(0);
        sent.extend(offer(&mut cluster, 0, &[ip(SHARED)]));
        cluster.run(3 * SECOND);
        cluster.expect(1, &sent);

        // A claim does not outlive the run that made it.
        cluster.stop(1);
        cluster.start(1);
        cluster.run(3 * SECOND);
        assert!(cluster.peer(0, 1).floating.is_empty());
    }
}

#[test]
fn packets_are_refused_once_a_peer_that_stopped_has_had_its_time() {
    for mut cluster in both_kinds(|_| ()) {
        cluster.stop(1);
        offer(&mut cluster, 0, &[overlay(1)]);
        cluster.run(RESTART - SECOND);
        assert_eq!(cluster.drops(0), []);
        cluster.run(2 * SECOND);
        assert_eq!((cluster.drops(0), cluster.delivered(0).len()), (vec![("peer_down", 1)], 1));
    }
}

#[test]
fn packets_wait_for_an_idle_member_that_is_busy_for_a_while() {
    let mut cluster = joined(Plan::PAIR, |_| ());
    cluster.hosts[1].frozen = true;
    let sent = offer(&mut cluster, 0, &[overlay(1)]);
    cluster.run(4 * SECOND);
    cluster.hosts[1].frozen = false;
    cluster.run(SECOND);
    cluster.expect(1, &sent);
}

/// Reloads each host in turn, while packets of every kind are on their way in both directions.
fn reload_under_traffic(cluster: &mut Cluster, change: impl Fn(&mut Host)) {
    let mut sent = [Vec::new(), Vec::new()];
    for host in 0..2 {
        for step in 0..30 {
            if step == 3 {
                change(&mut cluster.hosts[host]);
                cluster.reload(host);
            }
            for (from, sent) in sent.iter_mut().enumerate() {
                sent.extend(offer(cluster, from, &everything_at(1 - from)));
                cluster.hosts[from].turn(cluster.now);
            }
            for _ in 0..cluster.rng.usize(..12) {
                cluster.rdma.step();
            }
        }
        cluster.run(3 * SECOND);
    }
    for (from, sent) in sent.iter().enumerate() {
        cluster.expect_flows(1 - from, sent);
    }
}

#[test]
fn no_change_of_terms_loses_a_packet() {
    let changes: [fn(&mut Host); 8] = [
        |host| host.set_encrypt(Encrypt::Prefer),
        |host| host.set_encrypt(Encrypt::Require),
        |host| host.keys = vec![KEY.clone(), Key([2; 32])],
        |host| host.keys = vec![Key([2; 32])],
        |host| host.config.interface.mtu = 1500,
        |host| host.config.interface.mtu = 9000,
        |host| host.config.interface.port += 10,
        |host| host.config.peers.iter_mut().for_each(|peer| peer.name += "-renamed"),
    ];
    for mut cluster in both_kinds(|host| host.set_encrypt(Encrypt::Off)) {
        cluster.ping(0, 1);
        changes.iter().for_each(|change| reload_under_traffic(&mut cluster, change));
        assert!(cluster.status(0).peers[0].encrypted);
    }
}

#[test]
fn the_move_from_a_list_to_a_cluster_and_back_loses_no_packet() {
    let mut cluster = Plan::PAIR.up(|host| host.keys = vec![KEY.clone()]);
    let list = |host: &mut Host| host.config.peers = vec![host::entry(1 - host.index, 1)];
    reload_under_traffic(&mut cluster, |host| (host::member(host), list(host)).0);
    reload_under_traffic(&mut cluster, |host| host.config.peers.clear());
    assert!(cluster.peer(0, 1).member);
    reload_under_traffic(&mut cluster, list);
    reload_under_traffic(&mut cluster, |host| host.config.cluster = None);
    assert!(!cluster.peer(0, 1).member);
}
