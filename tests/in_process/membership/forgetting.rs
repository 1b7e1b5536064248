//! An operator has a member forgotten.

use rctun::cluster::{CannotForget, Presence};
use rctun_testkit::gossip::{Simulator, identity};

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
        cluster.sent.clear();
        cluster.run(60 * SECOND);
        assert!(is_forgotten(&cluster));
        assert!(cluster.sent.iter().all(|it| it.to != rctun_testkit::gossip::socket(19)));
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
