//! Answering calls, carrying out each [`Machine`]'s actions, and which connection survives.
//!
//! Nothing displaces a connection until it is proved. When two calls for the same connection get
//! that far at once, both nodes keep the one that the smaller identity accepted.

use std::net::IpAddr;

use super::{Connector, Context, random};
use crate::config::{Bulk, Encrypt};
use crate::daemon::node::MAX_UNPROVED;
use crate::daemon::node::peer::Peer;
use crate::daemon::status::PeerState;
use crate::fabric::Path;
use crate::fabric::tcp::SetupRequest;
use crate::lane::message::{Command, ConnKey, Via};
use crate::link::control::Record;
use crate::link::dial::Dialer;
use crate::link::handshake::{Ends, Features, Identity, Matched, Request, Terms};
use crate::link::machine::{Action, End, Input, Machine, Policy, State};
use crate::link::refusal::Refusal;
use crate::link::seal::Seal;
use crate::link::timers::{HEAD_START, Timeouts};
use crate::link::wire::MIN_WINDOW;
use crate::routing::PeerId;

impl Connector {
    /// What we offer a peer on a path.
    fn terms(&self, cx: &Context, peer: PeerId, path: &Path) -> Terms {
        let write = cx.config.tuning.bulk == Bulk::Write && path.device.write;
        let mut features = Features::MANDATORY;
        if cx.peers[peer].config.encrypt != Encrypt::Off {
            features |= Features::ENCRYPTION;
            features.set(Features::AES, self.has_aes);
        }
        features.set(Features::WRITE, write);
        features.set(Features::WRITE_IMMEDIATE, write && path.device.write_immediate);
        features.set(Features::SETUP_TCP, cx.peers[peer].config.is_set_up_over_tcp());
        let has_timeout = cx.config.cluster.as_ref().is_some_and(|it| it.idle_timeout.is_some());
        let is_ethernet = cx.config.interface.is_ethernet();
        features.set(Features::ETHERNET, is_ethernet);
        features
            .set(Features::IDLE, has_timeout && !is_ethernet && cx.peers[peer].member.is_some());
        Terms {
            mtu: cx.config.interface.mtu,
            offloads: self.offloads,
            features,
            credits: MIN_WINDOW,
            keepalive: Timeouts::of(&cx.config.tuning).map(|timeouts| timeouts.keepalive()),
            connections: cx.peers[peer].our_connections(),
            endpoints: cx.peers[peer].paths(),
        }
    }

    /// A call comes in.
    pub fn requested(&mut self, cx: &mut Context, key: ConnKey, path: Path, data: &[u8]) {
        let from = path.remote.ip();
        if let Err(refusal) = self.answer(cx, key, path, data) {
            cx.devices.fabrics.get(key.0).reject(key.1, &refusal.encode());
            self.note_refused_call(cx, (key.0, from), data, refusal);
        }
    }

    /// A call to set up RDMA over TCP comes in. Choosing its port reads sysfs and may open a
    /// device, so a stranger is refused before that.
    pub fn setup_requested(&mut self, cx: &mut Context, request: SetupRequest) {
        let caller = (Via::Manual, request.caller());
        match self.screen(cx, caller, request.private_data()) {
            Ok(_) => cx.devices.fabrics.manual.adopt(request),
            Err(refusal) => {
                self.note_refused_call(cx, caller, request.private_data(), refusal);
                request.reject(&refusal.encode());
            }
        }
    }

    fn note_refused_call(
        &mut self,
        cx: &mut Context,
        (via, from): (Via, IpAddr),
        data: &[u8],
        refusal: Refusal,
    ) {
        if refusal == Refusal::Crossed {
            return;
        }
        let identity = Request::parse(data).ok().map(|it| it.identity().address());
        let claimed = identity.and_then(|it| cx.peers.directory.peer(it));
        let as_whom =
            identity.filter(|_| claimed.is_none()).map(|it| format!(", which claims to be {it}"));
        let place = format!("refused {} from {from}{}", via.name(), as_whom.unwrap_or_default());
        claimed.into_iter().for_each(|id| self.note_problem(cx, id, None, refusal));
        self.refusals.count(refusal, format!("{place}: {refusal}"));
        self.record_unproved(cx, claimed, from, &place, &refusal.to_string());
    }

    /// The checks of a request that change nothing. Returns the peer that it claims to come from.
    fn screen(
        &self,
        cx: &Context,
        (via, from): (Via, IpAddr),
        data: &[u8],
    ) -> Result<(PeerId, Request, Matched), Refusal> {
        let request = Request::parse(data)?;
        let matched = Matched::new(request, &self.keys)?;
        let trusts = |peer: &Peer| !self.keys.is_empty() || peer.endpoint_of(from).is_some();
        let Some(id) = cx.peers.directory.peer(request.identity().address()) else {
            let trusted = !self.keys.is_empty() || cx.peers.all().any(trusts);
            return Err(if trusted { Refusal::UnknownPeer } else { Refusal::UnknownEndpoint });
        };
        if !(trusts(&cx.peers[id]) && cx.peers[id].allows(via)) {
            return Err(Refusal::UnknownEndpoint);
        }
        self.check_for_duplicate(cx, id, &request.identity(), from)?;
        Ok((id, request, matched))
    }

