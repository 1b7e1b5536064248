//! The subscription to netlink's notifications of links, addresses, routes, rules and nexthop objects.

use std::io;

use netlink_packet_route::RouteNetlinkMessage as Message;
use netlink_packet_route::link::LinkMessage;

use super::addresses::Address;
use super::netlink::{Netlink, decode};
use super::next_hops::{RTM_DELNEXTHOP, RTM_NEWNEXTHOP, RTNLGRP_NEXTHOP};
use super::routes::Route;

pub(super) struct Notification<'a> {
    pub subject: Subject<'a>,
    /// False if the subject was deleted.
    pub exists: bool,
    pub flags: u16,
    /// The port of the socket that asked for the change, if the kernel names it.
    pub port: u32,
}

pub(super) enum Subject<'a> {
    Link(LinkMessage),
    Address(Address),
    Route(Route),
    Rule,
    /// A nexthop object, undecoded.
    Object(&'a [u8]),
}

/// A socket for the notifications of the calling thread's network namespace.
pub(super) fn subscribe() -> io::Result<Netlink> {
    let netlink = Netlink::open(&[
        libc::RTNLGRP_LINK,
        libc::RTNLGRP_IPV4_IFADDR,
        libc::RTNLGRP_IPV6_IFADDR,
        libc::RTNLGRP_IPV4_ROUTE,
        libc::RTNLGRP_IPV6_ROUTE,
        libc::RTNLGRP_IPV4_RULE,
        libc::RTNLGRP_IPV6_RULE,
    ])?;
    // Joining fails before Linux 5.3, which has no nexthop objects.
    let _ = netlink.socket.add_membership(RTNLGRP_NEXTHOP);
    Ok(netlink)
}

/// Gives `each` up to `max` of the waiting notifications. An error means that some were lost.
pub(super) fn read(
    subscription: &Netlink,
    max: usize,
    mut each: impl FnMut(&Notification),
) -> io::Result<()> {
    subscription.drain(max, |message| {
        let (kind, flags, port) = (message.message_type(), message.flags(), message.port_number());
        let subject = match kind {
            RTM_NEWNEXTHOP | RTM_DELNEXTHOP => Some(Subject::Object(message.payload())),
            libc::RTM_NEWRULE | libc::RTM_DELRULE => Some(Subject::Rule),
            _ => decode(message)?.and_then(subject),
        };
        let deletions = [libc::RTM_DELLINK, libc::RTM_DELADDR, libc::RTM_DELROUTE, RTM_DELNEXTHOP];
        if let Some(subject) = subject {
            each(&Notification { subject, exists: !deletions.contains(&kind), flags, port });
        }
        Ok(())
    })
}

fn subject<'a>(message: Message) -> Option<Subject<'a>> {
    match message {
        Message::NewLink(it) | Message::DelLink(it) => Some(Subject::Link(it)),
        Message::NewAddress(it) | Message::DelAddress(it) => {
            Address::read(it).map(Subject::Address)
        }
        Message::NewRoute(it) | Message::DelRoute(it) => Route::read(it).map(Subject::Route),
        _ => None,
    }
}
