//! The memory that one peer may fill by RDMA WRITE.

use std::sync::Arc;

use super::{Cursor, Region, Span};

/// Equal slots of [`Self::SLOT`] bytes, in a region that holds nothing else.
#[derive(Debug)]
pub struct Ring {
    region: Arc<Region>,
}

impl Ring {
    /// Part of the wire protocol, since the peer works out each slot's address.
    pub const SLOT: usize = 65_600;
    /// # Safety
    /// Nothing else in this process may lend out or touch the region's memory.
    pub unsafe fn new(region: Arc<Region>) -> Self {
        Self { region }
    }

    pub fn slots(&self) -> usize {
        self.region.size() / Self::SLOT
    }

    /// The first `len` bytes of a slot, if the ring has that many there.
    pub fn read(&self, slot: usize, len: usize) -> Option<Cursor<'_>> {
        (slot < self.slots() && len <= Self::SLOT).then(|| {
            let start = self.region.as_ptr().wrapping_add(slot * Self::SLOT);
            // SAFETY: the range lies in the region, which `self` keeps mapped and which is never
            // lent as a `&mut`.
            unsafe { Span::from_raw(start, len) }.into()
        })
    }
}
