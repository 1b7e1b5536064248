//! Many peers, and the routes to what lies behind them.

use std::net::IpAddr;

use anyhow::{Result, ensure};
use rctun_lab::traffic::{Sink, Transfer, exchange, fresh_port, listen, ping};
use rctun_lab::{Daemon, Host, Signal, eventually, in_parallel};

use crate::harness::scenarios;
use crate::support::{
    defaults, flood, link_local, mentions, mesh, ping_both, quiet, refused, with_addresses,
};

scenarios![
    EVERY Trio(a_frozen_and_flooded_peer_costs_the_others_no_ping),
    EVERY Trio(the_longest_prefix_wins),
    EVERY Trio(broadcast_and_multicast_reach_every_peer),
    EVERY Pair(broadcast_can_be_turned_off),
    EVERY Pair(subnets_with_small_frames_are_forwarded),
    EVERY Pair(routes_go_to_the_chosen_table_or_nowhere),
    EVERY Pair(a_foreign_source_is_dropped),
    EVERY Pair(a_window_grows_under_load_and_shrinks_when_idle),
    NATIVE Crowd(every_pair_of_64_nodes_is_reachable),
];

fn a_frozen_and_flooded_peer_costs_the_others_no_ping(a: &Host, b: &Host, c: &Host) -> Result<()> {
    let [on_a, _on_b, on_c] = mesh([a, b, c], defaults)?;
    [(a, b), (b, c), (c, a)].into_iter().try_for_each(|(from, to)| ping_both(from, to))?;
    on_c.signal(Signal::SIGSTOP)?;
    let floods = [flood(a, c)?, flood(b, c)?];
    let pings = a.spawn(&format!("ping -n -q -c 100 -i 0.04 -W 20 {}", b.tunnel()))?;
    on_a.wait_for("drops", |status| status.peer("c")?.expect_at_least("/drops/queue_full", 1))?;
    exchange(b, a, a.tunnel(), 100, "--window 4 --sizes 64,30000")?;
    mentions(&pings.finish()?, "100 received")?;
    drop(floods);
    on_c.signal(Signal::SIGCONT)?;
    on_a.wait_up()?;
    rctun_lab::traffic::reach(a, c.tunnel())
}

fn the_longest_prefix_wins(a: &Host, b: &Host, c: &Host) -> Result<()> {
    let _daemons = mesh([a, b, c], |_, config| {
        let config = config.allow(b, &["203.0.113.128/25", "2001:db8:100::/40"]);
        config.allow(c, &["203.0.113.192/26", "2001:db8:1c0::/48"])
    })?;
    let (at_b, at_c) = ("203.0.113.191 2001:db8:1bf::1", "203.0.113.192 2001:db8:1c0::1");
    with_addresses(b, at_b, || {
        with_addresses(c, at_c, || {
            let mut addresses = at_b.split(' ').chain(at_c.split(' '));
            addresses.try_for_each(|address| ping(a, address.parse::<IpAddr>()?, ""))
        })
    })
}

fn broadcast_and_multicast_reach_every_peer(a: &Host, b: &Host, c: &Host) -> Result<()> {
    let _daemons = mesh([a, b, c], defaults)?;
    // Every host is in the all-hosts groups without joining them.
    for group in ["198.51.100.255", "255.255.255.255", "224.0.0.1", "ff02::1"] {
        let ignore =
            |value| format!("echo {value} >/proc/sys/net/ipv4/icmp_echo_ignore_broadcasts");
        in_parallel([b, c], |host| host.run(&ignore(0)))?;
        let pings = a.spawn(&format!("ping -n -b -L -i 0.2 -s 20000 -w 80 -I rct0 {group}"))?;
        eventually(&format!("two peers to answer {group}"), || {
            let output = pings.peek()?;
            let sources =
                output.stdout.lines().filter_map(|line| line.split(" bytes from ").nth(1));
            let sources: std::collections::HashSet<_> =
                sources.filter_map(|rest| rest.split(' ').next()).collect();
            ensure!(sources.len() == 2, "{output}");
            Ok(())
        })?;
        in_parallel([b, c], |host| host.run(&ignore(1)))?;
    }
    ping(a, link_local(c)?, "-I rct0")
}

fn broadcast_can_be_turned_off(a: &Host, b: &Host) -> Result<()> {
    let [on_a, on_b] = mesh([a, b], quiet)?;
    refused(a, "ping -n -b -c 3 -i 0.01 -W 0.1 -L -I rct0 224.0.0.1")?;
    on_a.wait_for("the drops", |status| status.expect_at_least("/drops/broadcast_off", 3))?;
    ping(a, b.tunnel(), "")?;
    on_b.peer(a)?.expect("/traffic/rx_packets", 1)
}

