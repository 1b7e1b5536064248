//! From a completion to the next receive: trim, recycle, deliver, repost.

use std::time::Instant;

use super::deliver::Delivery;
use crate::buffer::{Chain, Layout};
use crate::fabric::Done;
use crate::host::Tun;
use crate::lane::Lane;
use crate::lane::conn::{ConnIndex, Use};
use crate::lane::deadlines::Timer;
use crate::lane::device::Shortage;
use crate::lane::message::{Event, Failure};
use crate::link::Violation;
use crate::link::wire::{MAX_MESSAGE, MAX_SEALED};
use crate::routing::SourcePolicy;

impl<T: Tun> Lane<T> {
    /// Handles one batch from each completion queue. Returns whether there was any completion.
    pub(in crate::lane) fn poll_devices(&mut self, now: Instant) -> bool {
        let mut any = false;
        for at in 0..self.devices.capacity() {
            let Some(device) = self.devices.get_mut(at).filter(|it| !it.dead) else { continue };
            match device.queues.poll() {
                Ok(count) => {
                    device.track_load(count, now);
                    any |= count > 0;
                }
                Err(error) => self.fail_device(at, &error, now),
            }
            while let Some((pair, done)) = self.devices[at].queues.next(self.tx.pool_mut()) {
                let index = self.devices[at].conns[pair];
                let confirmed = match done {
                    Done::Received { chain, byte_len, immediate } => {
                        self.receive(index, chain, byte_len, immediate, now)
                    }
                    Done::Sent => {
                        self.counters.send_completions.add(1);
                        Ok(0)
                    }
                    Done::Failed(cause) => Err(Failure::Completion(cause)),
                };
                match confirmed {
                    Ok(count) => {
                        self.connections.confirm_checkpoints(index, count, &mut self.tx, now)
                    }
                    Err(failure) => self.connections.fail(index, failure, &mut self.tx, now),
                }
                self.connections.service(index);
                self.tx.wake(index);
            }
        }
        any
    }

    /// Handles a filled receive. Returns how many of our checkpoints the message confirms.
    fn receive(
        &mut self,
        index: ConnIndex,
        mut filled: Chain,
        byte_len: usize,
        immediate: Option<u32>,
        now: Instant,
    ) -> Result<usize, Failure> {
        let conn = &mut self.connections.conns[index];
        let device = &mut self.devices[conn.device];
        let pool = &mut device.queues.pool;
        // A WRITE leaves the receive that it completes empty.
        let byte_len = if immediate.is_some() { 0 } else { byte_len };
        let longest = if conn.seal.is_some() { MAX_SEALED } else { MAX_MESSAGE };
        if conn.usage == Use::Closed || byte_len > longest {
            pool.release(filled);
            return Err(Violation::Oversized.into());
        }

        let keep = conn.credits.keeps_receive();
        let (mut replacement, mut pool_is_empty) = (None, false);
        if byte_len <= Layout::TINY {
            device.counters.tiny_messages.add(1);
        } else {
            let layout = pool.layout();
            let used = layout.trim(byte_len).used;
            device.counters.fragments_used.add(used);
            replacement = keep.then(|| pool.replace(&mut filled, used)).flatten();
            pool_is_empty = keep && replacement.is_none();
            if replacement.is_some() {
                device.counters.fragments_recycled.add(layout.fragments() - used);
            }
        }

        let mut delivery = Delivery {
            tun: &mut self.tun,
            copies: &mut self.copies,
            sources: SourcePolicy { forwarding: &self.router.forwarding, sender: conn.peer },
            plane: self.plane,
            switch: &mut self.switch,
            now,
            counters: &self.counters,
            pool_is_empty,
        };
        let message = pool.read(&filled, byte_len);
        let outcome = match conn.seal {
            None => delivery.message(conn, message, immediate),
            Some(_) => delivery.encrypted_message(conn, message, &mut self.decrypted),
        };

        // Only now, with the message delivered, does its receive become a credit again.
        let (repost, spent) = match replacement {
            Some(replacement) => (Some(replacement), Some(filled)),
            None if keep => (Some(filled), None),
            None => (None, Some(filled)),
        };
        if let Some(chain) = spent {
            pool.release(chain);
        }
        if let Some(chain) = repost {
            device.queues.stage_receive(conn.pair, chain);
            conn.credits.receive_posted();
        }

        let for_control = outcome?.map(|(kind, body)| Event::Message(conn.key, kind, body));
        if keep && for_control.is_some() {
            conn.credits.withhold();
        }
        let receipts = conn.receipts.take_received();
        if self.connections.heard(index, &mut self.tx, now) {
            self.connections.start(index, &mut self.tx, now);
        }
        if let Some(event) = for_control {
            self.connections.events.send(event);
        }
        Ok(receipts)
    }

    /// Posts the receives of the connections that need service, and widens windows that should grow.
    pub(in crate::lane) fn post_receives(&mut self, now: Instant) {
        let connections = &mut self.connections;
        for place in 0..connections.needs_service.len() {
            let index = connections.needs_service[place];
            let conn = &mut connections.conns[index];
            if matches!(conn.usage, Use::NeedsMemory | Use::Closed) {
                continue;
            }
            let device = &mut self.devices[conn.device];
            let shortage = device.widen(conn).err();
            let wants_share = conn.credits.wants_a_share();
            if wants_share != conn.shares_allowance || shortage == Some(Shortage::Allowance) {
                connections.deadlines.set_soon(Timer::Device(conn.device), now);
            }
            if wants_share && !std::mem::replace(&mut conn.shares_allowance, true) {
                device.sharers.push(index);
            }
            if let Err(error) = device.queues.post_receives(conn.pair) {
                connections.fail(index, Failure::Call("post a receive", error), &mut self.tx, now);
            } else if shortage == Some(Shortage::Memory)
                && let Some(request) = device.ask_for_memory(self.index, false, now)
            {
                connections.events.send(request);
            }
        }
    }
}
