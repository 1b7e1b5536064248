//! Mistakes and accidents in a cluster, and what an operator is told of them.

use anyhow::{Result, ensure};
use rctun_lab::traffic::{exchange, reach};
use rctun_lab::{Config, Daemon, Host, Signal};

use crate::harness::scenarios;
use crate::support::{
    KEY_FILE, block, connects, defaults, exits_with, give_keys, keyed, mentions, mentions_all,
    mesh, refused, share_a_key, unblock,
};

scenarios![
    EVERY Trio(a_vanished_peer_is_replaced_under_its_name),
    EVERY Trio(a_clone_is_refused_until_the_original_falls_silent),
    EVERY Trio(swapped_endpoints_name_who_answered),
    NATIVE Pair(translated_addresses_are_not_taken_for_a_wrong_key),
    NATIVE Pair(a_stopped_daemon_is_a_problem),
    NATIVE Pair(refusals_and_drops_name_their_addresses),
    NATIVE Pair(edits_that_are_not_loaded_show),
    EVERY Pair(an_idle_peer_has_a_round_trip),
];

pub fn doctor(host: &Host, code: i32) -> Result<String> {
    exits_with(host, &format!("rctun doctor {}", Daemon::FILE), code)
}

/// Only a can call, and no connection is ever closed for its silence.
fn a_vanished_peer_is_replaced_under_its_name(a: &Host, b: &Host, c: &Host) -> Result<()> {
    share_a_key(&[a, b, c])?;
    a.put("hosts", format!("{} b.test\n", b.address(0)))?;
    a.run("mount --bind hosts /etc/hosts")?;
    let as_b = keyed(b, Config::mesh(b, [a])).peer(a, "endpoint", ());
    let _both = [Daemon::start(b, as_b.clone())?, Daemon::start(c, as_b)?];
    let config = keyed(a, Config::mesh(a, [b])).peer(b, "endpoint", "b.test");
    let on_a = Daemon::start(a, config.tuning("dead-timeout", 3600).tuning("ack-timeout", 24))?;
    on_a.wait_up()?;
    block(b, "iifname eth0")?;
    b.set_link(0, false)?;
    a.put("hosts", format!("{} b.test\n", c.address(0)))?;
    reach(a, b.tunnel())?;
    on_a.peer(b)?.expect_words("/connections/0/remote", &c.address(0).to_string())?;
    b.set_link(0, true)?;
    unblock(b)?;
    a.run("umount --lazy /etc/hosts").map(drop)
}

fn a_clone_is_refused_until_the_original_falls_silent(a: &Host, b: &Host, c: &Host) -> Result<()> {
    share_a_key(&[a, b, c])?;
    let [on_a, on_b] = mesh([a, b], |host, config| keyed(host, config).tuning("stall-timeout", 5))?;
    let before = connects(&on_a, b)?;
    let clone = Daemon::start(c, on_b.config())?;
    let both = "the nodes at 192.0.2.2 and 192.0.2.3";
    for daemon in [&on_a, &clone] {
        daemon.wait_for("the conflict", |status| status.expect_words("/peers/0/problems", both))?;
        daemon.wait_logged(both)?;
        mentions(&daemon.host.run("rctun status")?, both)?;
        mentions(&doctor(daemon.host, 69)?, both)?;
    }
    exchange(a, b, b.tunnel(), 50, "--window 1")?;
    ensure!(connects(&on_a, b)? == before, "the original was displaced");

    on_b.signal(Signal::SIGSTOP)?;
    clone.wait_up()?;
    reach(c, a.tunnel())
}

/// The peers' own calls bring them up all the same.
fn swapped_endpoints_name_who_answered(a: &Host, b: &Host, c: &Host) -> Result<()> {
    share_a_key(&[a, b, c])?;
    let right = keyed(a, Config::mesh(a, [b, c]));
    let swapped = right.clone().peer(b, "endpoint", "192.0.2.3").peer(c, "endpoint", "192.0.2.2");
    let config = |host| keyed(host, Config::mesh(host, [a]));
    let mut on_b = Daemon::start(b, config(b).peer(a, "endpoint", ()))?;
    let mut on_c = Daemon::start(c, config(c).peer(a, "endpoint", ()))?;
    let mut on_a = Daemon::start(a, swapped)?;
    let answer = "peer c (198.51.100.3) answers at 192.0.2.3";
    on_a.wait_for("who answered", |status| status.peer("b")?.expect_words("/problems", answer))?;
    on_b.reload(config(b))?;
    on_c.reload(config(c))?;
    on_a.wait_up()?;
    mentions_all(&doctor(a, 69)?, &[answer, "peer c: peer b is at its endpoint 192.0.2.2"])?;
    on_a.reload(right)?;
    on_a.wait_up()?;
    doctor(a, 0).map(drop)
}

