//! Tests that need no privileges and no device: fabrics, lanes and whole nodes in one process.

mod fabric;
mod support;
