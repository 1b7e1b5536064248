//! `rctun run`.

use std::path::PathBuf;

use super::{Exit, Failure, Outcome, select};
use crate::config::Source;
use crate::daemon::node::Fabrics;
use crate::daemon::{self, Error, Incomplete};
use crate::fabric::tcp::Tcp;
use crate::fabric::verbs::{TcpSetup, Verbs};

/// Run an interface in the foreground
///
/// SIGTERM and SIGINT stop it, and SIGHUP reloads the configuration.
#[derive(clap::Args)]
pub struct Args {
    /// A path, or NAME for /etc/rctun/NAME.toml [default: the only one there]
    config: Option<PathBuf>,
    /// Leave the interface and its routes behind for the next start; `rctun down` removes them
    #[arg(long)]
    keep: bool,
}

pub fn run(args: &Args) -> Outcome {
    let (source, loaded) = Source::open(&select::config(args.config.as_deref())?)?;
    let rdma = Box::new(Verbs::new().map_err(Error::from)?);
    let tcp = Box::new(Tcp::new().map_err(Error::from)?);
    let tcp_setup = Box::new(TcpSetup::new().map_err(Error::from)?);
    Ok(daemon::run(source, loaded, Fabrics { rdma, tcp, tcp_setup }, args.keep)?)
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let exit = match error {
            Error::Socket(error) => return error.into(),
            Error::Host(error) => return error.into(),
            Error::Incomplete(Incomplete::NoAddress(_)) => Exit::Unavailable,
            Error::Fabric(crate::fabric::Error::LockedMemory(_)) => Exit::NoPermission,
            Error::Incomplete(Incomplete::NoHost(_)) => Exit::Config,
            Error::Incomplete(Incomplete::System(_)) | Error::Fabric(_) | Error::System(..) => {
                Exit::Os
            }
        };
        Self::new(exit, error)
    }
}
