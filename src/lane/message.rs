//! What the control thread and a lane say to each other.
//!
//! A connection's life is `Attach` → `Attached` → (`Confirmed`) → `Activate` → (`Up`), and from any
//! point `Detach` → `Detached` → `Reclaim`. The messages are few per connection, which bounds
//! both mailboxes.

use std::sync::Arc;

use super::counters::{ConnCounters, PeerCounters, PortCounters};
use crate::fabric::{
    Capacity, Cause, Chunk, ConnId, Destroyed, Detached, DeviceId, DeviceQueues, QueuePair,
    Registration, WritableChunk,
};
use crate::link::handshake::{Confirm, Identity, Terms};
use crate::packet::Routes;

/// Which of a node's two fabrics.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Via {
    Rdma,
    Tcp,
}

impl Via {
    pub const ALL: [Self; 2] = [Self::Rdma, Self::Tcp];

    pub fn name(self) -> &'static str {
        match self {
            Self::Rdma => "rdma",
            Self::Tcp => "tcp",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ConnKey(pub Via, pub ConnId);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct DeviceKey(pub Via, pub DeviceId);

pub enum Command {
    /// The routes, and the peers that they index. A peer with new counters is a new peer, and the
    /// connections of the one before it have been detached.
    Configure {
        routes: Arc<Routes>,
        peers: Vec<Option<Arc<PeerCounters>>>,
        broadcast: bool,
    },
    AddPort {
        device: DeviceKey,
        port: Box<DeviceQueues>,
        numa_node: Option<usize>,
        counters: Arc<PortCounters>,
    },
    /// The answer to [`Event::PoolLow`].
    Grow {
        device: DeviceKey,
        chunk: Result<Chunk, String>,
    },
    /// Sent once every connection on the device has been reclaimed.
    RemovePort {
        device: DeviceKey,
    },
    /// Post the first receives.
    Attach(Attach),
    /// The peer is proved. The connecting side has `confirm` to send, and is up at the answer.
    Activate {
        conn: ConnKey,
        peer: Identity,
        terms: Terms,
        confirm: Option<Confirm>,
    },
    /// Offer the peer this memory for its large messages.
    OfferRing {
        conn: ConnKey,
        chunk: WritableChunk,
    },
    Detach {
        conn: ConnKey,
    },
    Reclaim {
        conn: ConnKey,
        proof: Option<Destroyed>,
    },
}

pub struct Attach {
    pub conn: ConnKey,
    pub device: DeviceKey,
    pub peer: usize,
    /// The connection's number among the peer's.
    pub number: usize,
    pub pair: QueuePair,
    pub capacity: Capacity,
    pub counters: Arc<ConnCounters>,
}

#[derive(Debug)]
pub enum Event {
    Attached {
        conn: ConnKey,
    },
    /// The connecting side's confirmation, to be checked.
    Confirmed {
        conn: ConnKey,
        confirm: Confirm,
    },
    /// The accepting side has answered our confirmation.
    Up {
        conn: ConnKey,
    },
    Stalled {
        conn: ConnKey,
    },
    Resumed {
        conn: ConnKey,
    },
    /// The lane no longer uses the connection, and waits for [`Command::Detach`].
    Failed {
        conn: ConnKey,
        failure: Failure,
    },
    /// Deregistering a ring is slow too, so it comes back with the queue pair.
    Detached {
        conn: ConnKey,
        pair: Detached,
        ring: Option<Registration>,
    },
    PoolLow {
        lane: usize,
        device: DeviceKey,
        receives: usize,
    },
    /// The completion queue is dead, and every connection on it has failed.
    PortFailed {
        lane: usize,
        device: DeviceKey,
    },
    PortRemoved {
        lane: usize,
        device: DeviceKey,
    },
}

/// Why a lane gave a connection up.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("the peer sent {0}")]
    Violation(#[from] crate::link::Violation),
    #[error("{0}")]
    Completion(Cause),
    #[error("nothing heard for {0} s")]
    Silent(u64),
    #[error("cannot {0}: {1}")]
    Call(&'static str, std::io::Error),
    #[error("{0}")]
    Resources(String),
}
