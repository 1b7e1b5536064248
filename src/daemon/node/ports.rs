//! The devices' side of things: completion queues, queue pairs and registered memory, all made
//! here so that no lane ever waits for them.

use std::sync::Arc;
use std::time::Instant;

use super::Node;
use crate::buffer::{CAPACITY, Layout, Region};
use crate::config::Bulk;
use crate::fabric::{
    Capacity, Chunk, Device, DeviceQueues, Error, Path, QueuesId, Registration, WritableChunk,
};
use crate::host::cpu;
use crate::lane::MAX_DEVICES;
use crate::lane::counters::PortCounters;
use crate::lane::message::{Attach, Command, ConnKey, DeviceKey, Via};
use crate::link::wire::MIN_WINDOW;

/// The least size of a completion queue, where the device allows it. A queue cannot grow, and this
/// leaves room for a reload that adds thousands of peers.
const COMPLETIONS: usize = 32_767;
/// What it has for each expected connection, if that is more: the first receives, and as much again
/// for sends and larger windows.
const COMPLETIONS_PER_CONNECTION: usize = 2 * MIN_WINDOW as usize;
/// A queue that is refused is halved down to this: cxgb4 needs contiguous memory for it.
const FEWEST_COMPLETIONS: usize = 1024;
/// Send queue slots beyond the window, for messages that the peer has taken and the device has
/// not yet reported.
const SEND_SLACK: usize = 8;

/// One lane's port on one device.
pub(super) struct PortState {
    pub device: Device,
    pub layout: Layout,
    pub counters: Arc<PortCounters>,
    queues: QueuesId,
    conns: usize,
    life: Life,
    /// Whether the device itself is gone.
    removed: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Life {
    InUse,
    /// Its connections are closing.
    Retiring,
    /// The lane has been told to drop it.
    Leaving,
}

fn region(len: usize, device: &Device) -> Result<Region, Error> {
    let region =
        Region::new(len).map_err(|error| Error::call(format!("map {len} bytes"), error))?;
    place(&region, device);
    Ok(region)
}

fn place(region: &Region, device: &Device) {
    if let Some(Err(error)) = device.numa_node.map(|node| cpu::prefer_node(region, node)) {
        log::debug!("cannot place memory near {}: {error}", device.name);
    }
}

impl Node {
    /// Gives a connection its queue pair, and hands that to its lane.
    pub(super) fn attach(&mut self, key: ConnKey, path: Path) -> Result<(), Error> {
        let (device, lane) = (DeviceKey(key.0, path.device.id), self.conns[&key].lane);
        if !self.ports.contains_key(&(device, lane)) {
            let state = self.create_port(device, lane, &path.device)?;
            self.ports.insert((device, lane), state);
        }
        let port = self.ports.get_mut(&(device, lane)).filter(|port| port.life == Life::InUse);
        let port =
            port.ok_or_else(|| Error::Other(format!("{} is being reset", path.device.name)))?;

        let (tuning, depth) = (&self.config.tuning, path.device.max_queue_depth);
        let requests_per_message = if tuning.bulk == Bulk::Write { 2 } else { 1 };
        let capacity = Capacity {
            sends: (tuning.window * requests_per_message + SEND_SLACK).min(depth),
            receives: tuning.window.min(depth).max(MIN_WINDOW as usize),
            receive_entries: 1 + port.layout.fragments(),
        };
        let pair = self.fabrics.get(key.0).create_pair(key.1, port.queues, capacity)?;
        port.conns += 1;
        let conn = self.conns.get_mut(&key).expect("the connection is open");
        conn.path = Some(path);
        let (peer, number, counters) = (conn.peer, conn.number, conn.counters.clone());
        self.tell(
            lane,
            Command::Attach(Attach { conn: key, device, peer, number, pair, capacity, counters }),
        );
        Ok(())
    }

