//! `setup = "tcp"`: the choice of ports, GIDs, the traffic class and the card's options.

use anyhow::{Context, Result, ensure};
use rctun_lab::traffic::{Transfer, reach};
use rctun_lab::{Config, Daemon, Fabric, Host, Release, eventually, in_parallel};

use crate::harness::scenarios;
use crate::setup::{on_every_port, on_rxe0, without_rdma_cm};
use crate::support::{
    block, keyed, mentions, mentions_all, mesh, on_fake_card, ping_both, share_a_key, unblock,
    wait_connections, wait_spread,
};

scenarios![
    RXE Pair(a_port_that_cannot_be_opened_is_no_rail),
    RXE Pair(a_device_that_fails_to_open_is_tried_again),
    RXE Pair(a_link_local_address_of_any_kind_is_enough),
    RXE Pair(a_routed_vlan_is_chosen_by_the_endpoint_or_by_gid_subnets),
    RXE Pair(the_class_and_the_level_are_those_of_rdma_cm),
    RXE Pair(a_port_that_comes_up_late_takes_its_place_by_name),
    RXE Pair(calls_read_no_ports_state),
    RXE Pair(a_renamed_device_is_used_on),
    RXE Pair(cards_agree_on_their_options),
    RXE Released(a_release_skips_the_offer_of_options),
    RXE Released(a_release_moves_a_connection_to_another_rail),
];

/// Runs `body` while eth0 has only its link-local address.
fn without_addresses(hosts: [&Host; 2], body: impl FnOnce() -> Result<()>) -> Result<()> {
    let addresses = |verb: &str| {
        in_parallel(hosts, |host| {
            host.may_lose_a_route();
            let (v4, v6) = (host.address(0), host.address6(0));
            host.run(&format!(
                "ip address {verb} {v4}/24 dev eth0; ip address {verb} {v6}/64 dev eth0 nodad"
            ))
        })
    };
    addresses("del")?;
    body()?;
    addresses("add").map(drop)
}

/// Gives a guest new devices, whose names are these numbers in the order of the wires.
fn make_devices(host: &Host, numbers: [u8; 2]) -> Result<()> {
    let [first, second] = numbers;
    let removals = [0, 1].map(|number| Fabric::Rxe.remove_device(number)).join("; ");
    host.run(&format!(
        "{removals}; rdma link add rxe{first} type rxe netdev eth0; rdma link add rxe{second} type rxe netdev eth1"
    ))
    .map(drop)
}

/// As in two pods whose virtual functions differ in their place among the host's.
fn a_port_that_cannot_be_opened_is_no_rail(a: &Host, b: &Host) -> Result<()> {
    make_devices(b, [1, 0])?;
    for (host, hidden) in [(a, "rxe1"), (b, "rxe0")] {
        host.run(&format!(
            "cd /sys/class/infiniband_verbs; rm /dev/infiniband/$(dirname $(grep -l {hidden} */ibdev))"
        ))?;
    }
    without_addresses([a, b], || {
        let [on_a, on_b] = mesh([a, b], |_, config| on_every_port(a, b, config))?;
        wait_spread(&on_a, b, "device", &["rxe0"])?;
        wait_spread(&on_b, a, "device", &["rxe1"])?;
        ping_both(a, b)?;
        let findings = b.run(&format!("rctun doctor {}", Daemon::FILE))?;
        mentions_all(&findings, &["and use rxe1:1\n", "cannot open rxe0"])
    })?;
    in_parallel([a, b], |host| make_devices(host, [0, 1])).map(drop)
}

/// Another port works meanwhile, and nothing announces that the first is ready. b cannot call.
fn a_device_that_fails_to_open_is_tried_again(a: &Host, b: &Host) -> Result<()> {
    share_a_key(&[a, b])?;
    a.put("rxe0.fails", "")?;
    let config = |host| keyed(host, on_every_port(a, b, Config::mesh(host, [a, b])));
    let _on_b = Daemon::start(b, config(b).peer(a, "endpoint", ()))?;
    let on_a = Daemon::start_program(a, &on_fake_card(""), config(a))?;
    wait_spread(&on_a, b, "device", &["rxe1"])?;
    a.run("rm rxe0.fails")?;
    wait_spread(&on_a, b, "device", &["rxe0", "rxe1"])
}

/// First the address is the one made from the MAC address, and then a random one.
fn a_link_local_address_of_any_kind_is_enough(a: &Host, b: &Host) -> Result<()> {
    without_addresses([a, b], || {
        for next_mode in [3, 0] {
            let daemons = mesh([a, b], |_, config| on_rxe0(a, b, config))?;
            Transfer::run(a, b, b.tunnel(), 1)?;
            drop(daemons);
            in_parallel([a, b], |host| {
                host.run(&format!(
                    "ip -6 address flush dev eth0 scope link; sysctl -q net.ipv6.conf.eth0.addr_gen_mode={next_mode}"
                ))?;
                eventually("the address", || {
                    host.run("ip -6 address show dev eth0 scope link -tentative | grep fe80")
                })
            })?;
        }
        Ok(())
    })
}

