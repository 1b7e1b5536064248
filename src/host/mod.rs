//! What the daemon needs of the operating system: the TUN device and its addresses and routes,
//! signals, systemd, names, CPUs, cards and limits.

mod addresses;
mod batch;
pub mod cpu;
mod desired;
mod device;
mod error;
mod groups;
mod interface;
mod leftovers;
pub mod limits;
mod links;
mod long_frames;
mod monitor;
mod namespace;
mod netlink;
mod next_hops;
mod notifications;
pub mod numa;
mod owner;
pub mod pcie;
mod pins;
pub mod resolver;
mod routes;
mod rules;
mod signals;
pub mod stderr;
pub mod sysfs;
pub mod systemd;
#[cfg(test)]
pub(crate) mod tests;
mod tun;
mod underlay;
mod watcher;

pub use batch::BATCH;
pub use desired::Desired;
pub use device::{DeviceSpec, lock_device};
pub use error::Error;
pub use interface::Interface;
pub use leftovers::{LeftoverRoutes, Leftovers};
pub use monitor::Changes;
pub use routes::{Egress, is_default, route_to};
pub use signals::{Signal, Signals};
pub use tun::{Tun, TunQueue};
pub use underlay::{HostAddress, host_addresses, routed_source, underlay_socket, vrf_problem};
pub use watcher::Watcher;
