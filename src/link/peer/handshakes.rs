//! A peer's handshakes: which calls are answered, and carrying out each [`Machine`]'s decisions.
//!
//! Nothing displaces a connection until it is proved. When two calls for the same connection get
//! that far at once, both nodes keep the one that the smaller identity accepted.

use std::net::IpAddr;
use std::time::Instant;

use super::{Action, Admit, Call, Cause, Conn, ConnKey, Error, PeerLink, Role, Via};
use crate::link::control::Record;
use crate::link::handshake::{Features, Identity, Initiator, Nonce, Request, Terms};
use crate::link::machine::{self, End, Machine, Policy};
use crate::link::refusal::Refusal;
use crate::link::timers::{HEAD_START, NUDGE};
use crate::link::wire::MIN_WINDOW;

impl PeerLink {
    /// The terms that this node offers, on a device that lacks the features `lacking`.
    pub fn offer(&self, lacking: Features) -> Terms {
        let local = &self.settings.local;
        Terms {
            mtu: local.mtu,
            offloads: local.offloads,
            features: self.settings.features() - lacking,
            credits: MIN_WINDOW,
            keepalive: local.keepalive,
            connections: self.settings.connections(),
            endpoints: self.settings.paths(),
        }
    }

    /// Whether a call from this address may be the peer's. Without a key, the address is the proof.
    pub fn trusts(&self, from: IpAddr) -> bool {
        !self.settings.local.keys.is_empty() || self.endpoint_of(from).is_some()
    }

    /// Checks a caller that claims to be the peer.
    pub fn screen(&self, via: Via, from: IpAddr, caller: &Identity) -> Result<(), Refusal> {
        if !(self.trusts(from) && self.settings.allows(via)) {
            return Err(Refusal::UnknownEndpoint);
        }
        self.check_for_duplicate(caller, from)
    }

    /// A new instance of a listed peer on another machine has to wait until the old one falls
    /// silent. Without keepalives that would never show.
    fn check_for_duplicate(&self, new: &Identity, from: IpAddr) -> Result<(), Refusal> {
        let is_rival =
            self.proved.is_some_and(|(old, _)| old != *new && old.address() == new.address());
        let can_tell = !self.settings.is_member() && self.settings.local.keepalive.is_some();
        let is_same_machine = |conn: &Conn| {
            let both = [conn.remote.ip(), from];
            both[0] == both[1] || both.iter().all(|&it| self.endpoint_of(it).is_some())
        };
        if !is_rival || !can_tell || self.current().any(is_same_machine) {
            return Ok(());
        }
        match self.current().find(|conn| conn.role == Role::Current { stalled: false }) {
            Some(live) => Err(Refusal::Duplicate { connected: live.remote.ip(), caller: from }),
            None => Ok(()),
        }
    }

    /// Refuses a call that crosses one of ours, if ours is the one that the peer will accept. A
    /// call of ours that is past its head start may never arrive, and does not count.
    pub fn check_crossing(
        &self,
        via: Via,
        from: IpAddr,
        request: &Request,
        now: Instant,
    ) -> Result<(), Refusal> {
        let crosses = |ours: &Conn| {
            (ours.role, ours.key.0, ours.remote.ip()) == (Role::Calling, via, from)
                && now - ours.machine.since() < HEAD_START
        };
        let accepts = self.settings.local.identity.accepts(&request.identity());
        match !accepts && self.slot(request.index()).any(crosses) {
            true => Err(Refusal::Crossed),
            false => Ok(()),
        }
    }

    /// The peer's unfinished call that a new one on the same path replaces.
    pub fn earlier_call(
        &self,
        via: Via,
        from: IpAddr,
        rail: usize,
        number: usize,
    ) -> Option<ConnKey> {
        let path = (Role::Answering, via, from, Some(rail));
        let mut slot = self.slot(number);
        slot.find(|it| (it.role, it.key.0, it.remote.ip(), it.rail) == path).map(|it| it.key)
    }

    /// Keeps a refusal that shows a mistake in the cluster's set-up, for `status` and `doctor`.
    pub fn note_conflict(&mut self, refusal: Refusal, now: Instant) {
        if let Refusal::Duplicate { .. } | Refusal::Mode { .. } = refusal {
            self.conflict = Some((refusal, now));
        }
    }

    pub(super) fn answer(&mut self, conn: Conn, now: Instant) {
        let rail = conn.rail.expect("a call that comes in has a port");
        if let Some(earlier) = self.earlier_call(conn.key.0, conn.remote.ip(), rail, conn.number) {
            self.end(earlier, Cause::Replaced, now);
        }
        self.conns.push(conn);
    }

    pub(super) fn called(&mut self, call: &Call, key: ConnKey, nonce: Nonce, now: Instant) {
        let (_, remote) = call.to.expect("a call that was started has an address");
        let local = &self.settings.local;
        let us = Initiator::new(local.identity, call.number, &local.keys, nonce);
        let conn = Conn::new(key, call.number, remote, Machine::call(us, now));
        self.conns.push(Conn { target: Some(call.target), ..conn });
    }

    pub(super) fn not_called(&mut self, call: &Call, reason: &str, now: Instant) {
        if let Some((via, remote)) = call.to {
            if !self.settings.is_second_try(via) {
                let place = format!("{} to {remote}", via.name());
                let error = Error { place, reason: reason.into(), is_peers: true };
                self.actions.push(Action::Error(error));
            }
            // The fault is on this side, so it says nothing of the peer's set-up.
            self.try_next_address(call.target, via, remote.ip());
        }
        let jitter = self.jitter.u8(..);
        self.dialer(call.number, now).call_failed(call.target, jitter, now);
        self.has_parted = false;
    }

