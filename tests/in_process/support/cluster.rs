//! Real nodes and lanes on the memory fabric, with a virtual clock and no threads.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use rctun::daemon::node::{Fabrics, Node};
use rctun::daemon::status::{self, PeerState, Status};
use rctun::link::timers::PARTING;
use rctun::packet::Frame;
use rctun_testkit::{Census, Network, Options, Profile, Rule};

use super::host::{self, Daemon, Host, overlay, overlay6};
use super::tun::{Packet, Queue};

pub const SECOND: Duration = Duration::from_secs(1);

/// What the second network looks like to a node, which takes it for its TCP fabric.
const TCP: Profile = Profile { name: "tcp", max_inline: 0, ..Profile::SIW };

/// The shape of a cluster.
#[derive(Clone, Copy)]
pub struct Plan {
    pub options: Options,
    pub profile: Profile,
    pub hosts: usize,
    pub paths: usize,
}

impl Plan {
    pub const fn pair(profile: Profile) -> Self {
        Self { options: Options::stepped(1), profile, hosts: 2, paths: 1 }
    }

    pub const PAIR: Self = Self::pair(Profile::RXE);
    pub const TRIO: Self = Self { hosts: 3, ..Self::PAIR };

    /// A pair on each profile. The name is printed, for a failed test to show.
    pub fn every_pair() -> impl Iterator<Item = Self> {
        Profile::ALL.into_iter().inspect(|profile| println!("on {}", profile.name)).map(Self::pair)
    }

    /// Hosts that know no peers, and have not started.
    pub fn strangers(self) -> Cluster {
        let now = Instant::now();
        Cluster {
            hosts: (0..self.hosts).map(|n| Host::new(n, self.profile, self.paths, now)).collect(),
            rdma: Network::new(self.options),
            tcp: Network::new(self.options),
            udp_cuts: BTreeSet::new(),
            now,
            rng: fastrand::Rng::with_seed(self.options.seed),
            next_upkeep: now,
            serial: 0,
        }
    }

    /// A full mesh that has not started. `adjust` changes each host's settings.
    pub fn mesh(self, mut adjust: impl FnMut(&mut Host)) -> Cluster {
        let mut cluster = self.strangers();
        for host in &mut cluster.hosts {
            let others = (0..self.hosts).filter(|&other| other != host.index);
            host.config.peers = others.map(|other| host::entry(other, self.paths)).collect();
            adjust(host);
        }
        cluster
    }

    /// The same with every daemon started, and with one second to get on.
    pub fn started(self, adjust: impl FnMut(&mut Host)) -> Cluster {
        let mut cluster = self.mesh(adjust);
        (0..self.hosts).for_each(|host| cluster.start(host));
        cluster.run(SECOND);
        cluster
    }

    /// The same with every connection up.
    pub fn up(self, adjust: impl FnMut(&mut Host)) -> Cluster {
        let mut cluster = self.started(adjust);
        cluster.converge(SECOND);
        cluster
    }
}

/// Dropping it fails the test if a rule of the fabric was broken.
pub struct Cluster {
    pub hosts: Vec<Host>,
    pub rdma: Network,
    pub tcp: Network,
    /// The senders and receivers between which datagrams are lost.
    pub udp_cuts: BTreeSet<(usize, usize)>,
    pub now: Instant,
    pub rng: fastrand::Rng,
    next_upkeep: Instant,
    serial: u32,
}

impl Cluster {
    pub fn start(&mut self, index: usize) {
        self.start_with(index, |_| ());
    }

    /// `prepare` gets the node before it listens.
    pub fn start_with(&mut self, index: usize, prepare: impl FnOnce(&mut Node)) {
        let host = &mut self.hosts[index];
        let devices = |profile| Vec::from_iter(host.addresses.iter().map(|&ip| (ip, profile)));
        let rdma = Box::new(self.rdma.node(&devices(host.profile)));
        let tcp = Box::new(self.tcp.node(&devices(TCP)));
        let seed = std::array::from_fn(|_| self.rng.u8(..));
        host.start(Fabrics { rdma, tcp, tcp_setup: Box::new(self.tcp.node(&[])) }, seed, self.now);
        prepare(&mut self.daemon(index).node);
        self.hosts[index].listen(self.now);
    }

