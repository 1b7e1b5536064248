//! The unit among the other services of a host.

use anyhow::{Context, Result, ensure};
use rctun_lab::{Config, Fabric, Host, OldSystem, Plan, eventually, in_parallel};

use crate::harness::{Standalone, standalone};
use crate::operator::{UNIT, await_successor, package, property, reaches_b, with_logs};
use crate::support::{exits_with, mentions_all};

pub const TESTS: &[Standalone] =
    standalone![beside_other_services, on_a_kernel_that_marks_no_addresses];

const INSTALL: &str = include_str!("../../../docs/install.md");
const FILE: &str = "/etc/rctun/rct0.toml";

type Step = fn(&Host, &Host) -> Result<()>;

/// Runs `steps` on two guests that have the package and are connected.
fn run(kernel: Option<OldSystem>, steps: &[(&str, Step)]) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let files = vec![package(folder.path(), "deb")?];
    let lab = Plan { systemd: true, kernel, files, ..Plan::new(Fabric::Rxe) }.start()?;
    in_parallel(&lab.hosts, |host| {
        host.put(FILE, Config::mesh(host, &lab.hosts).to_string())?;
        host.run(&format!("dpkg --install /opt/lab/*.deb; systemctl enable --now {UNIT}"))
    })?;
    let (a, b) = (&lab.hosts[0], &lab.hosts[1]);
    for (name, step) in steps {
        let outcome = reaches_b(a).and_then(|()| step(a, b));
        outcome.map_err(|error| with_logs(error, name, &lab.hosts))?;
    }
    lab.hosts.iter().try_for_each(Host::check_kernel)
}

fn beside_other_services() -> Result<()> {
    run(
        None,
        &[
            ("a dependent unit", a_dependent_unit_outlives_a_restart),
            ("ibacm", ibacm_is_hidden_or_warned_of),
            ("netns", the_drop_in_allows_another_namespace),
            ("a late peer", the_boot_waits_for_a_late_peer),
            ("firewalld", the_documented_command_opens_firewalld),
        ],
    )
}

fn on_a_kernel_that_marks_no_addresses() -> Result<()> {
    let step = |a: &Host, _: &Host| {
        a.run(&format!("sed -i 's|198.51.100.1/|198.51.100.9/|' {FILE}; ip address add 203.0.113.200/32 dev rct0"))?;
        a.run(&format!("systemctl restart {UNIT}"))?;
        let addresses = a.run("ip -4 -br address show rct0")?;
        ensure!(!addresses.contains("198.51.100.1/"), "the old address has stayed: {addresses}");
        mentions_all(&addresses, &["198.51.100.9/24", "203.0.113.200/32"])
    };
    run(Some(OldSystem::Bullseye), &[("a restart", step)])
}

/// Restarts the unit with a drop-in, runs `body`, and undoes that.
fn with_drop_in(a: &Host, text: &str, body: impl FnOnce() -> Result<()>) -> Result<()> {
    let file = format!("/run/systemd/system/{UNIT}.service.d/test.conf");
    let restart = format!("systemctl stop {UNIT}; systemctl daemon-reload; systemctl start {UNIT}");
    a.put(&file, text)?;
    a.run(&restart)?;
    body()?;
    a.run(&format!("rm {file}; {restart}")).map(drop)
}

/// The text of the first block of code in docs/install.md that has `words`.
fn documented(words: &str) -> Result<&'static str> {
    let block = INSTALL.split("```").skip(1).step_by(2).find(|block| block.contains(words));
    Ok(block.and_then(|it| it.split_once('\n')).context("the manual has changed")?.1)
}

fn a_dependent_unit_outlives_a_restart(a: &Host, _: &Host) -> Result<()> {
    let unit = format!("{}ExecStart=/bin/sleep 600\n", documented("ExecStartPre=")?);
    a.put("/run/systemd/system/database.service", unit)?;
    let process = || a.run("systemctl show --value -p MainPID database");
    a.run("systemctl start database")?;
    let before = process()?;
    for event in ["restart", "kill --kill-who=main --signal=KILL"] {
        let pid = property(a, "MainPID")?;
        a.run(&format!("systemctl {event} {UNIT}"))?;
        await_successor(a, &pid)?;
    }
    ensure!(before != "0\n" && process()? == before, "the dependent unit was restarted");
    a.run("systemctl stop database").map(drop)
}

