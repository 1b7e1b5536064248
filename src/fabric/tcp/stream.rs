//! A socket that acts as a queue pair: it writes sends as frames, and reads frames into receives.

use std::collections::VecDeque;
use std::io::{self, IoSlice, IoSliceMut, Read};
use std::net::Shutdown;
use std::sync::Arc;

use arrayvec::ArrayVec;
use nix::errno::Errno;
use socket2::Socket;

use super::MAX_ENTRIES;
use crate::buffer::Sge;
use crate::fabric::{
    Capacity, Cause, Completion, MAX_CHAIN, PairObject, ReceiveRequest, SendOp, SendRequest,
};

/// A frame's length, big-endian.
const PREFIX: usize = 4;

/// How far a read goes past the end of the current frame. This fetches the next prefix and any
/// small frames, so that they need no system call of their own.
const LOOKAHEAD: usize = 512;

/// The most reads of one socket per poll, so that others are served and data is used while cached.
const READS_PER_POLL: usize = 8;

pub(super) type Completions = VecDeque<Completion>;

/// The frame that is being read into the oldest receive.
struct Incoming {
    len: u32,
    missing: usize,
}

pub(super) struct Stream {
    pub socket: Arc<Socket>,
    /// False while the control thread still has to read the peer's acceptance.
    pub open: bool,
    capacity: Capacity,
    error: Option<Cause>,
    sends: VecDeque<SendRequest>,
    /// How much of the oldest send's frame the socket has taken.
    written: usize,
    /// Each receive's id, and how many of `entries` belong to it.
    receives: VecDeque<(u64, usize)>,
    /// The unfilled part of each receive.
    entries: VecDeque<Sge>,
    incoming: Option<Incoming>,
    /// Between reads this holds at most part of a prefix.
    ahead: [u8; LOOKAHEAD],
    ahead_len: usize,
}

impl PairObject for Stream {}

impl Stream {
    pub fn new(socket: Arc<Socket>, open: bool, capacity: Capacity) -> Self {
        Self {
            socket,
            open,
            capacity,
            error: None,
            sends: VecDeque::with_capacity(capacity.sends),
            written: 0,
            receives: VecDeque::with_capacity(capacity.receives),
            entries: VecDeque::with_capacity(capacity.receives * capacity.receive_entries),
            incoming: None,
            ahead: [0; LOOKAHEAD],
            ahead_len: 0,
        }
    }

    pub fn has_failed(&self) -> bool {
        self.error.is_some()
    }

    pub fn has_sends(&self) -> bool {
        !self.sends.is_empty()
    }

    /// # Safety
    /// As for [`Queues::post_send`](crate::fabric::Queues::post_send).
    pub unsafe fn queue_send(&mut self, send: &SendRequest) -> nix::Result<()> {
        if send.op != SendOp::Send || send.inline || send.data.length == 0 {
            return Err(nix::Error::EINVAL);
        }
        if self.sends.len() == self.capacity.sends {
            return Err(nix::Error::ENOMEM);
        }
        self.sends.push_back(*send);
        self.open = true;
        Ok(())
    }

    /// # Safety
    /// As for [`Queues::post_receive`](crate::fabric::Queues::post_receive).
    pub unsafe fn queue_receive(&mut self, receive: &ReceiveRequest) -> nix::Result<()> {
        if receive.entries.len() > self.capacity.receive_entries {
            return Err(nix::Error::EINVAL);
        }
        if self.receives.len() == self.capacity.receives {
            return Err(nix::Error::ENOMEM);
        }
        self.receives.push_back((receive.wr_id, receive.entries.len()));
        self.entries.extend(receive.entries);
        Ok(())
    }

    /// Shuts the socket down, so that the control threads on both sides get an event.
    pub fn fail(&mut self, error: Cause) {
        self.error.get_or_insert(error);
        // A socket that the peer has reset is shut down already.
        let _ = self.socket.shutdown(Shutdown::Both);
    }

    /// Completes all posted work with the error, if there is one.
    pub fn flush(&mut self, done: &mut Completions) {
        let error @ Some(_) = self.error else { return };
        let receives = self.receives.drain(..).map(|(wr_id, _)| wr_id);
        let ids = receives.chain(self.sends.drain(..).map(|send| send.wr_id));
        done.extend(ids.map(|wr_id| Completion { error, ..success(wr_id, 0) }));
        self.entries.clear();
    }