    /// Ends a daemon at once, and checks that nothing of it is left on its devices.
    pub fn kill(&mut self, index: usize) {
        self.check_rules();
        (self.hosts[index].daemon, self.hosts[index].frozen) = (None, false);
        // The kernel cleans up after a killed process, so the order is not the daemon's concern.
        for violation in [&self.rdma, &self.tcp].into_iter().flat_map(Network::violations) {
            assert_eq!(violation.rule, Rule::DestroyedTooEarly, "{violation:?}");
        }
        assert_eq!(self.census(index), Census::default());
    }

    /// Stops a daemon in good order, and checks that every buffer has come back to its pool.
    pub fn stop(&mut self, index: usize) {
        let now = self.now;
        self.daemon(index).node.stop(now);
        let is_stopped = |it: &Self| it.hosts[index].daemon.as_ref().unwrap().node.is_stopped();
        assert!(self.run_until(PARTING + SECOND, is_stopped));
        self.check_whole(index);
        self.hosts[index].daemon = None;
        self.check_rules();
        assert_eq!(self.census(index), Census::default());
    }

    /// Checks that a host has no connection, and that its pools are whole.
    pub fn check_whole(&mut self, index: usize) {
        for lane in self.status(index).lanes {
            assert_eq!(lane.send_buffers_free, lane.send_buffers);
        }
        let Census { ids, pairs, writable, .. } = self.census(index);
        assert_eq!((ids, pairs, writable), (0, 0, 0));
        for pool in self.daemon(index).lanes.iter_mut().flat_map(|lane| lane.receive_pools()) {
            assert_eq!(pool.available(), pool.total());
        }
    }

    /// Gives a running daemon its host's present config and keys.
    pub fn reload(&mut self, index: usize) {
        let host = &mut self.hosts[index];
        let node = &mut host.daemon.as_mut().unwrap().node;
        node.reconfigure(host.config.clone(), host.keys.clone(), self.now);
        host.listen(self.now);
    }

    #[track_caller]
    pub fn check_rules(&self) {
        assert_eq!([self.rdma.violations(), self.tcp.violations()], [[], []]);
    }

    pub fn daemon(&mut self, index: usize) -> &mut Daemon {
        self.hosts[index].daemon.as_mut().unwrap()
    }

    pub fn tun(&mut self, index: usize, lane: usize) -> &mut Queue {
        self.daemon(index).lanes[lane].tun_mut()
    }

    pub fn status(&self, index: usize) -> Status {
        self.hosts[index].daemon.as_ref().unwrap().node.status(self.now)
    }

    /// What host `index` says about host `other`.
    pub fn peer(&self, index: usize, other: usize) -> status::Peer {
        self.status(index).peers.into_iter().find(|peer| peer.name == host::name(other)).unwrap()
    }

    /// The receives that host `index` has posted on its first connection to host `other`.
    pub fn window(&self, index: usize, other: usize) -> u64 {
        self.peer(index, other).connections[0].window
    }

    /// A host's drops, without the reasons that are zero.
    pub fn drops(&self, index: usize) -> Vec<(&'static str, u64)> {
        let drops = self.status(index).drops;
        let names = rctun::lane::counters::Reason::NAMES.into_iter();
        names.map(|name| (name, drops[name])).filter(|&(_, count)| count > 0).collect()
    }

    /// What is alive on all of a host's devices.
    pub fn census(&self, index: usize) -> Census {
        let addresses = self.hosts[index].addresses.iter();
        addresses.flat_map(|&ip| [self.rdma.census(ip), self.tcp.census(ip)]).sum()
    }