/// The stand-in takes requests and never answers. b cannot call.
fn ibacm_is_hidden_or_warned_of(a: &Host, b: &Host) -> Result<()> {
    let stand_in = a.spawn("exec systemd-socket-activate -l /run/ibacm.sock sleep 600")?;
    eventually("the stand-in", || a.run("chmod 666 /run/ibacm.sock"))?;
    a.run(&format!("systemctl stop {UNIT}"))?;
    mentions_all(&a.run("rctun doctor")?, &["ibacm can be reached"])?;
    b.run(&format!("systemctl stop {UNIT}"))?;
    a.run(&format!("systemctl start {UNIT}"))?;
    let answered = "rctun status rct0 | grep 'nothing listens there'";
    eventually("a call to get past its path", || a.run(answered))?;
    ensure!(!exits_with(a, "rctun doctor", 69)?.contains("ibacm"));
    a.run(&format!("systemctl stop {UNIT}"))?;

    let by_hand = a.spawn("exec rctun run rct0")?;
    eventually("the warning", || mentions_all(&by_hand.peek()?.stderr, &["ibacm can be reached"]))?;
    eventually("the library to ask", || mentions_all(&stand_in.peek()?.stderr, &["Execing"]))?;
    drop((by_hand, stand_in));
    a.run("rm /run/ibacm.sock")?;
    in_parallel([a, b], |host| host.run(&format!("systemctl start {UNIT}"))).map(drop)
}

fn the_drop_in_allows_another_namespace(a: &Host, _: &Host) -> Result<()> {
    a.put("/etc/rctun/rct0.toml.d/netns.toml", "interface.netns = 'blue'")?;
    exits_with(a, &format!("ip netns add blue; systemctl restart {UNIT}"), 1)?;
    ensure!(property(a, "SubState")? == "failed" && property(a, "ExecMainStatus")? == "77");
    with_drop_in(a, include_str!("../../../systemd/netns.conf"), || {
        a.run("rctun wait rct0; ip netns exec blue ping -c 1 -W 20 198.51.100.2")?;
        a.run("rctun status rct0 --json | jq -e '.warnings == []'")?;
        // The kept interface is in the wrong namespace for the next process.
        a.run(&format!("rm /etc/rctun/rct0.toml.d/netns.toml; systemctl restart {UNIT}"))?;
        exits_with(a, "ip -n blue link show rct0", 1)?;
        reaches_b(a)
    })
}

/// Also without the template that loads modules, as before systemd 245.
fn the_boot_waits_for_a_late_peer(a: &Host, b: &Host) -> Result<()> {
    b.run(&format!("systemctl stop {UNIT}"))?;
    a.put(
        "/etc/systemd/system/rctun-wait-online@rct0.service.d/patient.conf",
        "[Service]\nEnvironment=\"OPTIONS=--timeout 600\"",
    )?;
    a.run(documented("rctun-wait-online")?)?;
    a.run("systemctl mask modprobe@.service; systemctl add-wants multi-user.target network-online.target")?;
    a.reboot()?;
    eventually("a call", || a.run("rctun status rct0 | grep 'nothing listens there'"))?;
    exits_with(a, "systemctl is-active network-online.target", 3)?;
    b.run(&format!("systemctl start {UNIT}"))?;
    eventually("the target", || {
        a.run("systemctl is-active network-online.target remote-fs-pre.target")
    })
    .map(drop)
}

fn the_documented_command_opens_firewalld(a: &Host, b: &Host) -> Result<()> {
    let _server = a.spawn("exec rctun bench --server")?;
    let connect = "timeout 10 bash -c '</dev/tcp/198.51.100.1/4757'";
    eventually("the server", || b.run(connect))?;
    // firewalld does not start without this file, which the image lacks.
    a.put("/etc/protocols", std::fs::read("/etc/protocols")?)?;
    a.run("firewall-offline-cmd --add-port=4791/udp")?;
    a.run("systemctl start firewalld")?;
    eventually("the default zone to refuse", || exits_with(b, connect, 1))?;
    mentions_all(&a.run("rctun doctor")?, &["firewalld runs", "--add-interface=rct0"])?;
    documented("firewall-cmd")?.lines().try_for_each(|line| a.run(line).map(drop))?;
    eventually("a connection", || b.run(connect)).map(drop)
}
