//! Receive pools shrink, and a lane without connections gives up its device.

use std::collections::BTreeSet;

use rctun_testkit::{Census, Fault, Options, Profile};

use crate::support::cluster::{Cluster, Plan, SECOND};
use crate::support::host::{Host, entry, underlay};

/// What a pool needs at rest, for one connection and for two.
const FOR_ONE: u64 = 6;
const FOR_TWO: u64 = 11;

fn with_the_default_pools(host: &mut Host) {
    (host.config.tuning.send_buffers, host.config.tuning.receive_buffers) = (256, 480);
}

/// Host 0 has all others as its peers, and they have only host 0.
fn star(hosts: usize, profile: Profile, adjust: impl Fn(&mut Host)) -> Cluster {
    let options = Options { watch: 64, ..Options::stepped(1) };
    Plan { hosts, options, ..Plan::pair(profile) }.up(|host| {
        host.config.peers.truncate(if host.index == 0 { hosts } else { 1 });
        with_the_default_pools(host);
        adjust(host);
    })
}

fn receives(cluster: &Cluster) -> u64 {
    cluster.status(0).devices.iter().map(|device| device.receive_buffers).sum()
}

fn load(cluster: &mut Cluster, from: usize) {
    cluster.pass(from, 0, &[5000; 200]);
}

/// The sizes that host 0's pool has while `each_second` runs for `seconds`.
fn sizes(cluster: &mut Cluster, seconds: u32, mut each_second: impl FnMut(&mut Cluster)) -> usize {
    let size = |_| {
        each_second(cluster);
        cluster.run(SECOND);
        receives(cluster)
    };
    BTreeSet::from_iter((0..seconds).map(size)).len()
}

#[test]
fn a_minute_after_seven_senders_the_pool_is_no_larger_than_before() {
    for (profile, keepalive) in Profile::ALL.into_iter().zip([true, false].into_iter().cycle()) {
        println!("on {} with keepalive = {keepalive}", profile.name);
        let mut cluster = star(8, profile, |host| host.config.tuning.keepalive = keepalive);
        let before = (receives(&cluster), cluster.census(0).registrations);
        (1..8).for_each(|from| load(&mut cluster, from));
        assert!(receives(&cluster) > 4 * before.0);
        cluster.run(60 * SECOND);
        assert!(receives(&cluster) <= before.0, "{} after {before:?}", receives(&cluster));
        assert!(cluster.census(0).registrations <= before.1);
        (1..8).for_each(|from| load(&mut cluster, from));
        assert!(cluster.status(0).peers.iter().all(|peer| peer.connects == 1));
        cluster.stop(0);
    }
}

#[test]
fn a_large_pool_keeps_the_chunks_that_it_needs() {
    let mut cluster = star(21, Profile::MLX5, |_| ());
    (1..8).for_each(|from| load(&mut cluster, from));
    assert!(receives(&cluster) > 400);
    cluster.run(60 * SECOND);
    assert!((101..161).contains(&receives(&cluster)), "{}", receives(&cluster));
}

#[test]
fn a_pool_shrinks_under_a_trickle_of_every_size_and_loses_none_of_it() {
    for profile in Profile::ALL {
        let mut cluster = star(2, profile, |_| ());
        load(&mut cluster, 1);
        for len in [100, 5000, 60_000, 20_000, 300].repeat(40) {
            cluster.pass(1, 0, &[len]);
            cluster.run(SECOND / 4);
        }
        assert_eq!(receives(&cluster), FOR_ONE, "on {}", profile.name);
    }
}

#[test]
fn a_pool_keeps_its_size_at_rest_and_under_a_load_that_varies() {
    let mut cluster = star(3, Profile::RXE, |_| ());
    assert_eq!(sizes(&mut cluster, 120, |_| ()), 1);
    (1..3).for_each(|from| load(&mut cluster, from));
    let varying = |cluster: &mut Cluster| {
        let (from, count) = (cluster.rng.usize(1..3), cluster.rng.usize(..120));
        cluster.pass(from, 0, &vec![5000; count]);
    };
    assert_eq!(sizes(&mut cluster, 120, varying), 1);
    cluster.run(60 * SECOND);
    assert_eq!((sizes(&mut cluster, 120, |_| ()), receives(&cluster)), (1, FOR_TWO));
}

