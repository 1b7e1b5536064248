//! A peer for each other member of the `[cluster]`.
//!
//! [`Gossip`] alone stores the members. A change of a member or of the config only marks the member.
//! [`Members::refresh`] then derives its peer anew.

mod admission;
mod endpoints;
mod join;
mod report;
mod routes;

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::time::Instant;

use ipnet::IpNet;

use self::admission::{Admission, Listed, name_of};
use self::routes::Absent;
pub use self::routes::{ClusterRoutes, MemberRoutes, is_same_prefix};
use super::peer::{Entry, Peer};
use super::peers::PeerTable;
use crate::cluster::{CannotForget, Contact, Event, Gossip, Member, Presence};
use crate::config::{Config, MAX_ETHERNET_PEERS};
use crate::host::HostAddress;
use crate::link::dial::Dialer;
use crate::link::handshake::Identity;
use crate::link::peer::{Input, Liveness, PeerState, Settings};
use crate::link::refusal::Refusal;
use crate::routing::PeerId;
use crate::schedule::Schedule;

#[derive(Default)]
pub(super) struct Members {
    /// None without `[cluster]`, and until this node has an address to give out.
    gossip: Option<Gossip>,
    /// When this node last began to look for the cluster.
    joining_since: Option<Instant>,
    /// Whether this node knows all members, or has stopped waiting for that.
    pub has_joined: bool,
    /// Whether there has been gossip. Its run cannot be used again.
    has_had_run: bool,
    /// The members to look for when gossip next starts.
    contacts: Vec<Contact>,
    /// Whether a reload has replaced all of `join`, which may have moved the node to another cluster.
    has_new_seeds: bool,
    /// The last words of gossip that has ended.
    farewells: Vec<(SocketAddr, Vec<u8>)>,

    listed: Listed,
    /// The host's addresses when the peers were derived.
    local: Vec<HostAddress>,
    /// By identity, the members that are peers, and why those are refused that are.
    peers: BTreeMap<IpAddr, PeerId>,
    refused: BTreeMap<IpAddr, String>,
    /// The members that have changed since their last refresh.
    changed: BTreeSet<IpAddr>,

    absent: Absent,
    /// The endpoints that have lately said hello, and until when each keeps a pin.
    greeters: Schedule<IpAddr>,
    /// Whether the kernel's routes for the members have to be brought up to date.
    routes_changed: bool,
}

impl Members {
    pub fn deadline(&self) -> Option<Instant> {
        let gossip = self.gossip.as_ref().and_then(Gossip::deadline);
        let all = [gossip, self.joining_until(), self.absent.deadline(), self.greeters.next_time()];
        all.into_iter().flatten().min()
    }

    pub fn member(&self, identity: IpAddr) -> Option<(Member, Presence)> {
        self.gossip.as_ref()?.member(identity)
    }

    /// Whether this node takes part in a cluster.
    pub fn is_on(&self) -> bool {
        self.gossip.is_some()
    }

    pub fn forget(&mut self, identity: IpAddr, now: Instant) -> Option<Result<(), CannotForget>> {
        Some(self.gossip.as_mut()?.forget(identity, now))
    }

    fn identities(&self) -> Vec<IpAddr> {
        self.gossip.iter().flat_map(Gossip::identities).collect()
    }

    /// Checks a node that would be the peer for `member`, if that is one. Gossip has settled which
    /// node has a member's identity.
    pub fn admit(&self, member: Option<IpAddr>, who: &Identity, at: IpAddr) -> Result<(), Refusal> {
        let Some(identity) = member else { return Ok(()) };
        match self.member(identity).filter(|_| identity == who.address()) {
            Some((it, _)) if it.run == who.instance() || it.endpoints.contains(&at) => Ok(()),
            Some((it, _)) => Err(Refusal::Duplicate { connected: it.endpoints[0], caller: at }),
            None => Err(Refusal::UnknownPeer),
        }
    }

