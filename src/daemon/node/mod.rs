//! The control thread's decisions: who to call, whom to accept, and what each lane is given.
//!
//! A [`Node`] reaches the world only through its fabrics and the lanes' mailboxes, and is told the
//! time. The daemon drives it from `poll`, and the simulation from a virtual clock. It passes each
//! event to the part that owns the records: [`PeerTable`], [`Members`], [`Connector`] or [`Devices`].

mod announce;
mod connector;
mod devices;
mod listen;
mod log;
mod mac_monitor;
mod members;
mod names;
mod pacer;
mod peer;
mod peers;
mod placement;
mod report;
mod requests;
mod turn;

use std::collections::BTreeSet;
use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Instant, SystemTime};

use self::announce::{Own, announce_keys};
use self::connector::Connector;
use self::devices::Devices;
pub use self::devices::Fabrics;
use self::listen::Listeners;
use self::mac_monitor::MacMonitor;
use self::members::Members;
pub use self::members::{ClusterRoutes, MemberRoutes, is_same_prefix};
use self::names::Names;
use self::peers::PeerTable;
use crate::config::{Bulk, Config, Key, Setup};
use crate::fabric;
use crate::host::HostAddress;
use crate::lane;
use crate::lane::message::{Event, Unknown};
use crate::link::dial::Dialer;
use crate::link::handshake::{Features, Identity};
use crate::link::peer::{Input, Local, Via};
use crate::link::seal::Cipher;
use crate::link::timers::Timeouts;
use crate::mailbox::Mailbox;
use crate::packet::Offloads;
use crate::routing::Change;

/// The most calls that may hold a queue pair and its receives before they are proved.
pub(super) const MAX_UNPROVED: usize = 128;

type Lanes = Arc<[lane::Handle]>;

/// What a node is made of.
pub struct Parts {
    pub config: Config,
    pub keys: Vec<Key>,
    pub fabrics: Fabrics,
    /// At least one.
    pub lanes: Vec<lane::Handle>,
    /// Where the lanes report.
    pub events: Mailbox<Event>,
    /// What the TUN device hands over and takes.
    pub offloads: Offloads,
    /// Whether the processor has instructions for AES.
    pub has_aes: bool,
    pub page_size: usize,
    /// Secret and random: the instance number and every nonce come from it.
    pub seed: [u8; 32],
    /// What the wall clock shows at the start. It need not be right.
    pub wall_clock: SystemTime,
}

pub struct Node {
    config: Config,
    started: Instant,
    wall_clock_at_start: SystemTime,
    lanes: Lanes,
    events: Mailbox<Event>,
    listeners: Listeners,
    names: Names,
    own: Own,
    peers: PeerTable,
    members: Members,
    connector: Connector,
    devices: Devices,
    /// What the lanes were last told.
    unknown: Unknown,
    /// Only in Ethernet mode.
    macs: Option<MacMonitor>,
}

impl Node {
    /// A node that is not listening yet: see [`Self::listen`].
    pub fn new(parts: Parts, now: Instant) -> Self {
        let Parts { config, keys, fabrics, lanes, events, offloads, has_aes, page_size, .. } =
            parts;
        let lanes = Lanes::from(lanes);
        let mut connector = Connector::new(lanes.clone(), parts.seed, now);
        let [instance, seed] = [(); 2].map(|()| u64::from_le_bytes(connector.random()));
        let mut features = Cipher::offer(has_aes);
        features.set(Features::ETHERNET, config.interface.is_ethernet());
        features
            .set(Features::WRITE | Features::WRITE_IMMEDIATE, config.tuning.bulk == Bulk::Write);
        let local = Local {
            identity: Identity::new(config.interface.identity(), instance),
            keys: keys.clone(),
            mtu: config.interface.mtu,
            offloads,
            features,
            keepalive: Timeouts::of(&config.tuning).map(|timeouts| timeouts.keepalive()),
            lanes: lanes.len(),
            port: config.interface.port,
            tcp_port: config.interface.tcp_port,
            rdma_ports: config.interface.ports.clone(),
            rails: Vec::new(),
            has_rdma_cm: false,
        };
        let mut node = Self {
            config: config.clone(),
            started: now,
            wall_clock_at_start: parts.wall_clock,
            macs: config.interface.is_ethernet().then(|| MacMonitor::new(&lanes, now)),
            events,
            listeners: Listeners::default(),
            names: Names::default(),
            own: Own::default(),
            peers: PeerTable::new(lanes.clone(), local, seed),
            members: Members::default(),
            connector,
            devices: Devices::new(fabrics, lanes.clone(), config.tuning.clone(), page_size),
            unknown: Unknown::Nothing,
            lanes,
        };
        node.reconfigure(config, keys, now);
        node
    }

    pub fn keys(&self) -> &[Key] {
        &self.peers.local.keys
    }

    pub fn config(&self) -> &Config {
        &self.config
    }

