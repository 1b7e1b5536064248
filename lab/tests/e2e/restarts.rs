//! Three members under systemd, with a key and the default `encrypt`: what their traffic sees of a
//! restart, an upgrade, a reload, and a member that takes no call.
//!
//! The steps share one boot. Each runs on rxe and then on siw, and prints what it has measured.

use std::net::Ipv4Addr;

use anyhow::{Context, Result, bail, ensure};
use rctun_lab::traffic::{fresh_port, listen, reach};
use rctun_lab::{
    Config, Fabric, Host, PATIENCE, Plan, Process, Release, Report, Signal, built, eventually,
    in_parallel,
};
use serde_json::Value;

use crate::fleet::Turn;
use crate::harness::{Standalone, standalone};
use crate::operator::{UNIT, package, property, with_logs};
use crate::support::{block, exits_with, give_keys, mentions_all, unblock};

pub const TESTS: &[Standalone] = standalone![three_members_keep_their_traffic];

const FILE: &str = "/etc/rctun/rct0.toml";

type Step = fn(&[Host]) -> Result<()>;

/// The first step leaves this version's package installed.
const STEPS: [(&str, Step); 4] = [
    ("an upgrade", only_a_released_daemon_fails_a_connect_in_an_upgrade),
    ("a rolling restart", no_connect_fails_in_a_rolling_restart),
    ("reloads", no_datagram_is_lost_to_a_change_of_key_or_encrypt),
    ("blocked RDMA", a_member_that_takes_no_call_is_unreachable_until_it_does),
];

fn three_members_keep_their_traffic() -> Result<()> {
    // Three guests under systemd need the processors to themselves.
    let _second_turn = Turn::take(None);
    let folder = tempfile::tempdir()?;
    let deb = package(folder.path(), "deb")?;
    for release in Release::all()? {
        let files = vec![deb.clone(), release.path("release.deb"), built("probe")?];
        let mut lab = Plan { hosts: 3, systemd: true, files, ..Plan::new(Fabric::Rxe) }.start()?;
        in_parallel(&lab.hosts, |host| host.impair(""))?;
        for fabric in [Fabric::Rxe, Fabric::Siw] {
            in_parallel(&mut lab.hosts, |host| host.change_devices(fabric))?;
            for (name, step) in STEPS {
                let name = format!("{name} on {}", fabric.name());
                let outcome = step(&lab.hosts).and_then(|()| in_parallel(&lab.hosts, stop));
                outcome.map_err(|error| with_logs(error, &name, &lab.hosts))?;
            }
        }
        lab.hosts.iter().try_for_each(Host::check_kernel)?;
    }
    Ok(())
}

fn stop(host: &Host) -> Result<()> {
    ensure!(property(host, "NRestarts")? == "0", "the daemon on {} has failed", host.name());
    host.run(&format!("systemctl stop {UNIT} rctun-interface@rct0; rctun down --all")).map(drop)
}

/// For a script that a busy machine can stretch beyond the usual deadline.
fn run_patiently(host: &Host, script: &str) -> Result<()> {
    let output = host.try_run(script, 5 * PATIENCE)?;
    ensure!(output.success(), "`{script}` on {}: {output}", host.name());
    Ok(())
}

/// Starts the units, and waits until each member has reached the others.
fn start(hosts: &[Host], adjust: impl Fn(&Host, Config) -> Config + Sync) -> Result<()> {
    Config::share_a_key(hosts)?;
    in_parallel(hosts, |host| {
        host.put(FILE, adjust(host, Config::member(&hosts[0])).to_string())?;
        host.run(&format!("systemctl start {UNIT}"))
    })?;
    in_parallel(hosts, |host| others(hosts, host).try_for_each(|other| reach(host, other.tunnel())))
        .map(drop)
}

fn others<'a>(hosts: &'a [Host], host: &Host) -> impl Iterator<Item = &'a Host> {
    let number = host.number();
    hosts.iter().filter(move |it| it.number() != number)
}

fn status(host: &Host) -> Result<Report> {
    Report::parse(&host.run("rctun status rct0 --json")?)
}

fn seconds(report: &Report, path: &str) -> Result<f64> {
    report.at(path)?.as_f64().with_context(|| format!("{path} is not a number in {report}"))
}

