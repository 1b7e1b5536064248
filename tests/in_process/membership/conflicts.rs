//! Two members with one address.

use std::time::SystemTime;

use rctun::cluster::{self, Event, Member};
use rctun::link::timers::RESTART;
use rctun_testkit::gossip::{Simulator, identity, member};

use super::{SEEDS, me, settled, take_events};
use crate::support::cluster::SECOND;

#[test]
fn two_members_with_one_address_are_both_told_and_the_first_keeps_it() {
    for seed in SEEDS {
        let mut cluster = settled(5, seed);
        cluster.stop(4);
        cluster.run(SECOND);
        (0..5).for_each(|node| drop(take_events(&mut cluster, node)));
        // A wall clock that is behind does not make it the first.
        cluster.nodes[4].wall = SystemTime::UNIX_EPOCH;
        cluster.nodes[4].member = Member { addresses: vec![identity(2)], ..member(4) };
        cluster.start(4);
        cluster.run(30 * SECOND);

        let (first, second) = (me(&cluster, 2), me(&cluster, 4));
        let conflict = cluster::Conflict { address: identity(2), first, second };
        let is_told = |event: &Event| matches!(event, Event::Conflict(it) if (&it.first, it.second.run) == (&conflict.first, conflict.second.run));
        for node in &cluster.nodes {
            assert_eq!(Vec::from_iter(node.gossip().conflicts()), std::slice::from_ref(&conflict));
            assert!(node.events.iter().any(is_told));
        }
        for node in [0, 1, 2, 3] {
            assert_eq!(cluster.nodes[node].events.len(), 1);
        }
        assert_eq!(cluster.nodes[0].sees(identity(2)), Some(conflict.first.run));

        cluster.stop(2);
        assert!(cluster.converge(RESTART + SECOND) >= RESTART);
        assert!(cluster.running().all(|node| node.gossip().conflicts().count() == 0));
    }
}

#[test]
fn an_older_member_cannot_take_an_address_by_adding_it() {
    let mut cluster = settled(3, 1);
    cluster.start(2);
    cluster.run(30 * SECOND);
    take_events(&mut cluster, 1);
    let greedy = Member { addresses: vec![identity(0), identity(2)], ..member(0) };
    cluster.change(0, |gossip| gossip.update_self(greedy).unwrap());
    cluster.run(3 * SECOND);
    let conflict = cluster.nodes[1].gossip().conflicts().next().unwrap();
    assert_eq!((conflict.address, conflict.first), (identity(2), me(&cluster, 2)));
    let without = Member { addresses: vec![identity(0)], ..me(&cluster, 0) };
    assert!(cluster.nodes[1].events.contains(&Event::Up(without)));
}

const HOLDER: usize = 2;
const DUPLICATE: usize = 3;

fn set_addresses(cluster: &mut Simulator, node: usize, nodes: &[usize]) {
    let addresses = nodes.iter().copied().map(identity).collect();
    cluster.nodes[node].member.addresses = addresses;
    let member = cluster.nodes[node].member.clone();
    cluster.change(node, |gossip| gossip.update_self(member).unwrap());
    cluster.run(3 * SECOND);
}

/// A cluster in which the duplicate has started with the identities of `nodes` as its addresses.
fn with_duplicate(nodes: &[usize], seed: u64) -> Simulator {
    let mut cluster = settled(4, seed);
    cluster.stop(DUPLICATE);
    cluster.nodes[DUPLICATE].member.addresses = nodes.iter().copied().map(identity).collect();
    cluster.start(DUPLICATE);
    cluster.run(5 * SECOND);
    cluster
}

/// The names of the members that node 0 has been told have the holder's identity as an address.
fn names_with_address(cluster: &Simulator) -> Vec<&str> {
    let names = cluster.nodes[0].events.iter().filter_map(|event| match event {
        Event::Up(it) if it.addresses.contains(&identity(HOLDER)) => Some(it.name.as_str()),
        _ => None,
    });
    let mut names = Vec::from_iter(names);
    names.dedup();
    names
}

#[test]
fn a_duplicate_stays_out_when_the_holder_adds_an_address_or_restarts() {
    let changes: [fn(&mut Simulator); 4] = [
        |cluster| set_addresses(cluster, HOLDER, &[HOLDER, 50]),
        |cluster| cluster.start(HOLDER),
        |cluster| {
            cluster.stop(HOLDER);
            cluster.run(RESTART - 2 * SECOND);
            cluster.start(HOLDER);
        },
        |cluster| {
            cluster.kill(HOLDER);
            cluster.run(RESTART);
            cluster.start(HOLDER);
        },
    ];
    for (seed, change) in (0..20).zip(changes.into_iter().cycle()) {
        for addresses in [&[HOLDER][..], &[DUPLICATE, HOLDER]] {
            let mut cluster = with_duplicate(addresses, seed);
            change(&mut cluster);
            cluster.run(60 * SECOND);
            assert_eq!(names_with_address(&cluster), ["node2"], "seed {seed}");

            // Cut off, the duplicate takes the address. Then only the times of the entries decide.
            cluster.nodes[DUPLICATE].side = 1;
            cluster.run(60 * SECOND);
            assert!(me(&cluster, DUPLICATE).yielded.is_empty());
            cluster.nodes[DUPLICATE].side = 0;
            cluster.run(30 * SECOND);
            assert_eq!(names_with_address(&cluster), ["node2"], "seed {seed}");
            assert_eq!(me(&cluster, DUPLICATE).yielded, [identity(HOLDER)]);
        }
    }
}

#[test]
fn a_holder_that_returns_too_late_is_the_duplicate() {
    let mut cluster = with_duplicate(&[HOLDER], 1);
    cluster.stop(HOLDER);
    cluster.run(RESTART + SECOND);
    cluster.start(HOLDER);
    cluster.run(30 * SECOND);
    assert_eq!(names_with_address(&cluster), ["node3"]);
}

#[test]
fn an_address_that_its_holder_gives_up_passes_on_at_once() {
    let mut cluster = settled(3, 1);
    set_addresses(&mut cluster, 1, &[1, 50]);
    set_addresses(&mut cluster, 2, &[2, 50]);
    let seen = |cluster: &Simulator| cluster.nodes[0].gossip().member(identity(2)).unwrap().0;
    assert_eq!(seen(&cluster).addresses, [identity(2)]);
    set_addresses(&mut cluster, 1, &[1]);
    assert_eq!(seen(&cluster).addresses, [2, 50].map(identity));
}

#[test]
fn two_members_that_add_each_others_address_keep_their_own_and_come_to_rest() {
    let mut cluster = settled(3, 1);
    set_addresses(&mut cluster, 1, &[1, 2]);
    set_addresses(&mut cluster, 2, &[2, 1]);
    cluster.run(5 * SECOND);
    cluster.sent.clear();
    cluster.run(30 * SECOND);
    assert!(cluster.is_converged());
    // A probe, its answer, and hellos between the seeds.
    assert!(cluster.sent.len() < 3 * 30 * 5, "{}", cluster.sent.len());
}
