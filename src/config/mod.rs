//! The configuration: what it holds once it has been read and checked.

mod checks;
mod document;
mod error;
mod fabric;
mod files;
mod host_from;
mod keys;
mod migrate;
mod schema;
mod source;
#[cfg(test)]
mod tests;
mod value;

use std::net::{IpAddr, Ipv6Addr};
use std::path::{Path, PathBuf};
use std::time::Duration;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

pub use self::checks::IPV6_MIN_MTU;
pub use self::error::Error;
pub use self::fabric::{FabricSettings, PortName, PortSettings};
use self::files::Text;
pub use self::files::{Files, directory, locate, names, read_text, replace_file};
pub use self::keys::{Fingerprint, Key, parse_keys, read_keys};
pub use self::migrate::migrate;
pub use self::schema::{CLUSTER_KEYS, INTERFACE_KEYS, PEER_KEYS, TUNING_KEYS};
pub use self::source::{Handover, Loaded, Origin, Snapshot, Source};
pub use self::value::{parse_interface_name, parse_prefix};

/// The most peers that one interface takes.
pub const MAX_PEERS: usize = 4096;
/// The most peers in Ethernet mode, where all are always connected.
pub const MAX_ETHERNET_PEERS: usize = 255;
/// The most lanes, and the most endpoints of one peer.
pub const MAX_LANES: usize = 32;
/// The most keys in a key file: the old and the new one of a rotation.
pub const MAX_KEYS: usize = 2;
/// What one member's gossip has room for: the bytes of its name, its addresses and its prefixes.
pub const MAX_MEMBER_NAME: usize = 64;
pub const MAX_MEMBER_ADDRESSES: usize = 8;
pub const MAX_ADVERTISED: usize = 16;

/// A whole, valid configuration.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Config {
    pub interface: Interface,
    /// Sorted by name, and without the entry for this node.
    pub peers: Vec<Peer>,
    pub cluster: Option<Cluster>,
    pub tuning: Tuning,
}

impl Config {
    /// The entries of `cluster.join`.
    pub fn seeds(&self) -> &[Endpoint] {
        self.cluster.as_ref().map_or(&[], |it| &it.join)
    }

    /// Every other node's address that the configuration gives: those of the peers, then the seeds.
    pub fn endpoints(&self) -> impl Iterator<Item = &Endpoint> + Clone {
        self.peers.iter().flat_map(|peer| &peer.endpoints).chain(self.seeds())
    }

    /// Reads the file at `path` and its drop-ins. The key file is named but not read.
    pub fn load(path: &Path) -> Result<Self, Error> {
        Files::read(path)?.parse()
    }

    /// Parses `text` as if it were `STEM.toml` in the configuration folder, with no drop-ins.
    pub fn parse(text: &str, stem: &str) -> Result<Self, Error> {
        let main = Text { path: directory().join(format!("{stem}.toml")), text: text.to_owned() };
        Files { main, drop_ins: Vec::new(), skipped: Vec::new() }.parse()
    }

    /// One list of peers may serve every node.
    fn remove_own_entry(&mut self) {
        let identity = IpNet::from(self.interface.identity());
        self.peers.retain(|peer| !peer.allowed_ips.contains(&identity));
    }

    /// Whether any peer has one of `transports`. The interface stands for members, and for the
    /// peers to come if there is none.
    pub fn uses(&self, transports: &[Transport]) -> bool {
        self.any_peer(|transport, _| transports.contains(&transport))
    }

    /// Whether any peer may use RDMA with this kind of set-up.
    pub fn uses_setup(&self, wanted: Setup) -> bool {
        self.any_peer(|transport, setup| transport != Transport::Tcp && setup == wanted)
    }

    fn any_peer(&self, has: impl Fn(Transport, Setup) -> bool) -> bool {
        let counts_interface = self.peers.is_empty() || self.cluster.is_some();
        counts_interface && has(self.interface.transport, self.interface.setup)
            || self.peers.iter().any(|peer| has(peer.transport, peer.setup))
    }

