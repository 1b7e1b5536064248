//! How long to keep looking for work before going to sleep.
//!
//! Spinning saves a wake-up when the next packet is near. It is a loss when packets are far apart,
//! and a greater one when the program that would send one needs this very CPU. Both show as spins
//! that find nothing, so each such spin makes the next ones rarer.

use std::time::Duration;

use crate::config::BusyPoll;

/// About what sleeping and being woken costs.
const SPIN: Duration = Duration::from_micros(50);
/// The most idle periods to sleep through before spinning is tried again.
const MAX_SKIPS: u32 = 256;

#[derive(Debug)]
pub(super) struct Spin {
    mode: BusyPoll,
    /// Idle periods still to sleep through.
    skips: u32,
    /// What the next spin that finds nothing adds to `skips`.
    penalty: u32,
}

impl Spin {
    pub fn new(mode: BusyPoll) -> Self {
        Self { mode, skips: 0, penalty: 0 }
    }

    /// The time to spin, at the start of an idle period.
    pub fn allowance(&mut self) -> Duration {
        match self.mode {
            BusyPoll::Always => SPIN,
            BusyPoll::Adaptive if self.skips == 0 => SPIN,
            BusyPoll::Adaptive => {
                self.skips -= 1;
                Duration::ZERO
            }
            BusyPoll::Never => Duration::ZERO,
        }
    }

    pub fn ever_sleeps(&self) -> bool {
        self.mode != BusyPoll::Always
    }

    pub fn found_work(&mut self) {
        self.penalty /= 2;
    }

    pub fn found_nothing(&mut self) {
        self.skips = self.penalty;
        self.penalty = (self.penalty * 4 + 1).min(MAX_SKIPS);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of 10,000 idle spells are spun through, when spinning always or never pays.
    fn spins(spin: &mut Spin, pays: bool) -> usize {
        let spell = |_: &usize| {
            let spun = !spin.allowance().is_zero();
            match (spun, pays) {
                (true, true) => spin.found_work(),
                (true, false) => spin.found_nothing(),
                (false, _) => {}
            }
            spun
        };
        (0..10_000).filter(spell).count()
    }

    #[test]
    fn adaptive_spinning_stops_when_it_does_not_pay_and_returns_when_it_does() {
        let mut spin = Spin::new(BusyPoll::Adaptive);
        assert!(spins(&mut spin, false) < 50);
        assert!(spins(&mut spin, true) >= 10_000 - MAX_SKIPS as usize);
    }

    #[test]
    fn the_fixed_modes_do_not_learn() {
        assert_eq!(spins(&mut Spin::new(BusyPoll::Always), false), 10_000);
        assert_eq!(spins(&mut Spin::new(BusyPoll::Never), true), 0);
    }
}
