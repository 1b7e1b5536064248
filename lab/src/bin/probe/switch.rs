//! How soon a change of the network lets datagrams through.

use std::io::Write;
use std::net::{Ipv6Addr, SocketAddr, UdpSocket};
use std::process::{Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

const GAP: Duration = Duration::from_micros(100);
/// An echo that takes longer than this is not coming.
const SILENCE: Duration = Duration::from_millis(50);
const LIMIT: Duration = Duration::from_secs(20);

#[derive(clap::Args)]
pub struct Switch {
    /// Where `udp-receive --echo` listens
    to: SocketAddr,
    /// The arguments of `ip` that open the way
    #[arg(long)]
    on: String,
    /// Those that close it
    #[arg(long)]
    off: String,
    /// The network namespace in which `ip` runs
    #[arg(long)]
    netns: String,
    #[arg(long, default_value_t = 1)]
    count: u32,
}

impl Switch {
    pub fn run(&self) -> Result<()> {
        let socket = UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0))?;
        socket.set_nonblocking(true)?;
        // One `ip` takes all commands, so that its start is not measured.
        let mut ip = Command::new("ip")
            .args(["-netns", &self.netns, "-batch", "-"])
            .stdin(Stdio::piped())
            .spawn()?;
        let mut commands = ip.stdin.take().context("no pipe")?;
        let mut milliseconds = Vec::new();
        for _ in 0..self.count {
            commands.write_all(format!("{}\n", self.off).as_bytes())?;
            self.wait_until(&socket, false, SILENCE)?;
            let start = Instant::now();
            commands.write_all(format!("{}\n", self.on).as_bytes())?;
            self.wait_until(&socket, true, GAP)?;
            milliseconds.push(start.elapsed().as_secs_f64() * 1e3);
        }
        drop(commands);
        ensure!(ip.wait()?.success(), "ip failed");
        println!("{}", serde_json::json!({ "milliseconds": milliseconds }));
        Ok(())
    }

    /// Sends a datagram after each `pause`, until echoes come or until they stop.
    fn wait_until(&self, socket: &UdpSocket, is_open: bool, pause: Duration) -> Result<()> {
        let start = Instant::now();
        loop {
            socket.send_to(&[0], self.to)?;
            thread::sleep(pause);
            let echoes = std::iter::from_fn(|| socket.recv(&mut [0]).ok()).count();
            if (echoes > 0) == is_open {
                return Ok(());
            }
            ensure!(start.elapsed() < LIMIT, "the change had no effect");
        }
    }
}
