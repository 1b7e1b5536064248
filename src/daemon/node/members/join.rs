//! This node's own part in the cluster: what it says of itself, where it looks, and when it leaves.

use std::net::{IpAddr, SocketAddr};
use std::time::Instant;

use super::Members;
use super::endpoints::{self, Listening};
use crate::cluster::{self, Contact, Gossip, MAX_FLOATING, Member};
use crate::config::{Config, Key};
use crate::daemon::node::Node;
use crate::daemon::node::names::Name;
use crate::link::peer::{Input, PeerState, Via};
use crate::link::seal::Cipher;
use crate::link::timers::RESTART;

impl Members {
    /// Until when packets wait for members that this node does not know yet.
    pub fn joining_until(&self) -> Option<Instant> {
        self.joining_since.filter(|_| !self.has_joined).map(|since| since + RESTART)
    }

    /// Tells the cluster that this node goes. The members stay known.
    pub fn say_farewell(&mut self) {
        if let Some(gossip) = &mut self.gossip {
            gossip.leave();
            self.farewells.extend(std::iter::from_fn(|| gossip.next_datagram()));
        }
    }

    /// Ends this node's run. The members' peers go with their next refresh.
    fn leave(&mut self) {
        self.say_farewell();
        if let Some(gossip) = self.gossip.take() {
            self.contacts = gossip.contacts();
        }
        self.joining_since = None;
        self.has_joined = false;
    }

    /// Leaves if the cluster would not know this node under a `new` config and `keys`.
    pub fn prepare_reload(&mut self, old: &Config, old_keys: &[Key], new: &Config, keys: &[Key]) {
        let joins = [old, new].map(Config::seeds);
        if new.cluster.is_none()
            || new.interface.identity() != old.interface.identity()
            || !keys.iter().any(|key| old_keys.contains(key))
        {
            self.leave();
        }
        if joins[0] != joins[1] {
            self.contacts.clear();
            if let Some(gossip) = &mut self.gossip {
                gossip.set_contacts(Vec::new());
            }
            self.has_new_seeds = joins[1].iter().all(|seed| !joins[0].contains(seed));
        }
        if let Some(gossip) = &mut self.gossip {
            gossip.set_keys(keys);
        }
    }
}

impl Node {
    /// The host names in `join`.
    pub(in crate::daemon::node) fn seed_names(config: &Config) -> impl Iterator<Item = &str> {
        config.seeds().iter().filter_map(|it| it.host.name())
    }

    /// The seeds whose addresses are known, this node included.
    pub fn seeds(&self) -> Vec<SocketAddr> {
        let mut seeds = Vec::new();
        for seed in self.config.seeds() {
            let mut addresses = Vec::from_iter(seed.host.ip());
            if let Some(name) = seed.host.name() {
                // Many hosts list their own name at a loopback address.
                let found = self.names.get(name).into_iter().flat_map(|it| &it.addresses);
                addresses.extend(found.filter(|it| !it.is_loopback()));
            }
            let port = seed.port.unwrap_or(self.config.interface.port);
            seeds.extend(addresses.into_iter().map(|ip| SocketAddr::new(ip, port)));
        }
        seeds
    }

    pub(super) fn is_own(&self, seed: SocketAddr) -> bool {
        let mut local = self.listeners.local().iter();
        seed.port() == self.config.interface.port && local.any(|own| own.net.addr() == seed.ip())
    }

    /// Brings what this node says of itself, and whom it looks for, up to date.
    pub(in crate::daemon::node) fn update_gossip(&mut self, now: Instant) {
        if self.config.cluster.is_none() || self.peers.is_stopping {
            return;
        }
        for name in Self::seed_names(&self.config) {
            self.names.request_for_seed(name, now);
        }
        let mut seeds = self.seeds();
        let mut me = self.own_entry(&seeds);
        // Greeting seeds that no member knows would join two clusters for good.
        let is_known = |&seed: &SocketAddr| {
            self.is_own(seed) || self.members.gossip.iter().any(|it| it.knows_socket(seed))
        };
        let is_answered = |name| self.names.get(name).is_some_and(Name::is_answered);
        if self.members.has_new_seeds && !Self::seed_names(&self.config).all(is_answered) {
            seeds.clear();
        }
        let has_moved =
            self.members.has_new_seeds && !seeds.is_empty() && !seeds.iter().any(is_known);
        self.members.has_new_seeds &= seeds.is_empty();
        seeds.retain(|&seed| !self.is_own(seed));

        let members = &mut self.members;
        let has_left = has_moved || members.gossip.as_ref().is_some_and(Gossip::is_forged);
        if has_left {
            members.leave();
            members.contacts.retain(|_| !has_moved);
        }
        if has_left || members.local != self.listeners.local() {
            members.local = self.listeners.local().into();
            members.mark_all();
            // The old run's members must become absent before a new run begins.
            self.derive(now);
        }
        let members = &mut self.members;
        members.joining_since.get_or_insert(now);
        // The config's checks leave one way to be invalid: having no endpoint yet. `status` says so.
        if let Some(gossip) = &mut members.gossip {
            if me.endpoints.is_empty() {
                me.endpoints.clone_from(&gossip.me().endpoints);
            }
            let _ = gossip.update_self(me);
        } else {
            let [run, seed] = [(); 2].map(|()| u64::from_le_bytes(self.connector.random()));
            // With the instance as its run, members can tell this node's calls from a duplicate's.
            me.run = if members.has_had_run { run } else { self.peers.local.identity.instance() };
            let wall_clock = self.wall_clock_at_start + (now - self.started);
            members.gossip = Gossip::new(me, &self.peers.local.keys, seed, now, wall_clock).ok();
            if let Some(gossip) = &mut members.gossip {
                members.has_had_run = true;
                gossip.set_contacts(std::mem::take(&mut members.contacts));
            }
        }
        if let Some(gossip) = &mut members.gossip {
            gossip.set_seeds(seeds);
        }
    }

