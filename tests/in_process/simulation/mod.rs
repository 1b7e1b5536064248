//! Clusters under random faults. One number, the seed, decides everything about a run.
//!
//! `RCTUN_SEEDS=FIRST..END` picks the seeds; `scripts/simulate` runs many that way.

mod faults;
mod ledger;
mod operation;

use std::ops::Range;
use std::time::Duration;

use rctun::buffer::Chain;
use rctun::config::{Bulk, Key, Transport};
use rctun_testkit::{Options, Profile};

use self::ledger::Ledger;
use self::operation::Operation;
use crate::support::cluster::{Cluster, Plan, SECOND};
use crate::support::host::Host;
use crate::support::tun::Packet;

const STEPS: usize = 600;

/// Runs each seed, and names the first ten that fail.
fn run_seeds(default: Range<u64>, run: fn(u64) -> Vec<u32>) {
    let seeds: Range<u64> = std::env::var("RCTUN_SEEDS").map_or(default, |text| {
        let (first, end) = text.split_once("..").expect("RCTUN_SEEDS is FIRST..END");
        first.parse().unwrap()..end.parse().unwrap()
    });
    assert!(!seeds.is_empty());
    let fails = |&seed: &u64| std::panic::catch_unwind(|| run(seed)).is_err();
    let note = |seed: &u64| println!("seed {seed} failed; to repeat it: scripts/simulate 1 {seed}");
    let failed: Vec<_> = seeds.filter(fails).inspect(note).take(10).collect();
    assert_eq!(failed, [0; 0], "these seeds failed");
}

#[test]
fn clusters_keep_their_invariants_under_faults_and_converge_afterwards() {
    run_seeds(0..300, |seed| Simulation::new(seed).run());
}

#[test]
fn clusters_in_operation_lose_no_packet_and_show_true_states_and_routes() {
    run_seeds(0..100, |seed| Operation::new(seed).run());
}

#[test]
fn a_seed_gives_the_same_run_every_time() {
    for seed in 0..4 {
        assert_eq!(Simulation::new(seed).run(), Simulation::new(seed).run());
    }
    for seed in 0..16 {
        assert_eq!(Operation::new(seed).run(), Operation::new(seed).run());
    }
}

struct Simulation {
    /// Receive buffers that were taken from the lanes' pools.
    hoard: Vec<Chain>,
    cluster: Cluster,
    plan: Plan,
    transport: Transport,
    ledger: Ledger,
    /// In how many steps of a thousand a fault strikes. Without any, every loss must be counted.
    fault_rate: usize,
}

