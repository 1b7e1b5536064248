//! `ibv_cq`: where the work of one lane on one device completes.

use std::ffi::c_int;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::cm_id::context_of;
use super::completion_channel::CompletionChannel;
use super::context::Context;
use super::sys;

pub struct CompletionQueue {
    raw: NonNull<sys::ibv_cq>,
    channel: CompletionChannel,
    /// Polling an overrun queue finds it empty; only an asynchronous event tells the truth.
    dead: AtomicBool,
}

// SAFETY: libibverbs is thread-safe.
unsafe impl Send for CompletionQueue {}
// SAFETY: as above.
unsafe impl Sync for CompletionQueue {}

impl CompletionQueue {
    /// A queue whose asynchronous events carry `key`. Each lane gets an interrupt of its own, while
    /// the device has enough.
    pub fn new(context: &Arc<Context>, entries: usize, lane: usize, key: u64) -> io::Result<Self> {
        let int = |n| c_int::try_from(n).map_err(|_| io::ErrorKind::InvalidInput);
        let (entries, vector) = (int(entries)?, int(lane % context.completion_vectors())?);
        let channel = CompletionChannel::new(context)?;
        // SAFETY: the context and the channel are live, and the queue keeps both.
        let raw = sys::created(unsafe {
            sys::ibv_create_cq(context.as_ptr(), entries, context_of(key), channel.as_ptr(), vector)
        })?;
        Ok(Self { raw, channel, dead: false.into() })
    }

    pub fn as_ptr(&self) -> *mut sys::ibv_cq {
        self.raw.as_ptr()
    }

    pub fn mark_dead(&self) {
        self.dead.store(true, Ordering::Relaxed);
    }

    /// Fills the front of `into`, and returns that part.
    #[inline]
    pub fn poll<'a>(&self, into: &'a mut [sys::ibv_wc]) -> io::Result<&'a [sys::ibv_wc]> {
        let room = c_int::try_from(into.len()).unwrap_or(c_int::MAX);
        // SAFETY: the queue is live, and `into` has room for that many.
        let found = unsafe { sys::ibv_poll_cq(self.as_ptr(), room, into.as_mut_ptr()) };
        match usize::try_from(found) {
            Ok(found) if found > 0 || !self.dead.load(Ordering::Relaxed) => Ok(&into[..found]),
            // A negative result is not an errno on every provider.
            _ => Err(io::Error::from_raw_os_error(libc::EIO)),
        }
    }

    pub fn arm(&self) -> io::Result<()> {
        // SAFETY: the queue is live.
        sys::returned(unsafe { sys::ibv_req_notify_cq(self.as_ptr(), 0) })
    }

    pub fn acknowledge(&self) {
        // The channel of an unplugged card is readable for ever, and every read fails so.
        if self.channel.take().is_err_and(|error| error.raw_os_error() == Some(libc::EIO)) {
            self.mark_dead();
        }
    }

    pub fn moderate(&self, cq_count: u16, cq_period: u16) -> io::Result<()> {
        let mut attr = sys::ibv_modify_cq_attr {
            attr_mask: sys::IBV_CQ_ATTR_MODERATE,
            moderate: sys::ibv_moderate_cq { cq_count, cq_period },
        };
        // SAFETY: the queue is live.
        sys::returned(unsafe { sys::ibv_modify_cq(self.as_ptr(), &mut attr) })
    }
}

impl AsFd for CompletionQueue {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        // SAFETY: queue pairs hold the queue, so none is left. Events are acknowledged when fetched.
        sys::destroyed("a completion queue", unsafe { sys::ibv_destroy_cq(self.as_ptr()) });
    }
}
