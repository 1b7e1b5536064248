//! What is on its way, and the seeded choice of what arrives next.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, Weak};
use std::time::Duration;

use nix::time::ClockId;

use super::audit::Audit;
use super::pair::Pair;
use super::{Options, lock};
use rctun::fabric::ConnId;

/// Leave for the oldest item of some queue to move. Any order of moves keeps each queue's order.
pub(super) enum Move {
    /// A connection event reaches this end.
    Signal(ConnId),
    /// A send of this pair reaches its peer.
    Transmit(Weak<Pair>),
    /// The peer's acknowledgement of a send reaches this pair.
    Acknowledge(Weak<Pair>),
}

/// What every object of one network shares. No other lock is taken under its locks.
pub(super) struct Wire {
    pub stepped: bool,
    pub audit: Audit,
    pub copy_time: Option<Mutex<Duration>>,
    moves: Mutex<Vec<Move>>,
    rng: Mutex<fastrand::Rng>,
    serial: AtomicU32,
}

impl Wire {
    pub fn new(options: Options) -> Self {
        Self {
            stepped: options.stepped,
            audit: Audit::new(options.watch),
            copy_time: options.time_copies.then(Mutex::default),
            moves: Mutex::default(),
            rng: Mutex::new(fastrand::Rng::with_seed(options.seed)),
            serial: AtomicU32::new(1),
        }
    }

    /// Runs the `copy` of `len` bytes, and times it if that is wanted. A short one takes less than
    /// reading the clock.
    pub fn time_copy(&self, len: usize, copy: impl FnOnce()) {
        let Some(total) = self.copy_time.as_ref().filter(|_| len > 4096) else { return copy() };
        let clock =
            || Duration::from(ClockId::CLOCK_THREAD_CPUTIME_ID.now().expect("Linux has it"));
        let start = clock();
        copy();
        let taken = clock() - start;
        *lock(total) += taken;
    }

    /// A number that nothing else in the network has.
    pub fn serial(&self) -> u32 {
        self.serial.fetch_add(1, Ordering::Relaxed)
    }

    pub fn random_below(&self, bound: usize) -> usize {
        lock(&self.rng).usize(..bound)
    }

    pub fn schedule(&self, next: Move) {
        lock(&self.moves).push(next);
    }

    pub fn pick(&self) -> Option<Move> {
        let mut moves = lock(&self.moves);
        let index = (!moves.is_empty()).then(|| self.random_below(moves.len()))?;
        Some(moves.swap_remove(index))
    }
}
