//! Checks of a host and of its configurations, each finding with its fix. Nothing is changed, and
//! no packet is sent except to resolve names.

mod devices;
mod lanes;
mod machine;
mod pcie;
mod setup;
#[cfg(test)]
mod tests;

use serde::Serialize;

pub use self::machine::Machine;
use crate::config::{Config, Error, Transport};
use crate::daemon::sizing::uses;
use crate::daemon::status::Status;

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
}

pub fn examine(machine: &Machine, instances: &[Instance]) -> Vec<Finding> {
    let mut report = Report { findings: Vec::new(), subject: "host".to_owned() };
    let configs = || instances.iter().filter_map(|instance| instance.config.as_ref().ok());
    let any_uses = |transport| configs().any(|config| uses(config, &[transport]));
    let without_rdma = if configs().next().is_none() || any_uses(Transport::Rdma) {
        Level::Problem
    } else if any_uses(Transport::Auto) {
        Level::Warning
    } else {
        Level::Note
    };
    setup::tun(&mut report, machine);
    devices::examine(&mut report, machine, without_rdma);
    for instance in instances {
        report.subject.clone_from(&instance.name);
        setup::examine(&mut report, machine, instance);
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
