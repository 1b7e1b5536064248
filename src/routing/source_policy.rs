//! Which source addresses a peer's packets may have.

use std::net::IpAddr;

use super::forwarding::Path;
use super::{Forwarding, PeerId};

/// The check for one peer: a packet enters only if its source routes back to that peer, or
/// would if the peer were not on standby. With `source-check` off, only the addresses that are another node's own are refused.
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
        match forwarding.path(source) {
            Path::Direct(peer) => peer == Some(sender) || forwarding.is_standby_for(source, sender),
            Path::Via(gateways) => {
                gateways.iter().any(|it| forwarding.neighbour(it.address) == Some(sender))
            }
        }
    }
}
