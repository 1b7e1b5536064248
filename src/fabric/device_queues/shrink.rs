//! Getting queue pairs off the chunks that are leaving the pool, and giving those chunks up.

use std::sync::Arc;

use super::{DeviceQueues, attached};
use crate::fabric::Registration;

impl DeviceQueues {
    /// Whether a pair could not be destroyed, so that the device may still use some of the pool.
    pub fn has_lost_buffers(&self) -> bool {
        self.has_lost_buffers
    }

    /// Moves a pair's control buffer off leaving memory. Returns whether its receives have some: a
    /// posted receive cannot be taken back, so each is moved when it is next posted.
    pub fn vacate(&mut self, index: usize) -> bool {
        let pair = attached(&mut self.pairs, index);
        if let Some(buffer) = pair.control_buffer.as_mut().filter(|_| pair.control_sends == 0) {
            self.pool.trade_leaving(buffer);
        }
        pair.is_vacating = pair.receives.iter().any(|chain| self.pool.holds_leaving(chain));
        pair.is_vacating
    }

    /// Takes out the leaving chunks that nothing uses, as long as `keep` receives are left.
    pub fn remove_leaving(&mut self, keep: usize) -> Vec<Registration> {
        assert_eq!(self.pool.id(), self.pool_id);
        let regions = self.pool.remove_leaving(keep);
        let is_removed =
            |chunk: &mut Registration| regions.iter().any(|it| Arc::ptr_eq(it, chunk.region()));
        self.chunks.extract_if(.., is_removed).collect()
    }
}
