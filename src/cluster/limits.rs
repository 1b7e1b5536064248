//! Every size and interval of gossip.

use std::time::Duration;

pub use crate::config::{
    MAX_ADVERTISED, MAX_MEMBER_ADDRESSES as MAX_ADDRESSES, MAX_MEMBER_NAME as MAX_NAME,
};
use crate::token_bucket::Rate;

/// Live members, this node included.
pub const MAX_MEMBERS: usize = 4096;
/// Live members and those that are remembered as silent or gone.
pub(super) const MAX_ENTRIES: usize = 2 * MAX_MEMBERS;

/// What an MTU of 1,280 leaves behind the IPv6 and UDP headers.
pub const MAX_DATAGRAM: usize = 1232;
/// A member's encoded fields. Those that are never left out take at most 1,083.
pub(super) const MAX_FIELDS: usize = 1088;
pub const MAX_ENDPOINTS: usize = 8;
pub const MAX_FLOATING: usize = 16;
pub const MAX_GROUPS: usize = 32;
/// The identities that a member's entry tells the others to forget.
pub(super) const MAX_FORGOTTEN: usize = 32;
/// The members that a node remembers for its next start.
pub const MAX_CONTACTS: usize = 16;
/// No honest entry reaches this version, so a node can always publish another.
pub(super) const MAX_VERSION: u32 = u32::MAX / 2;

/// Datagrams that wait for the caller.
pub(super) const MAX_OUTBOX: usize = 1024;

/// A datagram whose stamp is this far behind the cluster's clock is refused.
pub const STALE: Duration = Duration::from_secs(10);
/// How many datagrams are remembered, to refuse their copies. As many hellos are, separately.
pub(super) const REMEMBERED: usize = 4096;

/// How often a node probes one member.
pub(super) const PROBE: Duration = Duration::from_secs(1);
/// How long a probe waits before other members are asked to repeat it.
pub(super) const PROBE_ANSWER: Duration = Duration::from_millis(400);
/// The pause between rounds of gossip, while there is news.
pub(super) const GOSSIP: Duration = Duration::from_millis(100);
/// The members that get a round of gossip, or are asked to repeat a probe.
pub(super) const FANOUT: usize = 3;
/// How often each node passes on each piece of news.
pub(super) const TRANSMISSIONS: u8 = 12;
/// Other members' entries that may wait for gossip. Pulls spread the rest, with less traffic.
pub(super) const MAX_BACKLOG: usize = 32;
/// The members that a node tells directly when it leaves.
pub(super) const FAREWELLS: usize = 8;

/// A member in doubt gets this many hellos, each followed by a wait of [`ASK`].
pub(super) const ASKS: u8 = 8;
pub(super) const ASK: Duration = Duration::from_millis(500);
/// Doubts that come from a pull start at random within this time, since there can be thousands.
pub(super) const DOUBT_SPREAD: Duration = Duration::from_secs(2);
/// How long a member that fell silent or left is remembered, and looked for.
pub const FORGET: Duration = Duration::from_secs(3600);
/// How long a forgotten identity stays in an entry at least, so that it reaches every member.
pub(super) const NOTICE_SPREAD: Duration = Duration::from_secs(3);
/// How long a node that was told to forget a live member waits for that member to fall silent.
pub(super) const NOTICE_WAIT: Duration = Duration::from_secs(20);

/// The senders with another key that are remembered, and for how long after their last datagram.
pub(super) const MAX_WRONG_KEYS: usize = 8;
pub(super) const WRONG_KEY_SHOWN: Duration = Duration::from_secs(30);
pub(super) const WRONG_KEY_ANSWERS: Rate = Rate::per_second(10, 16);

/// The pause after a pull. It doubles with each one that brings nothing new.
pub(super) const FIRST_PULL: Duration = Duration::from_millis(100);
pub(super) const LAST_PULL: Duration = Duration::from_millis(3200);
/// The datagrams of one answer to a pull. A default socket buffer holds several such answers.
pub(super) const PAGE: usize = 16;

/// The pause after the first hellos. It doubles up to [`SEARCH`].
pub(super) const FIRST_SEARCH: Duration = Duration::from_millis(125);
/// How often a node may look for seeds and absent members.
pub(super) const SEARCH: Duration = Duration::from_secs(1);
/// How many seeds, and how many absent members, a lone node tries at a time.
pub(super) const LONE_HELLOS: usize = 8;
/// How many hellos each seed or absent member gets from the whole cluster per [`SEARCH`].
pub(super) const CLUSTER_HELLOS: usize = 2;
/// However large the cluster, a node uses at least one in this many of its chances to look.
pub(super) const RAREST_SEARCH: usize = 60;
