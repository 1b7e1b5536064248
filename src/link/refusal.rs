//! Why a handshake is refused, and how the other side is told.

use std::net::{IpAddr, Ipv6Addr};

use super::handshake::{Ends, MAGIC, VERSION, octets};

/// The text is for a listed peer: see [`Refusal::describe`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("both nodes called at once")]
    Crossed,
    #[error("wrong key: the nodes share none; copy the key file from one to the other")]
    WrongKey,
    #[error("missing key: only one of the nodes has one; set key-file on both, or on neither")]
    MissingKey,
    #[error(
        "unknown endpoint: the connecting node does not match its entry; give both nodes the same \
         transport and setup, and add its address as an endpoint or use a key-file"
    )]
    UnknownEndpoint,
    #[error(
        "unknown peer: a node's first address or identity must be in its entry on the other node, as allowed-ips or identity"
    )]
    UnknownPeer,
    #[error(
        "protocol version: the peer speaks {oldest} to {newest}, and this node {VERSION}; \
         upgrade the older one"
    )]
    Version { oldest: u8, newest: u8 },
    #[error("malformed handshake; check that the port is rctun's")]
    Malformed,
    #[error(
        "busy: the node is starting or stopping, or has too many handshakes; it is tried again"
    )]
    Busy,
    #[error(
        "path MTU: one node sends RDMA packets of {path} bytes, and the other's port takes {port}; \
         give the underlay the same MTU on both nodes"
    )]
    PathMtu { path: u16, port: u16 },
    #[error(
        "duplicate identity: the nodes at {connected} and {caller} have the same first address or identity, \
         and the former is connected; give each node its own"
    )]
    Duplicate { connected: IpAddr, caller: IpAddr },

    // These are found only after the acceptance, so they are never sent in a rejection.
    /// The peer lacks one of the mandatory features.
    #[error(
        "protocol version: the peer's rctun is too old for this one; upgrade it, as CHANGELOG.md says"
    )]
    TooOld,
    #[error(
        "encryption is required here, and the peer has it off; set encrypt = \"prefer\" or \
         \"require\" there"
    )]
    NoEncryption,
    /// `is_ethernet` is this node's mode.
    #[error(
        "different modes: {} has mode = \"ethernet\", and {} carries IP; give both the same mode",
        if *.is_ethernet { "this node" } else { "the peer" },
        if *.is_ethernet { "the peer" } else { "this node" }
    )]
    Mode { is_ethernet: bool },
    #[error(
        "unknown peer: the node that answers there is {0}; correct its endpoint, allowed-ips or identity"
    )]
    WrongPeer(IpAddr),
    /// The proof holds for the addresses that the peer saw.
    #[error(
        "translated addresses: this node called {ours}, and the peer saw {theirs}; a keyed \
         connection cannot cross NAT, so exempt it"
    )]
    Translated { ours: Ends, theirs: Ends },
}

impl Refusal {
    /// The names that `status` counts refusals under.
    pub const COUNTED: [&str; 12] = [
        "wrong_key",
        "missing_key",
        "unknown_endpoint",
        "unknown_peer",
        "version",
        "malformed",
        "busy",
        "path_mtu",
        "duplicate",
        "missing_feature",
        "translated",
        "mode",
    ];

    fn code(self) -> u8 {
        match self {
            Self::Crossed => 0,
            Self::WrongKey => 1,
            Self::MissingKey => 2,
            Self::UnknownEndpoint => 3,
            Self::UnknownPeer | Self::WrongPeer(_) => 4,
            Self::Version { .. } | Self::TooOld => 5,
            Self::Malformed => 6,
            Self::Busy => 7,
            Self::PathMtu { .. } => 8,
            Self::Duplicate { .. } => 9,
            Self::NoEncryption => 10,
            Self::Translated { .. } => 11,
            Self::Mode { .. } => 12,
        }
    }

