//! Checks of the RDMA devices and their ports.

use std::collections::HashSet;

use super::{Level, Machine, Report};
use crate::fabric::verbs::ZERO_GUID_FIX;
use crate::host::HostAddress;
use crate::host::sysfs::{Device, Kind, Port};

/// The bytes of an Ethernet MTU that the kernel reserves for RoCE v2 headers.
const ROCE_HEADERS: u32 = 96;
const LARGEST_RDMA_MTU: u32 = 4096;

/// What the configurations ask of the devices.
pub(super) struct Needs<'a> {
    /// The level at which a missing or unusable port is reported.
    pub severity: Level,
    /// Whether any goes through rdma_cm, which takes an IP address on the port.
    pub rdma_cm: bool,
    /// The interfaces whose link-local addresses are used.
    pub zones: HashSet<&'a str>,
}

pub(super) fn examine(report: &mut Report, machine: &Machine, needs: &Needs) {
    let severity = needs.severity;
    if machine.devices.is_empty() {
        let netdev = machine.addresses.first().map_or("INTERFACE", |it| &it.interface);
        let fix = format!(
            "load the card's driver (mlx5_ib, mlx4_ib, irdma, bnxt_re, iw_cxgb4). With no card, \
             make a Soft-RoCE device to try rctun: `modprobe -a rdma_rxe rdma_ucm && rdma link \
             add rxe0 type rxe netdev {netdev}`, or set transport = \"tcp\""
        );
        return report.flag(severity, "no RDMA device", fix);
    }
    let rdma_cm = if needs.rdma_cm { machine.rdma_cm.clone() } else { Ok(()) };
    match machine.verbs.clone().and(rdma_cm) {
        Ok(()) => report.say(Level::Ok, "the RDMA modules, device nodes and a provider are there"),
        Err(error) => report.error(severity, error),
    }

    // An unusable port is at most a warning if another port works.
    let needs_address = |port: &Port| {
        needs.rdma_cm && !port.interfaces.iter().any(|it| needs.zones.contains(it.name.as_str()))
    };
    let is_usable = |device: &&Device| !(needs.rdma_cm && device.has_zero_guid);
    let works = |port: &Port| {
        port.is_active() && !(needs_address(port) && machine.addresses_of(port).is_empty())
    };
    let any_works = machine.devices.iter().filter(is_usable).any(|it| it.ports.iter().any(works));
    let severity = if any_works { severity.min(Level::Warning) } else { severity };
    shared_subnets(report, machine);
    for device in &machine.devices {
        report.subject.clone_from(&device.name);
        if let Some(error) = device.ports.first().and_then(|port| port.open_error.as_ref()) {
            report.error(if any_works { Level::Note } else { severity }, error);
            continue;
        }
        if !is_usable(&device) {
            report.flag(severity, "its node GUID is zero, so rdma_cm cannot use it", ZERO_GUID_FIX);
        }
        for port in &device.ports {
            if link(report, device, port, severity)
                && (needs_address(port) || !machine.addresses_of(port).is_empty())
            {
                addresses(report, machine, port, severity);
            }
        }
        if device.software {
            report.say(Level::Note, "a software device: right for a trial, and slower than TCP");
        }
        if let Some(pcie) = &device.pcie {
            super::pcie::examine(report, pcie, &device.ports);
        }
    }
}

fn shared_subnets(report: &mut Report, machine: &Machine) {
    let ports = machine.ports().filter(|port| port.is_active());
    let all = Vec::from_iter(ports.flat_map(|port| machine.addresses_of(port)));
    let clash = all.iter().enumerate().find_map(|(at, HostAddress { interface: one, net, .. })| {
        let shares = |it: &&&HostAddress| it.interface != *one && it.net.trunc() == net.trunc();
        let other = &all[..at].iter().find(shares)?.interface;
        Some(format!(
            "{other} and {one} are both in {}, so one may answer for the other",
            net.trunc()
        ))
    });
    let fix = "give each rail a subnet of its own, or else set net.ipv4.conf.all.arp_ignore=1 and \
               add a source routing rule for each address";
    if let Some(text) = clash {
        report.flag(Level::Warning, text, fix);
    }
}

