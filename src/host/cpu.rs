//! CPU affinity and NUMA memory placement.

use std::{fs, io};

use nix::errno::Errno;
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

use crate::buffer::Region;

const THIS_THREAD: Pid = Pid::from_raw(0);
/// The most NUMA nodes that Linux can be built for.
const MAX_NODES: usize = 1024;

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

/// The CPUs of a NUMA node on which the calling thread may run.
pub fn node_cpus(node: usize) -> io::Result<Vec<usize>> {
    let list = fs::read_to_string(format!("/sys/devices/system/node/node{node}/cpulist"))?;
    let allowed = sched_getaffinity(THIS_THREAD)?;
    let mut cpus = parse_list(&list).ok_or(io::ErrorKind::InvalidData)?;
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

/// Allocates the pages of `region` on `node` while that has free memory, and moves those already in
/// use. Pages that a device has pinned stay where they are.
pub fn prefer_node(region: &Region, node: usize) -> io::Result<()> {
    const BITS: usize = libc::c_ulong::BITS as usize;
    let mut nodes: [libc::c_ulong; _] = [0; MAX_NODES / BITS];
    *nodes.get_mut(node / BITS).ok_or(Errno::EINVAL)? = 1 << (node % BITS);
    const MPOL_MF_MOVE: usize = 2;
    let (mode, flags) = (libc::c_long::from(libc::MPOL_PREFERRED), MPOL_MF_MOVE);
    // SAFETY: the policy changes no byte of the region. The kernel reads one bit fewer than the
    // count passed, so it reads exactly the `MAX_NODES` bits of `nodes`.
    let result = unsafe {
        let (start, len) = (region.as_ptr(), region.size());
        libc::syscall(libc::SYS_mbind, start, len, mode, nodes.as_ptr(), MAX_NODES + 1, flags)
    };
    Ok(Errno::result(result).map(drop)?)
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
    fn a_region_prefers_its_node() {
        let region = Region::new(1 << 16).unwrap();
        prefer_node(&region, 0).unwrap();
        let maps = fs::read_to_string("/proc/self/numa_maps").unwrap();
        assert!(maps.contains(&format!("{:x} prefer:0", region.addr())), "{maps}");
        assert!(prefer_node(&region, MAX_NODES).is_err());
    }
}
