//! A cluster in operation: gossip, prefixes, floating addresses and names, under an operator's acts.
//!
//! A seed without faults may lose no packet. A seed with faults may show no peer as up that was not
//! reached. In both, the routes must equal those that `model` derives.

mod acts;
mod faults;
mod model;
mod names;
mod traffic;

use std::net::{IpAddr, Ipv4Addr};
use std::time::{Duration, Instant, SystemTime};

use ipnet::{IpNet, Ipv4Net};
use rctun::cluster::Contact;
use rctun::config::{self, Encrypt, Endpoint};
use rctun::daemon::node::ClusterRoutes;
use rctun::daemon::status::{self, Status};
use rctun_testkit::{Options, Profile};

use self::faults::Unreached;
use self::names::NameServer;
use self::traffic::Traffic;
use super::pick;
use crate::support::cluster::{Cluster, Plan, SECOND};
use crate::support::host::{self, Host};

const EVENTS: usize = 10;
/// How long news takes to reach every member.
const SPREAD: Duration = Duration::from_millis(500);

const FLOATING: IpAddr = IpAddr::V4(Ipv4Addr::new(198, 51, 100, 200));
const GROUP: IpAddr = IpAddr::V4(Ipv4Addr::new(233, 252, 0, 1));
/// [`GATEWAY`] always has the first prefix, and all accept it. The second comes and goes.
const PREFIXES: [IpNet; 2] = [prefix(0), prefix(128)];
const GATEWAY: usize = 1;

const fn prefix(start: u8) -> IpNet {
    IpNet::V4(Ipv4Net::new_assert(Ipv4Addr::new(203, 0, 113, start), 25))
}

/// What the test knows of a host beyond its config.
#[derive(Default)]
struct Machine {
    /// The host's `[cluster]`, for the times when its config has one.
    settings: config::Cluster,
    groups: Option<Vec<IpAddr>>,
    /// Whether the config gives endpoints by name.
    uses_names: bool,
    /// What the last daemon left for the next.
    contacts: Vec<Contact>,
    routes: ClusterRoutes,
    is_stopping: bool,
    /// Whether a frozen daemon has a reload to do when it thaws.
    needs_reload: bool,
}

pub struct Operation {
    cluster: Cluster,
    rng: fastrand::Rng,
    machines: Vec<Machine>,
    is_ethernet: bool,
    has_faults: bool,
    traffic: Traffic,
    names: NameServer,
    /// The hosts that have [`FLOATING`] on their interfaces, the newest last.
    holders: Vec<usize>,

    rdma_cuts: Vec<[usize; 2]>,
    /// The faults that have struck since the cluster was last at rest.
    faults: Vec<faults::Fault>,
    /// Whether a fault may have kept a node from hearing of a prefix or a claim.
    may_lack_news: bool,
    /// Until when gossip may be spreading the last change of a prefix or a claim.
    news_until: Instant,
    unreached: Vec<Unreached>,

    began: Instant,
    /// What has happened, for a failed seed to print.
    events: Vec<String>,
}

impl Operation {
    pub fn new(seed: u64) -> Self {
        let mut rng = fastrand::Rng::with_seed(!seed);
        let (hosts, profile) = (pick(&mut rng, &[3, 3, 4]), pick(&mut rng, &Profile::ALL));
        let cluster =
            Plan { options: Options::stepped(seed), profile, hosts, paths: 1 }.strangers();
        let mut this = Self {
            machines: Vec::new(),
            is_ethernet: rng.usize(..4) == 0,
            has_faults: seed % 2 == 1,
            traffic: Traffic::default(),
            names: NameServer::default(),
            holders: Vec::new(),
            rdma_cuts: Vec::new(),
            faults: Vec::new(),
            may_lack_news: false,
            news_until: cluster.now,
            unreached: Vec::new(),
            began: cluster.now,
            events: Vec::new(),
            cluster,
            rng,
        };
        let encrypt = pick(&mut this.rng, &[Encrypt::Off, Encrypt::Off, Encrypt::Prefer]);
        let is_listed = this.rng.usize(..4) == 0;
        for index in 0..hosts {
            this.set_up(index, encrypt, is_listed);
        }
        if !this.is_ethernet {
            this.holders.push(this.rng.usize(..hosts));
        }
        this.note(format!(
            "seed {seed}: {hosts} hosts on {}, Ethernet {}, listed {is_listed}, {encrypt:?}, {:?} floats",
            profile.name, this.is_ethernet, this.holders
        ));
        this
    }

    fn set_up(&mut self, index: usize, encrypt: Encrypt, is_listed: bool) {
        let (rng, host) = (&mut self.rng, &mut self.cluster.hosts[index]);
        let tuning = &mut host.config.tuning;
        tuning.lanes = Some(pick(rng, &[1, 1, 1, 2]));
        tuning.send_buffers = 16;
        tuning.receive_buffers = 4;
        tuning.window = 4;
        host.set_encrypt(encrypt);
        // A clock is nearly right, a day off, or was never set.
        let seconds = pick(rng, &[1_800_000_000, 1_800_000_030, 1_800_086_400, 100]);
        host.clock.1 = SystemTime::UNIX_EPOCH + Duration::from_secs(seconds);

        let mut machine = Machine { uses_names: rng.usize(..3) == 0, ..Machine::default() };
        machine.groups = pick(rng, &[None, Some(&[][..]), Some(&[GROUP])]).map(Vec::from);
        machine.settings.name = Some(host::name(index));
        machine.settings.join = machine.endpoints(0);
        machine.settings.idle_timeout = pick(rng, &acts::IDLE_TIMEOUTS);
        if self.is_ethernet {
            host::ethernet(host);
        } else {
            host.config.interface.floating = vec![FLOATING.into()];
            machine.settings.accept = PREFIXES.into();
            let advertises = [index == GATEWAY || rng.usize(..3) == 0, rng.bool()];
            let advertised = PREFIXES.into_iter().zip(advertises).filter(|it| it.1);
            machine.settings.advertise = advertised.map(|it| it.0).collect();
        }
        host.config.cluster = (!is_listed).then(|| machine.settings.clone());
        self.machines.push(machine);
        for other in self.others(index).filter(|_| is_listed) {
            self.list(index, other);
        }
    }

