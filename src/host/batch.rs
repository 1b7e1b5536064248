//! Several reads or writes of a TUN in one system call, through io_uring.
//!
//! Every request carries `RWF_NOWAIT`. The kernel then carries it out inside that call, in order,
//! and fails it rather than wait or pass it to a worker thread.

use std::io::{ErrorKind, IoSliceMut};
use std::os::fd::{AsRawFd, BorrowedFd};

use io_uring::types::Fd;
use io_uring::{IoUring, opcode, squeue};

use crate::buffer::Span;

/// The most frames in one call.
pub const BATCH: usize = 32;
/// Entering the ring costs more than a plain call. It is faster from this many frames on.
pub(super) const MIN_BATCH: usize = 4;

/// The descriptors are not registered with the ring. The kernel tears a ring down in the
/// background, and the device would outlive the process for that long.
pub(super) struct Batcher {
    /// `None` where io_uring is not used.
    ring: Option<Box<IoUring>>,
}

impl Batcher {
    /// Batching is off with `RCTUN_IO_URING=0`, where io_uring is forbidden, and before Linux 6.4,
    /// whose TUN refuses `RWF_NOWAIT`.
    pub fn new(tun: BorrowedFd) -> Self {
        let wanted = std::env::var_os("RCTUN_IO_URING").is_none_or(|value| value != "0");
        let ring = wanted.then(|| IoUring::new(saturating_u32(BATCH)).ok()).flatten().map(Box::new);
        let (mut batcher, mut works) = (Self { ring }, false);
        // A read of no bytes takes no frame.
        // SAFETY: the request names no memory.
        unsafe { batcher.run([read(tun, &mut [])], |_, result| works = result == 0) };
        batcher.ring = batcher.ring.filter(|_| works);
        batcher
    }

    pub fn is_on(&self) -> bool {
        self.ring.is_some()
    }

    /// Returns how many of the reads, from the first on, it has tried.
    pub fn read(&mut self, tun: BorrowedFd, into: &mut [&mut [u8]], lens: &mut [usize]) -> usize {
        let requests = into.iter_mut().take(lens.len()).map(|buffer| read(tun, buffer));
        // SAFETY: the buffers are borrowed exclusively for this call.
        unsafe { self.run(requests, |index, result| lens[index] = result.try_into().unwrap_or(0)) }
    }

    /// Reads a batch, with each frame spread over two buffers.
    pub fn read_scattered(
        &mut self,
        tun: BorrowedFd,
        into: &mut [[IoSliceMut; 2]],
        lens: &mut [usize],
    ) -> usize {
        let requests = into.iter_mut().take(lens.len()).map(|list| {
            let request = opcode::Readv::new(Fd(tun.as_raw_fd()), list.as_mut_ptr().cast(), 2);
            request.rw_flags(libc::RWF_NOWAIT).build()
        });
        // SAFETY: an `IoSliceMut` is an iovec. The lists and their buffers are borrowed exclusively
        // for this call.
        unsafe { self.run(requests, |index, result| lens[index] = result.try_into().unwrap_or(0)) }
    }

    /// Returns how many of the writes, from the first on, it has tried.
    pub fn write(&mut self, tun: BorrowedFd, frames: &[&[Span]], written: &mut [bool]) -> usize {
        let requests = frames.iter().take(written.len()).map(|frame| write(tun, frame));
        // SAFETY: the lists of spans, and their bytes, are borrowed for this call.
        unsafe { self.run(requests, |index, result| written[index] = result >= 0) }
    }

    /// Carries out up to [`BATCH`] requests, hands `done` each one's index and result, and returns
    /// how many there were.
    ///
    /// # Safety The memory that the requests name must be valid for their reads or writes until
    /// this returns.
    unsafe fn run(
        &mut self,
        requests: impl IntoIterator<Item = squeue::Entry>,
        mut done: impl FnMut(usize, i32),
    ) -> usize {
        let Some(ring) = &mut self.ring else { return 0 };
        let mut queue = ring.submission();
        for (request, index) in requests.into_iter().take(BATCH).zip(0..) {
            // SAFETY: the caller guarantees that the memory is valid, and no request outlasts this
            // function.
            unsafe { queue.push(&request.user_data(index)) }.expect("the ring was empty");
        }
        let (count, mut finished) = (queue.len(), 0);
        drop(queue);

        while finished < count {
            let outcome = ring.submit_and_wait(count - finished);
            for completion in ring.completion() {
                done(completion.user_data().try_into().expect("an index"), completion.result());
                finished += 1;
            }
            if outcome.is_err_and(|error| error.kind() != ErrorKind::Interrupted) {
                // Submitted requests have finished. Dropping the ring discards the others.
                self.ring = None;
                break;
            }
        }
        finished
    }
}

fn read(tun: BorrowedFd, into: &mut [u8]) -> squeue::Entry {
    let request =
        opcode::Read::new(Fd(tun.as_raw_fd()), into.as_mut_ptr(), saturating_u32(into.len()));
    request.rw_flags(libc::RWF_NOWAIT).build()
}

fn write(tun: BorrowedFd, frame: &[Span]) -> squeue::Entry {
    let (fd, spans) = (Fd(tun.as_raw_fd()), frame.as_ptr().cast::<libc::iovec>());
    if frame.len() != 1 {
        let request = opcode::Writev::new(fd, spans, saturating_u32(frame.len()));
        return request.rw_flags(libc::RWF_NOWAIT).build();
    }
    // SAFETY: a span is an iovec, and there is one.
    let libc::iovec { iov_base, iov_len } = unsafe { *spans };
    opcode::Write::new(fd, iov_base.cast(), saturating_u32(iov_len))
        .rw_flags(libc::RWF_NOWAIT)
        .build()
}

fn saturating_u32(len: usize) -> u32 {
    len.try_into().unwrap_or(u32::MAX)
}
