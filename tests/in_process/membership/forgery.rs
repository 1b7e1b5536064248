//! A change of key undoes what a former holder of the key has said.

use rctun::cluster::auth::{Authenticator, Envelope};
use rctun::cluster::wire::{Body, Entry, Id};
use rctun::cluster::{Member, Presence, Refusal, fields};
use rctun::config::Key;
use rctun_testkit::gossip::{KEY, Simulator, identity, socket};

use super::{me, settled};
use crate::support::cluster::SECOND;

const NODES: usize = 5;
const VICTIM: usize = 4;

/// Gives a node a datagram from an outsider that has the key.
fn tell(cluster: &mut Simulator, node: usize, stamp: Option<u64>, entries: Vec<Entry>) {
    let stamp = stamp.unwrap_or(cluster.nodes[node].gossip().clock(cluster.now()) + 1);
    let envelope = Envelope { sender: 1, receiver: me(cluster, node).run, stamp, digest: 0 };
    let body = Body::Entries { next: 0, entries }.encode();
    cluster.deliver(node, socket(50), &Authenticator::new(&[KEY]).sign(envelope, &body));
}

fn change_key(cluster: &mut Simulator) {
    for keys in [vec![KEY, Key([2; 32])], vec![Key([2; 32])]] {
        for node in 0..NODES {
            cluster.change(node, |gossip| gossip.set_keys(&keys));
            cluster.nodes[node].keys.clone_from(&keys);
        }
    }
}

#[track_caller]
fn expect_the_truth(cluster: &Simulator) {
    for node in 0..NODES {
        assert!(!cluster.nodes[node].gossip().is_forged());
        for other in (0..NODES).filter(|&other| other != node) {
            let seen = cluster.nodes[node].gossip().member(identity(other));
            assert_eq!(seen, Some((me(cluster, other), Presence::Live)), "on node {node}");
        }
    }
}

#[test]
fn a_forged_entry_is_outbid_or_ends_the_run() {
    let forgeries = [
        (Presence::Live, 0, 1000, false),
        (Presence::Silent, 0, 1000, false),
        (Presence::Live, 0, u32::MAX - 1, true),
        (Presence::Live, 0, u32::MAX, true),
        (Presence::Live, 7, 1000, true),
        (Presence::Live, u32::MAX, 1, true),
        (Presence::Left, 0, 1000, true),
    ];
    for (seed, forgery) in (0..21).zip(forgeries.into_iter().cycle()) {
        let (presence, generation, version, needs_new_run) = forgery;
        let mut cluster = settled(NODES, seed);
        let victim = me(&cluster, VICTIM);
        let fields = &fields::encode(&Member { name: "forged".into(), ..victim.clone() });
        let id = Id { run: victim.run, generation };
        let since = [0, u64::MAX][usize::from(seed % 2 == 0)];
        for node in 0..VICTIM {
            tell(&mut cluster, node, None, vec![Entry { id, presence, version, since, fields }]);
        }
        change_key(&mut cluster);
        cluster.run(10 * SECOND);
        assert_eq!(cluster.nodes[VICTIM].gossip().is_forged(), needs_new_run, "{forgery:?}");
        if needs_new_run {
            cluster.stop(VICTIM);
            cluster.start(VICTIM);
        }
        cluster.run(30 * SECOND);
        expect_the_truth(&cluster);
    }
}

#[test]
fn other_content_under_the_current_version_is_outbid() {
    let mut cluster = settled(NODES, 1);
    let renamed = Member { name: "renamed".into(), ..me(&cluster, VICTIM) };
    let fields = &fields::encode(&Member { name: "forged".into(), ..renamed.clone() });
    // The start and the first contact made two versions.
    let id = Id { run: renamed.run, generation: 0 };
    let entry = Entry { id, presence: Presence::Live, version: 3, since: 0, fields };
    cluster.change(VICTIM, |gossip| gossip.update_self(renamed).unwrap());
    (0..VICTIM).for_each(|node| tell(&mut cluster, node, None, vec![entry]));
    assert_eq!(cluster.nodes[0].gossip().member(identity(VICTIM)).unwrap().0.name, "forged");
    cluster.run(5 * SECOND);
    expect_the_truth(&cluster);
}

#[test]
fn the_latest_stamp_that_is_accepted_leaves_the_clock_running() {
    let mut cluster = settled(NODES, 1);
    let limit = u64::MAX / 2 + 2 * cluster.nodes[0].gossip().clock(cluster.now());
    let refused =
        |cluster: &Simulator| cluster.nodes[0].gossip().counters().refused(Refusal::Malformed);
    for (stamp, refusals) in [(u64::MAX, 1), (limit + 1_000_000, 2), (limit - 1_000_000, 2)] {
        tell(&mut cluster, 0, Some(stamp), Vec::new());
        assert_eq!(refused(&cluster), refusals);
    }
    change_key(&mut cluster);
    cluster.run(30 * SECOND);
    // Its wall clock is still a few seconds behind the others'.
    cluster.nodes[VICTIM].wall += 30 * SECOND;
    cluster.start(VICTIM);
    cluster.run(30 * SECOND);
    assert!(cluster.nodes[VICTIM].gossip().clock(cluster.now()) > limit);
    expect_the_truth(&cluster);
}
