//! The fabric that needs no rdma_cm, and so no IPoIB. The two sides exchange their queue pairs'
//! addresses over TCP, on any network, and then bring the pairs up themselves.
//!
//! The TCP connection stays open and idle, so that either side learns at once of the other's close.

mod address;
mod class;
mod events;
mod options;
mod ports;
mod rails;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Weak};
use std::{io, thread};

use nix::sys::epoll::{Epoll, EpollCreateFlags};
use zerocopy::IntoBytes;

pub use self::address::{ADDRESS_LEN, has_options};
use self::address::{Address, ETHERNET, HAS_OPTIONS, Local, NUMBER_MASK};
use self::class::Class;
pub use self::options::OPTIONS_LEN;
use self::options::Options;
pub use self::ports::rails;
use self::ports::{Gid, Handshake, Usable};
use self::rails::Rails;
use super::devices::Devices;
use super::queue_pair::Pair;
use super::{sys, watch};
use crate::buffer::Region;
use crate::config::{FabricSettings, PortName};
use crate::fabric::tcp::{SetupRequest, Tcp};
use crate::fabric::{
    Access, Call, Capacity, ConnId, Device, DeviceId, Error, Event, Fabric, Path, QueuePair,
    Queues, QueuesId, Registration, SetupFabric,
};
use crate::mailbox::Mailbox;

const THREAD_STACK: usize = 128 << 10;

/// The control thread's half.
pub struct TcpSetup {
    epoll: Epoll,
    mailbox: Mailbox<Progress>,
    settings: FabricSettings,
    rails: Rails,
    /// The handshakes' TCP connections, whose ids this fabric uses too.
    sockets: Tcp,
    connections: HashMap<ConnId, Connection>,
    devices: Devices,
}

#[derive(Default)]
struct Connection {
    is_caller: bool,
    rail: usize,
    /// The local end and its path, once the TCP connection is made.
    local: Option<(Local, Path)>,
    remote: Option<Address>,
    /// The peer's options, if the two sides exchange any.
    options: Option<Options>,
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

    fn refresh(&mut self) -> Result<(), Error> {
        self.rails.refresh(&self.settings.ports, &mut self.devices)
    }

    fn handshake(&self, tcp: &Path) -> Handshake<'_> {
        Handshake {
            local: tcp.local.ip(),
            remote: tcp.remote.ip(),
            addresses: &self.rails.addresses,
        }
    }

    /// Our end of a connection on `usable`, but for the pair's number. `tcp` is the handshake's path.
    fn local(
        &mut self,
        (rail, usable, gid): (usize, &Usable, Gid),
        class: Class,
        tcp: &Path,
    ) -> Result<(Local, Path), Error> {
        let Usable { port, pkey: (pkey_index, pkey), .. } = usable;
        let (device, name) = (rails::open(port, &mut self.devices)?, port.name());
        let (device, settings) = (self.devices.get(device)?, &self.settings.ports);
        // No event announces a new MTU.
        let attr = device.context().query_port(port.number);
        let attr = attr.map_err(|error| Error::call(format!("query {name}"), error))?;
        let info = device.context().describe_port(port.number, &attr);
        let mtu = info.mtu.into_iter().chain(settings.path_mtu).min().unwrap_or(256);
        let sequence = getrandom::u32().map_err(|error| Error::call("get random bytes", error))?;
        let address = Address {
            link_layer: usable.link_layer(),
            roce_version: gid.roce_version,
            rail: rail.try_into().unwrap_or(u8::MAX),
            needs_global_header: (u32::from(attr.flags) & sys::IB_UVERBS_QPF_GRH_REQUIRED != 0)
                .into(),
            pair_number: 0.into(),
            first_sequence: (sequence & NUMBER_MASK).into(),
            lid: attr.lid.into(),
            pkey: (*pkey).into(),
            mtu: mtu.into(),
            service_level: class.service_level,
            traffic_class: class.traffic_class,
            gid: gid.value.octets(),
        };
        let path = Path::new(device.describe(), info, tcp.local, tcp.remote);
        let local =
            Local { address, port: port.number, gid_index: gid.index, pkey_index: *pkey_index };
        Ok((local, Path { rail, ..path }))
    }

    /// Takes the pair to the state RTS, and then passes `data` on. On RoCE the kernel first asks
    /// the network for the peer's MAC address, for up to a second, so a thread does this.
    fn bring_up(&self, id: ConnId, mut data: Vec<u8>) -> Result<(), Error> {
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
        let (options, is_caller) = (connection.options, connection.is_caller);
        let run = move || {
            let takes_options = options.is_some_and(|it| it.give_to(&pair));
            let outcome = steps.into_iter().try_for_each(|step| pair.modify(step));
            if options.is_some() && !is_caller {
                let agreed = Options::of(&pair).filter(|_| takes_options);
                data.extend(agreed.unwrap_or_default().as_bytes());
            }
            drop(pair);
            mailbox.send(match outcome {
                Ok(()) => Progress::Ready(id, data),
                Err(error) => {
                    let reason = format!(
                        "cannot reach the RDMA port {}: {error}; check that the two ports are on \
                         one network, or set devices or gid-subnets",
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
        self.refresh()?;
        self.sockets.listen(address)
    }

    fn unlisten(&mut self, address: SocketAddr) {
        self.sockets.unlisten(address);
    }

    fn configure(&mut self, settings: &FabricSettings) {
        if settings.ports != self.settings.ports {
            self.rails = Rails::default();
        }
        self.settings = settings.clone();
    }

    fn underlay_changed(&mut self) {
        self.rails.knows_addresses = false;
    }

    fn resolve(&mut self, call: Call) -> Result<ConnId, Error> {
        self.refresh()?;
        self.rails.port(call.rail)?;
        let (id, rail) = (self.sockets.resolve(call)?, call.rail % self.rails.names.len());
        self.connections.insert(id, Connection { is_caller: true, rail, ..Connection::default() });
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
        let (local, path) = connection.local.as_mut().ok_or_else(closed)?;
        let pair = self.devices.create_pair((id, None), path.device.id, queues, capacity)?;
        pair.modify(local.init(self.settings.remote_write)).map_err(|error| {
            Error::call(format!("set up a queue pair on {}", path.device.name), error)
        })?;
        local.address.pair_number = pair.number().into();
        let has_options = match connection.is_caller {
            true => local.address.link_layer == ETHERNET && Options::of(&pair).is_some(),
            false => connection.options.is_some(),
        };
        if has_options {
            local.address.lid = HAS_OPTIONS.into();
        }
        connection.pair = Arc::downgrade(&pair);
        Ok(pair.into())
    }

    fn connect(&mut self, id: ConnId, data: &[u8]) -> Result<(), Error> {
        let request = self.greeting(id, data)?;
        let pair = self.connections[&id].pair.upgrade().filter(|_| has_options(&request));
        if let Some(options) = pair.and_then(|pair| Options::of(&pair)) {
            self.sockets.set_full_request(id, [&request, options.as_bytes()].concat());
        }
        self.sockets.connect(id, &request)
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
        self.rails.knows_ports = false;
    }
}

impl SetupFabric for TcpSetup {
    fn rails(&mut self) -> Result<Vec<PortName>, Error> {
        self.refresh().map(|()| self.rails.names.clone())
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
