//! rctun against its limits and its rivals.

use anyhow::Result;

use crate::bursts::{BOTH_WAYS, EIGHT_FLOWS, ONE_FLOW};
use crate::contender::Contender::{self, Floor, Memory, MemoryWithTimedCopies, Rctun, WireGuardGo};
use crate::contender::{ENCRYPTED, Link, PLAIN};
use crate::meter::number_after;
use crate::report::Unit;
use crate::run::Run;

const FLOOR: (&str, Contender) = ("floor", Floor);

pub fn throughput(run: &mut Run) -> Result<()> {
    let again = ("second floor", FLOOR.1);
    let contenders = [FLOOR, again, ("plain", Memory(PLAIN)), ("encrypted", Memory(ENCRYPTED))];
    let patterns = [ONE_FLOW, EIGHT_FLOWS, BOTH_WAYS];
    let results = run.bursts(contenders, patterns)?;
    for (((pattern, _), [floor, again, plain, encrypted]), least) in
        patterns.iter().zip(&results).zip([0.92, 0.88, 0.9])
    {
        let (rate, cpu) = (format!("Rate, {pattern}"), format!("CPU, {pattern}"));
        run.compare(&rate, &again.rate, &floor.rate);
        run.compare(&rate, &plain.rate, &floor.rate).at_least(least);
        run.compare(&cpu, &plain.cpu, &floor.cpu).at_most(1.3);
        run.compare(&rate, &encrypted.rate, &plain.rate).at_least(0.8);
    }
    let [_, _, [floor, _, plain, _]] = &results;
    run.compare("That ping", &plain.ping, &floor.ping);
    Ok(())
}

pub fn lanes(run: &mut Run) -> Result<()> {
    let subjects = [("plain", PLAIN), ("encrypted", ENCRYPTED)];
    let costs = run.interleave(subjects, [Unit::CpuPerGigabyte; 2], |&adjust| {
        let link = MemoryWithTimedCopies(adjust).start(run.hosts, run.conditions)?;
        let before = link.lanes_cpu()?;
        let gigabytes = link.stream()?.gigabytes;
        let after = link.lanes_cpu()?;
        // The sender's lane makes the copies of the large messages, and only those are timed.
        let copies = number_after(&link.stop()?, "copies:")?;
        Ok([after[0] - before[0] - copies, after[1] - before[1]].map(|it| it / gigabytes))
    })?;
    for [sending, receiving] in costs {
        run.state("CPU of the sending lane", &sending);
        run.state("CPU of the receiving lane", &receiving);
    }
    Ok(())
}

pub fn packets(run: &mut Run) -> Result<()> {
    let contenders = [FLOOR, ("plain", Memory(PLAIN)), ("encrypted", Memory(ENCRYPTED))];
    let [[floor], [plain], [encrypted]] =
        run.race(contenders, [Unit::Kilopackets], |link| Ok([link.datagrams()?]))?;
    run.compare("64-byte UDP delivered", &plain, &floor);
    run.compare("64-byte UDP delivered", &encrypted, &plain).at_least(0.8);
    Ok(())
}

pub fn latency(run: &mut Run) -> Result<()> {
    let contenders = [
        FLOOR,
        ("adaptive", Memory(PLAIN)),
        ("always", Memory(|config| config.tuning("busy-poll", "always"))),
        ("never", Memory(|config| config.tuning("busy-poll", "never"))),
    ];
    let units = [Unit::Microseconds, Unit::PercentOfCore];
    let [floor, adaptive, always, never] =
        run.race(contenders, units, |link| Ok([link.round_trip()?, link.cpu_under_pings()?]))?;
    run.compare("Round trip", &adaptive[0], &floor[0]).at_most(1.0);
    for (index, measure) in ["Round trip", "CPU at 1,000 pings/s"].iter().enumerate() {
        run.compare(measure, &adaptive[index], &never[index]);
        run.compare(measure, &always[index], &never[index]);
    }
    Ok(())
}

pub fn tcp(run: &mut Run) -> Result<()> {
    let rival = format!("wireguard-go {}", rctun_lab::wireguard_go()?.version);
    let contenders =
        [("encrypted", Rctun(ENCRYPTED)), ("plain", Rctun(PLAIN)), (&rival, WireGuardGo)];
    let [[encrypted, plain, rival]] = run.bursts(contenders, [ONE_FLOW])?;
    run.compare("Rate, 1 flow", &encrypted.rate, &rival.rate).at_least(2.4);
    run.compare("Rate, 1 flow", &encrypted.rate, &plain.rate);
    Ok(())
}

pub fn rxe(run: &mut Run) -> Result<()> {
    type Measure = fn(&Link) -> Result<f64>;
    let stream: Measure = |link| Ok(link.stream()?.rate);
    let subjects = [
        ("plain", (Rctun(PLAIN), stream)),
        ("encrypted", (Rctun(ENCRYPTED), stream)),
        ("ib_send_bw", (Contender::Wire, |link| link.raw_rdma())),
        ("rstream", (Contender::Wire, |link| link.rsockets())),
    ];
    let [[plain], [encrypted], [raw], [rsockets]] =
        run.interleave(subjects, [Unit::Gigabits], |&(contender, measure)| {
            run.with(contender, |link| Ok([measure(link)?]))
        })?;
    run.compare("Rate, 1 flow", &plain, &raw).at_least(0.7);
    run.compare("Rate, 1 flow", &plain, &rsockets);
    run.compare("Rate, 1 flow", &encrypted, &plain);
    Ok(())
}
