//! A lane's record of its peers, and which of a peer's connections a flow takes.

use std::sync::Arc;
use std::time::Instant;

use arrayvec::ArrayVec;

use super::conn::ConnIndex;
use super::counters::PeerCounters;
use super::tx::FlowKey;
use crate::link::wire::MAX_CONNECTIONS;
use crate::packet::Offloads;

/// A connection that carries traffic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Active {
    pub index: ConnIndex,
    /// The connection's number among the peer's.
    pub number: usize,
}

pub(super) struct Peer {
    pub counters: Arc<PeerCounters>,
    /// The peer's connections that have a role.
    pub conns: Vec<ConnIndex>,
    /// The connections that carry traffic: the current ones not stalled, or else all current ones.
    pub active: ArrayVec<Active, MAX_CONNECTIONS>,
    /// While some connections are held back, the time at which they start at the latest.
    pub held_until: Option<Instant>,
    pub mtu: u16,
    pub offloads: Offloads,
    /// Whether frames are parked for the peer while it has no connection, and not dropped.
    pub frames_wait: bool,
}

impl Peer {
    pub fn new(counters: Arc<PeerCounters>) -> Self {
        Self {
            counters,
            conns: Vec::new(),
            active: ArrayVec::new(),
            held_until: None,
            mtu: 0,
            offloads: Offloads::NONE,
            frames_wait: true,
        }
    }

    /// The connection that a flow takes, if there is any.
    pub fn conn_for(&self, flow: FlowKey) -> Option<ConnIndex> {
        match &self.active[..] {
            [only] => Some(only.index),
            all => all.iter().max_by_key(|it| flow.preference(it.number)).map(|it| it.index),
        }
    }
}
