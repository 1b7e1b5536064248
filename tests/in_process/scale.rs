//! Thousands of peers that are down cost a bounded amount, and delay no peer that is up.

use std::collections::BTreeSet;

use rctun::config::{self, Key};
use rctun::daemon::status::PeerState;

use crate::support::cluster::{Cluster, Plan, SECOND};
use crate::support::host::{self, underlay};

/// Host 0 has `dead` peers with `paths` endpoints each, and after them host 1, which cannot call.
/// Only host 1 has been started.
fn crowded(dead: usize, paths: usize) -> Cluster {
    let mut cluster = Plan::PAIR.mesh(|host| host.keys = vec![Key([1; 32])]);
    cluster.hosts[1].config.peers[0].endpoints.clear();
    cluster.hosts[0].config.peers.splice(..0, (2..2 + dead).map(|n| host::entry(n, paths)));
    cluster.start(1);
    cluster
}

fn is_up(cluster: &Cluster) -> bool {
    cluster.peer(1, 0).state == PeerState::Up
}

fn calls(cluster: &Cluster) -> usize {
    cluster.rdma.traffic(underlay(0, 0)).calls
}

#[test]
fn refusing_peers_are_each_called_once_and_then_at_a_fixed_rate() {
    let mut cluster = crowded(4000, 8);
    cluster.start(0);
    assert!(cluster.run_until(SECOND, is_up));
    assert!((4001..4400).contains(&calls(&cluster)));
    cluster.run(10 * SECOND);
    assert!((1000..1300).contains(&calls(&cluster)));

    // A peer that has worked does not wait for the others' turns, even after its first try fails.
    cluster.stop(1);
    cluster.run(SECOND / 4);
    cluster.start(1);
    assert!(cluster.run_until(SECOND, is_up));
}

#[test]
fn silent_peers_hold_a_bounded_number_of_calls_and_do_not_delay_a_live_one() {
    let mut cluster = crowded(4000, 1);
    (2..4002).for_each(|dead| cluster.rdma.cut(underlay(0, 0), underlay(dead, 0)));
    cluster.start(0);
    assert!(cluster.run_until(SECOND, is_up));
    assert!(!cluster.run_until(20 * SECOND, |cluster| cluster.census(0).ids > 513));
    cluster.ping(0, 1);
}

#[test]
fn a_slow_path_service_gets_a_few_dozen_queries_at_a_time() {
    let mut cluster = crowded(1000, 1);
    cluster.rdma.answer_path_queries(0);
    cluster.start(0);
    let mut steps = 0;
    while !is_up(&cluster) {
        cluster.run(SECOND / 20);
        assert!(cluster.rdma.answer_path_queries(0) <= 48);
        cluster.rdma.answer_path_queries(10);
        steps += 1;
        assert!(steps <= 102, "queries were wasted");
    }
}

#[test]
fn adding_a_peer_calls_only_that_peer() {
    let mut cluster = crowded(100, 1);
    let live = cluster.hosts[0].config.peers.pop().unwrap();
    cluster.start(0);
    cluster.run(20 * SECOND);
    calls(&cluster);
    cluster.hosts[0].config.peers.push(live);
    cluster.reload(0);
    cluster.ping(0, 1);
    assert_eq!(calls(&cluster), 1);
}

/// Gives each of host 0's peers its own name as its endpoint, and starts it.
fn start_with_names(cluster: &mut Cluster) {
    for peer in &mut cluster.hosts[0].config.peers {
        peer.endpoints[0].host = config::Host::Name(peer.name.clone());
    }
    cluster.start(0);
    cluster.settle();
}

fn lookups(cluster: &mut Cluster) -> Vec<String> {
    Vec::from_iter(std::iter::from_fn(|| cluster.daemon(0).node.next_lookup()))
}

#[test]
fn names_that_get_no_answer_delay_no_other_and_show_in_the_status() {
    let mut cluster = crowded(400, 1);
    start_with_names(&mut cluster);
    assert_eq!(BTreeSet::from_iter(lookups(&mut cluster)).len(), 401);
    let now = cluster.now;
    cluster.daemon(0).node.name_resolved(&host::name(1), Ok(vec![underlay(1, 0)]), now);
    cluster.ping(0, 1);
    cluster.run(20 * SECOND);
    assert_eq!(lookups(&mut cluster), [""; 0]);
    assert_eq!([1, 2].map(|peer| cluster.peer(0, peer).unresolved), [vec![], vec![host::name(2)]]);
}

#[test]
fn look_ups_back_off_and_have_a_cap() {
    // How many are made in the second of two minutes, if each is answered with a dead address.
    let in_a_minute = |peers: usize| {
        let mut cluster = crowded(peers - 1, 1);
        start_with_names(&mut cluster);
        let in_each_second = (0..120).map(|_| {
            let (names, now) = (lookups(&mut cluster), cluster.now);
            assert!(names.len() <= 512);
            for name in &names {
                cluster.daemon(0).node.name_resolved(name, Ok(vec![underlay(9999, 0)]), now);
            }
            cluster.run(SECOND);
            names.len()
        });
        Vec::from_iter(in_each_second)[60..].iter().sum::<usize>()
    };
    assert!((2..=4).contains(&in_a_minute(1)));
    assert!((5000..=6100).contains(&in_a_minute(4000)));
}
