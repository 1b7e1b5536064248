//! Who gets in: keys, their rotation, and what a recorded or reflected handshake is worth.

use rctun::config::{Key, Peer};
use rctun::link::refusal::Refusal;
use rctun::link::wire::Kind;

use crate::support::cluster::{Cluster, Plan, SECOND};
use crate::support::host::{self, Host};
use crate::support::puppet::{Puppet, data, initiator, message};

const OLD: Key = Key([1; 32]);
const NEW: Key = Key([2; 32]);

fn keyed(host: &mut Host) {
    host.keys = vec![OLD];
}

/// Host 0 runs with a key, and a puppet stands in for host 1.
fn scene() -> (Cluster, Puppet) {
    let mut cluster = Plan::PAIR.mesh(keyed);
    cluster.start(0);
    cluster.settle();
    let puppet = Puppet::new(&cluster, 1);
    (cluster, puppet)
}

/// Checks that nothing passes from host 1 to host 0, and that both say why.
#[track_caller]
fn is_refused(mut cluster: Cluster, counter: &str) {
    cluster.offer_all(1, 0, &[100]);
    cluster.run(10 * SECOND);
    cluster.expect(0, &[]);
    for status in [cluster.status(0), cluster.status(1)] {
        assert!(status.refusals[counter] > 0, "{:?}", status.refusals);
        assert!(status.last_refusal.unwrap().contains(&counter.replace('_', " ")));
        assert!(status.peers.iter().all(|peer| peer.connects == 0));
    }
}

#[test]
fn nodes_with_one_key_connect_and_never_show_it() {
    for plan in Plan::every_pair() {
        let mut cluster = plan.up(keyed);
        cluster.ping(0, 1);
        let status = cluster.status(0);
        assert!(status.authenticated && !format!("{status:?}").contains(&OLD.encode()));
    }
    assert!(!Plan::PAIR.up(|_| ()).status(0).authenticated);
}

#[test]
fn a_wrong_or_missing_key_is_refused() {
    for (keys, counter) in [
        ([vec![OLD], vec![NEW]], "wrong_key"),
        ([vec![OLD], vec![]], "missing_key"),
        ([vec![], vec![OLD]], "missing_key"),
    ] {
        is_refused(Plan::PAIR.started(|host| host.keys = keys[host.index].clone()), counter);
    }
}

#[test]
fn an_unknown_endpoint_needs_a_key_and_an_unknown_peer_is_always_refused() {
    let moved = |host: &mut Host| {
        if host.index == 0 {
            host.config.peers[0].endpoints = host::entry(7, 1).endpoints;
        }
    };
    is_refused(Plan::PAIR.started(moved), "unknown_endpoint");
    Plan::PAIR.up(|host| (moved(host), keyed(host)).0).ping(0, 1);

    let cluster = Plan::PAIR.started(|host| {
        keyed(host);
        host.config.peers[0] = host::entry([7, 0][host.index], 1);
    });
    is_refused(cluster, "unknown_peer");
}

#[test]
fn a_key_is_rotated_node_by_node_and_the_old_one_then_fails() {
    let mut cluster = Plan::TRIO.up(keyed);
    for keys in [vec![OLD, NEW], vec![NEW, OLD], vec![NEW]] {
        for host in 0..3 {
            cluster.hosts[host].keys = keys.clone();
            cluster.reload(host);
            cluster.converge(3 * SECOND);
            [(0, 1), (1, 2), (2, 0)].into_iter().for_each(|(a, b)| cluster.ping(a, b));
        }
        // Connections end only when the key that they were proved with goes.
        assert_eq!(cluster.peer(0, 1).connects == 1, keys.len() == 2);
    }
    cluster.stop(2);
    let refusal = Puppet::new(&cluster, 2).call(&mut cluster, initiator(2, 0, &[OLD]).request());
    assert_eq!(refusal.err(), Some(Refusal::WrongKey));
}

#[test]
fn a_recorded_call_proves_nothing_and_displaces_nothing() {
    let (mut cluster, mut puppet) = scene();
    let initiator = initiator(1, 0, &[OLD]);
    let (mut live, acceptance) = puppet.call(&mut cluster, initiator.request()).unwrap();
    let confirmation = puppet.confirmation(&initiator, &acceptance);
    live.send(0, &confirmation);

    let (mut replay, _) = puppet.call(&mut cluster, initiator.request()).unwrap();
    replay.send(0, &confirmation);
    assert!(puppet.was_dropped(&mut cluster, &replay));
    assert_eq!((cluster.status(0).refusals["wrong_key"], cluster.peer(0, 1).connects), (1, 1));

    let frame = cluster.packet(1, 0, 100).frame();
    live.send(1, &data(&frame));
    cluster.expect(0, &[frame]);
}

#[test]
fn a_reflected_handshake_proves_nothing() {
    let (mut cluster, mut puppet) = scene();
    let (end, mut request) = puppet.await_call(&mut cluster);
    assert_eq!(puppet.call(&mut cluster, &request).err(), Some(Refusal::UnknownPeer));

    // Under the peer's name, the node's own nonce and key hints do get an answer. That answer,
    // also under the peer's name, goes back as the one to the node's call.
    let name = initiator(1, 0, &[]).request()[8..32].to_vec();
    request[8..32].copy_from_slice(&name);
    let (_mirror, mut acceptance) = puppet.call(&mut cluster, &request).unwrap();
    acceptance[8..32].copy_from_slice(&name);
    puppet.accept(&end, &acceptance);
    assert!(puppet.was_dropped(&mut cluster, &end));
    assert_eq!((cluster.status(0).refusals["wrong_key"], cluster.peer(0, 1).connects), (1, 0));
}

#[test]
fn a_request_replayed_from_elsewhere_leaves_no_error_on_the_peer_that_it_names() {
    let keys = [OLD];
    let mut cluster = Plan::TRIO.strangers();
    cluster.hosts[0].config.peers = vec![Peer { endpoints: Vec::new(), ..host::entry(1, 1) }];
    cluster.hosts[0].keys = keys.to_vec();
    cluster.start(0);
    let mut puppet = Puppet::new(&cluster, 2);
    let recorded = initiator(1, 0, &keys);
    for forged_confirmation in [true, false] {
        let (mut end, _) = puppet.call(&mut cluster, recorded.request()).unwrap();
        if forged_confirmation {
            end.send(0, &message(Kind::Confirm, &[0; 48]));
        }
        cluster.run(6 * SECOND);
        assert!(puppet.was_dropped(&mut cluster, &end));
        assert_eq!(cluster.peer(0, 1).last_error, None);
    }
    assert_eq!(cluster.status(0).refusals["wrong_key"], 1);
}
