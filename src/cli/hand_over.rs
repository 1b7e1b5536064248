//! `rctun hand-over`, which the unit runs as root before the unprivileged daemon.

use std::path::PathBuf;

use super::{Exit, Failure, Outcome};
use crate::config::{self, Handover, Snapshot};

/// Copy a configuration and its keys to the file that RCTUN_HANDOVER names
#[derive(clap::Args)]
pub struct Args {
    config: PathBuf,
}

pub fn run(args: &Args) -> Outcome {
    let unset =
        || Failure::new(Exit::Usage, "RCTUN_HANDOVER is not set; this is the unit's command");
    let path = Handover::path().ok_or_else(unset)?;
    let handover = Handover(Snapshot::read(&config::locate(&args.config)));
    handover.write(&path).map_err(|error| Failure::cannot_create(&path, &error))
}
