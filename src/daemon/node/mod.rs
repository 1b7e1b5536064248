//! The control thread's decisions: who to call, whom to accept, and what each lane is given.
//!
//! A [`Node`] reaches the world only through its fabrics and the lanes' mailboxes, and is told the
//! time. The daemon drives it from `poll`, and the simulation from a virtual clock.

mod calls;
mod conn;
mod journal;
mod listen;
mod peer;
mod ports;
mod reconfigure;
mod report;
mod review;

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Instant;

use slab::Slab;

use self::conn::Conn;
use self::journal::Refusals;
use self::listen::Listeners;
use self::peer::Peer;
use self::ports::PortState;
use crate::config::{Config, Key, Tuning};
use crate::fabric::{self, Fabric};
use crate::lane::message::{ConnKey, DeviceKey, Event, Via};
use crate::lane::{self, message::Command};
use crate::link::handshake::Identity;
use crate::mailbox::Mailbox;
use crate::packet::{Offloads, Routes};

/// Events taken from one source in one turn, so that a flood of calls cannot hold up the rest.
const EVENT_BUDGET: usize = 256;

/// A node's two fabrics. In tests and benchmarks either can be a `memory` fabric.
pub struct Fabrics {
    pub rdma: Box<dyn Fabric>,
    pub tcp: Box<dyn Fabric>,
}

impl Fabrics {
    fn get(&mut self, via: Via) -> &mut dyn Fabric {
        match via {
            Via::Rdma => &mut *self.rdma,
            Via::Tcp => &mut *self.tcp,
        }
    }
}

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
    pub page_size: usize,
    /// Secret and random: the instance number and every nonce come from it.
    pub seed: [u8; 32],
}

pub struct Node {
    config: Config,
    keys: Vec<Key>,
    identity: Identity,
    offloads: Offloads,
    page_size: usize,
    entropy: blake3::OutputReader,
    started: Instant,

    lanes: Vec<lane::Handle>,
    events: Mailbox<Event>,
    fabrics: Fabrics,
    listeners: Listeners,
    ports: BTreeMap<(DeviceKey, usize), PortState>,

    peers: Slab<Peer>,
    routes: Arc<Routes>,
    conns: BTreeMap<ConnKey, Conn>,
    /// Calls accepted and not yet proved.
    unproved: usize,
    /// When each peer next needs a review.
    agenda: BTreeSet<(Instant, usize)>,
    lookups: BTreeSet<String>,
    refusals: Refusals,
    /// Why a receive pool could not grow, until one can.
    memory_warning: Option<String>,
    stopping: bool,
}

impl Node {
    /// A node that is not listening yet: see [`Self::listen`].
    pub fn new(parts: Parts, now: Instant) -> Self {
        let Parts { config, keys, fabrics, lanes, events, offloads, page_size, seed } = parts;
        let mut entropy = blake3::Hasher::new_keyed(&seed).finalize_xof();
        let instance = u64::from_le_bytes(random(&mut entropy));
        let mut node = Self {
            identity: Identity::new(config.interface.identity(), instance),
            config: Config { peers: Vec::new(), ..config.clone() },
            keys: keys.clone(),
            offloads,
            page_size,
            entropy,
            started: now,
            lanes,
            events,
            fabrics,
            listeners: Listeners::default(),
            ports: BTreeMap::new(),
            peers: Slab::new(),
            routes: Arc::default(),
            conns: BTreeMap::new(),
            unproved: 0,
            agenda: BTreeSet::new(),
            lookups: BTreeSet::new(),
            refusals: Refusals::default(),
            memory_warning: None,
            stopping: false,
        };
        node.reconfigure(config, keys, now);
        node
    }

    pub fn config(&self) -> &Config {
        &self.config
    }

    /// The descriptors that become readable when a turn is due.
    pub fn fds(&self) -> [BorrowedFd<'_>; 3] {
        [self.events.as_fd(), self.fabrics.rdma.fd(), self.fabrics.tcp.fd()]
    }

    /// When a turn is due even if no descriptor becomes readable.
    pub fn deadline(&self) -> Option<Instant> {
        self.agenda.first().map(|&(when, _)| when)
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
        for via in Via::ALL {
            for _ in 0..EVENT_BUDGET {
                let Some(event) = self.fabrics.get(via).next_event() else { break };
                self.fabric_event(via, event, now);
                busy = true;
            }
        }
        for _ in 0..EVENT_BUDGET {
            let Some(&(_, peer)) = self.agenda.first().filter(|(when, _)| *when <= now) else {
                break;
            };
            self.review(peer, now);
            busy = true;
        }
        busy
    }

    fn lane_event(&mut self, event: Event, now: Instant) {
        match event {
            Event::Attached { conn } => self.attached(conn, now),
            Event::Confirmed { conn, confirm } => self.confirmed(conn, &confirm, now),
            Event::Up { conn } => self.answered(conn, now),
            Event::Stalled { conn } => self.set_stalled(conn, true, now),
            Event::Resumed { conn } => self.set_stalled(conn, false, now),
            Event::Failed { conn, failure } => self.lane_failed(conn, &failure, now),
            Event::Detached { conn, pair, ring } => {
                let proof = pair.destroy().ok();
                drop(ring);
                self.finish_closing(conn, proof);
            }
            Event::PoolLow { lane, device, receives } => self.grow_pool(device, lane, receives),
            Event::PortFailed { lane, device } => self.retire_port(device, lane, now),
            Event::PortRemoved { lane, device } => self.port_removed(device, lane),
        }
    }

    fn fabric_event(&mut self, via: Via, event: fabric::Event, now: Instant) {
        use fabric::Event as E;
        match event {
            E::FindingPath { .. } => {}
            E::Resolved { id, path } => self.resolved(ConnKey(via, id), path, now),
            E::Request { id, path, data } => self.requested(ConnKey(via, id), path, &data, now),
            E::Accepted { id, data } => self.accepted(ConnKey(via, id), &data, now),
            E::Rejected { id, data } => self.rejected(ConnKey(via, id), &data, now),
            E::Failed { id, reason } => self.broke(ConnKey(via, id), &reason, now),
            E::DeviceRemoved { device, listeners } => {
                listeners.into_iter().for_each(|address| self.listeners.lost(via, address));
                self.device_removed(DeviceKey(via, device), now);
            }
            E::ListenerLost { address } => self.listeners.lost(via, address),
        }
    }

    /// Whether a lane has found its TUN queue dead, and waits for another.
    pub fn needs_tun(&self) -> bool {
        self.lanes.iter().any(|lane| lane.counters.tun_failed.get() != 0)
    }

    /// Closes every connection, and makes no more. Turn it and its lanes until [`Self::is_stopped`].
    pub fn stop(&mut self, now: Instant) {
        self.stopping = true;
        self.listen(&[], now);
        self.close_where(|_| true, now);
    }

    pub fn is_stopped(&self) -> bool {
        self.stopping && self.conns.is_empty()
    }

    /// How often each lane has turned. One whose count stands still for seconds is stuck.
    pub fn heartbeats(&self) -> Vec<u64> {
        self.lanes.iter().map(|lane| lane.counters.turns.get()).collect()
    }

    fn tuning(&self) -> &Tuning {
        &self.config.tuning
    }

    fn tell(&self, lane: usize, command: Command) {
        self.lanes[lane].commands.send(command);
    }
}

fn random<const N: usize>(entropy: &mut blake3::OutputReader) -> [u8; N] {
    let mut bytes = [0; N];
    entropy.fill(&mut bytes);
    bytes
}
