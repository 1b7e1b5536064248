//! What is measured, and where.

mod cluster;
mod encryption;
mod ethernet;
mod members;
mod queues;
mod routes;
mod scale;
mod speed;
mod techniques;

use std::path::PathBuf;

use anyhow::Result;
use clap::ValueEnum;
use rctun_lab::{Fabric, Plan, built};

use crate::Congestion;
use crate::contender::{Conditions, Contender, Sender};
use crate::report::Record;
use crate::report::machine::{self, Ticks};
use crate::run::Run;

const ON_MEMORY: (&str, Contender) = ("rctun", Contender::Memory(|config| config));
const RCTUN: (&str, Contender) = ("rctun", Contender::Rctun(|config| config));

/// Ways to run the sections otherwise than for the record.
#[derive(Default, PartialEq, Eq, clap::Args)]
pub struct Overrides {
    /// Rounds in each section, in place of its own number
    #[arg(long, value_parser = clap::value_parser!(u8).range(1..))]
    rounds: Option<u8>,
    /// Seconds of traffic in each measurement, in place of the section's own number
    #[arg(long, value_parser = clap::value_parser!(u8).range(1..=60))]
    seconds: Option<u8>,
    /// Only this congestion control, in place of each in turn
    #[arg(long, conflicts_with = "write")]
    congestion: Option<Congestion>,
    /// Measure the `rctun` and `memory-nodes` of another build, which are in this directory
    #[arg(long, value_name = "DIRECTORY", conflicts_with = "write")]
    programs: Option<PathBuf>,
}

pub struct Section {
    pub name: &'static str,
    pub title: &'static str,
    fabric: Fabric,
    hosts: u8,
    wires: u8,
    rounds: u8,
    seconds: u8,
    body: fn(&mut Run) -> Result<()>,
}

const fn native(
    name: &'static str,
    title: &'static str,
    body: fn(&mut Run) -> Result<()>,
) -> Section {
    Section { name, title, fabric: Fabric::Native, hosts: 2, wires: 1, rounds: 5, seconds: 1, body }
}

const fn rxe(name: &'static str, title: &'static str, body: fn(&mut Run) -> Result<()>) -> Section {
    Section { fabric: Fabric::Rxe, seconds: 2, ..native(name, title, body) }
}

