//! The benchmark behind docs/performance.md. `scripts/bench` builds and runs it.
//!
//! A [`Section`] starts a lab and, round after round, has each contender in turn carry the same
//! traffic. Only ratios within a round are compared, so that a machine's moods cancel out.

mod bursts;
mod congestion;
mod contender;
mod load;
mod meter;
pub mod report;
mod run;
mod sections;

use std::fs::File;

use anyhow::{Context, Result};
pub use congestion::Congestion;
use nix::sched::{CloneFlags, setns};
pub use sections::{Overrides, SECTIONS, Section};

/// Moves the calling thread to a network namespace of `ip netns`.
pub fn enter_namespace(name: &str) -> Result<()> {
    let namespace = File::open(format!("/run/netns/{name}"));
    let namespace = namespace.with_context(|| format!("no network namespace {name}"))?;
    Ok(setns(namespace, CloneFlags::CLONE_NEWNET)?)
}
