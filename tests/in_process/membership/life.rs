//! Members join, change, leave, die, restart, lose contact and claim each other's addresses.

use std::net::IpAddr;
use std::time::{Duration, SystemTime};

use rctun::cluster::{self, Event, FORGET, Groups, Member};
use rctun::config::Key;
use rctun_testkit::gossip::{KEY, Simulator, identity, member, socket};

use super::{expect_no_event, settled, settled_with, take_events};
use crate::support::cluster::SECOND;

const SEEDS: std::ops::Range<u64> = 0..10;

fn me(cluster: &Simulator, node: usize) -> Member {
    cluster.nodes[node].membership().me().clone()
}

#[test]
fn a_node_joins_through_any_member_and_each_hears_of_it_once() {
    for through in 0..5 {
        let mut cluster = settled(6, through as u64);
        cluster.stop(5);
        cluster.run(SECOND);
        (0..6).for_each(|node| drop(take_events(&mut cluster, node)));
        cluster.nodes[5].seeds = vec![socket(through)];
        cluster.start(5);
        cluster.converge(3 * SECOND);
        cluster.run(10 * SECOND);
        for node in 0..5 {
            assert_eq!(cluster.nodes[node].events, [Event::Up(me(&cluster, 5))]);
        }
        assert_eq!(cluster.nodes[5].events.len(), 5);
    }
}

#[test]
fn wall_clocks_need_not_agree() {
    let mut cluster = settled_with(4, 1, |cluster| {
        cluster.nodes[0].wall = SystemTime::UNIX_EPOCH;
        cluster.nodes[3].wall += Duration::from_secs(400 * 86_400);
    });
    cluster.nodes[2].wall += Duration::from_secs(4000 * 86_400);
    cluster.start(2);
    cluster.converge(10 * SECOND);
    cluster.run(60 * SECOND);
    assert!(cluster.is_converged());
    assert_eq!(cluster.silences, 0);
}

#[test]
fn the_largest_record_reaches_everyone_and_too_many_groups_become_all() {
    let addresses = |first: u16, count: usize| {
        let hosts = (1..).take(count);
        Vec::from_iter(hosts.map(|host| IpAddr::from([first, 0xdb8, 0, 0, 0, 0, 0, host])))
    };
    let mut cluster = settled(5, 1);
    let mut record = me(&cluster, 4);
    record.name = "n".repeat(cluster::MAX_NAME);
    record.addresses.extend(addresses(0x2001, cluster::MAX_ADDRESSES - 1));
    record.endpoints.extend(addresses(0xfd00, cluster::MAX_ENDPOINTS - 1));
    record.advertise =
        addresses(0xfd01, cluster::MAX_ADVERTISED).into_iter().map(Into::into).collect();
    record.floating = addresses(0xfd02, cluster::MAX_FLOATING).into_iter().zip(1..).collect();
    for (groups, fit) in [(1, true), (cluster::MAX_GROUPS, false)] {
        record.groups = Groups::Only(addresses(0xff05, groups));
        cluster.change(4, |membership| membership.update_self(record.clone()).unwrap());
        cluster.run(3 * SECOND);
        let seen =
            if fit { record.clone() } else { Member { groups: Groups::All, ..record.clone() } };
        for node in 0..4 {
            assert_eq!(take_events(&mut cluster, node), [Event::Up(seen.clone())]);
        }
    }
    record.name.push('n');
    cluster.change(4, |membership| assert!(membership.update_self(record).is_err()));
}

#[test]
fn a_member_that_stops_cleanly_is_gone_at_once() {
    for seed in SEEDS {
        let mut cluster = settled(20, seed);
        cluster.stop(19);
        cluster.converge(SECOND);
        cluster.run(60 * SECOND);
        for node in 0..19 {
            assert_eq!(take_events(&mut cluster, node), [Event::Left(identity(19))]);
        }
    }
}

#[test]
fn a_silent_member_goes_down_and_is_forgotten() {
    let mut cluster = settled(5, 1);
    cluster.kill(4);
    cluster.converge(15 * SECOND);
    cluster.run(FORGET - 15 * SECOND);
    for node in 0..4 {
        assert_eq!(take_events(&mut cluster, node), [Event::Silent(identity(4))]);
    }
    cluster.run(20 * SECOND);
    for node in 0..4 {
        assert_eq!(take_events(&mut cluster, node), [Event::Forgotten(identity(4))]);
    }
    cluster.sent.clear();
    cluster.run(60 * SECOND);
    assert!(cluster.sent.iter().all(|datagram| datagram.to != socket(4)));
    expect_no_event(&cluster);
}

#[test]
fn a_restart_replaces_the_old_run_with_no_other_event() {
    for seed in SEEDS {
        let mut cluster = settled(6, seed);
        cluster.start(3);
        cluster.converge(3 * SECOND);
        cluster.run(60 * SECOND);
        for node in [0, 1, 2, 4, 5] {
            assert_eq!(cluster.nodes[node].events, [Event::Up(me(&cluster, 3))], "seed {seed}");
        }
        assert_eq!(cluster.nodes[3].events.len(), 5, "{:?}", cluster.nodes[3].events);
    }
}

