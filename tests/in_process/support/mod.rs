//! What the tests share.

#[allow(unsafe_code, reason = "an allocator cannot be written without")]
pub mod allocations;
pub mod cluster;
#[allow(unsafe_code, reason = "it posts work to a fabric")]
pub mod endpoint;
pub mod host;
pub mod puppet;
pub mod tun;

use std::net::IpAddr;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

pub fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

/// Tries until `attempt` gives something, and fails the test if that takes very long.
#[track_caller]
pub fn eventually<T>(what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(30);
    loop {
        if let Some(result) = attempt() {
            return result;
        }
        assert!(Instant::now() < deadline, "waited in vain for {what}");
        std::thread::yield_now();
    }
}

/// Whether `fd` becomes readable within `millis`.
pub fn readable(fd: BorrowedFd, millis: u16) -> bool {
    poll(&mut [PollFd::new(fd, PollFlags::POLLIN)], PollTimeout::from(millis)).unwrap() > 0
}

/// Bytes that differ from seed to seed, and repeat at no power of two.
pub fn pattern(seed: usize, len: usize) -> Vec<u8> {
    let mut period = [0; 251];
    fastrand::Rng::with_seed(seed as u64).fill(&mut period);
    let mut bytes = period.repeat(len.div_ceil(period.len()));
    bytes.truncate(len);
    bytes
}
