//! The fabric that needs no rdma_cm, and so no IPoIB. The two sides exchange their queue pairs'
//! addresses over TCP, on any network, and then bring the pairs up themselves.
//!
//! The TCP connection stays open and idle, so that either side learns at once of the other's close.

mod address;
mod events;
mod ports;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path as FilePath;
use std::sync::{Arc, Weak};
use std::{io, thread};

use nix::sys::epoll::{Epoll, EpollCreateFlags};
use zerocopy::IntoBytes;

pub use self::address::ADDRESS_LEN;
use self::address::{Address, Local, NUMBER_MASK};
use self::ports::Gid;
pub use self::ports::{partition, usable_ports};
use super::context::Context;
use super::devices::Devices;
use super::queue_pair::Pair;
use super::{preflight, sys, watch};
use crate::buffer::Region;
use crate::config::{FabricSettings, PortName};
use crate::fabric::tcp::{SetupRequest, Tcp};
use crate::fabric::{
    Access, Call, Capacity, ConnId, Device, DeviceId, Error, Event, Fabric, Path, QueuePair,
    Queues, QueuesId, Registration, SetupFabric,
};
use crate::host::sysfs::{self, Port};
use crate::link::wire::MAX_CONNECTIONS;
use crate::mailbox::Mailbox;

const THREAD_STACK: usize = 128 << 10;

/// The control thread's half.
pub struct TcpSetup {
    epoll: Epoll,
    mailbox: Mailbox<Progress>,
    settings: FabricSettings,
    /// The configured ports, or else those that have been seen active, in the order of that.
    rails: Vec<PortName>,
    /// The handshakes' TCP connections, whose ids this fabric uses too.
    sockets: Tcp,
    connections: HashMap<ConnId, Connection>,
    devices: Devices,
}

struct Connection {
    is_caller: bool,
    rail: usize,
    /// The local end and its path, once the TCP connection is made.
    local: Option<(Local, Path)>,
    remote: Option<Address>,
    pair: Weak<Pair>,
    /// Whether `Failed` or `Rejected` has been returned for it.
    ended: bool,
}

#[allow(clippy::large_enum_variant, reason = "few exist, and briefly")]
enum Progress {
    Event(Event),
    /// The pair can send. The data is the acceptance, to be sent or to be reported.
    Ready(ConnId, Vec<u8>),
}

fn closed() -> Error {
    Error::Other("the connection is closed, or has no path".into())
}

impl TcpSetup {
    /// Works without a device. Each call that needs one looks for it then.
    pub fn new() -> Result<Self, Error> {
        let sockets = Tcp::for_setup()?;
        let create = || {
            let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
            let (mailbox, devices) = (Mailbox::new()?, Devices::new()?);
            [mailbox.as_fd(), devices.as_fd(), sockets.fd()]
                .into_iter()
                .try_for_each(|fd| watch(&epoll, fd, 0))?;
            let (settings, rails, connections) = Default::default();
            io::Result::Ok(Self { epoll, mailbox, settings, rails, sockets, connections, devices })
        };
        create().map_err(|error| Error::call("create the descriptors for RDMA events", error))
    }

    /// The host's ports. Any that has become active is added to the rails, unless those are named.
    fn scan(&mut self) -> Result<Vec<Port>, Error> {
        if !self.devices.any_usable() {
            preflight::devices().map_err(Error::NoDevice)?;
        }
        let ports = sysfs::ports(FilePath::new("/"));
        let usable = usable_ports(&ports, &self.settings.ports.devices);
        if self.settings.ports.devices.is_empty() {
            for name in usable.iter().flatten().map(|port| port.name()) {
                if !self.rails.contains(&name) && self.rails.len() < MAX_CONNECTIONS {
                    self.rails.push(name);
                }
            }
        }
        match usable.iter().find(|port| port.is_ok()).or(usable.first()) {
            Some(Ok(_)) => Ok(ports),
            Some(Err(why)) => Err(Error::NoDevice(why.clone())),
            None => Err(Error::NoDevice("no RDMA device has a port".into())),
        }
    }

