//! Notifications to systemd, and its descriptor store. A failure to notify is only logged.

use std::io;
use std::os::fd::{BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use sd_notify::NotifyState;

/// The name of the TUN's descriptor in the store.
const STORED: &str = "tun";

/// Start-up, or a reload, is over.
pub fn ready() {
    notify(&[NotifyState::Ready]);
}

/// Sets the line that `systemctl status` shows.
pub fn status(line: &str) {
    // A line break would start another assignment.
    notify(&[NotifyState::Status(&line.replace(char::is_control, " "))]);
}

/// A reload begins. [`ready`] ends it, whatever its outcome.
pub fn reloading() {
    let now = NotifyState::monotonic_usec_now();
    report(now.and_then(|now| sd_notify::notify(&[NotifyState::Reloading, now])));
}

pub fn stopping() {
    notify(&[NotifyState::Stopping]);
}

/// How often to call [`ping_watchdog`], if at all.
pub fn watchdog_interval() -> Option<Duration> {
    sd_notify::watchdog_enabled().map(|timeout| timeout / 2)
}

pub fn ping_watchdog() {
    notify(&[NotifyState::Watchdog]);
}

/// Puts the TUN's descriptor in systemd's descriptor store, in place of any earlier one. systemd
/// hands it to the next process after a restart or a crash, and closes it on a stop.
pub fn store(keeper: BorrowedFd) {
    let name = NotifyState::FdName(STORED);
    notify(&[NotifyState::FdStoreRemove, name.clone()]);
    report(sd_notify::notify_with_fds(&[NotifyState::FdStore, name], &[keeper]));
}

/// The TUN descriptor that systemd's store has passed to this process. Call this before opening
/// any TUN. Only the first call can return it.
pub fn inherited_tun() -> Option<OwnedFd> {
    static TAKEN: AtomicBool = AtomicBool::new(false);
    if TAKEN.swap(true, Ordering::Relaxed) {
        return None;
    }
    let (number, _) = sd_notify::listen_fds_with_names().ok()?.find(|(_, name)| name == STORED)?;
    if !is_tun(number) {
        return None;
    }
    // SAFETY: it is open and a TUN. This process has opened none and takes it once, so nothing else
    // owns it.
    Some(unsafe { OwnedFd::from_raw_fd(number) })
}

fn is_tun(number: RawFd) -> bool {
    // SAFETY: zero is valid for a stat. fstat writes only to it, and fails on a closed descriptor.
    unsafe {
        let mut stat: libc::stat = std::mem::zeroed();
        libc::fstat(number, &mut stat) == 0
            && stat.st_mode & libc::S_IFMT == libc::S_IFCHR
            && stat.st_rdev == libc::makedev(10, 200)
    }
}

fn notify(states: &[NotifyState]) {
    report(sd_notify::notify(states));
}

fn report(outcome: io::Result<()>) {
    if let Err(error) = outcome {
        log::debug!("cannot notify systemd: {error}");
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;
    use std::os::unix::net::UnixDatagram;

    use super::super::tests::alone_after;
    use super::*;

    #[test]
    fn messages_follow_the_protocol() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("notify");
        if !alone_after(&format!("export NOTIFY_SOCKET='{}'", path.display())) {
            return;
        }
        let manager = UnixDatagram::bind(std::env::var_os("NOTIFY_SOCKET").unwrap()).unwrap();
        manager.set_nonblocking(true).unwrap();
        let next = || {
            let mut message = [0; 100];
            let len = manager.recv(&mut message).unwrap();
            String::from_utf8(message[..len].to_vec()).unwrap()
        };
        status("peer a\nREADY=1");
        assert_eq!(next(), "STATUS=peer a READY=1\n");
        reloading();
        assert!(next().starts_with("RELOADING=1\nMONOTONIC_USEC="));
        store(io::stdin().as_fd());
        assert_eq!([next(), next()], ["FDSTOREREMOVE=1\nFDNAME=tun\n", "FDSTORE=1\nFDNAME=tun\n"]);
    }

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
