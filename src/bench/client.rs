//! The side that asks for tests, and turns them into the rows of a report.

use std::io;
use std::net::{IpAddr, TcpStream};
use std::time::{Duration, Instant};

use super::cpu::Ticks;
use super::protocol::{
    self, Carrier, Exercise, Flow, Opening, Reply, Test, VERSION, read_message, write_message,
};
use super::rdma::RdmaLink;
use super::tcp::{self, TcpLink};
use super::wait::Deadline;
use super::{
    Error, Fabrics, Latency, Link, MAX_PINGS, Path, Result, Row, STALL_TIMEOUT, Target, Throughput,
};
use crate::config::FabricSettings;
use crate::host::route_to;

/// Latency needs less time to measure than throughput.
const MAX_PING_DURATION: Duration = Duration::from_secs(2);

pub struct Client {
    pub target: Target,
    pub port: u16,
    /// The duration of each throughput test.
    pub duration: Duration,
    pub streams: u8,
    pub fabrics: Fabrics,
    pub settings: FabricSettings,
    /// Whether raw RDMA is set up over TCP.
    pub over_tcp: bool,
}

impl Client {
    /// Checks that the server is there.
    pub fn greet(&self) -> Result<()> {
        self.open(&Opening::Hello { version: VERSION }).map(drop)
    }

    /// Measures one path, and calls `starting` before each of its three tests. The row keeps what was
    /// measured before any failure.
    pub fn measure(&mut self, path: Path, mut starting: impl FnMut(Exercise)) -> Row {
        let mut row = Row::new(path);
        let outcome = Exercise::ALL.into_iter().try_for_each(|exercise| {
            starting(exercise);
            match self.test(exercise, &mut row) {
                Err(error) if is_port_clash(&error) => self.test(exercise, &mut row),
                outcome => outcome,
            }
        });
        row.error = outcome.err().map(|error| error.to_string());
        row
    }

    fn test(&mut self, exercise: Exercise, row: &mut Row) -> Result<()> {
        let address = match row.path {
            Path::Tunnel => self.target.tunnel.clone().map_err(Error::Other)?,
            Path::Rdma | Path::Tcp => self.target.underlay,
        };
        row.address = Some(address);
        let (duration, streams) = match exercise {
            Exercise::RoundTrip => (self.duration.min(MAX_PING_DURATION), 1),
            Exercise::Send | Exercise::Receive => (self.duration, self.streams),
        };
        let carrier = match row.path {
            Path::Rdma if self.over_tcp => Carrier::RdmaSetUpOverTcp,
            Path::Rdma => Carrier::Rdma,
            Path::Tunnel | Path::Tcp => Carrier::Tcp { streams },
        };
        let test = Test { carrier, exercise, duration, tos: self.settings.tos };
        let (control, Reply::Ready { token }) = self.open(&Opening::Test(test))? else {
            return Err(unexpected_reply());
        };
        let result = if row.path == Path::Rdma {
            let server = self.target.at(address, protocol::rdma_port(self.port));
            let fabric = self.fabrics.configured(self.over_tcp, &self.settings);
            RdmaLink::connect(fabric, server, token).and_then(|mut link| {
                row.set_device(&link.device);
                link.start(&control)?;
                run_test(&mut link, &control, test, row)
            })
        } else {
            row.via = route_to(address).ok().flatten().map(|egress| egress.interface);
            let mut link = self.streams(address, streams, token)?;
            run_test(&mut link, &control, test, row)
        };
        // Prefer the server's reason, if it sent one, to the broken connection seen here.
        let briefly = || Deadline::within(Duration::from_millis(300));
        result.map_err(|error| match read_message(&control, briefly()) {
            Ok(Reply::Failed(reason)) => Error::Server(reason),
            _ => error,
        })
    }

    fn open(&self, opening: &Opening) -> Result<(TcpStream, Reply)> {
        let control = tcp::connect(self.target.at(self.target.underlay, self.port))?;
        write_message(&control, opening)?;
        let reply = reply(&control)?;
        Ok((control, reply))
    }

    fn streams(&self, address: IpAddr, count: u8, token: u64) -> Result<TcpLink> {
        let open = |_| {
            let stream = tcp::connect(self.target.at(address, self.port))?;
            write_message(&stream, &Opening::Stream { token }).map(|()| stream)
        };
        (0..count).map(open).collect::<Result<_>>().map(TcpLink)
    }
}

fn reply(control: &TcpStream) -> Result<Reply> {
    match read_message(control, Deadline::within(STALL_TIMEOUT))? {
        Reply::Failed(reason) => Err(Error::Server(reason)),
        reply => Ok(reply),
    }
}

/// rdma_cm picks a source port at random without checking TCP's ports, so siw may find it in use.
/// The text is compared because a fabric's events carry no error number.
fn is_port_clash(error: &Error) -> bool {
    let clash = io::Error::from_raw_os_error(libc::EADDRINUSE).to_string();
    matches!(error, Error::Other(reason) if reason.ends_with(&clash))
}

fn unexpected_reply() -> Error {
    Error::Other("the server answered out of turn".into())
}

fn run_test(link: &mut dyn Link, control: &TcpStream, test: Test, row: &mut Row) -> Result<()> {
    let done = || match reply(control)? {
        Reply::Done(flow) => Ok(flow),
        _ => Err(unexpected_reply()),
    };
    let Reply::Go = reply(control)? else { return Err(unexpected_reply()) };
    let start = Ticks::now();
    let throughput =
        |flow: Flow| Some(Throughput::new(flow, start.as_ref().and_then(Ticks::cores_since)));
    match test.exercise {
        Exercise::Send => {
            link.source(test.duration)?;
            row.send = throughput(done()?.ok_or_else(unexpected_reply)?);
        }
        Exercise::Receive => {
            let flow = link.sink(test.duration)?;
            // A server that died also ends its streams.
            done()?;
            row.receive = throughput(flow);
        }
        Exercise::RoundTrip => {
            let times = round_trips(link, test.duration)?;
            done()?;
            row.round_trip = Latency::new(times);
        }
    }
    Ok(())
}

fn round_trips(link: &mut dyn Link, duration: Duration) -> Result<Vec<Duration>> {
    // The first one also waits for the server to get ready.
    link.ping()?;
    let (start, mut times) = (Instant::now(), Vec::new());
    while times.is_empty() || start.elapsed() < duration && times.len() < MAX_PINGS {
        let sent = Instant::now();
        link.ping()?;
        times.push(sent.elapsed());
    }
    link.finish()?;
    Ok(times)
}
