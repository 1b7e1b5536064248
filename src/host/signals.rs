//! Signals, as a descriptor to wait on.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::backend::SignalDelivery;
use signal_hook::iterator::exfiltrator::SignalOnly;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Signal {
    /// SIGTERM or SIGINT.
    Stop,
    /// SIGHUP.
    Reload,
}

/// Catches the daemon's signals on whichever thread they arrive. Readable while one is pending.
#[derive(Debug)]
pub struct Signals(SignalDelivery<UnixStream, SignalOnly>);

impl Signals {
    pub fn new() -> io::Result<Self> {
        let (read, write) = UnixStream::pair()?;
        SignalDelivery::with_pipe(read, write, SignalOnly, [SIGTERM, SIGINT, SIGHUP]).map(Self)
    }

    /// The signals since the last call. Repeats of one are merged.
    pub fn pending(&mut self) -> impl Iterator<Item = Signal> + use<> {
        self.0.pending().map(|signal| if signal == SIGHUP { Signal::Reload } else { Signal::Stop })
    }
}

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.get_read().as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::super::tests::{alone, readable};
    use super::*;

    #[test]
    fn signals_arrive_through_the_descriptor() {
        if !alone() {
            return;
        }
        let mut signals = Signals::new().unwrap();
        for (number, signal) in
            [(SIGHUP, Signal::Reload), (SIGTERM, Signal::Stop), (SIGINT, Signal::Stop)]
        {
            assert!(!readable(&signals, 0));
            signal_hook::low_level::raise(number).unwrap();
            assert!(readable(&signals, 10));
            assert_eq!(signals.pending().collect::<Vec<_>>(), [signal]);
        }
    }
}