    /// Checks a request, and prepares to accept it.
    fn answer(
        &mut self,
        cx: &mut Context,
        key: ConnKey,
        path: Path,
        data: &[u8],
    ) -> Result<(), Refusal> {
        let from = path.remote.ip();
        let (id, request, matched) = self.screen(cx, (key.0, from), data)?;
        let number = request.index();
        // On RoCE the caller goes by its own port alone. Large packets would all be lost.
        if let (Some(path), Some(port)) = (path.mtu, path.port.mtu)
            && path > port
        {
            return Err(Refusal::PathMtu { path, port });
        }

        cx.peers[id].ensure_slot(number, cx.now);
        let pending = cx.peers[id].slots[number].pending.iter().copied();
        let same_path =
            pending.filter(|other| other.0 == key.0 && self.conns[other].remote.ip() == from);
        let (ours, theirs): (Vec<_>, Vec<_>) =
            same_path.partition(|other| self.conns[other].target.is_some());
        // A call of ours that is past its head start may never arrive, and does not count.
        let is_recent = |other| cx.now - self.conns[other].machine.since() < HEAD_START;
        if !self.identity.accepts(&request.identity()) && ours.iter().any(is_recent) {
            return Err(Refusal::Crossed);
        }
        for earlier in theirs {
            if self.conns[&earlier].path.as_ref().is_none_or(|it| it.rail == path.rail) {
                self.close(cx, earlier);
            }
        }
        if self.unproved.len() >= MAX_UNPROVED || self.stopping {
            return Err(Refusal::Busy);
        }

        let ends = Ends { connecting: from, accepting: path.local.ip() };
        let terms = self.terms(cx, id, &path);
        let responder = matched.answer(self.identity, random(&mut self.entropy), ends, terms);
        self.open(cx, key, (id, number), path.remote, None, Machine::answer(responder, cx.now));
        self.unproved.insert(key);
        self.create_pair(cx, key, path);
        Ok(())
    }

    /// Gives a connection its queue pair, and hands that to its lane.
    pub(super) fn create_pair(&mut self, cx: &mut Context, key: ConnKey, path: Path) {
        let conn = self.conns.get_mut(&key).expect("the connection is open");
        let lanes = cx.lanes.len();
        let in_use = || cx.peers.all().filter(|peer| peer.state != PeerState::Idle);
        let expected = || in_use().map(|peer| peer.connections().div_ceil(lanes)).sum();
        match cx.devices.create_pair(key, conn, &path.device, expected) {
            Ok(()) => conn.path = Some(path),
            Err(error) => self.fail(cx, key, &error.to_string()),
        }
    }

    /// The connection's path, with what its fabric has learnt since it was first reported.
    fn updated_path(&mut self, cx: &mut Context, key: ConnKey) -> Option<Path> {
        let path = self.conns.get_mut(&key)?.path.as_mut()?;
        if key.0 == Via::Manual
            && let Some(new) = cx.devices.fabrics.manual.path(key.1)
        {
            *path = new;
        }
        Some(path.clone())
    }

    pub fn receives_posted(&mut self, cx: &mut Context, key: ConnKey) {
        if let Some(path) = self.updated_path(cx, key) {
            self.advance(cx, key, Input::ReceivesPosted(&path.exchanged));
        }
    }

    /// The peer accepted our call.
    pub fn accepted(&mut self, cx: &mut Context, key: ConnKey, data: &[u8]) {
        let Some(path) = self.updated_path(cx, key) else { return };
        if self.may_go_on(cx, key, data) {
            let ends = Ends { connecting: path.local.ip(), accepting: path.remote.ip() };
            let terms = self.terms(cx, self.conns[&key].peer, &path);
            self.advance(
                cx,
                key,
                Input::Accepted { data, ends, exchanged: &path.exchanged, terms },
            );
        }
    }

