//! Taking regions out of a pool.
//!
//! A region is first marked as *leaving*. Its memory can still be lent, but lies at the bottom of
//! the stacks, and chains trade it for other memory when asked to. It goes once all of it is free.

use std::sync::Arc;

use super::{Chain, Part, RxPool};
use crate::buffer::{Region, Sge};

/// The place in `parts` of the one that `entry` was cut from.
fn part_of(parts: &[Part], entry: &Sge) -> usize {
    parts.partition_point(|part| part.region.addr() <= entry.addr) - 1
}

fn is_leaving(parts: &[Part], entry: &Sge) -> bool {
    parts[part_of(parts, entry)].leaving
}

impl RxPool {
    /// How many whole receives the regions hold that are not leaving.
    pub fn staying(&self) -> usize {
        self.parts.iter().filter(|part| !part.leaving).map(|part| part.receives).sum()
    }

    /// Marks regions as leaving, the largest first, as long as `keep` receives stay.
    pub fn mark_surplus(&mut self, keep: usize) {
        let mut staying = self.staying();
        let largest = |part: &&mut Part| part.receives;
        while let Some(part) = (self.parts.iter_mut())
            .filter(|part| !part.leaving && staying >= keep + part.receives)
            .max_by_key(largest)
        {
            part.leaving = true;
            staying -= part.receives;
        }
    }

    /// Makes every region stay.
    pub fn unmark(&mut self) {
        for part in &mut self.parts {
            part.leaving = false;
        }
    }

    pub fn holds_leaving(&self, chain: &Chain) -> bool {
        self.check(chain);
        chain.entries().iter().any(|entry| is_leaving(&self.parts, entry))
    }

    /// Trades the leaving memory of `chain` for free memory that stays, as far as there is some.
    /// The chain's bytes are lost.
    pub fn trade_leaving(&mut self, chain: &mut Chain) {
        self.check(chain);
        for (at, entry) in chain.entries[..chain.len].iter_mut().enumerate() {
            let (free, searched) = match at {
                0 => (&mut self.heads, &mut self.heads_searched),
                _ => (&mut self.fragments, &mut self.fragments_searched),
            };
            while is_leaving(&self.parts, entry)
                && let Some(other) = free.get_mut(*searched)
            {
                *searched += 1;
                if !is_leaving(&self.parts, other) {
                    std::mem::swap(entry, other);
                }
            }
        }
    }

    /// Removes the leaving regions that are wholly free, as long as `keep` receives are left. No
    /// chain refers to the regions that it returns.
    pub fn remove_leaving(&mut self, keep: usize) -> Vec<Arc<Region>> {
        let mut free = vec![0; self.parts.len()];
        for entry in self.heads.iter().chain(&self.fragments) {
            free[part_of(&self.parts, entry)] += 1;
        }
        let entries_of_a_receive = 1 + self.layout.fragments();
        let goes = Vec::from_iter(self.parts.iter().zip(free).map(|(part, free)| {
            let goes = part.leaving
                && free == part.receives * entries_of_a_receive
                && self.receives >= keep + part.receives;
            self.receives -= if goes { part.receives } else { 0 };
            goes
        }));
        for stack in [&mut self.heads, &mut self.fragments] {
            stack.retain(|entry| !goes[part_of(&self.parts, entry)]);
            let staying = Vec::from_iter(stack.extract_if(.., |it| !is_leaving(&self.parts, it)));
            stack.extend(staying);
        }
        (self.heads_searched, self.fragments_searched) = (0, 0);
        let mut goes = goes.into_iter();
        self.parts.extract_if(.., |_| goes.next() == Some(true)).map(|part| part.region).collect()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::buffer::Layout;

    fn grow(pool: &mut RxPool, receives: usize) {
        let region = Arc::new(Region::new(receives * pool.layout.capacity()).unwrap());
        // SAFETY: the region is new.
        unsafe { pool.grow(region, 7) };
    }

    #[test]
    fn a_region_stays_until_its_last_entry_is_traded() {
        let mut pool = RxPool::new(Layout::new(4096, 32, 0));
        grow(&mut pool, 2);
        grow(&mut pool, 8);
        let mut chain = pool.take().unwrap();
        pool.mark_surplus(2);
        assert!(pool.holds_leaving(&chain) && pool.remove_leaving(2).is_empty());
        assert_eq!((pool.staying(), pool.available()), (2, 9));
        pool.trade_leaving(&mut chain);
        assert!(pool.remove_leaving(3).is_empty());
        assert_eq!((pool.remove_leaving(2).len(), pool.total(), pool.available()), (1, 2, 1));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn each_entry_has_one_owner_and_lies_in_a_region_of_the_pool(
            entries in 1usize..=17,
            steps in prop::collection::vec((0..9u8, 0..12usize), 1..100),
        ) {
            let mut pool = RxPool::new(Layout::new(4096, entries, 0));
            let mut lent: Vec<Chain> = Vec::new();
            for (step, n) in steps {
                let at = n % lent.len().max(1);
                match step {
                    0 => grow(&mut pool, 1 + n % 3),
                    1 => lent.extend(pool.take()),
                    2 => lent.extend(pool.take_head()),
                    3 if !lent.is_empty() => pool.release(lent.remove(at)),
                    4 | 5 if !lent.is_empty() => pool.trade_leaving(&mut lent[at]),
                    6 => pool.mark_surplus(n),
                    7 if n == 0 => pool.unmark(),
                    _ => drop(pool.remove_leaving(n % 3)),
                }
                let all = pool.heads.iter().chain(&pool.fragments);
                let mut all = Vec::from_iter(all.chain(lent.iter().flat_map(Chain::entries)));
                all.sort_by_key(|entry| entry.addr);
                prop_assert_eq!(all.len(), pool.total() * (1 + pool.layout.fragments()));
                prop_assert!(all.windows(2).all(|w| w[0].addr + u64::from(w[0].length) <= w[1].addr));
                for entry in all {
                    let region = &pool.parts[part_of(&pool.parts, entry)].region;
                    prop_assert!(entry.addr < region.addr() + region.size() as u64);
                }
                let head = pool.layout.head();
                prop_assert!(lent.iter().all(|chain| chain.entries[0].length as usize == head));
            }
        }
    }
}
