//! The control thread's decisions: who to call, whom to accept, and what each lane is given.
//!
//! A [`Node`] reaches the world only through its fabrics and the lanes' mailboxes, and is told the
//! time. The daemon drives it from `poll`, and the simulation from a virtual clock. It passes each
//! event to the part that owns the records: [`PeerTable`], [`Members`], [`Connector`] or [`Devices`].

mod announce;
mod connector;
mod devices;
mod learnt;
mod listen;
mod log;
mod members;
mod peer;
mod peers;
mod report;

use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Instant;

use self::connector::{Connector, Context};
use self::devices::Devices;
pub use self::devices::Fabrics;
use self::learnt::MacMonitor;
use self::listen::Listeners;
use self::members::Members;
pub use self::members::{ClusterRoutes, MemberRoutes, is_same_prefix};
use self::peers::PeerTable;
use crate::config::{self, Config, Key, Setup};
use crate::fabric;
use crate::host::HostAddress;
use crate::lane;
use crate::lane::message::{Command, ConnKey, Event, Via};
use crate::link::dial::Dialer;
use crate::link::machine::Input;
use crate::mailbox::Mailbox;
use crate::packet::Offloads;

/// Events taken from one source in one turn, so that a flood of calls cannot hold up the rest.
const EVENT_BUDGET: usize = 256;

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
    /// Whether the processor has instructions for AES-GCM.
    pub has_aes: bool,
    pub page_size: usize,
    /// Secret and random: the instance number and every nonce come from it.
    pub seed: [u8; 32],
}

pub struct Node {
    config: Config,
    started: Instant,
    lanes: Lanes,
    events: Mailbox<Event>,
    listeners: Listeners,
    peers: PeerTable,
    members: Members,
    connector: Connector,
    devices: Devices,
    /// Only in Ethernet mode.
    learnt: Option<MacMonitor>,
}

impl Node {
    /// A node that is not listening yet: see [`Self::listen`].
    pub fn new(parts: Parts, now: Instant) -> Self {
        let Parts { config, keys, fabrics, lanes, events, offloads, has_aes, page_size, seed } =
            parts;
        let lanes = Lanes::from(lanes);
        let mut node = Self {
            config: Config { peers: Vec::new(), ..config.clone() },
            started: now,
            learnt: config.interface.is_ethernet().then(|| MacMonitor::new(&lanes, now)),
            events,
            listeners: Listeners::default(),
            peers: PeerTable::new(lanes.clone()),
            members: Members::default(),
            connector: Connector::new(config.interface.identity(), offloads, has_aes, seed, now),
            devices: Devices::new(fabrics, lanes.clone(), config.tuning.clone(), page_size),
            lanes,
        };
        node.reconfigure(config, keys, now);
        node
    }

    pub fn config(&self) -> &Config {
        &self.config
    }

    /// The connector, and all that it works on.
    fn connector(&mut self, now: Instant) -> (&mut Connector, Context<'_>) {
        let (_, connector, cx) = self.parts(now);
        (connector, cx)
    }

    fn parts(&mut self, now: Instant) -> (&mut Members, &mut Connector, Context<'_>) {
        let Self { config, lanes, listeners, peers, devices, members, connector, .. } = self;
        (members, connector, Context { config, lanes, listeners, peers, devices, now })
    }

    /// Applies all of `config`, whose name, mode and tuning must be those that the node has. A
    /// connection ends only if the new config would not have made it. Listeners follow at the next
    /// [`Self::listen`].
    pub fn reconfigure(&mut self, config: Config, keys: Vec<Key>, now: Instant) {
        let member_terms = |it: &Config| {
            let has_timeout = it.cluster.as_ref().map(|cluster| cluster.idle_timeout.is_some());
            (it.interface.transport, it.interface.setup, has_timeout)
        };
        let affects_members = member_terms(&self.config) != member_terms(&config);
        let old = std::mem::replace(&mut self.config, config).interface;
        let settings = self.config.fabric_settings();
        Via::ALL.into_iter().for_each(|via| self.devices.fabrics.get(via).configure(&settings));
        self.listeners.configure(&self.config);
        let (members, connector, cx) = &mut self.parts(now);
        let new = &cx.config.interface;
        // The MTU is among the terms that a connection is made with.
        let essentials = |it: &config::Interface| (it.identity(), it.port, it.tcp_port, it.mtu);
        let outdated = cx.peers.outdated(cx.config, |peer| {
            essentials(&old) != essentials(new)
                || peer.config.is_set_up_over_tcp() && old.ports != new.ports
                || peer.member.is_some() && affects_members
        });
        outdated.iter().for_each(|&id| connector.forget_peer(cx, id));
        connector.set_credentials(cx, keys);
        for id in cx.peers.apply(cx.config, &outdated, now) {
            connector.forget_peer(cx, id);
        }
        members.reconfigure(connector, cx);
        connector.follow_encrypt(cx);
    }