    /// The port of one rail, if it is usable.
    fn port(&mut self, rail: usize) -> Result<Port, Error> {
        let ports = self.scan()?;
        let name = &self.rails[rail % self.rails.len()..][..1];
        usable_ports(&ports, name).remove(0).cloned().map_err(Error::NoDevice)
    }

    /// The port's device, which is opened on first use.
    fn open(&mut self, port: &Port) -> Result<DeviceId, Error> {
        if let Some(known) = self.devices.find(|context| context.name() == port.device) {
            return Ok(known?.info.id);
        }
        let opened = Context::open(&port.device).and_then(|it| self.devices.add(it, port.number));
        opened.map_err(|error| Error::NoDevice(format!("cannot open {}: {error}", port.device)))
    }

    /// Our end of a connection on `port`, but for the pair's number. `tcp` is the handshake's path.
    fn local(
        &mut self,
        (rail, port, gid): (usize, &Port, Gid),
        tcp: &Path,
    ) -> Result<(Local, Path), Error> {
        let (device, name) = (self.open(port)?, port.name());
        let (device, settings) = (self.devices.get(device)?, &self.settings.ports);
        let failed = |error| Error::call(format!("query {name}"), error);
        let attr = device.context().query_port(port.number).map_err(failed)?;
        let info = device.context().port(port.number).map_err(failed)?;
        let (pkey_index, pkey) = partition(port, settings.pkey).map_err(Error::Other)?;
        let mtu = info.mtu.into_iter().chain(settings.path_mtu).min().unwrap_or(256);
        let sequence = getrandom::u32().map_err(|error| Error::call("get random bytes", error))?;
        let address = Address {
            link_layer: ports::link_layer(port),
            roce_version: gid.roce_version,
            rail: rail.try_into().unwrap_or(u8::MAX),
            needs_global_header: (u32::from(attr.flags) & sys::IB_UVERBS_QPF_GRH_REQUIRED != 0)
                .into(),
            pair_number: 0.into(),
            first_sequence: (sequence & NUMBER_MASK).into(),
            lid: attr.lid.into(),
            pkey: pkey.into(),
            mtu: mtu.into(),
            service_level: settings.service_level,
            traffic_class: self.settings.tos.unwrap_or(0),
            gid: gid.value.octets(),
        };
        let path = Path::new(device.info.clone(), info, tcp.local, tcp.remote);
        let local = Local { address, port: port.number, gid_index: gid.index, pkey_index };
        Ok((local, Path { rail, ..path }))
    }

    /// Takes the pair to the state RTS, and then passes `data` on. On RoCE the kernel first asks
    /// the network for the peer's MAC address, for up to a second, so a thread does this.
    fn bring_up(&self, id: ConnId, data: Vec<u8>) -> Result<(), Error> {
        let connection = self.connections.get(&id).ok_or_else(closed)?;
        let (Some((local, _)), Some(remote), Some(pair)) =
            (&connection.local, &connection.remote, connection.pair.upgrade())
        else {
            return Err(closed());
        };
        let caller = if connection.is_caller { &local.address } else { remote };
        let steps = [
            local.ready_to_receive(remote, caller),
            local.ready_to_send(self.settings.ack_timeout),
        ];
        let (mailbox, gid) = (self.mailbox.sender(), std::net::Ipv6Addr::from(remote.gid));
        let run = move || {
            let outcome = steps.into_iter().try_for_each(|step| pair.modify(step));
            drop(pair);
            mailbox.send(match outcome {
                Ok(()) => Progress::Ready(id, data),
                Err(error) => {
                    let reason = format!(
                        "cannot reach the RDMA port {}: {error}; check that the two ports are on \
                         one network, or set devices",
                        gid.to_canonical()
                    );
                    Progress::Event(Event::Failed { id, reason })
                }
            });
        };
        let thread = thread::Builder::new().name("handshake".into()).stack_size(THREAD_STACK);
        thread.spawn(run).map(drop).map_err(|error| Error::call("start a thread", error))
    }

