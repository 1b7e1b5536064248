//! The facts about a host that the checks use, in one struct so that tests can fake them.

use std::io;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use crate::daemon::sizing::Resources;
use crate::daemon::status::Status;
use crate::fabric::verbs::preflight;
use crate::host::sysfs::{self, Device, Kind, Port};
use crate::host::{self, HostAddress, cpu, limits};

pub struct Machine {
    /// The folder that holds `sys`, `proc` and `dev`.
    pub(super) root: PathBuf,
    pub(super) devices: Vec<Device>,
    /// How many CPUs this process may use.
    pub(super) cpus: usize,
    /// The addresses that are neither loopback nor link-local ones.
    pub addresses: Vec<HostAddress>,
    pub link_local: Vec<HostAddress>,
    /// Why libibverbs cannot be used, if it cannot; and the same for librdmacm.
    pub(super) verbs: Result<(), String>,
    pub(super) rdma_cm: Result<(), String>,
    /// The interface through which the kernel would send to an address.
    pub(super) route: fn(IpAddr) -> Option<String>,
}

impl Machine {
    pub fn this() -> io::Result<Self> {
        let root = Path::new("/");
        let (link_local, addresses) =
            host::host_addresses()?.into_iter().partition(HostAddress::is_link_local);
        Ok(Self {
            root: root.to_owned(),
            devices: sysfs::devices(root),
            cpus: cpu::count(),
            addresses,
            link_local,
            verbs: preflight::devices(),
            rdma_cm: preflight::rdma_cm(root),
            route: |address| Some(host::route_to(address).ok()??.interface),
        })
    }

    pub(super) fn ports(&self) -> impl Iterator<Item = &Port> {
        self.devices.iter().flat_map(|device| &device.ports)
    }

    pub(super) fn has_infiniband_or_roce(&self) -> bool {
        self.ports().any(|port| matches!(port.kind, Kind::InfiniBand | Kind::Roce))
    }

    pub(super) fn addresses_of(&self, port: &Port) -> Vec<&HostAddress> {
        let is_on_port = |name: &str| port.interfaces.iter().any(|each| each.name == name);
        self.addresses.iter().filter(|it| is_on_port(&it.interface)).collect()
    }

    /// The addresses that RDMA can use, those of active ports first.
    pub fn rdma_addresses(&self) -> Vec<&HostAddress> {
        let mut ports: Vec<_> = self.ports().collect();
        ports.sort_by_key(|port| !port.is_active());
        ports.into_iter().flat_map(|port| self.addresses_of(port)).collect()
    }

    pub(super) fn device_of(&self, interface: &str) -> Option<&Device> {
        let has = |port: &Port| port.interfaces.iter().any(|each| each.name == interface);
        self.devices.iter().find(|device| device.ports.iter().any(has))
    }

    /// The resources of the running `daemon`, or else of one that this user would start.
    pub(super) fn resources(&self, daemon: Option<&Status>) -> Resources<'_> {
        let process = daemon.map_or("self".to_owned(), |status| status.pid.to_string());
        let lockable = limits::lockable_by(&self.root, &process);
        Resources { devices: &self.devices, cpus: self.cpus, lockable }
    }
}
