//! Results: what they are, and how they get into the published pages.

mod chart;
pub(crate) mod machine;
mod row;

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use row::Outcome;
pub(crate) use row::median;
pub use row::{Row, Series, Unit};
use serde::{Deserialize, Serialize};

use crate::SECTIONS;

const BEGIN: &str = "<!-- scripts/bench writes from here -->";
const END: &str = "<!-- to here -->";
const RESULTS_HEAD: &str = "# Results\n\n`scripts/bench` writes this page. [The method](README.md) says how to read it. \
                            No figure is from an RDMA card.\n\n";

/// The results of one section.
#[derive(Debug, Serialize, Deserialize)]
pub struct Record {
    pub section: String,
    pub title: String,
    pub machine: String,
    pub rows: Vec<Row>,
}

/// A section as Markdown, aligned so that it reads in a terminal too.
pub fn table(record: &Record) -> String {
    let heading = ["Measure", "Of", "Against", "Ratio", "Outcome"].map(String::from);
    let mut lines: Vec<_> =
        [heading].into_iter().chain(record.rows.iter().map(Row::cells)).collect();
    let widths: [_; 5] = std::array::from_fn(|column| {
        lines.iter().map(|cells| cells[column].chars().count()).max().unwrap_or(0)
    });
    lines.insert(1, widths.map(|width| "-".repeat(width)));
    let lines = lines.iter().map(|cells| {
        let padded: Vec<_> =
            cells.iter().zip(widths).map(|(it, width)| format!("{it:width$}")).collect();
        format!("| {} |\n", padded.join(" | "))
    });
    let Record { section, title, machine, rows } = record;
    let rounds = rows.first().map_or(0, |row| row.value.values.len());
    let lines: String = lines.collect();
    format!("## {title}\n\n`scripts/bench {section} --rounds {rounds}`, {machine}.\n\n{lines}")
}

/// The rows that missed their target, in one table.
fn misses(records: &[Record]) -> String {
    let lines = records.iter().flat_map(|record| {
        let missed = record.rows.iter().filter(|row| row.outcome() == Outcome::Missed);
        missed.map(move |row| {
            let [measure, value, against, ratio, outcome] = row.cells();
            let figure =
                if ratio.is_empty() { value } else { format!("{ratio} of {}", label(&against)) };
            format!(
                "| {} | {measure} | {figure} | {} |\n",
                record.title,
                outcome.replace("**missed**: ", "")
            )
        })
    });
    format!(
        "| Where | Measure | Result | Target |\n|---|---|---|---|\n{}",
        String::from_iter(lines)
    )
}

/// What precedes the colon.
fn label(text: &str) -> &str {
    text.split_once(':').map_or(text, |(label, _)| label)
}

/// Puts `record` in the place of its section's earlier one. results.json keeps every sample, and
/// the tables and the chart are made from that.
pub fn record(checkout: &Path, record: Record) -> Result<()> {
    let samples = checkout.join("perf/results.json");
    let mut records: Vec<Record> = match fs::read(&samples) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Vec::new(),
        json => serde_json::from_slice(&json?).context("cannot read results.json")?,
    };
    let place = |it: &Record| SECTIONS.iter().position(|section| section.name == it.section);
    records.retain(|old| old.section != record.section && place(old).is_some());
    records.push(record);
    records.sort_by_key(place);

    let page = checkout.join("docs/performance.md");
    let text = fs::read_to_string(&page).context("cannot read performance.md")?;
    let around =
        text.split_once(BEGIN).and_then(|(head, rest)| Some((head, rest.split_once(END)?.1)));
    let (head, tail) = around.with_context(|| format!("performance.md lacks {BEGIN} or {END}"))?;
    fs::write(page, format!("{head}{BEGIN}\n\n{}\n{END}{tail}", misses(&records)))?;
    fs::write(checkout.join("docs/performance.svg"), chart::draw(&records))?;
    let tables = Vec::from_iter(records.iter().map(table)).join("\n");
    fs::write(checkout.join("perf/results.md"), format!("{RESULTS_HEAD}{tables}"))?;
    let lines = records.iter().map(serde_json::to_string).collect::<Result<Vec<_>, _>>()?;
    Ok(fs::write(samples, format!("[\n{}\n]\n", lines.join(",\n")))?)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A row with a ratio of 1.
    fn one_row(section: &str, measure: &str, target: f64) -> Record {
        let series = Series { values: vec![1.0], ..Series::new("x", Unit::Gigabits) };
        let mut row = Row {
            measure: measure.into(),
            value: series.clone(),
            against: Some(series),
            target: None,
        };
        row.at_least(target);
        Record {
            section: section.into(),
            title: section.into(),
            machine: "here".into(),
            rows: vec![row],
        }
    }

    #[test]
    fn a_section_replaces_only_itself_and_the_summary_has_only_the_misses() {
        let checkout = tempfile::tempdir().unwrap();
        let at = |name| checkout.path().join(name);
        let read = |name| fs::read_to_string(at(name)).unwrap();
        ["docs", "perf"].into_iter().for_each(|folder| fs::create_dir(at(folder)).unwrap());
        fs::write(at("docs/performance.md"), format!("head\n{BEGIN}{END}\ntail\n")).unwrap();
        for (section, measure, target) in
            [("tcp", "stale", 2.0), ("packets", "a < b", 0.5), ("tcp", "fresh", 2.0)]
        {
            record(checkout.path(), one_row(section, measure, target)).unwrap();
        }
        let (page, tables) = (read("docs/performance.md"), read("perf/results.md"));
        assert!(page.starts_with("head\n") && page.ends_with("\ntail\n"));
        assert_eq!(["stale", "a < b", "fresh"].map(|row| page.contains(row)), [false, false, true]);
        assert!(
            tables.find("a < b").unwrap() < tables.find("fresh").unwrap()
                && !tables.contains("stale")
        );
        assert!(read("docs/performance.svg").contains("a &lt; b"));
    }

    #[test]
    fn the_published_pages_are_those_of_the_recorded_samples() {
        let records: Vec<Record> =
            serde_json::from_str(include_str!("../../results.json")).unwrap();
        let tables = include_str!("../../results.md");
        assert!(!tables.contains("NaN") && records.iter().all(|it| tables.contains(&table(it))));
        assert!(include_str!("../../../docs/performance.md").contains(&misses(&records)));
    }
}
