//! The body of a control message, and what a node makes of the announcements in it.

use std::net::IpAddr;

use rctun::link::announce::{Claims, MAX_CLAIMS, MAX_GROUPS, Memberships};
use rctun::link::control::Record;
use rctun::routing::FloatingClaim;

use crate::support::cluster::Plan;
use crate::support::host::overlay;

pub fn seeds() -> Vec<Vec<u8>> {
    let claim = |last| FloatingClaim { address: [198, 51, 100, last].into(), stamp: 7 };
    let claims =
        |serial, lasts: [u8; 3]| Record::Claims(Claims { serial, claims: lasts.map(claim).into() });
    let groups = |serial, groups| Record::Memberships(Memberships { serial, groups });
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
    let mut cluster = Plan::TRIO.up(|host| host.config.interface.floating = vec![range]);
    let now = cluster.now;
    for record in records {
        let node = &mut cluster.daemon(0).node;
        match record {
            Record::Claims(claims) => {
                assert!(claims.claims.len() <= MAX_CLAIMS);
                node.set_peer_claims(overlay(2), claims, now);
            }
            Record::Memberships(memberships) => {
                assert!(memberships.groups.iter().flatten().count() <= MAX_GROUPS);
                node.set_peer_groups(overlay(2), memberships);
            }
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
