//! The multicast groups that an interface has joined. Older kernels list those of IPv4 only in `/proc`.

use std::fs::File;
use std::io::{self, Seek};
use std::net::{IpAddr, Ipv6Addr};

/// The files keep showing the namespace in which they were opened.
#[derive(Debug)]
pub(super) struct GroupFiles {
    igmp: io::Result<File>,
    /// A kernel without IPv6 has none.
    igmp6: Option<File>,
}

impl GroupFiles {
    pub fn open() -> Self {
        let open = |name| File::open(format!("/proc/thread-self/net/{name}"));
        Self { igmp: open("igmp"), igmp6: open("igmp6").ok() }
    }

    pub fn read(&mut self, index: u32) -> io::Result<Vec<IpAddr>> {
        let text = |file: &mut File| file.rewind().and_then(|()| io::read_to_string(file));
        let igmp = text(self.igmp.as_mut().map_err(|error| error.kind())?)?;
        let igmp6 = self.igmp6.as_mut().map(text).transpose()?.unwrap_or_default();
        Ok(ipv4_groups(&igmp, index).chain(ipv6_groups(&igmp6, index)).collect())
    }
}

fn starts_with_index(line: &str, index: u32) -> bool {
    line.split_whitespace().next().and_then(|word| word.parse().ok()) == Some(index)
}

/// A line for each interface is followed by an indented one for each of its groups.
fn ipv4_groups(text: &str, index: u32) -> impl Iterator<Item = IpAddr> {
    let is_group = |line: &&str| line.starts_with('\t');
    let rest = text.lines().skip_while(move |it| is_group(it) || !starts_with_index(it, index));
    rest.skip(1).take_while(is_group).filter_map(|line| {
        let number = u32::from_str_radix(line.split_whitespace().next()?, 16).ok()?;
        Some(number.to_ne_bytes().into())
    })
}

/// Each line has an interface's index, its name and a group. Those that never leave the host are
/// left out.
fn ipv6_groups(text: &str, index: u32) -> impl Iterator<Item = IpAddr> {
    text.lines().filter(move |line| starts_with_index(line, index)).filter_map(|line| {
        let group = Ipv6Addr::from(u128::from_str_radix(line.split_whitespace().nth(2)?, 16).ok()?);
        (group.segments()[0] & 0xf > 1).then_some(group.into())
    })
}
