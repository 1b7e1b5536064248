//! The fabric for hosts with no RDMA device: one TCP connection in place of each queue pair.
//!
//! docs/internals/protocol.md describes the framing. The same listeners and greetings also serve to
//! set up RDMA connections without rdma_cm.

mod connection;
mod greeting;
mod queues;
mod socket;
mod stream;

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, Shutdown, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use connection::{Connection, State};
use greeting::Kind;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};
use queues::TcpQueues;
use socket2::Socket;
use stream::Stream;

use super::{
    Access, Call, Capacity, ConnId, Device, DeviceId, Error, Event, Fabric, Path, QueuePair,
    Queues, QueuesId, Registration,
};
use crate::buffer::Region;
use crate::config::FabricSettings;

/// Scatter entries in one receive.
const MAX_ENTRIES: usize = 32;

/// How many sockets may be waiting for their request. Beyond that, the oldest is closed.
const MAX_UNIDENTIFIED: usize = 256;

/// How long a socket may take to send its request.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);

/// How often deadlines are checked, and how long a listener is paused after `accept` has failed.
const TICK: Duration = Duration::from_millis(250);

/// The most sockets that one call handles without finding an event, so that a flood of
/// connections cannot hold up the control thread.
const MAX_SOCKETS_PER_CALL: usize = 64;

/// The timer's token. Listeners and connections count up from it.
const TIMER: u64 = 0;

fn device() -> Device {
    Device {
        id: DeviceId(0),
        name: "tcp".into(),
        kind: "TCP",
        max_receive_entries: MAX_ENTRIES,
        max_completions: 1 << 20,
        max_queue_depth: 16_384,
        write: false,
        write_immediate: false,
        numa_node: None,
    }
}

/// A connection whose caller has asked to set up an RDMA connection. Dropping it hangs up.
pub struct SetupRequest {
    connection: Box<Connection>,
    path: Box<Path>,
    data: Vec<u8>,
}

impl SetupRequest {
    pub fn caller(&self) -> IpAddr {
        self.path.remote.ip()
    }

    /// The daemon's request, which follows the address of the caller's queue pair.
    pub fn private_data(&self) -> &[u8] {
        self.data.get(super::verbs::ADDRESS_LEN..).unwrap_or_default()
    }

    pub fn reject(mut self, data: &[u8]) {
        // If the reason cannot be sent, the peer still sees the connection close.
        let _ = self.connection.send_greeting(Kind::Reject, data);
    }
}

impl std::fmt::Debug for SetupRequest {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "SetupRequest from {}", self.path.remote)
    }
}

/// The control half. Every socket is watched one-shot, so it reports nothing until it is rearmed.
pub struct Tcp {
    epoll: Epoll,
    /// Runs only while there are unidentified connections or paused listeners.
    timer: TimerFd,
    timer_running: bool,
    last_token: u64,
    tos: Option<u8>,
    /// Whether outgoing calls ask to set up RDMA connections.
    calls_for_setup: bool,
    listeners: BTreeMap<u64, (SocketAddr, Socket)>,
    connections: BTreeMap<ConnId, Connection>,
    /// The deadlines of connections that have sent no whole request, oldest first.
    unidentified: BTreeMap<ConnId, Instant>,
}

