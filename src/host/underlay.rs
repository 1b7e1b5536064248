//! The addresses of the host's own interfaces, and the one rule for choosing among them.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::os::fd::AsRawFd;

use ipnet::IpNet;
use socket2::{Domain, Socket, Type};

use super::addresses::Address;
use super::links::Link;
use super::netlink::Netlink;
use crate::config::{Config, Host};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostAddress {
    pub net: IpNet,
    pub interface: String,
    pub index: u32,
    pub has_carrier: bool,
    /// Whether a socket can be bound to the address: its interface is up, and it is not tentative.
    pub is_usable: bool,
    /// False for the kinds that come and go: a secondary, temporary or deprecated address, one
    /// without a subnet, and one on the loopback interface.
    pub is_lasting: bool,
    /// Whether the interface is a bridge with only containers or virtual machines on it, as `cni0` is.
    pub is_on_guest_bridge: bool,
    /// The VRF that the interface is in, unless this process runs in that VRF.
    pub vrf: Option<String>,
    /// Whether the kernel sends from this address to a seed of the cluster. The daemon sets this.
    pub leads_to_seed: bool,
}

impl HostAddress {
    /// A usable and lasting address.
    pub fn new(net: IpNet, interface: &str, index: u32) -> Self {
        Self {
            net,
            interface: interface.into(),
            index,
            has_carrier: true,
            is_usable: true,
            is_lasting: true,
            is_on_guest_bridge: false,
            vrf: None,
            leads_to_seed: false,
        }
    }

    pub fn ip(&self) -> IpAddr {
        self.net.addr()
    }

    pub fn is_link_local(&self) -> bool {
        matches!(self.ip(), IpAddr::V6(v6) if v6.is_unicast_link_local())
    }

    /// Whether `zone` is the name or the number of the address's interface.
    pub fn is_on(&self, zone: &str) -> bool {
        self.interface == zone || zone.parse() == Ok(self.index)
    }

    /// How well the address suits talking to `others`. The lowest rank is best.
    ///
    /// An address in the other end's subnet comes first, and then one of its IP version; among those
    /// a lasting one; and then the most similar. Any choice of an underlay address goes by this.
    pub fn rank(&self, others: &[IpAddr]) -> impl Ord + use<> {
        let is_near = others.iter().any(|other| self.net.contains(other));
        let shared = others.iter().filter_map(|&other| shared_bits(self.ip(), other)).max();
        (!is_near, shared.is_none(), !self.is_lasting, Reverse(shared.filter(|_| !is_near)))
    }

    /// The first of `all` that has the best [rank](Self::rank).
    pub fn best<'a>(
        all: impl IntoIterator<Item = &'a Self>,
        others: &[IpAddr],
    ) -> Option<&'a Self> {
        all.into_iter().min_by_key(|it| it.rank(others))
    }

    /// The address with `port`, and with its interface if it is link-local.
    pub fn with_port(&self, port: u16) -> SocketAddr {
        match self.ip() {
            IpAddr::V6(v6) if self.is_link_local() => {
                SocketAddrV6::new(v6, port, 0, self.index).into()
            }
            ip => SocketAddr::new(ip, port),
        }
    }
}

/// Names a VRF that has the subnet of an address in `config`, or every address that `can_listen`, and
/// says what to do. Others, such as a management VRF, do no harm.
pub fn vrf_problem(
    all: &[HostAddress],
    config: &Config,
    can_listen: impl Fn(&HostAddress) -> bool,
) -> Option<String> {
    let named =
        config.endpoints().map(|it| &it.host).chain(&config.interface.listen).filter_map(Host::ip);
    let has_other = || all.iter().any(|own| own.vrf.is_none() && can_listen(own));
    let mut in_vrf = all.iter().filter(|own| own.vrf.is_some() && !own.is_link_local());
    let needed = in_vrf.clone().find(|own| named.clone().any(|it| own.net.contains(&it)));
    let own = needed.or_else(|| in_vrf.next().filter(|_| !has_other()))?;
    let (vrf, interface) = (own.vrf.as_ref()?, &own.interface);
    Some(format!(
        "{} on {interface} is in the VRF {vrf}, and rctun is not; take {interface} out of it, or \
         start rctun with `ip vrf exec {vrf}`, and on RoCE set setup = \"tcp\"",
        own.ip()
    ))
}

/// The length of the longest prefix that holds both, if they are of one IP version.
fn shared_bits(a: IpAddr, b: IpAddr) -> Option<u32> {
    match (a, b) {
        (IpAddr::V4(a), IpAddr::V4(b)) => Some((a.to_bits() ^ b.to_bits()).leading_zeros()),
        (IpAddr::V6(a), IpAddr::V6(b)) => Some((a.to_bits() ^ b.to_bits()).leading_zeros()),
        _ => None,
    }
}

