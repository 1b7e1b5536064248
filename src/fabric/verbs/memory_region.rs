//! `ibv_mr`: pinned memory, and its keys.

use std::io;
use std::ptr::NonNull;
use std::sync::Arc;

use super::protection_domain::ProtectionDomain;
use super::sys;
use crate::buffer::Region;
use crate::fabric::{Access, Registration};

struct MemoryRegion {
    raw: NonNull<sys::ibv_mr>,
    _domain: Arc<ProtectionDomain>,
}

// SAFETY: libibverbs is thread-safe.
unsafe impl Send for MemoryRegion {}

pub fn register(
    domain: &Arc<ProtectionDomain>,
    region: Arc<Region>,
    access: Access,
) -> io::Result<Registration> {
    // Nothing is read before its completion, so the order of a message's bytes on the bus does not
    // matter. A device that cannot relax it ignores the flag.
    let local = sys::IBV_ACCESS_LOCAL_WRITE | sys::IBV_ACCESS_RELAXED_ORDERING;
    let flags = match access {
        Access::Local => local,
        Access::RemoteWrite => local | sys::IBV_ACCESS_REMOTE_WRITE,
    };
    let (start, len) = (region.as_ptr().cast(), region.size());
    // SAFETY: the domain is live, and the registration keeps the range mapped until it has ended.
    let (raw, lkey, rkey) = unsafe {
        let raw = sys::ibv_reg_mr_iova2(domain.as_ptr(), start, len, region.addr(), flags);
        (sys::created(raw)?, (*raw).lkey, (*raw).rkey)
    };
    let object = Box::new(MemoryRegion { raw, _domain: domain.clone() });
    // SAFETY: the keys are this region's, and dropping the object deregisters it.
    Ok(unsafe { Registration::new(region, lkey, rkey, object) })
}

impl Drop for MemoryRegion {
    fn drop(&mut self) {
        // SAFETY: this is the only owner. Work that still names the key fails, and touches nothing.
        sys::destroyed("a memory region", unsafe { sys::ibv_dereg_mr(self.raw.as_ptr()) });
    }
}
