//! An operator has a member forgotten.

use rctun::cluster::auth::{Authenticator, Envelope};
use rctun::cluster::wire::{Body, Entry, Id};
use rctun::cluster::{CannotForget, Presence, fields};
use rctun_testkit::gossip::{KEY, Simulator, identity, socket};

use super::{SEEDS, me, settled};
use crate::support::cluster::SECOND;

fn forget(cluster: &mut Simulator, on: usize, node: usize) -> Result<(), CannotForget> {
    let (now, mut outcome) = (cluster.now(), Ok(()));
    cluster.change(on, |gossip| outcome = gossip.forget(identity(node), now));
    outcome
}

fn presence(cluster: &Simulator, on: usize, node: usize) -> Option<Presence> {
    cluster.nodes[on].gossip().member(identity(node)).map(|(_, presence)| presence)
}

#[test]
fn every_node_forgets_a_dead_member_though_datagrams_are_lost_and_some_still_take_it_for_live() {
    for seed in SEEDS {
        let mut cluster = settled(20, seed);
        assert_eq!(forget(&mut cluster, 0, 19), Err(CannotForget::Alive));
        cluster.kill(19);
        let first =
            |it: &Simulator| (0..19).find(|&on| presence(it, on, 19) == Some(Presence::Silent));
        cluster.run_until(60 * SECOND, |it| first(it).is_some()).unwrap();
        let on = first(&cluster).unwrap();
        cluster.loss = 0.05;
        forget(&mut cluster, on, 19).unwrap();
        let is_forgotten = |it: &Simulator| (0..19).all(|on| presence(it, on, 19).is_none());
        cluster.run_until(20 * SECOND, is_forgotten).unwrap();
        cluster.run(10 * SECOND);
        cluster.sent.clear();
        cluster.run(60 * SECOND);
        assert!(is_forgotten(&cluster));
        assert!(cluster.sent.iter().all(|it| it.to != socket(19)));
    }
}

#[test]
fn a_forgotten_member_may_join_again_and_is_then_remembered_as_any_other() {
    let mut cluster = settled(4, 1);
    cluster.stop(3);
    cluster.run(SECOND);
    forget(&mut cluster, 2, 3).unwrap();
    cluster.run(SECOND);
    cluster.start(3);
    cluster.converge(5 * SECOND);
    assert!(me(&cluster, 2).forgotten.is_empty());
    cluster.stop(3);
    cluster.run(5 * SECOND);
    assert_eq!([0, 1, 2].map(|on| presence(&cluster, on, 3)), [Some(Presence::Left); 3]);
}

#[test]
fn a_node_that_is_cut_off_cannot_remove_a_live_member_elsewhere() {
    let mut cluster = settled(4, 1);
    cluster.nodes[0].side = 1;
    cluster.run(30 * SECOND);
    forget(&mut cluster, 0, 3).unwrap();
    cluster.nodes[0].side = 0;
    cluster.converge(30 * SECOND);
    assert_eq!([0, 1, 2].map(|on| presence(&cluster, on, 3)), [Some(Presence::Live); 3]);
    cluster.run(SECOND);
    cluster.stop(3);
    cluster.run(SECOND);
    assert_eq!([0, 1, 2].map(|on| presence(&cluster, on, 3)), [Some(Presence::Left); 3]);
}

#[test]
fn an_old_entry_from_a_node_that_lags_does_not_bring_the_member_back() {
    let mut cluster = settled(4, 1);
    let last = me(&cluster, 3);
    cluster.kill(3);
    cluster.run(30 * SECOND);
    forget(&mut cluster, 0, 3).unwrap();
    cluster.run(2 * SECOND);
    let (id, fields) = (Id { run: last.run, generation: 0 }, &fields::encode(&last));
    let entries = vec![Entry { id, presence: Presence::Live, version: 2, since: 0, fields }];
    let (sender, receiver) = (me(&cluster, 1).run, me(&cluster, 0).run);
    let stamp = cluster.nodes[0].gossip().clock(cluster.now()) + 1;
    let envelope = Envelope { sender, receiver, stamp, digest: 0 };
    let body = Body::Entries { next: 0, entries }.encode();
    cluster.deliver(0, socket(1), &Authenticator::new(&[KEY]).sign(envelope, &body));
    let is_back = |it: &Simulator| (0..3).any(|on| presence(it, on, 3).is_some());
    assert_eq!(cluster.run_until(30 * SECOND, is_back), None);
}

#[test]
fn many_members_are_forgotten_no_faster_than_the_news_spreads() {
    let mut cluster = settled(45, 1);
    (5..45).for_each(|node| cluster.stop(node));
    cluster.run(30 * SECOND);
    let mut waits = 0;
    for node in 5..45 {
        while forget(&mut cluster, 0, node) == Err(CannotForget::Busy) {
            waits += 1;
            cluster.run(SECOND);
        }
    }
    cluster.run(3 * SECOND);
    assert!(waits > 0 && cluster.running().all(|it| it.gossip().identities().count() == 4));
}
