//! The fabric whose connections rdma_cm makes. An IP address chooses the device and the path.

mod connection;
mod event_channel;
mod events;
mod id;

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::sync::Arc;

use nix::sys::epoll::{Epoll, EpollCreateFlags};

use self::connection::Connection;
pub(super) use self::event_channel::CmEvent;
use self::event_channel::EventChannel;
pub(super) use self::id::{CmId, Side};
use super::context::Context;
use super::devices::Devices;
use super::{explain, preflight, watch};
use crate::buffer::Region;
use crate::config::FabricSettings;
use crate::fabric::{
    Access, Call, Capacity, ConnId, Device, DeviceId, Error, Event, Fabric, QueuePair, Queues,
    QueuesId, Registration,
};
use crate::host::routed_source;
use crate::mailbox::Mailbox;

// The keys of the descriptors. Anchors, listeners and connections get the next ones.
const MAILBOX: u64 = 0;
const DEVICES: u64 = 1;
const CHANNEL: u64 = 2;

/// The control thread's half. A process has one at a time, since librdmacm opens a device once
/// and its asynchronous events go to whoever reads first.
pub struct Verbs {
    epoll: Epoll,
    mailbox: Mailbox<Event>,
    settings: FabricSettings,
    /// Opened on first use, which needs a device.
    channel: Option<Arc<EventChannel>>,
    connections: HashMap<ConnId, Connection>,
    listeners: HashMap<u64, Listener>,
    /// Whether to check, at the next tick, that each listener's address is still on its port.
    may_have_moved: bool,
    devices: Devices,
    last_key: u64,
}

struct Listener {
    id: CmId,
    address: SocketAddr,
    device: DeviceId,
}

impl Verbs {
    /// Works without a device. Each call that needs one looks for it then.
    pub fn new() -> Result<Self, Error> {
        let create = || {
            let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
            let (mailbox, devices) = (Mailbox::new()?, Devices::new()?);
            watch(&epoll, &mailbox, MAILBOX)?;
            watch(&epoll, &devices, DEVICES)?;
            io::Result::Ok(Self {
                epoll,
                mailbox,
                settings: FabricSettings::default(),
                channel: None,
                connections: HashMap::new(),
                listeners: HashMap::new(),
                may_have_moved: false,
                devices,
                last_key: CHANNEL,
            })
        };
        create().map_err(|error| Error::call("create the descriptors for RDMA events", error))
    }

    fn new_key(&mut self) -> u64 {
        self.last_key += 1;
        self.last_key
    }

    fn new_id(&mut self) -> Result<CmId, Error> {
        if !self.devices.any_usable() {
            preflight::devices()
                .and_then(|()| preflight::rdma_cm(Path::new("/")))
                .map_err(Error::NoDevice)?;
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
        create().map_err(|error| Error::call("open rdma_cm", error))
    }

    /// The device that `id` is bound to, at the address `local`. It is opened on first use.
    fn device_of(&mut self, id: &CmId, local: SocketAddr) -> Result<Device, Error> {
        let verbs = id.verbs().ok_or_else(|| explain::no_device_attached(local))?;
        if let Some(known) = self.devices.find(|context| context.as_ptr() == verbs.as_ptr()) {
            return Ok(known?.describe());
        }
        let anchor = CmId::new(id.channel(), self.new_key())
            .and_then(|anchor| anchor.bind(any_port(local)).map(|()| anchor))
            .map_err(|error| explain::listen(any_port(local), error))?;
        if anchor.verbs() != Some(verbs) {
            return Err(explain::not_on_device(local));
        }
        let opened = Context::of(anchor).and_then(|context| self.devices.add(context, id.port()));
        let device = opened.map_err(|error| {
            Error::NoDevice(format!("cannot open the RDMA device of {}: {error}", local.ip()))
        })?;
        Ok(self.devices.get(device)?.info.clone())
    }

    fn handshake(&mut self, id: ConnId, data: &[u8]) -> Result<(), Error> {
        let connection = self.connections.get_mut(&id).ok_or_else(closed)?;
        match self.devices.get(connection.device)?.context().is_iwarp() {
            true => connection.handshake_on_thread(id, data, &self.mailbox),
            false => connection.handshake(data),
        }
    }
}

fn closed() -> Error {
    Error::Other("the connection is closed".into())
}

fn any_port(mut address: SocketAddr) -> SocketAddr {
    address.set_port(0);
    address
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
        let id = self.new_id()?;
        id.bind(address).map_err(|error| explain::listen(address, error))?;
        let device = self.device_of(&id, address)?;
        id.listen().map_err(|error| explain::listen(address, error))?;
        self.listeners.insert(id.key(), Listener { id, address, device: device.id });
        Ok(device)
    }

