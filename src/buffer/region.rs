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
    /// Maps `len` bytes. From 2 MiB on, all of them can lie on transparent huge pages: a registration
    /// has one page size, so a tail of small pages would cost the device an entry for every 4 KiB.
    ///
    /// Reserved huge pages are left alone. They were set aside for others, and a cgroup's limit on
    /// them ends in SIGBUS.
    pub fn new(len: usize) -> io::Result<Self> {
        if len < HUGE_PAGE {
            return Self::map(len, len, 1);
        }
        let padded = (len.div_ceil(HUGE_PAGE) + 1).checked_mul(HUGE_PAGE);
        let region = Self::map(len, padded.ok_or(io::ErrorKind::OutOfMemory)?, HUGE_PAGE)?;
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

    /// The start and the length of the whole mapping. A policy for only a part would split it, and no
    /// huge page can span a split.
    pub fn mapping(&self) -> (*mut libc::c_void, usize) {
        (self.mapping.as_ptr(), self.mapped)
    }

    /// How many of the usable bytes are in memory. Those never touched, or discarded, are not.
    pub fn resident(&self) -> usize {
        let mut pages = vec![0; self.len.div_ceil(page_size())];
        // SAFETY: the range is mapped, and `pages` has a byte for each of its pages. If the call
        // fails, none is counted.
        unsafe { libc::mincore(self.as_ptr().cast(), self.len, pages.as_mut_ptr()) };
        self.len.min(pages.iter().filter(|&&flags| flags & 1 != 0).count() * page_size())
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
        let start = range.start.next_multiple_of(page);
        // The last huge page reaches past the usable bytes.
        let mapping_end = self.mapping.as_ptr().addr() + self.mapped - self.start;
        let end = if range.end >= self.len { mapping_end } else { range.end };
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
        assert!(region.start + 4 * HUGE_PAGE <= region.mapping.as_ptr().addr() + region.mapped);
    }

    #[test]
    fn only_touched_pages_are_resident() {
        let region = Region::new(8 * page_size()).unwrap();
        assert_eq!(region.resident(), 0);
        // SAFETY: the region is this test's alone.
        unsafe {
            region.as_ptr().write_bytes(1, region.size());
            assert_eq!(region.resident(), region.size());
            region.discard(page_size()..region.size());
        }
        assert_eq!(region.resident(), page_size());
    }

    #[test]
    fn an_empty_or_impossibly_large_region_is_an_error() {
        assert!(Region::new(0).is_err());
        assert!(Region::new(usize::MAX).is_err());
    }
}
