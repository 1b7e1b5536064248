//! The members' prefixes that the kernel routes into the tunnel, those of absent members included.
//!
//! A member is absent after it has come to be refused, and after this node's own start or new run
//! until it is heard again. With encryption its prefixes stay until it returns or is forgotten, so
//! that their packets leave by no other route. Without, they stay only until this node has caught up
//! with the cluster.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::Members;
use crate::cluster::{FORGET, MAX_MEMBERS, Member};
use crate::config::Config;
use crate::daemon::node::Node;
use crate::daemon::node::peer::Peer;
use crate::host::is_default;
use crate::schedule::Schedule;

/// How long the endpoint of a node that has said hello stays out of the tunnel. A node that joins
/// is a member by then.
const GREETING: Duration = Duration::from_secs(10);
const MAX_GREETERS: usize = 256;

/// What a cluster needs of the kernel's routes. A daemon passes it on to the next.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClusterRoutes {
    pub members: Vec<MemberRoutes>,
    /// The addresses of the host names in `join`. The name server may lie behind an absent gateway.
    pub seeds: BTreeMap<String, Vec<IpAddr>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MemberRoutes {
    /// None for routes that were found in the kernel, with no record of their member.
    pub identity: Option<IpAddr>,
    pub prefixes: Vec<IpNet>,
    /// They stay out of the tunnel, so that the member can return.
    pub endpoints: Vec<IpAddr>,
}

/// Whether two prefixes are equal, taking either half of a default route for the whole.
pub fn is_same_prefix(a: IpNet, b: IpNet) -> bool {
    a == b || is_default(a) && is_default(b) && a.addr().is_ipv4() == b.addr().is_ipv4()
}

#[derive(Default)]
pub(super) struct Absent {
    members: BTreeMap<Option<IpAddr>, MemberRoutes>,
    /// When each is forgotten.
    expiry: Schedule<Option<IpAddr>>,
}

impl Absent {
    pub fn insert(&mut self, routes: MemberRoutes, now: Instant) {
        if self.members.len() >= MAX_MEMBERS {
            self.forget_next(now + FORGET);
        }
        self.expiry.set(routes.identity, now + FORGET);
        self.members.insert(routes.identity, routes);
    }

    /// A member that is heard speaks for itself. One that is refused gets no prefix, and can only
    /// withdraw those that it had. Returns whether anything changes.
    pub fn heard(&mut self, member: &Member, is_refused: bool) -> bool {
        if is_refused {
            let Some(routes) = self.members.get_mut(&Some(member.identity())) else { return false };
            return routes.prefixes.extract_if(.., |it| !member.advertise.contains(it)).count() > 0;
        }
        let mut has_changed = self.remove(Some(member.identity()));
        if let Some(unclaimed) = self.members.get_mut(&None) {
            let is_claimed = |prefix| member.advertise.iter().any(|&it| is_same_prefix(it, prefix));
            has_changed |= unclaimed.prefixes.extract_if(.., |it| is_claimed(*it)).count() > 0;
            if unclaimed.prefixes.is_empty() {
                self.remove(None);
            }
        }
        has_changed
    }

    /// Forgets the member that has been absent for longest, if it is due. Returns whether it did.
    pub fn forget_next(&mut self, now: Instant) -> bool {
        self.expiry.pop_due(now).is_some_and(|identity| self.remove(identity))
    }

    /// Returns whether there was any.
    pub fn forget_all(&mut self) -> bool {
        !std::mem::take(self).members.is_empty()
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.expiry.next_time()
    }

    /// Returns whether the member was among them.
    pub fn remove(&mut self, identity: Option<IpAddr>) -> bool {
        self.expiry.remove(identity);
        self.members.remove(&identity).is_some()
    }
}

