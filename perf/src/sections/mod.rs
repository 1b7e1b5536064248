//! What is measured, and where.

mod members;
mod queues;
mod recovery;
mod scale;
mod speed;

use std::path::{Path, PathBuf};

use anyhow::Result;
use rctun_lab::{Config, Fabric, Lab, Plan, built};

use crate::Congestion;
use crate::contender::Conditions;
use crate::report::Record;
use crate::report::machine::{self, Ticks};
use crate::run::Run;

/// Ways to run the sections otherwise than for the record.
#[derive(Default, PartialEq, Eq, clap::Args)]
pub struct Overrides {
    /// Rounds in each section, in place of its own number
    #[arg(long, value_parser = clap::value_parser!(u8).range(1..))]
    rounds: Option<u8>,
    /// Seconds of traffic in each measurement, in place of the section's own number
    #[arg(long, value_parser = clap::value_parser!(u8).range(1..=60))]
    seconds: Option<u8>,
    /// This congestion control, in place of CUBIC
    #[arg(long, conflicts_with = "write")]
    congestion: Option<Congestion>,
    /// Measure the `rctun` and `memory-nodes` of another build, which are in this directory
    #[arg(long, value_name = "DIRECTORY", conflicts_with = "write")]
    pub(crate) programs: Option<PathBuf>,
    /// In sections with bursts, let such a build take part too, and compare it with this one
    #[arg(long, value_name = "DIRECTORY", conflicts_with = "write")]
    pub(crate) against: Vec<PathBuf>,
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
    Section { name, title, fabric: Fabric::Native, hosts: 2, wires: 1, rounds: 9, seconds: 1, body }
}

const fn rxe(name: &'static str, title: &'static str, body: fn(&mut Run) -> Result<()>) -> Section {
    Section { fabric: Fabric::Rxe, seconds: 2, ..native(name, title, body) }
}

pub const SECTIONS: &[Section] = &[
    Section { rounds: 60, ..native("throughput", "Memory fabric: throughput", speed::throughput) },
    native("lanes", "Memory fabric: one flow's lanes, without the copy for DMA", speed::lanes),
    native("packets", "Memory fabric: small packets", speed::packets),
    Section { rounds: 6, ..native("latency", "Memory fabric: polling", speed::latency) },
    Section { rounds: 60, ..native("tcp", "TCP fabric: against wireguard-go", speed::tcp) },
    Section {
        rounds: 6,
        seconds: 8,
        ..native("crowd", "TCP fabric: thousands of flows, encrypted", queues::crowd)
    },
    Section { hosts: 8, ..native("senders", "TCP fabric: seven senders", queues::senders) },
    Section { hosts: 3, ..native("shaped", "TCP fabric at 2 Gbit/s", queues::shaped) },
    Section {
        rounds: 2,
        seconds: 4,
        ..native("footprint", "TCP fabric: memory and idle CPU", queues::footprint)
    },
    Section {
        rounds: 3,
        seconds: 2,
        ..native("dead-peers", "TCP fabric: thousands of peers that are down", scale::dead)
    },
    Section {
        rounds: 2,
        seconds: 10,
        ..native("idle-members", "TCP fabric: 1,000 idle members", members::idle)
    },
    Section { rounds: 15, ..rxe("rxe", "Soft-RoCE: against raw RDMA and rsockets", speed::rxe) },
    rxe("rxe-loaded", "Soft-RoCE: beside bulk flows", queues::rxe_loaded),
    Section { rounds: 6, ..rxe("rxe-delay", "Soft-RoCE: a long path", queues::delay) },
    Section {
        rounds: 3,
        wires: 2,
        ..rxe("rxe-recovery", "Soft-RoCE: recovery", recovery::recovery)
    },
];

impl Section {
    pub fn group(&self) -> &'static str {
        if self.fabric == Fabric::Native { "native" } else { "lab" }
    }

    /// `build` is the directory of the programs to measure, if they are not this checkout's.
    pub(crate) fn start_lab(&self, build: Option<&Path>) -> Result<Lab> {
        let measured = ["rctun", "memory-nodes"]
            .map(|name| build.map_or_else(|| built(name), |it| Ok(it.join(name))));
        let tools = ["probe", "floor", "bursts", "idle-members"].map(built);
        let files = measured.into_iter().chain(tools).collect::<Result<_>>()?;
        let plan = Plan { hosts: self.hosts, wires: self.wires, files, ..Plan::new(self.fabric) };
        let lab = plan.start()?;
        Config::share_a_key(&lab.hosts)?;
        Ok(lab)
    }

    /// Runs the section in a lab of its own.
    pub fn measure(&self, overrides: &Overrides) -> Result<Record> {
        let lab = self.start_lab(overrides.programs.as_deref())?;
        let mut run = Run {
            section: self,
            overrides,
            hosts: &lab.hosts,
            rounds: overrides.rounds.unwrap_or(self.rounds),
            conditions: Conditions {
                seconds: overrides.seconds.unwrap_or(self.seconds),
                congestion: overrides.congestion.unwrap_or(Congestion::Cubic),
            },
            rows: Vec::new(),
        };
        let start = Ticks::now()?;
        (self.body)(&mut run)?;
        let machine = machine::describe(&lab.hosts[0], start)?;
        Ok(Record {
            section: self.name.into(),
            title: self.title.into(),
            machine: format!("{}, {machine}", run.conditions.congestion),
            rows: run.rows,
        })
    }
}
