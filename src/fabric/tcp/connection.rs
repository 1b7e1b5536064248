//! One connection as the control thread sees it.

use std::io::{self, Read};
use std::net::SocketAddr;
use std::sync::Arc;

use nix::sys::epoll::EpollFlags;
use socket2::Socket;

use super::device;
use super::greeting::{self, Decoded, Kind};
use crate::fabric::verbs::has_options;
use crate::fabric::{ConnId, Event, Path, Port};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    /// TCP's own handshake is under way.
    Connecting,
    Resolved,
    RequestSent,
    /// Accepted by the kernel, but without a whole request yet. No event has reported it.
    Unidentified,
    RequestReceived,
    /// The socket's bytes belong to the lane.
    Established,
    Ended,
}

pub(super) struct Connection {
    pub socket: Arc<Socket>,
    pub remote: SocketAddr,
    pub state: State,
    /// Whether the socket only sets up an RDMA connection.
    pub is_setup: bool,
    /// For a caller whose queue pair has options: the request that includes them, until it is sent.
    pub full_request: Option<Vec<u8>>,
    /// Whether the caller has been asked for that.
    has_asked: bool,
    greeting: Vec<u8>,
}

impl Connection {
    pub fn new(socket: Socket, remote: SocketAddr, state: State, is_setup: bool) -> Self {
        let (full_request, has_asked, greeting) = Default::default();
        Self {
            socket: Arc::new(socket),
            remote,
            state,
            is_setup,
            full_request,
            has_asked,
            greeting,
        }
    }

    /// What to wait for in the present state. Errors and hang-ups are always reported.
    pub fn interest(&self) -> EpollFlags {
        let wanted = match self.state {
            State::Connecting => EpollFlags::EPOLLOUT,
            State::RequestSent | State::Unidentified => EpollFlags::EPOLLIN,
            _ => EpollFlags::EPOLLRDHUP,
        };
        wanted | EpollFlags::EPOLLONESHOT
    }

    /// Sends a greeting, and enters the state that follows it. A new socket always has room for it.
    pub fn send_greeting(&mut self, kind: Kind, data: &[u8]) -> io::Result<()> {
        let kind = match kind {
            Kind::Request if self.is_setup => Kind::SetupRequest,
            Kind::Accept if self.is_setup => Kind::SetupAccept,
            kind => kind,
        };
        let frame = greeting::encode(kind, data).ok_or(nix::Error::EMSGSIZE)?;
        let sent = self.socket.send_with_flags(&frame, libc::MSG_NOSIGNAL)?;
        if sent != frame.len() {
            return Err(nix::Error::ENOBUFS.into());
        }
        self.state = match kind {
            Kind::Request | Kind::SetupRequest => State::RequestSent,
            Kind::Accept | Kind::SetupAccept => State::Established,
            Kind::Reject => State::Ended,
            Kind::SendOptions => State::Unidentified,
        };
        Ok(())
    }

    /// Acts on the readiness that [`Self::interest`] asked for.
    pub fn advance(&mut self, id: ConnId) -> io::Result<Option<Event>> {
        if let Some(error) = self.socket.take_error()? {
            return Err(error);
        }
        let accept = if self.is_setup { Kind::SetupAccept } else { Kind::Accept };
        let (may_ask, may_be_asked) = (!self.has_asked, self.full_request.is_some());
        let (state, event) = match self.state {
            State::Connecting => (State::Resolved, Event::Resolved { id, path: self.path()? }),
            State::RequestSent | State::Unidentified => match (self.state, self.read_greeting()?) {
                (_, Decoded::Partial) => return Ok(None),
                (State::Unidentified, Decoded::Whole(Kind::SetupRequest, data))
                    if may_ask && has_options(data) =>
                {
                    self.has_asked = true;
                    self.greeting.clear();
                    return self.send_greeting(Kind::SendOptions, &[]).map(|()| None);
                }
                (State::RequestSent, Decoded::Whole(Kind::SendOptions, _)) if may_be_asked => {
                    let request = self.full_request.take().unwrap_or_default();
                    self.greeting.clear();
                    return self.send_greeting(Kind::Request, &request).map(|()| None);
                }
                (
                    State::Unidentified,
                    Decoded::Whole(kind @ (Kind::Request | Kind::SetupRequest), data),
                ) => {
                    let data = data.into();
                    self.is_setup = kind == Kind::SetupRequest;
                    (State::RequestReceived, Event::Request { id, path: self.path()?, data })
                }
                (State::RequestSent, Decoded::Whole(kind, data)) if kind == accept => {
                    (State::Established, Event::Accepted { id, data: data.into() })
                }
                (State::RequestSent, Decoded::Whole(Kind::Reject, data)) => {
                    (State::Ended, Event::Rejected { id, data: data.into() })
                }
                _ => return Err(io::Error::other("what answers there is not rctun's TCP port")),
            },
            _ => return Err(closed()),
        };
        self.state = state;
        Ok(Some(event))
    }

    fn read_greeting(&mut self) -> io::Result<Decoded<'_>> {
        let mut bytes = [0; greeting::READ_SIZE];
        match (&*self.socket).read(&mut bytes) {
            Ok(0) => return Err(closed()),
            Ok(len) => self.greeting.extend(&bytes[..len]),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            Err(error) => return Err(error),
        }
        Ok(greeting::decode(&self.greeting))
    }

    fn path(&self) -> io::Result<Path> {
        let local = self.socket.local_addr()?.as_socket().ok_or(io::ErrorKind::InvalidData)?;
        let port = Port { number: 1, kind: "TCP", mtu: None };
        Ok(Path::new(device(), port, local, self.remote))
    }
}

fn closed() -> io::Error {
    io::Error::other("the connection was closed")
}
