//! Which peer an address belongs to. No I/O.
//!
//! The control thread has the [`Directory`], and each lane its own [`Forwarding`]. Both are kept up
//! to date by the same [`Change`]s. Those come from the config, from the [`Mirror`] of the kernel's
//! routes, and from what peers announce.
//!
//! In Ethernet mode [`MacTable`] takes the place of `Forwarding`, and is kept up to date by [`MacUpdate`]s.

mod directory;
mod forwarding;
mod groups;
mod mac_table;
mod mirror;
mod next_hops;
mod owners;
mod source_policy;
mod table;
mod table_overlaps;

use std::net::{IpAddr, Ipv6Addr};
use std::sync::Arc;

pub use directory::{Directory, link_local, mac_address, mac_of_link_local};
pub use forwarding::{Forwarding, Target};
pub use groups::is_control_group;
use ipnet::IpNet;
pub use mac_table::{AGE_LIMIT, MAX_MACS, MacTable, MacUpdate, Side};
pub use mirror::{KernelRoute, MAIN_TABLE, Mirror, Object, Place};
pub use next_hops::{Gateway, NextHop};
pub use owners::{Candidacies, Owners, Rank, Standing};
pub use source_policy::SourcePolicy;

slotmap::new_key_type! {
    /// A peer. It carries a generation, so the id of a removed peer never names a later one.
    pub struct PeerId;
}

/// A node's word that it has a floating address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FloatingClaim {
    pub address: IpAddr,
    /// The highest wins. See [`Owners::next_stamp`].
    pub stamp: u64,
}

/// Addresses whose packets go to a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Destination {
    Prefix(IpNet),
    /// The address derived from the peer's identity. No other peer's prefix can override it.
    LinkLocal(Ipv6Addr),
    /// The peer's identity, which no route and no floating address can override.
    Identity(IpAddr),
    Floating(IpAddr),
    /// A multicast group that the peer has joined.
    Group(IpAddr),
    /// The peer has not named its groups, or wants them all.
    EveryGroup,
    /// A prefix that the peer may send from, even while another peer has it.
    Source(IpNet),
    /// The peer is absent, and gets its share of a multipath route only if all the others are too.
    LastResort,
}

impl Destination {
    fn has_one_owner(self) -> bool {
        matches!(self, Self::Prefix(_) | Self::LinkLocal(_) | Self::Identity(_) | Self::Floating(_))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Change {
    Add(PeerId, Destination),
    /// Does nothing if the destination has passed to another peer.
    Remove(PeerId, Destination),
    /// This node's addresses, its identity first, and whether it sends broadcasts.
    Local {
        addresses: Vec<IpNet>,
        broadcast: bool,
    },
    SourceCheck(bool),
    /// Whether rctun's routes to the peers' prefixes are in the main table.
    PrefixesInMain(bool),
    /// The main table's route to a prefix, if it has one through the interface.
    Route(IpNet, Option<NextHop>),
    /// The best such route of another table, if the main table has none.
    OtherRoute(IpNet, Option<NextHop>),
    /// The remaining routes to a prefix. Their gateways may send from it.
    Standby(IpNet, Vec<NextHop>),
    /// The gateways of the nexthop object with this id, if it leads into the interface.
    Object(u32, Option<Arc<[Gateway]>>),
}
