//! Ethernet mode: the nodes as one switch.

use std::time::Duration;

use rctun::config::{Bulk, Encrypt};
use rctun::daemon::status::PeerState;
use rctun::packet::OFFLOAD_LEN;
use rctun::routing::{AGE_LIMIT, MAX_MACS};

use crate::support::cluster::{Cluster, Plan, SECOND};
use crate::support::host::{self, Host, ethernet, roomy};
use crate::support::pattern;

type Mac = [u8; 6];

const ALL: Mac = [0xff; 6];
const TAGS: [&[u8]; 3] = [&[], &[0x81, 0, 0xa0, 7], &[0x88, 0xa8, 0, 7, 0x81, 0, 0, 9]];

fn mac(number: usize) -> Mac {
    let [.., a, b, c] = number.to_be_bytes();
    [2, 0, 0, a, b, c]
}

/// A frame of an EtherType for experiments, behind an empty offload header.
fn frame(from: Mac, to: Mac, tags: &[u8], payload: usize) -> Vec<u8> {
    [&[0; OFFLOAD_LEN][..], &to, &from, tags, &[0x88, 0xb5], &pattern(payload, payload)].concat()
}

impl Cluster {
    /// Sends a frame from a lane of a host, and gives each host's index once for each copy there.
    fn switch(&mut self, host: usize, lane: usize, frame: &[u8]) -> Vec<usize> {
        self.tun(host, lane).waiting.push_back(frame.into());
        self.settle();
        let copies = |host| {
            self.delivered(host).iter().filter(|it| *it == frame).map(|_| host).collect::<Vec<_>>()
        };
        (0..3).flat_map(copies).collect()
    }

    fn reached(&mut self, host: usize, from: Mac, to: Mac) -> Vec<usize> {
        self.switch(host, 0, &frame(from, to, &[], 46))
    }

    fn warns_of(&self, host: usize, words: &str) -> bool {
        self.status(host).warnings.iter().any(|it| it.contains(words))
    }
}

fn two_lanes(host: &mut Host) {
    ethernet(host);
    host.config.tuning.lanes = Some(2);
}

#[test]
fn what_is_unknown_is_flooded_once_and_what_is_known_goes_to_one_peer() {
    let mut cluster = Plan::TRIO.up(two_lanes);
    assert_eq!(cluster.reached(0, mac(0), ALL), [1, 2]);
    assert_eq!(cluster.reached(0, mac(0), [1, 0, 0x5e, 0, 0, 1]), [1, 2]);
    assert_eq!(cluster.reached(0, mac(0), mac(1)), [1, 2]);
    assert_eq!(cluster.reached(1, mac(1), mac(0)), [0]);
    for lane in 0..2 {
        assert_eq!(cluster.switch(0, lane, &frame(mac(0), mac(1), &[], 46)), [1]);
    }
    let now = cluster.now;
    let peers = cluster.daemon(0).node.status_with_learnt(now).peers;
    assert_eq!((peers[0].learnt_count, peers[0].learnt[0].mac.as_str()), (1, "02:00:00:00:00:01"));
    assert_eq!((peers[1].learnt_count, peers[1].learnt.len()), (0, 0));
}

#[test]
fn any_one_frame_of_an_address_that_has_moved_tells_every_node() {
    let guest = mac(9);
    for tags in TAGS {
        let mut cluster = Plan::TRIO.up(two_lanes);
        (0..3).for_each(|host| _ = cluster.switch(host, 0, &frame(mac(host), ALL, tags, 46)));
        cluster.switch(1, 0, &frame(guest, ALL, tags, 46));
        for (now_on, left) in [(2, 1), (1, 2)] {
            // Host 0 gets no copy of this frame.
            cluster.tun(now_on, 1).waiting.push_back(frame(guest, mac(left), tags, 46));
            cluster.settle();
            let learning =
                [&[0; OFFLOAD_LEN][..], &guest, &guest, tags, &[0x90, 0], &[0; 46]].concat();
            assert_eq!(cluster.delivered(0), [learning]);
            for from in [0, left] {
                assert_eq!(cluster.switch(from, 0, &frame(mac(from), guest, tags, 50)), [now_on]);
            }
            cluster.tun(now_on, 0).waiting.push_back(frame(guest, mac(left), tags, 46));
            cluster.settle();
            assert_eq!(cluster.delivered(0).len(), 0, "it was told twice");
        }
        assert!(!cluster.warns_of(0, "flaps"));
    }
}

#[test]
fn a_peer_that_is_connecting_learns_of_a_move_once_it_has_connected() {
    for first_frame_to in [ALL, mac(1)] {
        let mut cluster = Plan::TRIO.up(ethernet);
        cluster.reached(1, mac(9), ALL);
        cluster.reached(1, mac(1), ALL);
        // Host 0 loses its connection, and cannot make another yet.
        cluster.rdma.disconnect(host::underlay(0, 0), host::underlay(2, 0));
        cluster.hosts[0].frozen = true;
        cluster.settle();
        assert_eq!(cluster.peer(2, 0).connections.len(), 0);
        assert_eq!(cluster.reached(2, mac(9), first_frame_to), [1]);
        cluster.hosts[0].frozen = false;
        cluster.converge(2 * SECOND);
        assert_eq!(cluster.reached(0, mac(0), mac(9)), [2]);
    }
}

