//! `ibv_pd`: what ties a device's memory keys to its queue pairs.

use std::io;
use std::ptr::NonNull;
use std::sync::Arc;

use super::context::Context;
use super::sys;

pub struct ProtectionDomain {
    raw: NonNull<sys::ibv_pd>,
    context: Arc<Context>,
}

// SAFETY: libibverbs is thread-safe.
unsafe impl Send for ProtectionDomain {}
// SAFETY: as above.
unsafe impl Sync for ProtectionDomain {}

impl ProtectionDomain {
    pub fn new(context: Arc<Context>) -> io::Result<Self> {
        // SAFETY: the context is open.
        let raw = sys::created(unsafe { sys::ibv_alloc_pd(context.as_ptr()) })?;
        Ok(Self { raw, context })
    }

    pub fn as_ptr(&self) -> *mut sys::ibv_pd {
        self.raw.as_ptr()
    }

    pub fn context(&self) -> &Arc<Context> {
        &self.context
    }
}

impl Drop for ProtectionDomain {
    fn drop(&mut self) {
        // SAFETY: whatever was made in the domain holds it, so nothing is left.
        sys::destroyed("a protection domain", unsafe { sys::ibv_dealloc_pd(self.as_ptr()) });
    }
}
