//! Our own calls: what each peer needs next, and making the call when the pacer allows it.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Instant;

use super::pacer::{Priority, Progress};
use super::{Connector, Context, random};
use crate::config::Host;
use crate::daemon::node::listen::SourceChoice;
use crate::daemon::node::peer::{Peer, Slot};
use crate::daemon::status::PeerState;
use crate::fabric::{Call, ConnId, Path};
use crate::lane::message::{ConnKey, Via};
use crate::link::dial::{Current, DialTarget, Dialer};
use crate::link::handshake::Initiator;
use crate::link::machine::{Input, Machine, State};
use crate::routing::PeerId;

/// Has the fabric start a call to `remote`, from the right local address and port.
fn resolve(
    cx: &mut Context,
    id: PeerId,
    target: DialTarget,
    via: Via,
    remote: SocketAddr,
) -> Result<ConnId, String> {
    let peer = &cx.peers[id];
    let (endpoints, place) = (&peer.config.endpoints, peer.endpoint(target));
    let remote = cx.listeners.in_zone(remote, endpoints[place].host.zone())?;
    let choice = SourceChoice {
        is_named: !cx.config.interface.listen.is_empty(),
        may_be_far: !peer.has_odd_failures(target),
        has_several_endpoints: endpoints.len() > 1,
    };
    let source = cx.listeners.sources(via, remote, choice).into_iter().cycle().nth(place);
    let call = Call { remote, source, rail: target.endpoint };
    cx.devices.fabrics.get(via).resolve(call).map_err(|error| error.to_string())
}

impl Connector {
    /// Runs the timers of a peer's handshakes, updates its state, and queues its next call.
    pub(super) fn poll_peer(&mut self, cx: &mut Context, id: PeerId) {
        let deadline = |this: &Self, key| this.conns.get(&key)?.machine.deadline();
        for key in cx.peers[id].conns() {
            if deadline(self, key).is_some_and(|deadline| deadline <= cx.now) {
                self.advance(cx, key, Input::Timer);
            }
        }
        let others =
            [self.poll_member(cx, id), self.poll_parting(cx, id), self.poll_draining(cx, id)];
        self.update_state(&mut cx.peers[id], cx.now);
        if cx.peers[id].current().next().is_none() && cx.peers[id].renewing_until.is_none() {
            cx.peers.fall_back_on_gossip(id);
        }
        let handshakes = cx.peers[id].conns().into_iter().filter_map(|key| deadline(self, key));
        match handshakes.chain(others.into_iter().flatten()).min() {
            Some(deadline) => cx.peers.due.set(id, deadline),
            None => _ = cx.peers.due.remove(id),
        }

        self.pacer.withdraw(id);
        let peer = &cx.peers[id];
        for (number, due) in self.wanted_calls(peer) {
            let priority = match (peer.slots[number].dialer.is_first_try(), peer.connects) {
                (true, _) => Priority::FirstTry,
                (false, 0) => Priority::NeverWorked,
                (false, _) => Priority::HasWorked,
            };
            self.pacer.request(id, priority, due);
        }
    }

    /// The numbers of the connections that want a call, and from when. While the peer has no
    /// connection, only the first is called for, and to a member only while it is wanted.
    fn wanted_calls(&self, peer: &Peer) -> Vec<(usize, Instant)> {
        let wanted = match peer.slots.iter().any(|slot| slot.current.is_some()) {
            _ if self.stopping || self.is_parting(peer) => 0,
            true => peer.connections(),
            false => peer.member.as_ref().is_none_or(|it| it.is_wanted()).into(),
        };
        let due = |(number, slot): (usize, &Slot)| {
            Some((number, slot.dialer.deadline(self.current(peer, number))?))
        };
        peer.slots.iter().take(wanted).enumerate().filter_map(due).collect()
    }

    fn current(&self, peer: &Peer, number: usize) -> Option<Current> {
        let key = peer.slots[number].current?;
        let conn = &self.conns[&key];
        Some(Current {
            endpoint: conn
                .target
                .map(|it| it.endpoint)
                .or_else(|| peer.path_of(key.0, conn.remote.ip(), conn.path.as_ref()?.rail)),
            fallback: peer.is_fallback(key.0),
            stalled: conn.stalled,
            steers: peer.steers(&self.identity),
        })
    }

    /// Makes one of the peer's calls that are due: a first try, or else the longest overdue.
    pub(super) fn call_next(&mut self, cx: &mut Context, id: PeerId) {
        let peer = &mut cx.peers[id];
        let due = self.wanted_calls(peer).into_iter().filter(|&(_, due)| due <= cx.now);
        let order =
            due.map(|(number, due)| (!peer.slots[number].dialer.is_first_try(), due, number));
        let Some((is_retry, _, number)) = order.min() else { return };
        let current = self.current(peer, number);
        let Some(target) = peer.slots[number].dialer.poll(current, cx.now) else { return };
        // The answer serves the next call. This one goes to the address already known, if any.
        if let Host::Name(name) = &peer.config.endpoints[peer.endpoint(target)].host {
            self.lookups.request(name, id, !is_retry, cx.now);
        }
        self.call(cx, id, number, target);
        if let Some(key) = self.pacer.one_too_many(cx.now) {
            self.fail(cx, key, "no answer yet, and other peers are waiting to be called");
        }
    }

