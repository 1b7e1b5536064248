//! What the other scenarios take for granted of the lab's guests.

use anyhow::{Result, ensure};
use rctun_lab::Host;

use crate::harness::scenarios;

scenarios![RXE SmpPair(a_kernel_may_rewrite_its_own_code)];

/// One processor flips a static key of the scheduler, whose code the other is running.
fn a_kernel_may_rewrite_its_own_code(a: &Host, _: &Host) -> Result<()> {
    let runner = a.spawn(
        "taskset -cp 1 $$ >/dev/null
         timeout 60 dd if=/dev/zero bs=64k | dd of=/dev/null bs=64k",
    )?;
    let flips: u32 = a.read(
        "taskset -cp 0 $$ >/dev/null
         for ((flips = 0; SECONDS < 10; flips += 2)); do
             for value in 1 0; do echo $value >/proc/sys/kernel/sched_schedstats; done
         done
         echo $flips",
    )?;
    let output = runner.peek()?;
    ensure!(flips > 0 && output.code.is_none(), "{flips} flips beside a busy pipe: {output}");
    Ok(())
}
