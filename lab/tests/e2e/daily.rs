//! Running a cluster from one node: testing it, naming and retiring its members, changing its key.

use anyhow::{Result, ensure};
use rctun_lab::traffic::{Transfer, ping};
use rctun_lab::{Config, Daemon, Host, PATIENCE, Release, Report, Signal, eventually};

use crate::cluster::{cluster, wait_members, wait_state};
use crate::harness::scenarios;
use crate::mishaps::doctor;
use crate::operator::AS_NOBODY;
use crate::support::{
    KEY_FILE, block, defaults, exits_with, give_keys, is_native, keyed, mentions, mentions_all,
    mesh, share_a_key, unblock,
};

scenarios![
    EVERY Trio(ping_tests_every_member_and_says_why_one_fails),
    EVERY Pair(ping_needs_an_answer_from_a_connection_that_looks_up) CORE,
    EVERY Released(ping_and_forget_work_beside_a_release),
    NATIVE Crowd(a_hundred_members_are_pinged_and_left_idle),
    EVERY Trio(a_dead_member_is_named_until_it_is_forgotten_everywhere),
    NATIVE Pair(doctor_tells_a_wrong_key_from_a_blocked_port),
    EVERY Trio(doctor_warns_before_a_change_of_key_cuts_a_node_off),
    EVERY Pair(a_path_with_a_rate_limit_shows),
    NATIVE Pair(a_reload_says_what_has_changed),
    NATIVE Pair(a_bridge_of_containers_gets_no_listener),
];

/// With time for guests that share a processor.
const PING: &str = "rctun ping --timeout 60";

fn ping_tests_every_member_and_says_why_one_fails(a: &Host, b: &Host, c: &Host) -> Result<()> {
    let [on_a, _on_b, mut on_c] = cluster([a, b, c], defaults)?;
    let status = on_a.status()?;
    let [version, key, cipher] = ["/version", "/key_fingerprints/0", "/peers/0/next_cipher"]
        .map(|path| status.at(path).ok().and_then(|it| it.as_str()).unwrap_or("missing"));
    let table = a.run("rctun status --table --peer b | tr -s ' '")?;
    mentions(&table, &format!("b 198.51.100.2 idle {version} {cipher} {key} 192.0.2.2"))?;

    let reports = Report::parse(&a.run(&format!("{PING} --all --json"))?)?.list("")?;
    ensure!(reports.len() == 2);
    for (report, host) in reports.iter().zip([b, c]) {
        report.expect("/address", host.tunnel().to_string())?;
        report.expect("/paths/0/transport", if is_native(a) { "tcp" } else { "rdma" })?;
        report.expect("/cipher", cipher)?;
        report.expect("/version", version)?;
        ensure!(report.at("/round_trip_seconds")?.as_f64() > Some(0.0), "{report}");
    }
    [b, c].into_iter().try_for_each(|host| wait_state(&on_a, host, "idle"))?;

    // All but gossip. Each host drops only what comes in: rxe does not survive a refusal to send.
    block(b, "meta l4proto . th dport { tcp . 4755, tcp . 4756, udp . 4791 }")?;
    on_c.stop()?;
    let said = exits_with(a, &format!("{PING} b {}", c.tunnel()), 69)?;
    mentions_all(&said, &["b (198.51.100.2) failed: the node is alive, but", "it was stopped"])?;
    mentions(&said, "2 of 2 peers failed")?;
    unblock(b)?;
    eventually("b to answer again", || a.run(PING)).map(drop)
}

fn ping_needs_an_answer_from_a_connection_that_looks_up(a: &Host, b: &Host) -> Result<()> {
    let patient =
        |_: &Host, it: Config| it.tuning("stall-timeout", 300).tuning("dead-timeout", 600);
    let [on_a, on_b] = mesh([a, b], patient)?;
    let bulk = Transfer::endless(a, b, b.tunnel())?;
    mentions_all(&a.run(&format!("{PING} b"))?, &["198.51.100.2", "to 192.0.2.2", "none"])?;
    bulk.finish()?;
    on_b.signal(Signal::SIGSTOP)?;
    eventually("the last answers to be in", || {
        mentions(&exits_with(a, "rctun ping b --timeout 1", 69)?, "no answer within 1 s")
    })?;
    on_a.peer(b)?.expect("/state", "up")?;
    on_b.signal(Signal::SIGCONT)?;
    a.run(PING).map(drop)
}

