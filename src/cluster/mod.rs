//! Who is in the cluster. There is no I/O here: the caller moves the datagrams and tells the time.
//!
//! SWIM, from `foca`, finds failures and spreads news. Around it, `search` finds the cluster, `pull`
//! copies its roster, `doubts` asks members whose state is unsure, and `holders` turns the roster
//! into events. `docs/internals/protocol.md` has the protocol.

pub mod auth;
mod contacts;
mod counters;
mod doubts;
pub mod fields;
mod forgetting;
mod holders;
mod limits;
mod member;
mod pull;
mod receive;
mod replay;
mod roster;
mod search;
mod swim;
pub mod wire;
mod wrong_keys;
mod yielding;

use std::collections::{BTreeMap, VecDeque};
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant, SystemTime};

use auth::{Authenticator, Envelope};
pub use contacts::{Contact, join_digest};
pub use counters::{Counters, Refusal, Traffic};
use doubts::{Doubts, Step};
pub use forgetting::CannotForget;
use forgetting::Notices;
use holders::Holders;
pub use holders::{Conflict, Event};
pub use limits::*;
pub use member::{InvalidMember, Member};
use pull::Pulls;
use replay::{Clock, Seen};
use roster::{Known, Roster};
use rustc_hash::{FxHashMap, FxHashSet};
use swim::{Output, Swim};
pub use wire::Presence;
use wire::{Body, Id, Update};
use wrong_keys::WrongKeys;
use yielding::Yielded;

use crate::config::{Fingerprint, Key};
use crate::schedule::Schedule;

/// One node's part in the cluster.
///
/// After any call that changes it, send what [`Self::next_datagram`] gives, handle what
/// [`Self::next_event`] gives, and call [`Self::poll`] at [`Self::deadline`].
pub struct Gossip {
    me: Member,
    /// Since when this node has had its addresses. None until it has heard the cluster's clock.
    since: Option<u64>,
    left: bool,
    has_caught_up: bool,
    is_forged: bool,
    yielded: BTreeMap<IpAddr, Yielded>,
    /// See [`Self::take_greeter`].
    greeter: Option<IpAddr>,
    /// See [`Self::take_rerouted`].
    rerouted: Option<IpAddr>,
    /// The latest time that the caller has told.
    now: Instant,
    rng: fastrand::Rng,

    authenticator: Authenticator,
    clock: Clock,
    seen: Seen,
    outbox: VecDeque<(SocketAddr, Vec<u8>)>,
    counters: Counters,
    wrong_keys: WrongKeys,

    swim: Swim,
    roster: Roster,
    holders: Holders,
    doubts: Doubts,
    pulls: Pulls,
    /// When each member that is not live is to be forgotten.
    absent: Schedule<u64>,
    /// The identities to which a connection works.
    connected: FxHashSet<IpAddr>,
    notices: Notices,

    seeds: Vec<SocketAddr>,
    /// The run that last answered from each seed's address, which need not be one of its endpoints.
    seed_runs: FxHashMap<SocketAddr, u64>,
    /// Remembered members that have not been live since.
    earlier_contacts: Vec<Contact>,
    contacts_expire: Instant,
    next_search: Instant,
    search_pause: Duration,
}

impl Gossip {
    /// `seed` need not be secret, and `wall` need not be right.
    pub fn new(
        mut me: Member,
        keys: &[Key],
        seed: u64,
        now: Instant,
        wall: SystemTime,
    ) -> Result<Self, InvalidMember> {
        me.check()?;
        me.key_fingerprints = Fingerprint::of_each(keys);
        me.yielded.clear();
        me.forgotten.clear();
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut gossip = Self {
            swim: Swim::new(me.run, rng.u64(..), now),
            holders: Holders::new(me.run),
            me,
            since: None,
            left: false,
            has_caught_up: false,
            is_forged: false,
            yielded: BTreeMap::new(),
            greeter: None,
            rerouted: None,
            now,
            rng,
            authenticator: Authenticator::new(keys),
            clock: Clock::new(now, wall),
            seen: Seen::default(),
            outbox: VecDeque::new(),
            counters: Counters::default(),
            wrong_keys: WrongKeys::new(now),
            roster: Roster::new(),
            doubts: Doubts::default(),
            pulls: Pulls::new(now),
            absent: Schedule::default(),
            connected: FxHashSet::default(),
            notices: Notices::default(),
            seeds: Vec::new(),
            seed_runs: FxHashMap::default(),
            earlier_contacts: Vec::new(),
            contacts_expire: now,
            next_search: now,
            search_pause: FIRST_SEARCH,
        };
        gossip.roster.insert(gossip.swim.id());
        gossip.publish(Presence::Live);
        Ok(gossip)
    }

