//! TCP connections at a steady pace, of which only `connect()` matters. Each has the kernel's
//! timeout, of about two minutes.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddrV4, TcpListener};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::Result;
use nix::errno::Errno;
use nix::libc::linger;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{
    AddressFamily, Backlog, SockFlag, SockType, SockaddrIn, connect, getsockopt, listen,
    setsockopt, socket, sockopt,
};
use serde::Serialize;
use signal_hook::consts::{SIGTERM, SIGUSR1, SIGUSR2};

use crate::flag_for;

/// Looking at every open attempt after each new one would take all of an emulated guest's time.
const CHECK_EVERY: usize = 4;
/// No attempt starts while this many are open to its server, each of which repeats its SYN.
const MOST_OPEN: usize = 40;
/// A host that is too slow for the pace rests this many times as long as it has worked, up to
/// `LONGEST_REST`. Its daemon would otherwise starve.
const REST: u32 = 10;
const LONGEST_REST: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
pub struct Connect {
    /// The servers, which take turns
    #[arg(required = true)]
    to: Vec<SocketAddrV4>,
    /// From the start of one connection to the start of the next, on a host that keeps up
    #[arg(long, default_value_t = 20)]
    gap_ms: u64,
}

/// The outcomes for one server.
#[derive(Default, Serialize)]
struct Tally {
    connected: u32,
    /// The attempts that began between SIGUSR1 and SIGUSR2.
    marked: u32,
    failed: u32,
    errors: BTreeMap<String, u32>,
    slowest_seconds: f64,
    /// From the last moment that is known to be before SIGUSR1, to the first failure.
    first_failure_seconds: Option<f64>,
    /// The host's uptime when the newest of the failed attempts began.
    last_failure_began: Option<f64>,
    #[serde(skip)]
    newest_failed: Option<Instant>,
}

impl Tally {
    fn add(&mut self, outcome: nix::Result<()>, began: Instant, before_mark: Instant) {
        self.slowest_seconds = self.slowest_seconds.max(began.elapsed().as_secs_f64());
        match outcome {
            Ok(()) => self.connected += 1,
            Err(errno) => {
                self.failed += 1;
                self.newest_failed = self.newest_failed.max(Some(began));
                *self.errors.entry(format!("{errno:?}")).or_default() += 1;
                self.first_failure_seconds.get_or_insert(before_mark.elapsed().as_secs_f64());
            }
        }
    }
}

struct Attempt {
    socket: OwnedFd,
    server: usize,
    began: Instant,
}

impl Connect {
    pub fn run(&self) -> Result<()> {
        let (mark, unmark, stop) = (flag_for(SIGUSR1)?, flag_for(SIGUSR2)?, flag_for(SIGTERM)?);
        let mut tallies = Vec::from_iter(self.to.iter().map(|_| Tally::default()));
        let mut attempts = Vec::<Attempt>::new();
        let (mut is_ready, mut before_mark) = (false, Instant::now());
        for turn in 0.. {
            let (server, began) = (turn % self.to.len(), Instant::now());
            let has_mark = mark.load(Ordering::Relaxed);
            if !has_mark {
                before_mark = began;
            }
            if stop.load(Ordering::Relaxed) {
                if attempts.is_empty() {
                    break;
                }
            } else if attempts.iter().filter(|it| it.server == server).count() < MOST_OPEN {
                tallies[server].marked += u32::from(has_mark && !unmark.load(Ordering::Relaxed));
                let socket = open()?;
                match connect(socket.as_raw_fd(), &SockaddrIn::from(self.to[server])) {
                    Err(Errno::EINPROGRESS) => attempts.push(Attempt { socket, server, began }),
                    outcome => tallies[server].add(outcome, began, before_mark),
                }
            }
            if turn % CHECK_EVERY == 0 {
                collect(&mut attempts, &mut tallies, before_mark)?;
            }
            if !is_ready && tallies.iter().all(|it| it.connected > 0) {
                is_ready = true;
                eprintln!("ready");
            }
            let worked = began.elapsed();
            let rest = (REST * worked).min(LONGEST_REST);
            thread::sleep(Duration::from_millis(self.gap_ms).saturating_sub(worked).max(rest));
        }
        // The uptime is read first, so that a pause makes the result earlier and never later.
        let uptime = fs::read_to_string("/proc/uptime")?;
        let uptime: f64 = uptime.split(' ').next().unwrap_or_default().parse()?;
        for tally in &mut tallies {
            tally.last_failure_began =
                tally.newest_failed.map(|it| uptime - it.elapsed().as_secs_f64());
        }
        let by_server = BTreeMap::from_iter(self.to.iter().map(SocketAddrV4::ip).zip(tallies));
        println!("{}", serde_json::to_string(&by_server)?);
        Ok(())
    }
}

/// A socket that ends with a reset, and so leaves nothing behind on either host.
fn open() -> Result<OwnedFd> {
    let socket = socket(AddressFamily::Inet, SockType::Stream, SockFlag::SOCK_NONBLOCK, None)?;
    setsockopt(&socket, sockopt::Linger, &linger { l_onoff: 1, l_linger: 0 })?;
    Ok(socket)
}

/// Counts and closes the attempts that have ended.
fn collect(attempts: &mut Vec<Attempt>, tallies: &mut [Tally], before_mark: Instant) -> Result<()> {
    let mut waits = Vec::from_iter(
        attempts.iter().map(|it| PollFd::new(it.socket.as_fd(), PollFlags::POLLOUT)),
    );
    match poll(&mut waits, PollTimeout::ZERO) {
        Err(Errno::EINTR) => return Ok(()),
        result => result?,
    };
    let ended = Vec::from_iter(waits.iter().map(|it| it.any() == Some(true)));
    for (attempt, has_ended) in std::mem::take(attempts).into_iter().zip(ended) {
        if has_ended {
            let outcome = match getsockopt(&attempt.socket, sockopt::SocketError)? {
                0 => Ok(()),
                errno => Err(Errno::from_raw(errno)),
            };
            tallies[attempt.server].add(outcome, attempt.began, before_mark);
        } else {
            attempts.push(attempt);
        }
    }
    Ok(())
}

#[derive(clap::Args)]
pub struct Accept {
    port: u16,
}

impl Accept {
    pub fn run(&self) -> Result<()> {
        let listener = TcpListener::bind((Ipv4Addr::UNSPECIFIED, self.port))?;
        // All the attempts that have waited for a restart arrive together.
        listen(&listener, Backlog::MAXCONN)?;
        eprintln!("ready");
        loop {
            listener.accept()?;
        }
    }
}