/// ```text
/// lan 203.0.113.130 --1500-- .129 a ==rct0== b .193 --1500-- 203.0.113.194 lan
/// ```
fn subnets_with_small_frames_are_forwarded(a: &Host, b: &Host) -> Result<()> {
    let forwarding =
        |on| format!("sysctl -q net.ipv4.ip_forward={on} net.ipv6.conf.all.forwarding={on}");
    in_parallel([(a, 129, "a"), (b, 193, "b")], |(host, router, net)| {
        host.run(&format!(
            "{}
            ip netns add lan
            ip -batch - <<END
                link add lan up mtu 1500 type veth peer name eth0 mtu 1500 netns lan
                address add 203.0.113.{router}/26 dev lan
                address add 2001:db8:{net}::1/64 dev lan nodad\nEND
            ip -n lan -batch - <<END
                link set eth0 up
                address add 203.0.113.{}/26 dev eth0
                address add 2001:db8:{net}::2/64 dev eth0 nodad
                route add default via 203.0.113.{router}
                route add default via 2001:db8:{net}::1\nEND",
            forwarding(1),
            router + 1
        ))
    })?;
    let [on_a, _on_b] = mesh([a, b], |_, config| {
        let config = config.allow(a, &["203.0.113.128/26", "2001:db8:a::/64"]);
        config.allow(b, &["203.0.113.192/26", "2001:db8:b::/64"])
    })?;
    for (from, to, address) in [(a, b, "203.0.113.194"), (b, a, "[2001:db8:a::2]")] {
        let port = fresh_port();
        let receiver = listen(to, &format!("ip netns exec lan probe tcp-receive {port}"))?;
        let sent =
            from.run(&format!("ip netns exec lan probe tcp-send {address}:{port} --mebibytes 4"))?;
        ensure!(sent == receiver.finish()?, "the transfer to {address} was changed");
    }
    a.run("ip netns exec lan ping -c 1 -W 20 -s 5000 203.0.113.194")?;
    a.run("ip netns exec lan ping -c 1 -W 20 -s 5000 2001:db8:b::2")?;
    let peer = on_a.peer(b)?;
    let (bytes, packets) = (peer.count("/traffic/tx_bytes")?, peer.count("/traffic/tx_packets")?);
    ensure!(packets < bytes / 1500, "forwarded segments did not cross as larger frames");
    in_parallel([a, b], |host| {
        host.run(&format!("ip link del lan; ip netns del lan; {}", forwarding(0)))
    })?;
    Ok(())
}

fn routes_go_to_the_chosen_table_or_nowhere(a: &Host, b: &Host) -> Result<()> {
    let prefixes = ["203.0.113.128/26", "2001:db8:b::/64"];
    let _daemons = mesh([a, b], |host, config| match host.name() {
        "a" => config.allow(b, &prefixes).interface("table", 100),
        _ => config.allow(a, &prefixes).interface("table", "off"),
    })?;
    for prefix in prefixes {
        let routes = "ip -4 route show table all; ip -6 route show table all";
        let on_a = a.run(routes)?;
        let on_a: Vec<_> = on_a.lines().filter(|route| route.starts_with(prefix)).collect();
        ensure!(on_a.len() == 1 && on_a[0].contains("dev rct0 table 100"), "{on_a:?}");
        ensure!(!b.run(routes)?.contains(prefix), "b has a route to {prefix}");
    }
    ping_both(a, b)
}

fn a_foreign_source_is_dropped(a: &Host, b: &Host) -> Result<()> {
    let [_on_a, on_b] = mesh([a, b], quiet)?;
    with_addresses(a, "198.51.100.77 2001:db8::77", || {
        refused(a, &format!("ping -c 1 -W 0.1 -I 198.51.100.77 {}", b.tunnel()))?;
        refused(a, &format!("ping -c 1 -W 0.1 -I 2001:db8::77 {}", b.tunnel6())).map(drop)
    })?;
    on_b.wait_for("two drops", |status| status.expect("/peers/0/drops/foreign_source", 2))?;
    let delivered = b.run("cat /sys/class/net/rct0/statistics/rx_packets")?;
    ensure!(delivered.trim() == "0", "{delivered} packets entered the interface");
    let sink = Sink::start(b, b.tunnel(), 1)?;
    sink.fill(a, "")?;
    sink.check()
}

fn a_window_grows_under_load_and_shrinks_when_idle(a: &Host, b: &Host) -> Result<()> {
    let [_on_a, on_b] = mesh([a, b], |_, config| config.tuning("lanes", 1).tuning("window", 8))?;
    const WINDOW: &str = "/peers/0/connections/0/window";
    // The first control messages can widen it for a moment.
    on_b.wait_for("the window at rest", |status| status.expect(WINDOW, 4))?;
    eventually("the window to grow", || {
        Transfer::run(a, b, b.tunnel(), 2)?;
        on_b.status()?.expect_at_least(WINDOW, 5)
    })?;
    on_b.wait_for("the window to shrink", |status| status.expect(WINDOW, 4))
}

fn every_pair_of_64_nodes_is_reachable(hosts: &[Host]) -> Result<()> {
    let hosts = &hosts[..64];
    let members: Vec<_> = hosts.iter().collect();
    // Sixty-four daemons share this machine's processors, so each may go unheard for a while.
    let daemons = Daemon::mesh(&members, |_, config| {
        config.tuning("lanes", 1).tuning("stall-timeout", 20).tuning("dead-timeout", 120)
    })?;
    for (index, host) in hosts.iter().enumerate().skip(1) {
        let others: Vec<_> = hosts[..index].iter().map(|it| it.tunnel().to_string()).collect();
        host.run(&format!("for it in {}; do ping -n -q -c 1 -W 20 $it; done", others.join(" ")))?;
    }
    let one_each =
        |daemon: &Daemon| daemon.wait_for("63 pairs", |it| it.expect("/queue_pairs", 63));
    daemons.iter().try_for_each(one_each)
}
