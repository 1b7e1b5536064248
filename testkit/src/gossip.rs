//! Many [`Gossip`]s on a virtual clock, joined by a network that delays, loses and divides.

use std::collections::{BTreeMap, HashMap};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::{Duration, Instant, SystemTime};

use rctun::cluster::{Contact, Event, Gossip, Member};
use rctun::config::Key;
use rctun::schedule::Schedule;

pub const KEY: Key = Key([1; 32]);
const PORT: u16 = 4756;
const UNDERLAY: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
const OVERLAY: Ipv4Addr = Ipv4Addr::new(198, 19, 0, 1);
/// Each datagram takes a random time within these microseconds, so some pass each other.
const DELAY: std::ops::Range<u64> = 100..1000;
/// How often [`Simulator::run_until`] looks at its condition.
const STEP: Duration = Duration::from_millis(10);

fn nth(first: Ipv4Addr, node: usize) -> IpAddr {
    Ipv4Addr::from(u32::from(first) + u32::try_from(node).expect("a node's number is small")).into()
}

pub fn identity(node: usize) -> IpAddr {
    nth(OVERLAY, node)
}

pub fn socket(node: usize) -> SocketAddr {
    SocketAddr::new(nth(UNDERLAY, node), PORT)
}

/// What a node says of itself by default. Its run is zero.
pub fn member(node: usize) -> Member {
    Member {
        name: format!("node{node}"),
        addresses: vec![identity(node)],
        endpoints: vec![socket(node).ip()],
        port: PORT,
        tcp_port: PORT,
        groups: Some(Vec::new()),
        ..Member::default()
    }
}

#[derive(Clone, Debug)]
pub struct Datagram {
    pub from: usize,
    pub to: SocketAddr,
    pub bytes: Vec<u8>,
}

/// A host. The fields before `events` take effect when it starts, and `side` at once.
pub struct Node {
    pub member: Member,
    pub keys: Vec<Key>,
    pub seeds: Vec<SocketAddr>,
    pub contacts: Vec<Contact>,
    /// What its wall clock reads when it starts.
    pub wall: SystemTime,
    /// Datagrams pass only between nodes on the same side.
    pub side: u8,
    /// What it has been told, if [`Simulator::records`].
    pub events: Vec<Event>,
    /// How often its deadline has come.
    pub polls: u64,
    gossip: Option<Gossip>,
    /// The run of each identity that its events have left up, and the wrapping sum of those.
    up: HashMap<IpAddr, u64>,
    sum: u64,
}

impl Node {
    pub fn gossip(&self) -> &Gossip {
        self.gossip.as_ref().expect("the node runs")
    }

    /// The run that it takes to be up under `identity`.
    pub fn sees(&self, identity: IpAddr) -> Option<u64> {
        self.up.get(&identity).copied()
    }

    /// Returns whether the event tells of a silence.
    fn note(&mut self, event: &Event) -> bool {
        let old = match event {
            Event::Up(member) => {
                self.sum = self.sum.wrapping_add(member.run);
                self.up.insert(member.identity(), member.run)
            }
            Event::Silent(identity) | Event::Left(identity) | Event::Forgotten(identity) => {
                self.up.remove(identity)
            }
            Event::Conflict(_) => None,
        };
        self.sum = self.sum.wrapping_sub(old.unwrap_or_default());
        matches!(event, Event::Silent(_))
    }
}

/// The same seed and the same calls give the same run.
pub struct Simulator {
    pub nodes: Vec<Node>,
    /// The share of datagrams that is lost.
    pub loss: f64,
    /// Whether events and datagrams are kept, which takes much memory with many nodes.
    pub records: bool,
    /// What has been sent, if [`Self::records`].
    pub sent: Vec<Datagram>,
    /// How many [`Event::Silent`] all nodes have had.
    pub silences: u64,
    now: Instant,
    rng: fastrand::Rng,
    by_socket: HashMap<SocketAddr, usize>,
    /// By the time of arrival, and a serial number.
    in_flight: BTreeMap<(Instant, u64), Datagram>,
    serial: u64,
    deadlines: Schedule<usize>,
}

impl Simulator {
    /// Nodes that have not started. Each joins through the first two.
    pub fn new(count: usize, seed: u64) -> Self {
        let node = |number| Node {
            member: member(number),
            keys: vec![KEY],
            seeds: vec![socket(0), socket(1)],
            contacts: Vec::new(),
            wall: SystemTime::UNIX_EPOCH + Duration::from_secs(1_800_000_000),
            side: 0,
            events: Vec::new(),
            polls: 0,
            gossip: None,
            up: HashMap::new(),
            sum: 0,
        };
        Self {
            nodes: (0..count).map(node).collect(),
            loss: 0.0,
            records: false,
            sent: Vec::new(),
            silences: 0,
            now: Instant::now(),
            rng: fastrand::Rng::with_seed(seed),
            by_socket: (0..count).map(|number| (socket(number), number)).collect(),
            in_flight: BTreeMap::new(),
            serial: 0,
            deadlines: Schedule::default(),
        }
    }

