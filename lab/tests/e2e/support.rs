//! Steps that many scenarios share.

use std::collections::BTreeSet;
use std::net::IpAddr;

use anyhow::{Result, ensure};
use rctun_lab::traffic::{Transfer, fresh_port, listen, ping, reach};
use rctun_lab::{Config, Daemon, Fabric, Host, PATIENCE, Process, Report, eventually};

/// Connected daemons on all of `hosts`.
pub fn mesh<const N: usize>(
    hosts: [&Host; N],
    adjust: impl Fn(&Host, Config) -> Config,
) -> Result<[Daemon<'_>; N]> {
    let mut daemons = Daemon::mesh(&hosts, adjust)?.into_iter();
    Ok(hosts.map(|_| daemons.next().expect("there is a daemon for each host")))
}

pub fn defaults(_: &Host, config: Config) -> Config {
    config
}

/// For exact counts: the kernel's own multicast stays out of the tunnel.
pub fn quiet(_: &Host, config: Config) -> Config {
    config.interface("broadcast", false)
}

pub const KEY_FILE: &str = Config::KEY_FILE;
/// Starts a script whose `rctun` keeps its configs among the host's own files.
pub const FOLDER: &str = "export RCTUN_CONFIG_DIR=$PWD/etc;";

pub fn keyed(_: &Host, config: Config) -> Config {
    config.interface("key-file", KEY_FILE)
}

pub fn give_keys(host: &Host, keys: &[&str]) -> Result<()> {
    host.put(KEY_FILE, keys.concat())?;
    host.run(&format!("chmod 600 {KEY_FILE}")).map(drop)
}

/// The program, with `lab/fake-card` preloaded under these environment `settings`.
pub fn on_fake_card(settings: &str) -> String {
    format!("env LD_PRELOAD=/opt/lab/libfake_card.so {settings} rctun")
}

pub fn is_native(host: &Host) -> bool {
    host.plan().fabric == Fabric::Native
}

/// The host's version of Linux, as 612 for 6.12.
pub fn kernel(host: &Host) -> Result<u32> {
    host.read("uname -r | awk -F '[.-]' '{ print $1 * 100 + $2 }'")
}

/// Whether the host's TUN driver offloads UDP tunnels.
pub fn offloads_tunnels(host: &Host) -> Result<bool> {
    Ok(kernel(host)? >= 617)
}

/// Gives all of `hosts` the same new key.
pub fn share_a_key(hosts: &[&Host]) -> Result<()> {
    Config::share_a_key(hosts.iter().copied())
}

/// Waits until the working connections to `peer` have exactly these values of `field`.
pub fn wait_spread(daemon: &Daemon, peer: &Host, field: &str, values: &[&str]) -> Result<()> {
    daemon.wait_for(&format!("connections with {values:?}"), |status| {
        let connections = status.peer(peer.name())?.list("/connections")?;
        let working = connections.iter().filter(|it| it["stalled"] == false);
        let found =
            BTreeSet::from_iter(working.filter_map(|it| it[field].as_str()?.split(':').next()));
        ensure!(found == values.iter().copied().collect(), "they have {found:?}");
        Ok(())
    })
}

/// Drops the packets that come in and match `rule`, until [`unblock`].
pub fn block(host: &Host, rule: &str) -> Result<()> {
    let chain = "add chain inet lab in { type filter hook prerouting priority 0; }";
    host.run(&format!("nft 'add table inet lab; {chain}; add rule inet lab in {rule} drop'"))
        .map(drop)
}

pub fn unblock(host: &Host) -> Result<()> {
    host.run("nft delete table inet lab").map(drop)
}

pub fn both_families(host: &Host) -> [IpAddr; 2] {
    [host.tunnel().into(), host.tunnel6().into()]
}

/// Gives `host` more addresses for the time of `body`.
pub fn with_addresses(
    host: &Host,
    addresses: &str,
    body: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let each = |verb| format!("for it in {addresses}; do ip address {verb} $it dev lo; done");
    host.run(&each("add"))?;
    body()?;
    host.run(&each("del")).map(drop)
}

pub fn link_local(host: &Host) -> Result<IpAddr> {
    host.read("ip -6 -o address show dev rct0 scope link | grep -oP 'fe80[^/]*'")
}

/// Keeps the interface in multicast groups until dropped.
pub fn join_groups<'a>(host: &'a Host, groups: &[&str]) -> Result<Process<'a>> {
    listen(host, &format!("probe join rct0 {} {}", host.tunnel(), groups.join(" ")))
}

/// Counts the packets with `marker` that pass `interface` while `body` runs, and all their bytes.
pub fn capture(
    host: &Host,
    interface: &str,
    marker: &str,
    body: impl FnOnce() -> Result<()>,
) -> Result<Report> {
    let end = format!("end-{}", fresh_port());
    let capture = listen(host, &format!("probe capture {interface} '{marker}' --until {end}"))?;
    body()?;
    host.put(&end, "")?;
    Report::parse(&capture.finish()?)
}

