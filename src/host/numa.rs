//! Placing memory on a NUMA node. Docker's default profile refuses all of these calls to a container
//! without `CAP_SYS_NICE`.

use std::io;
use std::marker::PhantomData;

use libc::{c_int, c_long, c_ulong, syscall};
use nix::errno::Errno;

use crate::buffer::Region;

/// The most NUMA nodes that Linux can be built for.
const MAX_NODES: usize = 1024;
/// The kernel reads and writes one bit fewer than it is told, so this makes it a whole [`Mask`].
const MASK_BITS: usize = MAX_NODES + 1;
const WORD_BITS: usize = c_ulong::BITS as usize;
const MPOL_MF_MOVE: c_long = 2;

type Mask = [c_ulong; MAX_NODES / WORD_BITS];

fn mask(node: usize) -> io::Result<Mask> {
    let mut mask = Mask::default();
    *mask.get_mut(node / WORD_BITS).ok_or(Errno::EINVAL)? = 1 << (node % WORD_BITS);
    Ok(mask)
}

/// Allocates the pages of `region` on `node` while that has free memory, and moves those already in
/// use. Pages that a device has pinned stay where they are.
pub fn place(region: &Region, node: usize) -> io::Result<()> {
    let (start, len) = region.mapping();
    let (mode, nodes) = (c_long::from(libc::MPOL_PREFERRED), mask(node)?);
    // SAFETY: the policy changes no byte of the region, and the kernel reads only the mask.
    let result = unsafe {
        syscall(libc::SYS_mbind, start, len, mode, nodes.as_ptr(), MASK_BITS, MPOL_MF_MOVE)
    };
    Ok(Errno::result(result).map(drop)?)
}

/// Has the calling thread take its new pages from one node, until this is dropped. That places what
/// a provider and its driver allocate for a queue.
pub struct Preference {
    /// The policy to go back to, which the operator may have set.
    before: (c_int, Mask),
    _stays_on_its_thread: PhantomData<*const ()>,
}

impl Preference {
    pub fn new(node: usize) -> io::Result<Self> {
        let (mut mode, mut nodes, none): (c_int, _, c_long) = (0, Mask::default(), 0);
        // SAFETY: the kernel writes only the mode and the mask.
        Errno::result(unsafe {
            syscall(libc::SYS_get_mempolicy, &mut mode, nodes.as_mut_ptr(), MASK_BITS, none, none)
        })?;
        set_policy(&(libc::MPOL_PREFERRED, mask(node)?))?;
        Ok(Self { before: (mode, nodes), _stays_on_its_thread: PhantomData })
    }
}

impl Drop for Preference {
    fn drop(&mut self) {
        // The thread has had this policy, so the kernel takes it.
        let _ = set_policy(&self.before);
    }
}

fn set_policy((mode, nodes): &(c_int, Mask)) -> io::Result<()> {
    // SAFETY: the kernel reads only the mask.
    let result =
        unsafe { syscall(libc::SYS_set_mempolicy, c_long::from(*mode), nodes.as_ptr(), MASK_BITS) };
    Ok(Errno::result(result).map(drop)?)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    /// The policy of the mapping that starts with `region`'s, as the calling thread sees it.
    fn policy(region: &Region) -> String {
        let maps = fs::read_to_string("/proc/thread-self/numa_maps").unwrap();
        let mut starts = maps.lines().map(|line| line.split_once(' ').unwrap());
        let at_or_below = |(start, _): &(&str, _)| {
            usize::from_str_radix(start, 16).unwrap() <= region.mapping().0.addr()
        };
        starts.rfind(at_or_below).unwrap().1.split(' ').next().unwrap().into()
    }

    #[test]
    fn a_placed_region_still_lies_on_whole_huge_pages() {
        let region = Region::new((4 << 20) - 8192).unwrap();
        place(&region, 0).unwrap();
        assert_eq!(policy(&region), "prefer:0");
        let maps = fs::read_to_string("/proc/self/maps").unwrap();
        let ends = maps.lines().map(|line| line.split(['-', ' ']).nth(1).unwrap());
        let mut ends = ends.map(|end| u64::from_str_radix(end, 16).unwrap());
        assert!(ends.find(|&end| end > region.addr()).unwrap() >= region.addr() + (4 << 20));
        assert!(place(&region, MAX_NODES).is_err());
    }

    #[test]
    fn a_preference_gives_the_thread_its_own_policy_back() {
        let region = Region::new(4096).unwrap();
        set_policy(&(libc::MPOL_BIND, mask(0).unwrap())).unwrap();
        let preference = Preference::new(0).unwrap();
        assert_eq!(policy(&region), "prefer:0");
        drop(preference);
        assert_eq!(policy(&region), "bind:0");
    }
}