/// Gives the first status of `host` that shows `member` in one of `states`.
fn wait_state(host: &Host, member: &Host, states: &[&str]) -> Result<Report> {
    eventually(&format!("{} to be {states:?} on {}", member.name(), host.name()), || {
        let status = status(host)?;
        let peer = status.peer(member.name())?;
        ensure!(states.iter().any(|&state| peer["state"] == state), "{peer}");
        Ok(status)
    })
}

/// Waits until `host` is connected to both others, and `check` passes for each.
fn wait_connected(host: &Host, check: impl Fn(&Report) -> Result<()>) -> Result<()> {
    eventually(&format!("the connections of {}", host.name()), || {
        let peers = status(host)?.list("/peers")?;
        ensure!(peers.len() == 2, "it has {} peers", peers.len());
        for peer in peers {
            peer.expect("/state", "up").and(check(&peer)).with_context(|| peer.to_string())?;
        }
        Ok(())
    })
}

/// The host's uptime at the latest `event` of the unit.
fn moment(host: &Host, event: &str) -> Result<f64> {
    Ok(property(host, &format!("{event}TimestampMonotonic"))?.parse::<f64>()? / 1e6)
}

fn print_measured(host: &Host, text: &str) {
    eprintln!("{}: {text}", host.plan().fabric.name());
}

/// The connections that each client must begin to each server while a member restarts.
const MANY: u64 = 10;
/// For this many seconds, packets wait for a member that has stopped.
const AWAITED: f64 = 10.0;
/// A member must also be found and connected in that time. A busy machine can keep a daemon away
/// for longer than this, and `connect()` may then fail once the wait is over.
const LONGEST_ABSENCE: f64 = 6.0;

/// What the client on one host saw of the server on another.
struct Connects<'a> {
    from: &'a Host,
    to: &'a Host,
    tally: Report,
}

/// One restart of a member, with a client on every host.
struct Round<'a> {
    restarted: &'a Host,
    connects: Vec<Connects<'a>>,
    /// Seconds from the start of the unit's stop to the end of its start, by systemd's clock.
    absence: f64,
}

impl<'a> Round<'a> {
    /// Each client connects to the two other hosts in turn while `host` runs `script`: every 20 ms,
    /// or as often as its guest can bear.
    fn run(hosts: &'a [Host], host: &'a Host, script: &str) -> Result<Self> {
        let port = fresh_port();
        let _servers =
            in_parallel(hosts, |it| listen(it, &format!("exec probe tcp-accept {port}")))?;
        let clients = in_parallel(hosts, |from| {
            let servers = others(hosts, from).map(|to| format!(" {}:{port}", to.tunnel()));
            let servers = String::from_iter(servers);
            listen(from, &format!("exec probe tcp-connect --gap-ms 20{servers}"))
        })?;
        let signal_all = |signal| in_parallel(&clients, |client| client.signal(signal));
        let pid = property(host, "MainPID")?;
        signal_all(Signal::SIGUSR1)?;
        run_patiently(host, script)?;
        signal_all(Signal::SIGUSR2)?;
        ensure!(property(host, "MainPID")? != pid, "`{script}` has restarted nothing");
        in_parallel(hosts, |it| wait_connected(it, |_| Ok(())))?;
        signal_all(Signal::SIGTERM)?;

        let mut connects = Vec::new();
        for (from, client) in hosts.iter().zip(&clients) {
            let output = client.wait(2 * PATIENCE)?;
            ensure!(output.success(), "the client on {}: {output}", from.name());
            let tallies = Report::parse(&output.stdout)?;
            for to in others(hosts, from) {
                let tally = Report::parse(&tallies.at(&format!("/{}", to.tunnel()))?.to_string())?;
                connects.push(Connects { from, to, tally });
            }
        }
        let absence = moment(host, "ActiveEnter")? - moment(host, "ActiveExit")?;
        let round = Self { restarted: host, connects, absence };
        print_measured(host, &format!("`{script}`: {round}"));
        Ok(round)
    }

    /// The fewest connections that a client began to a server while the script ran.
    fn fewest_begun(&self) -> Result<u64> {
        self.connects
            .iter()
            .try_fold(u64::MAX, |least, it| Ok(it.tally.count("/marked")?.min(least)))
    }