fn translated_addresses_are_not_taken_for_a_wrong_key(a: &Host, b: &Host) -> Result<()> {
    share_a_key(&[a, b])?;
    a.run(
        "ip address add 192.0.2.101/24 dev eth0
         nft 'add table ip lab; add chain ip lab out { type nat hook postrouting priority 100; };
              add rule ip lab out oifname eth0 snat to 192.0.2.101'",
    )?;
    let _on_b = Daemon::start(b, keyed(b, Config::mesh(b, [a])).peer(a, "endpoint", ()))?;
    let on_a = Daemon::start(a, keyed(a, Config::mesh(a, [b])))?;
    on_a.wait_for("the cause", |status| {
        let both = "called 192.0.2.2 from 192.0.2.1, and the peer saw 192.0.2.2 from 192.0.2.101";
        status.expect_words("/peers/0/last_error", both)?;
        status.expect("/refusals/wrong_key", 0)
    })
}

fn a_stopped_daemon_is_a_problem(a: &Host, b: &Host) -> Result<()> {
    let [on_a, _on_b] = mesh([a, b], defaults)?;
    doctor(a, 0)?;
    on_a.signal(Signal::SIGSTOP)?;
    mentions_all(&doctor(a, 69)?, &["does not answer", "SIGCONT"])
}

fn refusals_and_drops_name_their_addresses(a: &Host, b: &Host) -> Result<()> {
    let [on_a, mut on_b] = mesh([a, b], defaults)?;
    refused(a, "ping -c 1 -W 5 2001:db8::77")?;
    refused(b, &format!("ping -n -c 1 -W 0.1 -I {} {}", b.address(0), a.tunnel()))?;
    on_a.wait_for("the drop", |status| {
        status.expect("/last_drops/foreign_source/source", "192.0.2.2")
    })?;
    mentions_all(
        &a.run("rctun status")?,
        &[
            "\"no route\": from 2001:db8::1 to 2001:db8::77",
            "\"foreign source\": from 192.0.2.2 to 198.51.100.1",
        ],
    )?;
    on_b.reload(on_b.config().interface("address", "198.51.100.9/24").peer(
        b,
        "allowed-ips",
        "198.51.100.9",
    ))?;
    on_a.wait_logged("from 192.0.2.2, which claims to be 198.51.100.9: unknown peer")
}

fn edits_that_are_not_loaded_show(a: &Host, b: &Host) -> Result<()> {
    share_a_key(&[a, b])?;
    let [mut on_a, _on_b] = mesh([a, b], keyed)?;
    let rotate = || give_keys(a, &[&a.run(&format!("cat {KEY_FILE}; rctun genkey"))?]);
    let add_drop_in = || a.put("rct0.toml.d/more.toml", "interface.broadcast = false");
    for edit in [&rotate as &dyn Fn() -> Result<()>, &add_drop_in] {
        on_a.status()?.expect("/needs_reload", false)?;
        edit()?;
        mentions(&a.run("rctun status")?, "edited since it was loaded")?;
        mentions(&doctor(a, 0)?, "rctun reload rct0")?;
        mentions(&a.run("rctun metrics")?, "rctun_needs_reload{interface=\"rct0\"} 1")?;
        on_a.reload(on_a.config())?;
    }
    on_a.status()?.expect("/needs_reload", false)
}

fn an_idle_peer_has_a_round_trip(a: &Host, b: &Host) -> Result<()> {
    let daemons = mesh([a, b], defaults)?;
    for daemon in &daemons {
        daemon.wait_for("a round trip", |status| {
            ensure!(status.at("/peers/0/round_trip_seconds")?.as_f64().is_some_and(|it| it > 0.0));
            Ok(())
        })?;
    }
    mentions(&a.run("rctun metrics")?, "rctun_peer_round_trip_seconds{")
}
