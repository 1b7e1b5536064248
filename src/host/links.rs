//! Network interfaces, as netlink describes and changes them.

use std::io;

use netlink_packet_core::{NLM_F_CREATE, NLM_F_EXCL, Nla};
use netlink_packet_route::RouteNetlinkMessage as Message;
use netlink_packet_route::link::{
    AfSpecInet6, AfSpecUnspec, In6AddrGenMode, InfoData, InfoKind, LinkAttribute, LinkFlags,
    LinkInfo, LinkLayerType, LinkMessage,
};
use netlink_packet_route::tc::{TcAttribute, TcHandle, TcMessage};

use super::netlink::Netlink;
use crate::config::Mode;

const IFLA_TUN_PERSIST: u16 = 6;
const IFLA_TUN_NUM_QUEUES: u16 = 8;

#[derive(Debug, Default)]
pub(super) struct Link {
    pub index: u32,
    pub name: String,
    pub mtu: u32,
    /// The packets that each transmit queue holds.
    pub queue_len: u32,
    pub up: bool,
    pub has_carrier: bool,
    /// False if IPv6 is disabled, or the MTU is below 1,280.
    pub has_ipv6: bool,
    pub generates_link_local: bool,
    pub accepts_router_advertisements: bool,
    /// Set by `allmulticast on`, and by a multicast router, which Linux shows since 6.1.
    pub takes_all_multicast: bool,
    /// For a multi-queue TUN or TAP, how many of its descriptors are given packets.
    pub queues: Option<u32>,
    /// Whether the link is a TUN or TAP that outlasts its descriptors.
    pub is_persistent: bool,
    pub dropped: u64,
    /// Whether the link has Ethernet headers, as a TAP has.
    pub mode: Mode,
    pub mac: Vec<u8>,
    pub is_bridge: bool,
    /// Whether the link is of a kind that leads to a container or a virtual machine: veth, TUN or TAP.
    pub leads_to_guest: bool,
    pub is_vrf: bool,
    pub is_loopback: bool,
    /// The index of the bridge, bond or VRF that it is a port of.
    pub controller: Option<u32>,
    /// The index of the interface that it sits on, as a VLAN or a macvlan does.
    pub parent: Option<u32>,
    pub alias: String,
}

impl Link {
    pub fn by_name(netlink: &Netlink, name: &str) -> io::Result<Option<Self>> {
        let mut request = LinkMessage::default();
        request.attributes.push(LinkAttribute::IfName(name.to_owned()));
        match Self::get(netlink, request) {
            Err(error) if error.raw_os_error() == Some(libc::ENODEV) => Ok(None),
            link => link.map(Some),
        }
    }

    pub fn by_index(netlink: &Netlink, index: u32) -> io::Result<Self> {
        Self::get(netlink, message(index))
    }

    fn get(netlink: &Netlink, request: LinkMessage) -> io::Result<Self> {
        let Message::NewLink(answer) = netlink.get(Message::GetLink(request))? else {
            return Err(io::ErrorKind::InvalidData.into());
        };
        Ok(Self::read(answer))
    }

    /// The ports of the bridge `index`.
    pub fn ports(netlink: &Netlink, index: u32) -> io::Result<Vec<Self>> {
        let mut request = LinkMessage::default();
        request.attributes.push(LinkAttribute::Controller(index));
        netlink.dump(&Message::GetLink(request), |answer| match answer {
            Message::NewLink(it) => Some(Self::read(it)).filter(|it| it.controller == Some(index)),
            _ => None,
        })
    }

