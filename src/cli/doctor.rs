//! `rctun doctor`.

use std::fmt::Write;
use std::path::{Path, PathBuf};

use super::text::{BAD, BOLD, DIM, GOOD, WARN, count, json, plain, print};
use super::{Exit, Failure, Outcome};
use crate::config::{self, Config};
use crate::daemon::socket;
use crate::doctor::{Finding, Instance, Level, Machine, examine, markdown};

/// Check this host and its configurations, and give the fix for each finding
///
/// It looks at devices, ports, PCIe links, addresses, MTUs, locked memory, offloads, NUMA
/// placement, routes and keys, and changes nothing. It exits with 69 if it finds a problem;
/// warnings alone give 0, and so does --report.
#[derive(clap::Args)]
pub struct Args {
    /// A path, or NAME for /etc/rctun/NAME.toml [default: all in /etc/rctun]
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
    let paths = match &args.config {
        Some(argument) => vec![config::locate(argument)],
        None => config::names().iter().map(config::locate).collect(),
    };
    let instances: Vec<_> = paths.iter().map(|path| instance(path)).collect();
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

fn instance(path: &Path) -> Instance {
    let config = Config::load(path);
    let (status, silence) = match config.as_ref().map(|it| super::status::fetch(&it.interface.name))
    {
        Ok(Ok(status)) => (Some(status), None),
        Err(_) | Ok(Err(socket::Error::NotRunning(_))) => (None, None),
        Ok(Err(error)) => (None, Some(error)),
    };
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
