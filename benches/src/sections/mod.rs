//! What is measured, and where.

mod cluster;
mod speed;
mod techniques;

use anyhow::Result;
use rctun_lab::{Fabric, Plan, built};

use crate::report::Record;
use crate::report::machine::{self, Ticks};
use crate::run::Run;

pub struct Section {
    pub name: &'static str,
    pub title: &'static str,
    fabric: Fabric,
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
    Section { name, title, fabric: Fabric::Native, wires: 1, rounds: 5, seconds: 1, body }
}

const fn rxe(name: &'static str, title: &'static str, body: fn(&mut Run) -> Result<()>) -> Section {
    Section { fabric: Fabric::Rxe, seconds: 2, ..native(name, title, body) }
}

pub const SECTIONS: &[Section] = &[
    Section {
        rounds: 15,
        ..native("throughput", "Memory fabric: one TCP stream", speed::throughput)
    },
    Section { rounds: 15, ..native("packets", "Memory fabric: small packets", speed::packets) },
    native("latency", "Memory fabric: round trips and polling", speed::latency),
    Section {
        rounds: 3,
        ..native("loaded", "Memory fabric: round trips beside a bulk flow", speed::loaded)
    },
    native("lanes", "Memory fabric: lanes", techniques::lanes),
    Section {
        rounds: 21,
        ..native(
            "buffers",
            "Memory fabric: receive buffers, WRITE and the window",
            techniques::buffers,
        )
    },
    Section { rounds: 9, ..native("tcp", "TCP fabric on a veth pair: rivals", speed::tcp) },
    Section {
        rounds: 3,
        ..native("footprint", "TCP fabric: idle CPU and memory", cluster::footprint)
    },
    Section { rounds: 9, ..native("peers", "TCP fabric: many idle peers", cluster::peers) },
    Section {
        rounds: 3,
        wires: 2,
        ..native("recovery", "TCP fabric: recovery", cluster::recovery)
    },
    Section { rounds: 25, ..native("trim", "No fabric: trimming a receive", techniques::trim) },
    Section { rounds: 9, seconds: 10, ..rxe("rxe", "Soft-RoCE: against raw RDMA", speed::rxe) },
    rxe("rxe-packing", "Soft-RoCE: packing", techniques::packing),
    rxe("rxe-buffers", "Soft-RoCE: receive buffers, WRITE and the window", techniques::buffers),
    Section { rounds: 3, ..rxe("rxe-rivals", "Soft-RoCE: rivals", speed::rivals) },
    Section {
        rounds: 3,
        ..rxe("rxe-footprint", "Soft-RoCE: idle CPU and memory", cluster::footprint)
    },
    Section {
        rounds: 3,
        wires: 2,
        ..rxe("rxe-recovery", "Soft-RoCE: recovery", cluster::recovery)
    },
    Section { rounds: 3, fabric: Fabric::Siw, ..rxe("siw", "Soft-iWARP: rivals", speed::rivals) },
];

impl Section {
    pub fn group(&self) -> &'static str {
        if self.fabric == Fabric::Native { "native" } else { "lab" }
    }

    /// Runs the section in a lab of its own.
    pub fn measure(&self, rounds: Option<u8>, seconds: Option<u8>) -> Result<Record> {
        let files = ["rctun", "probe", "relay", "memory-nodes"].into_iter().map(built);
        let files = files.collect::<Result<_>>()?;
        let lab = Plan { wires: self.wires, files, ..Plan::new(self.fabric) }.start()?;
        let mut run = Run {
            name: self.name,
            hosts: [&lab.hosts[0], &lab.hosts[1]],
            rounds: rounds.unwrap_or(self.rounds),
            seconds: seconds.unwrap_or(self.seconds),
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
