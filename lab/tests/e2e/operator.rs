//! rctun as an operator meets it: the packages, the README's steps, the unit, and what is said
//! when a host lacks something.

use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Error, Result, anyhow, ensure};
use rctun_lab::{Fabric, Host, Plan, Report, built, eventually, in_parallel};

use crate::harness::{Standalone, standalone};
use crate::support::{capture, exits_with, mentions_all};

pub const TESTS: &[Standalone] = standalone![
    from_the_package_to_its_removal,
    each_thing_that_a_host_lacks_is_named_with_its_fix,
];

const README: &str = include_str!("../../../README.md");
const PEER_LISTS: &str = include_str!("../../../docs/connecting.md");
pub const AS_NOBODY: &str = "setpriv --reuid nobody --regid nogroup --clear-groups";
pub const UNIT: &str = "rctun@rct0";

/// Runs a script on the machine itself, in `folder`.
pub fn locally(folder: &Path, script: &str) -> Result<String> {
    let output = Command::new("bash")
        .args(["-e", "-o", "pipefail", "-c", script])
        .current_dir(folder)
        .env("CHECKOUT", concat!(env!("CARGO_MANIFEST_DIR"), "/.."))
        .env("BINARY", built("rctun")?)
        .output()?;
    ensure!(output.status.success(), "`{script}`: {}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?)
}

pub fn package(folder: &Path, format: &str) -> Result<PathBuf> {
    let script = format!(r#""$CHECKOUT/scripts/package" --binary "$BINARY" --output . {format}"#);
    Ok(locally(folder, &script)?.trim_end().into())
}

pub fn property(host: &Host, name: &str) -> Result<String> {
    Ok(host.run(&format!("systemctl show --value -p {name} {UNIT}"))?.trim().to_owned())
}

pub fn reaches_b(a: &Host) -> Result<()> {
    eventually("a ping", || a.run("rctun wait rct0 && ping -c 1 -W 5 198.51.100.2")).map(drop)
}

/// Adds the end of each host's journal and console to the error of a step.
pub fn with_logs(error: Error, step: &str, hosts: &[Host]) -> Error {
    let logs = hosts.iter().map(|host| {
        let journal = host.run("journalctl -n 40").unwrap_or_default();
        format!("\n-- host {} --\n{journal}{}", host.name(), host.console())
    });
    anyhow!("{step}: {error:#}{}", String::from_iter(logs))
}

fn from_the_package_to_its_removal() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let deb = package(folder.path(), "deb")?;
    let later = "dpkg-deb -R ./*.deb later && sed -i '/^Version/s/$/+1/' later/DEBIAN/control && \
                 dpkg-deb --root-owner-group -Znone -b later later.deb";
    locally(folder.path(), later)?;
    let files = vec![deb, folder.path().join("later.deb"), built("probe")?];
    let mut lab = Plan { systemd: true, files, ..Plan::new(Fabric::Rxe) }.start()?;

    type Step = fn(&Host, &Host) -> Result<()>;
    let steps: [(&str, Fabric, Step); 10] = [
        ("the README's steps", Fabric::Rxe, follow_the_readme),
        ("the steps for a peer list", Fabric::Rxe, list_the_peers),
        ("the sandbox", Fabric::Rxe, the_unit_is_confined),
        ("reloading", Fabric::Rxe, root_only_files_reload),
        ("restarts", Fabric::Rxe, the_interface_outlives_all_but_a_stop),
        ("the watchdog", Fabric::Siw, a_hung_lane_gets_the_daemon_restarted),
        ("a bad configuration", Fabric::Siw, a_bad_config_fails_once),
        ("a reboot", Fabric::Siw, a_reboot_brings_the_tunnel_back),
        ("an upgrade", Fabric::Siw, an_upgrade_keeps_everything),
        ("removal", Fabric::Siw, removal_leaves_nothing_running),
    ];
    for (name, fabric, step) in steps {
        in_parallel(&mut lab.hosts, |host| host.change_devices(fabric))?;
        let (a, b) = (&lab.hosts[0], &lab.hosts[1]);
        step(a, b).map_err(|error| with_logs(error, name, &lab.hosts))?;
    }
    lab.hosts.iter().try_for_each(Host::check_kernel)
}

/// The commands under a comment of `page`.
fn steps(page: &'static str, comment: &str) -> Result<Vec<&'static str>> {
    let (_, rest) = page.split_once(comment).context("the steps have moved")?;
    Ok(rest.lines().skip(1).take_while(|line| !line.is_empty() && *line != "```").collect())
}

/// The guests have no ssh.
fn copy_key(a: &Host, b: &Host, path: &str) -> Result<()> {
    b.put("/run/copy", a.run(&format!("cat {path}"))?)?;
    b.run(&format!("install -m600 /run/copy {path}")).map(drop)
}

/// The guests' ports take the README's name for this, so that its commands run as they stand.
fn follow_the_readme(a: &Host, b: &Host) -> Result<()> {
    let install = format!("cd /opt/lab\n{}", steps(README, "# Install")?.join("\n"));
    in_parallel([a, b], |host| host.run(&format!("ip link set eth0 name ib0\n{install}")))?;
    a.run(&steps(README, "# Once")?.join("\n"))?;
    copy_key(a, b, "/etc/rctun/cluster.key")?;
    let join = steps(README, "# Join")?.join("\n");
    [a, b].into_iter().try_for_each(|host| mentions_all(&host.run(&join)?, &[" 3 received"]))?;
    mentions_all(&a.run("rctun")?, &["member: b", "state: up", "rdma on rxe0", "encrypted: "])?;
    mentions_all(
        &b.run("rctun doctor")?,
        &["makes this node 198.51.100.2", "0 problems, 0 warnings"],
    )?;
    b.run(&format!("hostname renamed; systemctl reload {UNIT}; hostname b"))?;
    eventually("the new name", || a.run("rctun ping renamed"))?;
    // It stays, for the package's removal to stop.
    a.run("systemctl enable --now rctun-metrics@192.0.2.1:9755")?;
    let scrape =
        r"exec 3<>/dev/tcp/192.0.2.1/9755; printf 'GET /metrics HTTP/1.0\r\n\r\n' >&3; cat <&3";
    let series = r#"rctun_peer_up{interface="rct0",peer="renamed"} 1"#;
    eventually("a scrape", || mentions_all(&b.run(scrape)?, &[series]))?;
    // Beside the tunnel the same stream is plain to see.
    for (to, is_shown) in [(b.tunnel(), false), (b.address(0), true)] {
        let wire = capture_iperf(a, b, to)?;
        wire.expect_at_least("/bytes", 4 << 20)?;
        ensure!((wire.count("/marked")? > 0) == is_shown, "to {to}: {wire}");
    }
    in_parallel([a, b], |host| {
        host.run(&format!("systemctl disable --now {UNIT}; rctun down rct0; rm /etc/rctun/*"))?;
        host.run("ip link set ib0 name eth0")
    })
    .map(drop)
}

/// Searches the wire for the payload while iperf3 sends 4 MiB and more.
fn capture_iperf(a: &Host, b: &Host, to: Ipv4Addr) -> Result<Report> {
    // What --repeating-payload sends.
    capture(a, "ib0", "01234567890123456789", || {
        let server = b.spawn("iperf3 --server --one-off --forceflush")?;
        eventually("iperf3 to listen", || mentions_all(&server.peek()?.stdout, &["listening"]))?;
        a.run(&format!("iperf3 --client {to} --bytes 12M --repeating-payload"))?;
        server.finish().map(drop)
    })
}

fn list_the_peers(a: &Host, b: &Host) -> Result<()> {
    for line in steps(PEER_LISTS, "# On a")? {
        if line == "scp -p /etc/rctun/rct0.key 192.0.2.2:/etc/rctun/" {
            copy_key(a, b, "/etc/rctun/rct0.key")?;
        } else if line.starts_with("rctun init") {
            mentions_all(
                &a.run(line)?,
                &["--address 198.51.100.2/24 --peer a=198.51.100.1@192.0.2.1"],
            )?;
        } else {
            a.run(line)?;
        }
    }
    mentions_all(&b.run(&steps(PEER_LISTS, "# On b")?.join("\n"))?, &[" 3 received"])?;

    let server = b.spawn("iperf3 --server --one-off")?;
    eventually("iperf3", || a.run("iperf3 --client 198.51.100.2 --bytes 16M"))?;
    server.finish()?;
    a.run(
        "rctun status rct0 --json | jq -e '.authenticated and .peers[0].traffic.tx_bytes > 8e6'",
    )?;
    mentions_all(&a.run("rctun")?, &["state: up", "rdma on rxe0"])?;
    mentions_all(&a.run("rctun doctor")?, &["eth0 has 192.0.2.1/24", "0 problems, 0 warnings"])
}

fn the_unit_is_confined(a: &Host, _: &Host) -> Result<()> {
    a.run(&format!("systemd-analyze security --threshold=25 {UNIT}"))?;
    let process = a.run(&format!("cat /proc/{}/status", property(a, "MainPID")?))?;
    mentions_all(
        &process,
        &["CapEff:\t0000000000001000", "CapBnd:\t0000000000001000", "Seccomp:\t2"],
    )?;
    ensure!(!process.contains("Uid:\t0"), "{process}");
    ensure!(a.run("sysctl -n net.ipv6.conf.rct0.accept_ra")? == "0\n");
    // Measuring this takes a system call that the usual filter lacks.
    a.run("rctun status rct0 --json | jq -e '.pool_bytes > 0'")?;
    eventually("the status line", || {
        mentions_all(&property(a, "StatusText")?, &["1 of 1 peers up"])
    })?;
    let fed = || property(a, "WatchdogTimestampMonotonic");
    let before = fed()?;
    eventually("the watchdog to be fed", || (fed()? != before).then_some(()).context("not yet"))?;
    ensure!(property(a, "NRestarts")? == "0");

    mentions_all(&a.run(&format!("{AS_NOBODY} rctun status"))?, &["peer: b"])?;
    mentions_all(&exits_with(a, &format!("{AS_NOBODY} rctun reload rct0"), 77)?, &["only root"])?;
    exits_with(a, &format!("{AS_NOBODY} cat /run/rctun/rct0.handover"), 1)?;
    mentions_all(&a.run(&format!("{AS_NOBODY} rctun check rct0"))?, &["key not checked"])
}

fn root_only_files_reload(a: &Host, b: &Host) -> Result<()> {
    let pid = property(a, "MainPID")?;
    let hang_up_logs = |priority: &str, text: &str| {
        a.run(&format!("kill -HUP {pid}"))?;
        eventually(text, || {
            mentions_all(&a.run(&format!("journalctl -p {priority} -u {UNIT}"))?, &[text])
        })
    };
    // The daemon refuses this for its route loop, and must go on knowing the running key file.
    a.run("rctun genkey /root/other.key")?;
    let refused = "interface.key-file = '/root/other.key'\npeer.b.allowed-ips = ['192.0.2.2']";
    a.put("/etc/rctun/rct0.toml.d/refused.toml", refused)?;
    exits_with(a, "rctun reload rct0", 78)?;
    a.run("rm /etc/rctun/rct0.toml.d/refused.toml")?;
    hang_up_logs("info..info", "reloaded")?;

    // The nodes can only meet again if each has taken the new key from its new place.
    let key = a.run("rctun genkey")?;
    let change = format!(
        "umask 077; echo {} >/root/new.key; chmod 600 /etc/rctun/rct0.toml
         sed -i 's|^key-file.*|key-file = \"/root/new.key\"|' /etc/rctun/rct0.toml",
        key.trim()
    );
    in_parallel([a, b], |host| host.run(&change))?;
    hang_up_logs("err", "`systemctl reload` hands it over")?;
    b.run(&format!("systemctl restart {UNIT}"))?;
    eventually("a refusal", || mentions_all(&a.run("rctun status")?, &["wrong key"]))?;
    a.run(&format!("systemctl reload {UNIT}"))?;
    reaches_b(a)?;
    ensure!(property(a, "MainPID")? == pid);
    ensure!(!a.run("journalctl; rctun status --json")?.contains(key.trim()), "the key has leaked");

    a.put("/etc/rctun/rct0.toml.d/more.toml", "interface.mut = 9000")?;
    exits_with(a, &format!("systemctl reload {UNIT}"), 1)?;
    mentions_all(
        &exits_with(a, "rctun reload rct0", 78)?,
        &["more.toml:1", "did you mean \"mtu\""],
    )?;
    let more = "tuning.window = 32\npeer.b.allowed-ips = ['198.51.100.2', '203.0.113.128/25']";
    a.put("/etc/rctun/rct0.toml.d/more.toml", more)?;
    mentions_all(&a.run("rctun reload rct0 2>&1")?, &["restart: tuning.window"])?;
    mentions_all(&a.run("ip route show dev rct0")?, &["203.0.113.128/25"])
}

/// The interface's index, addresses and routes.
pub fn interface(host: &Host) -> Result<String> {
    host.run("ip -4 -o address show dev rct0; ip route show dev rct0 | sed 's/ linkdown//'")
}

fn the_interface_outlives_all_but_a_stop(a: &Host, _: &Host) -> Result<()> {
    let before = interface(a)?;
    for event in ["restart", "kill --kill-who=main --signal=KILL"] {
        let pid = property(a, "MainPID")?;
        a.run(&format!("systemctl {event} {UNIT}"))?;
        await_successor(a, &pid)?;
        ensure!(interface(a)? == before, "{event} changed {before} to {}", interface(a)?);
    }
    a.run(&format!("systemctl stop {UNIT}"))?;
    ensure!(property(a, "Result")? == "success");
    only_guards_are_left(a)
}

/// The control thread goes on answering, so only the lane's silence can stop the feeding.
fn a_hung_lane_gets_the_daemon_restarted(a: &Host, _: &Host) -> Result<()> {
    let drop_in = format!("/run/systemd/system/{UNIT}.service.d/impatient.conf");
    a.put(&drop_in, "[Service]\nWatchdogSec=8")?;
    a.run(&format!("systemctl daemon-reload; systemctl start {UNIT}"))?;
    let pid = property(a, "MainPID")?;
    let lane = a.run(&format!("grep -lx lane0 /proc/{pid}/task/*/comm | cut -d/ -f5"))?;
    let hang = format!("strace -o /dev/null -e inject=poll:delay_enter=60s -p {}", lane.trim());
    let tracer = a.spawn(&hang)?;
    eventually("the lane to be held", || mentions_all(&tracer.peek()?.stderr, &["attached"]))?;
    a.run(&format!("rctun status rct0 --json | jq -e '.pid == {pid}'"))?;
    let journal = || a.run(&format!("journalctl -u {UNIT}"));
    eventually("the watchdog", || mentions_all(&journal()?, &["Watchdog timeout"]))?;
    drop(tracer);
    await_successor(a, &pid)?;
    a.run(&format!("systemctl stop {UNIT}; rm {drop_in}; systemctl daemon-reload")).map(drop)
}

pub fn await_successor(a: &Host, pid: &str) -> Result<()> {
    let is_new = format!("rctun status rct0 --json | jq -e '.pid != {pid}'");
    eventually("a new daemon", || a.run(&is_new))?;
    reaches_b(a)
}

/// The prefixes of rctun's routes, and the files in its runtime folder, once all of it has ended.
fn leftovers(host: &Host) -> Result<String> {
    eventually("the interface to go", || exits_with(host, "ip link show rct0", 1))?;
    eventually("the last daemon to end", || exits_with(host, "pgrep -f 'rctun [rd]'", 1))?;
    host.run("ip route show table all proto 82 | cut -d' ' -f1,2; find /run -path '/run/rctun/*'")
}

fn only_guards_are_left(host: &Host) -> Result<()> {
    let left = leftovers(host)?;
    let guards = "unreachable 198.51.100.0/24\nunreachable 203.0.113.128/25\n";
    ensure!(left == format!("{guards}/run/rctun/rct0.state\n"), "{left}");
    Ok(())
}

/// That counts as a stop, so the host gets its default route back.
fn a_bad_config_fails_once(a: &Host, _: &Host) -> Result<()> {
    a.put("/etc/rctun/rct0.toml.d/wrong.toml", "interface.floating = '0.0.0.0/0'")?;
    a.run(&format!("systemctl start {UNIT}; ip route | grep 'unreachable 128.0.0.0/1'"))?;
    a.put("/etc/rctun/rct0.toml.d/wrong.toml", "[interface]\nmtu = 1")?;
    exits_with(a, &format!("systemctl restart {UNIT}"), 1)?;
    // A unit that is to be restarted is in the state "auto-restart" instead.
    ensure!(property(a, "SubState")? == "failed" && property(a, "ExecMainStatus")? == "78");
    let errors = || a.run(&format!("journalctl -p err -u {UNIT}"));
    eventually("the message", || mentions_all(&errors()?, &["wrong.toml:2: interface.mtu"]))?;
    only_guards_are_left(a)?;
    a.run("rm /etc/rctun/rct0.toml.d/wrong.toml").map(drop)
}

/// The daemon starts before the lab gives the guest its address and its device.
fn a_reboot_brings_the_tunnel_back(a: &Host, _: &Host) -> Result<()> {
    a.run(&format!("systemctl start {UNIT}"))?;
    a.reboot()?;
    reaches_b(a)
}

fn an_upgrade_keeps_everything(a: &Host, _: &Host) -> Result<()> {
    let state = || Ok::<_, anyhow::Error>(interface(a)? + &a.run("grep -r . /etc/rctun")?);
    let (before, pid) = (state()?, property(a, "MainPID")?);
    a.run("dpkg --install /opt/lab/later.deb")?;
    ensure!(property(a, "MainPID")? != pid, "the old daemon still runs");
    ensure!(state()? == before);
    reaches_b(a)
}

fn removal_leaves_nothing_running(a: &Host, _: &Host) -> Result<()> {
    a.run("dpkg --remove rctun")?;
    let left = leftovers(a)?;
    ensure!(left.is_empty(), "{left}");
    exits_with(a, "pgrep -x rctun", 1)?;
    a.run("test -d /var/lib/rctun")?;
    a.run("dpkg --purge rctun; test -f /etc/rctun/rct0.toml; test ! -e /var/lib/rctun")?;
    let left =
        a.run("find /etc/systemd /usr/bin /usr/lib/systemd /usr/share/doc -name '*rctun*'")?;
    ensure!(left.is_empty(), "{left}");
    Ok(())
}

fn each_thing_that_a_host_lacks_is_named_with_its_fix() -> Result<()> {
    let lab = Plan { hosts: 1, files: vec![built("rctun")?], ..Plan::new(Fabric::Siw) }.start()?;
    let a = &lab.hosts[0];
    let says = |script: &str, code, parts: &[&str]| {
        let text = exits_with(a, &format!("export RCTUN_LOG=warn; {script}"), code)?;
        ensure!(text.lines().count() == 1, "`{script}` says more than one thing:\n{text}");
        mentions_all(&text, parts)
    };
    let init = a.run("rctun init --address 198.51.100.1/24 --peer b=198.51.100.2@192.0.2.2")?;
    mentions_all(&init, &["@192.0.2.1"])?;
    mentions_all(&a.run("rctun doctor")?, &["iWARP", "a software device", "0 problems"])?;

    a.put("/run/bad.toml", "[interface]\nadress = '198.51.100.1/24'")?;
    says("rctun run /run/bad.toml", 78, &["bad.toml:2", "did you mean \"address\""])?;
    let without_tun = "unshare --mount bash -c 'mount -t tmpfs none /dev/net; rctun run rct0'";
    says(without_tun, 69, &["/dev/net/tun", "modprobe tun"])?;
    says("setpriv --bounding-set -net_admin rctun run rct0", 77, &["CAP_NET_ADMIN", "as root"])?;
    let little = "ulimit -l 8192; setpriv --bounding-set -ipc_lock rctun";
    says(&format!("{little} run rct0"), 77, &["limit is 8 MiB", "LimitMEMLOCK=infinity"])?;
    mentions_all(&a.run(&format!("{little} doctor"))?, &["may lock 8 MiB"])?;

    let without_provider =
        "unshare --mount bash -c 'mount -t tmpfs none /etc/libibverbs.d; rctun doctor'";
    mentions_all(&exits_with(a, without_provider, 69)?, &["no provider", "ibverbs-providers"])?;
    a.run("ip link set eth0 down")?;
    eventually("the port to go down", || {
        mentions_all(&exits_with(a, "rctun doctor", 69)?, &["eth0 up"])
    })?;

    a.run(&format!("ip link set eth0 up; {}", Fabric::Siw.remove_device(0)))?;
    mentions_all(&exits_with(a, "rctun doctor", 69)?, &["no RDMA device", "type rxe netdev eth0"])?;
    let daemon = a.spawn("exec rctun run rct0")?;
    let missing = ["no RDMA device", "rdma link add"];
    eventually("the daemon's warning", || mentions_all(&daemon.peek()?.stderr, &missing))?;
    mentions_all(&a.run("rctun status rct0")?, &missing)
}
