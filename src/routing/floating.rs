//! Which of the peers that claim a floating address gets its packets.

use std::collections::BTreeMap;
use std::net::IpAddr;

use super::{Change, Claim, PeerId};

/// A node's word that it has a floating address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FloatingClaim {
    pub address: IpAddr,
    /// The highest wins. See [`Floating::next_stamp`].
    pub stamp: u64,
}

/// The peers' standing claims.
#[derive(Debug, Default)]
pub struct Floating {
    /// In the order of their stamps, and then of their arrival. No list is empty.
    claims: BTreeMap<IpAddr, Vec<(u64, PeerId)>>,
}

impl Floating {
    /// Replaces a peer's `old` claims with `new` ones. Returns what the lanes must be told.
    pub fn replace(
        &mut self,
        peer: PeerId,
        old: &[FloatingClaim],
        new: &[FloatingClaim],
    ) -> Vec<Change> {
        let mut changes = Vec::new();
        for claim in old.iter().filter(|it| !new.contains(it)) {
            self.edit(claim.address, &mut changes, |claims| claims.retain(|it| it.1 != peer));
        }
        for claim in new.iter().filter(|it| !old.contains(it)) {
            self.edit(claim.address, &mut changes, |claims| {
                let place = claims.partition_point(|it| it.0 <= claim.stamp);
                claims.insert(place, (claim.stamp, peer));
            });
        }
        changes
    }

    /// The peers that claim `address`, the newest claim first.
    pub fn claimants(&self, address: IpAddr) -> impl Iterator<Item = PeerId> {
        self.claims.get(&address).into_iter().flatten().rev().map(|&(_, peer)| peer)
    }

    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.claims.keys().copied()
    }

    /// The stamp for a claim made at `clock`, in milliseconds since 1970. It beats every claim that
    /// this node knows, so clocks decide only between nodes that had not heard of each other.
    pub fn next_stamp(&self, address: IpAddr, clock: u64) -> u64 {
        let newest = self.claims.get(&address).and_then(|claims| claims.last());
        newest.map_or(clock, |&(stamp, _)| clock.max(stamp.saturating_add(1)))
    }

    fn edit(
        &mut self,
        address: IpAddr,
        changes: &mut Vec<Change>,
        change: impl FnOnce(&mut Vec<(u64, PeerId)>),
    ) {
        let claims = self.claims.entry(address).or_default();
        let before = claims.last().map(|&(_, peer)| peer);
        change(claims);
        let after = claims.last().map(|&(_, peer)| peer);
        if before != after {
            changes.extend(before.map(|peer| Change::Remove(peer, Claim::Floating(address))));
            changes.extend(after.map(|peer| Change::Add(peer, Claim::Floating(address))));
        }
        if after.is_none() {
            self.claims.remove(&address);
        }
    }
}