    pub fn now(&self) -> Instant {
        self.now
    }

    /// Starts a new run of a node, in place of any earlier one.
    pub fn start(&mut self, number: usize) {
        self.kill(number);
        let node = &mut self.nodes[number];
        let me = Member { run: self.rng.u64(1..), ..node.member.clone() };
        let gossip = Gossip::new(me, &node.keys, self.rng.u64(..), self.now, node.wall);
        node.gossip = Some(gossip.expect("the member is valid"));
        let seeds = node.seeds.clone();
        let contacts = node.contacts.clone();
        self.change(number, |gossip| {
            gossip.set_seeds(seeds);
            gossip.set_contacts(contacts);
        });
    }

    /// Ends a node without a word to the others.
    pub fn kill(&mut self, number: usize) {
        let node = &mut self.nodes[number];
        (node.gossip, node.up, node.sum) = (None, HashMap::new(), 0);
        self.deadlines.remove(number);
    }

    /// Ends a node in good order.
    pub fn stop(&mut self, number: usize) {
        self.change(number, Gossip::leave);
        self.kill(number);
    }

    /// Hands a node a datagram at once, past the network.
    pub fn deliver(&mut self, number: usize, from: SocketAddr, bytes: &[u8]) {
        let now = self.now;
        self.change(number, |gossip| gossip.receive(from, bytes, now));
    }

    /// Calls a running node, and then does for it what a daemon would.
    pub fn change(&mut self, number: usize, call: impl FnOnce(&mut Gossip)) {
        let node = &mut self.nodes[number];
        let mut gossip = node.gossip.take().expect("the node runs");
        call(&mut gossip);
        while let Some((to, bytes)) = gossip.next_datagram() {
            let datagram = Datagram { from: number, to, bytes };
            self.sent.extend(self.records.then(|| datagram.clone()));
            if self.rng.f64() >= self.loss {
                let arrival = self.now + Duration::from_micros(self.rng.u64(DELAY));
                self.serial += 1;
                self.in_flight.insert((arrival, self.serial), datagram);
            }
        }
        while let Some(event) = gossip.next_event() {
            self.silences += u64::from(node.note(&event));
            node.events.extend(self.records.then_some(event));
        }
        match gossip.deadline() {
            Some(deadline) => self.deadlines.set(number, deadline),
            None => _ = self.deadlines.remove(number),
        }
        node.gossip = Some(gossip);
    }

    pub fn run(&mut self, duration: Duration) {
        let end = self.now + duration;
        loop {
            let arrival = self.in_flight.first_key_value().map(|(&(when, _), _)| when);
            let next = arrival.into_iter().chain(self.deadlines.next_time()).min();
            let Some(next) = next.filter(|&next| next <= end) else { break };
            self.now = self.now.max(next);
            let now = self.now;
            if let Some(number) = self.deadlines.pop_due(now) {
                self.nodes[number].polls += 1;
                self.change(number, |gossip| gossip.poll(now));
            } else if let Some((_, datagram)) = self.in_flight.pop_first() {
                self.arrive(&datagram);
            }
        }
        self.now = end;
    }

    fn arrive(&mut self, Datagram { from, to, bytes }: &Datagram) {
        let Some(&to) = self.by_socket.get(to) else { return };
        if self.nodes[to].gossip.is_some() && self.nodes[to].side == self.nodes[*from].side {
            self.deliver(to, socket(*from), bytes);
        }
    }

    /// Runs until `done`, and gives the time that took, unless it is over `limit`.
    pub fn run_until(&mut self, limit: Duration, done: impl Fn(&Self) -> bool) -> Option<Duration> {
        let start = self.now;
        while !done(self) {
            if self.now - start >= limit {
                return None;
            }
            self.run(STEP);
        }
        Some(self.now - start)
    }

    pub fn running(&self) -> impl Iterator<Item = &Node> {
        self.nodes.iter().filter(|node| node.gossip.is_some())
    }

    /// Whether each running node has as up exactly the other runs on its side.
    pub fn is_converged(&self) -> bool {
        let run = |node: &Node| node.gossip().me().run;
        let mut sums = [0_u64; 256];
        for node in self.running() {
            let sum = &mut sums[usize::from(node.side)];
            *sum = sum.wrapping_add(run(node));
        }
        self.running().all(|node| node.sum.wrapping_add(run(node)) == sums[usize::from(node.side)])
    }

    /// Gives the time until [`Self::is_converged`], and fails if that is over `limit`.
    #[track_caller]
    pub fn converge(&mut self, limit: Duration) -> Duration {
        let Some(taken) = self.run_until(limit, Self::is_converged) else {
            let counts = Vec::from_iter(self.running().map(|node| node.up.len()));
            panic!("after {limit:?}, the nodes have this many others up: {counts:?}");
        };
        taken
    }
}
