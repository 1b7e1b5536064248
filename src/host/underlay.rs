//! The addresses of the host's own interfaces.

use std::collections::HashMap;
use std::io;
use std::net::IpAddr;

use ipnet::IpNet;

use super::addresses::Address;
use super::links::Link;
use super::netlink::Netlink;

/// An address that a socket can be bound to, on an interface that is up.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostAddress {
    pub net: IpNet,
    pub interface: String,
    pub index: u32,
    pub has_carrier: bool,
}

impl HostAddress {
    pub fn is_link_local(&self) -> bool {
        matches!(self.net.addr(), IpAddr::V6(v6) if v6.is_unicast_link_local())
    }

    /// Whether `zone` is the name or the number of the address's interface.
    pub fn is_on(&self, zone: &str) -> bool {
        self.interface == zone || zone.parse() == Ok(self.index)
    }
}

/// The addresses of the calling thread's network namespace.
pub fn host_addresses() -> io::Result<Vec<HostAddress>> {
    list(&Netlink::open(&[])?, None)
}

/// By family and interface, and within one the primary first. Loopback addresses are left out: no
/// peer calls there, and rdma_cm would bind one to whichever device comes first.
pub(super) fn list(netlink: &Netlink, except: Option<u32>) -> io::Result<Vec<HostAddress>> {
    let mut links = HashMap::new();
    let describe = |Address { index, net, bindable, .. }| {
        // If the query fails, the interface has just been deleted.
        let link = links.entry(index).or_insert_with(|| Link::by_index(netlink, index).ok());
        let link = link.as_ref().filter(|link| link.up && bindable)?;
        Some(HostAddress {
            net,
            interface: link.name.clone(),
            index,
            has_carrier: link.has_carrier,
        })
    };
    let all = Address::all(netlink)?.into_iter();
    let others = all.filter(|it| Some(it.index) != except && !it.net.addr().is_loopback());
    Ok(others.filter_map(describe).collect())
}
