//! Which of the connections with one number survives, and how each connection ends.
//!
//! A working connection that is replaced drains: it stays open for a while, to deliver what it has
//! sent. If its replacement ends first, it becomes the current connection again.

use std::net::SocketAddr;
use std::time::Instant;

use super::{Action, Attempt, ConnKey, Error, PeerLink};
use crate::config::Encrypt;
use crate::link::control::Record;
use crate::link::dial::{DialTarget, Dialer};
use crate::link::handshake::{Proved, Responder, Terms};
use crate::link::machine::{Machine, State};
use crate::link::refusal::Refusal;
use crate::link::seal::Cipher;
use crate::link::timers::HANDOVER;
use crate::link::wire::Kind;

/// The most connections with one number that drain or part at once.
const MAX_ENDING: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Our call, until the peer has answered our confirmation.
    Calling,
    /// The peer's call, until it is proved.
    Answering,
    /// The connection that carries the packets for its number.
    Current { stalled: bool },
    /// A replaced connection, which only delivers what it has sent.
    Draining { until: Instant, stalled: bool },
    /// We have said goodbye behind the last packet. `answered` is about the peer's goodbye.
    Parting { until: Instant, answered: bool },
}

impl Role {
    pub fn is_established(self) -> bool {
        !matches!(self, Self::Calling | Self::Answering)
    }
}