    fn unlisten(&mut self, address: SocketAddr) {
        self.listeners.retain(|_, listener| listener.address != address);
    }

    fn configure(&mut self, settings: &FabricSettings) {
        self.settings = settings.clone();
    }

    fn underlay_changed(&mut self) {
        self.may_have_moved = true;
    }

    fn resolve(&mut self, Call { remote, source, .. }: Call) -> Result<ConnId, Error> {
        let (id, failed) =
            (self.new_id()?, |error| Error::call(format!("resolve {}", remote.ip()), error));
        let source = source.map_or_else(|| routed_source(remote), Ok).map_err(failed)?;
        id.bind(source).map_err(|error| match explain::listen(source, error) {
            Error::NoDevice(_) => Error::NoDevice(explain::not_routed_by_device()),
            other => other,
        })?;
        let (key, device) = (ConnId(id.key()), self.device_of(&id, source)?.id);
        id.set_options(&self.settings).and_then(|()| id.resolve_address(remote)).map_err(failed)?;
        self.connections.insert(key, Connection::new(id, Side::Connecting, device));
        Ok(key)
    }

    unsafe fn register(
        &mut self,
        device: DeviceId,
        region: Arc<Region>,
        access: Access,
    ) -> Result<Registration, Error> {
        self.devices.register(device, region, access)
    }

    fn create_queues(
        &mut self,
        device: DeviceId,
        entries: usize,
        vector: usize,
    ) -> Result<(QueuesId, Box<dyn Queues>), Error> {
        self.devices.create_queues(device, entries, vector)
    }

    fn create_pair(
        &mut self,
        id: ConnId,
        queues: QueuesId,
        capacity: Capacity,
    ) -> Result<QueuePair, Error> {
        let connection = self.connections.get_mut(&id).ok_or_else(closed)?;
        let ids = (id, Some(&connection.id));
        let made = self.devices.create_pair(ids, connection.device, queues, capacity);
        let pair = made.map_err(|error| connection.check_caller_waits().err().unwrap_or(error))?;
        connection.pair = Arc::downgrade(&pair);
        Ok(pair.into())
    }

    fn connect(&mut self, id: ConnId, data: &[u8]) -> Result<(), Error> {
        self.handshake(id, data)
    }

    fn accept(&mut self, id: ConnId, data: &[u8]) -> Result<(), Error> {
        let connection = self.connections.get(&id).ok_or_else(closed)?;
        // A failed acceptance would end the request, and so look like a withdrawal afterwards.
        connection.check_caller_waits()?;
        let options = connection.id.set_options(&self.settings);
        options.map_err(|error| Error::call("set the connection's options", error))?;
        self.handshake(id, data)
    }

    fn reject(&mut self, id: ConnId, data: &[u8]) {
        // If this fails, destroying the id still refuses the request.
        if let Some(Err(error)) = self.connections.remove(&id).map(|c| c.id.reject(data)) {
            log::debug!("cannot give the reason for a rejection: {error}");
        }
    }

    fn flush(&mut self, id: ConnId) {
        let pair = self.connections.get(&id).and_then(|connection| connection.pair.upgrade());
        // If this fails, the lane's wait for the flush runs out.
        let _ = pair.map(|pair| pair.set_error_state());
    }

    fn close(&mut self, id: ConnId) {
        self.connections.remove(&id);
    }

    fn forget(&mut self, device: DeviceId) {
        self.devices.forget(device);
    }
}