    /// Returns the serial numbers of the packets that arrived, in the order that they did.
    pub fn run(mut self) -> Vec<u32> {
        for index in self.hosts() {
            self.start(index);
        }
        self.come_to_rest();
        for _ in 0..EVENTS {
            match self.rng.usize(..10) {
                ..4 if self.has_faults => self.strike(),
                4..6 if !self.faults.is_empty() => self.probe(),
                6 if !self.faults.is_empty() => self.mend(),
                _ => self.act(),
            }
            self.mix();
            self.expect_deliveries();
            self.expect_routes();
        }
        self.mend();
        self.expect_routes_of_packets();
        std::mem::take(&mut self.traffic.arrivals)
    }

    fn hosts(&self) -> std::ops::Range<usize> {
        0..self.cluster.hosts.len()
    }

    fn others(&self, index: usize) -> impl Iterator<Item = usize> + use<> {
        self.hosts().filter(move |&other| other != index)
    }

    fn two_hosts(&mut self) -> [usize; 2] {
        let count = self.hosts().len();
        let first = self.rng.usize(..count);
        [first, (first + self.rng.usize(1..count)) % count]
    }

    fn is_awake(&self, index: usize) -> bool {
        let Host { daemon, frozen, .. } = &self.cluster.hosts[index];
        daemon.is_some() && !frozen
    }

    fn note(&mut self, event: String) {
        self.events.push(format!("{:7.3} {event}", (self.cluster.now - self.began).as_secs_f64()));
    }

    /// Notes that a host has changed a prefix or a claim.
    fn note_news(&mut self) {
        self.may_lack_news |= !self.faults.is_empty();
        self.news_until = self.cluster.now + SPREAD;
    }

    /// Lets a few things happen in a random order, among new packets. No time passes.
    fn mix(&mut self) {
        for _ in 0..pick(&mut self.rng, &[0, 4, 15, 40]) {
            let (index, now) = (self.rng.usize(self.hosts()), self.cluster.now);
            let lane = self.rng.usize(..self.cluster.hosts[index].lanes());
            match (self.rng.usize(..20), self.cluster.hosts[index].awake()) {
                (..5, Some(daemon)) => _ = daemon.node.turn(now),
                (5..11, Some(daemon)) => _ = daemon.lanes[lane].turn(now),
                (11..14, Some(_)) => self.offer_any(index),
                (14, _) => _ = self.cluster.carry_gossip() | self.answer_lookups(),
                _ => {
                    for _ in 0..self.rng.usize(1..6) {
                        self.cluster.rdma.step();
                    }
                }
            }
            self.check();
        }
    }

    /// Lets everything happen that takes no time.
    fn settle(&mut self) {
        self.cluster.settle();
        while self.answer_lookups() {
            self.cluster.settle();
        }
        self.check();
    }

    /// The checks of every step.
    fn check(&mut self) {
        self.cluster.check_rules();
        self.collect();
        self.check_unreached();
    }

    /// Runs until `done`, for at most `duration`. Returns whether it got there.
    fn run_until(&mut self, duration: Duration, done: impl Fn(&Self) -> bool) -> bool {
        let limit = self.cluster.now + duration;
        loop {
            self.settle();
            let is_done = done(self);
            if is_done || self.cluster.now >= limit {
                return is_done;
            }
            self.cluster.tick(limit);
        }
    }

    fn wait(&mut self, duration: Duration) {
        self.run_until(duration, |_| false);
    }

    /// Runs until each node has every other as a peer that is up or idle.
    fn come_to_rest(&mut self) {
        let has_all = |this: &Self, index| {
            let status = this.cluster.status(index);
            let others = this.hosts().len() - 1;
            status.peers_up() == (others, others)
                && status.cluster.is_none_or(|it| it.members == others as u64)
        };
        let is_at_rest = |this: &Self| this.hosts().all(|index| has_all(this, index));
        assert!(self.run_until(30 * SECOND, is_at_rest), "not every peer is up");
    }
}

impl Machine {
    /// How this host's config gives the endpoints of `other`.
    fn endpoints(&self, other: usize) -> Vec<Endpoint> {
        match self.uses_names {
            true => vec![host::name(other).parse().unwrap()],
            false => host::entry(other, 1).endpoints,
        }
    }
}

/// The number of the host with this name.
fn index_of(name: &str) -> usize {
    name.strip_prefix("host").and_then(|it| it.parse().ok()).expect("a host's name")
}

fn peer_in(status: &Status, other: usize) -> Option<&status::Peer> {
    status.peers.iter().find(|peer| index_of(&peer.name) == other)
}

impl Drop for Operation {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            return;
        }
        self.note("failed".into());
        println!("{}", self.events.join("\n"));
        for index in self.hosts().filter(|&it| self.cluster.hosts[it].daemon.is_some()) {
            println!("host {index} dropped {:?}", self.cluster.drops(index));
            for peer in self.cluster.status(index).peers {
                let status::Peer { name, state, state_seconds, connects, last_error, .. } = peer;
                let kind = if peer.member { "member" } else { "listed" };
                println!(
                    "  {kind} {name}: {state:?} for {state_seconds} s, {connects} connects, {last_error:?}"
                );
            }
        }
    }
}
