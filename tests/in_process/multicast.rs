//! Which peers get a group's packets.

use rctun::link::announce::MAX_GROUPS;

use crate::support::cluster::{Cluster, Plan, SECOND};
use crate::support::ip;

const GROUPS: [&str; 2] = ["233.252.0.1", "ff05::db8:1"];

fn join(cluster: &mut Cluster, host: usize, groups: &[&str]) {
    cluster.daemon(host).node.set_own_groups(Some(groups.iter().map(|it| ip(it)).collect()));
    cluster.settle();
}

#[test]
fn a_group_goes_to_its_members_and_control_traffic_to_all() {
    let mut cluster = Plan::TRIO.up(|_| ());
    join(&mut cluster, 1, &[GROUPS[0], "224.0.0.5"]);
    join(&mut cluster, 2, &GROUPS);
    assert_eq!(cluster.peer(0, 1).groups, Some(vec![ip(GROUPS[0])]));
    assert_eq!(GROUPS.map(|group| cluster.receivers(0, ip(group))), [vec![1, 2], vec![2]]);

    join(&mut cluster, 2, &[]);
    assert_eq!(GROUPS.map(|group| cluster.receivers(0, ip(group))), [vec![1], vec![]]);
    assert_eq!(cluster.drops(0), [("no_listener", 1)]);
    for address in ["224.0.0.5", "ff02::5", "198.51.100.255"] {
        assert_eq!(cluster.receivers(0, ip(address)), [1, 2]);
    }
    cluster.stop(0);
}

#[test]
fn a_peer_that_names_no_groups_or_too_many_gets_all() {
    let mut cluster = Plan::TRIO.up(|_| ());
    join(&mut cluster, 1, &[]);
    assert_eq!(cluster.receivers(0, ip(GROUPS[1])), [2]);
    for (count, receivers) in [(MAX_GROUPS, &[2][..]), (MAX_GROUPS + 1, &[1, 2])] {
        let groups = (0..=255).take(count).map(|n| [233, 252, 0, n].into());
        cluster.daemon(1).node.set_own_groups(Some(groups.collect()));
        cluster.settle();
        assert_eq!(cluster.receivers(0, ip(GROUPS[1])), receivers);
    }
}

#[test]
fn groups_are_learnt_again_after_a_restart_of_either_node() {
    let mut cluster = Plan::PAIR.up(|_| ());
    join(&mut cluster, 1, &[]);
    join(&mut cluster, 1, &GROUPS[..1]);
    for (host, joined) in [(0, 0), (1, 1)] {
        cluster.kill(host);
        cluster.start(host);
        join(&mut cluster, 1, &[GROUPS[joined]]);
        cluster.converge(10 * SECOND);
        assert_eq!(cluster.receivers(0, ip(GROUPS[joined])), [1]);
        assert_eq!(cluster.receivers(0, ip(GROUPS[1 - joined])), [0; 0]);
    }
}

#[test]
fn changes_do_not_pile_up_for_a_frozen_peer() {
    let mut cluster = Plan::PAIR.up(|_| ());
    cluster.hosts[0].frozen = true;
    (0..200).for_each(|n| join(&mut cluster, 1, &[&format!("233.252.0.{n}")]));
    cluster.hosts[0].frozen = false;
    let before = cluster.status(1).lanes[0].sends;
    cluster.settle();
    assert_eq!(cluster.peer(0, 1).groups, Some(vec![ip("233.252.0.199")]));
    assert!(cluster.status(1).lanes[0].sends < before + 10);
}
