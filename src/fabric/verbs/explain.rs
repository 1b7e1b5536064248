//! Turns error numbers and status codes into a cause and a fix.

use std::net::SocketAddr;
use std::{fs, io};

use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};

use super::cm::CmEvent;
use super::sys;
use crate::fabric::Error;

/// InfiniBand's reasons for a rejection, which RoCE shares.
const REJECT_TIMEOUT: i32 = 4;
const REJECT_NO_LISTENER: i32 = 8;
const REJECT_STALE: i32 = 10;
const REJECT_BY_CONSUMER: i32 = 28;

pub const GAVE_UP: &str = "the peer gave up on the handshake";
const NO_LISTENER: &str = "nothing listens there; start rctun on the peer, and check its port";
const NO_ANSWER: &str = "the peer does not answer; check its RDMA device, and any firewall between \
                         (an iWARP card needs UDP port 3935 and the TCP ports that iwpmd picks)";
pub const ZERO_GUID_FIX: &str =
    "give this virtual function a MAC address or a GUID from its host, then rebind its driver";
const DEVICE_FIX: &str =
    "use an address of an interface that `rdma link` lists, or of IPoIB on InfiniBand";

pub fn not_on_device(address: SocketAddr) -> Error {
    Error::NoDevice(format!("{} is not on an RDMA device; {DEVICE_FIX}", address.ip()))
}

pub fn not_routed_by_device() -> String {
    format!("the route to the peer does not use an RDMA device; {DEVICE_FIX}")
}

/// Why an id has no device, although the kernel has bound it to `address`.
pub fn no_device_attached(address: SocketAddr) -> Error {
    match address.ip() {
        ip if ip.is_loopback() || ip.is_unspecified() => not_on_device(address),
        ip => Error::Other(format!(
            "the RDMA device of {ip} has a node GUID of zero, so rdma_cm cannot use it; \
             {ZERO_GUID_FIX}"
        )),
    }
}

/// Why binding to `address`, or listening there, failed.
pub fn listen(address: SocketAddr, error: io::Error) -> Error {
    match error.raw_os_error() {
        Some(libc::ENODEV | libc::ENOENT) => not_on_device(address),
        Some(libc::EADDRNOTAVAIL) => Error::NoDevice(format!(
            "no interface with an RDMA device has the address {}; {DEVICE_FIX}",
            address.ip()
        )),
        Some(libc::EADDRINUSE) => Error::Other(format!(
            "cannot listen on {address}: the port is taken (on iWARP, a TCP listener takes it \
             too); choose another port"
        )),
        _ => Error::call(format!("listen on {address}"), error),
    }
}

/// Why `action` failed, where it pins memory: a registration, or the queues of a card.
pub fn pinning(action: String, error: io::Error) -> Error {
    // A limit of zero gives EPERM.
    let short = matches!(error.raw_os_error(), Some(libc::ENOMEM | libc::EPERM));
    match getrlimit(Resource::RLIMIT_MEMLOCK) {
        Ok((limit, _)) if short && limit != RLIM_INFINITY => {
            let used = pinned().map(|used| format!(", with {} in use", size(used)));
            Error::LockedMemory(format!(
                "cannot {action}: the locked-memory limit is {}{}; set LimitMEMLOCK=infinity in \
                 the unit, give a container CAP_IPC_LOCK, or run `ulimit -l unlimited`",
                size(limit),
                used.unwrap_or_default()
            ))
        }
        _ => Error::call(action, error),
    }
}

/// The bytes that this process has pinned, if any.
fn pinned() -> Option<u64> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmPin:"))?;
    let kib: u64 = line.split_whitespace().next()?.parse().ok()?;
    (kib > 0).then_some(kib << 10)
}

pub fn size(bytes: u64) -> String {
    match bytes {
        ..0x10_0000 => format!("{} KiB", bytes.div_ceil(1 << 10)),
        _ => format!("{} MiB", bytes.div_ceil(1 << 20)),
    }
}

