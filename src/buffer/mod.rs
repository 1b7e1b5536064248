//! Memory that a device reads and writes: mapped and registered in large pieces, and lent out by pools.
//!
//! Every buffer has one owner at a time. The handles here cannot be cloned, and the bytes behind
//! a handle are reached only through the pool that issued it.

mod layout;
mod region;
mod ring;
mod rx_pool;
mod span;
mod tx_pool;

pub use layout::{Layout, Trim};
pub use region::{Pinned, Region, page_size};
pub use ring::Ring;
pub use rx_pool::{Chain, RxPool};
pub use span::{Cursor, Span, Spans};
pub use tx_pool::{TxBuffer, TxPool};

/// The minimum size of every buffer: a 64 KiB frame, the headers in front of it, and a cipher's tag.
pub const CAPACITY: usize = 65_536 + 128;

/// The longest scatter list: a head, and 4 KiB pages for the rest of [`CAPACITY`]. mlx5 rounds a
/// list up to a power of two, so one more entry would double each receive request.
pub const MAX_ENTRIES: usize = 16;

/// One entry of a scatter or gather list, laid out as `struct ibv_sge`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sge {
    pub addr: u64,
    pub length: u32,
    pub lkey: u32,
}

impl Sge {
    /// The entry for `length` bytes at `addr`. No buffer comes near 4 GiB.
    pub fn new(addr: u64, length: usize, lkey: u32) -> Self {
        let length = u32::try_from(length).expect("a buffer is shorter than 4 GiB");
        Self { addr, length, lkey }
    }

    /// The first byte. Regions expose their provenance, so the address is enough.
    #[allow(clippy::cast_possible_truncation, reason = "the address came from a pointer")]
    pub fn as_ptr(&self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.addr as usize)
    }
}