    /// Takes a config that the peer table already has. Of the listed peers that it has `dropped`,
    /// those that are members keep their connections.
    pub fn reconfigure(
        &mut self,
        config: &Config,
        peers: &mut PeerTable,
        dropped: BTreeSet<PeerId>,
        now: Instant,
    ) {
        self.peers.retain(|_, id| peers[*id].entry.member.is_some());
        for id in dropped {
            let is_free = |it: &IpAddr| !self.peers.contains_key(it) && self.member(*it).is_some();
            match peers[id].identity.filter(is_free) {
                Some(identity) => {
                    peers[id].entry.member = Some(identity);
                    self.peers.insert(identity, id);
                }
                None => peers.remove(id, now),
            }
        }
        self.listed = Listed::new(peers);
        self.mark_all();
        if config.cluster.is_none() {
            self.routes_changed |= self.absent.forget_all();
        }
    }

    /// Runs the timers, and handles up to `budget` events. Returns whether there was any.
    pub fn poll(
        &mut self,
        config: &Config,
        peers: &mut PeerTable,
        budget: usize,
        now: Instant,
    ) -> bool {
        self.expire_routes(&mut peers.moved_endpoints, now);
        self.has_joined |= self.joining_until().is_some_and(|until| now >= until);
        let Some(gossip) = &mut self.gossip else { return false };
        if gossip.deadline().is_some_and(|due| due <= now) {
            gossip.poll(now);
        }
        let events = Vec::from_iter(std::iter::from_fn(|| gossip.next_event()).take(budget));
        let knows_all_members = gossip.has_caught_up() && events.len() < budget;
        for identity in gossip.take_forgotten() {
            self.routes_changed |= self.absent.remove(Some(identity));
        }
        for event in &events {
            self.handle(peers, event, now);
        }
        self.has_joined |= knows_all_members;
        if knows_all_members && !config.encrypts() {
            self.routes_changed |= self.absent.forget_all();
        }
        !events.is_empty()
    }

    fn handle(&mut self, peers: &mut PeerTable, event: &Event, now: Instant) {
        let (identity, for_listed) = match *event {
            // A listed peer that has this node as a member makes no call of its own after a restart.
            Event::Up(ref it) => (it.identity(), Some(Input::Redial(Dialer::reset_backoff))),
            Event::Left(identity) => (identity, Some(Input::Left)),
            Event::Silent(identity) | Event::Forgotten(identity) => (identity, None),
            Event::Conflict(ref conflict) => return log::warn!("{}", self.describe(conflict)),
        };
        self.changed.insert(identity);
        if let (Some(input), Some(id)) = (for_listed, peers.directory.peer(identity))
            && peers.get(id).is_some_and(|it| it.entry.member.is_none())
        {
            peers.handle(id, input, now);
        }
    }

    /// Refreshes changed members up to one that is a peer, and gives that peer or another changed one.
    pub fn next_changed(
        &mut self,
        config: &Config,
        peers: &mut PeerTable,
        now: Instant,
    ) -> Option<PeerId> {
        while let Some(identity) = self.changed.pop_first() {
            if let Some(id) = self.refresh(config, peers, identity, now) {
                return Some(id);
            }
        }
        let id = peers.changed.pop_first()?;
        match peers.get(id).map(|peer| (peer.entry.member, peer.identity)) {
            Some((Some(member), _)) => _ = self.refresh(config, peers, member, now),
            Some((None, identity)) => {
                peers.review_announcements(id, None, now);
                self.changed.extend(identity.filter(|it| self.refused.contains_key(it)));
            }
            None => {}
        }
        Some(id)
    }

    /// A listed peer has new addresses, which decide whether it is one of the members in its `prefixes`.
    pub fn listed_peer_moved(&mut self, prefixes: &[IpNet]) {
        let is_inside = |identity: &IpAddr| prefixes.iter().any(|net| net.contains(identity));
        self.changed.extend(self.identities().into_iter().filter(is_inside));
    }

    fn mark_all(&mut self) {
        self.changed.extend(self.identities());
        self.changed.extend(self.peers.keys().chain(self.refused.keys()));
    }

