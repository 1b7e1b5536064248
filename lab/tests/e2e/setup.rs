//! `setup = "tcp"`: the handshake goes over one wire, and the packets over the other.

use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use rctun_lab::traffic::{Transfer, reach};
use rctun_lab::{Config, Daemon, Fabric, Host, Report, eventually, in_parallel};

use crate::harness::scenarios;
use crate::matrix;
use crate::support::{
    FOLDER, Iperf, KEY_FILE, block, connects, exits_with, give_keys, keyed, mentions, mentions_all,
    mesh, ping_both, share_a_key, unblock, under_traffic, wait_connections, wait_lost, wait_spread,
};

scenarios![
    RXE Pair(the_matrix_runs_without_rdma_cm) CORE,
    RXE Pair(two_lanes_write_with_a_lower_path_mtu),
    RXE Pair(both_ports_are_used_and_a_dead_one_is_left),
    RXE Pair(a_rail_that_works_one_way_displaces_no_connection),
    RXE Pair(traffic_outlasts_the_handshakes_network_but_not_the_peer),
    RXE Pair(the_device_is_removed_and_made_again),
    RXE Pair(each_wrong_setting_is_named),
    RXE Pair(init_doctor_and_bench_know_it),
    RXE Pair(a_peer_without_the_setting_is_reached_by_rdma_cm),
    SIW Pair(iwarp_is_refused_with_the_reason),
];

/// The endpoints are on eth1.
pub fn on_every_port(a: &Host, b: &Host, config: Config) -> Config {
    let config = config.interface("setup", "tcp");
    [a, b]
        .into_iter()
        .fold(config, |it, host| it.peer(host, "endpoint", host.address(1).to_string()))
}

pub fn on_rxe0(a: &Host, b: &Host, config: Config) -> Config {
    on_every_port(a, b, config).interface("devices", ["rxe0:1"])
}

pub fn without_rdma_cm(hosts: [&Host; 2], body: impl FnOnce() -> Result<()>) -> Result<()> {
    in_parallel(hosts, |host| eventually("rdma_ucm to go", || host.run("modprobe -r rdma_ucm")))?;
    body()?;
    in_parallel(hosts, |host| host.run("test ! -e /sys/module/rdma_ucm; modprobe rdma_ucm"))
        .map(drop)
}

fn the_matrix_runs_without_rdma_cm(a: &Host, b: &Host) -> Result<()> {
    share_a_key(&[a, b])?;
    without_rdma_cm([a, b], || {
        let on_eth1 = || a.read::<u64>("cat /sys/class/net/eth1/statistics/rx_bytes");
        let before = on_eth1()?;
        let [on_a, _on_b] = matrix::run([a, b], 2, |host, it| keyed(host, on_rxe0(a, b, it)))?;
        ensure!(on_eth1()? - before < 64 << 10, "packets took the handshake's wire");
        ensure!(on_a.status()?.list("/warnings")?.is_empty());
        wait_connections(&on_a, b, 1, |it| {
            it.expect("/transport", "rdma")?;
            it.expect("/setup", "tcp")?;
            it.expect("/device", "rxe0")?;
            it.expect("/path_mtu", 4096)
        })
    })
}

/// The endpoints are ones that rdma_cm could use too. b names its port by GUID.
fn two_lanes_write_with_a_lower_path_mtu(a: &Host, b: &Host) -> Result<()> {
    let guid = b.run("cut -d: -f5- /sys/class/infiniband/rxe0/ports/1/gids/0")?;
    let daemons = matrix::run([a, b], 1, |host, config| {
        let config = config.interface("setup", "tcp").tuning("lanes", 2).tuning("bulk", "write");
        match host.name() {
            "a" => config.interface("devices", "rxe0").interface("path-mtu", 2048),
            _ => config.interface("devices", guid.trim()).interface("pkey", 0xffff),
        }
    })?;
    for (daemon, peer) in daemons.iter().zip([b, a]) {
        wait_connections(daemon, peer, 2, |it| {
            it.expect("/setup", "tcp").and(it.expect("/path_mtu", 2048))
        })?;
        daemon.peer(peer)?.expect_at_least("/traffic/rx_writes", 16)?;
    }
    Ok(())
}

