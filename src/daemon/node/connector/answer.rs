//! Calls that come in: finding the peer that each claims to come from, and refusing strangers.

use std::net::IpAddr;

use super::{Connector, Context, lacking};
use crate::daemon::node::MAX_UNPROVED;
use crate::fabric::Path;
use crate::fabric::tcp::SetupRequest;
use crate::link::handshake::{Ends, Matched, Request};
use crate::link::peer::{ConnKey, Input, Via};
use crate::link::refusal::Refusal;
use crate::routing::PeerId;

/// The checks of a request that change nothing. Returns the peer that it claims to come from.
fn screen(
    cx: &Context,
    via: Via,
    from: IpAddr,
    data: &[u8],
) -> Result<(PeerId, Request, Matched), Refusal> {
    let request = Request::parse(data)?;
    let matched = Matched::new(request, &cx.peers.local.keys)?;
    let caller = request.identity();
    let Some(id) = cx.peers.directory.peer(caller.address()) else {
        // The caller may be a member that this node is about to learn of.
        if cx.members.joining_until().is_some() {
            return Err(Refusal::Busy);
        }
        let is_trusted =
            !cx.peers.local.keys.is_empty() || cx.peers.all().any(|peer| peer.link.trusts(from));
        return Err(if is_trusted { Refusal::UnknownPeer } else { Refusal::UnknownEndpoint });
    };
    cx.peers[id].link.screen(via, from, &caller)?;
    cx.members.admit(cx.peers[id].entry.member, &caller, from)?;
    Ok((id, request, matched))
}

impl Connector {
    pub fn requested(&mut self, cx: &mut Context, key: ConnKey, path: Path, data: &[u8]) {
        let from = path.remote.ip();
        if let Err(refusal) = self.answer(cx, key, path, data) {
            cx.devices.fabrics.get(key.0).reject(key.1, &refusal.encode());
            self.note_refusal(cx, key.0, from, data, refusal);
        }
    }

    /// A call to set up RDMA over TCP comes in. Choosing its port reads sysfs and may open a
    /// device, so a stranger is refused before that.
    pub fn setup_requested(&mut self, cx: &mut Context, request: SetupRequest) {
        let (from, data) = (request.caller(), request.private_data());
        match screen(cx, Via::TcpSetup, from, data) {
            Ok(_) => cx.devices.fabrics.tcp_setup.adopt(request),
            Err(refusal) => {
                self.note_refusal(cx, Via::TcpSetup, from, data, refusal);
                request.reject(&refusal.encode());
            }
        }
    }

    /// Checks a request, and prepares to accept it.
    fn answer(
        &mut self,
        cx: &mut Context,
        key: ConnKey,
        path: Path,
        data: &[u8],
    ) -> Result<(), Refusal> {
        let Path { remote, rail, .. } = path;
        let (id, request, matched) = screen(cx, key.0, remote.ip(), data)?;
        // On RoCE the caller goes by its own port alone. Large packets would all be lost.
        if let (Some(path), Some(port)) = (path.mtu, path.port.mtu)
            && path > port
        {
            return Err(Refusal::PathMtu { path, port });
        }
        let (link, number) = (&cx.peers[id].link, request.index());
        link.check_crossing(key.0, remote.ip(), &request, cx.now)?;
        let has_room = self.unproved.len() < MAX_UNPROVED
            || link.earlier_call(key.0, remote.ip(), rail, number).is_some();
        if !has_room || cx.peers.is_stopping {
            return Err(Refusal::Busy);
        }

        let ends = Ends { connecting: remote.ip(), accepting: path.local.ip() };
        let terms = link.offer(lacking(&path.device));
        let us = matched.answer(cx.peers.local.identity, self.random(), ends, terms).into();
        self.open(key, id, number);
        self.unproved.insert(key);
        cx.peers.handle(id, Input::Answer { key, remote, rail, number, us }, cx.now);
        self.create_pair(cx, key, path);
        Ok(())
    }

    fn note_refusal(
        &mut self,
        cx: &mut Context,
        via: Via,
        from: IpAddr,
        data: &[u8],
        refusal: Refusal,
    ) {
        if refusal == Refusal::Crossed {
            return;
        }
        let identity = Request::parse(data).ok().map(|it| it.identity().address());
        let claimed = identity.and_then(|it| cx.peers.directory.peer(it));
        let mut place = format!("refused {} from {from}", via.name());
        match (claimed, identity) {
            (Some(id), _) => cx.peers[id].link.note_conflict(refusal, cx.now),
            (None, Some(identity)) => place += &format!(", which claims to be {identity}"),
            (None, None) => {}
        }
        let is_member =
            claimed.map_or(cx.members.is_on(), |id| cx.peers[id].entry.member.is_some());
        let reason = refusal.describe(is_member);
        self.refusals.count(refusal, format!("{place}: {reason}"));
        let peer = claimed.map(|id| &mut cx.peers[id]);
        let peer = peer.filter(|it| it.link.endpoint_of(from).is_some());
        self.errors.record(peer, &place, &reason, cx.now);
    }
}