    fn create_port(
        &mut self,
        key: DeviceKey,
        lane: usize,
        device: &Device,
    ) -> Result<PortState, Error> {
        let tx_region = self.lanes[lane].tx_region.clone();
        match self.ports.keys().filter(|&&(_, other)| other == lane).count() {
            0 => place(&tx_region, device),
            MAX_DEVICES.. => {
                return Err(Error::Other(format!("a lane takes at most {MAX_DEVICES} devices")));
            }
            _ => {}
        }
        let tuning = &self.config.tuning;
        let entries = device.max_receive_entries.min(tuning.scatter_entries);
        let layout = Layout::new(self.page_size, entries, tuning.fragment_size);
        let expected: usize =
            self.peers.iter().map(|(_, peer)| peer.connections().div_ceil(self.lanes.len())).sum();
        let wanted = COMPLETIONS.max(expected * COMPLETIONS_PER_CONNECTION);
        let mut completions = device.max_completions.min(wanted);
        let fabric = self.fabrics.get(key.0);
        let tx = Registration::local(fabric, key.1, tx_region)?;
        let (id, queues) = loop {
            match fabric.create_queues(key.1, completions, lane) {
                Err(_) if completions > FEWEST_COMPLETIONS => {
                    completions = (completions / 2).max(FEWEST_COMPLETIONS);
                }
                outcome => break outcome?,
            }
        };

        let port = Box::new(DeviceQueues::new(queues, completions, layout, tx));
        let counters = Arc::<PortCounters>::default();
        self.tell(
            lane,
            Command::AddPort {
                device: key,
                port,
                numa_node: device.numa_node,
                counters: counters.clone(),
            },
        );
        Ok(PortState {
            device: device.clone(),
            layout,
            counters,
            queues: id,
            conns: 0,
            life: Life::InUse,
            removed: false,
        })
    }

    pub(super) fn grow_pool(&mut self, device: DeviceKey, lane: usize, receives: usize) {
        let Some(port) = self.ports.get(&(device, lane)).filter(|port| port.life == Life::InUse)
        else {
            return;
        };
        let chunk = region(receives * port.layout.capacity(), &port.device)
            .and_then(|region| Chunk::new(self.fabrics.get(device.0), device.1, region))
            .map_err(|error| error.to_string());
        if self.memory_warning.as_ref() != chunk.as_ref().err() {
            self.memory_warning = chunk.as_ref().err().cloned();
            self.memory_warning.iter().for_each(|warning| log::warn!("{warning}"));
        }
        self.tell(lane, Command::Grow { device, chunk });
    }

    /// Gives a proved connection a ring, with a slot for each receive of its largest window.
    pub(super) fn offer_ring(&mut self, key: ConnKey) -> Result<(), Error> {
        let conn = self.conns.get_mut(&key).expect("the connection is open");
        let device = &conn.path.as_ref().expect("it has a queue pair").device;
        let len = self.config.tuning.window * CAPACITY;
        let chunk = WritableChunk::new(self.fabrics.get(key.0), device.id, region(len, device)?)?;
        conn.ring_bytes = len;
        let lane = conn.lane;
        self.tell(lane, Command::OfferRing { conn: key, chunk });
        Ok(())
    }

    /// Finds out now whether `len` bytes can be registered, if there is a device to try it on.
    pub fn try_registering(&mut self, len: usize) -> Result<(), Error> {
        let Some(device) = self.listeners.devices(Via::Rdma).next() else { return Ok(()) };
        Chunk::new(&mut *self.fabrics.rdma, device.id, region(len, device)?).map(drop)
    }

    pub(super) fn device_removed(&mut self, device: DeviceKey, now: Instant) {
        for lane in 0..self.lanes.len() {
            if let Some(port) = self.ports.get_mut(&(device, lane)) {
                port.removed = true;
                self.retire_port(device, lane, now);
            }
        }
        self.forget_if_unused(device);
    }

    /// Ends a port's connections, and then the port. The next connection makes a new one.
    pub(super) fn retire_port(&mut self, device: DeviceKey, lane: usize, now: Instant) {
        let Some(port) =
            self.ports.get_mut(&(device, lane)).filter(|port| port.life == Life::InUse)
        else {
            return;
        };
        port.life = Life::Retiring;
        let what = if port.removed { "was removed" } else { "lost a completion queue" };
        let reason = format!("{} {what}", port.device.name);
        for key in self.open_conns(|(key, conn)| conn.lane == lane && conn.is_on(key, device)) {
            self.fail(key, &reason, now);
        }
        self.remove_if_retired(device, lane);
    }

    pub(super) fn leave_port(&mut self, device: DeviceKey, lane: usize) {
        self.ports.get_mut(&(device, lane)).expect("a port outlives its connections").conns -= 1;
        self.remove_if_retired(device, lane);
    }

    fn remove_if_retired(&mut self, device: DeviceKey, lane: usize) {
        let port = self.ports.get_mut(&(device, lane));
        if let Some(port) = port.filter(|port| port.life == Life::Retiring && port.conns == 0) {
            port.life = Life::Leaving;
            self.tell(lane, Command::RemovePort { device });
        }
    }

    pub(super) fn port_removed(&mut self, device: DeviceKey, lane: usize) {
        if self.ports.remove(&(device, lane)).is_some_and(|port| port.removed) {
            self.forget_if_unused(device);
        }
    }

    fn forget_if_unused(&mut self, device: DeviceKey) {
        if self.ports.keys().all(|&(other, _)| other != device) {
            self.fabrics.get(device.0).forget(device.1);
        }
    }
}
