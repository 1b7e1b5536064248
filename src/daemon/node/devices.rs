//! Completion queues, queue pairs and registered memory. They are made and destroyed here, on the
//! control thread, so that no lane ever waits for that.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use super::Lanes;
use super::connector::Conn;
use super::placement::{Placement, completion_vector};
use crate::buffer::{Layout, Region, Ring};
use crate::config::{Bulk, Tuning};
use crate::daemon::sizing;
use crate::fabric::{
    Capacity, Chunk, Destroying, Detached, Device, DeviceId, DeviceQueues, Error, Fabric, QueuesId,
    Registration, SetupFabric, WritableChunk,
};
use crate::lane::MAX_DEVICES;
use crate::lane::counters::DeviceCounters;
use crate::lane::message::{Command, DeviceKey, NewConn, NewDevice};
use crate::link::peer::{ConnKey, Via};
use crate::link::wire::MIN_WINDOW;
use crate::warnings::Warnings;

/// A queue that is refused is halved down to this: cxgb4 needs contiguous memory for it.
const MIN_COMPLETIONS: usize = 1024;
/// Send queue slots beyond the window, for messages that the peer has taken and the device has
/// not yet reported.
const SEND_SLACK: usize = 8;

/// A node's fabrics. In tests and benchmarks each can be a `memory` fabric.
pub struct Fabrics {
    pub rdma: Box<dyn Fabric>,
    pub tcp: Box<dyn Fabric>,
    pub tcp_setup: Box<dyn SetupFabric>,
}

impl Fabrics {
    pub(super) fn get(&mut self, via: Via) -> &mut dyn Fabric {
        match via {
            Via::Rdma => &mut *self.rdma,
            Via::Tcp => &mut *self.tcp,
            Via::TcpSetup => &mut *self.tcp_setup,
        }
    }
}

/// The record of the [`DeviceQueues`] that one lane has on one device.
pub(super) struct QueuesRecord {
    pub device: Device,
    pub layout: Layout,
    pub counters: Arc<DeviceCounters>,
    id: QueuesId,
    pairs: usize,
    /// Beyond this, further pairs get another, larger completion queue.
    max_pairs: usize,
    /// Whether its connections are being closed. It is destroyed after the last.
    is_retired: bool,
    /// Whether a pair could not be destroyed, and so may still use their memory.
    has_lost_pair: bool,
    /// Whether the device itself is gone.
    is_removed: bool,
}

/// The record of a queue pair, until it is destroyed.
struct PairRecord {
    device: DeviceKey,
    lane: usize,
}

pub(super) struct Devices {
    pub fabrics: Fabrics,
    /// By device and lane.
    pub queues: BTreeMap<(DeviceKey, usize), QueuesRecord>,
    pairs: BTreeMap<ConnKey, PairRecord>,
    /// The pairs whose buffers are not yet free, each with its ring.
    destroying: Vec<(ConnKey, PairRecord, Destroying, Option<Registration>)>,
    lanes: Lanes,
    /// For each lane, whether its transmit pool has been moved to a device's NUMA node.
    placed: Vec<bool>,
    pub placement: Placement,
    /// The receive pools' chunks, and the rings.
    regions: Vec<Weak<Region>>,
    tuning: Tuning,
    page_size: usize,
    /// Why a receive pool could not grow, until one can.
    pub memory_warning: Warnings,
}

impl Devices {
    pub fn new(fabrics: Fabrics, lanes: Lanes, tuning: Tuning, page_size: usize) -> Self {
        let (queues, pairs, destroying, memory_warning) = Default::default();
        let placed = vec![false; lanes.len()];
        Self {
            fabrics,
            queues,
            pairs,
            destroying,
            lanes,
            placed,
            placement: Placement::default(),
            regions: Vec::new(),
            tuning,
            page_size,
            memory_warning,
        }
    }

    /// The queue pairs in existence.
    pub fn pairs(&self) -> usize {
        self.pairs.len()
    }

    /// The memory that all pools and rings hold.
    pub fn resident_bytes(&self) -> usize {
        let tx = self.lanes.iter().map(|lane| lane.tx_region.clone());
        tx.chain(self.regions.iter().filter_map(Weak::upgrade)).map(|it| it.resident()).sum()
    }

    fn map(&mut self, len: usize, device: &Device) -> Result<Region, Error> {
        let region =
            Region::new(len).map_err(|error| Error::call(format!("map {len} bytes"), error))?;
        self.placement.place(&region, device);
        Ok(region)
    }

    fn count(&mut self, registration: &Registration) {
        self.regions.retain(|region| region.strong_count() > 0);
        self.regions.push(Arc::downgrade(registration.region()));
    }

