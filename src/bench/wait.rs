//! Deadlines, so that no test waits for ever.

use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::{Error, Result, STALL_TIMEOUT};

#[derive(Clone, Copy)]
pub struct Deadline(Instant);

impl Deadline {
    /// Allows [`STALL_TIMEOUT`] more than `expected`.
    pub fn with_margin(expected: Duration) -> Self {
        Self::within(expected + STALL_TIMEOUT)
    }

    pub fn within(limit: Duration) -> Self {
        Self(Instant::now() + limit)
    }

    /// The time left, which is never zero.
    pub fn left(self) -> Result<Duration> {
        let left = self.0.saturating_duration_since(Instant::now());
        if left.is_zero() { Err(Error::Timeout) } else { Ok(left) }
    }
}

/// Sleeps until one of `fds` is readable or `limit` has passed, and returns its index.
pub fn first_readable<'a>(
    fds: impl IntoIterator<Item = BorrowedFd<'a>>,
    limit: Duration,
) -> Result<Option<usize>> {
    let mut fds: Vec<_> = fds.into_iter().map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
    match poll(&mut fds, PollTimeout::try_from(limit).unwrap_or(PollTimeout::MAX)) {
        Ok(_) | Err(nix::Error::EINTR) => Ok(fds.iter().position(|fd| fd.any() == Some(true))),
        Err(error) => Err(Error::Io(error.into())),
    }
}
