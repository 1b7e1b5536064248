//! The configuration: what it holds once it has been read and checked.

mod checks;
mod document;
mod error;
mod files;
mod keys;
mod schema;
mod source;
#[cfg(test)]
mod tests;
mod value;

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use ipnet::IpNet;

pub use self::error::Error;
use self::files::Text;
pub use self::files::{Files, directory, locate, names, replace_file};
pub use self::keys::{Key, parse_keys, read_keys};
pub use self::schema::{INTERFACE_KEYS, PEER_KEYS, TUNING_KEYS};
pub use self::source::{Handover, Loaded, Snapshot, Source};
pub use self::value::{parse_interface_name, parse_prefix};

/// The most peers that one interface takes.
pub const MAX_PEERS: usize = 4096;
/// The most lanes, and the most endpoints of one peer.
pub const MAX_LANES: usize = 32;
/// The most keys in a key file: the old and the new one of a rotation.
pub const MAX_KEYS: usize = 2;

/// A whole, valid configuration.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Config {
    pub interface: Interface,
    /// Sorted by name, and without the entry for this node.
    pub peers: Vec<Peer>,
    pub tuning: Tuning,
}

impl Config {
    /// Reads the file at `path` and its drop-ins. The key file is named but not read.
    pub fn load(path: &Path) -> Result<Self, Error> {
        Files::read(path)?.parse()
    }

    /// Parses `text` as if it were `STEM.toml` in the configuration folder, with no drop-ins.
    pub fn parse(text: &str, stem: &str) -> Result<Self, Error> {
        let main = Text { path: directory().join(format!("{stem}.toml")), text: text.to_owned() };
        Files { main, drop_ins: Vec::new(), skipped: Vec::new() }.parse()
    }
}

/// The `[interface]` table.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interface {
    pub name: String,
    /// `address`. Never empty.
    pub addresses: Vec<IpNet>,
    /// `mtu`: 576 to 65,520.
    pub mtu: u16,
    pub port: u16,
    pub tcp_port: u16,
    /// `listen`. Empty means every usable address.
    pub listen: Vec<IpAddr>,
    /// `transport`: the default for peers.
    pub transport: Transport,
    /// `key-file`, as an absolute path.
    pub key_file: Option<PathBuf>,
    /// `table`: the routing table for the peers' prefixes. `"main"` is 254, and `"off"` is none.
    pub table: Option<u32>,
    /// `broadcast`: whether broadcast and multicast packets are copied to every peer.
    pub broadcast: bool,
}

impl Interface {
    /// An interface with every optional key at its default.
    pub fn new(name: String, addresses: Vec<IpNet>) -> Self {
        Self {
            name,
            addresses,
            mtu: 65_520,
            port: 4755,
            tcp_port: 4756,
            listen: Vec::new(),
            transport: Transport::Rdma,
            key_file: None,
            table: Some(254),
            broadcast: true,
        }
    }

    /// The address by which peers know this node.
    pub fn identity(&self) -> IpAddr {
        self.addresses[0].addr()
    }
}

/// A `[peer.NAME]` table.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Peer {
    pub name: String,
    /// `endpoint`. It may be empty only with a key: the peer then has to call.
    pub endpoints: Vec<Endpoint>,
    /// `allowed-ips`. Never empty, and without host bits.
    pub allowed_ips: Vec<IpNet>,
    /// `transport`, or else the interface's.
    pub transport: Transport,
}

/// Where a peer listens.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Endpoint {
    pub host: Host,
    /// The peer's `tcp-port` under `transport = "tcp"`, else its `port`. Under `"auto"` its
    /// `tcp-port` is this plus the local `tcp-port` minus the local `port`.
    pub port: Option<u16>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Host {
    Address(IpAddr),
    Name(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    Rdma,
    Tcp,
    /// RDMA, with TCP as a fallback while RDMA does not work.
    Auto,
}

/// The `[tuning]` table.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tuning {
    /// `lanes`: 1 to [`MAX_LANES`]. The default depends on the fastest port and the CPUs.
    pub lanes: Option<usize>,
    /// `cpus`: lane k is pinned to entry k, wrapping around.
    pub cpus: Vec<usize>,
    pub offload: bool,
    pub packing: bool,
    pub busy_poll: BusyPoll,
    pub bulk: Bulk,
    /// `window`: the most receives posted on one connection, 4 to 1,024.
    pub window: usize,
    /// `send-buffers`: 64 KiB transmit buffers per lane, 16 to 16,384.
    pub send_buffers: usize,
    /// `receive-buffers`: the receives that a lane's windows on one device may hold together
    /// beyond their first four each, 0 to 8,192.
    pub receive_buffers: usize,
    /// `fragment-size`: the least size of a fragment in bytes, a multiple of 4,096 up to 65,536.
    pub fragment_size: usize,
    /// `scatter-entries`: the most entries in a receive, 1 to 32. One is a flat buffer.
    pub scatter_entries: usize,
    pub tos: Option<u8>,
    /// `keepalive`: whether peers are asked for keepalives. If not, the two timeouts are off.
    pub keepalive: bool,
    /// `stall-timeout`, in seconds: 0.5 to 3,600.
    pub stall_timeout: Duration,
    /// `dead-timeout`, in seconds: more than `stall-timeout`, up to 86,400.
    pub dead_timeout: Duration,
}

impl Default for Tuning {
    fn default() -> Self {
        Self {
            lanes: None,
            cpus: Vec::new(),
            offload: true,
            packing: true,
            busy_poll: BusyPoll::Adaptive,
            bulk: Bulk::Send,
            window: 64,
            send_buffers: 256,
            receive_buffers: 480,
            fragment_size: 4096,
            scatter_entries: 32,
            tos: None,
            keepalive: true,
            stall_timeout: Duration::from_secs(2),
            dead_timeout: Duration::from_secs(30),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BusyPoll {
    Adaptive,
    Always,
    Never,
}

/// The RDMA operation that carries large packets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bulk {
    Send,
    Write,
}
