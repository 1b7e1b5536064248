//! The shape of a lab: its hosts, wires, addresses and RDMA devices.

use std::fmt::Write;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::ValueEnum;

use crate::guest::Guest;
use crate::host::{Host, Machine};
use crate::namespace::Namespace;
use crate::wires::Plugs;
use crate::{OldSystem, in_parallel};

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Fabric {
    /// Guests with Soft-RoCE.
    Rxe,
    /// Guests with Soft-iWARP.
    Siw,
    /// Namespaces on this machine, with no RDMA device.
    Native,
}

impl Fabric {
    pub fn name(self) -> &'static str {
        match self {
            Self::Rxe => "rxe",
            Self::Siw => "siw",
            Self::Native => "native",
        }
    }

    /// The command that gives a guest the device `rxe{wire}` or `siw{wire}`.
    pub fn add_device(self, wire: u8) -> String {
        let kind = self.name();
        format!("rdma link add {kind}{wire} type {kind} netdev eth{wire}")
    }

    /// The command that takes it away again.
    pub fn remove_device(self, wire: u8) -> String {
        format!("rdma link del {}{wire}", self.name())
    }
}

#[derive(Clone, Debug, clap::Args)]
pub struct Plan {
    /// What the hosts are
    #[arg(long = "on", default_value = "rxe")]
    pub fabric: Fabric,
    /// How many hosts: a, b, c and so on
    #[arg(long, default_value_t = 2)]
    pub hosts: u8,
    /// How many wires join them all, 1 or 2: eth0 is 192.0.2.N/24 and eth1 is 203.0.113.N/25
    #[arg(long, default_value_t = 1)]
    pub wires: u8,
    /// Processors for each guest; two are on a NUMA node each
    #[arg(long, default_value_t = 1)]
    pub cpus: u8,
    /// Boot the guests with systemd as PID 1
    #[arg(long)]
    pub systemd: bool,
    /// Boot the guests with an older kernel, which has Soft-RoCE only
    #[arg(long)]
    pub kernel: Option<OldSystem>,
    /// A file to put on every host's PATH (in a guest, in /opt/lab)
    #[arg(long = "copy", value_name = "FILE")]
    pub files: Vec<PathBuf>,
}

/// Running hosts, which end when this is dropped.
pub struct Lab {
    pub hosts: Vec<Host>,
    _switch: Option<Host>,
}

impl Plan {
    /// Two hosts with one processor each, on one wire.
    pub fn new(fabric: Fabric) -> Self {
        Self {
            fabric,
            hosts: 2,
            wires: 1,
            cpus: 1,
            systemd: false,
            kernel: None,
            files: Vec::new(),
        }
    }

    /// Returns once every host has its addresses and devices.
    pub fn start(&self) -> Result<Lab> {
        ensure!((1..=126).contains(&self.hosts), "a lab has 1 to 126 hosts");
        ensure!((1..=2).contains(&self.wires), "a lab has 1 or 2 wires");
        let lab = match self.fabric {
            Fabric::Native => self.start_namespaces()?,
            Fabric::Rxe | Fabric::Siw => self.start_guests()?,
        };
        in_parallel(&lab.hosts, |host| host.run(&self.setup_script(host.number())))?;
        Ok(lab)
    }

    fn start_guests(&self) -> Result<Lab> {
        let guests = Plugs::of_all(self)?.into_iter().map(|plugs| Guest::start(self, plugs));
        let guests = guests.collect::<Result<Vec<_>>>()?;
        let hosts = in_parallel(guests.into_iter().zip(1..), |(guest, number)| {
            let agent = guest.connect()?;
            Ok(Host::new(self, number, Machine::Guest(guest), agent))
        })?;
        Ok(Lab { hosts, _switch: None })
    }

