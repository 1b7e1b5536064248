//! Greeting absent and remembered members, and nobody else.

use std::net::IpAddr;

use rctun::cluster::{FORGET, MAX_CONTACTS, Member, Refusal};
use rctun_testkit::gossip::{Simulator, identity, socket};

use super::{expect_no_event, me, settled, settled_with, take_events};
use crate::support::cluster::SECOND;

fn contacts(cluster: &Simulator, node: usize) -> Vec<IpAddr> {
    cluster.nodes[node].gossip().contacts().iter().map(|contact| contact.identity).collect()
}

/// Ends a node, which keeps its contacts for its next start.
fn cut_power(cluster: &mut Simulator, node: usize) {
    cluster.nodes[node].contacts = cluster.nodes[node].gossip().contacts();
    cluster.kill(node);
}

fn join(cluster: &mut Simulator, node: usize, seed: usize) {
    cluster.nodes[node].seeds = vec![socket(seed)];
    cluster.nodes[node].member.join_digest = u32::try_from(seed).unwrap() + 1;
}

#[test]
fn after_a_power_cut_members_meet_without_their_seeds() {
    let mut cluster =
        settled_with(40, 1, |cluster| (0..40).for_each(|node| join(cluster, node, 0)));
    (0..40).for_each(|node| cut_power(&mut cluster, node));
    cluster.run(SECOND);
    (1..40).for_each(|node| cluster.start(node));
    cluster.converge(3 * SECOND);
}

#[test]
fn contacts_are_the_next_live_members_in_the_ring_and_then_absent_ones() {
    let mut cluster = settled(20, 1);
    let identities = |nodes: &[std::ops::Range<usize>]| {
        Vec::from_iter(nodes.iter().cloned().flatten().map(identity))
    };
    assert_eq!(contacts(&cluster, 10), identities(&[0..7, 11..20]));
    cluster.stop(11);
    cluster.run(SECOND);
    assert_eq!(contacts(&cluster, 10), identities(&[0..8, 12..20]));

    for node in (0..20).filter(|node| ![10, 11].contains(node)) {
        cluster.stop(node);
        cluster.run(SECOND);
        assert_eq!(contacts(&cluster, 10).len(), MAX_CONTACTS);
    }
    cluster.run(2 * FORGET);
    assert_eq!(contacts(&cluster, 10).len(), MAX_CONTACTS);
}

#[test]
fn a_contact_that_never_answers_is_dropped_unless_the_node_is_alone() {
    let mut cluster = settled(5, 1);
    (0..5).for_each(|node| cut_power(&mut cluster, node));
    cluster.start(3);
    cluster.run(2 * FORGET);
    assert_eq!(contacts(&cluster, 3), [0, 1, 2, 4].map(identity));

    cluster.nodes[4].contacts.clear();
    cluster.start(4);
    cluster.converge(2 * SECOND);
    cluster.run(FORGET - 5 * SECOND);
    assert_eq!(contacts(&cluster, 3), [0, 1, 2, 4].map(identity));
    cluster.run(10 * SECOND);
    assert_eq!(contacts(&cluster, 3), [identity(4)]);
}

#[test]
fn a_change_of_join_drops_the_earlier_contacts() {
    let mut cluster = settled(3, 1);
    (0..3).for_each(|node| cut_power(&mut cluster, node));
    cluster.start(2);
    let moved = Member { join_digest: 9, ..me(&cluster, 2) };
    cluster.change(2, |gossip| gossip.update_self(moved).unwrap());
    assert!(contacts(&cluster, 2).is_empty());
}

#[test]
fn a_moved_node_joins_no_two_clusters() {
    let moves: [fn(&mut Simulator); 2] = [
        |cluster| join(cluster, 4, 2),
        |cluster| {
            cluster.nodes[4].seeds = vec![socket(2)];
            cluster.nodes[4].member.addresses = vec![identity(50)];
        },
    ];
    for change in moves {
        for end in [Simulator::stop, Simulator::kill] {
            let mut cluster = Simulator::new(5, 1);
            for (node, seed) in [0, 0, 2, 2, 0].into_iter().enumerate() {
                join(&mut cluster, node, seed);
                cluster.start(node);
            }
            cluster.run(5 * SECOND);
            cut_power(&mut cluster, 1);
            end(&mut cluster, 4);
            change(&mut cluster);
            cluster.start(4);
            cluster.start(1);
            cluster.run(60 * SECOND);
            let sees = |node: usize, other| cluster.nodes[node].sees(identity(other)).is_some();
            assert!(sees(0, 1) && sees(4, 3) && !sees(0, 3) && !sees(4, 0));
            assert!(cluster.nodes[4].gossip().counters().refused(Refusal::Misaddressed) > 30);
        }
    }
}

#[test]
fn a_member_answers_those_who_have_missed_its_change_of_join() {
    let mut cluster = settled_with(2, 1, |cluster| (0..2).for_each(|node| join(cluster, node, 0)));
    cluster.nodes[1].side = 1;
    for node in 0..2 {
        let changed = Member { join_digest: 9, ..me(&cluster, node) };
        cluster.change(node, |gossip| {
            gossip.set_seeds(Vec::new());
            gossip.update_self(changed).unwrap();
        });
    }
    cluster.run(30 * SECOND);
    cluster.nodes[1].side = 0;
    cluster.converge(5 * SECOND);
    cluster.run(5 * SECOND);
    (0..2).for_each(|node| drop(take_events(&mut cluster, node)));
    cluster.run(30 * SECOND);
    expect_no_event(&cluster);
}