    /// Two nodes understand each other if they share any key.
    pub fn set_keys(&mut self, keys: &[Key]) {
        self.authenticator = Authenticator::new(keys);
        let fingerprints = Fingerprint::of_each(keys);
        if fingerprints != self.me.key_fingerprints && !self.left {
            self.me.key_fingerprints = fingerprints;
            self.publish(Presence::Live);
        }
    }

    /// Changes what this node says of itself. Its run and the fields that [`Gossip`] fills in stay,
    /// whatever `me` has.
    pub fn update_self(&mut self, mut me: Member) -> Result<(), InvalidMember> {
        me.check()?;
        me.run = self.me.run;
        me.key_fingerprints.clone_from(&self.me.key_fingerprints);
        me.yielded.clone_from(&self.me.yielded);
        me.forgotten.clone_from(&self.me.forgotten);
        if me == self.me || self.left {
            return Ok(());
        }
        // Having started early must not let it take an address that another member holds.
        if me.addresses.iter().any(|address| !self.me.addresses.contains(address)) {
            self.since = self.since.map(|_| self.clock.read(self.now));
        }
        if me.join_digest != self.me.join_digest {
            self.earlier_contacts.clear();
        }
        self.me = me;
        self.publish(Presence::Live);
        self.review_addresses();
        Ok(())
    }

    /// Tells whether a connection to a member works. An absent member is forgotten no sooner than
    /// [`FORGET`] after its last connection has ended.
    pub fn set_connected(&mut self, identity: IpAddr, is_connected: bool) {
        if is_connected {
            self.connected.insert(identity);
        } else if self.connected.remove(&identity)
            && let Some(run) = self.holders.run(identity)
            && self.absent.remove(run)
        {
            self.absent.set(run, self.now + FORGET);
        }
    }

    /// Tells the cluster that this node stops. Once the datagrams are sent, nothing more happens.
    pub fn leave(&mut self) {
        if self.left {
            return;
        }
        let me = self.me.run;
        self.publish(Presence::Left);
        for run in self.rng.choose_multiple(self.roster.runs(true), FAREWELLS) {
            for to in self.routes(run) {
                self.send_entry(to, run, me);
            }
        }
        self.left = true;
    }

    /// Takes any bytes. Read with room for more than [`MAX_DATAGRAM`], so that excess is noticed.
    pub fn receive(&mut self, from: SocketAddr, datagram: &[u8], now: Instant) {
        self.counters.received.count(datagram);
        if !self.left {
            self.set_time(now);
            if let Err(reason) = self.handle(from, datagram) {
                self.counters.refuse(reason);
                if reason == Refusal::WrongKey {
                    self.answer_wrong_key(from, datagram);
                }
            } else {
                self.wrong_keys.clear(from);
                self.review_addresses();
                self.review_notices();
            }
        }
    }

    /// After [`Self::receive`], the endpoint of a node that has said hello. The answer needs a route
    /// there, although that node may be no member yet.
    pub fn take_greeter(&mut self) -> Option<IpAddr> {
        self.greeter.take()
    }

    /// The identity of the member whose [`Self::heard_at`] the last datagram may have changed.
    pub fn take_rerouted(&mut self) -> Option<IpAddr> {
        self.rerouted.take()
    }

    /// Which of its endpoints `member` was last heard from. Its datagrams go there.
    pub fn heard_at(&self, member: &Member) -> Option<IpAddr> {
        let route = self.roster.get(member.run)?.route?;
        Some(route.ip()).filter(|it| member.endpoints.contains(it))
    }

