//! The rate of this machine's time-stamp counter, which an emulated guest reads as its own.
//!
//! Left to itself, a guest's kernel measures the rate against an emulated timer while it boots. On
//! a busy machine that can go so wrong that its clock runs ten times too fast.

use std::sync::LazyLock;
use std::thread::sleep;
use std::time::{Duration, Instant};

pub(crate) static KILOHERTZ: LazyLock<u128> = LazyLock::new(|| {
    let (start, first) = reading();
    sleep(Duration::from_millis(100));
    let (end, last) = reading();
    u128::from(last - first) * 1_000_000 / (end - start).as_nanos()
});

/// The time and the counter at one moment: of several tries, the least interrupted.
fn reading() -> (Instant, u64) {
    let tries = (0..16).map(|_| {
        let (before, count) = (Instant::now(), counter());
        (before.elapsed(), before, count)
    });
    let (_, time, count) = tries.min().expect("there are tries");
    (time, count)
}

#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code)]
fn counter() -> u64 {
    // SAFETY: every x86-64 processor has the instruction, and it touches no memory.
    unsafe { std::arch::x86_64::_rdtsc() }
}

#[cfg(not(target_arch = "x86_64"))]
fn counter() -> u64 {
    unreachable!("the guest image is built only on x86-64")
}
