//! Checks of one configuration against its host.

use super::{Instance, Level, Machine, Report, endpoints, lanes};
use crate::config::{Config, Host, Setup, Transport, read_keys};
use crate::daemon::sizing::{lane_count, max_locked_by_lane};
use crate::daemon::status::Status;
use crate::daemon::take_host_part;
use crate::fabric::verbs::rails;
use crate::host::cpu::parse_list;
use crate::host::{Desired, HostAddress, sysfs};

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
    if config.listens_for_rdma() && !machine.devices.is_empty() {
        setup_over_tcp(report, machine, config);
        lanes::examine(report, machine, config, instance.status.as_ref());
        locked_memory(report, machine, config, instance.status.as_ref());
        numa(report, machine, config);
    }
    listen(report, machine, config);
    host_from(report, machine, config);
    for (other, port) in &instance.clashes {
        let level = if instance.status.is_some() { Level::Problem } else { Level::Warning };
        let text =
            format!("{other} listens on port {port} too, so peers can reach only one of the two");
        report.flag(level, text, "give one of them another port and tcp-port, on every node");
    }
    networks(report, machine, instance, config);
    endpoints::neighbour_table(report, machine, config, instance.status.as_ref());
    if let Err(error) = Desired::new(config).check() {
        return report.error(Level::Problem, error);
    }
    endpoints::routes(report, machine, config, instance.status.is_some());
    endpoints::unknown_callers(report, config, instance.status.as_ref());
}

fn setup_over_tcp(report: &mut Report, machine: &Machine, config: &Config) {
    if !config.uses_setup(Setup::Tcp) {
        return;
    }
    let (ports, settings) = (Vec::from_iter(machine.ports().cloned()), &config.interface.ports);
    let addresses = [&machine.addresses[..], &machine.link_local].concat();
    let (rails, problems) = rails(&ports, settings, &addresses);
    let is_fatal = rails.is_empty() && config.uses(&[Transport::Rdma]);
    for why in problems {
        report.error(if is_fatal { Level::Problem } else { Level::Warning }, why);
    }
    if !rails.is_empty() {
        let names = Vec::from_iter(rails.iter().map(ToString::to_string)).join(", ");
        report.say(Level::Ok, format!("connections are set up over TCP, and use {names}"));
    }
}

fn key(report: &mut Report, config: &Config) {
    let Some(path) = &config.interface.key_file else {
        let fix = "make one with `rctun genkey FILE`, copy it to every node, and set key-file";
        return report.flag(Level::Warning, "there is no key, so peers are unauthenticated", fix);
    };
    match read_keys(path) {
        Ok(keys) => {
            let list = Vec::from_iter(keys.iter().map(|key| key.fingerprint().to_string()));
            let text = format!(
                "{} is valid and private, with fingerprint {}",
                path.display(),
                list.join(" and ")
            );
            report.say(Level::Ok, text);
        }
        Err(error) if error.is_denied() => report.error(Level::Note, error),
        Err(error) => report.error(Level::Problem, error),
    }
}

fn locked_memory(report: &mut Report, machine: &Machine, config: &Config, daemon: Option<&Status>) {
    // The transmit pool counts as locked memory once for each device.
    let devices = machine.devices.iter().filter(|device| {
        device.ports.iter().any(|port| {
            !machine.addresses_of(port).is_empty()
                || port.is_active() && config.uses_setup(Setup::Tcp)
        })
    });
    let resources = machine.resources(daemon);
    let lanes = daemon.map_or_else(|| lane_count(config, &resources), |status| status.lanes.len());
    let needed = lanes * max_locked_by_lane(config, lanes) * devices.count().max(1);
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
            let fix = "set LimitMEMLOCK=infinity, as the shipped unit does; give a container \
                       CAP_IPC_LOCK; or run `ulimit -l unlimited` before `rctun run`";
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

fn host_from(report: &mut Report, machine: &Machine, config: &Config) {
    let Some(name) = &config.interface.host_from else { return };
    let mut config = config.clone();
    match take_host_part(&mut config, &machine.addresses, &[]) {
        Ok(()) => {
            report.say(Level::Ok, format!("{name} makes this node {}", config.interface.identity()))
        }
        Err(error) => report.error(Level::Problem, error),
    }
}

fn listen(report: &mut Report, machine: &Machine, config: &Config) {
    let is_checked = |host: &&Host| host.ip().is_some_and(|ip| !ip.is_loopback());
    for address in config.interface.listen.iter().filter(is_checked) {
        let mut all = machine.addresses.iter().chain(&machine.link_local);
        let text = match all.find(|own| Some(own.ip()) == address.ip()) {
            None => format!("no interface has the listen address {address}"),
            Some(HostAddress { interface: on, .. })
                if machine.device_of(on).is_none() && !config.listens_for_tcp() =>
            {
                format!("the listen address {address} is on {on}, which has no RDMA device")
            }
            Some(_) => continue,
        };
        report.flag(Level::Problem, text, "correct interface.listen, or remove it");
    }
}

/// Checks the tunnel's addresses and prefixes against the networks that the host is attached to.
fn networks(report: &mut Report, machine: &Machine, instance: &Instance, config: &Config) {
    if let Some(netns) = &config.interface.netns {
        if netns.try_exists().is_ok_and(|exists| !exists) {
            let text = format!("the network namespace {} does not exist", netns.display());
            report.flag(
                Level::Problem,
                text,
                "create it with `ip netns add`, or correct interface.netns",
            );
        }
        return;
    }
    let others = machine.addresses.iter().filter(|it| it.interface != config.interface.name);
    let others = Vec::from_iter(others.cloned());
    // A running daemon has these among its own warnings.
    let unreported = if instance.status.is_none() { &others[..] } else { &[] };
    for overlap in Desired::new(config).overlaps(unreported).into_iter().take(super::PEERS_SHOWN) {
        report.error(Level::Warning, Desired::overlap_warning(overlap));
    }
    for own in &config.interface.addresses {
        let clashes = |it: &&HostAddress| own.contains(&it.net) || it.net.contains(own);
        if let Some(HostAddress { interface: on, net: other, .. }) = others.iter().find(clashes) {
            let text = format!("the tunnel's {own} overlaps {other} on {on}");
            report.flag(Level::Warning, text, "give the tunnel a subnet of its own");
        }
    }
}
