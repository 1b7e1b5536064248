//! Memory goes back to the system after load, and when the last connection closes.

use anyhow::{Result, ensure};
use rctun_lab::traffic::{Transfer, exchange};
use rctun_lab::{Config, Daemon, Host, eventually};

use crate::harness::scenarios;
use crate::support::{connects, is_native, mesh, quiet};

scenarios![
    EVERY Pair(a_pool_shrinks_after_load_and_still_carries_every_size),
    EVERY Pair(a_node_without_connections_gives_back_its_buffers),
];

/// What a daemon may keep of its heap, and of the buffers that a lane reads its TUN into.
const SLACK_KIB: u64 = 3 << 10;

fn one_lane(host: &Host, config: Config) -> Config {
    quiet(host, config).tuning("lanes", 1)
}

fn receives(daemon: &Daemon) -> Result<u64> {
    daemon.status()?.sum("/devices", "/receive_buffers")
}

/// Sends bursts until the daemon's pool has grown, and its resident memory by more than the slack.
fn load(from: &Host, daemon: &Daemon) -> Result<()> {
    // The first few packets may have widened a window already.
    eventually("a small pool", || {
        let receives = receives(daemon)?;
        ensure!(receives <= 60, "{receives} receives");
        Ok(())
    })?;
    let (to, before) = (daemon.host.tunnel(), daemon.memory_kib("RssAnon")?);
    eventually("the pool to grow", || {
        from.run(&format!("probe udp-send {to}:9 --count 200 --sizes 60000"))?;
        let (receives, kib) = (receives(daemon)?, daemon.memory_kib("RssAnon")?);
        ensure!(receives > 60 && kib > before + SLACK_KIB, "{receives} receives, {kib} KiB");
        Ok(())
    })
}

fn wait_for_memory(daemon: &Daemon, field: &str, most_kib: u64) -> Result<()> {
    eventually(&format!("{field} to fall to {most_kib} KiB"), || {
        let kib = daemon.memory_kib(field)?;
        ensure!(kib <= most_kib, "it is {kib}");
        Ok(())
    })
}

fn a_pool_shrinks_after_load_and_still_carries_every_size(a: &Host, b: &Host) -> Result<()> {
    let [on_a, _on_b] = mesh([a, b], one_lane)?;
    let (first, connections) = (receives(&on_a)?, connects(&on_a, b)?);
    let (resident, pinned) = (on_a.memory_kib("RssAnon")?, on_a.memory_kib("VmPin")?);
    load(b, &on_a)?;
    eventually("the pool to shrink", || {
        b.run(&format!("ping -n -q -c 1 -W 20 -s 60000 {} && sleep 0.5", a.tunnel()))?;
        let now = receives(&on_a)?;
        ensure!(now <= first, "it has {now} receives, and had {first}");
        Ok(())
    })?;
    wait_for_memory(&on_a, "RssAnon", resident + SLACK_KIB)?;
    wait_for_memory(&on_a, "VmPin", pinned)?;

    exchange(b, a, a.tunnel(), 40, "--window 4 --sizes 64,5000,30000,60000")?;
    Transfer::run(b, a, a.tunnel(), 2)?;
    ensure!(connects(&on_a, b)? == connections, "the connection was replaced");
    on_a.status()?.expect("/drops/no_buffer", 0)
}

fn a_node_without_connections_gives_back_its_buffers(a: &Host, b: &Host) -> Result<()> {
    let (alone, paired) = (one_lane(a, Config::mesh(a, [])), one_lane(a, Config::mesh(a, [b])));
    let mut on_a = Daemon::start(a, alone.clone())?;
    let _on_b = Daemon::start(b, one_lane(b, Config::mesh(b, [a])))?;
    on_a.wait_for("a listener", |status| status.at("/listeners/0").map(drop))?;
    let (resident, pinned) = (on_a.memory_kib("RssAnon")?, on_a.memory_kib("VmPin")?);

    on_a.reload(paired.clone())?;
    on_a.wait_up()?;
    load(b, &on_a)?;
    Transfer::run(a, b, b.tunnel(), 2)?;
    if !is_native(a) {
        let loaded = on_a.memory_kib("RssAnon")?;
        ensure!(loaded > resident + (16 << 10), "the transmit pool is not resident: {loaded} KiB");
    }

    on_a.reload(alone)?;
    wait_for_memory(&on_a, "RssAnon", resident + SLACK_KIB)?;
    wait_for_memory(&on_a, "VmPin", pinned)?;
    on_a.wait_for("no device in use", |status| {
        ensure!(status.list("/devices")?.is_empty(), "{status}");
        Ok(())
    })?;

    // The device has to send from the transmit pool's new pages.
    on_a.reload(paired)?;
    on_a.wait_up()?;
    Transfer::run(a, b, b.tunnel(), 2)?;
    Transfer::run(b, a, a.tunnel(), 2)
}
