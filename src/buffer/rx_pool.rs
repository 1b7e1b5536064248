//! The pool of heads and fragments that receives are built from.

mod shrink;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::{Cursor, Layout, MAX_ENTRIES, Region, Sge, Span, Spans};

/// A head and its fragments, kept as the scatter list that is posted.
///
/// A chain goes back to its pool with [`RxPool::release`]; dropping it
/// instead means that the pool never reuses its memory.
#[derive(Debug)]
#[must_use]
pub struct Chain {
    entries: [Sge; MAX_ENTRIES],
    len: usize,
    /// The pool that issued the chain, and that keeps its memory mapped.
    pool: u64,
}

impl Chain {
    /// The head, then the fragments. No entry is empty.
    pub fn entries(&self) -> &[Sge] {
        &self.entries[..self.len]
    }

    pub fn pool_id(&self) -> u64 {
        self.pool
    }
}

/// A region of a pool.
#[derive(Debug)]
struct Part {
    region: Arc<Region>,
    receives: usize,
    leaving: bool,
}

/// Two stacks of free entries. The most recently freed memory is lent first, while it is cached.
#[derive(Debug)]
pub struct RxPool {
    id: u64,
    layout: Layout,
    heads: Vec<Sge>,
    fragments: Vec<Sge>,
    /// How many whole receives the regions hold.
    receives: usize,
    /// In the order of their addresses.
    parts: Vec<Part>,
    /// How far up each stack [`Self::trade_leaving`] has looked for memory that stays.
    heads_searched: usize,
    fragments_searched: usize,
}