    /// Changes only the MTU, as when the bridge's has changed.
    pub fn set_mtu(&mut self, mtu: u16, now: Instant) {
        let mut config = self.config.clone();
        config.interface.mtu = mtu;
        self.reconfigure(config, self.connector.keys.clone(), now);
    }

    /// The descriptors that become readable when a turn is due.
    pub fn fds(&self) -> [BorrowedFd<'_>; 4] {
        let Fabrics { rdma, tcp, manual } = &self.devices.fabrics;
        [self.events.as_fd(), rdma.fd(), tcp.fd(), manual.fd()]
    }

    /// When a turn is due even if no descriptor becomes readable.
    pub fn deadline(&self) -> Option<Instant> {
        let all = [self.peers.due.next_time(), self.connector.deadline(), self.members.deadline()];
        all.into_iter().flatten().min()
    }

    /// Handles what is waiting, up to a bound. Call it again before sleeping if it returns true.
    pub fn turn(&mut self, now: Instant) -> bool {
        let mut busy = false;
        self.events.acknowledge();
        for _ in 0..EVENT_BUDGET {
            let Some(event) = self.events.take() else { break };
            self.lane_event(event, now);
            busy = true;
        }
        self.devices.poll_destroying();
        for via in Via::ALL {
            for _ in 0..EVENT_BUDGET {
                let Some(event) = self.devices.fabrics.get(via).next_event() else { break };
                self.fabric_event(via, event, now);
                busy = true;
            }
        }
        self.learnt.iter_mut().for_each(|learnt| learnt.poll(&self.peers, now));
        if std::mem::take(&mut self.connector.own.has_changed) {
            self.announce_membership(now);
        }
        let (members, connector, cx) = &mut self.parts(now);
        busy | members.poll(connector, cx, EVENT_BUDGET) | connector.poll(cx, EVENT_BUDGET)
    }

    fn lane_event(&mut self, event: Event, now: Instant) {
        let (connector, cx) = &mut self.connector(now);
        match event {
            Event::MacUpdates => {}
            Event::Wanted(id) => connector.wanted(cx, id),
            Event::Attached(key) => connector.receives_posted(cx, key),
            Event::Heard(key) => connector.advance(cx, key, Input::Heard),
            Event::Message(key, kind, body) => {
                connector.advance(cx, key, Input::Message(kind, &body));
                connector.tell_lane(cx, key, Command::Handled(key));
            }
            Event::Stalled(key) => connector.set_stalled(cx, key, true),
            Event::Resumed(key) => connector.set_stalled(cx, key, false),
            Event::Failed(key, failure) => connector.lane_failed(cx, key, &failure),
            Event::Detached(key, pair, ring) => cx.devices.destroy_pair(key, pair, ring),
            Event::PoolLow { lane, device, receives } => {
                cx.devices.grow_pool(device, lane, receives)
            }
            Event::PoolShrank(chunks) => drop(chunks),
            Event::DeviceIdle { lane, device } => cx.devices.retire_if_idle(device, lane),
            Event::DeviceFailed { lane, device } => {
                for (key, reason) in cx.devices.retire(device, lane) {
                    connector.fail(cx, key, &reason);
                }
            }
            Event::DeviceRemoved { lane, device, queues } => {
                cx.devices.destroy_queues(device, lane, queues)
            }
        }
    }

