//! Checked traffic between two hosts. `probe` must be among the plan's files.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::atomic::{AtomicU16, Ordering};

use anyhow::{Context, Result, ensure};

use crate::{Host, Output, Process, Report, Signal, eventually};

/// The EtherType that is set aside for experiments.
pub const EXPERIMENT: [u8; 2] = [0x88, 0xb5];

/// A port that nothing else in this process has been given lately.
pub fn fresh_port() -> u16 {
    static NEXT: AtomicU16 = AtomicU16::new(0);
    10_000 + NEXT.fetch_add(1, Ordering::Relaxed) % 20_000
}

/// Starts a script, and returns once it has printed `ready` to standard error, as `probe` does.
pub fn listen<'a>(host: &'a Host, script: &str) -> Result<Process<'a>> {
    let is_ready = |output: &Output| output.stderr.lines().any(|line| line == "ready");
    let process = host.spawn(script)?;
    let output = eventually(script, || {
        let output = process.peek()?;
        ensure!(output.code.is_some() || is_ready(&output), "{output}");
        Ok(output)
    })?;
    ensure!(is_ready(&output), "`{script}` on {}: {output}", host.name());
    Ok(process)
}

/// One ping, with more `options` if need be, whose answer must come back intact.
pub fn ping(from: &Host, to: impl Into<IpAddr>, options: &str) -> Result<()> {
    let output = from.run(&format!("ping -n -c 1 -W 20 {options} {}", to.into()))?;
    ensure!(!output.contains("wrong data") && !output.contains("BAD"), "{output}");
    Ok(())
}

/// Pings until there is an answer, however long the queue that it waited in.
pub fn reach(from: &Host, to: impl Into<IpAddr>) -> Result<()> {
    let to = to.into();
    eventually(&format!("{} to reach {to}", from.name()), || ping(from, to, "-w 20 -i 0.3"))
}

/// A TCP transfer of random bytes.
pub struct Transfer<'a> {
    from: &'a Host,
    to: &'a Host,
    /// What goes before each command on either host.
    wrapper: &'a str,
    sender: Process<'a>,
    receiver: Process<'a>,
    port: u16,
}

impl<'a> Transfer<'a> {
    /// Sends from `from` to `address`, which is on `to`, and checks what arrives.
    pub fn run(from: &Host, to: &Host, address: impl Into<IpAddr>, mebibytes: u32) -> Result<()> {
        let options = format!("--mebibytes {mebibytes}");
        Transfer::start("", from, to, address.into(), fresh_port(), &options)?.check()
    }

    /// Starts a transfer that trickles on until [`Transfer::finish`].
    pub fn endless(from: &'a Host, to: &'a Host, address: impl Into<IpAddr>) -> Result<Self> {
        Self::endless_under("", from, to, address)
    }

    /// The same, with both ends run by a `wrapper` such as `ip netns exec blue`.
    pub fn endless_under(
        wrapper: &'a str,
        from: &'a Host,
        to: &'a Host,
        address: impl Into<IpAddr>,
    ) -> Result<Self> {
        let port = fresh_port();
        let options = format!("--mebibytes 1 --until end-{port}");
        let transfer = Self::start(wrapper, from, to, address.into(), port, &options)?;
        eventually("the transfer to begin", || transfer.bytes_received())?;
        Ok(transfer)
    }

    /// Fails until the first byte has come, and once the connection has ended.
    pub fn bytes_received(&self) -> Result<u64> {
        let socket = format!("{} ss -Hti sport = {}", self.wrapper, self.port);
        self.to.read(&format!("{socket} | grep -oP 'bytes_received:\\K\\d+'"))
    }

    /// Sends a last mebibyte, and checks all that arrived.
    pub fn finish(self) -> Result<()> {
        self.from.put(&format!("end-{}", self.port), "")?;
        self.check()
    }

    fn start(
        wrapper: &'a str,
        from: &'a Host,
        to: &'a Host,
        address: IpAddr,
        port: u16,
        options: &str,
    ) -> Result<Self> {
        let receiver = listen(to, &format!("{wrapper} probe tcp-receive {port}"))?;
        let address = SocketAddr::new(address, port);
        let sender = from.spawn(&format!("{wrapper} probe tcp-send {address} {options}"))?;
        Ok(Self { from, to, wrapper, sender, receiver, port })
    }

