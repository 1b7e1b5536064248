//! `[cluster]`: nodes that find each other from one file, and connect on demand.

use std::net::IpAddr;

use anyhow::{Result, ensure};
use rctun_lab::traffic::{Sink, Transfer, exchange, ping};
use rctun_lab::{Config, Daemon, Host, Report, Signal, eventually};
use serde_json::{Value, json};

use crate::harness::scenarios;
use crate::support::{
    block, exits_with, give_keys, mentions, mentions_all, ping_both, unblock, wait_spread,
    with_addresses,
};

scenarios![
    EVERY Pair(a_member_is_connected_on_demand_and_closed_when_idle) CORE,
    EVERY Pair(packets_that_meet_a_closing_connection_all_arrive),
    EVERY Trio(members_leave_die_and_return_and_the_first_is_not_special),
    EVERY Pair(an_advertised_prefix_is_routed_if_it_is_accepted),
    EVERY Trio(an_idle_member_is_reached_by_next_hop_floating_address_and_broadcast),
    EVERY Pair(listen_gives_a_member_two_paths),
    RXE Pair(members_are_set_up_over_tcp),
    EVERY Trio(the_first_member_with_an_address_keeps_it),
    EVERY Trio(bad_gossip_is_counted_and_changes_nothing),
    EVERY Pair(an_idle_member_has_more_floating_addresses_than_gossip_carries),
    EVERY Trio(a_dead_gateway_loses_its_share_of_a_multipath_route),
    EVERY Trio(a_node_moves_to_another_cluster_and_merges_nothing),
    EVERY Trio(remembered_members_meet_again_without_their_seed),
    NATIVE Pair(a_reload_without_the_cluster_says_farewell),
    NATIVE Pair(a_start_waits_for_the_address_of_host_from),
    NATIVE Crowd(a_hundred_nodes_from_one_file_heal),
];

/// Daemons on all of `hosts` that know each other.
pub fn cluster<const N: usize>(
    hosts: [&Host; N],
    adjust: impl Fn(&Host, Config) -> Config,
) -> Result<[Daemon<'_>; N]> {
    Config::share_a_key(hosts)?;
    let start = |host| Daemon::start(host, adjust(host, Config::member(hosts[0])));
    let daemons = hosts.into_iter().map(start).collect::<Result<Vec<_>>>()?;
    daemons.iter().try_for_each(|daemon| wait_members(daemon, N - 1))?;
    let mut daemons = daemons.into_iter();
    Ok(hosts.map(|_| daemons.next().expect("there is a daemon for each host")))
}

pub fn wait_members(daemon: &Daemon, count: usize) -> Result<()> {
    daemon.wait_for(&format!("{count} members"), |status| status.expect("/cluster/members", count))
}

pub fn wait_state(daemon: &Daemon, member: &Host, state: &str) -> Result<()> {
    daemon.wait_for(&format!("{} to be {state}", member.name()), |status| {
        status.peer(member.name())?.expect("/state", state)
    })
}

fn expect_no_drops(daemon: &Daemon, member: &Host) -> Result<()> {
    daemon.peer(member)?.expect("/drops", json!({}))
}

fn remembered_members_meet_again_without_their_seed(a: &Host, b: &Host, c: &Host) -> Result<()> {
    let mut daemons = cluster([a, b, c], |_, config| config)?;
    eventually("b to remember c", || {
        b.run(&format!("grep -F '\"{}\"' $STATE_DIRECTORY/rct0.members", c.tunnel()))
    })?;
    daemons.iter_mut().try_for_each(Daemon::crash)?;
    // A state folder that cannot be made costs c only its own memory.
    c.run("rm -rf $STATE_DIRECTORY; touch $STATE_DIRECTORY")?;
    daemons[1..].iter_mut().try_for_each(Daemon::start_again)?;
    daemons[1..].iter().try_for_each(|daemon| wait_members(daemon, 1))?;
    eventually("c to warn", || c.run("grep 'cannot write .*rct0.members' rctun.log"))?;
    ping(b, c.tunnel(), "").map(drop)
}

