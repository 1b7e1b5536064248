//! `rctun migrate`, which the packages run on an upgrade from version 0.1.0.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use ipnet::IpNet;

use super::text::{plain, print};
use super::{Exit, Failure, Outcome, select};
use crate::config::{self, Config, Endpoint};
use crate::daemon::node::{ClusterRoutes, MemberRoutes};
use crate::daemon::record::Record;
use crate::daemon::socket;
use crate::daemon::status::Status;
use crate::host::DeviceSpec;

/// Prepare the configurations and the running services of version 0.1.0 for their restart
///
/// A configuration without key-file gets a drop-in with `key-file = false`. The interface of each
/// running service becomes persistent, since systemd no longer holds it over a restart.
#[derive(clap::Args)]
pub struct Args {}

pub fn run(_: &Args) -> Outcome {
    let running = select::gather(None).0;
    let mut paths = BTreeSet::from_iter(config::names().iter().map(config::locate));
    paths.extend(running.iter().filter_map(path_of));
    let outcomes = Vec::from_iter(paths.iter().map(|path| migrate(path, &running)));
    outcomes.into_iter().collect()
}

fn path_of(status: &Status) -> Option<PathBuf> {
    Some(status.config.as_ref()?.path.clone())
}

fn migrate(path: &Path, running: &[Status]) -> Outcome {
    let failed = |error| {
        let advice = "add `key-file = false` to its [interface] before the next start";
        Failure::new(
            Exit::CantCreate,
            format!("cannot migrate {}: {error}; {advice}", path.display()),
        )
    };
    if let Some(drop_in) = config::migrate(path).map_err(failed)? {
        let (path, drop_in) = (path.to_string_lossy(), drop_in.to_string_lossy());
        print(&format!("{} has no key, and {} now says so.\n", plain(&path), plain(&drop_in)))?;
    }

    let name = path.file_stem().unwrap_or_default().to_string_lossy();
    if !socket::directory().join(format!("{name}.handover")).exists() {
        // A daemon that was started by hand has never kept its interface.
        return Ok(());
    }
    let config = Config::load(path)?;
    let device = DeviceSpec::of(&config.interface);
    device.make_persistent(config.tuning.offload)?;
    if let Some(status) = running.iter().find(|it| it.interface == device.name) {
        let record = Record { config: path.into(), device, routes: routes_of(status) };
        record.write().map_err(|error| Failure::cannot_create(&socket::directory(), &error))?;
    }
    Ok(())
}

/// The next daemon keeps only those of the prefixes that are in the kernel, and that it accepts.
fn routes_of(status: &Status) -> ClusterRoutes {
    let members = status.peers.iter().filter(|peer| peer.member).map(|peer| {
        let endpoints = peer.endpoints.iter().filter_map(|it| it.parse::<Endpoint>().ok());
        MemberRoutes {
            identity: peer.allowed_ips.first().map(IpNet::addr),
            prefixes: peer.allowed_ips.clone(),
            endpoints: endpoints.filter_map(|it| it.host.ip()).collect(),
        }
    });
    ClusterRoutes { members: members.collect(), ..ClusterRoutes::default() }
}