#[test]
fn the_same_address_in_two_vlans_is_two_addresses() {
    let mut cluster = Plan::TRIO.up(ethernet);
    let [one, other] = [[0x81, 0, 0, 7], [0x81, 0, 0, 8]];
    cluster.switch(1, 0, &frame(mac(9), ALL, &one, 46));
    cluster.switch(2, 0, &frame(mac(9), ALL, &other, 46));
    // The first bits of a tag are a priority, and no part of the VLAN.
    for (tags, hosts) in
        [(&one[..], &[1][..]), (&other, &[2]), (TAGS[1], &[1]), (TAGS[2], &[1, 2]), (&[], &[1, 2])]
    {
        assert_eq!(cluster.switch(0, 0, &frame(mac(0), mac(9), tags, 46)), hosts);
    }
}

#[test]
fn frames_of_every_length_arrive_whole_on_every_device_and_under_every_setting() {
    let settings: [fn(&mut Host); 3] = [
        |_| (),
        |host| host.config.tuning.bulk = Bulk::Write,
        |host| host.set_encrypt(Encrypt::Require),
    ];
    for pair in Plan::every_pair() {
        for adjust in settings {
            let mut cluster = Plan { hosts: 3, ..pair }.up(|host| {
                ethernet(host);
                adjust(host);
            });
            for (tags, payload) in
                TAGS.into_iter().flat_map(|it| [0, 46, 4000, 65_520].map(|len| (it, len)))
            {
                assert_eq!(cluster.switch(1, 0, &frame(mac(1), ALL, tags, payload)), [0, 2]);
                assert_eq!(cluster.switch(0, 0, &frame(mac(0), mac(1), tags, payload)), [1]);
            }
        }
    }
}

#[test]
fn a_frame_that_is_too_long_for_one_peer_is_counted_and_reaches_the_other() {
    let mut cluster = Plan::TRIO.up(|host| {
        ethernet(host);
        host.config.interface.mtu = if host.index == 2 { 1500 } else { 9000 };
    });
    assert_eq!(cluster.switch(0, 0, &frame(mac(0), ALL, TAGS[2], 1500)), [1, 2]);
    assert_eq!(cluster.switch(0, 0, &frame(mac(0), ALL, &[], 1501)), [1]);
    assert_eq!(cluster.peer(0, 2).drops["too_big"], 1);
}

#[test]
fn bad_frames_are_counted_and_cost_no_connection() {
    let mut cluster = Plan::TRIO.up(ethernet);
    assert_eq!(cluster.switch(0, 0, &frame(mac(0), ALL, &[], 0)[..OFFLOAD_LEN + 13]), [0; 0]);
    assert_eq!(cluster.reached(0, ALL, mac(1)), [0; 0]);
    assert_eq!([cluster.drops(0), cluster.drops(1)], [[("malformed", 1)], [("foreign_source", 1)]]);
    assert_eq!(cluster.reached(1, mac(1), ALL), [0, 2]);
    assert_eq!(cluster.peer(0, 1).connects, 1);
}

#[test]
fn an_address_ages_only_while_it_is_silent() {
    let mut cluster = Plan::TRIO.up(ethernet);
    cluster.reached(1, mac(1), ALL);
    cluster.reached(1, mac(9), ALL);
    cluster.run(AGE_LIMIT - SECOND);
    cluster.reached(1, mac(1), ALL);
    assert_eq!(cluster.reached(0, mac(0), mac(9)), [1]);
    cluster.run(5 * SECOND);
    assert_eq!(cluster.reached(0, mac(0), mac(9)), [1, 2]);
    assert_eq!(cluster.reached(0, mac(0), mac(1)), [1]);
    assert_eq!(cluster.peer(0, 1).learnt_count, 1);
}

#[test]
fn frames_for_the_addresses_of_a_dead_peer_are_flooded() {
    let mut cluster = Plan::TRIO.up(ethernet);
    cluster.reached(1, mac(9), ALL);
    cluster.kill(1);
    cluster.run(30 * SECOND);
    assert_eq!(cluster.reached(0, mac(0), mac(9)), [2]);
}

#[test]
fn an_address_that_flaps_is_a_warning_while_it_does() {
    let mut cluster = Plan::TRIO.up(ethernet);
    (0..6).for_each(|n| _ = cluster.reached(1 + n % 2, mac(9), ALL));
    assert!(cluster.warns_of(0, "02:00:00:00:00:09 flaps between peer host0001 and peer host0002"));
    assert!(cluster.warns_of(1, "flaps between this node and peer host0002"));
    cluster.run(40 * SECOND);
    assert!(!cluster.warns_of(0, "flaps"));
}

