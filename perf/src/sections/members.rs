//! What idle members of a cluster cost.

use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use rctun_lab::{Config, Daemon, Host};

use crate::meter::{idle_cpu, memory};
use crate::report::{Series, Unit};
use crate::run::Run;

/// Long enough for the news of the last member to have died down.
const SETTLING: Duration = Duration::from_secs(6);

fn wait_members(daemon: &Daemon, count: usize) -> Result<()> {
    daemon.wait_for("the members", |status| status.expect("/cluster/members", count))
}

pub fn idle(run: &mut Run) -> Result<()> {
    use Unit::{Mebibytes, PercentOfCore};
    let (near, far) = (&run.hosts[0], &run.hosts[1]);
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
    let figures = [memory(&daemon)?, idle_cpu(&daemon, seconds)?];
    let status = daemon.status()?;
    status.expect("/cluster/members", count)?;
    ensure!(
        status.count("/queue_pairs")? == 0 && status.sum("/peers", "/connects")? == 0,
        "{status}"
    );
    daemon.stop()?;
    Ok(figures)
}
