//! This node's floating addresses, multicast groups and keys, and telling the peers of them.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::SystemTime;

use super::Node;
use super::connector::Connector;
use crate::config::{Fingerprint, Key};
use crate::daemon::status::Status;
use crate::lane::message::Command;
use crate::link::announce::{FloatingSet, GroupSet, MAX_CLAIMS, MAX_GROUPS};
use crate::link::control::Record;
use crate::link::peer::ConnKey;
use crate::link::wire::Kind;
use crate::routing::{FloatingClaim, is_control_group, link_local};

#[derive(Default)]
pub(super) struct Own {
    /// Rises with each change of either set, and is zero before the first.
    pub serial: u64,
    pub claims: Vec<FloatingClaim>,
    pub groups: Option<Vec<IpAddr>>,
    /// The floating addresses on the interface beyond [`MAX_CLAIMS`].
    unclaimed: usize,
    /// Whether gossip has yet to be told of a change.
    pub has_changed: bool,
}

impl Own {
    /// Sends both sets on a connection.
    pub fn announce(&self, connector: &Connector, key: ConnKey) {
        let Self { serial: serial @ 1.., claims, groups, .. } = self else { return };
        for record in [
            Record::Floating(FloatingSet { serial: *serial, claims: claims.clone() }),
            Record::Groups(GroupSet { serial: *serial, groups: groups.clone() }),
        ] {
            connector.tell_lane(key, Command::Send(key, Kind::Control, record.encode()));
        }
    }
}

/// Sends the fingerprints of `keys` on a connection, so that the peer can warn before a change of key.
pub(super) fn announce_keys(connector: &Connector, key: ConnKey, keys: &[Key]) {
    if !keys.is_empty() {
        let record = Record::Keys(Fingerprint::of_each(keys));
        connector.tell_lane(key, Command::Send(key, Kind::Control, record.encode()));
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
        let own = &mut self.own;
        let claim = |&address: &IpAddr| {
            let standing = own.claims.iter().find(|it| it.address == address).copied();
            let stamp = self.peers.owners.next_stamp(address, clock);
            standing.unwrap_or(FloatingClaim { address, stamp })
        };
        let claims = Vec::from_iter(addresses.iter().take(MAX_CLAIMS).map(claim));
        own.unclaimed = addresses.len() - claims.len();
        if claims != own.claims {
            own.claims = claims;
            self.tell_peers();
        }
    }

    /// Takes the groups that the interface has joined. With `None`, or too many, it asks for all.
    pub fn set_own_groups(&mut self, joined: Option<Vec<IpAddr>>) {
        let wanted = |joined: Vec<IpAddr>| {
            BTreeSet::from_iter(joined.into_iter().filter(|&it| !is_control_group(it)))
        };
        let groups = joined.map(wanted).filter(|it| it.len() <= MAX_GROUPS).map(Vec::from_iter);
        if groups != self.own.groups {
            self.own.groups = groups;
            self.tell_peers();
        }
    }

    /// Every connection carries the change, since any of them may be stalled.
    fn tell_peers(&mut self) {
        self.own.serial += 1;
        self.own.has_changed = true;
        for conn in self.peers.all().flat_map(|peer| peer.link.current()) {
            self.own.announce(&self.connector, conn.key);
        }
    }

    pub(super) fn report_announcements(&self, status: &mut Status) {
        let Own { claims, groups, unclaimed, .. } = &self.own;
        status.floating = claims.iter().map(|it| it.address).collect();
        status.groups.clone_from(groups);
        status.warnings.extend(self.peers.rival_claims(claims));
        if *unclaimed > 0 {
            status.warnings.push(format!(
                "a node claims at most {MAX_CLAIMS} floating addresses, and the interface has \
                 {unclaimed} more; route a prefix to this node instead"
            ));
        }
    }
}
