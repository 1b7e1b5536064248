//! Where a peer's calls go: its endpoints' addresses, the choice of fabric, and a dialer for each
//! of its connections.

use std::net::{IpAddr, SocketAddr};
use std::time::Instant;

use super::{PeerLink, Role, Settings, Via, Want};
use crate::config::{Endpoint, Setup, Transport};
use crate::link::dial::{Current, DialTarget, Dialer};
use crate::link::handshake::Features;

/// A call that is to be made now.
#[derive(Clone, Debug)]
pub struct Call {
    /// The number of the connection that the call is for.
    pub number: usize,
    pub target: DialTarget,
    /// The endpoint's place in the settings.
    pub endpoint: usize,
    /// None while the endpoint's name has no address.
    pub to: Option<(Via, SocketAddr)>,
    pub is_first_try: bool,
    /// Whether the call may leave from outside the peer's subnet. Every other one may.
    pub may_leave_from_afar: bool,
}

/// What an endpoint's name or address stands for.
#[derive(Default)]
struct Addresses {
    list: Vec<IpAddr>,
    /// The place of the next address to try.
    next: usize,
    failed_calls: usize,
    /// The identity and address of another node that answered there, until the peer itself does.
    wrong_peer: Option<(IpAddr, IpAddr)>,
}

pub(super) struct Paths {
    /// By endpoint.
    addresses: Vec<Addresses>,
    /// By connection number.
    dialers: Vec<Dialer>,
    /// A bit for each path whose next call goes by rdma_cm, although the set-up is over TCP.
    by_rdma_cm: u32,
}

impl Paths {
    pub fn new(settings: &Settings) -> Self {
        let mut spares = settings.spares.iter().copied();
        let addresses = settings.endpoints.iter().map(|endpoint| Addresses {
            list: endpoint.host.ip().into_iter().chain(&mut spares).collect(),
            ..Addresses::default()
        });
        Self { addresses: addresses.collect(), dialers: Vec::new(), by_rdma_cm: 0 }
    }

    /// Starts anew under `new` settings, but keeps the addresses of the names that `old` had too.
    pub fn rebuild(&mut self, old: &Settings, new: &Settings) {
        let known = std::mem::replace(self, Self::new(new)).addresses;
        for (endpoint, addresses) in new.endpoints.iter().zip(&mut self.addresses) {
            let is_same_name = |it: &Endpoint| it.host.name().is_some() && it.host == endpoint.host;
            if let Some(at) = old.endpoints.iter().position(is_same_name) {
                addresses.list.clone_from(&known[at].list);
            }
        }
    }

    /// Lets the next calls go at once, and back off anew.
    pub fn forget_failures(&mut self) {
        self.dialers.clear();
    }

    /// Has the next calls go to an address that works, or else to each endpoint's first.
    pub fn go_back_to(&mut self, working: Option<IpAddr>) {
        for addresses in &mut self.addresses {
            addresses.next = addresses.list.iter().position(|&it| Some(it) == working).unwrap_or(0);
        }
    }

    /// Makes the next calls due, by applying `reset` to each dialer.
    pub fn redial(&mut self, reset: fn(&mut Dialer, Instant), now: Instant) {
        for dialer in &mut self.dialers {
            reset(dialer, now);
        }
    }

    fn addresses(&mut self, target: DialTarget) -> &mut Addresses {
        let endpoint = target.endpoint % self.addresses.len();
        &mut self.addresses[endpoint]
    }

    pub fn set_wrong_peer(&mut self, target: DialTarget, wrong_peer: Option<(IpAddr, IpAddr)>) {
        self.addresses(target).wrong_peer = wrong_peer;
    }
}

impl PeerLink {
    pub fn endpoint_of(&self, address: IpAddr) -> Option<usize> {
        self.paths.addresses.iter().position(|addresses| addresses.list.contains(&address))
    }

    /// The endpoints' host names, each with its addresses.
    pub fn names(&self) -> impl Iterator<Item = (&str, &[IpAddr])> {
        let endpoints = self.settings.endpoints.iter().zip(&self.paths.addresses);
        endpoints.filter_map(|(endpoint, found)| Some((endpoint.host.name()?, &found.list[..])))
    }

    /// The peer's addresses on the underlay that have to stay out of the tunnel, perhaps with repeats:
    /// those of its endpoints and its connections, and of its spares the one that is being tried.
    pub fn addresses_in_use(&self) -> impl Iterator<Item = IpAddr> {
        let called =
            self.paths.addresses.iter().flat_map(move |Addresses { list, next, .. }| {
                let is_in_use = move |&(at, ip): &(usize, &IpAddr)| {
                    at == next % list.len() || !self.settings.spares.contains(ip)
                };
                list.iter().enumerate().filter(is_in_use).map(|(_, &ip)| ip)
            });
        let connected =
            self.conns.iter().filter(|it| it.proved().is_some()).map(|it| it.remote.ip());
        called
            .chain(connected)
            .filter(|ip| !matches!(ip, IpAddr::V6(v6) if v6.is_unicast_link_local()))
    }

    /// The identity and address of each other node that answers at one of the endpoints.
    pub fn wrong_peers(&self) -> impl Iterator<Item = (IpAddr, IpAddr)> {
        self.paths.addresses.iter().filter_map(|it| it.wrong_peer)
    }

    /// The calls that the link wants: each one's connection number, from when it is due, and
    /// whether it is a first try. Only the first connection is called for until there is one.
    pub fn wanted_calls(&self) -> impl Iterator<Item = (usize, Instant, bool)> {
        let count = match self.current().next() {
            _ if self.settings.want == Want::Never || self.is_parting() => 0,
            Some(_) => self.connections(),
            None => self.wants_connection().into(),
        };
        self.paths.dialers.iter().take(count).enumerate().filter_map(|(number, dialer)| {
            Some((number, dialer.deadline(self.current_path(number))?, dialer.is_first_try()))
        })
    }

