//! The learning table of Ethernet mode: where each MAC address was last seen.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use arrayvec::ArrayVec;
use rustc_hash::FxHashMap;

use super::PeerId;
use crate::packet::VlanMac;

/// The most addresses that are learnt on one side.
pub const MAX_MACS: usize = 4096;
/// An address that has sent nothing for this long is forgotten.
pub const AGE_LIMIT: Duration = Duration::from_secs(300);
/// The entries that one sweep looks at, and the least time between two.
const SWEEP: usize = 1024;
const SWEEP_PAUSE: Duration = Duration::from_millis(100);

/// Where a frame has come from: what a port is to a switch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Side {
    /// This node's TAP.
    Local,
    Peer(PeerId),
}

/// The side on which an address was seen. `None` means that the side is no longer known.
#[derive(Clone, Copy, Debug)]
pub struct MacUpdate {
    pub mac: VlanMac,
    pub side: Option<Side>,
    pub when: Instant,
}

#[derive(Debug, Default)]
pub struct MacTable {
    /// Peers choose these keys, so they are not hashed.
    entries: BTreeMap<VlanMac, (Side, Instant)>,
    counts: FxHashMap<Side, usize>,
    /// Where and when the next sweep starts.
    cursor: VlanMac,
    next_sweep: Option<Instant>,
}

impl MacTable {
    /// The side that has `mac`, and when it was last seen there.
    #[inline]
    pub fn get(&self, mac: VlanMac, now: Instant) -> Option<(Side, Instant)> {
        self.entries.get(&mac).copied().filter(|&(_, seen)| now < seen + AGE_LIMIT)
    }

    pub fn count(&self, side: Side) -> usize {
        self.counts.get(&side).copied().unwrap_or(0)
    }

    pub fn all(&self, now: Instant) -> impl Iterator<Item = (VlanMac, Side, Instant)> {
        let all = self.entries.iter().map(|(&mac, &(side, seen))| (mac, side, seen));
        all.filter(move |&(_, _, seen)| now < seen + AGE_LIMIT)
    }

    /// Takes an update, unless it has a later one. A side that is at its bound gains no address.
    pub fn apply(&mut self, MacUpdate { mac, side, when }: MacUpdate) {
        match self.entries.get_mut(&mac) {
            Some((_, seen)) if *seen > when => return,
            Some((holder, seen)) if Some(*holder) == side => return *seen = when,
            _ => self.remove(mac),
        }
        if let Some(side) = side.filter(|&side| self.count(side) < MAX_MACS) {
            self.entries.insert(mac, (side, when));
            *self.counts.entry(side).or_default() += 1;
        }
    }

    fn remove(&mut self, mac: VlanMac) {
        let Some((side, _)) = self.entries.remove(&mac) else { return };
        match self.counts.get_mut(&side) {
            Some(count @ 2..) => *count -= 1,
            _ => _ = self.counts.remove(&side),
        }
    }

    /// Frees the aged entries among the next few. Call it at least once a second.
    #[inline]
    pub fn sweep(&mut self, now: Instant) {
        if self.next_sweep.is_none_or(|due| now >= due) {
            self.sweep_now(now);
        }
    }

    #[inline(never)]
    fn sweep_now(&mut self, now: Instant) {
        let mut rest = self.entries.range(self.cursor..);
        let aged = rest.by_ref().take(SWEEP).filter(|(_, (_, seen))| now >= *seen + AGE_LIMIT);
        let aged: ArrayVec<_, SWEEP> = aged.map(|(&mac, _)| mac).collect();
        self.cursor = rest.next().map(|(&mac, _)| mac).unwrap_or_default();
        self.next_sweep = Some(now + SWEEP_PAUSE);
        for mac in aged {
            self.remove(mac);
        }
    }
}
