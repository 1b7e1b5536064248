//! A lane's use of one device: its receive pool and how connections share that, and whether its
//! interrupts are moderated.

use std::sync::Arc;
use std::time::{Duration, Instant};

use slab::Slab;
use slotmap::SlotMap;

use super::conn::{Conn, ConnIndex, Use};
use super::counters::DeviceCounters;
use super::message::{DeviceKey, Event, Failure, NewDevice};
use super::peak_use::PeakUse;
use crate::fabric::{Chunk, DeviceQueues};
use crate::link::wire::MIN_WINDOW;

/// The receives' worth of memory that a connection starts with: its window, and one more whose head
/// it sends control messages from.
pub(super) const PER_CONNECTION: usize = MIN_WINDOW as usize + 1;
/// Kept back to replace a filled receive. Delivery is synchronous, so one is enough.
pub(super) const SPARE: usize = 1;
/// The fewest and the most receives that the pool grows by. The most fill two 2 MiB pages.
const SMALLEST_CHUNK: usize = PER_CONNECTION + SPARE;
pub(super) const LARGEST_CHUNK: usize = 60;
/// How long to wait before asking again for memory that was refused.
const GROWTH_RETRY: Duration = Duration::from_secs(1);

/// Changing the moderation is a firmware command, so the load is judged at this interval.
const MODERATION_INTERVAL: Duration = Duration::from_millis(100);
/// Completions per interval above which moderation starts, and below which it ends.
const HEAVY: usize = 10_000;
const LIGHT: usize = 2_000;
/// Under load, one interrupt for this many completions or microseconds.
const MODERATION: (u16, u16) = (16, 8);

/// The most receives that a pool grows to, for `conns` busy connections and `idle` others, with the
/// settings of these names.
pub fn max_receives(conns: usize, idle: usize, receive_buffers: usize, window: usize) -> usize {
    let for_windows = (receive_buffers + SMALLEST_CHUNK)
        .min(conns * (window - MIN_WINDOW as usize) + LARGEST_CHUNK);
    (conns + idle) * PER_CONNECTION + SPARE + for_windows
}

pub(super) struct LaneDevice {
    pub key: DeviceKey,
    pub queues: Box<DeviceQueues>,
    pub counters: Arc<DeviceCounters>,
    /// The device's connections until they are reclaimed, by the index of their pair in `queues`.
    pub conns: Slab<ConnIndex>,
    /// The connections that want more than their first receives, and so share the allowance.
    pub sharers: Vec<ConnIndex>,
    /// When the pool may next ask for memory. None while a request is unanswered.
    may_grow_from: Option<Instant>,
    /// The greatest use of the pool in the present period.
    pub peak_use: PeakUse,
    /// The receives that the last period called for.
    pub keep: usize,
    /// Whether the completion queue has failed.
    pub dead: bool,
    /// Whether a notification has been asked for and not yet taken.
    pub armed: bool,
    /// The setting that bounds [`Self::allowance`].
    receive_buffers: usize,
    /// The completions since `counted_from`.
    completions: usize,
    counted_from: Instant,
    moderated: bool,
}

/// What keeps a connection from having the receives that it should.
#[derive(PartialEq, Eq)]
pub(super) enum Shortage {
    Memory,
    /// Other connections hold the allowance.
    Allowance,
}

impl LaneDevice {
    pub fn new(new: NewDevice, receive_buffers: usize, now: Instant) -> Self {
        Self {
            key: new.key,
            queues: new.queues,
            counters: new.counters,
            conns: Slab::new(),
            sharers: Vec::new(),
            may_grow_from: Some(now),
            peak_use: PeakUse::new(now),
            keep: 0,
            dead: false,
            armed: false,
            receive_buffers,
            completions: 0,
            counted_from: now,
            moderated: false,
        }
    }

    /// The receives that windows may hold together beyond their first ones. They take at most half
    /// of what those leave of the completion queue; the rest is for sends and new connections.
    fn allowance(&self) -> usize {
        let unused = self.queues.entries().saturating_sub(self.conns.len() * MIN_WINDOW as usize);
        self.receive_buffers.min(unused / 2)
    }

    fn budget(&self) -> usize {
        self.conns.len() * PER_CONNECTION + self.allowance()
    }

    pub fn note_use(&mut self) {
        let pool = &self.queues.pool;
        self.peak_use.note(self.conns.len(), pool.total() - pool.available());
    }

