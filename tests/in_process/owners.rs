//! Who gets an address or a prefix that several nodes could have.

use std::net::IpAddr;
use std::time::SystemTime;

use ipnet::IpNet;
use rctun::config;
use rctun::daemon::status::PeerState::{Down, Idle, Unreachable};
use rctun::routing::{Change, Gateway, NextHop};

use crate::members::{joined, settings, states};
use crate::support::cluster::{Cluster, Plan, SECOND};
use crate::support::host::{self, Host, overlay, underlay};
use crate::support::ip;

const BEHIND: &str = "203.0.113.9";
const SHARED: &str = "198.51.100.200";

fn net(text: &str) -> IpNet {
    text.parse().unwrap()
}

/// Host 0 accepts the prefix that every other host advertises.
fn gateway(host: &mut Host) {
    match host.index {
        0 => settings(host).accept = vec![net("203.0.113.0/24")],
        _ => settings(host).advertise = vec![net("203.0.113.0/24")],
    }
}

fn hold(cluster: &mut Cluster, host: usize, addresses: &[IpAddr], clock: u32) {
    let clock = SystemTime::UNIX_EPOCH + clock * SECOND;
    cluster.daemon(host).node.set_own_addresses(addresses.iter().copied(), clock);
    cluster.run(SECOND);
}

#[test]
fn an_unreachable_gateway_yields_to_the_standby_and_both_return() {
    for was_connected in [false, true] {
        let mut cluster = joined(Plan::TRIO, gateway);
        if was_connected {
            cluster.ping(0, 1);
        }
        cluster.rdma.cut(underlay(0, 0), underlay(1, 0));
        assert_eq!(cluster.receivers(0, ip(BEHIND)), [0; 0]);
        assert!(cluster.run_until(10 * SECOND, |it| it.peer(0, 1).state == Unreachable));
        // A packet that was still waiting follows the prefix.
        assert_eq!(cluster.delivered(2).len(), usize::from(!was_connected));
        assert_eq!(cluster.receivers(0, ip(BEHIND)), [2]);
        cluster.run(1000 * SECOND);
        assert_eq!(cluster.peer(0, 1).state, Unreachable);

        cluster.rdma.heal(underlay(0, 0), underlay(1, 0));
        cluster.run(12 * SECOND);
        assert_eq!(cluster.receivers(0, ip(BEHIND)), [1]);
    }
}

#[test]
fn every_accepted_gateway_may_send_from_its_prefix_unless_a_longer_one_is_anothers() {
    let mut cluster = joined(Plan { hosts: 4, ..Plan::PAIR }, |host| {
        gateway(host);
        if host.index == 3 {
            settings(host).advertise = vec![net("203.0.113.128/25")];
        }
    });
    assert_eq!(cluster.senders(0, ip(BEHIND)), [1, 2]);
    assert_eq!(cluster.senders(0, ip("203.0.113.200")), [3]);
}

#[test]
fn a_member_that_is_refused_or_is_listed_without_a_prefix_does_not_win_it() {
    let mistakes: [fn(&mut Host); 2] = [
        |host| {
            if host.index == 1 {
                host.config.interface.addresses = vec![net("198.18.0.1/24")];
            }
        },
        |host| host.config.peers.extend((host.index == 0).then(|| host::entry(1, 1))),
    ];
    for mistake in mistakes {
        let mut cluster = joined(Plan::TRIO, |host| (gateway(host), mistake(host)).0);
        assert_eq!(cluster.receivers(0, ip(BEHIND)), [2]);
    }
}

#[test]
fn a_gateway_that_is_absent_loses_its_share_of_a_multipath_route() {
    for is_cluster in [false, true] {
        for end in [Cluster::kill, Cluster::stop] {
            let mut cluster = Plan::TRIO.started(|host| _ = is_cluster.then(|| host::member(host)));
            cluster.run(SECOND);
            let gateways = [1, 2].map(|host| Gateway { address: overlay(host), weight: 1 });
            let route =
                Change::Route(net("203.0.113.0/24"), Some(NextHop::Gateways(gateways.into())));
            cluster.daemon(0).node.route(&[route]);
            let shares = |cluster: &mut Cluster| {
                let all = Vec::from_iter(
                    (0..40).flat_map(|n| cluster.receivers(0, [203, 0, 113, n].into())),
                );
                [1, 2].map(|host| all.iter().filter(|&&it| it == host).count())
            };
            assert!(shares(&mut cluster).iter().all(|&share| share > 0));
            end(&mut cluster, 2);
            cluster.run(8 * SECOND);
            assert_eq!(shares(&mut cluster), [40, 0]);
        }
    }
}

