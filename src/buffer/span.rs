//! Borrowed bytes that may be scattered, or may change while they are read.

use std::marker::PhantomData;
use std::slice;

use arrayvec::ArrayVec;

use super::MAX_ENTRIES;

/// Readable bytes, laid out as `struct iovec`.
///
/// A peer can write into a [`Ring`](super::Ring) at any time, so a span is never lent as a
/// slice: it is copied from, or handed to the kernel.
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

    /// Copies the span to the start of `to`, which must be long enough. Each byte is read once, by a
    /// volatile read, so the copy cannot change even if a peer is writing the span.
    pub fn copy_to(&self, to: &mut [u8]) {
        #[derive(Clone, Copy)]
        #[repr(C, packed)]
        struct Word(u64);

        let (words, rest) = to[..self.size()].as_chunks_mut();
        let first = self.raw.iov_base.cast::<Word>();
        let last = first.wrapping_add(words.len()).cast::<u8>();
        // SAFETY: the reads cover exactly the span, which is readable, and need no alignment.
        unsafe {
            for (at, to) in words.iter_mut().enumerate() {
                *to = { first.add(at).read_volatile().0 }.to_ne_bytes();
            }
            for (at, to) in rest.iter_mut().enumerate() {
                *to = last.add(at).read_volatile();
            }
        }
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
    /// Whether the bytes are known not to change, so that an ordinary copy may read them.
    is_private: bool,
}

impl<'a> From<Span<'a>> for Cursor<'a> {
    fn from(span: Span<'a>) -> Self {
        Self { spans: Spans::from_iter([span]), at: 0, remaining: span.size(), is_private: false }
    }
}

impl<'a> From<&'a [u8]> for Cursor<'a> {
    fn from(bytes: &'a [u8]) -> Self {
        // SAFETY: nothing writes the bytes behind a shared slice.
        unsafe { Self::private(Spans::from_iter([bytes.into()]), bytes.len()) }
    }
}

impl<'a> Cursor<'a> {
    /// `len` is the sum of the spans' lengths.
    ///
    /// # Safety
    /// Nothing may write the spans' bytes during `'a`.
    pub(super) unsafe fn private(spans: Spans<'a>, len: usize) -> Self {
        Self { spans, at: 0, remaining: len, is_private: true }
    }

    pub fn remaining(&self) -> usize {
        self.remaining
    }

    /// Fills `to` with the next bytes. Returns false, and reads nothing, if too few remain.
    #[must_use]
    pub fn read(&mut self, to: &mut [u8]) -> bool {
        let mut filled = 0;
        if self.is_private {
            return self.lend(to.len(), |part| {
                to[filled..][..part.len()].copy_from_slice(part);
                filled += part.len();
            });
        }
        self.advance(to.len(), |span| {
            span.copy_to(&mut to[filled..]);
            filled += span.size();
        })
    }

    /// [`Self::advance`] with slices. It also returns false if a peer can write the bytes.
    #[must_use]
    pub fn lend(&mut self, len: usize, mut each: impl FnMut(&'a [u8])) -> bool {
        self.is_private
            && self.advance(len, |span| {
                // SAFETY: the span is readable for 'a, and nothing writes a private one meanwhile.
                each(unsafe { slice::from_raw_parts(span.raw.iov_base.cast(), span.size()) });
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_volatile_copy_is_exact_at_every_alignment_and_length() {
        let bytes = Vec::from_iter(1..=40);
        for (start, len) in (0..9).flat_map(|start| (0..26).map(move |len| (start, len))) {
            let (from, mut to) = (&bytes[start..][..len], [0; 27]);
            Span::from(from).copy_to(&mut to);
            assert_eq!((&to[..len], to[len]), (from, 0));
        }
    }
}
