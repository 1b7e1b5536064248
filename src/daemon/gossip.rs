//! The UDP sockets that carry a cluster's gossip.

use std::collections::BTreeMap;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Instant;

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::socket::{setsockopt, sockopt};
use socket2::Type;

use super::node::Node;
use super::status::Status;
use crate::cluster::MAX_DATAGRAM;
use crate::config::{Config, Host};
use crate::host::underlay_socket;
use crate::warnings::Warnings;

/// The datagrams read from one socket in one turn, so that a flood cannot hold up the rest.
const BUDGET: usize = 128;
const RECEIVE_BUFFER: usize = 2 << 20;

pub(super) struct Gossip {
    sockets: BTreeMap<SocketAddr, UdpSocket>,
    readable: Epoll,
    warnings: Warnings,
    /// The datagrams that the kernel would not take.
    unsent: u64,
}

/// Where `config` wants gossip received.
fn wanted(config: &Config) -> Vec<SocketAddr> {
    let addresses = match &config.interface.listen[..] {
        _ if config.cluster.is_none() => Vec::new(),
        [] => vec![Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()],
        named => named.iter().filter(|it| it.zone().is_none()).filter_map(Host::ip).collect(),
    };
    addresses.into_iter().map(|ip| SocketAddr::new(ip, config.interface.port)).collect()
}

impl Gossip {
    pub fn new() -> io::Result<Self> {
        let readable = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        Ok(Self { sockets: BTreeMap::new(), readable, warnings: Warnings::default(), unsent: 0 })
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.readable.0.as_fd()
    }

    pub fn report(&self, status: &mut Status) {
        status.warnings.extend(self.warnings.iter().cloned());
        if let Some(cluster) = &mut status.cluster {
            cluster.unsent += self.unsent;
        }
    }

    /// Opens and closes sockets to suit `config`. What fails is tried again by the next call.
    pub fn listen(&mut self, config: &Config) {
        let wanted = wanted(config);
        self.sockets.retain(|address, _| wanted.contains(address));
        let mut warnings = Vec::new();
        for address in wanted {
            if self.sockets.contains_key(&address) {
                continue;
            }
            match self.open(address) {
                Ok(socket) => _ = self.sockets.insert(address, socket),
                // The kernel was booted without IPv6.
                Err(error) if error.raw_os_error() == Some(libc::EAFNOSUPPORT) => {}
                Err(error) => warnings.push(format!(
                    "cannot receive gossip on UDP {address}: {error}; check interface.listen and \
                     interface.port"
                )),
            }
        }
        self.warnings.set(warnings);
    }

    fn open(&self, address: SocketAddr) -> io::Result<UdpSocket> {
        let socket = underlay_socket(address, Type::DGRAM)?;
        if address.is_ipv6() {
            socket.set_only_v6(true)?;
        }
        // With the default size, a cluster that starts all at once only takes longer to settle.
        let _ = setsockopt(&socket, sockopt::RcvBufForce, &RECEIVE_BUFFER);
        socket.bind(&address.into())?;
        self.readable.add(&socket, EpollEvent::new(EpollFlags::EPOLLIN, 0))?;
        Ok(socket.into())
    }

    pub fn receive(&self, node: &mut Node, now: Instant) {
        let mut buffer = [0; MAX_DATAGRAM + 1];
        for socket in self.sockets.values() {
            for _ in 0..BUDGET {
                let Ok((len, from)) = socket.recv_from(&mut buffer) else { break };
                node.receive_gossip(from, &buffer[..len], now);
            }
        }
    }

    /// Sends what the node has to say, each datagram from the address that suits its destination.
    pub fn send(&mut self, node: &mut Node) {
        while let Some((to, datagram)) = node.next_gossip() {
            let fitting = self.sockets.iter().filter(|(own, _)| own.is_ipv4() == to.is_ipv4());
            let best = fitting.min_by_key(|(own, _)| {
                let known = node.local_addresses().iter().find(|it| it.ip() == own.ip());
                (known.is_none(), known.map(|it| it.rank(&[to.ip()])))
            });
            let is_sent = best.is_some_and(|(_, socket)| socket.send_to(&datagram, to).is_ok());
            self.unsent += u64::from(!is_sent);
        }
    }
}
