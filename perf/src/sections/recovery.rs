//! How soon traffic is back after a failure.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use rctun_lab::{Daemon, Signal};

use crate::contender::Contender::{self, Rctun};
use crate::contender::Link;
use crate::report::Unit;
use crate::run::Run;

const TWO_LANES: Contender = Rctun(|config| config.tuning("lanes", 2));

pub fn recovery(run: &mut Run) -> Result<()> {
    let [[restart, failover, stop]] =
        run.race([("rctun", TWO_LANES)], [Unit::Milliseconds; 3], |link| {
            Ok([restart(link)?, lose_path(link, 0)?.max(lose_path(link, 1)?), stop(link)?])
        })?;
    run.state("Traffic back after a killed peer is started", &restart).at_most(1000.0);
    run.state("Traffic back after losing one of two paths", &failover).at_most(3000.0);
    run.state("Exit after SIGTERM, with the peer frozen", &stop).at_most(2000.0);
    Ok(())
}

fn stop(link: &mut Link) -> Result<f64> {
    let mut near = link.daemons.remove(0);
    link.daemons[0].signal(Signal::SIGSTOP)?;
    let start = Instant::now();
    near.stop()?;
    let taken = start.elapsed();
    link.daemons[0].signal(Signal::SIGCONT)?;
    Ok(taken.as_secs_f64() * 1e3)
}

fn restart(link: &mut Link) -> Result<f64> {
    link.daemons[1].signal(Signal::SIGKILL)?;
    // Long enough for the survivor to have backed off.
    thread::sleep(Duration::from_secs(2));
    let start = Instant::now();
    link.daemons[1].start_again()?;
    link.await_traffic()?;
    Ok(start.elapsed().as_secs_f64() * 1e3)
}

/// A flow takes only one of the paths, so the caller has to cut each in turn.
fn lose_path(link: &Link, wire: u8) -> Result<f64> {
    link.daemons.iter().try_for_each(await_both_paths)?;
    link.far.set_link(wire, false)?;
    let start = Instant::now();
    link.await_traffic()?;
    let outage = start.elapsed();
    link.far.set_link(wire, true)?;
    Ok(outage.as_secs_f64() * 1e3)
}

fn await_both_paths(daemon: &Daemon) -> Result<()> {
    daemon.wait_for("two working paths", |status| {
        let connections = status.list("/peers/0/connections")?;
        let working = |wire| {
            let local = format!("{}:", daemon.host.address(wire));
            connections.iter().any(|connection| {
                connection["stalled"] == false
                    && connection["local"].as_str().is_some_and(|it| it.starts_with(&local))
            })
        };
        anyhow::ensure!(working(0) && working(1), "{status}");
        Ok(())
    })
}
