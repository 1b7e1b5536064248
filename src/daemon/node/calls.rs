//! The handshake, from either side, and which connection survives.
//!
//! Nothing displaces a connection until it is proved. When two calls for the same connection get
//! that far at once, both nodes keep the one that the smaller identity accepted.

use std::sync::Arc;
use std::time::Instant;

use super::conn::{Conn, Step};
use super::peer::Peer;
use super::{Node, random};
use crate::config::Bulk;
use crate::fabric::Path;
use crate::lane::message::{Command, ConnKey};
use crate::link::handshake::{Confirm, Ends, Initiator, Matched, Proved, Request, Terms};
use crate::link::refusal::Refusal;
use crate::link::timers::{HEAD_START, Patience};
use crate::link::wire::MIN_WINDOW;

/// The most calls that may hold a queue pair and its receives before they are proved.
const MAX_UNPROVED: usize = 128;

impl Node {
    fn terms(&self, peer: &Peer, path: &Path) -> Terms {
        let write = self.tuning().bulk == Bulk::Write && path.device.write;
        Terms {
            mtu: self.config.interface.mtu,
            offloads: self.offloads,
            write,
            write_immediate: write && path.device.write_immediate,
            receipts: true,
            credits: MIN_WINDOW,
            keepalive: Patience::of(self.tuning()).map(|patience| patience.keepalive()),
            connections: peer.our_connections(),
            endpoints: peer.config.endpoints.len(),
        }
    }

    /// Our call has a path.
    pub(super) fn resolved(&mut self, key: ConnKey, path: Path, now: Instant) {
        let Some(&mut Conn { step: Step::Resolving, number, .. }) = self.open_conn(key) else {
            return;
        };
        let initiator =
            Initiator::new(self.identity, number, &self.keys, random(&mut self.entropy));
        self.set_step(key, Step::Calling(initiator));
        if let Err(error) = self.attach(key, path) {
            self.fail(key, &error.to_string(), now);
        }
    }

    /// A call comes in.
    pub(super) fn requested(&mut self, key: ConnKey, path: Path, data: &[u8], now: Instant) {
        let mut caller = None;
        let Err(refusal) = self.answer(key, &path, data, &mut caller, now) else { return };
        self.fabrics.get(key.0).reject(key.1, &refusal.encode());
        if refusal == Refusal::Crossed {
            return;
        }
        let text = format!("refused {} from {}: {refusal}", key.0.name(), path.remote.ip());
        self.refusals.count(refusal, &text);
        // Only a call from one of the peer's own endpoints may speak for it.
        let from_home = |peer: &&mut Peer| peer.endpoint_of(path.remote.ip()).is_some();
        match caller.map(|index| &mut self.peers[index]).filter(from_home) {
            Some(peer) => peer.journal.record(&peer.config.name, text, now),
            None => self.refusals.log(&text, now),
        }
    }