fn pick<T: Copy>(rng: &mut fastrand::Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

impl Simulation {
    fn new(seed: u64) -> Self {
        let rng = &mut fastrand::Rng::with_seed(!seed);
        let plan = Plan {
            options: Options { watch: 64, ..Options::stepped(seed) },
            profile: pick(rng, &Profile::ALL),
            hosts: pick(rng, &[2, 2, 3]),
            paths: pick(rng, &[1, 1, 2]),
        };
        let transport = pick(rng, &[Transport::Rdma, Transport::Rdma, Transport::Auto]);
        let (keyed, bulk) = (rng.bool(), pick(rng, &[Bulk::Send, Bulk::Write]));
        let mut cluster = plan.mesh(|host: &mut Host| {
            let tuning = &mut host.config.tuning;
            tuning.lanes = Some(pick(rng, &[1, 1, 2, 3]));
            (tuning.send_buffers, tuning.receive_buffers) = (16, pick(rng, &[0, 4, 8]));
            (tuning.window, tuning.packing, tuning.bulk) =
                (pick(rng, &[4, 5, 12]), rng.bool(), bulk);
            tuning.dead_timeout = pick(rng, &[3, 30]) * SECOND;
            host.profile.max_completions = pick(rng, &[128, host.profile.max_completions]);
            host.page_size = pick(rng, &[4096, 4096, 65_536]);
            host.keys.extend(keyed.then_some(Key([1; 32])));
            host.config.peers.iter_mut().for_each(|peer| rng.shuffle(&mut peer.endpoints));
            host.set_transport(transport);
        });
        (0..plan.hosts).for_each(|host| cluster.start(host));
        let fault_rate = pick(rng, &[0, 5, 20, 20, 60]);
        Self { hoard: Vec::new(), cluster, plan, transport, ledger: Ledger::default(), fault_rate }
    }

    /// Returns the serial numbers of the packets that arrived, in the order that they did.
    fn run(mut self) -> Vec<u32> {
        if self.fault_rate == 0 {
            self.come_to_rest();
        }
        for _ in 0..STEPS {
            if self.cluster.rng.usize(..1000) < self.fault_rate {
                self.strike();
            }
            self.step();
            self.check();
        }
        self.mend();
        self.come_to_rest();
        self.ledger.close(&mut self.cluster, self.fault_rate == 0);
        for (a, b) in (0..self.plan.hosts).flat_map(|a| (0..a).map(move |b| (a, b))) {
            self.cluster.ping(a, b);
            let lanes = [a, b].map(|host| self.cluster.hosts[host].lanes());
            let wanted = lanes[0].max(lanes[1]).max(self.plan.paths);
            assert_eq!(self.cluster.peer(a, b).connections.len(), wanted);
        }
        (0..self.plan.hosts).for_each(|host| self.cluster.stop(host));
        self.ledger.arrivals
    }

    /// Lets one thing happen.
    fn step(&mut self) {
        let cluster = &mut self.cluster;
        let (index, now) = (cluster.rng.usize(..self.plan.hosts), cluster.now);
        let lane = cluster.rng.usize(..cluster.hosts[index].lanes());
        match (cluster.rng.usize(..100), cluster.hosts[index].awake()) {
            (..25, Some(daemon)) => _ = daemon.node.turn(now),
            (25..60, Some(daemon)) => _ = daemon.lanes[lane].turn(now),
            (60..64, Some(_)) => self.offer(index),
            (64..66, _) => {
                // With faults, time also passes while work is waiting, as on an overloaded host.
                if self.fault_rate == 0 || cluster.rng.bool() {
                    cluster.settle();
                }
                let most = Duration::from_millis(pick(&mut cluster.rng, &[10, 900]));
                cluster.tick(now + most);
            }
            _ => {
                for _ in 0..cluster.rng.usize(1..6) {
                    cluster.rdma.step();
                    cluster.tcp.step();
                }
            }
        }
    }

    /// Queues a burst of one flow.
    fn offer(&mut self, from: usize) {
        let cluster = &mut self.cluster;
        let to = (from + cluster.rng.usize(1..self.plan.hosts)) % self.plan.hosts;
        let (flow, broadcast) = (cluster.rng.u16(..6), cluster.rng.usize(..8) == 0);
        for _ in 0..cluster.rng.usize(1..8) {
            let longest = match cluster.rng.usize(..40) {
                0 => 65_520,
                n => [300, 4200, 9000][n % 3],
            };
            let len = cluster.rng.usize(Packet::SHORTEST..=longest);
            let packet = Packet { flow, ..cluster.packet(from, to, len) };
            self.ledger.offer(cluster, packet, from, (!broadcast).then_some(to));
        }
    }

    fn check(&mut self) {
        self.cluster.check_rules();
        self.ledger.collect(&mut self.cluster);
    }

    /// Runs until every connection is in its place, and has stayed there for a while.
    fn come_to_rest(&mut self) {
        let connects = |cluster: &Cluster| -> u64 {
            let peers = (0..cluster.hosts.len()).flat_map(|host| cluster.status(host).peers);
            peers.map(|peer| peer.connects).sum()
        };
        for _ in 0..5 {
            self.cluster.converge(20 * SECOND);
            let before = connects(&self.cluster);
            // Longer than the stall timeout, so a connection that only seems to be up shows.
            self.cluster.run(5 * SECOND / 2);
            self.check();
            if connects(&self.cluster) == before {
                return self.cluster.converge(Duration::ZERO);
            }
        }
        panic!("connections keep replacing each other");
    }
}