    /// Does what is due.
    pub fn poll(&mut self, now: Instant) {
        if self.left {
            return;
        }
        self.set_time(now);
        self.swim.poll();
        self.follow_swim();
        while let Some((run, step)) = self.doubts.pop_due(self.now) {
            match (step, self.roster.get(run).map(|known| known.generation)) {
                (_, None) => {}
                (Step::Ask, _) => self.ask(run),
                (Step::GiveUp(Some(suspicion)), _) => self.swim.expire(suspicion),
                (Step::GiveUp(None), Some(generation)) => {
                    self.swim.apply(Update::down(Id { run, generation }));
                }
            }
            self.follow_swim();
        }
        while let Some(run) = self.absent.pop_due(self.now) {
            if self.is_connected(run) {
                self.absent.set(run, self.now + FORGET);
            } else {
                self.remove(run);
            }
        }
        self.review_addresses();
        self.review_notices();
        if self.next_search <= self.now {
            self.search();
        }
    }

    /// When to call [`Self::poll`], which may be at once. None after [`Self::leave`].
    pub fn deadline(&self) -> Option<Instant> {
        let times = [self.swim.deadline(), self.doubts.deadline(), self.absent.next_time()];
        let times = times.into_iter().chain(self.yielded.values().map(|it| it.until));
        (!self.left).then(|| times.flatten().fold(self.next_search, Instant::min))
    }

    pub fn next_datagram(&mut self) -> Option<(SocketAddr, Vec<u8>)> {
        self.outbox.pop_front().inspect(|(_, datagram)| self.counters.sent.count(datagram))
    }

    pub fn next_event(&mut self) -> Option<Event> {
        self.holders.next_event(&self.roster, self.me.identity())
    }

    /// A member as of the last event for its identity, without the addresses that it has lost.
    /// None from [`Event::Forgotten`] on.
    pub fn member(&self, identity: IpAddr) -> Option<(Member, Presence)> {
        self.holders.member(identity)
    }

    /// The identities that have a [`Self::member`], in ascending order.
    pub fn identities(&self) -> impl Iterator<Item = IpAddr> {
        self.holders.ring(IpAddr::from([0; 4])).map(|(identity, _)| identity)
    }

    /// Whether this node or any member, even an absent one, receives gossip at `socket`. For a socket
    /// of no live member, this reads every absent member's entry.
    pub fn knows_socket(&self, socket: SocketAddr) -> bool {
        self.holders.is_listening(socket)
            || self.roster.runs(false).any(|run| self.sockets(run).contains(&socket))
    }

    /// Whether others hold an entry of this run that it never published and cannot correct. Only a
    /// new run is a member again.
    pub fn is_forged(&self) -> bool {
        self.is_forged
    }

    /// The conflicts that stand, as of the last event.
    pub fn conflicts(&self) -> impl Iterator<Item = Conflict> {
        self.holders.conflicts(&self.roster)
    }

    /// Whether this node's roster has at some time been the same as another member's.
    pub fn has_caught_up(&self) -> bool {
        self.has_caught_up
    }

    pub fn me(&self) -> &Member {
        &self.me
    }

    pub fn counters(&self) -> &Counters {
        &self.counters
    }

    /// Nanoseconds on a clock that never goes back, and that members in contact share to within
    /// the network's delay, whatever their wall clocks say.
    pub fn clock(&self, now: Instant) -> u64 {
        self.clock.read(now)
    }

    fn set_time(&mut self, now: Instant) {
        self.now = self.now.max(now);
        self.swim.set_time(self.now);
    }

    /// Makes a new version of this node's entry.
    fn publish(&mut self, presence: Presence) {
        let since = self.since.unwrap_or_default();
        let fields = fields::encode(&self.me);
        self.edit(self.me.run, |known| {
            known.presence = presence;
            known.since = since;
            known.fields = fields.into();
            known.version = known.version.saturating_add(1);
        });
        self.spread(self.me.run);
    }

    fn spread(&mut self, run: u64) {
        if let Some(entry) = self.roster.entry(run) {
            self.swim.spread(entry);
        }
    }

