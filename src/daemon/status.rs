//! What `rctun status --json` prints. Field names are a promise: add, but never rename or remove.
//! A new field needs a default, so that a command can read the status of the release before it.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::config::{Encrypt, FabricSettings, Fingerprint, Mode, Origin, Transport};
pub use crate::link::peer::PeerState;

/// How long a node looks for the cluster, or for a seed, before that is a fault.
pub const SEARCH_PATIENCE: Duration = Duration::from_secs(5);

/// Counts by reason. Reasons are `snake_case` words, and later versions may add more.
pub type Reasons = BTreeMap<String, u64>;

/// One interface. Counters run from the start of the daemon.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Status {
    pub interface: String,
    pub version: String,
    pub pid: u32,
    pub uptime_seconds: f64,
    pub mode: Mode,
    /// The address by which peers know this node.
    pub identity: Option<IpAddr>,
    /// The bridge that the interface is to be a port of.
    pub bridge: Option<String>,
    /// The first one, if any, is this node's identity.
    pub addresses: Vec<IpNet>,
    /// The floating addresses that this node claims.
    pub floating: Vec<IpAddr>,
    /// The multicast groups that it asks its peers for, or null if it asks for all.
    pub groups: Option<Vec<IpAddr>>,
    /// The prefixes that the kernel routes through a gateway on the interface.
    pub next_hop_routes: u64,
    /// How often all of the interface's routes were read, rather than one change.
    pub route_dumps: u64,
    pub mtu: u16,
    /// Of `checksum`, `tso`, `uso` and `udp-tunnel`, those that the TUN device hands over.
    pub offloads: Vec<String>,
    /// Whether peers must prove a key.
    pub authenticated: bool,
    #[serde(default)]
    pub key_fingerprints: Vec<Fingerprint>,
    /// The interface's setting. A peer may have another.
    pub encrypt: Encrypt,
    pub listeners: Vec<Listener>,
    /// What is missing or wrong now, each with its fix.
    pub warnings: Vec<String>,
    /// The files that the daemon last loaded.
    pub config: Option<Origin>,
    /// Whether those have been edited since. The command finds that out, and not the daemon.
    pub needs_reload: bool,
    /// The settings that the last reload changed, and that wait for a restart.
    pub needs_restart: Vec<String>,
    /// How RDMA connections are made.
    pub fabric: FabricSettings,
    /// The size of all buffer pools and rings.
    pub pool_bytes: u64,
    /// Queue pairs in existence, those that are being made or closed included.
    pub queue_pairs: u64,
    pub devices: Vec<Device>,
    pub lanes: Vec<Lane>,
    /// The listed peers, and the cluster's other members.
    pub peers: Vec<Peer>,
    /// Null without `[cluster]`.
    pub cluster: Option<Cluster>,
    /// Dropped packets, with every reason present: `no_route`, `peer_down`, `queue_full`,
    /// `too_big`, `malformed`, `broadcast_off`, `connection_lost`, `foreign_source`, `no_buffer`,
    /// `tun_refused`, `codel`, `no_listener`, `bad_seal`, `flood_limit`.
    pub drops: Reasons,
    /// For each reason that has occurred, the latest packet whose addresses could be read.
    pub last_drops: BTreeMap<String, DroppedPacket>,
    /// Packets that the kernel dropped because the TUN device's queue was full.
    pub kernel_drops: u64,
    /// Log lines that were dropped because standard error was not read in time.
    pub log_drops: u64,
    /// Handshakes refused by either side, with every reason present: `wrong_key`, `missing_key`,
    /// `unknown_endpoint`, `unknown_peer`, `version`, `malformed`, `busy`, `path_mtu`, `duplicate`,
    /// `missing_feature`, `translated`, `mode`.
    pub refusals: Reasons,
    /// The latest refusal, in words.
    pub last_refusal: Option<String>,
}

impl Status {
    /// How many peers are up, and how many should be. A member that has left is not among either.
    pub fn peers_up(&self) -> (usize, usize) {
        let expected = self.peers.iter().filter(|peer| peer.state != PeerState::Left);
        (expected.clone().filter(|peer| peer.state.counts_as_up()).count(), expected.count())
    }