pub const SECTIONS: &[Section] = &[
    Section {
        rounds: 15,
        ..native("throughput", "Memory fabric: one TCP stream", speed::throughput)
    },
    Section {
        rounds: 2,
        ..native(
            "no-ecn",
            "Memory fabric: a stream that is forwarded, or has no ECN",
            queues::without_ecn,
        )
    },
    Section { rounds: 15, ..native("packets", "Memory fabric: small packets", speed::packets) },
    native("batching", "Memory fabric: packing and io_uring", techniques::batching),
    native("latency", "Memory fabric: round trips and polling", speed::latency),
    Section {
        rounds: 2,
        ..native("loaded", "Memory fabric: round trips beside a bulk flow", speed::loaded)
    },
    Section { rounds: 3, ..native("lanes", "Memory fabric: lanes", techniques::lanes) },
    Section {
        rounds: 3,
        ..native(
            "buffers",
            "Memory fabric: receive buffers, WRITE and the window",
            techniques::buffers,
        )
    },
    Section {
        rounds: 9,
        ..native("routes", "Memory fabric: next hops and floating addresses", routes::next_hops)
    },
    Section { rounds: 9, ..native("tcp", "TCP fabric: against OpenVPN", speed::tcp) },
    Section {
        rounds: 2,
        ..native("kernel", "TCP fabric: against the kernel's VXLAN and the wire", speed::kernel)
    },
    Section {
        rounds: 9,
        ..native("encrypted", "Memory fabric: encryption", encryption::on_memory)
    },
    native("encrypted-tcp", "TCP fabric: encryption", encryption::on_tcp),
    Section {
        rounds: 3,
        ..native(
            "encrypted-rivals",
            "TCP fabric: against other encrypted tunnels",
            encryption::against_rivals,
        )
    },
    Section {
        rounds: 11,
        ..native("ethernet", "Memory fabric: Ethernet mode", ethernet::on_memory)
    },
    Section {
        rounds: 7,
        ..native("ethernet-tcp", "TCP fabric: Ethernet mode", ethernet::on_a_wire)
    },
    Section {
        rounds: 2,
        ..native(
            "ethernet-vxlan",
            "TCP fabric: Ethernet mode against the kernel's VXLAN",
            ethernet::against_vxlan,
        )
    },
    native("vxlan", "TCP fabric: VXLAN inside the tunnel", speed::vxlan),
    Section {
        hosts: 3,
        ..native("shaped", "TCP fabric at 2 Gbit/s: beside bulk flows", queues::shaped)
    },
    Section {
        hosts: 3,
        rounds: 2,
        ..native(
            "shaped-no-ecn",
            "TCP fabric at 2 Gbit/s: flows that are forwarded, or have no ECN",
            queues::shaped_without_ecn,
        )
    },
    Section {
        hosts: 3,
        rounds: 2,
        ..native("flood", "TCP fabric at 2 Gbit/s: beside a UDP flood", queues::flood)
    },
    Section {
        hosts: 8,
        rounds: 2,
        ..native("senders", "TCP fabric: seven senders to one receiver", queues::senders)
    },
    Section {
        hosts: 8,
        rounds: 2,
        ..native(
            "senders-memory",
            "TCP fabric: memory after seven senders",
            cluster::memory_after_senders,
        )
    },
    Section {
        rounds: 3,
        ..native("footprint", "TCP fabric: idle CPU and memory", cluster::footprint)
    },
    Section { rounds: 9, ..native("peers", "TCP fabric: many idle peers", cluster::peers) },
    Section {
        rounds: 3,
        seconds: 2,
        ..native("dead-peers", "TCP fabric: thousands of peers that are down", scale::dead)
    },
    Section {
        rounds: 3,
        wires: 2,
        ..native("recovery", "TCP fabric: recovery", cluster::recovery)
    },
    Section {
        hosts: 101,
        rounds: 3,
        ..native("join", "TCP fabric: joining a cluster", members::join)
    },
    native("first-packet", "TCP fabric: the first packet to a member", members::first_packet),
    Section {
        rounds: 2,
        seconds: 10,
        ..native("idle-members", "TCP fabric: 1,000 idle members", members::idle)
    },
    Section { rounds: 25, ..native("trim", "No fabric: trimming a receive", techniques::trim) },
    Section { rounds: 9, seconds: 5, ..rxe("rxe", "Soft-RoCE: against raw RDMA", speed::rxe) },
    Section { rounds: 3, ..rxe("rxe-loaded", "Soft-RoCE: beside bulk flows", queues::rxe_loaded) },
    Section {
        hosts: 3,
        rounds: 3,
        ..rxe(
            "rxe-three",
            "Soft-RoCE: beside bulk flows, with an idle third node",
            queues::rxe_loaded,
        )
    },
    Section { rounds: 3, ..rxe("rxe-delay", "Soft-RoCE: 10 ms of added delay", queues::delay) },
    Section { rounds: 3, ..rxe("rxe-packing", "Soft-RoCE: packing", techniques::packing) },
    Section {
        rounds: 2,
        ..rxe(
            "rxe-buffers",
            "Soft-RoCE: receive buffers, WRITE and the window",
            techniques::buffers,
        )
    },
    Section { rounds: 2, ..rxe("rxe-rivals", "Soft-RoCE: rivals", speed::rivals) },
    Section {
        rounds: 3,
        ..rxe("rxe-footprint", "Soft-RoCE: idle CPU and memory", cluster::footprint)
    },
    Section {
        rounds: 3,
        wires: 2,
        ..rxe("rxe-recovery", "Soft-RoCE: recovery", cluster::recovery)
    },
    Section {
        rounds: 2,
        ..rxe(
            "rxe-encrypted",
            "Soft-RoCE: encryption, whose cost emulation distorts",
            encryption::in_guests,
        )
    },
    rxe("rxe-ethernet", "Soft-RoCE: Ethernet mode", ethernet::on_a_wire),
    Section {
        rounds: 2,
        ..rxe(
            "rxe-ethernet-vxlan",
            "Soft-RoCE: Ethernet mode against the kernel's VXLAN",
            ethernet::against_vxlan,
        )
    },
    rxe("rxe-first-packet", "Soft-RoCE: the first packet to a member", members::first_packet),
    Section { rounds: 2, fabric: Fabric::Siw, ..rxe("siw", "Soft-iWARP: rivals", speed::rivals) },
    Section {
        rounds: 3,
        wires: 2,
        fabric: Fabric::Siw,
        ..rxe("siw-recovery", "Soft-iWARP: recovery", cluster::recovery)
    },
];

impl Section {
    pub fn group(&self) -> &'static str {
        if self.fabric == Fabric::Native { "native" } else { "lab" }
    }

    /// Runs the section in a lab of its own.
    pub fn measure(&self, overrides: &Overrides) -> Result<Record> {
        let measured = ["rctun", "memory-nodes"].map(|name| match &overrides.programs {
            Some(directory) => Ok(directory.join(name)),
            None => built(name),
        });
        let files = measured.into_iter().chain(["probe", "relay", "idle-members"].map(built));
        let files = files.collect::<Result<_>>()?;
        let plan = Plan { hosts: self.hosts, wires: self.wires, files, ..Plan::new(self.fabric) };
        let lab = plan.start()?;
        let congestions = match overrides.congestion.as_slice() {
            [] => Congestion::value_variants(),
            one => one,
        };
        let mut run = Run {
            name: self.name,
            hosts: &lab.hosts,
            rounds: overrides.rounds.unwrap_or(self.rounds),
            conditions: Conditions {
                seconds: overrides.seconds.unwrap_or(self.seconds),
                congestion: congestions[0],
                sender: Sender::Node,
            },
            congestions,
            rows: Vec::new(),
        };
        let start = Ticks::now()?;
        (self.body)(&mut run)?;
        Ok(Record {
            section: self.name.into(),
            title: self.title.into(),
            machine: machine::describe(&lab.hosts[0], start)?,
            rows: run.rows,
        })
    }
}