    /// Creates a connection's queue pair, and hands it to its lane. `expected` counts the
    /// connections that the lane is likely to get.
    pub fn create_pair(
        &mut self,
        key: ConnKey,
        conn: &Conn,
        device: &Device,
        expected: impl FnOnce() -> usize,
    ) -> Result<(), Error> {
        let _preference = self.placement.near(device);
        let is_full = |at: &_| self.queues.get(at).is_some_and(|it| it.pairs >= it.max_pairs);
        let mut at = (DeviceKey(key.0, device.id, 0), conn.lane);
        while is_full(&at) {
            at.0.2 += 1;
        }
        let (device_key, lane) = at;
        if !self.queues.contains_key(&at) {
            let record = self.create_queues(device_key, lane, device, expected())?;
            self.queues.insert(at, record);
        }
        let queues = self.queues.get_mut(&at).filter(|queues| !queues.is_retired);
        let queues =
            queues.ok_or_else(|| Error::Other(format!("{} is being reset", device.name)))?;

        let (window, depth) = (self.tuning.window, device.max_queue_depth);
        let requests_per_message = if self.tuning.bulk == Bulk::Write { 2 } else { 1 };
        let capacity = Capacity {
            sends: (window * requests_per_message + SEND_SLACK).min(depth),
            receives: window.min(depth).max(MIN_WINDOW as usize),
            receive_entries: 1 + queues.layout.fragments(),
        };
        let pair = self.fabrics.get(key.0).create_pair(key.1, queues.id, capacity)?;
        queues.pairs += 1;
        self.pairs.insert(key, PairRecord { device: device_key, lane });
        let (peer, number, counters) = (conn.peer, conn.number, conn.counters.clone());
        let new = NewConn { device: device_key, peer, number, pair, capacity, counters };
        self.lanes[lane].commands.send(Command::Attach(key, new));
        Ok(())
    }

    fn create_queues(
        &mut self,
        key: DeviceKey,
        lane: usize,
        device: &Device,
        conns: usize,
    ) -> Result<QueuesRecord, Error> {
        if self.queues.keys().filter(|&&(_, other)| other == lane).count() >= MAX_DEVICES {
            return Err(Error::Other(format!("a lane takes at most {MAX_DEVICES} devices")));
        }
        let (tx_region, numa_node) = (self.lanes[lane].tx_region.clone(), device.numa_node);
        if numa_node.is_some() && !std::mem::replace(&mut self.placed[lane], true) {
            self.placement.place(&tx_region, device);
        }
        let entries = device.max_receive_entries.min(self.tuning.scatter_entries);
        let layout = Layout::new(self.page_size, entries, self.tuning.fragment_size);
        let (room, wanted) = sizing::completion_queue(&self.tuning, conns);
        let mut completions = device.max_completions.min(wanted);
        let vector = completion_vector(lane, &self.tuning, device);
        let fabric = self.fabrics.get(key.0);
        let tx = Registration::local(fabric, key.1, tx_region)?;
        let (id, queues) = loop {
            match fabric.create_queues(key.1, completions, vector) {
                Err(_) if completions > MIN_COMPLETIONS => {
                    completions = (completions / 2).max(MIN_COMPLETIONS);
                }
                outcome => break outcome?,
            }
        };

        let queues = Box::new(DeviceQueues::new(queues, completions, layout, tx));
        let (device, counters) = (device.clone(), Arc::<DeviceCounters>::default());
        let new = NewDevice { key, queues, numa_node, counters: counters.clone() };
        self.lanes[lane].commands.send(Command::AddDevice(new));
        Ok(QueuesRecord {
            device,
            layout,
            counters,
            id,
            pairs: 0,
            // A device that refused the size would refuse a larger one too.
            max_pairs: if completions == wanted { room } else { usize::MAX },
            is_retired: false,
            has_lost_pair: false,
            is_removed: false,
        })
    }

    /// Maps and registers `len` bytes for receives.
    pub fn chunk(&mut self, via: Via, device: &Device, len: usize) -> Result<Chunk, Error> {
        let region = self.map(len, device)?;
        Chunk::new(self.fabrics.get(via), device.id, region)
            .inspect(|it| self.count(it.registration()))
    }

    pub fn grow_pool(&mut self, key: DeviceKey, lane: usize, receives: usize) {
        let Some(queues) = self.queues.get(&(key, lane)).filter(|it| !it.is_retired) else {
            return;
        };
        let (device, len) = (queues.device.clone(), receives * queues.layout.capacity());
        let chunk = self.chunk(key.0, &device, len).map_err(|error| error.to_string());
        self.memory_warning.set(chunk.as_ref().err().cloned());
        self.lanes[lane].commands.send(Command::Grow(key, chunk));
    }

