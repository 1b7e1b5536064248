//! `encrypt`: what the wire shows, and moving a running network over.

use std::net::IpAddr;

use anyhow::{Result, ensure};
use rctun_lab::traffic::{Transfer, exchange, ping, reach};
use rctun_lab::{Config, Daemon, Host, Release, Signal, eventually};

use crate::harness::scenarios;
use crate::matrix;
use crate::support::{
    capture, connects, exits_with, keyed, mentions, mentions_all, mesh, ping_both, share_a_key,
    under_traffic,
};

scenarios![
    EVERY Pair(the_wire_shows_a_marker_only_without_encryption) CORE,
    EVERY SmpPair(the_matrix_runs_on_two_lanes_and_writes_are_turned_off),
    RXE Pair(the_matrix_runs_with_the_set_up_over_tcp),
    EVERY Pair(keys_change_under_load_without_a_loss),
    EVERY Released(a_network_with_a_released_node_moves_to_required),
    EVERY Pair(members_encrypt_and_bench_shows_the_cost),
    ALL_BUT_RXE Pair(a_message_that_is_changed_on_the_wire_is_not_delivered),
    NATIVE Pair(the_kernel_will_not_dump_a_daemon_with_a_key),
];

fn required(host: &Host, config: Config) -> Config {
    keyed(host, config).interface("encrypt", "require")
}

fn wait_encrypted(daemon: &Daemon, is_encrypted: bool) -> Result<()> {
    daemon.wait_for(&format!("encrypted to be {is_encrypted}"), |status| {
        status.expect("/peers/0/state", "up").and(status.expect("/peers/0/encrypted", is_encrypted))
    })
}

fn the_wire_shows_a_marker_only_without_encryption(a: &Host, b: &Host) -> Result<()> {
    const MARKER: &str = "seen on the wire";
    let pattern = String::from_iter(MARKER.bytes().map(|byte| format!("{byte:02x}")));
    share_a_key(&[a, b])?;
    for (encrypt, is_shown) in [("off", true), ("require", false)] {
        let seen = capture(a, "eth0", MARKER, || {
            let _daemons =
                mesh([a, b], |host, config| keyed(host, config).interface("encrypt", encrypt))?;
            for size in [100, 60_000] {
                ping(a, b.tunnel(), &format!("-p {pattern} -s {size}"))?;
                ping(
                    b,
                    "ff02::1".parse::<IpAddr>()?,
                    &format!("-L -I rct0 -p {pattern} -s {size}"),
                )?;
            }
            Ok(())
        })?;
        seen.expect_at_least("/bytes", 4 * 60_000)?;
        ensure!((seen.count("/marked")? > 0) == is_shown, "with encrypt = {encrypt}: {seen}");
    }
    Ok(())
}

fn the_matrix_runs_on_two_lanes_and_writes_are_turned_off(a: &Host, b: &Host) -> Result<()> {
    share_a_key(&[a, b])?;
    let [on_a, _on_b] = matrix::run([a, b], 1, |host, config| {
        required(host, config).tuning("lanes", 2).tuning("bulk", "write")
    })?;
    let status = on_a.status()?;
    status.expect("/peers/0/traffic/tx_writes", 0)?;
    status.expect_words("/warnings/0", "off on encrypted connections")?;
    status.expect_at_least("/devices/0/fragments_recycled", 1)?;
    let cipher = "aegis-256x2";
    status.expect("/peers/0/cipher", cipher)?;
    mentions(&a.run("rctun status")?, &format!("encrypted: {cipher}"))?;
    mentions_all(
        &a.run("rctun metrics")?,
        &["rctun_peer_encrypted{", &format!("cipher=\"{cipher}\"}} 1")],
    )
}

fn the_matrix_runs_with_the_set_up_over_tcp(a: &Host, b: &Host) -> Result<()> {
    share_a_key(&[a, b])?;
    let [on_a, _on_b] =
        matrix::run([a, b], 1, |host, config| required(host, config).interface("setup", "tcp"))?;
    wait_encrypted(&on_a, true)?;
    on_a.peer(b)?.expect("/connections/0/setup", "tcp")
}

fn keys_change_under_load_without_a_loss(a: &Host, b: &Host) -> Result<()> {
    share_a_key(&[a, b])?;
    let [on_a, _on_b] = mesh([a, b], |host, config| {
        required(host, config).tuning("packing", false).tuning("lanes", 1)
    })?;
    let before = connects(&on_a, b)?;
    (0..6).try_for_each(|_| exchange(a, b, b.tunnel(), 2800, "--window 32 --sizes 64"))?;
    on_a.wait_for("new keys", |status| {
        status.expect_at_least("/peers/0/connections/0/key_changes", 2)
    })?;
    ensure!(connects(&on_a, b)? == before, "the connection was replaced");
    Ok(())
}

