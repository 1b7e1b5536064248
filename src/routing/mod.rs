//! Which peer an address belongs to. No I/O.
//!
//! The control thread has the [`Directory`], and each lane its own [`Forwarding`]. Both are kept up
//! to date by the same [`Change`]s. Those come from the config, from the [`Mirror`] of the kernel's
//! routes, and from what peers announce.
//!
//! In Ethernet mode [`MacTable`] takes the place of `Forwarding`, and is kept up to date by [`MacUpdate`]s.

mod directory;
mod floating;
mod forwarding;
mod groups;
mod mac_table;
mod mirror;
mod next_hops;
mod source_policy;
mod table;

use std::net::{IpAddr, Ipv6Addr};
use std::sync::Arc;

pub use directory::{Directory, link_local, mac_address};
pub use floating::{Floating, FloatingClaim};
pub use forwarding::{Forwarding, Target};
pub use groups::is_control_group;
use ipnet::IpNet;
pub use mac_table::{AGE_LIMIT, MAX_MACS, MacTable, MacUpdate, Side};
pub use mirror::{KernelRoute, Mirror, Object, Place};
pub use next_hops::{Gateway, NextHop};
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
    /// Its identity, which no route and no floating address can override.
    Identity(IpAddr),
    Floating(IpAddr),
    /// A multicast group that it has joined.
    Group(IpAddr),
    /// It has not named its groups, or wants them all.
    EveryGroup,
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
    SourceCheck(bool),
    /// The kernel's route to a prefix, if it has one through the interface.
    Route(IpNet, Option<NextHop>),
    /// The gateways of the nexthop object with this id, if it leads into the interface.
    Object(u32, Option<Arc<[Gateway]>>),
}
