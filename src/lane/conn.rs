//! A lane's record of one connection.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use super::counters::{ConnCounters, PeerCounters};
use super::message::NewConn;
use super::ring::{LocalRing, RemoteRing};
use crate::link::credits::Credits;
use crate::link::flight::{Flight, Receipts, Room};
use crate::link::handshake::Terms;
use crate::link::peer::{ConnKey, Role};
use crate::link::seal::Seal;
use crate::link::timers::Timers;
use crate::link::wire::{Header, Kind, MIN_WINDOW};
use crate::routing::PeerId;

slotmap::new_key_type! {
    /// A connection within its lane. It carries a generation, so it never names a later one.
    pub(super) struct ConnIndex;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Use {
    /// The connection has no receives yet, and waits for the receive pool to grow.
    NeedsMemory,
    /// The connection sends only messages without packets.
    ControlOnly,
    Packets,
    /// The connection waits for the control thread to detach and destroy it.
    Closed,
}

/// What a connection has once its peer is proved.
pub(super) struct Session {
    pub terms: Terms,
    pub timers: Timers,
}

/// What is done about a window that is above its target.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Surplus {
    None,
    /// The last check found one. A peer that is sending will use it up before the next check.
    Seen,
    /// The peer is idle. Up to this many credit messages are sent to it before the next check. It
    /// has to answer them with grants, and each of those spends one of its credits.
    Recalling(u32),
}

impl Surplus {
    /// A peer sends only one grant for half a window of messages, so a recall needs a bound.
    pub const RECALL: Self = Self::Recalling(256);

    pub fn credit_message_sent(&mut self) {
        if let Self::Recalling(left) = self {
            *left = left.saturating_sub(1);
        }
    }
}

pub(super) struct Conn {
    pub key: ConnKey,
    /// The connection's place among the lane's devices, and among that device's queue pairs.
    pub device: usize,
    pub pair: usize,
    pub peer: PeerId,
    pub number: usize,
    pub usage: Use,
    pub session: Option<Session>,
    /// Set together with `session`, if the connection is encrypted.
    pub seal: Option<Box<Seal>>,
    /// The nudges that came before `session`, whole. Encrypted ones are decrypted then.
    pub early_nudges: Vec<Vec<u8>>,
    /// Whether the peer has sent anything.
    pub has_heard: bool,
    pub stalled: bool,
    /// Whether the last check postponed the timeout because completions were unread.
    pub timeout_postponed: bool,
    /// Whether the connection is in the lane's list of that name.
    pub needs_service: bool,
    /// Whether the connection is among its device's `sharers`.
    pub shares_allowance: bool,
    pub credits: Credits,
    pub surplus: Surplus,
    pub next_window_review: Instant,
    pub flight: Flight,
    pub receipts: Receipts,
    /// Whether the connection must wait to send, because others are still delivering its flows.
    pub held: bool,
    /// As the control thread last said. Whether it is stalled is the lane's own knowledge.
    pub role: Role,
    /// The kinds and bodies of messages without packets that wait to be sent.
    pub outbox: VecDeque<(Kind, Vec<u8>)>,
    pub keepalive_due: bool,
    pub local_ring: Option<LocalRing>,
    pub remote_ring: Option<RemoteRing>,
    pub counters: Arc<ConnCounters>,
    /// Kept here because the peer may be removed before the connection is reclaimed.
    pub peer_counters: Arc<PeerCounters>,
}

impl Conn {
    pub fn new(
        key: ConnKey,
        new: &NewConn,
        [device, pair]: [usize; 2],
        peer_counters: Arc<PeerCounters>,
        now: Instant,
    ) -> Self {
        Self {
            key,
            device,
            pair,
            peer: new.peer,
            number: new.number,
            usage: Use::NeedsMemory,
            session: None,
            seal: None,
            early_nudges: Vec::new(),
            has_heard: false,
            stalled: false,
            timeout_postponed: false,
            needs_service: false,
            shares_allowance: false,
            credits: Credits::new(u32::try_from(new.capacity.receives).unwrap_or(MIN_WINDOW)),
            surplus: Surplus::None,
            next_window_review: now,
            flight: Flight::new(now),
            receipts: Receipts::default(),
            held: false,
            role: Role::Calling,
            outbox: VecDeque::new(),
            keepalive_due: false,
            local_ring: None,
            remote_ring: None,
            counters: new.counters.clone(),
            peer_counters,
        }
    }

    pub fn is_parting(&self) -> bool {
        matches!(self.role, Role::Parting { .. })
    }

    /// Notes a message sent, which serves as a keepalive whatever its kind.
    pub fn message_sent(&mut self, now: Instant) {
        self.keepalive_due = false;
        if let Some(session) = &mut self.session {
            session.timers.message_sent(now);
        }
    }

    /// Spends a credit on a message, and makes its header.
    pub fn next_header(&mut self, kind: Kind, now: Instant) -> Header {
        let may_probe = matches!(kind, Kind::Credit | Kind::Control) && self.usage == Use::Packets;
        let wants_receipt =
            self.flight.take_checkpoint(now) || may_probe && self.flight.take_probe(now);
        let receipts = self.receipts.take_owed();
        let could_use_more = match kind {
            Kind::Data | Kind::Ethernet => self.flight.room() == Room::Any,
            _ => receipts > 0,
        };
        self.credits.spend(kind, could_use_more).with_receipts(wants_receipt, receipts)
    }

    /// Whether a keepalive, grant or receipt is too urgent to wait for a data message to carry it.
    pub fn credit_message_is_due(&self) -> bool {
        self.keepalive_due
            || self.credits.grant_is_due()
            || self.receipts.any_owed()
            || self.flight.checkpoint_is_due()
            || (matches!(self.surplus, Surplus::Recalling(1..)) && self.credits.has_surplus())
    }

    pub fn publish(&self) {
        self.counters.credits.set(self.credits.available() as usize);
        self.counters.window.set(self.credits.window() as usize);
    }
}
