//! `ibv_comp_channel`: the descriptor that a lane sleeps on.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;

use super::context::Context;
use super::sys;

pub struct CompletionChannel {
    raw: NonNull<sys::ibv_comp_channel>,
    _context: Arc<Context>,
}

// SAFETY: libibverbs is thread-safe.
unsafe impl Send for CompletionChannel {}
// SAFETY: as above.
unsafe impl Sync for CompletionChannel {}

impl CompletionChannel {
    pub fn new(context: &Arc<Context>) -> io::Result<Self> {
        // SAFETY: the context is open.
        let raw = sys::created(unsafe { sys::ibv_create_comp_channel(context.as_ptr()) })?;
        let channel = Self { raw, _context: context.clone() };
        sys::set_nonblocking(channel.as_fd())?;
        Ok(channel)
    }

    pub fn as_ptr(&self) -> *mut sys::ibv_comp_channel {
        self.raw.as_ptr()
    }

    /// Takes one notification, or fails with `WouldBlock`.
    pub fn take(&self) -> io::Result<()> {
        let (mut queue, mut context) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel is live, and destroying the queue waits for the acknowledgement.
        unsafe {
            sys::succeeded(sys::ibv_get_cq_event(self.as_ptr(), &mut queue, &mut context))?;
            sys::ibv_ack_cq_events(queue, 1);
        }
        Ok(())
    }
}

impl AsFd for CompletionChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open until the channel is destroyed.
        unsafe { BorrowedFd::borrow_raw((*self.as_ptr()).fd) }
    }
}

impl Drop for CompletionChannel {
    fn drop(&mut self) {
        // SAFETY: the channel's queue owns it, and has been destroyed.
        let result = unsafe { sys::ibv_destroy_comp_channel(self.as_ptr()) };
        // It stays busy if its queue went with the device.
        if result != libc::EBUSY {
            sys::destroyed("a completion channel", result);
        }
    }
}
