//! Which prefixes a node keeps in the tunnel while their gateways are absent.

use std::io;
use std::net::IpAddr;

use rctun::cluster::FORGET;
use rctun::cluster::auth::{Authenticator, Envelope};
use rctun::cluster::wire::Body;
use rctun::config::{self, Encrypt};
use rctun::link::timers::RESTART;

use crate::support::cluster::{Cluster, Plan, SECOND};
use crate::support::host::{self, KEY, underlay};
use crate::support::ip;

const PREFIX: &str = "203.0.113.0/24";
const NODE: usize = 1;
const GATEWAY: usize = 2;

fn settings(cluster: &mut Cluster, host: usize) -> &mut config::Cluster {
    cluster.hosts[host].config.cluster.as_mut().unwrap()
}

/// Host 0 is the seed, and has no other part.
fn joined(encrypt: Encrypt) -> Cluster {
    let mut cluster = Plan::TRIO.started(|host| {
        host::member(host);
        host.set_encrypt(encrypt);
        let settings = host.config.cluster.as_mut().unwrap();
        settings.accept = vec![PREFIX.parse().unwrap()];
        settings.advertise.extend(settings.accept.iter().filter(|_| host.index == GATEWAY));
    });
    cluster.run(SECOND);
    assert!(is_routed(&mut cluster));
    cluster.daemon(NODE).node.take_route_change();
    cluster
}

fn is_routed(cluster: &mut Cluster) -> bool {
    let members = cluster.daemon(NODE).node.cluster_routes().members;
    members.iter().flat_map(|it| &it.prefixes).any(|it| it.to_string() == PREFIX)
}

/// Also checks that the daemon is told to change the kernel's routes.
#[track_caller]
fn assert_gone(cluster: &mut Cluster) {
    assert!(!is_routed(cluster) && cluster.daemon(NODE).node.take_route_change());
}

fn restart_node(cluster: &mut Cluster, meanwhile: impl FnOnce(&mut Cluster)) {
    let routes = cluster.daemon(NODE).node.cluster_routes();
    cluster.kill(NODE);
    meanwhile(cluster);
    cluster.start(NODE);
    let now = cluster.now;
    cluster.daemon(NODE).node.inherit_routes(routes, now);
    assert!(is_routed(cluster));
}

#[test]
fn with_encryption_a_prefix_stays_until_its_gateway_is_forgotten() {
    let absences: [fn(&mut Cluster); 3] = [
        |cluster| cluster.stop(GATEWAY),
        |cluster| cluster.kill(GATEWAY),
        |cluster| restart_node(cluster, |cluster| cluster.stop(GATEWAY)),
    ];
    for begin_absence in absences {
        let mut cluster = joined(Encrypt::Require);
        begin_absence(&mut cluster);
        cluster.run(FORGET - 60 * SECOND);
        assert!(is_routed(&mut cluster));
        cluster.daemon(NODE).node.take_route_change();
        cluster.run(120 * SECOND);
        assert_gone(&mut cluster);
    }
}

#[test]
fn a_gateway_that_an_operator_forgets_loses_its_prefix_also_on_a_node_that_has_restarted() {
    for restarts in [false, true] {
        let mut cluster = joined(Encrypt::Require);
        cluster.kill(GATEWAY);
        cluster.run(20 * SECOND);
        if restarts {
            restart_node(&mut cluster, |_| ());
            cluster.run(20 * SECOND);
        }
        cluster.daemon(NODE).node.take_route_change();
        let now = cluster.now;
        assert_eq!(cluster.daemon(0).node.forget(host::overlay(GATEWAY), now), Some(Ok(())));
        cluster.run(2 * SECOND);
        assert_gone(&mut cluster);
        for host in [0, NODE] {
            assert_eq!(cluster.status(host).peers.len(), 1);
            assert_eq!(cluster.daemon(host).node.contacts().len(), 1);
        }
    }
}

#[test]
fn without_encryption_a_prefix_goes_once_the_node_knows_that_its_gateway_has_left() {
    let mut cluster = joined(Encrypt::Off);
    cluster.stop(GATEWAY);
    cluster.run(RESTART - SECOND);
    assert!(is_routed(&mut cluster), "the gateway may be restarting");
    cluster.run(2 * SECOND);
    assert_gone(&mut cluster);

    let mut cluster = joined(Encrypt::Off);
    restart_node(&mut cluster, |cluster| [GATEWAY, 0].into_iter().for_each(|it| cluster.stop(it)));
    cluster.run(60 * SECOND);
    assert!(is_routed(&mut cluster));
    cluster.start(0);
    cluster.run(10 * SECOND);
    assert_gone(&mut cluster);
}

