//! `doctor --report`: what a bug report needs, as Markdown. No key is among its sources.

use std::collections::BTreeSet;
use std::fmt::Write;

use super::{Finding, Instance, Machine};
use crate::daemon::status::{PeerState, Status};
use crate::fabric::verbs;
use crate::host::sysfs::{self, Device};

/// Enough to show a pattern, and few enough to paste.
const PEERS_SHOWN: usize = 8;

/// `plain` makes a line of untrusted text safe to print.
pub fn markdown(
    machine: &Machine,
    instances: &[Instance],
    findings: &[Finding],
    plain: fn(&str) -> String,
) -> String {
    let mut out = "## rctun report\n".to_owned();
    let mut section = |title: &str, lines: Vec<String>| {
        // Indenting makes a code block that no text can end.
        let _ = write!(out, "\n### {title}\n\n");
        lines.iter().for_each(|line| _ = writeln!(out, "    {}", plain(line)));
    };
    section("Versions", versions(machine));
    let devices = Vec::from_iter(machine.devices.iter().flat_map(device));
    section("Devices", if devices.is_empty() { vec!["none".into()] } else { devices });
    for instance in instances {
        let mut lines = vec![format!("name: {}", instance.name)];
        if let Ok(config) = &instance.config {
            lines.extend([format!("{:?}", config.interface), format!("{:?}", config.tuning)]);
        }
        lines.extend(instance.status.iter().flat_map(status));
        section("Configuration and status", lines);
    }
    let finding = |it: &Finding| {
        let fix = it.fix.as_ref().map(|fix| format!("; {fix}")).unwrap_or_default();
        format!("{}: {}: {}{fix}", it.level.word(), it.subject, it.text)
    };
    section("Findings", findings.iter().map(finding).collect());
    out
}

fn versions(machine: &Machine) -> Vec<String> {
    let read = |path| sysfs::read(machine.root.join(path)).unwrap_or_default();
    let (release, maps) = (read("etc/os-release"), read("proc/self/maps"));
    let system = release.lines().find_map(|line| line.strip_prefix("PRETTY_NAME="));
    // The last two numbers in a library's name are the version of rdma-core.
    let files = maps.lines().filter_map(|line| Some(line.rsplit_once('/')?.1));
    let libraries = BTreeSet::from_iter(
        files.filter(|it| it.starts_with("libibverbs") || it.starts_with("librdmacm")),
    );
    vec![
        format!("rctun: {}", env!("CARGO_PKG_VERSION")),
        format!("system: {}", system.unwrap_or("unknown").trim_matches('"')),
        format!(
            "kernel: {} on {}, {} CPUs",
            read("proc/sys/kernel/osrelease"),
            std::env::consts::ARCH,
            machine.cpus
        ),
        format!("rdma-core: {}", Vec::from_iter(libraries).join(", ")),
    ]
}

fn device(device: &Device) -> Vec<String> {
    let firmware = device.firmware.as_deref().unwrap_or("unknown");
    let mut lines = vec![format!("{}: firmware {firmware}", device.name)];
    let limits = verbs::limits(device.node.as_deref().unwrap_or_default())
        .unwrap_or_else(|error| format!("cannot be opened: {error}"));
    lines.push(format!("  {limits}"));
    for port in &device.ports {
        let interfaces =
            Vec::from_iter(port.interfaces.iter().map(|it| it.name.as_str())).join(" ");
        let sysfs::Port { number, kind, state, physical, rate, .. } = port;
        lines.push(format!(
            "  port {number}: {kind:?}, {state}, {physical}, {rate}, interfaces [{interfaces}]"
        ));
    }
    lines
}

/// Its JSON with a line for each field, and for each of the first few peers. Those not up come first.
fn status(status: &Status) -> Vec<String> {
    let mut status = status.clone();
    let mut peers = std::mem::take(&mut status.peers);
    peers.sort_by_key(|peer| {
        (peer.state == PeerState::Left, peer.state.counts_as_up(), peer.state == PeerState::Idle)
    });
    let fields = serde_json::to_value(&status).unwrap_or_default();
    let fields = fields
        .as_object()
        .into_iter()
        .flatten()
        .filter(|(name, _)| !["peers", "config"].contains(&name.as_str()));
    let shown = peers.iter().take(PEERS_SHOWN).filter_map(|peer| serde_json::to_string(peer).ok());
    let fields = fields.map(|(name, value)| format!("{name}: {value}"));
    fields
        .chain([format!("peers: {}", peers.len())])
        .chain(shown.map(|it| format!("peer: {it}")))
        .collect()
}