    fn failures(&self) -> impl Iterator<Item = &Connects<'a>> {
        self.connects.iter().filter(|it| it.tally["failed"] != 0)
    }

    /// Only a restart that has outlasted the wait for it excuses a failure.
    fn check_failure(&self, Connects { from, to, tally }: &Connects) -> Result<()> {
        let is_excused = [from, to].iter().any(|it| it.number() == self.restarted.number())
            && self.absence > LONGEST_ABSENCE
            && seconds(tally, "/first_failure_seconds")? >= AWAITED;
        ensure!(is_excused, "connect() from {} to {} failed: {self}", from.name(), to.name());
        Ok(())
    }
}

impl std::fmt::Display for Round<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} was away for {:.1} s", self.restarted.name(), self.absence)?;
        for Connects { from, to, tally } in &self.connects {
            write!(f, "\n    {} to {}: {tally}", from.name(), to.name())?;
        }
        Ok(())
    }
}

fn no_connect_fails_in_a_rolling_restart(hosts: &[Host]) -> Result<()> {
    start(hosts, |_, config| config)?;
    hosts.iter().try_for_each(|host| restart_under_many_connects(hosts, host))
}

/// A quick restart meets few connections, so `host` restarts until they add up.
fn restart_under_many_connects(hosts: &[Host], host: &Host) -> Result<()> {
    let mut begun = 0;
    for _ in 0..MANY {
        let round = Round::run(hosts, host, &format!("systemctl restart {UNIT}"))?;
        round.failures().try_for_each(|it| round.check_failure(it))?;
        begun += round.fewest_begun()?;
        if begun >= MANY {
            return Ok(());
        }
    }
    bail!("only {begun} connections met the restarts of {}", host.name())
}

/// The release refuses packets in two cases: for a member that has stopped, until that is back, and
/// for any member while it is stopping itself.
fn only_a_released_daemon_fails_a_connect_in_an_upgrade(hosts: &[Host]) -> Result<()> {
    in_parallel(hosts, |host| run_patiently(host, "dpkg --install /opt/lab/release.deb"))?;
    start(hosts, |_, config| config)?;
    // Only the second half of an installation restarts the daemon.
    in_parallel(hosts, |host| run_patiently(host, "dpkg --unpack /opt/lab/rctun_*.deb"))?;
    let refusals = |host| -> Result<u64> {
        let status = status(host)?;
        Ok(status.count("/drops/no_route")? + status.count("/drops/peer_down")?)
    };
    for (at, host) in hosts.iter().enumerate() {
        let released = &hosts[at + 1..];
        let refused_before = in_parallel(released, refusals)?;
        let round = Round::run(hosts, host, "dpkg --configure rctun")?;
        ensure!(round.fewest_begun()? > 0, "a client was idle: {round}");
        for failure @ Connects { from, to, tally } in round.failures() {
            let client = released.iter().position(|it| it.number() == from.number());
            if let Some(client) = client.filter(|_| to.number() == host.number()) {
                let refused = refusals(from)? - refused_before[client];
                print_measured(host, &format!("the release on {} refused {refused}", from.name()));
                ensure!(tally.count("/failed")? <= refused, "it refused only {refused}: {round}");
                tally.expect("/errors/EHOSTUNREACH", tally.count("/failed")?)?;
            } else if from.number() == host.number()
                && seconds(tally, "/last_failure_began")? < moment(host, "ExecMainStart")?
            {
                print_measured(
                    host,
                    &format!("the release on {} refused as it stopped", from.name()),
                );
                tally.expect("/errors/EHOSTUNREACH", tally.count("/failed")?)?;
            } else {
                round.check_failure(failure)?;
            }
        }
    }
    in_parallel(hosts, |host| wait_connected(host, |peer| peer.expect("/encrypted", true)))
        .map(drop)
}

/// Numbered datagrams from one host, every 40 ms until [`Stream::finish`].
struct Stream<'a> {
    name: String,
    sender: Process<'a>,
    receivers: Vec<Process<'a>>,
}

