//! The control thread's record of one peer.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use log::Level;

use super::log::PeerLog;
use super::peers::Announced;
use crate::cluster::Member;
use crate::config::{self, Endpoint, Host, Interface, Transport};
use crate::daemon::status::PeerState;
use crate::lane::counters::PeerCounters;
use crate::lane::message::{ConnKey, Via};
use crate::link::dial::{DialTarget, Dialer};
use crate::link::handshake::{Features, Identity, Terms};
use crate::routing::{Claim, FloatingClaim, link_local};

/// For how long after its last sign a second node with the peer's identity is reported.
const CONFLICT_SHOWN: Duration = Duration::from_secs(30);

/// One of the peer's numbered connections.
pub(super) struct Slot {
    pub current: Option<ConnKey>,
    /// The connection that `current` replaced, and when it will be closed.
    pub draining: Option<(ConnKey, Instant)>,
    /// Calls in either direction that want to become the current connection.
    pub pending: Vec<ConnKey>,
    pub dialer: Dialer,
    /// Whether the peer has accepted a call since the current connection stalled.
    pub has_answered: bool,
}

/// What an endpoint's name or address stands for.
#[derive(Default)]
struct Addresses {
    list: Vec<IpAddr>,
    /// A name's addresses are tried in turn.
    next: usize,
    /// Whether an odd number of calls to it has failed.
    has_odd_failures: bool,
    /// Says which other node answered there, until the peer itself does.
    misdirected: Option<String>,
}

/// What a peer has if it stands for a member of the cluster.
pub(super) struct MemberState {
    pub is_alive: bool,
    /// Whether it is called without waiting for a packet, as in Ethernet mode.
    pub stays_connected: bool,
    /// Its run and all of its underlay addresses, which tell it from another node with its identity.
    pub run: u64,
    pub endpoints: Vec<IpAddr>,
    /// What gossip says. It counts while there is no connection to bring quicker word.
    pub floating: Vec<FloatingClaim>,
    pub groups: Option<Vec<IpAddr>>,
    /// Its claims that were refused.
    pub problems: Vec<String>,
    /// The endpoints to take once no connection works.
    pub next_endpoints: Option<Vec<Endpoint>>,
    /// Until when a packet waits for it.
    pub wanted_until: Option<Instant>,
    /// Since when the count of its packets has stood at this number.
    pub quiet: Option<(Instant, u64)>,
}

impl MemberState {
    pub fn new(member: &Member, is_alive: bool, problems: Vec<String>) -> Self {
        Self {
            is_alive,
            stays_connected: false,
            run: member.run,
            endpoints: member.endpoints.clone(),
            floating: member.floating.clone(),
            groups: member.groups.clone(),
            problems,
            next_endpoints: None,
            wanted_until: None,
            quiet: None,
        }
    }

    /// Whether it is to be called while it has no connection.
    pub fn is_wanted(&self) -> bool {
        self.wanted_until.is_some() || self.stays_connected && self.is_alive
    }
}

pub(super) struct Peer {
    pub config: config::Peer,
    pub member: Option<MemberState>,
    /// By lane.
    pub counters: Vec<Arc<PeerCounters>>,
    /// By endpoint.
    addresses: Vec<Addresses>,
    /// The local ports that its calls choose from.
    rails: usize,
    /// Though it is set up over TCP, a bit for each path whose next call is to go by rdma_cm.
    by_rdma_cm: u32,
    /// The latest sign of another mode, or of two nodes with one identity: the peer's, or ours.
    pub conflict: Option<(String, Instant)>,
    pub slots: Vec<Slot>,
    /// What its latest handshake proved.
    pub known: Option<(Identity, Terms)>,
    /// The address that it last proved as its identity. It stays the peer's while the peer is down.
    pub identity: Option<IpAddr>,
    /// What the lanes and the directory have of [`Self::claims`].
    pub published: Vec<Claim>,
    /// Its version of rctun, if it has said.
    pub version: Option<String>,
    pub state: PeerState,
    pub since: Instant,
    /// Whether any of its connections is on the TCP fallback.
    pub fallback: bool,
    /// After a goodbye, a listed peer without connections counts as connecting until then.
    pub renewing_until: Option<Instant>,
    pub connects: u64,
    pub log: PeerLog,
    pub announced: Announced,
    /// Apart from `log`, so that moving addresses cannot silence its changes of state.
    pub claim_log: PeerLog,
}

impl Peer {
    pub fn new(config: config::Peer, lanes: usize, now: Instant) -> Self {
        let mut peer = Self {
            config,
            member: None,
            counters: (0..lanes).map(|_| Arc::default()).collect(),
            addresses: Vec::new(),
            rails: 1,
            by_rdma_cm: 0,
            conflict: None,
            slots: Vec::new(),
            known: None,
            identity: None,
            published: Vec::new(),
            version: None,
            state: PeerState::Down,
            since: now,
            fallback: false,
            renewing_until: None,
            connects: 0,
            log: PeerLog::default(),
            announced: Announced::default(),
            claim_log: PeerLog::default(),
        };
        peer.start_over(now);
        peer
    }

