//! Results: what they are, and how they get into docs/.

mod chart;
pub(crate) mod machine;
mod row;

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
pub(crate) use row::median;
pub use row::{Row, Series, Unit};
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
    format!("### {title}\n\n`scripts/bench {section} --rounds {rounds}`, {machine}.\n\n{lines}")
}

/// Puts `record` in the place of its section's earlier one. performance.json keeps every sample,
/// and the page's tables and its chart are made from that.
pub fn record(docs: &Path, record: Record) -> Result<()> {
    let samples = docs.join("performance.json");
    let mut records: Vec<Record> = match fs::read(&samples) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Vec::new(),
        json => serde_json::from_slice(&json?).context("cannot read performance.json")?,
    };
    let place = |it: &Record| SECTIONS.iter().position(|section| section.name == it.section);
    records.retain(|old| old.section != record.section && place(old).is_some());
    records.push(record);
    records.sort_by_key(place);

    let page = docs.join("performance.md");
    let text = fs::read_to_string(&page).context("cannot read performance.md")?;
    let around =
        text.split_once(BEGIN).and_then(|(head, rest)| Some((head, rest.split_once(END)?.1)));
    let (head, tail) = around.with_context(|| format!("performance.md lacks {BEGIN} or {END}"))?;
    let tables: Vec<_> = records.iter().map(table).collect();
    let results =
        format!("![Each ratio of the tables below](performance.svg)\n\n{}", tables.join("\n"));
    fs::write(page, format!("{head}{BEGIN}\n\n{results}\n{END}{tail}"))?;
    fs::write(docs.join("performance.svg"), chart::draw(&records))?;
    let lines = records.iter().map(serde_json::to_string).collect::<Result<Vec<_>, _>>()?;
    Ok(fs::write(samples, format!("[\n{}\n]\n", lines.join(",\n")))?)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn one_row(section: &str, measure: &str) -> Record {
        let series = Series { values: vec![1.0], ..Series::new("x", Unit::Gigabits) };
        let (value, against) = (series.clone(), Some(series));
        let rows = vec![Row { measure: measure.into(), value, against, target: None }];
        Record { section: section.into(), title: section.into(), machine: "here".into(), rows }
    }

    #[test]
    fn a_section_replaces_only_itself() {
        let docs = tempfile::tempdir().unwrap();
        let read = |name| fs::read_to_string(docs.path().join(name)).unwrap();
        fs::write(docs.path().join("performance.md"), format!("head\n{BEGIN}{END}\ntail\n"))
            .unwrap();
        for (section, measure) in [("tcp", "stale"), ("packets", "a < b"), ("tcp", "fresh")] {
            record(docs.path(), one_row(section, measure)).unwrap();
        }
        let page = read("performance.md");
        assert!(
            page.starts_with("head\n") && page.ends_with("\ntail\n") && !page.contains("stale")
        );
        assert!(page.find("a < b").unwrap() < page.find("fresh").unwrap());
        assert!(read("performance.svg").contains("a &lt; b"));
    }

    #[test]
    fn the_recorded_samples_can_be_read() {
        let samples = include_str!("../../../docs/performance.json");
        let records: Vec<Record> = serde_json::from_str(samples).unwrap();
        assert!(records.iter().all(|record| !table(record).contains("NaN")));
    }

    #[test]
    fn the_page_has_its_markers() {
        let page = include_str!("../../../docs/performance.md");
        assert!(page.find(BEGIN).unwrap() < page.find(END).unwrap());
    }
}
