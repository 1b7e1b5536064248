//! Nothing slow or numerous holds up the control thread.

use std::net::IpAddr;

use anyhow::{Result, bail, ensure};
use etherparse::{Icmpv6Type, PacketBuilder};
use rctun_lab::{Config, Daemon, Host, PATIENCE, Signal, dead_peers, eventually};
use serde_json::Value;

use crate::harness::scenarios;
use crate::support::{defaults, give_keys, keyed, link_local, mentions, mesh, ping_both};

scenarios![
    NATIVE Pair(thousands_of_refusing_peers_leave_room_for_a_live_one_and_for_status),
    NATIVE Pair(silent_peers_do_not_use_up_the_descriptors),
    VERBS Pair(a_live_peer_is_reached_among_dead_ones),
    NATIVE Pair(names_without_an_answer_delay_no_other),
    NATIVE Pair(a_log_that_nobody_reads_loses_only_lines),
    NATIVE Pair(a_removed_socket_is_put_back),
    NATIVE Pair(router_advertisements_are_turned_off_or_warned_of),
    EVERY Pair(a_router_advertisement_is_dropped_even_if_the_kernel_would_take_it),
    EVERY Pair(peers_say_their_version),
];

/// Starts both daemons, and waits until they are connected. a has the entries of `crowd` too, and
/// calls b at `endpoint`. b cannot call.
fn among<'a>(
    a: &'a Host,
    b: &'a Host,
    program: &str,
    endpoint: &str,
    crowd: &str,
) -> Result<[Daemon<'a>; 2]> {
    let key = a.run("rctun genkey")?;
    [a, b].into_iter().try_for_each(|host| give_keys(host, &[&key]))?;
    let on_b = Daemon::start(b, keyed(b, Config::mesh(b, [a]).peer(a, "endpoint", Value::Null)))?;
    on_b.wait_for("a listener", |status| status.at("/listeners/0").map(drop))?;
    let live = format!(
        "[peer.live]\nendpoint = '{endpoint}'\nallowed-ips = ['{}', '{}']",
        b.tunnel(),
        b.tunnel6()
    );
    a.put("rct0.toml.d/crowd.toml", format!("{crowd}{live}"))?;
    let on_a = Daemon::start_program(a, program, keyed(a, Config::mesh(a, [])))?;
    on_b.wait_up()?;
    ping_both(a, b)?;
    Ok([on_a, on_b])
}

fn thousands_of_refusing_peers_leave_room_for_a_live_one_and_for_status(
    a: &Host,
    b: &Host,
) -> Result<()> {
    let crowd = dead_peers(4000, 8, |port| format!("{}:{port}", b.address(0)));
    let [on_a, _on_b] = among(a, b, "rctun", &b.address(0).to_string(), &crowd)?;
    let (descriptors, log) = (on_a.descriptors()?, on_a.log()?);
    ensure!(descriptors < 600 && log.lines().count() < 30, "{descriptors} descriptors, and {log}");
    let answers =
        a.run("for n in $(seq 50); do (rctun status rct0 2>&1 || true) | sed -n 1p & done; wait")?;
    let answered = answers.lines().filter(|line| *line == "interface: rct0").count();
    let busy = answers.lines().filter(|line| line.contains("busy")).count();
    ensure!(answered > 0 && answered + busy == 50, "{answers}");
    Ok(())
}

fn silent_peers_do_not_use_up_the_descriptors(a: &Host, b: &Host) -> Result<()> {
    b.run(
        "nft 'add table ip lab; add chain ip lab in { type filter hook prerouting priority 0; };
              add rule ip lab in tcp dport 10000-11999 drop'",
    )?;
    let crowd = dead_peers(2000, 1, |port| format!("{}:{port}", b.address(0)));
    let program = "prlimit --nofile=1024 rctun";
    let [on_a, _on_b] = among(a, b, program, &b.address(0).to_string(), &crowd)?;
    ensure!(on_a.descriptors()? < 600 && !on_a.log()?.contains("open files"));
    b.run("nft delete table ip lab").map(drop)
}

/// Each call to a port that nothing listens on takes a queue pair and its receives.
fn a_live_peer_is_reached_among_dead_ones(a: &Host, b: &Host) -> Result<()> {
    let crowd = dead_peers(150, 2, |port| format!("{}:{port}", b.address(0)));
    let [mut on_a, _on_b] = among(a, b, "rctun", &b.address(0).to_string(), &crowd)?;
    on_a.wait_for("each dead peer to have been called", |status| {
        let untried = status.list("/peers")?.into_iter().filter(|it| it["last_error"].is_null());
        ensure!(untried.count() <= 1);
        Ok(())
    })?;
    on_a.stop()
}

