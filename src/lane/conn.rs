//! A lane's record of one connection.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use super::counters::{ConnCounters, PeerCounters};
use super::message::ConnKey;
use super::ring::{LocalRing, RemoteRing};
use super::tx::FlowKey;
use crate::link::credits::Credits;
use crate::link::flight::{Flight, Receipts, Room};
use crate::link::handshake::{Confirm, Terms};
use crate::link::timers::Timers;
use crate::link::wire::{Header, Kind};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    /// Waiting for the receive pool to grow.
    Starved,
    /// Receives are posted. The only message in turn is a confirmation.
    Ready,
    /// The control thread is checking the confirmation. Only a nudge is in turn.
    Proving,
    /// Our confirmation is due or sent, and any answer completes the handshake.
    Confirming,
    Up,
    /// Out of use, until the control thread detaches and destroys it.
    Closed,
}

/// What the handshake settled.
pub(super) struct Session {
    pub terms: Terms,
    pub link_local: IpAddr,
    pub timers: Timers,
}

/// What is done about a window that is above its target.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Surplus {
    None,
    /// The last tick found one. A peer that is sending uses it up before the next.
    Seen,
    /// Up to this many credit messages are sent before the next tick, until it is gone. The peer has
    /// to answer them with grants, and each of those takes one of its credits.
    Recalling(u32),
}

impl Surplus {
    /// A peer grants once in half a window, so without a bound two large windows would take very many.
    pub const RECALL: Self = Self::Recalling(256);

    pub fn credit_message_sent(&mut self) {
        if let Self::Recalling(left) = self {
            *left = left.saturating_sub(1);
        }
    }
}

pub(super) struct Conn {
    pub key: ConnKey,
    pub share: usize,
    pub peer: usize,
    pub number: usize,
    pub stage: Stage,
    pub stalled: bool,
    /// Whether the last tick let its silence pass.
    pub excused: bool,
    /// Whether it is in the lane's list of touched connections.
    pub touched: bool,
    pub credits: Credits,
    pub surplus: Surplus,
    pub flight: Flight,
    /// The flow of the latest large frame.
    pub bulk_flow: Option<FlowKey>,
    /// None if the peer lacks the feature. A checkpoint is then confirmed by its send's completion.
    pub receipts: Option<Receipts>,
    /// Whether it has taken flows over from other connections, which are still delivering them.
    pub held: bool,
    /// Present from `Confirming` on.
    pub session: Option<Session>,
    pub confirm: Option<Confirm>,
    pub keepalive_due: bool,
    pub local_ring: Option<LocalRing>,
    pub remote_ring: Option<RemoteRing>,
    pub counters: Arc<ConnCounters>,
    /// Kept here because the peer may be gone before the connection is reclaimed.
    pub peer_counters: Arc<PeerCounters>,
}

impl Conn {
    /// Puts the connection, which is at `index`, on the list of those with work to do.
    pub fn touch(&mut self, index: usize, touched: &mut Vec<usize>) {
        if !std::mem::replace(&mut self.touched, true) {
            touched.push(index);
        }
    }

    /// Notes a message sent, which serves as a keepalive whatever its kind.
    pub fn spoke(&mut self, now: Instant) {
        self.keepalive_due = false;
        if let Some(session) = &mut self.session {
            session.timers.message_sent(now);
        }
    }

    /// Spends a credit on a message, and makes its header.
    pub fn next_header(&mut self, kind: Kind, now: Instant) -> Header {
        let wants_receipt = self.receipts.is_some() && self.flight.take_checkpoint(now);
        let receipts = self.receipts.as_mut().map_or(0, Receipts::take_owed);
        let could_use_more = match kind {
            Kind::Data | Kind::Placed => self.flight.room() == Room::Any,
            _ => receipts > 0,
        };
        self.credits.spend(kind, could_use_more).with_receipts(wants_receipt, receipts)
    }

    /// Whether something that a header says cannot wait for data to carry it.
    pub fn credit_message_is_due(&self) -> bool {
        self.keepalive_due
            || self.credits.grant_is_due()
            || self.receipts.as_ref().is_some_and(Receipts::any_owed)
            || self.flight.checkpoint_is_due()
            || (matches!(self.surplus, Surplus::Recalling(1..)) && self.credits.has_surplus())
    }

    pub fn publish(&self) {
        self.counters.credits.set(self.credits.available() as usize);
        self.counters.window.set(self.credits.window() as usize);
    }
}
