//! Whether one bulk flow has a lane to itself.
//!
//! Reading ahead of the device lets other packets pass a flow's backlog. With no other packets it
//! only lets each frame drop out of the cache before it is sent.

use std::time::Instant;

use super::FlowKey;
use crate::lane::conn::ConnIndex;
use crate::link::flight::SHARED_FOR;

/// A flow with this many packets in a row is alone, unless such a run was interrupted lately.
const RUN: u32 = 32;

#[derive(Default)]
pub struct LoneFlow {
    /// The connection and the flow of the latest packet.
    latest: Option<(ConnIndex, FlowKey)>,
    run: u32,
    shared_until: Option<Instant>,
}

impl LoneFlow {
    pub fn packet_queued(&mut self, conn: ConnIndex, flow: FlowKey, now: Instant) {
        if self.latest.replace((conn, flow)) != Some((conn, flow)) {
            if self.run >= RUN {
                self.shared_until = Some(now + SHARED_FOR);
            }
            self.run = 0;
        }
        self.run = self.run.saturating_add(1);
    }

    /// The connection of the lone flow, if there is one.
    pub fn conn(&self, now: Instant) -> Option<ConnIndex> {
        let is_alone = self.run >= RUN && self.shared_until.is_none_or(|until| now >= until);
        self.latest.filter(|_| is_alone).map(|(conn, _)| conn)
    }
}