fn ping_and_forget_work_beside_a_release(a: &Host, b: &Host, release: &Release) -> Result<()> {
    share_a_key(&[a, b])?;
    let on_a = Daemon::start(a, Config::member(a))?;
    let on_b = Daemon::start_program(b, &release.program, Config::member(a))?;
    [&on_a, &on_b].into_iter().try_for_each(|daemon| wait_members(daemon, 1))?;
    mentions_all(&a.run(PING)?, &["198.51.100.2", "0.1.0"])?;
    let before = on_b.status()?.count("/cluster/rx_datagrams")?;
    a.run("rctun forget 198.51.100.9")?;
    on_b.wait_for("more gossip", |it| it.expect_at_least("/cluster/rx_datagrams", before + 12))?;
    on_b.status()?.expect("/cluster/refused/malformed", 0)?;
    ping(b, a.tunnel(), "")
}

fn a_hundred_members_are_pinged_and_left_idle(hosts: &[Host]) -> Result<()> {
    Config::share_a_key(hosts)?;
    let start = |host| Daemon::start(host, Config::member(&hosts[0]));
    let daemons = hosts.iter().map(start).collect::<Result<Vec<_>>>()?;
    daemons.iter().try_for_each(|daemon| wait_members(daemon, hosts.len() - 1))?;
    let lines: usize = hosts[0].read(&format!("{PING} --all | wc -l"))?;
    ensure!(lines == hosts.len(), "{lines} lines");
    daemons[0].wait_for("all to be idle again", |status| {
        status.list("/peers")?.iter().try_for_each(|peer| peer.expect("/state", "idle"))
    })?;
    let series: usize = hosts[0].read("rctun metrics | grep -c peer=")?;
    ensure!(series == 2 * (hosts.len() - 1), "{series} series");
    Ok(())
}

fn a_dead_member_is_named_until_it_is_forgotten_everywhere(
    a: &Host,
    b: &Host,
    c: &Host,
) -> Result<()> {
    const PREFIX: &str = "203.0.113.192/26";
    let [on_a, on_b, mut on_c] = cluster([a, b, c], |host, config| match host.name() {
        "c" => config.cluster("advertise", PREFIX),
        _ => config.cluster("accept", PREFIX),
    })?;
    let by_name = "rctun hosts --output hosts && unshare --mount sh -c \
                   'mount --bind hosts /etc/hosts && ping -4 -c 1 -W 30 c-rct && ping -6 -c 1 -W 30 c-rct'";
    b.run(by_name)?;
    mentions(&exits_with(a, "rctun forget c", 69)?, "stop rctun there first")?;
    on_c.crash()?;
    wait_state(&on_a, c, "down")?;
    mentions(&b.run("ip route")?, PREFIX)?;
    let nobody = format!(
        "cp $(command -v rctun) /run/rctun/copy; trap 'rm /run/rctun/copy' EXIT; {AS_NOBODY} /run/rctun/copy"
    );
    mentions(&exits_with(a, &format!("{nobody} forget c"), 77)?, "only root")?;
    a.run("rctun forget c")?;
    for daemon in [&on_a, &on_b] {
        eventually("every trace of c to go", || {
            let all =
                "rctun status --json; rctun hosts; ip route; cat $STATE_DIRECTORY/rct0.members";
            let traces = daemon.host.run(&format!(
                "({all}) | grep -E '\"c\"|c-rct|{PREFIX}|:\"{}' || true",
                c.tunnel()
            ))?;
            ensure!(traces.is_empty(), "{traces}");
            Ok(())
        })?;
    }
    a.run("rctun wait")?;
    on_c.start_again()?;
    wait_members(&on_b, 2)?;
    b.run(by_name).map(drop)
}

