//! The server side. It never blocks, and other users' clients do not count against root's limit.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, ErrorKind, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::{Duration, Instant};

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use nix::unistd::geteuid;
use socket2::SockRef;

use super::{BUSY, Error, RELOAD_TIMEOUT, Request, Response, client, encode};
use crate::config::Snapshot;

/// Above these limits, the oldest client that has not sent its request is refused. That may be the
/// new one.
pub(super) const CLIENTS_PER_USER: usize = 16;
pub(super) const UNTRUSTED_CLIENTS: usize = 64;
const UNTRUSTED_REQUEST_BYTES: usize = 4096;
/// How long a request may take to arrive.
pub(super) const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
/// The most trusted clients accepted, and chunks read from one client, in one round.
const BATCH: usize = 16;
/// The most connections accepted in one round. Each round may build a status, which is slow, so a
/// backlog that other users have filled must take few rounds, or root would time out behind it.
const MAX_ACCEPTS: usize = 512;
const LISTENER: u64 = 0;

/// Never used twice, so a late reply cannot reach another client.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ClientId(u64);

enum Phase {
    Reading(Vec<u8>),
    Waiting,
    Writing { line: Rc<[u8]>, sent: usize },
}

struct Client {
    stream: UnixStream,
    user: u32,
    trusted: bool,
    deadline: Instant,
    phase: Phase,
}

pub struct Server {
    path: PathBuf,
    inode: u64,
    listener: UnixListener,
    /// Whether the last `accept` failed, as it does when no descriptor is left.
    accept_fails: bool,
    epoll: Epoll,
    clients: BTreeMap<ClientId, Client>,
    last_id: u64,
    /// Whether the socket has been removed, and could not be recreated.
    restore_failed: bool,
}

impl Server {
    /// Creates the socket of `interface`, in place of one that a dead daemon left.
    pub fn bind(interface: &str) -> Result<Self, Error> {
        Self::bind_at(super::path(interface))
    }

    pub fn bind_at(path: PathBuf) -> Result<Self, Error> {
        let create = || {
            let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
            io::Result::Ok((listen(&path, &epoll)?, epoll))
        };
        let ((listener, inode), epoll) = create().map_err(|error| match error.kind() {
            ErrorKind::AddrInUse => Error::Running(path.clone()),
            _ => Error::Bind(path.clone(), error),
        })?;
        let (accept_fails, clients, restore_failed) = Default::default();
        Ok(Self {
            path,
            inode,
            listener,
            accept_fails,
            epoll,
            clients,
            last_id: LISTENER,
            restore_failed,
        })
    }

    fn is_in_place(&self) -> bool {
        fs::metadata(&self.path).is_ok_and(|socket| socket.ino() == self.inode)
    }

    /// Recreates the socket if it, or its folder, has been removed.
    pub fn restore(&mut self) {
        if self.is_in_place() {
            return;
        }
        let (path, outcome) = (self.path.display(), listen(&self.path, &self.epoll));
        match (std::mem::replace(&mut self.restore_failed, outcome.is_err()), outcome) {
            (_, Ok(new)) => {
                log::warn!("{path} was removed, and has been made again");
                ((self.listener, self.inode), self.accept_fails) = (new, false);
            }
            (false, Err(error)) => log::warn!(
                "{path} was removed, and cannot be made again: {error}; restart the daemon"
            ),
            (true, Err(_)) => {}
        }
    }

