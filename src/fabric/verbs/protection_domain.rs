//! `ibv_pd`, and the memory regions (`ibv_mr`) that are registered in it.

use std::io;
use std::sync::Arc;

use super::context::Context;
use super::sys;
use crate::buffer::Region;
use crate::fabric::{Access, Registration};

pub struct ProtectionDomain {
    raw: sys::Handle<sys::ibv_pd>,
    context: Arc<Context>,
}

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

    pub fn register(
        self: &Arc<Self>,
        region: Arc<Region>,
        access: Access,
    ) -> io::Result<Registration> {
        // A message is read only after its completion, so the order of its bytes on the bus does
        // not matter. A device without relaxed ordering ignores the flag.
        let local = sys::IBV_ACCESS_LOCAL_WRITE | sys::IBV_ACCESS_RELAXED_ORDERING;
        let flags = match access {
            Access::Local => local,
            Access::RemoteWrite => local | sys::IBV_ACCESS_REMOTE_WRITE,
        };
        let (start, len) = (region.as_ptr().cast(), region.size());
        // SAFETY: the domain is live, and the registration keeps the range mapped until it is dropped.
        let (raw, lkey, rkey) = unsafe {
            let raw = sys::ibv_reg_mr_iova2(self.as_ptr(), start, len, region.addr(), flags);
            (sys::created(raw)?, (*raw).lkey, (*raw).rkey)
        };
        let object = Box::new(MemoryRegion { raw, _domain: self.clone() });
        // SAFETY: the keys are this region's, and dropping the object deregisters it.
        Ok(unsafe { Registration::new(region, lkey, rkey, object) })
    }
}

impl Drop for ProtectionDomain {
    fn drop(&mut self) {
        // SAFETY: every object made in the domain holds a reference to it, so none is left.
        sys::destroyed("a protection domain", unsafe { sys::ibv_dealloc_pd(self.as_ptr()) });
    }
}

struct MemoryRegion {
    raw: sys::Handle<sys::ibv_mr>,
    _domain: Arc<ProtectionDomain>,
}

impl Drop for MemoryRegion {
    fn drop(&mut self) {
        // SAFETY: this is the only owner. A request that still uses the key fails without
        // accessing memory.
        sys::destroyed("a memory region", unsafe { sys::ibv_dereg_mr(self.raw.as_ptr()) });
    }
}