    /// Gives a proved connection a ring, with a slot for each receive of its largest window.
    pub fn offer_ring(&mut self, key: ConnKey) -> Result<(), Error> {
        let PairRecord { device, lane } = self.pairs[&key];
        let device = self.queues[&(device, lane)].device.clone();
        let region = self.map(self.tuning.window * Ring::SLOT, &device)?;
        let memory = WritableChunk::new(self.fabrics.get(key.0), device.id, region)?;
        self.count(&memory.registration);
        self.lanes[lane].commands.send(Command::OfferRing(key, memory));
        Ok(())
    }

    /// Closes a connection's id, after asking its lane for the queue pair if there is one.
    pub fn close(&mut self, key: ConnKey) {
        match self.pairs.get(&key) {
            Some(pair) => {
                self.lanes[pair.lane].commands.send(Command::Detach(key));
                self.fabrics.get(key.0).flush(key.1);
            }
            None => self.fabrics.get(key.0).close(key.1),
        }
    }

    /// Finishes [`Self::close`]. The next [`Self::poll_destroying`] tells the lane.
    pub fn destroy_pair(&mut self, key: ConnKey, pair: Detached, ring: Option<Registration>) {
        let record = self.pairs.remove(&key).expect("it had a record");
        self.destroying.push((key, record, pair.destroy(), ring));
        self.fabrics.get(key.0).close(key.1);
    }

    /// Tells the lanes whether they may reuse the buffers of the pairs that have been destroyed.
    pub fn poll_destroying(&mut self) {
        for entry in std::mem::take(&mut self.destroying) {
            let (key, PairRecord { device, lane }, ref pair, _) = entry;
            let Some(proof) = pair.poll() else {
                self.destroying.push(entry);
                continue;
            };
            if let Err(error) = &proof {
                log::error!(
                    "cannot destroy a queue pair: {error}; its buffers stay unused until a restart"
                );
            }
            let queues = self.queues.get_mut(&(device, lane)).expect("queues outlive their pairs");
            queues.pairs -= 1;
            queues.has_lost_pair |= proof.is_err();
            self.lanes[lane].commands.send(Command::Reclaim(key, proof.ok()));
            self.recall_if_unused(device, lane);
        }
    }

    /// Retires all queues of a device that is gone. See [`Self::retire`].
    pub fn remove(&mut self, via: Via, device: DeviceId) -> Vec<(ConnKey, String)> {
        let all = self.queues.iter_mut().filter(|((key, _), _)| (key.0, key.1) == (via, device));
        let all = Vec::from_iter(all.map(|(&at, queues)| {
            queues.is_removed = true;
            at
        }));
        self.forget_if_unused(via, device);
        all.into_iter().flat_map(|(key, lane)| self.retire(key, lane)).collect()
    }

    /// Stops using a lane's queues on a device. The next connection makes new ones. Returns the
    /// connections that have to be closed, with the reason.
    pub fn retire(&mut self, device: DeviceKey, lane: usize) -> Vec<(ConnKey, String)> {
        let Some(queues) = self.queues.get_mut(&(device, lane)).filter(|it| !it.is_retired) else {
            return Vec::new();
        };
        queues.is_retired = true;
        let what = if queues.is_removed { "was removed" } else { "lost a completion queue" };
        let reason = format!("{} {what}", queues.device.name);
        self.recall_if_unused(device, lane);
        let pairs =
            self.pairs.iter().filter(|(_, pair)| (pair.device, pair.lane) == (device, lane));
        pairs.map(|(&key, _)| (key, reason.clone())).collect()
    }

    /// Takes back a lane's queues with all their memory, unless a connection has come meanwhile.
    pub fn retire_if_idle(&mut self, device: DeviceKey, lane: usize) {
        if let Some(
            queues @ QueuesRecord { pairs: 0, is_retired: false, has_lost_pair: false, .. },
        ) = self.queues.get_mut(&(device, lane))
        {
            // They count as full, so a connection that comes before they are gone gets new ones.
            queues.max_pairs = 0;
            queues.is_retired = true;
            self.recall_if_unused(device, lane);
        }
    }

    fn recall_if_unused(&self, device: DeviceKey, lane: usize) {
        if let QueuesRecord { is_retired: true, pairs: 0, .. } = self.queues[&(device, lane)] {
            self.lanes[lane].commands.send(Command::RemoveDevice(device));
        }
    }

    /// Destroys the completion queue that a lane has given back, and deregisters its memory.
    pub fn destroy_queues(&mut self, device: DeviceKey, lane: usize, queues: Box<DeviceQueues>) {
        drop(queues);
        if self.queues.remove(&(device, lane)).is_some_and(|record| record.is_removed) {
            self.forget_if_unused(device.0, device.1);
        }
        if self.queues.keys().all(|&(_, other)| other != lane) {
            self.lanes[lane].commands.send(Command::DiscardSendBuffers);
        }
    }

    fn forget_if_unused(&mut self, via: Via, device: DeviceId) {
        if self.queues.keys().all(|(key, _)| (key.0, key.1) != (via, device)) {
            self.fabrics.get(via).forget(device);
        }
    }
}