impl<'a> Stream<'a> {
    fn start(from: &'a Host, address: Ipv4Addr, to: &[&'a Host]) -> Result<Self> {
        let port = fresh_port();
        let receivers =
            in_parallel(to, |it| listen(it, &format!("exec probe udp-receive {port}")))?;
        // With ECN, the queue of a slow guest marks what it would drop.
        let sender = from.spawn(&format!(
            "exec probe udp-send {address}:{port} --ecn --gap-us 40000 --seconds 3600"
        ))?;
        Ok(Self { name: format!("{} to {address}", from.name()), sender, receivers })
    }

    /// What `receiver` has counted by now.
    fn tally(receiver: &Process) -> Result<Report> {
        let printed = receiver.peek()?.stdout.len();
        receiver.signal(Signal::SIGUSR1)?;
        eventually("a count", || Report::parse(&receiver.peek()?.stdout[printed..]))
    }

    /// Waits until each receiver has got more.
    fn still_flows(&self) -> Result<()> {
        for receiver in &self.receivers {
            let more = Self::tally(receiver)?.count("/received")? + 1;
            eventually(&self.name, || Self::tally(receiver)?.expect_at_least("/received", more))?;
        }
        Ok(())
    }

    /// Every datagram must arrive. Gives their number.
    fn finish(&self) -> Result<u64> {
        self.sender.signal(Signal::SIGTERM)?;
        let sent = Report::parse(&self.sender.finish()?)?.count("/sent")?;
        for receiver in &self.receivers {
            let tally = eventually(&format!("all from {}", self.name), || {
                let tally = Self::tally(receiver)?;
                tally.expect("/received", sent).map(|()| tally)
            })?;
            tally.expect("/corrupt", 0)?;
        }
        Ok(sent)
    }
}

fn no_datagram_is_lost_to_a_change_of_key_or_encrypt(hosts: &[Host]) -> Result<()> {
    let [a, b, c] = hosts else { bail!("it takes three hosts") };
    // The delay keeps datagrams on the wire at every moment, for a hasty close to lose.
    in_parallel(hosts, |host| host.impair("delay 40ms"))?;
    start(hosts, |_, config| config)?;
    let streams = [
        Stream::start(a, c.tunnel(), &[c])?,
        Stream::start(c, a.tunnel(), &[a])?,
        Stream::start(b, Ipv4Addr::new(198, 51, 100, 255), &[a, c])?,
    ];
    let all_flow = || in_parallel(&streams, Stream::still_flows);
    all_flow()?;
    in_parallel(hosts, |host| wait_connected(host, |peer| peer.expect("/encrypted", true)))?;

    let old = a.run(&format!("cat {}", Config::KEY_FILE))?;
    let new = a.run("rctun genkey")?;
    let (old, new) = (old.as_str(), new.as_str());
    // The keys, `encrypt`, and whether every connection must be replaced.
    let steps: [(&[&str], _, _); 6] = [
        (&[old, new], None, false),
        (&[new], None, true),
        (&[new], Some("off"), true),
        (&[new], Some("prefer"), true),
        (&[new], Some("require"), false),
        (&[new], Some("prefer"), false),
    ];
    for (keys, encrypt, renews) in steps {
        let config =
            Config::member(a).interface("encrypt", encrypt.map_or(Value::Null, Value::from));
        let before = in_parallel(hosts, status)?;
        for host in hosts {
            give_keys(host, keys)?;
            host.put(FILE, config.to_string())?;
            host.run(&format!("systemctl reload {UNIT}"))?;
            all_flow()?;
        }
        in_parallel(hosts.iter().zip(before), |(host, before)| {
            status(host)?.expect("/encrypt", encrypt.unwrap_or("prefer"))?;
            wait_connected(host, |peer| {
                let old = before.peer(peer["name"].as_str().context("a peer has no name")?)?;
                peer.expect_at_least("/connects", old.count("/connects")? + u64::from(renews))?;
                peer.expect("/encrypted", encrypt != Some("off"))
            })
        })?;
    }
    all_flow()?;

    let sent = in_parallel(&streams, Stream::finish);
    for host in hosts {
        let overflows = "nstat -asz '*bufErrors' | awk '/^Udp/ { n += $2 } END { print n }'";
        ensure!(host.read::<u64>(overflows)? == 0, "a socket on {} has overflowed", host.name());
    }
    let drops = in_parallel(hosts, |host| Ok(format!("\n{}", status(host)?["drops"])))?.concat();
    let sent = sent.with_context(|| format!("the daemons have dropped: {drops}"))?;
    print_measured(a, &format!("streams of {sent:?} datagrams lost none"));
    hosts.iter().try_for_each(|host| host.impair("delay 0"))
}

