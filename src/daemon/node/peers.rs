//! The peers, listed or members, and what the lanes are told of them.
//!
//! A change to a peer only marks it. [`PeerTable::refresh`] then derives that peer's destinations
//! anew, and [`PeerTable::flush`] gives the lanes all changes in one step.

mod announced;
mod listed;

use std::collections::{BTreeSet, VecDeque};
use std::net::IpAddr;
use std::ops::{Index, IndexMut};
use std::sync::Arc;
use std::time::Instant;

use ipnet::IpNet;
use slotmap::SlotMap;

pub(super) use self::announced::Announced;
use super::Lanes;
use super::peer::{Entry, Peer};
use crate::lane::message::Command;
use crate::link::dial::Dialer;
use crate::link::peer::{Action, Input, Local, PeerLink, Settings, Want};
use crate::routing::{Candidacies, Change, Directory, Owners, PeerId};
use crate::schedule::Schedule;

pub(super) struct PeerTable {
    peers: SlotMap<PeerId, Peer>,
    pub local: Arc<Local>,
    pub is_stopping: bool,
    pub directory: Directory,
    pub owners: Owners,
    floating_ranges: Vec<IpNet>,
    /// When each link's timer is due.
    pub due: Schedule<PeerId>,
    /// What the links have decided, for the connector to carry out.
    pub actions: VecDeque<(PeerId, Action)>,
    /// The peers that have changed since their last refresh.
    pub changed: BTreeSet<PeerId>,
    /// The underlay addresses that have come into use or gone out of it, since they were last taken.
    pub moved_endpoints: BTreeSet<IpAddr>,
    /// The peers whose links may want their timers or calls at other times.
    unscheduled: BTreeSet<PeerId>,
    /// What the lanes have yet to be told.
    changes: Vec<Change>,
    changed_waits: BTreeSet<PeerId>,
    removed: Vec<PeerId>,
    lanes: Lanes,
    seeds: fastrand::Rng,
}

impl PeerTable {
    pub fn new(lanes: Lanes, local: Local, seed: u64) -> Self {
        Self {
            peers: SlotMap::default(),
            local: local.into(),
            is_stopping: false,
            directory: Directory::default(),
            owners: Owners::default(),
            floating_ranges: Vec::new(),
            due: Schedule::default(),
            actions: VecDeque::new(),
            changed: BTreeSet::new(),
            moved_endpoints: BTreeSet::new(),
            unscheduled: BTreeSet::new(),
            changes: Vec::new(),
            changed_waits: BTreeSet::new(),
            removed: Vec::new(),
            lanes,
            seeds: fastrand::Rng::with_seed(seed),
        }
    }

    pub fn all(&self) -> impl Iterator<Item = &Peer> {
        self.peers.values()
    }

    pub fn ids(&self) -> impl Iterator<Item = PeerId> {
        self.peers.keys()
    }

    pub fn get(&self, id: PeerId) -> Option<&Peer> {
        self.peers.get(id)
    }

    /// Gives a peer's link an input, unless the peer is gone.
    pub fn handle(&mut self, id: PeerId, input: Input, now: Instant) {
        self.handle_with(id, |link, _| link.handle(input, now));
    }

    /// The same for an input that needs the directory.
    pub fn handle_with(
        &mut self,
        id: PeerId,
        handle: impl FnOnce(&mut PeerLink, &Directory) -> Vec<Action>,
    ) {
        if let Some(peer) = self.peers.get_mut(id) {
            let before = peer.link_facts();
            let actions = handle(&mut peer.link, &self.directory);
            self.actions.extend(actions.into_iter().map(|action| (id, action)));
            self.unscheduled.insert(id);
            if peer.link_facts() != before {
                self.changed.insert(id);
            }
            self.note_endpoints(id);
        }
    }

    pub fn set_gossip_address(&mut self, id: PeerId, address: Option<IpAddr>) {
        self.peers[id].gossip_address = address;
        self.note_endpoints(id);
    }

    fn note_endpoints(&mut self, id: PeerId) {
        let Peer { link, gossip_address, underlay, .. } = &mut self.peers[id];
        let in_use = || link.addresses_in_use().chain(*gossip_address);
        let is_gone = |ip: &mut IpAddr| in_use().all(|it| it != *ip);
        self.moved_endpoints.extend(underlay.extract_if(.., is_gone));
        for ip in in_use() {
            if !underlay.contains(&ip) {
                underlay.push(ip);
                self.moved_endpoints.insert(ip);
            }
        }
    }

    /// Makes the calls to every peer due, by applying `reset` to each dialer.
    pub fn redial_all(&mut self, reset: fn(&mut Dialer, Instant), now: Instant) {
        for id in Vec::from_iter(self.ids()) {
            self.handle(id, Input::Redial(reset), now);
        }
    }

    pub fn set_local(&mut self, local: Local, now: Instant) {
        if local != *self.local {
            self.local = local.into();
            self.configure_all(now);
        }
    }

