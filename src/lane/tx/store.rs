//! Where the bytes of queued packets are: in a transmit buffer, in cells, or in pages.

use std::io;

use super::cells::{Cells, Stored};
use crate::buffer::{TxBuffer, TxPool};
use crate::link::wire::{FIRST_FRAME, FULL_MESSAGE, HEADER_LEN, LENGTH_LEN};

/// The unit for small frames. The first holds all of a packet's fixed headers.
pub const CELL: usize = 256;
/// The cells of a lane: 4 MiB.
pub const CELLS: usize = 16_384;
/// The unit for the large frames of a long backlog.
pub const PAGE: usize = 4096;
/// The pages hold this many times what the transmit pool does.
const PAGES_TO_POOL: usize = 8;

pub enum Body {
    InCells(Stored<CELL>),
    InPages(Stored<PAGE>),
    Own(TxBuffer),
    Shared(TxBuffer),
}

impl Body {
    /// Whether it has to be copied into a transmit buffer before it can be sent.
    pub fn is_copy(&self) -> bool {
        matches!(self, Self::InCells(_) | Self::InPages(_))
    }
}

pub struct Store {
    pub pool: TxPool,
    cells: Cells<CELL>,
    /// Mapped only once they are needed.
    pages: Option<Cells<PAGE>>,
}

impl Store {
    pub fn new(buffers: usize) -> io::Result<Self> {
        Ok(Self { pool: TxPool::new(buffers)?, cells: Cells::new(CELLS)?, pages: None })
    }

    /// The bytes of the frames that the transmit pool holds.
    pub fn pool_bytes(&self) -> usize {
        self.pool.total() * FULL_MESSAGE
    }

    pub fn max_pages(&self) -> usize {
        PAGES_TO_POOL * self.pool_bytes() / PAGE
    }

    /// There must be enough free cells.
    pub fn copy_to_cells(&mut self, bytes: &[u8]) -> Body {
        Body::InCells(self.cells.store(bytes))
    }

    /// There must be enough free pages. Fails if they cannot be mapped.
    pub fn copy_to_pages(&mut self, bytes: &[u8]) -> Option<Body> {
        if self.pages.is_none() {
            self.pages = Cells::new(self.max_pages()).ok().map(Cells::on_huge_pages);
        }
        Some(Body::InPages(self.pages.as_mut()?.store(bytes)))
    }

    /// Gives the pages back to the system, if none is in use.
    pub fn shrink(&mut self) {
        self.pages.take_if(|pages| pages.in_use() == 0);
    }

    /// Copies a body of `len` bytes to the start of `to`, and frees it.
    pub fn copy_out(&mut self, body: Body, len: usize, to: &mut [u8]) {
        if let Body::Own(buffer) | Body::Shared(buffer) = &body {
            to[..len].copy_from_slice(&buffer.bytes()[HEADER_LEN..][..len]);
        }
        let mut filled = 0;
        self.remove(body, |part| {
            to[filled..][..part.len()].copy_from_slice(part);
            filled += part.len();
        });
    }

    pub fn release(&mut self, body: Body) {
        self.remove(body, |_| ());
    }

    fn remove(&mut self, body: Body, each_part: impl FnMut(&[u8])) {
        match body {
            Body::InCells(stored) => self.cells.remove(stored, each_part),
            Body::InPages(stored) => self.pages().remove(stored, each_part),
            Body::Own(buffer) | Body::Shared(buffer) => self.pool.release(buffer),
        }
    }

    /// The start of a body's first frame, with all its fixed headers.
    pub fn start<'a>(&'a mut self, body: &'a mut Body) -> &'a [u8] {
        match body {
            Body::Shared(buffer) => &buffer.bytes()[FIRST_FRAME..],
            _ => self.start_mut(body),
        }
    }

    /// The same for a body that is not shared.
    pub fn start_mut<'a>(&'a mut self, body: &'a mut Body) -> &'a mut [u8] {
        match body {
            Body::InCells(stored) => &mut self.cells.start_mut(stored)[LENGTH_LEN..],
            Body::InPages(stored) => &mut self.pages().start_mut(stored)[LENGTH_LEN..],
            Body::Own(buffer) | Body::Shared(buffer) => &mut buffer.bytes_mut()[FIRST_FRAME..],
        }
    }

    fn pages(&mut self) -> &mut Cells<PAGE> {
        self.pages.as_mut().expect("pages stay while one is in use")
    }

    /// The cells in use, and the pages if they are mapped.
    #[cfg(test)]
    pub fn in_use(&self) -> (usize, Option<usize>) {
        (self.cells.in_use(), self.pages.as_ref().map(Cells::in_use))
    }
}