#[test]
fn any_node_may_die_and_come_back_even_the_only_seed() {
    for (victim, seed) in (0..5).cycle().zip(SEEDS) {
        let mut cluster = settled_with(5, seed, |cluster| {
            cluster.nodes.iter_mut().for_each(|node| node.seeds = vec![socket(0)]);
        });
        cluster.kill(victim);
        cluster.converge(15 * SECOND);
        cluster.run(30 * SECOND);
        assert_eq!(cluster.silences, 4);
        cluster.start(victim);
        cluster.converge(10 * SECOND);
    }
}

#[test]
fn a_node_without_seeds_is_found_again_after_it_stopped() {
    let mut cluster = settled_with(4, 1, |cluster| cluster.nodes[3].seeds = vec![socket(2)]);
    cluster.stop(3);
    cluster.run(60 * SECOND);
    cluster.nodes[3].seeds.clear();
    cluster.start(3);
    cluster.converge(10 * SECOND);
}

#[test]
fn partitions_heal_however_long_they_lasted() {
    for (seed, cut_off) in SEEDS.zip([1, 2, 6].into_iter().cycle()) {
        let mut cluster = settled(12, seed);
        cluster.records = false;
        let lengths = [3 * SECOND, 7 * SECOND, 120 * SECOND, FORGET + 120 * SECOND];
        for length in lengths.into_iter().take(if seed < 3 { 4 } else { 3 }) {
            cluster.nodes[..cut_off].iter_mut().for_each(|node| node.side = 1);
            cluster.run(length);
            assert!(length < 60 * SECOND || cluster.is_converged());
            cluster.nodes.iter_mut().for_each(|node| node.side = 0);
            cluster.run(30 * SECOND);
            assert!(cluster.is_converged(), "seed {seed}, after {length:?}");
        }
    }
}

#[test]
fn a_node_that_was_cut_off_takes_nobody_down_on_its_return() {
    for seed in SEEDS {
        let mut cluster = settled(10, seed);
        cluster.nodes[9].side = 1;
        cluster.converge(60 * SECOND);
        cluster.nodes[9].side = 0;
        cluster.converge(15 * SECOND);
        cluster.run(30 * SECOND);
        let expected = [Event::Silent(identity(9)), Event::Up(me(&cluster, 9))];
        for node in 0..9 {
            assert_eq!(cluster.nodes[node].events, expected, "seed {seed}");
        }
    }
}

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
        let told = Event::Conflict(conflict.clone().into());
        for node in &cluster.nodes {
            assert_eq!(
                Vec::from_iter(node.membership().conflicts()),
                std::slice::from_ref(&conflict)
            );
            assert!(node.events.contains(&told));
        }
        for node in [0, 1, 2, 3] {
            assert_eq!(cluster.nodes[node].events, std::slice::from_ref(&told));
        }
        assert_eq!(cluster.nodes[0].sees(identity(2)), Some(conflict.first.run));

        cluster.stop(2);
        cluster.converge(SECOND);
        assert!(cluster.running().all(|node| node.membership().conflicts().count() == 0));
    }
}

#[test]
fn an_older_member_cannot_take_an_address_by_adding_it() {
    let mut cluster = settled(3, 1);
    cluster.start(2);
    cluster.run(30 * SECOND);
    take_events(&mut cluster, 1);
    let greedy = Member { addresses: vec![identity(0), identity(2)], ..member(0) };
    cluster.change(0, |membership| membership.update_self(greedy).unwrap());
    cluster.run(3 * SECOND);
    let conflict = cluster.nodes[1].membership().conflicts().next().unwrap();
    assert_eq!((conflict.address, conflict.first), (identity(2), me(&cluster, 2)));
    let without = Member { addresses: vec![identity(0)], ..me(&cluster, 0) };
    assert!(cluster.nodes[1].events.contains(&Event::Up(without)));
}

#[test]
fn a_key_is_rotated_one_node_at_a_time_with_no_event() {
    let (mut cluster, new) = (settled(5, 1), Key([2; 32]));
    for keys in [vec![KEY, new.clone()], vec![new]] {
        for node in 0..5 {
            cluster.change(node, |membership| membership.set_keys(&keys));
            cluster.run(20 * SECOND);
        }
    }
    expect_no_event(&cluster);
    let wrong = |cluster: &Simulator, node: usize| {
        cluster.nodes[node].membership().counters().refused(cluster::Refusal::WrongKey)
    };
    assert!((0..5).all(|node| wrong(&cluster, node) == 0));

    // It starts with the old key.
    cluster.start(4);
    cluster.run(30 * SECOND);
    assert!(wrong(&cluster, 0) > 0);
    assert_eq!(take_events(&mut cluster, 0), [Event::Silent(identity(4))]);
}
