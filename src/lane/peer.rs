//! A lane's record of its peers, and which of a peer's connections a flow takes.

use std::ops::{Index, IndexMut};
use std::sync::Arc;
use std::time::Instant;

use arrayvec::ArrayVec;

use super::counters::PeerCounters;
use super::tx::FlowKey;
use crate::link::wire::MAX_CONNECTIONS;
use crate::packet::Offloads;

/// A connection that carries traffic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Active {
    pub index: usize,
    /// Its number among the peer's.
    pub number: usize,
}

pub(super) struct Peer {
    pub counters: Arc<PeerCounters>,
    /// Its connections that are up, oldest first.
    pub conns: Vec<usize>,
    /// Those that carry traffic: the ones not stalled, or else all.
    pub active: ArrayVec<Active, MAX_CONNECTIONS>,
    /// While some of them are held, when they start in any case.
    pub held_until: Option<Instant>,
    pub mtu: u16,
    pub offloads: Offloads,
    /// Until when frames may wait for it to connect.
    pub grace: Instant,
}

impl Peer {
    pub fn new(counters: Arc<PeerCounters>, grace: Instant) -> Self {
        Self {
            counters,
            conns: Vec::new(),
            active: ArrayVec::new(),
            held_until: None,
            mtu: 0,
            offloads: Offloads::NONE,
            grace,
        }
    }

    /// The connection that a flow takes, if there is any.
    pub fn conn_for(&self, flow: FlowKey) -> Option<usize> {
        match &self.active[..] {
            [only] => Some(only.index),
            all => all.iter().max_by_key(|it| flow.preference(it.number)).map(|it| it.index),
        }
    }
}

/// The peers, by the index that the routes give.
#[derive(Default)]
pub(super) struct Peers(Vec<Option<Peer>>);

impl Peers {
    /// One more than the highest index.
    pub fn bound(&self) -> usize {
        self.0.len()
    }

    pub fn get(&self, index: usize) -> Option<&Peer> {
        self.0.get(index)?.as_ref()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Peer> {
        self.0.iter().flatten()
    }

    /// Replaces a peer that has no connection left.
    pub fn set(&mut self, index: usize, peer: Option<Peer>) {
        if self.0.len() <= index {
            self.0.resize_with(index + 1, || None);
        }
        self.0[index] = peer;
    }
}

impl Index<usize> for Peers {
    type Output = Peer;

    fn index(&self, index: usize) -> &Peer {
        self.get(index).expect("routes and connections name configured peers")
    }
}

impl IndexMut<usize> for Peers {
    fn index_mut(&mut self, index: usize) -> &mut Peer {
        self.0[index].as_mut().expect("routes and connections name configured peers")
    }
}
