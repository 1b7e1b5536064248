//! What gossip counts.

/// Why a datagram was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// The datagram is not rctun's gossip.
    Stranger,
    /// The datagram has a format of another version.
    Version,
    Truncated,
    Oversized,
    /// The datagram was signed with no key of ours, or altered.
    WrongKey,
    /// The datagram is for another member, or for an earlier run of this one.
    Misaddressed,
    /// The datagram is too old for a copy to be recognised.
    Stale,
    Replayed,
    /// The datagram is authentic, but has an absurd stamp or a part that cannot be read.
    Malformed,
    /// The datagram tells of a member for which there is no room.
    Full,
}

impl Refusal {
    pub const ALL: [Self; 10] = [
        Self::Stranger,
        Self::Version,
        Self::Truncated,
        Self::Oversized,
        Self::WrongKey,
        Self::Misaddressed,
        Self::Stale,
        Self::Replayed,
        Self::Malformed,
        Self::Full,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Stranger => "stranger",
            Self::Version => "version",
            Self::Truncated => "truncated",
            Self::Oversized => "oversized",
            Self::WrongKey => "wrong_key",
            Self::Misaddressed => "misaddressed",
            Self::Stale => "stale",
            Self::Replayed => "replayed",
            Self::Malformed => "malformed",
            Self::Full => "full",
        }
    }
}

impl From<super::wire::Malformed> for Refusal {
    fn from(_: super::wire::Malformed) -> Self {
        Self::Malformed
    }
}

/// Bytes are those of UDP payloads.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    pub datagrams: u64,
    pub bytes: u64,
}

impl Traffic {
    pub(super) fn count(&mut self, datagram: &[u8]) {
        self.datagrams += 1;
        self.bytes += datagram.len() as u64;
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    pub sent: Traffic,
    /// Refused datagrams included.
    pub received: Traffic,
    /// Datagrams that were dropped because the caller had not taken the earlier ones.
    pub unsent: u64,
    refused: [u64; Refusal::ALL.len()],
}

impl Counters {
    pub fn refused(&self, reason: Refusal) -> u64 {
        self.refused[reason as usize]
    }

    pub(super) fn refuse(&mut self, reason: Refusal) {
        self.refused[reason as usize] += 1;
    }
}
