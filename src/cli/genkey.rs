//! `rctun genkey`.

use std::fs::OpenOptions;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use super::text::print;
use super::{Exit, Failure, Outcome};
use crate::config::Key;

/// Make a random key for the nodes of one network to share
#[derive(clap::Args)]
pub struct Args {
    /// Write it to this new file, for its owner alone, and not to standard output
    file: Option<PathBuf>,
}

pub fn run(args: &Args) -> Outcome {
    let line = new_key_line()?;
    if let Some(path) = &args.file {
        return create(path, &line, 0o600);
    }
    let output = nix::sys::stat::fstat(io::stdout()).map_or(0, |file| file.st_mode);
    if output & libc::S_IFMT == libc::S_IFREG && output & 0o077 != 0 {
        log::warn!("other users can open the file that this key goes to; chmod 600 it");
    }
    print(&line)
}

pub fn new_key_line() -> Result<String, Failure> {
    let failed = |error| Failure::new(Exit::Os, format!("cannot get random bytes: {error}"));
    Ok(Key::generate().map_err(failed)?.encode() + "\n")
}

/// Writes a file that must not exist yet, and removes it if writing fails.
pub fn create(path: &Path, text: &str, mode: u32) -> Outcome {
    let failed = |error| Failure::cannot_create(path, &error);
    let file = OpenOptions::new().write(true).create_new(true).mode(mode).open(path);
    let mut file = file.map_err(failed)?;
    file.write_all(text.as_bytes()).and_then(|()| file.sync_all()).map_err(|error| {
        // The first error is the one to report.
        let _ = std::fs::remove_file(path);
        failed(error)
    })
}
