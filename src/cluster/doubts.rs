//! Members that may or may not be alive, and are being asked directly.
//!
//! A doubt starts when a probe fails, when another node's roster disagrees with ours, or when a
//! death is told that no suspicion came before. Taking that node's word would let one that was cut
//! off declare the whole cluster dead on its return.

use std::time::Instant;

use rustc_hash::FxHashMap;

use super::limits::{ASK, ASKS};
use super::swim::Suspicion;
use crate::schedule::Schedule;

struct Doubt {
    asks_left: u8,
    suspicion: Option<Suspicion>,
}

pub enum Step {
    Ask,
    /// The member never answered. The suspicion is there if a probe of our own had failed.
    GiveUp(Option<Suspicion>),
}

#[derive(Default)]
pub struct Doubts {
    open: FxHashMap<u64, Doubt>,
    schedule: Schedule<u64>,
}

impl Doubts {
    /// A doubt that is open already keeps its times.
    pub fn start(&mut self, run: u64, when: Instant, suspicion: Option<Suspicion>) {
        let doubt = self.open.entry(run).or_insert_with(|| {
            self.schedule.set(run, when);
            Doubt { asks_left: ASKS, suspicion: None }
        });
        doubt.suspicion = suspicion.or(doubt.suspicion.take());
    }

    pub fn end(&mut self, run: u64) {
        self.open.remove(&run);
        self.schedule.remove(run);
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.schedule.next_time()
    }

    pub fn pop_due(&mut self, now: Instant) -> Option<(u64, Step)> {
        let run = self.schedule.pop_due(now)?;
        let doubt = self.open.get_mut(&run)?;
        if doubt.asks_left == 0 {
            return Some((run, Step::GiveUp(self.open.remove(&run)?.suspicion)));
        }
        doubt.asks_left -= 1;
        self.schedule.set(run, now + ASK);
        Some((run, Step::Ask))
    }
}