/// Pings `to` once over each IP version.
pub fn ping_both(from: &Host, to: &Host) -> Result<()> {
    both_families(to).into_iter().try_for_each(|address| ping(from, address, ""))
}

/// Runs a script that must fail, and gives all that it printed.
pub fn refused(host: &Host, script: &str) -> Result<String> {
    let output = host.try_run(script, PATIENCE)?;
    ensure!(!output.success(), "`{script}` on {} should fail: {output}", host.name());
    Ok(output.stdout + &output.stderr)
}

/// The same, where it must end with `code`.
pub fn exits_with(host: &Host, script: &str, code: i32) -> Result<String> {
    let output = host.try_run(script, PATIENCE)?;
    ensure!(
        output.code == Some(code),
        "`{script}` on {} should give {code}: {output}",
        host.name()
    );
    Ok(output.stdout + &output.stderr)
}

/// Unlike [`mentions`], this minds the case.
pub fn mentions_all(text: &str, phrases: &[&str]) -> Result<()> {
    for words in phrases {
        ensure!(text.contains(words), "no {words:?} in: {text}");
    }
    Ok(())
}

pub fn mentions(text: &str, words: &str) -> Result<()> {
    ensure!(text.to_lowercase().contains(&words.to_lowercase()), "no {words:?} in: {text}");
    Ok(())
}

/// Waits until the daemon no longer takes `peer` to be up.
pub fn wait_lost(daemon: &Daemon, peer: &Host) -> Result<()> {
    daemon.wait_for("the peer's loss to show", |status| {
        ensure!(status.peer(peer.name())?["state"] != "up", "it is up");
        Ok(())
    })
}

/// Waits until `peer` has `count` connections, all of which pass `check`.
pub fn wait_connections(
    daemon: &Daemon,
    peer: &Host,
    count: usize,
    check: impl Fn(&Report) -> Result<()>,
) -> Result<()> {
    daemon.wait_for("the connections to settle", |status| {
        let connections = status.peer(peer.name())?.list("/connections")?;
        ensure!(connections.len() == count, "{} connections, not {count}", connections.len());
        connections.iter().try_for_each(|it| it.expect("/stalled", false).and_then(|()| check(it)))
    })
}

/// A counter that rises with each new connection, to show that one was or was not replaced.
pub fn connects(daemon: &Daemon, peer: &Host) -> Result<u64> {
    daemon.peer(peer)?.count("/connects")
}

/// Sends large datagrams at nobody until dropped, faster than a frozen peer's queue can hold.
pub fn flood<'a>(from: &'a Host, to: &Host) -> Result<Process<'a>> {
    from.spawn(&format!("probe udp-send {}:9 --sizes 30000,200 --gap-us 1000", to.tunnel()))
}

/// Runs `fault` under a hashed transfer each way. Both must then arrive whole.
pub fn under_traffic(a: &Host, b: &Host, fault: impl FnOnce() -> Result<()>) -> Result<()> {
    let transfers = [Transfer::endless(a, b, b.tunnel())?, Transfer::endless(b, a, a.tunnel6())?];
    fault()?;
    reach(a, b.tunnel())?;
    transfers.into_iter().try_for_each(Transfer::finish)
}

/// One iperf3 stream through the tunnel, which lasts until it is dropped.
pub struct Iperf<'a> {
    to: &'a Host,
    client: Process<'a>,
    _server: Process<'a>,
}

impl<'a> Iperf<'a> {
    pub fn start(from: &'a Host, to: &'a Host) -> Result<Self> {
        let server = to.spawn("iperf3 --server --one-off --forceflush")?;
        eventually("iperf3 to listen", || mentions(&server.peek()?.stdout, "listening"))?;
        let client = from.spawn(&format!("iperf3 -c {} --time 600 --bitrate 10M", to.tunnel()))?;
        let stream = Self { to, client, _server: server };
        stream.still_flows()?;
        Ok(stream)
    }

    /// Waits until the server's socket has taken in more.
    pub fn still_flows(&self) -> Result<()> {
        let received = || -> Result<u64> {
            let script =
                "ss -Hti sport = 5201 | grep -oP 'bytes_received:\\K\\d+' | sort -n | tail -1";
            self.to.read(script)
        };
        let before = eventually("iperf3 to connect", received)?;
        eventually("iperf3 to move data", || {
            ensure!(received()? > before + (256 << 10), "it is stuck: {}", self.client.peek()?);
            Ok(())
        })?;
        let client = self.client.peek()?;
        ensure!(client.code.is_none(), "iperf3 ended: {client}");
        Ok(())
    }
}
