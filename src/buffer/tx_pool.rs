//! The pool of flat buffers that packets are read into and sent from.

use std::io;
use std::sync::Arc;

use super::{CAPACITY, Region, Sge};

#[derive(Debug)]
struct Slot {
    region: Arc<Region>,
    index: usize,
}

/// A buffer of [`CAPACITY`] bytes. It goes back with [`TxPool::release`].
#[derive(Debug)]
#[must_use]
pub struct TxBuffer(Arc<Slot>);

impl TxBuffer {
    /// A second handle, for a broadcast. The bytes are read-only until one handle is left.
    pub fn share(&self) -> Self {
        Self(Arc::clone(&self.0))
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the slot lies in a region that it keeps mapped. Writing it takes an exclusive
        // borrow of its only handle, and one handle is borrowed here. Devices only read it.
        unsafe { std::slice::from_raw_parts(self.start(), CAPACITY) }
    }

    /// The bytes of a buffer that is not shared.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        assert!(Arc::get_mut(&mut self.0).is_some(), "a shared buffer is read-only");
        // SAFETY: the slot lies in a region that it keeps mapped, no other slot overlaps it, and
        // its only handle is borrowed exclusively. Posting moves a handle into the send queue, so
        // no device is reading it.
        unsafe { std::slice::from_raw_parts_mut(self.start(), CAPACITY) }
    }

    /// The gather entry for `len` bytes from `offset` on, where `region` is registered as `lkey`.
    pub fn entry(&self, offset: usize, len: usize, region: &Arc<Region>, lkey: u32) -> Sge {
        assert!(offset + len <= CAPACITY && Arc::ptr_eq(region, &self.0.region));
        Sge::new(region.addr() + (self.0.index * CAPACITY + offset) as u64, len, lkey)
    }

    fn start(&self) -> *mut u8 {
        self.0.region.as_ptr().wrapping_add(self.0.index * CAPACITY)
    }
}

/// One region, registered with every device, since a packet is read before its route is known.
#[derive(Debug)]
pub struct TxPool {
    region: Arc<Region>,
    /// A stack, so that the buffer lent next is still in the cache.
    free: Vec<TxBuffer>,
    /// The number of unfinished sends of each buffer.
    sends: Vec<usize>,
    posted: usize,
}

impl TxPool {
    pub fn new(buffers: usize) -> io::Result<Self> {
        let region = Arc::new(Region::new(buffers * CAPACITY)?);
        let slot = |index| TxBuffer(Arc::new(Slot { region: region.clone(), index }));
        let free = (0..buffers).rev().map(slot).collect();
        Ok(Self { free, region, sends: vec![0; buffers], posted: 0 })
    }

    /// The memory to register.
    pub fn region(&self) -> &Arc<Region> {
        &self.region
    }

    pub fn total(&self) -> usize {
        self.region.size() / CAPACITY
    }

    pub fn available(&self) -> usize {
        self.free.len()
    }

    /// The buffers that devices hold. One that goes to many peers counts once.
    pub fn posted(&self) -> usize {
        self.posted
    }

    /// Counts a send of `buffer`, whose handle then comes back with [`Self::release_sent`].
    pub fn count_send(&mut self, buffer: &TxBuffer) {
        let sends = &mut self.sends[buffer.0.index];
        self.posted += usize::from(*sends == 0);
        *sends += 1;
    }

    pub fn release_sent(&mut self, buffer: TxBuffer) {
        let sends = &mut self.sends[buffer.0.index];
        *sends -= 1;
        self.posted -= usize::from(*sends == 0);
        self.release(buffer);
    }

    pub fn take(&mut self) -> Option<TxBuffer> {
        self.free.pop()
    }

    /// Gives up a handle. The buffer is free again with its last one.
    pub fn release(&mut self, buffer: TxBuffer) {
        // `discard_free` would otherwise wipe the buffer of this pool that has the same index.
        assert!(Arc::ptr_eq(&self.region, &buffer.0.region), "the buffer is of another pool");
        if Arc::strong_count(&buffer.0) == 1 {
            self.free.push(buffer);
        }
    }

    /// Gives the pages of the free buffers back to the system, unless a device has the pool.
    pub fn discard_free(&mut self) {
        let mut free = Vec::from_iter(self.free.iter().map(|buffer| buffer.0.index));
        free.sort_unstable();
        for run in free.chunk_by(|a, b| a + 1 == *b) {
            // SAFETY: the only handles of these buffers are in `free`, which is borrowed exclusively.
            unsafe { self.region.discard(run[0] * CAPACITY..(run[0] + run.len()) * CAPACITY) };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shared_buffer_returns_with_its_last_handle() {
        let mut pool = TxPool::new(1).unwrap();
        let mut first = pool.take().unwrap();
        first.bytes_mut()[CAPACITY - 1] = 9;
        let second = first.share();
        pool.release(first);
        assert!(pool.take().is_none());
        assert_eq!(second.bytes()[CAPACITY - 1], 9);
        pool.release(second);
        assert_eq!(pool.available(), 1);
    }

    #[test]
    fn a_buffer_is_posted_until_its_last_send_is_over() {
        let mut pool = TxPool::new(2).unwrap();
        let first = pool.take().unwrap();
        let handles = [first.share(), first];
        handles.iter().for_each(|handle| pool.count_send(handle));
        let posted = handles.map(|handle| (pool.posted(), pool.release_sent(handle)).0);
        assert_eq!((posted, pool.posted(), pool.available()), ([1, 1], 0, 2));
    }

    #[test]
    fn only_free_buffers_of_a_pool_that_no_device_has_are_discarded() {
        let mut pool = TxPool::new(5).unwrap();
        let mut buffers = Vec::from_iter(std::iter::from_fn(|| pool.take()));
        buffers.iter_mut().for_each(|buffer| buffer.bytes_mut().fill(9));
        let kept = buffers.remove(2);
        buffers.into_iter().for_each(|buffer| pool.release(buffer));
        let is_whole = |buffer: &TxBuffer| buffer.bytes() == [9; CAPACITY];

        let pinned = crate::buffer::Pinned::new(pool.region().clone());
        pool.discard_free();
        assert!(pool.free.iter().all(is_whole));
        drop(pinned);
        pool.discard_free();
        assert!(is_whole(&kept) && !pool.free.iter().any(is_whole));
    }

    #[test]
    #[should_panic(expected = "another pool")]
    fn a_pool_takes_back_only_its_own_buffers() {
        let foreign = TxPool::new(1).unwrap().take().unwrap();
        TxPool::new(1).unwrap().release(foreign);
    }

    #[test]
    #[should_panic(expected = "read-only")]
    fn a_shared_buffer_cannot_be_written() {
        let mut first = TxPool::new(1).unwrap().take().unwrap();
        let _second = first.share();
        first.bytes_mut();
    }
}
