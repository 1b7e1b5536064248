//! Commands from the control thread, and the comings and goings of connections.

use std::sync::Arc;
use std::time::Instant;

use super::Lane;
use super::conn::{Conn, Session, Stage, Surplus};
use super::counters::{PeerCounters, Reason};
use super::message::{Attach, Command, DeviceKey, Event, Failure};
use super::peer::Peer;
use super::ring::LocalRing;
use super::share::{Growth, Share};
use crate::fabric::Chunk;
use crate::host::Tun;
use crate::link::credits::Credits;
use crate::link::flight::{Flight, Receipts};
use crate::link::handshake::{Confirm, Identity, Terms};
use crate::link::timers::{GRACE, NUDGE, Timers};
use crate::link::wire::MIN_WINDOW;
use crate::packet::link_local;

/// Commands obeyed in one turn, so that a storm of connections does not hold up packets.
const COMMAND_BUDGET: usize = 16;

impl<T: Tun> Lane<T> {
    pub(super) fn obey(&mut self, now: Instant) -> bool {
        for obeyed in 0..COMMAND_BUDGET {
            let Some(command) = self.commands.take() else { return obeyed > 0 };
            self.execute(command, now);
        }
        self.cut_short = true;
        true
    }

    fn execute(&mut self, command: Command, now: Instant) {
        match command {
            Command::Configure { routes, peers, broadcast } => {
                (self.routes, self.broadcast) = (routes, broadcast);
                self.set_peers(&peers, now);
            }
            Command::AddPort { device, port, numa_node, counters } => {
                let allowance = self.tuning.receive_buffers;
                self.shares.insert(Share::new(device, *port, numa_node, counters, allowance, now));
            }
            Command::Grow { device, chunk } => self.grow(self.share_of(device), chunk, now),
            Command::RemovePort { device } => {
                drop(self.shares.remove(self.share_of(device)));
                self.events.send(Event::PortRemoved { lane: self.index, device });
            }
            Command::Attach(attach) => self.attach(attach, now),
            Command::Activate { conn, peer, terms, confirm } => {
                self.activate(self.conn_index[&conn], peer, terms, confirm, now);
            }
            Command::OfferRing { conn, chunk } => {
                let index = self.conn_index[&conn];
                self.conns[index].local_ring = Some(LocalRing::new(chunk));
                self.conns[index].touch(index, &mut self.touched);
            }
            Command::Detach { conn: key } => {
                let index = self.conn_index[&key];
                self.close(index, now);
                let conn = &mut self.conns[index];
                let pair = self.shares[conn.share].port.detach(index);
                let ring = conn.local_ring.take().map(|ring| ring.registration);
                self.events.send(Event::Detached { conn: key, pair, ring });
            }
            Command::Reclaim { conn: key, proof } => {
                let index = self.conn_index.remove(&key).expect("a connection is reclaimed once");
                let conn = self.conns.remove(index);
                if conn.touched {
                    self.touched.retain(|&touched| touched != index);
                }
                let share = &mut self.shares[conn.share];
                share.conns -= 1;
                let lost = share.port.reclaim(index, proof, self.tx.pool_mut());
                self.counters.dropped(Some(&conn.peer_counters), Reason::ConnectionLost, lost);
            }
        }
    }

    fn share_of(&self, device: DeviceKey) -> usize {
        let found = self.shares.iter().find(|(_, share)| share.device == device);
        found.expect("a port is added before it is used").0
    }

    fn set_peers(&mut self, peers: &[Option<Arc<PeerCounters>>], now: Instant) {
        for index in 0..peers.len().max(self.peers.bound()) {
            let new = peers.get(index).and_then(Option::as_ref);
            let old = self.peers.get(index).map(|peer| &peer.counters);
            if old.map(Arc::as_ptr) == new.map(Arc::as_ptr) {
                continue;
            }
            if old.is_some() {
                self.give_up_waiting(index, now);
            }
            self.peers.set(index, new.map(|counters| Peer::new(counters.clone(), now + GRACE)));
        }
    }

    fn attach(&mut self, attach: Attach, now: Instant) {
        let share = self.share_of(attach.device);
        let cap = u32::try_from(attach.capacity.receives).unwrap_or(MIN_WINDOW);
        let index = self.conns.insert(Conn {
            key: attach.conn,
            share,
            peer: attach.peer,
            number: attach.number,
            stage: Stage::Starved,
            stalled: false,
            excused: false,
            touched: false,
            credits: Credits::new(cap),
            surplus: Surplus::None,
            flight: Flight::new(now),
            bulk_flow: None,
            receipts: None,
            held: false,
            session: None,
            confirm: None,
            keepalive_due: false,
            local_ring: None,
            remote_ring: None,
            counters: attach.counters,
            peer_counters: self.peers[attach.peer].counters.clone(),
        });
        self.conn_index.insert(attach.conn, index);
        self.touched.reserve(self.conns.len());
        let share = &mut self.shares[share];
        share.conns += 1;
        share.port.attach(index, attach.pair, attach.capacity);
        if share.growing == Growth::Refused {
            share.growing = Growth::Idle;
        }
        self.start(index, now);
    }

