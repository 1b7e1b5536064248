//! A member's addresses beyond the one that it is called at.

use crate::support::cluster::{Cluster, Plan, SECOND};
use crate::support::host::{self, underlay};

/// Host 0 is only on the first of host 1's two networks. Host 1 may advertise its other address.
fn joined(advertises: bool) -> Cluster {
    let mut cluster = Plan { paths: 2, ..Plan::PAIR }.started(|host| {
        host::member(host);
        host.addresses.truncate(1 + host.index);
        let settings = host.config.cluster.as_mut().unwrap();
        settings.accept.extend(advertises.then_some(ipnet::IpNet::from(underlay(1, 1))));
        settings.advertise.extend(settings.accept.iter().filter(|_| host.index == 1));
    });
    cluster.run(SECOND);
    cluster
}

fn is_pinned(cluster: &mut Cluster) -> bool {
    cluster.daemon(0).node.learnt_endpoints().any(|it| it == underlay(1, 1))
}

#[test]
fn a_spare_is_tried_and_pinned_only_after_a_failure_and_never_if_it_is_meant_for_the_tunnel() {
    for advertises in [false, true] {
        let mut cluster = joined(advertises);
        assert!(!is_pinned(&mut cluster));
        cluster.rdma.cut(underlay(0, 0), underlay(1, 0));
        cluster.offer_all(0, 1, &[100]);
        let mut was_pinned = false;
        for _ in 0..20 {
            cluster.run(SECOND);
            was_pinned |= is_pinned(&mut cluster);
        }
        assert_eq!([was_pinned, !cluster.peer(0, 1).connections.is_empty()], [!advertises; 2]);
    }
}

#[test]
fn the_address_that_a_members_gossip_comes_from_is_pinned() {
    let mut cluster = joined(false);
    for is_from_spare in [true, false] {
        cluster.hosts[1].addresses.swap(0, 1);
        cluster.run(30 * SECOND);
        assert_eq!(is_pinned(&mut cluster), is_from_spare);
    }
}
