//! The fabric of real RDMA devices, through libibverbs and librdmacm.
//!
//! Each object of those libraries has one owning wrapper, and a child holds its parents, so they
//! are destroyed in the right order on whichever thread drops the last reference:
//!
//! ```text
//! Pair --> CompletionQueue --> CompletionChannel --> Context --> CmId --> EventChannel
//!  |  `--> ProtectionDomain -----------------------> Context     (the device's anchor)
//!  `-----> CmId                 ^-- MemoryRegion
//! ```

mod cm_id;
mod completion_queue;
mod connection;
mod context;
mod devices;
mod event_channel;
mod events;
mod explain;
mod preflight;
mod protection_domain;
mod queue_pair;
mod queues;
mod sys;

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Weak};

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::timerfd::{ClockId, TimerFd, TimerFlags};

pub use self::preflight::check as preflight;

use self::cm_id::{CmId, Side};
use self::completion_queue::CompletionQueue;
use self::connection::Connection;
use self::devices::OpenDevice;
use self::event_channel::EventChannel;
use self::queue_pair::Pair;
use self::queues::VerbsQueues;
use super::{
    Access, Capacity, ConnId, Device, DeviceId, Error, Event, Fabric, QueuePair, Queues, QueuesId,
    Registration,
};
use crate::buffer::Region;
use crate::mailbox::Mailbox;

// The keys of the fixed descriptors. Devices, listeners, connections and queues get the next ones.
const MAILBOX: u64 = 0;
const TIMER: u64 = 1;
const CHANNEL: u64 = 2;

/// The control thread's half. A process has one at a time, since librdmacm opens a device once
/// and its asynchronous events go to whoever reads first.
pub struct Verbs {
    epoll: Epoll,
    mailbox: Mailbox<Event>,
    timer: TimerFd,
    /// Opened on first use, which needs a device.
    channel: Option<Arc<EventChannel>>,
    connections: HashMap<ConnId, Connection>,
    listeners: HashMap<u64, Listener>,
    queues: HashMap<QueuesId, Weak<CompletionQueue>>,
    devices: HashMap<DeviceId, OpenDevice>,
    /// How many devices have been opened so far.
    opened: u32,
    last_key: u64,
}

struct Listener {
    _id: CmId,
    address: SocketAddr,
    device: DeviceId,
}

impl Verbs {
    /// Works without a device. Each call that needs one looks for it then.
    pub fn new() -> Result<Self, Error> {
        let create = || {
            let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
            let mailbox = Mailbox::new()?;
            let flags = TimerFlags::TFD_CLOEXEC | TimerFlags::TFD_NONBLOCK;
            let timer = TimerFd::new(ClockId::CLOCK_MONOTONIC, flags)?;
            watch(&epoll, &mailbox, MAILBOX)?;
            watch(&epoll, &timer, TIMER)?;
            io::Result::Ok(Self {
                epoll,
                mailbox,
                timer,
                channel: None,
                connections: HashMap::new(),
                listeners: HashMap::new(),
                queues: HashMap::new(),
                devices: HashMap::new(),
                opened: 0,
                last_key: CHANNEL,
            })
        };
        create().map_err(|error| Error::call("create the descriptors for RDMA events", error))
    }

    fn new_key(&mut self) -> u64 {
        self.last_key += 1;
        self.last_key
    }

    fn new_id(&mut self) -> Result<(u64, CmId), Error> {
        if self.devices.values().all(|device| device.lost) {
            preflight::check().map_err(Error::NoDevice)?;
        }
        let key = self.new_key();
        let mut create = || {
            let channel = match &self.channel {
                Some(channel) => channel,
                None => {
                    let channel = EventChannel::new()?;
                    watch(&self.epoll, &channel, CHANNEL)?;
                    self.channel.insert(channel)
                }
            };
            CmId::new(channel, key)
        };
        Ok((key, create().map_err(|error| Error::call("open rdma_cm", error))?))
    }

    /// A connection whose path is known, and its device.
    fn connection_and_device(&self, id: ConnId) -> Result<(&Connection, &OpenDevice), Error> {
        let found = self.connections.get(&id).and_then(|c| Some((c, c.device?)));
        let (connection, device) =
            found.ok_or_else(|| Error::Other("the connection is closed, or has no path".into()))?;
        Ok((connection, self.device(device)?))
    }

    fn handshake(&mut self, id: ConnId, data: &[u8]) -> Result<(), Error> {
        let (connection, device) = self.connection_and_device(id)?;
        if !device.context().is_iwarp() {
            return connection.handshake(data);
        }
        let connection = self.connections.get_mut(&id).expect("it was just found");
        connection.handshake_on_thread(id, data, &self.mailbox)
    }
}

