//! Checks that involve more than one value.

use std::collections::HashMap;
use std::net::IpAddr;

use ipnet::IpNet;

use super::document::{Document, Table};
use super::{
    Cluster, Config, Encrypt, Error, Host, Interface, MAX_ETHERNET_PEERS, MAX_MEMBER_ADDRESSES,
    MAX_PEERS, Mode, Peer, Setup, Transport, Tuning,
};

pub const IPV6_MIN_MTU: u16 = 1280;
pub(super) const NEEDS_ETHERNET: &str =
    "needs interface.mode = \"ethernet\"; set that, or remove it";

/// Checks `config`, and takes this node's own entry out of its peers.
pub(super) fn finish(mut config: Config, document: &Document<'_>) -> Result<Config, Error> {
    interface(&config.interface, &document.interface)?;
    tuning(&config.tuning, &document.tuning)?;
    // Before this node's entry is removed, so that all nodes reject a shared list alike.
    distinct_prefixes(&config.peers, document)?;

    config.remove_own_entry();
    if let Some((settings, table)) = config.cluster.as_ref().zip(document.cluster.as_ref()) {
        cluster(settings, table, &config.interface, &document.interface)?;
    }
    let max = if config.interface.is_ethernet() { MAX_ETHERNET_PEERS } else { MAX_PEERS };
    if let Some(extra) = config.peers.get(max) {
        let count = config.peers.len();
        let problem = format!("there are {count} peers, and an interface takes at most {max}");
        let table = &document.peers[&extra.name];
        return Err(table.error(naming_key(table), problem));
    }
    port_settings(&config, &document.interface)?;
    for each in &config.peers {
        peer(each, &config.interface, &document.peers[&each.name])?;
    }
    distinct_endpoints(&config, document)?;
    // Last, since the checks above know when `false` is no way out.
    if !document.interface.has("key-file") {
        let problem = "missing; make a key for all nodes with `rctun genkey FILE` and name that \
                       file here, or set key-file = false to run with no authentication and no \
                       encryption";
        return Err(document.interface.error("key-file", problem));
    }
    Ok(config)
}

/// Which keys of `[interface]` go with `mode`, and with each other.
pub(super) fn mode(mode: Mode, has_address: bool, table: &Table<'_>) -> Result<(), Error> {
    let [bridge, identity] = ["bridge", "identity"].map(|key| table.has(key));
    let (key, problem) = match mode {
        Mode::Ip if bridge => ("bridge", NEEDS_ETHERNET),
        Mode::Ip if identity => ("identity", NEEDS_ETHERNET),
        Mode::Ip if !has_address => {
            ("address", "missing; give this node's tunnel address, like \"198.51.100.1/24\"")
        }
        _ if has_address && bridge => (
            "address",
            "does not work on a port of a bridge; put it on the bridge, and set identity here",
        ),
        _ if has_address && identity => {
            ("identity", "is for a node without an address; remove one of them")
        }
        _ if !has_address && !identity => {
            ("identity", "missing; name this node, like \"198.51.100.1\", or give it an address")
        }
        _ if identity && table.has("host-from") => {
            ("host-from", "completes an address, and there is none; remove it")
        }
        _ if bridge && table.has("mtu") => {
            ("mtu", "is taken from the bridge; remove it, and set it there")
        }
        _ => return Ok(()),
    };
    Err(table.error(key, problem))
}

