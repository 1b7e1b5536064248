//! Traffic that keeps a link busy, and what other traffic meets beside it.

use std::collections::BTreeMap;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rctun_lab::{Fabric, Host, PATIENCE, Process, eventually};

use crate::contender::Link;
use crate::meter::{number_after, value_after};
use crate::report::{Unit, median};

/// The units of [`Loaded::figures`].
pub const LOADED: [Unit; 3] = [Unit::Gigabits, Unit::Milliseconds, Unit::Percent];

/// A load, and the pings beside it.
pub struct Loaded {
    /// Gbit/s delivered from each sender.
    pub rates: Vec<f64>,
    pings: Pings,
}

impl Loaded {
    /// The total rate, the median ping, and the share of pings that was lost.
    pub fn figures(&self) -> [f64; 3] {
        [self.rates.iter().sum(), self.pings.median_ms, self.pings.percent_lost]
    }
}

#[derive(Debug, PartialEq)]
pub struct Pings {
    /// Of those that were answered.
    pub median_ms: f64,
    percent_lost: f64,
}

impl Pings {
    /// Of the first `count` in ping's `output`.
    fn parse(output: &str, count: u32) -> Result<Self> {
        let mut times = BTreeMap::new();
        for line in output.lines().filter(|line| line.contains(" time=")) {
            times.insert(value_after::<u32>(line, "icmp_seq=")?, number_after(line, " time=")?);
        }
        let times: Vec<_> = times.range(..=count).map(|(_, &time)| time).collect();
        ensure!(!times.is_empty(), "no ping was answered: {output}");
        let percent_lost = 100.0 * (1.0 - times.len() as f64 / f64::from(count));
        Ok(Self { median_ms: median(&times), percent_lost })
    }
}

/// Bulk TCP flows to the far end, which run until this is dropped.
pub struct Flows<'l, 'a> {
    link: &'l Link<'a>,
    /// For each sender: its port at the far end, the server there, and its client.
    senders: Vec<(u16, Process<'a>, Process<'a>)>,
}

impl<'a> Link<'a> {
    /// Starts `count` iperf3 flows from each of `hosts`, and returns once they are past their start.
    pub fn flows(&self, hosts: &[&'a Host], count: usize) -> Result<Flows<'_, 'a>> {
        let mut senders = Vec::new();
        for host in hosts {
            let (server, port, client) = self.iperf3()?;
            let options = format!("--parallel {count} --time 300 --interval 0");
            senders.push((port, server, host.spawn(&format!("exec {client} {options}"))?));
        }
        for (host, (port, ..)) in hosts.iter().zip(&senders) {
            let list = format!("ss -Htin state established dport = {port}");
            let sockets = eventually("the flows to begin", || {
                let sockets = host.run(&list)?;
                // iperf3 has one more connection, for control.
                ensure!(sockets.matches("cwnd:").count() > count, "only {sockets}");
                Ok(sockets)
            })?;
            self.conditions.congestion.check(&sockets)?;
        }
        thread::sleep(self.warm_up());
        Ok(Flows { link: self, senders })
    }

    pub fn pings(&self) -> Result<Pings> {
        let per_second = if self.in_guests() { 20 } else { 100 };
        let seconds = u32::from(self.conditions.seconds);
        let count = per_second * seconds;
        // With a deadline, ping goes on until it has `count` answers, so a late one is not lost.
        let ping = format!(
            "ping -n -c {count} -i {} -w {} {}",
            1.0 / f64::from(per_second),
            2 * seconds + 3,
            self.address
        );
        let output = self.near.try_run(&ping, 2 * PATIENCE)?;
        Pings::parse(&output.to_string(), count)
    }

    fn warm_up(&self) -> Duration {
        Duration::from_secs(if self.in_guests() { 2 } else { 1 })
    }

    fn in_guests(&self) -> bool {
        self.near.plan().fabric != Fabric::Native
    }
}

impl Flows<'_, '_> {
    /// Pings beside the flows, and takes their rates over the same time.
    pub fn pings(&self) -> Result<Loaded> {
        let (start, before) = self.delivered()?;
        let pings = self.link.pings()?;
        let (end, after) = self.delivered()?;
        self.check()?;
        let rate = |(after, before)| (after - before) * 8.0 / (end - start) / 1e9;
        Ok(Loaded { rates: after.iter().zip(&before).map(rate).collect(), pings })
    }

    /// Thousands of requests each second that redis answers beside the flows.
    pub fn requests(&self) -> Result<f64> {
        let Link { near, far, address, conditions, .. } = self.link;
        // Debian's redis-server is such a link too, but its package also starts a service.
        far.run("ln -sf \"$(command -v redis-check-rdb)\" redis-server")?;
        let (_server, port) =
            self.link.serve("./redis-server --protected-mode no --save '' --port")?;
        // redis-benchmark has no time limit of its own, so the server does the counting.
        near.run(&format!(
            "timeout {} redis-benchmark -h {address} -p {port} -t get -n 1000000000 -q || (($? == 124))",
            conditions.seconds
        ))?;
        let counts = far.run(&format!("redis-cli -p {port} info stats"))?;
        self.check()?;
        Ok(number_after(&counts, "keyspace_misses:")? / f64::from(conditions.seconds) / 1e3)
    }

    /// Fails if a flow has ended.
    fn check(&self) -> Result<()> {
        self.senders.iter().try_for_each(|(_, _, client)| still_runs(client))
    }

    /// The far end's clock in seconds, and the bytes that it has had from each sender.
    fn delivered(&self) -> Result<(f64, Vec<f64>)> {
        let Link { far, enter_far, .. } = self.link;
        let listing = far
            .run(&format!("{enter_far} ss -HtinO state established; echo clock: $EPOCHREALTIME"))?;
        let bytes = |port| {
            let local = format!(":{port}");
            let is_local =
                |line: &&str| line.split_whitespace().nth(2).is_some_and(|it| it.ends_with(&local));
            // ss leaves out a count of zero.
            let counts = listing.lines().filter(is_local);
            let counts = counts.filter_map(|line| number_after(line, "bytes_received:").ok());
            counts.reduce(|a, b| a + b).with_context(|| format!("no port {port} in {listing}"))
        };
        let bytes = self.senders.iter().map(|(port, ..)| bytes(port)).collect::<Result<_>>()?;
        Ok((number_after(&listing, "clock:")?, bytes))
    }
}

fn still_runs(load: &Process) -> Result<()> {
    let output = load.peek()?;
    ensure!(output.code.is_none(), "the load ended early: {output}");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_later_ping_does_not_make_up_for_a_lost_one() {
        let output = [(1, 9.0), (2, 0.5), (2, 0.5), (4, 2.0), (5, 70.0)]
            .map(|(n, ms)| format!("64 bytes from 192.0.2.2: icmp_seq={n} ttl=64 time={ms} ms\n"));
        let pings = Pings::parse(&output.concat(), 4).unwrap();
        assert_eq!(pings, Pings { median_ms: 2.0, percent_lost: 25.0 });
        assert!(Pings::parse("4 packets transmitted, 0 received, time 30ms", 4).is_err());
    }
}