/// First the wire is cut, and then each rail in turn silently loses RDMA alone.
fn both_ports_are_used_and_a_dead_one_is_left(a: &Host, b: &Host) -> Result<()> {
    let [on_a, _on_b] = mesh([a, b], |_, config| on_every_port(a, b, config).tuning("lanes", 2))?;
    let on_devices = |devices| {
        wait_spread(&on_a, b, "device", devices)?;
        wait_connections(&on_a, b, 2, |_| Ok(()))
    };
    on_devices(&["rxe0", "rxe1"])?;
    let stream = Iperf::start(a, b)?;
    b.set_link(0, false)?;
    on_devices(&["rxe1"])?;
    stream.still_flows()?;
    b.set_link(0, true)?;
    on_devices(&["rxe0", "rxe1"])?;
    for (wire, other) in [("eth0", &["rxe1"]), ("eth1", &["rxe0"])] {
        block(b, &format!("iifname {wire} udp dport 4791"))?;
        on_devices(other)?;
        stream.still_flows()?;
        unblock(b)?;
        on_devices(&["rxe0", "rxe1"])?;
    }
    Ok(())
}

/// One node keeps calling on the dead rail. In one round its messages arrive, and no answer does.
fn a_rail_that_works_one_way_displaces_no_connection(a: &Host, b: &Host) -> Result<()> {
    const SEVERAL_CALLS: Duration = Duration::from_secs(12);
    let [on_a, on_b] = mesh([a, b], |_, config| on_every_port(a, b, config))?;
    let counts = || anyhow::Ok([connects(&on_a, b)?, connects(&on_b, a)?]);
    for deaf in [b, a] {
        wait_spread(&on_a, b, "device", &["rxe0", "rxe1"])?;
        block(deaf, "iifname eth1 udp dport 4791")?;
        eventually("the connections to stay", || {
            let before = counts()?;
            thread::sleep(SEVERAL_CALLS);
            ensure!(counts()? == before, "they have been replaced");
            Ok(())
        })?;
        wait_connections(&on_a, b, 2, |it| it.expect("/device", "rxe0"))?;
        unblock(deaf)?;
    }
    Ok(())
}

fn traffic_outlasts_the_handshakes_network_but_not_the_peer(a: &Host, b: &Host) -> Result<()> {
    let patient = |config: Config| config.tuning("keepalive", false);
    let [on_a, mut on_b] = mesh([a, b], |_, config| patient(on_rxe0(a, b, config)))?;
    b.set_link(1, false)?;
    Transfer::run(a, b, b.tunnel(), 2)?;
    b.set_link(1, true)?;
    on_a.peer(b)?.expect("/state", "up")?;
    on_b.stop()?;
    wait_lost(&on_a, b)?;
    on_b.start_again()?;
    reach(a, b.tunnel())
}

/// With `"auto"`, one port takes both kinds of call, and TCP stands in meanwhile.
fn the_device_is_removed_and_made_again(a: &Host, b: &Host) -> Result<()> {
    let [_on_a, on_b] =
        mesh([a, b], |_, config| on_rxe0(a, b, config).interface("transport", "auto"))?;
    under_traffic(a, b, || {
        wait_spread(&on_b, a, "device", &["rxe0"])?;
        b.run(&Fabric::Rxe.remove_device(0))?;
        wait_spread(&on_b, a, "device", &["tcp"])?;
        on_b.wait_for("a warning", |status| {
            status.expect_words("/warnings", "no RDMA port rxe0:1")
        })?;
        b.run(&Fabric::Rxe.add_device(0))?;
        wait_connections(&on_b, a, 1, |it| {
            it.expect("/device", "rxe0").and(it.expect("/setup", "tcp"))
        })
    })
}

