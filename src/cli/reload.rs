//! `rctun reload`.

use super::text::{join, plain, print};
use super::{Exit, Failure, Outcome, select};
use crate::config::{self, Handover, Snapshot};
use crate::daemon::socket::{self, RELOAD_TIMEOUT, Request, Response};

const CHANGES_SHOWN: usize = 8;

/// Apply changes to peers, prefixes, addresses and keys, all or nothing
///
/// Like SIGHUP, but it reports the outcome, and it reads files that the service's own user
/// cannot. Peers that did not change keep their connections. Settings that need a restart are
/// named.
#[derive(clap::Args)]
pub struct Args {
    /// The interface, or the NAME of rctun@NAME.service [default: the only one that is running]
    #[arg(value_name = "IFACE")]
    interface: Option<String>,
}

pub fn run(args: &Args) -> Outcome {
    let unchanged =
        |exit, error: &str| Failure::new(exit, format!("{error} (nothing was changed)"));
    let wanted = select::interface(args.interface.as_deref())?;
    let (interface, snapshot) = match service(&wanted) {
        Some((name, interface)) => {
            let snapshot = Snapshot::read(&config::locate(name)).map_err(Failure::from);
            (interface, Some(snapshot.map_err(|bad| unchanged(bad.exit, &bad.message))?))
        }
        None => (wanted, None),
    };
    let interface = config::parse_interface_name(&interface)
        .map_err(|problem| Failure::new(Exit::Usage, problem))?;
    match socket::ask(&socket::path(&interface), &Request::Reload { snapshot }, RELOAD_TIMEOUT)? {
        Response::Reloaded { changed, needs_restart } => {
            if !needs_restart.is_empty() {
                log::warn!("these take effect only after a restart: {}", join(needs_restart));
            }
            let changes = changed.map(|it| describe(&it)).unwrap_or_default();
            print(&format!("{} reloaded{}\n", plain(&interface), plain(&changes)))
        }
        Response::Failed { error } => Err(unchanged(Exit::Config, &error)),
        other => Err(Failure::unexpected(&other, &format!("reload {interface}"))),
    }
}

fn describe(changed: &[String]) -> String {
    match changed.split_at_checked(CHANGES_SHOWN) {
        _ if changed.is_empty() => ", and nothing has changed".into(),
        Some((shown, rest @ [_, ..])) => {
            format!("; changed: {} and {} more", join(shown), rest.len())
        }
        _ => format!("; changed: {}", join(changed)),
    }
}

/// Finds a service by its configuration's name or its interface's name, and returns both.
///
/// The daemon can write its hand-over file, so the path to read is never taken from there: a
/// compromised daemon could otherwise make root read any file and send it over.
fn service(wanted: &str) -> Option<(String, String)> {
    let running = |name: String| {
        let handover = Handover::read(&socket::directory().join(format!("{name}.handover")));
        Some((name, handover.ok()?.interface()?))
    };
    let services: Vec<_> = config::names().into_iter().filter_map(running).collect();
    let by_name = services.iter().find(|(name, _)| name == wanted);
    by_name.or_else(|| services.iter().find(|(_, interface)| interface == wanted)).cloned()
}
