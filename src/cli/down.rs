//! `rctun down`.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::{Exit, Failure, Outcome, select};
use crate::config::Config;
use crate::daemon::record::Record;
use crate::daemon::socket;
use crate::host::{self, DeviceSpec, Leftovers};

/// Remove the interface and the routes that a stopped daemon has left
///
/// After a stop, guard routes keep the tunnel's networks unreachable. Without them, packets for those
/// networks follow the host's other routes, unencrypted. It refuses while the daemon runs.
#[derive(clap::Args)]
pub struct Args {
    /// A path, or NAME for /etc/rctun/NAME.toml [default: the only one there]
    config: Option<PathBuf>,
    /// Do it for every interface, also one whose configuration is gone
    #[arg(long, conflicts_with = "config")]
    all: bool,
    /// Remove only the interface, as a stop does: its networks stay unreachable, except a default route
    #[arg(long)]
    keep_guards: bool,
}

pub fn run(args: &Args) -> Outcome {
    if !args.all {
        return take_down(&devices_of(&select::config(args.config.as_deref())?)?, args.keep_guards);
    }
    let configured = select::installed().map(|(_, config)| DeviceSpec::of(&config.interface));
    let mut devices = Vec::from_iter(Record::all().into_iter().map(|it| it.device));
    devices.extend(Vec::from_iter(configured.filter(|it| !devices.contains(it))));
    // One daemon that still runs must not spare the other interfaces.
    let outcomes = Vec::from_iter(devices.chunks(1).map(|it| take_down(it, args.keep_guards)));
    outcomes.into_iter().collect()
}

/// The device that the configuration last ran, and the one that it names now.
fn devices_of(path: &Path) -> Result<Vec<DeviceSpec>, Failure> {
    let absolute = std::path::absolute(path).ok();
    let records = Record::all().into_iter().filter(|it| Some(&it.config) == absolute.as_ref());
    let mut devices = Vec::from_iter(records.map(|it| it.device));
    match Config::load(path).map(|config| DeviceSpec::of(&config.interface)) {
        Ok(device) if !devices.contains(&device) => devices.push(device),
        Err(error) if devices.is_empty() => return Err(error.into()),
        _ => {}
    }
    Ok(devices)
}

/// Changes nothing if any of the devices is in use.
fn take_down(devices: &[DeviceSpec], keep_guards: bool) -> Outcome {
    let names = BTreeSet::from_iter(devices.iter().map(|it| it.name.as_str()));
    let _locks = Vec::from_iter(names.into_iter().map(host::lock_device));
    let running = socket::interfaces();
    let find = |device: &DeviceSpec| {
        let name = &device.name;
        let advice = format!("stop its daemon first, as with `systemctl stop rctun@{name}`");
        let in_use = Failure::new(Exit::Unavailable, format!("{name} is in use; {advice}"));
        if running.contains(name) {
            return Err(in_use);
        }
        match Leftovers::find(device) {
            Err(host::Error::InUse(_)) => Err(in_use),
            found => Ok(found?),
        }
    };
    let found = devices.iter().map(find).collect::<Result<Vec<_>, _>>()?;
    for (device, leftovers) in devices.iter().zip(found) {
        let mut has_guards = false;
        if let Some(leftovers) = leftovers {
            leftovers.remove_device()?;
            match keep_guards {
                true => has_guards = leftovers.trim_for_stop()?,
                false => leftovers.remove_routes()?,
            }
        }
        if !has_guards {
            Record::remove(&device.name);
        }
    }
    Ok(())
}
