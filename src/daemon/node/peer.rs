//! The control thread's record of one peer, and the destinations that follow from it.

use std::cmp::Reverse;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ipnet::IpNet;
use log::Level;

use super::log::PeerLog;
use super::peers::Announced;
use crate::config::Fingerprint;
use crate::lane::counters::PeerCounters;
use crate::link::peer::{ConnKey, Liveness, PeerLink, PeerState};
use crate::routing::{Candidacies, Destination, Rank, Standing, link_local};

/// Silences of a peer that are further apart than this are taken to have different causes.
const SILENCES_APART: Duration = Duration::from_secs(60);

/// What the config or gossip gives a peer.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Entry {
    pub name: String,
    /// The identity of the member that the peer stands for. None for a listed peer.
    pub member: Option<IpAddr>,
    /// A listed peer's `allowed-ips`, or a member's addresses.
    pub allowed_ips: Vec<IpNet>,
    /// The prefixes that a member advertises and this node accepts.
    pub advertised: Vec<IpNet>,
    /// A sentence on each address or prefix of a member that is refused.
    pub problems: Vec<String>,
}

pub(super) struct Peer {
    pub entry: Entry,
    pub link: PeerLink,
    /// By lane.
    pub counters: Vec<Arc<PeerCounters>>,
    /// A member's identity, or the one that a listed peer last proved.
    pub identity: Option<IpAddr>,
    /// The version of rctun and the keys that the peer has told of on a connection.
    pub version: Option<String>,
    pub key_fingerprints: Vec<Fingerprint>,
    /// The first and the last time that [`Self::falls_silent_again`] has noted in a row.
    pub silences: Option<(Instant, Instant)>,
    pub announced: Announced,
    /// Where a member's gossip goes.
    pub gossip_address: Option<IpAddr>,
    /// That and the link's [addresses in use](PeerLink::addresses_in_use), as last noted.
    pub underlay: Vec<IpAddr>,
    /// What the table of owners has for the peer.
    pub candidacies: Candidacies,
    /// What the lanes were last told of [`PeerLink::packets_wait`].
    pub packets_wait: bool,
    /// The state and the transport that were last logged, and when that state began.
    logged: (PeerState, bool),
    pub state_since: Instant,
    pub log: PeerLog,
    /// Apart from `log`, so that moving addresses cannot silence the changes of state.
    pub address_log: PeerLog,
}

impl Peer {
    pub fn new(link: PeerLink, lanes: usize, now: Instant) -> Self {
        Self {
            entry: Entry::default(),
            logged: (link.state(), false),
            link,
            counters: (0..lanes).map(|_| Arc::default()).collect(),
            identity: None,
            gossip_address: None,
            underlay: Vec::new(),
            version: None,
            key_fingerprints: Vec::new(),
            silences: None,
            announced: Announced::default(),
            candidacies: Candidacies::new(),
            packets_wait: true,
            state_since: now,
            log: PeerLog::default(),
            address_log: PeerLog::default(),
        }
    }

    /// Whether any of the peer's connections is on the TCP fallback.
    pub fn is_on_fallback(&self) -> bool {
        self.link.current().any(|conn| self.link.settings().is_fallback(conn.key.0))
    }

    /// Notes that a connection has fallen silent, and returns whether it was made after another did. A
    /// peer that has only paused takes no new connection meanwhile.
    pub fn falls_silent_again(&mut self, key: ConnKey, now: Instant) -> bool {
        let recent = self.silences.filter(|&(_, last)| now - last < SILENCES_APART);
        let first = recent.map_or(now, |(first, _)| first);
        self.silences = Some((first, now));
        self.link.conn(key).is_some_and(|conn| conn.machine.since() > first)
    }

    /// All that routes, announcements and logs take from the link, apart from its settings.
    pub fn link_facts(&self) -> (PeerState, [bool; 4]) {
        let link = &self.link;
        let is_connected = link.current().next().is_some();
        (link.state(), [link.packets_wait(), link.works(), is_connected, self.is_on_fallback()])
    }

