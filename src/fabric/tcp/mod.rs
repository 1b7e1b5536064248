//! The fabric for hosts with no RDMA device: one TCP connection in place of each queue pair.
//!
//! docs/tcp.md describes the framing.

mod connection;
mod greeting;
mod queues;
mod socket;
mod stream;

use std::collections::BTreeMap;
use std::io;
use std::net::{Shutdown, SocketAddr};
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
    Access, Capacity, ConnId, Device, DeviceId, Error, Event, Fabric, QueuePair, Queues, QueuesId,
    Registration,
};
use crate::buffer::Region;

/// Scatter entries in one receive.
const MAX_ENTRIES: usize = 32;

/// How many sockets may be waiting for their request. One more pushes out the oldest.
const MAX_STRANGERS: usize = 256;

/// How long a socket may take to send its request.
const PATIENCE: Duration = Duration::from_secs(5);

/// How often deadlines are checked, and how long a listener rests after `accept` has failed.
const TICK: Duration = Duration::from_millis(250);

/// The most sockets that one call attends to without finding an event, so that a flood of
/// connections cannot hold up the control thread.
const TURNS: usize = 64;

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

/// The control half. Every socket is watched one-shot, so one that is not asked for again rests.
pub struct Tcp {
    epoll: Epoll,
    /// Runs only while there are strangers or resting listeners.
    timer: TimerFd,
    ticking: bool,
    last_token: u64,
    listeners: BTreeMap<u64, (SocketAddr, Socket)>,
    connections: BTreeMap<ConnId, Connection>,
    /// The deadlines of connections that have sent no whole request, oldest first.
    strangers: BTreeMap<ConnId, Instant>,
}

