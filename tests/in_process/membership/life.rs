//! Members join, change, leave, die, restart and lose contact.

use std::net::IpAddr;
use std::time::{Duration, SystemTime};

use rctun::cluster::{self, Event, FORGET, Member, Presence};
use rctun::config::Key;
use rctun::routing::FloatingClaim;
use rctun_testkit::gossip::{KEY, Simulator, identity, socket};

use super::{SEEDS, expect_no_event, me, settled, settled_with, take_events};
use crate::support::cluster::SECOND;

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
    record.serial = Some(7);
    record.join_digest = 8;
    record.name = "n".repeat(cluster::MAX_NAME);
    record.addresses.extend(addresses(0x2001, cluster::MAX_ADDRESSES - 1));
    record.endpoints.extend(addresses(0xfd00, cluster::MAX_ENDPOINTS - 1));
    record.advertise =
        addresses(0xfd01, cluster::MAX_ADVERTISED).into_iter().map(Into::into).collect();
    record.floating = addresses(0xfd02, cluster::MAX_FLOATING)
        .into_iter()
        .map(|address| FloatingClaim { address, stamp: 1 })
        .collect();
    for (groups, fit) in [(1, true), (cluster::MAX_GROUPS, false)] {
        record.groups = Some(addresses(0xff05, groups));
        cluster.change(4, |gossip| gossip.update_self(record.clone()).unwrap());
        cluster.run(3 * SECOND);
        let seen = if fit { record.clone() } else { Member { groups: None, ..record.clone() } };
        for node in 0..4 {
            assert_eq!(take_events(&mut cluster, node), [Event::Up(seen.clone())]);
        }
    }
    record.name.push('n');
    cluster.change(4, |gossip| assert!(gossip.update_self(record).is_err()));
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

/// The two that restart meet each other first, and so date their runs by their own clocks.
#[test]
fn a_restart_replaces_the_old_run_at_once_though_its_clock_was_never_set() {
    for seed in SEEDS {
        let mut cluster = settled(3, seed);
        cluster.nodes[2].side = 1;
        for node in 0..2 {
            cluster.nodes[node].wall = SystemTime::UNIX_EPOCH;
            cluster.start(node);
        }
        cluster.run(SECOND / 2);
        cluster.nodes[2].side = 0;
        cluster.change(0, |gossip| gossip.set_seeds(vec![socket(2)]));
        cluster.converge(3 * SECOND);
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
fn a_key_is_rotated_one_node_at_a_time_and_only_the_fingerprints_change() {
    let (mut cluster, new) = (settled(5, 1), Key([2; 32]));
    for keys in [vec![KEY, new.clone()], vec![new]] {
        for node in 0..5 {
            cluster.change(node, |gossip| gossip.set_keys(&keys));
            cluster.run(20 * SECOND);
            assert_eq!(me(&cluster, node).key_fingerprints.len(), keys.len());
            for other in (0..5).filter(|&other| other != node) {
                assert_eq!(take_events(&mut cluster, other), [Event::Up(me(&cluster, node))]);
            }
        }
    }
    expect_no_event(&cluster);
    let wrong = |cluster: &Simulator, node: usize| {
        cluster.nodes[node].gossip().counters().refused(cluster::Refusal::WrongKey)
    };
    assert!((0..5).all(|node| wrong(&cluster, node) == 0));

    // It starts with the old key.
    cluster.start(4);
    cluster.run(30 * SECOND);
    assert!(wrong(&cluster, 0) > 0);
    assert_eq!(take_events(&mut cluster, 0), [Event::Silent(identity(4))]);
}

#[test]
fn a_member_reads_as_its_last_event_told_until_it_is_forgotten() {
    let mut cluster = settled(3, 1);
    let (silent, left) = (me(&cluster, 1), me(&cluster, 2));
    let seen = |cluster: &Simulator, node| cluster.nodes[0].gossip().member(identity(node));
    assert_eq!(seen(&cluster, 0), None);

    let renamed = Member { name: "renamed".into(), ..left.clone() };
    cluster.change(2, |gossip| gossip.update_self(renamed.clone()).unwrap());
    cluster.stop(2);
    let farewell = cluster.sent.iter().find(|it| it.to == socket(0)).unwrap().clone();
    let now = cluster.now();
    cluster.change(0, |gossip| {
        gossip.receive(socket(2), &farewell.bytes, now);
        assert_eq!(gossip.member(identity(2)), Some((left.clone(), Presence::Live)));
    });
    assert_eq!(seen(&cluster, 2), Some((renamed, Presence::Left)));
    cluster.kill(1);
    cluster.run(FORGET - SECOND);
    assert_eq!(seen(&cluster, 1), Some((silent, Presence::Silent)));
    assert!(cluster.nodes[0].gossip().identities().eq([1, 2].map(identity)));
    let knows = |cluster: &Simulator| {
        [0, 1, 2, 3].map(|node| cluster.nodes[0].gossip().knows_socket(socket(node)))
    };
    assert_eq!(knows(&cluster), [true, true, true, false]);

    cluster.run(30 * SECOND);
    let [one, two] = [1, 2].map(identity);
    let events =
        [Event::Left(two), Event::Silent(one), Event::Forgotten(two), Event::Forgotten(one)];
    assert_eq!(cluster.nodes[0].events, events);
    assert_eq!(cluster.nodes[0].gossip().identities().count(), 0);
    assert_eq!(knows(&cluster), [true, false, false, false]);
}

#[test]
fn a_working_connection_keeps_a_silent_member_known_and_greeted() {
    let mut cluster = settled(3, 1);
    cluster.change(0, |gossip| gossip.set_connected(identity(2), true));
    cluster.kill(2);
    cluster.run(FORGET * 3 / 2);
    assert_eq!(take_events(&mut cluster, 0), [Event::Silent(identity(2))]);
    assert_eq!(cluster.nodes[1].events.last(), Some(&Event::Forgotten(identity(2))));
    cluster.sent.clear();
    cluster.run(10 * SECOND);
    assert!(cluster.sent.iter().any(|it| it.to == socket(2)));

    cluster.change(0, |gossip| gossip.set_connected(identity(2), false));
    cluster.run(FORGET - SECOND);
    assert_eq!(cluster.nodes[0].events, []);
    cluster.run(2 * SECOND);
    assert_eq!(cluster.nodes[0].events, [Event::Forgotten(identity(2))]);
}

#[test]
fn a_seed_is_live_by_its_socket_or_by_the_run_that_answered() {
    // Node 1 answers at an address that it does not give out.
    let mut cluster = settled_with(4, 1, |cluster| {
        cluster.nodes[1].member.endpoints = vec![socket(9).ip()];
        cluster.nodes[2].seeds = vec![socket(0)];
        cluster.nodes[3].seeds = vec![socket(1)];
    });
    let has_seed =
        |cluster: &Simulator| [2, 3].map(|it| cluster.nodes[it].gossip().has_live_seed());
    assert_eq!(has_seed(&cluster), [true, true]);
    cluster.stop(1);
    cluster.run(15 * SECOND);
    assert_eq!(has_seed(&cluster), [true, false]);
    cluster.stop(0);
    cluster.run(SECOND);
    assert_eq!(has_seed(&cluster), [false, false]);
}
