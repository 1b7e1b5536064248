//! Control messages, which a lane passes on to the control thread.

use rctun::link::announce::{FloatingSet, GroupSet};
use rctun::link::control::Record;
use rctun::link::handshake::{Ends, Features, Terms};
use rctun::link::wire::{self, Header, Kind, MAX_CONTROL_BODY, MIN_WINDOW};
use rctun::routing::FloatingClaim;
use rctun_testkit::Profile;
use zerocopy::{FromBytes, IntoBytes};

use crate::support::cluster::{Cluster, Plan};
use crate::support::endpoint::{DEPTH, Endpoint};
use crate::support::host::underlay;
use crate::support::ip;
use crate::support::puppet::{Puppet, TERMS, initiator, message, scene};

/// A puppet as host 2, which offers host 0 these features.
fn connected(features: Features) -> (Cluster, Puppet, Endpoint) {
    let (mut cluster, mut puppet) = scene(Profile::RXE);
    let initiator = initiator(2, 0, &[]);
    let (mut end, acceptance) = puppet.call(&mut cluster, initiator.request()).unwrap();
    let ends = Ends { connecting: underlay(2, 0), accepting: underlay(0, 0) };
    let (_, confirm) =
        initiator.accepted(&acceptance, ends, &[], &Terms { features, ..TERMS }).unwrap();
    end.send(DEPTH - 1, &message(Kind::Confirm, confirm.as_bytes()));
    cluster.settle();
    (cluster, puppet, end)
}

fn headers_received(end: &mut Endpoint) -> Vec<Header> {
    let received = end
        .poll()
        .into_iter()
        .filter(|it| it.byte_len as usize <= wire::MAX_MESSAGE && it.wr_id < TERMS.credits.into());
    received.map(|it| Header::read_from_prefix(&end.message(&it)).unwrap().0).collect()
}

#[test]
fn peers_learn_each_others_version() {
    let cluster = Plan::PAIR.up(|_| ());
    for (host, peer) in [(0, 1), (1, 0)] {
        assert_eq!(cluster.peer(host, peer).version.unwrap(), env!("CARGO_PKG_VERSION"));
    }
}

#[test]
fn a_set_that_is_older_than_the_known_one_is_ignored() {
    let (mut cluster, _puppet, mut end) = connected(Features::MANDATORY);
    cluster.hosts[0].config.interface.floating = vec!["203.0.113.0/24".parse().unwrap()];
    cluster.reload(0);
    for (slot, serial, newest) in [(0, 5, 5), (1, 4, 5), (2, 6, 6)] {
        let [address, group] =
            ["203.0.113", "233.252.0"].map(|net| move |n| ip(&format!("{net}.{n}")));
        let claims = vec![FloatingClaim { address: address(serial), stamp: 1 }];
        let floating = Record::Floating(FloatingSet { serial, claims });
        let groups = Record::Groups(GroupSet { serial, groups: Some(vec![group(serial)]) });
        end.send(slot, &message(Kind::Control, &[floating.encode(), groups.encode()].concat()));
        cluster.settle();
        let peer = cluster.peer(0, 2);
        assert_eq!(
            (peer.floating, peer.groups),
            (vec![address(newest)], Some(vec![group(newest)]))
        );
    }
}

#[test]
fn a_caller_without_the_mandatory_features_is_refused_with_the_reason() {
    let (mut cluster, mut puppet, end) = connected(Features::empty());
    assert!(puppet.was_dropped(&mut cluster, &end));
    let status = cluster.status(0);
    assert_eq!(status.refusals["version"], 1);
    assert!(status.last_refusal.unwrap().contains("too old for this one; upgrade it"));
    assert_eq!(cluster.peer(0, 2).connects, 0);
}

#[test]
fn unknown_records_are_skipped_up_to_the_longest_message() {
    let (mut cluster, mut puppet, mut end) = connected(Features::MANDATORY);
    let version = Record::Version("7.7".into()).encode();
    let body = |len: usize| {
        let filling = len - version.len() - 4;
        [
            &[0xff, 0xff][..],
            &u16::try_from(filling).unwrap().to_le_bytes(),
            &vec![0; filling],
            &version,
        ]
        .concat()
    };
    end.send(0, &message(Kind::Control, &body(MAX_CONTROL_BODY)));
    assert!(!puppet.was_dropped(&mut cluster, &end));
    assert_eq!(cluster.peer(0, 2).version.unwrap(), "7.7");
    end.send(1, &message(Kind::Control, &body(MAX_CONTROL_BODY + 1)));
    assert!(puppet.was_dropped(&mut cluster, &end));
}

/// Otherwise a peer could fill the control thread's mailbox without bound.
#[test]
fn a_control_message_is_not_granted_again_until_the_control_thread_has_handled_it() {
    let (mut cluster, _puppet, mut end) = connected(Features::MANDATORY);
    let latest_grant =
        |end: &mut Endpoint| headers_received(end).iter().filter_map(Header::grant).max();
    let granted = latest_grant(&mut end).unwrap();
    // The confirmation took one credit.
    let credits = granted - 1;
    assert!((3..=MIN_WINDOW).contains(&credits.into()));
    (0..credits.into()).for_each(|slot| end.send(slot, &message(Kind::Control, &[])));
    for _ in 0..10 {
        let now = cluster.now;
        cluster.rdma.settle();
        cluster.daemon(0).lanes[0].turn(now);
    }
    assert!(latest_grant(&mut end).is_none_or(|grant| grant <= granted + 1));
    cluster.settle();
    assert_eq!(latest_grant(&mut end), Some(granted + u16::try_from(MIN_WINDOW).unwrap()));
}
