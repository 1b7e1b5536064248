//! What a section ran on, and whether it had that to itself.

use std::fs;

use anyhow::{Context, Result};
use rctun_lab::{Fabric, Host};

/// A smaller share of stolen time is not worth a mention.
const NOTABLE_PERCENT: u64 = 5;

/// A machine's processor time so far, in ticks.
#[derive(Clone, Copy)]
pub struct Ticks {
    all: u64,
    /// What a hypervisor gave to other machines.
    stolen: u64,
}

impl Ticks {
    /// Of the machine that runs the lab.
    pub fn now() -> Result<Self> {
        Self::parse(&fs::read_to_string("/proc/stat")?)
    }

    fn parse(stat: &str) -> Result<Self> {
        let columns = stat.split_whitespace().skip(1).take(8).map(str::parse);
        let columns = columns.collect::<Result<Vec<u64>, _>>()?;
        let stolen = *columns.get(7).context("cannot make sense of /proc/stat")?;
        Ok(Self { all: columns.iter().sum(), stolen })
    }

    fn remark(self, later: Self) -> String {
        match 100 * (later.stolen - self.stolen) / (later.all - self.all).max(1) {
            ..NOTABLE_PERCENT => String::new(),
            percent => format!(", of which a hypervisor withheld {percent}%"),
        }
    }
}

/// The processor and the kernel that `host` has run on since `start`.
pub fn describe(host: &Host, start: Ticks) -> Result<String> {
    let cpuinfo = fs::read_to_string("/proc/cpuinfo")?;
    let model = cpuinfo.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
    let model = model.map_or(std::env::consts::ARCH, |(_, model)| model);
    let cores = std::thread::available_parallelism()?;
    let machine = format!("{cores} cores of {model}{}", start.remark(Ticks::now()?));
    let release = host.run("uname -r")?;
    let version: Vec<_> = release.trim().split('.').take(2).collect();
    let linux = format!("Linux {}", version.join("."));
    Ok(match host.plan().fabric {
        Fabric::Native => format!("{linux} on {machine}"),
        _ => format!("{linux} in {} one-processor QEMU guests, on {machine}", host.plan().hosts),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_notable_share_of_stolen_time_is_named() {
        let ticks = |stat| Ticks::parse(stat).unwrap();
        let start = ticks("cpu  100 0 100 100 0 0 0 100 7 0\ncpu0 1");
        assert_eq!(start.remark(ticks("cpu  150 0 146 100 0 0 0 104 7 0")), "");
        assert!(start.remark(ticks("cpu  150 0 120 105 0 0 0 125 7 0")).ends_with(" 25%"));
    }
}
