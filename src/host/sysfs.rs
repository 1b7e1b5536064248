//! What sysfs says of RDMA devices. Whatever is missing or unreadable is left unknown.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::net::Ipv6Addr;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use nix::unistd::{AccessFlags, access};

use super::pcie::Pcie;
use crate::config::PortName;

/// `ARPHRD_INFINIBAND`, the `type` of an IPoIB interface.
const IPOIB: u32 = 32;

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
    pub node: Option<String>,
    /// Whether the device is Soft-RoCE or Soft-iWARP.
    pub software: bool,
    /// Virtual functions often start with a zero GUID, and rdma_cm cannot use them.
    pub has_zero_guid: bool,
    pub firmware: Option<String>,
    pub pcie: Option<Pcie>,
    /// The folder of the PCIe port that the card is plugged into.
    pub slot: Option<PathBuf>,
    pub numa_node: Option<usize>,
    /// The CPUs of that node, as the kernel lists them: `0-7,16-23`.
    pub local_cpus: Option<String>,
    pub ports: Vec<Port>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Port {
    /// The port's folder in sysfs.
    pub path: PathBuf,
    pub device: String,
    /// The device's character device, such as `uverbs0`. Unlike its name, that never changes.
    pub node: Option<String>,
    /// Why this process cannot open the device. A container's sysfs lists all of the host's.
    pub open_error: Option<String>,
    /// Whether the device is a virtual function.
    pub is_virtual: bool,
    pub number: u8,
    /// The second half of its first GID.
    pub guid: Option<u64>,
    pub kind: Kind,
    /// `DOWN`, `INIT`, `ARMED` or `ACTIVE`. [`Port::query`] reads this and the next three.
    pub state: String,
    /// `LinkUp`, `Polling`, `Disabled` and others.
    pub physical: String,
    /// Such as `40 Gb/sec (4X QDR)`.
    pub rate: String,
    /// The subnet manager's address, which is 0 without one.
    pub manager_lid: Option<u32>,
    /// The port's network interface first, then its partitions and those on top of it. Only
    /// [`devices`] looks for them.
    pub interfaces: Vec<Interface>,
}

#[derive(Clone, Debug, PartialEq)]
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
    let (net, mut ports) = (root.join("sys/class/net"), ports(root));
    let read = |name: String| {
        let own = ports.extract_if(.., |port| port.device == name).collect();
        device(&class.join(&name), name, own, &net)
    };
    entries(&class).into_iter().map(read).collect()
}

/// The ports of all devices, sorted by name. Nothing is read that takes a firmware command, and no
/// interface is looked for.
pub fn ports(root: &Path) -> Vec<Port> {
    let (class, verbs) =
        (root.join("sys/class/infiniband"), root.join("sys/class/infiniband_verbs"));
    let with_device = |node: String| Some((read(verbs.join(&node).join("ibdev"))?, node));
    let nodes = BTreeMap::from_iter(entries(&verbs).into_iter().filter_map(with_device));
    let mut ports = Vec::new();
    for name in entries(&class) {
        let (path, node) = (class.join(&name), nodes.get(&name));
        let open_error = node.and_then(|node| {
            let file = root.join("dev/infiniband").join(node);
            let error = access(&file, AccessFlags::R_OK | AccessFlags::W_OK).err()?.desc();
            Some(format!(
                "cannot open {name}: /dev/infiniband/{node}: {error}; to use it, allow that node in \
                 the unit or the container"
            ))
        });
        for number in entries(path.join("ports")).iter().filter_map(|it| it.parse().ok()) {
            let (node, open_error) = (node.cloned(), open_error.clone());
            ports.push(Port { node, open_error, ..port(&path, &name, number) });
        }
    }
    ports
}

/// The fastest of `ports`, all of one kind and rate. Virtual functions count only if no physical one
/// is as fast, since they share its wire.
pub fn fastest<'a>(ports: impl IntoIterator<Item = &'a Port>) -> Vec<&'a Port> {
    let class = |port: &Port| {
        let rate = port.data_rate().unwrap_or(0.0);
        (rate, !port.is_virtual, port.kind == Kind::InfiniBand, port.kind == Kind::Roce)
    };
    let mut ports = Vec::from_iter(ports);
    let best = ports.iter().map(|port| class(port)).reduce(|a, b| if b > a { b } else { a });
    ports.retain(|port| Some(class(port)) == best);
    ports
}

