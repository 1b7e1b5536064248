//! A channel between threads whose receiver can sleep in `poll`.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, mpsc};

use nix::sys::eventfd::{EfdFlags, EventFd};

/// The receiving end. Each send makes its descriptor readable.
pub struct Mailbox<T> {
    receiver: mpsc::Receiver<T>,
    sender: Sender<T>,
}

pub struct Sender<T>(Arc<(mpsc::Sender<T>, Bell)>);

impl<T> Clone for Sender<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> Mailbox<T> {
    pub fn new() -> io::Result<Self> {
        let (sender, receiver) = mpsc::channel();
        Ok(Self { receiver, sender: Sender(Arc::new((sender, Bell::new()?))) })
    }

    pub fn sender(&self) -> Sender<T> {
        self.sender.clone()
    }

    /// How many of the senders that it has given out still exist.
    pub fn senders(&self) -> usize {
        Arc::strong_count(&self.sender.0) - 1
    }

    pub fn send(&self, message: T) {
        self.sender.send(message);
    }

    /// The next message. This makes no system call.
    pub fn take(&self) -> Option<T> {
        self.receiver.try_recv().ok()
    }

    /// Makes the descriptor unreadable until the next send. Take all messages after this.
    pub fn acknowledge(&self) {
        self.sender.0.1.acknowledge();
    }
}

impl<T> AsFd for Mailbox<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.sender.0.1.as_fd()
    }
}

impl<T> Sender<T> {
    /// Drops the message if the mailbox is gone, which happens only while the daemon stops.
    pub fn send(&self, message: T) {
        let (sender, bell) = &*self.0;
        if sender.send(message).is_ok() {
            bell.ring();
        }
    }
}

/// Wakes a thread that sleeps in `poll`, without a message. Ringing allocates nothing.
#[derive(Clone)]
pub struct Bell(Arc<EventFd>);

impl Bell {
    pub fn new() -> io::Result<Self> {
        Ok(Self(Arc::new(EventFd::from_flags(EfdFlags::EFD_NONBLOCK | EfdFlags::EFD_CLOEXEC)?)))
    }

    pub fn ring(&self) {
        // This fails only when the counter is full, and then it is readable already.
        let _ = self.0.write(1);
    }

    /// Makes the descriptor unreadable until the next ring.
    pub fn acknowledge(&self) {
        let _ = self.0.read();
    }
}

impl AsFd for Bell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
