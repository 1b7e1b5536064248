//! A level-triggered notification that costs a descriptor only once somebody asks for one.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Mutex, OnceLock};

use nix::sys::eventfd::{EfdFlags, EventFd};

use super::lock;

#[derive(Default)]
pub(super) struct Bell {
    ringing: Mutex<bool>,
    fd: OnceLock<EventFd>,
}

impl Bell {
    pub fn set(&self, on: bool) {
        let mut ringing = lock(&self.ringing);
        if std::mem::replace(&mut *ringing, on) != on
            && let Some(fd) = self.fd.get()
        {
            if on { fd.write(1).map(drop) } else { fd.read().map(drop) }
                .expect("the counter is only ever 0 or 1");
        }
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
