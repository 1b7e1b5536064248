//! This node's floating addresses and multicast groups, and telling the connected peers of them.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::{Instant, SystemTime};

use super::Node;
use super::connector::Conn;
use crate::daemon::status::Status;
use crate::lane;
use crate::lane::message::ConnKey;
use crate::link::announce::{Claims, MAX_CLAIMS, MAX_GROUPS, Memberships};
use crate::link::control::Record;
use crate::routing::{Change, FloatingClaim, is_control_group, link_local};

/// This node's sets. Each serial number rises with each change, and is zero before the first.
#[derive(Default)]
pub(super) struct Own {
    pub claims: Claims,
    pub memberships: Memberships,
    /// The floating addresses on the interface beyond [`MAX_CLAIMS`].
    unclaimed: usize,
    /// Whether gossip has yet to be told of a change.
    pub has_changed: bool,
}

impl Own {
    /// Tells the peer on a connection that has just been established.
    pub fn send_all(&self, lanes: &[lane::Handle], key: ConnKey, conn: &Conn) {
        if self.claims.serial > 0 {
            conn.send_record(lanes, key, &Record::Claims(self.claims.clone()));
        }
        if self.memberships.serial > 0 {
            conn.send_record(lanes, key, &Record::Memberships(self.memberships.clone()));
        }
    }
}

impl Node {
    /// Gives the lanes changes of the kernel's routes, to be applied together.
    pub fn route(&mut self, changes: &[Change]) {
        self.peers.route(changes);
    }

    /// Takes the claims of the peer with this identity, however they came. Returns whether there is
    /// such a peer. A set that is not newer than the known one is ignored. The claims of a peer
    /// that is down end when it is next polled.
    pub fn set_peer_claims(&mut self, identity: IpAddr, claims: Claims, now: Instant) -> bool {
        let id = self.peers.directory.peer(identity);
        id.map(|id| self.peers.set_claims(id, claims, now)).is_some()
    }

    /// The same for its multicast groups.
    pub fn set_peer_groups(&mut self, identity: IpAddr, memberships: Memberships) -> bool {
        let id = self.peers.directory.peer(identity);
        id.map(|id| self.peers.set_groups(id, memberships)).is_some()
    }

    pub fn own_claims(&self) -> &Claims {
        &self.connector.own.claims
    }

    pub fn own_groups(&self) -> &Memberships {
        &self.connector.own.memberships
    }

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
        let own = &mut self.connector.own;
        let claim = |&address: &IpAddr| {
            let standing = own.claims.claims.iter().find(|it| it.address == address).copied();
            let stamp = self.peers.floating.next_stamp(address, clock);
            standing.unwrap_or(FloatingClaim { address, stamp })
        };
        let claims = Vec::from_iter(addresses.iter().take(MAX_CLAIMS).map(claim));
        own.unclaimed = addresses.len() - claims.len();
        if claims != own.claims.claims {
            own.claims = Claims { serial: own.claims.serial + 1, claims };
            self.tell_peers(&Record::Claims(self.own_claims().clone()));
        }
    }

    /// Takes the groups that the interface has joined. With `None`, or too many, it asks for all.
    pub fn set_own_groups(&mut self, joined: Option<Vec<IpAddr>>) {
        let wanted = |joined: Vec<IpAddr>| {
            BTreeSet::from_iter(joined.into_iter().filter(|&it| !is_control_group(it)))
        };
        let groups = joined.map(wanted).filter(|it| it.len() <= MAX_GROUPS).map(Vec::from_iter);
        let own = &mut self.connector.own.memberships;
        if groups != own.groups {
            *own = Memberships { serial: own.serial + 1, groups };
            self.tell_peers(&Record::Memberships(self.own_groups().clone()));
        }
    }

    /// Every connection carries it, since any of them may be stalled.
    fn tell_peers(&mut self, record: &Record) {
        self.connector.own.has_changed = true;
        for (&key, conn) in &self.connector.conns {
            conn.send_record(&self.lanes, key, record);
        }
    }

    pub(super) fn report_announcements(&self, status: &mut Status) {
        let Own { claims, memberships, unclaimed, .. } = &self.connector.own;
        status.floating = claims.claims.iter().map(|it| it.address).collect();
        status.groups.clone_from(&memberships.groups);
        status.warnings.extend(self.peers.rival_claims(claims));
        if *unclaimed > 0 {
            status.warnings.push(format!(
                "a node claims at most {MAX_CLAIMS} floating addresses, and the interface has \
                 {unclaimed} more; route a prefix to this node instead"
            ));
        }
    }
}