    /// Tells a connection's machine what happened, and does what it decides.
    pub fn advance(&mut self, cx: &mut Context, key: ConnKey, input: Input) {
        // The connection is taken out for the call, so that the policy can look at the others.
        let Some(mut conn) = self.conns.remove(&key) else { return };
        let (id, slot) = (conn.peer, &cx.peers[conn.peer].slots[conn.number]);
        let is_confirming = |other| {
            self.conns
                .get(other)
                .is_some_and(|it| matches!(it.machine.state(), State::Confirming { .. }))
        };
        let far_end = (conn.target.is_some(), conn.remote.ip());
        let policy = Policy {
            own_identity: self.identity,
            admit: &|who| self.admit(cx, id, far_end, who),
            superseded_by: if key.0 == Via::Rdma { Features::SETUP_TCP } else { Features::empty() },
            required: conn.required(),
            rival_is_confirming: slot.pending.iter().any(is_confirming),
        };
        let outcome = conn.machine.handle(input, &policy, cx.now);
        self.conns.insert(key, conn);
        match outcome {
            Ok(actions) => actions.into_iter().for_each(|action| self.act(cx, key, id, action)),
            Err(End::Refused(_, Refusal::Crossed)) => self.give_way(cx, key),
            Err(end) => {
                if let End::Refused(_, refusal) = end {
                    self.note_problem(cx, id, Some(key), refusal);
                    self.refusals
                        .count(refusal, format!("peer {}: {end}", cx.peers[id].config.name));
                }
                self.fail(cx, key, &end.to_string());
            }
        }
    }

    fn act(&mut self, cx: &mut Context, key: ConnKey, id: PeerId, action: Action) {
        let fabric = cx.devices.fabrics.get(key.0);
        let outcome = match action {
            Action::Connect(data) => fabric.connect(key.1, &data),
            Action::Accept(data) => fabric.accept(key.1, &data),
            Action::Activate(identity, terms, keys) => {
                self.activate(cx, key, identity, terms);
                return self.tell_lane(
                    cx,
                    key,
                    Command::Activate(key, terms, keys.as_ref().map(Seal::new)),
                );
            }
            Action::Send(kind, body) => {
                return self.tell_lane(cx, key, Command::Send(key, kind, body));
            }
            Action::Establish(terms) => return self.establish(cx, key, terms),
            Action::Receive(Record::Version(version)) => {
                return cx.peers[id].version = Some(version);
            }
            Action::Receive(Record::Goodbye) => return self.goodbye_received(cx, key, id),
            Action::Receive(Record::GoodbyeHeard) => return self.goodbye_answered(cx, key),
            Action::Receive(Record::OlderClosed) => return self.close_older(cx, key),
            Action::Receive(Record::Claims(it)) => return cx.peers.set_claims(id, it, cx.now),
            Action::Receive(Record::Memberships(it)) => return cx.peers.set_groups(id, it),
        };
        if let Err(error) = outcome {
            self.broke(cx, key, &error.to_string());
        }
    }

    /// Notes a proved peer. If it has restarted, the connections of its earlier run are closed.
    fn activate(&mut self, cx: &mut Context, key: ConnKey, identity: Identity, terms: Terms) {
        let id = self.conns[&key].peer;
        let peer = &mut cx.peers[id];
        let previous = peer.known.replace((identity, terms));
        peer.ensure_slot(peer.connections() - 1, cx.now);
        if previous.is_none_or(|(previous, _)| previous != identity) {
            (peer.version, peer.conflict) = (None, None);
            for other in peer.conns().into_iter().filter(|&other| other != key) {
                if let State::Established(_) | State::Confirming { .. } =
                    self.conns[&other].machine.state()
                {
                    self.close(cx, other);
                }
            }
        }
        if previous.is_some_and(|(previous, _)| previous != identity) {
            cx.peers.forget_announcements(id);
        }
        cx.peers.set_identity(id, Some(identity.address()));
        cx.peers.poll_soon(id, cx.now);
    }

    /// Makes a proved connection the current one, in place of every other with its number.
    fn establish(&mut self, cx: &mut Context, key: ConnKey, terms: Terms) {
        let super::Conn { peer: id, number, target, .. } = self.conns[&key];
        let was_down = cx.peers[id].slots.iter().all(|slot| slot.current.is_none());
        let slot = &mut cx.peers[id].slots[number];
        target.into_iter().for_each(|target| slot.dialer.call_ended(target, cx.now));
        slot.has_answered = false;
        slot.pending.retain(|&other| other != key);
        let (replaced, rivals) = (slot.current.replace(key), slot.pending.clone());
        self.retire_older(cx, key, replaced);
        rivals.into_iter().for_each(|rival| self.close(cx, rival));
        self.unproved.remove(&key);
        self.pacer.ended(key);
        self.own.send_all(cx.lanes, key, &self.conns[&key]);

        let peer = &mut cx.peers[id];
        peer.connects += 1;
        peer.conflict.take_if(|_| was_down);
        target.into_iter().for_each(|target| peer.set_misdirected(target, None));
        if terms.features.contains(Features::WRITE)
            && let Err(error) = cx.devices.offer_ring(key)
        {
            self.errors.record(peer, "no ring for bulk writes", &error.to_string(), cx.now);
        }
        if was_down {
            cx.peers.redial(id, Dialer::start_afresh, cx.now);
        }
        cx.peers.poll_soon(id, cx.now);
    }
}
