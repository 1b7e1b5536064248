//! `rctun bench`.

use std::fmt::Write;
use std::net::{IpAddr, UdpSocket};
use std::thread;
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};
use ipnet::IpNet;

use super::text::{self, DIM, WARN, count, plain};
use super::{Exit, Failure, Outcome, wait};
use crate::bench::{
    self, CipherCost, Client, DEFAULT_PORT, Exercise, Fabrics, MAX_DURATION, MAX_STREAMS, Path,
    Report, Row, Server, Target, Throughput,
};
use crate::config::{FabricSettings, PortName};
use crate::daemon::socket;
use crate::daemon::status::{Peer, PeerState, Status};
use crate::fabric::verbs::{TcpSetup, Verbs};
use crate::host::cpu;
use crate::link::seal::Cipher;
use crate::link::timers::WAKE;

/// Compare raw RDMA, the tunnel and plain TCP between two hosts
///
/// Run `rctun bench --server` on one host, and `rctun bench HOST` on the other. Each path is
/// measured in both directions and for its round trip, in under half a minute in all. The server
/// answers anyone who can reach it, until it is stopped.
#[derive(clap::Args)]
pub struct Args {
    /// The server: a peer's name, or its address on the RDMA network or in the tunnel
    #[arg(required_unless_present = "server")]
    host: Option<String>,
    /// Wait for clients, until interrupted
    #[arg(long, conflicts_with_all = ["host", "tunnel", "only", "seconds", "streams", "json", "tos", "setup"])]
    server: bool,
    /// Serve on this address, and not on all; give it once for each
    #[arg(long, value_name = "ADDRESS", conflicts_with = "host")]
    listen: Vec<IpAddr>,
    /// The server's TCP port; raw RDMA uses the next one
    #[arg(long, default_value_t = DEFAULT_PORT)]
    port: u16,
    /// The server's tunnel address, if the daemon on this host does not know it
    #[arg(long, value_name = "ADDRESS")]
    tunnel: Option<IpAddr>,
    /// Measure only these paths, and fail if any of them does
    #[arg(long, value_name = "PATH", value_delimiter = ',')]
    only: Vec<Path>,
    /// How long to send in each direction
    #[arg(long, default_value = "3", value_parser = seconds)]
    seconds: Duration,
    /// Parallel TCP streams
    #[arg(long, value_name = "COUNT", default_value_t = 4)]
    #[arg(value_parser = clap::value_parser!(u8).range(1..=i64::from(MAX_STREAMS)))]
    streams: u8,
    /// The traffic class of raw RDMA [default: the daemon's]
    #[arg(long, value_name = "BYTE")]
    tos: Option<u8>,
    /// How raw RDMA is connected; with tcp only the handshake uses TCP [default: as the daemon connects to that peer, or rdma-cm]
    #[arg(long, value_parser = ["rdma-cm", "tcp"])]
    setup: Option<String>,
    /// This host's RDMA port for a set-up over TCP [default: the daemon's first, or an active one]
    #[arg(long, value_name = "DEVICE[:PORT]")]
    device: Option<PortName>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

fn seconds(text: &str) -> Result<Duration, String> {
    let fits = |duration: &Duration| !duration.is_zero() && *duration <= MAX_DURATION;
    wait::seconds(text).ok().filter(fits).ok_or_else(|| {
        format!("expected a number of seconds above 0 and up to {}", MAX_DURATION.as_secs())
    })
}

impl From<bench::Error> for Failure {
    fn from(error: bench::Error) -> Self {
        Self::new(Exit::Unavailable, plain(&error.to_string()))
    }
}

pub fn run(args: &Args) -> Outcome {
    let rdma_cm = Box::new(Verbs::new().map_err(bench::Error::from)?);
    let fabrics =
        Fabrics { rdma_cm, tcp_setup: Box::new(TcpSetup::new().map_err(bench::Error::from)?) };
    let status = |name: &String| socket::status(name).inspect_err(|e| log::warn!("{e}")).ok();
    let daemons = || Vec::from_iter(socket::interfaces().iter().filter_map(status));
    let Some(host) = &args.host else { return serve(args, fabrics, &daemons()) };
    connect_member(host, daemons);
    measure(args, host, fabrics, &daemons())
}

/// The way to a member is known only while it is connected, so an idle one is sent an empty datagram.
/// If that fails, the measurement says that it is not up.
fn connect_member(host: &str, daemons: impl Fn() -> Vec<Status>) {
    const DISCARD_PORT: u16 = 9;
    let is_host = |peer: &Peer| {
        peer.name == host
            || peer.endpoints.iter().any(|it| it == host)
            || host.parse::<IpAddr>().is_ok_and(|it| peer.allowed_ips.contains(&it.into()))
    };
    let is_unconnected =
        |peer: &Peer| matches!(peer.state, PeerState::Idle | PeerState::Connecting);
    let deadline = Instant::now() + WAKE;
    while Instant::now() < deadline {
        let mut members = daemons().into_iter().flat_map(|it| it.peers).filter(|it| it.member);
        let member = members.find(|it| is_host(it) && is_unconnected(it));
        let Some(address) = member.and_then(|it| it.allowed_ips.first().map(IpNet::addr)) else {
            return;
        };
        let any = IpNet::new_assert(address, 0).network();
        let _ = UdpSocket::bind((any, 0)).and_then(|it| it.send_to(&[], (address, DISCARD_PORT)));
        thread::sleep(Duration::from_millis(50));
    }
}

/// A daemon's settings, so that raw RDMA takes the same way as its tunnel; and over those the flags.
fn settings(args: &Args, daemon: Option<&FabricSettings>) -> FabricSettings {
    let mut settings = daemon.cloned().unwrap_or_default();
    (settings.tos, settings.remote_write) = (args.tos.or(settings.tos), false);
    if let Some(device) = &args.device {
        settings.ports.devices = vec![device.clone()];
    }
    settings
}

fn serve(args: &Args, fabrics: Fabrics, daemons: &[Status]) -> Outcome {
    let settings = settings(args, daemons.first().map(|daemon| &daemon.fabric));
    let mut server = Server::bind(&args.listen, args.port, fabrics, settings)?;
    let port = server.port()?;
    let flag = if port == DEFAULT_PORT { String::new() } else { format!(" --port {port}") };
    text::print(&format!(
        "Listening on port {port}. On the other host, run: rctun bench{flag} THIS-HOST\n\
         Stop with Ctrl-C.\n"
    ))?;
    loop {
        server.serve(Duration::MAX)?;
    }
}

fn measure(args: &Args, host: &str, fabrics: Fabrics, daemons: &[Status]) -> Outcome {
    let mut target = Target::find(host, daemons)?;
    target.tunnel = args.tunnel.map_or(target.tunnel, Ok);
    let (server, duration, streams) = (target.underlay, args.seconds, args.streams);
    let to_server = daemons.iter().find_map(|daemon| {
        let mut connections = daemon.peers.iter().flat_map(|peer| &peer.connections);
        Some((daemon, connections.find(|it| it.remote.ip() == server)?))
    });
    let settings = settings(args, to_server.map(|(daemon, _)| &daemon.fabric));
    let setup = args.setup.as_ref().or(to_server.and_then(|(_, it)| it.setup.as_ref()));
    let over_tcp = setup.is_some_and(|it| it == "tcp");
    let mut client =
        Client { target, port: args.port, duration, streams, fabrics, settings, over_tcp };
    client.greet()?;

    let mut paths = Path::ALL.to_vec();
    paths.retain(|path| args.only.is_empty() || args.only.contains(path));
    let bar = progress_bar(paths.len() * Exercise::ALL.len());
    let row = |(index, path): (usize, Path)| {
        let mut step = index * Exercise::ALL.len();
        client.measure(path, |exercise| {
            bar.set_position(step as u64);
            let activity = match exercise {
                Exercise::Send => "sending",
                Exercise::Receive => "receiving",
                Exercise::RoundTrip => "round trips",
            };
            bar.set_message(format!("{}: {activity}", name(path)));
            step += 1;
        })
    };
    let has_tunnel = paths.contains(&Path::Tunnel);
    let paths = paths.into_iter().enumerate().map(row).collect();
    let encryption = has_tunnel.then(|| cipher_cost(daemons, server));
    bar.finish_and_clear();

    let report = Report { server, seconds: duration.as_secs_f64(), streams, paths, encryption };
    text::print(&if args.json { text::json(&report)? } else { render(&report) })?;
    let failed = report.paths.iter().filter(|row| row.error.is_some()).count();
    if failed == report.paths.len() || failed > 0 && !args.only.is_empty() {
        let message = format!("{} could not be measured", count(failed, "path"));
        return Err(Failure::new(Exit::Unavailable, message));
    }
    Ok(())
}

/// For the cipher that the tunnel to `server` has, or else the one that this host would choose.
fn cipher_cost(daemons: &[Status], server: IpAddr) -> CipherCost {
    let mut connections =
        daemons.iter().flat_map(|it| &it.peers).flat_map(|peer| &peer.connections);
    let in_use = connections.find(|it| it.remote.ip() == server).and_then(|it| it.cipher.as_ref());
    let in_use = in_use.and_then(|name| Cipher::ALL.into_iter().find(|it| it.name() == name));
    let own = Cipher::fastest(Cipher::offer(cpu::has_aes()));
    CipherCost::measure(in_use.unwrap_or(own), in_use.is_some())
}

/// The bar is drawn on standard error, and only if that is a terminal.
fn progress_bar(steps: usize) -> ProgressBar {
    let style = ProgressStyle::with_template("{spinner} [{bar:27}] {msg}");
    let style = style.expect("the template is valid").progress_chars("=> ");
    let bar = ProgressBar::new(steps as u64).with_style(style);
    if !bar.is_hidden() {
        bar.enable_steady_tick(Duration::from_millis(250));
    }
    bar
}

fn name(path: Path) -> &'static str {
    match path {
        Path::Rdma => "raw RDMA",
        Path::Tunnel => "tunnel",
        Path::Tcp => "plain TCP",
    }
}

