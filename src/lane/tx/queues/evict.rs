//! What is dropped when memory runs out: the oldest packets of the largest flow of the connection
//! that holds the most.

use super::{ConnIndex, FlowKey, LENGTH_LEN, Reason, SMALL_FRAME, TxBuffer, TxQueues, Usage};
use crate::buffer::CAPACITY;
use crate::lane::tx::store::{CELL, CELLS, PAGE};

/// The cells or pages that are freed at a time, so that not every packet costs a search for a victim.
const SPARE: usize = 64;
const _: () = assert!(SPARE * CELL > LENGTH_LEN + SMALL_FRAME && SPARE * PAGE > CAPACITY);

impl TxQueues {
    pub(super) fn free_buffer(&mut self) -> Option<TxBuffer> {
        (self.pool().available() > 0 || self.drop_a_buffer()).then(|| self.pool_mut().take())?
    }

    /// Drops packets until a buffer is free. Returns false if no queue has one to give.
    pub(super) fn drop_a_buffer(&mut self) -> bool {
        self.drop_largest(|usage| usage.buffers, |this| this.pool().available() > 0)
    }

    /// Drops packets if that is needed for `count` more cells to be used.
    pub(super) fn free_cells(&mut self, count: usize) {
        if self.usage.cells + count > CELLS {
            self.drop_largest(|usage| usage.cells, |this| this.usage.cells <= CELLS - SPARE);
        }
    }

    /// The same for pages.
    pub(super) fn free_pages(&mut self, count: usize) {
        if self.usage.pages + count > self.store.max_pages() {
            self.drop_largest(
                |usage| usage.pages,
                |this| this.usage.pages + SPARE <= this.store.max_pages(),
            );
        }
    }

    /// Drops the oldest packets of a flow until it has at most `bytes`.
    pub(super) fn shorten_flow(&mut self, conn: ConnIndex, key: FlowKey, bytes: usize) {
        let Some(flow) = self.queues[conn].flows.find(key) else { return };
        while self.queues[conn].flows.get_mut(flow).usage.bytes > bytes {
            let packet = self.pop(conn, flow).expect("the flow has a packet");
            self.discard(conn, packet, Reason::QueueFull);
        }
    }

    /// Drops the oldest packets of the largest flows of the largest connections, by `size`, until
    /// that is `enough`. Returns false if nothing of any size is left before then.
    ///
    /// Finding the largest takes a search, so one search serves all that are equally large.
    fn drop_largest(&mut self, size: fn(Usage) -> usize, enough: fn(&Self) -> bool) -> bool {
        while !enough(self) {
            let sizes = self.backlogged.iter().map(|&conn| size(self.backlog(conn)));
            let Some(largest) = sizes.max().filter(|&largest| largest > 0) else { return false };
            // Backwards, since a connection that is emptied gives its place to the last one.
            for place in (0..self.backlogged.len()).rev() {
                let conn = self.backlogged[place];
                if size(self.backlog(conn)) == largest && !enough(self) {
                    self.drop_largest_flows(conn, size, enough);
                }
            }
        }
        true
    }

    /// Takes up to a half from each of a connection's largest flows.
    fn drop_largest_flows(
        &mut self,
        conn: ConnIndex,
        size: fn(Usage) -> usize,
        enough: fn(&Self) -> bool,
    ) {
        let flows = &self.queues[conn].flows;
        let largest = flows.iter().map(|(_, flow)| size(flow.usage)).max().unwrap_or(0);
        let places = 0..flows.iter().len();
        for place in places {
            let (index, flow) = self.queues[conn].flows.at(place);
            let count =
                if size(flow.usage) == largest { flow.usage.packets.div_ceil(2) } else { 0 };
            for _ in 0..count {
                if enough(self) {
                    return;
                }
                let packet = self.pop(conn, index).expect("the flow has a packet");
                self.discard(conn, packet, Reason::QueueFull);
            }
        }
    }
}
