//! Checks of the TUN driver, and of one configuration against its host.

use std::collections::HashSet;
use std::fs::File;
use std::io::ErrorKind;
use std::net::{IpAddr, ToSocketAddrs};

use super::{Instance, Level, Machine, Report, lanes};
use crate::config::{Config, Host, Peer, Transport, read_keys};
use crate::daemon::sizing::{lane_count, most_locked_by_lane, uses};
use crate::daemon::status::{PeerState, Status};
use crate::host::cpu::parse_list;
use crate::host::{Desired, sysfs};

/// The first kernel whose TUN driver takes UDP segmentation offload.
const UDP_OFFLOAD_SINCE: (u32, u32) = (6, 2);
/// The most peers listed per check, so that one mistake in a long list does not fill the screen.
const PEERS_SHOWN: usize = 5;

pub(super) fn tun(report: &mut Report, machine: &Machine) {
    if let Err(error) = File::open(machine.root.join("dev/net/tun")) {
        let fix = match error.kind() {
            ErrorKind::PermissionDenied => "run `chmod 666 /dev/net/tun`, which is its usual mode",
            _ => "run `modprobe tun`, or pass the device into the container",
        };
        return report.flag(Level::Problem, format!("cannot open /dev/net/tun: {error}"), fix);
    }
    let release = sysfs::read(machine.root.join("proc/sys/kernel/osrelease")).unwrap_or_default();
    let mut numbers = release.split(['.', '-']).map(|part| part.parse().unwrap_or(0));
    if (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0)) >= UDP_OFFLOAD_SINCE {
        report.say(Level::Ok, "the TUN driver has checksum, TCP and UDP segmentation offload");
    } else {
        report.flag(
            Level::Note,
            format!("the TUN driver of Linux {release} has checksum and TCP segmentation offload"),
            "Linux 6.2 adds UDP segmentation, which speeds up QUIC and tunnels in the tunnel",
        );
    }
}

pub(super) fn examine(report: &mut Report, machine: &Machine, instance: &Instance) {
    let config = match &instance.config {
        Ok(config) => config,
        Err(error) if error.is_denied() => return report.error(Level::Note, error),
        Err(error) => return report.error(Level::Problem, error),
    };
    report.say(Level::Ok, "the configuration is valid");
    key(report, config);
    if !config.tuning.offload {
        let fix = "remove `offload = false` from [tuning]";
        report.flag(Level::Warning, "TUN offloads are off, which slows down bulk traffic", fix);
    }
    if uses(config, &[Transport::Rdma, Transport::Auto]) && !machine.devices.is_empty() {
        lanes::examine(report, machine, config, instance.status.as_ref());
        locked_memory(report, machine, config, instance.status.as_ref());
        numa(report, machine, config);
    }
    listen(report, machine, config);
    neighbour_table(report, machine, config);
    if let Err(error) = Desired::new(config).check() {
        return report.error(Level::Problem, error);
    }
    routes(report, machine, config);
    match &instance.status {
        Some(status) => daemon(report, status),
        None => {
            let fix = format!("`systemctl enable --now rctun@{}`", instance.name);
            report.flag(Level::Note, "the daemon is not running", fix);
        }
    }
}

fn key(report: &mut Report, config: &Config) {
    let Some(path) = &config.interface.key_file else {
        let fix = "make one with `rctun genkey FILE`, copy it to every node, and set key-file";
        return report.flag(Level::Warning, "there is no key, so peers are unauthenticated", fix);
    };
    match read_keys(path) {
        Ok(_) => report.say(Level::Ok, format!("{} is valid and private", path.display())),
        Err(error) if error.is_denied() => report.error(Level::Note, error),
        Err(error) => report.error(Level::Problem, error),
    }
}

fn locked_memory(report: &mut Report, machine: &Machine, config: &Config, daemon: Option<&Status>) {
    // The transmit pool counts as locked memory once for each device.
    let devices = machine
        .devices
        .iter()
        .filter(|device| device.ports.iter().any(|port| !machine.addresses_of(port).is_empty()));
    let resources = machine.resources(daemon);
    let lanes = daemon.map_or_else(|| lane_count(config, &resources), |status| status.lanes.len());
    let needed = lanes * most_locked_by_lane(config, lanes) * devices.count().max(1);
    let needed = (needed as u64).div_ceil(1 << 20);

    let who = if daemon.is_some() { "the daemon" } else { "this user" };
    let text = |allowed: &str| {
        format!("needs up to about {needed} MiB of locked memory, and {who} {allowed}")
    };
    match resources.lockable {
        None => report.say(Level::Note, text("has a limit that cannot be read")),
        Some(u64::MAX) => report.say(Level::Ok, text("has no limit")),
        Some(limit) => {
            let text = text(&format!("may lock {} MiB", limit >> 20));
            let fix = "set LimitMEMLOCK=infinity, as the shipped unit does, or run \
                       `ulimit -l unlimited` before `rctun run`";
            match limit >> 20 >= needed {
                true => report.say(Level::Ok, text),
                false => report.flag(Level::Warning, text, fix),
            }
        }
    }
}

