//! Non-blocking TCP sockets, with the options that the fabric needs.

use std::io;
use std::net::SocketAddr;

use nix::sys::socket::{setsockopt, sockopt};
use socket2::{Socket, Type};

use crate::fabric::Call;
use crate::host::underlay_socket;

/// The kernel lowers this to `net.core.somaxconn`.
const BACKLOG: i32 = 4096;
/// A socket accepts no writes while it holds this many unsent bytes, so that a backlog stays in the
/// flow queues, where a small packet can pass it.
const MAX_UNSENT: u32 = 128 << 10;

fn open(address: SocketAddr) -> io::Result<Socket> {
    let socket = underlay_socket(address, Type::STREAM)?;
    // Accepted sockets inherit these from their listener.
    socket.set_tcp_nodelay(true)?;
    socket.set_tcp_notsent_lowat(MAX_UNSENT)?;
    Ok(socket)
}

pub(super) fn listen(address: SocketAddr) -> io::Result<Socket> {
    let socket = open(address)?;
    socket.set_reuse_address(true)?;
    if address.is_ipv6() {
        socket.set_only_v6(true)?;
    }
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    Ok(socket)
}

/// Starts to connect. The socket becomes writable when that has worked or failed.
pub(super) fn connect(Call { remote, source, .. }: Call, tos: Option<u8>) -> io::Result<Socket> {
    let socket = open(remote)?;
    set_tos(&socket, remote, tos)?;
    if let Some(source) = source {
        // Leaves the choice of port to `connect`, which can use one port for many peers.
        setsockopt(&socket, sockopt::IpBindAddressNoPort, &true)?;
        socket.bind(&source.into())?;
    }
    match socket.connect(&remote.into()) {
        Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
        _ => Ok(socket),
    }
}

pub(super) fn accept(listener: &Socket) -> io::Result<(Socket, SocketAddr)> {
    let (socket, remote) = listener.accept4(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK)?;
    Ok((socket, remote.as_socket().ok_or(io::ErrorKind::InvalidData)?))
}

pub(super) fn set_tos(socket: &Socket, remote: SocketAddr, tos: Option<u8>) -> io::Result<()> {
    match tos {
        None => Ok(()),
        Some(tos) if remote.is_ipv4() => socket.set_tos_v4(tos.into()),
        Some(tos) => socket.set_tclass_v6(tos.into()),
    }
}
