//! Storage for queued packets that have no transmit buffer of their own.

use std::io;

use memmap2::{Advice, MmapMut};

/// Cells of `SIZE` bytes that are linked into chains. Memory is touched only as far as it has ever
/// been needed, and goes back to the system when this is dropped.
pub struct Cells<const SIZE: usize> {
    bytes: MmapMut,
    /// For each cell of a chain but its last, the one after it.
    next: Vec<usize>,
    /// A stack, so that the cell used next is still in the cache.
    free: Vec<usize>,
}

/// Bytes in [`Cells`], until [`Cells::remove`].
#[must_use]
pub struct Stored<const SIZE: usize> {
    first: usize,
    len: usize,
}

impl<const SIZE: usize> Cells<SIZE> {
    pub fn new(count: usize) -> io::Result<Self> {
        let (next, free) = (Vec::with_capacity(count), Vec::with_capacity(count));
        Ok(Self { bytes: MmapMut::map_anon(count * SIZE)?, next, free })
    }

    /// Takes fewer page faults, and memory in larger steps. A kernel that cannot does without.
    pub fn on_huge_pages(self) -> Self {
        let _ = self.bytes.advise(Advice::HugePage);
        self
    }

    /// There must be enough free cells.
    pub fn store(&mut self, bytes: &[u8]) -> Stored<SIZE> {
        let mut first = 0;
        for part in bytes.chunks(SIZE).rev() {
            let cell = self.free.pop().unwrap_or_else(|| {
                self.next.push(0);
                self.next.len() - 1
            });
            self.bytes[cell * SIZE..][..part.len()].copy_from_slice(part);
            self.next[cell] = std::mem::replace(&mut first, cell);
        }
        Stored { first, len: bytes.len() }
    }

    /// The bytes in the first cell.
    pub fn start_mut(&mut self, stored: &Stored<SIZE>) -> &mut [u8] {
        &mut self.bytes[stored.first * SIZE..][..stored.len.min(SIZE)]
    }

    /// Frees the cells, and shows `each` their bytes in order.
    pub fn remove(&mut self, Stored { first, len }: Stored<SIZE>, mut each: impl FnMut(&[u8])) {
        let mut cell = first;
        for offset in (0..len).step_by(SIZE) {
            each(&self.bytes[cell * SIZE..][..SIZE.min(len - offset)]);
            self.free.push(cell);
            cell = self.next[cell];
        }
    }

    pub fn in_use(&self) -> usize {
        self.next.len() - self.free.len()
    }
}
