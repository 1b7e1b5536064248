//! The control thread's record of one peer.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Instant;

use super::journal::Journal;
use crate::config::{self, Host, Interface, Transport};
use crate::daemon::status::PeerState;
use crate::lane::counters::PeerCounters;
use crate::lane::message::{ConnKey, Via};
use crate::link::dial::{Dialer, Route};
use crate::link::handshake::{Identity, Terms};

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
    /// The run of the peer that was proved last, and its terms.
    pub known: Option<(Identity, Terms)>,
    pub state: PeerState,
    pub since: Instant,
    /// Whether any of its connections is on the TCP fallback.
    pub fallback: bool,
    pub connects: u64,
    pub journal: Journal,
    /// Its entry in the agenda.
    pub due: Option<Instant>,
}

impl Peer {
    pub fn new(config: config::Peer, lanes: usize, now: Instant) -> Self {
        let mut peer = Self {
            config,
            counters: (0..lanes).map(|_| Arc::default()).collect(),
            addresses: Vec::new(),
            slots: Vec::new(),
            known: None,
            state: PeerState::Down,
            since: now,
            fallback: false,
            connects: 0,
            journal: Journal::default(),
            due: None,
        };
        peer.start_over(now);
        peer
    }

    /// Forgets all that followed from the endpoints. No connection may be left.
    pub fn start_over(&mut self, now: Instant) {
        let addresses = self.config.endpoints.iter().map(|endpoint| match endpoint.host {
            Host::Address(address) => Addresses { list: vec![address], next: 0 },
            Host::Name(_) => Addresses::default(),
        });
        self.addresses = addresses.collect();
        self.known = None;
        self.slots.clear();
        self.ensure_slot(self.connections() - 1, now);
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

    /// Where to call for `route`. None while its name has no address.
    pub fn target(&mut self, route: Route, interface: &Interface) -> Option<(Via, SocketAddr)> {
        let addresses = &mut self.addresses[route.endpoint];
        let address = addresses.list[addresses.next.checked_rem(addresses.list.len())?];
        let given = self.config.endpoints[route.endpoint].port;
        let (via, port) = match (self.config.transport, route.fallback) {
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
    pub fn pass_over(&mut self, route: Route, failed: IpAddr) {
        let addresses = &mut self.addresses[route.endpoint];
        if let Some(at) = addresses.list.iter().position(|&address| address == failed) {
            addresses.next = at + 1;
        }
    }

    /// Takes a name's addresses. Returns whether they are news.
    pub fn learn(&mut self, name: &str, list: &[IpAddr]) -> bool {
        let mut news = false;
        for (endpoint, addresses) in self.config.endpoints.iter().zip(&mut self.addresses) {
            if matches!(&endpoint.host, Host::Name(own) if own == name) && addresses.list != list {
                addresses.list = list.to_vec();
                news = true;
            }
        }
        news
    }

    pub fn has_name(&self, name: &str) -> bool {
        self.config.endpoints.iter().any(|e| matches!(&e.host, Host::Name(own) if own == name))
    }

    pub fn resolved_addresses(&self) -> impl Iterator<Item = IpAddr> {
        let endpoints = self.config.endpoints.iter().zip(&self.addresses);
        let named = endpoints.filter(|(endpoint, _)| matches!(endpoint.host, Host::Name(_)));
        named.flat_map(|(_, addresses)| addresses.list.iter().copied())
    }

    /// Lets every connection that is missing or out of place be called for now.
    pub fn hurry(&mut self, now: Instant) {
        self.slots.iter_mut().for_each(|slot| slot.dialer.hurry(now));
    }
}