/// The steps of `docs/security.md`, with b still on a release at the start.
fn a_network_with_a_released_node_moves_to_required(
    a: &Host,
    b: &Host,
    release: &Release,
) -> Result<()> {
    share_a_key(&[a, b])?;
    let unset = |host| keyed(host, Config::mesh(host, [a, b]));
    let with = |host, encrypt: &str| unset(host).interface("encrypt", encrypt);
    let mut on_b = Daemon::start_program(b, &release.program, unset(b))?;

    // Too early a `require` lets nothing through, and says why.
    let mut on_a = Daemon::start(a, with(a, "require"))?;
    on_a.wait_for("a refusal", |status| {
        status.expect_words("/peers/0/last_error", "encryption is required here")
    })?;
    exits_with(b, &format!("ping -c 1 -W 1 {}", a.tunnel()), 1)?;
    on_a.peer(b)?.expect("/traffic/rx_packets", 0)?;
    on_a.reload(with(a, "off"))?;
    reach(b, a.tunnel())?;

    under_traffic(a, b, || {
        on_a.reload(unset(a))?;
        wait_encrypted(&on_a, false)?;
        eventually("doctor's warning", || {
            let doctor =
                a.try_run(&format!("rctun doctor {}", Daemon::FILE), rctun_lab::PATIENCE)?;
            mentions(&doctor.stdout, "is not encrypted")
        })
    })?;
    under_traffic(a, b, || {
        // The upgrade alone turns encryption on.
        on_b.stop()?;
        on_b = Daemon::start(b, unset(b))?;
        [&on_a, &on_b].into_iter().try_for_each(|daemon| wait_encrypted(daemon, true))?;
        let before = connects(&on_a, b)?;
        on_a.reload(with(a, "require"))?;
        on_b.reload(with(b, "require"))?;
        ping_both(a, b)?;
        ensure!(connects(&on_a, b)? == before, "an encrypted connection was replaced");
        Ok(())
    })
}

fn members_encrypt_and_bench_shows_the_cost(a: &Host, b: &Host) -> Result<()> {
    share_a_key(&[a, b])?;
    let config = Config::member(a).interface("encrypt", "require");
    let daemons = [Daemon::start(a, config.clone())?, Daemon::start(b, config)?];
    a.run("rctun wait rct0 --peer b")?;
    let server = b.spawn("exec rctun bench --server")?;
    eventually("the server", || mentions(&server.peek()?.stdout, "Listening"))?;
    let report = a.run("rctun bench b --only tunnel --seconds 0.2")?;
    mentions_all(&report, &["Encryption is on", "cores to send"])?;
    wait_encrypted(&daemons[0], true)
}

/// On RoCE the device's own checksum would drop the changed packet before the daemon saw it.
fn a_message_that_is_changed_on_the_wire_is_not_delivered(a: &Host, b: &Host) -> Result<()> {
    share_a_key(&[a, b])?;
    let [_on_a, on_b] = mesh([a, b], required)?;
    let transfer = Transfer::endless(a, b, b.tunnel())?;
    b.run(
        "nft 'add table ip lab; add chain ip lab in { type filter hook prerouting priority 0; };
         add rule ip lab in iif eth0 meta length > 900 @th,1600,64 set 0'",
    )?;
    exits_with(a, &format!("ping -c 1 -W 1 -s 1000 {}", b.tunnel()), 1)?;
    on_b.wait_for("a bad seal", |status| status.expect_at_least("/drops/bad_seal", 1))?;
    b.run("nft delete table ip lab")?;
    on_b.wait_logged("fails authentication")?;
    transfer.finish()
}

fn the_kernel_will_not_dump_a_daemon_with_a_key(a: &Host, b: &Host) -> Result<()> {
    share_a_key(&[a])?;
    let plain = Config::mesh(a, [a, b]);
    for (config, is_dumpable) in [(plain.clone(), true), (keyed(a, plain), false)] {
        a.put(Daemon::FILE, config.to_string())?;
        // The kernel gives the files in /proc of a process that it will not dump to root.
        let daemon = a.spawn(&format!(
            "exec setpriv --regid 65534 --clear-groups rctun run {}",
            Daemon::FILE
        ))?;
        a.run("rctun wait rct0 --count 0")?;
        let group: u32 = a.read(&format!("stat -c %g /proc/{}/environ", daemon.pid()))?;
        ensure!((group == 65_534) == is_dumpable, "its files belong to group {group}");
        daemon.signal(Signal::SIGTERM)?;
        daemon.finish()?;
    }
    Ok(())
}