    /// Applies all of `config`, whose name, mode and tuning must be those that the node has. A
    /// connection is renewed only if the new config would not have made it. Listeners follow at the
    /// next [`Self::listen`].
    pub fn reconfigure(&mut self, config: Config, keys: Vec<Key>, now: Instant) {
        self.members.prepare_reload(&self.config, &self.peers.local.keys, &config, &keys);
        if keys != self.peers.local.keys {
            for conn in self.peers.all().flat_map(|peer| peer.link.current()) {
                announce_keys(&self.connector, conn.key, &keys);
            }
        }
        self.config = config;
        let Self { config, peers, .. } = self;
        for via in Via::ALL {
            self.devices.fabrics.get(via).configure(&config.fabric_settings());
        }
        self.listeners.configure(config);
        let names = config.endpoints().filter_map(|it| it.host.name());
        self.names.retain(&BTreeSet::from_iter(names));

        let mut local = Local {
            keys,
            mtu: config.interface.mtu,
            port: config.interface.port,
            tcp_port: config.interface.tcp_port,
            rdma_ports: config.interface.ports.clone(),
            ..Local::clone(&peers.local)
        };
        if local.identity.address() != config.interface.identity() {
            let instance = u64::from_le_bytes(self.connector.random());
            local.identity = Identity::new(config.interface.identity(), instance);
        }
        let dropped = peers.apply(config, local, now);
        self.members.reconfigure(config, peers, dropped, now);
        self.derive(now);
        self.peers.drop_foreign_identities(now);
        self.settle(now);
    }

    /// Changes only the MTU, as when the bridge's has changed.
    pub fn set_mtu(&mut self, mtu: u16, now: Instant) {
        self.config.interface.mtu = mtu;
        self.peers.set_local(Local { mtu, ..Local::clone(&self.peers.local) }, now);
        self.settle(now);
    }

    /// Gives the lanes changes of the kernel's routes, to be applied together.
    pub fn route(&mut self, changes: &[Change]) {
        self.peers.route(changes.iter().cloned());
        self.peers.flush_routes();
    }

    /// Listens wherever the config and the host's addresses, `local`, allow, and nowhere else.
    /// A device can appear without any notice, so call this every second or so.
    pub fn listen(&mut self, local: &[HostAddress], now: Instant) {
        let config = Some(&self.config).filter(|_| !self.peers.is_stopping);
        let fabrics = &mut self.devices.fabrics;
        let rails =
            config.filter(|it| it.uses_setup(Setup::Tcp)).map(|_| fabrics.tcp_setup.rails());
        let warning = rails.as_ref().and_then(|it| it.as_ref().err()).map(ToString::to_string);
        if self.listeners.update(fabrics, config, local, warning) {
            self.peers.redial_all(Dialer::start_afresh, now);
        }
        let settings = Local {
            rails: rails.and_then(Result::ok).unwrap_or_else(|| self.peers.local.rails.clone()),
            has_rdma_cm: self.listeners.devices(Via::Rdma).next().is_some(),
            ..Local::clone(&self.peers.local)
        };
        self.peers.set_local(settings, now);
        self.update_gossip(now);
        self.settle(now);
    }

    /// The host's addresses, as last given to [`Self::listen`].
    pub fn local_addresses(&self) -> &[HostAddress] {
        self.listeners.local()
    }

    /// Makes every missing connection's next call due, because a link or an address has changed.
    pub fn underlay_changed(&mut self, now: Instant) {
        self.devices.fabrics.rdma.underlay_changed();
        self.devices.fabrics.tcp_setup.underlay_changed();
        self.peers.redial_all(Dialer::reset_backoff, now);
        self.settle(now);
    }

    /// A host name to look up now. Its answer must go to [`Self::name_resolved`].
    pub fn next_lookup(&mut self) -> Option<String> {
        self.names.start_next()
    }

    /// Takes a name's addresses, and says whether they changed. A failure keeps the old ones.
    pub fn name_resolved(
        &mut self,
        name: &str,
        answer: io::Result<Vec<IpAddr>>,
        now: Instant,
    ) -> bool {
        let (mut waiting, mut has_changed) = self.names.answered(name, answer, now);
        let Some(known) = self.names.get(name) else { return false };
        waiting.retain(|&id| self.peers.get(id).is_some());
        for id in waiting {
            let peer = &mut self.peers[id];
            if let Some(error) = &known.error {
                self.connector.errors.record(
                    Some(peer),
                    &format!("cannot resolve {name}"),
                    error,
                    now,
                );
            }
            if peer.link.names().any(|it| it.0 == name && it.1 != known.addresses) {
                self.members.listed_peer_moved(&peer.entry.allowed_ips);
                has_changed = true;
            }
            self.peers.handle(id, Input::Addresses(name, &known.addresses), now);
        }
        if Self::seed_names(&self.config).any(|it| it == name) {
            self.update_gossip(now);
        }
        self.settle(now);
        has_changed
    }

    /// Finds out now whether `len` bytes can be registered, if there is a device to try it on.
    pub fn try_registering(&mut self, len: usize) -> Result<(), fabric::Error> {
        let device = self.listeners.devices(Via::Rdma).next();
        device.map_or(Ok(()), |device| self.devices.chunk(Via::Rdma, device, len).map(drop))
    }

    /// Parts from every peer and leaves the cluster. Packets wait from now on, and none is refused.
    /// Turn the node and its lanes until [`Self::is_stopped`].
    pub fn stop(&mut self, now: Instant) {
        self.peers.stop(now);
        self.members.say_farewell();
        self.listen(&[], now);
    }

    /// Whether it listens through rdma_cm on InfiniBand or RoCE, whose calls need a path.
    pub fn asks_for_paths(&self) -> bool {
        self.listeners.devices(Via::Rdma).any(|device| device.kind != "iWARP")
    }

    pub fn is_stopped(&self) -> bool {
        self.peers.is_stopping && self.devices.pairs() == 0
    }

    pub fn lane_counters(&self) -> impl Iterator<Item = &lane::counters::LaneCounters> {
        self.lanes.iter().map(|lane| &*lane.counters)
    }
}
