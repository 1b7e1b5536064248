//! Reading the TUN. The lane keeps it empty, since a backlog in the kernel is first in, first out,
//! for all peers and flows together. It only pauses for a [crowd](super::crowd).

use std::io;
use std::time::{Duration, Instant};

use arrayvec::ArrayVec;

use super::queues::SMALL_FRAME;
use super::route::frame_space;
use crate::buffer::{TxBuffer, TxPool};
use crate::host::{BATCH, Tun};
use crate::lane::Lane;

/// Packets read in one turn.
const READ_BUDGET: usize = 128;
/// Just less than a full offloaded frame.
const STRIDE: usize = 63 << 10;
/// The most full frames read in one turn, unless the kernel has a backlog.
const MAX_STRIDES: usize = 16;
/// A TUN that has not been empty for this long has a backlog.
const BACKLOG_AFTER: Duration = Duration::from_millis(5);

pub struct Reader {
    /// What the next packet is read into. It is absent only while it is in use.
    pub(super) buffer: Option<TxBuffer>,
    /// Whether the last turn read anything.
    flowing: bool,
    /// How many small packets in a row it had read, if the last turn was cut short.
    small_run: usize,
    /// Since when every turn has been cut short.
    behind_since: Option<Instant>,
}

impl Reader {
    pub fn new(pool: &mut TxPool) -> Self {
        Self { buffer: pool.take(), flowing: false, small_run: 0, behind_since: None }
    }
}

impl<T: Tun> Lane<T> {
    pub(in crate::lane) fn wants_tun(&self, now: Instant) -> bool {
        self.counters.tun_failed.get() == 0 && self.tx.pause_until(now).is_none()
    }

    /// The bytes to read in one turn. An idle device gets each large frame at once, and the same
    /// few buffers go round and stay in the cache. One with a backlog loses nothing by waiting for a
    /// longer chain, which saves doorbells and completions.
    ///
    /// A lane that is slower than its device reads more than it can send, so that the kernel's
    /// backlog moves to where it can be passed and marked.
    fn read_allowance(&self, behind_since: Option<Instant>, now: Instant) -> usize {
        let has_backlog = behind_since.is_some_and(|since| now - since >= BACKLOG_AFTER);
        if has_backlog && !self.tx.is_crowded(now) {
            return STRIDE * 4 * MAX_STRIDES;
        }
        STRIDE * (1 + self.tx.pool().posted()).min(MAX_STRIDES)
    }

    /// Reads what the TUN has, up to a bound, and sends it. Returns whether it had anything.
    pub(in crate::lane) fn read_tun(&mut self, now: Instant) -> bool {
        let mut buffer = self.reader.buffer.take().expect("put back after each use");
        let (mut packets, mut bytes) = (0, 0);
        // Each empty read in a batch costs what a full one saves, so batches wait for a long run
        // of small packets, which may have begun in a turn that was cut short.
        let mut small = std::mem::take(&mut self.reader.small_run);
        let behind_since = self.reader.behind_since.take();
        let allowance = self.read_allowance(behind_since, now);
        while self.wants_tun(now) {
            // With no buffer free, poll for completions before any packet is dropped.
            let is_dry = packets > 0 && self.tx.pool().available() == 0;
            if packets >= READ_BUDGET || bytes >= allowance || is_dry {
                (self.cut_short, self.reader.small_run) = (true, small);
                self.reader.behind_since = behind_since.or(Some(now));
                break;
            }
            if small >= BATCH && self.tx.can_lend(BATCH) {
                let (read, all_small) = self.read_batch(now);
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
            // After an idle turn the packet is probably alone, so send it before reading again.
            if packets == 1 && !self.reader.flowing {
                self.send_ready(now);
            }
        }
        self.reader.buffer = Some(buffer);
        self.send_ready(now);
        self.reader.flowing = packets > 0;
        self.reader.flowing
    }

    /// Reads and routes a batch. Returns how many packets it had, and whether all were small.
    fn read_batch(&mut self, now: Instant) -> (usize, bool) {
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
