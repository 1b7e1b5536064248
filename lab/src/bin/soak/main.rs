//! Checked traffic between two guests, under one random fault after another.

mod faults;
mod usage;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::process::ExitCode;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use rctun_lab::traffic::{Transfer, exchange, fresh_port, listen, reach};
use rctun_lab::{
    Config, Daemon, Fabric, Host, Plan, Process, Report, Signal, built, eventually, exit_code,
};

use self::faults::Fault;
use self::usage::Usage;

/// Tiny, packed, scattered and nearly the largest.
const SIZES: &str = "--sizes 64,1400,200,9000,1024,4096,64,60000";
/// A daemon may log this much at its start, and as much again for each fault.
const LINES_PER_FAULT: usize = 15;

/// Runs checked traffic under random faults, and fails on corruption, a leak or a flood of logs.
#[derive(Parser)]
struct Options {
    /// How long to go on
    #[arg(default_value_t = 20)]
    minutes: u32,
    /// The guests' RDMA device: rxe or siw
    #[arg(long, default_value = "rxe")]
    on: Fabric,
    /// Picks the faults and their lengths
    #[arg(long)]
    seed: Option<u64>,
}

#[derive(Default)]
struct Totals {
    faults: BTreeMap<Fault, usize>,
    transfers: usize,
    datagrams: u64,
}

fn main() -> ExitCode {
    let options = Options::parse();
    let seed = options.seed.unwrap_or_else(|| fastrand::u32(..).into());
    let again =
        format!("scripts/soak {} --on {} --seed {seed}", options.minutes, options.on.name());
    println!("seed {seed}; for the same faults again: {again}");
    exit_code(run(&options, seed).context(again))
}

fn run(options: &Options, seed: u64) -> Result<()> {
    ensure!(options.on != Fabric::Native, "the soak needs an RDMA device: choose rxe or siw");
    let files = vec![built("rctun")?, built("probe")?];
    let lab = Plan { files, ..Plan::new(options.on) }.start()?;
    let length = Duration::from_secs(60) * options.minutes;
    soak(&lab.hosts[0], &lab.hosts[1], length, seed).inspect_err(|_| {
        for host in &lab.hosts {
            eprintln!("On {}:\n{}\n{}", host.name(), Daemon::post_mortem(host), host.console());
        }
    })
}

/// Small pools fill early, so that any later growth is a leak.
fn tune(_: &Host, config: Config) -> Config {
    let settings =
        [("lanes", 2), ("send-buffers", 32), ("receive-buffers", 16), ("dead-timeout", 5)];
    settings.into_iter().fold(config, |config, (key, value)| config.tuning(key, value))
}

fn without_peers(host: &Host) -> Config {
    tune(host, Config::mesh(host, []))
}

fn soak(a: &Host, b: &Host, length: Duration, seed: u64) -> Result<()> {
    [a, b].into_iter().try_for_each(|host| host.impair(""))?;
    let mut daemons = Daemon::mesh(&[a, b], tune)?;
    let (mut rng, mut totals) = (fastrand::Rng::with_seed(seed), Totals::default());
    under_traffic(a, b, &mut totals, || Ok(()))?;
    let first = daemons.iter().map(Usage::of).collect::<Result<Vec<_>>>()?;
    let (start, mut last, mut deck) = (Instant::now(), first.clone(), Vec::new());

    while start.elapsed() < length {
        if deck.is_empty() {
            deck = Fault::ALL.to_vec();
            rng.shuffle(&mut deck);
        }
        let fault = deck.remove(0);
        // The daemon on a lives through the whole run, so that its leaks add up.
        let victim = if fault.ends_the_daemon() { 1 } else { rng.usize(..2) };
        let hold = Duration::from_millis(rng.u64(200..8000));
        let name = daemons[victim].host.name();
        println!("{:5} s  {fault:?} on {name} for {hold:.1?}", start.elapsed().as_secs());
        under_traffic(a, b, &mut totals, || {
            fault.inflict(&mut daemons[victim], hold)?;
            daemons.iter().try_for_each(Daemon::wait_up)
        })?;
        *totals.faults.entry(fault).or_default() += 1;
        for ((daemon, first), last) in daemons.iter().zip(&first).zip(&mut last) {
            let what = format!("the daemon on {} to give back what it took", daemon.host.name());
            *last = eventually(&what, || Usage::of(daemon)?.no_more_than(first))?;
        }
    }

    let Totals { faults, transfers, datagrams } = totals;
    let count: usize = faults.values().sum();
    println!("{count} faults in {} s: {faults:?}", start.elapsed().as_secs());
    println!("{transfers} TCP transfers and {datagrams} datagrams arrived, and none was corrupt");
    for ((daemon, first), last) in daemons.iter_mut().zip(first).zip(last) {
        let name = daemon.host.name();
        println!("{name} at first: {first}\n{name} at last:  {last}");
        let buffers = empty_out(daemon)?;
        daemon.stop()?;
        daemon.host.check_kernel()?;
        let lines = daemon.log()?.lines().count();
        ensure!(lines <= LINES_PER_FAULT * (count + 1), "{name} logged {lines} lines");
        println!("{name} has all {buffers} buffers back, and logged {lines} lines");
    }
    println!("passed, with seed {seed}");
    Ok(())
}

/// Runs `fault` under TCP and UDP each way. Afterwards no datagram may be lost any more.
fn under_traffic(
    a: &Host,
    b: &Host,
    totals: &mut Totals,
    fault: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let drizzles = [
        Drizzle::start(a, b, (b.tunnel6(), fresh_port()).into())?,
        Drizzle::start(b, a, (a.tunnel(), fresh_port()).into())?,
    ];
    let transfers = [Transfer::endless(a, b, b.tunnel())?, Transfer::endless(b, a, a.tunnel6())?];
    sleep(Duration::from_secs(1));
    fault()?;
    reach(a, b.tunnel())?;
    for (transfer, drizzle) in transfers.into_iter().zip(drizzles) {
        transfer.finish()?;
        totals.transfers += 1;
        totals.datagrams += drizzle.finish()?;
    }
    exchange(a, b, b.tunnel(), 16, SIZES)
}

/// Paced datagrams, which may be lost but not changed.
struct Drizzle<'a> {
    _sender: Process<'a>,
    receiver: Process<'a>,
}

impl<'a> Drizzle<'a> {
    fn start(from: &'a Host, to: &'a Host, address: SocketAddr) -> Result<Self> {
        let receiver = listen(to, &format!("probe udp-receive {}", address.port()))?;
        // The sender ends when its route goes away for a moment.
        let send = format!("probe udp-send {address} {SIZES} --flows 3 --gap-us 50000");
        let _sender = from.spawn(&format!("while :; do {send} || sleep 1; done"))?;
        Ok(Self { _sender, receiver })
    }

    /// How many arrived.
    fn finish(self) -> Result<u64> {
        self.receiver.signal(Signal::SIGTERM)?;
        let tally = Report::parse(&self.receiver.finish()?)?;
        tally.expect("/corrupt", 0)?;
        tally.expect_at_least("/received", 1)?;
        tally.count("/received")
    }
}

/// Takes the daemon's peer away, waits until its pools are whole, and counts their buffers.
fn empty_out(daemon: &mut Daemon) -> Result<u64> {
    daemon.reload(without_peers(daemon.host))?;
    daemon.wait_for("whole pools", Report::whole_pools)
}
