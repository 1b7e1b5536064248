//! Requests to the kernel's routing netlink.
//!
//! The kernel answers before `send` returns, so the socket never has to block.

use std::io;
use std::net::IpAddr;

use netlink_packet_core::{
    NLM_F_ACK, NLM_F_DUMP, NLM_F_DUMP_INTR, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR, NetlinkBuffer,
    NetlinkHeader, NetlinkMessage, NetlinkPayload,
};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage as Message};
use netlink_sys::Socket;
use netlink_sys::protocols::NETLINK_ROUTE;
use nix::sys::socket::{setsockopt, sockopt};

/// Marks the routes and addresses that rctun made, as `proto 82`. iproute2 lists no owner for it.
pub(super) const PROTOCOL: u8 = 82;

/// Requests per send. Their acknowledgements easily fit the smallest usual receive buffer.
const BATCH: usize = 64;
/// The kernel fills no datagram beyond 32 KiB.
const DATAGRAM: usize = 32 << 10;
const DUMP_ATTEMPTS: usize = 8;
/// Room for some ten thousand notifications. The kernel takes memory only for those that wait.
const NOTIFICATION_BUFFER: usize = 4 << 20;
const HEADER_LEN: usize = 16;

#[derive(Debug)]
pub(super) struct Netlink {
    pub socket: Socket,
    /// Notifications of changes that this socket requested carry this port number.
    pub port: u32,
}

impl Netlink {
    /// A socket in the calling thread's network namespace, subscribed to the multicast `groups`.
    pub fn open(groups: &[u32]) -> io::Result<Self> {
        let mut socket = Socket::new(NETLINK_ROUTE)?;
        let port = socket.bind_auto()?.port_number();
        socket.set_non_blocking(true)?;
        // Makes the kernel apply dump filters. Before Linux 4.20 this fails, and it ignores them.
        let _ = socket.set_netlink_get_strict_chk(true);
        groups.iter().try_for_each(|&group| socket.add_membership(group))?;
        if !groups.is_empty() {
            // The option is refused in a user namespace. Bursts then cause more dumps.
            let _ = setsockopt(&socket, sockopt::RcvBufForce, &NOTIFICATION_BUFFER);
        }
        Ok(Self { socket, port })
    }

    /// Reads up to `max` queued datagrams, and calls `each` with every message, undecoded. It
    /// keeps reading after `each` fails, so that no leftover is mistaken for the next answer.
    pub fn drain(
        &self,
        max: usize,
        mut each: impl FnMut(NetlinkBuffer<&[u8]>) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut datagram = Vec::with_capacity(DATAGRAM);
        let mut outcome = Ok(());
        for _ in 0..max {
            datagram.clear();
            match self.socket.recv(&mut datagram, 0) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => outcome = Err(error),
                other => drop(other?),
            }
            let mut rest = datagram.as_slice();
            while let Ok(message) = NetlinkBuffer::new_checked(rest) {
                let len = (message.length() as usize).next_multiple_of(4);
                outcome = outcome.and(each(message));
                rest = rest.get(len..).unwrap_or_default();
            }
        }
        outcome
    }

    /// Asks for one object.
    pub fn get(&self, request: Message) -> io::Result<Message> {
        let (mut answers, _) = self.ask(request, 0, Some)?;
        answers.pop().ok_or_else(|| io::ErrorKind::UnexpectedEof.into())
    }

    /// Asks for every object of a kind, and keeps what `pick` makes of each. Under constant change
    /// the list may be inexact, but each such change also sends a notification.
    pub fn dump<T>(
        &self,
        request: &Message,
        pick: impl Fn(Message) -> Option<T>,
    ) -> io::Result<Vec<T>> {
        for _ in 1..DUMP_ATTEMPTS {
            if let (answers, false) = self.ask(request.clone(), NLM_F_DUMP, &pick)? {
                return Ok(answers);
            }
        }
        Ok(self.ask(request.clone(), NLM_F_DUMP, pick)?.0)
    }

    /// Asks for every object of a kind that [`Message`] lacks, and gives `each` their payloads. The
    /// request is `len` zeros.
    pub fn dump_undecoded(
        &self,
        kind: u16,
        len: usize,
        mut each: impl FnMut(&[u8]),
    ) -> io::Result<()> {
        let mut bytes = vec![0; HEADER_LEN + len];
        let mut request = NetlinkBuffer::new(&mut bytes);
        request.set_length((HEADER_LEN + len).try_into().expect("a short request"));
        request.set_message_type(kind);
        request.set_flags(NLM_F_REQUEST | NLM_F_DUMP);
        self.socket.send(&bytes, 0)?;
        self.drain(usize::MAX, |message| {
            match message.message_type() {
                NLMSG_ERROR | NLMSG_DONE => drop(decode(message)?),
                _ => each(message.payload()),
            }
            Ok(())
        })
    }

    /// The answers, and whether a concurrent change interrupted the dump.
    fn ask<T>(
        &self,
        request: Message,
        flags: u16,
        pick: impl Fn(Message) -> Option<T>,
    ) -> io::Result<(Vec<T>, bool)> {
        self.socket.send(&encode(request, flags), 0)?;
        let (mut answers, mut interrupted) = (Vec::new(), false);
        self.drain(usize::MAX, |message| {
            interrupted |= message.flags() & NLM_F_DUMP_INTR != 0;
            answers.extend(decode(message)?.and_then(&pick));
            Ok(())
        })?;
        Ok((answers, interrupted))
    }

    /// Makes one change.
    pub fn change(&self, request: Message, flags: u16) -> io::Result<()> {
        self.change_all([(request, flags)])?.remove(0)
    }

    /// Tries every change, in order, and returns the outcome of each.
    pub fn change_all(
        &self,
        requests: impl IntoIterator<Item = (Message, u16)>,
    ) -> io::Result<Vec<io::Result<()>>> {
        let encoded = requests.into_iter().map(|(it, flags)| encode(it, flags | NLM_F_ACK));
        let encoded: Vec<_> = encoded.collect();
        let mut outcomes = Vec::new();
        for batch in encoded.chunks(BATCH) {
            self.socket.send(&batch.concat(), 0)?;
            self.drain(usize::MAX, |message| {
                outcomes.push(decode(message).map(drop));
                Ok(())
            })?;
        }
        if outcomes.len() != encoded.len() {
            return Err(io::Error::other("the kernel did not answer every netlink request"));
        }
        Ok(outcomes)
    }
}

fn encode(request: Message, flags: u16) -> Vec<u8> {
    let mut message = NetlinkMessage::new(NetlinkHeader::default(), request.into());
    message.header.flags = NLM_F_REQUEST | flags;
    message.finalize();
    let mut bytes = vec![0; message.buffer_len()];
    message.serialize(&mut bytes);
    bytes
}

/// The object that a message describes, if any, or the error that it reports.
pub(super) fn decode(message: NetlinkBuffer<&[u8]>) -> io::Result<Option<Message>> {
    match NetlinkMessage::deserialize(message.into_inner()).map_err(io::Error::other)?.payload {
        NetlinkPayload::InnerMessage(message) => Ok(Some(message)),
        NetlinkPayload::Error(error) if error.code.is_some() => Err(error.to_io()),
        _ => Ok(None),
    }
}

pub(super) fn family(address: IpAddr) -> AddressFamily {
    if address.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 }
}
