//! Traffic through a link, and what it costs.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rctun_lab::traffic::fresh_port;
use rctun_lab::{Daemon, Fabric, Host, Process, Report, Signal, eventually};

use crate::contender::Link;
use crate::report::Unit;
use crate::report::machine::Ticks;

/// What [`Link::stream`] gives: throughput, then the CPU time of the contender's processes, then
/// that of the whole machine, iperf3 included.
pub const STREAM: [Unit; 3] = [Unit::Gigabits, Unit::CpuPerGigabyte, Unit::CpuPerGigabyte];
/// What [`Link::round_trips`] gives: the median, then the 99th percentile.
pub const ROUND_TRIPS: [Unit; 2] = [Unit::Microseconds; 2];

impl<'a> Link<'a> {
    /// One iperf3 stream, as its receiver counts it.
    pub fn stream(&self) -> Result<[f64; 3]> {
        let (_server, _, client) = self.iperf3()?;
        let (own, all) = (self.own_cpu()?, self.machine_cpu()?);
        let report =
            self.near.run(&format!("{client} --json --time {}", self.conditions.seconds))?;
        let (own, all) = (self.own_cpu()? - own, self.machine_cpu()? - all);
        let report = Report::parse(&report)?;
        report
            .expect_words("/end/sender_tcp_congestion", &self.conditions.congestion.to_string())?;
        let gigabytes = figure(&report, "/end/sum_received/bytes")? / 1e9;
        let rate = figure(&report, "/end/sum_received/bits_per_second")? / 1e9;
        Ok([rate, own / gigabytes, all / gigabytes])
    }

    /// Gbit/s in eight streams of iperf 2, which gives each a thread. `options` are its client's.
    pub fn parallel_streams(&self, options: &str) -> Result<f64> {
        let (_server, port) = self.serve("iperf --server --port")?;
        let output = self.near.run(&format!(
            "iperf --client {} --port {port} --parallel 8 --time {} --reportstyle C {options}",
            self.address, self.conditions.seconds
        ))?;
        // Each line ends with bits per second. Some versions add the sum, as stream -1.
        let streams = output.lines().filter(|line| line.split(',').nth(5) != Some("-1"));
        let rates = streams.map(|line| line.rsplit(',').next()?.parse::<f64>().ok());
        let rates = rates.collect::<Option<Vec<_>>>().filter(|rates| rates.len() >= 8);
        Ok(rates.with_context(|| format!("iperf printed {output}"))?.iter().sum::<f64>() / 1e9)
    }

    /// Thousands of datagrams delivered each second from a flood. `sizes` are their payloads.
    pub fn datagrams(&self, sizes: &str) -> Result<f64> {
        let (receiver, port) = self.serve("probe udp-receive")?;
        let (address, seconds) = (self.address, self.conditions.seconds);
        self.near
            .run(&format!("probe udp-send {address}:{port} --sizes {sizes} --seconds {seconds}"))?;
        receiver.signal(Signal::SIGTERM)?;
        let tally = Report::parse(&receiver.finish()?)?;
        tally.expect("/corrupt", 0)?;
        Ok(figure(&tally, "/received")? / figure(&tally, "/seconds")? / 1e3)
    }

    /// The same, and then the contender's microseconds of CPU for each.
    pub fn datagrams_and_cpu(&self, sizes: &str) -> Result<[f64; 2]> {
        let before = self.own_cpu()?;
        let rate = self.datagrams(sizes)?;
        Ok([rate, (self.own_cpu()? - before) * 1e3 / (rate * f64::from(self.conditions.seconds))])
    }

    /// Of 64-byte datagrams, one at a time.
    pub fn round_trips(&self) -> Result<[f64; 2]> {
        self.ping_pong("")
    }

    /// The same beside a bulk flow. They go by TCP, so that one that is lost counts as late.
    pub fn round_trips_under_load(&self) -> Result<[f64; 2]> {
        let bulk = self.flows(&[self.near], 1)?;
        let times = self.ping_pong("--tcp")?;
        bulk.check()?;
        Ok(times)
    }

    /// The percentage of one core that the contender takes for 1,000 pings a second.
    pub fn cpu_under_pings(&self) -> Result<f64> {
        let ping = format!(
            "ping -qn -i 0.001 -c {} {}",
            500 * u32::from(self.conditions.seconds),
            self.address
        );
        core_share(|| self.own_cpu(), || self.near.run(&ping).map(drop))
    }

    /// The percentage of one core that the near daemon takes with no traffic.
    pub fn idle_cpu(&self) -> Result<f64> {
        idle_cpu(&self.daemons[0], self.conditions.seconds)
    }

