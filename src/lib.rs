//! The internals of the `rctun` daemon.
//!
//! This library exists for the project's own tests and benchmarks. It is not a public API, and
//! any release may change any of it.
#![doc(hidden)]

pub mod bench;
#[allow(unsafe_code)]
pub mod buffer;
pub mod cli;
pub mod cluster;
pub mod config;
pub mod daemon;
pub mod doctor;
#[allow(unsafe_code)]
pub mod fabric;
#[allow(unsafe_code)]
pub mod host;
pub mod lane;
pub mod link;
pub mod mailbox;
pub mod packet;
pub mod routing;
pub mod schedule;
mod token_bucket;
pub mod warnings;
