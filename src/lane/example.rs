//! The addresses of the latest packet that a lane dropped for one reason.

use std::net::{IpAddr, Ipv6Addr};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use crate::packet;

const WRITING: u64 = u64::MAX;

/// An example has one writer, which never waits. A reader that meets a write tries again.
#[derive(Debug, Default)]
pub struct Example {
    /// Nanoseconds since 1970. Zero before the first write, and [`WRITING`] during each.
    when: AtomicU64,
    addresses: [AtomicU64; 4],
}

impl Example {
    /// Does nothing if the frame, which starts with `start`, has no addresses.
    pub(super) fn set(&self, start: &[u8]) {
        let Some(addresses) = packet::addresses(start) else { return };
        let words: [u64; 4] = zerocopy::transmute!(addresses.map(|address| match address {
            IpAddr::V4(v4) => v4.to_ipv6_mapped().octets(),
            IpAddr::V6(v6) => v6.octets(),
        }));
        let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
        self.when.store(WRITING, Relaxed);
        fence(Release);
        for (cell, word) in self.addresses.iter().zip(words) {
            cell.store(word, Relaxed);
        }
        self.when.store(now.try_into().unwrap_or(WRITING - 1), Release);
    }

    /// When the packet was dropped, and its source and destination.
    pub fn get(&self) -> Option<(SystemTime, [IpAddr; 2])> {
        if self.when.load(Relaxed) == 0 {
            return None;
        }
        (0..64).find_map(|_| {
            let when = self.when.load(Acquire);
            let words = self.addresses.each_ref().map(|cell| cell.load(Relaxed));
            fence(Acquire);
            let both: [[u8; 16]; 2] = zerocopy::transmute!(words);
            let addresses = both.map(|bytes| Ipv6Addr::from(bytes).to_canonical());
            let is_whole = when != WRITING && self.when.load(Relaxed) == when;
            is_whole.then(|| (UNIX_EPOCH + Duration::from_nanos(when), addresses))
        })
    }
}
