//! The data path. A lane is one TUN queue, one transmit pool, and per device a completion queue,
//! a receive pool and queue pairs. It shares nothing mutable with other lanes.
//!
//! [`Lane::turn`] does a bounded amount of work and never blocks; [`thread`] calls it in a loop.

mod conn;
pub mod counters;
mod deliver;
mod lifecycle;
pub mod message;
mod peer;
mod receive;
mod ring;
mod share;
mod spin;
pub mod thread;
mod tick;
mod tx;

use std::collections::HashMap;
use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use slab::Slab;

use self::conn::Conn;
use self::counters::LaneCounters;
use self::message::{Command, ConnKey, Event};
use self::peer::Peers;
use self::share::Share;
use self::tx::{LoneFlow, TxQueues};
use crate::buffer::{Region, RxPool, TxBuffer};
use crate::config::Tuning;
use crate::host::Tun;
use crate::link::timers::Patience;
use crate::mailbox::{Mailbox, Sender};
use crate::packet::{Routes, icmp};

/// The most devices that one lane uses.
pub const MAX_DEVICES: usize = 64;

/// The control thread's end of a lane.
pub struct Handle {
    pub commands: Sender<Command>,
    pub counters: Arc<LaneCounters>,
    /// The transmit pool, to be registered with each device that the lane uses.
    pub tx_region: Arc<Region>,
}

pub struct Lane<T> {
    index: usize,
    tuning: Tuning,
    commands: Mailbox<Command>,
    events: Sender<Event>,
    counters: Arc<LaneCounters>,

    tun: T,
    /// Whether the last turn read anything.
    flowing: bool,
    /// Whether the last turn stopped at a bound on commands or reads, with more waiting.
    cut_short: bool,
    /// If so, how many small packets in a row it had read.
    small_run: usize,
    tx: TxQueues,
    lone_flow: LoneFlow,
    /// What the next packet is read into, and what a packet's pieces are built in. Each is absent
    /// only while a function works on it.
    read_buffer: Option<TxBuffer>,
    piece_buffer: Option<TxBuffer>,
    icmp: icmp::Limiter,
    copies: Box<deliver::Copies>,

    routes: Arc<Routes>,
    broadcast: bool,
    /// The link-local addresses of connected peers.
    neighbours: HashMap<IpAddr, usize>,
    peers: Peers,
    shares: Slab<Share>,
    conns: Slab<Conn>,
    conn_index: HashMap<ConnKey, usize>,
    /// Connections that may have receives to post or a note to send.
    touched: Vec<usize>,

    next_tick: Instant,
    next_review: Instant,
}

impl<T: Tun> Lane<T> {
    /// Makes lane number `index`, which reports to `events`.
    pub fn new(
        index: usize,
        tuning: &Tuning,
        tun: T,
        events: Sender<Event>,
        now: Instant,
    ) -> io::Result<(Self, Handle)> {
        let commands = Mailbox::new()?;
        let counters = Arc::new(LaneCounters::default());
        let mut tx = TxQueues::new(tuning.send_buffers, tuning.packing, counters.clone())?;
        let tx_region = tx.pool().region().clone();
        let handle = Handle { commands: commands.sender(), counters: counters.clone(), tx_region };
        let lane = Self {
            index,
            tuning: tuning.clone(),
            commands,
            events,
            counters,
            tun,
            flowing: false,
            cut_short: false,
            small_run: 0,
            read_buffer: tx.pool_mut().take(),
            piece_buffer: tx.pool_mut().take(),
            tx,
            lone_flow: LoneFlow::default(),
            icmp: icmp::Limiter::new(now),
            copies: Box::new(deliver::NO_COPIES),
            routes: Arc::default(),
            broadcast: false,
            neighbours: HashMap::new(),
            peers: Peers::default(),
            shares: Slab::new(),
            conns: Slab::new(),
            conn_index: HashMap::new(),
            touched: Vec::new(),
            next_tick: now,
            next_review: now,
        };
        lane.publish();
        Ok((lane, handle))
    }

    /// Does the work that is waiting, up to a bound. Returns whether there was any.
    pub fn turn(&mut self, now: Instant) -> bool {
        self.work(now, true)
    }

    /// A turn, with or without a look at the TUN.
    fn work(&mut self, now: Instant, read_tun: bool) -> bool {
        self.cut_short = false;
        let obeyed = self.obey(now);
        // Completions come before timers: after a pause of our own, they show the peers alive.
        let completed = self.complete(now);
        self.restock(now);
        if now >= self.next_tick {
            self.tick(now);
        }
        if obeyed || completed {
            self.tx.wake_deferred();
        }
        self.send_ready(now);
        // What was just delivered may have been answered already, and the answer can carry the
        // grant. So the TUN is read before any credit message is considered.
        let read = (read_tun || completed) && self.transmit(now);
        self.send_notes(now);
        self.publish();
        obeyed || completed || read
    }

    /// Whether the last turn left work that no descriptor will announce.
    fn is_behind(&self) -> bool {
        self.cut_short
            || self.tx.any_ready()
            || self.shares.iter().any(|(_, share)| !share.dead && share.port.may_have_more())
    }

    /// Arms the completion queues. Returns whether any was not armed already.
    fn arm(&mut self, now: Instant) -> bool {
        let mut any = false;
        for index in 0..self.shares.capacity() {
            let Some(share) = self.shares.get_mut(index).filter(|s| !s.dead && !s.armed) else {
                continue;
            };
            (share.armed, any) = (true, true);
            if let Err(error) = share.port.arm() {
                self.fail_share(index, &error, now);
            }
        }
        any
    }

    /// When a turn is due even if nothing arrives.
    pub fn deadline(&self) -> Instant {
        self.next_tick
    }

    pub fn tun_mut(&mut self) -> &mut T {
        &mut self.tun
    }

    /// Continues on a queue of a new TUN device.
    pub fn replace_tun(&mut self, tun: T) {
        self.tun = tun;
        self.counters.tun_failed.set(0);
    }

    /// The receive pools, for tests that empty them.
    pub fn receive_pools(&mut self) -> impl Iterator<Item = &mut RxPool> {
        self.shares.iter_mut().map(|(_, share)| &mut share.port.pool)
    }

    fn patience(&self) -> Option<Patience> {
        Patience::of(&self.tuning)
    }

    fn publish(&self) {
        let in_hand =
            usize::from(self.read_buffer.is_some()) + usize::from(self.piece_buffer.is_some());
        self.counters.send_buffers_free.set(self.tx.pool().available() + in_hand);
        self.counters.turns.add(1);
        self.shares.iter().for_each(|(_, share)| share.publish());
    }
}