    /// Forgets what was learnt through the endpoints. It must have no connection left.
    pub fn start_over(&mut self, now: Instant) {
        let addresses = self.config.endpoints.iter().map(|endpoint| Addresses {
            list: endpoint.host.ip().into_iter().collect(),
            ..Addresses::default()
        });
        self.addresses = addresses.collect();
        (self.known, self.rails, self.by_rdma_cm) = (None, 1, 0);
        self.forget_failures(now);
    }

    /// Lets its next call go at once, and back off anew. It must have no connection left.
    pub fn forget_failures(&mut self, now: Instant) {
        self.slots.clear();
        self.ensure_slot(0, now);
    }

    /// The connections that were replaced and are still open, each with the time of its close.
    pub fn draining(&self) -> impl Iterator<Item = (ConnKey, Instant)> {
        self.slots.iter().filter_map(|slot| slot.draining)
    }

    /// Its established connections, but for those that were replaced.
    pub fn current(&self) -> impl Iterator<Item = ConnKey> + Clone {
        self.slots.iter().filter_map(|slot| slot.current)
    }

    /// Its prefixes, and the link-local address of every identity that it is known to be allowed.
    /// Until it has proved its identity, any of its single addresses may be that.
    pub fn claims(&self) -> Vec<Claim> {
        let prefixes = self.config.allowed_ips.iter().copied();
        let hosts = prefixes.clone().filter(|net| net.prefix_len() == net.max_prefix_len());
        let hosts = hosts.map(|net| net.addr());
        let possible = hosts.clone().filter(|_| self.identity.is_none()).chain(self.identity);
        let identities = hosts.chain(self.identity);
        prefixes
            .map(Claim::Prefix)
            .chain(identities.map(link_local).map(Claim::LinkLocal))
            .chain(possible.map(Claim::Identity))
            .collect()
    }

    /// Its open connections and calls.
    pub fn conns(&self) -> Vec<ConnKey> {
        let others = self.slots.iter().flat_map(|slot| slot.current.iter().chain(&slot.pending));
        self.draining().map(|(key, _)| key).chain(others.copied()).collect()
    }

    /// The ways to reach it: one per endpoint, or per local port if that is more.
    pub fn paths(&self) -> usize {
        match self.config.endpoints.len() {
            0 => 0,
            endpoints => endpoints.max(self.rails),
        }
    }

    /// Takes the number of local ports, which matters only for a set-up over TCP.
    pub fn set_rails(&mut self, rails: usize, now: Instant) {
        if self.config.is_set_up_over_tcp() && std::mem::replace(&mut self.rails, rails) != rails {
            for number in 0..self.slots.len() {
                self.slots[number].dialer = self.dialer(number, now);
            }
        }
    }

    /// Which of its paths a call from `address` came by, that we answered on `rail`.
    pub fn path_of(&self, via: Via, address: IpAddr, rail: usize) -> Option<usize> {
        let goes_by_rail = via == Via::Manual && self.rails > self.config.endpoints.len();
        if goes_by_rail { Some(rail) } else { self.endpoint_of(address) }
    }

    /// The connections that this node wants: one per lane, or per path if that is more.
    pub fn our_connections(&self) -> usize {
        self.counters.len().max(self.paths())
    }

    /// The connections that the two nodes keep.
    pub fn connections(&self) -> usize {
        self.our_connections().max(self.known.map_or(0, |(_, terms)| terms.connections))
    }

    pub fn ensure_slot(&mut self, number: usize, now: Instant) {
        for number in self.slots.len()..=number {
            let dialer = self.dialer(number, now);
            self.slots.push(Slot {
                current: None,
                draining: None,
                pending: Vec::new(),
                dialer,
                has_answered: false,
            });
        }
    }

    fn dialer(&self, number: usize, now: Instant) -> Dialer {
        Dialer::new(number, self.paths(), self.config.transport == Transport::Auto, now)
    }

    /// Whether this node decides which path each connection takes: the one that knows more paths.
    pub fn steers(&self, us: &Identity) -> bool {
        self.known.is_some_and(|(them, terms)| {
            let ours = self.paths();
            ours > terms.endpoints || (ours == terms.endpoints && !us.accepts(&them))
        })
    }

    pub fn allows(&self, via: Via) -> bool {
        match via {
            Via::Rdma => self.config.transport != Transport::Tcp,
            Via::Tcp => self.config.transport != Transport::Rdma,
            Via::Manual => self.config.is_set_up_over_tcp(),
        }
    }

    /// Whether a call by `via` only covers the case that the peer lacks the set-up over TCP.
    pub fn is_second_try(&self, via: Via) -> bool {
        via == Via::Rdma && self.config.is_set_up_over_tcp()
    }

    pub fn is_fallback(&self, via: Via) -> bool {
        self.config.transport == Transport::Auto && via == Via::Tcp
    }

