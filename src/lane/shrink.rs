//! Giving back the memory of a receive pool that is larger than its connections need.
//!
//! A pool keeps the chunks in which a stalled peer has receives, and all of them once a queue pair
//! could not be destroyed. A lane keeps its transmit pool for as long as it has a connection or tries
//! one in each period, as it does for a listed peer that refuses.

use std::time::{Duration, Instant};

use super::Lane;
use super::conn::Use;
use super::deadlines::Timer;
use super::device::{LARGEST_CHUNK, LaneDevice};
use super::message::Event;
use super::peak_use::PeakUse;
use crate::host::Tun;

/// The pause between the steps of shrinking.
const STEP: Duration = Duration::from_secs(1);
/// A smaller surplus of receives, about 1 MiB, is kept.
const MIN_SURPLUS: usize = 16;
/// The most receives in a chunk for a pool at rest. It stays below a huge page, so that where
/// memory is not pinned, only the pages that messages touch become resident.
const RESTING_CHUNK: usize = 24;

impl<T: Tun> Lane<T> {
    /// Decides at the end of each period whether a pool shrinks, and takes the next step of that.
    pub(super) fn review_pool(&mut self, at: usize, now: Instant) {
        self.tx.shrink();
        let device = &mut self.devices[at];
        if device.dead || device.queues.has_lost_buffers() {
            return;
        }
        device.note_use();
        if now >= device.peak_use.period_end() {
            let peak_use = std::mem::replace(&mut device.peak_use, PeakUse::new(now));
            device.note_use();
            if peak_use.had_connections() {
                device.start_shrinking(peak_use);
            } else {
                let idle = Event::DeviceIdle { lane: self.index, device: device.key };
                self.connections.events.send(idle);
            }
        }
        let next = if device.is_shrinking() {
            self.shrink(at, now);
            now + STEP
        } else {
            device.peak_use.period_end()
        };
        self.connections.deadlines.set(Timer::Pool(at), next);
    }

    fn shrink(&mut self, at: usize, now: Instant) {
        let (device, connections) = (&mut self.devices[at], &mut self.connections);
        let keep = device.keep.max(device.peak_use.receives());
        if device.peak_use.had_load() && device.queues.pool.staying() < keep {
            device.queues.pool.unmark();
        }
        let chunks = device.queues.remove_leaving(keep);
        if !chunks.is_empty() {
            connections.events.send(Event::PoolShrank(chunks));
        }
        let missing = keep.saturating_sub(device.queues.pool.staying());
        if missing > 0 && device.is_shrinking() {
            let request = device.ask_for(missing.min(RESTING_CHUNK), self.index, now);
            if let Some(request) = request {
                connections.events.send(request);
            }
        }
        for (pair, &index) in &device.conns {
            if connections.conns[index].usage == Use::Packets && device.queues.vacate(pair) {
                // The peer has to answer these with grants, and each of those fills a receive.
                connections.service(index).keepalive_due = true;
            }
        }
    }
}

impl LaneDevice {
    fn is_shrinking(&self) -> bool {
        self.queues.pool.staying() < self.queues.pool.total()
    }

    fn start_shrinking(&mut self, peak_use: PeakUse) {
        self.keep = peak_use.receives();
        if self.queues.pool.staying() >= self.keep + MIN_SURPLUS {
            // The chunks of a small pool may not add up to what it needs, so it moves to new ones.
            let moves = self.keep <= LARGEST_CHUNK;
            self.queues.pool.mark_surplus(if moves { 0 } else { self.keep });
        }
    }
}
