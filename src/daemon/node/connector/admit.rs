//! What a call may displace: a second node with a peer's identity, and a second try on the path of a
//! stalled connection.

use std::net::IpAddr;

use super::{Conn, Connector, Context};
use crate::daemon::node::peer::Peer;
use crate::lane::message::{ConnKey, Via};
use crate::link::handshake::{Identity, Initiator};
use crate::link::machine::State;
use crate::link::refusal::Refusal;
use crate::link::timers::{HEAD_START, NUDGE};
use crate::routing::PeerId;

impl Conn {
    fn rail(&self) -> Option<usize> {
        self.path.as_ref().map(|path| path.rail)
    }
}

impl Connector {
    /// Checks who is at the far end of a connection that is meant for the peer `id`.
    pub(super) fn admit(
        &self,
        cx: &Context,
        id: PeerId,
        conn: (bool, IpAddr),
        who: &Identity,
    ) -> Result<(), Refusal> {
        let (is_our_call, remote) = conn;
        match cx.peers.directory.peer(who.address()) == Some(id) {
            true => self.check_for_duplicate(cx, id, who, remote),
            false if is_our_call => Err(Refusal::WrongPeer(who.address())),
            false => Err(Refusal::UnknownPeer),
        }
    }

    /// A new instance on another machine has to wait until the old one falls silent. Without
    /// keepalives that would never show.
    pub(super) fn check_for_duplicate(
        &self,
        cx: &Context,
        id: PeerId,
        new: &Identity,
        from: IpAddr,
    ) -> Result<(), Refusal> {
        let peer = &cx.peers[id];
        // Gossip has settled which node has a member's identity, connected or not.
        if let Some(member) = &peer.member {
            let is_that_node = member.run == new.instance() || member.endpoints.contains(&from);
            return match peer.identity == Some(new.address()) {
                true if is_that_node => Ok(()),
                true => Err(Refusal::Duplicate { connected: member.endpoints[0], caller: from }),
                false => Err(Refusal::UnknownPeer),
            };
        }
        let is_rival =
            peer.known.is_some_and(|(old, _)| old != *new && old.address() == new.address());
        let mut current = peer.slots.iter().filter_map(|slot| self.conns.get(&slot.current?));
        let is_same_machine = |conn: &Conn| {
            let both = [conn.remote.ip(), from];
            both[0] == both[1] || both.iter().all(|&it| peer.endpoint_of(it).is_some())
        };
        if !is_rival || !cx.config.tuning.keepalive || current.clone().any(is_same_machine) {
            return Ok(());
        }
        let live = current.find(|conn| !conn.stalled);
        live.map_or(Ok(()), |it| {
            Err(Refusal::Duplicate { connected: it.remote.ip(), caller: from })
        })
    }

    /// Keeps what a refusal shows to be wrong with the cluster, for `status` and `doctor`.
    pub(super) fn note_problem(
        &self,
        cx: &mut Context,
        id: PeerId,
        key: Option<ConnKey>,
        refusal: Refusal,
    ) {
        match (refusal, key.and_then(|key| self.conns.get(&key))) {
            (Refusal::Duplicate { .. } | Refusal::Mode { .. }, _) => {
                cx.peers[id].conflict = Some((refusal.to_string(), cx.now))
            }
            (Refusal::WrongPeer(who), Some(&Conn { target: Some(target), remote, .. })) => {
                let name = cx.peers.directory.peer(who).map(|other| &cx.peers[other].config.name);
                let who = name.map_or(who.to_string(), |name| format!("peer {name} ({who})"));
                let text = format!(
                    "{who} answers at {}; correct its endpoint, allowed-ips or identity",
                    remote.ip()
                );
                cx.peers[id].set_misdirected(target, Some(text));
            }
            _ => {}
        }
    }

    /// Our calls that would only repeat the current connection of their slot.
    pub(super) fn repeats_of(&self, peer: &Peer, number: usize) -> Vec<ConnKey> {
        let slot = &peer.slots[number];
        let Some((current_key, current)) = slot.current.map(|key| (key, &self.conns[&key])) else {
            return Vec::new();
        };
        let repeats = |key: &ConnKey| {
            let call = &self.conns[key];
            matches!(call.machine.state(), State::Calling(_))
                && (key.0, call.remote.ip()) == (current_key.0, current.remote.ip())
                && call.rail().is_none_or(|rail| Some(rail) == current.rail())
        };
        slot.pending.iter().copied().filter(repeats).collect()
    }

    /// Decides whether our call goes on, now that it is accepted with `data`.
    ///
    /// A peer that was only paused accepts the calls that piled up at the same time as it resumes
    /// the old connection. That one is healthy and has packets queued, so it gets a moment to show it.
    pub(super) fn may_go_on(&mut self, cx: &mut Context, key: ConnKey, data: &[u8]) -> bool {
        let Conn { peer: id, number, target: Some(target), .. } = self.conns[&key] else {
            return true;
        };
        let peer = &mut cx.peers[id];
        if Initiator::answered_by(data) == peer.known.map(|(identity, _)| identity)
            && self.repeats_of(peer, number).contains(&key)
            && !std::mem::replace(&mut peer.slots[number].has_answered, true)
        {
            peer.slots[number].dialer.postpone(target, cx.now + NUDGE);
            self.close(cx, key);
            return false;
        }
        // Over TCP a call is accepted even if its rail is dead. It must not keep the next waiting.
        let is_stuck = |other: &ConnKey| {
            other.0 == Via::Manual
                && matches!(self.conns[other].machine.state(),
                    State::Confirming { confirmed, .. } if cx.now - *confirmed >= HEAD_START)
        };
        for other in Vec::from_iter(peer.slots[number].pending.iter().copied().filter(is_stuck)) {
            self.fail(
                cx,
                other,
                "no answer over RDMA; check that the two ports are on one network",
            );
        }
        true
    }
}
