//! The process's resource limits.

use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit, setrlimit};

/// Raises the soft limits on descriptors and locked memory to the hard ones. Where a limit stays
/// too low, the call that meets it reports that.
pub fn raise() {
    for resource in [Resource::RLIMIT_NOFILE, Resource::RLIMIT_MEMLOCK] {
        let _ = getrlimit(resource).and_then(|(_, hard)| setrlimit(resource, hard, hard));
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