    /// Checks a request, and prepares to accept it. `caller` is the peer that it claims to be.
    fn answer(
        &mut self,
        key: ConnKey,
        path: &Path,
        data: &[u8],
        caller: &mut Option<usize>,
        now: Instant,
    ) -> Result<(), Refusal> {
        let request = Request::parse(data)?;
        let (number, from) = (request.index(), path.remote.ip());
        *caller = self.routes.peer(request.identity().address());
        let matched = Matched::new(request, &self.keys)?;
        let trusts = |peer: &Peer| !self.keys.is_empty() || peer.endpoint_of(from).is_some();
        let Some(index) = *caller else {
            let trusted = !self.keys.is_empty() || self.peers.iter().any(|(_, peer)| trusts(peer));
            return Err(if trusted { Refusal::UnknownPeer } else { Refusal::UnknownEndpoint });
        };
        if !(trusts(&self.peers[index]) && self.peers[index].allows(key.0)) {
            return Err(Refusal::UnknownEndpoint);
        }

        self.peers[index].ensure_slot(number, now);
        let pending = self.peers[index].slots[number].pending.clone();
        // A call of ours that is past its head start may never arrive, and does not count.
        let crosses = |other: &ConnKey| {
            let conn = &self.conns[other];
            other.0 == key.0
                && conn.route.is_some()
                && conn.remote.ip() == from
                && now - conn.since < HEAD_START
        };
        if !self.identity.accepts(&request.identity()) && pending.iter().any(crosses) {
            return Err(Refusal::Crossed);
        }
        for other in pending {
            let conn = &self.conns[&other];
            if other.0 == key.0 && conn.route.is_none() && conn.remote.ip() == from {
                self.close(other, now);
            }
        }
        if self.unproved >= MAX_UNPROVED || self.stopping {
            return Err(Refusal::Busy);
        }

        let ends = Ends { connecting: from, accepting: path.local.ip() };
        let terms = self.terms(&self.peers[index], path);
        let responder = matched.answer(self.identity, random(&mut self.entropy), ends, terms);
        let conn = Conn {
            peer: index,
            number,
            lane: number % self.lanes.len(),
            remote: path.remote,
            path: None,
            route: None,
            step: Step::Answering(Box::new(responder)),
            since: now,
            counters: Arc::default(),
            ring_bytes: 0,
        };
        self.conns.insert(key, conn);
        self.peers[index].slots[number].pending.push(key);
        self.unproved += 1;
        self.schedule(index, now);
        if let Err(error) = self.attach(key, path.clone()) {
            self.fail(key, &error.to_string(), now);
        }
        Ok(())
    }

    /// The lane has posted the receives, so the peer may now learn of the queue pair.
    pub(super) fn attached(&mut self, key: ConnKey, now: Instant) {
        let fabric = self.fabrics.get(key.0);
        let outcome = match self.conns.get(&key).map(|conn| &conn.step) {
            Some(Step::Calling(initiator)) => fabric.connect(key.1, initiator.request()),
            Some(Step::Answering(responder)) => {
                fabric.accept(key.1, responder.accept(), self.config.tuning.tos)
            }
            _ => Ok(()),
        };
        if let Err(error) = outcome {
            self.broke(key, &error.to_string(), now);
        }
    }

    pub(super) fn rejected(&mut self, key: ConnKey, data: &[u8], now: Instant) {
        if self.open_conn(key).is_some() {
            self.refuse(key, Refusal::decode(data), "refused by the peer", now);
        }
    }

    fn refuse(&mut self, key: ConnKey, refusal: Refusal, by: &str, now: Instant) {
        if refusal == Refusal::Crossed {
            return self.give_up(key, now);
        }
        let reason = format!("{by}: {refusal}");
        let peer = &self.peers[self.conns[&key].peer].config.name;
        self.refusals.count(refusal, &format!("peer {peer}: {reason}"));
        self.fail(key, &reason, now);
    }

    /// The peer accepted our call.
    pub(super) fn accepted(&mut self, key: ConnKey, data: &[u8], now: Instant) {
        let Some(conn @ Conn { step: Step::Calling(initiator), path: Some(path), .. }) =
            self.conns.get(&key)
        else {
            return;
        };
        let ends = Ends { connecting: path.local.ip(), accepting: path.remote.ip() };
        let outcome = initiator.accepted(data, ends, &self.terms(&self.peers[conn.peer], path));
        let lane = conn.lane;
        let (proved, confirm) = match outcome.and_then(|pair| self.vet(key, &pair.0).map(|()| pair))
        {
            Ok(pair) => pair,
            Err(refusal) => return self.refuse(key, refusal, "refused its answer", now),
        };
        if self.is_confirming(key) {
            return self.give_up(key, now);
        }
        self.meet(key, &proved, now);
        self.tell(
            lane,
            Command::Activate {
                conn: key,
                peer: proved.peer,
                terms: proved.terms,
                confirm: Some(confirm),
            },
        );
        self.set_step(key, Step::Confirming(proved));
    }

