//! Who may connect: keys, endpoints and protocol versions.

use anyhow::{Result, ensure};
use rctun_lab::traffic::{listen, reach};
use rctun_lab::{Config, Daemon, Host};
use serde_json::Value;

use crate::harness::scenarios;
use crate::support::{
    KEY_FILE, connects, give_keys, is_native, keyed, mentions, mesh, ping_both, quiet, refused,
    wait_lost,
};

scenarios![
    EVERY Pair(a_key_is_proved_and_never_shown) CORE,
    EVERY Pair(keys_rotate_without_a_restart),
    EVERY Pair(a_wrong_key_delivers_nothing),
    EVERY Pair(a_missing_key_delivers_nothing),
    EVERY Pair(an_unknown_endpoint_delivers_nothing),
    EVERY Pair(a_future_version_is_refused),
    EVERY Pair(an_unproved_connection_displaces_nothing_and_expires),
    NATIVE Pair(a_key_that_others_can_read_is_refused),
];

fn new_key(host: &Host) -> Result<String> {
    host.run("rctun genkey")
}

/// With a key, b needs no endpoint for a.
fn a_key_is_proved_and_never_shown(a: &Host, b: &Host) -> Result<()> {
    let key = new_key(a)?;
    [a, b].into_iter().try_for_each(|host| give_keys(host, &[&key]))?;
    let daemons =
        mesh([a, b], |host, config| keyed(host, config).peer(a, "endpoint", Value::Null))?;
    ping_both(b, a)?;
    for daemon in &daemons {
        let status = daemon.status()?;
        status.expect("/authenticated", true)?;
        let shown = format!("{status}{}{}", daemon.host.run("rctun status")?, daemon.log()?);
        ensure!(!shown.contains(&key[..16]), "the key is in the status or the log");
    }
    Ok(())
}

fn keys_rotate_without_a_restart(a: &Host, b: &Host) -> Result<()> {
    let (old, new) = (new_key(a)?, new_key(a)?);
    [a, b].into_iter().try_for_each(|host| give_keys(host, &[&old]))?;
    let [mut on_a, mut on_b] = mesh([a, b], keyed)?;
    let rekey = |daemon: &mut Daemon, keys: &[&str]| {
        give_keys(daemon.host, keys)?;
        daemon.reload(daemon.config())
    };
    let before = connects(&on_a, b)?;
    rekey(&mut on_a, &[&new, &old])?;
    ping_both(a, b)?;
    ensure!(connects(&on_a, b)? == before, "adding a key replaced a connection");
    rekey(&mut on_b, &[&new])?;
    reach(a, b.tunnel())?;
    rekey(&mut on_a, &[&new])?;
    reach(a, b.tunnel())?;
    // A key that is withdrawn takes its connections with it.
    rekey(&mut on_a, &[&old])?;
    wait_lost(&on_b, a)?;
    on_a.wait_for("a refusal", |status| status.expect_at_least("/refusals/wrong_key", 1))
}

/// Starts both daemons, and expects each to count `reason` and to say `words`.
fn never_connect(
    hosts: [&Host; 2],
    adjust: impl Fn(&Host, Config) -> Config,
    reason: &str,
    words: &str,
) -> Result<()> {
    let [a, b] = hosts;
    let start = |host| Daemon::start(host, adjust(host, quiet(host, Config::mesh(host, hosts))));
    let daemons = [start(a)?, start(b)?];
    for daemon in &daemons {
        daemon.wait_for("a refusal", |status| {
            status.expect_at_least(&format!("/refusals/{reason}"), 1)?;
            status.expect_words("/last_refusal", words)
        })?;
    }
    refused(a, &format!("ping -c 2 -i 0.2 -W 0.5 {}", b.tunnel()))?;
    daemons.iter().try_for_each(|daemon| {
        let status = daemon.status()?;
        status.expect("/peers/0/connects", 0)?;
        status.expect("/peers/0/traffic/rx_packets", 0)
    })
}

fn a_wrong_key_delivers_nothing(a: &Host, b: &Host) -> Result<()> {
    [a, b].into_iter().try_for_each(|host| give_keys(host, &[&new_key(host)?]))?;
    never_connect([a, b], keyed, "wrong_key", "wrong key")
}

fn a_missing_key_delivers_nothing(a: &Host, b: &Host) -> Result<()> {
    give_keys(a, &[&new_key(a)?])?;
    let only_a =
        |host: &Host, config| if host.name() == "a" { keyed(host, config) } else { config };
    never_connect([a, b], only_a, "missing_key", "missing key")
}

fn an_unknown_endpoint_delivers_nothing(a: &Host, b: &Host) -> Result<()> {
    let elsewhere = |_: &Host, config: Config| config.peer(a, "endpoint", "192.0.2.99");
    never_connect([a, b], elsewhere, "unknown_endpoint", "unknown endpoint")
}

/// Calls b from a with a request in a's name, with no key, and says nothing more.
fn call(a: &Host, b: &Host, version: u8) -> Result<String> {
    let identity = a.tunnel().to_ipv6_mapped().octets();
    let (instance, nonce, hints) = ([7; 8], [9; 16], [0; 8]);
    let request =
        [b"rctn", &[version, version, 0, 0][..], &identity, &instance, &nonce, &hints].concat();
    if !is_native(a) {
        a.put("request", request)?;
        return Ok(format!("probe rdma-call {}:4755 request", b.address(0)));
    }
    a.put("request", [b"rctn", &[1, request.len().try_into()?][..], &request].concat())?;
    Ok(format!(
        "exec 3<>/dev/tcp/{}/4756; cat request >&3
        head -c 5 <&3 | cmp - <(printf 'rctn\\2'); echo ready >&2; sleep 120",
        b.address(0)
    ))
}

fn a_future_version_is_refused(a: &Host, b: &Host) -> Result<()> {
    let on_b = Daemon::start(b, Config::mesh(b, [a]))?;
    on_b.wait_for("a listener", |status| status.at("/listeners/0").map(drop))?;
    refused(a, &call(a, b, 200)?)?;
    let status = on_b.status()?;
    status.expect("/refusals/version", 1)?;
    status.expect_words("/last_refusal", "version")?;
    status.expect("/peers/0/connects", 0)
}

fn an_unproved_connection_displaces_nothing_and_expires(a: &Host, b: &Host) -> Result<()> {
    let [_on_a, on_b] = mesh([a, b], |_, config| config.tuning("lanes", 1))?;
    on_b.wait_for("one queue pair", |status| status.expect("/queue_pairs", 1))?;
    on_b.status()?.expect("/authenticated", false)?;
    mentions(&b.run("rctun status")?, "unauthenticated")?;
    let before = connects(&on_b, a)?;
    let _silent = listen(a, &call(a, b, 1)?)?;
    ping_both(a, b)?;
    on_b.wait_for("its deadline", |status| status.expect("/queue_pairs", 1))?;
    ping_both(a, b)?;
    ensure!(connects(&on_b, a)? == before, "the live connection was replaced");
    Ok(())
}

fn a_key_that_others_can_read_is_refused(a: &Host, b: &Host) -> Result<()> {
    give_keys(a, &[&new_key(a)?])?;
    a.put(Daemon::FILE, keyed(a, Config::mesh(a, [b])).to_string())?;
    mentions(
        &refused(a, &format!("chmod 644 {KEY_FILE}; rctun run {}", Daemon::FILE))?,
        "chmod 600",
    )
}