    /// Posts a starved connection's first receives, or asks for the memory to do so.
    fn start(&mut self, index: usize, now: Instant) {
        let conn = &mut self.conns[index];
        let share = &mut self.shares[conn.share];
        if share.dead || !share.port.has_room_for(MIN_WINDOW as usize) {
            let reason = "the lane's completion queue has no room for another connection";
            return self.fail(index, Failure::Resources(reason.into()), now);
        }
        if !share.can_start_connection() {
            let share = conn.share;
            return self.ask_for_memory(share);
        }
        let port = &mut share.port;
        let note = port.pool.take_head().expect("the pool has enough");
        port.set_control_buffer(index, note);
        for _ in 0..MIN_WINDOW {
            let chain = port.pool.take().expect("the pool has enough");
            port.stage_receive(index, chain);
        }
        conn.stage = Stage::Ready;
        match port.post_receives(index) {
            Ok(()) => self.events.send(Event::Attached { conn: conn.key }),
            Err(error) => self.fail(index, Failure::Call("post a receive", error), now),
        }
    }

    pub(super) fn ask_for_memory(&mut self, share: usize) {
        let share = &mut self.shares[share];
        if let Some(receives) = share.ask_for_memory() {
            self.events.send(Event::PoolLow { lane: self.index, device: share.device, receives });
        }
    }

    fn grow(&mut self, share: usize, chunk: Result<Chunk, String>, now: Instant) {
        let refusal = chunk.map(|chunk| self.shares[share].port.grow(chunk)).err();
        self.shares[share].growing = if refusal.is_some() { Growth::Refused } else { Growth::Idle };
        for index in self.conns_on(share) {
            match (&refusal, self.conns[index].stage) {
                (None, Stage::Starved) => self.start(index, now),
                (None, Stage::Up) => self.conns[index].touch(index, &mut self.touched),
                (Some(why), Stage::Starved) => {
                    self.fail(index, Failure::Resources(why.clone()), now)
                }
                _ => {}
            }
        }
    }

    fn conns_on(&self, share: usize) -> Vec<usize> {
        self.conns.iter().filter(|(_, conn)| conn.share == share).map(|(index, _)| index).collect()
    }

    fn activate(
        &mut self,
        index: usize,
        peer: Identity,
        terms: Terms,
        confirm: Option<Confirm>,
        now: Instant,
    ) {
        let timers = Timers::new(self.patience(), terms.keepalive, now);
        let conn = &mut self.conns[index];
        if conn.stage == Stage::Closed {
            return;
        }
        conn.credits.open(terms.credits);
        conn.receipts = terms.receipts.then(Receipts::default);
        conn.session =
            Some(Session { terms, link_local: link_local(peer.address()).into(), timers });
        conn.confirm = confirm;
        conn.touch(index, &mut self.touched);
        if confirm.is_some() {
            conn.stage = Stage::Confirming;
            self.next_tick = self.next_tick.min(now + NUDGE);
        } else {
            // Any message tells the connecting side that its proof was taken.
            conn.keepalive_due = true;
            self.bring_up(index, now);
        }
    }

    /// Lets a proved connection carry packets.
    pub(super) fn bring_up(&mut self, index: usize, now: Instant) {
        let conn = &mut self.conns[index];
        conn.stage = Stage::Up;
        let session = conn.session.as_ref().expect("a proved connection has a session");
        let owner = conn.peer;
        self.neighbours.insert(session.link_local, owner);
        let peer = &mut self.peers[owner];
        (peer.mtu, peer.offloads) = (session.terms.mtu, session.terms.offloads);
        peer.conns.push(index);
        self.tx.open(index, peer.counters.clone());
        self.choose_active(owner, now);
        self.release_waiting(owner, now);
        self.next_tick = now;
    }

    /// Gives a connection up, and tells the control thread why.
    pub(super) fn fail(&mut self, index: usize, failure: Failure, now: Instant) {
        if self.conns[index].stage != Stage::Closed {
            self.close(index, now);
            self.events.send(Event::Failed { conn: self.conns[index].key, failure });
        }
    }

    /// Gives up every connection of a completion queue that can no longer be polled or armed.
    pub(super) fn fail_share(&mut self, share: usize, error: &std::io::Error, now: Instant) {
        self.shares[share].dead = true;
        self.events.send(Event::PortFailed { lane: self.index, device: self.shares[share].device });
        for index in self.conns_on(share) {
            self.fail(
                index,
                Failure::Resources(format!("the completion queue failed: {error}")),
                now,
            );
        }
    }

    fn close(&mut self, index: usize, now: Instant) {
        let conn = &mut self.conns[index];
        if std::mem::replace(&mut conn.stage, Stage::Closed) != Stage::Up {
            return;
        }
        let owner = conn.peer;
        let peer = &mut self.peers[owner];
        peer.conns.retain(|&other| other != index);
        if peer.conns.is_empty() {
            peer.grace = now + GRACE;
            if let Some(session) = &conn.session {
                self.neighbours.remove(&session.link_local);
            }
        }
        self.choose_active(owner, now);
        // What no other connection took over was cut to this one's terms, and the next may have others.
        self.tx.close(index);
    }
}