/// Both b and c advertise this. b has it while it can, since its address is the lower.
const PREFIX: &str = "203.0.113.128/26";
/// Seconds from a packet for a member that takes no call, until it is `unreachable`.
const VERDICT: f64 = 10.0;

/// An address in the prefix that only `gateway` answers.
fn behind(gateway: &Host) -> Ipv4Addr {
    Ipv4Addr::new(203, 0, 113, 128 + gateway.number())
}

fn a_member_that_takes_no_call_is_unreachable_until_it_does(hosts: &[Host]) -> Result<()> {
    in_parallel(hosts, |host| host.run(&format!("ip address replace {} dev lo", behind(host))))?;
    start(hosts, |host, config| match host.name() {
        "a" => config.cluster("idle-timeout", 2).cluster("accept", PREFIX),
        _ => config.cluster("idle-timeout", 2).cluster("advertise", PREFIX),
    })?;
    wait_gateway(&hosts[0], &hosts[1])?;
    ["idle", "up"].into_iter().try_for_each(|state| block_until_timely(hosts, state))
}

fn wait_gateway(host: &Host, gateway: &Host) -> Result<()> {
    eventually(&format!("{} to have the prefix", gateway.name()), || {
        status(host)?.peer(gateway.name())?.expect_words("/allowed_ips", PREFIX)
    })?;
    reach(host, behind(gateway))
}

/// A guest that is paused as a timer falls due makes one verdict late. A fault makes all late.
fn block_until_timely(hosts: &[Host], state: &str) -> Result<()> {
    let mut times = Vec::new();
    for _ in 0..3 {
        let time = block_and_unblock(hosts, state)?;
        if time <= VERDICT {
            return Ok(());
        }
        times.push(time);
    }
    bail!("a member that was {state} became unreachable only after {times:?} s")
}

/// Blocks b's RDMA while it is in `state`. Gives the seconds to the verdict, by the daemon's clock.
fn block_and_unblock(hosts: &[Host], state: &str) -> Result<f64> {
    let [a, b, c] = hosts else { bail!("it takes three hosts") };
    let ping = format!("exec ping -q -i 0.2 {}", b.tunnel());
    let keeps_it_up = (state == "up").then(|| a.spawn(&ping)).transpose()?;
    wait_state(a, b, &[state])?;
    let rdma = if b.plan().fabric == Fabric::Rxe { "udp dport 4791" } else { "meta l4proto tcp" };
    block(b, &format!("iifname eth0 {rdma}"))?;
    // Each host drops only what comes in: rxe does not survive a refusal to send.
    block(a, &format!("ip saddr {} {rdma}", b.address(0)))?;
    // The clock is read after the packet, so that a pause between the two adds nothing.
    let sent = a.run(&format!("echo >/dev/udp/{}/9; rctun status rct0 --json", b.tunnel()))?;
    let verdict = wait_state(a, b, &["unreachable"])?;
    drop(keeps_it_up);
    let time = seconds(&verdict, "/uptime_seconds")?
        - seconds(&verdict.peer(b.name())?, "/state_seconds")?
        - seconds(&Report::parse(&sent)?, "/uptime_seconds")?;
    print_measured(a, &format!("from {state} to unreachable in {time:.1} s"));

    mentions_all(&a.run("rctun metrics | grep '^rctun_peer_up{'")?, &["peer=\"b\"} 0"])?;
    mentions_all(&exits_with(a, "rctun wait rct0 --timeout 0", 75)?, &["b is unreachable"])?;
    let doctor = a.try_run("rctun doctor", PATIENCE)?;
    mentions_all(&doctor.stdout, &["peer b is not up: the node is alive, but RDMA to it fails"])?;
    wait_gateway(a, c)?;

    // Nothing is sent to b until it has the prefix again.
    [a, b].into_iter().try_for_each(unblock)?;
    wait_state(a, b, &["up", "idle"])?;
    wait_gateway(a, b)?;
    eventually("b to count as up", || {
        let metrics =
            a.run("rctun wait rct0 --timeout 0; rctun metrics | grep '^rctun_peer_up{'")?;
        mentions_all(&metrics, &["peer=\"b\"} 1"])
    })?;
    Ok(time)
}
