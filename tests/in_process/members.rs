//! Whole nodes in a `[cluster]`: members become peers, connect on demand, and part when idle.

use std::net::IpAddr;
use std::time::SystemTime;

use rctun::cluster::FORGET;
use rctun::config::{self, Encrypt, Key};
use rctun::daemon::status::PeerState::{self, Down, Idle, Left, Unreachable, Up};
use rctun::packet::OFFLOAD_LEN;
use rctun_testkit::Options;

use crate::support::cluster::{Cluster, Plan, SECOND};
use crate::support::host::{self, Host, overlay, overlay6, underlay};
use crate::support::ip;
use crate::support::tun::Packet;

pub fn joined(plan: Plan, mut adjust: impl FnMut(&mut Host)) -> Cluster {
    let mut cluster = plan.started(|host| {
        host::member(host);
        adjust(host);
    });
    cluster.run(SECOND);
    cluster
}

pub fn settings(host: &mut Host) -> &mut config::Cluster {
    host.config.cluster.as_mut().unwrap()
}

pub fn states(cluster: &Cluster, host: usize) -> Vec<PeerState> {
    cluster.status(host).peers.iter().map(|peer| peer.state).collect()
}

#[test]
fn a_member_is_connected_by_its_first_packets_and_parted_from_when_idle() {
    for plan in Plan::every_pair() {
        let mut cluster =
            joined(Plan { hosts: 3, ..plan }, |host| host.config.tuning.lanes = Some(2));
        (0..3).for_each(|host| assert_eq!(states(&cluster, host), [Idle; 2]));
        (0..3).for_each(|host| cluster.check_whole(host));
        for _ in 0..2 {
            cluster.pass(1, 2, &[[100; 200].as_slice(), &[65_000; 4]].concat());
            cluster.ping(1, 2);
            assert_eq!([states(&cluster, 0), states(&cluster, 1)], [[Idle, Idle], [Idle, Up]]);
            cluster.run(290 * SECOND);
            cluster.pass(2, 1, &[100]);
            cluster.run(290 * SECOND);
            assert_eq!(cluster.peer(1, 2).state, Up);
            cluster.run(90 * SECOND);
            assert_eq!(states(&cluster, 1), [Idle; 2]);
            (0..3).for_each(|host| cluster.check_whole(host));
        }
        for (host, other) in [(1, 2), (2, 1)] {
            let peer = cluster.peer(host, other);
            assert_eq!((peer.connects, peer.last_error, cluster.drops(host)), (4, None, vec![]));
        }
    }
}

/// Each round's first connection is replaced, and still drains when the next round begins.
#[test]
fn an_idle_member_is_called_at_once_however_brief_its_last_connections_were() {
    let mut cluster = joined(Plan::PAIR, |host| settings(host).idle_timeout = Some(SECOND));
    for encrypt in [Encrypt::Off, Encrypt::Prefer].repeat(4) {
        cluster.pass(0, 1, &[100]);
        for host in [1, 0] {
            cluster.hosts[host].set_encrypt(encrypt);
            cluster.reload(host);
            cluster.settle();
        }
        assert!(cluster.run_until(2 * SECOND, |it| states(it, 0) == [Idle]));
    }
}

/// A packet is offered on each side at a random step of the parting.
#[test]
fn parting_loses_no_packet_whenever_one_comes() {
    let mut reconnects = 0;
    for seed in 0..200 {
        let plan = Plan { options: Options::stepped(seed), ..Plan::PAIR };
        let mut cluster = joined(plan, |host| {
            host.config.tuning.lanes = Some(2);
            settings(host).idle_timeout =
                Some(SECOND * (1 + u32::from(host.index as u64 > seed % 2)));
        });
        cluster.ping(0, 1);
        cluster.run(SECOND * 9 / 10);
        cluster.now += SECOND / 2;
        let (mut sent, when) = ([vec![], vec![]], [(); 2].map(|()| cluster.rng.usize(..12)));
        for step in 0..12 {
            for host in 0..2 {
                if step == when[host] {
                    sent[1 - host] = cluster.offer_all(host, 1 - host, &[100, 60_000, 60_000, 100]);
                }
                if cluster.rng.usize(..4) > 0 {
                    cluster.hosts[host].turn(cluster.now);
                }
            }
            cluster.rdma.settle();
        }
        cluster.run(SECOND * 9 / 10);
        (0..2).for_each(|host| cluster.expect(host, &sent[host]));
        reconnects += usize::from(cluster.peer(0, 1).connects > 2);
    }
    assert!(reconnects > 100, "only {reconnects} runs parted");
}