fn render(report: &Report) -> String {
    let heading = ["path", "via", "send", "cores", "receive", "cores", "round trip", "99%"];
    let mut out = text::table(heading, report.paths.iter().map(cells), 2) + "\n";
    for row in &report.paths {
        if let Some(error) = &row.error {
            let _ = writeln!(out, "{WARN}{}:{WARN:#} {}", name(row.path), plain(error));
        }
    }
    out.extend(comparisons(report));
    out.extend(encryption(report));
    if report.paths.iter().any(|row| row.software_device) {
        out += "This RDMA device is software, so the figures say nothing about a card.\n";
    }
    let Report { server, seconds, .. } = report;
    let streams = count(report.streams, "TCP stream");
    let legend = format!("To {server}, {seconds} s each way, {streams}. Cores: busy on this host.");
    let _ = writeln!(out, "{DIM}{legend}{DIM:#}");
    out
}

fn encryption(report: &Report) -> Option<String> {
    let cost = report.encryption.as_ref()?;
    let (seals, opens) = (cost.seal_bits_per_second, cost.open_bits_per_second);
    let (state, takes) = if cost.in_use { ("on", "takes") } else { ("off", "would take") };
    let mut text = format!(
        "Encryption is {state}. With {}, one core here encrypts {} and decrypts {}.\n",
        cost.cipher,
        text::rate(seals, "bit/s"),
        text::rate(opens, "bit/s")
    );
    let tunnel = report.paths.iter().find(|row| row.path == Path::Tunnel)?;
    if let Some((sent, received)) = tunnel.send.zip(tunnel.receive) {
        let (sending, receiving) = (sent.bits_per_second / seals, received.bits_per_second / opens);
        let _ = writeln!(
            text,
            "At the tunnel's rates that {takes} {sending:.2} cores to send and {receiving:.2} to receive."
        );
    }
    Some(text)
}

