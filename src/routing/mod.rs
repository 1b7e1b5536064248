//! Which peer an address belongs to. No I/O.
//!
//! The control thread has the [`Directory`], and each lane its own [`Forwarding`]. Both are kept up
//! to date by the same [`Change`]s.

mod directory;
mod forwarding;
mod source_policy;
mod table;

use std::net::Ipv6Addr;

pub use directory::{Directory, link_local};
pub use forwarding::{Forwarding, Target};
use ipnet::IpNet;
pub use source_policy::SourcePolicy;

slotmap::new_key_type! {
    /// A peer. It carries a generation, so the id of a removed peer never names a later one.
    pub struct PeerId;
}

/// Addresses that belong to a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Claim {
    Prefix(IpNet),
    /// The address derived from the peer's identity. No other peer's prefix can override it.
    LinkLocal(Ipv6Addr),
}

#[derive(Clone, Debug)]
pub enum Change {
    Add(PeerId, Claim),
    /// Does nothing if the claim has passed to another peer.
    Remove(PeerId, Claim),
    /// This node's addresses, its identity first, and whether it sends broadcasts.
    Local {
        addresses: Vec<IpNet>,
        broadcast: bool,
    },
}
