//! What a node does about an address that another member had first.
//!
//! The node marks the address in its entry as yielded, and nobody gives it that address while the
//! mark stands. So the holder keeps the address even when it restarts, and becomes the later of the two.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Instant;

use super::Gossip;
use super::holders::seniority;
use super::wire::Presence;
use crate::link::timers::RESTART;

/// An address that this node has yielded.
#[derive(Clone, Copy)]
pub struct Yielded {
    /// The run that last held the address.
    holder: u64,
    /// When to take the address. None while another member holds it.
    pub until: Option<Instant>,
}

impl Gossip {
    /// Yields the addresses that others hold, and takes those that have become free.
    pub(super) fn review_addresses(&mut self) {
        self.supersede_earlier_runs();
        let addresses = self.me.addresses.iter();
        self.yielded =
            BTreeMap::from_iter(addresses.filter_map(|&it| Some((it, self.yields(it)?))));
        let mut yielded = self.me.addresses.clone();
        yielded.retain(|address| self.yielded.contains_key(address));
        let must_be_later = self.yielded.values().any(|it| self.must_be_later_than(it.holder));
        if must_be_later {
            self.since = Some(self.clock.read(self.now));
        }
        if must_be_later || yielded != self.me.yielded {
            self.me.yielded = yielded;
            self.publish(Presence::Live);
        }
    }

    /// A run that was dated by a clock that is behind seems older than the one that it replaces.
    fn supersede_earlier_runs(&mut self) {
        let seemingly_later = self.since..Some(self.clock.at_start());
        let others = self.holders.other_runs(&self.roster, &self.me);
        if others.iter().any(|it| seemingly_later.contains(&seniority(&self.roster, it.run).0)) {
            self.since = seemingly_later.end;
            self.publish(Presence::Live);
        }
    }

    fn yields(&self, address: IpAddr) -> Option<Yielded> {
        if let Some(holder) = self.holders.holder(&self.roster, address) {
            return (holder != self.me.run).then_some(Yielded { holder, until: None });
        }
        let Yielded { holder, until } = *self.yielded.get(&address)?;
        let until = until.unwrap_or(self.now + RESTART);
        let is_given_up =
            self.roster.live_member(holder).is_some_and(|it| !it.addresses.contains(&address));
        (self.now < until && !is_given_up).then_some(Yielded { holder, until: Some(until) })
    }

    /// Whether `since` alone would favour this node over `holder`. That decides after a partition, and
    /// on nodes that skip the mark. Two nodes that yield to each other would take turns for ever.
    fn must_be_later_than(&self, holder: u64) -> bool {
        let theirs = seniority(&self.roster, holder);
        seniority(&self.roster, self.me.run) < theirs
            && theirs < (Some(self.clock.read(self.now)), self.me.run)
            && self.roster.live_member(holder).is_some_and(|it| it.yielded.is_empty())
    }
}