#[test]
fn a_flood_of_new_addresses_is_bounded_and_costs_the_other_peers_nothing() {
    let mut cluster = Plan::TRIO.up(two_lanes);
    cluster.reached(0, mac(0), ALL);
    cluster.reached(2, mac(2), ALL);
    for first in (100..).step_by(100).take(2 * MAX_MACS / 100) {
        let frames = (first..first + 100).map(|n| frame(mac(n), mac(0), &[], 46));
        cluster.tun(1, 0).waiting.extend(frames);
        cluster.run(Duration::from_millis(50));
        assert_eq!(cluster.delivered(0).len(), 100);
    }
    assert_eq!(cluster.peer(0, 1).learnt_count, MAX_MACS as u64);
    assert!(cluster.warns_of(0, "peer host0001 has 4096 MAC addresses"));
    cluster.reached(2, mac(3), ALL);
    for (to, hosts) in [(2, &[2][..]), (3, &[2]), (100, &[1]), (8000, &[1, 2])] {
        assert_eq!(cluster.switch(0, 1, &frame(mac(0), mac(to), &[], 46)), hosts);
    }
    // An address that moves behind the full peer must not stay where it was.
    cluster.reached(1, mac(3), ALL);
    assert_eq!(cluster.reached(0, mac(0), mac(3)), [1, 2]);
}

#[test]
fn a_flood_of_broadcasts_is_bounded_and_costs_the_others_nothing() {
    let mut cluster = Plan::TRIO.up(|host| {
        ethernet(host);
        roomy(host);
    });
    cluster.reached(0, mac(0), ALL);
    let mut flood = |sources: usize, count: usize| {
        for n in (0..count).step_by(50) {
            let frames = (n..n + 50).map(|n| frame(mac(100 + n % sources), ALL, &[], 46));
            cluster.tun(1, 0).waiting.extend(frames);
            cluster.settle();
        }
        let broadcasts =
            cluster.delivered(0).into_iter().filter(|it| it[OFFLOAD_LEN..].starts_with(&ALL));
        (broadcasts.count(), cluster.drops(1))
    };
    assert_eq!(flood(1, 3000), (1000, vec![("flood_limit", 2000)]));
    // Many sources together meet the receiver's limit.
    assert_eq!(flood(50, 6000).0, 4000);
    assert!(cluster.peer(0, 1).drops["flood_limit"] > 0);
    assert_eq!(cluster.reached(2, mac(2), ALL), [0, 1]);
    assert_eq!(cluster.reached(1, mac(100), mac(0)), [0]);
    let spanning_tree = [1, 0x80, 0xc2, 0, 0, 0];
    assert_eq!(cluster.reached(1, mac(100), spanning_tree), [0, 2]);
    // Both limits on broadcasts are used up, and neither ARP nor multicast shares them.
    let mut arp = frame(mac(100), ALL, &[], 46);
    arp[OFFLOAD_LEN + 12..][..2].copy_from_slice(&[8, 6]);
    assert_eq!(cluster.switch(1, 0, &arp), [0, 2]);
    assert_eq!(cluster.reached(1, mac(100), [1, 0, 0x5e, 0, 0, 1]), [0, 2]);
    cluster.run(SECOND);
    assert_eq!(cluster.reached(1, mac(100), ALL), [0, 2]);
}

#[test]
fn nodes_of_different_modes_refuse_each_other_and_both_say_why() {
    let mut cluster = Plan::PAIR.started(|host| {
        if host.index == 0 {
            ethernet(host);
        }
    });
    cluster.run(300 * SECOND);
    for (host, words) in
        [(0, "this node has mode = \"ethernet\""), (1, "the peer has mode = \"ethernet\"")]
    {
        let peer = cluster.peer(host, 1 - host);
        assert_ne!(peer.state, PeerState::Up);
        assert!(peer.problems[0].contains(words), "{peer:?}");
        assert!(cluster.status(host).refusals["mode"] > 0);
    }
}

#[test]
fn members_connect_without_traffic_and_stay_connected() {
    let mut cluster = Plan::TRIO.started(|host| {
        ethernet(host);
        host::member(host);
        host.config.interface.identity = Some(host::overlay(host.index));
        host.config.interface.addresses.clear();
    });
    cluster.run(10 * SECOND);
    assert_eq!(cluster.reached(2, mac(2), ALL), [0, 1]);
    let connects = cluster.peer(1, 2).connects;
    cluster.run(600 * SECOND);
    assert_eq!((cluster.peer(1, 2).state, cluster.peer(1, 2).connects), (PeerState::Up, connects));
    cluster.kill(2);
    cluster.run(60 * SECOND);
    cluster.start(2);
    cluster.run(10 * SECOND);
    assert_eq!(cluster.reached(1, mac(1), ALL), [0, 2]);
}
