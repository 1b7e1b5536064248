//! What a node costs at rest, how that grows with its peers, and how soon it recovers.

use std::fmt::Write;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use rctun_lab::{Config, Daemon, Process, Signal};

use crate::contender::Contender::{self, Rctun};
use crate::contender::Link;
use crate::meter::figure;
use crate::report::Unit;
use crate::run::Run;

const TWO_LANES: Contender = Rctun(|config| config.tuning("lanes", 2));

/// A file that the near daemon merges into its configuration.
const DROP_IN: &str = "rct0.toml.d/idle.toml";

pub fn footprint(run: &mut Run) -> Result<()> {
    let units = [Unit::Mebibytes, Unit::PercentOfCore];
    let [[memory, cpu]] = run.race([("rctun", TWO_LANES)], units, |link| {
        // Windows grow, and buffers become resident, only under load.
        link.parallel_streams("--full-duplex")?;
        let memory = link.memory()?;
        thread::sleep(Duration::from_millis(500));
        Ok([memory, link.idle_cpu()?])
    })?;
    run.state("Memory after load, 2 lanes and one peer", &memory).at_most(96.0);
    run.state("Idle CPU", &cpu).at_most(0.5);
    Ok(())
}

/// The far daemon receives, and keeps its connections throughout.
pub fn memory_after_senders(run: &mut Run) -> Result<()> {
    let hosts = run.hosts;
    let [[before, loaded, kept]] =
        run.race([("rctun", TWO_LANES)], [Unit::Mebibytes; 3], |link| {
            let receiver = &link.daemons[1];
            let memory = || receiver.memory_kib("VmRSS").map(|kib| kib as f64 / 1024.0);
            let senders =
                Vec::from_iter(hosts.iter().filter(|host| host.name() != link.far.name()));
            let before = memory()?;
            // With several flows from each sender, every connection of both lanes gets some.
            let flows = link.flows(&senders, 8)?;
            thread::sleep(Duration::from_secs(5));
            let loaded = memory()?;
            drop(flows);
            thread::sleep(Duration::from_secs(60));
            Ok([before, loaded, (memory()? - before).max(0.0)])
        })?;
    run.state("Memory before seven senders, 2 lanes", &before);
    run.state("Memory under them", &loaded);
    run.state("Memory a minute after they stop, above that before", &kept).at_most(8.0);
    Ok(())
}

pub fn peers(run: &mut Run) -> Result<()> {
    use Unit::{Gigabits, Mebibytes, Milliseconds, PercentOfCore};
    let (none, few, many) = (("no idle peer", 0), ("16 idle peers", 16), ("64 idle peers", 64));
    let units = [Milliseconds, Mebibytes, Mebibytes, PercentOfCore];
    let [few_cost, many_cost] = run.interleave([few, many], units, |&count| {
        run.with(TWO_LANES, |link| {
            let _peers = add_idle_peers(link, count)?;
            let status = link.daemons[0].status()?;
            let mut latest = f64::INFINITY;
            for peer in status.list("/peers")? {
                latest = latest.min(figure(&peer, "/state_seconds")?);
            }
            let connect = (figure(&status, "/uptime_seconds")? - latest) * 1e3;
            let pools = figure(&status, "/pool_bytes")? / 1_048_576.0;
            Ok([connect, pools, link.memory()?, link.idle_cpu()?])
        })
    })?;
    run.state("Pools, 2 lanes", &many_cost[1]).at_most(128.0);
    run.state("Idle CPU", &many_cost[3]).at_most(1.0);
    run.compare("Time to connect all", &many_cost[0], &few_cost[0]).at_most(4.0);
    run.compare("Resident memory", &many_cost[2], &few_cost[2]).at_most(4.0);
    run.under_each_congestion(|run| {
        let [[alone], [among_many]] = run.interleave([none, many], [Gigabits], |&count| {
            run.with(TWO_LANES, |link| {
                let _peers = add_idle_peers(link, count)?;
                // The restart has made the routes anew.
                link.choose_congestion(run.hosts)?;
                Ok([link.stream()?[0]])
            })
        })?;
        run.compare("iperf3 to one more peer", &among_many, &alone).at_least(0.9);
        Ok(())
    })
}

/// Starts `count` more daemons on the far host, then restarts the near one with them as its peers.
fn add_idle_peers<'a>(link: &mut Link<'a>, count: u16) -> Result<Vec<Process<'a>>> {
    let (near, far) = (link.near, link.far);
    link.daemons[0].stop()?;
    let (mut peers, mut entries) = (Vec::new(), String::new());
    for number in 1..=count {
        let (name, port) = (format!("idle{number}"), 5000 + number);
        let address = format!("2001:db8:1::{number:x}/128");
        let config = Config::mesh(far, [near])
            .interface("address", address.as_str())
            .interface("tcp-port", port)
            .interface("table", "off")
            .peer(near, "endpoint", format!("{}:4756", near.address(0)))
            .tuning("lanes", 1)
            .tuning("send-buffers", 16);
        far.put(&format!("{name}.toml"), config.to_string())?;
        peers.push(far.spawn(&format!("exec rctun run ./{name}.toml"))?);
        let endpoint = far.address(0);
        writeln!(
            entries,
            "[peer.{name}]\nendpoint = '{endpoint}:{port}'\nallowed-ips = '{address}'"
        )?;
    }
    far.run(&format!(
        "for n in $(seq {count}); do until rctun status idle$n &>/dev/null; do sleep 0.01; done; done"
    ))?;
    near.put(DROP_IN, entries)?;
    link.daemons[0].start_again()?;
    // The daemon times its connecting itself, and asking it meanwhile would take a core away.
    thread::sleep(Duration::from_millis(500));
    link.daemons[0].wait_up()?;
    near.run(&format!("rm {DROP_IN}"))?;
    Ok(peers)
}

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
