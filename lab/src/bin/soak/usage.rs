//! What a daemon holds, as the kernel sees it.

use std::fmt;

use anyhow::{Result, ensure};
use rctun_lab::{Daemon, Fabric};

/// The most that the pools can come to under the soak's tuning, with room for their rounding.
const MOST_POOL_KIB: u64 = 24 << 10;
/// What the allocator and partly used huge pages may add to the rest of the memory.
const SLACK_KIB: u64 = 4 << 10;

#[derive(Clone)]
pub struct Usage {
    /// Resident and anonymous. The pools are pinned, so this includes all of them.
    memory_kib: u64,
    pool_kib: u64,
    descriptors: u64,
    queue_pairs: u64,
}

impl Usage {
    pub fn of(daemon: &Daemon) -> Result<Self> {
        let status = daemon.status()?;
        let count = "rdma resource show qp | awk '/type RC/ { n++ } END { print n + 0 }'";
        let listed: u64 = daemon.host.read(count)?;
        // siw reuses a queue pair's number while the old one is still being destroyed, and the new
        // one then goes unlisted.
        match daemon.host.plan().fabric {
            Fabric::Siw => status.expect_at_least("/queue_pairs", listed)?,
            _ => status.expect("/queue_pairs", listed)?,
        }
        Ok(Self {
            memory_kib: daemon.memory_kib("RssAnon")?,
            pool_kib: status.count("/pool_bytes")? >> 10,
            descriptors: daemon.descriptors()?,
            queue_pairs: status.count("/queue_pairs")?,
        })
    }

    pub fn no_more_than(self, first: &Self) -> Result<Self> {
        let pool_growth = self.pool_kib.saturating_sub(first.pool_kib);
        let bounded = self.pool_kib <= MOST_POOL_KIB
            && self.memory_kib <= first.memory_kib + pool_growth + SLACK_KIB
            && self.descriptors <= first.descriptors
            && self.queue_pairs <= first.queue_pairs;
        ensure!(bounded, "it has grown from {first} to {self}");
        Ok(self)
    }
}

impl fmt::Display for Usage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { memory_kib, pool_kib, descriptors, queue_pairs } = self;
        write!(
            f,
            "{memory_kib} KiB of memory ({pool_kib} in pools), {descriptors} descriptors, \
             {queue_pairs} queue pairs"
        )
    }
}