fn a_member_is_connected_on_demand_and_closed_when_idle(a: &Host, b: &Host) -> Result<()> {
    let daemons = cluster([a, b], |_, config| config.cluster("idle-timeout", 2))?;
    // The kernel has reported its groups and asked for routers by now, or does so meanwhile.
    a.run("rctun wait rct0 --count 0 --timeout 0; sleep 2")?;
    daemons[0].peer(b)?.expect("/connects", 0)?;
    mentions_all(&a.run("rctun status --state idle")?, &["member: b", "1 other member is alive"])?;
    mentions_all(&a.run("rctun metrics")?, &["peer=\"b\"} 1", "rctun_gossip_bytes_total"])?;
    a.run("rctun wait rct0 --peer b")?;
    daemons[0].peer(b)?.expect_at_least("/connects", 1)?;
    wait_state(&daemons[0], b, "idle")?;
    for (from, to) in [(a, b), (b, a)] {
        ping(from, to.tunnel6(), "-s 60000")?;
        Transfer::run(from, to, to.tunnel(), 4)?;
        for (daemon, other) in daemons.iter().zip([b, a]) {
            wait_state(daemon, other, "idle")?;
            daemon.wait_for("no queue pair", |status| status.expect("/queue_pairs", 0))?;
        }
    }
    let sink = Sink::start(b, b.tunnel(), 100)?;
    sink.fill(a, "--sizes 64,1400")?;
    sink.check()?;
    daemons.iter().try_for_each(|daemon| {
        let status = daemon.status()?;
        status.expect("/drops/connection_lost", 0).and(status.expect("/drops/peer_down", 0))
    })
}

/// Datagrams come at intervals around the time at which the connection closes.
fn packets_that_meet_a_closing_connection_all_arrive(a: &Host, b: &Host) -> Result<()> {
    let [on_a, on_b] = cluster([a, b], |_, config| config.cluster("idle-timeout", 1))?;
    let sinks = [Sink::start(a, a.tunnel(), 10)?, Sink::start(b, b.tunnel(), 10)?];
    rctun_lab::in_parallel(
        sinks.iter().zip([(b, 1_255_000), (a, 1_260_000)]),
        |(sink, (from, gap))| {
            sink.fill(from, &format!("--sizes 64 --gap-us {gap}"))?;
            sink.check()
        },
    )?;
    on_a.peer(b)?.expect_at_least("/connects", 2)?;
    expect_no_drops(&on_a, b).and(expect_no_drops(&on_b, a))
}

fn members_leave_die_and_return_and_the_first_is_not_special(
    a: &Host,
    b: &Host,
    c: &Host,
) -> Result<()> {
    let [mut on_a, on_b, mut on_c] = cluster([a, b, c], |_, config| config)?;
    ping_both(b, a)?;
    on_a.signal(Signal::SIGKILL)?;
    wait_state(&on_b, a, "down")?;
    mentions(&exits_with(b, &format!("ping -c 1 -W 20 {}", a.tunnel()), 1)?, "unreachable")?;
    mentions(&exits_with(b, "rctun wait rct0 --timeout 0", 75)?, "peer a is down")?;
    ping_both(b, c)?;

    // The one member that c's file names is dead, so the cluster has to find c.
    on_c.stop()?;
    wait_state(&on_b, c, "left")?;
    mentions(&b.run("rctun metrics")?, "rctun_peer_left{interface=\"rct0\",peer=\"c\"} 1")?;
    on_c.start_again()?;
    wait_members(&on_c, 1)?;
    wait_members(&on_b, 1)?;
    ping_both(c, b)?;
    on_a.start_again()?;
    [&on_a, &on_b, &on_c].into_iter().try_for_each(|daemon| wait_members(daemon, 2))?;
    ping_both(b, a).and(ping_both(a, c))
}

