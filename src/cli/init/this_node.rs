//! What `init` finds out about the host that it runs on.

use std::fs;
use std::net::{IpAddr, ToSocketAddrs};

use ipnet::IpNet;

use super::{Args, Node, is_bare_word};
use crate::cli::{Exit, Failure, doctor};
use crate::config::{Config, Endpoint, Host};
use crate::host::HostAddress;

/// Whether `seed` is this node.
pub(super) fn is_this_node(seed: &Host, args: &Args) -> Result<bool, Failure> {
    let local = doctor::machine()?.addresses;
    let is_own = |ip: IpAddr| ip.is_loopback() || local.iter().any(|own| own.ip() == ip);
    let host_name = nix::unistd::gethostname().unwrap_or_default();
    let is_own_name = |name: &str| {
        host_name.eq_ignore_ascii_case(name)
            || (name, 0).to_socket_addrs().is_ok_and(|mut found| found.any(|it| is_own(it.ip())))
    };
    Ok(args.endpoint.as_ref().is_some_and(|own| own.host == *seed)
        || seed.ip().is_some_and(is_own)
        || seed.name().is_some_and(is_own_name))
}

/// This node as its peers have to list it.
pub(super) fn this_node(args: &Args, config: &Config) -> Result<Node, Failure> {
    let addresses: Vec<_> =
        config.interface.addresses.iter().map(IpNet::addr).chain(args.identity).collect();
    if let Some(peer) = args.peer.iter().find(|peer| peer.addresses.contains(&addresses[0])) {
        let message = format!("peer {} has this node's own address, {}", peer.name, addresses[0]);
        return Err(Failure::new(Exit::Usage, message));
    }
    let is_free = |name: &String| is_bare_word(name) && args.peer.iter().all(|p| p.name != *name);
    let host_name = fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
    let name =
        Some(host_name.trim().to_owned()).filter(|name| name != "localhost" && is_free(name));
    let endpoint = match &args.endpoint {
        Some(endpoint) => endpoint.clone(),
        None => Endpoint { host: own_host(args)?, port: None },
    };
    Ok(Node { name: name.unwrap_or_else(|| addresses[0].to_string()), addresses, endpoint })
}

/// The best local address that the transport can use.
fn own_host(args: &Args) -> Result<Host, Failure> {
    let machine = doctor::machine()?;
    // The peer's name for its own end of the cable is not known. Usually it is the same.
    let zone = args.peer.iter().find_map(|peer| peer.endpoint.host.zone());
    let on_cable = machine.link_local.iter().find(|it| Some(it.interface.as_str()) == zone);
    if let Some(HostAddress { net: IpNet::V6(own), interface, .. }) = on_cable {
        return Ok(Host::LinkLocal(own.addr(), interface.clone()));
    }
    let needs_rdma_address = args.transport == "rdma" && args.setup == "rdma-cm";
    let peers = Vec::from_iter(args.peer.iter().filter_map(|peer| peer.endpoint.host.ip()));
    let mut candidates = machine.rdma_addresses();
    // Under `auto`, an endpoint without an RDMA device would keep the tunnel on TCP for good.
    let prefers_rdma =
        args.transport == "auto" && args.setup == "rdma-cm" && !candidates.is_empty();
    if !needs_rdma_address {
        let is_near = |own: &&HostAddress| peers.iter().any(|peer| own.net.contains(peer));
        candidates.extend(machine.addresses.iter().filter(|own| !prefers_rdma || is_near(own)));
    }
    HostAddress::best(candidates, &peers).map(|own| Host::Address(own.ip())).ok_or_else(|| {
        let what = if needs_rdma_address { "RDMA device with an address" } else { "address" };
        let message = format!(
            "this host has no {what}; `rctun doctor` says what is missing, or give the address \
             that it will have with --endpoint"
        );
        Failure::new(Exit::Unavailable, message)
    })
}