    /// Whether `word` is this node's name or one of its tunnel addresses.
    pub fn is_called(&self, word: &str) -> bool {
        let mut addresses = self.addresses.iter().map(IpNet::addr).chain(self.identity);
        self.cluster.as_ref().is_some_and(|cluster| cluster.name == word)
            || word.parse().is_ok_and(|address: IpAddr| addresses.any(|own| own == address))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Cluster {
    /// The name and the underlay addresses that this node gives out.
    pub name: String,
    pub endpoints: Vec<IpAddr>,
    /// The other members that are alive.
    pub members: u64,
    /// Of those, the ones that cannot be peers. The warnings say why.
    #[serde(default)]
    pub refused_members: u64,
    /// Whether `join` names another node, and no member has been found.
    pub searching: bool,
    /// Whether no connection has worked since the daemon started.
    #[serde(default)]
    pub never_connected: bool,
    /// Gossip, with the bytes of its UDP payloads. What is received includes what is refused.
    pub tx_datagrams: u64,
    pub tx_bytes: u64,
    pub rx_datagrams: u64,
    pub rx_bytes: u64,
    /// Datagrams that could not be sent.
    pub unsent: u64,
    /// With every reason present: `stranger`, `version`, `truncated`, `oversized`, `wrong_key`,
    /// `misaddressed`, `stale`, `replayed`, `malformed`, `full`.
    pub refused: Reasons,
    /// The nodes whose gossip has had another key in the last 30 s, up to eight.
    #[serde(default)]
    pub wrong_keys: Vec<Sender>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sender {
    pub from: SocketAddr,
    /// The time since its last datagram.
    pub age_seconds: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct DroppedPacket {
    pub source: IpAddr,
    pub destination: IpAddr,
    pub age_seconds: f64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Listener {
    /// `rdma` or `tcp`.
    pub transport: String,
    pub address: SocketAddr,
    pub device: String,
}

/// A device in use, summed over the lanes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Device {
    pub name: String,
    /// `InfiniBand`, `RoCE`, `iWARP` or `TCP`.
    pub kind: String,
    pub numa_node: Option<usize>,
    pub layout: Layout,
    /// Whole receives that the pools have memory for.
    pub receive_buffers: u64,
    /// Of those, the ones in the pools. With no queue pair, that is all of them.
    pub receive_buffers_free: u64,
    /// Fragments that messages filled.
    pub fragments_used: u64,
    /// Fragments that moved, unused, into the next receive.
    pub fragments_recycled: u64,
    /// Messages of at most `layout.tiny_bytes`, whose receive was posted again whole.
    pub tiny_messages: u64,
}

/// The shape of a receive.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Layout {
    pub head_bytes: u64,
    pub fragment_bytes: u64,
    /// Zero for a flat buffer.
    pub fragments: u64,
    pub tiny_bytes: u64,
    /// What a message with one IP packet is longer than that packet.
    pub overhead_bytes: u64,
}

/// IP packets and their bytes. An offloaded frame counts as one packet.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Traffic {
    pub tx_packets: u64,
    pub tx_bytes: u64,
    pub rx_packets: u64,
    pub rx_bytes: u64,
    /// Messages that carried packets. Packing makes these fewer than the packets.
    pub tx_messages: u64,
    pub rx_messages: u64,
    /// Of those, the ones that went by RDMA WRITE.
    pub tx_writes: u64,
    pub rx_writes: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Lane {
    pub traffic: Traffic,
    pub send_buffers: u64,
    pub send_buffers_free: u64,
    /// Sends posted, keepalives and credit messages included.
    pub sends: u64,
    /// Of those, the ones posted inline.
    pub inline_sends: u64,
    /// Completions of sends.
    pub send_completions: u64,
    /// Times the lane went to sleep.
    pub sleeps: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Peer {
    pub name: String,
    /// Whether the peer is known through `[cluster]`, and not listed.
    pub member: bool,
    pub state: PeerState,
    /// For how long it has been in that state.
    pub state_seconds: f64,
    /// As configured.
    pub endpoints: Vec<String>,
    /// The host names among those that have no address yet.
    pub unresolved: Vec<String>,
    /// Its own addresses in the tunnel, with its identity first.
    #[serde(default)]
    pub addresses: Vec<IpAddr>,
    pub allowed_ips: Vec<IpNet>,
    /// The floating addresses whose packets go to it.
    pub floating: Vec<IpAddr>,
    /// The multicast groups that it has joined, or null if it gets them all.
    pub groups: Option<Vec<IpAddr>>,
    /// In Ethernet mode, how many MAC addresses are learnt behind it, and with `--learnt` which.
    pub learnt_count: u64,
    pub learnt: Vec<MacEntry>,
    /// The peer's identity, while it is connected.
    pub identity: Option<IpAddr>,
    /// Its version of rctun, while it is connected or if gossip carries that.
    pub version: Option<String>,
    /// A member's own `encrypt`, if gossip carries that.
    #[serde(default)]
    pub its_encrypt: Option<Encrypt>,
    /// Its keys, if gossip or a connection has told them.
    #[serde(default)]
    pub key_fingerprints: Vec<Fingerprint>,
    /// The smaller of its MTU and ours, while it is connected.
    pub mtu: Option<u16>,
    /// The offloads that pass to it whole.
    pub offloads: Vec<String>,
    /// The peer's setting; whether it has connections and all are encrypted; and if so, with what.
    pub encrypt: Encrypt,
    pub encrypted: bool,
    pub cipher: Option<String>,
    /// For a member, the cipher that a new connection would have, or `none`. Null if that is unknown.
    #[serde(default)]
    pub next_cipher: Option<String>,
    /// The setting for this peer. Each connection has the one in use.
    #[serde(default)]
    pub transport: Transport,
    /// Whether `transport = "auto"` has it on TCP now.
    pub fallback: bool,
    /// From lane to lane, as last measured on its slowest connection.
    pub round_trip_seconds: Option<f64>,
    /// Mistakes in the cluster's set-up that calls have shown, each with its fix.
    pub problems: Vec<String>,
    pub connections: Vec<Connection>,
    /// Connections ever established.
    pub connects: u64,
    pub traffic: Traffic,
    pub queue: Queue,
    /// The peer's share of the interface's drops, without the reasons that are zero.
    pub drops: Reasons,
    /// The latest failure, which may be older than the present connections.
    pub last_error: Option<String>,
    pub last_error_seconds: Option<f64>,
}

impl Peer {
    /// Whether `word` is the peer's name or one of its tunnel addresses.
    pub fn is_called(&self, word: &str) -> bool {
        self.name == word
            || word.parse().is_ok_and(|address: IpAddr| {
                self.addresses.contains(&address) || self.allowed_ips.contains(&address.into())
            })
    }

    /// Why the peer is not up, and what to do. None if it is up or idle.
    pub fn trouble(&self) -> Option<String> {
        let error = self.last_error.as_deref();
        let with_error = |text: &str| error.map_or(text.into(), |error| format!("{text}: {error}"));
        Some(match self.state {
            PeerState::Up | PeerState::Idle => return None,
            PeerState::Connecting => with_error("it is not connected yet"),
            PeerState::Stalled => with_error("it has stopped answering"),
            PeerState::Left => {
                "it was stopped; start rctun there, or drop it with `rctun forget`".into()
            }
            PeerState::Unreachable => {
                let error = error.unwrap_or("it gives out no address that this node can reach");
                let (failing, check) = match self.transport {
                    Transport::Rdma => ("RDMA to it fails", "its RDMA port, cable and switch"),
                    _ => ("connections to it fail", "that no firewall blocks its TCP port"),
                };
                format!(
                    "the node is alive, but {failing}: {error}; run `rctun doctor` on both \
                     nodes, and check {check}"
                )
            }
            PeerState::Down if self.member => "nothing is heard from it; check that rctun runs \
                there, and that the network of both nodes works and passes UDP"
                .into(),
            PeerState::Down => {
                error.unwrap_or("it has not connected yet; start rctun there").into()
            }
        })
    }
}

/// A MAC address behind a peer.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct MacEntry {
    pub mac: String,
    /// The ids of its tags, the outer first.
    pub vlans: Vec<u16>,
    /// The time since a frame last renewed the entry. Frames do so every few seconds.
    pub age_seconds: f64,
}

/// The flow queues towards one peer. Their drops are `queue_full` and `codel`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Queue {
    /// What is queued now.
    pub bytes: u64,
    /// The mean wait of the packets of about the last second, on the connection with the longest.
    pub delay_seconds: f64,
    /// The waits of all packets sent, summed.
    pub total_delay_seconds: f64,
    /// Packets that were given an ECN mark because their flow kept a long queue.
    pub marks: u64,
}

/// An established connection.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Connection {
    /// The connection's number, the same on both nodes.
    pub index: u64,
    pub lane: u64,
    /// `rdma` or `tcp`.
    pub transport: String,
    /// `rdma-cm` or `tcp`, if the transport is `rdma`.
    pub setup: Option<String>,
    pub device: String,
    /// The device's port, and that port's kind.
    pub port: u8,
    pub kind: String,
    /// The bytes of one packet on InfiniBand or RoCE.
    pub path_mtu: Option<u16>,
    /// The addresses of the handshake.
    pub local: SocketAddr,
    pub remote: SocketAddr,
    /// `send` or `write`: how large packets go to the peer.
    pub bulk: String,
    /// `aegis-256x2`, `aes-256-gcm` or `chacha20-poly1305`, if it is encrypted.
    pub cipher: Option<String>,
    /// How often one of its two keys has been replaced.
    pub key_changes: u64,
    pub stalled: bool,
    pub age_seconds: f64,
    /// Messages that we may send now.
    pub credits: u64,
    /// Receives that we have posted.
    pub window: u64,
    /// The bytes that it may have on their way to the peer.
    pub flight_limit_bytes: u64,
    /// The round trip that this limit is sized for. Zero until enough has been sent to measure it.
    pub round_trip_seconds: f64,
    /// How often the peer has confirmed that a message arrived.
    #[serde(default)]
    pub round_trips: u64,
}
