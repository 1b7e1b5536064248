//! The pool of flat buffers that packets are read into and sent from.

use std::io;
use std::sync::Arc;

use super::{CAPACITY, Region, Sge};

/// A buffer of [`CAPACITY`] bytes. It goes back with [`TxPool::release`].
#[derive(Debug)]
#[must_use]
pub struct TxBuffer {
    addr: u64,
}

impl TxBuffer {
    /// The gather entry for `len` bytes from `offset` on, under one device's key for the pool.
    pub fn entry(&self, offset: usize, len: usize, lkey: u32) -> Sge {
        assert!(offset + len <= CAPACITY);
        Sge::new(self.addr + offset as u64, len, lkey)
    }
}

/// One region, registered with every device, since a packet is read before its route is known.
#[derive(Debug)]
pub struct TxPool {
    region: Arc<Region>,
    free: Vec<TxBuffer>,
    /// Handles in existence, by buffer. Only a broadcast has more than one.
    handles: Vec<u32>,
}

impl TxPool {
    pub fn new(buffers: usize) -> io::Result<Self> {
        let region = Arc::new(Region::new(buffers * CAPACITY)?);
        let free =
            (0..buffers).rev().map(|i| TxBuffer { addr: region.addr() + (i * CAPACITY) as u64 });
        Ok(Self { free: free.collect(), handles: vec![0; buffers], region })
    }

    /// The memory to register.
    pub fn region(&self) -> &Arc<Region> {
        &self.region
    }

    pub fn total(&self) -> usize {
        self.handles.len()
    }

    pub fn available(&self) -> usize {
        self.free.len()
    }

    pub fn take(&mut self) -> Option<TxBuffer> {
        let buffer = self.free.pop()?;
        let index = self.index(&buffer);
        self.handles[index] = 1;
        Some(buffer)
    }

    /// A second handle to the same bytes, which are read-only until one handle is left.
    pub fn share(&mut self, buffer: &TxBuffer) -> TxBuffer {
        let index = self.index(buffer);
        self.handles[index] += 1;
        TxBuffer { addr: buffer.addr }
    }

    pub fn release(&mut self, buffer: TxBuffer) {
        let index = self.index(&buffer);
        self.handles[index] -= 1;
        if self.handles[index] == 0 {
            self.free.push(buffer);
        }
    }

    pub fn bytes<'a>(&'a self, buffer: &'a TxBuffer) -> &'a [u8] {
        let start = self.start(self.index(buffer));
        // SAFETY: the buffer lies in the region, mapped for 'a. Writing it takes an exclusive
        // borrow of its only handle, and one handle is borrowed here. Devices only read it.
        unsafe { std::slice::from_raw_parts(start, CAPACITY) }
    }

    /// The bytes of a buffer that is not shared.
    pub fn bytes_mut<'a>(&'a self, buffer: &'a mut TxBuffer) -> &'a mut [u8] {
        let index = self.index(buffer);
        assert_eq!(self.handles[index], 1, "a shared buffer is read-only");
        // SAFETY: the buffer lies in the region, mapped for 'a, and its only handle is borrowed
        // exclusively. Posting a buffer moves its handle into the queue, so no device reads it.
        unsafe { std::slice::from_raw_parts_mut(self.start(index), CAPACITY) }
    }

    /// Whether `buffer` is one of this pool's.
    pub fn issued(region: &Region, buffer: &TxBuffer) -> bool {
        buffer.addr.wrapping_sub(region.addr()) < region.size() as u64
    }

    fn start(&self, index: usize) -> *mut u8 {
        self.region.as_ptr().wrapping_add(index * CAPACITY)
    }

    #[allow(clippy::cast_possible_truncation, reason = "the offset is within the region")]
    fn index(&self, buffer: &TxBuffer) -> usize {
        assert!(Self::issued(&self.region, buffer), "a buffer met another pool");
        (buffer.addr - self.region.addr()) as usize / CAPACITY
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shared_buffer_returns_with_its_last_handle() {
        let mut pool = TxPool::new(1).unwrap();
        let mut first = pool.take().unwrap();
        pool.bytes_mut(&mut first)[CAPACITY - 1] = 9;
        let second = pool.share(&first);
        pool.release(first);
        assert!(pool.take().is_none());
        assert_eq!(pool.bytes(&second)[CAPACITY - 1], 9);
        pool.release(second);
        assert_eq!(pool.available(), 1);
    }

    #[test]
    #[should_panic(expected = "read-only")]
    fn a_shared_buffer_cannot_be_written() {
        let mut pool = TxPool::new(1).unwrap();
        let mut first = pool.take().unwrap();
        let _second = pool.share(&first);
        pool.bytes_mut(&mut first);
    }
}
