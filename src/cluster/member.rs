//! What a node says of itself.

use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;

use super::limits::{MAX_ADDRESSES, MAX_ADVERTISED, MAX_ENDPOINTS, MAX_FLOATING, MAX_NAME};
use crate::config::{Encrypt, Fingerprint};
use crate::routing::FloatingClaim;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Member {
    /// A random number that changes each time the daemon starts. Datagrams are addressed to it, so
    /// using one twice would let them be replayed.
    pub run: u64,
    /// Untrusted text without control characters. It need not be unique.
    pub name: String,
    /// The member's addresses in the tunnel. The first is its identity.
    pub addresses: Vec<IpAddr>,
    /// The member's addresses on the underlay.
    pub endpoints: Vec<IpAddr>,
    /// The port of rdma_cm, and the UDP port of gossip.
    pub port: u16,
    pub tcp_port: u16,
    /// The prefixes behind the member.
    pub advertise: Vec<IpNet>,
    /// The member's floating addresses. Parsing sorts them by address, and leaves no duplicates.
    pub floating: Vec<FloatingClaim>,
    /// The serial number of the member's floating addresses and groups, as in its control records.
    pub serial: Option<u64>,
    /// The multicast groups that the member has joined, or None for all. Others see None if there are over
    /// [`super::MAX_GROUPS`], or the entry has no room for them.
    pub groups: Option<Vec<IpAddr>>,
    /// The member's version of rctun. Others see None if the entry has no room for it.
    pub version: Option<String>,
    pub encrypt: Option<Encrypt>,
    /// The bits of the ciphers that it has, as in a handshake's features.
    pub ciphers: Option<u32>,
    /// The [`super::join_digest`] of its `join` list, or zero if that is unknown.
    pub join_digest: u32,
    /// A fingerprint of each of its keys. [`super::Gossip`] fills this in.
    pub key_fingerprints: Vec<Fingerprint>,
    /// The `addresses` that the member has lost to another. [`super::Gossip`] fills this in.
    pub yielded: Vec<IpAddr>,
    /// The identities that an operator has told it to forget. [`super::Gossip`] fills this in.
    pub forgotten: Vec<IpAddr>,
}

/// Why a [`Member`] cannot be told to a cluster.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum InvalidMember {
    #[error("a member has at most {limit} {what}, and this one has {count}")]
    TooMany { what: &'static str, count: usize, limit: usize },
    #[error("a member needs {0}")]
    Missing(&'static str),
    #[error("a member's name cannot hold control characters")]
    ControlCharacter,
    #[error("{0} cannot be the address of a member")]
    NotUnicast(IpAddr),
}

impl Member {
    /// # Panics
    /// If the member has no address, which [`Self::check`] refuses.
    pub fn identity(&self) -> IpAddr {
        self.addresses[0]
    }

    /// Where the member receives gossip.
    pub fn sockets(&self) -> impl Iterator<Item = SocketAddr> {
        self.endpoints.iter().map(|&endpoint| SocketAddr::new(endpoint, self.port))
    }

    /// Whether both are runs of one daemon: they share the identity and a socket.
    pub(super) fn is_same_daemon(&self, other: &Self) -> bool {
        self.identity() == other.identity()
            && self.sockets().any(|ours| other.sockets().any(|theirs| ours == theirs))
    }

    /// Every member in an [`super::Event`] has passed this.
    pub fn check(&self) -> Result<(), InvalidMember> {
        let counts = [
            ("bytes in its name", self.name.len(), MAX_NAME),
            ("addresses", self.addresses.len(), MAX_ADDRESSES),
            ("endpoints", self.endpoints.len(), MAX_ENDPOINTS),
            ("advertised prefixes", self.advertise.len(), MAX_ADVERTISED),
            ("floating addresses", self.floating.len(), MAX_FLOATING),
        ];
        if let Some(&(what, count, limit)) = counts.iter().find(|(_, count, limit)| count > limit) {
            return Err(InvalidMember::TooMany { what, count, limit });
        }
        let needs = [
            ("an address", self.addresses.is_empty()),
            ("an endpoint", self.endpoints.is_empty()),
            ("a port", self.port == 0),
        ];
        if let Some((what, _)) = needs.iter().find(|(_, missing)| *missing) {
            return Err(InvalidMember::Missing(what));
        }
        if self.name.contains(char::is_control) {
            return Err(InvalidMember::ControlCharacter);
        }
        let floating = self.floating.iter().map(|claim| &claim.address);
        let mut all = self.addresses.iter().chain(&self.endpoints).chain(floating);
        all.find(|address| !is_unicast(address.to_canonical()))
            .map_or(Ok(()), |&address| Err(InvalidMember::NotUnicast(address)))
    }
}

fn is_unicast(address: IpAddr) -> bool {
    let broadcast = matches!(address, IpAddr::V4(v4) if v4.is_broadcast());
    !(address.is_unspecified() || address.is_multicast() || broadcast)
}