    /// Whether the traffic with any peer is meant to be encrypted.
    pub fn encrypts(&self) -> bool {
        self.interface.encrypt != Encrypt::Off
            || self.peers.iter().any(|peer| peer.encrypt != Encrypt::Off)
    }

    pub fn listens_for_rdma(&self) -> bool {
        self.uses(&[Transport::Rdma, Transport::Auto])
    }

    pub fn listens_for_tcp(&self) -> bool {
        self.uses(&[Transport::Tcp, Transport::Auto]) || self.uses_setup(Setup::Tcp)
    }

    /// A port that the daemons of both configurations would listen on, at the same address.
    pub fn shared_port(&self, other: &Self) -> Option<u16> {
        let ports = |config: &Self| {
            let rdma = config.listens_for_rdma().then_some(config.interface.port);
            [rdma, config.listens_for_tcp().then_some(config.interface.tcp_port)]
        };
        let (ours, theirs) = (&self.interface.listen, &other.interface.listen);
        let meet =
            ours.is_empty() || theirs.is_empty() || ours.iter().any(|it| theirs.contains(it));
        ports(self).into_iter().flatten().find(|&port| meet && ports(other).contains(&Some(port)))
    }

    pub fn fabric_settings(&self) -> FabricSettings {
        let Tuning { tos, ack_timeout, bulk, .. } = self.tuning;
        let ports = self.interface.ports.clone();
        FabricSettings { tos, ack_timeout, remote_write: bulk == Bulk::Write, ports }
    }
}

/// The `[interface]` table.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interface {
    pub name: String,
    pub mode: Mode,
    /// `bridge`: the name of the bridge to join.
    pub bridge: Option<String>,
    /// `identity`. It is set exactly if there is no address.
    pub identity: Option<IpAddr>,
    /// `address`. With `host-from` these are networks until [`Config::take_host_part`].
    pub addresses: Vec<IpNet>,
    /// `host-from`: the name of an interface.
    pub host_from: Option<String>,
    /// `mtu`: 576 to 65,520. With `bridge`, the daemon fills in the bridge's.
    pub mtu: u16,
    pub port: u16,
    pub tcp_port: u16,
    /// `listen`. Empty means every usable address. None is a name.
    pub listen: Vec<Host>,
    /// `transport` and `setup`: the defaults for peers.
    pub transport: Transport,
    pub setup: Setup,
    /// `devices`, `gid-subnets`, `pkey`, `service-level` and `path-mtu`.
    pub ports: PortSettings,
    /// `key-file`, as an absolute path. None if that is `false`.
    pub key_file: Option<PathBuf>,
    /// `encrypt`: the default for peers.
    pub encrypt: Encrypt,
    /// `table`: the routing table for the peers' prefixes. `"main"` is 254, and `"off"` is none.
    pub table: Option<u32>,
    /// `broadcast`: whether broadcast and multicast packets are sent to peers.
    pub broadcast: bool,
    /// `next-hops`: whether the gateways of the kernel's routes choose peers.
    pub next_hops: bool,
    /// `source-check`: whether a packet's source must route back to its sender.
    pub source_check: bool,
    /// `floating`: the addresses that may move between nodes. Without host bits.
    pub floating: Vec<IpNet>,
    /// `netns`: the file of the network namespace that gets the interface.
    pub netns: Option<PathBuf>,
}

impl Interface {
    /// The default `port`. That of `tcp-port` is the next.
    pub const PORT: u16 = 4755;

    /// An interface without a key, and with every optional setting at its default.
    pub fn new(name: String, addresses: Vec<IpNet>) -> Self {
        Self {
            name,
            mode: Mode::Ip,
            bridge: None,
            identity: None,
            addresses,
            host_from: None,
            mtu: 65_520,
            port: Self::PORT,
            tcp_port: Self::PORT + 1,
            listen: Vec::new(),
            transport: Transport::Rdma,
            setup: Setup::RdmaCm,
            ports: PortSettings::default(),
            netns: None,
            key_file: None,
            encrypt: Encrypt::Off,
            table: Some(254),
            broadcast: true,
            next_hops: true,
            source_check: true,
            floating: Vec::new(),
        }
    }