    fn check(&self) -> Result<()> {
        let (sent, received) = (self.sender.finish()?, self.receiver.finish()?);
        ensure!(sent == received, "sent {sent}, but received {received}");
        Report::parse(&received)?.expect_at_least("/bytes", 1 << 20)
    }
}

/// Many busy TCP flows.
pub struct Crowd<'a> {
    from: &'a Host,
    port: u16,
    _sender: Process<'a>,
    receiver: Process<'a>,
}

/// How a [`Crowd`] fared, from its start.
#[derive(Debug)]
pub struct CrowdOutcome {
    pub gigabits: f64,
    /// Of the bytes that the flows sent.
    pub percent_retransmitted: f64,
    /// The flows that at some time brought nothing for 3 s.
    pub silent: u64,
}

impl<'a> Crowd<'a> {
    /// Returns once all are connected to `address`, which is on `to`.
    pub fn start(
        from: &'a Host,
        to: &'a Host,
        address: Ipv4Addr,
        flows: u16,
        congestion: &str,
    ) -> Result<Self> {
        let (port, probe) = (fresh_port(), format!("ulimit -n {}; exec probe", flows + 64));
        let receiver = listen(to, &format!("{probe} crowd-receive {port} --flows {flows}"))?;
        let options = format!("{address}:{port} --flows {flows} --congestion {congestion}");
        let _sender = listen(from, &format!("{probe} crowd-send {options}"))?;
        Ok(Self { from, port, _sender, receiver })
    }

    pub fn finish(self) -> Result<CrowdOutcome> {
        let percent_retransmitted = self.from.read(&format!(
            "ss -Htin dport = {} | awk -v RS=' ' -F: '{{ sum[$1] += $2 }}
                END {{ print 100 * sum[\"bytes_retrans\"] / sum[\"bytes_sent\"] }}'",
            self.port
        ))?;
        self.receiver.signal(Signal::SIGTERM)?;
        let report = Report::parse(&self.receiver.finish()?)?;
        let seconds = report.at("/seconds")?.as_f64().context("no time")?;
        let gigabits = report.count("/bytes")? as f64 * 8.0 / seconds / 1e9;
        Ok(CrowdOutcome { gigabits, percent_retransmitted, silent: report.count("/silent")? })
    }
}

/// Sends `count` datagrams to `address` on `to` and back. All must arrive intact and in order.
/// `options` are those of `probe udp-exchange`.
pub fn exchange(
    from: &Host,
    to: &Host,
    address: impl Into<IpAddr>,
    count: u32,
    options: &str,
) -> Result<()> {
    let sink = Sink::new(to, address, count, "--echo")?;
    let script = format!("probe udp-exchange {} --ecn --count {count} {options}", sink.address);
    check_datagrams(&from.run(&script)?, count)?;
    sink.check()
}

/// Waits for a known number of datagrams from `probe udp-send`.
pub struct Sink<'a> {
    pub address: SocketAddr,
    process: Process<'a>,
    count: u32,
}

impl<'a> Sink<'a> {
    pub fn start(host: &'a Host, address: impl Into<IpAddr>, count: u32) -> Result<Self> {
        Self::new(host, address, count, "")
    }

    fn new(host: &'a Host, address: impl Into<IpAddr>, count: u32, options: &str) -> Result<Self> {
        let (address, port) = (address.into(), fresh_port());
        let mut script = format!("probe udp-receive {port} --count {count} {options}");
        if address.is_multicast() {
            script += &format!(" --group {address}");
        }
        let process = listen(host, &script)?;
        Ok(Self { address: SocketAddr::new(address, port), process, count })
    }

    /// Sends all the datagrams at once, ECN-capable so that a slow host drops none for waiting.
    /// `options` are those of `probe udp-send`.
    pub fn fill(&self, from: &Host, options: &str) -> Result<()> {
        from.run(&format!("probe udp-send {} --ecn --count {} {options}", self.address, self.count))
            .map(drop)
    }

    /// All must arrive intact and in order.
    pub fn check(&self) -> Result<()> {
        check_datagrams(&self.process.finish()?, self.count)
    }
}

fn check_datagrams(json: &str, count: u32) -> Result<()> {
    let report = Report::parse(json)?;
    report.expect("/received", count)?;
    report.expect("/corrupt", 0)?;
    report.expect("/reordered", 0)
}
