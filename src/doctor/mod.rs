//! Checks of a host and of its configurations, each finding with its fix. Nothing is changed, and
//! no packet is sent except to resolve names.

mod daemon;
mod devices;
mod endpoints;
mod host;
mod keys;
mod lanes;
mod machine;
mod pcie;
mod report;
mod setup;
#[cfg(test)]
mod tests;

use serde::Serialize;

pub use self::machine::Machine;
pub use self::report::markdown;
use crate::config::{Config, Error, Setup, Transport};
use crate::daemon::socket;
use crate::daemon::status::{Peer, Status};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Level {
    Ok,
    /// Information that needs no action.
    Note,
    /// It works, but not as well as it could.
    Warning,
    /// It does not work.
    Problem,
}

impl Level {
    pub fn word(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Note => "note",
            Self::Warning => "warning",
            Self::Problem => "problem",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Finding {
    pub level: Level,
    /// The host, a device or an interface.
    pub subject: String,
    pub text: String,
    pub fix: Option<String>,
}

/// A configuration to examine, and its daemon if that runs.
pub struct Instance {
    pub name: String,
    pub config: Result<Config, Error>,
    pub status: Option<Status>,
    /// Why there is no status, although a daemon is there.
    pub silence: Option<socket::Error>,
    /// The names of the other configurations that listen on one of its ports, and that port.
    pub clashes: Vec<(String, u16)>,
}

/// The most peers listed per check, so that one mistake in a long list does not fill the screen.
const PEERS_SHOWN: usize = 5;

/// The first few names of `peers`, and how many more there are. None if there is none.
fn some_names<'a>(mut peers: impl Iterator<Item = &'a Peer>) -> Option<String> {
    let names = Vec::from_iter(peers.by_ref().take(PEERS_SHOWN).map(|it| it.name.as_str()));
    match peers.count() {
        _ if names.is_empty() => None,
        0 => Some(names.join(", ")),
        more => Some(format!("{} and {more} more", names.join(", "))),
    }
}

pub fn examine(machine: &Machine, instances: &[Instance]) -> Vec<Finding> {
    let mut report = Report { findings: Vec::new(), subject: "host".to_owned() };
    let configs = || instances.iter().filter_map(|instance| instance.config.as_ref().ok());
    let any_uses = |transport| configs().any(|config| config.uses(&[transport]));
    let without_rdma = if configs().next().is_none() || any_uses(Transport::Rdma) {
        Level::Problem
    } else if any_uses(Transport::Auto) {
        Level::Warning
    } else {
        Level::Note
    };
    let any_setup = |setup| configs().any(|config| config.uses_setup(setup));
    let needs_rdma_cm = any_setup(Setup::RdmaCm) || !any_setup(Setup::Tcp);
    // A running daemon warns by itself if it can reach ibacm, which under the unit it cannot.
    let any_runs = instances.iter().any(|instance| instance.status.is_some());
    let interfaces = Vec::from_iter(configs().map(|config| config.interface.name.as_str()));
    host::examine(&mut report, machine, &interfaces, needs_rdma_cm && !any_runs);
    let zones = configs().flat_map(|config| {
        let endpoints = config.peers.iter().flat_map(|peer| &peer.endpoints).map(|it| &it.host);
        endpoints.chain(&config.interface.listen).filter_map(|host| host.zone())
    });
    let needs =
        devices::Needs { severity: without_rdma, rdma_cm: needs_rdma_cm, zones: zones.collect() };
    devices::examine(&mut report, machine, &needs);
    for instance in instances {
        report.subject.clone_from(&instance.name);
        setup::examine(&mut report, machine, instance);
        daemon::examine(&mut report, instance);
    }
    report.findings
}

struct Report {
    findings: Vec<Finding>,
    /// What the next findings are about.
    subject: String,
}

impl Report {
    fn say(&mut self, level: Level, text: impl Into<String>) {
        let subject = self.subject.clone();
        self.findings.push(Finding { level, subject, text: text.into(), fix: None });
    }

    fn flag(&mut self, level: Level, text: impl Into<String>, fix: impl Into<String>) {
        let subject = self.subject.clone();
        self.findings.push(Finding { level, subject, text: text.into(), fix: Some(fix.into()) });
    }

    /// Adds one of the project's errors, which read "what is wrong; what to do".
    fn error(&mut self, level: Level, error: impl ToString) {
        let error = error.to_string();
        match error.split_once("; ") {
            Some((text, fix)) => self.flag(level, text, fix),
            None => self.say(level, error),
        }
    }
}