fn doctor_tells_a_wrong_key_from_a_blocked_port(a: &Host, b: &Host) -> Result<()> {
    [a, b].into_iter().try_for_each(|host| share_a_key(&[host]))?;
    block(a, "udp dport 4755")?;
    let _daemons = [Daemon::start(a, Config::member(a))?, Daemon::start(b, Config::member(a))?];
    let says = |host, code, words: &[&str]| {
        eventually("doctor's finding", || {
            let said = exits_with(host, "rctun doctor", code)?;
            mentions_all(&said, words).map(|()| said)
        })
    };
    says(a, 0, &["no other member has joined"])?;
    ensure!(!says(b, 69, &["cut off", "UDP port is open"])?.contains("another key"));
    unblock(a)?;
    says(a, 0, &["the node at 192.0.2.2 has another key"])?;
    ensure!(!says(b, 69, &["cut off", "at 192.0.2.1 has another key"])?.contains("UDP port"));
    mentions(&a.run("rctun status")?, "wrong key: from 192.0.2.2, ")
}

fn doctor_warns_before_a_change_of_key_cuts_a_node_off(a: &Host, b: &Host, c: &Host) -> Result<()> {
    let _daemons = cluster([a, b, c], defaults)?;
    let (old, new) = (a.run(&format!("cat {KEY_FILE}"))?, a.run("rctun genkey")?);
    let load = |host, keys: &[&str]| give_keys(host, keys).and_then(|()| host.run("rctun reload"));
    load(a, &[&old, &new])?;
    load(b, &[&old, &new])?;
    eventually("the warning on a", || mentions(&doctor(a, 0)?, "would cut off c,"))?;
    eventually("the warning on c", || mentions(&doctor(c, 0)?, "is removed from a, b"))?;
    give_keys(a, &[&new])?;
    mentions(&doctor(a, 69)?, "a reload would cut this node off from c:")?;

    load(c, &[&old, &new])?;
    [a, b, c].into_iter().try_for_each(|host| load(host, &[&new]).map(drop))?;
    eventually("the warnings to end", || {
        let said = doctor(a, 0)?;
        ensure!(!said.contains("cut off"), "{said}");
        Ok(())
    })?;
    a.run(PING).map(drop)
}

fn a_path_with_a_rate_limit_shows(a: &Host, b: &Host) -> Result<()> {
    // Soft-RoCE takes neither a drop in a queue discipline nor the removal of one in use.
    a.run("tc qdisc add dev eth0 root tbf rate 5mbit burst 32k limit 8m")?;
    let mut daemons = mesh([a, b], |_, it| it.tuning("lanes", 2).tuning("ack-timeout", 22))?;
    let flood =
        a.spawn(&format!("probe udp-send {}:9 --sizes 30000 --gap-us 20000", b.tunnel()))?;
    eventually("doctor to find it", || {
        let said = a.try_run("rctun doctor", PATIENCE)?.stdout;
        mentions_all(&said, &["the path to peer b is slow", "packets queue for it"])
    })?;
    drop(flood);
    daemons.iter_mut().try_for_each(Daemon::stop)?;
    eventually("the queue to drain", || a.run("tc -s qdisc show dev eth0 | grep 'backlog 0b'"))?;
    a.run("tc qdisc del dev eth0 root").map(drop)
}

fn a_reload_says_what_has_changed(a: &Host, b: &Host) -> Result<()> {
    share_a_key(&[a, b])?;
    let [mut on_a, _on_b] = mesh([a, b], keyed)?;
    a.run(&format!("touch {KEY_FILE}"))?;
    on_a.status()?.expect("/needs_reload", false)?;
    mentions(&a.run("rctun reload")?, "nothing has changed")?;
    a.run(&format!("rctun genkey >>{KEY_FILE}"))?;
    on_a.status()?.expect("/needs_reload", true)?;
    let said = on_a.try_reload(on_a.config().allow(b, &["203.0.113.192/26"]))?.stdout;
    mentions(&said, "changed: the keys, [peer.b]\n")
}

fn a_bridge_of_containers_gets_no_listener(a: &Host, b: &Host) -> Result<()> {
    a.run(
        "ip link add cni0 up type bridge; ip address add 203.0.113.193/26 dev cni0
         ip link add pod0 up master cni0 type veth peer name pod1; ip link set pod1 up",
    )?;
    let [mut on_a, _on_b] = mesh([a, b], defaults)?;
    let listeners = || a.run("ss -Hltn sport = 4756");
    ensure!(!listeners()?.contains("203.0.113.193"), "{}", listeners()?);
    on_a.reload(on_a.config().peer(b, "endpoint", vec!["192.0.2.2", "203.0.113.194"]))?;
    mentions(&listeners()?, "203.0.113.193")?;
    a.run("ip link del pod0; ip link del cni0").map(drop)
}
