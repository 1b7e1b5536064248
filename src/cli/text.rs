//! Human-readable output: styles, units, and escaping of untrusted text.

use std::fmt::Display;
use std::io::{ErrorKind, Write};

use anstyle::{AnsiColor, Style};

use super::{Exit, Failure, Outcome};

pub const BOLD: Style = Style::new().bold();
pub const DIM: Style = Style::new().dimmed();
pub const GOOD: Style = AnsiColor::Green.on_default().bold();
pub const WARN: Style = AnsiColor::Yellow.on_default().bold();
pub const BAD: Style = AnsiColor::Red.on_default().bold();

/// Writes to standard output, with its styles only if that is a terminal. A closed pipe, as with `|
/// head`, is not an error.
pub fn print(text: &str) -> Outcome {
    let mut out = anstream::stdout().lock();
    match out.write_all(text.as_bytes()).and_then(|()| out.flush()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(Failure::new(Exit::Io, format!("cannot write the output: {error}")))
        }
        _ => Ok(()),
    }
}

pub fn json(value: &impl serde::Serialize) -> Result<String, Failure> {
    let text = serde_json::to_string_pretty(value);
    Ok(text.map_err(|error| Failure::new(Exit::Software, error))? + "\n")
}

/// Escapes whatever could move the cursor, start a line or reverse the text.
pub fn plain(text: &str) -> String {
    let mut out = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            out.extend(c.escape_default());
        } else {
            out.push(c);
        }
    }
    out
}

pub fn join<T: Display>(items: impl IntoIterator<Item = T>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

/// Rows under a bold heading. The first `left` columns are aligned left, and the others right.
pub fn table<const N: usize>(
    heading: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
    left: usize,
) -> String {
    let lines = Vec::from_iter(std::iter::once(heading.map(String::from)).chain(rows));
    let widths: [_; N] = std::array::from_fn(|at| {
        lines.iter().map(|line| line[at].chars().count()).max().unwrap_or(0)
    });
    let line = |(number, cells): (usize, &[String; N])| {
        let padded = cells.iter().zip(widths).enumerate().map(|(at, (cell, width))| {
            if at < left { format!("{cell:<width$}") } else { format!("{cell:>width$}") }
        });
        let style = if number == 0 { BOLD } else { Style::new() };
        format!("{style}{}{style:#}\n", Vec::from_iter(padded).join("  ").trim_end())
    };
    lines.iter().enumerate().map(line).collect()
}

/// "1 peer", "2 peers".
pub fn count<T: Display>(number: T, noun: &str) -> String {
    let number = number.to_string();
    format!("{number} {noun}{}", if number == "1" { "" } else { "s" })
}

/// `value` to three figures, with the prefix that it then needs.
fn scaled(mut value: f64, step: f64, prefixes: [&str; 6], unit: &str) -> String {
    let mut index = 0;
    while value >= 999.5 && index + 1 < prefixes.len() {
        value /= step;
        index += 1;
    }
    let decimals =
        if index == 0 { 0 } else { usize::from(value < 99.95) + usize::from(value < 9.995) };
    format!("{value:.decimals$} {}{unit}", prefixes[index])
}

pub fn bytes(count: u64) -> String {
    scaled(count as f64, 1024.0, ["", "Ki", "Mi", "Gi", "Ti", "Pi"], "B")
}

/// A rate in powers of 1,000.
pub fn rate(per_second: f64, unit: &str) -> String {
    scaled(per_second, 1000.0, ["", "k", "M", "G", "T", "P"], unit)
}

/// A short time, to three figures.
pub fn delay(seconds: f64) -> String {
    scaled(seconds * 1e6, 1000.0, ["µ", "m", "", "k", "M", "G"], "s")
}

/// The two largest units of a time.
pub fn duration(seconds: f64) -> String {
    let total = std::time::Duration::try_from_secs_f64(seconds).unwrap_or_default().as_secs();
    match (total / 86_400, total / 3600 % 24, total / 60 % 60, total % 60) {
        (0, 0, 0, s) => format!("{s} s"),
        (0, 0, m, s) => format!("{m} min {s} s"),
        (0, h, m, _) => format!("{h} h {m} min"),
        (d, h, ..) => format!("{d} d {h} h"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn units_turn_over_at_their_edges() {
        let sizes = [0, 999, 1024, 10 << 20, 1023 << 20, u64::MAX].map(bytes);
        assert_eq!(sizes, ["0 B", "999 B", "1.00 KiB", "10.0 MiB", "1.00 GiB", "16384 PiB"]);
        assert_eq!([0.0, 25e-5, 0.0012, 3.0].map(delay), ["0 µs", "250 µs", "1.20 ms", "3.00 s"]);
        let times = [-1.0, 59.9, 60.0, 3660.0, 90_000.0].map(duration);
        assert_eq!(times, ["0 s", "59 s", "1 min 0 s", "1 h 1 min", "1 d 1 h"]);
    }
}
