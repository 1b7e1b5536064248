//! The data path. A lane is one TUN queue, one transmit pool, and per device a completion queue,
//! a receive pool and queue pairs. It shares nothing mutable with other lanes.
//!
//! [`Lane::turn`] does a bounded amount of work and never blocks; [`thread`] calls it in a loop.

mod commands;
mod conn;
mod connections;
pub mod counters;
mod deadlines;
mod device;
mod example;
pub mod message;
mod peak_use;
mod peer;
mod plane;
mod ring;
mod rx;
mod shrink;
mod spin;
mod steer;
pub mod switch;
pub mod thread;
mod tx;

use std::io;
use std::sync::Arc;
use std::time::Instant;

use slab::Slab;

use self::connections::Connections;
use self::counters::LaneCounters;
use self::device::LaneDevice;
pub use self::device::max_receives;
use self::message::{Command, Event, Failure};
pub use self::plane::Plane;
use self::rx::Copies;
use self::switch::{Exchange, Switch};
use self::tx::{Reader, RouterState, TxQueues};
use crate::buffer::{Region, RxPool};
use crate::config::Tuning;
use crate::host::Tun;
use crate::link::wire::MAX_SEALED;
use crate::mailbox::{Mailbox, Sender};

/// The most devices that one lane uses.
pub const MAX_DEVICES: usize = 64;

/// The control thread's end of a lane.
pub struct Handle {
    pub commands: Sender<Command>,
    pub counters: Arc<LaneCounters>,
    /// The transmit pool, to be registered with each device that the lane uses.
    pub tx_region: Arc<Region>,
    exchange: Arc<Exchange>,
}

pub struct Lane<T> {
    index: usize,
    tuning: Tuning,
    plane: Plane,
    commands: Mailbox<Command>,
    counters: Arc<LaneCounters>,
    tun: T,
    reader: Reader,
    router: RouterState,
    /// Used only in Ethernet mode.
    switch: Box<Switch>,
    tx: TxQueues,
    copies: Box<Copies>,
    /// Where an encrypted message is decrypted to. The room takes no memory until then.
    decrypted: Vec<u8>,
    connections: Connections,
    devices: Slab<LaneDevice>,
    /// The NUMA node of the first device that reports one.
    numa_node: Option<usize>,
    /// Whether the last turn stopped at its bound on commands or reads, with more waiting.
    cut_short: bool,
}

impl<T: Tun> Lane<T> {
    /// Makes lane number `index`, which reports to `events`.
    pub fn new(
        index: usize,
        tuning: &Tuning,
        plane: Plane,
        tun: T,
        events: Sender<Event>,
        now: Instant,
    ) -> io::Result<(Self, Handle)> {
        let commands = Mailbox::new()?;
        let counters = Arc::new(LaneCounters::new(plane));
        let (switch, exchange) = Switch::new(plane, events.clone(), now);
        let mut tx = TxQueues::new(tuning.send_buffers, tuning.packing, plane, counters.clone())?;
        let tx_region = tx.pool().region().clone();
        let handle =
            Handle { commands: commands.sender(), counters: counters.clone(), tx_region, exchange };
        let lane = Self {
            index,
            tuning: tuning.clone(),
            plane,
            commands,
            counters,
            tun,
            reader: Reader::new(tx.pool_mut()),
            router: RouterState::new(tx.pool_mut(), now),
            switch,
            tx,
            copies: Box::new(Copies::EMPTY),
            decrypted: vec![0; MAX_SEALED],
            connections: Connections::new(events, now),
            devices: Slab::new(),
            numa_node: None,
            cut_short: false,
        };
        lane.publish();
        Ok((lane, handle))
    }

    /// Does the work that is waiting, up to a bound. Returns whether there was any.
    pub fn turn(&mut self, now: Instant) -> bool {
        self.work(now, true)
    }

    /// A turn, with or without a read of the TUN.
    fn work(&mut self, now: Instant, read_tun: bool) -> bool {
        self.cut_short = false;
        let had_commands = self.run_commands(now);
        if self.plane == Plane::Ethernet {
            self.switch.maintain(now);
        }
        // Completions come before timers. If this thread was paused, they show that the peers were
        // not silent meanwhile.
        let completed = self.poll_devices(now);
        self.detach_flushed(now);
        self.run_timers(now);
        self.post_receives(now);
        if had_commands || completed {
            self.tx.wake_deferred();
        }
        self.send_ready(now);
        // What was just delivered may have been answered already, and the answer can carry the
        // grant. So the TUN is read before any credit message is considered.
        let read = (read_tun || completed) && self.read_tun(now);
        self.send_control_messages(now);
        self.publish();
        had_commands || completed || read
    }

    /// Whether the last turn left work that no descriptor will announce.
    fn is_behind(&self) -> bool {
        self.cut_short
            || self.tx.any_ready()
            || self.devices.iter().any(|(_, device)| !device.dead && device.queues.may_have_more())
    }

    /// Arms the completion queues. Returns whether any was not armed already.
    fn arm(&mut self, now: Instant) -> bool {
        let mut any = false;
        for index in 0..self.devices.capacity() {
            let Some(device) = self.devices.get_mut(index).filter(|it| !it.dead && !it.armed)
            else {
                continue;
            };
            (device.armed, any) = (true, true);
            if let Err(error) = device.queues.arm() {
                self.fail_device(index, &error, now);
            }
        }
        any
    }

    /// Gives up every connection of a completion queue that can no longer be polled or armed.
    fn fail_device(&mut self, index: usize, error: &io::Error, now: Instant) {
        let device = &mut self.devices[index];
        device.dead = true;
        self.connections.events.send(Event::DeviceFailed { lane: self.index, device: device.key });
        for (_, &conn) in &device.conns {
            let failure = Failure::Resources(format!("the completion queue failed: {error}"));
            self.connections.fail(conn, failure, &mut self.tx, now);
        }
    }

    /// When a turn is due even if nothing arrives.
    pub fn deadline(&self) -> Option<Instant> {
        self.connections.deadlines.next_time()
    }

    /// The NUMA node that the lane's thread should run on, once it has a device with one.
    pub fn numa_node(&self) -> Option<usize> {
        self.numa_node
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
        self.devices.iter_mut().map(|(_, device)| &mut device.queues.pool)
    }

    fn publish(&self) {
        // The reader and the router each keep one buffer, which is empty between turns.
        self.counters.send_buffers_free.set(self.tx.pool().available() + 2);
        self.counters.turns.add(1);
        for (_, device) in &self.devices {
            device.publish();
        }
    }
}