    /// Hands each datagram to the host that it is for. Returns whether there was any.
    pub fn carry_gossip(&mut self) -> bool {
        let mut any = false;
        for index in 0..self.hosts.len() {
            while let Some((to, datagram)) =
                self.hosts[index].awake().and_then(|it| it.node.next_gossip())
            {
                let from = (self.hosts[index].addresses[0], to.port()).into();
                let receiver = self.hosts.iter_mut().find(|it| it.addresses.contains(&to.ip()));
                let receiver = receiver.filter(|it| !self.udp_cuts.contains(&(index, it.index)));
                if let Some(daemon) = receiver.and_then(Host::awake) {
                    daemon.node.receive_gossip(from, &datagram, self.now);
                }
                any = true;
            }
        }
        any
    }

    /// Lets everything happen that takes no time.
    pub fn settle(&mut self) {
        // A lane can report to its node without calling that work, so one quiet round is too few.
        let mut quiet_rounds = 0;
        for _ in 0..10_000 {
            let turned = self.hosts.iter_mut().fold(false, |busy, host| host.turn(self.now) | busy);
            let busy = turned | self.rdma.settle() | self.tcp.settle() | self.carry_gossip();
            quiet_rounds = if busy { 0 } else { quiet_rounds + 1 };
            if quiet_rounds == 2 {
                return;
            }
        }
        panic!("the cluster is never at rest");
    }

    /// Moves the clock to the next deadline, or to `limit` if that is sooner.
    pub fn tick(&mut self, limit: Instant) {
        let deadlines = self.hosts.iter_mut().filter_map(Host::deadline);
        self.now = deadlines.fold(limit.min(self.next_upkeep), Instant::min).max(self.now);
        if self.now >= self.next_upkeep {
            self.next_upkeep = self.now + SECOND;
            self.hosts.iter_mut().for_each(|host| host.listen(self.now));
        }
    }

    /// Runs until `done`, for at most `duration`. Returns whether it got there.
    pub fn run_until(&mut self, duration: Duration, done: impl Fn(&Self) -> bool) -> bool {
        let limit = self.now + duration;
        loop {
            self.settle();
            if done(self) || self.now >= limit {
                return done(self);
            }
            self.tick(limit);
        }
    }

    pub fn run(&mut self, duration: Duration) {
        self.run_until(duration, |_| false);
    }

    /// Whether a host has every peer up on RDMA, and no queue pair or id beyond those in use.
    fn is_converged(&self, index: usize) -> bool {
        let (peers, census) = (self.status(index).peers, self.census(index));
        let connections = peers.iter().map(|peer| peer.connections.len()).sum();
        peers.iter().all(|peer| peer.state == PeerState::Up && !peer.fallback)
            && (census.ids, census.pairs) == (connections, connections)
    }

    #[track_caller]
    pub fn converge(&mut self, within: Duration) {
        let all = 0..self.hosts.len();
        if !self.run_until(within, |cluster| all.clone().all(|host| cluster.is_converged(host))) {
            let host = all.clone().find(|&host| !self.is_converged(host)).unwrap();
            panic!("host {host} has {:?} and {:#?}", self.census(host), self.status(host));
        }
    }

    /// A new packet of `len` bytes between two hosts' first addresses.
    pub fn packet(&mut self, from: usize, to: usize, len: usize) -> Packet {
        self.serial += 1;
        let (from, to) = (overlay(from), overlay(to));
        Packet { from, to, flow: 0, serial: self.serial, len, may_fragment: false }
    }

    /// Queues a packet on a host's TUN, whose queue the flow picks, and returns the frame.
    pub fn offer(&mut self, index: usize, packet: Packet) -> Vec<u8> {
        let lane = usize::from(packet.flow) % self.hosts[index].lanes();
        let frame = packet.frame();
        self.tun(index, lane).waiting.push_back(frame.clone());
        frame
    }

