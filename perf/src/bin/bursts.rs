//! Bursts through standing TCP connections. A client makes one whenever it is told to.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::Result;
use clap::Parser;
use nix::sys::socket::{getsockopt, sockopt};
use rctun_bench::report::median;
use serde_json::{Value, json};

/// The bytes of one burst, over all its flows.
const BURST: usize = 256 << 20;
/// The bytes of one call, as in iperf3.
const BLOCK: usize = 128 << 10;
const PING_GAP: Duration = Duration::from_millis(2);

#[derive(Parser)]
enum Command {
    /// Take and give what clients ask for, until killed
    Serve { port: u16 },
    /// Connect, warm up with one burst, and then make one for each order, until killed
    Client(Client),
}

#[derive(clap::Args)]
struct Client {
    to: SocketAddr,
    /// Flows to the server
    #[arg(long)]
    up: usize,
    /// Flows from it
    #[arg(long, default_value_t = 0)]
    down: usize,
    /// Time round trips on one more connection meanwhile
    #[arg(long)]
    ping: bool,
    /// A named pipe. Whatever is written to it is an order
    #[arg(long)]
    orders: PathBuf,
    /// A named pipe, which gets the JSON of each burst
    #[arg(long)]
    results: PathBuf,
}

fn main() -> ExitCode {
    rctun_lab::exit_code(match Command::parse() {
        Command::Serve { port } => serve(port),
        Command::Client(client) => client.run(),
    })
}

fn serve(port: u16) -> Result<()> {
    for stream in TcpListener::bind((Ipv4Addr::UNSPECIFIED, port))?.incoming() {
        let mut end = End::new(stream?)?;
        // The client sees any failure too, and reports it.
        thread::spawn(move || while end.answer().is_ok() {});
    }
    Ok(())
}

impl Client {
    fn run(&self) -> Result<()> {
        let connect = || End::new(TcpStream::connect(self.to)?);
        let mut flows =
            (0..self.up + self.down).map(|_| connect()).collect::<io::Result<Vec<_>>>()?;
        let mut pinger = self.ping.then(connect).transpose()?;
        self.burst(&mut flows, pinger.as_mut())?;
        eprintln!("ready");
        loop {
            fs::read(&self.orders)?;
            let result = self.burst(&mut flows, pinger.as_mut())?;
            fs::write(&self.results, result.to_string())?;
        }
    }

    fn burst(&self, flows: &mut [End], pinger: Option<&mut End>) -> Result<Value> {
        let congestion = getsockopt(&flows[0].stream, sockopt::TcpCongestion)?;
        let (each, start) = (BURST / flows.len(), Instant::now());
        thread::scope(|scope| {
            let running = Vec::from_iter(flows.iter_mut().enumerate().map(|(place, flow)| {
                let [up, down] = if place < self.up { [each, 1] } else { [0, each] };
                scope.spawn(move || flow.ask(up, down).map(|()| start.elapsed()))
            }));
            let mut pings = Vec::new();
            if let Some(pinger) = pinger {
                while pings.is_empty() || !running.iter().all(|flow| flow.is_finished()) {
                    thread::sleep(PING_GAP);
                    let sent = Instant::now();
                    pinger.ask(0, 1)?;
                    pings.push(sent.elapsed().as_secs_f64() * 1e3);
                }
            }
            let mut longest = Duration::ZERO;
            for flow in running {
                longest = longest.max(flow.join().expect("a flow does not panic")?);
            }
            Ok(json!({
                "bytes": BURST,
                "seconds": longest.as_secs_f64(),
                "ping_ms": (!pings.is_empty()).then(|| median(&pings)),
                "congestion": congestion.to_string_lossy(),
            }))
        })
    }
}

/// One end of a connection. A request is two counts: the bytes that follow it, and those of its answer.
struct End {
    stream: TcpStream,
    block: Vec<u8>,
}

impl End {
    fn new(stream: TcpStream) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        Ok(Self { stream, block: vec![1; BLOCK] })
    }

    fn ask(&mut self, up: usize, down: usize) -> io::Result<()> {
        self.stream.write_all([up, down].map(usize::to_ne_bytes).as_flattened())?;
        self.give(up)?;
        self.take(down)
    }

    fn answer(&mut self) -> io::Result<()> {
        let mut request = [[0; _]; 2];
        self.stream.read_exact(request.as_flattened_mut())?;
        let [up, down] = request.map(usize::from_ne_bytes);
        self.take(up)?;
        self.give(down)
    }

    fn give(&mut self, bytes: usize) -> io::Result<()> {
        blocks(bytes).try_for_each(|len| self.stream.write_all(&self.block[..len]))
    }

    fn take(&mut self, bytes: usize) -> io::Result<()> {
        blocks(bytes).try_for_each(|len| self.stream.read_exact(&mut self.block[..len]))
    }
}

fn blocks(bytes: usize) -> impl Iterator<Item = usize> {
    (0..bytes).step_by(BLOCK).map(move |done| BLOCK.min(bytes - done))
}
