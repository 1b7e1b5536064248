//! Underlays with routers, service addresses and VRFs, and routes that would swallow them.

use anyhow::{Result, ensure};
use rctun_lab::traffic::{ping, reach};
use rctun_lab::{Config, Daemon, Fabric, Host, PATIENCE, eventually, in_parallel};

use crate::harness::scenarios;
use crate::support::{
    FOLDER, both_families, defaults, keyed, mentions, mesh, share_a_key, with_addresses,
};

scenarios![
    EVERY Pair(no_route_by_hand_takes_a_listed_peers_endpoint),
    EVERY Trio(a_node_joins_through_a_seed_whose_routes_lead_into_the_tunnel),
    EVERY Pair(a_service_address_neither_renumbers_a_node_nor_is_given_out),
    EVERY Pair(a_members_other_addresses_are_tried),
    VERBS Pair(init_gives_out_an_address_that_rdma_can_use),
    EVERY Pair(a_router_behind_a_gateway_can_report_its_mtu),
    EVERY Trio(a_gateway_on_standby_or_in_another_table_may_send),
    VERBS Pair(an_underlay_in_a_vrf_is_named_with_a_way_that_works),
    VERBS Pair(the_interface_works_in_a_bond),
    NATIVE Pair(deleted_routes_give_their_memory_back),
];

/// A host's addresses in a subnet of its own, each with that subnet.
fn far(host: &Host) -> [(String, String); 2] {
    let n = host.number();
    [
        (format!("198.18.{n}.1"), format!("198.18.{n}.0/24")),
        (format!("2001:db8:e:{n}::1"), format!("2001:db8:e:{n}::/64")),
    ]
}

/// Runs `body` while each host has its [`far`] addresses, which the others reach by a wider route.
fn across_subnets<const N: usize>(
    hosts: [&Host; N],
    body: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let change = |verb: &str| {
        in_parallel(hosts, |host| {
            host.may_lose_a_route();
            let [(v4, _), (v6, _)] = far(host);
            host.run(&format!(
                "ip address {verb} {v4}/24 dev eth0; ip address {verb} {v6}/64 dev eth0 nodad
                 ip route {verb} 198.18.0.0/15 dev eth0; ip route {verb} 2001:db8:e::/47 dev eth0"
            ))
        })
    };
    change("add")?;
    body()?;
    change("del").map(drop)
}

fn leaves_by(host: &Host, address: &str, interface: &str) -> Result<()> {
    eventually("the route", || {
        mentions(&host.run(&format!("ip route get {address}"))?, &format!("dev {interface}"))
    })
}

/// After each route, a new connection has to be made.
fn no_route_by_hand_takes_a_listed_peers_endpoint(a: &Host, b: &Host) -> Result<()> {
    across_subnets([a, b], || {
        for ((own, _), (theirs, subnet)) in far(a).into_iter().zip(far(b)) {
            let [on_a, mut on_b] = mesh([a, b], |host, config| {
                let listen = if host.name() == "a" { &own } else { &theirs };
                config
                    .interface("listen", &**listen)
                    .peer(a, "endpoint", &*own)
                    .peer(b, "endpoint", &*theirs)
            })?;
            for prefix in [&subnet, &theirs] {
                a.run(&format!("ip route add {prefix} dev rct0"))?;
                leaves_by(a, &theirs, "eth0")?;
                on_b.stop()?;
                on_b.start_again()?;
                reach(a, b.tunnel())?;
            }
            on_a.status()?
                .expect_words("/warnings", &format!("{theirs} through rct0 is overridden"))?;
        }
        Ok(())
    })
}

