//! The owning handle of one receive's memory.

use super::{MAX_ENTRIES, Sge};

/// A head and its fragments, kept as the scatter list that is posted.
///
/// A chain goes back to its pool with [`RxPool::release`](super::RxPool::release); dropping it
/// instead loses its memory to the pool.
#[derive(Debug)]
#[must_use]
pub struct Chain {
    pub(super) entries: [Sge; MAX_ENTRIES],
    pub(super) len: usize,
    /// The pool that issued the chain, and that keeps its memory mapped.
    pub(super) pool: u64,
}

impl Chain {
    /// The head, then the fragments. No entry is empty.
    pub fn entries(&self) -> &[Sge] {
        &self.entries[..self.len]
    }
}
