//! The body of a control message, and what a node makes of the announcements in it.

use std::net::IpAddr;

use rctun::link::announce::{FloatingSet, GroupSet, MAX_CLAIMS, MAX_GROUPS};
use rctun::link::control::Record;
use rctun::link::wire::{Kind, MAX_CONTROL_BODY};
use rctun::routing::FloatingClaim;
use rctun_testkit::Profile;

use crate::support::host::overlay;
use crate::support::puppet::{message, scene};

pub fn seeds() -> Vec<Vec<u8>> {
    let claim = |last| FloatingClaim { address: [198, 51, 100, last].into(), stamp: 7 };
    let claims = |serial, lasts: [u8; 3]| {
        Record::Floating(FloatingSet { serial, claims: lasts.map(claim).into() })
    };
    let groups = |serial, groups| Record::Groups(GroupSet { serial, groups });
    let joined = ["233.252.0.1", "ff05::9"].map(|group| group.parse().unwrap());
    let messages = [
        vec![Record::Version("0.1.0".into()), Record::OlderClosed],
        vec![claims(1, [1, 2, 200]), claims(2, [3, 200, 201])],
        vec![groups(1, Some(joined.into())), groups(2, None)],
    ];
    messages.map(|records| records.iter().flat_map(Record::encode).collect()).into()
}

pub fn check(body: &[u8]) -> bool {
    let Ok(records) = Record::parse_all(body) else { return false };
    let again = Vec::from_iter(records.iter().flat_map(Record::encode));
    assert_eq!(Record::parse_all(&again).as_ref(), Ok(&records));
    if records.is_empty() {
        return false;
    }

    let range = "198.51.100.0/24".parse().unwrap();
    let (mut cluster, mut puppet) = scene(Profile::RXE);
    cluster.hosts[0].config.interface.floating = vec![range];
    cluster.reload(0);
    let mut end = puppet.connect(&mut cluster, &[]);
    end.send(0, &message(Kind::Control, &body[..body.len().min(MAX_CONTROL_BODY)]));
    cluster.settle();
    for record in records {
        match record {
            Record::Floating(set) => assert!(set.claims.len() <= MAX_CLAIMS),
            Record::Groups(set) => assert!(set.groups.iter().flatten().count() <= MAX_GROUPS),
            _ => {}
        }
    }
    let peer = cluster.peer(0, 2);
    assert!(peer.groups.iter().flatten().all(IpAddr::is_multicast));
    let may_have = |it: &IpAddr| range.contains(it) && ![overlay(0), overlay(1)].contains(it);
    assert!(peer.floating.iter().all(may_have));
    cluster.ping(0, 1);
    true
}