    /// Changes a member in the roster, and all that follows from the roster.
    fn edit(&mut self, run: u64, edit: impl FnOnce(&mut Known)) {
        let was_live = self.roster.is_live(run);
        let before = self.roster.member(run);
        self.roster.edit(run, edit);
        let after = self.roster.live_member(run);
        self.holders.update(&self.roster, before.as_ref().filter(|_| was_live), after.as_ref());
        if let Some(member) = before {
            self.holders.review(member.identity());
        }
        if self.roster.is_live(run) {
            self.absent.remove(run);
        } else {
            self.absent.set_at_latest(run, self.now + FORGET);
        }
    }

    fn remove(&mut self, run: u64) {
        if let Some(member) = self.roster.member(run) {
            self.keep_as_contact(&member);
            self.holders.review(member.identity());
        }
        if let Some(id) = self.roster.remove(run) {
            self.swim.forget(id);
        }
        self.absent.remove(run);
        self.doubts.end(run);
    }

    /// Whether `run` stands for an identity to which a connection works.
    fn is_connected(&self, run: u64) -> bool {
        let identity = self.roster.member(run).map(|member| member.identity());
        identity.is_some_and(|it| self.connected.contains(&it) && self.holders.run(it) == Some(run))
    }

    fn is_alone(&self) -> bool {
        self.roster.live() == 1
    }

    /// Sends what SWIM has to send, and makes the roster agree with it.
    fn follow_swim(&mut self) {
        while let Some(output) = self.swim.next_output() {
            match output {
                Output::Send { run, body } => {
                    for to in self.routes(run) {
                        self.send(to, run, &body);
                    }
                }
                Output::Up(id) => self.change_presence(id.run, Presence::Silent, Presence::Live),
                Output::Down(id) => self.change_presence(id.run, Presence::Live, Presence::Silent),
                Output::Renewed(id) => {
                    self.doubts.end(id.run);
                    self.roster.edit(id.run, |known| known.generation = id.generation);
                }
                Output::Late(run) if self.roster.entry(run).is_some() => {
                    self.roster.set_route(run, None);
                }
                Output::Late(_) => {}
                Output::Suspected(run, suspicion) => {
                    self.doubts.start(run, self.now, Some(suspicion));
                }
            }
        }
    }

    fn change_presence(&mut self, run: u64, from: Presence, to: Presence) {
        self.doubts.end(run);
        if self.roster.get(run).is_some_and(|known| known.presence == from) {
            self.edit(run, |known| known.presence = to);
        }
    }

    fn is_own(&self, socket: SocketAddr) -> bool {
        self.me.sockets().any(|own| own == socket)
    }

    fn sockets(&self, run: u64) -> Vec<SocketAddr> {
        self.roster.member(run).iter().flat_map(Member::sockets).collect()
    }

    /// Where datagrams for a member go.
    fn routes(&self, run: u64) -> Vec<SocketAddr> {
        match self.roster.get(run).and_then(|known| known.route) {
            Some(route) => vec![route],
            None => self.sockets(run).into_iter().filter(|&to| !self.is_own(to)).collect(),
        }
    }

    /// Sends the entry of the run `about`.
    fn send_entry(&mut self, to: SocketAddr, receiver: u64, about: u64) {
        let entries = self.roster.entry(about).into_iter().collect();
        self.send(to, receiver, &Body::Entries { next: 0, entries }.encode());
    }

    fn send(&mut self, to: SocketAddr, receiver: u64, body: &[u8]) {
        let stamp = self.clock.stamp(self.now);
        self.send_stamped(to, receiver, stamp, body);
    }

    fn send_stamped(&mut self, to: SocketAddr, receiver: u64, stamp: u64, body: &[u8]) {
        let sender = self.me.run;
        let digest = self.roster.digest();
        let datagram = self.authenticator.sign(Envelope { sender, receiver, stamp, digest }, body);
        self.post(to, datagram);
    }

    fn post(&mut self, to: SocketAddr, datagram: Vec<u8>) {
        if self.left || self.outbox.len() == MAX_OUTBOX {
            self.counters.unsent += 1;
        } else {
            self.outbox.push_back((to, datagram));
        }
    }
}
