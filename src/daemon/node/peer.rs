//! The control thread's record of one peer.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Instant;

use log::Level;

use super::log::PeerLog;
use crate::config::{self, Host, Interface, Transport};
use crate::daemon::status::PeerState;
use crate::lane::counters::PeerCounters;
use crate::lane::message::{ConnKey, Via};
use crate::link::dial::{DialTarget, Dialer};
use crate::link::handshake::{Identity, Terms};
use crate::routing::{Claim, link_local};

/// One of the peer's numbered connections.
pub(super) struct Slot {
    pub current: Option<ConnKey>,
    /// Calls in either direction that want to become the current connection.
    pub pending: Vec<ConnKey>,
    pub dialer: Dialer,
}

/// What an endpoint's name or address stands for.
#[derive(Default)]
struct Addresses {
    list: Vec<IpAddr>,
    /// A name's addresses are tried in turn.
    next: usize,
}

pub(super) struct Peer {
    pub config: config::Peer,
    /// By lane.
    pub counters: Vec<Arc<PeerCounters>>,
    /// By endpoint.
    addresses: Vec<Addresses>,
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
    pub connects: u64,
    pub log: PeerLog,
}

impl Peer {
    pub fn new(config: config::Peer, lanes: usize, now: Instant) -> Self {
        let mut peer = Self {
            config,
            counters: (0..lanes).map(|_| Arc::default()).collect(),
            addresses: Vec::new(),
            slots: Vec::new(),
            known: None,
            identity: None,
            published: Vec::new(),
            version: None,
            state: PeerState::Down,
            since: now,
            fallback: false,
            connects: 0,
            log: PeerLog::default(),
        };
        peer.start_over(now);
        peer
    }

    /// Forgets what was learnt through the endpoints. It must have no connection left.
    pub fn start_over(&mut self, now: Instant) {
        let addresses = self.config.endpoints.iter().map(|endpoint| match endpoint.host {
            Host::Address(address) => Addresses { list: vec![address], next: 0 },
            Host::Name(_) => Addresses::default(),
        });
        self.addresses = addresses.collect();
        self.known = None;
        self.slots.clear();
        self.ensure_slot(0, now);
    }

    /// Its prefixes, and the link-local address of every identity that it is known to be allowed.
    pub fn claims(&self) -> Vec<Claim> {
        let prefixes = self.config.allowed_ips.iter().copied();
        let hosts = prefixes.clone().filter(|net| net.prefix_len() == net.max_prefix_len());
        let identities = hosts.map(|net| net.addr()).chain(self.identity);
        prefixes
            .map(Claim::Prefix)
            .chain(identities.map(link_local).map(Claim::LinkLocal))
            .collect()
    }

    /// Its open connections and calls.
    pub fn conns(&self) -> Vec<ConnKey> {
        self.slots
            .iter()
            .flat_map(|slot| slot.current.iter().chain(&slot.pending))
            .copied()
            .collect()
    }

    /// The connections that this node wants: one per lane, or per endpoint if that is more.
    pub fn our_connections(&self) -> usize {
        self.counters.len().max(self.config.endpoints.len())
    }

    /// The connections that the two nodes keep.
    pub fn connections(&self) -> usize {
        self.our_connections().max(self.known.map_or(0, |(_, terms)| terms.connections))
    }

    pub fn ensure_slot(&mut self, number: usize, now: Instant) {
        let with_fallback = self.config.transport == Transport::Auto;
        for number in self.slots.len()..=number {
            let dialer = Dialer::new(number, self.config.endpoints.len(), with_fallback, now);
            self.slots.push(Slot { current: None, pending: Vec::new(), dialer });
        }
    }

    /// Whether this node decides which path each connection takes: the one that knows more paths.
    pub fn steers(&self, us: &Identity) -> bool {
        self.known.is_some_and(|(them, terms)| {
            let ours = self.config.endpoints.len();
            ours > terms.endpoints || (ours == terms.endpoints && !us.accepts(&them))
        })
    }

    pub fn allows(&self, via: Via) -> bool {
        matches!(
            (self.config.transport, via),
            (Transport::Auto, _) | (Transport::Rdma, Via::Rdma) | (Transport::Tcp, Via::Tcp)
        )
    }

    pub fn is_fallback(&self, via: Via) -> bool {
        self.config.transport == Transport::Auto && via == Via::Tcp
    }

    pub fn endpoint_of(&self, address: IpAddr) -> Option<usize> {
        self.addresses.iter().position(|addresses| addresses.list.contains(&address))
    }

    /// Where to call for `target`. None while its name has no address.
    pub fn address(&self, target: DialTarget, interface: &Interface) -> Option<(Via, SocketAddr)> {
        let addresses = &self.addresses[target.endpoint];
        let address = addresses.list[addresses.next.checked_rem(addresses.list.len())?];
        let given = self.config.endpoints[target.endpoint].port;
        let (via, port) = match (self.config.transport, target.fallback) {
            (Transport::Tcp, _) => (Via::Tcp, given.unwrap_or(interface.tcp_port)),
            (_, false) => (Via::Rdma, given.unwrap_or(interface.port)),
            (_, true) => {
                let distance = interface.tcp_port.wrapping_sub(interface.port);
                (Via::Tcp, given.unwrap_or(interface.port).wrapping_add(distance))
            }
        };
        Some((via, SocketAddr::new(address, port)))
    }

    /// Moves on from an address that a call failed at, if the endpoint's name has others.
    pub fn skip_address(&mut self, target: DialTarget, failed: IpAddr) {
        let addresses = &mut self.addresses[target.endpoint];
        if let Some(at) = addresses.list.iter().position(|&address| address == failed) {
            addresses.next = at + 1;
        }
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
                Host::Address(_) => None,
            }
        })
    }

    /// Logs what users want to know of a change to this state and transport.
    pub fn log_change(&mut self, state: PeerState, fallback: bool, now: Instant) {
        let of_state = match state {
            _ if state == self.state => None,
            PeerState::Up => Some((Level::Info, " is up")),
            PeerState::Down => Some((Level::Info, " is down")),
            PeerState::Connecting | PeerState::Stalled => None,
        };
        let of_transport = match (self.fallback, fallback) {
            (false, true) => Some((Level::Warn, ": falling back to TCP until RDMA works")),
            (true, false) if state != PeerState::Down => Some((Level::Info, " is back on RDMA")),
            _ => None,
        };
        for (level, change) in of_state.into_iter().chain(of_transport) {
            self.log.announce(level, &self.config.name, change, now);
        }
    }
}