#[test]
fn a_timeout_of_zero_on_one_side_or_a_listed_entry_keeps_the_connection() {
    let mut cluster = joined(Plan::TRIO, |host| match host.index {
        0 => host.config.peers.push(config::Peer { name: "listed".into(), ..host::entry(2, 1) }),
        1 => settings(host).idle_timeout = None,
        _ => {}
    });
    cluster.ping(1, 2);
    cluster.run(1000 * SECOND);
    let peers = cluster.status(0).peers;
    let peers = Vec::from_iter(peers.iter().map(|it| (it.name.as_str(), it.member, it.state)));
    assert_eq!(peers, [("host0001", true, Idle), ("listed", false, Up)]);
    assert_eq!(states(&cluster, 2), [Up; 2]);

    cluster.hosts[0].config.peers.clear();
    cluster.reload(0);
    cluster.run(SECOND);
    assert!(cluster.peer(0, 2).member);
    cluster.ping(0, 2);
    cluster.hosts[0].config.peers.push(host::entry(2, 1));
    cluster.reload(0);
    cluster.run(SECOND);
    assert_eq!((cluster.peer(0, 2).member, cluster.status(0).peers.len()), (false, 2));
    cluster.ping(0, 2);
}

#[test]
fn packets_wait_for_a_listed_member_that_stops_before_its_first_connection() {
    let mut cluster = joined(Plan::PAIR, |_| ());
    cluster.hosts[0].config.peers.push(host::entry(1, 1));
    cluster.reload(0);
    cluster.stop(1);
    let sent = cluster.offer_all(0, 1, &[100]);
    cluster.run(8 * SECOND);
    cluster.start(1);
    cluster.run(SECOND);
    cluster.expect(1, &sent);
}

#[test]
fn a_member_that_stops_has_left_and_one_that_dies_is_down_until_it_is_back() {
    let mut cluster = joined(Plan::TRIO, |_| ());
    cluster.ping(1, 0);
    cluster.ping(1, 2);
    cluster.stop(2);
    assert_eq!(states(&cluster, 1), [Up, Left]);
    cluster.hosts[0].frozen = true;
    cluster.run(20 * SECOND);
    assert_eq!(states(&cluster, 1), [Down, Left]);
    cluster.offer_all(1, 0, &[100]);
    cluster.settle();
    assert_eq!((cluster.drops(1), cluster.delivered(1).len()), (vec![("peer_down", 1)], 1));

    cluster.kill(0);
    [0, 2].into_iter().for_each(|host| cluster.start(host));
    cluster.run(3 * SECOND);
    // A member whose connection was lost is not taken for reachable without a new one.
    assert_eq!([states(&cluster, 1), states(&cluster, 2)], [[Up, Idle], [Idle; 2]]);
    cluster.ping(1, 0);
    cluster.ping(1, 2);
}

#[test]
fn a_working_connection_keeps_a_member_that_gossip_has_lost_even_across_a_parting() {
    let mut cluster = joined(Plan::PAIR, |host| host.config.interface.mtu = 1500);
    cluster.ping(0, 1);
    cluster.udp_cuts.extend([(0, 1), (1, 0)]);
    cluster.run(FORGET + 100 * SECOND);
    assert_eq!((cluster.status(0).cluster.unwrap().members, states(&cluster, 0)), (0, vec![Up]));
    cluster.hosts[0].config.interface.mtu = 9000;
    cluster.reload(0);
    cluster.pass(0, 1, &[100]);
}

#[test]
fn packets_for_a_member_that_answers_no_call_are_refused_after_the_wait() {
    let mut cluster = joined(Plan::PAIR, |_| ());
    cluster.rdma.cut(underlay(0, 0), underlay(1, 0));
    cluster.offer_all(0, 1, &[65_000; 10]);
    cluster.run(SECOND);
    assert_eq!((states(&cluster, 0), cluster.drops(0)), (vec![PeerState::Connecting], vec![]));
    assert_eq!(cluster.delivered(0).len(), 0);
    cluster.run(10 * SECOND);
    assert_eq!((cluster.drops(0), cluster.delivered(0).len()), (vec![("peer_down", 10)], 10));
    assert_eq!(states(&cluster, 0), [Unreachable]);
    cluster.stop(0);
}

