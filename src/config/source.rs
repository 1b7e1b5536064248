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
use super::{Config, Error, Files, Key, locate, read_keys, replace_file};

/// A configuration with its keys, which are empty without `key-file`.
#[derive(Clone, Debug)]
pub struct Loaded {
    pub config: Config,
    pub keys: Vec<Key>,
}

/// Tells, without the right to read a file, whether it is still the same.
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

/// All that was read from disk for one configuration. The files travel as text, so that a daemon
/// older than the command that sends them judges them by its own rules.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Snapshot {
    pub files: Files,
    keys: Vec<Key>,
    key_stamp: Option<Stamp>,
}

impl Snapshot {
    /// The most that one takes as JSON.
    pub const MAX_JSON_BYTES: usize = 16 << 20;

    /// Reads and checks the configuration at `path`, and its key file.
    pub fn read(path: &Path) -> Result<Self, Error> {
        Self::read_after(path, None)
    }

    /// A key file that cannot be read and has not changed since `previous` keeps its keys.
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
            return Err(Error::in_file(
                self.files.path(),
                "was sent with keys that are not its own",
            ));
        }
        Ok(Loaded { config, keys: self.keys.clone() })
    }
}

/// The content of a hand-over file.
#[derive(Debug, Serialize, Deserialize)]
pub struct Handover {
    /// The interface that the daemon runs, which a reload does not change.
    pub interface: Option<String>,
    /// An error is handed over too, for the main process to fail with: only the exit status of
    /// that one can keep systemd from restarting the service.
    snapshot: Result<Snapshot, Error>,
}

impl Handover {
    /// The hand-over file of this process, which the unit names.
    pub fn path() -> Option<PathBuf> {
        std::env::var_os("RCTUN_HANDOVER").filter(|path| !path.is_empty()).map(PathBuf::from)
    }

    /// Reads the configuration at `path` on the daemon's behalf.
    pub fn prepare(path: &Path) -> Self {
        let snapshot = Snapshot::read(path);
        let loaded = snapshot.as_ref().ok().and_then(|snapshot| snapshot.load().ok());
        Self { interface: loaded.map(|loaded| loaded.config.interface.name), snapshot }
    }

    pub fn read(path: &Path) -> Result<Self, Error> {
        let if_missing = "the unit's ExecStartPre=+rctun hand-over writes it";
        let (text, _) = read_text(path, Snapshot::MAX_JSON_BYTES, if_missing)?;
        text.and_then(|text| serde_json::from_str(&text).ok())
            .ok_or_else(|| Error::in_file(path, "not a hand-over file; restart the service"))
    }

    /// Writes the file for the owner of its folder.
    pub fn write(&self, path: &Path) -> io::Result<()> {
        let owner = fs::metadata(path.parent().unwrap_or(path))?.uid();
        replace_file(path, &serde_json::to_vec(self)?, 0o600, Some(owner))
    }
}

/// A daemon's supply of configurations.
#[derive(Debug)]
pub struct Source {
    interface: String,
    handover: Option<PathBuf>,
    latest: Snapshot,
    /// What the last reload read, until that is in force.
    offered: Option<Snapshot>,
}

impl Source {
    /// The configuration and keys to start with, for the `CONFIG` argument of `rctun run`.
    pub fn open(argument: &Path) -> Result<(Self, Loaded), Error> {
        let handover = Handover::path();
        let latest = match &handover {
            Some(path) => Handover::read(path)?.snapshot?,
            None => Snapshot::read(&locate(argument))?,
        };
        let loaded = latest.load()?;
        let interface = loaded.config.interface.name.clone();
        Ok((Self { interface, handover, latest, offered: None }, loaded))
    }

    /// The configuration and keys for a reload: those `sent` with the request, or else what the
    /// daemon can read itself, as for SIGHUP.
    pub fn reload(&mut self, sent: Option<Snapshot>) -> Result<Loaded, Error> {
        let path = self.latest.files.path();
        let snapshot = match sent.filter(|sent| sent.files.path() == path) {
            Some(sent) => sent,
            None => Snapshot::read_after(path, Some(&self.latest)).map_err(|e| self.explain(e))?,
        };
        let loaded = snapshot.load()?;
        self.offered = Some(snapshot);
        Ok(loaded)
    }

    /// Records that the last reload is in force, so that a daemon that executes itself again
    /// starts from there.
    pub fn commit(&mut self) {
        let Some(snapshot) = self.offered.take() else { return };
        self.latest = snapshot.clone();
        let handover = Handover { interface: Some(self.interface.clone()), snapshot: Ok(snapshot) };
        if let Some(path) = &self.handover
            && let Err(error) = handover.write(path)
        {
            log::warn!("cannot update {}: {error}; restart the service", path.display());
        }
    }

    fn explain(&self, error: Error) -> Error {
        if !error.is_denied() || self.handover.is_none() {
            return error;
        }
        let interface = &self.interface;
        Error::new(format_args!("{error}: `rctun reload {interface}` hands the files over"))
    }
}
