//! Which of the peers that could have a destination gets its packets.
//!
//! The answer depends only on the present candidates, and never on the order in which they came.

use std::collections::BTreeMap;
use std::net::IpAddr;

use super::{Change, Destination, PeerId};

/// How well a peer could serve a destination, best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Standing {
    Present,
    /// The peer is absent but expected back, so its packets wait.
    Awaited,
    /// The peer is absent. With no better candidate, the packets are refused in its name.
    Absent,
    /// The peer never gets the destination. Its claim only has to be beaten by the next.
    Lapsed,
}

/// The place of a peer among a destination's candidates. The lowest wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    pub standing: Standing,
    /// For a floating address, the stamp of the claim.
    pub stamp: std::cmp::Reverse<u64>,
    /// Breaks ties in the same way on every node.
    pub identity: Option<IpAddr>,
}

/// All that one peer could have.
pub type Candidacies = BTreeMap<Destination, Rank>;

#[derive(Debug, Default)]
pub struct Owners {
    /// Each list is sorted, and none is empty. Most have one entry.
    candidates: BTreeMap<Destination, Vec<(Rank, PeerId)>>,
}

impl Owners {
    /// Replaces a peer's `old` candidacies with `new` ones. Returns what the lanes must be told.
    pub fn replace(&mut self, peer: PeerId, old: &Candidacies, new: &Candidacies) -> Vec<Change> {
        let mut changes = Vec::new();
        for &destination in old.keys().chain(new.keys().filter(|it| !old.contains_key(it))) {
            match (old.get(&destination), new.get(&destination)) {
                (old, new) if old == new => {}
                (_, new) if destination.has_one_owner() => {
                    let before = self.owner(destination);
                    self.set_rank(destination, peer, new);
                    let after = self.owner(destination);
                    if before != after {
                        changes.extend(before.map(|peer| Change::Remove(peer, destination)));
                        changes.extend(after.map(|peer| Change::Add(peer, destination)));
                    }
                }
                (None, _) => changes.push(Change::Add(peer, destination)),
                (_, None) => changes.push(Change::Remove(peer, destination)),
                (Some(_), Some(_)) => {}
            }
        }
        changes
    }

    fn set_rank(&mut self, of: Destination, peer: PeerId, rank: Option<&Rank>) {
        let candidates = self.candidates.entry(of).or_insert_with(|| Vec::with_capacity(1));
        candidates.retain(|&(_, other)| other != peer);
        candidates.extend(rank.map(|&rank| (rank, peer)));
        candidates.sort();
        if candidates.is_empty() {
            self.candidates.remove(&of);
        }
    }

    /// The candidates, best first.
    pub fn candidates(&self, destination: Destination) -> impl Iterator<Item = (Rank, PeerId)> {
        self.candidates.get(&destination).into_iter().flatten().copied()
    }

    pub fn owner(&self, destination: Destination) -> Option<PeerId> {
        let (rank, peer) = self.candidates(destination).next()?;
        (rank.standing != Standing::Lapsed).then_some(peer)
    }

    /// The floating addresses that any peer claims.
    pub fn floating(&self) -> impl Iterator<Item = IpAddr> {
        self.candidates.keys().filter_map(|destination| match *destination {
            Destination::Floating(address) => Some(address),
            _ => None,
        })
    }

    /// The stamp for a claim made at `clock`, in milliseconds since 1970. It beats every claim that
    /// this node knows, lapsed ones too, so clocks decide only between nodes that never met.
    pub fn next_stamp(&self, address: IpAddr, clock: u64) -> u64 {
        let known = self.candidates(Destination::Floating(address));
        known.map(|(rank, _)| rank.stamp.0.saturating_add(1)).fold(clock, Ord::max)
    }
}
