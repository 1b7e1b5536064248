//! Debian's BIRD and keepalived on the interface, configured as in `docs/routing.md`.

use std::net::IpAddr;

use anyhow::{Context, Result};
use rctun_lab::traffic::{Transfer, reach};
use rctun_lab::{Daemon, Host, Process, Signal, eventually, in_parallel};
use serde_json::json;

use crate::harness::scenarios;
use crate::support::{defaults, link_local, mentions, mesh, with_addresses};

scenarios![
    EVERY Trio(a_prefix_learnt_by_bgp_moves_when_its_gateway_dies),
    EVERY Trio(a_prefix_learnt_by_ospf_moves_when_its_gateway_dies),
    EVERY Trio(an_address_follows_the_vrrp_master),
];

/// Both b and c have these, and announce their prefixes.
const SERVICES: &str = "203.0.113.129 2001:db8:b::1";

/// Starts a server in the foreground. Its output follows the daemon's, for a failure to show.
fn serve<'a>(host: &'a Host, program: &str, options: &str) -> Result<Process<'a>> {
    let program = host.server(program)?;
    host.spawn(&format!("exec {program} {options} >>rctun.log 2>&1"))
}

fn bird<'a>(host: &'a Host, protocols: &str) -> Result<Process<'a>> {
    let mut config = format!(
        "router id {};
        log stderr {{ warning, error, fatal, remote }};
        protocol device {{}}
        protocol kernel {{ ipv4 {{ export where source != RTS_STATIC; }}; }}
        protocol kernel {{ ipv6 {{ export where source != RTS_STATIC; }}; }}
        {protocols}\n",
        host.tunnel()
    );
    if host.name() != "a" {
        config += "protocol static { ipv4; route 203.0.113.128/26 blackhole; }
                   protocol static { ipv6; route 2001:db8:b::/64 blackhole; }\n";
    }
    host.put("bird.conf", config)?;
    serve(host, "bird", "-f -c bird.conf -s bird.ctl")
}

/// a must prefer b, and turn to c once b is dead.
fn prefix_moves(hosts: [&Host; 3], protocols: impl Fn(&Host) -> String + Sync) -> Result<()> {
    let [_, b, c] = hosts;
    let [on_a, on_b, _on_c] = mesh(hosts, defaults)?;
    let birds = in_parallel(hosts, |host| bird(host, &protocols(host)))?;
    with_addresses(b, SERVICES, || {
        with_addresses(c, SERVICES, || {
            expect_gateway(&on_a, b)?;
            birds[1].signal(Signal::SIGKILL)?;
            on_b.signal(Signal::SIGKILL)?;
            expect_gateway(&on_a, c)
        })
    })
}

/// Waits for the routes, and sends a transfer over each that only `gateway` would accept.
fn expect_gateway(daemon: &Daemon, gateway: &Host) -> Result<()> {
    let from = daemon.host;
    let own = [gateway.tunnel().into(), gateway.tunnel6().into(), link_local(gateway)?];
    for address in SERVICES.split(' ') {
        eventually(&format!("a route through {}", gateway.name()), || {
            let route = from.run(&format!("ip route get {address}"))?;
            own.iter().find(|it: &&IpAddr| route.contains(&format!("via {it} "))).context(route)
        })?;
        let address: IpAddr = address.parse()?;
        reach(from, address)?;
        Transfer::run(from, gateway, address, 1)?;
    }
    Ok(())
}

fn a_prefix_learnt_by_bgp_moves_when_its_gateway_dies(a: &Host, b: &Host, c: &Host) -> Result<()> {
    let session = |host: &Host, other: &Host| {
        let number = |host: &Host| 64_500 + u32::from(host.number());
        // Of two equal paths, BGP takes that of the lower router id.
        format!(
            "protocol bgp {{
                local as {}; neighbor {} as {};
                hold time 9; connect delay time 1; connect retry time 2; error wait time 1, 2;
                ipv4 {{ import all; export where source = RTS_STATIC; }};
                ipv6 {{ import all; export where source = RTS_STATIC; }};
            }}\n",
            number(host),
            other.tunnel(),
            number(other)
        )
    };
    prefix_moves([a, b, c], |host| match host.name() {
        "a" => session(a, b) + &session(a, c),
        _ => session(host, a),
    })
}

fn a_prefix_learnt_by_ospf_moves_when_its_gateway_dies(a: &Host, b: &Host, c: &Host) -> Result<()> {
    prefix_moves([a, b, c], |host| {
        let instance = |(version, family)| {
            format!(
                "protocol ospf {version} {{
                    {family} {{ export filter {{
                        if source != RTS_STATIC then reject;
                        ospf_metric2 = {}; accept;
                    }}; }};
                    area 0 {{ interface \"rct0\" {{
                        type broadcast;
                        hello 1; wait 3; dead 8; retransmit 2;
                    }}; }};
                }}\n",
                host.number()
            )
        };
        [("v2", "ipv4"), ("v3", "ipv6")].map(instance).concat()
    })
}

fn an_address_follows_the_vrrp_master(a: &Host, b: &Host, c: &Host) -> Result<()> {
    const SHARED: &str = "198.51.100.200";
    let keepalived = |host, priority| {
        let config = format!(
            "vrrp_instance shared {{
                interface rct0
                virtual_router_id 51
                priority {priority}
                virtual_ipaddress {{
                    {SHARED}/24
                }}
            }}\n"
        );
        Host::put(host, "keepalived.conf", config)?;
        serve(host, "keepalived", "-n -l -P -f $PWD/keepalived.conf -p $PWD/1.pid -r $PWD/2.pid")
    };
    let [on_a, on_b, _on_c] = mesh([a, b, c], |_, config| config.interface("floating", SHARED))?;
    let expect_master = |master: &Host| {
        eventually("the election", || mentions(&master.run("ip address show rct0")?, SHARED))?;
        on_a.wait_for("the claim", |it| {
            it.peer(master.name())?.expect("/floating", json!([SHARED]))
        })?;
        Transfer::run(a, master, SHARED.parse::<IpAddr>()?, 1)
    };
    let _backup = keepalived(c, 100)?;
    expect_master(c)?;
    let preferred = keepalived(b, 200)?;
    expect_master(b)?;
    // Advertisements have crossed the tunnel if the old master gives way.
    eventually("c to give way", || c.run(&format!("[[ -z $(ip address show to {SHARED}) ]]")))?;

    // A node that hangs releases nothing, so its claim stands beside the new one.
    on_b.signal(Signal::SIGSTOP)?;
    expect_master(c)?;
    on_b.signal(Signal::SIGCONT)?;
    expect_master(b)?;

    preferred.signal(Signal::SIGTERM)?;
    expect_master(c)
}
