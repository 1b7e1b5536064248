//! What only a kernel older than the guests' usual one does.

use anyhow::{Result, ensure};
use rctun_lab::Host;
use rctun_lab::traffic::Sink;

use crate::harness::scenarios;
use crate::support::{mentions, mesh};

scenarios![OLD_KERNELS Pair(a_large_plain_frame_takes_no_large_allocation)];

/// The trace shows blocks of 64 and 128 KiB. A large ping without scatter-gather proves that it does.
fn a_large_plain_frame_takes_no_large_allocation(a: &Host, b: &Host) -> Result<()> {
    let [_on_a, on_b] = mesh([a, b], |_, config| config.tuning("offload", false))?;
    let sink = Sink::start(b, b.tunnel(), 5)?;
    b.run(
        "mount -t tracefs none /sys/kernel/tracing; cd /sys/kernel/tracing/events/kmem/mm_page_alloc
         echo 'order == 4 || order == 5' >filter; echo 1 >enable",
    )?;
    sink.fill(a, "--sizes 60000 --gap-us 100000")?;
    sink.check()?;
    on_b.peer(a)?.expect_at_least("/traffic/rx_bytes", 300_000)?;
    let trace = b.run(
        "ethtool -K rct0 sg off >/dev/null; ping -c 1 -s 60000 198.51.100.1 >/dev/null; cd /sys/kernel/tracing
         echo 0 >events/enable; cat trace; cd /; umount /sys/kernel/tracing",
    )?;
    mentions(&trace, "ping-")?;
    ensure!(!trace.contains("lane0-"), "{trace}");
    Ok(())
}
