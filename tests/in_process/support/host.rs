//! One machine of a cluster: its addresses, its config, and its daemon while that runs.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::{Duration, Instant, SystemTime};

use ipnet::IpNet;
use rctun::config::{self, Config, Endpoint, Interface, Key, Setup, Transport, Tuning};
use rctun::daemon::node::{Fabrics, Node, Parts};
use rctun::host::HostAddress;
use rctun::lane::{Lane, Plane};
use rctun::mailbox::Mailbox;
use rctun::packet::Offloads;
use rctun_testkit::Profile;

use super::tun::Queue;

pub static KEY: Key = Key([1; 32]);

fn v6(network: usize, host: usize) -> IpAddr {
    let [network, host] = [network, host + 1].map(|part| u16::try_from(part).unwrap());
    Ipv6Addr::new(0x2001, 0xdb8, network, 0, 0, 0, 0, host).into()
}

/// A host's address on one path. Each path is a network that joins all hosts.
pub fn underlay(host: usize, path: usize) -> IpAddr {
    v6(path, host)
}

/// A host's first address in the tunnel: IPv4, as long as those last.
pub fn overlay(host: usize) -> IpAddr {
    match u8::try_from(host + 1) {
        Ok(last @ ..=254) => Ipv4Addr::new(198, 51, 100, last).into(),
        _ => v6(0xfe, host),
    }
}

pub fn overlay6(host: usize) -> IpAddr {
    v6(0xff, host)
}

/// The entry that other hosts have for `host`.
pub fn entry(host: usize, paths: usize) -> config::Peer {
    let endpoint =
        |path| Endpoint { host: config::Host::Address(underlay(host, path)), port: None };
    config::Peer {
        name: name(host),
        endpoints: (0..paths).map(endpoint).collect(),
        allowed_ips: vec![overlay(host).into(), overlay6(host).into()],
        transport: Transport::Rdma,
        setup: Setup::RdmaCm,
        encrypt: config::Encrypt::Off,
    }
}

pub fn name(host: usize) -> String {
    format!("host{host:04}")
}

/// Pools that take a burst of some hundred large packets, and let a window grow to its cap.
pub fn roomy(host: &mut Host) {
    (host.config.tuning.send_buffers, host.config.tuning.receive_buffers) = (256, 100);
}

pub fn ethernet(host: &mut Host) {
    host.config.interface.mode = config::Mode::Ethernet;
}

/// Makes a host a member of the cluster that host 0 is in, with no listed peer.
pub fn member(host: &mut Host) {
    let join = entry(0, 1).endpoints;
    let name = Some(name(host.index));
    host.config.cluster = Some(config::Cluster { join, name, ..Default::default() });
    (host.config.peers, host.keys) = (Vec::new(), vec![KEY.clone()]);
}

pub struct Daemon {
    pub lanes: Vec<Lane<Queue>>,
    pub node: Node,
}

pub struct Host {
    pub index: usize,
    pub config: Config,
    pub keys: Vec<Key>,
    pub profile: Profile,
    pub offloads: Offloads,
    pub has_aes: bool,
    pub page_size: usize,
    pub addresses: Vec<IpAddr>,
    pub daemon: Option<Daemon>,
    /// Whether the daemon gets no turns, as after SIGSTOP. Its device goes on working.
    pub frozen: bool,
    /// What the wall clock showed at one instant.
    pub clock: (Instant, SystemTime),
}

impl Host {
    /// A host with one lane, small pools and no peers.
    pub fn new(index: usize, profile: Profile, paths: usize, now: Instant) -> Self {
        let subnet = |ip: IpAddr| IpNet::new(ip, if ip.is_ipv4() { 24 } else { 64 }).unwrap();
        let addresses = [overlay(index), overlay6(index)].map(subnet).into();
        let tuning =
            Tuning { lanes: Some(1), send_buffers: 30, receive_buffers: 20, ..Tuning::default() };
        let interface = Interface::new("rct0".into(), addresses);
        Self {
            index,
            config: Config { interface, peers: Vec::new(), cluster: None, tuning },
            keys: Vec::new(),
            profile,
            offloads: Offloads::ALL,
            has_aes: true,
            page_size: 4096,
            addresses: (0..paths).map(|path| underlay(index, path)).collect(),
            daemon: None,
            frozen: false,
            clock: (now, SystemTime::UNIX_EPOCH + Duration::from_secs(1_800_000_000)),
        }
    }

    pub fn wall_clock(&self, now: Instant) -> SystemTime {
        self.clock.1 + (now - self.clock.0)
    }

    pub fn lanes(&self) -> usize {
        self.config.tuning.lanes.unwrap()
    }

    pub fn set_transport(&mut self, transport: Transport) {
        self.config.peers.iter_mut().for_each(|peer| peer.transport = transport);
    }

    /// Also gives it the key that this needs.
    pub fn set_encrypt(&mut self, encrypt: config::Encrypt) {
        (self.config.interface.encrypt, self.keys) = (encrypt, vec![KEY.clone()]);
        self.config.peers.iter_mut().for_each(|peer| peer.encrypt = encrypt);
    }

    /// Makes a daemon that does not listen yet.
    pub fn start(&mut self, fabrics: Fabrics, seed: [u8; 32], now: Instant) {
        let events = Mailbox::new().unwrap();
        let plane = Plane::of(&self.config.interface);
        let lane =
            |n| Lane::new(n, &self.config.tuning, plane, Queue::default(), events.sender(), now);
        let (lanes, handles) = (0..self.lanes()).map(|n| lane(n).unwrap()).unzip();
        let parts = Parts {
            config: self.config.clone(),
            keys: self.keys.clone(),
            fabrics,
            lanes: handles,
            events,
            offloads: self.offloads,
            has_aes: self.has_aes,
            page_size: self.page_size,
            seed,
            wall_clock: self.wall_clock(now),
        };
        self.daemon = Some(Daemon { lanes, node: Node::new(parts, now) });
    }

    /// The daemon, if it runs and is not frozen.
    pub fn awake(&mut self) -> Option<&mut Daemon> {
        self.daemon.as_mut().filter(|_| !self.frozen)
    }

    pub fn listen(&mut self, now: Instant) {
        if let Some(daemon) = self.daemon.as_mut().filter(|_| !self.frozen) {
            let on_own_interface = |(index, &ip): (u32, &IpAddr)| {
                let net = IpNet::new(ip, if ip.is_ipv4() { 24 } else { 64 }).unwrap();
                HostAddress::new(net, &format!("eth{index}"), index)
            };
            daemon
                .node
                .listen(&Vec::from_iter((1..).zip(&self.addresses).map(on_own_interface)), now);
        }
    }

    /// Gives the control thread and each lane a turn, and returns whether any had work.
    pub fn turn(&mut self, now: Instant) -> bool {
        let Some(Daemon { lanes, node }) = self.awake() else { return false };
        lanes.iter_mut().fold(node.turn(now), |busy, lane| lane.turn(now) | busy)
    }

    pub fn deadline(&mut self) -> Option<Instant> {
        let Daemon { lanes, node } = self.awake()?;
        lanes.iter().filter_map(Lane::deadline).chain(node.deadline()).min()
    }
}
