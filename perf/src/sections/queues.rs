//! What a full link does to the traffic on it: delay, loss and fairness.

use anyhow::{Context, Result};

use super::{ON_MEMORY, RCTUN};
use crate::Congestion;
use crate::contender::Contender::{self, Rctun, Relay, Wire};
use crate::contender::Sender;
use crate::load::LOADED;
use crate::meter::STREAM;
use crate::report::{Series, Unit};
use crate::run::Run;

const WITH_WIRE: [(&str, Contender); 2] = [RCTUN, ("bare wire", Wire)];

/// The senders whose packets a queue cannot mark, and has to drop.
const WITHOUT_ECN: [(&str, Sender); 2] =
    [("forwarded", Sender::Forwarded), ("without ECN", Sender::NodeWithoutEcn)];

fn shape_wire(run: &Run) -> Result<()> {
    run.hosts[0].run("tc qdisc add dev eth0 root tbf rate 2gbit burst 256k latency 20ms").map(drop)
}

pub fn shaped(run: &mut Run) -> Result<()> {
    shape_wire(run)?;
    run.under_each_congestion(|run| {
        let units = [LOADED[0], LOADED[1], LOADED[2], Unit::Kilorequests];
        let [[rctun @ .., requests], [wire @ .., wire_requests]] =
            run.race(WITH_WIRE, units, |link| {
                let flows = link.flows(&[link.near], 4)?;
                let [rate, ping, lost] = flows.pings()?.figures();
                Ok([rate, ping, lost, flows.requests()?])
            })?;
        shaped_rows(run, "4 flows", &rctun, &wire);
        run.compare("Requests beside 4 flows", &requests, &wire_requests).at_least(0.5);
        let [rctun, wire] = race_loaded(run, 16)?;
        shaped_rows(run, "16 flows", &rctun, &wire);
        Ok(())
    })
}

fn shaped_rows(run: &mut Run, load: &str, rctun: &[Series; 3], wire: &[Series; 3]) {
    if run.conditions.congestion != Congestion::Cubic {
        return loaded_rows(run, load, rctun, wire);
    }
    let values = wire[1].values.iter().map(|ping| 2.0 * ping + 2.0).collect();
    let allowed = Series { values, ..Series::new("2 × wire + 2 ms", Unit::Milliseconds) };
    run.compare(&format!("Rate of {load}"), &rctun[0], &wire[0]).at_least(0.95);
    run.compare(&format!("Ping beside {load}"), &rctun[1], &wire[1]);
    run.compare(&format!("Ping beside {load}"), &rctun[1], &allowed).at_most(1.0);
    run.state(&format!("Pings lost beside {load}"), &rctun[2]).always_zero();
}

pub fn shaped_without_ecn(run: &mut Run) -> Result<()> {
    shape_wire(run)?;
    run.under_each_congestion(|run| {
        for (kind, sender) in WITHOUT_ECN {
            run.conditions.sender = sender;
            let [rctun, wire] = race_loaded(run, 4)?;
            loaded_rows(run, &format!("4 flows, {kind}"), &rctun, &wire);
        }
        Ok(())
    })
}

pub fn without_ecn(run: &mut Run) -> Result<()> {
    let relay = ("bare relay", Relay { two_threads: false, mtu: 65_520 });
    run.under_each_congestion(|run| {
        for (kind, sender) in WITHOUT_ECN {
            run.conditions.sender = sender;
            let [rctun, relay] = run.race([ON_MEMORY, relay], LOADED, |link| {
                Ok(link.flows(&[link.near], 1)?.pings()?.figures())
            })?;
            loaded_rows(run, &format!("1 flow, {kind}"), &rctun, &relay);
        }
        Ok(())
    })
}

pub fn flood(run: &mut Run) -> Result<()> {
    shape_wire(run)?;
    run.under_each_congestion(|run| {
        let [rctun, wire] =
            run.race(WITH_WIRE, LOADED, |link| Ok(link.pings_beside_flood()?.figures()))?;
        loaded_rows(run, "a flood", &rctun, &wire);
        run.state("Pings lost beside a flood", &wire[2]);
        Ok(())
    })
}

pub fn senders(run: &mut Run) -> Result<()> {
    let mut senders: Vec<_> = run.hosts.iter().collect();
    // The far end receives.
    senders.remove(1);
    run.under_each_congestion(|run| {
        let units = [LOADED[0], LOADED[1], LOADED[2], Unit::Percent];
        let [[rctun @ .., share], [wire @ .., wire_share]] =
            run.race(WITH_WIRE, units, |link| {
                let loaded = link.flows(&senders, 1)?.pings()?;
                let [total, ping, lost] = loaded.figures();
                let slowest = loaded.rates.iter().copied().fold(f64::INFINITY, f64::min);
                Ok([total, ping, lost, 100.0 * slowest * senders.len() as f64 / total])
            })?;
        loaded_rows(run, &format!("{} senders", senders.len()), &rctun, &wire);
        for share in [share, wire_share] {
            run.state("Slowest sender, of an equal share", &share);
        }
        Ok(())
    })
}

pub fn rxe_loaded(run: &mut Run) -> Result<()> {
    run.under_each_congestion(|run| {
        let [rctun, wire] = race_loaded(run, 4)?;
        run.compare("Rate of 4 flows", &rctun[0], &wire[0]);
        run.compare("Ping beside 4 flows", &rctun[1], &wire[1]).at_most(3.0);
        run.state("Pings lost beside 4 flows", &rctun[2]).always_zero();
        Ok(())
    })
}

pub fn delay(run: &mut Run) -> Result<()> {
    // netem's own limit of 1,000 frames would drop some of a large window.
    run.hosts[0].impair("delay 10ms limit 100000")?;
    let contenders = [
        RCTUN,
        ("window of 4", Rctun(|config| config.tuning("window", 4))),
        ("window of 8", Rctun(|config| config.tuning("window", 8))),
        ("window of 16", Rctun(|config| config.tuning("window", 16))),
        ("window of 32", Rctun(|config| config.tuning("window", 32))),
        ("window of 64", Rctun(|config| config.tuning("window", 64))),
    ];
    run.under_each_congestion(|run| {
        let [rctun, fixed @ ..] =
            run.race(contenders, STREAM, |link| link.stream())?.map(|[rate, ..]| rate);
        let best = fixed.iter().max_by(|a, b| a.median().total_cmp(&b.median()));
        run.compare("iperf3 against the best window", &rctun, best.context("no window")?)
            .at_least(0.9);
        for window in &fixed {
            run.state("iperf3", window);
        }
        Ok(())
    })
}

/// Pings beside `count` flows: through rctun, then on the bare wire.
fn race_loaded(run: &Run, count: usize) -> Result<[[Series; 3]; 2]> {
    run.race(WITH_WIRE, LOADED, |link| Ok(link.flows(&[link.near], count)?.pings()?.figures()))
}

/// Loss is given as it is, because a ratio of two losses is mostly 0 to 0.
fn loaded_rows(run: &mut Run, load: &str, rctun: &[Series; 3], against: &[Series; 3]) {
    run.compare(&format!("Rate of {load}"), &rctun[0], &against[0]);
    run.compare(&format!("Ping beside {load}"), &rctun[1], &against[1]);
    run.state(&format!("Pings lost beside {load}"), &rctun[2]);
}