impl Tcp {
    pub fn new() -> Result<Self, Error> {
        let failed = |error| Error::call("set up the TCP transport", error);
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).map_err(failed)?;
        let flags = TimerFlags::TFD_CLOEXEC | TimerFlags::TFD_NONBLOCK;
        let timer = TimerFd::new(ClockId::CLOCK_MONOTONIC, flags).map_err(failed)?;
        epoll.add(&timer, EpollEvent::new(EpollFlags::EPOLLIN, TIMER)).map_err(failed)?;
        let (listeners, connections, strangers) = Default::default();
        Ok(Self {
            epoll,
            timer,
            ticking: false,
            last_token: TIMER,
            listeners,
            connections,
            strangers,
        })
    }

    fn watch(&mut self, socket: &Socket, interest: EpollFlags) -> io::Result<u64> {
        self.last_token += 1;
        self.epoll.add(socket, EpollEvent::new(interest, self.last_token))?;
        Ok(self.last_token)
    }

    fn add(&mut self, connection: Connection) -> io::Result<ConnId> {
        let id = ConnId(self.watch(&connection.socket, connection.interest())?);
        self.connections.insert(id, connection);
        Ok(id)
    }

    fn connection(&mut self, id: ConnId, states: &[State]) -> io::Result<&mut Connection> {
        let connection = self.connections.get_mut(&id);
        Ok(connection.filter(|it| states.contains(&it.state)).ok_or(nix::Error::ENOTCONN)?)
    }

    /// Sends a greeting on a connection that is in state `from`, and moves it to state `to`.
    fn greet(
        &mut self,
        id: ConnId,
        [from, to]: [State; 2],
        kind: Kind,
        data: &[u8],
    ) -> io::Result<()> {
        let connection = self.connection(id, &[from])?;
        connection.greet(kind, data)?;
        connection.state = to;
        self.watch_again(id)
    }

    fn watch_again(&self, id: ConnId) -> io::Result<()> {
        match self.connections.get(&id).filter(|connection| connection.state != State::Ended) {
            Some(it) => {
                Ok(self.epoll.modify(&it.socket, &mut EpollEvent::new(it.interest(), id.0))?)
            }
            None => Ok(()),
        }
    }

    fn listen_again(&self, token: u64) -> nix::Result<()> {
        self.epoll.modify(&self.listeners[&token].1, &mut EpollEvent::new(LISTENING, token))
    }

    fn set_ticking(&mut self, on: bool) {
        // Setting the timer also clears it. That fails only for a time that is out of range.
        let next = if on { TICK } else { Duration::ZERO };
        let set = self.timer.set(Expiration::OneShot(next.into()), TimerSetTimeFlags::empty());
        self.ticking = on && set.is_ok();
    }

    fn tick(&mut self, now: Instant) {
        while let Some((&id, _)) = self.strangers.first_key_value().filter(|(_, due)| **due <= now)
        {
            self.close(id);
        }
        let resting = self.listeners.keys().filter(|&&token| self.listen_again(token).is_err());
        self.set_ticking(resting.count() > 0 || !self.strangers.is_empty());
    }

    /// Takes in one socket. On a failure, such as having no descriptor left, the listener stays
    /// readable: it then rests until the next tick.
    fn admit(&mut self, token: u64) {
        let accepted = socket::accept(&self.listeners[&token].1);
        if let Ok(id) =
            accepted.and_then(|(s, from)| self.add(Connection::new(s, from, State::Stranger)))
        {
            self.strangers.insert(id, Instant::now() + PATIENCE);
            if self.strangers.len() > MAX_STRANGERS
                && let Some((oldest, _)) = self.strangers.pop_first()
            {
                self.close(oldest);
            }
            // If this fails, the next tick tries again.
            let _ = self.listen_again(token);
        }
        if !self.ticking {
            self.set_ticking(true);
        }
    }

    fn advance(&mut self, id: ConnId) -> Option<Event> {
        let outcome = self.connections.get_mut(&id)?.advance(id);
        match outcome.and_then(|event| self.watch_again(id).map(|()| event)) {
            Ok(event) => event.inspect(|_| _ = self.strangers.remove(&id)),
            Err(_) if self.strangers.contains_key(&id) => {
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
        for _ in 0..TURNS {
            let mut ready = [EpollEvent::empty()];
            self.epoll.wait(&mut ready, EpollTimeout::ZERO).ok().filter(|&count| count > 0)?;
            match ready[0].data() {
                TIMER => self.tick(Instant::now()),
                token if self.listeners.contains_key(&token) => self.admit(token),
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

    /// Makes the TCP connection, since only that shows the local address.
    fn resolve(&mut self, remote: SocketAddr, tos: Option<u8>) -> Result<ConnId, Error> {
        socket::connect(remote, tos)
            .and_then(|socket| self.add(Connection::new(socket, remote, State::Dialling)))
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
        lane: usize,
    ) -> Result<(QueuesId, Box<dyn Queues>), Error> {
        let queues = TcpQueues::new(entries)
            .map_err(|error| Error::call(format!("set up TCP for lane {lane}"), error))?;
        Ok((QueuesId(lane as u64), Box::new(queues)))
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
            .connection(id, &[State::Resolved, State::Requested])
            .map_err(|error| Error::call("use a TCP connection", error))?;
        let stream = Stream::new(socket.clone(), *state == State::Requested, capacity);
        Ok(QueuePair { max_inline: 0, object: Box::new(stream) })
    }

    fn connect(&mut self, id: ConnId, data: &[u8]) -> Result<(), Error> {
        self.greet(id, [State::Resolved, State::Asking], Kind::Request, data)
            .map_err(|error| Error::call("send a request by TCP", error))
    }

    fn accept(&mut self, id: ConnId, data: &[u8], tos: Option<u8>) -> Result<(), Error> {
        self.connection(id, &[State::Requested])
            .and_then(|connection| socket::set_tos(&connection.socket, connection.remote, tos))
            .and_then(|()| {
                self.greet(id, [State::Requested, State::Established], Kind::Accept, data)
            })
            .map_err(|error| Error::call("accept a request by TCP", error))
    }

    fn reject(&mut self, id: ConnId, data: &[u8]) {
        // A peer that cannot be told why still sees the connection close.
        let _ = self.greet(id, [State::Requested, State::Ended], Kind::Reject, data);
        self.close(id);
    }

    fn close(&mut self, id: ConnId) {
        self.strangers.remove(&id);
        if let Some(connection) = self.connections.remove(&id) {
            // This fails only for a socket that is not connected, or no longer.
            let _ = connection.socket.shutdown(Shutdown::Both);
        }
    }

    fn forget(&mut self, _device: DeviceId) {}
}
