//! The connection manager of a whole network: addresses, listeners, and the ends of connections.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::{Arc, Mutex, Weak};

use super::bell::Bell;
use super::card::{Card, Counted, Counts};
use super::pair::Pair;
use super::wire::{Move, Wire};
use super::{Profile, lock};
use rctun::fabric::{ConnId, Event, Path, PortChange};

/// A node's waiting events.
#[derive(Default)]
pub(super) struct Mailbox {
    pub events: Mutex<VecDeque<(Option<ConnId>, Event)>>,
    pub bell: Bell,
}

impl Mailbox {
    fn deliver(&self, id: Option<ConnId>, event: Event) {
        let mut events = lock(&self.events);
        events.push_back((id, event));
        self.bell.set(true);
    }
}

/// An address, with the device and the node that last had it.
pub(super) struct Port {
    pub card: Arc<Card>,
    pub mailbox: Weak<Mailbox>,
    pub listeners: BTreeSet<u16>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    Resolving,
    Resolved,
    Connecting,
    Requested,
    Connected,
    Ended,
}

/// What an end is about to learn.
pub(super) enum Signal {
    Resolved,
    /// Its own request has reached the remote address.
    Knock(Vec<u8>),
    Accepted(Vec<u8>),
    Rejected(Vec<u8>),
    Failed(&'static str),
}

/// One end of a connection.
pub(super) struct End {
    pub card: Arc<Card>,
    pub mailbox: Arc<Mailbox>,
    pub path: Path,
    pub state: State,
    pub peer: Option<ConnId>,
    pub pair: Weak<Pair>,
    /// Alive while the pair's owner is.
    pub owner: Weak<Counted>,
    signals: VecDeque<Signal>,
    _counted: Counted,
}

impl End {
    fn route(&self) -> (IpAddr, IpAddr) {
        route(self.path.local.ip(), self.path.remote.ip())
    }

    pub fn fail_pair(&self) {
        if let Some(pair) = self.pair.upgrade() {
            pair.fail();
        }
    }
}

fn route(a: IpAddr, b: IpAddr) -> (IpAddr, IpAddr) {
    (a.min(b), a.max(b))
}

pub(super) struct Switch {
    pub wire: Arc<Wire>,
    pub ports: BTreeMap<IpAddr, Port>,
    pub ends: BTreeMap<ConnId, End>,
    cuts: BTreeSet<(IpAddr, IpAddr)>,
    /// While the path service is slow, the calls that wait for it.
    pub path_queries: Option<VecDeque<ConnId>>,
}

impl Switch {
    pub fn new(wire: Arc<Wire>) -> Self {
        Self {
            wire,
            ports: BTreeMap::new(),
            ends: BTreeMap::new(),
            cuts: BTreeSet::new(),
            path_queries: None,
        }
    }

    pub fn port(&mut self, address: IpAddr) -> &mut Port {
        self.ports.get_mut(&address).expect("a node has had this address")
    }

    /// Puts a new device behind `address`.
    pub fn plug(&mut self, address: IpAddr, profile: Profile, mailbox: Weak<Mailbox>) {
        let old = self.ports.get(&address);
        let counts = old.map_or_else(Arc::<Counts>::default, |port| port.card.counts.clone());
        let card = Arc::new(Card::new(address, profile, self.wire.clone(), counts));
        self.ports.insert(address, Port { card, mailbox, listeners: BTreeSet::new() });
    }

    /// Tells the node at `address` of a change to its port.
    pub fn announce(&mut self, address: IpAddr, change: PortChange) {
        let Port { card, mailbox, .. } = self.port(address);
        let event = Event::PortChanged { device: card.device.clone(), port: 1, change };
        mailbox.upgrade().expect("a node has the address").deliver(None, event);
    }

    pub fn unplug(&mut self, address: IpAddr) {
        let port = self.port(address);
        if port.card.removed.swap(true, Relaxed) {
            return;
        }
        let device = port.card.device.id;
        let listeners = std::mem::take(&mut port.listeners);
        let listeners = listeners.into_iter().map(|port| (address, port).into()).collect();
        let mailbox = port.mailbox.upgrade();
        for (&id, end) in self.ends.iter_mut().filter(|(_, end)| end.card.device.id == device) {
            // Without a path, its owner cannot know that the removal concerns it.
            if std::mem::replace(&mut end.state, State::Ended) == State::Resolving {
                end.mailbox.deliver(Some(id), Event::Failed { id, reason: "no route".into() });
            }
            end.fail_pair();
        }
        if let Some(mailbox) = mailbox {
            mailbox.deliver(None, Event::DeviceRemoved { device, listeners });
        }
    }