    /// The single addresses among the peer's `allowed-ips`.
    pub fn hosts(allowed_ips: &[IpNet]) -> impl Iterator<Item = IpAddr> + Clone {
        allowed_ips.iter().filter(|net| net.prefix_len() == net.max_prefix_len()).map(IpNet::addr)
    }

    /// Every destination that the peer could have now. `floating` are the ranges that may float.
    pub fn derive_candidacies(&self, floating: &[IpNet]) -> Candidacies {
        let standing = match self.link.state().is_absent() {
            false => Standing::Present,
            true if self.link.packets_wait() => Standing::Awaited,
            true => Standing::Absent,
        };
        let rank = |standing| Rank { standing, stamp: Reverse(0), identity: self.identity };
        let mut all = Candidacies::new();

        // Gossip gives an address to one live member, whether or not that one can be connected.
        let own = match self.link.settings().liveness {
            Liveness::Unknown | Liveness::Alive(_) => rank(Standing::Present),
            Liveness::Left => rank(Standing::Awaited),
            Liveness::Silent => rank(Standing::Absent),
        };
        let hosts = Self::hosts(&self.entry.allowed_ips);
        all.extend(self.entry.allowed_ips.iter().map(|&it| (Destination::Prefix(it), own)));
        for address in hosts.clone().chain(self.identity) {
            all.insert(Destination::LinkLocal(link_local(address)), own);
        }
        // Until a listed peer has proved its identity, any of its single addresses may be that.
        let identities = hosts.filter(|_| self.identity.is_none()).chain(self.identity);
        all.extend(identities.map(|it| (Destination::Identity(it), own)));

        for &prefix in &self.entry.advertised {
            all.insert(Destination::Prefix(prefix), rank(standing));
            all.insert(Destination::Source(prefix), own);
        }
        let claims = self.announced.floating.iter();
        for claim in claims.filter(|it| floating.iter().any(|range| range.contains(&it.address))) {
            let standing = if standing == Standing::Absent { Standing::Lapsed } else { standing };
            let rank = Rank { stamp: Reverse(claim.stamp), ..rank(standing) };
            all.insert(Destination::Floating(claim.address), rank);
        }
        match &self.announced.groups {
            Some(groups) => all.extend(groups.iter().map(|&it| (Destination::Group(it), own))),
            None => _ = all.insert(Destination::EveryGroup, own),
        }
        if standing != Standing::Present {
            all.insert(Destination::LastResort, own);
        }
        all
    }

    /// Logs what users want to know of a change of state or of transport.
    pub fn log_changes(&mut self, now: Instant) {
        let (state, fallback) = (self.link.state(), self.is_on_fallback());
        let (old_state, old_fallback) = std::mem::replace(&mut self.logged, (state, fallback));
        if state != old_state {
            self.state_since = now;
        }
        let is_member = self.entry.member.is_some();
        let of_state = match state {
            _ if state == old_state => None,
            PeerState::Down => Some((Level::Info, " is down")),
            PeerState::Left => Some((Level::Info, " has left")),
            PeerState::Unreachable => Some((
                Level::Warn,
                " is alive, but connections to it fail; run `rctun doctor` on both nodes",
            )),
            _ if is_member => old_state.is_absent().then_some((Level::Info, " is back")),
            PeerState::Up => Some((Level::Info, " is up")),
            _ => None,
        };
        let of_transport = match (old_fallback, fallback) {
            (false, true) => Some((Level::Warn, ": falling back to TCP until RDMA works")),
            (true, false) if self.link.works() => Some((Level::Info, " is back on RDMA")),
            _ => None,
        };
        for (level, change) in of_state.into_iter().chain(of_transport) {
            self.log.announce(level, &self.entry.name, change, now);
        }
    }
}