    /// The near daemon's resident MiB. Locked pages are among them; reserved huge ones are added.
    pub fn memory(&self) -> Result<f64> {
        let status = self.near.run(&format!("cat /proc/{}/status", self.daemons[0].pid()))?;
        Ok((number_after(&status, "VmRSS:")?
            + number_after(&status, "HugetlbPages:").unwrap_or(0.0))
            / 1024.0)
    }

    /// Gbit/s of plain RDMA SENDs between the hosts: the average that `ib_send_bw` reports.
    pub fn raw_rdma(&self) -> Result<f64> {
        let command = format!("ib_send_bw -R -e -s 65536 -t 16 -r 64 -p {}", fresh_port());
        let server = self.far.spawn(&command)?;
        // Nothing shows when it listens, and a client that comes too early fails at once.
        let client = format!("{command} {}", self.far.address(0));
        let output = eventually("ib_send_bw", || self.near.run(&client))?;
        server.finish()?;
        let row = output.lines().find(|line| line.trim_start().starts_with("65536"));
        let mebibytes = row.and_then(|row| row.split_whitespace().nth(3)?.parse::<f64>().ok());
        Ok(mebibytes.with_context(|| format!("ib_send_bw printed {output}"))? * 8.0 * 1_048_576.0
            / 1e9)
    }

    fn ping_pong(&self, options: &str) -> Result<[f64; 2]> {
        let common = format!("--ip {} {options} --port", self.address);
        let (_server, port) = self.serve(&format!("sockperf server {common}"))?;
        let output = self.near.run(&format!(
            "sockperf ping-pong {common} {port} --msg-size 64 --full-rtt --time {}",
            self.conditions.seconds
        ))?;
        Ok([
            number_after(&output, "percentile 50.000 =")?,
            number_after(&output, "percentile 99.000 =")?,
        ])
    }

    /// A server, its port, and the start of its client's command.
    pub fn iperf3(&self) -> Result<(Process<'a>, u16, String)> {
        let (server, port) = self.serve("iperf3 --server --one-off --port")?;
        let Self { enter_near, address, .. } = self;
        Ok((server, port, format!("{enter_near} iperf3 --client {address} --port {port}")))
    }

    /// Runs `command` with a port at the far end, and returns once that port is open.
    pub fn serve(&self, command: &str) -> Result<(Process<'a>, u16)> {
        let (enter, port) = (self.enter_far, fresh_port());
        let server = self.far.spawn(&format!("exec {enter} {command} {port}"))?;
        let listed = format!("[[ $({enter} ss -Hlntu sport = {port}) ]]");
        eventually(command, || self.far.run(&listed))?;
        Ok((server, port))
    }

    fn own_cpu(&self) -> Result<f64> {
        self.pids().map(|(host, pid)| process_cpu(host, pid)).sum()
    }

    fn machine_cpu(&self) -> Result<f64> {
        let share_a_kernel = self.near.plan().fabric == Fabric::Native;
        let machines = [self.near, self.far].into_iter().take(if share_a_kernel { 1 } else { 2 });
        machines.map(|host| Ticks::of(host)?.busy_seconds()).sum()
    }
}

/// The percentage of one core that a daemon takes in the next `seconds`.
pub fn idle_cpu(daemon: &Daemon, seconds: u8) -> Result<f64> {
    let rest = || {
        thread::sleep(Duration::from_secs(seconds.into()));
        Ok(())
    };
    core_share(|| process_cpu(daemon.host, daemon.pid()), rest)
}

/// The percentage of one core that `clock` counts during `work`.
fn core_share(clock: impl Fn() -> Result<f64>, work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let (start, before) = (Instant::now(), clock()?);
    work()?;
    let elapsed = start.elapsed().as_secs_f64();
    Ok((clock()? - before) / elapsed * 100.0)
}

/// The seconds that a process's threads have run, to the nanosecond. Ticks would miss idle work.
fn process_cpu(host: &Host, pid: i32) -> Result<f64> {
    let threads = host.run(&format!("cat /proc/{pid}/task/*/schedstat"))?;
    Ok(threads.lines().map(|line| number_after(line, "")).sum::<Result<f64>>()? / 1e9)
}

pub fn figure(report: &Report, path: &str) -> Result<f64> {
    report.at(path)?.as_f64().with_context(|| format!("{path} is not a number in {report}"))
}

pub fn number_after(text: &str, label: &str) -> Result<f64> {
    value_after(text, label)
}

pub fn value_after<T: std::str::FromStr>(text: &str, label: &str) -> Result<T> {
    let word = text.split_once(label).and_then(|(_, rest)| rest.split_whitespace().next());
    word.and_then(|word| word.parse().ok()).with_context(|| format!("no {label:?} in {text}"))
}
