//! A released daemon and a present one in the same network, as during a rolling upgrade.

use std::net::IpAddr;

use anyhow::{Result, ensure};
use rctun_lab::traffic::{Sink, Transfer, exchange, ping, reach};
use rctun_lab::{Config, Daemon, Host, Release, Signal, in_parallel};
use serde_json::Value;

use crate::harness::scenarios;
use crate::support::{
    connects, defaults, give_keys, is_native, join_groups, keyed, mentions, ping_both, quiet,
    under_traffic, wait_connections, with_addresses,
};

scenarios![
    EVERY Released(either_version_may_start_first),
    EVERY Released(either_version_calls_with_a_key),
    EVERY Released(either_version_joins_a_cluster_through_the_other),
    EVERY Released(bulk_tcp_crosses_both_ways),
    EVERY Released(bulk_tcp_crosses_the_smallest_windows),
    EVERY Released(bulk_tcp_crosses_with_rdma_write),
    EVERY Released(small_packets_and_broadcasts_cross_both_ways),
    EVERY Released(groups_floating_addresses_and_next_hops_work_with_a_release),
    EVERY Released(vxlan_crosses_both_ways),
    EVERY Released(transfers_survive_an_upgrade_and_its_undoing),
];

const PRESENT: &str = "rctun";

/// Runs `traffic` between the release on a and the present code on b. It must cost no connection,
/// and neither may take the other's packets for faulty.
fn mixed<'a>(
    [a, b]: [&'a Host; 2],
    release: &Release,
    adjust: impl Fn(&Host, Config) -> Config,
    traffic: impl FnOnce(&[Daemon<'a>; 2]) -> Result<()>,
) -> Result<()> {
    let start = |host, program| {
        Daemon::start_program(host, program, adjust(host, Config::mesh(host, [a, b])))
    };
    let daemons = [start(a, release.program.as_str())?, start(b, PRESENT)?];
    daemons.iter().try_for_each(Daemon::wait_up)?;
    traffic(&daemons)?;
    for daemon in &daemons {
        let status = daemon.status()?;
        for reason in ["malformed", "connection_lost", "no_buffer", "tun_refused", "too_big"] {
            status.expect(&format!("/drops/{reason}"), 0)?;
        }
    }
    Ok(())
}

/// The node with the lower address settles ties, so each version takes each host.
fn either_version_may_start_first(a: &Host, b: &Host, release: &Release) -> Result<()> {
    for (old, new) in [(a, b), (b, a)] {
        let (old, new) = ((old, release.program.as_str()), (new, PRESENT));
        for (early, late) in [(old, new), (new, old)] {
            let start =
                |(host, program)| Daemon::start_program(host, program, Config::mesh(host, [a, b]));
            let first = start(early)?;
            first.wait_for("a failed call", |status| {
                ensure!(status.at("/peers/0/last_error")?.is_string(), "there is no last error");
                Ok(())
            })?;
            let mut daemons = [first, start(late)?];
            daemons.iter().try_for_each(Daemon::wait_up)?;
            ping_both(early.0, late.0)?;
            daemons.iter_mut().try_for_each(Daemon::stop)?;
        }
    }
    Ok(())
}

/// The other node has no endpoint for the caller, and fewer lanes. Both encrypt.
fn either_version_calls_with_a_key(a: &Host, b: &Host, release: &Release) -> Result<()> {
    let key = a.run(&format!("{} genkey", release.program))?;
    [a, b].into_iter().try_for_each(|host| give_keys(host, &[&key]))?;
    for (caller, called) in [(a, b), (b, a)] {
        let adjust = |host: &Host, config| {
            let lanes = if host.name() == caller.name() { 2 } else { 1 };
            let config = keyed(host, config).interface("encrypt", "require");
            config.peer(caller, "endpoint", Value::Null).tuning("lanes", lanes)
        };
        mixed([a, b], release, adjust, |daemons| {
            for (daemon, peer) in daemons.iter().zip([b, a]) {
                wait_connections(daemon, peer, 2, |_| Ok(()))?;
                daemon.status()?.expect("/authenticated", true)?;
                daemon.status()?.expect("/peers/0/cipher", "aes-256-gcm")?;
            }
            exchange(caller, called, called.tunnel(), 64, "--flows 16 --sizes 64,20000")
        })?;
    }
    Ok(())
}

fn either_version_joins_a_cluster_through_the_other(
    a: &Host,
    b: &Host,
    release: &Release,
) -> Result<()> {
    Config::share_a_key([a, b])?;
    for seed in [a, b] {
        let start = |host, program| Daemon::start_program(host, program, Config::member(seed));
        let mut daemons = [start(a, release.program.as_str())?, start(b, PRESENT)?];
        for daemon in &daemons {
            daemon.wait_for("the other", |status| status.expect("/cluster/members", 1))?;
            daemon.status()?.expect("/cluster/refused/malformed", 0)?;
        }
        ping_both(a, b)?;
        daemons.iter_mut().try_for_each(Daemon::stop)?;
    }
    Ok(())
}

/// Hashed transfers, one way, the other way, and both at once. CUBIC sends until a queue overflows.
fn bulk_tcp(a: &Host, b: &Host) -> Result<()> {
    let mebibytes = if is_native(a) { 64 } else { 4 };
    let transfer = |(from, to): (&Host, &Host)| Transfer::run(from, to, to.tunnel(), mebibytes);
    for (from, to) in [(a, b), (b, a)] {
        let address = to.tunnel();
        let script = format!("ip route prepend {address} dev rct0 congctl lock cubic");
        mentions(&from.run(&format!("{script}; ip route get {address}"))?, "cubic")?;
    }
    [(a, b), (b, a)].into_iter().try_for_each(transfer)?;
    in_parallel([(a, b), (b, a)], transfer).map(drop)
}

fn bulk_tcp_crosses_both_ways(a: &Host, b: &Host, release: &Release) -> Result<()> {
    mixed([a, b], release, defaults, |daemons| {
        for (daemon, peer) in daemons.iter().zip([b, a]) {
            daemon.peer(peer)?.expect_words("/offloads", r#""checksum","tso","uso""#)?;
            ping(daemon.host, peer.tunnel6(), "-M do -s 65472")?;
            Transfer::run(daemon.host, peer, peer.tunnel6(), 1)?;
        }
        bulk_tcp(a, b)
    })
}

/// Both senders keep running out of credits.
fn bulk_tcp_crosses_the_smallest_windows(a: &Host, b: &Host, release: &Release) -> Result<()> {
    mixed([a, b], release, |_, config| config.tuning("window", 4), |_| bulk_tcp(a, b))
}

/// The tcp fabric has no RDMA WRITE, and both versions must then send.
fn bulk_tcp_crosses_with_rdma_write(a: &Host, b: &Host, release: &Release) -> Result<()> {
    let adjust = |_: &Host, config: Config| config.tuning("bulk", "write");
    mixed([a, b], release, adjust, |daemons| {
        bulk_tcp(a, b)?;
        daemons.iter().try_for_each(|daemon| match is_native(a) {
            true => daemon.status()?.expect("/peers/0/traffic/rx_writes", 0),
            false => daemon.status()?.expect_at_least("/peers/0/traffic/rx_writes", 32),
        })
    })
}

fn groups_floating_addresses_and_next_hops_work_with_a_release(
    a: &Host,
    b: &Host,
    release: &Release,
) -> Result<()> {
    let (group, behind, floating) = ("233.252.0.1", "203.0.113.129", "198.51.100.200");
    let adjust = |_: &Host, config: Config| config.interface("floating", floating);
    mixed([a, b], release, adjust, |daemons @ [_, present]| {
        let before = connects(present, a)?;
        b.run(&format!("ip address add {floating} dev rct0"))?;
        reach(a, floating.parse::<IpAddr>()?)?;
        let _joined = [join_groups(a, &[group])?, join_groups(b, &[group])?];
        for daemon in daemons {
            daemon.wait_for("the group", |status| status.expect_words("/peers/0/groups", group))?;
        }
        for (from, to) in [(a, b), (b, a)] {
            from.run(&format!("ip route add {group} dev rct0"))?;
            let sink = Sink::start(to, group.parse::<IpAddr>()?, 5)?;
            sink.fill(from, "")?;
            sink.check()?;
        }
        b.run(&format!("ip route add {behind} via {}", a.tunnel()))?;
        with_addresses(a, behind, || Transfer::run(b, a, behind.parse::<IpAddr>()?, 1))?;
        ensure!(connects(present, a)? == before, "a connection was replaced");
        Ok(())
    })
}

fn small_packets_and_broadcasts_cross_both_ways(
    a: &Host,
    b: &Host,
    release: &Release,
) -> Result<()> {
    mixed([a, b], release, defaults, |daemons| {
        for (daemon, to) in daemons.iter().zip([b, a]) {
            let from = daemon.host;
            exchange(from, to, to.tunnel6(), 1000, "--flows 8 --window 64 --sizes 7,64,300,1400")?;

            // What waits for a frozen daemon is packed into few messages.
            let sink = Sink::start(to, to.tunnel(), 200)?;
            daemon.signal(Signal::SIGSTOP)?;
            sink.fill(from, "--sizes 7,64,1024")?;
            daemon.signal(Signal::SIGCONT)?;
            sink.check()?;

            let sink = Sink::start(to, to.tunnel(), 20)?;
            sink.fill(from, "--segments 5 --sizes 1201,1201,1201,1201,7")?;
            sink.check()?;

            let ignore =
                |value| format!("echo {value} >/proc/sys/net/ipv4/icmp_echo_ignore_broadcasts");
            to.run(&ignore(0))?;
            for group in ["198.51.100.255", "224.0.0.1", "ff02::1"] {
                // Only the peer can answer: the sender ignores broadcasts, and -L multicast.
                ping(from, group.parse::<IpAddr>()?, "-b -L -I rct0 -s 20000")?;
            }
            to.run(&ignore(1))?;
        }
        Ok(())
    })
}

/// The inner checksums are left to the offload, with the outer one on and off.
fn vxlan_crosses_both_ways(a: &Host, b: &Host, release: &Release) -> Result<()> {
    let inner = |host: &Host| IpAddr::from([203, 0, 113, 128 + host.number()]);
    mixed([a, b], release, quiet, |_| {
        for checksum in ["udpcsum", "noudpcsum"] {
            in_parallel([(a, b), (b, a)], |(near, far)| {
                near.run(&format!(
                    "ip link add inner up mtu 1500 type vxlan id 1 remote {} dstport 4789 {checksum}
                     ip address add {}/26 dev inner",
                    far.tunnel(),
                    inner(near)
                ))
            })?;
            for (from, to) in [(a, b), (b, a)] {
                Transfer::run(from, to, inner(to), 1)?;
                exchange(from, to, inner(to), 40, "--window 4 --sizes 7,300,1472")?;
                ping(from, inner(to), "-s 5000")?;
            }
            in_parallel([a, b], |host| host.run("ip link del inner"))?;
        }
        Ok(())
    })
}

fn transfers_survive_an_upgrade_and_its_undoing(
    a: &Host,
    b: &Host,
    release: &Release,
) -> Result<()> {
    let start = |host, program| Daemon::start_program(host, program, Config::mesh(host, [a, b]));
    let old = release.program.as_str();
    let (mut on_a, on_b) = (start(a, old)?, start(b, old)?);
    [&on_a, &on_b].into_iter().try_for_each(Daemon::wait_up)?;
    for program in [PRESENT, old] {
        under_traffic(a, b, || {
            on_a.stop()?;
            on_a = start(a, program)?;
            on_a.wait_up()
        })?;
    }
    Ok(())
}