fn numa(report: &mut Report, machine: &Machine, config: &Config) {
    let cpus = &config.tuning.cpus;
    let lists_cpu = |list: &str, cpu| parse_list(list).is_some_and(|list| list.contains(&cpu));
    let online = sysfs::read(machine.root.join("sys/devices/system/cpu/online"));
    if let Some(online) = online
        && let Some(cpu) = cpus.iter().find(|cpu| !lists_cpu(&online, **cpu))
    {
        let fix = format!("choose tuning.cpus from {online}");
        return report.flag(Level::Problem, format!("CPU {cpu} is not online"), fix);
    }
    let placed = machine.devices.iter().filter_map(|device| {
        Some((&device.name, device.numa_node?, device.local_cpus.as_deref()?))
    });
    let Some((name, node, local)) = placed.clone().next() else { return };
    match cpus.iter().find(|cpu| !placed.clone().any(|(.., local)| lists_cpu(local, **cpu))) {
        Some(cpu) => report.flag(
            Level::Warning,
            format!("a lane is pinned to CPU {cpu}, and {name} is on NUMA node {node}"),
            format!("choose tuning.cpus from {local}, or remove it to have the lanes placed there"),
        ),
        None => report.say(Level::Ok, format!("lanes run near {name}, on NUMA node {node}")),
    }
}

fn listen(report: &mut Report, machine: &Machine, config: &Config) {
    for address in config.interface.listen.iter().filter(|address| !address.is_loopback()) {
        let text = match machine.addresses.iter().find(|(_, own)| own.addr() == *address) {
            None => format!("no interface has the listen address {address}"),
            Some((on, _)) if machine.device_of(on).is_none() && !uses(config, WITH_TCP) => {
                format!("the listen address {address} is on {on}, which has no RDMA device")
            }
            Some(_) => continue,
        };
        report.flag(Level::Problem, text, "correct interface.listen, or remove it");
    }
    for own in &config.interface.addresses {
        let clashes = |(on, other): &&(String, ipnet::IpNet)| {
            *on != config.interface.name && (own.contains(other) || other.contains(own))
        };
        if let Some((on, other)) = machine.addresses.iter().find(clashes) {
            let text = format!("the tunnel's {own} overlaps {other} on {on}");
            report.flag(Level::Warning, text, "give the tunnel a subnet of its own");
        }
    }
}

/// Each endpoint on the same link takes an entry in the kernel's neighbour table, which all
/// interfaces share. Host names are counted as IPv4 addresses on the link.
fn neighbour_table(report: &mut Report, machine: &Machine, config: &Config) {
    let hosts: HashSet<_> =
        config.peers.iter().flat_map(|it| &it.endpoints).map(|it| &it.host).collect();
    for (family, is_ipv4) in [("ipv4", true), ("ipv6", false)] {
        let needed = hosts.iter().filter(|host| match host {
            Host::Address(ip) => {
                ip.is_ipv4() == is_ipv4 && machine.addresses.iter().any(|(_, net)| net.contains(ip))
            }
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

const WITH_TCP: &[Transport] = &[Transport::Tcp, Transport::Auto];

/// A finding about the route to one endpoint: its level, its text and its fix.
type RouteFinding = (Level, String, &'static str);

fn routes(report: &mut Report, machine: &Machine, config: &Config) {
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
        Host::Address(address) => Some(*address),
        Host::Name(name) => Some((name.as_str(), 0).to_socket_addrs().ok()?.next()?.ip()),
    }
}

fn route(machine: &Machine, config: &Config, peer: &Peer, host: &Host) -> Result<(), RouteFinding> {
    let problem = |text: &str, fix| (Level::Problem, text.to_owned(), fix);
    let address = resolve(host)
        .ok_or_else(|| problem("does not resolve", "correct the name, or add it to /etc/hosts"))?;
    let via = (machine.route)(address).ok_or_else(|| {
        problem("has no route", "give the RDMA interface an address in its subnet")
    })?;
    if via == config.interface.name {
        let fix = "use the peer's underlay address, or add a route to it through the underlay";
        return Err(problem("is routed into the tunnel itself, which is a loop", fix));
    }
    if peer.transport != Transport::Tcp && machine.device_of(&via).is_none() {
        let level = if peer.transport == Transport::Rdma { Level::Problem } else { Level::Warning };
        let text = format!("is reached through {via}, which has no RDMA device");
        return Err((level, text, "use the peer's address on the RDMA network"));
    }
    let mut prefixes = config.peers.iter().flat_map(|peer| &peer.allowed_ips);
    match prefixes.find(|prefix| prefix.contains(&address)) {
        Some(prefix) if config.interface.table.is_some() => Err((
            Level::Note,
            format!("lies in allowed-ips {prefix}, so the daemon pins its route through {via}"),
            "narrow that prefix, unless this is meant",
        )),
        _ => Ok(()),
    }
}

fn daemon(report: &mut Report, status: &Status) {
    let not_up = status.peers.iter().filter(|peer| peer.state != PeerState::Up);
    let (all, up) = (status.peers.len(), status.peers.len() - not_up.clone().count());
    let level = if up == all { Level::Ok } else { Level::Note };
    report.say(level, format!("the daemon runs, with {up} of {all} peers up"));
    if status.version != env!("CARGO_PKG_VERSION") {
        let text = format!("the daemon is version {}, unlike this command", status.version);
        report.flag(Level::Note, text, "restart it");
    }
    for warning in &status.warnings {
        report.error(Level::Warning, warning);
    }
    for peer in not_up.take(PEERS_SHOWN) {
        let reason = peer.last_error.as_deref().unwrap_or("it has not called; start rctun there");
        report.error(Level::Warning, format!("peer {} is not up: {reason}", peer.name));
    }
    if let Some(peer) = status.peers.iter().find(|peer| peer.fallback) {
        let text = format!("peer {} has fallen back to TCP", peer.name);
        report.flag(Level::Warning, text, "run `rctun doctor` there too");
    }
}