    /// Picks one of the calls that are due: a first try, or else the longest overdue. The outcome
    /// must come back as [`Input::Called`](super::Input) or [`Input::NotCalled`](super::Input).
    pub fn next_call(&mut self, now: Instant) -> Option<Call> {
        let due = self.wanted_calls().filter(|&(_, due, _)| due <= now);
        let (number, _, is_first_try) = due.min_by_key(|&(_, due, is_first)| (!is_first, due))?;
        let current = self.current_path(number);
        let target = self.paths.dialers[number].poll(current, now)?;
        self.attempt.call_started(now);

        let endpoint = target.endpoint % self.paths.addresses.len();
        let Addresses { list, next, failed_calls, .. } = &self.paths.addresses[endpoint];
        let via = self.via(target);
        let to = next.checked_rem(list.len()).map(|at| (list[at], self.port(endpoint, via)));
        Some(Call {
            number,
            target,
            endpoint,
            to: to.map(|address| (via, address.into())),
            is_first_try,
            may_leave_from_afar: failed_calls % 2 == 0,
        })
    }

    fn via(&self, target: DialTarget) -> Via {
        if self.settings.transport == Transport::Tcp || target.fallback {
            Via::Tcp
        } else if self.settings.setup == Setup::Tcp
            && self.paths.by_rdma_cm >> target.endpoint & 1 == 0
        {
            Via::TcpSetup
        } else {
            Via::Rdma
        }
    }

    /// An endpoint gives one of the peer's two ports. The other lies as far from it as ours do.
    fn port(&self, endpoint: usize, via: Via) -> u16 {
        let Settings { local, endpoints, transport, setup, .. } = &self.settings;
        let ours = |is_tcp| if is_tcp { local.tcp_port } else { local.port };
        let listed = ours(setup.has_tcp_endpoints(*transport));
        let given = endpoints[endpoint].port.unwrap_or(listed);
        given.wrapping_add(ours(via != Via::Rdma).wrapping_sub(listed))
    }

    /// The current connection with this number, as its dialer sees it.
    fn current_path(&self, number: usize) -> Option<Current> {
        let conn = self.current().find(|conn| conn.number == number)?;
        let goes_by_rail =
            conn.key.0 == Via::TcpSetup && self.settings.paths() > self.settings.endpoints.len();
        let answered_on = if goes_by_rail { conn.rail } else { self.endpoint_of(conn.remote.ip()) };
        Some(Current {
            endpoint: conn.target.map(|it| it.endpoint).or(answered_on),
            fallback: self.settings.is_fallback(conn.key.0),
            stalled: conn.role == Role::Current { stalled: true },
            outdated: conn.is_outdated,
            steers: self.steers(),
        })
    }

    /// Whether this node decides which path each connection takes: the one that knows more paths.
    fn steers(&self) -> bool {
        self.proved.is_some_and(|(them, terms)| {
            let ours = self.settings.paths();
            ours > terms.endpoints
                || ours == terms.endpoints && !self.settings.local.identity.accepts(&them)
        })
    }

    /// The dialer for a connection number. It is made on first use, with those before it.
    pub(super) fn dialer(&mut self, number: usize, now: Instant) -> &mut Dialer {
        let has_fallback = self.settings.transport == Transport::Auto;
        let dialers = &mut self.paths.dialers;
        for number in dialers.len()..=number {
            dialers.push(Dialer::new(number, self.settings.paths(), has_fallback, now));
        }
        &mut dialers[number]
    }

    /// Makes the next call on `target` differ from one that failed: in its set-up if the peer may
    /// lack ours, and else in its address if the endpoint's name has others.
    pub(super) fn vary_next_call(&mut self, target: DialTarget, via: Via, failed: IpAddr) {
        let has_setup =
            self.proved.is_some_and(|(_, terms)| terms.features.contains(Features::SETUP_TCP));
        if via == Via::TcpSetup && self.settings.local.has_rdma_cm && !has_setup {
            self.paths.by_rdma_cm |= 1 << target.endpoint;
        } else {
            self.try_next_address(target, via, failed);
        }
    }

    pub(super) fn try_next_address(&mut self, target: DialTarget, via: Via, failed: IpAddr) {
        if via == Via::Rdma {
            self.paths.by_rdma_cm &= !(1 << target.endpoint);
        }
        let addresses = self.paths.addresses(target);
        addresses.failed_calls += 1;
        if let Some(at) = addresses.list.iter().position(|&address| address == failed) {
            addresses.next = at + 1;
        }
    }

    /// Takes a name's addresses. Calls to an address that the name has lost are given up.
    pub(super) fn set_addresses(&mut self, name: &str, list: &[IpAddr], now: Instant) {
        let Some((_, old)) = self.names().find(|&(own, old)| own == name && old != list) else {
            return;
        };
        // A name whose addresses keep changing must not escape the pacing.
        let reset = if old.is_empty() { Dialer::start_afresh } else { Dialer::reset_backoff };
        for (endpoint, addresses) in self.settings.endpoints.iter().zip(&mut self.paths.addresses) {
            if endpoint.host.name() == Some(name) {
                addresses.list = list.to_vec();
            }
        }
        self.end_all(super::Cause::Reconfigured, now, |link, conn| {
            conn.is_unanswered() && link.endpoint_of(conn.remote.ip()).is_none()
        });
        self.paths.redial(reset, now);
    }
}
