//! Guests, namespaces and traffic for rctun's tests and benchmarks.
//!
//! A [`Plan`] starts a [`Lab`]: some [`Host`]s on wires that lead nowhere else. A host is a QEMU
//! guest or a set of namespaces, and either way an [`agent`] inside runs its commands. Each host
//! ends when a pipe from this process closes, so nothing survives a drop, a signal or a crash.

pub mod agent;
mod config;
mod console;
mod daemon;
mod guest;
mod host;
mod namespace;
mod plan;
mod programs;
mod qmp;
mod report;
pub mod traffic;
mod tsc;
mod wait;
mod wires;

pub use config::{Config, dead_peers};
pub use daemon::Daemon;
pub use host::{Host, Output, Process};
pub use nix::sys::signal::Signal;
pub use plan::{Fabric, Lab, Plan};
pub use programs::{OldSystem, Release, built, exit_code, wireguard_go};
pub use report::Report;
pub use wait::{PATIENCE, eventually, eventually_within, in_parallel};