#[test]
fn housekeeping_connects_nobody_a_group_its_listeners_and_a_broadcast_all() {
    let mut cluster = joined(Plan { hosts: 4, ..Plan::PAIR }, |_| ());
    for (host, groups) in [(1, vec![ip("233.252.0.1")]), (2, vec![]), (3, vec![])] {
        cluster.daemon(host).node.set_own_groups(Some(groups));
    }
    cluster.run(SECOND);
    // IGMP, MLD and a router solicitation: where the protocol is, its number, and the first byte after.
    for (from, to, at, protocol, first) in [
        (overlay(0), "224.0.0.22", 9, 2, 0x22),
        (overlay6(0), "ff02::16", 6, 0, 58),
        (overlay6(0), "ff02::2", 6, 58, 133),
    ] {
        let mut frame = Packet { from, to: ip(to), ..cluster.packet(0, 0, 100) }.frame();
        frame[OFFLOAD_LEN + at] = protocol;
        frame[OFFLOAD_LEN + if from.is_ipv4() { 20 } else { 40 }] = first;
        cluster.tun(0, 0).waiting.push_back(frame);
    }
    cluster.run(SECOND);
    assert_eq!((states(&cluster, 0), cluster.drops(0)), (vec![Idle; 3], vec![]));
    assert_eq!(cluster.receivers(0, ip("233.252.0.1")), [1]);
    assert_eq!(states(&cluster, 0), [Up, Idle, Idle]);

    let packet = Packet { to: ip("198.51.100.255"), ..cluster.packet(0, 0, 100) };
    let frame = cluster.offer(0, packet);
    (1..4).for_each(|host| cluster.expect(host, std::slice::from_ref(&frame)));
}

fn offer_udp(cluster: &mut Cluster, to: IpAddr, port: u16) -> Vec<u8> {
    let (from, ip_len) = if to.is_ipv4() { (overlay(0), 20) } else { (overlay6(0), 40) };
    let mut frame = Packet { from, to, ..cluster.packet(0, 0, 100) }.frame();
    frame[OFFLOAD_LEN + ip_len + 2..][..2].copy_from_slice(&port.to_be_bytes());
    cluster.tun(0, 0).waiting.push_back(frame.clone());
    frame
}

#[test]
fn mdns_and_llmnr_neither_make_nor_keep_a_connection() {
    let queries =
        [("224.0.0.251", 5353), ("ff02::fb", 5353), ("224.0.0.252", 5355), ("ff02::1:3", 5355)];
    // Only one side has a short timeout, so the sender's count and the receiver's are each tested.
    for impatient in 0..2 {
        let mut cluster = joined(Plan::TRIO, |host| {
            settings(host).idle_timeout =
                Some(SECOND * if host.index == impatient { 10 } else { 1000 });
        });
        cluster.ping(0, 1);
        for second in 0..15 {
            let frames = queries.map(|(group, port)| offer_udp(&mut cluster, ip(group), port));
            if second < 9 {
                cluster.expect_flows(1, &frames);
            }
            cluster.run(SECOND);
        }
        assert_eq!((states(&cluster, 0), cluster.drops(0)), (vec![Idle; 2], vec![]));
        assert_eq!([1, 2].map(|host| cluster.peer(0, host).connects), [1, 0]);
        cluster.delivered(1);

        // Another port, another group and unicast are ordinary traffic.
        for (to, port) in [(ip("224.0.0.251"), 5355), (ip("ff02::1"), 5353), (overlay(1), 5353)] {
            for _ in 0..15 {
                let frame = offer_udp(&mut cluster, to, port);
                cluster.expect(1, &[frame]);
                cluster.run(SECOND);
            }
        }
        assert_eq!(cluster.peer(0, 1).connects, 2);
    }
}

#[test]
fn an_idle_member_is_reached_at_its_floating_address() {
    let shared = ip("198.51.100.200");
    let mut cluster =
        joined(Plan::TRIO, |host| host.config.interface.floating = vec![shared.into()]);
    for (holder, clock) in [(1, 5), (2, 1)] {
        cluster
            .daemon(holder)
            .node
            .set_own_addresses([shared], SystemTime::UNIX_EPOCH + clock * SECOND);
        cluster.run(SECOND);
        assert_eq!(cluster.peer(0, holder).state, Idle);
        assert_eq!(cluster.receivers(0, shared), [holder]);
        cluster.run(400 * SECOND);
        assert_eq!(cluster.peer(0, holder).floating, [shared]);
    }
    cluster.kill(2);
    cluster.run(20 * SECOND);
    assert_eq!(cluster.receivers(0, shared), [1]);
}

