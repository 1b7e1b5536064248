//! The client side, used by the commands. Every step has a deadline.

use std::fs;
use std::io::ErrorKind::{BrokenPipe, ConnectionReset};
use std::io::{self, ErrorKind, Read};
use std::path::Path;
use std::time::{Duration, Instant};

use socket2::{Domain, SockAddr, Socket, Type};

use super::{BUSY, Error, Request, Response, directory, encode, name, path};
use crate::daemon::status::Status;

const STATUS_TIMEOUT: Duration = Duration::from_secs(5);
/// A busy daemon is asked again at this interval, for the first half of the time allowed.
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

fn ask_for_status(path: &Path, request: &Request, timeout: Duration) -> Result<Status, Error> {
    let problem = match ask(path, request, timeout)? {
        Response::Status(status) => return Ok(*status),
        Response::Failed { error } => error,
        _ => "it answered something else".to_owned(),
    };
    Err(Error::Io(path.to_owned(), io::Error::other(problem)))
}

pub fn ask(path: &Path, request: &Request, timeout: Duration) -> Result<Response, Error> {
    let deadline = Instant::now() + timeout;
    let outcome = loop {
        match exchange(path, request, deadline) {
            Ok(Response::Failed { error })
                if error == BUSY && Instant::now() + timeout / 2 < deadline =>
            {
                std::thread::sleep(BUSY_PAUSE);
            }
            outcome => break outcome,
        }
    };
    outcome.map_err(|error| match error.kind() {
        _ if is_absent(&error) => Error::NotRunning(path.to_owned()),
        ErrorKind::WouldBlock | ErrorKind::TimedOut => Error::Timeout(path.to_owned()),
        _ => Error::Io(path.to_owned(), error),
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

fn exchange(path: &Path, request: &Request, deadline: Instant) -> io::Result<Response> {
    // A socket timeout under a microsecond would mean no timeout.
    let left = || match deadline.saturating_duration_since(Instant::now()) {
        left if left < Duration::from_micros(1) => Err(io::Error::from(ErrorKind::TimedOut)),
        left => Ok(left),
    };
    let mut socket = connect(path, left()?)?;
    let line = encode(request)?;
    let mut sent = 0;
    while sent < line.len() {
        socket.set_write_timeout(Some(left()?))?;
        match unless_interrupted(socket.send_with_flags(&line[sent..], libc::MSG_NOSIGNAL)) {
            // If the daemon closed early, its response has the reason.
            Err(error) if matches!(error.kind(), BrokenPipe | ConnectionReset) => break,
            count => sent += count?.unwrap_or(0),
        }
    }
    let mut response = Vec::new();
    let mut chunk = [0; 64 << 10];
    while !response.ends_with(b"\n") {
        socket.set_read_timeout(Some(left()?))?;
        match unless_interrupted(socket.read(&mut chunk))? {
            Some(0) => return Err(io::Error::other("it hung up before it had answered")),
            count => response.extend_from_slice(&chunk[..count.unwrap_or(0)]),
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
