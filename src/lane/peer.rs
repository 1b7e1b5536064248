//! A lane's record of its peers, and which of a peer's connections a flow takes.

use std::sync::Arc;
use std::time::Instant;

use arrayvec::ArrayVec;

use super::conn::ConnIndex;
use super::counters::PeerCounters;
use super::tx::FlowKey;
use crate::link::timers::GRACE;
use crate::link::wire::MAX_CONNECTIONS;
use crate::packet::Offloads;

/// A connection that carries traffic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Active {
    pub index: ConnIndex,
    /// The connection's number among the peer's.
    pub number: usize,
}

/// Who sees to it that a peer without a connection is called.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Demand {
    /// The control thread, unasked or not at all.
    Off,
    /// The lane asks for that when it has a packet.
    Unasked,
    Asked,
}

pub(super) struct Peer {
    pub counters: Arc<PeerCounters>,
    /// The peer's connections that are up, oldest first.
    pub conns: Vec<ConnIndex>,
    /// The connections that carry traffic: the ones not stalled, or else all.
    pub active: ArrayVec<Active, MAX_CONNECTIONS>,
    /// While some connections are held back, the time at which they start at the latest.
    pub held_until: Option<Instant>,
    pub mtu: u16,
    pub offloads: Offloads,
    /// Until this time, frames wait for the peer to connect. Later ones are dropped.
    pub wait_until: Instant,
    pub demand: Demand,
}

impl Peer {
    pub fn new(counters: Arc<PeerCounters>, wait_until: Instant) -> Self {
        Self {
            counters,
            conns: Vec::new(),
            active: ArrayVec::new(),
            held_until: None,
            mtu: 0,
            offloads: Offloads::NONE,
            wait_until,
            demand: Demand::Off,
        }
    }

    /// Whether frames are parked for the peer while it has no connection, and not dropped.
    pub fn frames_wait(&self, now: Instant) -> bool {
        self.demand != Demand::Off || now < self.wait_until
    }

    /// Starts the wait for a new connection, after its last one has stopped taking packets.
    pub fn disconnected(&mut self, now: Instant) {
        self.wait_until = now + GRACE;
        if self.demand == Demand::Asked {
            self.demand = Demand::Unasked;
        }
    }

    /// For a peer that is called on demand: starts a wait unless one is on, and says whether it did.
    pub fn ask(&mut self, now: Instant) -> bool {
        let is_new = self.demand == Demand::Unasked || now >= self.wait_until;
        if is_new {
            (self.demand, self.wait_until) = (Demand::Asked, now + GRACE);
        }
        is_new
    }

    /// The connection that a flow takes, if there is any. Of two with one number it is the newer.
    pub fn conn_for(&self, flow: FlowKey) -> Option<ConnIndex> {
        match &self.active[..] {
            [only] => Some(only.index),
            all => all.iter().max_by_key(|it| flow.preference(it.number)).map(|it| it.index),
        }
    }
}