    pub fn open(
        &mut self,
        card: Arc<Card>,
        mailbox: Arc<Mailbox>,
        (local, remote): (SocketAddr, SocketAddr),
        state: State,
    ) -> ConnId {
        let id = ConnId(self.wire.serial().into());
        let end = End {
            path: Path::new(card.device.clone(), card.port(), local, remote),
            _counted: card.count(|census| &mut census.ids),
            card,
            mailbox,
            state,
            peer: None,
            pair: Weak::new(),
            owner: Weak::new(),
            signals: VecDeque::new(),
        };
        self.ends.insert(id, end);
        id
    }

    /// Removes an end, and sends its peer a last signal.
    pub fn close(&mut self, id: ConnId, last: Signal) {
        let Some(end) = self.ends.remove(&id) else { return };
        end.fail_pair();
        lock(&end.mailbox.events).retain(|(about, _)| *about != Some(id));
        if let Some(peer) = end.peer {
            self.signal(peer, last);
        }
    }

    /// Starts a call's search for its path. Only a host that can be reached leads to a query.
    pub fn find_path(&mut self, id: ConnId) {
        let is_reachable = !self.is_cut(id);
        match self.path_queries.as_mut().filter(|_| is_reachable) {
            Some(queries) => {
                queries.push_back(id);
                self.ends[&id].mailbox.deliver(Some(id), Event::FindingPath { id });
            }
            None => self.signal(id, Signal::Resolved),
        }
    }

    pub fn signal(&mut self, id: ConnId, signal: Signal) {
        if let Some(end) = self.ends.get_mut(&id) {
            end.signals.push_back(signal);
            self.wire.schedule(Move::Signal(id));
        }
    }

    pub fn is_cut(&self, id: ConnId) -> bool {
        self.ends.get(&id).is_some_and(|end| self.cuts.contains(&end.route()))
    }

    pub fn set_cut(&mut self, a: IpAddr, b: IpAddr, cut: bool) {
        let route = route(a, b);
        if !if cut { self.cuts.insert(route) } else { self.cuts.remove(&route) } {
            return;
        }
        for (&id, end) in self.ends.iter().filter(|(_, end)| end.route() == route) {
            if let Some(pair) = end.pair.upgrade() {
                pair.set_cut(cut);
            }
            end.signals.iter().for_each(|_| self.wire.schedule(Move::Signal(id)));
        }
    }

    /// The ends at `local` of its connections with `remote`.
    pub fn ends_between(&self, local: IpAddr, remote: IpAddr) -> Vec<ConnId> {
        let between = |path: &Path| (path.local.ip(), path.remote.ip()) == (local, remote);
        self.ends.iter().filter(|(_, end)| between(&end.path)).map(|(&id, _)| id).collect()
    }

    /// Makes one move, and returns false if nothing was on its way.
    pub fn step(&mut self) -> bool {
        let Some(next) = self.wire.pick() else { return false };
        match next {
            Move::Signal(id) => self.arrive(id),
            Move::Transmit(pair) => pair.upgrade().iter().for_each(Pair::transmit),
            Move::Acknowledge(pair) => pair.upgrade().iter().for_each(|pair| pair.acknowledge()),
        }
        true
    }

    /// Makes every move at once, unless the test makes them.
    pub fn run_on(&mut self) {
        while !self.wire.stepped && self.step() {}
    }

    fn arrive(&mut self, id: ConnId) {
        if self.is_cut(id) {
            return;
        }
        let Some(end) = self.ends.get_mut(&id) else { return };
        let Some(signal) = end.signals.pop_front().filter(|_| end.state != State::Ended) else {
            return;
        };
        let (state, event) = match signal {
            Signal::Knock(data) => return self.knock(id, data),
            Signal::Resolved => (State::Resolved, Event::Resolved { id, path: end.path.clone() }),
            Signal::Accepted(data) => {
                if let Some(pair) = end.pair.upgrade() {
                    pair.may_send.store(true, Release);
                }
                (State::Connected, Event::Accepted { id, data })
            }
            Signal::Rejected(data) => (State::Ended, Event::Rejected { id, data }),
            Signal::Failed(reason) => (State::Ended, Event::Failed { id, reason: reason.into() }),
        };
        end.state = state;
        end.mailbox.deliver(Some(id), event);
        if state == State::Ended {
            end.fail_pair();
        }
    }

    fn knock(&mut self, caller: ConnId, data: Vec<u8>) {
        let Path { local, remote, mtu, .. } = self.ends[&caller].path;
        let port = self.ports.get(&remote.ip()).filter(|to| to.listeners.contains(&remote.port()));
        let Some((card, mailbox)) = port.and_then(|to| Some((&to.card, to.mailbox.upgrade()?)))
        else {
            return self.signal(caller, Signal::Failed("nothing listens there"));
        };
        let id = self.open(card.clone(), mailbox.clone(), (remote, local), State::Requested);
        for (end, peer) in [(caller, id), (id, caller)] {
            self.ends.entry(end).and_modify(|end| end.peer = Some(peer));
        }
        mailbox.deliver(
            Some(id),
            Event::Request { id, path: Path { mtu, ..self.ends[&id].path.clone() }, data },
        );
    }
}
