//! The client side, used by the commands. Every step has a deadline.

use std::fs;
use std::io::ErrorKind::{BrokenPipe, ConnectionReset};
use std::io::{self, ErrorKind, Read};
use std::path::Path;
use std::time::{Duration, Instant};

use ipnet::IpNet;
use socket2::{Domain, SockAddr, Socket, Type};

use super::{BUSY, Error, RELOAD_TIMEOUT, Request, Response, directory, encode, name, path};
use crate::daemon::status::{Peer, Status};

const STATUS_TIMEOUT: Duration = Duration::from_secs(5);
/// A busy daemon is asked again at this interval, until the time runs out.
const BUSY_PAUSE: Duration = Duration::from_millis(50);
/// Room for the status of the most peers with the most connections.
const MAX_RESPONSE_BYTES: usize = 128 << 20;

/// The interfaces whose daemon is alive, sorted.
pub fn interfaces() -> Vec<String> {
    let entries = fs::read_dir(directory()).into_iter().flatten().flatten();
    let mut names: Vec<_> = entries
        .map(|entry| entry.path())
        .filter(|path| path.extension().is_some_and(|end| end == "sock") && is_served(path))
        .map(|path| name(&path).into_owned())
        .collect();
    names.sort();
    names
}

pub fn status(interface: &str) -> Result<Status, Error> {
    status_within(&path(interface), STATUS_TIMEOUT)
}

pub fn status_with_learnt(interface: &str) -> Result<Status, Error> {
    ask_for_status(&path(interface), &Request::Learnt, STATUS_TIMEOUT)
}

pub fn status_within(path: &Path, timeout: Duration) -> Result<Status, Error> {
    ask_for_status(path, &Request::Status, timeout)
}

pub fn ask_for_status(path: &Path, request: &Request, timeout: Duration) -> Result<Status, Error> {
    match ask(path, request, timeout)? {
        Response::Status(status) => Ok(*status),
        other => Err(unexpected(path, other)),
    }
}

/// See [`Request::Ping`].
pub fn ping(interface: &str, peers: Vec<IpNet>) -> Result<Vec<Peer>, Error> {
    let path = path(interface);
    match ask(&path, &Request::Ping { peers }, STATUS_TIMEOUT)? {
        Response::Pinged { peers } => Ok(peers),
        other => Err(unexpected(&path, other)),
    }
}

fn unexpected(path: &Path, response: Response) -> Error {
    let problem = match response {
        Response::Failed { error } => error,
        _ => "it answered something else".to_owned(),
    };
    Error::Io(path.to_owned(), io::Error::other(problem))
}

/// Waits up to `timeout` for the answer to begin, and as long for each further part of it.
pub fn ask(path: &Path, request: &Request, timeout: Duration) -> Result<Response, Error> {
    let deadline = Instant::now() + timeout;
    let mut was_busy = false;
    let error = loop {
        match exchange(path, request, deadline, timeout) {
            Ok(Response::Failed { error }) if error == BUSY => was_busy = true,
            Ok(response) => return Ok(response),
            Err(error) => break error,
        }
        std::thread::sleep(BUSY_PAUSE);
    };
    let path = path.to_owned();
    Err(match error.kind() {
        _ if is_absent(&error) => Error::NotRunning(path),
        ErrorKind::WouldBlock | ErrorKind::TimedOut if was_busy => Error::Busy(path),
        ErrorKind::WouldBlock | ErrorKind::TimedOut => Error::Timeout(path),
        _ => Error::Io(path, error),
    })
}

fn is_absent(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused)
}

/// Whether some process listens there, even one that is stopped.
pub(super) fn is_served(path: &Path) -> bool {
    !connect(path, Duration::from_millis(1)).is_err_and(|error| is_absent(&error))
}

fn connect(path: &Path, timeout: Duration) -> io::Result<Socket> {
    let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
    // On a Unix socket this also bounds the wait for room in the listener's backlog.
    socket.set_write_timeout(Some(timeout))?;
    socket.connect(&SockAddr::unix(path)?)?;
    Ok(socket)
}

fn time_left(deadline: Instant) -> io::Result<Duration> {
    match deadline.saturating_duration_since(Instant::now()) {
        // A socket timeout under a microsecond would mean no timeout.
        left if left < Duration::from_micros(1) => Err(ErrorKind::TimedOut.into()),
        left => Ok(left),
    }
}

fn exchange(
    path: &Path,
    request: &Request,
    mut deadline: Instant,
    longest_gap: Duration,
) -> io::Result<Response> {
    let mut socket = connect(path, time_left(deadline)?)?;
    let line = encode(request)?;
    let mut sent = 0;
    while sent < line.len() {
        socket.set_write_timeout(Some(time_left(deadline)?))?;
        match unless_interrupted(socket.send_with_flags(&line[sent..], libc::MSG_NOSIGNAL)) {
            // If the daemon closed early, its response has the reason.
            Err(error) if matches!(error.kind(), BrokenPipe | ConnectionReset) => break,
            count => sent += count?.unwrap_or(0),
        }
    }
    // By then the daemon has dropped this client, however much it had left to send.
    let last_deadline = deadline + RELOAD_TIMEOUT;
    let mut response = Vec::new();
    let mut chunk = [0; 64 << 10];
    while !response.ends_with(b"\n") {
        socket.set_read_timeout(Some(time_left(deadline)?))?;
        match unless_interrupted(socket.read(&mut chunk))? {
            Some(0) => return Err(io::Error::other("it hung up before it had answered")),
            Some(count) => {
                response.extend_from_slice(&chunk[..count]);
                deadline = last_deadline.min(Instant::now() + longest_gap);
            }
            None => {}
        }
        if response.len() > MAX_RESPONSE_BYTES {
            return Err(io::Error::other("its answer has no end"));
        }
    }
    Ok(serde_json::from_slice(&response)?)
}

/// `None` for a call that a signal interrupted, as when the command is stopped and continued.
fn unless_interrupted(result: io::Result<usize>) -> io::Result<Option<usize>> {
    match result {
        Err(error) if error.kind() == ErrorKind::Interrupted => Ok(None),
        result => result.map(Some),
    }
}
