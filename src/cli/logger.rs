//! Log lines on standard error: prefixed by a syslog priority for the journal, or else by the
//! level's name.

use std::io;

use log::{Level, LevelFilter, Log, Metadata, Record};

use super::text::{BAD, DIM, WARN, plain};
use crate::host::stderr;

struct Logger {
    journal: bool,
}

pub fn install(level: LevelFilter) {
    if log::set_boxed_logger(Box::new(Logger { journal: is_journal() })).is_ok() {
        log::set_max_level(level);
    }
}

/// `JOURNAL_STREAM` is inherited, so check that it describes this process's standard error.
fn is_journal() -> bool {
    let Ok(ours) = nix::sys::stat::fstat(io::stderr()) else { return false };
    std::env::var("JOURNAL_STREAM") == Ok(format!("{}:{}", ours.st_dev, ours.st_ino))
}

impl Logger {
    fn line(&self, level: Level, message: &str) -> String {
        let message = plain(message);
        let (priority, style, word) = match level {
            Level::Error => (3, BAD, "error"),
            Level::Warn => (4, WARN, "warning"),
            Level::Info => (6, DIM, "info"),
            Level::Debug => (7, DIM, "debug"),
            Level::Trace => (7, DIM, "trace"),
        };
        if self.journal {
            format!("<{priority}>{message}\n")
        } else {
            format!("{style}{word}:{style:#} {message}\n")
        }
    }
}

impl Log for Logger {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.target().starts_with("rctun") || log::max_level() == LevelFilter::Trace
    }

    fn log(&self, record: &Record<'_>) {
        if self.enabled(record.metadata()) {
            stderr::write(self.line(record.level(), &record.args().to_string()));
        }
    }

    fn flush(&self) {
        stderr::flush();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_cannot_forge_a_second_line() {
        let line = Logger { journal: true }.line(Level::Warn, "peer a\n<0>b\x1b[2J\u{202e} é");
        assert_eq!(line, "<4>peer a\\n<0>b\\u{1b}[2J\\u{202e} é\n");
    }
}
