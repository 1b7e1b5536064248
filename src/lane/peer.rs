//! A lane's record of its peers: their connections, and the messages queued for them.

use std::collections::VecDeque;
use std::ops::{Index, IndexMut};
use std::sync::Arc;
use std::time::Instant;

use arrayvec::ArrayVec;

use super::counters::{Load, PeerCounters};
use crate::buffer::TxBuffer;
use crate::link::wire::MAX_CONNECTIONS;
use crate::packet::Offloads;

/// The most messages queued for one peer, however large the transmit pool.
pub(super) const MAX_QUEUE: usize = 256;
/// A peer with this many messages that it cannot take is congested.
const CONGESTED: usize = 4;
/// The most packets that wait for a peer to connect.
pub(super) const MAX_WAITING: usize = 8;

/// A data message whose header is still to be written, unless it is a broadcast.
pub(super) struct Message {
    pub buffer: TxBuffer,
    pub len: usize,
    pub load: Load,
    /// Which of the peer's active connections it takes.
    pub choice: usize,
    pub broadcast: bool,
}

pub(super) struct Peer {
    pub counters: Arc<PeerCounters>,
    /// Its connections that are up, by rising number.
    pub conns: Vec<usize>,
    /// Those that carry traffic: the ones not stalled, or else all.
    pub active: ArrayVec<usize, MAX_CONNECTIONS>,
    pub stalled: bool,
    pub mtu: u16,
    pub offloads: Offloads,
    pub queue: VecDeque<Message>,
    /// Frames with their lengths, kept while the peer has no connection and its terms are unknown.
    pub waiting: VecDeque<(TxBuffer, usize)>,
    /// Until when frames may wait.
    pub grace: Instant,
    ready: bool,
    /// Its part in the lane's counts.
    responsive: bool,
    congested: bool,
}

impl Peer {
    pub fn new(counters: Arc<PeerCounters>, grace: Instant) -> Self {
        Self {
            counters,
            conns: Vec::new(),
            active: ArrayVec::new(),
            stalled: false,
            mtu: 0,
            offloads: Offloads::NONE,
            queue: VecDeque::with_capacity(MAX_QUEUE),
            waiting: VecDeque::with_capacity(MAX_WAITING),
            grace,
            ready: false,
            responsive: false,
            congested: false,
        }
    }
}

/// The peers, by the index that the routes give.
#[derive(Default)]
pub(super) struct Peers {
    slots: Vec<Option<Peer>>,
    /// Peers that may be able to send something queued.
    ready: Vec<usize>,
    responsive: usize,
    congested: usize,
}

impl Peers {
    /// One more than the highest index.
    pub fn bound(&self) -> usize {
        self.slots.len()
    }

    pub fn get(&self, index: usize) -> Option<&Peer> {
        self.slots.get(index)?.as_ref()
    }

    pub fn iter(&self) -> impl Iterator<Item = (usize, &Peer)> {
        self.slots.iter().enumerate().filter_map(|(index, peer)| Some((index, peer.as_ref()?)))
    }

    /// Replaces a peer that has no connection and no buffers left.
    pub fn set(&mut self, index: usize, peer: Option<Peer>) {
        if self.slots.len() <= index {
            self.slots.resize_with(index + 1, || None);
            self.ready.reserve(self.slots.len());
        }
        if std::mem::replace(&mut self.slots[index], peer).is_some_and(|old| old.ready) {
            self.ready.retain(|&ready| ready != index);
        }
    }

    /// Notes that the peer may be able to send, if it has anything queued.
    pub fn wake(&mut self, index: usize) {
        let peer = &mut self[index];
        if !peer.queue.is_empty() && !std::mem::replace(&mut peer.ready, true) {
            self.ready.push(index);
        }
    }

    pub fn any_ready(&self) -> bool {
        !self.ready.is_empty()
    }

    pub fn next_ready(&mut self) -> Option<usize> {
        let index = self.ready.pop()?;
        self[index].ready = false;
        Some(index)
    }

    /// Brings the counts up to date, after the peer has sent what it could or changed state.
    pub fn recount(&mut self, index: usize) {
        let peer = &mut self[index];
        let responsive = !peer.active.is_empty() && !peer.stalled;
        let congested = responsive && peer.queue.len() >= CONGESTED;
        let was_responsive = std::mem::replace(&mut peer.responsive, responsive);
        let was_congested = std::mem::replace(&mut peer.congested, congested);
        self.responsive = self.responsive + usize::from(responsive) - usize::from(was_responsive);
        self.congested = self.congested + usize::from(congested) - usize::from(was_congested);
    }

    /// Whether reading the TUN can wait, since no peer could take what comes. That gives senders
    /// the kernel's queue instead of our drops, and costs no other peer anything.
    pub fn all_congested(&self) -> bool {
        self.congested > 0 && self.congested == self.responsive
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
        self.slots[index].as_mut().expect("routes and connections name configured peers")
    }
}
