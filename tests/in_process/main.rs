//! Tests that need no privileges and no device: fabrics, lanes and whole nodes in one process.

mod buffers;
mod cards;
mod connections;
mod control;
mod encryption;
mod ethernet;
mod fabric;
mod floating;
mod flow;
mod fuzz;
mod hostile;
mod keys;
mod members;
mod membership;
mod memory;
mod mishaps;
mod multicast;
mod next_hops;
mod nudge;
mod queues;
mod resources;
mod routing;
mod scale;
mod simulation;
mod support;
mod tie_break;