    /// Posts a new connection's receives. Returns false if the pool has to grow first.
    pub fn post_first_receives(&mut self, conn: &mut Conn) -> Result<bool, Failure> {
        let queues = &mut self.queues;
        if self.dead || !queues.has_room_for(MIN_WINDOW as usize) {
            let reason = "the lane's completion queue has no room for another connection";
            return Err(Failure::Resources(reason.into()));
        }
        if queues.pool.available() < PER_CONNECTION + SPARE {
            return Ok(false);
        }
        let head = queues.pool.take_head().expect("the pool has enough");
        queues.set_control_buffer(conn.pair, head);
        for _ in 0..MIN_WINDOW {
            let chain = queues.pool.take().expect("the pool has enough");
            queues.stage_receive(conn.pair, chain);
        }
        conn.usage = Use::ControlOnly;
        queues.post_receives(conn.pair).map_err(|error| Failure::Call("post a receive", error))?;
        Ok(true)
    }

    /// Stages receives until a connection's window has reached its target.
    pub fn widen(&mut self, conn: &mut Conn) -> Result<(), Shortage> {
        while conn.usage == Use::Packets && conn.credits.shortfall() > 0 {
            let pool = &self.queues.pool;
            if pool.total() - pool.available() >= self.budget() || !self.queues.has_room_for(1) {
                return Err(Shortage::Allowance);
            }
            if pool.available() <= SPARE {
                return Err(Shortage::Memory);
            }
            let chain = self.queues.pool.take().expect("the pool has enough");
            self.queues.stage_receive(conn.pair, chain);
            conn.credits.receive_posted();
            self.note_use();
        }
        Ok(())
    }

    /// Gives each sharer an equal part of the allowance, and forgets those that want none.
    pub fn divide_allowance(&mut self, conns: &mut SlotMap<ConnIndex, Conn>) {
        self.sharers.retain(|&index| {
            let Some(conn) = conns.get_mut(index) else { return false };
            conn.shares_allowance = conn.usage == Use::Packets && conn.credits.wants_a_share();
            conn.credits.set_fair_share(usize::MAX);
            conn.shares_allowance
        });
        let part = self.allowance().div_ceil(self.sharers.len().max(1));
        for &index in &self.sharers {
            conns[index].credits.set_fair_share(part);
        }
    }

    /// The request to send for more memory, unless one is unanswered or was just refused. A new
    /// connection does not wait for a refusal to pass.
    pub fn ask_for_memory(&mut self, lane: usize, is_new: bool, now: Instant) -> Option<Event> {
        self.may_grow_from.take_if(|from| is_new || now >= *from)?;
        let total = self.queues.pool.total();
        let missing = (self.budget() + SPARE).saturating_sub(total);
        // For new connections the pool only doubles. They may stay idle, and should not wait for
        // huge pages to be cleared.
        let only_starting = total < self.conns.len() * PER_CONNECTION + SPARE;
        let wanted = if only_starting { missing.min(total) } else { missing };
        let receives = wanted.clamp(SMALLEST_CHUNK, LARGEST_CHUNK);
        Some(Event::PoolLow { lane, device: self.key, receives })
    }

    /// The request for a chunk of a given size, unless one is unanswered or was just refused.
    pub fn ask_for(&mut self, receives: usize, lane: usize, now: Instant) -> Option<Event> {
        self.may_grow_from.take_if(|from| now >= *from)?;
        Some(Event::PoolLow { lane, device: self.key, receives: receives.max(SMALLEST_CHUNK) })
    }

    /// Takes the answer to a request for memory.
    pub fn grow(&mut self, chunk: Result<Chunk, String>, now: Instant) -> Result<(), String> {
        self.may_grow_from = Some(if chunk.is_ok() { now } else { now + GROWTH_RETRY });
        chunk.map(|chunk| self.queues.grow(chunk))
    }

    /// Counts completions, and turns moderation on or off as the load demands.
    pub fn track_load(&mut self, completions: usize, now: Instant) {
        self.completions += completions;
        let elapsed = now - self.counted_from;
        if elapsed < MODERATION_INTERVAL {
            return;
        }
        let threshold = if self.moderated { LIGHT } else { HEAVY };
        let heavy = self.completions as u128 * MODERATION_INTERVAL.as_millis()
            >= threshold as u128 * elapsed.as_millis();
        if heavy != self.moderated {
            let (count, micros) = if heavy { MODERATION } else { (0, 0) };
            self.moderated = self.queues.moderate(count, micros) && heavy;
        }
        (self.completions, self.counted_from) = (0, now);
    }

    pub fn publish(&self) {
        self.counters.receive_buffers.set(self.queues.pool.total());
        self.counters.receive_buffers_free.set(self.queues.pool.available());
    }
}
