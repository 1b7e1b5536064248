//! Runs sections of the benchmark, and prints or records what they measure.

use std::path::Path;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Result, ensure};
use clap::Parser;
use clap::builder::{PossibleValue, PossibleValuesParser};
use rctun_bench::{Overrides, SECTIONS, Section, report};

/// Measures rctun against its limits and its rivals.
///
/// With no argument it runs every section, and rewrites the results in perf/ and docs/. It
/// fails if something could not be measured, but not for a missed target.
#[derive(Parser)]
#[command(name = "scripts/bench", bin_name = "scripts/bench")]
struct Options {
    /// The sections to run
    #[arg(value_parser = PossibleValuesParser::new(choices()))]
    sections: Vec<String>,
    #[command(flatten)]
    overrides: Overrides,
    /// Record the results of these sections, and keep those of the others
    #[arg(long)]
    write: bool,
}

fn choices() -> Vec<PossibleValue> {
    let groups = [("native", "Every section without guests"), ("lab", "Every section with guests")];
    let sections = SECTIONS.iter().map(|section| (section.name, section.title));
    groups
        .into_iter()
        .chain(sections)
        .map(|(name, help)| PossibleValue::new(name).help(help))
        .collect()
}

fn main() -> ExitCode {
    rctun_lab::exit_code(run(&Options::parse()))
}

fn run(options: &Options) -> Result<()> {
    let whole = options.sections.is_empty();
    let write = options.write || whole && options.overrides == Overrides::default();
    ensure!(!(write && cfg!(debug_assertions)), "only a release build's figures may be recorded");
    let is_chosen = |section: &&Section| {
        whole || options.sections.iter().any(|name| name == section.name || name == section.group())
    };

    let mut failed = Vec::new();
    for section in SECTIONS.iter().filter(is_chosen) {
        let start = Instant::now();
        match section.measure(&options.overrides) {
            Ok(record) => {
                println!("{}", report::table(&record));
                if write {
                    report::record(&Path::new(env!("CARGO_MANIFEST_DIR")).join(".."), record)?;
                }
            }
            Err(error) => {
                eprintln!("{} failed: {error:#}", section.name);
                failed.push(section.name);
            }
        }
        eprintln!("{} took {:.0?}\n", section.name, start.elapsed());
    }
    ensure!(failed.is_empty(), "could not measure {}", failed.join(", "));
    Ok(())
}
