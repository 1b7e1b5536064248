//! The process's resource limits.

use std::os::fd::{BorrowedFd, FromRawFd, OwnedFd};

use nix::fcntl::{FcntlArg, fcntl};
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit, setrlimit};

/// Raises the soft limits on descriptors and locked memory to the hard ones. Where a limit stays
/// too low, the call that meets it reports that.
pub fn raise() {
    for resource in [Resource::RLIMIT_NOFILE, Resource::RLIMIT_MEMLOCK] {
        let _ = getrlimit(resource).and_then(|(_, hard)| setrlimit(resource, hard, hard));
    }
}

/// Makes room for thousands of descriptors. Once a process has threads, each doubling of its table
/// waits for an RCU grace period, which would hold up connections for tens of milliseconds.
pub fn reserve_descriptors(any: BorrowedFd) {
    const ROOM: u64 = 16_384;
    let room = getrlimit(Resource::RLIMIT_NOFILE).map_or(0, |(soft, _)| soft.min(ROOM));
    let highest = room.saturating_sub(1).try_into().unwrap_or(0);
    if let Ok(copy) = fcntl(any, FcntlArg::F_DUPFD_CLOEXEC(highest)) {
        // SAFETY: the descriptor was just made, and nothing else knows it.
        drop(unsafe { OwnedFd::from_raw_fd(copy) });
    }
}

/// The soft limit on locked memory in bytes, if there is one.
pub fn locked_memory() -> Option<u64> {
    let (soft, _) = getrlimit(Resource::RLIMIT_MEMLOCK).ok()?;
    (soft != RLIM_INFINITY).then_some(soft)
}

#[cfg(test)]
mod tests {
    use super::super::tests::alone;
    use super::*;

    #[test]
    fn soft_limits_rise_to_the_hard_ones() {
        if !alone() {
            return;
        }
        setrlimit(Resource::RLIMIT_MEMLOCK, 4096, 65_536).unwrap();
        setrlimit(Resource::RLIMIT_NOFILE, 100, 200).unwrap();
        assert_eq!(locked_memory(), Some(4096));
        raise();
        assert_eq!(locked_memory(), Some(65_536));
        assert_eq!(getrlimit(Resource::RLIMIT_NOFILE), Ok((200, 200)));
    }
}
