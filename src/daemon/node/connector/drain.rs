//! Letting a working connection deliver what it has sent, after another has replaced it.
//!
//! A lane gives a flow to the newest connection with its number, and holds that one back until the
//! older has delivered. So the older only has to stay open for a while, and the peer need not be told.
//! Whatever ends it sooner is no error.

use std::time::Instant;

use super::{Connector, Context};
use crate::lane::message::ConnKey;
use crate::link::timers::HANDOVER;
use crate::routing::PeerId;

impl Connector {
    /// Takes a connection that has just been replaced. A stalled one is closed at once.
    pub(super) fn drain(&mut self, cx: &mut Context, key: ConnKey) {
        let conn = &self.conns[&key];
        if conn.stalled {
            return self.close(cx, key);
        }
        let slot = &mut cx.peers[conn.peer].slots[conn.number];
        if let Some((earlier, _)) = slot.draining.replace((key, cx.now + HANDOVER)) {
            self.close(cx, earlier);
        }
    }

    pub(super) fn is_draining(&self, cx: &Context, key: ConnKey) -> bool {
        self.conns.get(&key).is_some_and(|conn| {
            cx.peers[conn.peer].slots[conn.number].draining.is_some_and(|(it, _)| it == key)
        })
    }

    /// Closes the connections whose time to drain is up, and returns when the next one's is.
    pub(super) fn poll_draining(&mut self, cx: &mut Context, id: PeerId) -> Option<Instant> {
        let overdue = cx.peers[id].draining().filter(|&(_, end)| cx.now >= end);
        Vec::from_iter(overdue).into_iter().for_each(|(key, _)| self.close(cx, key));
        cx.peers[id].draining().map(|(_, end)| end).min()
    }
}