#[test]
fn an_advertised_prefix_needs_accepting_and_moves_when_its_member_dies() {
    let prefixes = |text: &str| Vec::from_iter(text.split(' ').map(|it| it.parse().unwrap()));
    let mut cluster = joined(Plan::TRIO, |host| match host.index {
        0 => settings(host).accept = prefixes("203.0.113.0/24"),
        _ => settings(host).advertise = prefixes("203.0.113.0/25 198.18.0.0/24"),
    });
    let [accepted, refused] = ["203.0.113.9", "198.18.0.9"].map(ip);
    assert!(cluster.daemon(0).node.take_route_change());
    assert_eq!([accepted, refused].map(|it| cluster.receivers(0, it)), [vec![1], vec![]]);
    let problems = cluster.peer(0, 1).problems;
    assert!(
        matches!(&problems[..], [it] if it.contains("198.18.0.0/24, which is refused: it is outside cluster.accept"))
    );

    cluster.kill(1);
    cluster.run(20 * SECOND);
    assert_eq!(cluster.receivers(0, accepted), [2]);
    settings(&mut cluster.hosts[0]).accept = prefixes("198.18.0.0/15");
    cluster.reload(0);
    assert_eq!([accepted, refused].map(|it| cluster.receivers(0, it)), [vec![], vec![2]]);
    assert_eq!(cluster.peer(0, 2).connects, 1);
}

#[test]
fn the_second_member_with_an_address_is_told_so_and_refused() {
    let mut cluster = Plan::TRIO.mesh(host::member);
    cluster.hosts[2].config.interface.addresses =
        cluster.hosts[1].config.interface.addresses.clone();
    for host in 0..3 {
        cluster.start(host);
        cluster.run(2 * SECOND);
    }
    for (host, words) in
        [(0, "member host0001 at"), (1, "this node had it first"), (2, "give this node another")]
    {
        let warnings = cluster.status(host).warnings;
        assert!(warnings.iter().any(|it| it.contains(words)), "{warnings:?}");
    }
    let packet = cluster.packet(1, 0, 100);
    cluster.offer(2, packet);
    cluster.run(4 * SECOND);
    assert_eq!(cluster.delivered(0).len(), 0);
    assert!(cluster.status(0).refusals["duplicate"] > 0);
    assert_eq!(cluster.receivers(0, overlay(1)), [1]);
}

#[test]
fn equal_names_foreign_addresses_and_a_wrong_key_are_each_explained() {
    let mut cluster = joined(Plan { hosts: 5, ..Plan::PAIR }, |host| match host.index {
        1 | 2 => settings(host).name = Some("twin".into()),
        3 => host.config.interface.addresses = vec!["203.0.113.4/24".parse().unwrap()],
        4 => host.keys = vec![Key([2; 32])],
        _ => {}
    });
    cluster.run(5 * SECOND);
    let status = cluster.status(0);
    let names = Vec::from_iter(status.peers.iter().map(|it| it.name.as_str()));
    assert_eq!(names, ["twin@198.51.100.2", "twin@198.51.100.3"]);
    assert!(
        matches!(&status.warnings[..], [key, address] if key.contains(&format!("{} has another key", underlay(4, 0)))
            && address.contains("host0003: its address 203.0.113.4 is refused"))
    );
    assert!(status.cluster.unwrap().refused["wrong_key"] > 0);
    let stranger = cluster.status(4);
    assert!(stranger.cluster.unwrap().searching && stranger.warnings[0].contains("another key"));
}

#[test]
fn a_cluster_is_joined_by_name_and_left_and_joined_again_by_reloads() {
    let mut cluster = Plan::PAIR.mesh(host::member);
    settings(&mut cluster.hosts[1]).join = vec!["first".parse().unwrap()];
    (0..2).for_each(|host| cluster.start(host));
    for _ in 0..2 {
        let (now, node) = (cluster.now, &mut cluster.daemon(1).node);
        assert_eq!(Vec::from_iter(std::iter::from_fn(|| node.next_lookup())), ["first"]);
        node.name_resolved("first", Ok(vec![underlay(0, 0)]), now);
        cluster.run(SECOND);
        cluster.ping(0, 1);

        let settings = cluster.hosts[1].config.cluster.take();
        cluster.reload(1);
        cluster.settle();
        assert_eq!([states(&cluster, 0), states(&cluster, 1)], [vec![Left], vec![]]);
        cluster.hosts[1].config.cluster = settings;
        cluster.reload(1);
    }
}

