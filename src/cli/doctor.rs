//! `rctun doctor`.

use std::fmt::Write;
use std::path::{Path, PathBuf};

use super::text::{BAD, BOLD, DIM, GOOD, WARN, count, json, plain, print};
use super::{Exit, Failure, Outcome, select};
use crate::config::{self, Config};
use crate::daemon::socket;
use crate::daemon::status::Status;
use crate::doctor::{Finding, Instance, Level, Machine, examine, markdown};

/// Check this host and its configurations, and give the fix for each finding
///
/// It looks at devices, ports, PCIe links, addresses, MTUs, locked memory, offloads, NUMA
/// placement, routes, keys and the daemon's peers, and changes nothing. It exits with 69 if it
/// finds a problem; warnings alone give 0, and so does --report.
#[derive(clap::Args)]
pub struct Args {
    /// A path, or NAME for /etc/rctun/NAME.toml [default: all there, and those of running daemons]
    config: Option<PathBuf>,
    /// Print a JSON list of the findings
    #[arg(long)]
    json: bool,
    /// Print what a bug report needs, as Markdown with no key in it
    #[arg(long, conflicts_with = "json")]
    report: bool,
}

pub fn machine() -> Result<Machine, Failure> {
    let failed =
        |error| Failure::new(Exit::Os, format!("cannot list the host's addresses: {error}"));
    Machine::this().map_err(failed)
}

pub fn run(args: &Args) -> Outcome {
    let instances = match &args.config {
        Some(argument) => vec![instance(&config::locate(argument))],
        None => all_instances(),
    };
    let machine = machine()?;
    let findings = examine(&machine, &instances);
    if args.report {
        return print(&markdown(&machine, &instances, &findings, plain));
    }
    let at = |level| findings.iter().filter(|finding| finding.level == level).count();
    let (problems, warnings) = (at(Level::Problem), at(Level::Warning));
    let summary = format!("{}, {}", count(problems, "problem"), count(warnings, "warning"));
    print(&match args.json {
        true => json(&findings)?,
        false if problems == 0 => format!("{}{summary}\n", render(&findings)),
        false => render(&findings),
    })?;
    if problems == 0 { Ok(()) } else { Err(Failure::new(Exit::Unavailable, summary)) }
}

/// The installed configurations, and the daemons that run any other.
fn all_instances() -> Vec<Instance> {
    let mut all = Vec::from_iter(config::names().iter().map(|it| instance(&config::locate(it))));
    let is_for = |it: &Instance, interface: &str| match &it.config {
        Ok(config) => config.interface.name == interface,
        Err(_) => false,
    };
    for interface in socket::interfaces() {
        if all.iter().any(|it| is_for(it, &interface)) {
            continue;
        }
        let answer = select::fetch(&interface);
        let origin = answer.as_ref().ok().and_then(|status| status.config.as_ref());
        let path = origin.map_or_else(|| config::locate(&interface), |it| it.path.clone());
        let (status, silence) = split(answer);
        let found = Instance { status, silence, ..instance(&path) };
        // An installed file that cannot be loaded is the same instance.
        all.retain(|it| it.config.is_ok() || it.name != found.name);
        all.push(found);
    }
    all
}

/// The status, or why a daemon that is there gives none.
fn split(answer: Result<Status, socket::Error>) -> (Option<Status>, Option<socket::Error>) {
    match answer {
        Ok(status) => (Some(status), None),
        Err(socket::Error::NotRunning(_)) => (None, None),
        Err(error) => (None, Some(error)),
    }
}

fn instance(path: &Path) -> Instance {
    let config = Config::load(path);
    let (status, silence) =
        config.as_ref().map_or((None, None), |it| split(select::fetch(&it.interface.name)));
    let clashes = config.as_ref().map(super::check::port_clashes).unwrap_or_default();
    let name = path.file_stem().unwrap_or_default().to_string_lossy().into();
    Instance { name, config, status, silence, clashes }
}

fn render(findings: &[Finding]) -> String {
    let mut out = String::new();
    for group in findings.chunk_by(|a, b| a.subject == b.subject) {
        let _ = writeln!(out, "{BOLD}{}{BOLD:#}", plain(&group[0].subject));
        for finding in group {
            let word = finding.level.word();
            let style = match finding.level {
                Level::Ok => GOOD,
                Level::Note => DIM,
                Level::Warning => WARN,
                Level::Problem => BAD,
            };
            let _ = writeln!(out, "  {style}{word:8}{style:#} {}", plain(&finding.text));
            if let Some(fix) = &finding.fix {
                let _ = writeln!(out, "  {:8} {BOLD}fix:{BOLD:#} {}", "", plain(fix));
            }
        }
        out.push('\n');
    }
    out
}