impl Members {
    /// What a member's peer needs, if anything. A gateway on standby has its prefixes too.
    pub(super) fn routes_of(&self, config: &Config, peer: &Peer) -> Option<MemberRoutes> {
        let endpoints = peer.link.settings().endpoints.iter().filter_map(|it| it.host.ip());
        let may_need_pin = endpoints.clone().any(|it| self.may_need_pin(config, it));
        (may_need_pin || !peer.entry.advertised.is_empty()).then(|| MemberRoutes {
            identity: peer.entry.member,
            prefixes: peer.entry.advertised.clone(),
            endpoints: endpoints.collect(),
        })
    }

    /// Keeps the way open to a node that says hello. It may be a gateway that returns at a new
    /// address inside its own prefix, and would then never get the answer.
    pub(super) fn greeted(&mut self, endpoint: IpAddr, moved: &mut BTreeSet<IpAddr>, now: Instant) {
        if self.greeters.count() < MAX_GREETERS {
            moved.extend((!self.greeters.remove(endpoint)).then_some(endpoint));
            self.greeters.set(endpoint, now + GREETING);
        }
    }

    /// Drops the absent members and the greeters whose time is up.
    pub(super) fn expire_routes(&mut self, moved: &mut BTreeSet<IpAddr>, now: Instant) {
        while self.absent.forget_next(now) {
            self.routes_changed = true;
        }
        moved.extend(std::iter::from_fn(|| self.greeters.pop_due(now)));
    }

    fn may_need_pin(&self, config: &Config, endpoint: IpAddr) -> bool {
        let mut accepted = config.cluster.iter().flat_map(|it| &it.accept);
        self.listed.covers(endpoint) || accepted.any(|it| it.contains(&endpoint))
    }

    /// `routes` without the prefixes that `config` does not accept.
    fn accepted(&self, config: &Config, routes: &MemberRoutes) -> MemberRoutes {
        let mut routes = routes.clone();
        routes.prefixes.retain(|&prefix| self.listed.accepts(config, prefix));
        routes
    }
}

impl Node {
    /// Whether the kernel's routes for the members may have to change, since the last call.
    pub fn take_route_change(&mut self) -> bool {
        std::mem::take(&mut self.members.routes_changed)
    }

    /// The [learnt endpoints](Self::learnt_endpoints) that have come or gone since the last call.
    pub fn take_moved_endpoints(&mut self) -> BTreeSet<IpAddr> {
        std::mem::take(&mut self.peers.moved_endpoints)
    }

    pub fn cluster_routes(&self) -> ClusterRoutes {
        let Self { members, config, peers, .. } = self;
        let known = members.peers.values().filter_map(|&id| members.routes_of(config, &peers[id]));
        let absent = members.absent.members.values().map(|it| members.accepted(config, it));
        let seeds = Self::seed_names(config).filter_map(|name| {
            let known = self.names.get(name)?;
            Some((name.into(), [&known.addresses[..], &known.inherited].concat()))
        });
        ClusterRoutes { members: known.chain(absent).collect(), seeds: seeds.collect() }
    }

    /// The members' addresses in the tunnel.
    pub fn member_addresses(&self) -> impl Iterator<Item = &IpNet> {
        self.members.peers.values().flat_map(|&id| &self.peers[id].entry.allowed_ips)
    }

    /// The underlay addresses that the node talks to, whether the config gives them or not: those of
    /// host names, of `join`, of members, of callers, and of nodes that are joining.
    pub fn learnt_endpoints(&self) -> impl Iterator<Item = IpAddr> {
        let peers = self.peers.all().flat_map(|peer| &peer.underlay).copied();
        let seeds = self.seeds().into_iter().map(|it| it.ip());
        peers.chain(seeds).chain(self.members.greeters.keys())
    }

    /// Takes what the daemon before this one has left. Its members count as absent.
    pub fn inherit_routes(&mut self, mut routes: ClusterRoutes, now: Instant) {
        if self.config.cluster.is_none() {
            return;
        }
        for name in Self::seed_names(&self.config) {
            self.names.entry(name).inherited.extend(routes.seeds.remove(name).unwrap_or_default());
        }
        for member in &routes.members {
            let member = self.members.accepted(&self.config, member);
            if member.identity.is_some() || !member.prefixes.is_empty() {
                self.members.absent.insert(member, now);
            }
        }
    }
}