    pub fn endpoint_of(&self, address: IpAddr) -> Option<usize> {
        self.addresses.iter().position(|addresses| addresses.list.contains(&address))
    }

    /// The place of the endpoint that `target` leads to.
    pub fn endpoint(&self, target: DialTarget) -> usize {
        target.endpoint % self.addresses.len()
    }

    /// Where to call for `target`. None while its name has no address.
    pub fn address(&self, target: DialTarget, interface: &Interface) -> Option<(Via, SocketAddr)> {
        let addresses = &self.addresses[self.endpoint(target)];
        let address = addresses.list[addresses.next.checked_rem(addresses.list.len())?];
        let via = match self.config.transport {
            Transport::Tcp => Via::Tcp,
            _ if target.fallback => Via::Tcp,
            _ if self.allows(Via::Manual) && self.by_rdma_cm >> target.endpoint & 1 == 0 => {
                Via::Manual
            }
            _ => Via::Rdma,
        };
        let ours = |is_tcp| if is_tcp { interface.tcp_port } else { interface.port };
        let (wanted, listed) = (ours(via != Via::Rdma), ours(self.config.has_tcp_endpoints()));
        let given = self.config.endpoints[self.endpoint(target)].port.unwrap_or(listed);
        Some((via, SocketAddr::new(address, given.wrapping_add(wanted.wrapping_sub(listed)))))
    }

    /// Whether the next call on `target` should leave from another address than the last.
    pub fn has_odd_failures(&self, target: DialTarget) -> bool {
        self.addresses[self.endpoint(target)].has_odd_failures
    }

    /// Makes the next call on `target` differ from the one that failed: in its address if the
    /// endpoint's name has others, and in its set-up if the peer may lack ours.
    pub fn call_failed(
        &mut self,
        target: DialTarget,
        (via, failed): (Via, IpAddr),
        has_rdma_cm: bool,
    ) {
        let has_setup = self.known.is_some_and(|(_, it)| it.features.contains(Features::SETUP_TCP));
        match via {
            Via::Manual if has_rdma_cm && !has_setup => {
                return self.by_rdma_cm |= 1 << target.endpoint;
            }
            Via::Rdma => self.by_rdma_cm &= !(1 << target.endpoint),
            _ => {}
        }
        let endpoint = self.endpoint(target);
        let addresses = &mut self.addresses[endpoint];
        addresses.has_odd_failures ^= true;
        if let Some(at) = addresses.list.iter().position(|&address| address == failed) {
            addresses.next = at + 1;
        }
    }

    pub fn set_misdirected(&mut self, target: DialTarget, text: Option<String>) {
        let endpoint = self.endpoint(target);
        self.addresses[endpoint].misdirected = text;
    }

    /// Mistakes in the cluster's set-up that its calls have shown, each with its fix.
    pub fn problems(&self, now: Instant) -> Vec<String> {
        let conflict = self.conflict.iter().filter(|(_, when)| now - *when < CONFLICT_SHOWN);
        let misdirected = self.addresses.iter().filter_map(|it| it.misdirected.clone());
        let refused = self.member.iter().flat_map(|it| it.problems.iter().cloned());
        conflict.map(|(text, _)| text.clone()).chain(misdirected).chain(refused).collect()
    }

    /// Takes a name's addresses. Returns whether they changed.
    pub fn set_addresses(&mut self, name: &str, list: &[IpAddr]) -> bool {
        let mut changed = false;
        for (endpoint, addresses) in self.config.endpoints.iter().zip(&mut self.addresses) {
            if matches!(&endpoint.host, Host::Name(own) if own == name) && addresses.list != list {
                addresses.list = list.to_vec();
                changed = true;
            }
        }
        changed
    }

    /// The endpoints' host names, each with its addresses.
    pub fn names(&self) -> impl Iterator<Item = (&str, &[IpAddr])> {
        self.config.endpoints.iter().zip(&self.addresses).filter_map(|(endpoint, addresses)| {
            match &endpoint.host {
                Host::Name(name) => Some((name.as_str(), &addresses.list[..])),
                _ => None,
            }
        })
    }

    /// Logs what users want to know of a change to this state and transport.
    pub fn log_change(&mut self, state: PeerState, fallback: bool, now: Instant) {
        let of_state = match state {
            _ if state == self.state => None,
            PeerState::Up if self.member.is_none() => Some((Level::Info, " is up")),
            _ if self.member.is_some() && self.state == PeerState::Down => {
                Some((Level::Info, " is back"))
            }
            PeerState::Down => Some((Level::Info, " is down")),
            _ => None,
        };
        let of_transport = match (self.fallback, fallback) {
            (false, true) => Some((Level::Warn, ": falling back to TCP until RDMA works")),
            (true, false) if !matches!(state, PeerState::Down | PeerState::Idle) => {
                Some((Level::Info, " is back on RDMA"))
            }
            _ => None,
        };
        for (level, change) in of_state.into_iter().chain(of_transport) {
            self.log.announce(level, &self.config.name, change, now);
        }
    }
}