    /// Parts from every peer, and makes no more calls.
    pub fn stop(&mut self, now: Instant) {
        self.is_stopping = true;
        self.configure_all(now);
    }

    fn configure_all(&mut self, now: Instant) {
        for id in Vec::from_iter(self.ids()) {
            let settings = self.peers[id].link.settings().clone();
            self.configure(id, Settings { local: self.local.clone(), ..settings }, now);
        }
    }

    fn configure(&mut self, id: PeerId, mut settings: Settings, now: Instant) {
        if self.is_stopping {
            settings.want = Want::Never;
        }
        if settings != *self.peers[id].link.settings() {
            self.handle(id, Input::Configure(settings), now);
            self.changed.insert(id);
        }
    }

    /// Changes the peer `id`, or adds one.
    pub fn set(
        &mut self,
        id: Option<PeerId>,
        entry: Entry,
        settings: Settings,
        now: Instant,
    ) -> PeerId {
        let id = id.unwrap_or_else(|| {
            let link = PeerLink::new(settings.clone(), self.seeds.u64(..), now);
            let id = self.peers.insert(Peer::new(link, self.lanes.len(), now));
            self.unscheduled.insert(id);
            self.note_endpoints(id);
            for (lane, counters) in self.lanes.iter().zip(&self.peers[id].counters) {
                lane.commands.send(Command::AddPeer(id, counters.clone()));
            }
            id
        });
        self.configure(id, settings, now);
        let peer = &mut self.peers[id];
        if entry != peer.entry {
            for problem in entry.problems.iter().filter(|it| !peer.entry.problems.contains(it)) {
                let text = format!(": {problem}");
                peer.address_log.announce(log::Level::Warn, &entry.name, &text, now);
            }
            peer.identity = entry.member.or(peer.identity);
            peer.entry = entry;
            self.changed.insert(id);
        }
        id
    }

    /// Closes a peer's connections at once, and removes the peer with its routes.
    pub fn remove(&mut self, id: PeerId, now: Instant) {
        self.handle(id, Input::Disconnect, now);
        self.set_candidacies(id, Candidacies::new());
        self.moved_endpoints.extend(self.peers.remove(id).into_iter().flat_map(|it| it.underlay));
        self.changed_waits.remove(&id);
        self.removed.push(id);
    }

    /// Brings all that follows from a peer's entry, link and announcements up to date.
    pub fn refresh(&mut self, id: PeerId, now: Instant) {
        self.changed.remove(&id);
        if !self.peers.contains_key(id) {
            return;
        }
        self.update_routes(id);
        if self.is_stopping {
            return;
        }
        let peer = &mut self.peers[id];
        peer.log_changes(now);
        let packets_wait = peer.link.packets_wait();
        if std::mem::replace(&mut peer.packets_wait, packets_wait) != packets_wait {
            self.changed_waits.insert(id);
        }
    }

    /// Sets the timer of a peer whose link has had an input, and gives that peer.
    pub fn schedule_next(&mut self) -> Option<PeerId> {
        let id = self.unscheduled.pop_first()?;
        match self.get(id).and_then(|peer| peer.link.deadline()) {
            Some(deadline) => self.due.set(id, deadline),
            None => _ = self.due.remove(id),
        }
        Some(id)
    }

    pub fn update_routes(&mut self, id: PeerId) {
        self.set_candidacies(id, self.peers[id].derive_candidacies(&self.floating_ranges));
    }

    fn set_candidacies(&mut self, id: PeerId, new: Candidacies) {
        let peer = &mut self.peers[id];
        let changes = self.owners.replace(id, &peer.candidacies, &new);
        peer.candidacies = new;
        self.route(changes);
    }

    pub fn route(&mut self, changes: impl IntoIterator<Item = Change>) {
        for change in changes {
            self.directory.apply(&change);
            self.changes.push(change);
        }
    }

    pub fn flush_routes(&mut self) {
        if !self.changes.is_empty() {
            let changes = Arc::<[_]>::from(std::mem::take(&mut self.changes));
            self.tell_lanes(|| Command::Route(changes.clone()));
        }
    }

    /// Tells the lanes of all changes, once the actions have been carried out. The routes go first,
    /// so that no packet is refused whose route has moved to another peer.
    pub fn flush(&mut self) {
        self.flush_routes();
        for id in std::mem::take(&mut self.changed_waits) {
            self.tell_lanes(|| Command::PacketsWait(id, self.peers[id].packets_wait));
        }
        for id in std::mem::take(&mut self.removed) {
            self.tell_lanes(|| Command::RemovePeer(id));
        }
    }

    pub fn tell_lanes(&self, command: impl Fn() -> Command) {
        for lane in self.lanes.iter() {
            lane.commands.send(command());
        }
    }
}

impl Index<PeerId> for PeerTable {
    type Output = Peer;

    fn index(&self, id: PeerId) -> &Peer {
        &self.peers[id]
    }
}

impl IndexMut<PeerId> for PeerTable {
    fn index_mut(&mut self, id: PeerId) -> &mut Peer {
        &mut self.peers[id]
    }
}
