//! What a large routing table costs a stream, and how soon a route or a floating address is in force.

use std::net::Ipv4Addr;

use anyhow::Result;
use rctun_lab::{Report, eventually};

use super::ON_MEMORY;
use crate::contender::Contender::Memory;
use crate::contender::Link;
use crate::meter::figure;
use crate::report::{Unit, median};
use crate::run::Run;

const ROUTES: u32 = 100_000;
/// The routes lead to the addresses from here on, which are set aside for benchmarks.
const FIRST: u32 = Ipv4Addr::new(198, 18, 0, 0).to_bits();
/// The one of them that the far end has.
const BEHIND: Ipv4Addr = Ipv4Addr::from_bits(FIRST + ROUTES / 2);
const NOBODY: Ipv4Addr = Ipv4Addr::new(198, 51, 100, 99);
const FLOATING: &str = "198.51.100.200";
const CHANGES: u32 = 20;

pub fn next_hops(run: &mut Run) -> Result<()> {
    let subjects = [("100,000 routes", true), ("plain peer", false)];
    let [[routed], [plain]] = run.interleave(subjects, [Unit::Gigabits], |&has_routes| {
        run.with(ON_MEMORY.1, |link| {
            if has_routes {
                add_routes(link)?;
            }
            Ok([link.stream()?[0]])
        })
    })?;
    run.compare(
        &format!("iperf3 through a next hop, {}", run.conditions.congestion),
        &routed,
        &plain,
    )
    .at_least(0.95);

    let units = [Unit::Milliseconds; 2];
    let [[usual, slowest]] = run.race([("100,000 routes", ON_MEMORY.1)], units, route_changes)?;
    run.state("One route change is in force", &usual).at_most(10.0);
    run.state(&format!("The slowest of {CHANGES} route changes"), &slowest);

    let floating = ("rctun", Memory(|config| config.interface("floating", FLOATING)));
    let [[usual, slowest]] = run.race([floating], units, address_changes)?;
    run.state("A floating address answers", &usual);
    run.state(&format!("The slowest of {CHANGES} claims"), &slowest).at_most(1000.0);
    Ok(())
}

/// Routes all the prefixes through the far end, and aims the link's traffic at one of them.
fn add_routes(link: &mut Link) -> Result<()> {
    let (gateway, congestion) = (link.address, link.conditions.congestion);
    let add = |n| format!("route add {} via {gateway}\n", Ipv4Addr::from_bits(FIRST + n));
    link.near.put("routes", String::from_iter((0..ROUTES).map(add)))?;
    link.near.run(&format!(
        "ip -batch routes
        ip route replace {BEHIND} via {gateway} features ecn congctl {}",
        congestion.kernel_name()
    ))?;
    link.far.run(&format!("{} ip address add {BEHIND} dev lo", link.enter_far))?;
    eventually("the routes to be followed", || status(link)?.expect("/next_hop_routes", ROUTES))?;
    link.address = BEHIND;
    link.await_traffic()
}

fn status(link: &Link) -> Result<Report> {
    Report::parse(&link.near.run("rctun status near --json")?)
}

fn route_changes(link: &mut Link) -> Result<[f64; 2]> {
    let gateways = [link.address, NOBODY];
    add_routes(link)?;
    time_changes(link, "near", gateways.map(|it| format!("route replace {BEHIND} via {it}")))
}

/// The far end takes the address, as keepalived does on a new master.
fn address_changes(link: &mut Link) -> Result<[f64; 2]> {
    link.address = FLOATING.parse()?;
    link.near.run(&format!("ip -n far address add {FLOATING} dev far"))?;
    time_changes(
        link,
        "far",
        ["add", "del"].map(|it| format!("address {it} {FLOATING}/32 dev far")),
    )
}

/// The median and the longest time from giving `ip` the command `on` to the link's first answer.
fn time_changes(link: &Link, netns: &str, [on, off]: [String; 2]) -> Result<[f64; 2]> {
    let (_echo, port) = link.serve("probe udp-receive --echo")?;
    let report = Report::parse(&link.near.run(&format!(
        "probe switch {}:{port} --count {CHANGES} --netns {netns} --on '{on}' --off '{off}'",
        link.address
    ))?)?;
    let times = report.list("/milliseconds")?;
    let times = times.iter().map(|time| figure(time, "")).collect::<Result<Vec<_>>>()?;
    Ok([median(&times), times.iter().copied().fold(0.0, f64::max)])
}
