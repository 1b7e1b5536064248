//! Why a handshake is refused, and how the other side is told.

use super::handshake::{Features, MAGIC, VERSION};

/// The text reads the same on both nodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("both nodes called at once")]
    Crossed,
    #[error("wrong key: the nodes share none; copy the key file from one to the other")]
    WrongKey,
    #[error("missing key: only one of the nodes has one; set key-file on both, or on neither")]
    MissingKey,
    #[error(
        "unknown endpoint: the caller's address and transport match no peer's; \
         add the endpoint, or use a key-file"
    )]
    UnknownEndpoint,
    #[error("unknown peer: a node's first address must be in its allowed-ips on the other node")]
    UnknownPeer,
    #[error(
        "protocol version: the peer speaks {oldest} to {newest}, and this node {VERSION}; \
         upgrade the older one"
    )]
    Version { oldest: u8, newest: u8 },
    #[error("malformed handshake; check that the port is rctun's")]
    Malformed,
    #[error("busy: too many handshakes at once, or short of resources")]
    Busy,
    /// Found only after the proof, so it is never sent in a rejection.
    #[error("missing feature: the peer lacks {}; upgrade it", super::names(*.0).join(", "))]
    MissingFeature(Features),
}

impl Refusal {
    /// The names that `status` counts refusals under.
    pub const COUNTED: [&str; 8] = [
        "wrong_key",
        "missing_key",
        "unknown_endpoint",
        "unknown_peer",
        "version",
        "malformed",
        "busy",
        "missing_feature",
    ];

    fn code(self) -> u8 {
        match self {
            Self::Crossed => 0,
            Self::WrongKey => 1,
            Self::MissingKey => 2,
            Self::UnknownEndpoint => 3,
            Self::UnknownPeer => 4,
            Self::Version { .. } => 5,
            Self::Malformed => 6,
            Self::Busy => 7,
            Self::MissingFeature(_) => 8,
        }
    }

    /// Its name among [`Self::COUNTED`]. Crossed calls are routine, and have none.
    pub fn name(self) -> Option<&'static str> {
        self.code().checked_sub(1).map(|index| Self::COUNTED[usize::from(index)])
    }

    /// The private data of a rejection: the magic, the versions that we speak, and the reason.
    pub fn encode(self) -> [u8; 7] {
        let [a, b, c, d] = MAGIC;
        [a, b, c, d, VERSION, VERSION, self.code()]
    }

    /// Reads a rejection. A reason from a later version counts as busy: try again later.
    pub fn decode(data: &[u8]) -> Self {
        let Some(&[oldest, newest, code, ..]) = data.strip_prefix(&MAGIC) else {
            return Self::Malformed;
        };
        match code {
            0 => Self::Crossed,
            1 => Self::WrongKey,
            2 => Self::MissingKey,
            3 => Self::UnknownEndpoint,
            4 => Self::UnknownPeer,
            5 => Self::Version { oldest, newest },
            6 => Self::Malformed,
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
}
