//! One connection's states, from its first step until it ends.
//!
//! ```text
//! our call:     Calling --accept--> Confirming --any message-------> Established
//! the peer's:   Answering --confirm--------------------------------> Established
//!   or          Answering --confirm--> Confirmed --control message--> Established
//! ```
//!
//! The control thread tells a [`Machine`] what happened and carries out the actions that it
//! returns. Credits and keepalives are not here: the lane keeps those.

use std::time::Instant;

use zerocopy::{FromBytes, IntoBytes};

use super::Violation;
use super::control::Record;
use super::handshake::{Confirm, Ends, Features, Identity, Initiator, Proved, Responder, Terms};
use super::noise::Offer;
use super::refusal::Refusal;
use super::seal::{Cipher, SessionKeys};
use super::timers::{HANDSHAKE, NUDGE};
use super::wire::Kind;

pub enum Input<'a> {
    /// The lane has posted the first receives, so the peer may now learn of the queue pair.
    /// Here and below, the bytes are what the fabrics have exchanged by then.
    ReceivesPosted(&'a [u8]),
    /// The peer accepted our call. `terms` are those that we offer on this path.
    Accepted {
        data: &'a [u8],
        ends: Ends,
        exchanged: &'a [u8],
        terms: Terms,
    },
    Rejected(&'a [u8]),
    /// A message that the lane does not handle itself, without its header.
    Message(Kind, &'a [u8]),
    /// The peer's first message has arrived, after [`Action::Activate`].
    Heard,
    /// [`Machine::deadline`] may have passed.
    Timer,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Action {
    /// Give this private data to the fabric.
    Connect(Vec<u8>),
    Accept(Vec<u8>),
    /// The peer is proved: let the lane take its packets. With keys, it seals every later message
    /// but the confirmation.
    Activate(Identity, Terms, Option<SessionKeys>),
    Send(Kind, Vec<u8>),
    /// Both sides are proved: this connection replaces every other with its number.
    Establish(Terms),
    Receive(Record),
}

const REFUSED_HERE: &str = "refused by this node";
const REFUSED_THERE: &str = "refused by the peer";

/// Why the connection has to be closed.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum End {
    /// Who refused, and why. [`Refusal::Crossed`] is no error: another call survives.
    #[error("{0}: {1}")]
    Refused(&'static str, Refusal),
    #[error("the peer sent {0}")]
    Violation(#[from] Violation),
    #[error("no handshake within {} s; check that the peer runs, and that nothing blocks the way", HANDSHAKE.as_secs())]
    TimedOut,
}

/// What the node demands of a peer that has proved itself.
pub struct Policy<'a> {
    pub own_identity: Identity,
    /// Checks that an identity is that of the peer which this connection is for, and may connect.
    pub admit: &'a dyn Fn(&Identity) -> Result<(), Refusal>,
    /// If both nodes offer one of these, they can do better than this connection.
    pub superseded_by: Features,
    pub requires_encryption: bool,
    /// Whether another call with the same number is in the state `Confirming` or `Confirmed`.
    pub rival_is_confirming: bool,
    /// Whether the peer's call also has to show that our messages arrive.
    pub needs_round_trip: bool,
}

impl Policy<'_> {
    fn check(&self, proved: Proved, yields_to_rival: bool) -> Result<Proved, Refusal> {
        let encrypts = proved.terms.features.contains(Features::ENCRYPTION);
        let is_superseded = proved.terms.features.intersects(self.superseded_by);
        (self.admit)(&proved.peer)?;
        if !proved.terms.features.contains(Features::MANDATORY) {
            Err(Refusal::TooOld)
        } else if self.requires_encryption && !encrypts {
            Err(Refusal::NoEncryption)
        } else if is_superseded || self.rival_is_confirming && yields_to_rival {
            Err(Refusal::Crossed)
        } else {
            Ok(proved)
        }
    }
}

pub enum State {
    /// Our call: the fabric is finding a path, or the request is on its way.
    Calling(Initiator),
    /// Our call: the peer is proved, and has yet to answer our confirmation.
    Confirming {
        proved: Proved,
        confirmed: Instant,
        next_nudge: Instant,
    },
    /// The peer's call, not yet proved.
    Answering(Box<Responder>),
    /// The peer's call: it is proved, and has yet to show that it hears us. It does so with a control
    /// message, which it sends only once it is established.
    Confirmed {
        proved: Proved,
        confirmed: Instant,
    },
    Established(Proved),
}

pub struct Machine {
    state: State,
    /// When the handshake began, and afterwards when it ended.
    since: Instant,
    /// Our half of a key agreement, while we wait for the caller's.
    offer: Option<Offer>,
}

impl Machine {
    pub fn call(initiator: Initiator, now: Instant) -> Self {
        Self { state: State::Calling(initiator), since: now, offer: None }
    }

    pub fn answer(responder: Responder, now: Instant) -> Self {
        Self { state: State::Answering(Box::new(responder)), since: now, offer: None }
    }

    pub fn state(&self) -> &State {
        &self.state
    }

    pub fn since(&self) -> Instant {
        self.since
    }

    /// When the confirmation was sent or received, while its answer is awaited.
    pub fn confirmed(&self) -> Option<Instant> {
        match self.state {
            State::Confirming { confirmed, .. } | State::Confirmed { confirmed, .. } => {
                Some(confirmed)
            }
            _ => None,
        }
    }

    /// When to give it [`Input::Timer`].
    pub fn deadline(&self) -> Option<Instant> {
        match self.state {
            State::Established(_) => None,
            State::Confirming { next_nudge, .. } => Some(next_nudge.min(self.timeout())),
            _ => Some(self.timeout()),
        }
    }

    /// When the handshake is given up. The wait starts anew with the confirmation, since the peer
    /// then puts packets on the connection, which giving up would lose.
    fn timeout(&self) -> Instant {
        self.confirmed().unwrap_or(self.since) + HANDSHAKE
    }

    /// Any input can come in any state. One that means nothing there is ignored.
    pub fn handle(
        &mut self,
        input: Input,
        policy: &Policy,
        now: Instant,
    ) -> Result<Vec<Action>, End> {
        let is_overdue = now >= self.timeout();
        Ok(match (&mut self.state, input) {
            (State::Calling(us), Input::ReceivesPosted(_)) => {
                vec![Action::Connect(us.request().into())]
            }
            (State::Answering(us), Input::ReceivesPosted(exchanged)) => {
                us.cover(exchanged);
                let (offer, message) =
                    us.offer_keys().map_err(|it| End::Refused(REFUSED_HERE, it))?.unzip();
                self.offer = offer;
                let parts = [us.accept(), &us.seen_addresses(), message.as_slice().as_flattened()];
                vec![Action::Accept(parts.concat())]
            }
            (_, Input::Rejected(data)) => {
                return Err(End::Refused(REFUSED_THERE, Refusal::decode(data)));
            }
            (State::Calling(us), Input::Accepted { data, ends, exchanged, terms }) => {
                let refused = |refusal| End::Refused(REFUSED_HERE, refusal);
                let (proved, confirm) =
                    us.accepted(data, ends, exchanged, &terms).map_err(refused)?;
                let proved = policy.check(proved, true).map_err(refused)?;
                let (keys, answer) =
                    Initiator::agree_on_keys(data, &proved).map_err(refused)?.unzip();
                let activate = Action::Activate(proved.peer, proved.terms, keys);
                let body = [confirm.as_bytes(), answer.as_slice().as_flattened()].concat();
                self.state = State::Confirming { proved, confirmed: now, next_nudge: now + NUDGE };
                vec![activate, Action::Send(Kind::Confirm, body)]
            }
            (State::Confirming { proved, .. }, Input::Heard) => {
                let proved = proved.clone();
                self.establish(proved, Vec::new(), now)
            }
            (State::Answering(us), Input::Message(Kind::Confirm, body)) => {
                let refused = |refusal| End::Refused(REFUSED_HERE, refusal);
                let (confirm, rest) =
                    Confirm::read_from_prefix(body).map_err(|_| Violation::Truncated)?;
                let proved = us.confirmed(&confirm).map_err(refused)?;
                // Of two confirmed calls, both nodes keep the one that the smaller identity accepted.
                let yields = !policy.own_identity.accepts(&proved.peer);
                let proved = policy.check(proved, yields).map_err(refused)?;
                let offer = self.offer.take().ok_or(Refusal::MissingKey);
                let keys = Cipher::agreed(proved.terms.features).map(|it| offer?.finish(rest, it));
                let keys = keys.transpose().map_err(refused)?;
                // Any message tells the caller that its proof was accepted.
                let actions =
                    vec![Action::Activate(proved.peer, proved.terms, keys), empty_message()];
                if policy.needs_round_trip {
                    self.state = State::Confirmed { proved, confirmed: now };
                    return Ok(actions);
                }
                self.establish(proved, actions, now)
            }
            (State::Confirmed { proved, .. }, input @ Input::Message(Kind::Control, _)) => {
                let proved = proved.clone();
                let mut actions = self.establish(proved, Vec::new(), now);
                actions.extend(self.handle(input, policy, now)?);
                actions
            }
            // A nudge that reached the lane before `Activate` did.
            (State::Confirmed { .. } | State::Established(_), Input::Message(Kind::Credit, _)) => {
                Vec::new()
            }
            (State::Established(_), Input::Message(Kind::Control, body)) => {
                Record::parse_all(body)?.into_iter().map(Action::Receive).collect()
            }
            (_, Input::Message(..)) => return Err(Violation::OutOfTurn.into()),
            (State::Established(_), Input::Timer) => Vec::new(),
            (_, Input::Timer) if is_overdue => return Err(End::TimedOut),
            (State::Confirming { next_nudge, .. }, Input::Timer) if now >= *next_nudge => {
                *next_nudge = now + NUDGE;
                vec![empty_message()]
            }
            _ => Vec::new(),
        })
    }

    fn establish(&mut self, proved: Proved, mut actions: Vec<Action>, now: Instant) -> Vec<Action> {
        actions.push(Action::Establish(proved.terms));
        let version = Record::Version(env!("CARGO_PKG_VERSION").into());
        actions.push(Action::Send(Kind::Control, version.encode()));
        self.state = State::Established(proved);
        self.since = now;
        actions
    }
}

fn empty_message() -> Action {
    Action::Send(Kind::Credit, Vec::new())
}

#[cfg(test)]
mod tests;
