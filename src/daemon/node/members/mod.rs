//! This node's part in a `[cluster]`: what it says of itself, and a peer for each other member.

mod endpoints;
mod report;
mod roll;
mod routes;
mod seeds;

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::{Instant, SystemTime};

use self::endpoints::Listening;
use self::roll::{Roll, Standing, name_of};
use self::routes::Absent;
pub use self::routes::{ClusterRoutes, MemberRoutes, is_same_prefix};
use self::seeds::Seeds;
use super::Node;
use super::connector::{Connector, Context};
use super::peer::MemberState;
use crate::cluster::{Contact, Event, Gossip, MAX_FLOATING, Member, join_digest};
use crate::config::{Config, MAX_ETHERNET_PEERS};
use crate::host::HostAddress;
use crate::lane::message::Via;
use crate::schedule::Schedule;

#[derive(Default)]
pub(super) struct Members {
    /// None without `[cluster]`, and until this node has an address to give out.
    membership: Option<Gossip>,
    /// When that was made.
    since: Option<Instant>,
    /// Whether there has been a membership. Its run cannot be used again.
    has_had_run: bool,
    seeds: Seeds,
    /// A join digest and its contacts, while there is no gossip to hold them.
    contacts: (u32, Vec<Contact>),
    roll: Roll,
    absent: Absent,
    /// The endpoints that have lately said hello, and until when each keeps a pin.
    greeters: Schedule<IpAddr>,
    /// Why members are no peers, by identity.
    refused: BTreeMap<IpAddr, String>,
    /// The host's addresses when the entries were made.
    local: Vec<HostAddress>,
    /// The last words of a membership that has ended.
    farewells: Vec<(SocketAddr, Vec<u8>)>,
    /// Whether the kernel's routes for the members have to be brought up to date.
    routes_changed: bool,
}

impl Members {
    pub fn deadline(&self) -> Option<Instant> {
        let gossip = self.membership.as_ref().map(|it| [it.deadline(), self.seeds.deadline()]);
        gossip
            .into_iter()
            .flatten()
            .chain([self.absent.deadline(), self.greeters.next_time()])
            .flatten()
            .min()
    }

    pub fn next_lookup(&mut self, now: Instant) -> Option<String> {
        self.seeds.next_lookup(now)
    }

    /// Returns whether a seed's addresses changed.
    pub fn name_resolved(
        &mut self,
        name: &str,
        answer: &io::Result<Vec<IpAddr>>,
        now: Instant,
    ) -> bool {
        self.seeds.resolved(name, answer, now)
    }