/// First the route is a member's, and then one made by hand.
fn a_node_joins_through_a_seed_whose_routes_lead_into_the_tunnel(
    a: &Host,
    b: &Host,
    c: &Host,
) -> Result<()> {
    share_a_key(&[a, b, c])?;
    across_subnets([a, b, c], || {
        for (family, wide) in [(0, "198.18.0.0/16"), (1, "2001:db8:e::/48")] {
            let address = |host| far(host)[family].0.clone();
            let config = |host| {
                let config = keyed(host, Config::mesh(host, [])).interface("listen", address(host));
                config.cluster("join", address(a))
            };
            for is_learnt in [true, false] {
                let _on_a =
                    Daemon::start(a, config(a).cluster("accept", is_learnt.then_some(wide)))?;
                let _on_b =
                    Daemon::start(b, config(b).cluster("advertise", is_learnt.then_some(wide)))?;
                reach(a, b.tunnel())?;
                if !is_learnt {
                    a.run(&format!("ip route add {wide} dev rct0"))?;
                }
                leaves_by(a, &address(c), "rct0")?;
                let on_c = Daemon::start(c, config(c))?;
                reach(c, a.tunnel())?;
                leaves_by(a, &address(c), "eth0")?;
                drop((on_c, _on_b, _on_a));
                in_parallel([a, b, c], |host| {
                    eventually("the interface to go", || {
                        host.run("test ! -e /sys/class/net/rct0")
                    })?;
                    host.run("for it in -4 -6; do ip $it route flush proto 82; done; rm -f /run/rctun/*.state")
                })?;
            }
        }
        Ok(())
    })
}

/// A failover tool adds its addresses, and then a network manager sets the host's own anew.
fn a_service_address_neither_renumbers_a_node_nor_is_given_out(a: &Host, b: &Host) -> Result<()> {
    share_a_key(&[a, b])?;
    let (_on_a, mut on_b) =
        (Daemon::start(a, Config::member(a))?, Daemon::start(b, Config::member(a))?);
    reach(a, b.tunnel())?;
    let services = |verb| {
        b.run(&format!(
            "ip address {verb} 192.0.2.100/32 dev eth0; ip address {verb} 2001:db8:f0::100/128 dev eth0 nodad"
        ))
    };
    services("add")?;
    b.may_lose_a_route();
    b.run(&format!("for it in del add; do ip address $it {}/24 dev eth0; done", b.address(0)))?;
    with_addresses(b, "198.18.0.100/32", || {
        for is_restart in [false, true] {
            match is_restart {
                true => on_b.stop().and_then(|_| on_b.start_again())?,
                false => on_b.reload(Config::member(a))?,
            }
            // On RoCE a connection has ended with the address, and may take a packet with it.
            both_families(b).into_iter().try_for_each(|address| reach(a, address))?;
            let given = on_b.status()?["cluster"]["endpoints"].to_string();
            ensure!(given.contains(&b.address(0).to_string()) && !given.contains("100"), "{given}");
        }
        Ok(())
    })?;
    services("del").map(drop)
}

/// b's first address is on a network that looks like one of a's, as container bridges do.
fn a_members_other_addresses_are_tried(a: &Host, b: &Host) -> Result<()> {
    share_a_key(&[a, b])?;
    across_subnets([a, b], || {
        a.run("ip link add pods up type bridge; ip address add 198.20.0.1/24 dev pods")?;
        b.run("ip address add 198.20.0.2/24 dev eth0")?;
        let [(seed, _), (good, _)] = [a, b].map(|host| far(host)[0].clone());
        let config = |host| keyed(host, Config::mesh(host, [])).cluster("join", &*seed);
        let on_a = Daemon::start(a, config(a))?;
        let _on_b = Daemon::start(b, config(b).interface("listen", ["198.20.0.2", &good]))?;
        reach(a, b.tunnel())?;
        on_a.peer(b)?.expect("/endpoints/0", "198.20.0.2")?;
        mentions(&on_a.peer(b)?["connections"].to_string(), &good)?;
        a.run("ip link del pods")?;
        b.run("ip address del 198.20.0.2/24 dev eth0").map(drop)
    })
}

