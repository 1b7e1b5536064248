//! What is on its way, and the seeded choice of what arrives next.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, Weak};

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
    moves: Mutex<Vec<Move>>,
    rng: Mutex<fastrand::Rng>,
    serial: AtomicU32,
}

impl Wire {
    pub fn new(options: Options) -> Self {
        Self {
            stepped: options.stepped,
            audit: Audit::new(options.watch),
            moves: Mutex::default(),
            rng: Mutex::new(fastrand::Rng::with_seed(options.seed)),
            serial: AtomicU32::new(1),
        }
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
