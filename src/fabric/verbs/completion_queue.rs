//! The completion queue of one lane on one device, and the channel that the lane sleeps on.

use std::ffi::c_int;
use std::io;
use std::os::fd::BorrowedFd;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::context::Context;
use super::sys;

pub struct CompletionQueue {
    raw: sys::Handle<sys::ibv_cq>,
    channel: CompletionChannel,
    /// An overrun queue polls as empty. Only an asynchronous event reports the overrun.
    dead: AtomicBool,
}

impl CompletionQueue {
    /// A queue whose asynchronous events carry `key`.
    pub fn new(
        context: &Arc<Context>,
        entries: usize,
        vector: usize,
        key: u64,
    ) -> io::Result<Self> {
        let int = |n| c_int::try_from(n).map_err(|_| io::ErrorKind::InvalidInput);
        let (entries, vector) = (int(entries)?, int(vector % context.completion_vectors())?);
        // SAFETY: the context is open.
        let raw = sys::created(unsafe { sys::ibv_create_comp_channel(context.as_ptr()) })?;
        let channel = CompletionChannel { raw, _context: context.clone() };
        sys::set_nonblocking(channel.fd())?;
        let (context, notify) = (context.as_ptr(), channel.raw.as_ptr());
        // SAFETY: the context and the channel are live, and the queue keeps both.
        let raw = sys::created(unsafe {
            sys::ibv_create_cq(context, entries, sys::context_of(key), notify, vector)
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

    /// Takes one notification, if there is one.
    pub fn acknowledge(&self) {
        let (channel, mut queue, mut context) =
            (&self.channel.raw, ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel is live.
        let result = unsafe { sys::ibv_get_cq_event(channel.as_ptr(), &mut queue, &mut context) };
        match sys::succeeded(result) {
            // SAFETY: the queue is live, since destroying it waits for this acknowledgement.
            Ok(()) => unsafe { sys::ibv_ack_cq_events(queue, 1) },
            // The channel of an unplugged card stays readable, and every read fails with EIO.
            Err(error) if error.raw_os_error() == Some(libc::EIO) => self.mark_dead(),
            Err(_) => {}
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

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.channel.fd()
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        // SAFETY: queue pairs hold the queue, so none is left. Events are acknowledged when fetched.
        sys::destroyed("a completion queue", unsafe { sys::ibv_destroy_cq(self.as_ptr()) });
    }
}

struct CompletionChannel {
    raw: sys::Handle<sys::ibv_comp_channel>,
    _context: Arc<Context>,
}

impl CompletionChannel {
    fn fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open until the channel is destroyed.
        unsafe { BorrowedFd::borrow_raw((*self.raw.as_ptr()).fd) }
    }
}

impl Drop for CompletionChannel {
    fn drop(&mut self) {
        // SAFETY: the channel's queue owns it, and has been destroyed.
        let result = unsafe { sys::ibv_destroy_comp_channel(self.raw.as_ptr()) };
        // EBUSY is expected if the device was removed before the queue was destroyed.
        if result != libc::EBUSY {
            sys::destroyed("a completion channel", result);
        }
    }
}