/// A non-blocking socket for the IP version of `address`. Where the kernel picks its source address,
/// that is not a temporary one.
pub fn underlay_socket(address: SocketAddr, kind: Type) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), kind.nonblocking(), None)?;
    if address.is_ipv6() {
        let (level, name) = (libc::IPPROTO_IPV6, libc::IPV6_ADDR_PREFERENCES);
        let public: libc::c_int = libc::IPV6_PREFER_SRC_PUBLIC;
        // SAFETY: the socket is open, and the kernel reads the four bytes of `public`.
        nix::Error::result(unsafe {
            libc::setsockopt(socket.as_raw_fd(), level, name, (&raw const public).cast(), 4)
        })?;
    }
    Ok(socket)
}

/// The source address that the routing table gives for `remote`, with port 0. No packet is sent.
pub fn routed_source(remote: SocketAddr) -> io::Result<SocketAddr> {
    let socket = underlay_socket(remote, Type::DGRAM)?;
    socket.connect(&remote.into())?;
    let mut source = socket.local_addr()?.as_socket().ok_or(io::ErrorKind::InvalidData)?;
    source.set_port(0);
    Ok(source)
}

/// Under `ip vrf exec`, each new socket is bound to the VRF.
fn runs_in(vrf: &str) -> bool {
    let device = Socket::new(Domain::IPV4, Type::DGRAM, None).and_then(|socket| socket.device());
    device.is_ok_and(|name| name.as_deref() == Some(vrf.as_bytes()))
}

/// The addresses of the calling thread's network namespace, usable or not.
pub fn host_addresses() -> io::Result<Vec<HostAddress>> {
    all(&Netlink::open(&[])?)
}

/// The usable addresses, but for those of the interface with the index `except`.
pub(super) fn list(netlink: &Netlink, except: Option<u32>) -> io::Result<Vec<HostAddress>> {
    let mut addresses = all(netlink)?;
    addresses.retain(|it| it.is_usable && Some(it.index) != except);
    Ok(addresses)
}

/// By family and interface, and within one the primary first. Loopback addresses are left out: no
/// peer calls there, and rdma_cm would bind one to whichever device comes first.
fn all(netlink: &Netlink) -> io::Result<Vec<HostAddress>> {
    let link = |index| match Link::by_index(netlink, index) {
        Err(error) if error.raw_os_error() != Some(libc::ENODEV) => {
            log::warn!("cannot read interface {index}, so its addresses are not used: {error}");
            None
        }
        outcome => outcome.ok(),
    };
    let examine = |index| {
        let own: Link = link(index)?;
        let top = if own.is_vrf { link(index) } else { own.controller.and_then(link) };
        let vrf = top.filter(|it| it.is_vrf && !runs_in(&it.name)).map(|it| it.name);
        let is_guest_bridge = own.is_bridge
            && Link::ports(netlink, index).is_ok_and(|all| all.iter().all(|it| it.leads_to_guest));
        Some((own, vrf, is_guest_bridge))
    };
    let mut links = HashMap::new();
    let describe = |Address { index, net, bindable, is_lasting, .. }| {
        let (link, vrf, is_guest_bridge) =
            links.entry(index).or_insert_with(|| examine(index)).as_ref()?;
        Some(HostAddress {
            has_carrier: link.has_carrier,
            is_usable: link.up && bindable,
            is_lasting: is_lasting && !link.is_loopback,
            is_on_guest_bridge: *is_guest_bridge,
            vrf: vrf.clone(),
            ..HostAddress::new(net, &link.name, index)
        })
    };
    let addresses = Address::all(netlink)?.into_iter();
    Ok(addresses.filter(|it| !it.net.addr().is_loopback()).filter_map(describe).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_subnet_counts_first_then_the_version_then_lasting_then_similarity() {
        let all = [
            ("203.0.113.200/32", false),
            ("192.0.2.9/24", false),
            ("192.0.2.1/24", true),
            ("203.0.113.1/26", true),
            ("198.18.0.9/24", false),
            ("2001:db8::9/64", false),
        ];
        let all = all.map(|(net, is_lasting)| HostAddress {
            is_lasting,
            ..HostAddress::new(net.parse().unwrap(), "eth0", 1)
        });
        for (other, expected) in [
            ("192.0.2.8", "192.0.2.1"),
            ("198.18.0.2", "198.18.0.9"),
            ("203.0.113.201", "203.0.113.1"),
            ("2001:db8:1::2", "2001:db8::9"),
        ] {
            let best = HostAddress::best(&all, &[other.parse().unwrap()]).unwrap();
            assert_eq!(best.ip().to_string(), expected, "{other}");
        }
        assert_eq!(HostAddress::best(&all, &[]), Some(&all[2]));
    }
}
