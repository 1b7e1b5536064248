//! From a completion to the TUN: trim, recycle, check, deliver, and post the next receive.

use std::time::Instant;

use zerocopy::little_endian::U32;

use super::Lane;
use super::conn::{Conn, Session, Stage};
use super::counters::{LaneCounters, Load, PeerCounters, Reason};
use super::message::{Event, Failure};
use super::ring::{LocalRing, RemoteRing};
use crate::buffer::{Chain, Cursor, Layout, Spans};
use crate::fabric::Done;
use crate::host::Tun;
use crate::link::Violation;
use crate::link::handshake::Confirm;
use crate::link::wire::{self, Header, Kind, MAX_MESSAGE};
use crate::packet::{HEADERS_LEN, OFFLOAD_LEN, Routes, check_received};

/// A frame up to this long is copied whole with its headers, and goes to the TUN in one piece.
const COPY_LIMIT: usize = 192;

impl<T: Tun> Lane<T> {
    /// Handles one batch from each completion queue. Returns whether there was any completion.
    pub(super) fn complete(&mut self, now: Instant) -> bool {
        let mut any = false;
        for share in 0..self.shares.capacity() {
            let Some(this) = self.shares.get_mut(share).filter(|share| !share.dead) else {
                continue;
            };
            match this.port.poll() {
                Ok(count) => {
                    this.track_load(count, now);
                    any |= count > 0;
                }
                Err(error) => self.fail_share(share, &error, now),
            }
            while let Some((index, done)) = self.shares[share].port.next(&mut self.tx) {
                match done {
                    Done::Received { chain, byte_len, immediate } => {
                        self.receive(index, chain, byte_len, immediate, now);
                    }
                    Done::Sent => self.counters.send_completions.add(1),
                    Done::Failed(reason) => self.fail(index, Failure::Completion(reason), now),
                }
                let conn = &mut self.conns[index];
                conn.touch(index, &mut self.touched);
                if conn.stage == Stage::Up {
                    self.peers.wake(conn.peer);
                }
            }
        }
        any
    }

    fn receive(
        &mut self,
        index: usize,
        mut filled: Chain,
        byte_len: usize,
        immediate: Option<u32>,
        now: Instant,
    ) {
        let conn = &mut self.conns[index];
        let share = &mut self.shares[conn.share];
        // A WRITE leaves the receive that it completes empty.
        let byte_len = if immediate.is_some() { 0 } else { byte_len };
        if conn.stage == Stage::Closed || byte_len > MAX_MESSAGE {
            share.port.pool.release(filled);
            return self.fail(index, Violation::Oversized.into(), now);
        }

        let keep = conn.credits.keeps_receive();
        let (mut replacement, mut starved) = (None, false);
        if byte_len <= Layout::TINY {
            share.counters.tiny_messages.add(1);
        } else {
            let layout = share.port.pool.layout();
            let used = layout.trim(byte_len).used;
            share.counters.fragments_used.add(used);
            if keep {
                replacement = share.port.pool.replace(&mut filled, used);
                starved = replacement.is_none();
                share.counters.fragments_recycled.add(if starved {
                    0
                } else {
                    layout.fragments() - used
                });
            }
        }

        let mut delivery = Delivery {
            tun: &mut self.tun,
            routes: &self.routes,
            counters: &self.counters,
            starved,
        };
        let outcome = delivery.message(conn, share.port.pool.read(&filled, byte_len), immediate);

        // Only now, with the message delivered, does its receive become a credit again.
        let (repost, spent) = match replacement {
            Some(replacement) => (Some(replacement), Some(filled)),
            None if keep => (Some(filled), None),
            None => (None, Some(filled)),
        };
        spent.into_iter().for_each(|chain| share.port.pool.release(chain));
        if let Some(chain) = repost {
            share.port.stage_receive(index, chain);
            conn.credits.receive_posted();
        }

        match outcome {
            Ok(None) => self.heard(index, now),
            Ok(Some(confirm)) => {
                conn.stage = Stage::Proving;
                self.events.send(Event::Confirmed { conn: conn.key, confirm });
            }
            Err(violation) => self.fail(index, violation.into(), now),
        }
    }

    fn heard(&mut self, index: usize, now: Instant) {
        let conn = &mut self.conns[index];
        if let Some(session) = &mut conn.session {
            session.timers.message_received(now);
        }
        if conn.stage == Stage::Confirming {
            self.events.send(Event::Up { conn: conn.key });
            self.bring_up(index, now);
        } else if std::mem::take(&mut conn.stalled) {
            self.events.send(Event::Resumed { conn: conn.key });
            let peer = conn.peer;
            self.choose_active(peer);
            self.next_tick = now;
        }
    }

