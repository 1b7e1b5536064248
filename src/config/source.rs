//! Where a daemon gets its configuration and keys, which its own user may be unable to read.
//!
//! Under the shipped unit root reads them. At the start it leaves them in a hand-over file that
//! only the service's user can open, and on a reload it sends them over the control socket.

use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::files::read_text;
use super::{Config, Error, Files, Fingerprint, Key, read_keys, replace_file};

/// A configuration with its keys, which are empty without `key-file`.
#[derive(Clone, Debug)]
pub struct Loaded {
    pub config: Config,
    pub keys: Vec<Key>,
}

/// Metadata that shows whether a file has changed, and needs no read permission.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Stamp {
    device: u64,
    inode: u64,
    changed: (i64, i64),
}

impl Stamp {
    fn of(path: &Path) -> Option<Self> {
        let file = fs::metadata(path).ok()?;
        let changed = (file.ctime(), file.ctime_nsec());
        Some(Self { device: file.dev(), inode: file.ino(), changed })
    }
}

/// All that was read from disk for one configuration. The files are sent as text, so that a daemon
/// older than the sending command validates them by its own rules.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Snapshot {
    pub files: Files,
    keys: Vec<Key>,
    key_stamp: Option<Stamp>,
}

impl Snapshot {
    /// The maximum size of a snapshot as JSON.
    pub const MAX_JSON_BYTES: usize = 16 << 20;

    /// Reads and checks the configuration at `path`, and its key file.
    pub fn read(path: &Path) -> Result<Self, Error> {
        Self::read_after(path, None)
    }

    /// Reuses the keys of `previous` if the key file is unreadable but unchanged.
    fn read_after(path: &Path, previous: Option<&Self>) -> Result<Self, Error> {
        let files = Files::read(path)?;
        let Some(key_file) = files.parse()?.interface.key_file else {
            return Ok(Self { files, keys: Vec::new(), key_stamp: None });
        };
        let key_stamp = Stamp::of(&key_file);
        let unchanged = previous.filter(|old| key_stamp.is_some() && old.key_stamp == key_stamp);
        let keys = match (read_keys(&key_file), unchanged) {
            (Err(error), Some(old)) if error.is_denied() => old.keys.clone(),
            (keys, _) => keys?,
        };
        Ok(Self { files, keys, key_stamp })
    }

    pub fn load(&self) -> Result<Loaded, Error> {
        let config = self.files.parse()?;
        if config.interface.key_file.is_some() == self.keys.is_empty() {
            let problem = "was sent with keys that are not its own";
            return Err(Error::in_file(self.files.path(), problem));
        }
        Ok(Loaded { config, keys: self.keys.clone() })
    }
}

/// The content of a hand-over file. An error is stored too, so that the main process fails with it:
/// only that process's exit status can keep systemd from restarting the service.
#[derive(Debug, Serialize, Deserialize)]
pub struct Handover(pub Result<Snapshot, Error>);

impl Handover {
    /// The hand-over file of this process, which the unit names.
    pub fn path() -> Option<PathBuf> {
        std::env::var_os("RCTUN_HANDOVER").filter(|path| !path.is_empty()).map(PathBuf::from)
    }

    /// The interface that the daemon started with, which no reload changes.
    pub fn interface(&self) -> Option<String> {
        Some(self.0.as_ref().ok()?.files.parse().ok()?.interface.name)
    }

    pub fn read(path: &Path) -> Result<Self, Error> {
        let if_missing = "the unit's ExecStartPre=+rctun hand-over writes it";
        let (text, _) = read_text(path, Snapshot::MAX_JSON_BYTES, if_missing)?;
        text.and_then(|text| serde_json::from_str(&text).ok())
            .ok_or_else(|| Error::in_file(path, "not a hand-over file; restart the service"))
    }

    /// Writes the file, and gives it the same owner as its folder.
    pub fn write(&self, path: &Path) -> io::Result<()> {
        let owner = fs::metadata(path.parent().unwrap_or(path))?.uid();
        replace_file(path, &serde_json::to_vec(self)?, 0o600, Some(owner))
    }
}

/// What lets a command find out whether a daemon's files have changed since it loaded them. The
/// daemon's own user may be unable to read them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Origin {
    pub path: PathBuf,
    digest: String,
    key_file: Option<(PathBuf, Stamp)>,
}

impl Origin {
    /// `loaded` are the daemon's keys. A file that this user cannot see counts as unchanged. A key
    /// file that this user can see but not read counts as changed once it has been touched.
    pub fn has_changed(&self, loaded: &[Fingerprint]) -> bool {
        let is_replaced = |(path, old): &(PathBuf, Stamp)| {
            Stamp::of(path).is_some_and(|new| new != *old)
                && !read_keys(path).is_ok_and(|keys| Fingerprint::of_each(&keys) == loaded)
        };
        Files::read(&self.path).is_ok_and(|files| files.digest() != self.digest)
            || self.key_file.as_ref().is_some_and(is_replaced)
    }
}

/// The snapshot that a daemon last loaded. A reload reuses its path, and possibly its keys.
#[derive(Debug)]
pub struct Source {
    latest: Snapshot,
}

impl Source {
    /// The configuration and keys to start with, for the main file at `path`.
    pub fn open(path: &Path) -> Result<(Self, Loaded), Error> {
        let latest = match Handover::path() {
            Some(handover) => Handover::read(&handover)?.0?,
            None => Snapshot::read(path)?,
        };
        latest.load().map(|loaded| (Self { latest }, loaded))
    }

    /// The absolute path of the main file.
    pub fn path(&self) -> PathBuf {
        let path = self.latest.files.path();
        std::path::absolute(path).unwrap_or_else(|_| path.into())
    }

    /// `config` is what was loaded from it.
    pub fn origin(&self, config: &Config) -> Origin {
        let Snapshot { files, key_stamp, .. } = &self.latest;
        Origin {
            path: self.path(),
            digest: files.digest(),
            key_file: config.interface.key_file.clone().zip(*key_stamp),
        }
    }

    /// The configuration and keys for a reload: those `sent` with the request, or else what the
    /// daemon can read itself, as for SIGHUP. The source that comes with them replaces this one if
    /// the reload succeeds.
    pub fn reload(&self, sent: Option<Snapshot>) -> Result<(Self, Loaded), Error> {
        let path = self.latest.files.path();
        let latest = match sent.filter(|sent| sent.files.path() == path) {
            Some(sent) => sent,
            None => {
                Snapshot::read_after(path, Some(&self.latest)).map_err(advise_reload_if_denied)?
            }
        };
        latest.load().map(|loaded| (Self { latest }, loaded))
    }
}

fn advise_reload_if_denied(error: Error) -> Error {
    match &error.denied {
        Some(file) => Error::in_file(
            file,
            "the daemon's user may not read this; under the unit, `systemctl reload` hands it over",
        ),
        None => error,
    }
}
