//! Packets that follow the gateways of the kernel's routes, and the sources that those admit.

use std::net::IpAddr;

use rctun::routing::{Change, Gateway, NextHop, link_local};

use crate::support::cluster::{Cluster, Plan, SECOND};
use crate::support::host::{overlay, overlay6};
use crate::support::ip;
use crate::support::tun::Packet;

const FAR: &str = "203.0.113.0/24";

fn via(addresses: &[IpAddr]) -> Option<NextHop> {
    let gateways = addresses.iter().map(|&address| Gateway { address, weight: 1 });
    Some(NextHop::Gateways(gateways.collect()))
}

/// Changes a route of host 0.
fn route(cluster: &mut Cluster, prefix: &str, next_hop: Option<NextHop>) {
    cluster.daemon(0).node.route(&[Change::Route(prefix.parse().unwrap(), next_hop)]);
}

/// Checks that `address` belongs to exactly these hosts, in both directions.
#[track_caller]
fn expect_behind(cluster: &mut Cluster, address: &str, hosts: &[usize]) {
    assert_eq!(cluster.receivers(0, ip(address)), hosts, "the packets to {address}");
    assert_eq!(cluster.senders(0, ip(address)), hosts, "the packets from {address}");
}

#[test]
fn any_address_of_a_peer_is_a_gateway_for_either_ip_version() {
    let mut cluster = Plan::TRIO.up(|_| ());
    for (prefix, address) in [(FAR, "203.0.113.9"), ("2001:db8:a::/48", "2001:db8:a::9")] {
        for host in [1, 2] {
            for gateway in [overlay(host), overlay6(host), link_local(overlay(host)).into()] {
                route(&mut cluster, prefix, via(&[gateway]));
                expect_behind(&mut cluster, address, &[host]);
            }
        }
        for nobody in [via(&[overlay(7)]), via(&[overlay(0)]), via(&[]), None] {
            route(&mut cluster, prefix, nobody);
            expect_behind(&mut cluster, address, &[]);
        }
    }
    assert_eq!(cluster.drops(0), [("no_route", 8), ("foreign_source", 28)]);
}

#[test]
fn the_longest_prefix_wins_and_a_route_wins_a_tie_with_allowed_ips() {
    let mut cluster = Plan::TRIO.up(|host| {
        if host.index == 0 {
            host.config.peers[0].allowed_ips.push("203.0.113.0/25".parse().unwrap());
        }
    });
    route(&mut cluster, FAR, via(&[overlay(2)]));
    expect_behind(&mut cluster, "203.0.113.127", &[1]);
    expect_behind(&mut cluster, "203.0.113.128", &[2]);
    route(&mut cluster, "203.0.113.0/25", via(&[overlay(2)]));
    expect_behind(&mut cluster, "203.0.113.127", &[2]);
    // A route without a gateway leaves the choice to `allowed-ips`.
    route(&mut cluster, "203.0.113.64/26", via(&[]));
    expect_behind(&mut cluster, "203.0.113.127", &[1]);
}

#[test]
fn no_route_takes_a_nodes_own_addresses() {
    let mut cluster = Plan::TRIO.up(|_| ());
    for (host, owners) in [(0, &[][..]), (1, &[1])] {
        for address in [overlay(host), link_local(overlay(host)).into()] {
            route(&mut cluster, &ipnet::IpNet::from(address).to_string(), via(&[overlay(2)]));
            expect_behind(&mut cluster, &address.to_string(), owners);
        }
    }
}

#[test]
fn a_multipath_route_spreads_flows_keeps_each_whole_and_admits_every_member() {
    let mut cluster = Plan::TRIO.up(|_| ());
    // The share of a gateway that is no peer goes to the others.
    route(&mut cluster, FAR, via(&[overlay(1), overlay(2), overlay(7)]));
    let mut flows = [0; 3];
    for flow in 0..60 {
        for _ in 0..3 {
            let packet = Packet { to: ip("203.0.113.9"), flow, ..cluster.packet(0, 0, 100) };
            cluster.offer(0, packet);
        }
        cluster.settle();
        let counts = [1, 2].map(|host| cluster.delivered(host).len());
        assert!(matches!(counts, [3, 0] | [0, 3]), "{counts:?}");
        flows[if counts[0] > 0 { 1 } else { 2 }] += 1;
    }
    assert!(flows[1] >= 10 && flows[2] >= 10, "{flows:?}");
    assert_eq!(cluster.senders(0, ip("203.0.113.9")), [1, 2]);
}

#[test]
fn a_nexthop_object_moves_its_routes_with_it() {
    let mut cluster = Plan::TRIO.up(|_| ());
    route(&mut cluster, FAR, Some(NextHop::Object(5)));
    for host in [1, 2] {
        let gateways = [Gateway { address: overlay(host), weight: 1 }];
        cluster.daemon(0).node.route(&[Change::Object(5, Some(gateways.into()))]);
        expect_behind(&mut cluster, "203.0.113.9", &[host]);
    }
    cluster.daemon(0).node.route(&[Change::Object(5, None)]);
    expect_behind(&mut cluster, "203.0.113.9", &[]);
}

#[test]
fn a_route_outlives_the_removal_and_return_of_its_peer() {
    let mut cluster = Plan::PAIR.up(|_| ());
    route(&mut cluster, FAR, via(&[overlay(1)]));
    let peers = std::mem::take(&mut cluster.hosts[0].config.peers);
    cluster.reload(0);
    assert_eq!(cluster.receivers(0, ip("203.0.113.9")), [0; 0]);
    cluster.hosts[0].config.peers = peers;
    cluster.reload(0);
    cluster.converge(10 * SECOND);
    expect_behind(&mut cluster, "203.0.113.9", &[1]);
}

#[test]
fn without_the_source_check_only_another_nodes_own_addresses_are_refused() {
    let mut cluster = Plan::TRIO.up(|host| host.config.interface.source_check = false);
    assert_eq!(cluster.senders(0, ip("203.0.113.9")), [1, 2]);
    for (host, senders) in [(0, &[][..]), (1, &[1])] {
        assert_eq!(cluster.senders(0, overlay(host)), senders);
        assert_eq!(cluster.senders(0, link_local(overlay(host)).into()), senders);
    }
    cluster.hosts[0].config.interface.source_check = true;
    cluster.reload(0);
    assert_eq!(cluster.senders(0, ip("203.0.113.9")), [0; 0]);
}