/// Only eth0 has an RDMA device, and the address of eth1 is more like both peers'.
fn init_gives_out_an_address_that_rdma_can_use(a: &Host, _: &Host) -> Result<()> {
    let fabric = a.plan().fabric;
    a.run(&fabric.remove_device(1))?;
    for (peer, wire) in [("203.0.113.200", 0), ("203.0.113.2", 1)] {
        let flags =
            format!("--transport auto --address 198.51.100.1/24 --peer 198.51.100.2@{peer}");
        let printed = a.run(&format!("{FOLDER} rctun init {flags}; rm -r etc"))?;
        mentions(&printed, &format!("@{} ", a.address(wire)))?;
    }
    a.run(&fabric.add_device(1)).map(drop)
}

/// No route of a's leads to the link between b and the router, whose LAN has a small MTU.
fn a_router_behind_a_gateway_can_report_its_mtu(a: &Host, b: &Host) -> Result<()> {
    let lan = ["198.18.0.0/24", "2001:db8:a::/64"];
    let [on_a, _on_b] = mesh([a, b], |_, config| config.allow(b, &lan))?;
    let forwarding =
        |on| format!("sysctl -q net.ipv4.ip_forward={on} net.ipv6.conf.all.forwarding={on}");
    b.run(&format!(
        "ip netns add router; ip link add wan up mtu 9000 type veth peer name wan mtu 9000 netns router
         ip address add 198.19.0.1/30 dev wan; ip address add 2001:db8:b::1/64 dev wan nodad
         ip -n router -batch - <<END
         link set wan up
         link add lan up type veth peer name far
         link set far up
         address add 198.19.0.2/30 dev wan
         address add 2001:db8:b::2/64 dev wan nodad
         route add default via 198.19.0.1
         route add ::/0 via 2001:db8:b::1
         route add {0} dev lan
         route add {1} dev lan\nEND
         ip route add {0} via 198.19.0.2; ip route add {1} via 2001:db8:b::2
         {2}; ip netns exec router {2}",
        lan[0], lan[1], forwarding(1)
    ))?;
    for target in ["198.18.0.9", "2001:db8:a::9"] {
        eventually("the path's MTU", || {
            a.try_run(&format!("ping -c 1 -W 1 -s 4000 -M do {target}"), PATIENCE)?;
            mentions(&a.run(&format!("ip route get {target}"))?, "mtu 1500")
        })?;
    }
    on_a.status()?.expect("/drops/foreign_source", 0)?;
    b.run(&format!("ip link del wan; ip netns del router; {}", forwarding(0))).map(drop)
}

/// Only b has the service, so an answer shows where a packet went. c's own packets need none.
fn a_gateway_on_standby_or_in_another_table_may_send(a: &Host, b: &Host, c: &Host) -> Result<()> {
    let [on_a, _on_b, _on_c] = mesh([a, b, c], defaults)?;
    let v4 = (
        "198.18.0.0/16",
        "198.18.0.0/24",
        "198.18.0.",
        [a, b, c].map(|it| it.tunnel().to_string()),
    );
    let v6 = (
        "2001:db8:a::/48",
        "2001:db8:a::/64",
        "2001:db8:a::",
        [a, b, c].map(|it| it.tunnel6().to_string()),
    );
    for (wide, narrow, net, [own, main, other]) in [v4, v6] {
        a.run(&format!("ip route add {wide} via {main} metric 10"))?;
        for (route, is_named) in [
            (format!("{wide} via {other} metric 20"), false),
            (format!("{narrow} via {other} table 200"), true),
        ] {
            a.run(&format!("ip route add {route}"))?;
            with_addresses(b, &format!("{net}2"), || {
                eventually("an answer", || {
                    ping(a, format!("{net}2").parse::<std::net::IpAddr>()?, "")
                })
            })?;
            let received = || on_a.peer(c)?.count("/traffic/rx_bytes");
            let before = received()?;
            with_addresses(c, &format!("{net}3"), || {
                eventually("c's packets", || {
                    c.try_run(&format!("ping -c 1 -W 0.2 -s 20000 -I {net}3 {own}"), PATIENCE)?;
                    ensure!(received()? > before + 20_000, "none has entered");
                    Ok(())
                })
            })?;
            ensure!(on_a.status()?["warnings"].to_string().contains("Ethernet mode") == is_named);
            a.run(&format!("ip route del {route}"))?;
        }
    }
    Ok(())
}

