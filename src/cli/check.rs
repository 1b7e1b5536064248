//! `rctun check`.

use std::fmt::Write;
use std::path::PathBuf;

use super::text::{GOOD, count, join, plain, print};
use super::{Exit, Failure, Outcome, select};
use crate::config::{self, Config, Files};
use crate::host::Desired;

/// Validate a configuration and its key file, and change nothing
///
/// This needs neither root nor an RDMA device. A key file that this user may not read is left
/// unchecked, with a warning.
#[derive(clap::Args)]
pub struct Args {
    /// A path, or NAME for /etc/rctun/NAME.toml [default: the only one there]
    config: Option<PathBuf>,
}

/// The installed configurations that are for another interface than `config` and listen on one of
/// its ports, each with that port.
pub fn port_clashes(config: &Config) -> Vec<(String, u16)> {
    let others =
        select::installed().filter(|(_, other)| other.interface.name != config.interface.name);
    others.filter_map(|(name, other)| Some((name, config.shared_port(&other)?))).collect()
}

pub fn run(args: &Args) -> Outcome {
    let files = Files::read(&select::config(args.config.as_deref())?)?;
    let config = files.parse()?;
    let looping =
        |error| Failure::new(Exit::Config, format!("{}: {error}", files.path().display()));
    Desired::new(&config).check().map_err(looping)?;
    let interface = &config.interface;
    let keys = match interface.key_file.as_deref().map(config::read_keys) {
        None => "no key".to_owned(),
        Some(Err(error)) if error.is_denied() => {
            log::warn!("{error} to check the key too");
            "key not checked".to_owned()
        }
        Some(keys) => count(keys?.len(), "key"),
    };
    for (other, port) in port_clashes(&config) {
        log::warn!(
            "{other} listens on port {port} too; to run both, give one another port and tcp-port"
        );
    }
    if interface.is_ethernet() && !interface.broadcast {
        log::warn!("broadcast = false has no effect in Ethernet mode; remove it");
    }
    for path in &files.skipped {
        log::warn!("{} is not read: its name does not end in .toml", path.display());
    }
    let host_part =
        interface.host_from.as_ref().map(|it| format!(", host part from {}", plain(it)));
    let mut out = format!(
        "{} is {GOOD}valid{GOOD:#}: interface {} ({}), {}, {keys}\n",
        plain(&files.path().to_string_lossy()),
        interface.name,
        interface
            .identity
            .map_or_else(|| join(&interface.addresses), |it| format!("identity {it}"))
            + &host_part.unwrap_or_default(),
        count(config.peers.len(), "peer")
            + if config.cluster.is_some() { " and a cluster" } else { "" },
    );
    for file in &files.drop_ins {
        let _ = writeln!(out, "  with {}", plain(&file.path.to_string_lossy()));
    }
    print(&out)
}
