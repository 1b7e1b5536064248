//! Real daemons with real TUN devices, joined by the `memory` fabric. They show what rctun itself
//! costs, at the machine's own speed.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use rctun::config::Source;
use rctun::daemon::{self, node::Fabrics};
use rctun_testkit::{Network, Profile};

/// Runs several daemons in one process, until SIGTERM or SIGINT.
#[derive(Parser)]
struct Options {
    /// A file NAME.toml runs in the network namespace NAME, with a device for each address of its
    /// `interface.listen`
    #[arg(required = true)]
    configs: Vec<PathBuf>,
    /// At the end, print the seconds of CPU that went into copying large messages
    #[arg(long)]
    time_copies: bool,
}

fn main() -> ExitCode {
    let Options { configs, time_copies } = Options::parse();
    let network =
        Network::new(rctun_testkit::Options { time_copies, ..rctun_testkit::Options::FAST });
    let stopped = rctun_lab::in_parallel(configs, |config| {
        // The other daemons would wait for this one for ever.
        node(&network, &config).inspect_err(|error| {
            eprintln!("error: {}: {error:#}", config.display());
            std::process::exit(1)
        })
    });
    if time_copies {
        println!("copies: {}", network.copy_time().as_secs_f64());
    }
    rctun_lab::exit_code(stopped.map(drop))
}

fn node(network: &Network, config: &Path) -> Result<()> {
    let name = config.file_stem().and_then(|stem| stem.to_str()).context("not a file's name")?;
    rctun_bench::enter_namespace(name)?;
    let (source, loaded) = Source::open(config)?;
    let devices: Vec<_> = loaded
        .config
        .interface
        .listen
        .iter()
        .filter_map(|it| Some((it.ip()?, Profile::MLX5)))
        .collect();
    ensure!(!devices.is_empty(), "interface.listen is not set");
    let [rdma, tcp, tcp_setup] = [&devices[..], &[], &[]].map(|it| Box::new(network.node(it)));
    let fabrics = Fabrics { rdma, tcp, tcp_setup };
    Ok(daemon::run(source, loaded, fabrics, false)?)
}