fn vlan_address(host: &Host) -> String {
    format!("198.18.{}.1", host.number())
}

/// Runs `body` while RDMA passes only by a VLAN on eth0, in which each host has a subnet of its own.
/// The kernel's priority 2, which is that of the class 106, gets the VLAN priority 5.
fn on_a_vlan(hosts: [&Host; 2], body: impl FnOnce() -> Result<()>) -> Result<()> {
    in_parallel(hosts, |host| {
        host.run(&format!(
            "ip link add roce up link eth0 type vlan id 5 egress-qos-map 2:5
             ip address add {}/24 dev roce; ip route add 198.18.0.0/16 dev roce",
            vlan_address(host)
        ))?;
        host.may_lose_a_route();
        block(host, "iifname != roce udp dport 4791")
    })?;
    body()?;
    in_parallel(hosts, |host| unblock(host).and_then(|()| host.run("ip link del roce"))).map(drop)
}

fn by_the_vlan(a: &Host, b: &Host, config: Config) -> Config {
    config.peer(a, "endpoint", vlan_address(a)).peer(b, "endpoint", vlan_address(b))
}

fn a_routed_vlan_is_chosen_by_the_endpoint_or_by_gid_subnets(a: &Host, b: &Host) -> Result<()> {
    on_a_vlan([a, b], || {
        let daemons = mesh([a, b], |_, config| by_the_vlan(a, b, on_rxe0(a, b, config)))?;
        ping_both(a, b)?;
        drop(daemons);
        let [on_a, _on_b] = mesh([a, b], |_, config| {
            on_every_port(a, b, config).interface("gid-subnets", "198.18.0.0/16")
        })?;
        wait_connections(&on_a, b, 1, |it| it.expect("/device", "rxe0"))?;
        ping_both(a, b)
    })
}

/// As the vendors' tool does, the first two rounds remove the folder that the class was set in.
fn the_class_and_the_level_are_those_of_rdma_cm(a: &Host, b: &Host) -> Result<()> {
    const FOLDER: &str = "/sys/kernel/config/rdma_cm/rxe0";
    let on_both = |script: &str| in_parallel([a, b], |host| host.run(script)).map(drop);
    let set_class =
        |tos| format!("mkdir -p {FOLDER}; echo {tos} >{FOLDER}/ports/1/default_roce_tos");
    let has_class = |setup: &str, level: u8| {
        let start = |host| {
            let config = by_the_vlan(a, b, Config::mesh(host, [a, b])).interface("setup", setup);
            let config = config.interface("devices", (setup == "tcp").then_some("rxe0"));
            host.run("rm -f rctun.log")?;
            Daemon::start_program(host, &on_fake_card(""), config)
        };
        let daemons = [start(a)?, start(b)?];
        reach(a, b.tunnel())?;
        in_parallel([a, b], |host| block(host, "udp dport 4791 ip length > 1000 ip dscp != 26"))?;
        Transfer::run(a, b, b.tunnel(), 1)?;
        daemons.iter().try_for_each(|it| it.wait_logged(&format!("service level {level},")))
    };
    on_both(&format!(
        "mount -t configfs none /sys/kernel/config; {}; rmdir {FOLDER}",
        set_class(106)
    ))?;
    on_a_vlan([a, b], || {
        for setup in ["rdma-cm", "tcp"] {
            has_class(setup, 5).context(setup)?;
        }
        on_both(&set_class(106))?;
        without_rdma_cm([a, b], || has_class("tcp", 3))
    })?;
    on_both(&format!("{}; rmdir {FOLDER}; umount /sys/kernel/config", set_class(0)))
}

/// b cannot call, so each of a's connections takes the rail of its number.
fn a_port_that_comes_up_late_takes_its_place_by_name(a: &Host, b: &Host) -> Result<()> {
    share_a_key(&[a, b])?;
    a.set_interface(0, false)?;
    let config = |host| keyed(host, on_every_port(a, b, Config::mesh(host, [a, b])));
    let _on_b = Daemon::start(b, config(b).peer(a, "endpoint", ()))?;
    let on_a = Daemon::start(a, config(a))?;
    wait_spread(&on_a, b, "device", &["rxe1"])?;
    a.set_interface(0, true)?;
    let are_in_place =
        || wait_connections(&on_a, b, 2, |it| it.expect("/device", format!("rxe{}", it["index"])));
    are_in_place()?;
    // The other rail keeps its place, and so there are still two connections.
    a.run(&Fabric::Rxe.remove_device(0))?;
    wait_connections(&on_a, b, 2, |it| it.expect("/device", "rxe1"))?;
    on_a.wait_for("the cause", |status| {
        status.expect_words("/peers/0/last_error", "rxe0:1 has been removed")
    })?;
    a.run(&Fabric::Rxe.add_device(0))?;
    are_in_place()?;
    ping_both(a, b)
}

