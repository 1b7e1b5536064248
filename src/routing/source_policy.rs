//! Which source addresses a peer's packets may have.

use std::net::IpAddr;

use super::forwarding::Path;
use super::{Forwarding, PeerId};
use crate::packet::icmp;

/// The check for one peer: a packet enters only if its source routes back to that peer, or
/// would if the peer were not on standby. With `source-check` off, only the addresses that are
/// another node's own are refused.
#[derive(Clone, Copy)]
pub struct SourcePolicy<'a> {
    pub forwarding: &'a Forwarding,
    pub sender: PeerId,
}

impl SourcePolicy<'_> {
    #[inline]
    pub fn admits(&self, source: IpAddr) -> bool {
        let Self { forwarding, sender } = *self;
        if forwarding.admits_any_source {
            return !forwarding.is_reserved(source, sender);
        }
        let is_in_force = match forwarding.path(source) {
            Path::Direct(peer) => peer == Some(sender),
            Path::Via(gateways) => {
                gateways.iter().any(|it| forwarding.neighbour(it.address) == Some(sender))
            }
        };
        is_in_force || forwarding.is_standby_for(source, sender)
    }

    /// Whether the frame that begins with `start` is an ICMP error about a packet that this peer may
    /// have been given. Any router behind the peer can send one, from an address that no route leads to.
    #[cold]
    pub fn admits_error(&self, source: IpAddr, start: &[u8]) -> bool {
        icmp::quoted_destination(start).is_some_and(|destination| self.admits(destination))
            && !self.forwarding.is_reserved(source, self.sender)
    }
}
