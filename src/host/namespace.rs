//! Another network namespace, for an interface that is to appear there.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::thread;

use nix::sched::{CloneFlags, setns};

use super::Error;

#[derive(Debug)]
pub(super) struct Namespace {
    pub path: PathBuf,
    file: File,
}

impl Namespace {
    pub fn open(path: &Path) -> Result<Self, Error> {
        // Opening a FIFO would wait for a writer.
        let file = match fs::metadata(path) {
            Ok(found) if !found.is_file() => Err(std::io::ErrorKind::InvalidInput.into()),
            _ => File::open(path),
        };
        let file = file.map_err(|cause| Error::NoNamespace { path: path.into(), cause })?;
        Ok(Self { path: path.into(), file })
    }

    /// Whether the path now names another namespace, as when a container is made anew.
    pub fn is_replaced(&self) -> bool {
        let (old, new) = (self.file.metadata(), fs::metadata(&self.path));
        old.is_ok_and(|old| new.is_ok_and(|new| old.dev() == new.dev() && old.ino() != new.ino()))
    }

    /// Runs `work` inside, on a thread of its own. What it opens stays in the namespace.
    pub fn enter<T: Send>(
        &self,
        work: impl FnOnce() -> Result<T, Error> + Send,
    ) -> Result<T, Error> {
        let inside = || match setns(&self.file, CloneFlags::CLONE_NEWNET) {
            Ok(()) => work(),
            Err(nix::Error::EPERM) => Err(Error::MayNotEnter(self.path.clone())),
            Err(errno) => Err(Error::NoNamespace { path: self.path.clone(), cause: errno.into() }),
        };
        thread::scope(|scope| {
            let thread = thread::Builder::new().spawn_scoped(scope, inside);
            let thread = thread.map_err(|cause| Error::of("start a thread".into(), cause))?;
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }
}

/// Runs `work` in `namespace`, or else right here.
pub(super) fn within<T: Send>(
    namespace: Option<&Namespace>,
    work: impl FnOnce() -> Result<T, Error> + Send,
) -> Result<T, Error> {
    match namespace {
        Some(namespace) => namespace.enter(work),
        None => work(),
    }
}
