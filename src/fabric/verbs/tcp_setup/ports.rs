//! Which local ports carry connections, and the entries of their tables. All of it is read from
//! sysfs, anew for each call.

use std::net::{IpAddr, Ipv6Addr};

use ipnet::IpNet;

use super::address::{Address, ETHERNET, FULL_MEMBER, INFINIBAND};
use crate::config::PortName;
use crate::host::sysfs::{self, Kind, Port};

/// A GID table has up to 1,024 entries, and the kernel fills the lowest first. Reading stops after
/// this many empty ones, unless nothing has been found.
const MAX_GAP: usize = 16;

/// The ports that `names` stand for, or with none all that are active. Each is there, or else has
/// the reason why it cannot be used now.
pub fn usable_ports<'a>(ports: &'a [Port], names: &[PortName]) -> Vec<Result<&'a Port, String>> {
    let named = |name: &PortName| {
        let found = ports.iter().find(|port| match name {
            PortName::Named(device, number) => (device, *number) == (&port.device, port.number),
            PortName::Guid(guid) => port.guid == Some(*guid),
        });
        let missing = || format!("there is no RDMA port {name}; `rdma link` lists them");
        found.ok_or_else(missing).and_then(check)
    };
    if !names.is_empty() {
        return names.iter().map(named).collect();
    }
    let (usable, others): (Vec<_>, Vec<_>) = ports.iter().map(check).partition(Result::is_ok);
    if usable.is_empty() { others } else { usable }
}

fn check(port: &Port) -> Result<&Port, String> {
    let name = port.name();
    match port.kind {
        Kind::Iwarp => Err(format!(
            "setup = \"tcp\" cannot use {name}, since only rdma_cm can connect iWARP; remove setup"
        )),
        Kind::WithoutRc => Err(format!("{name} has no reliable connections; set other devices")),
        _ if !port.is_active() => Err(format!("{name} is not active; see `rctun doctor`")),
        _ => Ok(port),
    }
}

pub fn link_layer(port: &Port) -> u8 {
    if port.kind == Kind::InfiniBand { INFINIBAND } else { ETHERNET }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Gid {
    pub index: u8,
    pub value: Ipv6Addr,
    pub roce_version: u8,
}

/// The GIDs that the port may send from. On InfiniBand that is the first.
pub fn gids(port: &Port) -> Vec<Gid> {
    let (mut found, mut gap) = (Vec::new(), 0);
    let last = if port.kind == Kind::InfiniBand { 0 } else { u8::MAX };
    for index in 0..=last {
        let value = sysfs::number::<Ipv6Addr>(port.path.join(format!("gids/{index}")));
        // An empty entry is all zeros, or on some drivers the link-local prefix alone.
        match value.filter(|it| it.to_bits() << 64 != 0) {
            Some(value) => {
                found.push(Gid { index, value, roce_version: roce_version(port, index) });
                gap = 0;
            }
            None if gap >= MAX_GAP && !found.is_empty() => break,
            None => gap += 1,
        }
    }
    found
}

fn roce_version(port: &Port, index: u8) -> u8 {
    match sysfs::read(port.path.join(format!("gid_attrs/types/{index}"))) {
        _ if port.kind == Kind::InfiniBand => 0,
        Some(kind) if kind.ends_with("v1") => 1,
        _ => 2,
    }
}

/// 0 for IPv4, 1 for routable IPv6, and 2 for link-local. Two GIDs of a connection have the same.
fn family(gid: Ipv6Addr) -> u8 {
    if gid.to_ipv4_mapped().is_some() { 0 } else { 1 + u8::from(gid.is_unicast_link_local()) }
}

/// The GID for a call whose handshake leaves from `source`.
pub fn gid_for_call(gids: &[Gid], source: IpAddr) -> Option<Gid> {
    let rank =
        |gid: &Gid| (gid.roce_version == 1, gid.value.to_canonical() != source, family(gid.value));
    gids.iter().copied().min_by_key(rank)
}

/// The port and the GID with which to answer `caller`, and the port's place in `rails`. It prefers a
/// port in the caller's subnet, then the one in the caller's place. `subnets` are the host's.
pub fn answer<'a>(
    rails: &[Option<&'a Port>],
    caller: &Address,
    subnets: &[IpNet],
) -> Option<(usize, &'a Port, Gid)> {
    let theirs = Ipv6Addr::from(caller.gid);
    let is_near = |ours: Ipv6Addr| match caller.link_layer {
        INFINIBAND => ours.octets()[..8] == caller.gid[..8],
        _ => subnets
            .iter()
            .any(|net| net.addr() == ours.to_canonical() && net.contains(&theirs.to_canonical())),
    };
    let ports = rails.iter().enumerate().filter_map(|(rail, port)| Some((rail, (*port)?)));
    let choices =
        ports.flat_map(|(rail, port)| gids(port).into_iter().map(move |gid| (rail, port, gid)));
    choices.min_by_key(|&(rail, port, gid)| {
        let fits = link_layer(port) == caller.link_layer && gid.roce_version == caller.roce_version;
        let same_family = caller.link_layer == INFINIBAND || family(gid.value) == family(theirs);
        (!fits, !same_family, !is_near(gid.value), rail != usize::from(caller.rail))
    })
}

/// The index and the value of the port's P_Key for the `wanted` partition, or else of its first. Full
/// membership is preferred.
pub fn partition(port: &Port, wanted: Option<u16>) -> Result<(u16, u16), String> {
    let entry = |index: u16| {
        let text = sysfs::read(port.path.join(format!("pkeys/{index}")))?;
        Some((index, u16::from_str_radix(text.trim_start_matches("0x"), 16).ok()?))
    };
    let mut limited = None;
    for (index, value) in (0..=u16::MAX).map_while(entry) {
        let own = value & !FULL_MEMBER;
        if own != 0 && wanted.is_none_or(|wanted| wanted == own) {
            if value & FULL_MEMBER != 0 {
                return Ok((index, value));
            }
            limited = limited.or(Some((index, value)));
        }
    }
    limited.ok_or_else(|| {
        let which = wanted.map_or("any partition".into(), |it| format!("partition {it:#06x}"));
        format!("{} is not in {which}; check pkey, and the subnet manager", port.name())
    })
}
