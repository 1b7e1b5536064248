//! This node's floating addresses and multicast groups, and telling the peers of them.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::SystemTime;

use super::Node;
use crate::daemon::status::Status;
use crate::lane::message::Command;
use crate::link::announce::{FloatingSet, GroupSet, MAX_CLAIMS, MAX_GROUPS};
use crate::link::control::Record;
use crate::link::wire::Kind;
use crate::routing::{FloatingClaim, is_control_group, link_local};

/// This node's sets. Each serial number rises with each change, and is zero before the first.
#[derive(Default)]
pub(super) struct Own {
    pub floating: FloatingSet,
    pub groups: GroupSet,
    /// The floating addresses on the interface beyond [`MAX_CLAIMS`].
    unclaimed: usize,
    /// Whether gossip has yet to be told of a change.
    pub has_changed: bool,
}

impl Own {
    /// What a new connection is told.
    pub fn records(&self) -> impl Iterator<Item = Record> {
        let floating = (self.floating.serial > 0).then(|| Record::Floating(self.floating.clone()));
        let groups = (self.groups.serial > 0).then(|| Record::Groups(self.groups.clone()));
        floating.into_iter().chain(groups)
    }
}

impl Node {
    /// Takes all addresses that are on the interface, and claims those in `floating`. Call it again
    /// after [`Self::reconfigure`].
    pub fn set_own_addresses(&mut self, all: impl IntoIterator<Item = IpAddr>, clock: SystemTime) {
        let identity = self.config.interface.identity();
        let floats = |&it: &IpAddr| {
            self.peers.may_float(it) && it != identity && it != IpAddr::V6(link_local(identity))
        };
        let addresses = BTreeSet::from_iter(all.into_iter().filter(floats));
        let since_1970 = clock.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        let clock = since_1970.as_millis().try_into().unwrap_or(u64::MAX);
        let own = &mut self.own.floating;
        let claim = |&address: &IpAddr| {
            let standing = own.claims.iter().find(|it| it.address == address).copied();
            let stamp = self.peers.owners.next_stamp(address, clock);
            standing.unwrap_or(FloatingClaim { address, stamp })
        };
        let claims = Vec::from_iter(addresses.iter().take(MAX_CLAIMS).map(claim));
        self.own.unclaimed = addresses.len() - claims.len();
        if claims != own.claims {
            *own = FloatingSet { serial: own.serial + 1, claims };
            self.tell_peers(&Record::Floating(self.own.floating.clone()));
        }
    }

    /// Takes the groups that the interface has joined. With `None`, or too many, it asks for all.
    pub fn set_own_groups(&mut self, joined: Option<Vec<IpAddr>>) {
        let wanted = |joined: Vec<IpAddr>| {
            BTreeSet::from_iter(joined.into_iter().filter(|&it| !is_control_group(it)))
        };
        let groups = joined.map(wanted).filter(|it| it.len() <= MAX_GROUPS).map(Vec::from_iter);
        let own = &mut self.own.groups;
        if groups != own.groups {
            *own = GroupSet { serial: own.serial + 1, groups };
            self.tell_peers(&Record::Groups(self.own.groups.clone()));
        }
    }

    /// Every connection carries the record, since any of them may be stalled.
    fn tell_peers(&mut self, record: &Record) {
        self.own.has_changed = true;
        for conn in self.peers.all().flat_map(|peer| peer.link.current()) {
            let lane = &self.lanes[self.connector.conns[&conn.key].lane];
            lane.commands.send(Command::Send(conn.key, Kind::Control, record.encode()));
        }
    }

    pub(super) fn report_announcements(&self, status: &mut Status) {
        let Own { floating, groups, unclaimed, .. } = &self.own;
        status.floating = floating.claims.iter().map(|it| it.address).collect();
        status.groups.clone_from(&groups.groups);
        status.warnings.extend(self.peers.rival_claims(&floating.claims));
        if *unclaimed > 0 {
            status.warnings.push(format!(
                "a node claims at most {MAX_CLAIMS} floating addresses, and the interface has \
                 {unclaimed} more; route a prefix to this node instead"
            ));
        }
    }
}
