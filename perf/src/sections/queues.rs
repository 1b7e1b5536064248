//! What a full link does to the traffic on it: delay, loss and fairness.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use rctun_lab::traffic::Crowd;

use crate::contender::Contender::{self, Rctun, Wire};
use crate::contender::{ENCRYPTED, Link, PLAIN};
use crate::load::LOADED;
use crate::meter;
use crate::report::{Series, Unit};
use crate::run::Run;

const WITH_WIRE: [(&str, Contender); 2] = [("encrypted", Rctun(ENCRYPTED)), ("bare wire", Wire)];
/// What a node may keep of the memory that a load took.
const KEPT_MEBIBYTES: f64 = 24.0;

pub fn shaped(run: &mut Run) -> Result<()> {
    run.hosts[0].run("tc qdisc add dev eth0 root tbf rate 2gbit burst 256k latency 20ms")?;
    let units = [LOADED[0], LOADED[1], LOADED[2], Unit::Kilorequests];
    let [rctun, wire] = run.race(WITH_WIRE, units, |link| {
        let flows = link.flows(&[link.near], 4)?;
        let [rate, ping, lost] = flows.pings()?.figures();
        Ok([rate, ping, lost, flows.requests()?])
    })?;
    run.compare("Rate of 4 flows", &rctun[0], &wire[0]).at_least(0.95);
    run.compare("Ping beside them", &rctun[1], &wire[1]).at_most(2.0);
    run.state("Pings lost beside them", &rctun[2]).always_zero();
    run.compare("Redis requests beside them", &rctun[3], &wire[3]).at_least(0.5);
    Ok(())
}

pub fn crowd(run: &mut Run) -> Result<()> {
    use Unit::{Flows, Gigabits, Mebibytes, Milliseconds, Percent};
    let rctun = Rctun(ENCRYPTED);
    let subjects = [
        ("8 flows", (rctun, 8)),
        ("8 on the bare wire", (Wire, 8)),
        ("1,000 on the bare wire", (Wire, 1000)),
        ("1,000 flows", (rctun, 1000)),
        ("5,000 flows", (rctun, 5000)),
    ];
    let units = [Gigabits, Percent, Flows, Milliseconds, Mebibytes];
    let [few, few_on_wire, crowd_on_wire, crowds @ ..] =
        run.interleave(subjects, units, |&(contender, count)| {
            run.with(contender, |link| carry_crowd(link, count))
        })?;
    run.compare("Rate", &crowd_on_wire[0], &few_on_wire[0]);
    for [rate, retransmitted, silent, ping, memory] in crowds {
        run.compare("Rate", &rate, &few[0]).at_least(0.8);
        run.state("Retransmitted", &retransmitted).at_most(2.0);
        run.state("Silent for 3 s", &silent).always_zero();
        run.state("Ping beside them", &ping);
        run.state("The sender's memory", &memory);
    }
    Ok(())
}

fn carry_crowd(link: &Link, flows: u16) -> Result<[f64; 5]> {
    let crowd = Crowd::start(
        link.near,
        link.far,
        link.address,
        flows,
        link.conditions.congestion.kernel_name(),
    )?;
    let ping = link.pings()?.median_ms;
    let memory = link.daemons.first().map_or(Ok(0.0), meter::memory)?;
    let outcome = crowd.finish()?;
    Ok([outcome.gigabits, outcome.percent_retransmitted, outcome.silent as f64, ping, memory])
}

pub fn footprint(run: &mut Run) -> Result<()> {
    use Unit::{Mebibytes, PercentOfCore, Seconds};
    let [[before, back, cpu]] =
        run.race([WITH_WIRE[0]], [Mebibytes, Seconds, PercentOfCore], |link| {
            let memory = || {
                anyhow::Ok(meter::memory(&link.daemons[0])?.max(meter::memory(&link.daemons[1])?))
            };
            let before = memory()?;
            carry_crowd(link, 5000)?;
            let end = Instant::now();
            while memory()? > before + KEPT_MEBIBYTES && end.elapsed() < Duration::from_secs(70) {
                thread::sleep(Duration::from_secs(1));
            }
            Ok([before, end.elapsed().as_secs_f64(), link.idle_cpu()?])
        })?;
    run.state("Memory with one idle peer", &before);
    run.state(&format!("Back within {KEPT_MEBIBYTES} MiB of that after 5,000 flows"), &back)
        .at_most(60.0);
    run.state("Idle CPU then", &cpu).at_most(0.5);
    Ok(())
}

pub fn senders(run: &mut Run) -> Result<()> {
    let mut senders: Vec<_> = run.hosts.iter().collect();
    // The far end receives.
    senders.remove(1);
    let units = [LOADED[0], LOADED[1], LOADED[2], Unit::Percent];
    let one_lane = ("one lane", Rctun(|config| ENCRYPTED(config).tuning("lanes", 1)));
    let [rctun, wire, one_lane] =
        run.race([WITH_WIRE[0], WITH_WIRE[1], one_lane], units, |link| {
            let loaded = link.flows(&senders, 1)?.pings()?;
            let [total, ping, lost] = loaded.figures();
            let slowest = loaded.rates.iter().copied().fold(f64::INFINITY, f64::min);
            Ok([total, ping, lost, 100.0 * slowest * senders.len() as f64 / total])
        })?;
    run.state("Rate of all", &rctun[0]);
    run.state("Ping beside them", &rctun[1]);
    run.state("Pings lost beside them", &rctun[2]).always_zero();
    run.state("The slowest sender, of an equal share", &rctun[3]).at_least(80.0);
    run.state("The slowest sender, of an equal share", &one_lane[3]);
    run.state("The slowest sender, of an equal share", &wire[3]);
    Ok(())
}

pub fn rxe_loaded(run: &mut Run) -> Result<()> {
    let units = [LOADED[0], LOADED[1], LOADED[2], Unit::Milliseconds];
    let [[rate, ping, lost, idle]] = run.race([("plain", Rctun(PLAIN))], units, |link| {
        let idle = link.pings()?.median_ms;
        let [rate, ping, lost] = link.flows(&[link.near], 4)?.pings()?.figures();
        Ok([rate, ping, lost, idle])
    })?;
    run.state("Rate of 4 flows", &rate);
    run.compare("Ping beside them", &ping, &Series { label: "idle".into(), ..idle }).at_most(3.0);
    run.state("Pings lost beside them", &lost).always_zero();
    Ok(())
}

pub fn delay(run: &mut Run) -> Result<()> {
    let subjects = [("10 ms added", "delay 10ms"), ("none added", "")];
    let [[delayed], [direct]] = run.interleave(subjects, [Unit::Gigabits], |delay| {
        // netem's own limit of 1,000 frames would drop some of a large window.
        run.hosts[0].impair(&format!("{delay} limit 100000"))?;
        run.with(Rctun(PLAIN), |link| Ok([link.stream()?.rate]))
    })?;
    run.compare("Rate, 1 flow, plain", &delayed, &direct).at_least(0.8);
    Ok(())
}
