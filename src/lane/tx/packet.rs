//! A packet in a flow queue, and what it takes up.

use std::ops::{AddAssign, SubAssign};
use std::time::Instant;

use super::cells::{CELL, Stored};
use crate::buffer::TxBuffer;
use crate::lane::counters::Load;

/// What queued packets take up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub packets: usize,
    pub bytes: usize,
    /// Handles to transmit buffers.
    pub buffers: usize,
    /// A packet in a buffer counts as one too, which bounds the number of packets.
    pub cells: usize,
}

pub enum Body {
    Copied(Stored),
    Own(TxBuffer),
    Shared(TxBuffer),
}

/// What a message has behind its header: a frame, or the pieces of one, each behind its length.
pub struct Packet {
    pub body: Body,
    pub len: usize,
    pub load: Load,
    pub queued: Instant,
    /// The next packet of the flow, unless this one is the newest.
    pub next: usize,
}

impl Packet {
    pub fn usage(&self) -> Usage {
        let (buffers, cells) = match self.body {
            Body::Copied(_) => (0, self.len.div_ceil(CELL)),
            Body::Own(_) | Body::Shared(_) => (1, 1),
        };
        Usage { packets: 1, bytes: self.load.bytes, buffers, cells }
    }
}

impl AddAssign for Usage {
    fn add_assign(&mut self, other: Self) {
        self.packets += other.packets;
        self.bytes += other.bytes;
        self.buffers += other.buffers;
        self.cells += other.cells;
    }
}

impl SubAssign for Usage {
    fn sub_assign(&mut self, other: Self) {
        self.packets -= other.packets;
        self.bytes -= other.bytes;
        self.buffers -= other.buffers;
        self.cells -= other.cells;
    }
}
