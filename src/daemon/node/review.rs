//! What each peer needs next: a call, an end to a handshake that takes too long, a new state.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use log::Level;

use super::conn::{Conn, Step};
use super::peer::Slot;
use super::{Node, random};
use crate::config::Host;
use crate::daemon::status::PeerState;
use crate::lane::message::ConnKey;
use crate::link::dial::{Current, Route};
use crate::link::timers::HANDSHAKE;

impl Node {
    /// Has the peer reviewed at `when`, or sooner.
    pub(super) fn schedule(&mut self, index: usize, when: Instant) {
        let due = &mut self.peers[index].due;
        if due.is_none_or(|due| when < due) {
            due.replace(when).map(|old| self.agenda.remove(&(old, index)));
            self.agenda.insert((when, index));
        }
    }

    pub(super) fn unschedule(&mut self, index: usize) {
        self.peers[index].due.take().map(|due| self.agenda.remove(&(due, index)));
    }

    pub(super) fn review(&mut self, index: usize, now: Instant) {
        let wanted = if self.stopping { 0 } else { self.peers[index].connections() };
        let mut deadlines = Vec::new();
        for number in 0..self.peers[index].slots.len() {
            for key in self.peers[index].slots[number].pending.clone() {
                if now >= self.conns[&key].since + HANDSHAKE {
                    self.fail(key, &format!("no handshake within {} s", HANDSHAKE.as_secs()), now);
                }
            }
            let current = self.current(index, number);
            if number < wanted {
                while let Some(route) = self.peers[index].slots[number].dialer.poll(current, now) {
                    self.call(index, number, route, now);
                }
                deadlines.extend(self.peers[index].slots[number].dialer.deadline(current));
            }
            let pending = self.peers[index].slots[number].pending.iter();
            deadlines.extend(pending.map(|key| self.conns[key].since + HANDSHAKE));
        }
        self.update_state(index, now);
        self.unschedule(index);
        if let Some(deadline) = deadlines.into_iter().min() {
            self.schedule(index, deadline);
        }
    }

    fn current(&self, index: usize, number: usize) -> Option<Current> {
        let peer = &self.peers[index];
        let key = peer.slots[number].current?;
        let conn = &self.conns[&key];
        Some(Current {
            endpoint: conn
                .route
                .map(|route| route.endpoint)
                .or_else(|| peer.endpoint_of(conn.remote.ip())),
            fallback: peer.is_fallback(key.0),
            stalled: conn.is_stalled(),
            steers: peer.steers(&self.identity),
        })
    }

    fn call(&mut self, index: usize, number: usize, route: Route, now: Instant) {
        let [jitter] = random(&mut self.entropy);
        let peer = &mut self.peers[index];
        // The answer serves the next call; this one goes to the address already known, if any.
        if let Host::Name(name) = &peer.config.endpoints[route.endpoint].host {
            self.lookups.insert(name.clone());
        }
        let Some((via, remote)) = peer.target(route, &self.config.interface) else {
            return peer.slots[number].dialer.call_failed(route, jitter, now);
        };
        match self.fabrics.get(via).resolve(remote, self.config.tuning.tos) {
            Ok(id) => {
                let conn = Conn {
                    peer: index,
                    number,
                    lane: number % self.lanes.len(),
                    remote,
                    path: None,
                    route: Some(route),
                    step: Step::Resolving,
                    since: now,
                    counters: Arc::default(),
                    ring_bytes: 0,
                };
                self.conns.insert(ConnKey(via, id), conn);
                peer.slots[number].pending.push(ConnKey(via, id));
            }
            Err(error) => {
                peer.journal.record(
                    &peer.config.name,
                    format!("{} to {remote}: {error}", via.name()),
                    now,
                );
                peer.slots[number].dialer.call_failed(route, jitter, now);
                peer.pass_over(route, remote.ip());
            }
        }
    }

    fn update_state(&mut self, index: usize, now: Instant) {
        let peer = &self.peers[index];
        let current = |slot: &Slot| slot.current.map(|key| (key, &self.conns[&key]));
        let conns: Vec<_> =
            peer.slots.iter().take(peer.connections()).filter_map(current).collect();
        let state = if conns.is_empty() {
            PeerState::Down
        } else if conns.iter().any(|(_, conn)| conn.is_stalled()) {
            PeerState::Stalled
        } else if conns.len() < peer.connections() {
            PeerState::Connecting
        } else {
            PeerState::Up
        };
        let fallback = conns.iter().any(|(key, _)| peer.is_fallback(key.0));
        let of_state = match state {
            _ if state == peer.state || self.stopping => None,
            PeerState::Up => Some((Level::Info, " is up")),
            PeerState::Down => Some((Level::Info, " is down")),
            PeerState::Connecting | PeerState::Stalled => None,
        };
        let of_transport = match (peer.fallback, fallback) {
            (false, true) => Some((Level::Warn, ": falling back to TCP until RDMA works")),
            (true, false) if !conns.is_empty() => Some((Level::Info, " is back on RDMA")),
            _ => None,
        };
        let peer = &mut self.peers[index];
        for (level, change) in of_state.into_iter().chain(of_transport) {
            peer.journal.announce(level, &peer.config.name, change, now);
        }
        peer.fallback = fallback;
        if std::mem::replace(&mut peer.state, state) != state {
            peer.since = now;
        }
    }

    /// The host names to look up. Each answer goes to [`Self::name_resolved`].
    pub fn take_lookups(&mut self) -> impl Iterator<Item = String> + use<> {
        std::mem::take(&mut self.lookups).into_iter()
    }

    /// Takes a name's addresses, and says whether they changed. A failure keeps the old ones.
    pub fn name_resolved(
        &mut self,
        name: &str,
        mut answer: io::Result<Vec<IpAddr>>,
        now: Instant,
    ) -> bool {
        // Name servers rotate their answers, which is no change.
        answer.iter_mut().for_each(|addresses| addresses.sort_unstable());
        let mut changed = Vec::new();
        for (index, peer) in self.peers.iter_mut().filter(|(_, peer)| peer.has_name(name)) {
            match &answer {
                Ok(addresses) if peer.learn(name, addresses) => {
                    peer.hurry(now);
                    changed.push(index);
                }
                Ok(_) => {}
                Err(error) => peer.journal.record(
                    &peer.config.name,
                    format!("cannot resolve {name}: {error}"),
                    now,
                ),
            }
        }
        changed.iter().for_each(|&index| self.schedule(index, now));
        !changed.is_empty()
    }

    /// The addresses that the endpoints' host names stand for.
    pub fn resolved_addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.peers.iter().flat_map(|(_, peer)| peer.resolved_addresses())
    }

    /// Cuts every back-off short, for a device, link or address has come.
    pub fn hurry(&mut self, now: Instant) {
        for index in self.peers.iter().map(|(index, _)| index).collect::<Vec<_>>() {
            self.peers[index].hurry(now);
            self.schedule(index, now);
        }
    }
}
