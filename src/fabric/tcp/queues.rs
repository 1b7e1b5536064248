//! A lane's sockets behind one epoll descriptor, which acts as a completion queue.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::eventfd::{EfdFlags, EventFd};

use super::stream::{Completions, Stream};
use crate::fabric::{Cause, Completion, PostError, QueuePair, Queues, ReceiveRequest, SendRequest};

/// The token of `wake_fd`, which signals the completions that a post produces, since no socket does.
const WAKE: u64 = u64::MAX;

struct Adopted {
    stream: Box<Stream>,
    /// What epoll watches its socket for.
    interest: EpollFlags,
}

pub(super) struct TcpQueues {
    epoll: Epoll,
    wake_fd: EventFd,
    armed: bool,
    woken: bool,
    pairs: Vec<Option<Adopted>>,
    done: Completions,
}

impl TcpQueues {
    pub fn new(entries: usize) -> nix::Result<Self> {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        let wake_fd = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
        epoll.add(&wake_fd, EpollEvent::new(EpollFlags::EPOLLIN, WAKE))?;
        let done = Completions::with_capacity(entries);
        Ok(Self { epoll, wake_fd, armed: false, woken: false, pairs: Vec::new(), done })
    }

    /// Runs `action` on a stream, then updates the events that epoll watches its socket for.
    fn with_stream<T>(
        &mut self,
        index: usize,
        action: impl FnOnce(&mut Stream, &mut Completions) -> T,
    ) -> T {
        let Adopted { stream, interest } = self.pairs[index].as_mut().expect("an adopted index");
        let result = action(stream, &mut self.done);
        let mut wanted = EpollFlags::empty();
        if stream.open && !stream.has_failed() {
            wanted = EpollFlags::EPOLLIN;
            wanted.set(EpollFlags::EPOLLOUT, stream.has_sends());
        }
        if wanted != *interest {
            let mut event = EpollEvent::new(wanted, index as u64);
            let changed = match (interest.is_empty(), wanted.is_empty()) {
                (true, _) => self.epoll.add(&stream.socket, event),
                (_, true) => self.epoll.delete(&stream.socket),
                _ => self.epoll.modify(&stream.socket, &mut event),
            };
            match changed {
                Ok(()) => *interest = wanted,
                Err(error) => stream.fail(Cause::Other(error.desc())),
            }
        }
        stream.flush(&mut self.done);
        result
    }

    /// Queues a chain up to its first bad request, and writes what can be written.
    fn post<T>(
        &mut self,
        index: usize,
        chain: &[T],
        queue: impl Fn(&mut Stream, &T) -> nix::Result<()>,
    ) -> Result<(), PostError> {
        let before = self.done.len();
        let result = self.with_stream(index, |stream, done| {
            // Sends that are already waiting mean a full socket, and epoll reports when it has room.
            let blocked = stream.has_sends();
            let result = chain.iter().enumerate().try_for_each(|(posted, request)| {
                queue(stream, request).map_err(|error| PostError { posted, source: error.into() })
            });
            if !blocked {
                stream.write(done);
            }
            result
        });
        if self.armed && self.done.len() > before {
            self.armed = false;
            self.woken |= self.wake_fd.write(1).is_ok();
        }
        result
    }
}

// SAFETY: a stream touches posted memory only during a call to these queues, serves its requests in
// order, and forgets each when it completes it.
unsafe impl Queues for TcpQueues {
    fn adopt(&mut self, index: usize, pair: QueuePair) {
        let stream = pair.downcast();
        self.pairs.resize_with(self.pairs.len().max(index + 1), || None);
        self.pairs[index] = Some(Adopted { stream, interest: EpollFlags::empty() });
        self.with_stream(index, |_, _| ());
    }

    fn release(&mut self, index: usize) -> QueuePair {
        self.with_stream(index, |stream, _| stream.open = false);
        let Adopted { stream, .. } = self.pairs[index].take().expect("an adopted index");
        QueuePair { max_inline: 0, object: stream }
    }

    unsafe fn post_send(&mut self, index: usize, sends: &[SendRequest]) -> Result<(), PostError> {
        // SAFETY: the stream has the same requirements as this function.
        self.post(index, sends, |stream, send| unsafe { stream.queue_send(send) })
    }

    unsafe fn post_receive(
        &mut self,
        index: usize,
        receives: &[ReceiveRequest],
    ) -> Result<(), PostError> {
        // SAFETY: the stream has the same requirements as this function.
        self.post(index, receives, |stream, receive| unsafe { stream.queue_receive(receive) })
    }

    fn poll(&mut self, into: &mut Vec<Completion>, max: usize) -> io::Result<()> {
        let mut events = [EpollEvent::empty(); 16];
        let mut ready = 0;
        if self.done.len() < max {
            ready = match self.epoll.wait(&mut events, EpollTimeout::ZERO) {
                Err(nix::Error::EINTR) => 0,
                result => result?,
            };
        }
        for event in events[..ready].iter().filter(|event| event.data() != WAKE) {
            let index = event.data().try_into().expect("the token was an index");
            self.with_stream(index, |stream, done| {
                if event.events() != EpollFlags::EPOLLOUT {
                    stream.read(done);
                }
                if event.events().contains(EpollFlags::EPOLLOUT) {
                    stream.write(done);
                }
            });
        }
        into.extend(self.done.drain(..max.min(self.done.len())));
        Ok(())
    }

    fn arm(&mut self) -> io::Result<()> {
        self.armed = true;
        Ok(())
    }

    fn acknowledge(&mut self) {
        if self.woken {
            self.woken = self.wake_fd.read().is_err();
        }
    }

    fn fd(&self) -> BorrowedFd<'_> {
        self.epoll.0.as_fd()
    }

    fn moderate(&mut self, _count: u16, _micros: u16) -> bool {
        false
    }
}