    /// Makes a member's peer what gossip and the config now call for, and gives that peer.
    fn refresh(
        &mut self,
        config: &Config,
        peers: &mut PeerTable,
        identity: IpAddr,
        now: Instant,
    ) -> Option<PeerId> {
        let known = self.member(identity);
        let old_id = self.peers.remove(&identity);
        let old_refusal = self.refused.remove(&identity);
        let old_routes = old_id.and_then(|id| self.routes_of(config, &peers[id]));
        let had_place = old_id.is_some_and(|id| takes_place(&peers[id]));
        let admission = known.as_ref().map(|it| self.admission(config, peers, it, had_place));
        let live = known.as_ref().filter(|it| it.1 == Presence::Live).map(|it| &it.0);

        match (admission, &known) {
            (Some(Admission::Peer(entry, settings)), Some((member, _))) => {
                if old_id.is_none() {
                    log::info!("member {} has joined as {identity}", entry.name);
                }
                let id = set_peer(config, peers, old_id, entry, settings, now);
                peers.review_announcements(id, Some(member), now);
                peers.set_gossip_address(
                    id,
                    self.gossip.as_ref().and_then(|it| it.heard_at(member)),
                );
                self.peers.insert(identity, id);
            }
            (admission, _) => {
                if let Some(id) = old_id {
                    log::info!("member {} is gone", peers[id].entry.name);
                    peers.remove(id, now);
                }
                let may_return =
                    self.gossip.is_none() || matches!(admission, Some(Admission::Refused(_)));
                if let Some(routes) = old_routes.clone().filter(|_| may_return) {
                    self.absent.insert(routes, now);
                }
                if let (Some(Admission::Refused(why)), Some(member)) = (admission, live) {
                    let text = format!("member {}: {why}", name_of(member));
                    if old_refusal.as_ref() != Some(&text) {
                        log::warn!("{text}");
                    }
                    self.refused.insert(identity, text);
                }
            }
        }
        let id = self.peers.get(&identity).copied();
        let peer = id.map(|id| &peers[id]);
        self.routes_changed |= old_routes != peer.and_then(|it| self.routes_of(config, it));
        if let Some(member) = live {
            self.routes_changed |= self.absent.heard(member, self.refused.contains_key(&identity));
        }
        if config.interface.is_ethernet() && had_place && !peer.is_some_and(takes_place) {
            self.changed.extend(self.refused.keys());
        }
        if let Some(gossip) = &mut self.gossip {
            gossip.set_connected(identity, peer.is_some_and(|it| it.link.works()));
        }
        id
    }

    fn admission(
        &self,
        config: &Config,
        peers: &PeerTable,
        known: &(Member, Presence),
        has_place: bool,
    ) -> Admission {
        let is_full = config.interface.is_ethernet()
            && known.1 == Presence::Live
            && !has_place
            && peers.all().filter(|it| takes_place(it)).count() >= MAX_ETHERNET_PEERS;
        match self.listed.admission(config, peers, known, &self.local) {
            Admission::Peer(..) if is_full => Admission::Refused(format!(
                "Ethernet mode takes at most {MAX_ETHERNET_PEERS} peers; split the cluster"
            )),
            other => other,
        }
    }
}

/// Whether a peer counts against the limit of Ethernet mode.
fn takes_place(peer: &Peer) -> bool {
    peer.link.settings().liveness != Liveness::Left
}

/// Gives a member's peer its entry and settings, adjusted for what has become of that peer.
fn set_peer(
    config: &Config,
    peers: &mut PeerTable,
    id: Option<PeerId>,
    mut entry: Entry,
    settings: Settings,
    now: Instant,
) -> PeerId {
    if let Some(id) = id {
        let link = &peers[id].link;
        let is_alive = matches!(settings.liveness, Liveness::Alive(_));
        // Without encryption nothing is gained by refusing the packets of a gateway that is gone.
        if link.state() == PeerState::Left
            && !(link.packets_wait() || is_alive || config.encrypts())
        {
            entry.advertised.clear();
        }
        if is_alive && link.settings().liveness != settings.liveness && !link.works() {
            peers[id].announced.restarted();
        }
    }
    peers.set(id, entry, settings, now)
}
