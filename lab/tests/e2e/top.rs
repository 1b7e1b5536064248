//! `rctun top` on a terminal.

use anyhow::Result;
use rctun_lab::{Host, Signal, eventually};

use crate::harness::scenarios;
use crate::support::{defaults, mentions, mesh, refused};

scenarios![NATIVE Pair(draws_and_ends_with_a_key_or_with_its_terminal)];

fn draws_and_ends_with_a_key_or_with_its_terminal(a: &Host, b: &Host) -> Result<()> {
    let _daemons = mesh([a, b], defaults)?;
    a.run("mkfifo keys")?;
    for hang_up in [false, true] {
        let top = "stty rows 30 cols 100; exec env --ignore-signal=HUP rctun top";
        let terminal = a.spawn(&format!("exec script -qec '{top}' /dev/null <>keys"))?;
        eventually("the screen", || mentions(&terminal.peek()?.stdout, "lane"))?;
        let running = "pgrep -fx 'rctun top'";
        a.run(running)?;
        if hang_up {
            terminal.signal(Signal::SIGKILL)?;
        } else {
            a.run("printf q >keys")?;
            terminal.finish()?;
        }
        eventually("top to end", || refused(a, running))?;
    }
    Ok(())
}