    fn fabric_event(&mut self, via: Via, event: fabric::Event, now: Instant) {
        use fabric::Event as E;
        let (connector, cx) = &mut self.connector(now);
        let key = |id| ConnKey(via, id);
        match event {
            E::FindingPath { id } => connector.finding_path(key(id), now),
            E::Resolved { id, path } => connector.resolved(cx, key(id), path),
            E::Request { id, path, data } => connector.requested(cx, key(id), path, &data),
            E::Accepted { id, data } => connector.accepted(cx, key(id), &data),
            E::Rejected { id, data } => connector.advance(cx, key(id), Input::Rejected(&data)),
            E::Failed { id, reason } => connector.broke(cx, key(id), &reason),
            E::DeviceRemoved { device, listeners } => {
                for (key, reason) in cx.devices.remove(via, device) {
                    connector.fail(cx, key, &reason);
                }
                listeners.into_iter().for_each(|address| self.listeners.lost(via, address));
            }
            E::ListenerLost { address } => self.listeners.lost(via, address),
            E::PortChanged { device, port, change } => {
                connector.port_changed(cx, via, &device, port, change)
            }
            E::SetupRequest(request) => connector.setup_requested(cx, request),
        }
    }

    /// Listens wherever the config and the host's addresses, `local`, allow, and nowhere else.
    /// A device can appear without any notice, so call this every second or so.
    pub fn listen(&mut self, local: &[HostAddress], now: Instant) {
        let config = Some(&self.config).filter(|_| !self.connector.stopping);
        let fabrics = &mut self.devices.fabrics;
        let rails = config.filter(|it| it.uses_setup(Setup::Tcp)).map(|_| fabrics.manual.rails());
        self.peers.set_rails(rails.as_ref().and_then(|it| it.as_ref().ok().copied()), now);
        let warning = rails.and_then(Result::err).map(|error| error.to_string());
        if self.listeners.update(fabrics, config, local, warning) {
            self.peers.redial_all(Dialer::start_afresh, now);
        }
        self.announce_membership(now);
    }

    /// Makes every missing connection's next call due, because a link or an address has changed.
    pub fn underlay_changed(&mut self, now: Instant) {
        self.devices.fabrics.rdma.underlay_changed();
        self.peers.redial_all(Dialer::reset_backoff, now);
    }

    /// A host name to look up now. Its answer must go to [`Self::name_resolved`].
    pub fn next_lookup(&mut self, now: Instant) -> Option<String> {
        self.connector.lookups.start_next().or_else(|| self.members.next_lookup(now))
    }

    /// Takes a name's addresses, and says whether they changed. A failure keeps the old ones.
    pub fn name_resolved(
        &mut self,
        name: &str,
        answer: io::Result<Vec<IpAddr>>,
        now: Instant,
    ) -> bool {
        let (members, connector, cx) = &mut self.parts(now);
        let has_new_seeds = members.name_resolved(name, &answer, now);
        if has_new_seeds {
            members.announce(connector, cx);
        }
        has_new_seeds | connector.name_resolved(cx, name, answer)
    }

    /// The underlay addresses that it uses beyond the listed peers' literal ones: those of host
    /// names, of `join`, of members, and of nodes that are joining.
    pub fn learnt_endpoints(&self) -> impl Iterator<Item = IpAddr> {
        let named =
            self.peers.all().flat_map(peer::Peer::names).flat_map(|(_, addresses)| addresses);
        let members =
            self.member_entries().flat_map(|it| &it.endpoints).filter_map(|it| it.host.ip());
        named
            .copied()
            .chain(self.members.seed_addresses())
            .chain(members)
            .chain(self.members.greeters())
    }

    /// Finds out now whether `len` bytes can be registered, if there is a device to try it on.
    pub fn try_registering(&mut self, len: usize) -> Result<(), fabric::Error> {
        let device = self.listeners.devices(Via::Rdma).next();
        device.map_or(Ok(()), |device| self.devices.chunk(Via::Rdma, device, len).map(drop))
    }

    /// Closes every connection, and makes no more. Turn it and its lanes until [`Self::is_stopped`].
    pub fn stop(&mut self, now: Instant) {
        let (members, connector, cx) = &mut self.parts(now);
        connector.stop(cx);
        members.leave(connector, cx);
        self.listen(&[], now);
    }

    /// Whether it listens through rdma_cm on InfiniBand or RoCE, whose calls need a path.
    pub fn asks_for_paths(&self) -> bool {
        self.listeners.devices(Via::Rdma).any(|device| device.kind != "iWARP")
    }

    pub fn is_stopped(&self) -> bool {
        self.connector.stopping && self.devices.pairs() == 0
    }

    pub fn lane_counters(&self) -> impl Iterator<Item = &lane::counters::LaneCounters> {
        self.lanes.iter().map(|lane| &*lane.counters)
    }
}
