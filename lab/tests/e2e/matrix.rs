//! One matrix of traffic, repeated under each setting that changes the way of a packet.

use anyhow::{Result, ensure};
use rctun_lab::traffic::{Transfer, exchange, ping};
use rctun_lab::{Config, Daemon, Fabric, Host};

use crate::harness::scenarios;
use crate::support::{
    both_families, defaults, is_native, kernel, mesh, offloads_tunnels, wait_connections,
};

scenarios![
    EVERY Pair(with_the_defaults) CORE,
    EVERY Pair(with_flat_buffers_and_no_packing),
    EVERY Pair(with_offloads_on_one_side),
    EVERY Pair(with_the_smallest_windows_and_pools) CORE,
    EVERY Pair(over_an_ipv6_underlay),
    VERBS Pair(with_rdma_write) CORE,
    EVERY SmpPair(with_two_lanes),
    EVERY SmpPair(with_unequal_lanes),
];

/// The largest ping, hashed TCP each way and ordered UDP, over both IP versions.
fn matrix(a: &Host, b: &Host, mebibytes: u32) -> Result<()> {
    let mebibytes = if is_native(a) { 8 * mebibytes } else { mebibytes };
    ping(a, b.tunnel(), "-M do -s 65492")?;
    ping(b, a.tunnel6(), "-M do -s 65472")?;
    for (from, to) in [(a, b), (b, a)] {
        both_families(to).into_iter().try_for_each(|ip| Transfer::run(from, to, ip, mebibytes))?;
    }
    let options = "--flows 4 --window 16 --sizes 7,64,1472,9000,200,65000,1024";
    exchange(a, b, b.tunnel(), 70, options)?;
    exchange(b, a, a.tunnel6(), 70, options)
}

/// Runs the matrix, which must cost no connection and no packet.
pub fn run<'a>(
    [a, b]: [&'a Host; 2],
    mebibytes: u32,
    adjust: impl Fn(&Host, Config) -> Config,
) -> Result<[Daemon<'a>; 2]> {
    let daemons = mesh([a, b], adjust)?;
    matrix(a, b, mebibytes)?;
    for daemon in &daemons {
        let status = daemon.status()?;
        for reason in ["malformed", "connection_lost", "no_buffer", "tun_refused", "too_big"] {
            status.expect(&format!("/drops/{reason}"), 0)?;
        }
    }
    Ok(daemons)
}

fn with_the_defaults(a: &Host, b: &Host) -> Result<()> {
    let [on_a, _on_b] = run([a, b], 12, defaults)?;
    let status = on_a.status()?;
    let (kind, transport) = match a.plan().fabric {
        Fabric::Rxe => ("RoCE", "rdma"),
        Fabric::Siw => ("iWARP", "rdma"),
        Fabric::Native => ("TCP", "tcp"),
    };
    status.expect("/devices/0/kind", kind)?;
    status.expect("/peers/0/connections/0/transport", transport)?;
    status.expect("/peers/0/connections/0/kind", kind)?;
    status.expect("/peers/0/connections/0/port", 1)?;
    status.expect("/peers/0/connections/0/path_mtu", (kind == "RoCE").then_some(4096))?;
    status.expect("/peers/0/mtu", 65_520)?;
    let mut offloads = vec!["checksum", "tso"];
    offloads.extend((kernel(a)? >= 602).then_some("uso"));
    offloads.extend(offloads_tunnels(a)?.then_some("udp-tunnel"));
    status.expect("/peers/0/offloads", offloads)?;
    status.expect("/peers/0/traffic/tx_writes", 0)?;
    status.expect("/drops/foreign_source", 0)?;
    status.expect_at_least("/peers/0/traffic/rx_bytes", 24 << 20)
}

fn with_flat_buffers_and_no_packing(a: &Host, b: &Host) -> Result<()> {
    let [on_a, _on_b] = run([a, b], 1, |_, config| {
        config.tuning("scatter-entries", 1).tuning("packing", false).tuning("busy-poll", "never")
    })?;
    on_a.status()?.expect("/devices/0/layout/fragments", 0)
}

fn with_offloads_on_one_side(a: &Host, b: &Host) -> Result<()> {
    let [on_a, _on_b] =
        run([a, b], 1, |host, config| config.tuning("offload", host.name() == "a"))?;
    ensure!(on_a.peer(b)?.list("/offloads")?.is_empty(), "b is sent offloaded frames");
    Ok(())
}

fn with_the_smallest_windows_and_pools(a: &Host, b: &Host) -> Result<()> {
    let [on_a, _on_b] = run([a, b], 1, |_, config| {
        config.tuning("window", 4).tuning("send-buffers", 16).tuning("receive-buffers", 0)
    })?;
    on_a.status()?.expect("/peers/0/connections/0/window", 4)
}

fn over_an_ipv6_underlay(a: &Host, b: &Host) -> Result<()> {
    let [on_a, _on_b] = run([a, b], 1, |_, config| {
        let endpoint = |host: &Host| host.address6(0).to_string();
        config.peer(a, "endpoint", endpoint(a)).peer(b, "endpoint", endpoint(b))
    })?;
    on_a.peer(b)?.expect_words("/connections/0/remote", &b.address6(0).to_string())
}

fn with_rdma_write(a: &Host, b: &Host) -> Result<()> {
    let [on_a, _on_b] = run([a, b], 2, |_, config| config.tuning("bulk", "write"))?;
    let peer = on_a.peer(b)?;
    peer.expect("/connections/0/bulk", "write")?;
    peer.expect_at_least("/traffic/tx_writes", 32)?;
    peer.expect_at_least("/traffic/rx_writes", 32)
}

fn with_two_lanes(a: &Host, b: &Host) -> Result<()> {
    let [on_a, _on_b] = run([a, b], 1, |_, config| config.tuning("lanes", 2))?;
    wait_connections(&on_a, b, 2, |it| it.expect("/lane", it.count("/index")?))
}

fn with_unequal_lanes(a: &Host, b: &Host) -> Result<()> {
    let [on_a, on_b] = run([a, b], 1, |host, config| config.tuning("lanes", 1 + host.number()))?;
    wait_connections(&on_a, b, 3, |it| it.expect("/lane", it.count("/index")? % 2))?;
    wait_connections(&on_b, a, 3, |it| it.expect("/lane", it.count("/index")?))
}