fn a_reload_without_the_cluster_says_farewell(a: &Host, b: &Host) -> Result<()> {
    let [on_a, mut on_b] = cluster([a, b], |_, config| config)?;
    on_b.reload(Config::mesh(b, []).interface("key-file", Config::KEY_FILE))?;
    wait_state(&on_a, b, "left")?;
    a.run("rctun wait rct0 --timeout 0").map(drop)
}

fn an_advertised_prefix_is_routed_if_it_is_accepted(a: &Host, b: &Host) -> Result<()> {
    let [on_a, mut on_b] = cluster([a, b], |host, config| match host.name() {
        // With encryption, the routes would outlast the gateway.
        "a" => config
            .interface("encrypt", "off")
            .cluster("accept", json!(["203.0.113.128/25", "2001:db8:b::/48"])),
        _ => config
            .cluster("advertise", json!(["203.0.113.128/26", "2001:db8:b::/64", "198.18.0.0/24"])),
    })?;
    let routes = || a.run("ip route show dev rct0; ip -6 route show dev rct0");
    eventually("the routes", || {
        mentions_all(&routes()?, &["203.0.113.128/26", "2001:db8:b::/64"])
    })?;
    ensure!(!routes()?.contains("198.18."), "a refused prefix has a route");
    on_a.peer(b)?.expect_words("/problems/0", "198.18.0.0/24, which is refused")?;
    with_addresses(b, "203.0.113.129 2001:db8:b::1", || {
        ["203.0.113.129", "2001:db8:b::1"]
            .iter()
            .try_for_each(|it| ping(a, it.parse::<IpAddr>()?, ""))
    })?;
    on_b.stop()?;
    eventually("the routes to go", || {
        ensure!(!routes()?.contains("203.0.113.128"), "they are there");
        Ok(())
    })
}

fn an_idle_member_is_reached_by_next_hop_floating_address_and_broadcast(
    a: &Host,
    b: &Host,
    c: &Host,
) -> Result<()> {
    let [on_a, _on_b, _on_c] = cluster([a, b, c], |_, config| {
        config.interface("floating", "198.51.100.200/29").cluster("idle-timeout", 2)
    })?;
    a.run(&format!("ip route add 203.0.113.128/26 via {} dev rct0", b.tunnel()))?;
    with_addresses(b, "203.0.113.129", || ping(a, [203, 0, 113, 129], ""))?;
    c.run("ip address add 198.51.100.200/32 dev rct0")?;
    on_a.wait_for("the claim", |status| status.peer("c")?.expect("/floating/0", "198.51.100.200"))?;
    on_a.peer(c)?.expect("/connects", 0)?;
    ping(a, [198, 51, 100, 200], "")?;

    [b, c].into_iter().try_for_each(|member| wait_state(&on_a, member, "idle"))?;
    let answers = a.run("ping -n -w 6 -i 2 -L ff02::1%rct0")?;
    let firsts = answers.lines().filter(|line| line.contains("icmp_seq=1 ")).count();
    ensure!(firsts == 2, "b and c should each answer the first request once: {answers}");
    Ok(())
}

fn an_idle_member_has_more_floating_addresses_than_gossip_carries(
    a: &Host,
    b: &Host,
) -> Result<()> {
    let [on_a, _on_b] = cluster([a, b], |_, config| {
        config.interface("floating", "198.51.100.192/26").cluster("idle-timeout", 2)
    })?;
    b.run("printf 'address add 198.51.100.%d/32 dev rct0\\n' {200..239} | ip -batch -")?;
    on_a.wait_for("all claims of the idle member", |status| {
        let peer = status.peer("b")?;
        peer.expect("/floating/39", "198.51.100.239").and(peer.expect("/state", "idle"))
    })?;
    ping(a, [198, 51, 100, 239], "")
}

