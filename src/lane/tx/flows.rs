//! Whose turn it is among one connection's flows: deficit round robin, with sparse flows first
//! (RFC 8290).
//!
//! A flow earns a quantum of bytes in each round. It is *sparse* while its packets find its queue
//! empty and fit into what it has earned; those go ahead of the round.

use std::collections::VecDeque;

use rustc_hash::{FxBuildHasher, FxHashMap};
use slab::Slab;

use super::codel::Codel;
use super::packet::Usage;

/// Flows whose hashes are equal modulo this share a queue. It bounds a connection's records.
const QUEUES: u32 = 16_384;
/// More than any jumbo frame, so that only offloaded frames are too large to be sparse.
pub const QUANTUM: usize = 16 << 10;

/// What tells one connection's flow queues apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FlowKey(u32);

impl FlowKey {
    pub fn new(hash: u32) -> Self {
        Self(hash % QUEUES)
    }

    /// How much the flow prefers the connection with this number. A flow takes the one that it
    /// prefers most, so it moves only off a connection that goes, or onto one that comes.
    pub fn preference(self, number: usize) -> u64 {
        let mut bits = u64::from(self.0) << 32 | number as u64;
        for _ in 0..2 {
            bits = (bits ^ bits >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        }
        bits
    }
}

pub struct Flow {
    pub key: FlowKey,
    /// The flow's oldest and newest packet, which are linked.
    pub ends: Option<(usize, usize)>,
    pub usage: Usage,
    pub codel: Codel,
    /// The bytes that the flow may still send in this round. Negative after a large packet.
    deficit: isize,
    is_listed_sparse: bool,
}

impl Flow {
    pub fn charge(&mut self, len: usize) {
        self.deficit -= len.cast_signed();
    }
}

/// A flow stays after its last packet until the round reaches it, so that it cannot earn more by
/// leaving and coming back.
pub struct Flows {
    flows: Slab<Flow>,
    by_key: FxHashMap<FlowKey, usize>,
    /// Every flow, in the order of their turns.
    round: VecDeque<usize>,
    /// The flows that go first.
    sparse: VecDeque<usize>,
}

impl Flows {
    /// Memory is allocated again only when more flows have packets at once than ever before.
    pub fn new() -> Self {
        const USUAL: usize = 8;
        Self {
            flows: Slab::with_capacity(USUAL),
            by_key: FxHashMap::with_capacity_and_hasher(2 * USUAL, FxBuildHasher),
            round: VecDeque::with_capacity(USUAL),
            sparse: VecDeque::with_capacity(USUAL),
        }
    }

    /// The flow that a packet of `len` bytes is about to join.
    pub fn join(&mut self, key: FlowKey, len: usize) -> &mut Flow {
        let index = *self.by_key.entry(key).or_insert_with(|| {
            let index = self.flows.insert(Flow {
                key,
                ends: None,
                usage: Usage::default(),
                codel: Codel::default(),
                deficit: QUANTUM.cast_signed(),
                is_listed_sparse: false,
            });
            self.round.push_back(index);
            index
        });
        let flow = &mut self.flows[index];
        if flow.ends.is_none() && len.cast_signed() <= flow.deficit && !flow.is_listed_sparse {
            flow.is_listed_sparse = true;
            self.sparse.push_back(index);
        }
        flow
    }

    /// The sparse flow that sends next. `head_len` gives the length of a flow's oldest packet.
    pub fn next_sparse(&mut self, head_len: impl Fn(&Flow) -> Option<usize>) -> Option<usize> {
        loop {
            let index = *self.sparse.front()?;
            let flow = &mut self.flows[index];
            if head_len(flow).is_some_and(|len| len.cast_signed() <= flow.deficit) {
                return Some(index);
            }
            flow.is_listed_sparse = false;
            self.sparse.pop_front();
        }
    }

    /// The flow that sends next, once [`Self::next_sparse`] has found none.
    pub fn next_in_round(&mut self) -> Option<usize> {
        debug_assert!(self.sparse.is_empty());
        loop {
            let index = *self.round.front()?;
            let flow = &mut self.flows[index];
            if flow.deficit <= 0 {
                flow.deficit += QUANTUM.cast_signed();
                self.round.rotate_left(1);
            } else if flow.ends.is_some() {
                return Some(index);
            } else {
                self.by_key.remove(&self.flows.remove(index).key);
                self.round.pop_front();
            }
        }
    }

    pub fn find(&self, key: FlowKey) -> Option<usize> {
        self.by_key.get(&key).copied()
    }

    pub fn get_mut(&mut self, index: usize) -> &mut Flow {
        &mut self.flows[index]
    }

    /// The flow at a place in the round, with its index.
    pub fn at(&self, place: usize) -> (usize, &Flow) {
        (self.round[place], &self.flows[self.round[place]])
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = (usize, &Flow)> {
        (0..self.round.len()).map(|place| self.at(place))
    }

    /// Forgets every flow, none of which has a packet. With nobody waiting, nobody is owed a turn.
    pub fn clear(&mut self) {
        self.sparse.clear();
        for index in self.round.drain(..) {
            self.by_key.remove(&self.flows.remove(index).key);
        }
    }
}
