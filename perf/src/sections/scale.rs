//! What thousands of peers that are down cost the control thread.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use rctun_lab::{Config, Daemon, Host, dead_peers};
use serde_json::Value;

use crate::meter::{figure, idle_cpu};
use crate::report::{Series, Unit};
use crate::run::Run;

const SIZES: [(&str, u16); 2] = [("400 peers", 400), ("4,000 peers", 4000)];
/// Long enough for every first call to have been made, and for the burst of retries to end.
const SETTLING: Duration = Duration::from_secs(3);

pub fn dead(run: &mut Run) -> Result<()> {
    use Unit::{Milliseconds, PercentOfCore};
    let (near, far, seconds) = (&run.hosts[0], &run.hosts[1], run.conditions.seconds);

    let units = [Milliseconds, PercentOfCore, Milliseconds, Milliseconds];
    let [few, many] = run.interleave(SIZES, units, |&count| {
        let ([daemon, _far], connect) = start(near, far, count)?;
        let cpu = idle_cpu(&daemon, seconds)?;
        near.put(
            "rct0.toml.d/new.toml",
            "[peer.new]\nendpoint = '192.0.2.2:9'\nallowed-ips = '2001:db8::2:0'",
        )?;
        // The command and the daemon each read the files once.
        let reading =
            milliseconds(near, &format!("for n in 1 2; do rctun check {}; done", Daemon::FILE))?;
        let adding = milliseconds(near, "rctun reload rct0")?;
        near.run("rm rct0.toml.d/new.toml")?;
        Ok([connect, cpu, adding, reading])
    })?;
    for [connect, cpu, adding, reading] in [few, many] {
        run.state("A live peer connects, beside refusing ones", &connect).at_most(1000.0);
        run.state("CPU once settled, beside refusing ones", &cpu).at_most(5.0);
        let reading = Series { label: "reading the files".into(), ..reading };
        run.compare("Adding one peer", &adding, &reading).at_most(1.5);
    }

    far.run(
        "nft 'add table ip bench; add chain ip bench in { type filter hook prerouting priority 0; };
              add rule ip bench in tcp dport 10000-41999 tcp flags == syn drop'",
    )?;
    let silent = run.interleave(SIZES, [Milliseconds, PercentOfCore], |&count| {
        let ([daemon, _far], connect) = start(near, far, count)?;
        Ok([connect, idle_cpu(&daemon, seconds)?])
    })?;
    for [connect, cpu] in silent {
        run.state("A live peer connects, beside silent ones", &connect).at_most(1000.0);
        run.state("CPU once settled, beside silent ones", &cpu).at_most(5.0);
    }
    Ok(())
}

/// Starts a near daemon with `count` dead peers of 8 endpoints each, and last a live one that cannot
/// call. Also returns the milliseconds until that one was up.
fn start<'a>(near: &'a Host, far: &'a Host, count: u16) -> Result<([Daemon<'a>; 2], f64)> {
    let config = Config::mesh(far, [near]).peer(near, "endpoint", Value::Null);
    let live = Daemon::start(far, config.interface("key-file", Config::KEY_FILE))?;
    live.wait_for("a listener", |status| status.at("/listeners/0").map(drop))?;
    let dead = dead_peers(count, 8, |port| format!("{}:{port}", far.address(0)));
    let entry =
        format!("[peer.live]\nendpoint = '{}'\nallowed-ips = '{}'", far.address(0), far.tunnel());
    near.put("rct0.toml.d/peers.toml", dead + &entry)?;
    let daemon =
        Daemon::start(near, Config::mesh(near, []).interface("key-file", Config::KEY_FILE))?;
    // The daemon times its connecting itself, and asking it meanwhile would take its time.
    thread::sleep(SETTLING);
    live.wait_up()?;
    let status = daemon.status()?;
    let connect =
        figure(&status, "/uptime_seconds")? - figure(&status.peer("live")?, "/state_seconds")?;
    Ok(([daemon, live], connect * 1e3))
}

fn milliseconds(host: &Host, script: &str) -> Result<f64> {
    let start = Instant::now();
    host.run(script)?;
    Ok(start.elapsed().as_secs_f64() * 1e3)
}
