//! Accidents in a cluster, on the virtual clock.

use std::time::Duration;

use rctun::config::{self, Key};
use rctun::daemon::status::PeerState;

use crate::support::cluster::{Cluster, Plan, SECOND};
use crate::support::host::{entry, overlay, underlay};
use crate::support::tun::Packet;

/// Hosts 0 and 1 know each other. Host 2 has a copy of the config of host 1. None has started.
fn with_a_copy() -> Cluster {
    let mut cluster = Plan::TRIO.strangers();
    cluster.hosts[0].config.peers = vec![entry(1, 1)];
    cluster.hosts[1].config.peers = vec![entry(0, 1)];
    cluster.hosts[2].config = cluster.hosts[1].config.clone();
    cluster.hosts.iter_mut().for_each(|host| host.keys = vec![Key([1; 32])]);
    cluster
}

fn is_connected_to(cluster: &Cluster, host: usize) -> bool {
    let peer = cluster.peer(0, 1);
    peer.state == PeerState::Up && peer.connections[0].remote.ip() == underlay(host, 0)
}

#[test]
fn a_name_that_leads_to_a_replacement_is_followed_within_eight_seconds() {
    let mut cluster = with_a_copy();
    cluster.hosts[0].config.peers[0].endpoints[0].host = config::Host::Name("b".into());
    (1..3).for_each(|host| cluster.hosts[host].config.peers[0].endpoints.clear());
    (0..3).for_each(|host| cluster.start(host));
    let resolve_to = |cluster: &mut Cluster, host| {
        for _ in 0..80 {
            let now = cluster.now;
            while let Some(name) = cluster.daemon(0).node.next_lookup() {
                cluster.daemon(0).node.name_resolved(&name, Ok(vec![underlay(host, 0)]), now);
            }
            cluster.run(SECOND / 10);
        }
        assert!(is_connected_to(cluster, host));
    };
    resolve_to(&mut cluster, 1);
    cluster.rdma.cut(underlay(0, 0), underlay(1, 0));
    resolve_to(&mut cluster, 2);
}

#[test]
fn a_clone_displaces_nobody_who_answers() {
    let mut cluster = with_a_copy();
    (0..2).for_each(|host| cluster.start(host));
    cluster.run(SECOND);
    let before = cluster.peer(0, 1).connects;
    cluster.start(2);
    cluster.run(60 * SECOND);
    assert!(is_connected_to(&cluster, 1) && cluster.peer(0, 1).connects == before);
    let both = format!("{} and {}", underlay(1, 0), underlay(2, 0));
    assert!(
        cluster.peer(0, 1).problems[0].contains(&both)
            && cluster.peer(2, 0).problems[0].contains(&both)
    );

    cluster.rdma.cut(underlay(0, 0), underlay(1, 0));
    assert!(cluster.run_until(8 * SECOND, |cluster| is_connected_to(cluster, 2)));
    assert!(cluster.peer(0, 1).problems.is_empty() && cluster.peer(2, 0).problems.is_empty());
}

/// The fault is in the old connection alone, as when a firewall has forgotten it.
#[test]
fn a_stalled_connection_is_replaced_on_its_own_path_but_not_if_the_peer_only_paused() {
    let mut cluster = Plan::PAIR.up(|_| ());
    let before = cluster.peer(0, 1).connects;
    cluster.hosts[1].frozen = true;
    cluster.run(4 * SECOND);
    cluster.hosts[1].frozen = false;
    cluster.run(2 * SECOND);
    assert_eq!((cluster.peer(0, 1).state, cluster.peer(0, 1).connects), (PeerState::Up, before));

    cluster.rdma.cut_pairs(underlay(0, 0), underlay(1, 0));
    cluster.run(4 * SECOND);
    assert!(cluster.peer(0, 1).connects > before);
    cluster.ping(0, 1);
}

#[test]
fn a_flood_to_a_dead_peer_leaves_the_messages_that_tell_an_mtu() {
    let mut cluster =
        Plan::TRIO.up(|host| host.config.interface.mtu = if host.index == 1 { 1500 } else { 9000 });
    cluster.kill(2);
    cluster.run(5 * SECOND);
    cluster.offer_all(0, 2, &[100; 200]);
    cluster.offer_all(0, 1, &[8000]);
    cluster.settle();
    let is_too_big = |frame: &&Vec<u8>| frame[30..32] == [3, 4];
    let errors = cluster.delivered(0);
    assert_eq!((errors.len(), errors.iter().filter(is_too_big).count()), (51, 1));

    let examples = cluster.status(0).last_drops;
    let addresses = |reason: &str| (examples[reason].source, examples[reason].destination);
    assert_eq!(
        [addresses("peer_down"), addresses("too_big")],
        [(overlay(0), overlay(2)), (overlay(0), overlay(1))]
    );
}

#[test]
fn a_packet_that_a_queue_drops_is_shown_too() {
    let mut cluster = Plan::PAIR.up(|_| ());
    cluster.hosts[1].frozen = true;
    for len in [9000, 3000] {
        for _ in 0..2000 {
            let packet = Packet { flow: 1, ..cluster.packet(0, 1, len) };
            cluster.offer(0, packet);
        }
        cluster.settle();
        assert_eq!(cluster.status(0).last_drops["queue_full"].destination, overlay(1));
    }
}

#[test]
fn an_idle_connection_measures_its_round_trip() {
    let mut cluster = Plan::PAIR.up(|_| ());
    cluster.run(9 * SECOND);
    // The probe that is due in this time is answered when the peer wakes up.
    cluster.hosts[1].frozen = true;
    cluster.run(Duration::from_millis(1100));
    cluster.hosts[1].frozen = false;
    cluster.run(2 * SECOND);
    assert!(cluster.peer(0, 1).round_trip_seconds.is_some_and(|time| (0.1..1.2).contains(&time)));
}