fn a_dead_gateway_loses_its_share_of_a_multipath_route(a: &Host, b: &Host, c: &Host) -> Result<()> {
    let [on_a, mut on_b, _on_c] = cluster([a, b, c], |_, config| config)?;
    a.run(&format!(
        "ip route add 203.0.113.128/27 nexthop via {} nexthop via {}",
        b.tunnel(),
        c.tunnel()
    ))?;
    on_a.wait_for("the route", |status| status.expect("/next_hop_routes", 1))?;
    let behind = Vec::from_iter((129..145).map(|last| IpAddr::from([203, 0, 113, last])));
    let list = String::from_iter(behind.iter().map(|it| format!("{it} ")));
    let ping_all = || behind.iter().try_for_each(|&it| ping(a, it, ""));
    with_addresses(c, &list, || {
        with_addresses(b, &list, ping_all)?;
        for gateway in [b, c] {
            on_a.peer(gateway)?.expect_at_least("/connects", 1)?;
        }
        on_b.crash()?;
        wait_state(&on_a, b, "down")?;
        ping_all()
    })
}

fn a_node_moves_to_another_cluster_and_merges_nothing(a: &Host, b: &Host, c: &Host) -> Result<()> {
    let [on_a, mut on_c] = cluster([a, c], |_, config| config)?;
    give_keys(b, &[&a.run(&format!("cat {}", Config::KEY_FILE))?])?;
    let on_b = Daemon::start(b, Config::member(b))?;
    ping_both(a, c)?;

    on_c.reload(Config::member(b))?;
    wait_state(&on_a, c, "left")?;
    [&on_b, &on_c].into_iter().try_for_each(|daemon| wait_members(daemon, 1))?;
    ping_both(b, c)?;
    on_c.wait_for("hellos from the old cluster", |status| {
        status.expect_at_least("/cluster/refused/misaddressed", 5)
    })?;
    on_a.status()?.expect("/cluster/members", 0)?;
    on_b.status()?.expect("/cluster/members", 1)
}

fn listen_gives_a_member_two_paths(a: &Host, b: &Host) -> Result<()> {
    let [on_a, _on_b] = cluster([a, b], |host, config| {
        config.interface("listen", json!([host.address(0), host.address(1)]))
    })?;
    exchange(a, b, b.tunnel(), 50, "--sizes 64,30000")?;
    wait_spread(&on_a, b, "remote", &["192.0.2.2", "203.0.113.2"])
}

fn members_are_set_up_over_tcp(a: &Host, b: &Host) -> Result<()> {
    let [on_a, _on_b] =
        cluster([a, b], |_, config| config.interface("setup", "tcp").cluster("idle-timeout", 2))?;
    for _ in 0..2 {
        ping(a, b.tunnel(), "")?;
        on_a.wait_for("a set-up over TCP", |status| {
            ping(a, b.tunnel(), "")?;
            status.peer("b")?.expect("/connections/0/setup", "tcp")
        })?;
        wait_state(&on_a, b, "idle")?;
    }
    expect_no_drops(&on_a, b)
}

fn the_first_member_with_an_address_keeps_it(a: &Host, b: &Host, c: &Host) -> Result<()> {
    let [on_a, on_b] = cluster([a, b], |_, config| config)?;
    give_keys(c, &[&a.run(&format!("cat {}", Config::KEY_FILE))?])?;
    let copy = Config::member(a).interface("host-from", Value::Null);
    let on_c = Daemon::start(c, copy.interface("address", format!("{}/24", b.tunnel())))?;
    for (daemon, words) in [(&on_b, "this node had it first"), (&on_c, "give this node another")] {
        daemon.wait_for("the conflict", |status| status.expect_words("/warnings/0", words))?;
        daemon.wait_logged(words)?;
    }
    exits_with(c, &format!("ping -c 1 -W 20 {}", a.tunnel()), 1)?;
    on_a.status()?.expect_at_least("/refusals/duplicate", 1)?;
    Transfer::run(a, b, b.tunnel(), 1)
}

