//! Events that wait for the control thread, behind a descriptor that is readable meanwhile.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Mutex, MutexGuard, PoisonError};

use nix::sys::eventfd::{EfdFlags, EventFd};

use crate::fabric::Event;

pub struct Mailbox {
    events: Mutex<VecDeque<Event>>,
    /// Counts one while `events` is not empty, so neither a read nor a write of it can fail.
    ready: EventFd,
}

impl Mailbox {
    pub fn new() -> io::Result<Self> {
        let ready = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
        Ok(Self { events: Mutex::default(), ready })
    }

    pub fn push(&self, event: Event) {
        let mut events = self.lock();
        if events.is_empty() {
            let _ = self.ready.write(1);
        }
        events.push_back(event);
    }

    pub fn pop(&self) -> Option<Event> {
        let mut events = self.lock();
        let event = events.pop_front()?;
        if events.is_empty() {
            let _ = self.ready.read();
        }
        Some(event)
    }

    fn lock(&self) -> MutexGuard<'_, VecDeque<Event>> {
        self.events.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl AsFd for Mailbox {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.ready.as_fd()
    }
}
