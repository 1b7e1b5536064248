//! What an operator asks of running nodes, and what they say of a peer in trouble.

use rctun::config::{Encrypt, Fingerprint, Key};
use rctun::daemon::status::{Peer, PeerState};

use crate::members::joined;
use crate::support::cluster::{Cluster, Plan, SECOND};
use crate::support::host::{KEY, overlay, underlay};

/// Host 1 as it was when host 0 pinged it.
fn ping(cluster: &mut Cluster) -> Peer {
    let now = cluster.now;
    let before = cluster.daemon(0).node.ping(&[overlay(1).into()], now).remove(0);
    cluster.run(SECOND / 10);
    before
}

#[test]
fn a_ping_connects_an_idle_member_briefly_and_each_measures_anew() {
    let mut cluster = joined(Plan::PAIR, |host| host.set_encrypt(Encrypt::Prefer));
    let idle = ping(&mut cluster);
    let [first, second] = [(); 2].map(|()| ping(&mut cluster));
    assert_eq!((idle.state, first.state), (PeerState::Idle, PeerState::Up));
    assert!(first.cipher.is_some() && first.cipher == idle.next_cipher);
    assert!(second.connections[0].round_trips > first.connections[0].round_trips);
    cluster.run(3 * SECOND);
    assert_eq!([cluster.peer(0, 1).state, cluster.peer(1, 0).state], [PeerState::Idle; 2]);

    ping(&mut cluster);
    cluster.ping(0, 1);
    cluster.run(10 * SECOND);
    assert_eq!(cluster.peer(0, 1).state, PeerState::Up, "packets have used this connection");
}

#[test]
fn a_listed_peer_tells_its_keys_when_it_connects_and_when_they_change() {
    let mut cluster = Plan::PAIR.up(|host| host.keys = vec![KEY.clone()]);
    for _ in 0..2 {
        let keys = Fingerprint::of_each(&cluster.hosts[1].keys);
        assert_eq!(cluster.peer(0, 1).key_fingerprints, keys);
        cluster.hosts[1].keys = vec![KEY.clone(), Key([2; 32])];
        cluster.reload(1);
        cluster.run(SECOND);
    }
}

#[test]
fn both_a_newcomer_with_another_key_and_its_seed_say_so_until_it_is_mended() {
    let mut cluster = Plan::PAIR.started(|host| {
        crate::support::host::member(host);
        host.keys = vec![if host.index == 0 { KEY.clone() } else { Key([2; 32]) }];
    });
    cluster.run(10 * SECOND);
    for host in 0..2 {
        let expected = format!("the node at {} has another key;", underlay(1 - host, 0));
        let warnings = cluster.status(host).warnings;
        assert!(matches!(&warnings[..], [only] if only.starts_with(&expected)), "{warnings:?}");
    }
    assert!(cluster.status(0).cluster.unwrap().tx_datagrams < 20, "an answer gets no answer");
    cluster.hosts[1].keys = vec![KEY.clone()];
    cluster.reload(1);
    cluster.run(2 * SECOND);
    assert!((0..2).all(|host| cluster.status(host).warnings.is_empty()));
}

#[test]
fn both_nodes_say_which_of_them_requires_encryption() {
    let settings = |host: &mut crate::support::host::Host| {
        host.keys = vec![KEY.clone()];
        host.set_encrypt([Encrypt::Require, Encrypt::Off][host.index]);
    };
    let listed = Plan::PAIR.started(settings);
    let members = joined(Plan::PAIR, settings);
    for (host, words) in [(0, "encryption is required here"), (1, "requires encryption")] {
        let error = listed.peer(host, 1 - host).last_error.unwrap();
        assert!(error.contains(words), "{error}");
        assert!(members.peer(host, 1 - host).problems[0].contains(words));
    }
}

#[test]
fn a_peer_that_only_pauses_gets_no_advice_on_the_mtu() {
    let mut cluster = Plan::PAIR.up(|_| ());
    for _ in 0..2 {
        cluster.pass(0, 1, &[9000]);
        cluster.hosts[1].frozen = true;
        cluster.run(5 * SECOND);
        assert!(cluster.peer(0, 1).last_error.unwrap().ends_with("stalled"));
        cluster.hosts[1].frozen = false;
        cluster.converge(5 * SECOND);
    }
}
