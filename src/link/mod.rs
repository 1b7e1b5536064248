//! The protocol between two nodes: formats, handshake, encryption, credits, bytes in flight, timers
//! and the choice of path.
//!
//! Nothing here does I/O or reads a clock. `docs/internals/protocol.md` says the same in prose.

pub mod announce;
mod cipher;
pub mod control;
pub mod credits;
pub mod dial;
pub mod flight;
pub mod handshake;
pub mod machine;
pub mod noise;
pub mod peer;
pub mod refusal;
pub mod seal;
pub mod timers;
pub mod wire;

/// The names of a set's features or offloads, as `status` shows them.
pub fn names(flags: impl bitflags::Flags) -> Vec<String> {
    flags.iter_names().map(|(name, _)| name.to_lowercase().replace('_', "-")).collect()
}

/// A breach of the protocol, which ends the connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Violation {
    #[error("a truncated message")]
    Truncated,
    #[error("a message longer than any that the protocol has")]
    Oversized,
    #[error("a message of unknown kind {0}")]
    UnknownKind(u8),
    #[error("a message out of turn")]
    OutOfTurn,
    #[error("a message for which it had no credit")]
    NoCredit,
    #[error("an impossible credit grant")]
    BadGrant,
    #[error("a write that lies outside its ring")]
    BadWrite,
    #[error("a message that fails authentication: it was changed, repeated or lost on the way")]
    BadSeal,
}