    /// The peer answered our confirmation.
    pub(super) fn answered(&mut self, key: ConnKey, now: Instant) {
        if let Some(Conn { step: Step::Confirming(proved), .. }) = self.open_conn(key) {
            let proved = proved.clone();
            self.establish(key, proved, now);
        }
    }

    /// The peer confirmed its call.
    pub(super) fn confirmed(&mut self, key: ConnKey, confirm: &Confirm, now: Instant) {
        let Some(conn) = self.open_conn(key) else { return };
        let (Step::Answering(responder), lane) = (&conn.step, conn.lane) else {
            return self.fail(key, "the peer sent a confirmation out of turn", now);
        };
        let proved = match responder.confirmed(confirm).and_then(|p| self.vet(key, &p).map(|()| p))
        {
            Ok(proved) => proved,
            Err(refusal) => return self.refuse(key, refusal, "refused its confirmation", now),
        };
        if !self.identity.accepts(&proved.peer) && self.is_confirming(key) {
            return self.close(key, now);
        }
        self.meet(key, &proved, now);
        self.tell(
            lane,
            Command::Activate { conn: key, peer: proved.peer, terms: proved.terms, confirm: None },
        );
        self.unproved -= 1;
        self.establish(key, proved, now);
    }

    /// Whether the node that proved itself is the peer that the connection is for.
    fn vet(&self, key: ConnKey, proved: &Proved) -> Result<(), Refusal> {
        let expected = Some(self.conns[&key].peer);
        (self.routes.peer(proved.peer.address()) == expected)
            .then_some(())
            .ok_or(Refusal::UnknownPeer)
    }

    /// Whether we have confirmed a call for the same connection as `key`, and await the answer.
    fn is_confirming(&self, key: ConnKey) -> bool {
        let conn = &self.conns[&key];
        let pending = &self.peers[conn.peer].slots[conn.number].pending;
        pending.iter().any(|other| matches!(self.conns[other].step, Step::Confirming(_)))
    }

    /// Notes a proved run of the peer. A new run ends all that the one before it had.
    fn meet(&mut self, key: ConnKey, proved: &Proved, now: Instant) {
        let index = self.conns[&key].peer;
        let peer = &mut self.peers[index];
        let previous = peer.known.replace((proved.peer, proved.terms));
        peer.ensure_slot(peer.connections() - 1, now);
        if previous.is_some_and(|(identity, _)| identity == proved.peer) {
            return;
        }
        let all = peer.slots.iter().flat_map(|slot| slot.current.iter().chain(&slot.pending));
        let is_old =
            |key: &&ConnKey| matches!(self.conns[*key].step, Step::Up { .. } | Step::Confirming(_));
        for old in all.filter(is_old).copied().collect::<Vec<_>>() {
            self.close(old, now);
        }
        self.peers[index].hurry(now);
    }

    /// Makes a proved connection the current one, in place of every other with its number.
    fn establish(&mut self, key: ConnKey, proved: Proved, now: Instant) {
        let conn = self.conns.get_mut(&key).expect("the connection is open");
        (conn.step, conn.since) = (Step::Up { key: proved.key, stalled: false }, now);
        let (index, number, route) = (conn.peer, conn.number, conn.route);
        let slot = &mut self.peers[index].slots[number];
        route.into_iter().for_each(|route| slot.dialer.call_ended(route, now));
        let others: Vec<_> =
            slot.current.iter().chain(&slot.pending).copied().filter(|&k| k != key).collect();
        others.into_iter().for_each(|other| self.close(other, now));

        let peer = &mut self.peers[index];
        peer.slots[number].pending.clear();
        peer.slots[number].current = Some(key);
        peer.connects += 1;
        self.schedule(index, now);
        if proved.terms.write
            && let Err(error) = self.offer_ring(key)
        {
            let peer = &mut self.peers[index];
            peer.journal.record(
                &peer.config.name,
                format!("no ring for bulk writes: {error}"),
                now,
            );
        }
    }

    fn set_step(&mut self, key: ConnKey, step: Step) {
        self.conns.get_mut(&key).expect("the connection is open").step = step;
    }
}