fn bad_gossip_is_counted_and_changes_nothing(a: &Host, b: &Host, c: &Host) -> Result<()> {
    let [on_a, on_b] = cluster([a, b], |_, config| config)?;
    ping_both(a, b)?;
    Config::share_a_key([c])?;
    let on_c = Daemon::start(c, Config::member(a))?;
    on_c.wait_for("a warning", |status| status.expect_words("/warnings/0", "another key"))?;
    mentions(&exits_with(c, "rctun wait rct0 --timeout 0", 75)?, "found no other member")?;
    for start in [r"hello", r"rctg\x01"] {
        let send = format!("dd bs=5005 iflag=fullblock >/dev/udp/{}/4755", a.address(0));
        c.run(&format!("for size in 0 5000; do printf '{start}%*s' $size '' | {send}; done"))?;
    }
    // The kernel sends each of b's datagrams twice.
    b.run(&format!(
        "nft 'add table ip lab; add chain ip lab out {{ type filter hook postrouting priority 0; }}; \
         add rule ip lab out udp dport 4755 dup to {}'",
        a.address(0)
    ))?;
    let is_counted = |status: &Report| {
        let reasons = ["wrong_key", "stranger", "truncated", "oversized", "replayed"];
        reasons
            .iter()
            .try_for_each(|it| status.expect_at_least(&format!("/cluster/refused/{it}"), 1))
    };
    on_a.wait_for("each kind to be counted", is_counted)?;
    b.run("nft delete table ip lab")?;
    ensure!(on_a.status()?.list("/peers")?.len() == 1, "a has another member than b");
    on_b.peer(a)?.expect("/state", "up")?;
    ping_both(a, b)
}

fn a_start_waits_for_the_address_of_host_from(a: &Host, b: &Host) -> Result<()> {
    Config::share_a_key([a, b])?;
    b.run("ip address flush dev eth0")?;
    let [on_a, on_b] = [Daemon::start(a, Config::member(a))?, Daemon::start(b, Config::member(a))?];
    on_b.wait_logged("waiting for eth0")?;
    b.run("ip address add 192.0.2.77/24 dev eth0")?;
    wait_members(&on_a, 1)?;
    on_b.status()?.expect("/addresses", json!(["198.51.100.77/24", "2001:db8::c000:24d/64"]))?;
    ping(a, [198, 51, 100, 77], "")
}

fn a_hundred_nodes_from_one_file_heal(hosts: &[Host]) -> Result<()> {
    Config::share_a_key(hosts)?;
    let config = Config::member(&hosts[0]).tuning("lanes", 1).tuning("send-buffers", 16);
    let start = |host| Daemon::start(host, config.clone());
    let mut daemons = hosts.iter().map(start).collect::<Result<Vec<_>>>()?;
    let all_know =
        |daemons: &[Daemon], count| daemons.iter().try_for_each(|it| wait_members(it, count));
    let ring_answers = |step: usize| {
        (0..hosts.len())
            .try_for_each(|n| ping(&hosts[n], hosts[(n + step) % hosts.len()].tunnel(), ""))
    };
    all_know(&daemons, 99)?;
    daemons.iter().try_for_each(|daemon| daemon.status()?.expect("/queue_pairs", 0))?;
    ring_answers(1)?;

    // The first five die, five stop, and ten are cut off from all others.
    daemons[..5].iter().try_for_each(|daemon| daemon.signal(Signal::SIGKILL))?;
    daemons[5..10].iter_mut().try_for_each(Daemon::stop)?;
    hosts[10..20].iter().try_for_each(|host| block(host, "iif eth0"))?;
    all_know(&daemons[20..], 79)?;
    all_know(&daemons[10..20], 0)?;
    ping_both(&hosts[20], &hosts[60])?;

    hosts[10..20].iter().try_for_each(unblock)?;
    all_know(&daemons[10..], 89)?;
    daemons[..10].iter_mut().rev().try_for_each(Daemon::start_again)?;
    all_know(&daemons, 99)?;
    ring_answers(7)
}