#[test]
fn a_gateway_that_returns_without_its_prefix_has_withdrawn_it() {
    let mut cluster = joined(Encrypt::Require);
    cluster.stop(GATEWAY);
    cluster.run(SECOND);
    settings(&mut cluster, GATEWAY).advertise.clear();
    cluster.daemon(NODE).node.take_route_change();
    cluster.start(GATEWAY);
    cluster.run(SECOND);
    assert_gone(&mut cluster);
}

#[test]
fn a_prefix_stays_while_a_gateway_on_standby_is_absent() {
    let mut cluster = joined(Encrypt::Require);
    settings(&mut cluster, 0).advertise = vec![PREFIX.parse().unwrap()];
    cluster.reload(0);
    cluster.run(SECOND);
    cluster.stop(GATEWAY);
    settings(&mut cluster, 0).advertise.clear();
    cluster.reload(0);
    cluster.run(SECOND);
    assert!(is_routed(&mut cluster));
}

#[test]
fn a_prefix_stays_while_its_gateway_is_refused_until_that_withdraws_it() {
    let mut cluster = joined(Encrypt::Require);
    cluster.hosts[NODE].config.interface.addresses = vec!["198.18.0.2/24".parse().unwrap()];
    cluster.reload(NODE);
    cluster.run(10 * SECOND);
    assert!(cluster.status(NODE).warnings.concat().contains("outside this interface's subnets"));
    assert!(is_routed(&mut cluster));
    cluster.daemon(NODE).node.take_route_change();
    settings(&mut cluster, GATEWAY).advertise.clear();
    cluster.reload(GATEWAY);
    cluster.run(SECOND);
    assert_gone(&mut cluster);
}

/// A pin for any other address would let a copied hello draw that address's packets out of the tunnel.
#[test]
fn a_hello_keeps_its_source_out_of_the_tunnel_for_a_while_if_its_sender_names_it() {
    let mut cluster = joined(Encrypt::Require);
    let is_pinned = |cluster: &mut Cluster, address: IpAddr| {
        cluster.daemon(NODE).node.learnt_endpoints().any(|it| it == address)
    };
    let (named, other) = (ip("203.0.113.5"), ip("203.0.113.6"));
    let hello = Body::Hello { to: (underlay(NODE, 0), 4755).into(), endpoints: vec![named] };
    for (stamp, from) in [(1, other), (2, named)] {
        let envelope = Envelope { sender: 7, receiver: 0, stamp, digest: 0 };
        let datagram =
            Authenticator::new(std::slice::from_ref(&KEY)).sign(envelope, &hello.encode());
        let now = cluster.now;
        cluster.daemon(NODE).node.receive_gossip((from, 4755).into(), &datagram, now);
        assert_eq!(cluster.daemon(NODE).node.take_moved_endpoints().contains(&from), from == named);
        assert_eq!(is_pinned(&mut cluster, from), from == named);
    }
    cluster.run(11 * SECOND);
    assert!(!is_pinned(&mut cluster, named));
    assert!(cluster.daemon(NODE).node.take_moved_endpoints().contains(&named));
}

/// The name server may lie behind the very gateway that the node has yet to find.
#[test]
fn a_seeds_last_address_serves_if_its_name_does_not_resolve_after_a_restart() {
    let resolve = |cluster: &mut Cluster, answer| {
        let now = cluster.now;
        let node = &mut cluster.daemon(NODE).node;
        let name = node.next_lookup().unwrap();
        node.name_resolved(&name, answer, now);
    };
    let mut cluster = joined(Encrypt::Require);
    settings(&mut cluster, NODE).join = vec!["seed.example".parse().unwrap()];
    cluster.reload(NODE);
    resolve(&mut cluster, Ok(vec![underlay(0, 0)]));
    restart_node(&mut cluster, |cluster| {
        [GATEWAY, 0].into_iter().for_each(|host| cluster.kill(host));
        cluster.start(0);
    });
    resolve(&mut cluster, Err(io::Error::other("no name server")));
    cluster.run(SECOND);
    assert_eq!(cluster.status(NODE).cluster.unwrap().members, 1);
}