    /// `data` behind our address.
    fn greeting(&self, id: ConnId, data: &[u8]) -> Result<Vec<u8>, Error> {
        let (local, _) =
            self.connections.get(&id).and_then(|it| it.local.as_ref()).ok_or_else(closed)?;
        Ok([local.address.as_bytes(), data].concat())
    }
}

// SAFETY: `ProtectionDomain::register` registers exactly the given region, with the given access.
unsafe impl Fabric for TcpSetup {
    fn fd(&self) -> BorrowedFd<'_> {
        self.epoll.0.as_fd()
    }

    fn next_event(&mut self) -> Option<Event> {
        self.poll()
    }

    /// For `rctun bench`. In a daemon the TCP fabric listens, and passes the requests on.
    fn listen(&mut self, address: SocketAddr) -> Result<Device, Error> {
        self.scan()?;
        self.sockets.listen(address)
    }

    fn unlisten(&mut self, address: SocketAddr) {
        self.sockets.unlisten(address);
    }

    fn configure(&mut self, settings: &FabricSettings) {
        if settings.ports.devices != self.settings.ports.devices {
            self.rails.clone_from(&settings.ports.devices);
        }
        self.settings = settings.clone();
    }

    fn resolve(&mut self, call: Call) -> Result<ConnId, Error> {
        self.port(call.rail)?;
        let (id, pair) = (self.sockets.resolve(call)?, Weak::new());
        let rail = call.rail % self.rails.len();
        let connection =
            Connection { is_caller: true, rail, local: None, remote: None, pair, ended: false };
        self.connections.insert(id, connection);
        Ok(id)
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
        lane: usize,
    ) -> Result<(QueuesId, Box<dyn Queues>), Error> {
        self.devices.create_queues(device, entries, lane)
    }

    fn create_pair(
        &mut self,
        id: ConnId,
        queues: QueuesId,
        capacity: Capacity,
    ) -> Result<QueuePair, Error> {
        let connection = self.connections.get_mut(&id).ok_or_else(closed)?;
        let (local, path) = connection.local.as_mut().ok_or_else(closed)?;
        let pair = self.devices.create_pair((id, None), path.device.id, queues, capacity)?;
        pair.modify(local.init(self.settings.remote_write)).map_err(|error| {
            Error::call(format!("set up a queue pair on {}", path.device.name), error)
        })?;
        local.address.pair_number = pair.number().into();
        connection.pair = Arc::downgrade(&pair);
        Ok(pair.into())
    }

    fn connect(&mut self, id: ConnId, data: &[u8]) -> Result<(), Error> {
        self.sockets.connect(id, &self.greeting(id, data)?)
    }

    /// The acceptance leaves only once our pair can receive, since the caller then sends.
    fn accept(&mut self, id: ConnId, data: &[u8]) -> Result<(), Error> {
        self.bring_up(id, self.greeting(id, data)?)
    }

    fn reject(&mut self, id: ConnId, data: &[u8]) {
        self.connections.remove(&id);
        self.sockets.reject(id, data);
    }

    fn flush(&mut self, id: ConnId) {
        let pair = self.connections.get(&id).and_then(|connection| connection.pair.upgrade());
        // If this fails, the lane's wait for the flush runs out.
        let _ = pair.map(|pair| pair.set_error_state());
    }

    fn close(&mut self, id: ConnId) {
        self.connections.remove(&id);
        self.sockets.close(id);
    }

    fn forget(&mut self, device: DeviceId) {
        self.devices.forget(device);
    }
}

impl SetupFabric for TcpSetup {
    fn rails(&mut self) -> Result<usize, Error> {
        self.scan().map(|_| self.rails.len())
    }

    fn adopt(&mut self, request: SetupRequest) {
        self.on_request(request);
    }

    fn path(&self, id: ConnId) -> Option<Path> {
        let connection = self.connections.get(&id)?;
        let ((local, path), remote) = (connection.local.as_ref()?, connection.remote?);
        let both =
            if connection.is_caller { [local.address, remote] } else { [remote, local.address] };
        let (mtu, exchanged) = (Some(local.path_mtu(&remote)), both.as_bytes().into());
        Some(Path { mtu, exchanged, ..path.clone() })
    }
}