/// Why a connection ends.
#[derive(Clone, Copy)]
pub(super) enum Cause<'a> {
    /// It met a call in the other direction, which goes on.
    Crossed,
    Replaced,
    Parted,
    /// The node no longer wants it.
    Reconfigured,
    /// One side refused the handshake, in these words.
    Refused(Refusal, &'a str),
    Lost(&'a str),
}

pub struct Conn {
    pub key: ConnKey,
    pub number: usize,
    pub role: Role,
    pub remote: SocketAddr,
    pub machine: Machine,
    pub(super) is_our_call: bool,
    /// What we called, unless the peer's paths have changed since.
    pub(super) target: Option<DialTarget>,
    /// The local port, once the fabric has chosen it.
    pub(super) rail: Option<usize>,
    /// Whether a new connection is to replace this one.
    pub(super) is_outdated: bool,
    /// When we part from the peer, if this connection has not been replaced by then.
    pub(super) expires: Option<Instant>,
    /// Whether the peer has accepted a call since this connection stalled.
    pub(super) peer_has_answered: bool,
}

impl Conn {
    pub(super) fn new(key: ConnKey, number: usize, remote: SocketAddr, machine: Machine) -> Self {
        let is_our_call = matches!(machine.state(), State::Calling(_));
        Self {
            key,
            number,
            role: if is_our_call { Role::Calling } else { Role::Answering },
            remote,
            machine,
            is_our_call,
            target: None,
            rail: None,
            is_outdated: false,
            expires: None,
            peer_has_answered: false,
        }
    }

    pub(super) fn answer(
        key: ConnKey,
        number: usize,
        remote: SocketAddr,
        rail: usize,
        us: Responder,
        now: Instant,
    ) -> Self {
        Self { rail: Some(rail), ..Self::new(key, number, remote, Machine::answer(us, now)) }
    }

    pub fn cipher(&self) -> Option<Cipher> {
        Cipher::agreed(self.proved()?.terms.features)
    }

    /// What the peer has proved on this connection.
    pub(super) fn proved(&self) -> Option<&Proved> {
        match self.machine.state() {
            State::Confirming { proved, .. }
            | State::Confirmed { proved, .. }
            | State::Established(proved) => Some(proved),
            State::Calling(_) | State::Answering(_) => None,
        }
    }

    /// Whether this is our call, and the peer has not accepted it yet.
    pub(super) fn is_unanswered(&self) -> bool {
        matches!(self.machine.state(), State::Calling(_))
    }

    /// Whether this is still a call, but the peer may already be putting packets on it.
    pub(super) fn is_confirming(&self) -> bool {
        self.machine.confirmed().is_some()
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        match self.role {
            Role::Calling | Role::Answering => self.machine.deadline(),
            Role::Current { .. } => self.expires.or(self.rekey_time()),
            Role::Draining { until, .. } | Role::Parting { until, .. } => Some(until),
        }
    }
}

impl PeerLink {
    /// The open calls and connections with this number.
    pub(super) fn slot(&self, number: usize) -> impl Iterator<Item = &Conn> + Clone {
        self.conns.iter().filter(move |conn| conn.number == number)
    }

    /// Makes a proved connection the current one, in place of every other with its number.
    pub(super) fn establish(&mut self, key: ConnKey, terms: Terms, now: Instant) {
        let is_first = self.current().next().is_none();
        let &Conn { number, target, .. } = self.conn(key).expect("the connection is open");
        self.end_all(Cause::Replaced, now, |_, conn| {
            conn.number == number && conn.key != key && !conn.role.is_established()
        });
        let mut stalled = None;
        for conn in self.conns.iter_mut().filter(|conn| conn.number == number) {
            if conn.key == key {
                conn.role = Role::Current { stalled: false };
            } else if let Role::Current { stalled: is_stalled } = conn.role {
                conn.role = Role::Draining { until: now + HANDOVER, stalled: is_stalled };
                stalled = is_stalled.then_some(conn.key);
            }
        }
        // A connection that has already expired must not be given a single packet.
        if !self.part_if_expired(now) {
            self.actions.push(Action::Roles(self.roles()));
        }
        let older = self.slot(number).filter(|conn| conn.key != key);
        let oldest = older.clone().next().filter(|_| older.count() > MAX_ENDING);
        for surplus in oldest.map(|conn| conn.key).into_iter().chain(stalled) {
            self.end(surplus, Cause::Replaced, now);
        }
        // When a path is lost, often only one node knows it, and its disconnect cannot cross that path.
        if self.connects > 0 && self.slot(number).count() == 1 {
            self.send(key, &Record::OlderClosed);
        }
        self.actions.push(Action::Established(key, terms));

        self.connects += 1;
        self.attempt = Attempt::None;
        self.has_parted = false;
        if let Some(target) = target {
            self.dialer(number, now).call_ended(target, now);
            self.paths.set_wrong_peer(target, None);
        }
        if is_first {
            self.conflict = None;
            self.paths.redial(Dialer::start_afresh, now);
        }
    }

    /// The peer has closed every connection that `key` replaced.
    pub(super) fn older_closed(&mut self, key: ConnKey, now: Instant) {
        if let Some(&Conn { number, role: Role::Current { .. }, .. }) = self.conn(key) {
            self.end_all(Cause::Replaced, now, |_, conn| {
                conn.number == number && matches!(conn.role, Role::Draining { .. })
            });
        }
    }

    pub(super) fn stalled(&mut self, key: ConnKey, reason: &str, now: Instant) {
        let Some(conn) = self.conn_mut(key) else { return };
        if conn.role == (Role::Current { stalled: false }) {
            conn.role = Role::Current { stalled: true };
            let number = conn.number;
            self.dialer(number, now).start_afresh(now);
            self.report(key, reason);
        } else if let Role::Draining { stalled, .. } = &mut conn.role {
            *stalled = true;
        }
    }

    pub(super) fn resumed(&mut self, key: ConnKey, now: Instant) {
        let Some(conn) = self.conn_mut(key) else { return };
        if let Role::Current { stalled } | Role::Draining { stalled, .. } = &mut conn.role {
            *stalled = false;
            conn.peer_has_answered = false;
            let number = conn.number;
            self.end_all(Cause::Replaced, now, |link, it| it.number == number && link.repeats(it));
        }
    }

    /// Whether `call` is ours, and would only repeat a current connection that needs no replacement.
    pub(super) fn repeats(&self, call: &Conn) -> bool {
        let is_repeated = |current: &Conn| {
            (current.number, current.key.0) == (call.number, call.key.0)
                && current.remote.ip() == call.remote.ip()
                && (call.rail.is_none() || call.rail == current.rail)
                && !current.is_outdated
        };
        call.is_unanswered() && self.current().any(is_repeated)
    }

    /// The peer or the fabric has ended a connection. That is no error after a goodbye, or if
    /// another connection is replacing it.
    pub(super) fn ended(&mut self, key: ConnKey, reason: &str, now: Instant) {
        let Some(conn) = self.conn(key) else { return };
        let mut others = self.conns.iter().filter(|it| it.number == conn.number && it.key != key);
        let is_crossed = match conn.role {
            Role::Parting { .. } => return self.end(key, Cause::Parted, now),
            Role::Answering => others.next().is_some(),
            // Where calls have crossed, the peer may end ours even before we hear that it was accepted.
            _ => others.any(|it| it.role == Role::Answering || it.is_confirming()),
        };
        // A peer that refuses our terms can only hang up, since it has no way to send a reason by then.
        let has_our_terms = conn.role == Role::Answering || conn.is_confirming();
        let is_plain =
            self.settings.encrypt == Encrypt::Off && !self.settings.local.keys.is_empty();
        let hint = match has_our_terms && is_plain {
            true => "; if the peer requires encryption, set encrypt = \"prefer\" here",
            false => "",
        };
        let reason = &format!("{reason}{hint}");
        let cause =
            if is_crossed || self.is_parting() { Cause::Crossed } else { Cause::Lost(reason) };
        self.end(key, cause, now);
    }

    pub(super) fn end_all(
        &mut self,
        cause: Cause,
        now: Instant,
        ends: impl Fn(&Self, &Conn) -> bool,
    ) {
        let keys = self.conns.iter().filter(|conn| ends(self, conn)).map(|conn| conn.key);
        for key in Vec::from_iter(keys) {
            self.end(key, cause, now);
        }
    }

    /// The one way in which a connection ends.
    pub(super) fn end(&mut self, key: ConnKey, cause: Cause, now: Instant) {
        if let Cause::Refused(_, reason) | Cause::Lost(reason) = cause {
            self.report(key, reason);
        }
        let Some(at) = self.conns.iter().position(|conn| conn.key == key) else { return };
        let conn = self.conns.remove(at);
        let has_failed = matches!(cause, Cause::Crossed | Cause::Refused(..) | Cause::Lost(_));
        match (conn.role, conn.target) {
            (Role::Calling, Some(target)) if has_failed => {
                self.call_failed(&conn, target, cause, now)
            }
            (Role::Calling, Some(target)) => self.dialer(conn.number, now).call_ended(target, now),
            (Role::Current { .. }, _) if has_failed => self.current_lost(&conn, now),
            (Role::Parting { .. }, _) => {
                self.is_needed |= has_failed;
                self.dialer(conn.number, now).connection_lost(now - conn.machine.since(), now);
            }
            _ => {}
        }
        self.actions.push(Action::Close(key));
    }

    fn call_failed(&mut self, call: &Conn, target: DialTarget, cause: Cause, now: Instant) {
        let jitter = self.jitter.u8(..);
        let dialer = self.dialer(call.number, now);
        if let Cause::Crossed = cause {
            dialer.call_crossed(target, now);
        }
        dialer.call_failed(target, jitter, now);
        self.vary_next_call(target, call.key.0, call.remote.ip());
        match cause {
            Cause::Crossed | Cause::Refused(Refusal::Busy, _) => {
                if !self.settings.spares.is_empty() {
                    self.paths.go_back_to(Some(call.remote.ip()));
                }
                return self.attempt.progressed(now);
            }
            // A peer that refuses the new terms will not be given time under the old ones.
            Cause::Refused(..) => {
                for expires in self.conns.iter_mut().filter_map(|conn| conn.expires.as_mut()) {
                    *expires = now;
                }
            }
            _ => {}
        }
        self.has_parted = false;
        // The peer may not count as idle again before a call has worked.
        self.is_needed = true;
    }

    fn current_lost(&mut self, lost: &Conn, now: Instant) {
        self.dialer(lost.number, now).connection_lost(now - lost.machine.since(), now);
        self.is_needed = true;
        if !self.settings.is_member() {
            self.attempt = Attempt::None;
        }
        // The peer may never have had the lost connection, and still use the one that it replaced.
        let is_usable = |conn: &&mut Conn| {
            conn.number == lost.number
                && matches!(conn.role, Role::Draining { .. })
                && conn.expires.is_none_or(|expires| now < expires)
        };
        if let Some(replaced) = self.conns.iter_mut().rfind(is_usable) {
            let stalled = matches!(replaced.role, Role::Draining { stalled: true, .. });
            replaced.role = Role::Current { stalled };
            // The lane must not have two current connections with one number until the close.
            let mut roles = self.roles();
            roles.push((lost.key, Role::Draining { until: now, stalled: true }));
            self.actions.push(Action::Roles(roles));
        }
    }

    /// Reports a connection's error, unless nothing depends on that connection.
    fn report(&mut self, key: ConnKey, reason: &str) {
        let Some(conn) = self.conn(key) else { return };
        if matches!(conn.role, Role::Draining { .. })
            || conn.is_unanswered() && self.settings.is_second_try(key.0)
        {
            return;
        }
        let place = match conn.is_our_call {
            true => format!("{} to {}", key.0.name(), conn.remote),
            // Omit the source port, so that repeated errors match and are logged once.
            false => format!("{} from {}", key.0.name(), conn.remote.ip()),
        };
        let is_peers = conn.role != Role::Answering || self.endpoint_of(conn.remote.ip()).is_some();
        self.actions.push(Action::Error(Error { place, reason: reason.into(), is_peers }));
    }

    pub(super) fn roles(&self) -> Vec<(ConnKey, Role)> {
        let established = self.conns.iter().filter(|conn| conn.role.is_established());
        established.map(|conn| (conn.key, conn.role)).collect()
    }

    pub(super) fn send(&mut self, key: ConnKey, record: &Record) {
        self.actions.push(Action::Send(key, Kind::Control, record.encode()));
    }
}
