//! Reading a guest kernel's messages.

/// The first line in which the kernel reports a crash.
pub fn crash(console: &str) -> Option<&str> {
    let mut lines = console.lines();
    while let Some(line) = lines.next() {
        // A guest that the emulator held up while it was halted reports a lockup, and is unharmed.
        let place = || lines.clone().find(|line| line.contains("RIP:"));
        let idle_lockup = line.contains("soft lockup") && line.contains("[swapper/");
        let held_up = idle_lockup && place().is_some_and(|it| it.contains("halt"));
        if (line.contains("BUG:") || line.contains("Oops")) && !held_up {
            return Some(line);
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    const LOCKUP: &str = "watchdog: BUG: soft lockup - CPU#0 stuck for 22s! [swapper/0:0]";

    #[test]
    fn only_a_lockup_while_halted_is_harmless() {
        let halted = format!("{LOCKUP}\nCPU: 0\nRIP: 0010:pv_native_safe_halt+0xf/0x20\n");
        let spinning = format!("{LOCKUP}\nCPU: 0\nRIP: 0010:rxe_rcv+0x1a/0x320\n");
        assert_eq!(crash(&halted), None);
        assert_eq!(crash(LOCKUP), Some(LOCKUP));
        assert!(crash(&halted.replace("swapper/0", "lane0")).is_some());
        assert_eq!(crash(&format!("{spinning}{halted}")), Some(LOCKUP));
        assert_eq!(crash(&format!("{halted}Oops: 0000 [#1]")), Some("Oops: 0000 [#1]"));
    }
}
