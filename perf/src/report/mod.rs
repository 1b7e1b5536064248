//! Results: what they are, and how they get into the manual.

pub(crate) mod machine;
mod row;

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
pub use row::{Row, Series, Unit, median};
use serde::{Deserialize, Serialize};

use crate::SECTIONS;

const BEGIN: &str = "<!-- scripts/bench writes from here -->";
const END: &str = "<!-- to here -->";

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

/// Puts `record` in the place of its section's earlier one. results.json keeps every sample, and
/// the tables are made from that.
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
    let tables = Vec::from_iter(records.iter().map(table)).join("\n");
    fs::write(page, format!("{head}{BEGIN}\n\n{tables}\n{END}{tail}"))?;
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
    fn a_section_replaces_only_itself() {
        let checkout = tempfile::tempdir().unwrap();
        let at = |name| checkout.path().join(name);
        let read = |name| fs::read_to_string(at(name)).unwrap();
        ["docs", "perf"].into_iter().for_each(|folder| fs::create_dir(at(folder)).unwrap());
        fs::write(at("docs/performance.md"), format!("head\n{BEGIN}{END}\ntail\n")).unwrap();
        for (section, measure, target) in
            [("tcp", "stale", 2.0), ("packets", "other", 0.5), ("tcp", "fresh", 2.0)]
        {
            record(checkout.path(), one_row(section, measure, target)).unwrap();
        }
        let page = read("docs/performance.md");
        assert!(page.starts_with("head\n") && page.ends_with("\ntail\n"));
        assert!(page.find("other").unwrap() < page.find("fresh").unwrap());
        assert!(!page.contains("stale"));
    }

    #[test]
    fn the_published_tables_are_those_of_the_recorded_samples() {
        let records: Vec<Record> =
            serde_json::from_str(include_str!("../../results.json")).unwrap();
        let tables = include_str!("../../../docs/performance.md");
        assert!(!tables.contains("NaN") && records.iter().all(|it| tables.contains(&table(it))));
    }
}
