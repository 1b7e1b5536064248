//! Traffic through a link, and what it costs.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rctun_lab::traffic::fresh_port;
use rctun_lab::{Daemon, Host, Process, Report, Signal, eventually};

use crate::contender::{Conditions, Link};

/// One iperf3 stream, as its receiver counts it.
pub struct Stream {
    /// In Gbit/s.
    pub rate: f64,
    pub gigabytes: f64,
}

impl<'a> Link<'a> {
    pub fn stream(&self) -> Result<Stream> {
        let (_server, _, client) = self.iperf3()?;
        let Conditions { seconds, congestion } = self.conditions;
        let report = Report::parse(&self.near.run(&format!("{client} --json --time {seconds}"))?)?;
        report.expect("/end/sender_tcp_congestion", congestion.kernel_name())?;
        Ok(Stream {
            rate: figure(&report, "/end/sum_received/bits_per_second")? / 1e9,
            gigabytes: figure(&report, "/end/sum_received/bytes")? / 1e9,
        })
    }

    /// Thousands of 64-byte datagrams delivered each second from a flood.
    pub fn datagrams(&self) -> Result<f64> {
        let (receiver, port) = self.serve("probe udp-receive")?;
        let (address, seconds) = (self.address, self.conditions.seconds);
        self.near.run(&format!("probe udp-send {address}:{port} --seconds {seconds}"))?;
        receiver.signal(Signal::SIGTERM)?;
        let tally = Report::parse(&receiver.finish()?)?;
        tally.expect("/corrupt", 0)?;
        Ok(figure(&tally, "/received")? / figure(&tally, "/seconds")? / 1e3)
    }

    /// The median of 64-byte datagrams that go one at a time, in microseconds.
    pub fn round_trip(&self) -> Result<f64> {
        let common = format!("--ip {} --port", self.address);
        let (_server, port) = self.serve(&format!("sockperf server {common}"))?;
        let output = self.near.run(&format!(
            "sockperf ping-pong {common} {port} --msg-size 64 --full-rtt --time {}",
            self.conditions.seconds
        ))?;
        number_after(&output, "percentile 50.000 =")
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

    /// Gbit/s of plain RDMA SENDs between the hosts: the average that `ib_send_bw` reports.
    pub fn raw_rdma(&self) -> Result<f64> {
        let command = format!("ib_send_bw -R -e -s 65536 -t 16 -r 64 -p {}", fresh_port());
        let output = self.client_and_server(&command, "")?;
        let row = output.lines().find(|line| line.trim_start().starts_with("65536"));
        let mebibytes = row.and_then(|row| row.split_whitespace().nth(3)?.parse::<f64>().ok());
        Ok(mebibytes.with_context(|| format!("ib_send_bw printed {output}"))? * 8.0 * 1_048_576.0
            / 1e9)
    }

    /// Gbit/s of a stream on rsockets, from the far host to the near one and back in turn.
    pub fn rsockets(&self) -> Result<f64> {
        let command = format!("rstream -T blocking -S 65536 -C 256 -I 2 -p {}", fresh_port());
        let output = self.client_and_server(&command, "-s")?;
        // Its rate has only two decimals, so this takes the microseconds of one transfer.
        let micros = output.split_whitespace().last().and_then(|word| word.parse::<f64>().ok());
        Ok(65_536.0 * 8.0 / micros.with_context(|| format!("rstream printed {output}"))? / 1e3)
    }

    /// Runs `command` at the far end, and with its address behind `option` at the near one.
    fn client_and_server(&self, command: &str, option: &str) -> Result<String> {
        let server = self.far.spawn(command)?;
        // Nothing shows when it listens, and a client that comes too early fails at once.
        let client = format!("{command} {option} {}", self.far.address(0));
        let output = eventually(command, || self.near.run(&client))?;
        server.finish().map(|_| output)
    }

    /// A server, its port, and the start of its client's command.
    pub fn iperf3(&self) -> Result<(Process<'a>, u16, String)> {
        let (server, port) = self.serve("iperf3 --server --one-off --port")?;
        Ok((server, port, format!("iperf3 --client {} --port {port}", self.address)))
    }

    /// Runs `command` with a port at the far end, and returns once that port is open.
    pub fn serve(&self, command: &str) -> Result<(Process<'a>, u16)> {
        let (enter, port) = (self.enter_far, fresh_port());
        let server = self.far.spawn(&format!("exec {enter} {command} {port}"))?;
        let listed = format!("[[ $({enter} ss -Hlntu sport = {port}) ]]");
        eventually(command, || self.far.run(&listed))?;
        Ok((server, port))
    }

    /// The seconds that the contender's processes have run.
    pub fn own_cpu(&self) -> Result<f64> {
        self.pids().map(|(host, pid)| process_cpu(host, pid)).sum()
    }

    /// The same for the near lanes and the far ones, on the `memory` fabric.
    pub fn lanes_cpu(&self) -> Result<[f64; 2]> {
        let (host, pid) = self.pids().next().context("no process")?;
        let cpu = |namespace| {
            threads_cpu(&host.run(&format!(
                "for thread in /proc/{pid}/task/*; do
                    if [[ $(<$thread/comm) == lane* && $thread/ns/net -ef /run/netns/{namespace} ]]
                    then cat $thread/schedstat; fi
                done"
            ))?)
        };
        Ok([cpu("near")?, cpu("far")?])
    }
}

/// The resident MiB of a daemon. Locked pages are among them.
pub fn memory(daemon: &Daemon) -> Result<f64> {
    Ok(daemon.memory_kib("VmRSS")? as f64 / 1024.0)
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
    threads_cpu(&host.run(&format!("cat /proc/{pid}/task/*/schedstat"))?)
}

fn threads_cpu(schedstats: &str) -> Result<f64> {
    ensure!(!schedstats.is_empty(), "no thread was found");
    Ok(schedstats.lines().map(|line| number_after(line, "")).sum::<Result<f64>>()? / 1e9)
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
