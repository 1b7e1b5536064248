//! What stops a daemon from starting gets one message, with the cause and the fix.

use anyhow::{Result, ensure};
use rctun_lab::{Config, Daemon, Host};

use crate::harness::scenarios;
use crate::support::{exits_with, mentions_all};

scenarios![
    NATIVE Pair(a_bad_config),
    NATIVE Pair(no_tun_device),
    NATIVE Pair(no_privileges),
    NATIVE Pair(a_second_daemon_on_the_interface),
    VERBS Pair(too_little_locked_memory),
];

/// Runs the daemon behind `prefix`, and expects one line on standard error with all of `words`.
fn fails(host: &Host, prefix: &str, code: i32, words: &[&str]) -> Result<()> {
    let output =
        exits_with(host, &format!("{prefix} rctun run {} >/dev/null", Daemon::FILE), code)?;
    let errors: Vec<_> = output.lines().filter(|line| line.contains(words[0])).collect();
    ensure!(errors.len() == 1, "not one message about {:?}: {output}", words[0]);
    mentions_all(errors[0], words)
}

fn configure(a: &Host, b: &Host) -> Result<()> {
    a.put(Daemon::FILE, Config::mesh(a, [b]).to_string())
}

fn a_bad_config(a: &Host, b: &Host) -> Result<()> {
    a.put(Daemon::FILE, Config::mesh(a, [b]).interface("mtu", 70_000).to_string())?;
    fails(a, "", 78, &["mtu", Daemon::FILE, "576"])
}

fn no_tun_device(a: &Host, b: &Host) -> Result<()> {
    configure(a, b)?;
    fails(a, "mount -t tmpfs none /dev/net;", 69, &["/dev/net/tun", "modprobe"])
}

fn no_privileges(a: &Host, b: &Host) -> Result<()> {
    configure(a, b)?;
    fails(a, "setpriv --bounding-set -all", 77, &["CAP_NET_ADMIN", "root"])
}

fn a_second_daemon_on_the_interface(a: &Host, b: &Host) -> Result<()> {
    let daemon = Daemon::start(a, Config::mesh(a, [b]))?;
    daemon.wait_for("an answer", |_| Ok(()))?;
    fails(a, "", 69, &["another process", "rct0", "stop"])?;
    daemon.status()?.expect("/pid", daemon.pid())
}

fn too_little_locked_memory(a: &Host, b: &Host) -> Result<()> {
    configure(a, b)?;
    let prefix = "ulimit -l 1024; setpriv --bounding-set -ipc_lock,-sys_resource";
    fails(a, prefix, 77, &["locked-memory", "1 MiB", "LimitMEMLOCK"])
}
