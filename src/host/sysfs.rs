//! What sysfs says of RDMA devices. Whatever is missing or unreadable is left unknown.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::str::FromStr;

use super::pcie::Pcie;

/// `ARPHRD_INFINIBAND`, the `type` of an IPoIB interface.
const IPOIB: u16 = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    InfiniBand,
    Roce,
    Iwarp,
    /// EFA or usNIC.
    WithoutRc,
}

#[derive(Debug)]
pub struct Device {
    pub name: String,
    /// Whether it is Soft-RoCE or Soft-iWARP.
    pub software: bool,
    pub pcie: Option<Pcie>,
    pub numa_node: Option<usize>,
    /// The CPUs of that node, as the kernel lists them: `0-7,16-23`.
    pub local_cpus: Option<String>,
    pub ports: Vec<Port>,
}

#[derive(Debug)]
pub struct Port {
    pub number: u32,
    pub kind: Kind,
    /// `DOWN`, `INIT`, `ARMED` or `ACTIVE`.
    pub state: String,
    /// `LinkUp`, `Polling`, `Disabled` and others.
    pub physical: String,
    /// Such as `40 Gb/sec (4X QDR)`.
    pub rate: String,
    /// The subnet manager's address, which is 0 without one.
    pub manager_lid: u32,
    /// The port's network interface first, then those on top of it.
    pub interfaces: Vec<Interface>,
}

#[derive(Debug)]
pub struct Interface {
    pub name: String,
    pub mtu: Option<u32>,
}

pub fn read(path: impl AsRef<Path>) -> Option<String> {
    Some(fs::read_to_string(path).ok()?.trim().to_owned())
}

pub fn number<T: FromStr>(path: impl AsRef<Path>) -> Option<T> {
    read(path)?.parse().ok()
}

/// The word of an attribute such as `4: ACTIVE`.
fn word(path: impl AsRef<Path>) -> String {
    read(path).and_then(|text| Some(text.split_once(": ")?.1.to_owned())).unwrap_or_default()
}

fn entries(folder: impl AsRef<Path>) -> BTreeSet<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect()
}

pub fn devices(root: &Path) -> Vec<Device> {
    let class = root.join("sys/class/infiniband");
    let net = root.join("sys/class/net");
    entries(&class).into_iter().map(|name| device(&class.join(&name), name, &net)).collect()
}

fn device(path: &Path, name: String, net: &Path) -> Device {
    let parent = fs::canonicalize(path.join("device")).unwrap_or_default();
    let description = read(path.join("node_desc")).unwrap_or_default();
    let software = description == "rxe" || description.starts_with("Software iWARP");
    // A sub-function's directory is below that of its PCI function.
    let function = parent.ancestors().find(|path| path.join("current_link_speed").exists());
    let function = function.filter(|_| !software);
    let numbers = entries(path.join("ports")).into_iter().filter_map(|port| port.parse().ok());
    Device {
        name,
        software,
        pcie: function.and_then(Pcie::read),
        numa_node: function.and_then(|function| number(function.join("numa_node"))),
        local_cpus: function.and_then(|function| read(function.join("local_cpulist"))),
        ports: numbers.map(|number| port(path, number, net)).collect(),
    }
}

fn port(device: &Path, number: u32, net: &Path) -> Port {
    let path = device.join(format!("ports/{number}"));
    let kind = match (word(device.join("node_type")).as_str(), read(path.join("link_layer"))) {
        ("RNIC", _) => Kind::Iwarp,
        ("CA", Some(layer)) if layer == "Ethernet" => Kind::Roce,
        ("CA", _) => Kind::InfiniBand,
        _ => Kind::WithoutRc,
    };
    let manager = read(path.join("sm_lid")).unwrap_or_default();
    let interface =
        |name: String| Interface { mtu: self::number(net.join(&name).join("mtu")), name };
    Port {
        number,
        kind,
        state: word(path.join("state")),
        physical: word(path.join("phys_state")),
        rate: read(path.join("rate")).unwrap_or_default(),
        manager_lid: u32::from_str_radix(manager.trim_start_matches("0x"), 16).unwrap_or(0),
        interfaces: interfaces(device, number, kind, net).into_iter().map(interface).collect(),
    }
}

fn interfaces(device: &Path, port: u32, kind: Kind, net: &Path) -> Vec<String> {
    let of_gids = device.join(format!("ports/{port}/gid_attrs/ndevs"));
    let mut found: Vec<_> =
        entries(&of_gids).iter().filter_map(|index| read(of_gids.join(index))).collect();
    if found.is_empty() {
        // On InfiniBand the GIDs name no interface, so look for IPoIB interfaces under the parent
        // device.
        found.extend(entries(device.join("device/net")).into_iter().filter(|name| {
            let path = net.join(name);
            number(path.join("dev_port")) == port.checked_sub(1)
                && (number(path.join("type")) == Some(IPOIB)) == (kind == Kind::InfiniBand)
        }));
    }
    let mut names = Vec::new();
    found.reverse();
    while let Some(name) = found.pop() {
        if !names.contains(&name) {
            let links = entries(net.join(&name));
            let uppers = links.iter().filter_map(|link| link.strip_prefix("upper_"));
            found.extend(uppers.map(String::from));
            names.push(name);
        }
    }
    names
}

impl Port {
    pub fn is_active(&self) -> bool {
        self.kind != Kind::WithoutRc && self.state.starts_with("ACTIVE")
    }

    /// The advertised rate, in Gbit/s.
    pub fn nominal_rate(&self) -> Option<f64> {
        self.rate.split(' ').next()?.parse().ok().filter(|rate| *rate > 0.0)
    }

    /// The rate after line coding. Ethernet and the later InfiniBand rates are quoted that way.
    pub fn data_rate(&self) -> Option<f64> {
        let coding = match self.rate.rsplit(' ').next() {
            _ if self.kind != Kind::InfiniBand => 1.0,
            Some("SDR)" | "DDR)" | "QDR)") => 8.0 / 10.0,
            Some("FDR)") => 64.0 / 66.0,
            _ => 1.0,
        };
        Some(self.nominal_rate()? * coding)
    }
}
