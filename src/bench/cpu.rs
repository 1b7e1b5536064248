//! How busy the whole host is: the daemon and the kernel's networking count, not only this process.

use std::fs;

/// A reading of /proc/stat.
#[derive(Debug, PartialEq)]
pub struct Ticks {
    busy: u64,
    total: u64,
    cpus: usize,
}

impl Ticks {
    pub fn now() -> Option<Self> {
        Self::parse(&fs::read_to_string("/proc/stat").ok()?)
    }

    /// The cores that were busy since this reading, on average.
    pub fn cores_since(&self) -> Option<f64> {
        let now = Self::now()?;
        let total = now.total.checked_sub(self.total).filter(|&total| total > 0)?;
        Some(now.busy.saturating_sub(self.busy) as f64 / total as f64 * now.cpus as f64)
    }

    fn parse(stat: &str) -> Option<Self> {
        let mut lines = stat.lines().filter(|line| line.starts_with("cpu"));
        let fields = lines.next()?.split_whitespace().skip(1).map_while(|field| field.parse().ok());
        let [user, nice, system, idle, iowait, irq, softirq, steal, ..] =
            fields.collect::<Vec<u64>>()[..]
        else {
            return None;
        };
        let busy = user + nice + system + irq + softirq;
        Some(Self { busy, total: busy + idle + iowait + steal, cpus: lines.count() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn interrupts_are_work_and_waiting_is_not() {
        let stat = "cpu  1 2 4 100 200 8 16 400 1 0\ncpu0 0\ncpu1 0\nintr 5\n";
        assert_eq!(Ticks::parse(stat), Some(Ticks { busy: 31, total: 731, cpus: 2 }));
        assert_eq!(Ticks::parse("cpu 1 2"), None);
    }
}