/// The key by which a peer's table says which node it stands for.
fn naming_key(table: &Table<'_>) -> &'static str {
    if table.has("identity") { "identity" } else { "allowed-ips" }
}

fn is_own(interface: &Interface, address: IpAddr) -> bool {
    interface.addresses.iter().any(|own| own.addr() == address)
}

fn check_ipv6_mtu(prefixes: &[IpNet], mtu: u16) -> Result<(), String> {
    match prefixes.iter().find(|prefix| prefix.addr().is_ipv6() && mtu < IPV6_MIN_MTU) {
        Some(prefix) => Err(format!(
            "{prefix} is IPv6, which needs an MTU of at least {IPV6_MIN_MTU}, and interface.mtu \
             is {mtu}"
        )),
        None => Ok(()),
    }
}

fn encrypt(wanted: Encrypt, interface: &Interface, table: &Table<'_>) -> Result<(), Error> {
    if wanted != Encrypt::Off && interface.key_file.is_none() {
        return Err(table.error(
            "encrypt",
            "needs a key in interface.key-file; `rctun genkey FILE` makes one for all nodes",
        ));
    }
    Ok(())
}

fn interface(interface: &Interface, table: &Table<'_>) -> Result<(), Error> {
    encrypt(interface.encrypt, interface, table)?;
    let addresses = &interface.addresses;
    check_ipv6_mtu(addresses, interface.mtu).map_err(|problem| table.error("address", problem))?;
    check_ipv6_mtu(&interface.floating, interface.mtu)
        .map_err(|problem| table.error("floating", problem))?;
    for (index, address) in addresses.iter().map(IpNet::addr).enumerate() {
        if addresses[..index].iter().any(|earlier| earlier.addr() == address) {
            return Err(table.error("address", format!("{address} is listed twice")));
        }
    }
    if let Some(from) = &interface.host_from {
        if *from == interface.name && interface.netns.is_none() {
            return Err(
                table.error("host-from", "that is the tunnel; name the underlay's interface")
            );
        }
        if let Some(own) = addresses.iter().find(|it| **it != it.trunc() || is_single(it)) {
            let problem =
                format!("{own} is no network; with host-from, write it like \"198.51.100.0/24\"");
            return Err(table.error("address", problem));
        }
    }
    if interface.port == interface.tcp_port {
        let key = if table.has("tcp-port") { "tcp-port" } else { "port" };
        let problem = format!("port and tcp-port are both {}", interface.port);
        return Err(table.error(key, problem + "; make them differ, as iWARP uses real TCP ports"));
    }
    match interface.listen.iter().filter_map(Host::ip).find(|&it| is_own(interface, it)) {
        Some(address) => Err(table.error("listen", inside_the_tunnel(address))),
        None => Ok(()),
    }
}

fn is_single(prefix: &IpNet) -> bool {
    prefix.prefix_len() == prefix.max_prefix_len()
}

fn cluster(
    cluster: &Cluster,
    table: &Table<'_>,
    interface: &Interface,
    interface_table: &Table<'_>,
) -> Result<(), Error> {
    if interface.key_file.is_none() {
        let problem = "[cluster] needs a key; `rctun genkey FILE` makes one for all nodes";
        return Err(interface_table.error("key-file", problem));
    }
    let Some(&own) = interface.addresses.first() else { return Ok(()) };
    let is_bare_network = interface.host_from.is_none()
        && own == own.trunc()
        && own.prefix_len() + 1 < own.max_prefix_len();
    let problem = match interface.addresses.len() {
        count if count > MAX_MEMBER_ADDRESSES => {
            Some(format!("has {count} entries; with [cluster] the most is {MAX_MEMBER_ADDRESSES}"))
        }
        _ if is_single(&own) && !interface.is_ethernet() => {
            Some(format!("{own} leaves no room for members; give the cluster's prefix length"))
        }
        _ if is_bare_network => {
            Some(format!("{own} is a network; give this node's address in it, or set host-from"))
        }
        _ => None,
    };
    if let Some(problem) = problem {
        return Err(interface_table.error("address", problem));
    }
    for (key, prefixes) in [("advertise", &cluster.advertise), ("accept", &cluster.accept)] {
        check_ipv6_mtu(prefixes, interface.mtu).map_err(|why| table.error(key, why))?;
    }
    if let Some(prefix) =
        cluster.advertise.iter().find(|it| interface.addresses.iter().any(|own| own.contains(*it)))
    {
        let problem =
            format!("{prefix} lies in the interface's own subnet; use interface.floating for that");
        return Err(table.error("advertise", problem));
    }
    let is_inside = |seed: &IpAddr| {
        interface.netns.is_none() && interface.addresses.iter().any(|own| own.contains(seed))
    };
    match cluster.join.iter().filter_map(|it| it.host.ip()).find(is_inside) {
        Some(seed) => Err(table.error("join", inside_the_tunnel(seed))),
        None => Ok(()),
    }
}

/// rdma_cm takes all of these from the interface of an address, and from the subnet manager.
fn port_settings(config: &Config, table: &Table<'_>) -> Result<(), Error> {
    let ports = &config.interface.ports;
    let given = [
        ("devices", !ports.devices.is_empty()),
        ("gid-subnets", !ports.gid_subnets.is_empty()),
        ("pkey", ports.pkey.is_some()),
        ("service-level", ports.service_level != 0),
        ("path-mtu", ports.path_mtu.is_some()),
    ];
    let is_used = config.interface.setup == Setup::Tcp || config.uses_setup(Setup::Tcp);
    match given.into_iter().find(|&(_, is_given)| is_given && !is_used) {
        Some((key, _)) => {
            Err(table.error(key, "has no effect without setup = \"tcp\"; add that, or remove it"))
        }
        None => Ok(()),
    }
}

fn inside_the_tunnel(address: IpAddr) -> String {
    format!("{address} is an address of the tunnel itself; give an address on the underlay")
}

fn tuning(tuning: &Tuning, table: &Table<'_>) -> Result<(), Error> {
    let Some(key) = ["dead-timeout", "stall-timeout"].into_iter().find(|key| table.has(key)) else {
        return Ok(());
    };
    if !tuning.keepalive {
        return Err(table.error(key, "has no effect with keepalive = false; remove one of them"));
    }
    if tuning.dead_timeout <= tuning.stall_timeout {
        let (dead, stall) = (tuning.dead_timeout, tuning.stall_timeout);
        let problem =
            format!("dead-timeout ({dead:?}) must be more than stall-timeout ({stall:?})");
        return Err(table.error(key, problem));
    }
    Ok(())
}

fn peer(peer: &Peer, interface: &Interface, table: &Table<'_>) -> Result<(), Error> {
    encrypt(peer.encrypt, interface, table)?;
    if !interface.is_ethernet() {
        check_ipv6_mtu(&peer.allowed_ips, interface.mtu)
            .map_err(|why| table.error("allowed-ips", why))?;
    }
    if let Some(own) = peer.allowed_ips.iter().find(|p| is_single(p) && is_own(interface, p.addr()))
    {
        let (own, identity) = (own.addr(), interface.identity());
        let problem = format!(
            "{own} is this node's own address; remove it, or add {identity} if this entry stands \
             for this node"
        );
        return Err(table.error(naming_key(table), problem));
    }
    if peer.endpoints.is_empty() && interface.key_file.is_none() {
        let problem = "missing; give the peer's underlay address, or set interface.key-file so \
                       that it can prove itself when it calls";
        return Err(table.error("endpoint", problem));
    }
    for endpoint in &peer.endpoints {
        if let Host::Address(address) = endpoint.host
            && is_own(interface, address)
        {
            return Err(table.error("endpoint", inside_the_tunnel(address)));
        }
        if endpoint.host.zone() == Some(&interface.name) && interface.netns.is_none() {
            let problem =
                format!("{endpoint} is on the tunnel itself; name the underlay's interface");
            return Err(table.error("endpoint", problem));
        }
        if let (Transport::Auto, Setup::RdmaCm, Some(port)) =
            (peer.transport, peer.setup, endpoint.port)
        {
            let tcp = i32::from(port) + i32::from(interface.tcp_port) - i32::from(interface.port);
            if !(1..=i32::from(u16::MAX)).contains(&tcp) {
                let problem = format!(
                    "under transport = \"auto\" the TCP port of {endpoint} would be {tcp}; choose \
                     another port"
                );
                return Err(table.error("endpoint", problem));
            }
        }
    }
    Ok(())
}

fn distinct_prefixes(peers: &[Peer], document: &Document<'_>) -> Result<(), Error> {
    let mut owners = HashMap::new();
    for peer in peers {
        for prefix in &peer.allowed_ips {
            if let Some(first) = owners.insert(prefix, &peer.name) {
                return Err(duplicate_error(document, naming_key, prefix, first, &peer.name));
            }
        }
    }
    Ok(())
}

fn distinct_endpoints(config: &Config, document: &Document<'_>) -> Result<(), Error> {
    let mut owners = HashMap::new();
    for peer in &config.peers {
        let Interface { port, tcp_port, .. } = config.interface;
        let default = if peer.setup.has_tcp_endpoints(peer.transport) { tcp_port } else { port };
        for endpoint in &peer.endpoints {
            let target = (&endpoint.host, endpoint.port.unwrap_or(default));
            if let Some(first) = owners.insert(target, &peer.name) {
                return Err(duplicate_error(document, |_| "endpoint", endpoint, first, &peer.name));
            }
        }
    }
    Ok(())
}

fn duplicate_error(
    document: &Document<'_>,
    key: fn(&Table<'_>) -> &'static str,
    what: impl std::fmt::Display,
    first: &str,
    second: &str,
) -> Error {
    let (earlier, later) = (&document.peers[first], &document.peers[second]);
    let position = earlier.position(key(earlier));
    let problem = format!("{what} is already given to peer {first} ({position}); keep one of them");
    later.error(key(later), problem)
}
