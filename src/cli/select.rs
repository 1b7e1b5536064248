//! Finds the configuration, the interface or the peer that a command means.

use std::path::{Path, PathBuf};

use super::text::join;
use super::{Exit, Failure, Outcome};
use crate::config::{self, Config};
use crate::daemon::socket;
use crate::daemon::status::{Peer, Status};

/// The valid configurations in the configuration folder, with their names.
pub fn installed() -> impl Iterator<Item = (String, Config)> {
    let load =
        |name: String| Config::load(&config::locate(&name)).ok().map(|config| (name, config));
    config::names().into_iter().filter_map(load)
}

/// The file that a `CONFIG` argument means, or without one the only configuration.
pub fn config(argument: Option<&Path>) -> Result<PathBuf, Failure> {
    match (argument, &config::names()[..]) {
        (Some(argument), _) => Ok(config::locate(argument)),
        (None, [name]) => Ok(config::locate(name)),
        (None, []) => Err(Failure::new(Exit::Usage, no_config())),
        (None, names) => Err(name_one("configurations", names)),
    }
}

/// The `IFACE` argument, or without one the only interface that runs.
pub fn interface(argument: Option<&str>) -> Result<String, Failure> {
    if let Some(name) = argument {
        return Ok(name.into());
    }
    match &socket::interfaces()[..] {
        [name] => Ok(name.clone()),
        [] => Err(Failure::new(Exit::Unavailable, none_running())),
        names => Err(name_one("interfaces", names)),
    }
}

/// The same, or if none runs, the interface of the only configuration.
pub fn interface_to_come(argument: Option<&str>) -> Result<String, Failure> {
    match argument.is_none() && socket::interfaces().is_empty() {
        true => Ok(Config::load(&config(None)?)?.interface.name),
        false => interface(argument),
    }
}

fn name_one(kind: &str, names: &[String]) -> Failure {
    Failure::new(Exit::Usage, format!("there are several {kind}; name one of {}", join(names)))
}

fn no_config() -> String {
    let folder = config::directory();
    format!("{} has no configuration, and `rctun init` writes one", folder.display())
}

/// What to say when no daemon runs.
pub fn none_running() -> String {
    format!("no daemon is running; {}", how_to_start(&config::names()))
}

fn how_to_start(configs: &[String]) -> String {
    let units = Vec::from_iter(configs.iter().map(|name| format!("rctun@{name}")));
    match units.is_empty() {
        true => no_config(),
        false => format!("start it with `systemctl start {}`", units.join(" ")),
    }
}

/// The configuration that has the name `interface`, or sets up an interface of that name.
pub fn config_name(interface: &str) -> Option<String> {
    let by_interface = installed().find(|(_, config)| config.interface.name == interface);
    let by_name = || config::names().into_iter().find(|name| name == interface);
    by_interface.map(|(name, _)| name).or_else(by_name)
}

/// What to do about an `interface` whose daemon does not run.
pub fn advice_for_absent(interface: &str) -> String {
    let running = socket::interfaces();
    let runs = |name: &str| {
        let config = Config::load(&config::locate(name));
        config.is_ok_and(|config| running.contains(&config.interface.name))
    };
    match config_name(interface).filter(|name| !runs(name)) {
        Some(name) => how_to_start(&[name]),
        None if running.is_empty() => how_to_start(&config::names()),
        None => format!("the running interfaces are: {}", join(&running)),
    }
}

/// A daemon's status, with what only a command can add to it.
pub fn fetch(interface: &str) -> Result<Status, socket::Error> {
    let mut status = socket::status(interface)?;
    let origin = status.config.as_ref();
    status.needs_reload = origin.is_some_and(|it| it.has_changed(&status.key_fingerprints));
    Ok(status)
}

/// The status of one interface or of all. If one daemon fails, the others are still queried.
pub fn gather(interface: Option<&str>) -> (Vec<Status>, Outcome) {
    let names = interface.map_or_else(socket::interfaces, |name| vec![name.to_owned()]);
    let (mut statuses, mut outcome) = (Vec::new(), Outcome::Ok(()));
    for name in names {
        match fetch(&name) {
            Ok(status) => statuses.push(status),
            Err(error) if outcome.is_ok() => outcome = Err(error.into()),
            Err(error) => log::error!("{error}"),
        }
    }
    (statuses, outcome)
}

/// The same where every daemon has to answer, and at least one has to run.
pub fn gather_all(interface: Option<&str>) -> Result<Vec<Status>, Failure> {
    let (statuses, outcome) = gather(interface);
    outcome?;
    match statuses.is_empty() {
        true => Err(Failure::new(Exit::Unavailable, none_running())),
        false => Ok(statuses),
    }
}

/// The peers that a `PEER` argument means, each with the status of its interface.
pub fn peers<'a>(statuses: &'a [Status], argument: &str) -> Vec<(&'a Status, &'a Peer)> {
    all_peers(statuses).filter(|(_, peer)| peer.is_called(argument)).collect()
}

pub fn all_peers(statuses: &[Status]) -> impl Iterator<Item = (&Status, &Peer)> {
    statuses.iter().flat_map(|status| status.peers.iter().map(move |peer| (status, peer)))
}

/// What to say of a `PEER` argument that means no peer.
pub fn no_such_peer(statuses: &[Status], argument: &str) -> String {
    if statuses.iter().any(|status| status.is_called(argument)) {
        return format!("{argument} is this node; name one of its peers");
    }
    let names = all_peers(statuses).map(|(_, peer)| &peer.name);
    let near = names.map(|name| (strsim::osa_distance(argument, name), name)).min();
    let advice = match near.filter(|&(distance, _)| distance <= 2) {
        Some((_, name)) => format!("did you mean {name:?}?"),
        None => "`rctun status --table` lists the peers".into(),
    };
    format!("no peer has the name or tunnel address {argument:?}; {advice}")
}
