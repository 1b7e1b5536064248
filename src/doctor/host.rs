//! Checks of the kernel, and of the services that get in the daemon's way.

use std::fs::{self, File};
use std::io::ErrorKind;

use super::{Level, Machine, Report};
use crate::fabric::verbs::preflight;
use crate::host::sysfs;

/// The first kernel whose TUN driver takes UDP segmentation offload.
const UDP_OFFLOAD_SINCE: (u32, u32) = (6, 2);

pub(super) fn examine(
    report: &mut Report,
    machine: &Machine,
    interfaces: &[&str],
    checks_ibacm: bool,
) {
    tun(report, machine);
    let asks_for_paths = checks_ibacm && machine.has_infiniband_or_roce();
    if let Some(warning) = preflight::ibacm(&machine.root).filter(|_| asks_for_paths) {
        report.error(Level::Warning, warning);
    }
    firewalld(report, machine, if interfaces.is_empty() { &["rct0"] } else { interfaces });
}

/// Only root can read the zones, so others always get the note.
fn firewalld(report: &mut Report, machine: &Machine, interfaces: &[&str]) {
    if !["run/firewalld.pid", "run/firewalld"].iter().any(|it| machine.root.join(it).exists()) {
        return;
    }
    let files =
        fs::read_dir(machine.root.join("etc/firewalld/zones")).into_iter().flatten().flatten();
    let files = files.map(|it| it.path()).filter(|it| it.extension().is_some_and(|it| it == "xml"));
    let zones: String = files.filter_map(sysfs::read).collect();
    for name in interfaces.iter().filter(|it| !zones.contains(&format!("<interface name=\"{it}\"")))
    {
        report.flag(
            Level::Note,
            format!("firewalld runs, and unless {name} is in a zone it admits little more than ping and SSH"),
            format!("`firewall-cmd --zone=trusted --add-interface={name}`, and the same with --permanent"),
        );
    }
}

fn tun(report: &mut Report, machine: &Machine) {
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
