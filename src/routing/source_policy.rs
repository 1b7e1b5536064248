//! Which source addresses a peer's packets may have.

use std::net::IpAddr;

use super::{Forwarding, PeerId};

/// The check for one peer: a packet enters only if its source routes back to that peer.
#[derive(Clone, Copy)]
pub struct SourcePolicy<'a> {
    pub forwarding: &'a Forwarding,
    pub sender: PeerId,
}

impl SourcePolicy<'_> {
    #[inline]
    pub fn admits(&self, source: IpAddr) -> bool {
        self.forwarding.peer(source) == Some(self.sender)
    }
}
