//! The process's resource limits.

use std::os::fd::{BorrowedFd, FromRawFd, OwnedFd};
use std::path::Path;

use nix::fcntl::{FcntlArg, fcntl};
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit, setrlimit};

use super::sysfs::read;

/// The bit of `CAP_IPC_LOCK`, which lifts the locked-memory limit.
const IPC_LOCK: u64 = 1 << 14;

/// Raises the soft limits on descriptors and locked memory to the hard ones. If a limit is still
/// too low, the call that later exceeds it reports the error.
pub fn raise() {
    for resource in [Resource::RLIMIT_NOFILE, Resource::RLIMIT_MEMLOCK] {
        let _ = getrlimit(resource).and_then(|(_, hard)| setrlimit(resource, hard, hard));
    }
}

/// Gives the system the free pages in the middle of the heap, which glibc otherwise keeps.
pub fn return_freed_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the call has no requirements, and touches no memory that is in use.
    unsafe {
        libc::malloc_trim(0)
    };
}

/// Grows the descriptor table in advance. Once a process has threads, each doubling of its table
/// waits for an RCU grace period, which would hold up connections for tens of milliseconds.
pub fn reserve_descriptors(any: BorrowedFd) {
    const ROOM: u64 = 16_384;
    let room = getrlimit(Resource::RLIMIT_NOFILE).map_or(0, |(soft, _)| soft.min(ROOM));
    let highest = room.saturating_sub(1).try_into().unwrap_or(0);
    if let Ok(copy) = fcntl(any, FcntlArg::F_DUPFD_CLOEXEC(highest)) {
        // SAFETY: the descriptor was just made, and nothing else owns it.
        drop(unsafe { OwnedFd::from_raw_fd(copy) });
    }
}

/// The soft limit on locked memory in bytes, if there is one.
pub fn locked_memory() -> Option<u64> {
    let (soft, _) = getrlimit(Resource::RLIMIT_MEMLOCK).ok()?;
    (soft != RLIM_INFINITY).then_some(soft)
}

/// The bytes that `process`, a number or `self`, may lock. No limit is `u64::MAX`.
/// It is the hard limit, as the daemon raises the soft one. `root` holds `proc`.
pub fn lockable_by(root: &Path, process: &str) -> Option<u64> {
    let field = |file: &str, label: &str, column| {
        let text = read(root.join("proc").join(process).join(file))?;
        let rest = text.lines().find_map(|line| line.strip_prefix(label))?;
        rest.split_whitespace().nth(column).map(str::to_owned)
    };
    let capabilities = u64::from_str_radix(&field("status", "CapEff:", 0)?, 16).ok()?;
    match field("limits", "Max locked memory", 1)?.as_str() {
        limit if limit == "unlimited" || capabilities & IPC_LOCK != 0 => Some(u64::MAX),
        limit => limit.parse().ok(),
    }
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
