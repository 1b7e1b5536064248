//! A level-triggered notification that costs a descriptor only once somebody asks for one.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Mutex, OnceLock};

use nix::sys::eventfd::{EfdFlags, EventFd};

use super::lock;

#[derive(Default)]
pub(super) struct Bell {
    /// The state, until there is a descriptor to hold it.
    ringing: Mutex<bool>,
    fd: OnceLock<EventFd>,
}

impl Bell {
    pub fn set(&self, on: bool) {
        let mut ringing = lock(&self.ringing);
        let Some(fd) = self.fd.get() else { return *ringing = on };
        // The sleeper may run at once, on this very CPU, and must not find the lock taken.
        drop(ringing);
        // Only reading a bell that is silent fails.
        let _ = if on { fd.write(1).map(drop) } else { fd.read().map(drop) };
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        if let Some(fd) = self.fd.get() {
            return fd.as_fd();
        }
        let ringing = lock(&self.ringing);
        let flags = EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK;
        let create = || EventFd::from_value_and_flags((*ringing).into(), flags);
        self.fd.get_or_init(|| create().expect("a test has a descriptor to spare")).as_fd()
    }
}
