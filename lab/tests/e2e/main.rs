//! The daemon as its users meet it: the real binary, TUN devices and traffic, on each fabric.
//!
//! ```text
//!          a                      b                      c (in a trio)
//!   rct0   198.51.100.1           198.51.100.2           198.51.100.3     and 2001:db8::N
//!   eth0   192.0.2.1 ------------ 192.0.2.2 ------------ 192.0.2.3        rxe0 or siw0
//!   eth1   203.0.113.1 ---------- 203.0.113.2 ---------- 203.0.113.3      rxe1 or siw1
//! ```
//!
//! A test is named FABRIC::MODULE::SCENARIO, so `-- siw::faults` runs one module on one fabric.
//! Commas separate several such filters. Without a filter or `--include-ignored`, only the first
//! tier runs: the scenarios marked `CORE`, and in namespaces all that need no released program.

mod admission;
mod bench;
mod bridges;
mod buffers;
mod cards;
mod cluster;
mod compatibility;
mod connections;
mod control;
mod daily;
mod encryption;
mod ethernet;
mod faults;
mod fleet;
mod formats;
mod guards;
mod guests;
mod harness;
mod healing;
mod icmp;
mod keeping;
mod kernels;
mod kubernetes;
mod lanes;
mod load;
mod matrix;
mod memory;
mod mesh;
mod mishaps;
mod networks;
mod odd;
mod operator;
mod packages;
mod paths;
mod queues;
mod rails;
mod reload;
mod restarts;
mod routers;
mod routes;
mod service;
mod setup;
mod startup;
mod support;
mod top;
mod underlay;
mod upgrade;

fn main() -> std::process::ExitCode {
    harness::run(
        &[
            operator::TESTS,
            service::TESTS,
            upgrade::TESTS,
            restarts::TESTS,
            kubernetes::TESTS,
            packages::TESTS,
        ]
        .concat(),
        &[
            matrix::SCENARIOS,
            buffers::SCENARIOS,
            connections::SCENARIOS,
            startup::SCENARIOS,
            lanes::SCENARIOS,
            queues::SCENARIOS,
            load::SCENARIOS,
            memory::SCENARIOS,
            mesh::SCENARIOS,
            cluster::SCENARIOS,
            daily::SCENARIOS,
            routes::SCENARIOS,
            routers::SCENARIOS,
            icmp::SCENARIOS,
            admission::SCENARIOS,
            encryption::SCENARIOS,
            guards::SCENARIOS,
            keeping::SCENARIOS,
            ethernet::SCENARIOS,
            bridges::SCENARIOS,
            paths::SCENARIOS,
            setup::SCENARIOS,
            rails::SCENARIOS,
            cards::SCENARIOS,
            networks::SCENARIOS,
            underlay::SCENARIOS,
            mishaps::SCENARIOS,
            kernels::SCENARIOS,
            healing::SCENARIOS,
            reload::SCENARIOS,
            control::SCENARIOS,
            faults::SCENARIOS,
            odd::SCENARIOS,
            compatibility::SCENARIOS,
            formats::SCENARIOS,
            bench::SCENARIOS,
            top::SCENARIOS,
            guests::SCENARIOS,
        ],
    )
}