    /// Writes sends until none is left or the socket is full.
    pub fn write(&mut self, done: &mut Completions) {
        while self.has_sends() && !self.has_failed() {
            let chain = || self.sends.iter().take(MAX_CHAIN).map(|send| send.data);
            let prefixes: ArrayVec<_, MAX_CHAIN> =
                chain().map(|data| data.length.to_be_bytes()).collect();
            let mut slices = ArrayVec::<_, { 2 * MAX_CHAIN }>::new();
            for (data, prefix) in chain().zip(&prefixes) {
                // SAFETY: a posted send is readable and unchanged until it completes.
                let body =
                    unsafe { std::slice::from_raw_parts(data.as_ptr(), data.length as usize) };
                slices.extend([IoSlice::new(prefix), IoSlice::new(body)]);
            }
            let mut unwritten = &mut slices[..];
            IoSlice::advance_slices(&mut unwritten, self.written);
            match self.socket.send_vectored_with_flags(unwritten, libc::MSG_NOSIGNAL) {
                Ok(len) => self.written += len,
                Err(error) => return self.on_io_error(&error),
            }
            for _ in &prefixes {
                let send = self.sends[0];
                let frame = PREFIX + send.data.length as usize;
                let Some(rest) = self.written.checked_sub(frame) else { return };
                self.written = rest;
                self.sends.pop_front();
                done.extend(send.signalled.then(|| success(send.wr_id, 0)));
            }
        }
    }

    /// Reads frames until the socket is empty, or [`READS_PER_POLL`] is reached.
    pub fn read(&mut self, done: &mut Completions) {
        for _ in 0..READS_PER_POLL {
            let missing = self.incoming.as_ref().map_or(0, |frame| frame.missing);
            let wanted = missing + LOOKAHEAD - self.ahead_len;
            let len = match self.read_once(missing) {
                Ok(0) => return self.fail(Cause::Other("the peer closed the connection")),
                Ok(len) => len,
                Err(error) => return self.on_io_error(&error),
            };
            self.ahead_len += len.saturating_sub(missing);
            self.advance(len.min(missing), done);
            if let Err(error) = self.unpack_ahead(done) {
                return self.fail(Cause::Other(error));
            }
            if len < wanted {
                return;
            }
        }
    }

    fn read_once(&mut self, missing: usize) -> io::Result<usize> {
        let mut slices = ArrayVec::<_, { MAX_ENTRIES + 1 }>::new();
        slices.extend(unfilled(&mut self.entries, missing).map(IoSliceMut::new));
        slices.push(IoSliceMut::new(&mut self.ahead[self.ahead_len..]));
        (&*self.socket).read_vectored(&mut slices)
    }

    /// Moves what was read ahead into the receives that it belongs in.
    fn unpack_ahead(&mut self, done: &mut Completions) -> Result<(), &'static str> {
        let mut at = 0;
        while let Some((prefix, rest)) = self.ahead[at..self.ahead_len].split_first_chunk() {
            let len = u32::from_be_bytes(*prefix);
            let &(_, own) = self.receives.front().ok_or("a message came with no receive posted")?;
            let space: u64 = self.entries.range(..own).map(|entry| u64::from(entry.length)).sum();
            if len == 0 || u64::from(len) > space {
                return Err("a message was empty, or longer than its receive");
            }
            let mut body = &rest[..rest.len().min(len as usize)];
            let copied = body.len();
            for part in unfilled(&mut self.entries, copied) {
                part.copy_from_slice(&body[..part.len()]);
                body = &body[part.len()..];
            }
            at += PREFIX + copied;
            self.incoming = Some(Incoming { len, missing: len as usize });
            self.advance(copied, done);
        }
        self.ahead.copy_within(at..self.ahead_len, 0);
        self.ahead_len -= at;
        Ok(())
    }

    /// Notes that `len` more bytes of the incoming frame are in place.
    fn advance(&mut self, mut len: usize, done: &mut Completions) {
        let Some(frame) = &mut self.incoming else { return };
        frame.missing -= len;
        if frame.missing == 0 {
            let (wr_id, own) = self.receives.pop_front().expect("a frame has a receive");
            self.entries.drain(..own);
            done.push_back(success(wr_id, frame.len));
            self.incoming = None;
            return;
        }
        for entry in self.entries.iter_mut().take(self.receives[0].1) {
            let part = len.min(entry.length as usize);
            *entry = Sge::new(entry.addr + part as u64, entry.length as usize - part, entry.lkey);
            len -= part;
        }
    }

    fn on_io_error(&mut self, error: &io::Error) {
        match error.kind() {
            io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted => {}
            io::ErrorKind::TimedOut => self.fail(Cause::Unacknowledged),
            _ => self.fail(Cause::Other(Errno::from_raw(error.raw_os_error().unwrap_or(0)).desc())),
        }
    }
}

/// The next `len` empty bytes of the posted receives, as at most one slice for each entry.
fn unfilled(entries: &mut VecDeque<Sge>, mut len: usize) -> impl Iterator<Item = &mut [u8]> {
    entries.iter().filter(|entry| entry.length > 0).map_while(move |entry| {
        let part = len.min(entry.length as usize);
        len -= part;
        // SAFETY: nobody else touches a posted receive, and its list is borrowed exclusively.
        (part > 0).then(|| unsafe { std::slice::from_raw_parts_mut(entry.as_ptr(), part) })
    })
}

fn success(wr_id: u64, byte_len: u32) -> Completion {
    Completion { wr_id, vendor_code: 0, error: None, byte_len, immediate: None }
}
