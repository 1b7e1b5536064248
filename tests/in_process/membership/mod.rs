//! Cluster membership, in the gossip simulator.

mod conflicts;
mod contacts;
mod forgery;
mod forgetting;
mod format;
mod life;
mod refusals;
mod scale;

use rctun::cluster::{Event, Member};
use rctun_testkit::gossip::Simulator;

use crate::support::cluster::SECOND;

const SEEDS: std::ops::Range<u64> = 0..10;

/// `count` nodes that know each other and have no news left. Events are recorded from here on.
fn settled(count: usize, seed: u64) -> Simulator {
    settled_with(count, seed, |_| ())
}

/// The same, where `adjust` comes before the start.
fn settled_with(count: usize, seed: u64, adjust: impl FnOnce(&mut Simulator)) -> Simulator {
    let mut cluster = Simulator::new(count, seed);
    adjust(&mut cluster);
    (0..count).for_each(|node| cluster.start(node));
    cluster.converge(10 * SECOND);
    cluster.run(5 * SECOND);
    cluster.records = true;
    cluster
}

fn me(cluster: &Simulator, node: usize) -> Member {
    cluster.nodes[node].gossip().me().clone()
}

fn take_events(cluster: &mut Simulator, node: usize) -> Vec<Event> {
    std::mem::take(&mut cluster.nodes[node].events)
}

#[track_caller]
fn expect_no_event(cluster: &Simulator) {
    cluster.nodes.iter().for_each(|node| assert_eq!(node.events, [], "on {}", node.member.name));
}
