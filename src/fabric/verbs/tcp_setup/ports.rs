//! Which local ports can carry connections, and which port and GID a connection takes.

use std::net::{IpAddr, Ipv6Addr};

use super::address::{Address, ETHERNET, FULL_MEMBER, INFINIBAND};
use crate::config::{PortName, PortSettings};
use crate::host::HostAddress;
use crate::host::sysfs::{self, Kind, Port};

/// A port that is ready for connections.
#[derive(Clone, Debug)]
pub struct Usable {
    pub port: Port,
    /// Those that it may send from. There is at least one.
    pub gids: Vec<Gid>,
    /// The index and the value.
    pub pkey: (u16, u16),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Gid {
    pub index: u8,
    pub value: Ipv6Addr,
    pub roce_version: u8,
}

/// The rails that a daemon would start with, and what keeps it from having any or all.
pub fn rails(
    ports: &[Port],
    settings: &PortSettings,
    addresses: &[HostAddress],
) -> (Vec<PortName>, Vec<String>) {
    let examined = examine(ports, settings);
    let usable = examined.iter().flat_map(|(_, outcome)| outcome);
    let problems = examined.iter().filter_map(|(_, outcome)| outcome.clone().err());
    match (&settings.devices[..], fastest(usable.clone(), addresses)) {
        ([], fastest) if !fastest.is_empty() => (fastest, Vec::new()),
        _ => (usable.map(|it| it.port.name()).collect(), problems.collect()),
    }
}

/// A port that is ready, or the reason why it is not.
pub type Examined = (PortName, Result<Usable, String>);

/// Each port that `settings` names, or else each of `ports`.
pub fn examine(ports: &[Port], settings: &PortSettings) -> Vec<Examined> {
    let named = |name: &PortName| {
        let missing = || format!("there is no RDMA port {name}; `rdma link` lists them");
        check(ports.iter().find(|port| port.is_called(name)).ok_or_else(missing)?, settings)
    };
    match &settings.devices[..] {
        [] => ports.iter().map(|port| (port.name(), check(port, settings))).collect(),
        names => names.iter().map(|name| (name.clone(), named(name))).collect(),
    }
}

fn check(port: &Port, settings: &PortSettings) -> Result<Usable, String> {
    let name = port.name();
    match port.kind {
        Kind::Iwarp => Err(format!(
            "setup = \"tcp\" cannot use {name}, since only rdma_cm can connect iWARP; remove setup"
        )),
        Kind::WithoutRc => Err(format!("{name} has no reliable connections; set other devices")),
        _ if port.is_active() => Ok(()),
        _ => Err(port
            .open_error
            .clone()
            .unwrap_or(format!("{name} is not active; see `rctun doctor`"))),
    }?;
    let subnets = &settings.gid_subnets;
    let is_wanted =
        |gid: &Gid| subnets.is_empty() || subnets.iter().any(|it| it.contains(&gid.ip()));
    let gids = Vec::from_iter(gids(port).filter(is_wanted));
    if gids.is_empty() {
        let place = if subnets.is_empty() { "" } else { " in gid-subnets" };
        return Err(format!("{name} has no GID{place}; give its interface an address{place}"));
    }
    Ok(Usable { port: port.clone(), gids, pkey: partition(port, settings.pkey)? })
}

/// The default rails. A RoCE port that has an address comes before any that has none.
pub fn fastest<'a>(
    usable: impl Iterator<Item = &'a Usable> + Clone,
    addresses: &[HostAddress],
) -> Vec<PortName> {
    let has_address = |it: &&Usable| {
        it.port.kind == Kind::InfiniBand || it.gids.iter().any(|gid| gid.among(addresses).is_some())
    };
    let any_has = usable.clone().any(|it| has_address(&it));
    let ports = usable.filter(|it| !any_has || has_address(it)).map(|it| &it.port);
    sysfs::fastest(ports).into_iter().map(Port::name).collect()
}