fn calls_read_no_ports_state(a: &Host, b: &Host) -> Result<()> {
    let config = |host| on_rxe0(a, b, Config::mesh(host, [a, b]));
    let on_a = Daemon::start_program(a, "strace -D -o trace -e openat rctun", config(a))?;
    let mut on_b = Daemon::start(b, config(b))?;
    on_a.wait_up()?;
    let reads = |device| {
        a.read::<u32>(&format!(
            "grep -cE '{device}/ports/1/(state|phys_state|rate|sm_lid)' trace || true"
        ))
    };
    let before = reads("rxe0")?;
    for _ in 0..3 {
        on_b.stop()?;
        on_b.start_again()?;
        reach(a, b.tunnel())?;
    }
    let after = [reads("rxe0")?, reads("rxe1")?];
    ensure!(before > 0 && after == [before, 0], "{before} reads, and then {after:?}");
    Ok(())
}

/// The daemon has listed the devices under their old names, and has not opened this one.
fn a_renamed_device_is_used_on(a: &Host, b: &Host) -> Result<()> {
    let config =
        |host, device| on_rxe0(a, b, Config::mesh(host, [a, b])).interface("devices", device);
    let mut on_a =
        Daemon::start(a, config(a, "card").interface("listen", a.address(1).to_string()))?;
    let mut on_b = Daemon::start(b, config(b, "rxe0"))?;
    a.run("rdma dev set rxe0 name card")?;
    wait_spread(&on_a, b, "device", &["card"])?;
    let guid = a.run("cut -d: -f5- /sys/class/infiniband/card/ports/1/gids/0")?;
    on_a.reload(on_a.config().interface("devices", guid.trim()))?;
    a.run("rdma dev set card name rxe0")?;
    on_b.stop()?;
    on_b.start_again()?;
    wait_spread(&on_a, b, "device", &["rxe0"])?;
    ping_both(a, b)
}

/// Starts a daemon on `host` that only answers, unless it `calls`.
fn with_card<'a>(host: &'a Host, peer: &Host, program: &str, calls: bool) -> Result<Daemon<'a>> {
    host.run("rm -f rctun.log")?;
    let config = keyed(host, Config::mesh(host, [peer])).interface("setup", "tcp");
    let endpoint = calls.then(|| peer.address(1).to_string());
    Daemon::start_program(
        host,
        program,
        config.interface("devices", "rxe0").peer(peer, "endpoint", endpoint),
    )
}

fn cards_agree_on_their_options(a: &Host, b: &Host) -> Result<()> {
    share_a_key(&[a, b])?;
    let card = |options| on_fake_card(&format!("FAKE_CARD_OPTIONS={options}"));
    for (calling, called, agreed) in [(0b111, 0b1101, 0b101), (0b111, 0, 0), (0, 0b111, 0)] {
        let daemons =
            [with_card(b, a, &card(called), false)?, with_card(a, b, &card(calling), true)?];
        reach(a, b.tunnel())?;
        daemons.iter().try_for_each(|it| it.wait_logged(&format!("options {agreed}.")))?;
    }
    Ok(())
}

fn a_release_skips_the_offer_of_options(a: &Host, b: &Host, release: &Release) -> Result<()> {
    share_a_key(&[a, b])?;
    for calls in [true, false] {
        let on_a = with_card(a, b, &on_fake_card("FAKE_CARD_OPTIONS=7"), calls)?;
        let _on_b = with_card(b, a, &release.program, !calls)?;
        reach(a, b.tunnel())?;
        wait_spread(&on_a, b, "setup", &["tcp"])?;
        mentions(&on_a.log()?, "options 0.")?;
    }
    Ok(())
}

/// Only the release calls, so b has to take each of its calls in place of a connection.
fn a_release_moves_a_connection_to_another_rail(
    a: &Host,
    b: &Host,
    release: &Release,
) -> Result<()> {
    share_a_key(&[a, b])?;
    let config = |host| keyed(host, on_every_port(a, b, Config::mesh(host, [a, b])));
    let on_b = Daemon::start(b, config(b).peer(a, "endpoint", ()))?;
    let _on_a = Daemon::start_program(a, &release.program, config(a))?;
    wait_spread(&on_b, a, "device", &["rxe0", "rxe1"])?;
    block(b, "iifname eth1 udp dport 4791")?;
    wait_connections(&on_b, a, 2, |it| it.expect("/device", "rxe0"))?;
    unblock(b)?;
    wait_spread(&on_b, a, "device", &["rxe0", "rxe1"])?;
    reach(a, b.tunnel())
}
