//! The server. It serves one test at a time, and holds RDMA resources only during one.

use std::io::{self, Read};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use socket2::{Domain, Socket, Type};

use super::protocol::{
    self, Carrier, Exercise, Opening, Reply, Test, VERSION, read_message, write_message,
};
use super::rdma::{self, RdmaLink};
use super::tcp::{self, TcpLink};
use super::wait::{Deadline, first_readable};
use super::{Error, Fabrics, Link, Result, STALL_TIMEOUT};
use crate::config::FabricSettings;

/// How long a connection that sends nothing can delay the others.
const OPENING_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Server {
    listeners: Vec<TcpListener>,
    fabrics: Fabrics,
    settings: FabricSettings,
}

impl Server {
    /// Listens on `addresses`, or on all if there are none. Port 0 picks one port for all of them.
    pub fn bind(
        addresses: &[IpAddr],
        mut port: u16,
        fabrics: Fabrics,
        settings: FabricSettings,
    ) -> Result<Self> {
        let mut listeners = Vec::new();
        let mut add = |ip| {
            let address = SocketAddr::new(ip, port);
            let listener = listen(address)
                .map_err(|error| Error::Other(format!("cannot listen on {address}: {error}")))?;
            port = listener.local_addr()?.port();
            listeners.push(listener);
            Result::Ok(())
        };
        if addresses.is_empty() {
            add(Ipv6Addr::UNSPECIFIED.into()).or_else(|_| add(Ipv4Addr::UNSPECIFIED.into()))?;
        }
        addresses.iter().try_for_each(|&ip| add(ip))?;
        Ok(Self { listeners, fabrics, settings })
    }

    pub fn port(&self) -> Result<u16> {
        Ok(self.listeners[0].local_addr()?.port())
    }

    /// Waits up to `limit` for a client, and serves it. A test that fails is only logged.
    pub fn serve(&mut self, limit: Duration) -> Result<()> {
        for fabric in [&mut self.fabrics.rdma_cm, &mut self.fabrics.tcp_setup] {
            while let Some(event) = fabric.next_event() {
                rdma::handle_stray_event(&mut **fabric, &event);
            }
        }
        match self.accept(&[self.fabrics.rdma_cm.fd(), self.fabrics.tcp_setup.fd()], limit)? {
            Some((stream, client, Opening::Test(test))) => match self.test(&stream, test) {
                Ok(()) => log::info!("served {client}: {}", describe(test)),
                Err(error) => {
                    log::warn!("failed {client}: {}: {error}", describe(test));
                    let _ = write_message(&stream, &Reply::Failed(error.to_string()));
                }
            },
            Some((stream, _, opening)) => answer_without_test(&stream, &opening),
            None => {}
        }
        Ok(())
    }

    /// The next connection and its first line, unless one of `others` is readable first.
    fn accept(
        &self,
        others: &[BorrowedFd],
        limit: Duration,
    ) -> Result<Option<(TcpStream, IpAddr, Opening)>> {
        let fds = self.listeners.iter().map(AsFd::as_fd).chain(others.iter().copied());
        let ready = first_readable(fds, limit)?.and_then(|index| self.listeners.get(index));
        let (stream, client) = match ready.map(TcpListener::accept) {
            Some(Ok((stream, client))) => (stream, client.ip().to_canonical()),
            Some(Err(error)) if is_exhaustion(&error) => return Err(Error::Io(error)),
            _ => return Ok(None),
        };
        let opening = read_message(&stream, Deadline::within(OPENING_TIMEOUT))
            .and_then(|opening| Ok(tcp::prepare(&stream).map(|()| opening)?))
            .inspect_err(|error| log::warn!("ignored {client}: {error}"));
        Ok(opening.ok().map(|opening| (stream, client, opening)))
    }

    fn test(&mut self, control: &TcpStream, test: Test) -> Result<()> {
        test.check()?;
        let token = fastrand::u64(..);
        match test.carrier {
            Carrier::Tcp { streams } => {
                write_message(control, &Reply::Ready { token })?;
                run_test(&mut self.accept_streams(control, token, streams)?, control, test)
            }
            Carrier::Rdma | Carrier::RdmaSetUpOverTcp => {
                let over_tcp = matches!(test.carrier, Carrier::RdmaSetUpOverTcp);
                let settings = FabricSettings { tos: test.tos, ..self.settings.clone() };
                let fabric = self.fabrics.configured(over_tcp, &settings);
                let mut address = control.local_addr()?;
                address.set_ip(address.ip().to_canonical());
                address.set_port(protocol::rdma_port(address.port()));
                fabric.listen(address)?;
                let result = write_message(control, &Reply::Ready { token })
                    .and_then(|()| RdmaLink::accept(fabric, control, token))
                    .and_then(|mut link| run_test(&mut link, control, test));
                fabric.unlisten(address);
                result
            }
        }
    }

    fn accept_streams(&self, control: &TcpStream, token: u64, count: u8) -> Result<TcpLink> {
        let (deadline, mut streams) = (Deadline::within(STALL_TIMEOUT), Vec::new());
        while streams.len() < count.into() {
            match self.accept(&[control.as_fd()], deadline.left()?)? {
                Some((stream, _, Opening::Stream { token: t })) if t == token => {
                    streams.push(stream)
                }
                Some((stream, _, opening)) => answer_without_test(&stream, &opening),
                None if first_readable([control.as_fd()], Duration::ZERO)?.is_some() => {
                    return Err(Error::Gone);
                }
                None => {}
            }
        }
        Ok(TcpLink(streams))
    }
}

fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.set_reuse_address(true)?;
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    socket.listen(2 * i32::from(protocol::MAX_STREAMS))?;
    Ok(socket.into())
}

/// Any other error of `accept` concerns only the one connection.
fn is_exhaustion(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM | libc::ENOBUFS))
}

/// Answers a connection that starts no test now.
fn answer_without_test(stream: &TcpStream, opening: &Opening) {
    let reply = match *opening {
        Opening::Hello { version: VERSION } => Reply::Done(None),
        Opening::Hello { version } => Reply::Failed(format!(
            "it speaks version {VERSION} of the benchmark, not {version}; use one rctun on both"
        )),
        Opening::Test(_) => Reply::Failed("it is busy with another client".into()),
        Opening::Stream { .. } => return,
    };
    // A client that has left needs no answer.
    let _ = write_message(stream, &reply);
}

fn run_test(link: &mut dyn Link, mut control: &TcpStream, test: Test) -> Result<()> {
    write_message(control, &Reply::Go)?;
    let flow = match test.exercise {
        Exercise::Send => Some(link.sink(test.duration)?),
        Exercise::Receive => link.source(test.duration).map(|()| None)?,
        Exercise::RoundTrip => link.echo(test.duration).map(|()| None)?,
    };
    write_message(control, &Reply::Done(flow))?;
    // Closing a queue pair discards messages in flight, so the client closes first.
    control.read(&mut [0]).map(drop).map_err(Error::from)
}

fn describe(test: Test) -> String {
    let exercise = match test.exercise {
        Exercise::Send => "from the client",
        Exercise::Receive => "to the client",
        Exercise::RoundTrip => "round trips",
    };
    match test.carrier {
        Carrier::Rdma | Carrier::RdmaSetUpOverTcp => format!("raw RDMA, {exercise}"),
        Carrier::Tcp { .. } => format!("TCP, {exercise}"),
    }
}