/// The entries that a connection can name. On InfiniBand only the first is used.
fn gids(port: &Port) -> impl Iterator<Item = Gid> {
    let last = if port.kind == Kind::InfiniBand { 0 } else { u8::MAX };
    (0..=last).filter_map(|index| {
        let value = sysfs::number::<Ipv6Addr>(port.path.join(format!("gids/{index}")))?;
        // An empty entry is all zeros, or on some drivers the link-local prefix alone.
        (value.to_bits() << 64 != 0).then(|| Gid {
            index,
            value,
            roce_version: roce_version(port, index),
        })
    })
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

impl Gid {
    pub fn ip(&self) -> IpAddr {
        self.value.to_canonical()
    }

    /// The address that the GID stands for. A table also holds those of other network namespaces, and
    /// one made from the MAC address, for which no interface may answer.
    pub fn among<'a>(&self, addresses: &'a [HostAddress]) -> Option<&'a HostAddress> {
        addresses.iter().find(|it| it.ip() == self.ip())
    }
}

/// The addresses of a handshake's TCP connection, and all of the host's.
#[derive(Clone, Copy)]
pub struct Handshake<'a> {
    pub local: IpAddr,
    pub remote: IpAddr,
    pub addresses: &'a [HostAddress],
}

impl Usable {
    pub fn link_layer(&self) -> u8 {
        if self.port.kind == Kind::InfiniBand { INFINIBAND } else { ETHERNET }
    }

    /// The GID for a call. A handshake that does not leave from this port says little of its networks,
    /// so only the subnet of the called address counts then.
    pub fn gid_for_call(&self, handshake: Handshake) -> Gid {
        let rank = |gid: &Gid| {
            let own = gid.among(handshake.addresses);
            let is_near = own.is_some_and(|it| it.net.contains(&handshake.remote));
            let is_source = gid.ip() == handshake.local;
            let rank = own.map(|it| it.rank(&[]));
            (own.is_none(), gid.roce_version == 1, !is_source, !is_near, family(gid.value), rank)
        };
        self.gids.iter().copied().min_by_key(rank).expect("a usable port has a GID")
    }
}

/// The port and the GID with which to answer `caller`. Each port comes with its place among the rails,
/// if it is one.
///
/// A GID in the caller's subnet is best. Next is the address that was called, if the call came from
/// the caller's GID, and then the port in the caller's place.
pub fn answer<'a>(
    ports: impl Iterator<Item = (Option<usize>, &'a Usable)>,
    caller: &Address,
    handshake: Handshake,
) -> Option<(Option<usize>, &'a Usable, Gid)> {
    let theirs = Ipv6Addr::from(caller.gid);
    let choices =
        ports.flat_map(|(rail, port)| port.gids.iter().map(move |&gid| (rail, port, gid)));
    choices.min_by_key(|&(rail, port, gid)| {
        let fits =
            port.link_layer() == caller.link_layer && gid.roce_version == caller.roce_version;
        let own = gid.among(handshake.addresses);
        let (has_family, is_near) = match caller.link_layer {
            INFINIBAND => (true, gid.value.octets()[..8] == caller.gid[..8]),
            _ => (
                family(gid.value) == family(theirs),
                own.is_some_and(|it| it.net.contains(&theirs.to_canonical())),
            ),
        };
        let was_called = gid.ip() == handshake.local;
        let is_proved = !is_near && was_called && theirs.to_canonical() == handshake.remote;
        let place = (rail.is_none(), rail != Some(caller.rail.into()));
        let rank = own.map(|it| it.rank(&[theirs.to_canonical()]));
        (!fits, !has_family, own.is_none(), !is_near, !is_proved, place, !was_called, rank)
    })
}

/// The index and the value of the port's P_Key for the `wanted` partition, or else of its first. Full
/// membership is preferred.
pub(super) fn partition(port: &Port, wanted: Option<u16>) -> Result<(u16, u16), String> {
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
