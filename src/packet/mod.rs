//! IP packets as the TUN gives and takes them. No I/O, and no allocation per packet.
//!
//! A *frame* is a little-endian virtio-net header of [`OFFLOAD_LEN`] bytes, then an IP packet.
//! In Ethernet mode it is an [`EthernetFrame`].

mod ecn;
mod ethernet;
mod fit;
mod flood_kind;
mod fragments;
mod frame;
mod housekeeping;
pub mod icmp;
mod ip;
mod long_header;
mod offload;
#[cfg(test)]
mod samples;
mod segments;
mod tunnel;

pub use ecn::{is_ecn_capable, is_ecn_capable_tcp, mark_congestion};
pub use ethernet::{EthernetFrame, VlanMac, link_len_before_ip};
pub use fit::{Fit, Pieces};
pub use flood_kind::FloodKind;
pub use frame::{Frame, HEADERS_LEN, Handling, addresses, check_received, may_advertise_a_router};
pub use housekeeping::is_housekeeping;
pub use long_header::LongHeader;
pub use offload::{OFFLOAD_LEN, Offloads, ask_for_pages};

/// A frame whose headers contradict each other, its length, or the offloads agreed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("malformed packet")]
pub struct Malformed;