    /// Two namespaces are joined directly; any other number through bridges in one more.
    fn start_namespaces(&self) -> Result<Lab> {
        ensure!(!self.systemd, "only guests can boot systemd");
        let start = |number| -> Result<Host> {
            let (namespace, agent) = Namespace::start(self)?;
            Ok(Host::new(self, number, Machine::Namespace(namespace), agent))
        };
        let hosts = (1..=self.hosts).map(start).collect::<Result<Vec<_>>>()?;
        let switch = (self.hosts != 2).then(|| start(0)).transpose()?;
        for wire in 0..self.wires {
            let interface = format!("eth{wire}");
            let Some(switch) = &switch else {
                cable(&hosts[0], &interface, &hosts[1], &interface)?;
                continue;
            };
            let mut script = format!("ip link add wire{wire} up type bridge mcast_snooping 0\n");
            for host in &hosts {
                let port = format!("{}{wire}-port", host.name());
                cable(host, &interface, switch, &port)?;
                writeln!(script, "ip link set {port} mtu {WIRE_MTU} master wire{wire} up")?;
            }
            switch.run(&script)?;
        }
        Ok(Lab { hosts, _switch: switch })
    }

    /// What host `number` runs after each boot.
    pub(crate) fn setup_script(&self, number: u8) -> String {
        let mut lines = vec![
            format!("echo {} >/proc/sys/kernel/hostname", host_name(number)),
            "echo 1 >/proc/sys/net/ipv6/conf/all/keep_addr_on_down".into(),
        ];
        if self.systemd {
            lines.push("udevadm settle".into());
        }
        lines.push("ip -batch - <<END\nlink set lo up".into());
        for wire in 0..self.wires {
            let (mac, length) = (mac_address(number, wire), 24 + wire);
            lines.extend([
                format!("link set eth{wire} address {mac} mtu {WIRE_MTU} up"),
                format!("address add {}/{length} dev eth{wire}", wire_address(number, wire)),
                format!("address add {}/64 dev eth{wire} nodad", wire_address6(number, wire)),
            ]);
            if self.hosts > MOST_HOSTS_WITH_ARP {
                lines.extend((1..=self.hosts).map(|other| {
                    let (address, mac) = (wire_address(other, wire), mac_address(other, wire));
                    format!("neighbour add {address} lladdr {mac} dev eth{wire} nud permanent")
                }));
            }
        }
        lines.push("END".into());
        if self.fabric != Fabric::Native {
            lines.push(self.devices_script());
        }
        lines.join("\n")
    }

    /// What gives a guest an RDMA device on each wire.
    pub(crate) fn devices_script(&self) -> String {
        let driver = if self.fabric == Fabric::Rxe { "rdma_rxe" } else { "siw" };
        let devices: Vec<_> = (0..self.wires).map(|wire| self.fabric.add_device(wire)).collect();
        format!("modprobe -a tun rdma_ucm {driver}\n{}", devices.join("\n"))
    }
}

const WIRE_MTU: u32 = 9000;

/// All namespaces share the kernel's limit of 1,024 learnt neighbours; permanent ones do not count.
const MOST_HOSTS_WITH_ARP: u8 = 16;

fn cable(near: &Host, near_name: &str, far: &Host, far_name: &str) -> Result<()> {
    let (Machine::Namespace(near), Machine::Namespace(far)) = (&near.machine, &far.machine) else {
        unreachable!("guests are wired by QEMU");
    };
    near.cable(near_name, far, far_name)
}

pub(crate) fn host_name(number: u8) -> String {
    match number {
        1..=26 => char::from(b'a' + number - 1).into(),
        _ => format!("n{number}"),
    }
}

pub(crate) fn mac_address(number: u8, wire: u8) -> String {
    format!("02:00:00:00:{wire:02x}:{number:02x}")
}

pub(crate) fn wire_address(number: u8, wire: u8) -> Ipv4Addr {
    match wire {
        0 => Ipv4Addr::new(192, 0, 2, number),
        _ => Ipv4Addr::new(203, 0, 113, number),
    }
}

pub(crate) fn wire_address6(number: u8, wire: u8) -> Ipv6Addr {
    Ipv6Addr::new(0x2001, 0xdb8, 0xf0 + u16::from(wire), 0, 0, 0, 0, number.into())
}