#[test]
fn load_or_a_new_connection_may_come_at_any_step_of_shrinking() {
    for seconds in 17..27 {
        let mut cluster = star(3, Profile::SIW, |_| ());
        load(&mut cluster, 1);
        cluster.kill(2);
        cluster.run(seconds * SECOND);
        cluster.start(2);
        load(&mut cluster, 1);
        cluster.converge(5 * SECOND);
        load(&mut cluster, 2);
        cluster.run(60 * SECOND);
        assert!(receives(&cluster) < FOR_TWO + 16, "{} after {seconds} s", receives(&cluster));
        assert_eq!(cluster.drops(0), []);
    }
}

#[test]
fn a_frozen_peer_keeps_the_memory_of_its_receives() {
    let mut cluster = star(3, Profile::RXE, |host| host.config.tuning.keepalive = false);
    (1..3).for_each(|from| load(&mut cluster, from));
    // Its window is back at the start, and the pool has not begun to shrink.
    cluster.run(12 * SECOND);
    cluster.hosts[1].frozen = true;
    cluster.run(60 * SECOND);
    assert!(receives(&cluster) > FOR_TWO);
    assert_eq!(sizes(&mut cluster, 60, |_| ()), 1);
    let frames = cluster.offer_all(1, 0, &[60_000; 20]);
    cluster.hosts[1].frozen = false;
    cluster.expect(0, &frames);
    cluster.run(60 * SECOND);
    assert_eq!(receives(&cluster), FOR_TWO);
}

#[test]
fn a_pool_that_cannot_get_new_memory_keeps_working_and_shrinks_later() {
    let mut cluster = star(2, Profile::RXE, |_| ());
    load(&mut cluster, 1);
    for _ in 0..60 {
        cluster.rdma.inject(underlay(0, 0), Fault::Register);
        cluster.pass(1, 0, &[60_000]);
        cluster.run(SECOND);
    }
    assert!(receives(&cluster) > FOR_ONE);
    cluster.rdma.clear_faults();
    cluster.run(30 * SECOND);
    assert_eq!((receives(&cluster), cluster.status(0).warnings), (FOR_ONE, vec![]));
}

fn set_peers(cluster: &mut Cluster, peers: &[usize]) {
    cluster.hosts[0].config.peers = peers.iter().map(|&peer| entry(peer, 1)).collect();
    cluster.reload(0);
}

#[test]
fn a_node_without_connections_has_nothing_registered_and_connects_again() {
    for profile in Profile::ALL {
        let mut cluster = star(2, profile, |host| host.config.tuning.lanes = Some(2));
        cluster.ping(0, 1);
        set_peers(&mut cluster, &[]);
        cluster.run(21 * SECOND);
        assert_eq!(cluster.census(0), Census::default());
        set_peers(&mut cluster, &[1]);
        cluster.converge(5 * SECOND);
        cluster.ping(0, 1);
    }
}

#[test]
fn a_connection_may_come_at_any_step_of_giving_up_the_queues() {
    for turns in 0..4 {
        let mut cluster = star(2, Profile::RXE, |_| ());
        set_peers(&mut cluster, &[]);
        cluster.kill(1);
        cluster.run(15 * SECOND);
        assert_eq!(cluster.census(0).queues, 1);
        // The lane reports that it is idle, and then gets no turn while control makes a call.
        cluster.now += 10 * SECOND;
        let now = cluster.now;
        cluster.daemon(0).lanes[0].turn(now);
        (0..turns).for_each(|_| _ = cluster.hosts[0].turn(now));
        cluster.start(1);
        set_peers(&mut cluster, &[1]);
        for _ in 0..5 {
            cluster.daemon(0).node.turn(now);
            cluster.rdma.settle();
        }
        cluster.converge(std::time::Duration::ZERO);
        assert_eq!(cluster.peer(0, 1).last_error, None);
        // Calls that cross may each have got queues of their own.
        cluster.run(21 * SECOND);
        assert_eq!(cluster.census(0).queues, 1);
        cluster.ping(0, 1);
    }
}

#[test]
fn memory_that_an_undestroyed_pair_may_use_is_never_given_back() {
    let mut cluster = star(2, Profile::RXE, |_| ());
    load(&mut cluster, 1);
    let before = (receives(&cluster), cluster.census(0).registrations);
    cluster.rdma.inject(underlay(0, 0), Fault::DestroyPair);
    set_peers(&mut cluster, &[]);
    cluster.run(120 * SECOND);
    assert_eq!((receives(&cluster), cluster.census(0).registrations), before);
}