    fn call(&mut self, cx: &mut Context, id: PeerId, number: usize, target: DialTarget) {
        if let Some((via, remote)) = cx.peers[id].address(target, &cx.config.interface) {
            match resolve(cx, id, target, via, remote) {
                Ok(conn) => {
                    let (key, nonce) = (ConnKey(via, conn), random(&mut self.entropy));
                    let machine = Machine::call(
                        Initiator::new(self.identity, number, &self.keys, nonce),
                        cx.now,
                    );
                    self.pacer.progressed(key, Progress::Started, cx.now);
                    return self.open(cx, key, (id, number), remote, Some(target), machine);
                }
                Err(error) => {
                    let peer = &mut cx.peers[id];
                    if !peer.is_second_try(via) {
                        self.errors.record(
                            peer,
                            &format!("{} to {remote}", via.name()),
                            &error,
                            cx.now,
                        );
                    }
                    // The fault is on this side, so it says nothing of the peer's set-up.
                    peer.call_failed(target, (via, remote.ip()), false);
                }
            }
        }
        let [jitter] = random(&mut self.entropy);
        cx.peers[id].slots[number].dialer.call_failed(target, jitter, cx.now);
    }

    pub fn finding_path(&mut self, key: ConnKey, now: Instant) {
        if self.conns.get(&key).is_some_and(|conn| conn.path.is_none()) {
            self.pacer.progressed(key, Progress::FindingPath, now);
        }
    }

    /// Our call has a path.
    pub fn resolved(&mut self, cx: &mut Context, key: ConnKey, path: Path) {
        if self.conns.get(&key).is_some_and(|conn| conn.path.is_none()) {
            self.pacer.progressed(key, Progress::Requesting, cx.now);
            self.create_pair(cx, key, path);
        }
    }

    /// Returns whether any peer's addresses changed.
    pub fn name_resolved(
        &mut self,
        cx: &mut Context,
        name: &str,
        mut answer: io::Result<Vec<IpAddr>>,
    ) -> bool {
        // Name servers rotate their answers, which is no change.
        answer.iter_mut().for_each(|addresses| addresses.sort_unstable());
        let mut changed = false;
        for id in self.lookups.answered(name, answer.is_err(), cx.now) {
            let Some(peer) = cx.peers.get_mut(id) else { continue };
            // A name whose addresses keep changing must not escape the pacing.
            let was_unresolved = peer.names().any(|(own, found)| own == name && found.is_empty());
            let reset = if was_unresolved { Dialer::start_afresh } else { Dialer::reset_backoff };
            match &answer {
                Ok(addresses) if peer.set_addresses(name, addresses) => {
                    let is_misled = |key: &ConnKey| {
                        let conn = &self.conns[key];
                        matches!(conn.machine.state(), State::Calling(_))
                            && peer.endpoint_of(conn.remote.ip()).is_none()
                    };
                    for key in Vec::from_iter(peer.conns().into_iter().filter(is_misled)) {
                        self.close(cx, key);
                    }
                    cx.peers.redial(id, reset, cx.now);
                    changed = true;
                }
                Ok(_) => {}
                Err(error) => self.errors.record(
                    peer,
                    &format!("cannot resolve {name}"),
                    &error.to_string(),
                    cx.now,
                ),
            }
        }
        changed
    }

    fn update_state(&self, peer: &mut Peer, now: Instant) {
        let current = || peer.slots.iter().take(peer.connections()).filter_map(|slot| slot.current);
        let state = match current().count() {
            0 => match peer.member.as_ref().filter(|it| it.is_alive) {
                Some(member) if member.is_wanted() => PeerState::Connecting,
                Some(_) => PeerState::Idle,
                None if peer.renewing_until.is_some() => PeerState::Connecting,
                None => PeerState::Down,
            },
            _ if self.is_parting(peer) => PeerState::Up,
            _ if current().any(|key| self.conns[&key].stalled) => PeerState::Stalled,
            count if count < peer.connections() => PeerState::Connecting,
            _ => PeerState::Up,
        };
        let fallback = current().any(|key| peer.is_fallback(key.0));
        if !self.stopping {
            peer.log_change(state, fallback, now);
        }
        peer.fallback = fallback;
        if std::mem::replace(&mut peer.state, state) != state {
            peer.since = now;
        }
    }
}