fn an_underlay_in_a_vrf_is_named_with_a_way_that_works(a: &Host, b: &Host) -> Result<()> {
    a.run("ip link add blue up type vrf table 10; ip link set eth1 master blue; mount -t cgroup2 none /sys/fs/cgroup")?;
    let config = |host| {
        let on_eth1 =
            |config: Config, it: &Host| config.peer(it, "endpoint", it.address(1).to_string());
        [a, b].into_iter().fold(Config::mesh(host, [a, b]), on_eth1)
    };
    a.may_lose_a_route();
    let words = "on eth1 is in the VRF blue";
    let mut on_a = Daemon::start(a, config(a))?;
    on_a.wait_for("the VRF", |status| status.expect_words("/warnings", words))?;
    on_a.stop()?;
    mentions(&a.try_run(&format!("rctun doctor {}", Daemon::FILE), PATIENCE)?.stdout, words)?;

    // Soft-RoCE receives on a UDP socket outside the VRF.
    a.run("sysctl -q net.ipv4.udp_l3mdev_accept=1")?;
    let setup = if a.plan().fabric == Fabric::Rxe { "tcp" } else { "rdma-cm" };
    on_a = Daemon::start_program(a, "ip vrf exec blue rctun", config(a).interface("setup", setup))?;
    let _on_b = Daemon::start(b, config(b).interface("setup", setup))?;
    reach(a, b.tunnel())?;
    ensure!(!on_a.status()?["warnings"].to_string().contains("VRF"));
    on_a.stop()?;
    a.run("sysctl -q net.ipv4.udp_l3mdev_accept=0")?;
    a.run("ip link del blue; umount /sys/fs/cgroup").map(drop)
}

fn the_interface_works_in_a_bond(a: &Host, b: &Host) -> Result<()> {
    let _daemons =
        mesh([a, b], |_, config| config.interface("mode", "ethernet").interface("mtu", 1500))?;
    a.run(
        "ip link add bond9 up address 02:00:5e:00:53:01 type bond mode active-backup
         ip link set rct0 down master bond9; ip address add 198.18.0.1/24 dev bond9",
    )?;
    b.run("ip address add 198.18.0.2/24 dev rct0")?;
    reach(b, std::net::Ipv4Addr::new(198, 18, 0, 1))?;
    mentions(&a.run("cat /sys/class/net/rct0/address")?, "02:00:5e:00:53:01")?;
    a.run("ip link del bond9").map(drop)
}

fn deleted_routes_give_their_memory_back(a: &Host, b: &Host) -> Result<()> {
    let [on_a, _on_b] = mesh([a, b], defaults)?;
    let pid = on_a.status()?.count("/pid")?;
    let kib = || a.read::<u64>(&format!("awk '/RssAnon/ {{ print $2 }}' /proc/{pid}/status"));
    let change = |verb: &str, count: u32| {
        a.run(&format!(
            "seq 100000 | awk '{{ printf \"route {verb} 2001:db8:%x:%x::/64 via {}\\n\", 4096 + $1 / 256, $1 % 256 }}' | ip -batch -",
            b.tunnel6()
        ))?;
        on_a.wait_for("the routes", |status| status.expect("/next_hop_routes", count))
    };
    let before = kib()?;
    change("add", 100_000)?;
    let grown = kib()? - before;
    change("del", 0)?;
    eventually("the memory to go back", || {
        let kept = kib()?.saturating_sub(before);
        ensure!(kept < grown / 4, "{kept} of {grown} KiB are kept");
        Ok(())
    })
}
