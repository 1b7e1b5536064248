//! A large cluster's life, with and without loss. `--nocapture` shows the figures.

use std::time::{Duration, Instant};

use rctun_testkit::gossip::{Node, Simulator};

use crate::support::allocations;
use crate::support::cluster::SECOND;

/// The datagrams and the bytes that a node has sent, and how often its deadline has come.
fn work(node: &Node) -> [u64; 3] {
    let sent = node.gossip().counters().sent;
    [sent.datagrams, sent.bytes, node.polls]
}

/// Runs `phase`. Returns its time, and each running node's [`work`] meanwhile.
fn measure(
    cluster: &mut Simulator,
    name: &str,
    phase: impl FnOnce(&mut Simulator) -> Duration,
) -> (Duration, Vec<[u64; 3]>) {
    let (before, start) = (Vec::from_iter(cluster.running().map(work)), Instant::now());
    let taken = phase(cluster);
    let since = |(node, before): (&Node, [u64; 3])| [0, 1, 2].map(|at| work(node)[at] - before[at]);
    let work = Vec::from_iter(cluster.running().zip(before).map(since));
    let mean = |at: usize| work.iter().map(|it| it[at]).sum::<u64>() / work.len() as u64;
    println!(
        "  {name}: {taken:.2?}; a node sent {} datagrams and {} bytes, the busiest {} bytes; \
         {:.1?} of real time for each",
        mean(0),
        mean(1),
        work.iter().map(|it| it[1]).max().unwrap(),
        start.elapsed().div_f64(work.len() as f64),
    );
    (taken, work)
}

fn converge(cluster: &mut Simulator, name: &str, seconds: u32) {
    measure(cluster, name, |cluster| cluster.converge(seconds * SECOND));
    cluster.run(10 * SECOND);
}

fn live_through_everything(count: usize, loss: f64) {
    println!("{count} nodes, {} % loss", loss * 100.0);
    let (mut cluster, last) = (Simulator::new(count, 1), count - 1);
    cluster.loss = loss;
    let heap = allocations::kept_by(|| {
        (0..last).for_each(|node| cluster.start(node));
        converge(&mut cluster, "all start at once", 30);
    });
    println!("  heap of a node: {} KiB", heap / count / 1024);
    assert!(heap / count < 1 << 20);

    cluster.start(last);
    converge(&mut cluster, "one joins", if count <= 100 { 3 } else { 10 });
    let (_, work) = measure(&mut cluster, "at rest", |cluster| {
        cluster.run(60 * SECOND);
        60 * SECOND
    });
    if loss == 0.0 {
        // A probe and an answer each second. The first two nodes also answer hellos.
        assert!(work[2..].iter().all(|&[sent, _, polls]| sent < 4 * 60 && polls < 4 * 60));
    }
    assert_eq!(cluster.silences, 0, "a live member was taken for dead");

    cluster.stop(last);
    converge(&mut cluster, "one leaves", 10);
    cluster.kill(0);
    converge(&mut cluster, "the first dies", 20);
    cluster.start(0);
    converge(&mut cluster, "it starts again", 10);
    assert_eq!(cluster.silences, count as u64 - 2);

    cluster.nodes[count / 2..].iter_mut().for_each(|node| node.side = 1);
    converge(&mut cluster, "cut in halves", 120);
    cluster.nodes.iter_mut().for_each(|node| node.side = 0);
    converge(&mut cluster, "healed", 60);
    assert!(cluster.is_converged());
}

#[test]
fn a_hundred_nodes_converge() {
    live_through_everything(100, 0.0);
}

#[test]
fn a_hundred_nodes_converge_under_loss() {
    live_through_everything(100, 0.05);
}

#[test]
#[ignore = "takes minutes"]
fn a_thousand_nodes_converge() {
    live_through_everything(1000, 0.0);
}

#[test]
#[ignore = "takes minutes"]
fn a_thousand_nodes_converge_under_loss() {
    live_through_everything(1000, 0.05);
}
