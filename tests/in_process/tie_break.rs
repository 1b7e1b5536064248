//! Two calls for one connection that are under way at once.

use rctun::link::handshake::{Ends, Identity, Matched, Request};
use rctun::link::timers::HEAD_START;
use rctun::link::wire::Kind;

use crate::support::cluster::Plan;
use crate::support::host::{overlay, underlay};
use crate::support::puppet::{Puppet, TERMS, initiator, message};

/// If each node kept the call that came in, each would close the one that the other keeps.
#[test]
fn of_two_confirmed_calls_the_one_that_the_smaller_identity_accepted_survives() {
    for (address, is_smaller) in [("198.51.100.1/24", true), ("198.51.100.9/24", false)] {
        let mut cluster =
            Plan::PAIR.mesh(|host| host.config.interface.addresses[0] = address.parse().unwrap());
        cluster.start(0);
        cluster.settle();
        let mut puppet = Puppet::new(&cluster, 1);
        let (mut outgoing, request) = puppet.await_call(&mut cluster);
        // From now on the node no longer refuses a call for crossing its own.
        cluster.run(HEAD_START);
        let initiator = initiator(1, 0, &[]);
        let (mut incoming, acceptance) = puppet.call(&mut cluster, initiator.request()).unwrap();

        let ends = Ends { connecting: underlay(0, 0), accepting: underlay(1, 0) };
        let matched = Matched::new(Request::parse(&request).unwrap(), &[]).unwrap();
        let identity = Identity::new(overlay(1), 7);
        puppet.accept(&outgoing, matched.answer(identity, [0; 16], ends, TERMS).accept());
        cluster.settle();
        let confirmation = outgoing.poll()[0];
        assert_eq!(outgoing.message(&confirmation)[0], Kind::Confirm as u8);
        incoming.send(0, &puppet.confirmation(&initiator, &acceptance));

        let dropped = [&outgoing, &incoming].map(|end| puppet.was_dropped(&mut cluster, end));
        assert_eq!(dropped, [is_smaller, !is_smaller], "as {address}");
        if !is_smaller {
            outgoing.send(0, &message(Kind::Credit, &[]));
            cluster.settle();
        }
        assert_eq!((cluster.peer(0, 1).connections.len(), cluster.census(0).pairs), (1, 1));
    }
}

/// The peer drops our call once its own is proved, which it may know before we do.
#[test]
fn a_call_that_the_peer_ends_in_favour_of_its_own_is_no_error_and_starts_no_other() {
    let mut cluster = Plan { paths: 2, ..Plan::PAIR }.mesh(|_| ());
    let mut puppet = Puppet::new(&cluster, 1);
    let (outgoing, _) = puppet.await_first_call(&mut cluster);
    let initiator = initiator(1, 0, &[]);
    let (mut incoming, acceptance) = puppet.call(&mut cluster, initiator.request()).unwrap();
    puppet.hang_up(outgoing);
    cluster.settle();
    // Nothing is at the second endpoint, so a call to it would leave an error too.
    assert_eq!(cluster.peer(0, 1).last_error, None);

    incoming.send(0, &puppet.confirmation(&initiator, &acceptance));
    cluster.settle();
    assert_eq!(cluster.peer(0, 1).connections.len(), 1);
}