    fn read(answer: LinkMessage) -> Self {
        let up = answer.header.flags.contains(LinkFlags::Up);
        let has_carrier = answer.header.flags.contains(LinkFlags::LowerUp);
        let mut link = Self { index: answer.header.index, up, has_carrier, ..Self::default() };
        link.takes_all_multicast = answer.header.flags.contains(LinkFlags::Allmulti);
        link.is_loopback = answer.header.flags.contains(LinkFlags::Loopback);
        if answer.header.link_layer_type != LinkLayerType::None {
            link.mode = Mode::Ethernet;
        }
        let is_parent_elsewhere =
            answer.attributes.iter().any(|it| matches!(it, LinkAttribute::LinkNetNsId(_)));
        for attribute in answer.attributes {
            match attribute {
                LinkAttribute::IfName(name) => link.name = name,
                LinkAttribute::Mtu(mtu) => link.mtu = mtu,
                LinkAttribute::TxQueueLen(len) => link.queue_len = len,
                LinkAttribute::AllMulticast(users) => link.takes_all_multicast |= users > 0,
                LinkAttribute::Stats64(stats) => link.dropped = stats.tx_dropped,
                LinkAttribute::AfSpecUnspec(families) => link.read_ipv6(&families),
                LinkAttribute::Address(mac) => link.mac = mac,
                LinkAttribute::Controller(index) => link.controller = Some(index),
                LinkAttribute::Link(index) if !is_parent_elsewhere => link.parent = Some(index),
                LinkAttribute::IfAlias(alias) => link.alias = alias,
                LinkAttribute::LinkInfo(info) => {
                    link.is_bridge = info.contains(&LinkInfo::Kind(InfoKind::Bridge));
                    link.leads_to_guest = [InfoKind::Veth, InfoKind::Tun]
                        .into_iter()
                        .any(|kind| info.contains(&LinkInfo::Kind(kind)));
                    link.is_vrf = info.contains(&LinkInfo::Kind(InfoKind::Vrf));
                    // Only a multi-queue device reports its queues.
                    link.queues = tun_attribute(&info, IFLA_TUN_NUM_QUEUES).map(u32::from_ne_bytes);
                    link.is_persistent = tun_attribute(&info, IFLA_TUN_PERSIST) == Some([1]);
                }
                _ => {}
            }
        }
        link
    }

    fn read_ipv6(&mut self, families: &[AfSpecUnspec]) {
        for family in families {
            let AfSpecUnspec::Inet6(settings) = family else { continue };
            for setting in settings {
                match setting {
                    AfSpecInet6::DevConf(sysctls) => {
                        self.has_ipv6 = sysctls.disable_ipv6 == 0;
                        self.accepts_router_advertisements = sysctls.accept_ra != 0;
                    }
                    AfSpecInet6::AddrGenMode(mode) => {
                        self.generates_link_local = *mode != In6AddrGenMode::None;
                    }
                    _ => {}
                }
            }
        }
    }

    pub fn stop_generating_link_local(&self, netlink: &Netlink) -> io::Result<()> {
        let ipv6 = AfSpecUnspec::Inet6(vec![AfSpecInet6::AddrGenMode(In6AddrGenMode::None)]);
        self.set(netlink, LinkAttribute::AfSpecUnspec(vec![ipv6]))
    }

    pub fn go_without_qdisc(&self, netlink: &Netlink) -> io::Result<()> {
        let mut request = TcMessage::with_index(self.index.cast_signed());
        request.header.parent = TcHandle::ROOT;
        request.attributes.push(TcAttribute::Kind("noqueue".into()));
        netlink.change(Message::NewQueueDiscipline(request), NLM_F_CREATE | NLM_F_EXCL)
    }

    pub fn delete(&self, netlink: &Netlink) -> io::Result<()> {
        netlink.change(Message::DelLink(message(self.index)), 0)
    }

    pub fn set_up(&self, netlink: &Netlink) -> io::Result<()> {
        let mut request = message(self.index);
        (request.header.flags, request.header.change_mask) = (LinkFlags::Up, LinkFlags::Up);
        netlink.change(Message::SetLink(request), 0)
    }

    pub fn set(&self, netlink: &Netlink, attribute: LinkAttribute) -> io::Result<()> {
        let mut request = message(self.index);
        request.attributes.push(attribute);
        netlink.change(Message::SetLink(request), 0)
    }
}

/// Returns once any change of a link or an address that is under way has finished. The kernel
/// announces one before it removes the routes that depend on it, and a dump takes no lock. A request
/// that sets nothing does.
pub(super) fn await_changes(netlink: &Netlink, index: u32) -> io::Result<()> {
    netlink.change(Message::SetLink(message(index)), 0)
}

fn message(index: u32) -> LinkMessage {
    let mut message = LinkMessage::default();
    message.header.index = index;
    message
}

fn tun_attribute<const N: usize>(info: &[LinkInfo], kind: u16) -> Option<[u8; N]> {
    let attributes = info.iter().find_map(|it| match it {
        LinkInfo::Data(InfoData::Tun(attributes)) => Some(attributes),
        _ => None,
    })?;
    let mut value = [0; N];
    attributes.iter().find(|it| it.kind() == kind && it.value_len() == N)?.emit_value(&mut value);
    Some(value)
}