fn cells(row: &Row) -> [String; 8] {
    let rate = |flow: Option<Throughput>| Some(text::rate(flow?.bits_per_second, "bit/s"));
    let cores = |flow: Option<Throughput>| Some(format!("{:.1}", flow?.client_cores?));
    let time = |micros: f64| match micros {
        ..99.95 => format!("{micros:.1} µs"),
        ..999.5 => format!("{micros:.0} µs"),
        _ => format!("{:.2} ms", micros / 1000.0),
    };
    [
        Some(name(row.path).into()),
        row.via.as_deref().map(plain),
        rate(row.send),
        cores(row.send),
        rate(row.receive),
        cores(row.receive),
        row.round_trip.map(|latency| time(latency.median_micros)),
        row.round_trip.map(|latency| time(latency.p99_micros)),
    ]
    .map(|cell| cell.unwrap_or_else(|| "-".into()))
}

/// The tunnel against each other path, with both directions taken together.
fn comparisons(report: &Report) -> impl Iterator<Item = String> {
    let figures = |path| {
        let row = report.paths.iter().find(|row| row.path == path)?;
        let rate = row.send?.bits_per_second + row.receive?.bits_per_second;
        Some((rate, row.round_trip?.median_micros)).filter(|_| rate > 0.0)
    };
    [Path::Tcp, Path::Rdma].into_iter().filter_map(move |other| {
        let ((rate, time), (other_rate, other_time)) = (figures(Path::Tunnel)?, figures(other)?);
        Some(format!(
            "Against {}, the tunnel has {:.2}x the throughput and {:.2}x the round trip.\n",
            name(other),
            rate / other_rate,
            time / other_time
        ))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::Latency;

    fn row(path: Path, via: &str, bits_per_second: f64, median_micros: f64) -> Row {
        let flow = Throughput { bits_per_second, bytes: 1, seconds: 1.0, client_cores: Some(1.26) };
        let round_trip = Some(Latency { median_micros, p99_micros: 2500.0, count: 1 });
        let via = Some(via.into());
        Row { via, send: Some(flow), receive: Some(flow), round_trip, ..Row::new(path) }
    }

    #[test]
    fn the_table_lines_up_and_compares_what_was_measured() {
        let failed = Row { error: Some("no\ndevice".into()), ..Row::new(Path::Rdma) };
        let paths =
            vec![failed, row(Path::Tunnel, "rct0", 5e8, 150.0), row(Path::Tcp, "ib0", 2e9, 30.0)];
        let report = Report {
            server: [192, 0, 2, 2].into(),
            seconds: 3.0,
            streams: 4,
            paths,
            encryption: None,
        };
        let expected = "\
path       via          send  cores      receive  cores  round trip      99%
raw RDMA   -               -      -            -      -           -        -
tunnel     rct0   500 Mbit/s    1.3   500 Mbit/s    1.3      150 µs  2.50 ms
plain TCP  ib0   2.00 Gbit/s    1.3  2.00 Gbit/s    1.3     30.0 µs  2.50 ms

raw RDMA: no\\ndevice
Against plain TCP, the tunnel has 0.25x the throughput and 5.00x the round trip.
To 192.0.2.2, 3 s each way, 4 TCP streams. Cores: busy on this host.
";
        assert_eq!(anstream::adapter::strip_str(&render(&report)).to_string(), expected);
    }
}
