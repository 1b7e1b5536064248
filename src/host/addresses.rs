//! The addresses of interfaces, as netlink describes and changes them.

use std::io;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use ipnet::IpNet;
use netlink_packet_core::{NLM_F_CREATE, NLM_F_EXCL};
use netlink_packet_route::RouteNetlinkMessage as Message;
use netlink_packet_route::address::{
    AddressAttribute, AddressFlags, AddressHeaderFlags, AddressMessage, AddressProtocol,
};

use super::netlink::{Netlink, PROTOCOL, family};
use super::routes;

/// How long the kernel may take to activate new addresses. The wait needs a limit because another
/// process may remove one meanwhile.
const ACTIVATION_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub(super) struct Address {
    pub index: u32,
    pub net: IpNet,
    /// Whether a socket can be bound to it: duplicate address detection is over, and passed.
    pub bindable: bool,
    /// Whether it is the primary address of a subnet, and neither temporary nor deprecated.
    pub is_lasting: bool,
    /// Whether rctun or the kernel's link-local generation made it, rather than an administrator.
    /// Linux keeps rctun's mark since 5.18.
    pub automatic: bool,
}

impl Address {
    pub fn all(netlink: &Netlink) -> io::Result<Vec<Self>> {
        netlink.dump(&Message::GetAddress(AddressMessage::default()), |answer| match answer {
            Message::NewAddress(it) => Self::read(it),
            _ => None,
        })
    }

    pub fn read(AddressMessage { header, attributes, .. }: AddressMessage) -> Option<Self> {
        let (mut local, mut automatic) = (None::<IpAddr>, false);
        for attribute in attributes {
            match attribute {
                AddressAttribute::Local(address) => local = Some(address),
                // Next to a local address, this is the far end of a point-to-point link.
                AddressAttribute::Address(address) => local = local.or(Some(address)),
                AddressAttribute::Protocol(
                    AddressProtocol::LinkLocal | AddressProtocol::Other(PROTOCOL),
                ) => automatic = true,
                AddressAttribute::Flags(flags) => {
                    automatic |= flags.contains(AddressFlags::StablePrivacy);
                }
                _ => {}
            }
        }
        let unusable = AddressHeaderFlags::Tentative | AddressHeaderFlags::Dadfailed;
        let net = IpNet::new(local?, header.prefix_len).ok()?;
        let bindable = !header.flags.intersects(unusable);
        // In IPv6 the flag for a secondary address marks a temporary one.
        let passing = AddressHeaderFlags::Secondary | AddressHeaderFlags::Deprecated;
        let is_lasting = !header.flags.intersects(passing) && net != net.addr().into();
        Some(Self { index: header.index, net, bindable, is_lasting, automatic })
    }
}

/// Adds an address that can be bound at once. See also [`wait_until_local`].
pub(super) fn add(netlink: &Netlink, index: u32, net: IpNet) -> io::Result<()> {
    let mut request = message(index, net);
    if net.addr().is_ipv6() {
        request.header.flags = AddressHeaderFlags::Nodad;
    }
    request.attributes.push(AddressAttribute::Protocol(AddressProtocol::Other(PROTOCOL)));
    netlink.change(Message::NewAddress(request), NLM_F_CREATE | NLM_F_EXCL)
}

/// Waits until the kernel accepts packets to the addresses that were just `added`. It makes the
/// local route of an IPv6 address on a work queue, after it has acknowledged the address.
pub(super) fn wait_until_local(netlink: &Netlink, index: u32, added: &[IpNet]) {
    let deadline = Instant::now() + ACTIVATION_TIMEOUT;
    for address in added.iter().map(IpNet::addr).filter(IpAddr::is_ipv6) {
        while !routes::is_local(netlink, index, address) && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

/// Removes an address, if it is still there: removing a primary removes its secondaries.
pub(super) fn remove(netlink: &Netlink, index: u32, net: IpNet) -> io::Result<()> {
    match netlink.change(Message::DelAddress(message(index, net)), 0) {
        Err(error) if error.kind() == io::ErrorKind::AddrNotAvailable => Ok(()),
        outcome => outcome,
    }
}

fn message(index: u32, net: IpNet) -> AddressMessage {
    let mut message = AddressMessage::default();
    message.header.family = family(net.addr());
    message.header.prefix_len = net.prefix_len();
    message.header.index = index;
    message.attributes =
        vec![AddressAttribute::Local(net.addr()), AddressAttribute::Address(net.addr())];
    message
}
