//! A channel whose receiver can sleep in `poll`.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, mpsc};

use nix::sys::eventfd::{EfdFlags, EventFd};

pub fn channel<T>() -> io::Result<(Outbox<T>, Inbox<T>)> {
    let bell = Arc::new(EventFd::from_flags(EfdFlags::EFD_NONBLOCK | EfdFlags::EFD_CLOEXEC)?);
    let (sender, receiver) = mpsc::channel();
    Ok((Outbox { sender, bell: bell.clone() }, Inbox { receiver, bell }))
}

pub struct Outbox<T> {
    sender: mpsc::Sender<T>,
    bell: Arc<EventFd>,
}

impl<T> Clone for Outbox<T> {
    fn clone(&self) -> Self {
        Self { sender: self.sender.clone(), bell: self.bell.clone() }
    }
}

impl<T> Outbox<T> {
    /// A message to a receiver that has gone is dropped: that happens only on the way out.
    pub fn send(&self, message: T) {
        if self.sender.send(message).is_ok() {
            // This fails only when the counter is full, and then the bell is ringing anyway.
            let _ = self.bell.write(1);
        }
    }
}

pub struct Inbox<T> {
    receiver: mpsc::Receiver<T>,
    bell: Arc<EventFd>,
}

impl<T> Inbox<T> {
    /// The next message. It makes no system call.
    pub fn take(&self) -> Option<T> {
        self.receiver.try_recv().ok()
    }

    /// Makes the descriptor unreadable until the next send. Take the messages after this.
    pub fn acknowledge(&self) {
        let _ = self.bell.read();
    }
}

impl<T> AsFd for Inbox<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }
}
