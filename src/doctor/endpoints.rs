//! Checks of the way to each peer's endpoints.

use std::collections::HashSet;
use std::net::{IpAddr, ToSocketAddrs};

use super::{Level, Machine, PEERS_SHOWN, Report};
use crate::config::{Config, Endpoint, Host, Interface, Peer, Transport};
use crate::daemon::status::Status;
use crate::host::{HostAddress, is_default, sysfs, vrf_problem};

/// Each endpoint on the same link takes an entry in the kernel's neighbour table, which all
/// interfaces share. Host names are counted as IPv4 addresses on the link.
pub(super) fn neighbour_table(
    report: &mut Report,
    machine: &Machine,
    config: &Config,
    daemon: Option<&Status>,
) {
    let members = daemon.iter().flat_map(|it| &it.peers).filter(|it| it.member);
    let members = members.flat_map(|it| &it.endpoints).filter_map(|it| it.parse::<Endpoint>().ok());
    let listed = config.peers.iter().flat_map(|it| &it.endpoints).cloned();
    let hosts: HashSet<_> = listed.chain(members).map(|it| it.host).collect();
    for (family, is_ipv4) in [("ipv4", true), ("ipv6", false)] {
        let needed = hosts.iter().filter(|host| match host {
            Host::Address(ip) => {
                ip.is_ipv4() == is_ipv4 && machine.addresses.iter().any(|it| it.net.contains(ip))
            }
            Host::LinkLocal(..) => !is_ipv4,
            Host::Name(_) => is_ipv4,
        });
        let (needed, setting) = (needed.count(), format!("net/{family}/neigh/default/gc_thresh3"));
        let limit = sysfs::number::<usize>(machine.root.join("proc/sys").join(&setting));
        if let Some(limit) = limit.filter(|limit| needed > limit / 4 * 3) {
            let text = format!("{needed} endpoints share a neighbour table of {limit} entries");
            let (name, size) = (setting.replace('/', "."), (2 * needed).next_power_of_two());
            let fix = format!("run `sysctl {name}={size}`");
            report.flag(if needed > limit { Level::Problem } else { Level::Warning }, text, fix);
        }
    }
}

/// Only a known address can be kept out of a default route into the tunnel.
pub(super) fn unknown_callers(report: &mut Report, config: &Config, daemon: Option<&Status>) {
    let accepted = config.cluster.iter().flat_map(|it| &it.accept);
    let mut prefixes = config.peers.iter().flat_map(|peer| &peer.allowed_ips).chain(accepted);
    let Interface { table, netns, .. } = &config.interface;
    let has_default = prefixes.any(|&it| is_default(it)) && table.is_some() && netns.is_none();
    let is_connected = |name: &str| {
        daemon
            .iter()
            .flat_map(|it| &it.peers)
            .any(|it| it.name == name && !it.connections.is_empty())
    };
    let mut callers =
        config.peers.iter().filter(|it| it.endpoints.is_empty() && !is_connected(&it.name));
    if let Some(peer) = callers.next().filter(|_| has_default) {
        let text = format!(
            "peer {} has no endpoint, so if it connects from another subnet, the default route takes the answer into the tunnel",
            peer.name
        );
        report.flag(
            Level::Warning,
            text,
            "give it an endpoint, or add a route to its subnet through the underlay",
        );
    }
}

/// A finding about the route to one endpoint: its level, its text and its fix.
type RouteFinding = (Level, String, &'static str);

pub(super) fn routes(report: &mut Report, machine: &Machine, config: &Config, runs: bool) {
    let takes_any = config.listens_for_tcp() || machine.rdma_addresses().is_empty();
    let can_listen = |own: &HostAddress| takes_any || machine.device_of(&own.interface).is_some();
    // The routes outside that VRF mean nothing. A daemon warns by itself, since it may run inside.
    if let Some(problem) = vrf_problem(&machine.addresses, config, can_listen) {
        if !runs {
            report.error(Level::Problem, problem);
        }
        return;
    }
    let endpoints =
        config.peers.iter().flat_map(|peer| peer.endpoints.iter().map(move |e| (peer, e)));
    let findings = endpoints.clone().filter_map(|(peer, endpoint)| {
        let (level, text, fix) = route(machine, config, peer, &endpoint.host).err()?;
        Some((level, format!("peer {}: {endpoint} {text}", peer.name), fix))
    });
    let mut findings: Vec<RouteFinding> = findings.collect();
    if findings.is_empty() && endpoints.count() > 0 {
        report.say(Level::Ok, "every endpoint has a fitting route, outside the tunnel");
    }
    findings.sort_by_key(|(level, ..)| std::cmp::Reverse(*level));
    let more = findings.len().saturating_sub(PEERS_SHOWN);
    for (level, text, fix) in findings.into_iter().take(PEERS_SHOWN) {
        report.flag(level, text, fix);
    }
    if more > 0 {
        report.say(Level::Note, format!("and {more} more about endpoints"));
    }
}

fn resolve(host: &Host) -> Option<IpAddr> {
    match host {
        Host::Name(name) => Some((name.as_str(), 0).to_socket_addrs().ok()?.next()?.ip()),
        address => address.ip(),
    }
}

fn route(machine: &Machine, config: &Config, peer: &Peer, host: &Host) -> Result<(), RouteFinding> {
    let problem = |text: &str, fix| (Level::Problem, text.to_owned(), fix);
    let address = resolve(host)
        .ok_or_else(|| problem("does not resolve", "correct the name, or add it to /etc/hosts"))?;
    let via = match host.zone() {
        Some(zone) if zone.parse::<u32>().is_ok() => return Ok(()),
        Some(zone) if machine.link_local.iter().any(|it| it.interface == zone) => zone.into(),
        Some(_) => {
            return Err(problem(
                "has no link-local address on its interface",
                "check the name, and set it up",
            ));
        }
        None => (machine.route)(address).ok_or_else(|| {
            let has_vrf = machine.addresses.iter().any(|own| own.vrf.is_some());
            let text = if has_vrf { "has no route outside a VRF" } else { "has no route" };
            problem(text, "give the RDMA interface an address in its subnet")
        })?,
    };
    let is_beside_tunnel = config.interface.netns.is_none();
    if via == config.interface.name && is_beside_tunnel {
        let fix = "use the peer's underlay address, or add a route to it through the underlay";
        return Err(problem("is routed into the tunnel itself, which is a loop", fix));
    }
    if !peer.setup.has_tcp_endpoints(peer.transport) && machine.device_of(&via).is_none() {
        let level = if peer.transport == Transport::Rdma { Level::Problem } else { Level::Warning };
        let text = format!("is reached through {via}, which has no RDMA device");
        return Err((
            level,
            text,
            "use the peer's address on the RDMA network, or set setup = \"tcp\"",
        ));
    }
    let mut prefixes = config.peers.iter().flat_map(|peer| &peer.allowed_ips);
    match prefixes.find(|prefix| prefix.contains(&address)) {
        Some(prefix)
            if config.interface.table.is_some() && is_beside_tunnel && host.zone().is_none() =>
        {
            Err((
                Level::Note,
                format!("lies in allowed-ips {prefix}, so the daemon pins its route through {via}"),
                "narrow that prefix, unless this is meant",
            ))
        }
        _ => Ok(()),
    }
}
