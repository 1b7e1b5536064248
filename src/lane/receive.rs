//! From a completion to the next receive: trim, recycle, deliver, repost.

use std::time::Instant;

use super::Lane;
use super::conn::{Conn, Stage};
use super::deliver::Delivery;
use super::message::{Event, Failure};
use crate::buffer::{Chain, Layout};
use crate::fabric::Done;
use crate::host::Tun;
use crate::link::Violation;
use crate::link::flight::Receipts;
use crate::link::wire::MAX_MESSAGE;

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
            while let Some((index, done)) = self.shares[share].port.next(self.tx.pool_mut()) {
                match done {
                    Done::Received { chain, byte_len, immediate } => {
                        self.receive(index, chain, byte_len, immediate, now);
                        let receipts = self.conns[index].receipts.as_mut();
                        let count = receipts.map_or(0, Receipts::take_received);
                        self.confirm_checkpoints(index, count, now);
                    }
                    Done::Sent { reported } => {
                        self.counters.send_completions.add(1);
                        self.confirm_checkpoints(index, reported, now);
                    }
                    Done::Failed(reason) => self.fail(index, Failure::Completion(reason), now),
                }
                self.conns[index].touch(index, &mut self.touched);
                self.tx.wake(index);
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
            copies: &mut self.copies,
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
            self.choose_active(peer, now);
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
            if wants_more(conn) && !short {
                // Others hold the allowance, and a tick shares it out anew.
                self.next_tick = self.next_tick.min(now + super::tick::SHORTEST);
            }
            if let Err(error) = share.port.post_receives(index) {
                self.fail(index, Failure::Call("post a receive", error), now);
            } else if short {
                self.ask_for_memory(home);
            }
        }
    }
}
