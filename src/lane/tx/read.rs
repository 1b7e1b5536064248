//! Reading the TUN. The lane never stops doing so for lack of room: a backlog in the kernel would be
//! first in, first out, for all peers and flows together. It only pauses for a lone, fast flow.

use std::io;
use std::time::{Duration, Instant};

use arrayvec::ArrayVec;

use super::queues::SMALL_FRAME;
use super::route::frame_space;
use crate::buffer::TxBuffer;
use crate::host::{BATCH, Tun};
use crate::lane::Lane;

/// Packets read in one turn.
const READ_BUDGET: usize = 128;
/// Just less than a full offloaded frame.
const STRIDE: usize = 63 << 10;
/// The most full frames read in one turn.
const MOST_STRIDES: usize = 16;
/// The frames of a lone flow that are read ahead of its connection.
const READ_AHEAD: usize = 2;
/// A pause ends if that connection confirms nothing for this long.
const LONGEST_PAUSE: Duration = Duration::from_millis(1);

impl<T: Tun> Lane<T> {
    pub(in crate::lane) fn wants_tun(&self, now: Instant) -> bool {
        self.counters.tun_failed.get() == 0 && self.pause_until(now).is_none()
    }

    /// While a lone flow's frames are left in the kernel: when to read on in any case. Its path is
    /// fast, so the first packet of another flow waits a few milliseconds, and then ends the pauses.
    pub(in crate::lane) fn pause_until(&self, now: Instant) -> Option<Instant> {
        let conn = self.lone_flow.conn(now)?;
        let flight = &self.conns.get(conn)?.flight;
        let pauses = self.tx.backlog(conn).buffers >= READ_AHEAD && flight.is_fast();
        Some(flight.last_confirmed() + LONGEST_PAUSE).filter(|&end| pauses && now < end)
    }

    /// The bytes to read in one turn. An idle device gets each large frame at once, and the same
    /// few buffers go round and stay in the cache. One with a backlog loses nothing by waiting for a
    /// longer chain, which saves doorbells and completions.
    fn read_allowance(&self) -> usize {
        STRIDE * (1 + self.tx.pool().posted()).min(MOST_STRIDES)
    }

    /// Reads what the TUN has, up to a bound, and sends it. Returns whether it had anything.
    pub(in crate::lane) fn transmit(&mut self, now: Instant) -> bool {
        let mut buffer = self.read_buffer.take().expect("put back after each use");
        let (mut packets, mut bytes) = (0, 0);
        // Each empty read in a batch costs what a full one saves, so batches wait for a long run
        // of small packets, which may have begun in a turn that was cut short.
        let mut small = std::mem::take(&mut self.small_run);
        let allowance = self.read_allowance();
        while self.wants_tun(now) {
            // With no buffer free, completions get their chance to bring some before the next drop.
            let is_dry = packets > 0 && self.tx.pool().available() == 0;
            if packets >= READ_BUDGET || bytes >= allowance || is_dry {
                (self.cut_short, self.small_run) = (true, small);
                break;
            }
            if small >= BATCH && self.tx.can_lend(BATCH) {
                let (read, all_small) = self.transmit_batch(now);
                packets += read;
                small *= usize::from(all_small);
                if read < BATCH {
                    break;
                }
                continue;
            }
            let Some(len) = self.read(&mut buffer) else { break };
            small = if len <= SMALL_FRAME { small + 1 } else { 0 };
            self.route(&mut buffer, len, now);
            packets += 1;
            bytes += len;
            // After a quiet spell the packet is probably alone: it goes before we look for more.
            if packets == 1 && !self.flowing {
                self.send_ready(now);
            }
        }
        self.read_buffer = Some(buffer);
        self.send_ready(now);
        self.flowing = packets > 0;
        self.flowing
    }

    /// Reads and routes a batch. Returns how many packets it had, and whether all were small.
    fn transmit_batch(&mut self, now: Instant) -> (usize, bool) {
        let mut buffers: ArrayVec<_, BATCH> =
            std::iter::from_fn(|| self.tx.pool_mut().take()).take(BATCH).collect();
        let mut spaces: ArrayVec<_, BATCH> = buffers.iter_mut().map(frame_space).collect();
        let lens = &mut [0; BATCH][..spaces.len()];
        self.tun.read_many(&mut spaces, lens);
        drop(spaces);
        for (buffer, &len) in buffers.iter_mut().zip(&*lens).filter(|(_, len)| **len > 0) {
            self.route(buffer, len, now);
        }
        buffers.into_iter().rev().for_each(|buffer| self.tx.pool_mut().release(buffer));
        (lens.iter().filter(|&&len| len > 0).count(), lens.iter().all(|&len| len <= SMALL_FRAME))
    }

    fn read(&mut self, buffer: &mut TxBuffer) -> Option<usize> {
        match self.tun.read(frame_space(buffer)) {
            Ok(len) => Some(len),
            Err(error) => {
                if !matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) {
                    self.counters.tun_failed.set(1);
                }
                None
            }
        }
    }
}