    /// Queues a packet of each length, all of one flow.
    pub fn offer_all(&mut self, from: usize, to: usize, lengths: &[usize]) -> Vec<Vec<u8>> {
        let packets: Vec<_> = lengths.iter().map(|&len| self.packet(from, to, len)).collect();
        packets.into_iter().map(|packet| self.offer(from, packet)).collect()
    }

    /// Takes the frames that a host's TUN has been given, lane by lane.
    pub fn delivered(&mut self, index: usize) -> Vec<Vec<u8>> {
        let lanes = self.hosts[index].daemon.iter_mut().flat_map(|daemon| &mut daemon.lanes);
        lanes.flat_map(|lane| lane.tun_mut().take_written()).collect()
    }

    /// Settles, and checks that exactly `frames` have come out at a host, in their order.
    #[track_caller]
    pub fn expect(&mut self, index: usize, frames: &[Vec<u8>]) {
        self.settle();
        let got = self.delivered(index);
        let serials =
            |frames: &[Vec<u8>]| Vec::from_iter(frames.iter().map(|it| Packet::serial_of(it)));
        let running = self.hosts.iter().filter(|host| host.daemon.is_some());
        let drops = running.map(|host| self.drops(host.index));
        assert_eq!(serials(&got), serials(frames), "drops: {:?}", Vec::from_iter(drops));
        assert!(got == frames, "a frame was changed on its way");
    }

    /// The same, except that frames of different flows may pass each other.
    #[track_caller]
    pub fn expect_flows(&mut self, index: usize, frames: &[Vec<u8>]) {
        self.settle();
        let [got, wanted] = [self.delivered(index), frames.to_vec()].map(|mut frames| {
            frames.sort_by_key(|frame| Frame::parse(frame).unwrap().flow_hash());
            frames
        });
        assert_eq!(got.len(), wanted.len(), "drops: {:?}", self.drops(index));
        assert!(got == wanted, "a frame was changed on its way, or overtaken within its flow");
    }

    /// Checks that packets of these lengths, offered together, arrive whole and in order.
    #[track_caller]
    pub fn pass(&mut self, from: usize, to: usize, lengths: &[usize]) {
        let frames = self.offer_all(from, to, lengths);
        self.expect(to, &frames);
    }

    /// The other hosts that get a packet which host `from` sends to `address`.
    pub fn receivers(&mut self, from: usize, address: IpAddr) -> Vec<usize> {
        let own = if address.is_ipv4() { overlay(from) } else { overlay6(from) };
        let packet = Packet { from: own, to: address, ..self.packet(from, from, 100) };
        let frame = self.offer(from, packet);
        self.settle();
        (0..self.hosts.len()).filter(|&host| self.delivered(host).contains(&frame)).collect()
    }

    /// The other hosts from which host `to` takes a packet whose source is `address`.
    pub fn senders(&mut self, to: usize, address: IpAddr) -> Vec<usize> {
        let own = if address.is_ipv4() { overlay(to) } else { overlay6(to) };
        let others = (0..self.hosts.len()).filter(|&host| host != to);
        let is_admitted = |&host: &usize| {
            let packet = Packet { from: address, to: own, ..self.packet(to, to, 100) };
            let frame = self.offer(host, packet);
            self.settle();
            self.delivered(to).contains(&frame)
        };
        others.filter(is_admitted).collect()
    }

    /// Checks that a packet from each lane of either host reaches the other.
    #[track_caller]
    pub fn ping(&mut self, a: usize, b: usize) {
        for (from, to) in [(a, b), (b, a)] {
            for flow in (0..).take(self.hosts[from].lanes()) {
                let packet = Packet { flow, ..self.packet(from, to, 100) };
                let frame = self.offer(from, packet);
                self.expect(to, &[frame]);
            }
        }
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.check_rules();
            for index in 0..self.hosts.len() {
                if self.hosts[index].daemon.is_some() {
                    self.kill(index);
                }
            }
        }
    }
}
