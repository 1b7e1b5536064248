//! Borrowed bytes that may be scattered, or may change while they are read.

use std::marker::PhantomData;

use arrayvec::ArrayVec;

use super::MAX_ENTRIES;

/// Readable bytes, laid out as `struct iovec`.
///
/// A peer can write into a [`Ring`](super::Ring) at any time, so a span never becomes a slice: it
/// is copied from, or handed to the kernel.
#[repr(transparent)]
#[derive(Clone, Copy, Debug)]
pub struct Span<'a> {
    raw: libc::iovec,
    borrow: PhantomData<&'a [u8]>,
}

/// The spans of one message, with room for a private copy of a packet's headers in front.
pub type Spans<'a> = ArrayVec<Span<'a>, { MAX_ENTRIES + 1 }>;

impl<'a> From<&'a [u8]> for Span<'a> {
    fn from(bytes: &'a [u8]) -> Self {
        // SAFETY: the slice is readable for 'a, and a span never writes.
        unsafe { Self::from_raw(bytes.as_ptr().cast_mut(), bytes.len()) }
    }
}

impl Span<'_> {
    /// # Safety
    /// `len` bytes at `ptr` must stay readable for the span's lifetime, and no `&mut` may cover
    /// them meanwhile.
    pub(super) unsafe fn from_raw(ptr: *mut u8, len: usize) -> Self {
        Self { raw: libc::iovec { iov_base: ptr.cast(), iov_len: len }, borrow: PhantomData }
    }

    /// The length in bytes.
    pub fn size(&self) -> usize {
        self.raw.iov_len
    }

    /// Copies the span to the start of `to`, which must be long enough.
    pub fn copy_to(&self, to: &mut [u8]) {
        let to = &mut to[..self.size()];
        // SAFETY: the span is readable, and cannot overlap a live `&mut`. If a device writes it
        // meanwhile, the copy holds a mix of old and new bytes, all of them valid `u8`s.
        unsafe { to.as_mut_ptr().copy_from_nonoverlapping(self.raw.iov_base.cast(), to.len()) }
    }

    pub(super) fn truncate(&mut self, len: usize) {
        self.raw.iov_len = self.raw.iov_len.min(len);
    }

    /// Splits off at most `len` bytes from the front.
    fn split(&mut self, len: usize) -> Self {
        let mut front = *self;
        front.truncate(len);
        self.raw.iov_base = self.raw.iov_base.wrapping_byte_add(front.size());
        self.raw.iov_len -= front.size();
        front
    }
}

/// Reads a scattered message from front to back.
#[derive(Debug)]
pub struct Cursor<'a> {
    spans: Spans<'a>,
    at: usize,
    remaining: usize,
}

impl<'a> From<Span<'a>> for Cursor<'a> {
    fn from(span: Span<'a>) -> Self {
        Self::new([span].into_iter().collect(), span.size())
    }
}

impl<'a> Cursor<'a> {
    /// `len` is the sum of the spans' lengths.
    pub(super) fn new(spans: Spans<'a>, len: usize) -> Self {
        Self { spans, at: 0, remaining: len }
    }

    /// Bytes not yet read.
    pub fn remaining(&self) -> usize {
        self.remaining
    }

    /// Fills `to` with the next bytes. Returns false, and reads nothing, if too few remain.
    #[must_use]
    pub fn read(&mut self, to: &mut [u8]) -> bool {
        let mut filled = 0;
        self.advance(to.len(), |span| {
            span.copy_to(&mut to[filled..]);
            filled += span.size();
        })
    }

    /// Hands the next `len` bytes to `each`, without copying them and never as an empty span.
    /// Returns false, and reads nothing, if too few remain.
    #[must_use]
    pub fn advance(&mut self, mut len: usize, mut each: impl FnMut(Span<'a>)) -> bool {
        let Some(remaining) = self.remaining.checked_sub(len) else { return false };
        self.remaining = remaining;
        while len > 0 {
            let span = self.spans[self.at].split(len);
            self.at += usize::from(self.spans[self.at].size() == 0);
            len -= span.size();
            each(span);
        }
        true
    }
}