#[test]
fn an_address_returns_to_its_member_after_another_has_held_it() {
    // Host 1's second address, and its identity.
    for address in [ip(SHARED), overlay(1)] {
        let mut cluster = joined(Plan::TRIO, |host| {
            host.config
                .interface
                .addresses
                .extend((host.index == 1).then(|| net("198.51.100.200/24")));
        });
        cluster.kill(1);
        assert!(cluster.run_until(20 * SECOND, |it| {
            [0, 2].iter().all(|&host| it.peer(host, 1).state == Down)
        }));
        cluster.hosts[2].config.interface.addresses.push(IpNet::new(address, 24).unwrap());
        cluster.reload(2);
        cluster.run(SECOND);
        assert_eq!(cluster.receivers(0, address), [2]);

        cluster.hosts[2].config.interface.addresses.pop();
        cluster.reload(2);
        cluster.run(SECOND);
        cluster.start(1);
        cluster.run(2 * SECOND);
        assert_eq!(cluster.receivers(0, address), [1]);
    }
}

/// Host 0 lists a gateway by name, with a prefix that holds host 1's address.
fn with_a_named_gateway() -> Cluster {
    joined(Plan::PAIR, |host| {
        let endpoints = vec!["gateway.example".parse().unwrap()];
        let allowed_ips = vec![net("198.51.100.0/25"), net("203.0.113.0/24")];
        let entry =
            config::Peer { name: "gateway".into(), endpoints, allowed_ips, ..host::entry(1, 1) };
        host.config.peers.extend((host.index == 0).then_some(entry));
    })
}

fn resolve_gateway(cluster: &mut Cluster, address: IpAddr) {
    let (now, node) = (cluster.now, &mut cluster.daemon(0).node);
    let name = node.next_lookup().unwrap();
    node.name_resolved(&name, Ok(vec![address]), now);
}

#[test]
fn a_member_is_a_peer_again_when_the_name_of_a_listed_gateway_moves_away_from_it() {
    let mut cluster = with_a_named_gateway();
    cluster.rdma.cut(underlay(0, 0), underlay(1, 0));
    resolve_gateway(&mut cluster, underlay(1, 0));
    assert_eq!(cluster.status(0).peers.len(), 1);
    cluster.run(10 * SECOND);
    resolve_gateway(&mut cluster, underlay(7, 0));
    assert_eq!(states(&cluster, 0), [Down, Idle]);
}

#[test]
fn a_listed_gateway_is_recognised_when_its_name_resolves_after_its_gossip() {
    let mut cluster = with_a_named_gateway();
    assert_eq!(states(&cluster, 0), [Down, Idle]);
    resolve_gateway(&mut cluster, underlay(1, 0));
    cluster.converge(SECOND);
    assert_eq!((cluster.receivers(0, ip(BEHIND)), cluster.status(0).peers.len()), (vec![1], 1));
}

#[test]
fn a_holder_that_was_cut_off_does_not_take_a_floating_address_back_whatever_its_clock() {
    for is_cluster in [false, true] {
        let mut cluster = Plan::TRIO.started(|host| {
            is_cluster.then(|| host::member(host));
            host.config.interface.floating = vec![ip(SHARED).into()];
        });
        hold(&mut cluster, 1, &[ip(SHARED)], 1_000_000);
        cluster.hosts[1].frozen = true;
        cluster.run(60 * SECOND);
        hold(&mut cluster, 2, &[ip(SHARED)], 5);
        cluster.hosts[1].frozen = false;
        cluster.run(20 * SECOND);
        cluster.ping(0, 1);
        assert_eq!(cluster.receivers(0, ip(SHARED)), [2]);
    }
}

#[test]
fn idle_members_reach_more_floating_addresses_than_gossip_carries() {
    let mut cluster = joined(Plan::TRIO, |host| {
        host.config.interface.floating = vec![net("203.0.113.0/24")];
        settings(host).idle_timeout = Some(2 * SECOND);
    });
    let addresses = Vec::from_iter((0..100).map(|n| IpAddr::from([203, 0, 113, n])));
    for (count, restarts) in [(23, false), (100, false), (40, false), (40, true), (3, false)] {
        hold(&mut cluster, 1, &addresses[..count], 1);
        if restarts {
            cluster.stop(2);
            cluster.start(2);
        }
        cluster.run(10 * SECOND);
        assert_eq!(states(&cluster, 2), [Idle; 2]);
        assert_eq!(cluster.peer(2, 1).floating, addresses[..count]);
        assert_eq!(cluster.receivers(2, addresses[count - 1]), [1]);
    }
}
