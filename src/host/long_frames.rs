//! Frames to and from a TUN that offloads UDP tunnels, and so uses a [`LongHeader`].
//!
//! The rest of the daemon sees only the short header.

use std::fs::File;
use std::io::{self, IoSliceMut, Read};
use std::os::fd::BorrowedFd;

use arrayvec::ArrayVec;
use nix::errno::Errno;
use zerocopy::IntoBytes;

use super::batch::{BATCH, Batcher};
use super::tun::write_spans;
use crate::buffer::{Cursor, MAX_ENTRIES, Span};
use crate::config::Mode;
use crate::packet::{HEADERS_LEN, LongHeader, OFFLOAD_LEN};

/// How much longer the long header is.
const EXTRA: usize = LongHeader::LEN - OFFLOAD_LEN;
const ETHERNET_LEN: u8 = 14;

/// A long header and the start of its packet. It takes the place of a received frame's first span,
/// so a write has no more parts than with the short header.
type Head = [u8; EXTRA + HEADERS_LEN];
/// A head, and the spans of a frame.
type Parts<'a> = ArrayVec<Span<'a>, { MAX_ENTRIES + 2 }>;

pub(super) struct LongFrames {
    headers: [LongHeader; BATCH],
    heads: [Head; BATCH],
    /// The first kernels with this offload expect the offset of the outer UDP header to leave room
    /// for an Ethernet header, which a TUN does not have, and correct it as they receive the
    /// packet. Later ones expect the true offset. This is what the kernel last accepted.
    pub(super) shift: u8,
    mode: Mode,
}

impl LongFrames {
    pub fn new(mode: Mode) -> Box<Self> {
        Box::new(Self { headers: Default::default(), heads: [[0; _]; _], shift: 0, mode })
    }

    #[inline]
    pub fn read(&mut self, mut tun: &File, into: &mut [u8]) -> io::Result<usize> {
        let header = &mut self.headers[0];
        match tun.read_vectored(&mut scatter(header, into)) {
            Ok(len) => Ok(shorten(header, into, len, self.mode)),
            // The kernel has dropped a tunnel frame that was queued when the offload was turned
            // off. The queue still works.
            Err(error) if is_invalid(&error) => Err(io::ErrorKind::Interrupted.into()),
            Err(error) => Err(error),
        }
    }

    #[inline]
    pub fn write(&mut self, tun: BorrowedFd, frame: &[Span]) -> io::Result<()> {
        let head = &mut self.heads[0];
        let (parts, is_tunnel) =
            lengthen(frame, head, self.shift, self.mode).ok_or(Errno::EINVAL)?;
        let outcome = write_spans(tun, &parts);
        drop(parts);
        if !(is_tunnel && self.mode == Mode::Ip && outcome.as_ref().is_err_and(is_invalid)) {
            return outcome;
        }
        let other = ETHERNET_LEN - self.shift;
        write_spans(tun, &lengthen(frame, head, other, self.mode).ok_or(Errno::EINVAL)?.0)?;
        self.shift = other;
        Ok(())
    }

    /// As [`Batcher::read`].
    pub fn read_batch(
        &mut self,
        batcher: &mut Batcher,
        tun: BorrowedFd,
        into: &mut [&mut [u8]],
        lens: &mut [usize],
    ) -> usize {
        let pairs = self.headers.iter_mut().zip(&mut *into);
        let mut lists: ArrayVec<_, BATCH> = pairs.map(|(it, into)| scatter(it, into)).collect();
        let tried = batcher.read_scattered(tun, &mut lists, lens);
        drop(lists);
        for ((header, into), len) in self.headers.iter_mut().zip(into).zip(&mut lens[..tried]) {
            *len = shorten(header, into, *len, self.mode);
        }
        tried
    }

    /// As [`Batcher::write`]. It stops before a tunnel frame, which may need a second try.
    pub fn write_batch(
        &mut self,
        batcher: &mut Batcher,
        tun: BorrowedFd,
        frames: &[&[Span]],
        written: &mut [bool],
    ) -> usize {
        let lists: ArrayVec<_, BATCH> = (frames.iter().zip(&mut self.heads))
            .map_while(|(frame, head)| lengthen(frame, head, self.shift, self.mode))
            .map_while(|(parts, is_tunnel)| (!is_tunnel).then_some(parts))
            .collect();
        let frames: ArrayVec<_, BATCH> = lists.iter().map(Parts::as_slice).collect();
        batcher.write(tun, &frames, written)
    }
}

fn is_invalid(error: &io::Error) -> bool {
    error.raw_os_error() == Some(libc::EINVAL)
}

/// Where a read puts the header, and the packet.
fn scatter<'a>(header: &'a mut LongHeader, into: &'a mut [u8]) -> [IoSliceMut<'a>; 2] {
    [header.as_mut_bytes(), &mut into[OFFLOAD_LEN..]].map(IoSliceMut::new)
}

/// Completes the frame after a read of `len` bytes, and returns its length.
fn shorten(header: &mut LongHeader, frame: &mut [u8], len: usize, mode: Mode) -> usize {
    if mode == Mode::Ethernet {
        header.count_inserted_tag(frame);
    }
    frame[..OFFLOAD_LEN].copy_from_slice(&header.shortened());
    len.saturating_sub(EXTRA)
}

/// What to write in place of `frame`, and whether it is a tunnel frame.
#[inline]
fn lengthen<'a>(
    frame: &[Span<'a>],
    head: &'a mut Head,
    shift: u8,
    mode: Mode,
) -> Option<(Parts<'a>, bool)> {
    let mut parts = Parts::new();
    // A placeholder for the head, which is filled below.
    parts.push(Span::from(&[][..]));
    let mut len = EXTRA;
    for &span in frame {
        let room = &mut head[len..];
        len += span.size().min(room.len());
        if span.size() <= room.len() {
            span.copy_to(room);
        } else if room.is_empty() {
            parts.try_push(span).ok()?;
        } else {
            let mut rest = Cursor::from(span);
            let split = rest.read(room) && rest.advance(rest.remaining(), |it| parts.push(it));
            debug_assert!(split);
        }
    }
    let header = match mode {
        Mode::Ip => LongHeader::new(&head[EXTRA..len], shift)?,
        Mode::Ethernet => LongHeader::for_ethernet(&head[EXTRA..len])?,
    };
    head[..LongHeader::LEN].copy_from_slice(header.as_bytes());
    parts[0] = head[..len].into();
    Some((parts, header.is_tunnel()))
}