fn device(path: &Path, name: String, mut ports: Vec<Port>, net: &Path) -> Device {
    let parent = fs::canonicalize(path.join("device")).unwrap_or_default();
    let description = read(path.join("node_desc")).unwrap_or_default();
    let software = description == "rxe" || description.starts_with("Software iWARP");
    // A sub-function's directory is below that of its PCI function.
    let function = parent.ancestors().find(|path| path.join("current_link_speed").exists());
    let function = function.filter(|_| !software);
    for port in &mut ports {
        if port.open_error.is_none() {
            port.query();
        }
        let interface = |name: String| Interface { mtu: number(net.join(&name).join("mtu")), name };
        port.interfaces = interfaces(path, port, net).into_iter().map(interface).collect();
    }
    Device {
        name,
        node: ports.first().and_then(|port| port.node.clone()),
        software,
        has_zero_guid: read(path.join("node_guid")).is_some_and(|it| it == "0000:0000:0000:0000"),
        firmware: read(path.join("fw_ver")).filter(|version| !version.is_empty()),
        pcie: function.and_then(Pcie::read),
        slot: function.and_then(Path::parent).map(Path::to_owned),
        numa_node: function.and_then(|function| number(function.join("numa_node"))),
        local_cpus: function.and_then(|function| read(function.join("local_cpulist"))),
        ports,
    }
}

fn port(device: &Path, name: &str, number: u8) -> Port {
    let path = device.join(format!("ports/{number}"));
    let (node_type, layer) = (word(device.join("node_type")), read(path.join("link_layer")));
    let kind = match (node_type.as_str(), layer.as_deref()) {
        ("RNIC", _) => Kind::Iwarp,
        ("CA" | "", Some("Ethernet")) => Kind::Roce,
        ("CA", _) | ("", Some("InfiniBand") | None) => Kind::InfiniBand,
        _ => Kind::WithoutRc,
    };
    let first_gid = self::number::<Ipv6Addr>(path.join("gids/0"));
    Port {
        device: name.into(),
        node: None,
        open_error: None,
        is_virtual: device.join("device/physfn").exists(),
        number,
        guid: first_gid.and_then(|gid| gid.octets().last_chunk().copied().map(u64::from_be_bytes)),
        kind,
        state: String::new(),
        physical: String::new(),
        rate: String::new(),
        manager_lid: None,
        interfaces: Vec::new(),
        path,
    }
}

/// On InfiniBand the GIDs name no interface. A port's own IPoIB interface lies under the card.
/// A partition's does not, but links to that one, and has the port's GUID in its address.
fn interfaces_without_gids(device: &Path, port: &Port, net: &Path) -> Vec<String> {
    let value = |name: &str, file| number::<u32>(net.join(name).join(file));
    let is_infiniband = port.kind == Kind::InfiniBand;
    let mut found = Vec::from_iter(entries(device.join("device/net")).into_iter().filter(|name| {
        value(name, "dev_port").is_none_or(|at| at + 1 == u32::from(port.number))
            && value(name, "type").is_none_or(|kind| (kind == IPOIB) == is_infiniband)
    }));
    let parents = Vec::from_iter(found.iter().filter_map(|name| value(name, "ifindex")));
    let has_guid = |name: &str| {
        let address = read(net.join(name).join("address")).unwrap_or_default().replace(':', "");
        port.guid.is_some_and(|guid| address.ends_with(&format!("{guid:016x}")))
    };
    found.extend(entries(net).into_iter().filter(|name| {
        is_infiniband
            && value(name, "type") == Some(IPOIB)
            && (value(name, "iflink").is_some_and(|link| parents.contains(&link)) || has_guid(name))
    }));
    found
}

fn interfaces(device: &Path, port: &Port, net: &Path) -> Vec<String> {
    let of_gids = port.path.join("gid_attrs/ndevs");
    let mut found: Vec<_> =
        entries(&of_gids).iter().filter_map(|index| read(of_gids.join(index))).collect();
    if found.is_empty() {
        found = interfaces_without_gids(device, port, net);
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
    pub fn name(&self) -> PortName {
        PortName::Named(self.device.clone(), self.number)
    }

    pub fn is_called(&self, name: &PortName) -> bool {
        *name == self.name() || self.guid.is_some_and(|guid| *name == PortName::Guid(guid))
    }

    /// Reads the state of the link. On a card each of these files takes firmware commands.
    pub fn query(&mut self) {
        let hex = |text: String| u32::from_str_radix(text.trim_start_matches("0x"), 16).ok();
        self.state = word(self.path.join("state"));
        self.physical = word(self.path.join("phys_state"));
        self.rate = read(self.path.join("rate")).unwrap_or_default();
        self.manager_lid = read(self.path.join("sm_lid")).and_then(hex);
    }

    /// Whether the port has a link that this process can use.
    pub fn is_active(&self) -> bool {
        let seems_up = self.state.is_empty() && matches!(self.physical.as_str(), "" | "LinkUp");
        self.kind != Kind::WithoutRc
            && self.open_error.is_none()
            && (self.state.starts_with("ACTIVE") || seems_up)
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