impl Tcp {
    pub fn new() -> Result<Self, Error> {
        let failed = |error| Error::call("set up the TCP transport", error);
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).map_err(failed)?;
        let flags = TimerFlags::TFD_CLOEXEC | TimerFlags::TFD_NONBLOCK;
        let timer = TimerFd::new(ClockId::CLOCK_MONOTONIC, flags).map_err(failed)?;
        epoll.add(&timer, EpollEvent::new(EpollFlags::EPOLLIN, TIMER)).map_err(failed)?;
        Ok(Self {
            epoll,
            timer,
            timer_running: false,
            last_token: TIMER,
            tos: None,
            calls_for_setup: false,
            listeners: BTreeMap::new(),
            connections: BTreeMap::new(),
            unidentified: BTreeMap::new(),
        })
    }

    /// A fabric that carries only the handshakes of RDMA connections.
    pub(super) fn for_setup() -> Result<Self, Error> {
        Ok(Self { calls_for_setup: true, ..Self::new()? })
    }

    /// Takes over the connection of a request, and returns what [`Event::Request`] would have.
    pub(super) fn take_over(
        &mut self,
        request: SetupRequest,
    ) -> io::Result<(ConnId, Path, Vec<u8>)> {
        Ok((self.insert(*request.connection)?, *request.path, request.data))
    }

    /// Keeps the request to send if the other side asks for the queue pair's options.
    pub(super) fn set_full_request(&mut self, id: ConnId, request: Vec<u8>) {
        if let Some(connection) = self.connections.get_mut(&id) {
            connection.full_request = Some(request);
        }
    }

    fn watch(&mut self, socket: &Socket, interest: EpollFlags) -> io::Result<u64> {
        self.last_token += 1;
        self.epoll.add(socket, EpollEvent::new(interest, self.last_token))?;
        Ok(self.last_token)
    }

    fn add(&mut self, socket: Socket, remote: SocketAddr, state: State) -> io::Result<ConnId> {
        let is_setup = self.calls_for_setup && state == State::Connecting;
        self.insert(Connection::new(socket, remote, state, is_setup))
    }

    fn insert(&mut self, connection: Connection) -> io::Result<ConnId> {
        let id = ConnId(self.watch(&connection.socket, connection.interest())?);
        self.connections.insert(id, connection);
        Ok(id)
    }

    fn connection(&mut self, id: ConnId, states: &[State]) -> io::Result<&mut Connection> {
        let connection = self.connections.get_mut(&id);
        Ok(connection.filter(|it| states.contains(&it.state)).ok_or(nix::Error::ENOTCONN)?)
    }

    fn rearm(&self, id: ConnId) -> io::Result<()> {
        if let Some(it) = self.connections.get(&id).filter(|it| it.state != State::Ended) {
            self.epoll.modify(&it.socket, &mut EpollEvent::new(it.interest(), id.0))?;
        }
        Ok(())
    }

    fn rearm_listener(&self, token: u64) -> nix::Result<()> {
        self.epoll.modify(&self.listeners[&token].1, &mut EpollEvent::new(LISTENING, token))
    }

    fn set_timer(&mut self, on: bool) {
        // Setting the timer also clears it. That fails only for a time that is out of range.
        let next = if on { TICK } else { Duration::ZERO };
        let set = self.timer.set(Expiration::OneShot(next.into()), TimerSetTimeFlags::empty());
        self.timer_running = on && set.is_ok();
    }

    fn tick(&mut self, now: Instant) {
        while let Some((&id, _)) =
            self.unidentified.first_key_value().filter(|(_, due)| **due <= now)
        {
            self.close(id);
        }
        let paused = self.listeners.keys().filter(|&&token| self.rearm_listener(token).is_err());
        self.set_timer(paused.count() > 0 || !self.unidentified.is_empty());
    }

    /// Accepts one socket. On a failure, such as having no descriptor left, the listener stays
    /// readable: it is then not rearmed until the next tick.
    fn accept_socket(&mut self, token: u64) {
        let accepted = socket::accept(&self.listeners[&token].1);
        if let Ok(id) = accepted.and_then(|(new, from)| self.add(new, from, State::Unidentified)) {
            self.unidentified.insert(id, Instant::now() + REQUEST_TIMEOUT);
            if self.unidentified.len() > MAX_UNIDENTIFIED
                && let Some((oldest, _)) = self.unidentified.pop_first()
            {
                self.close(oldest);
            }
            // If this fails, the next tick tries again.
            let _ = self.rearm_listener(token);
        }
        if !self.timer_running {
            self.set_timer(true);
        }
    }

    fn advance(&mut self, id: ConnId) -> Option<Event> {
        let outcome = self.connections.get_mut(&id)?.advance(id);
        match outcome.and_then(|event| self.rearm(id).map(|()| event)) {
            Ok(Some(Event::Request { path, data, .. })) if self.connections[&id].is_setup => {
                self.unidentified.remove(&id);
                let (connection, path) = (Box::new(self.connections.remove(&id)?), Box::new(path));
                self.epoll.delete(&connection.socket).ok()?;
                Some(Event::SetupRequest(SetupRequest { connection, path, data }))
            }
            Ok(event) => event.inspect(|_| _ = self.unidentified.remove(&id)),
            Err(_) if self.unidentified.contains_key(&id) => {
                self.close(id);
                None
            }
            Err(error) => {
                self.connections.get_mut(&id)?.state = State::Ended;
                Some(Event::Failed { id, reason: error.to_string() })
            }
        }
    }
}

const LISTENING: EpollFlags = EpollFlags::EPOLLIN.union(EpollFlags::EPOLLONESHOT);

