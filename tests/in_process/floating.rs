//! Addresses that move between nodes.

use std::net::{IpAddr, Ipv4Addr};
use std::time::SystemTime;

use rctun::link::announce::MAX_CLAIMS;
use rctun::routing::{Change, Gateway, NextHop};

use crate::support::cluster::{Cluster, Plan, SECOND};
use crate::support::host::overlay;
use crate::support::ip;

const SHARED: IpAddr = IpAddr::V4(Ipv4Addr::new(198, 51, 100, 200));

fn trio(range: &str) -> Cluster {
    Plan::TRIO.up(|host| host.config.interface.floating = vec![range.parse().unwrap()])
}

/// Puts exactly these addresses on a host's interface, while its clock shows `seconds`.
fn hold(cluster: &mut Cluster, host: usize, addresses: &[IpAddr], seconds: u32) {
    let clock = SystemTime::UNIX_EPOCH + seconds * SECOND;
    cluster.daemon(host).node.set_own_addresses(addresses.iter().copied(), clock);
    cluster.settle();
}

/// Checks which host has [`SHARED`], as host 0 sees it.
#[track_caller]
fn expect_holder(cluster: &mut Cluster, holder: Option<usize>) {
    assert_eq!(cluster.receivers(0, SHARED), holder.as_slice());
    assert_eq!(cluster.senders(0, SHARED), holder.as_slice());
    for host in [1, 2] {
        assert_eq!(cluster.peer(0, host).floating.contains(&SHARED), holder == Some(host));
    }
}

#[test]
fn the_newest_claim_wins_whatever_the_clocks_say_and_an_older_one_takes_over() {
    let mut cluster = trio("198.51.100.200/29");
    expect_holder(&mut cluster, None);
    hold(&mut cluster, 1, &[overlay(1), SHARED], 1000);
    assert_eq!(cluster.status(1).floating, [SHARED]);
    expect_holder(&mut cluster, Some(1));

    hold(&mut cluster, 2, &[SHARED], 5);
    expect_holder(&mut cluster, Some(2));
    for host in 0..3 {
        let warnings = cluster.status(host).warnings;
        assert!(matches!(&warnings[..], [it] if it.contains("198.51.100.200 is claimed by")));
    }
    // A claim does not become newer when its node's other addresses change.
    hold(&mut cluster, 1, &[SHARED, ip("198.51.100.201")], 2000);
    expect_holder(&mut cluster, Some(2));

    hold(&mut cluster, 2, &[], 6);
    expect_holder(&mut cluster, Some(1));
    assert!((0..3).all(|host| cluster.status(host).warnings.is_empty()));
    hold(&mut cluster, 1, &[], 2001);
    expect_holder(&mut cluster, None);
}

#[test]
fn a_claim_ends_with_its_node_and_a_restarted_node_is_heard_and_told() {
    let mut cluster = trio("198.51.100.200/29");
    hold(&mut cluster, 1, &[SHARED], 1);
    hold(&mut cluster, 2, &[SHARED], 2);
    cluster.kill(2);
    cluster.run(SECOND);
    assert_eq!(cluster.receivers(0, SHARED), [1]);
    cluster.start(2);
    cluster.converge(10 * SECOND);
    expect_holder(&mut cluster, Some(1));
    hold(&mut cluster, 2, &[SHARED], 3);
    expect_holder(&mut cluster, Some(2));

    cluster.kill(0);
    cluster.start(0);
    cluster.converge(10 * SECOND);
    expect_holder(&mut cluster, Some(2));
}

#[test]
fn a_claim_outside_floating_is_refused_and_named_until_a_reload_allows_it() {
    let mut cluster = trio("198.51.100.200/29");
    let allowed = cluster.hosts[0].config.interface.floating.clone();
    hold(&mut cluster, 1, &[SHARED], 1);
    cluster.hosts[0].config.interface.floating.clear();
    cluster.reload(0);
    expect_holder(&mut cluster, None);
    let problems = cluster.peer(0, 1).problems.concat();
    assert!(problems.contains("198.51.100.200") && problems.contains("interface.floating"));

    cluster.hosts[0].config.interface.floating = allowed;
    cluster.reload(0);
    expect_holder(&mut cluster, Some(1));
    assert_eq!(cluster.peer(0, 1).problems, [""; 0]);
}

#[test]
fn an_identity_cannot_be_claimed() {
    let mut cluster = trio("198.51.100.0/24");
    hold(&mut cluster, 2, &[overlay(0), overlay(1), overlay(2)], 1);
    assert_eq!(cluster.senders(0, overlay(0)), [0; 0]);
    assert_eq!(cluster.senders(0, overlay(1)), [1]);
    cluster.ping(0, 1);
    let peer = cluster.peer(0, 2);
    assert_eq!((peer.floating.len(), peer.problems.len()), (0, 2));
}

#[test]
fn a_route_follows_its_floating_gateway() {
    let mut cluster = trio("198.51.100.200/29");
    let next_hop = NextHop::Gateways([Gateway { address: SHARED, weight: 1 }].into());
    cluster.daemon(0).node.route(&[Change::Route("0.0.0.0/0".parse().unwrap(), Some(next_hop))]);
    for host in [1, 2] {
        hold(&mut cluster, host, &[SHARED], 1);
        assert_eq!(cluster.receivers(0, ip("203.0.113.9")), [host]);
    }
}

#[test]
fn addresses_beyond_the_most_claims_are_warned_of() {
    let mut cluster = trio("203.0.113.0/24");
    hold(&mut cluster, 1, &Vec::from_iter((0..200).map(|n| [203, 0, 113, n].into())), 1);
    assert_eq!(cluster.peer(0, 1).floating.len(), MAX_CLAIMS);
    assert!(cluster.status(1).warnings.concat().contains("72 more"));
}
