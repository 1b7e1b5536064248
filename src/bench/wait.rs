//! Every wait of a test has an end.

use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::{Error, PATIENCE, Result};

#[derive(Clone, Copy)]
pub struct Deadline(Instant);

impl Deadline {
    /// For what should be over within `expected`.
    pub fn patient(expected: Duration) -> Self {
        Self::within(expected + PATIENCE)
    }

    pub fn within(limit: Duration) -> Self {
        Self(Instant::now() + limit)
    }

    /// The time left, which is never zero.
    pub fn left(self) -> Result<Duration> {
        let left = self.0.saturating_duration_since(Instant::now());
        if left.is_zero() { Err(Error::Late) } else { Ok(left) }
    }
}

/// Sleeps until one of `fds` is readable or `limit` has passed, and says which one is.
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
