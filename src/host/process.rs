//! What this process inherits from the one before it.

use std::mem;
use std::os::fd::{FromRawFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicBool, Ordering};

use super::systemd;

/// The TUN descriptor that systemd's store has passed to this process. Call this before opening
/// any TUN. Only the first call can return it.
pub fn inherited_tun() -> Option<OwnedFd> {
    static TAKEN: AtomicBool = AtomicBool::new(false);
    if TAKEN.swap(true, Ordering::Relaxed) {
        return None;
    }
    let number = systemd::stored().filter(|&number| is_tun(number))?;
    // SAFETY: it is open and a TUN. This process has opened none and takes it once, so nothing else
    // owns it.
    Some(unsafe { OwnedFd::from_raw_fd(number) })
}

fn is_tun(number: RawFd) -> bool {
    // SAFETY: zero is valid for a stat. fstat writes only to it, and fails on a closed descriptor.
    unsafe {
        let mut stat: libc::stat = mem::zeroed();
        libc::fstat(number, &mut stat) == 0
            && stat.st_mode & libc::S_IFMT == libc::S_IFCHR
            && stat.st_rdev == libc::makedev(10, 200)
    }
}

#[cfg(test)]
mod tests {
    use super::super::tests::alone_after;
    use super::*;

    /// What systemd does before it starts a service, short of opening the descriptor.
    const STORE: &str = "export LISTEN_PID=$$ LISTEN_FDS=1 LISTEN_FDNAMES=tun";

    #[test]
    fn a_stored_descriptor_is_taken_once() {
        if alone_after(&format!("{STORE}; exec 3<>/dev/net/tun")) {
            assert!(inherited_tun().is_some());
            assert!(inherited_tun().is_none());
        }
    }

    #[test]
    fn a_descriptor_that_is_no_tun_is_left_alone() {
        if alone_after(&format!("{STORE}; exec 3</dev/null")) {
            assert!(inherited_tun().is_none());
        }
    }
}