    /// Readable while [`Self::requests`] has work to do.
    pub fn fd(&self) -> BorrowedFd<'_> {
        self.epoll.0.as_fd()
    }

    /// Gives all these clients the same response. One that has gone is skipped.
    pub fn reply(&mut self, ids: &[ClientId], response: &Response) {
        let line = Rc::<[u8]>::from(encode(response).unwrap_or_default());
        for id in ids {
            let Some(client) = self.clients.get_mut(id) else { continue };
            client.phase = Phase::Writing { line: Rc::clone(&line), sent: 0 };
            let watched =
                self.epoll.modify(&client.stream, &mut EpollEvent::new(EpollFlags::EPOLLOUT, id.0));
            if !(watched.is_ok() && client.write().unwrap_or(false)) {
                self.clients.remove(id);
            }
        }
    }

    /// Does a bounded amount of work. Call it when [`Self::fd`] is readable, and every second or so
    /// in any case. Each returned request needs a [`Self::reply`].
    pub fn requests(&mut self, now: Instant) -> Vec<(ClientId, Request)> {
        self.clients.retain(|_, client| now < client.deadline);
        let mut events = [EpollEvent::empty(); UNTRUSTED_CLIENTS];
        let count = self.epoll.wait(&mut events, EpollTimeout::ZERO).unwrap_or(0);
        let mut requests = Vec::new();
        let mut should_accept = self.accept_fails;
        for event in &events[..count] {
            match event.data() {
                LISTENER => should_accept = true,
                id => requests.extend(self.serve(ClientId(id), now)),
            }
        }
        let (mut accepted, mut trusted) = (0, 0);
        while should_accept && accepted < MAX_ACCEPTS && trusted < BATCH {
            let Some(id) = self.accept(now) else { break };
            accepted += 1;
            trusted += usize::from(self.clients.get(&id).is_some_and(|client| client.trusted));
            requests.extend(self.serve(id, now));
        }
        requests
    }

    fn accept(&mut self, now: Instant) -> Option<ClientId> {
        let accepted = self.listener.accept();
        let failure = accepted.as_ref().err().filter(|it| it.kind() != ErrorKind::WouldBlock);
        self.set_accept_fails(failure);
        let (stream, _) = accepted.ok()?;
        let user = getsockopt(&stream, PeerCredentials).ok()?.uid();
        self.admit(stream, user, now).ok()
    }

    /// A listener whose `accept` fails stays readable, and would keep the caller from sleeping. So
    /// it is not watched, but tried in every call.
    fn set_accept_fails(&mut self, cause: Option<&io::Error>) {
        if std::mem::replace(&mut self.accept_fails, cause.is_some()) == cause.is_some() {
            return;
        }
        cause.inspect(|error| log::warn!("cannot answer on {}: {error}", self.path.display()));
        let interest = if self.accept_fails { EpollFlags::empty() } else { EpollFlags::EPOLLIN };
        // The listener is in the set, so this cannot fail.
        let _ = self.epoll.modify(&self.listener, &mut EpollEvent::new(interest, LISTENER));
    }

    pub(super) fn admit(
        &mut self,
        stream: UnixStream,
        user: u32,
        now: Instant,
    ) -> io::Result<ClientId> {
        stream.set_nonblocking(true)?;
        let trusted = user == 0 || user == geteuid().as_raw();
        self.last_id += 1;
        let id = ClientId(self.last_id);
        self.epoll.add(&stream, EpollEvent::new(EpollFlags::EPOLLIN, id.0))?;
        let (deadline, phase) = (now + REQUEST_TIMEOUT, Phase::Reading(Vec::new()));
        self.clients.insert(id, Client { stream, user, trusted, deadline, phase });
        self.enforce_limit(CLIENTS_PER_USER, |client| client.user == user);
        self.enforce_limit(UNTRUSTED_CLIENTS, |client| !client.trusted);
        Ok(id)
    }

    /// If more than `limit` clients match `counts`, refuses the oldest of them that has not sent
    /// its request.
    fn enforce_limit(&mut self, limit: usize, counts: impl Fn(&Client) -> bool) {
        let mut counted = self.clients.iter().filter(|(_, client)| counts(client));
        if counted.clone().count() > limit
            && let Some((&id, _)) =
                counted.find(|(_, client)| matches!(client.phase, Phase::Reading(_)))
        {
            self.reply(&[id], &Response::Failed { error: BUSY.into() });
            self.clients.remove(&id);
        }
    }

    fn serve(&mut self, id: ClientId, now: Instant) -> Option<(ClientId, Request)> {
        let client = self.clients.get_mut(&id)?;
        let line = match client.phase {
            Phase::Reading(_) => client.read(),
            // With nothing left to write, the response is complete or the client has hung up.
            Phase::Writing { .. } | Phase::Waiting => match client.write() {
                Ok(true) => return None,
                _ => Err(ErrorKind::BrokenPipe.into()),
            },
        };
        let Ok(line) = line else {
            // Only a reload can exceed the size limit, and this user may not ask for one.
            if !client.trusted && line.is_err_and(|it| it.kind() == ErrorKind::FileTooLarge) {
                self.reply(&[id], &Response::Denied);
            }
            self.clients.remove(&id);
            return None;
        };
        let refusal = match Request::parse(&line?) {
            Ok(request) if request.is_privileged() && !client.trusted => Response::Denied,
            Ok(request) => {
                client.phase = Phase::Waiting;
                client.deadline = now + RELOAD_TIMEOUT;
                let mut hang_up_only = EpollEvent::new(EpollFlags::empty(), id.0);
                self.epoll.modify(&client.stream, &mut hang_up_only).ok()?;
                return Some((id, request));
            }
            Err(error) => Response::Failed { error },
        };
        self.reply(&[id], &refusal);
        None
    }
}