    pub fn seed_addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.seeds.sockets(0).map(|it| it.ip())
    }

    pub fn greeters(&self) -> impl Iterator<Item = IpAddr> {
        self.greeters.keys()
    }

    /// Takes a config that the peer table already has.
    pub fn reconfigure(&mut self, connector: &mut Connector, cx: &mut Context) {
        self.roll.configure(cx.config);
        let identity = cx.config.interface.identity();
        let is_current =
            |it: &Gossip| cx.config.cluster.is_some() && it.me().identity() == identity;
        if !self.membership.as_ref().is_none_or(is_current) {
            self.leave(connector, cx);
        }
        if cx.config.cluster.is_none() {
            self.routes_changed |= self.absent.forget_all();
        }
        self.seeds.configure(cx.config.cluster.as_ref().map_or(&[], |it| &it.join), cx.now);
        self.membership.iter_mut().for_each(|it| it.set_keys(&connector.keys));
        self.refresh_all(connector, cx);
    }

    /// Tells the cluster that this node goes, and drops every member.
    pub fn leave(&mut self, connector: &mut Connector, cx: &mut Context) {
        let Some(mut membership) = self.membership.take() else { return };
        self.contacts = (membership.me().join_digest, membership.contacts());
        membership.leave();
        self.farewells.extend(std::iter::from_fn(|| membership.next_datagram()));
        for identity in Vec::from_iter(self.roll.known.keys().copied()) {
            self.keep_routes(cx, identity);
            self.update(connector, cx, identity, None, false);
        }
    }

    /// Brings what this node says of itself, and whom it looks for, up to date.
    pub fn announce(&mut self, connector: &mut Connector, cx: &mut Context) {
        let Some(cluster) = cx.config.cluster.as_ref().filter(|_| !connector.stopping) else {
            return;
        };
        let (interface, local) = (&cx.config.interface, cx.listeners.local());
        let seeds = Vec::from_iter(self.seed_addresses());
        let [rdma, tcp] = [Via::Rdma, Via::Tcp].map(|via| cx.listeners.addresses(via).collect());
        let mut endpoints = endpoints::own(cx.config, &Listening { rdma, tcp }, local, &seeds);
        if let Some(membership) = self.membership.as_ref().filter(|_| endpoints.is_empty()) {
            endpoints.clone_from(&membership.me().endpoints);
        }
        // With the instance as its run, members can tell this node's calls from a duplicate's.
        let run = if self.has_had_run { connector.random() } else { connector.identity.instance() };
        let claims = connector.own.claims.claims.iter().take(MAX_FLOATING);
        let me = Member {
            run,
            name: cluster.name.clone().unwrap_or_default(),
            addresses: interface
                .addresses
                .iter()
                .map(|it| it.addr())
                .chain(interface.identity)
                .collect(),
            endpoints,
            port: interface.port,
            tcp_port: interface.tcp_port,
            advertise: cluster.advertise.clone(),
            floating: claims.copied().collect(),
            groups: connector.own.memberships.groups.clone(),
            version: Some(env!("CARGO_PKG_VERSION").into()),
            encrypt: Some(interface.encrypt),
            join_digest: join_digest(&cluster.join),
            ..Member::default()
        };
        // The config's checks leave one way to be invalid: having no endpoint yet. `report` says so.
        match &mut self.membership {
            Some(membership) => _ = membership.update_self(me),
            none => {
                let seed = connector.random();
                *none = Gossip::new(me, &connector.keys, seed, cx.now, SystemTime::now()).ok();
                if let Some(gossip) = none {
                    let (digest, contacts) = std::mem::take(&mut self.contacts);
                    if digest == gossip.me().join_digest {
                        gossip.set_contacts(contacts);
                    }
                    (self.has_had_run, self.since) = (true, Some(cx.now));
                }
            }
        }
        let seeds = self.other_seeds(cx.config, local);
        self.membership.iter_mut().for_each(|it| it.set_seeds(seeds.clone()));
        if self.local != local {
            self.refresh_all(connector, cx);
        }
    }

    /// The seeds that are not this node.
    fn other_seeds(&self, config: &Config, local: &[HostAddress]) -> Vec<SocketAddr> {
        let port = config.interface.port;
        let is_own = |it: &SocketAddr| {
            it.port() == port && local.iter().any(|own| own.net.addr() == it.ip())
        };
        self.seeds.sockets(port).filter(|it| !is_own(it)).collect()
    }

    /// Runs the timers, and handles up to `budget` events. Returns whether there was any.
    pub fn poll(&mut self, connector: &mut Connector, cx: &mut Context, budget: usize) -> bool {
        self.expire_routes(cx.now);
        let Some(membership) = &mut self.membership else { return false };
        if membership.deadline().is_some_and(|due| due <= cx.now) {
            membership.poll(cx.now);
        }
        let events = Vec::from_iter(std::iter::from_fn(|| membership.next_event()).take(budget));
        let has_events = !events.is_empty();
        let knows_all_members = membership.has_caught_up() && events.len() < budget;
        events.into_iter().for_each(|event| self.handle(connector, cx, event));
        if knows_all_members && self.absent.deadline().is_some() && !cx.config.encrypts() {
            self.routes_changed |= self.absent.forget_all();
        }
        has_events
    }

    fn handle(&mut self, connector: &mut Connector, cx: &mut Context, event: Event) {
        if let Event::Left(identity) = event {
            self.keep_routes(cx, identity);
        }
        let known = |identity| self.roll.known.get(&identity).map(|it| it.member.clone());
        let (identity, member, is_alive) = match event {
            Event::Up(member) => {
                if known(member.identity()).is_none() {
                    log::info!("member {} has joined as {}", name_of(&member), member.identity());
                }
                (member.identity(), Some(member), true)
            }
            Event::Silent(identity) => (identity, known(identity), false),
            Event::Left(identity) | Event::Forgotten(identity) => {
                known(identity).inspect(|member| log::info!("member {} is gone", name_of(member)));
                (identity, None, false)
            }
            Event::Conflict(conflict) => {
                return log::warn!("{}", self.describe(&conflict));
            }
        };
        let before = self.routes_of(cx.config, cx.peers, identity);
        self.update(connector, cx, identity, member, is_alive);
        self.routes_changed |= before != self.routes_of(cx.config, cx.peers, identity);
        if let Some(known) = self.roll.known.get(&identity).filter(|it| it.is_alive) {
            self.routes_changed |= match self.refused.contains_key(&identity) {
                true => self.absent.heard_refused(&known.member),
                false => self.absent.heard(&known.member),
            };
        }
    }

    fn update(
        &mut self,
        connector: &mut Connector,
        cx: &mut Context,
        identity: IpAddr,
        member: Option<Member>,
        is_alive: bool,
    ) {
        let is_gone = member.is_none();
        if is_gone {
            self.remove_peer(connector, cx, identity);
            self.refused.remove(&identity);
        }
        let mut others = self.roll.update(identity, member, is_alive);
        if is_gone && cx.config.interface.is_ethernet() && self.membership.is_some() {
            // One of these may now have room.
            others.extend(self.refused.keys());
        }
        others.into_iter().chain([identity]).for_each(|it| self.refresh(connector, cx, it));
    }

    fn refresh_all(&mut self, connector: &mut Connector, cx: &mut Context) {
        self.local = cx.listeners.local().into();
        for identity in Vec::from_iter(self.roll.known.keys().copied()) {
            self.refresh(connector, cx, identity);
        }
    }

    /// Makes a member's peer what the member and the config now call for.
    fn refresh(&mut self, connector: &mut Connector, cx: &mut Context, identity: IpAddr) {
        let Some(known) = self.roll.known.get(&identity) else { return };
        let old_refusal = self.refused.remove(&identity);
        let is_ethernet = cx.config.interface.is_ethernet();
        let is_full =
            is_ethernet && known.peer.is_none() && cx.peers.ids().count() >= MAX_ETHERNET_PEERS;
        let standing = match self.roll.standing(cx.config, cx.peers, &known.member, &self.local) {
            Standing::Peer(..) if is_full => Standing::Refused(format!(
                "Ethernet mode takes at most {MAX_ETHERNET_PEERS} peers; split the cluster"
            )),
            other => other,
        };
        match standing {
            Standing::Listed => self.remove_peer(connector, cx, identity),
            Standing::Refused(why) => {
                let text = format!("member {}: {why}", name_of(&known.member));
                if old_refusal.as_ref() != Some(&text) {
                    log::warn!("{text}");
                }
                self.refused.insert(identity, text);
                self.keep_routes(cx, identity);
                self.remove_peer(connector, cx, identity);
            }
            Standing::Peer(entry, problems) => {
                let old = known.peer.map(|id| &cx.peers[id].config);
                if old != Some(&entry) {
                    self.routes_changed |=
                        old.into_iter().chain([&entry]).any(|it| self.needs_routes(cx.config, it));
                }
                let mut state = MemberState::new(&known.member, known.is_alive, problems);
                state.stays_connected = is_ethernet;
                let id = cx.peers.set_member(known.peer, entry, state, cx.now);
                self.roll.known.entry(identity).and_modify(|known| known.peer = Some(id));
            }
        }
    }

    fn remove_peer(&mut self, connector: &mut Connector, cx: &mut Context, identity: IpAddr) {
        if let Some(id) = self.roll.known.get_mut(&identity).and_then(|it| it.peer.take()) {
            self.routes_changed |= self.needs_routes(cx.config, &cx.peers[id].config);
            connector.forget_peer(cx, id);
            cx.peers.remove(id);
        }
    }
}

