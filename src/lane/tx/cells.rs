//! Storage for queued packets that are too small to deserve a transmit buffer each.

/// The bytes of one cell. The first holds all of a packet's fixed headers.
pub const CELL: usize = 256;

/// Cells that are linked into chains. Memory is touched only as far as it has ever been needed.
pub struct Cells {
    bytes: Vec<[u8; CELL]>,
    /// For each cell of a chain but its last, the one after it.
    next: Vec<usize>,
    /// A stack, so that the cell used next is still in the cache.
    free: Vec<usize>,
}

/// Bytes in [`Cells`], until [`Cells::remove`].
#[must_use]
pub struct Stored {
    first: usize,
    len: usize,
}

impl Cells {
    /// The store allocates again only if more than `capacity` cells are in use.
    pub fn with_capacity(capacity: usize) -> Self {
        Self {
            bytes: Vec::with_capacity(capacity),
            next: Vec::with_capacity(capacity),
            free: Vec::with_capacity(capacity),
        }
    }

    pub fn store(&mut self, bytes: &[u8]) -> Stored {
        let mut first = 0;
        for part in bytes.chunks(CELL).rev() {
            let cell = self.free.pop().unwrap_or_else(|| {
                self.bytes.push([0; CELL]);
                self.next.push(0);
                self.bytes.len() - 1
            });
            self.bytes[cell][..part.len()].copy_from_slice(part);
            self.next[cell] = std::mem::replace(&mut first, cell);
        }
        Stored { first, len: bytes.len() }
    }

    /// The bytes in the first cell.
    pub fn start_mut(&mut self, stored: &Stored) -> &mut [u8] {
        &mut self.bytes[stored.first][..stored.len.min(CELL)]
    }

    /// Frees the cells, and shows `each` their bytes in order.
    pub fn remove(&mut self, Stored { first, len }: Stored, mut each: impl FnMut(&[u8])) {
        let mut cell = first;
        for offset in (0..len).step_by(CELL) {
            each(&self.bytes[cell][..CELL.min(len - offset)]);
            self.free.push(cell);
            cell = self.next[cell];
        }
    }

    #[cfg(test)]
    pub fn in_use(&self) -> usize {
        self.bytes.len() - self.free.len()
    }
}