// SAFETY: `register` only wraps the region, and no peer can write it.
unsafe impl Fabric for Tcp {
    fn fd(&self) -> BorrowedFd<'_> {
        self.epoll.0.as_fd()
    }

    fn next_event(&mut self) -> Option<Event> {
        for _ in 0..MAX_SOCKETS_PER_CALL {
            let mut ready = [EpollEvent::empty()];
            self.epoll.wait(&mut ready, EpollTimeout::ZERO).ok().filter(|&count| count > 0)?;
            match ready[0].data() {
                TIMER => self.tick(Instant::now()),
                token if self.listeners.contains_key(&token) => self.accept_socket(token),
                token => {
                    if let Some(event) = self.advance(ConnId(token)) {
                        return Some(event);
                    }
                }
            }
        }
        None
    }

    fn listen(&mut self, address: SocketAddr) -> Result<Device, Error> {
        let failed = |error: io::Error| match error.kind() {
            io::ErrorKind::AddrNotAvailable => {
                Error::NoDevice(format!("no interface has the address {}", address.ip()))
            }
            _ => Error::call(format!("listen for TCP on {address}"), error),
        };
        let socket = socket::listen(address).map_err(failed)?;
        let token = self.watch(&socket, LISTENING).map_err(failed)?;
        self.listeners.insert(token, (address, socket));
        Ok(device())
    }

    fn unlisten(&mut self, address: SocketAddr) {
        self.listeners.retain(|_, (bound, _)| *bound != address);
    }

    fn configure(&mut self, settings: &FabricSettings) {
        self.tos = settings.tos;
    }

    /// Makes the TCP connection, since only that shows the local address.
    fn resolve(&mut self, call: Call) -> Result<ConnId, Error> {
        let remote = call.remote;
        socket::connect(call, self.tos)
            .and_then(|socket| self.add(socket, remote, State::Connecting))
            .map_err(|error| Error::call(format!("connect to {remote} by TCP"), error))
    }

    unsafe fn register(
        &mut self,
        _device: DeviceId,
        region: Arc<Region>,
        _access: Access,
    ) -> Result<Registration, Error> {
        // SAFETY: there is no device, and the keys are never looked at.
        Ok(unsafe { Registration::new(region, 0, 0, Box::new(())) })
    }

    fn create_queues(
        &mut self,
        _device: DeviceId,
        entries: usize,
        _vector: usize,
    ) -> Result<(QueuesId, Box<dyn Queues>), Error> {
        let queues =
            TcpQueues::new(entries).map_err(|error| Error::call("set up TCP for a lane", error))?;
        Ok((QueuesId(0), Box::new(queues)))
    }

    fn create_pair(
        &mut self,
        id: ConnId,
        _queues: QueuesId,
        capacity: Capacity,
    ) -> Result<QueuePair, Error> {
        if capacity.receive_entries > MAX_ENTRIES {
            return Err(Error::Other(format!("TCP takes at most {MAX_ENTRIES} scatter entries")));
        }
        let Connection { socket, state, .. } = self
            .connection(id, &[State::Resolved, State::RequestReceived])
            .map_err(|error| Error::call("use a TCP connection", error))?;
        let stream = Stream::new(socket.clone(), *state == State::RequestReceived, capacity);
        Ok(QueuePair { max_inline: 0, object: Box::new(stream) })
    }

    fn connect(&mut self, id: ConnId, data: &[u8]) -> Result<(), Error> {
        self.connection(id, &[State::Resolved])
            .and_then(|connection| connection.send_greeting(Kind::Request, data))
            .and_then(|()| self.rearm(id))
            .map_err(|error| Error::call("send a request by TCP", error))
    }

    fn accept(&mut self, id: ConnId, data: &[u8]) -> Result<(), Error> {
        let tos = self.tos;
        let mut accept = || {
            let connection = self.connection(id, &[State::RequestReceived])?;
            socket::set_tos(&connection.socket, connection.remote, tos)?;
            connection.send_greeting(Kind::Accept, data)?;
            self.rearm(id)
        };
        accept().map_err(|error| Error::call("accept a request by TCP", error))
    }

    fn reject(&mut self, id: ConnId, data: &[u8]) {
        if let Ok(connection) = self.connection(id, &[State::RequestReceived]) {
            // If the reason cannot be sent, the peer still sees the connection close.
            let _ = connection.send_greeting(Kind::Reject, data);
        }
        self.close(id);
    }

    fn close(&mut self, id: ConnId) {
        self.unidentified.remove(&id);
        if let Some(connection) = self.connections.remove(&id) {
            // Shutting down fails only for a socket that is not connected, or no longer.
            let _ = connection.socket.shutdown(Shutdown::Both);
        }
    }

    fn forget(&mut self, _device: DeviceId) {}
}