/// Why the call to `verb`, which is connect or accept, failed.
pub fn handshake(verb: &str, error: &io::Error) -> String {
    match error.raw_os_error() {
        Some(libc::ECONNREFUSED) => NO_LISTENER.into(),
        Some(libc::ETIMEDOUT) => NO_ANSWER.into(),
        _ => format!("cannot {verb}: {error}"),
    }
}

/// Whether a rejection came from the peer's daemon. One from its kernel has no data, or zeros.
pub fn is_from_daemon(rejection: &CmEvent) -> bool {
    (rejection.status == REJECT_BY_CONSUMER || rejection.status < 0)
        && rejection.data.first().is_some_and(|&byte| byte != 0)
}

/// Why the event ends its connection, if it does.
pub fn ending(event: &CmEvent) -> Option<String> {
    let error = io::Error::from_raw_os_error(event.status.saturating_abs());
    let errno = event.status.saturating_neg();
    Some(match event.kind {
        sys::RDMA_CM_EVENT_ADDR_ERROR => match errno {
            libc::ENODEV | libc::ENOENT | libc::EADDRNOTAVAIL => not_routed_by_device(),
            libc::ETIMEDOUT => "the peer does not answer ARP or neighbour discovery".into(),
            _ => format!("cannot resolve the peer's address: {error}"),
        },
        sys::RDMA_CM_EVENT_ROUTE_ERROR => {
            format!("cannot find a path: {error}; on InfiniBand, check the subnet manager")
        }
        sys::RDMA_CM_EVENT_REJECTED => match event.status {
            REJECT_NO_LISTENER => NO_LISTENER.into(),
            REJECT_TIMEOUT => GAVE_UP.into(),
            REJECT_STALE => {
                "the peer still remembers an earlier connection; a later try will work".into()
            }
            REJECT_BY_CONSUMER => "the peer refused the connection, and gave no reason".into(),
            _ if errno == libc::ECONNREFUSED => NO_LISTENER.into(),
            ..0 => format!("the peer refused the connection: {error}"),
            reason => format!("the peer's kernel refused the connection, for reason {reason}"),
        },
        sys::RDMA_CM_EVENT_UNREACHABLE => NO_ANSWER.into(),
        sys::RDMA_CM_EVENT_CONNECT_ERROR => {
            format!("the handshake failed, status {}", event.status)
        }
        sys::RDMA_CM_EVENT_DISCONNECTED => "the peer closed the connection".into(),
        sys::RDMA_CM_EVENT_ADDR_CHANGE => "the local address moved to another port".into(),
        sys::RDMA_CM_EVENT_DEVICE_REMOVAL => "the RDMA device was removed".into(),
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rejection(status: i32, data: &[u8]) -> CmEvent {
        let kind = sys::RDMA_CM_EVENT_REJECTED;
        CmEvent { kind, key: 1, status, data: data.to_vec(), request: None }
    }

    #[test]
    fn a_daemons_rejection_is_distinguished_from_a_kernels() {
        assert!(is_from_daemon(&rejection(REJECT_BY_CONSUMER, &[1, 0, 0])));
        assert!(is_from_daemon(&rejection(-libc::ECONNREFUSED, &[1])));
        assert!(!is_from_daemon(&rejection(REJECT_BY_CONSUMER, &[0; 148])));
        assert!(!is_from_daemon(&rejection(REJECT_STALE, &[1])));
        for no_listener in
            [rejection(REJECT_NO_LISTENER, &[0; 148]), rejection(-libc::ECONNREFUSED, &[])]
        {
            assert!(!is_from_daemon(&no_listener));
            assert_eq!(ending(&no_listener).unwrap(), NO_LISTENER);
        }
    }

    #[test]
    fn sizes_round_up() {
        assert_eq!([65_536, 8 << 20, (33 << 20) + 1].map(size), ["64 KiB", "8 MiB", "34 MiB"]);
    }
}