    /// Tells a connection's machine what happened, and does what it decides.
    pub(super) fn advance(
        &mut self,
        key: ConnKey,
        input: machine::Input,
        admit: Admit,
        now: Instant,
    ) {
        if let machine::Input::Accepted { data, .. } = input
            && !self.may_go_on(key, data, now)
        {
            return;
        }
        let Some(at) = self.conns.iter().position(|conn| conn.key == key) else { return };
        // The connection is taken out for the call, so that the policy can look at the others.
        let mut conn = self.conns.remove(at);
        let remote = conn.remote.ip();
        let policy = Policy {
            own_identity: self.settings.local.identity,
            admit: &|who| admit(who).and_then(|()| self.check_for_duplicate(who, remote)),
            superseded_by: if key.0 == Via::Rdma { Features::SETUP_TCP } else { Features::empty() },
            requires_encryption: self.settings.requires_encryption(),
            // A second call of the peer's shows that it has given up its first.
            rival_is_confirming: self
                .slot(conn.number)
                .any(|it| it.is_confirming() && (it.is_our_call || conn.is_our_call)),
            // Only the confirmation has crossed the rail, which may work in that direction alone.
            needs_round_trip: key.0 == Via::TcpSetup
                && self.current().any(|it| it.number == conn.number),
        };
        let outcome = conn.machine.handle(input, &policy, now);
        let target = conn.target;
        self.conns.insert(at, conn);
        match outcome {
            Ok(actions) => {
                for action in actions {
                    self.act(key, action, now);
                }
            }
            Err(End::Refused(_, Refusal::Crossed)) => self.end(key, Cause::Crossed, now),
            Err(End::Refused(by_whom, refusal)) => {
                self.note_conflict(refusal, now);
                if let (Refusal::WrongPeer(who), Some(target)) = (refusal, target) {
                    self.paths.set_wrong_peer(target, Some((who, remote)));
                }
                let text = format!("{by_whom}: {}", refusal.describe(self.settings.is_member()));
                self.end(key, Cause::Refused(refusal, &text), now);
                self.actions.push(Action::Refused(refusal, text));
            }
            Err(end) => self.end(key, Cause::Lost(&end.to_string()), now),
        }
    }

    /// Decides whether our call goes on, now that the peer has accepted it with `data`.
    fn may_go_on(&mut self, key: ConnKey, data: &[u8], now: Instant) -> bool {
        let Some(call) = self.conn(key) else { return false };
        let (number, target) = (call.number, call.target);
        // A peer that was only paused accepts the calls that piled up at the same time as it resumes
        // the old connection. That one is healthy and has packets queued, so it gets a moment to show it.
        let is_same_run = Initiator::answered_by(data) == self.proved.map(|(identity, _)| identity);
        if is_same_run
            && self.repeats(call)
            && let Some(target) = target
            && let Some(current) = self
                .conns
                .iter_mut()
                .find(|conn| conn.number == number && matches!(conn.role, Role::Current { .. }))
            && !std::mem::replace(&mut current.peer_has_answered, true)
        {
            self.dialer(number, now).postpone(target, now + NUDGE);
            self.end(key, Cause::Replaced, now);
            return false;
        }
        // Over TCP a call is accepted even if its rail is dead. It must not keep the next waiting.
        let reason = "no answer over RDMA; check that the two ports are on one network";
        self.end_all(Cause::Lost(reason), now, |_, other| {
            (other.number, other.key.0) == (number, Via::TcpSetup)
                && other.machine.confirmed().is_some_and(|when| now - when >= HEAD_START)
        });
        true
    }

    fn act(&mut self, key: ConnKey, action: machine::Action, now: Instant) {
        use machine::Action as A;
        if self.conn(key).is_none() {
            return;
        }
        match action {
            A::Connect(data) => self.actions.push(Action::Connect(key, data)),
            A::Accept(data) => self.actions.push(Action::Accept(key, data)),
            A::Activate(identity, terms, keys) => {
                self.note_proof(key, identity, terms, now);
                self.actions.push(Action::Activate(key, terms, keys));
            }
            A::Send(kind, body) => self.actions.push(Action::Send(key, kind, body)),
            A::Establish(terms) => self.establish(key, terms, now),
            A::Receive(Record::Goodbye) => self.goodbye_received(key, now),
            A::Receive(Record::GoodbyeHeard) => self.goodbye_answered(key, now),
            A::Receive(Record::OlderClosed) => self.older_closed(key, now),
            A::Receive(record) => self.actions.push(Action::Receive(record)),
        }
    }

    /// If the peer has restarted, the connections of its earlier run are closed.
    fn note_proof(&mut self, key: ConnKey, identity: Identity, terms: Terms, now: Instant) {
        let earlier = self.proved.replace((identity, terms));
        if let Some(conn) = self.conn(key).filter(|_| !self.settings.spares.is_empty()) {
            self.paths.go_back_to(Some(conn.remote.ip()));
        }
        let has_restarted = earlier.is_none_or(|(earlier, _)| earlier != identity);
        if has_restarted {
            self.conflict = None;
            self.end_all(Cause::Replaced, now, |_, it| it.key != key && it.proved().is_some());
        }
        self.actions.push(Action::Proved { identity: identity.address(), has_restarted });
    }
}
