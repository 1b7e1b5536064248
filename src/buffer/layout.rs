//! The shape of a receive, and the arithmetic that trims it to the bytes that arrived.

use super::{CAPACITY, MAX_ENTRIES};

/// The head of a scattered receive: what the longest list of 4 KiB pages leaves of [`CAPACITY`].
const HEAD: usize = CAPACITY - (MAX_ENTRIES - 1) * 4096;
/// The number of fractional bits in `Layout::reciprocal`.
const SCALE: u32 = 40;

/// A head followed by `fragments` equal fragments, together at least [`CAPACITY`] bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    head: usize,
    fragment: usize,
    fragments: usize,
    /// 2^40 / `fragment`, rounded up. Multiplying by it divides exactly while the product of a
    /// length and `fragment` is below 2^40, and takes a fraction of a division's time.
    reciprocal: u64,
}

/// Which parts of a receive a message fills.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Trim {
    /// Bytes in the head.
    pub head_len: usize,
    /// Fragments that hold any bytes.
    pub used: usize,
    /// Bytes in the last used fragment, or 0 if there is none.
    pub last_len: usize,
}

impl Layout {
    /// Messages up to this length are consumed in place, and their receive is posted again whole.
    pub const TINY: usize = 256;

    /// The layout with the smallest fragments of whole `page`s, and of at least `min_fragment`
    /// bytes, whose scatter list has at most `max_entries` entries. One entry is a flat buffer.
    pub fn new(page: usize, max_entries: usize, min_fragment: usize) -> Self {
        let max_fragments = max_entries.min(MAX_ENTRIES).saturating_sub(1);
        let head = if max_fragments == 0 { CAPACITY } else { HEAD };
        let rest = CAPACITY.saturating_sub(head);
        let needed = rest.div_ceil(max_fragments.max(1));
        let fragment = needed.max(min_fragment.min(rest)).max(1).next_multiple_of(page);
        let reciprocal = (1_u64 << SCALE).div_ceil(fragment as u64);
        Self { head, fragment, fragments: rest.div_ceil(fragment), reciprocal }
    }

    /// The head's size in bytes.
    pub fn head(&self) -> usize {
        self.head
    }

    /// A fragment's size in bytes. A flat layout has no fragment of this size.
    pub fn fragment(&self) -> usize {
        self.fragment
    }

    /// Fragments in one receive.
    pub fn fragments(&self) -> usize {
        self.fragments
    }

    /// Bytes in one receive.
    pub fn capacity(&self) -> usize {
        self.head + self.fragments * self.fragment
    }

    /// Where a message of `byte_len` bytes ends, for `byte_len` up to [`Self::capacity`].
    #[inline]
    pub fn trim(&self, byte_len: usize) -> Trim {
        let head_len = byte_len.min(self.head);
        let frag_len = byte_len - head_len;
        let used = (((frag_len + self.fragment - 1) as u64 * self.reciprocal) >> SCALE) as usize;
        // Equal to (frag_len - 1) mod F + 1, without a division or a case for zero.
        let last_len = frag_len - used.saturating_sub(1) * self.fragment;
        Trim { head_len, used, last_len }
    }
}
