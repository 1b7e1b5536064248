//! An anonymous mapping, on transparent huge pages where the system has them.

use std::io;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use nix::sys::mman::{MapFlags, MmapAdvise, ProtFlags, madvise, mmap_anonymous, munmap};
use nix::unistd::{SysconfVar, sysconf};

const HUGE_PAGE: usize = 2 << 20;

pub fn page_size() -> usize {
    let size = sysconf(SysconfVar::PAGE_SIZE).ok().flatten();
    size.and_then(|size| size.try_into().ok()).expect("Linux reports its page size")
}

/// Zeroed, page-aligned memory. A region only gives its address; pools decide who may touch it.
#[derive(Debug)]
pub struct Region {
    mapping: NonNull<libc::c_void>,
    mapped: usize,
    start: usize,
    len: usize,
    /// How many [`Pinned`] there are.
    pins: Mutex<usize>,
}

/// Keeps a region on the pages that it has, as a device that knows those pages requires.
#[derive(Debug)]
pub struct Pinned(Arc<Region>);

impl Pinned {
    pub fn new(region: Arc<Region>) -> Self {
        *region.pins() += 1;
        Self(region)
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        *self.0.pins() -= 1;
    }
}

// SAFETY: a region never reads or writes its memory, and any thread may unmap it.
unsafe impl Send for Region {}
// SAFETY: shared references only yield the address and the length, and `pins` has a lock.
unsafe impl Sync for Region {}

impl Region {
    /// Maps `len` bytes, aligned so that the kernel can use transparent huge pages. Reserved ones
    /// are left alone: they were set aside for others, and a cgroup's limit on them ends in SIGBUS.
    pub fn new(len: usize) -> io::Result<Self> {
        if len < HUGE_PAGE {
            return Self::map(len, len, 1);
        }
        let padded = len.checked_add(HUGE_PAGE).ok_or(io::ErrorKind::OutOfMemory)?;
        let region = Self::map(len, padded, HUGE_PAGE)?;
        // SAFETY: the range is this region's own mapping, and the advice keeps its contents.
        // A kernel without transparent huge pages refuses, and small pages are used.
        let _ = unsafe { madvise(region.mapping, region.mapped, MmapAdvise::MADV_HUGEPAGE) };
        Ok(region)
    }

    fn map(len: usize, mapped: usize, align: usize) -> io::Result<Self> {
        let size = NonZeroUsize::new(mapped).ok_or(io::ErrorKind::InvalidInput)?;
        let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: the kernel picks the address, so no existing mapping is replaced.
        let mapping = unsafe { mmap_anonymous(None, size, access, MapFlags::MAP_PRIVATE) }?;
        let start = mapping.as_ptr().expose_provenance().next_multiple_of(align);
        Ok(Self { mapping, mapped, start, len, pins: Mutex::new(0) })
    }

    pub fn addr(&self) -> u64 {
        self.start as u64
    }

    pub fn as_ptr(&self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.start)
    }

    /// The usable length in bytes.
    pub fn size(&self) -> usize {
        self.len
    }

    fn pins(&self) -> MutexGuard<'_, usize> {
        self.pins.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Gives the whole pages within `range` back to the system, unless the region is [`Pinned`].
    /// They read as zeros afterwards.
    ///
    /// # Safety
    /// Nothing may refer to the bytes of `range`.
    pub(super) unsafe fn discard(&self, range: Range<usize>) {
        let (page, pins) = (page_size(), self.pins());
        let (start, end) = (range.start.next_multiple_of(page), range.end.min(self.len));
        let len = end.saturating_sub(start) / page * page;
        if let (0, Some(first)) = (*pins, NonNull::new(self.as_ptr().wrapping_add(start))) {
            // SAFETY: the pages are this region's, and the caller vouches that they are unused. No
            // device knows them, and the lock keeps it so. If the call fails, they stay.
            let _ = unsafe { madvise(first.cast(), len, MmapAdvise::MADV_DONTNEED) };
        }
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: this is the range that `map` mapped. Pools and registrations hold the region
        // through an `Arc`, so nothing refers to it any more.
        let _ = unsafe { munmap(self.mapping, self.mapped) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_region_starts_on_a_huge_page() {
        let region = Region::new(3 * HUGE_PAGE + 1).unwrap();
        assert_eq!(region.addr() % HUGE_PAGE as u64, 0);
        assert!(region.start + region.len <= region.mapping.as_ptr().addr() + region.mapped);
    }

    #[test]
    fn an_empty_or_impossibly_large_region_is_an_error() {
        assert!(Region::new(0).is_err());
        assert!(Region::new(usize::MAX).is_err());
    }
}