/// Creates the socket, in place of one that nobody serves. Also returns its inode.
fn listen(path: &Path, epoll: &Epoll) -> io::Result<(UnixListener, u64)> {
    if let Some(folder) = path.parent().filter(|folder| !folder.exists()) {
        fs::create_dir_all(folder)?;
        fs::set_permissions(folder, PermissionsExt::from_mode(0o755))?;
    }
    let listener = match UnixListener::bind(path) {
        Err(error) if error.kind() == ErrorKind::AddrInUse && !client::is_served(path) => {
            fs::remove_file(path)?;
            UnixListener::bind(path)?
        }
        listener => listener?,
    };
    listener.set_nonblocking(true)?;
    fs::set_permissions(path, PermissionsExt::from_mode(0o666))?;
    epoll.add(&listener, EpollEvent::new(EpollFlags::EPOLLIN, LISTENER))?;
    Ok((listener, fs::metadata(path)?.ino()))
}

impl Drop for Server {
    fn drop(&mut self) {
        if self.is_in_place() {
            // If this fails, the next daemon replaces the socket.
            let _ = fs::remove_file(&self.path);
        }
    }
}

impl Client {
    /// The request's line, once it is whole.
    fn read(&mut self) -> io::Result<Option<Vec<u8>>> {
        let Phase::Reading(line) = &mut self.phase else { return Ok(None) };
        let limit = if self.trusted { Snapshot::MAX_JSON_BYTES } else { UNTRUSTED_REQUEST_BYTES };
        let mut chunk = [0; 16 << 10];
        for _ in 0..BATCH {
            let count = match self.stream.read(&mut chunk) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                count => count?,
            };
            let end = chunk[..count].iter().position(|&byte| byte == b'\n');
            line.extend_from_slice(&chunk[..end.unwrap_or(count)]);
            if line.len() > limit {
                return Err(ErrorKind::FileTooLarge.into());
            }
            if end.is_some() || count == 0 {
                return Ok(Some(std::mem::take(line)));
            }
        }
        Ok(None)
    }

    /// Writes what the socket accepts, and returns whether some of the response is left.
    fn write(&mut self) -> io::Result<bool> {
        let Phase::Writing { line, sent } = &mut self.phase else { return Ok(false) };
        match SockRef::from(&self.stream).send_with_flags(&line[*sent..], libc::MSG_NOSIGNAL) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            count => *sent += count?,
        }
        Ok(*sent < line.len())
    }
}
