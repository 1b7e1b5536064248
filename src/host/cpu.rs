//! The host's CPUs, and which of them a thread runs on.

use std::{fs, io};

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

const THIS_THREAD: Pid = Pid::from_raw(0);

/// How many CPUs this process may use, by its affinity and its quota.
pub fn count() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// Keeps the calling thread on `cpus`.
pub fn pin(cpus: &[usize]) -> io::Result<()> {
    let mut set = CpuSet::new();
    cpus.iter().try_for_each(|&cpu| set.set(cpu))?;
    Ok(sched_setaffinity(THIS_THREAD, &set)?)
}

pub fn of_node(node: usize) -> io::Result<Vec<usize>> {
    let list = fs::read_to_string(format!("/sys/devices/system/node/node{node}/cpulist"))?;
    Ok(parse_list(&list).ok_or(io::ErrorKind::InvalidData)?)
}

/// The CPUs of a NUMA node on which the calling thread may run.
pub fn node_cpus(node: usize) -> io::Result<Vec<usize>> {
    let allowed = sched_getaffinity(THIS_THREAD)?;
    let mut cpus = of_node(node)?;
    cpus.retain(|&cpu| allowed.is_set(cpu) == Ok(true));
    Ok(cpus)
}

/// Reads a list such as `0-3,8`.
pub fn parse_list(list: &str) -> Option<Vec<usize>> {
    let mut cpus = Vec::new();
    for range in list.trim().split_terminator(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        cpus.extend(first.parse::<usize>().ok()?..=last.parse().ok()?);
    }
    Some(cpus)
}

/// The completion vector whose interrupt goes to the CPU of lane number `lane`, or else to one near
/// the card. Drivers give their vectors first to the `local` CPUs, those of the card's NUMA node, and
/// then to the others. `pinned` is the setting `cpus`.
pub fn completion_vector(lane: usize, pinned: &[usize], local: &[usize]) -> usize {
    let Some(&cpu) = pinned.iter().cycle().nth(lane) else {
        return lane.checked_rem(local.len()).unwrap_or(lane);
    };
    let among_others = || cpu + local.iter().filter(|&&it| it > cpu).count();
    local.iter().position(|&it| it == cpu).unwrap_or_else(among_others)
}

/// Whether the processor has the instructions that make AEGIS and AES-GCM fast.
pub fn has_aes() -> bool {
    cfg_select! {
        target_arch = "x86_64" => {
            is_x86_feature_detected!("aes")
                && is_x86_feature_detected!("pclmulqdq")
                && is_x86_feature_detected!("avx")
        }
        target_arch = "aarch64" => std::arch::is_aarch64_feature_detected!("aes"),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_are_read() {
        assert_eq!(parse_list("0-2,8,10-11\n"), Some(vec![0, 1, 2, 8, 10, 11]));
        assert_eq!(parse_list("\n"), Some(Vec::new()));
        assert_eq!(parse_list("0-"), None);
    }

    #[test]
    fn a_pinned_thread_sees_only_its_cpu() {
        let last = *node_cpus(0).unwrap().last().unwrap();
        pin(&[last]).unwrap();
        assert_eq!(node_cpus(0).unwrap(), [last]);
        assert!(pin(&[1 << 20]).is_err());
    }

    #[test]
    fn a_lanes_interrupt_goes_to_its_cpu_or_to_the_cards_node() {
        let vectors = |pinned: &[usize], local: &[usize]| {
            [0, 1, 2, 3, 4].map(|lane| completion_vector(lane, pinned, local))
        };
        assert_eq!(vectors(&[], &[]), [0, 1, 2, 3, 4]);
        assert_eq!(vectors(&[6, 2], &[]), [6, 2, 6, 2, 6]);
        assert_eq!(vectors(&[], &[2, 3, 6]), [0, 1, 2, 0, 1]);
        assert_eq!(vectors(&[6, 3, 0, 4, 7], &[2, 3, 6]), [2, 1, 3, 5, 7]);
    }
}
