//! A cluster without a peer list: joining it, the first packet, and the cost of idle members.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rctun_lab::{Config, Daemon, Host, PATIENCE};

use crate::meter::{figure, idle_cpu, number_after};
use crate::report::{Series, Unit};
use crate::run::Run;

/// Long enough for the news of the last member to have died down.
const SETTLING: Duration = Duration::from_secs(6);

fn wait_members(daemon: &Daemon, count: usize) -> Result<()> {
    daemon.wait_for("the members", |status| status.expect("/cluster/members", count))
}

pub fn join(run: &mut Run) -> Result<()> {
    let (newcomer, others) = run.hosts.split_last().expect("a lab has a host");
    Config::share_a_key(run.hosts)?;
    let config = Config::member(&others[0]).tuning("lanes", 1).tuning("send-buffers", 16);
    let daemons = others
        .iter()
        .map(|host| Daemon::start(host, config.clone()))
        .collect::<Result<Vec<_>>>()?;
    let [[known]] = run.interleave([("100 nodes", ())], [Unit::Milliseconds], |()| {
        daemons.iter().try_for_each(|daemon| wait_members(daemon, others.len() - 1))?;
        thread::sleep(SETTLING);
        let start = Instant::now();
        let mut new = Daemon::start(newcomer, config.clone())?;
        // Each daemon times this itself, and asking them meanwhile would take the processors.
        thread::sleep(Duration::from_secs(4));
        let mut latest = 0.0_f64;
        for daemon in &daemons {
            let age = daemon.wait_for("the newcomer", |it| {
                figure(&it.peer(newcomer.name())?, "/state_seconds")
            })?;
            latest = latest.max(start.elapsed().as_secs_f64() - age);
        }
        new.stop()?;
        Ok([latest * 1e3])
    })?;
    run.state("From a new node's start until all know it", &known).at_most(3000.0);
    Ok(())
}

pub fn first_packet(run: &mut Run) -> Result<()> {
    let (near, far) = (&run.hosts[0], &run.hosts[1]);
    Config::share_a_key([near, far])?;
    let config = Config::member(near).cluster("idle-timeout", 1);
    let daemons = [Daemon::start(near, config.clone())?, Daemon::start(far, config)?];
    let units = [Unit::Milliseconds, Unit::Milliseconds, Unit::Percent];
    let [[first, second, lost]] = run.interleave([("first ping", ())], units, |()| {
        for daemon in &daemons {
            daemon.wait_for("an idle member", |it| it.expect("/peers/0/state", "idle"))?;
        }
        let output =
            near.try_run(&format!("ping -n -c 3 -i 0.3 -W 5 {}", far.tunnel()), PATIENCE)?.stdout;
        let time = |number| number_after(&output, &format!("icmp_seq={number} ttl=64 time="));
        Ok([time(1).unwrap_or(5000.0), time(3)?, 100.0 * f64::from(time(1).is_err())])
    })?;
    let second = Series { label: "once connected".into(), ..second };
    run.state("First packets to an idle member that are lost", &lost).always_zero();
    run.state("Round trip to an idle member", &first);
    run.state("Round trip to that member", &second);
    Ok(())
}

pub fn idle(run: &mut Run) -> Result<()> {
    use Unit::{Mebibytes, PercentOfCore};
    let (near, far) = (&run.hosts[0], &run.hosts[1]);
    Config::share_a_key([near, far])?;
    let sizes = [("10 members", 10), ("1,000 members", 1000)];
    let [[few, _], [many, cpu]] = run.interleave(sizes, [Mebibytes, PercentOfCore], |&count| {
        among_idle_members(near, far, count, run.conditions.seconds)
    })?;
    let values = many.values.iter().zip(&few.values).map(|(many, few)| many - few).collect();
    run.state("Resident memory beyond that among 10, 2 lanes", &Series { values, ..many })
        .at_most(16.0);
    run.state("CPU, with no queue pair", &cpu).at_most(0.5);
    Ok(())
}

/// The near daemon's resident MiB, and its percentage of a core.
fn among_idle_members(near: &Host, far: &Host, count: usize, seconds: u8) -> Result<[f64; 2]> {
    let mut daemon = Daemon::start(near, Config::member(near).tuning("lanes", 2))?;
    let _members = far.spawn(&format!(
        "ulimit -n 2048; exec idle-members {count} {} {}:4755 {}",
        far.address(0),
        near.address(0),
        Config::KEY_FILE
    ))?;
    wait_members(&daemon, count)?;
    thread::sleep(2 * SETTLING);
    let figures = [daemon.memory_kib("VmRSS")? as f64 / 1024.0, idle_cpu(&daemon, seconds)?];
    let status = daemon.status()?;
    status.expect("/cluster/members", count)?;
    ensure!(
        status.count("/queue_pairs")? == 0 && status.sum("/peers", "/connects")? == 0,
        "{status}"
    );
    daemon.stop()?;
    Ok(figures)
}