impl RxPool {
    pub fn new(layout: Layout) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Self {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            layout,
            heads: Vec::new(),
            fragments: Vec::new(),
            receives: 0,
            parts: Vec::new(),
            heads_searched: 0,
            fragments_searched: 0,
        }
    }

    /// Cuts `region`, registered under `lkey`, into heads and fragments.
    ///
    /// # Safety
    /// Nothing else may lend out or touch the region's memory.
    pub unsafe fn grow(&mut self, region: Arc<Region>, lkey: u32) {
        let layout = self.layout;
        let added = region.size() / layout.capacity();
        self.receives += added;
        // Room for every entry now, so that a release never allocates.
        self.heads.reserve(self.receives - self.heads.len());
        self.fragments.reserve(self.receives * layout.fragments() - self.fragments.len());

        // Fragments come first, so that each starts on a page.
        let mut addr = region.addr();
        let mut cut = |len: usize| {
            let entry = Sge::new(addr, len, lkey);
            addr += len as u64;
            entry
        };
        self.fragments.extend((0..added * layout.fragments()).map(|_| cut(layout.fragment())));
        self.heads.extend((0..added).map(|_| cut(layout.head())));
        let at = self.parts.partition_point(|part| part.region.addr() < region.addr());
        self.parts.insert(at, Part { region, receives: added, leaving: false });
    }

    /// No other pool of this process has the same id.
    pub fn id(&self) -> u64 {
        self.id
    }

    pub fn layout(&self) -> Layout {
        self.layout
    }

    /// How many whole receives the pool has memory for, lent or not.
    pub fn total(&self) -> usize {
        self.receives
    }

    /// How many whole receives could be taken now.
    pub fn available(&self) -> usize {
        let by_fragments = self.fragments.len().checked_div(self.layout.fragments());
        by_fragments.unwrap_or(usize::MAX).min(self.heads.len())
    }

    /// A whole receive.
    pub fn take(&mut self) -> Option<Chain> {
        self.take_with(self.layout.fragments())
    }

    /// A head alone, as a buffer for small messages to send.
    pub fn take_head(&mut self) -> Option<Chain> {
        self.take_with(0)
    }

    fn take_with(&mut self, fragments: usize) -> Option<Chain> {
        let keep = self.fragments.len().checked_sub(fragments)?;
        let mut entries = [Sge::default(); MAX_ENTRIES];
        entries[0] = self.heads.pop()?;
        entries[1..=fragments].copy_from_slice(&self.fragments[keep..]);
        self.fragments.truncate(keep);
        Some(Chain { entries, len: 1 + fragments, pool: self.id })
    }

    /// Builds the receive that takes the place of `filled`, which keeps its head and its first
    /// `used` fragments. The rest move to the replacement, so the pool gives only a head and
    /// `used` fragments. If it cannot, `filled` is left whole.
    pub fn replace(&mut self, filled: &mut Chain, used: usize) -> Option<Chain> {
        self.check(filled);
        let unused = &filled.entries()[1 + used..];
        let mut next = self.take_with(used)?;
        next.entries[1 + used..filled.len].copy_from_slice(unused);
        next.len = filled.len;
        filled.len = 1 + used;
        Some(next)
    }

    /// Takes back whatever `chain` still holds.
    pub fn release(&mut self, chain: Chain) {
        self.check(&chain);
        self.heads.push(chain.entries[0]);
        self.fragments.extend_from_slice(&chain.entries()[1..]);
    }

    /// The first `byte_len` bytes of `chain`, which must hold that many.
    pub fn read<'a>(&'a self, chain: &'a Chain, byte_len: usize) -> Cursor<'a> {
        self.check(chain);
        let trim = self.layout.trim(byte_len);
        let spans = chain.entries()[..=trim.used].iter().map(|entry| {
            // SAFETY: the entry lies in a region that this pool keeps mapped for 'a, and the
            // borrow of its only handle keeps anyone from posting or writing it.
            unsafe { Span::from_raw(entry.as_ptr(), entry.length as usize) }
        });
        let mut spans: Spans<'a> = spans.collect();
        spans[trim.used].truncate(if trim.used == 0 { trim.head_len } else { trim.last_len });
        // SAFETY: the chain is not posted, and no peer can write a pool's memory.
        unsafe { Cursor::private(spans, byte_len) }
    }

    /// The bytes of `chain`'s head, from `offset` on. A device may be reading those before.
    pub fn head_mut<'a>(&'a self, chain: &'a mut Chain, offset: usize) -> &'a mut [u8] {
        self.check(chain);
        let head = chain.entries[0];
        let len = (head.length as usize).checked_sub(offset).expect("the offset is in the head");
        // SAFETY: the head lies in a region that this pool keeps mapped for 'a, and its only
        // handle is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(head.as_ptr().add(offset), len) }
    }

    /// Whether `chain` is one of this pool's.
    pub fn issued(&self, chain: &Chain) -> bool {
        chain.pool == self.id
    }

    fn check(&self, chain: &Chain) {
        assert!(self.issued(chain), "a chain met another pool");
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn pool(layout: Layout, receives: usize) -> RxPool {
        let mut pool = RxPool::new(layout);
        let region = Arc::new(Region::new(receives * layout.capacity()).unwrap());
        // SAFETY: the region is new.
        unsafe { pool.grow(region, 7) };
        pool
    }

    fn all_entries<'a>(pool: &RxPool, lent: impl Iterator<Item = &'a Chain>) -> Vec<(u64, u32)> {
        let mut all = [&pool.heads[..], &pool.fragments[..]].concat();
        all.extend(lent.flat_map(Chain::entries));
        let mut all: Vec<_> = all.iter().map(|entry| (entry.addr, entry.length)).collect();
        all.sort_unstable();
        all
    }

    #[test]
    fn the_unused_tail_moves_to_the_replacement() {
        let mut pool = pool(Layout::new(4096, 32, 0), 2);
        let mut filled = pool.take().unwrap();
        let before = filled.entries().to_vec();
        let next = pool.replace(&mut filled, 3).unwrap();
        assert_eq!(filled.entries(), &before[..4]);
        assert_eq!(next.entries()[4..], before[4..]);
        assert_eq!((pool.heads.len(), pool.fragments.len()), (0, 12));
    }

    #[test]
    fn an_empty_pool_leaves_the_receive_whole() {
        let mut pool = pool(Layout::new(4096, 32, 0), 1);
        let mut filled = pool.take().unwrap();
        assert!(pool.replace(&mut filled, 0).is_none());
        assert_eq!(filled.entries().len(), MAX_ENTRIES);
    }

    #[test]
    fn a_message_reads_back_across_its_fragments() {
        let mut pool = pool(Layout::new(4096, 32, 0), 1);
        let chain = pool.take().unwrap();
        for (entry, byte) in chain.entries().iter().zip(0u8..) {
            // SAFETY: the test acts as the device, and owns the chain.
            unsafe { entry.as_ptr().write_bytes(byte, entry.length as usize) };
        }
        let mut cursor = pool.read(&chain, 4224 + 4096 + 5);
        let mut bytes = vec![0xff; 4224 + 4096 + 5];
        assert!(cursor.read(&mut bytes));
        assert_eq!(bytes, [&[0; 4224][..], &[1; 4096], &[2; 5]].concat());
        assert!(!cursor.read(&mut [0]));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn no_fragment_is_lost_or_owned_twice(
            page in prop_oneof![Just(4096usize), Just(65_536)],
            entries in 1usize..=32,
            steps in prop::collection::vec((0..4u8, any::<usize>()), 1..200),
        ) {
            let layout = Layout::new(page, entries, 0);
            let mut pool = pool(layout, 6);
            let whole = all_entries(&pool, [].iter());
            prop_assert!(whole.windows(2).all(|w| w[0].0 + u64::from(w[0].1) <= w[1].0));

            let (mut posted, mut packets) = (Vec::new(), Vec::new());
            for (step, n) in steps {
                match step {
                    0 => posted.extend(pool.take()),
                    1 if !posted.is_empty() => {
                        let mut filled: Chain = posted.remove(0);
                        let used = layout.trim(n % (layout.capacity() + 1)).used;
                        match pool.replace(&mut filled, used) {
                            Some(next) => {
                                posted.push(next);
                                packets.push(filled);
                            }
                            None => posted.push(filled),
                        }
                    }
                    2 if !packets.is_empty() => pool.release(packets.remove(n % packets.len())),
                    3 if !posted.is_empty() => pool.release(posted.remove(0)),
                    _ => {}
                }
                prop_assert!(posted.iter().all(|c| c.entries().len() == 1 + layout.fragments()));
                prop_assert_eq!(&all_entries(&pool, posted.iter().chain(&packets)), &whole);
            }
            posted.into_iter().chain(packets).for_each(|chain| pool.release(chain));
            prop_assert_eq!(pool.available(), pool.total());
        }
    }
}