    /// Widens the windows that should grow, and posts each touched connection's receives.
    pub(super) fn restock(&mut self, now: Instant) {
        for at in 0..self.touched.len() {
            let index = self.touched[at];
            let conn = &mut self.conns[index];
            if matches!(conn.stage, Stage::Starved | Stage::Closed) {
                continue;
            }
            let home = conn.share;
            let share = &mut self.shares[home];
            let wants_more = |conn: &Conn| conn.stage == Stage::Up && conn.credits.shortfall() > 0;
            while wants_more(conn) && share.may_widen() && share.can_widen() {
                let chain = share.port.pool.take().expect("the pool has enough");
                share.port.stage_receive(index, chain);
                conn.credits.receive_posted();
            }
            let short = wants_more(conn) && share.may_widen();
            if let Err(error) = share.port.post_receives(index) {
                self.fail(index, Failure::Call("post a receive", error), now);
            } else if short {
                self.ask_for_memory(home);
            }
        }
    }
}

/// What it takes to act on a message, all of whose bytes are the peer's to choose.
struct Delivery<'a, T> {
    tun: &'a mut T,
    routes: &'a Routes,
    counters: &'a LaneCounters,
    /// The receive could not be replaced: the packets are dropped, and the grant still counts.
    starved: bool,
}

impl<T: Tun> Delivery<'_, T> {
    /// Acts on a message, unless it is a confirmation, which is the control thread's to judge.
    fn message(
        &mut self,
        conn: &mut Conn,
        sent: Cursor,
        immediate: Option<u32>,
    ) -> Result<Option<Confirm>, Violation> {
        conn.credits.receive_filled()?;
        let mut message = sent;
        let session = match &conn.session {
            Some(session) if conn.confirm.is_none() => session,
            _ => {
                let kind = wire::read::<Header>(&mut message)?.kind()?;
                let in_turn = conn.stage == Stage::Ready && kind == Kind::Confirm;
                return if in_turn {
                    wire::read(&mut message).map(Some)
                } else {
                    Err(Violation::OutOfTurn)
                };
            }
        };
        let from = Sender { peer: conn.peer, session, counters: &conn.peer_counters };

        if let Some(len) = immediate {
            let mut written = LocalRing::take(&mut conn.local_ring, len)?;
            let header: Header = wire::read(&mut written)?;
            if header.kind()? != Kind::Data {
                return Err(Violation::OutOfTurn);
            }
            conn.credits.header_received(&header)?;
            return self.frames(&from, written, true).map(|()| None);
        }

        let header: Header = wire::read(&mut message)?;
        conn.credits.header_received(&header)?;
        match header.kind()? {
            Kind::Data => self.frames(&from, message, false)?,
            Kind::Credit => {}
            Kind::Placed => {
                let len: U32 = wire::read(&mut message)?;
                let mut written = LocalRing::take(&mut conn.local_ring, len.get())?;
                wire::read::<Header>(&mut written)?;
                self.frames(&from, written, true)?;
            }
            Kind::Ring if session.terms.write && conn.remote_ring.is_none() => {
                let offer = wire::read(&mut message)?;
                conn.remote_ring = Some(RemoteRing::new(offer, session.terms.write_immediate)?);
                conn.counters.writing.set(1);
            }
            Kind::Ring | Kind::Confirm => return Err(Violation::OutOfTurn),
        }
        Ok(None)
    }

    fn frames(
        &mut self,
        from: &Sender,
        mut message: Cursor,
        written: bool,
    ) -> Result<(), Violation> {
        let mut load = Load::default();
        let outcome = loop {
            let len = match wire::frame_len(&mut message) {
                Ok(len) => len,
                Err(violation) => break Err(violation),
            };
            match self.frame(from, &mut message, len) {
                Ok(()) => {
                    (load.packets, load.bytes) = (load.packets + 1, load.bytes + len - OFFLOAD_LEN)
                }
                Err(reason) => self.counters.dropped(Some(from.counters), reason, 1),
            }
            if message.remaining() == 0 {
                break Ok(());
            }
        };
        self.counters.received(from.counters, load, written);
        outcome
    }

    /// Takes a frame of `len` bytes, which `message` holds, and writes it to the TUN. The kernel
    /// gets the very copy of the headers that was checked, whatever the peer writes meanwhile.
    fn frame(&mut self, from: &Sender, message: &mut Cursor, len: usize) -> Result<(), Reason> {
        let mut copy = [0; COPY_LIMIT];
        let copy = &mut copy[..if len <= COPY_LIMIT { len } else { HEADERS_LEN }];
        let mut whole = message.read(copy);
        let mut spans = Spans::new();
        spans.push((&*copy).into());
        whole &= message.advance(len - copy.len(), |span| spans.push(span));
        debug_assert!(whole);

        if self.starved {
            return Err(Reason::NoBuffer);
        }
        let headers = &copy[..len.min(HEADERS_LEN)];
        let source = check_received(headers, len, from.session.terms.offloads)
            .map_err(|_| Reason::Malformed)?;
        if self.routes.peer(source) != Some(from.peer) && source != from.session.link_local {
            return Err(Reason::ForeignSource);
        }
        self.tun.write(&spans).map_err(|_| Reason::TunRefused)
    }
}

struct Sender<'a> {
    peer: usize,
    session: &'a Session,
    counters: &'a PeerCounters,
}
