//! Whole nodes that find a cluster, leave it, or move to another.

use rctun::config::{Host, Key};
use rctun::daemon::status::PeerState::{Connecting, Idle, Left, Unreachable, Up};

use crate::members::{joined, settings, states};
use crate::support::cluster::{Cluster, Plan, SECOND};
use crate::support::host::{self, underlay};

fn members(cluster: &Cluster) -> Vec<u64> {
    (0..cluster.hosts.len()).map(|host| cluster.status(host).cluster.unwrap().members).collect()
}

#[test]
fn a_node_that_moves_to_another_cluster_merges_nothing() {
    for restarts in [false, true] {
        let seed = |host: usize| host::entry(host, 1).endpoints;
        let mut cluster = joined(Plan { hosts: 5, ..Plan::PAIR }, |host| {
            settings(host).join = seed([0, 0, 2, 2, 0][host.index]);
        });
        assert_eq!(members(&cluster), [2, 2, 1, 1, 2]);
        settings(&mut cluster.hosts[4]).join = seed(2);
        if restarts {
            cluster.stop(4);
            cluster.start(4);
        } else {
            cluster.reload(4);
        }
        cluster.run(60 * SECOND);
        assert_eq!(members(&cluster), [1, 1, 2, 2, 2]);
    }
}

#[test]
fn another_seed_of_the_same_cluster_changes_nothing() {
    let mut cluster = joined(Plan::TRIO, |_| ());
    cluster.ping(0, 2);
    // The seed that is no member is known first.
    settings(&mut cluster.hosts[2]).join =
        ["2001:db8::99", "live"].map(|it| it.parse().unwrap()).into();
    cluster.reload(2);
    cluster.run(SECOND);
    let (now, node) = (cluster.now, &mut cluster.daemon(2).node);
    let name = node.next_lookup().unwrap();
    node.name_resolved(&name, Ok(vec![underlay(1, 0)]), now);
    cluster.run(SECOND);
    assert_eq!((states(&cluster, 2), cluster.peer(0, 2).connects), (vec![Up, Idle], 1));
}

#[test]
fn a_node_that_takes_another_key_or_identity_says_that_it_leaves() {
    let changes: [fn(&mut host::Host); 2] = [
        |host| host.keys = vec![Key([2; 32])],
        |host| host.config.interface.addresses = vec!["198.51.100.99/24".parse().unwrap()],
    ];
    for change in changes {
        let mut cluster = joined(Plan::PAIR, |_| ());
        change(&mut cluster.hosts[1]);
        cluster.reload(1);
        cluster.run(SECOND);
        assert_eq!(states(&cluster, 0)[0], Left);
    }
}

#[test]
fn a_cluster_without_a_live_seed_says_so_and_is_found_again_by_remembered_members() {
    let mut cluster = joined(Plan::TRIO, |_| ());
    cluster.run(10 * SECOND);
    assert_eq!(cluster.status(1).warnings, [""; 0]);
    let contacts = cluster.daemon(1).node.contacts();
    (0..3).for_each(|host| cluster.kill(host));
    // The node is given its contacts before it has an address to listen on.
    let addresses = cluster.hosts[1].addresses.clone();
    cluster.hosts[1].config.interface.listen = vec![Host::Address(underlay(9, 0))];
    (1..3).for_each(|host| cluster.start(host));
    cluster.daemon(1).node.set_contacts(contacts);
    cluster.hosts[1].config.interface.listen = vec![Host::Address(addresses[0])];
    cluster.reload(1);
    cluster.run(6 * SECOND);
    cluster.ping(1, 2);
    assert!(cluster.status(1).warnings.concat().contains("a new node would not find the cluster"));
}

#[test]
fn addresses_to_listen_on_beyond_those_that_gossip_carries_are_warned_of() {
    let cluster = joined(Plan { paths: 9, ..Plan::PAIR }, |host| {
        let count = 8 + host.index;
        host.config.interface.listen =
            host.addresses[..count].iter().map(|&it| Host::Address(it)).collect();
    });
    assert_eq!(cluster.status(0).warnings, [""; 0]);
    assert!(cluster.status(1).warnings.concat().contains("interface.listen has 1 more"));
}

#[test]
fn one_connection_is_made_as_proof_and_a_member_that_fails_it_is_passed_over() {
    let mut cluster = joined(Plan::TRIO, |_| ());
    cluster.rdma.cut(underlay(0, 0), underlay(1, 0));
    for expected in [[Connecting, Idle], [Connecting, Idle], [Unreachable, Up], [Unreachable, Up]] {
        let now = cluster.now;
        cluster.daemon(0).node.prove_connection(now);
        cluster.settle();
        assert_eq!(states(&cluster, 0), expected);
        assert_eq!(cluster.status(0).cluster.unwrap().never_connected, expected[1] == Idle);
        cluster.run(4 * SECOND);
    }
}

#[test]
fn gossip_tells_the_version_the_encryption_and_the_keys_of_an_idle_member() {
    let cluster =
        joined(Plan::PAIR, |host| host.keys.extend((host.index == 1).then_some(Key([2; 32]))));
    let (own, peer) = (cluster.status(0).key_fingerprints, cluster.peer(0, 1));
    assert_eq!((peer.state, peer.version.as_deref()), (Idle, Some(env!("CARGO_PKG_VERSION"))));
    assert_eq!(peer.its_encrypt, Some(cluster.hosts[1].config.interface.encrypt));
    assert_eq!(peer.next_cipher.as_deref(), Some("none"));
    assert!(
        matches!(&peer.key_fingerprints[..], [shared, other] if own == [*shared] && other != shared)
    );
}
