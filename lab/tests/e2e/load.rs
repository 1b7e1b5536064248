//! Bursts, and more flows than a lane has transmit buffers.

use anyhow::{Result, ensure};
use rctun_lab::traffic::{Crowd, Sink, reach};
use rctun_lab::{Config, Daemon, Host, Signal};

use crate::harness::scenarios;
use crate::support::{defaults, is_native, mesh};

scenarios![
    EVERY Pair(a_burst_that_finds_the_daemon_away_arrives_whole),
    EVERY Pair(a_burst_of_jumbo_datagrams_waits_for_a_slow_peer) CORE,
    EVERY Pair(a_large_write_wakes_an_idle_member_without_loss),
    EVERY Pair(hundreds_of_flows_find_room_and_give_it_back),
];

fn expect_no_lack_of_room(daemon: &Daemon) -> Result<()> {
    let status = daemon.status()?;
    status.expect("/drops/queue_full", 0).and(status.expect("/kernel_drops", 0))
}

/// Sends 1,000 datagrams from a to b while `paused` is stopped.
fn burst_while_paused(a: &Host, b: &Host, paused: &Daemon, size: u16) -> Result<()> {
    reach(a, b.tunnel())?;
    let sink = Sink::start(b, b.tunnel(), 1000)?;
    paused.signal(Signal::SIGSTOP)?;
    sink.fill(a, &format!("--sizes {size}"))?;
    paused.signal(Signal::SIGCONT)?;
    sink.check()
}

fn a_burst_that_finds_the_daemon_away_arrives_whole(a: &Host, b: &Host) -> Result<()> {
    let [on_a, _on_b] = mesh([a, b], defaults)?;
    burst_while_paused(a, b, &on_a, 100)?;
    expect_no_lack_of_room(&on_a)
}

fn a_burst_of_jumbo_datagrams_waits_for_a_slow_peer(a: &Host, b: &Host) -> Result<()> {
    let [on_a, on_b] = mesh([a, b], |_, config| config.tuning("lanes", 1))?;
    burst_while_paused(a, b, &on_b, 8000)?;
    expect_no_lack_of_room(&on_a)
}

fn a_large_write_wakes_an_idle_member_without_loss(a: &Host, b: &Host) -> Result<()> {
    Config::share_a_key([a, b])?;
    let [on_a, on_b] = [a, b].map(|host| Daemon::start(host, Config::member(a)));
    let (on_a, on_b) = (on_a?, on_b?);
    on_a.wait_for("an idle member", |status| status.expect("/peers/0/state", "idle"))?;
    // As much as a TCP flow's widest window, all of which has to wait for the connection.
    let sink = Sink::start(b, b.tunnel(), 64)?;
    on_b.signal(Signal::SIGSTOP)?;
    sink.fill(a, "--sizes 65000")?;
    on_b.signal(Signal::SIGCONT)?;
    sink.check()?;
    expect_no_lack_of_room(&on_a)
}

fn hundreds_of_flows_find_room_and_give_it_back(a: &Host, b: &Host) -> Result<()> {
    Config::share_a_key([a, b])?;
    let [on_a, _on_b] = mesh([a, b], |_, config| {
        config.interface("key-file", Config::KEY_FILE).tuning("lanes", 1)
    })?;
    let flows = if is_native(a) { 500 } else { 200 };
    let crowd = Crowd::start(a, b, b.tunnel(), flows, "cubic")?;
    on_a.wait_for("more than the transmit pool to wait", |status| {
        status.expect_at_least("/peers/0/queue/bytes", 20 << 20)
    })?;
    let loaded = on_a.memory_kib("RssAnon")?;
    reach(a, b.tunnel())?;
    on_a.wait_for("marks", |status| status.expect_at_least("/peers/0/queue/marks", 1))?;
    expect_no_lack_of_room(&on_a)?;
    drop(crowd);
    on_a.wait_for("the memory to go back", |_| {
        let kept = on_a.memory_kib("RssAnon")?;
        ensure!(kept + (12 << 10) < loaded, "{kept} of {loaded} KiB are kept");
        Ok(())
    })
}
