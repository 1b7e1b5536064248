//! Soft-iWARP can leave a connection's first message unread until a second one arrives.

use rctun::link::handshake::{Ends, Identity, Matched, Request};
use rctun::link::timers::NUDGE;
use rctun::link::wire::Kind;

use crate::support::cluster::{Cluster, Plan};
use crate::support::endpoint::Endpoint;
use crate::support::host::{overlay, underlay};
use crate::support::puppet::{Puppet, TERMS, initiator, message};

fn scene() -> (Cluster, Puppet) {
    let mut cluster = Plan::PAIR.mesh(|_| ());
    cluster.start(0);
    cluster.settle();
    let puppet = Puppet::new(&cluster, 1);
    (cluster, puppet)
}

fn kinds_received(end: &mut Endpoint) -> Vec<u8> {
    end.poll().iter().map(|completion| end.message(completion)[0]).collect()
}

#[test]
fn an_unanswered_confirmation_is_followed_by_a_keepalive() {
    let (mut cluster, mut puppet) = scene();
    let (mut end, request) = puppet.await_call(&mut cluster);
    let ends = Ends { connecting: underlay(0, 0), accepting: underlay(1, 0) };
    let matched = Matched::new(Request::parse(&request).unwrap(), &[]).unwrap();
    puppet
        .accept(&end, matched.answer(Identity::new(overlay(1), 7), [0; 16], ends, TERMS).accept());
    cluster.run(NUDGE / 2);
    assert_eq!(kinds_received(&mut end), [Kind::Confirm as u8]);
    cluster.run(NUDGE);
    assert_eq!(kinds_received(&mut end), [Kind::Credit as u8]);
}

#[test]
fn a_keepalive_right_behind_the_confirmation_is_in_turn() {
    let (mut cluster, mut puppet) = scene();
    let initiator = initiator(1, 0, &[]);
    let (mut end, acceptance) = puppet.call(&mut cluster, initiator.request()).unwrap();
    // Frozen, the node finds both messages in one poll.
    cluster.hosts[0].frozen = true;
    end.send(0, &puppet.confirmation(&initiator, &acceptance));
    end.send(1, &message(Kind::Credit, &[]));
    cluster.settle();
    cluster.hosts[0].frozen = false;
    assert!(!puppet.was_dropped(&mut cluster, &end));
    assert_eq!(cluster.peer(0, 1).connections.len(), 1);
}
