//! Why the interface could not be made or set up.

use std::io;
use std::net::IpAddr;
use std::path::PathBuf;

use ipnet::IpNet;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "cannot open /dev/net/tun: {0}; run `modprobe tun`, or in a container pass the device in \
         (--device /dev/net/tun)"
    )]
    NoDevice(io::Error),
    #[error(
        "cannot {0}: CAP_NET_ADMIN is missing; start rctun@.service, or run as root (in a \
         container, with --cap-add NET_ADMIN)"
    )]
    NotPermitted(String),
    #[error(
        "cannot create {0}: the name belongs to a device that is not a multi-queue TUN, or TAP in Ethernet mode; delete \
         that device, or set another interface.name"
    )]
    NameTaken(String),
    #[error(
        "cannot create {0}: another process is using that interface; stop it (systemctl stop \
         rctun@{0}), or set another interface.name"
    )]
    InUse(String),
    #[error("{0} was deleted while it was being set up; start again")]
    Deleted(String),
    #[error(
        "cannot add {address} to {name}: IPv6 is disabled; set the sysctl \
         net.ipv6.conf.default.disable_ipv6 to 0, or take the address out of interface.address"
    )]
    NoIpv6 { name: String, address: IpNet },
    #[error(
        "the endpoint {endpoint} lies in {prefix}, which leads into the tunnel itself; an endpoint \
         is the peer's address on the underlying network, so change it, or that entry of \
         interface.address, interface.floating or allowed-ips"
    )]
    Loop { endpoint: IpAddr, prefix: IpNet },
    #[error(
        "cannot route {prefix} to {name}: table {table} has another route for it; delete that \
         route, take the prefix out of allowed-ips, or set another interface.table"
    )]
    RouteTaken { name: String, prefix: IpNet, table: u32 },
    #[error(
        "cannot use the network namespace {}: {cause}; create it with `ip netns add`, or correct \
         interface.netns", path.display()
    )]
    NoNamespace { path: PathBuf, cause: io::Error },
    #[error(
        "cannot enter the network namespace {}: that takes CAP_SYS_ADMIN; run as root, or give the \
         unit the drop-in /usr/share/doc/rctun/examples/netns.conf", .0.display()
    )]
    MayNotEnter(PathBuf),
    #[error("cannot {action}: {cause}")]
    System { action: String, cause: io::Error },
}

impl Error {
    /// The error for a call that failed. `action` completes "cannot ...".
    pub(super) fn of(action: String, cause: io::Error) -> Self {
        match cause.raw_os_error() {
            Some(libc::EPERM) => Self::NotPermitted(action),
            _ => Self::System { action, cause },
        }
    }
}