    /// The text, with the advice for a member if it concerns one. A member has no entry to correct.
    pub fn describe(self, is_member: bool) -> String {
        match self {
            Self::UnknownPeer if is_member => {
                "unknown member: one node does not know the other yet, \
                as just after a start; if this lasts, see the warnings of `rctun status` on both"
                    .into()
            }
            Self::WrongPeer(who) if is_member => format!(
                "the node that answers there is {who}; if this lasts, check that no two hosts have \
                 that underlay address"
            ),
            _ => self.to_string(),
        }
    }

    /// Its name among [`Self::COUNTED`]. Crossed calls are routine, and have none.
    pub fn name(self) -> Option<&'static str> {
        self.code().checked_sub(1).map(|index| Self::COUNTED[usize::from(index)])
    }

    /// The private data of a rejection: the magic, the versions that we speak, the reason, and its
    /// details.
    pub fn encode(self) -> Vec<u8> {
        let details = match self {
            Self::PathMtu { path, port } => [path, port].map(u16::to_le_bytes).concat(),
            Self::Duplicate { connected, caller } => [connected, caller].map(octets).concat(),
            _ => Vec::new(),
        };
        [&MAGIC[..], &[VERSION, VERSION, self.code()], &details].concat()
    }

    /// Reads a rejection. A reason from a later version counts as busy: try again later.
    pub fn decode(data: &[u8]) -> Self {
        let Some(&[oldest, newest, code, ref details @ ..]) = data.strip_prefix(&MAGIC) else {
            return Self::Malformed;
        };
        let address = |bytes: [u8; 16]| Ipv6Addr::from(bytes).to_canonical();
        match code {
            0 => Self::Crossed,
            1 => Self::WrongKey,
            2 => Self::MissingKey,
            3 => Self::UnknownEndpoint,
            4 => Self::UnknownPeer,
            5 => Self::Version { oldest, newest },
            6 => Self::Malformed,
            8 => match *details.as_chunks().0 {
                [path, port, ..] => {
                    Self::PathMtu { path: u16::from_le_bytes(path), port: u16::from_le_bytes(port) }
                }
                _ => Self::Malformed,
            },
            9 => match *details.as_chunks().0 {
                [one, other, ..] => {
                    Self::Duplicate { connected: address(one), caller: address(other) }
                }
                _ => Self::Malformed,
            },
            _ => Self::Busy,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn golden_bytes() {
        let all = [
            (Refusal::Crossed, None),
            (Refusal::WrongKey, Some("wrong_key")),
            (Refusal::MissingKey, Some("missing_key")),
            (Refusal::UnknownEndpoint, Some("unknown_endpoint")),
            (Refusal::UnknownPeer, Some("unknown_peer")),
            (Refusal::Version { oldest: 1, newest: 1 }, Some("version")),
            (Refusal::Malformed, Some("malformed")),
            (Refusal::Busy, Some("busy")),
        ];
        for (code, (refusal, name)) in (0..).zip(all) {
            assert_eq!(refusal.encode(), [b'r', b'c', b't', b'n', 1, 1, code]);
            assert_eq!((Refusal::decode(&refusal.encode()), refusal.name()), (refusal, name));
        }
        assert_eq!(Refusal::decode(b"rctn\x01\x02\x63\0\0"), Refusal::Busy);
        assert_eq!(Refusal::decode(b"HTTP/1.1"), Refusal::Malformed);
    }

    #[test]
    fn details_follow_the_reason() {
        let mtu = Refusal::PathMtu { path: 4096, port: 1024 };
        assert_eq!(mtu.encode(), b"rctn\x01\x01\x08\x00\x10\x00\x04");
        let duplicate =
            Refusal::Duplicate { connected: [192, 0, 2, 2].into(), caller: [7; 16].into() };
        for (refusal, name) in [(mtu, "path_mtu"), (duplicate, "duplicate")] {
            let bytes = refusal.encode();
            assert_eq!((Refusal::decode(&bytes), refusal.name()), (refusal, Some(name)));
            assert_eq!(Refusal::decode(&bytes[..bytes.len() - 1]), Refusal::Malformed);
        }
    }
}
