//! The file of the members that a node remembers, so that it finds its cluster without a live seed.

use std::path::PathBuf;
use std::{env, fs, io};

use serde::{Deserialize, Serialize};

use crate::cluster::{Contact, MAX_CONTACTS};
use crate::config::{read_text, replace_file};

const FORMAT: u32 = 1;
/// Room for the most contacts, each with the most sockets.
const MAX_BYTES: usize = 64 << 10;

#[derive(Serialize, Deserialize)]
struct File {
    format: u32,
    /// The digest of the `join` list under which the members were met.
    join_digest: u32,
    members: Vec<Contact>,
}

/// A file that is missing, damaged or from another `join` list gives no contacts.
pub fn read(interface: &str, join_digest: u32) -> Vec<Contact> {
    let text = read_text(&path(interface), MAX_BYTES, "").ok().and_then(|(text, _)| text);
    parse(&text.unwrap_or_default(), join_digest)
}

/// The contacts in the text of a file.
pub fn parse(text: &str, join_digest: u32) -> Vec<Contact> {
    let file = serde_json::from_str::<File>(text).ok();
    let file = file.filter(|it| it.format == FORMAT && it.join_digest == join_digest);
    file.into_iter().flat_map(|it| it.members).take(MAX_CONTACTS).collect()
}

pub fn write(interface: &str, join_digest: u32, contacts: &[Contact]) -> io::Result<()> {
    let file = File { format: FORMAT, join_digest, members: contacts.into() };
    fs::create_dir_all(directory())?;
    replace_file(&path(interface), &serde_json::to_vec(&file)?, 0o644, None)
}

/// systemd gives a list if a unit has several such folders.
fn directory() -> PathBuf {
    let list = env::var_os("STATE_DIRECTORY").unwrap_or_default();
    let first = env::split_paths(&list).find(|path| !path.as_os_str().is_empty());
    first.unwrap_or_else(|| "/var/lib/rctun".into())
}

fn path(interface: &str) -> PathBuf {
    directory().join(format!("{interface}.members"))
}

/// Keeps the file up to date.
pub(super) struct Writer {
    /// The join digest and the contacts that were last read, or given to [`write`].
    last: (u32, Vec<Contact>),
    has_failed: bool,
}

impl Writer {
    pub fn new(join_digest: u32, contacts: Vec<Contact>) -> Self {
        Self { last: (join_digest, contacts), has_failed: false }
    }

    /// Writes the file if its content has changed. A failure is tried again at the next change.
    pub fn update(&mut self, interface: &str, join_digest: u32, contacts: Vec<Contact>) {
        if self.last.0 == join_digest && self.last.1 == contacts {
            return;
        }
        let outcome = write(interface, join_digest, &contacts);
        if let Err(error) = &outcome
            && !self.has_failed
        {
            log::warn!(
                "cannot write {}: {error}; after a restart this node may need a live entry of \
                 cluster.join; make that folder writable, or set STATE_DIRECTORY",
                path(interface).display()
            );
        }
        self.has_failed = outcome.is_err();
        self.last = (join_digest, contacts);
    }
}