impl Node {
    /// Takes any datagram that arrived at the UDP port.
    pub fn receive_gossip(&mut self, from: SocketAddr, datagram: &[u8], now: Instant) {
        let Some(membership) = &mut self.members.membership else { return };
        membership.receive(from, datagram, now);
        if let Some(endpoint) = membership.take_greeter() {
            self.members.greeted(&self.config, endpoint, now);
        }
    }

    /// A datagram to send from the UDP port. Ask after each turn, and after [`Self::stop`].
    pub fn next_gossip(&mut self) -> Option<(SocketAddr, Vec<u8>)> {
        let Members { farewells, membership, .. } = &mut self.members;
        farewells.pop().or_else(|| membership.as_mut()?.next_datagram())
    }

    /// Takes the members that an earlier daemon remembered. Call it before [`Self::listen`].
    pub fn set_contacts(&mut self, contacts: Vec<Contact>) {
        self.members.contacts = (self.join_digest(), contacts);
    }

    /// The members to remember for the next start.
    pub fn contacts(&self) -> Vec<Contact> {
        match (&self.members.membership, &self.members.contacts) {
            (Some(gossip), _) => gossip.contacts(),
            (None, (digest, contacts)) if *digest == self.join_digest() => contacts.clone(),
            (None, _) => Vec::new(),
        }
    }

    /// The digest of the `join` list, or zero without `[cluster]`.
    pub fn join_digest(&self) -> u32 {
        self.config.cluster.as_ref().map_or(0, |it| join_digest(&it.join))
    }

    /// The peer entries that stand for members.
    pub fn member_entries(&self) -> impl Iterator<Item = &crate::config::Peer> {
        self.peers.all().filter(|peer| peer.member.is_some()).map(|peer| &peer.config)
    }

    pub(super) fn announce_membership(&mut self, now: Instant) {
        let (members, connector, cx) = &mut self.parts(now);
        members.announce(connector, cx);
    }
}
