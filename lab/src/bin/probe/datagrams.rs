//! Numbered UDP datagrams. Each says what it should hold, so any receiver can check it.

use std::io::ErrorKind;
use std::net::{IpAddr, Ipv6Addr, SocketAddr, UdpSocket};
use std::os::fd::AsFd;
use std::sync::atomic::Ordering;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::socket::{setsockopt, sockopt};
use serde::Serialize;
use signal_hook::consts::{SIGTERM, SIGUSR1};

use crate::flag_for;

/// The datagram's number, its length and its flow.
const HEADER: usize = 7;
const LONGEST: usize = 1 << 16;
const ECN_CAPABLE: i32 = 2;
const ECHO_LIMIT_MS: u16 = 30_000;

/// The body of datagram n starts at offset n mod 251 of this.
static PATTERN: [u8; LONGEST + 251] = {
    let (mut pattern, mut state, mut index) = ([0; LONGEST + 251], 1u32, 0);
    while index < pattern.len() {
        state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        pattern[index] = state.to_be_bytes()[0];
        index += 1;
    }
    pattern
};

fn body(number: u32, length: usize) -> &'static [u8] {
    &PATTERN[number as usize % 251..][..length - HEADER]
}

fn bind(address: Option<IpAddr>, port: u16) -> Result<UdpSocket> {
    let socket = UdpSocket::bind((address.unwrap_or(Ipv6Addr::UNSPECIFIED.into()), port))?;
    setsockopt(&socket, sockopt::RcvBufForce, &(32 << 20))?;
    Ok(socket)
}

/// Datagrams take turns over the flows, and over the sizes.
#[derive(clap::Args)]
struct Flows {
    to: SocketAddr,
    /// Sockets to send from
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..))]
    flows: u8,
    /// Bytes of UDP payload
    #[arg(long, default_value = "64", value_delimiter = ',')]
    #[arg(value_parser = clap::value_parser!(u16).range(7..))]
    sizes: Vec<u16>,
    #[arg(long, default_value_t = u32::MAX)]
    count: u32,
    /// Send ECN-capable packets, which a long queue marks where it would drop others
    #[arg(long)]
    ecn: bool,
}

fn ask_for_marks(socket: &UdpSocket) -> Result<()> {
    setsockopt(socket, sockopt::Ipv4Tos, &ECN_CAPABLE)?;
    Ok(setsockopt(socket, sockopt::Ipv6TClass, &ECN_CAPABLE)?)
}

impl Flows {
    fn sockets(&self) -> Result<Vec<UdpSocket>> {
        let open = |_| {
            let socket = bind(None, 0)?;
            socket.set_broadcast(true)?;
            if self.ecn {
                ask_for_marks(&socket)?;
            }
            Ok(socket)
        };
        (0..self.flows).map(open).collect()
    }

    fn append(&self, number: u32, flow: usize, buffer: &mut Vec<u8>) {
        let length = self.sizes[number as usize % self.sizes.len()];
        buffer.extend_from_slice(&number.to_le_bytes());
        buffer.extend_from_slice(&length.to_le_bytes());
        buffer.push(flow.to_le_bytes()[0]);
        buffer.extend_from_slice(body(number, length.into()));
    }
}

#[derive(Default, Serialize)]
struct Tally {
    received: u32,
    bytes: usize,
    /// Those that came after a later one of their flow, or twice.
    reordered: u32,
    /// Those with the wrong length or contents.
    corrupt: u32,
    /// From the first to the last.
    seconds: f64,
    #[serde(skip)]
    first: Option<Instant>,
    #[serde(skip)]
    latest: Vec<Option<u32>>,
}

impl Tally {
    fn add(&mut self, datagram: &[u8]) {
        self.received += 1;
        self.bytes += datagram.len();
        self.seconds = self.first.get_or_insert_with(Instant::now).elapsed().as_secs_f64();
        let Some((&[a, b, c, d, low, high, flow], rest)) = datagram.split_first_chunk() else {
            self.corrupt += 1;
            return;
        };
        let (number, length) = (u32::from_le_bytes([a, b, c, d]), u16::from_le_bytes([low, high]));
        if datagram.len() != usize::from(length) || rest != body(number, datagram.len()) {
            self.corrupt += 1;
            return;
        }
        self.latest.resize(256, None);
        let latest = &mut self.latest[usize::from(flow)];
        self.reordered += u32::from(Some(number) <= *latest);
        *latest = Some(number).max(*latest);
    }

    fn print(&self) -> Result<()> {
        println!("{}", serde_json::to_string(self)?);
        Ok(())
    }
}

