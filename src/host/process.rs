//! Passing the TUN from one process to the next.

use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{env, io, mem};

use nix::fcntl::{FcntlArg, FdFlag, fcntl};

use super::systemd;

/// Tells a re-executed daemon the number of the TUN's descriptor.
const VARIABLE: &str = "RCTUN_TUN_FD";

/// The descriptor that [`reexec`] or systemd's store has passed to this process. Call this before
/// opening any TUN. Only the first call can return it.
pub fn inherited_tun() -> Option<OwnedFd> {
    static TAKEN: AtomicBool = AtomicBool::new(false);
    if TAKEN.swap(true, Ordering::Relaxed) {
        return None;
    }
    let passed = env::var(VARIABLE).ok().and_then(|number| number.parse().ok());
    let number = passed.or_else(systemd::stored).filter(|&number| is_tun(number))?;
    // SAFETY: it is open and a TUN. This process has opened none and takes it once, so nothing else
    // owns it.
    let fd = unsafe { OwnedFd::from_raw_fd(number) };
    fcntl(&fd, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC)).ok()?;
    Some(fd)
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

/// Starts this program afresh with the same arguments and process id, keeping only the TUN. That
/// is the one way to make librdmacm let go of the last RDMA device. Returns only on failure.
pub fn reexec(keeper: BorrowedFd) -> io::Error {
    // Unlike the original, a plain duplicate stays open across exec.
    let kept = match nix::unistd::dup(keeper) {
        Ok(kept) => kept,
        Err(errno) => return errno.into(),
    };
    // The path keeps the process's name, but leads nowhere once an upgrade has replaced the file.
    let program = env::current_exe().ok().filter(|path| path.exists());
    let mut arguments = env::args_os();
    Command::new(program.unwrap_or_else(|| "/proc/self/exe".into()))
        .arg0(arguments.next().unwrap_or_default())
        .args(arguments)
        .env(VARIABLE, kept.as_raw_fd().to_string())
        .env_remove("LISTEN_PID")
        .env_remove("LISTEN_FDS")
        .env_remove("LISTEN_FDNAMES")
        .exec()
}

#[cfg(test)]
mod tests {
    use super::super::Interface;
    use super::super::tests::{alone, desired, enter_namespace, ip};
    use super::*;

    #[test]
    fn the_interface_outlives_a_reexec() {
        if !alone(&[]) {
            return;
        }
        if env::var_os(VARIABLE).is_none() {
            enter_namespace();
            let mut interface = Interface::open("rct0", true, None).unwrap();
            interface.apply(&desired(&[], &[])).unwrap();
            let _queue = interface.queue().unwrap();
            panic!("{}", reexec(interface.keeper()));
        }
        let interface = Interface::open("rct0", true, inherited_tun()).unwrap();
        assert!(inherited_tun().is_none());
        assert!(ip("address").contains("198.51.100.1/25"));
        drop(interface);
        assert!(!ip("link").contains("rct0"));
    }

    #[test]
    fn a_descriptor_that_is_no_tun_is_left_alone() {
        if alone(&[(VARIABLE, "1")]) {
            assert!(inherited_tun().is_none());
        }
    }
}
