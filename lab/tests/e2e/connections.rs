//! Making, keeping and remaking connections.

use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use rctun_lab::traffic::{Transfer, ping, reach};
use rctun_lab::{Config, Daemon, Host, Report, Signal, eventually, in_parallel};

use crate::harness::scenarios;
use crate::support::{
    Iperf, connects, defaults, flood, is_native, mesh, ping_both, quiet, refused, wait_connections,
    wait_lost,
};

scenarios![
    EVERY Pair(either_side_may_start_first),
    EVERY Pair(iperf3_survives_a_restart_of_either_daemon) CORE,
    EVERY Pair(a_receiver_paused_under_a_flood_keeps_its_connection),
    EVERY Pair(a_silent_peer_stalls_and_is_then_closed),
    EVERY Pair(a_few_packets_wait_for_a_peer_that_connects),
    EVERY Trio(joint_restarts_leak_nothing),
];

fn either_side_may_start_first(a: &Host, b: &Host) -> Result<()> {
    for (early, late, signal) in [(a, b, Signal::SIGTERM), (b, a, Signal::SIGINT)] {
        let start = |host| Daemon::start(host, Config::mesh(host, [a, b]).tuning("lanes", 1));
        let first = start(early)?;
        first.wait_for("a failed call", |status| {
            ensure!(status.at("/peers/0/last_error")?.is_string(), "there is no last error");
            Ok(())
        })?;
        refused(early, "rctun wait rct0 --timeout 0")?;
        let mut daemons = [first, start(late)?];
        early.run("rctun wait rct0")?;
        ping_both(early, late)?;
        for daemon in &daemons {
            daemon.wait_for("one queue pair", |status| status.expect("/queue_pairs", 1))?;
        }
        for daemon in &mut daemons {
            daemon.stop_with(signal)?;
            daemon.host.run("test ! -e /sys/class/net/rct0 -a ! -e /run/rctun/rct0.sock")?;
        }
    }
    Ok(())
}

fn iperf3_survives_a_restart_of_either_daemon(a: &Host, b: &Host) -> Result<()> {
    let mut daemons = mesh([a, b], defaults)?;
    let stream = Iperf::start(a, b)?;
    for daemon in &mut daemons {
        daemon.stop()?;
        daemon.start_again()?;
        daemon.wait_up()?;
        stream.still_flows()?;
    }
    Ok(())
}

/// On iWARP, one send too many for the posted receives would end the connection.
fn a_receiver_paused_under_a_flood_keeps_its_connection(a: &Host, b: &Host) -> Result<()> {
    let [on_a, on_b] = mesh([a, b], |_, config| config.tuning("lanes", 1))?;
    let flood = flood(a, b)?;
    on_b.wait_for("the flood", |status| {
        status.expect_at_least("/peers/0/traffic/rx_packets", 100)
    })?;
    let before = (connects(&on_a, b)?, connects(&on_b, a)?);
    on_b.signal(Signal::SIGSTOP)?;
    thread::sleep(Duration::from_secs(10));
    on_a.peer(b)?.expect("/state", "stalled")?;
    on_b.signal(Signal::SIGCONT)?;
    drop(flood);
    reach(a, b.tunnel())?;
    Transfer::run(a, b, b.tunnel(), 1)?;
    ensure!((connects(&on_a, b)?, connects(&on_b, a)?) == before, "the connection was replaced");
    let status = on_a.status()?;
    let dropped = status.count("/drops/queue_full")? + status.count("/kernel_drops")?;
    ensure!(dropped > 0, "the flood's drops were not counted");
    Ok(())
}

fn a_silent_peer_stalls_and_is_then_closed(a: &Host, b: &Host) -> Result<()> {
    let [on_a, on_b] = mesh([a, b], |_, config| config.tuning("dead-timeout", 4))?;
    on_b.signal(Signal::SIGSTOP)?;
    wait_lost(&on_a, b)?;
    wait_connections(&on_a, b, 0, |_| Ok(()))?;
    on_b.signal(Signal::SIGCONT)?;
    on_a.wait_up()?;
    reach(a, b.tunnel())
}

/// b is frozen, not absent, so that a's call is under way for as long as the test needs.
fn a_few_packets_wait_for_a_peer_that_connects(a: &Host, b: &Host) -> Result<()> {
    let on_b = Daemon::start(b, quiet(b, Config::mesh(b, [a, b])))?;
    on_b.wait_for("a listener", |status| status.at("/listeners/0").map(drop))?;
    // On a busy machine the daemon's patience may end before the thaw, and that is no fault.
    eventually("a packet to wait", || {
        on_b.signal(Signal::SIGSTOP)?;
        let _on_a = Daemon::start(a, quiet(a, Config::mesh(a, [a, b])))?;
        let route = format!("ip route get {}", b.tunnel());
        eventually("the route", || a.run(&route))?;
        let (pinged, thawed) = thread::scope(|scope| {
            let pinger = scope.spawn(|| ping(a, b.tunnel(), "-W 5"));
            thread::sleep(Duration::from_millis(500));
            let thawed = on_b.signal(Signal::SIGCONT);
            (pinger.join().expect("ping does not panic"), thawed)
        });
        thawed.and(pinged)
    })
}

/// a and b restart together, so their calls cross. c runs throughout, and would gather any leak.
fn joint_restarts_leak_nothing(a: &Host, b: &Host, c: &Host) -> Result<()> {
    let small = |_: &Host, config: Config| {
        config.tuning("lanes", 2).tuning("send-buffers", 16).tuning("receive-buffers", 0)
    };
    let mut daemons = mesh([a, b, c], small)?;
    let settle = |daemons: &[Daemon]| {
        in_parallel(daemons, |daemon| {
            daemon.wait_up()?;
            daemon.wait_for("a queue pair per lane and peer", |it| it.expect("/queue_pairs", 4))?;
            daemon.descriptors()
        })
    };
    let descriptors = settle(&daemons)?;
    let receives = daemons[2].status()?.count("/devices/0/receive_buffers")?;
    for _ in 0..restarts(a)? {
        in_parallel(&mut daemons[..2], |daemon| daemon.stop())?;
        in_parallel(&mut daemons[..2], |daemon| daemon.start_again())?;
        a.run("rctun wait rct0")?;
    }
    eventually("no descriptor to be left over", || {
        let now = settle(&daemons)?;
        ensure!(now == descriptors, "{now:?} descriptors, and {descriptors:?} at first");
        Ok(())
    })?;
    [(a, b), (b, c), (c, a)].into_iter().try_for_each(|(from, to)| ping_both(from, to))?;

    let [on_a, on_b, on_c] = &mut daemons;
    on_a.stop()?;
    on_b.stop()?;
    on_c.wait_for("whole pools", Report::whole_pools)?;
    // A connection overlaps the one that it replaces, and pools shrink only later.
    let pools = on_c.status()?.list("/devices")?;
    let now = pools.first().map_or(Ok(0), |it| it.count("/receive_buffers"))?;
    // The two transmit pools take as much memory as 512 receives.
    ensure!(now <= 2 * receives + 512, "the pools have kept growing");
    if !is_native(c) {
        let script = "test $(rdma resource show qp | grep -c 'type RC') = 0";
        eventually("the kernel to hold no queue pair", || c.run(script))?;
    }
    Ok(())
}

/// A restart takes a second under emulation, so guests do fewer unless asked.
fn restarts(host: &Host) -> Result<u32> {
    match std::env::var("RCTUN_LAB_RESTARTS") {
        Ok(count) => Ok(count.parse()?),
        Err(_) => Ok(if is_native(host) { 100 } else { 10 }),
    }
}
