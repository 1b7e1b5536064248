//! Which peers a multicast packet goes to.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use super::{Change, Destination, PeerId};

/// Whether every peer gets this group's packets, joined or not: 224.0.0.0/24 and ff02::/16.
/// Routing protocols and the membership reports themselves use these.
#[inline]
pub fn is_control_group(group: IpAddr) -> bool {
    match group {
        IpAddr::V4(v4) => matches!(v4.octets(), [224, 0, 0, _]),
        IpAddr::V6(v6) => v6.segments()[0] == 0xff02,
    }
}

#[derive(Debug, Default)]
pub struct Groups {
    /// Peers choose these keys, so they are not hashed.
    members: BTreeMap<IpAddr, BTreeSet<PeerId>>,
    /// None of these is among the members of a group.
    in_every_group: BTreeSet<PeerId>,
}

impl Groups {
    pub fn apply(&mut self, change: &Change) {
        match *change {
            Change::Add(peer, Destination::EveryGroup) => _ = self.in_every_group.insert(peer),
            Change::Remove(peer, Destination::EveryGroup) => _ = self.in_every_group.remove(&peer),
            Change::Add(peer, Destination::Group(group)) => {
                self.members.entry(group).or_default().insert(peer);
            }
            Change::Remove(peer, Destination::Group(group)) => {
                let members = self.members.entry(group).or_default();
                members.remove(&peer);
                if members.is_empty() {
                    self.members.remove(&group);
                }
            }
            _ => {}
        }
    }

    #[inline]
    pub fn listeners(&self, group: IpAddr) -> impl Iterator<Item = PeerId> {
        self.members.get(&group).into_iter().flatten().chain(&self.in_every_group).copied()
    }
}
