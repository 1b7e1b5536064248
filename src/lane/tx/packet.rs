//! A packet in a flow queue, and what it takes up.

use std::ops::{AddAssign, SubAssign};
use std::time::Instant;

use super::store::{Body, CELL, PAGE};
use crate::lane::counters::Load;
use crate::link::wire::HEADER_LEN;

/// What queued packets take up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub packets: usize,
    pub bytes: usize,
    /// Handles to transmit buffers.
    pub buffers: usize,
    /// A packet that is kept elsewhere counts as one too, which bounds the number of packets.
    pub cells: usize,
    pub pages: usize,
    /// Those of `pages` whose senders slow down for a mark.
    pub ecn_tcp_pages: usize,
}

/// What a message has behind its header: a frame, or the pieces of one, each behind its length.
pub struct Packet {
    pub body: Body,
    pub len: usize,
    pub load: Load,
    pub queued: Instant,
    /// Whether it is ECN-capable TCP. That is looked at only for a body in pages.
    pub is_ecn_tcp: bool,
    /// The next packet of the flow, unless this one is the newest.
    pub next: usize,
}

impl Packet {
    /// For a message of `len` bytes.
    pub fn new(body: Body, len: usize, load: Load, queued: Instant) -> Self {
        Self { body, len: len - HEADER_LEN, load, queued, is_ecn_tcp: false, next: 0 }
    }

    pub fn usage(&self) -> Usage {
        let (buffers, cells, pages) = match self.body {
            Body::InCells(_) => (0, self.len.div_ceil(CELL), 0),
            Body::InPages(_) => (0, 1, self.len.div_ceil(PAGE)),
            Body::Own(_) | Body::Shared(_) => (1, 1, 0),
        };
        let ecn_tcp_pages = if self.is_ecn_tcp { pages } else { 0 };
        Usage { packets: 1, bytes: self.load.bytes, buffers, cells, pages, ecn_tcp_pages }
    }
}

impl AddAssign for Usage {
    fn add_assign(&mut self, other: Self) {
        self.packets += other.packets;
        self.bytes += other.bytes;
        self.buffers += other.buffers;
        self.cells += other.cells;
        self.pages += other.pages;
        self.ecn_tcp_pages += other.ecn_tcp_pages;
    }
}

impl SubAssign for Usage {
    fn sub_assign(&mut self, other: Self) {
        self.packets -= other.packets;
        self.bytes -= other.bytes;
        self.buffers -= other.buffers;
        self.cells -= other.cells;
        self.pages -= other.pages;
        self.ecn_tcp_pages -= other.ecn_tcp_pages;
    }
}