    /// The address by which peers know this node.
    pub fn identity(&self) -> IpAddr {
        self.identity.unwrap_or_else(|| self.addresses[0].addr())
    }

    pub fn is_ethernet(&self) -> bool {
        self.mode == Mode::Ethernet
    }
}

/// The `[cluster]` table.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cluster {
    /// `join`. A port is that member's `port`.
    pub join: Vec<Endpoint>,
    /// `name`. The daemon fills in the host's.
    pub name: Option<String>,
    /// `advertise` and `accept`, without host bits.
    pub advertise: Vec<IpNet>,
    pub accept: Vec<IpNet>,
    /// `idle-timeout`. None if that is 0.
    pub idle_timeout: Option<Duration>,
}

impl Default for Cluster {
    fn default() -> Self {
        let (join, name, advertise, accept) = Default::default();
        Self { join, name, advertise, accept, idle_timeout: Some(Duration::from_secs(300)) }
    }
}

/// A `[peer.NAME]` table.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Peer {
    pub name: String,
    /// `endpoint`. It may be empty only with a key: the peer then has to call.
    pub endpoints: Vec<Endpoint>,
    /// `allowed-ips`, or else `identity`. Never empty, and without host bits.
    pub allowed_ips: Vec<IpNet>,
    /// `transport`, `setup` and `encrypt`, or else the interface's.
    pub transport: Transport,
    pub setup: Setup,
    pub encrypt: Encrypt,
}

/// Where a peer listens.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Endpoint {
    pub host: Host,
    /// See [`Setup::has_tcp_endpoints`]. Its other port lies as far from this as ours do.
    pub port: Option<u16>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Host {
    Address(IpAddr),
    /// An IPv6 link-local address, and the name or number of the local interface that it is on.
    LinkLocal(Ipv6Addr, String),
    Name(String),
}

impl Host {
    pub fn name(&self) -> Option<&str> {
        if let Self::Name(name) = self { Some(name) } else { None }
    }

    pub fn ip(&self) -> Option<IpAddr> {
        match *self {
            Self::Address(address) => Some(address),
            Self::LinkLocal(address, _) => Some(address.into()),
            Self::Name(_) => None,
        }
    }

    pub fn zone(&self) -> Option<&str> {
        if let Self::LinkLocal(_, zone) = self { Some(zone) } else { None }
    }
}

/// What the interface carries.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    /// IP packets, routed to their peer
    #[default]
    Ip,
    /// Ethernet frames, as one switch would
    Ethernet,
}

/// How the two ends of an RDMA connection find each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Setup {
    RdmaCm,
    /// By an exchange over TCP, on any network.
    Tcp,
}

impl Setup {
    /// Whether the ports of a peer's endpoints are its `tcp-port`, and not its `port`.
    pub fn has_tcp_endpoints(self, transport: Transport) -> bool {
        self == Self::Tcp || transport == Transport::Tcp
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Transport {
    #[default]
    Rdma,
    Tcp,
    /// RDMA, with TCP as a fallback while RDMA does not work.
    Auto,
}

/// In rising order of strictness.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    clap::ValueEnum,
)]
#[serde(rename_all = "snake_case")]
pub enum Encrypt {
    /// With no peer, which is fastest
    #[default]
    Off,
    /// With every peer that does too
    Prefer,
    /// Refuse every other peer
    Require,
}

impl Encrypt {
    pub fn name(self) -> &'static str {
        match self {
            Self::Off => "off",
            Self::Prefer => "prefer",
            Self::Require => "require",
        }
    }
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
    /// `ack-timeout`: 1 to 31. See [`FabricSettings::ack_timeout`].
    pub ack_timeout: u8,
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
            ack_timeout: FabricSettings::ACK_TIMEOUT,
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