/// Returns whether the port is active.
fn link(report: &mut Report, device: &Device, port: &Port, severity: Level) -> bool {
    let (number, infiniband) = (port.number, port.kind == Kind::InfiniBand);
    let kind = match port.kind {
        Kind::InfiniBand => "InfiniBand",
        Kind::Roce => "RoCE",
        Kind::Iwarp => "iWARP",
        Kind::WithoutRc => {
            let text = format!("port {number} has no reliable connections (RC), as on EFA");
            report.flag(
                severity,
                text,
                "use InfiniBand, RoCE or iWARP, or set transport = \"tcp\"",
            );
            return false;
        }
    };
    if infiniband && port.physical == "LinkUp" && (!port.is_active() || port.manager_lid == Some(0))
    {
        let text = format!("port {number} has a link, but no subnet manager has configured it");
        let fix = "run opensm on one node, or turn on the switch's subnet manager";
        report.flag(severity, text, fix);
        return false;
    }
    if !port.is_active() {
        let fix = match port.interfaces.first() {
            Some(netdev) if !infiniband => {
                format!("run `ip link set {} up`, and check the cable", netdev.name)
            }
            _ if port.physical == "Disabled" => "enable it with ibportstate".to_owned(),
            _ => "check the cable, and the port at its other end".to_owned(),
        };
        report.flag(severity, format!("port {number} ({kind}) is down: {}", port.physical), fix);
        return false;
    }
    let mut text = format!("port {number} is active: {kind}");
    if let Some(rate) = port.nominal_rate().filter(|_| !device.software) {
        text += &format!(", {rate} Gbit/s");
    }
    if let Some(lid) = port.manager_lid.filter(|_| infiniband) {
        text += &format!(", subnet manager at LID {lid}");
    }
    report.say(Level::Ok, text);
    if infiniband && port.rate.contains("(1X") {
        let text = format!("port {number} runs on one of the cable's lanes: {}", port.rate);
        report.flag(Level::Warning, text, "reseat or replace the cable");
    }
    true
}

fn addresses(report: &mut Report, machine: &Machine, port: &Port, severity: Level) {
    let number = port.number;
    let Some(lowest) = port.interfaces.first() else {
        let fix = match port.kind {
            Kind::InfiniBand => {
                "set setup = \"tcp\", which needs none; or run `modprobe ib_ipoib` and give the new \
                 interface an address, for which datagram mode will do"
            }
            _ => "load the card's Ethernet driver, in this network namespace",
        };
        return report.flag(severity, format!("port {number} has no network interface"), fix);
    };
    let found = machine.addresses_of(port);
    if found.is_empty() {
        let other = if port.kind == Kind::InfiniBand { ", or set setup = \"tcp\"" } else { "" };
        let fix =
            format!("give it one: `ip address add ADDRESS/LENGTH dev {}`{other}", lowest.name);
        let text = format!("{} (port {number}) has no IP address", lowest.name);
        return report.flag(severity, text, fix);
    }
    for interface in &port.interfaces {
        let name = &interface.name;
        let own: Vec<_> =
            found.iter().filter(|it| it.interface == *name).map(|it| it.net.to_string()).collect();
        if own.is_empty() {
            continue;
        }
        let mtu = interface.mtu.filter(|_| port.kind != Kind::InfiniBand);
        let with_mtu = mtu.map(|mtu| format!(", MTU {mtu}")).unwrap_or_default();
        report.say(Level::Ok, format!("{name} has {}{with_mtu}", own.join(", ")));
        if let Some(mtu) = mtu.filter(|mtu| *mtu < LARGEST_RDMA_MTU + ROCE_HEADERS) {
            let cost = match port.kind {
                Kind::Roce => {
                    let payload = 1 << mtu.saturating_sub(ROCE_HEADERS).max(256).ilog2();
                    format!("limits RoCE packets to {payload} of {LARGEST_RDMA_MTU} bytes")
                }
                _ => "cuts large messages into many frames".to_owned(),
            };
            let fix =
                format!("`ip link set {name} mtu 9000`, on every node and switch of this network");
            report.flag(Level::Warning, format!("MTU {mtu} on {name} {cost}"), fix);
        }
    }
}