#[test]
fn the_last_advertiser_keeps_its_prefix_while_silent_and_a_reload_may_drop_all_at_once() {
    let prefix = "203.0.113.0/25".parse().unwrap();
    let mut cluster = joined(Plan::TRIO, |host| match host.index {
        0 => {
            settings(host).accept = vec![prefix];
            host.config.peers = vec![host::entry(7, 1), host::entry(2, 1)];
        }
        _ => settings(host).advertise = vec![prefix],
    });
    cluster.kill(1);
    cluster.kill(2);
    cluster.run(20 * SECOND);
    let silent = cluster.peer(0, 1);
    assert!(silent.state == Down && silent.allowed_ips.contains(&prefix));

    (cluster.hosts[0].config.cluster, cluster.hosts[0].config.peers) = (None, Vec::new());
    cluster.reload(0);
    assert_eq!(states(&cluster, 0), []);
}

#[test]
fn a_member_inside_a_listed_prefix_cannot_lower_its_encrypt() {
    let mut cluster = joined(Plan::PAIR, |host| {
        let (allowed_ips, encrypt) = (vec!["0.0.0.0/0".parse().unwrap()], config::Encrypt::Require);
        let gateway =
            config::Peer { endpoints: Vec::new(), allowed_ips, encrypt, ..host::entry(7, 1) };
        host.config.peers.extend((host.index == 0).then_some(gateway));
    });
    cluster.offer_all(0, 1, &[100]);
    cluster.run(4 * SECOND);
    assert_eq!(cluster.delivered(1).len(), 0);
    assert!(cluster.peer(0, 1).last_error.unwrap().contains("encryption is required here"));
}

#[test]
fn packets_wait_for_a_floating_address_that_its_member_took_just_before_a_restart() {
    let shared = ip("198.51.100.200");
    let mut cluster =
        joined(Plan::PAIR, |host| host.config.interface.floating = vec![shared.into()]);
    cluster.run(5 * SECOND);
    cluster.daemon(1).node.set_own_addresses([shared], SystemTime::UNIX_EPOCH);
    // Only the farewell tells of the address.
    let now = cluster.now;
    cluster.hosts[1].turn(now);
    while cluster.daemon(1).node.next_gossip().is_some() {}
    cluster.stop(1);
    let packet = Packet { to: shared, ..cluster.packet(0, 0, 100) };
    let frame = cluster.offer(0, packet);
    cluster.run(SECOND);
    cluster.start_with(1, |node| node.set_own_addresses([shared], SystemTime::UNIX_EPOCH));
    cluster.run(SECOND);
    cluster.expect(1, &[frame]);
}

#[test]
fn a_listed_peer_is_called_as_soon_as_gossip_hears_of_its_restart() {
    let mut cluster = joined(Plan::PAIR, |host| {
        host.config.peers.extend((host.index == 0).then(|| host::entry(1, 1)));
    });
    cluster.stop(1);
    let frames = cluster.offer_all(0, 1, &[100]);
    cluster.run(9 * SECOND);
    cluster.start(1);
    cluster.run(SECOND / 10);
    cluster.expect(1, &frames);
}

#[test]
fn the_first_broadcast_after_a_restart_reaches_listed_peers_and_members() {
    let mut cluster = joined(Plan::TRIO, |host| {
        host.config.peers.extend((host.index == 1).then(|| host::entry(2, 1)));
    });
    let contacts = cluster.daemon(1).node.contacts();
    cluster.stop(1);
    cluster.start_with(1, |node| node.set_contacts(contacts));
    let packet = Packet { to: ip("198.51.100.255"), ..cluster.packet(1, 1, 100) };
    let frame = cluster.offer(1, packet);
    cluster.run(SECOND);
    for host in [0, 2] {
        cluster.expect(host, std::slice::from_ref(&frame));
    }
}

#[test]
fn an_idle_member_keeps_its_floating_address_when_it_becomes_a_listed_peer() {
    let shared = ip("198.51.100.200");
    let mut cluster =
        joined(Plan::PAIR, |host| host.config.interface.floating = vec![shared.into()]);
    cluster.daemon(1).node.set_own_addresses([shared], SystemTime::UNIX_EPOCH);
    cluster.run(5 * SECOND);
    cluster.hosts[0].config.peers.push(host::entry(1, 1));
    cluster.reload(0);
    assert_eq!(cluster.receivers(0, shared), [1]);
}