    fn own_entry(&self, seeds: &[SocketAddr]) -> Member {
        let (interface, cluster) = (&self.config.interface, self.config.cluster.as_ref());
        let seeds = Vec::from_iter(seeds.iter().map(SocketAddr::ip));
        let [rdma, tcp] = [Via::Rdma, Via::Tcp].map(|via| self.listeners.addresses(via).collect());
        let listening = Listening { rdma, tcp };
        Member {
            name: cluster.and_then(|it| it.name.clone()).unwrap_or_default(),
            addresses: interface
                .addresses
                .iter()
                .map(|it| it.addr())
                .chain(interface.identity)
                .collect(),
            endpoints: endpoints::own(&self.config, &listening, self.listeners.local(), &seeds),
            port: interface.port,
            tcp_port: interface.tcp_port,
            advertise: cluster.map(|it| it.advertise.clone()).unwrap_or_default(),
            floating: self.own.claims.iter().copied().take(MAX_FLOATING).collect(),
            serial: Some(self.own.serial),
            groups: self.own.groups.clone(),
            version: Some(env!("CARGO_PKG_VERSION").into()),
            encrypt: Some(interface.encrypt),
            ciphers: Some((self.peers.local.features & Cipher::offer(true)).bits()),
            join_digest: self.join_digest(),
            ..Member::default()
        }
    }

    /// A digest of `join`, which stands for the cluster that this node means to be in.
    pub fn join_digest(&self) -> u32 {
        cluster::join_digest(self.config.seeds())
    }

    /// Takes the members that an earlier daemon remembered. Call it before [`Self::listen`].
    pub fn set_contacts(&mut self, contacts: Vec<Contact>) {
        self.members.contacts = contacts;
    }

    /// The members to remember for the next daemon.
    pub fn contacts(&self) -> Vec<Contact> {
        self.members.gossip.as_ref().map_or_else(|| self.members.contacts.clone(), Gossip::contacts)
    }

    /// Takes any datagram that arrived at the UDP port.
    pub fn receive_gossip(&mut self, from: SocketAddr, datagram: &[u8], now: Instant) {
        let Some(gossip) = &mut self.members.gossip else { return };
        gossip.receive(from, datagram, now);
        self.members.changed.extend(gossip.take_rerouted());
        if let Some(endpoint) = gossip.take_greeter() {
            self.members.greeted(endpoint, &mut self.peers.moved_endpoints, now);
        }
    }

    /// A datagram to send from the UDP port. Ask after each turn, and after [`Self::stop`].
    pub fn next_gossip(&mut self) -> Option<(SocketAddr, Vec<u8>)> {
        let Members { farewells, gossip, .. } = &mut self.members;
        farewells.pop().or_else(|| gossip.as_mut()?.next_datagram())
    }

    /// Connects an idle member, unless a connection has worked already or is being made.
    pub fn prove_connection(&mut self, now: Instant) {
        let own: IpAddr = self.config.interface.identity();
        // Each node starts behind its own place, so that not all call the same member.
        let members = self.members.peers.range(own..).chain(self.members.peers.range(..own));
        let in_state = |state| {
            members.clone().map(|(_, &id)| id).find(|&id| self.peers[id].link.state() == state)
        };
        if !self.connector.has_connected
            && in_state(PeerState::Connecting).is_none()
            && let Some(id) = in_state(PeerState::Idle)
        {
            self.peers.handle(id, Input::Needed, now);
            self.settle(now);
        }
    }
}