fn names_without_an_answer_delay_no_other(a: &Host, b: &Host) -> Result<()> {
    a.put("hosts", format!("{} b.test\n", b.address(0)))?;
    a.put("resolv.conf", "nameserver 127.0.0.1\noptions timeout:30 attempts:5\n")?;
    a.run("mount --bind hosts /etc/hosts; mount --bind resolv.conf /etc/resolv.conf")?;
    let name_server = a.spawn("probe udp-receive 53")?;
    eventually("the name server to listen", || mentions(&name_server.peek()?.stderr, "ready"))?;
    let crowd = dead_peers(400, 1, |number| format!("n{number}.test"));
    let [mut on_a, _on_b] = among(a, b, "rctun", "b.test", &crowd)?;
    mentions(&a.run("rctun status rct0 --verbose")?, "waiting for the address of: n10399.test")?;
    on_a.stop()?;
    a.run("umount --lazy /etc/hosts /etc/resolv.conf").map(drop)
}

fn a_log_that_nobody_reads_loses_only_lines(a: &Host, b: &Host) -> Result<()> {
    a.put("rct0.toml", Config::mesh(a, [b]).to_string())?;
    let on_a = a.spawn(
        "mkfifo log; exec 3<>log; head -c 65536 /dev/zero >log; exec rctun run ./rct0.toml 2>log",
    )?;
    let on_b = Daemon::start(b, Config::mesh(b, [a]))?;
    on_b.wait_up()?;
    // Each refused reload logs a line.
    a.put("rct0.toml", "nonsense")?;
    let drops = |script: &str| {
        let output = a.run(&format!("{script}; rctun status rct0"))?;
        mentions(&output, "dropped")
    };
    let reloads = format!(
        "for n in $(seq 2000); do kill -HUP {}; read -rt 0.0005 <>log2 || true; done",
        on_a.pid()
    );
    a.run("mkfifo log2")?;
    eventually("lines to be dropped", || drops(&reloads))?;
    ping_both(a, b)?;
    on_a.signal(Signal::SIGTERM)?;
    ensure!(on_a.wait(PATIENCE)?.success());
    Ok(())
}

fn a_removed_socket_is_put_back(a: &Host, b: &Host) -> Result<()> {
    let [on_a, _on_b] = mesh([a, b], defaults)?;
    a.run("rm -r /run/rctun")?;
    on_a.wait_up()?;
    on_a.wait_logged("made again")
}

fn router_advertisements_are_turned_off_or_warned_of(a: &Host, b: &Host) -> Result<()> {
    let default_mode =
        |mode| a.run(&format!("sysctl -q net.ipv6.conf.default.addr_gen_mode={mode}"));
    default_mode(1)?;
    let mut on_a = Daemon::start(a, Config::mesh(a, [b]))?;
    on_a.wait_for("no warning", |status| status.expect("/warnings", Value::Array(Vec::new())))?;
    ensure!(a.read::<u8>("sysctl -n net.ipv6.conf.rct0.accept_ra")? == 0);
    on_a.stop()?;
    default_mode(0)?;

    a.run("mount --bind -o ro /proc/sys /proc/sys")?;
    on_a.configure(on_a.config().interface("mode", "ethernet"))?;
    on_a.start_again()?;
    on_a.wait_for("a warning", |status| status.expect_words("/warnings", "router advertisements"))?;
    a.run("umount /proc/sys")?;
    on_a.reload(on_a.config())?;
    on_a.status()?.expect("/warnings", Value::Array(Vec::new()))
}

fn a_router_advertisement_is_dropped_even_if_the_kernel_would_take_it(
    a: &Host,
    b: &Host,
) -> Result<()> {
    let [on_a, _on_b] = mesh([a, b], defaults)?;
    let IpAddr::V6(from) = link_local(b)? else { bail!("a link-local address is IPv6") };
    // A default router for 1,800 s.
    let kind = Icmpv6Type::Unknown { type_u8: 134, code_u8: 0, bytes5to8: [64, 0, 0x07, 0x08] };
    let mut packet = Vec::new();
    PacketBuilder::ipv6(from.octets(), a.tunnel6().octets(), 255)
        .icmpv6(kind)
        .write(&mut packet, &[0; 8])?;
    a.run("sysctl -q net.ipv6.conf.rct0.accept_ra=1")?;
    b.put("packets", serde_json::to_vec(&[("advertisement", packet)])?)?;
    b.run("probe raw-send packets")?;
    on_a.wait_for("the drop", |status| status.expect("/drops/foreign_source", 1))?;
    ensure!(a.run("ip -6 route show default")?.is_empty(), "the peer has become a router");
    Ok(())
}

fn peers_say_their_version(a: &Host, b: &Host) -> Result<()> {
    mesh([a, b], defaults)?.iter().try_for_each(|daemon| {
        daemon
            .wait_for("the version", |it| it.expect("/peers/0/version", it.at("/version")?.clone()))
    })
}
