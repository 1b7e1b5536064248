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

pub struct Sender<T>(Arc<(mpsc::Sender<T>, EventFd)>);

impl<T> Mailbox<T> {
    pub fn new() -> io::Result<Self> {
        let signal = EventFd::from_flags(EfdFlags::EFD_NONBLOCK | EfdFlags::EFD_CLOEXEC)?;
        let (sender, receiver) = mpsc::channel();
        Ok(Self { receiver, sender: Sender(Arc::new((sender, signal))) })
    }

    pub fn sender(&self) -> Sender<T> {
        Sender(self.sender.0.clone())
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
        let _ = self.sender.0.1.read();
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
        let (sender, signal) = &*self.0;
        if sender.send(message).is_ok() {
            // This fails only when the counter is full, and then it is readable already.
            let _ = signal.write(1);
        }
    }
}