fn each_wrong_setting_is_named(a: &Host, b: &Host) -> Result<()> {
    share_a_key(&[a, b])?;
    let good = |host| keyed(host, on_rxe0(a, b, Config::mesh(host, [a, b])));
    let (on_a, mut on_b) = (Daemon::start(a, good(a))?, Daemon::start(b, good(b))?);
    on_b.wait_up()?;
    for (config, words) in [
        (good(b).interface("pkey", 0x8001), "not in partition 0x0001"),
        (good(b).interface("devices", "mlx5_0"), "no RDMA port mlx5_0:1"),
    ] {
        on_b.reload(config)?;
        on_a.wait_for(words, |status| status.expect_words("/peers/0/last_error", words))?;
        mentions(&exits_with(b, &format!("rctun doctor {}", Daemon::FILE), 69)?, words)?;
    }
    give_keys(b, &[&b.run("rctun genkey")?])?;
    on_b.reload(good(b))?;
    on_b.wait_for("a refusal", |status| status.expect_at_least("/refusals/wrong_key", 1))?;
    give_keys(b, &[&a.run(&format!("cat {KEY_FILE}"))?])?;
    on_b.reload(good(b))?;
    reach(a, b.tunnel())
}

fn init_doctor_and_bench_know_it(a: &Host, b: &Host) -> Result<()> {
    without_rdma_cm([a, b], || {
        let flags =
            "--address 198.51.100.1/24 --peer b=198.51.100.2@203.0.113.2 --setup tcp --device rxe0";
        let printed = a.run(&format!("{FOLDER} rctun init {flags}"))?;
        let for_b = printed.lines().find(|line| line.contains("rctun init")).unwrap_or_default();
        mentions_all(for_b, &["@203.0.113.1", "--setup tcp --device rxe0:1"])?;
        b.put("etc/rct0.key", a.run("cat etc/rct0.key")?)?;
        b.run(&format!("chmod 600 etc/rct0.key; {FOLDER} {for_b}"))?;
        let run = format!("{FOLDER} exec rctun run rct0 >>rctun.log 2>&1");
        let _daemons = [a.spawn(&run)?, b.spawn(&run)?];
        in_parallel([a, b], |host| host.run("rctun wait rct0"))?;
        mentions_all(
            &a.run(&format!("{FOLDER} rctun doctor"))?,
            &["over TCP, and use rxe0:1", "0 problems"],
        )?;

        let report = a.run(&format!("{FOLDER} rctun doctor --report"))?;
        mentions_all(
            &report,
            &["## rctun report", "libibverbs.so.1.", "max_sge 32", "fragment_bytes", "ok: rct0"],
        )?;
        ensure!(
            !report.contains(&a.run("grep -v '^#' etc/rct0.key")?[..16]),
            "the key is in the report"
        );

        let server = b.spawn("exec rctun bench --server")?;
        eventually("the server", || mentions(&server.peek()?.stdout, "Listening"))?;
        let bench = Report::parse(&a.run("rctun bench b --only rdma --seconds 0.3 --json")?)?;
        bench.expect_words("/paths/0/via", "rxe0")?;
        bench.expect_at_least("/paths/0/receive/bytes", 1)
    })
}

/// The node on a cannot call.
fn a_peer_without_the_setting_is_reached_by_rdma_cm(a: &Host, b: &Host) -> Result<()> {
    share_a_key(&[a, b])?;
    let _on_a = Daemon::start(a, keyed(a, Config::mesh(a, [b])).peer(b, "endpoint", ()))?;
    let on_b = Daemon::start(b, keyed(b, Config::mesh(b, [a])).interface("setup", "tcp"))?;
    on_b.wait_up()?;
    wait_spread(&on_b, a, "setup", &["rdma-cm"])?;
    ping_both(a, b)
}

fn iwarp_is_refused_with_the_reason(a: &Host, b: &Host) -> Result<()> {
    let on_a = Daemon::start(a, on_every_port(a, b, Config::mesh(a, [a, b])))?;
    let reason = "only rdma_cm can connect iWARP";
    on_a.wait_for("the reason", |status| {
        status
            .expect_words("/warnings", reason)
            .and(status.expect_words("/peers/0/last_error", reason))
    })?;
    mentions(&exits_with(a, &format!("rctun doctor {}", Daemon::FILE), 69)?, reason)
}