#[derive(clap::Args)]
pub struct Send {
    #[command(flatten)]
    flows: Flows,
    /// Stop after this long, even if --count is not reached
    #[arg(long, default_value_t = 60.0)]
    seconds: f64,
    /// Hand the kernel this many datagrams at once, to be cut at the first of --sizes
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
    segments: Option<u32>,
    /// Pause after each send
    #[arg(long, default_value_t = 0)]
    gap_us: u64,
}

impl Send {
    pub fn run(&self) -> Result<()> {
        let sockets = self.flows.sockets()?;
        for socket in sockets.iter().filter(|_| self.segments.is_some()) {
            setsockopt(socket, sockopt::UdpGsoSegment, &self.flows.sizes[0].into())?;
        }
        let stop = flag_for(SIGTERM)?;
        let end = Instant::now() + Duration::try_from_secs_f64(self.seconds)?;
        let (mut sent, mut buffer) = (0, Vec::new());
        for (flow, socket) in sockets.iter().enumerate().cycle() {
            let batch = self.segments.unwrap_or(1).min(self.flows.count - sent);
            if batch == 0 || Instant::now() > end || stop.load(Ordering::Relaxed) {
                break;
            }
            buffer.clear();
            (sent..sent + batch).for_each(|number| self.flows.append(number, flow, &mut buffer));
            socket.send_to(&buffer, self.flows.to)?;
            sent += batch;
            thread::sleep(Duration::from_micros(self.gap_us));
        }
        println!("{}", serde_json::json!({"sent": sent}));
        Ok(())
    }
}

#[derive(clap::Args)]
pub struct Exchange {
    #[command(flatten)]
    flows: Flows,
    /// The most datagrams under way
    #[arg(long, default_value_t = 1)]
    window: u32,
    /// Before each datagram, pause for a random time up to this; short pauses are the likeliest
    #[arg(long, default_value_t = 0)]
    gap_us: u64,
}

impl Exchange {
    pub fn run(&self) -> Result<()> {
        let sockets = self.flows.sockets()?;
        let mut waits: Vec<_> =
            sockets.iter().map(|socket| PollFd::new(socket.as_fd(), PollFlags::POLLIN)).collect();
        let (mut sent, mut tally) = (0, Tally::default());
        let (mut outgoing, mut incoming) = (Vec::new(), vec![0; LONGEST]);
        while tally.received < self.flows.count {
            while sent < self.flows.count.min(tally.received + self.window) {
                let gap = fastrand::u64(..=self.gap_us) >> fastrand::u8(..10);
                thread::sleep(Duration::from_micros(gap));
                let flow = sent as usize % sockets.len();
                outgoing.clear();
                self.flows.append(sent, flow, &mut outgoing);
                sockets[flow].send_to(&outgoing, self.flows.to)?;
                sent += 1;
            }
            let ready = poll(&mut waits, ECHO_LIMIT_MS)?;
            ensure!(ready > 0, "only {} of {sent} datagrams came back", tally.received);
            for (socket, _) in sockets.iter().zip(&waits).filter(|(_, w)| w.any() == Some(true)) {
                let length = socket.recv(&mut incoming)?;
                tally.add(&incoming[..length]);
            }
        }
        tally.print()
    }
}

#[derive(clap::Args)]
pub struct Receive {
    port: u16,
    #[arg(long, default_value_t = u32::MAX)]
    count: u32,
    /// Send each datagram back
    #[arg(long)]
    echo: bool,
    /// Take only the datagrams to this multicast group, which the host must have joined
    #[arg(long)]
    group: Option<IpAddr>,
}

impl Receive {
    pub fn run(&self) -> Result<()> {
        let (stop, is_asked) = (flag_for(SIGTERM)?, flag_for(SIGUSR1)?);
        let socket = bind(self.group, self.port)?;
        if self.echo {
            // Or a slow host would drop the echoes that wait in its queue.
            ask_for_marks(&socket)?;
        }
        // For a signal that comes just before the call, and so does not interrupt it.
        socket.set_read_timeout(Some(Duration::from_secs(1)))?;
        eprintln!("ready");
        let (mut tally, mut buffer) = (Tally::default(), vec![0; LONGEST]);
        while tally.received < self.count && !stop.load(Ordering::Relaxed) {
            if is_asked.swap(false, Ordering::Relaxed) {
                tally.print()?;
            }
            let (length, from) = match socket.recv_from(&mut buffer) {
                Err(e) if matches!(e.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
                    continue;
                }
                received => received?,
            };
            tally.add(&buffer[..length]);
            if self.echo {
                socket.send_to(&buffer[..length], from)?;
            }
        }
        tally.print()
    }
}