fn watch(epoll: &Epoll, fd: impl AsFd, key: u64) -> io::Result<()> {
    Ok(epoll.add(fd, EpollEvent::new(EpollFlags::EPOLLIN, key))?)
}

// SAFETY: `ProtectionDomain::register` registers exactly the given region, with the given access.
unsafe impl Fabric for Verbs {
    fn fd(&self) -> BorrowedFd<'_> {
        self.epoll.0.as_fd()
    }

    fn next_event(&mut self) -> Option<Event> {
        loop {
            let event = self.take_event();
            if event.is_some() || !self.poll_descriptors() {
                return event;
            }
        }
    }

    fn listen(&mut self, address: SocketAddr) -> Result<Device, Error> {
        let (key, id) = self.new_id()?;
        id.bind(address).map_err(|error| explain::listen(address, error))?;
        let device = self.device_of(&id, address)?;
        id.listen().map_err(|error| explain::listen(address, error))?;
        self.listeners.insert(key, Listener { _id: id, address, device: device.id });
        Ok(device)
    }

    fn unlisten(&mut self, address: SocketAddr) {
        self.listeners.retain(|_, listener| listener.address != address);
    }

    fn resolve(&mut self, remote: SocketAddr, tos: Option<u8>) -> Result<ConnId, Error> {
        let (key, id) = self.new_id()?;
        id.set_options(tos)
            .and_then(|()| id.resolve_address(remote))
            .map_err(|error| Error::call(format!("resolve {}", remote.ip()), error))?;
        self.connections.insert(ConnId(key), Connection::new(id, Side::Connecting, None));
        Ok(ConnId(key))
    }

    unsafe fn register(
        &mut self,
        device: DeviceId,
        region: Arc<Region>,
        access: Access,
    ) -> Result<Registration, Error> {
        let (device, size) = (self.device(device)?, region.size() as u64);
        device.domain.register(region, access).map_err(|error| {
            let action = format!("register {} on {}", explain::size(size), device.info.name);
            explain::pinning(action, error)
        })
    }

    fn create_queues(
        &mut self,
        device: DeviceId,
        entries: usize,
        lane: usize,
    ) -> Result<(QueuesId, Box<dyn Queues>), Error> {
        let key = self.new_key();
        let context = self.device(device)?.context();
        let queue = CompletionQueue::new(context, entries, lane, key).map_err(|error| {
            let action = format!("create a queue of {entries} completions on {}", context.name());
            explain::pinning(action, error)
        })?;
        let (queue, iwarp) = (Arc::new(queue), context.is_iwarp());
        self.queues.retain(|_, queue| queue.strong_count() > 0);
        self.queues.insert(QueuesId(key), Arc::downgrade(&queue));
        Ok((QueuesId(key), Box::new(VerbsQueues::new(queue, iwarp))))
    }

    fn create_pair(
        &mut self,
        id: ConnId,
        queues: QueuesId,
        capacity: Capacity,
    ) -> Result<QueuePair, Error> {
        let (connection, device) = self.connection_and_device(id)?;
        let queue = self.queues.get(&queues).and_then(Weak::upgrade);
        let queue = queue.ok_or_else(|| Error::Other("the completion queue is gone".into()))?;
        let pair =
            Pair::new(&connection.id, &device.domain, queue, capacity, id.0).map_err(|e| {
                explain::pinning(format!("create a queue pair on {}", device.info.name), e)
            })?;
        let pair = Arc::new(pair);
        self.connections.entry(id).and_modify(|c| c.pair = Arc::downgrade(&pair));
        Ok(pair.into())
    }

    fn connect(&mut self, id: ConnId, data: &[u8]) -> Result<(), Error> {
        self.handshake(id, data)
    }

    fn accept(&mut self, id: ConnId, data: &[u8], tos: Option<u8>) -> Result<(), Error> {
        let options = self.connection_and_device(id)?.0.id.set_options(tos);
        options.map_err(|error| Error::call("set the connection's options", error))?;
        self.handshake(id, data)
    }

    fn reject(&mut self, id: ConnId, data: &[u8]) {
        // If this fails, destroying the id still refuses the request.
        if let Some(Err(error)) = self.connections.remove(&id).map(|c| c.id.reject(data)) {
            log::debug!("cannot give the reason for a rejection: {error}");
        }
    }

    fn close(&mut self, id: ConnId) {
        self.connections.remove(&id);
    }

    fn forget(&mut self, device: DeviceId) {
        // The last holder of the context closes it.
        if self.devices.get(&device).is_some_and(|device| device.lost) {
            self.devices.remove(&device);
        }
    }
}
