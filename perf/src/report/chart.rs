//! The ratios that have a target, without those under BBR, as bars on a logarithmic scale, in SVG.

use super::row::{Outcome, Target, significant};
use super::{Record, Row, label};

const WIDTH: f64 = 1000.0;
const LINE: f64 = 16.0;
/// Where a ratio of 1 lies, and how far from it one of 2.
const CENTRE: f64 = 740.0;
const OCTAVE: f64 = 50.0;
/// The scale runs from a sixteenth to 16.
const OCTAVES: f64 = 4.0;

const LEGEND: &str =
    "Bar: median ratio. Line: lowest to highest round. Diamond: target. Blue: met. Orange: missed.";

pub(super) fn draw(records: &[Record]) -> String {
    let (mut body, mut y) = (String::new(), 2.5 * LINE);
    let mut fabric = "";
    for record in records {
        for row in
            record.rows.iter().filter(|row| row.target.is_some() && !row.measure.ends_with("BBR"))
        {
            let is_new = row.against.is_some()
                && std::mem::replace(&mut fabric, label(&record.title)) != label(&record.title);
            if is_new {
                y += 1.2 * LINE;
                body += &text(10.0, y, r#"font-weight="bold""#, fabric);
            }
            if let Some(bar) = bar(row, y + LINE) {
                body += &bar;
                y += LINE;
            }
        }
    }
    let (top, height) = (2.8 * LINE, y + LINE);

    let mut grid = text(10.0, LINE, "", LEGEND);
    for ratio in [0.125, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0] {
        let x = place(ratio);
        grid += &text(x, 2.2 * LINE, r#"text-anchor="middle""#, &format!("{ratio}×"));
        grid += &format!("<path d=\"M{x} {top}V{height}\" stroke=\"#ddd\"/>\n");
    }
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" viewBox=\"0 0 {WIDTH} {height}\" \
         font-family=\"sans-serif\" font-size=\"12\">\n\
         <rect width=\"100%\" height=\"100%\" fill=\"white\"/>\n{grid}{body}</svg>\n"
    )
}

/// `None` for a row that is no ratio.
fn bar(row: &Row, y: f64) -> Option<String> {
    let (against, spread) = (row.against.as_ref()?, row.spread());
    let direction = if row.value.unit.more_is_better() { "" } else { " (less is better)" };
    let label = format!("{}: {} / {}{direction}", row.measure, row.value.label, against.label);
    let colour = if row.outcome() == Outcome::Met { "#4c92c3" } else { "#f0913a" };
    let [lowest, median, highest] = [spread.lowest, spread.median, spread.highest].map(place);
    let mut svg = text(20.0, y, "", &label)
        + &format!(
            "<path d=\"M{CENTRE} {y}H{median}\" stroke=\"{colour}\" stroke-width=\"13\"/>\n"
        )
        + &format!("<path d=\"M{lowest} {y}H{highest}\" stroke=\"black\"/>\n")
        + &text(WIDTH - 10.0, y, r#"text-anchor="end""#, &significant(spread.median));
    if let Some(Target::AtLeast(bound) | Target::AtMost(bound)) = row.target {
        svg += &format!("<path d=\"M{} {y}m-4 0l4 -6l4 6l-4 6z\"/>\n", place(bound));
    }
    Some(svg)
}

fn place(ratio: f64) -> f64 {
    (CENTRE + ratio.log2().clamp(-OCTAVES, OCTAVES) * OCTAVE).round()
}

/// Text whose middle is at height `y`.
fn text(x: f64, y: f64, attributes: &str, words: &str) -> String {
    let words = words.replace('&', "&amp;").replace('<', "&lt;");
    format!("<text x=\"{x}\" y=\"{y}\" dy=\"4\" {attributes}>{words}</text>\n")
}
