//! What the control thread and a lane say to each other.
//!
//! A connection's life is `Attach` → `Attached` → `Activate`, and from any point `Detach` →
//! `Detached` → `Reclaim`. In between, the lane passes on the messages that it does not handle
//! itself. Each costs the peer a credit until it is `Handled`, which bounds both mailboxes.

use std::sync::Arc;

use super::counters::{ConnCounters, DeviceCounters, PeerCounters};
use crate::fabric::{
    Capacity, Chunk, ConnId, Destroyed, Detached, DeviceId, DeviceQueues, Failed, QueuePair,
    Registration, WritableChunk,
};
use crate::link::handshake::Terms;
use crate::link::seal::Seal;
use crate::link::wire::Kind;
use crate::routing::{Change, PeerId};

/// Which of a node's fabrics.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Via {
    Rdma,
    Tcp,
    /// RDMA that is set up over TCP.
    Manual,
}

impl Via {
    pub const ALL: [Self; 3] = [Self::Rdma, Self::Tcp, Self::Manual];

    /// The transport's name.
    pub fn name(self) -> &'static str {
        match self {
            Self::Rdma | Self::Manual => "rdma",
            Self::Tcp => "tcp",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ConnKey(pub Via, pub ConnId);

/// One of a lane's completion queues. The number tells apart those on the same device: a second is
/// made only if a reload adds more connections than the first has room for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct DeviceKey(pub Via, pub DeviceId, pub usize);

pub enum Command {
    /// Wakes the lane, whose next turn reads what the others have learnt.
    ReadMacUpdates,
    /// Comes before any route or connection of the peer.
    AddPeer(PeerId, Arc<PeerCounters>),
    /// Comes after the peer's routes have been removed and its connections detached.
    RemovePeer(PeerId),
    /// Whether packets wait for the peer whenever it has no connection, and cause [`Event::Wanted`].
    OnDemand(PeerId, bool),
    /// Applied together, with no packet in between.
    Route(Arc<[Change]>),
    AddDevice(NewDevice),
    /// The answer to [`Event::PoolLow`].
    Grow(DeviceKey, Result<Chunk, String>),
    /// Comes once every connection on the device has been reclaimed.
    RemoveDevice(DeviceKey),
    /// No device has the transmit pool any more, so its free pages can go back to the system.
    DiscardSendBuffers,
    /// Take a queue pair, and post its first receives.
    Attach(ConnKey, NewConn),
    /// The peer is proved. Take its packets, and send it ours once it has sent anything.
    Activate(ConnKey, Terms, Option<Box<Seal>>),
    /// Send a message with this body. The lane adds the header.
    Send(ConnKey, Kind, Vec<u8>),
    /// The answer to [`Event::Message`].
    Handled(ConnKey),
    /// Offer the peer this memory for its large messages.
    OfferRing(ConnKey, WritableChunk),
    /// The connection's port is down, so do not wait for silence to tell.
    Stall(ConnKey),
    /// Queue no more packets on the connection. Later messages of [`Command::Send`] follow the last one.
    Part(ConnKey),
    Detach(ConnKey),
    /// There is no proof if the queue pair could not be destroyed.
    Reclaim(ConnKey, Option<Destroyed>),
}

pub struct NewDevice {
    pub key: DeviceKey,
    pub queues: Box<DeviceQueues>,
    pub numa_node: Option<usize>,
    pub counters: Arc<DeviceCounters>,
}

pub struct NewConn {
    pub device: DeviceKey,
    pub peer: PeerId,
    /// The connection's number among the peer's.
    pub number: usize,
    pub pair: QueuePair,
    pub capacity: Capacity,
    pub counters: Arc<ConnCounters>,
}

/// Destroying a verbs object is slow, so each comes back in an event for the control thread to do it.
pub enum Event {
    /// Wakes the control thread, whose next turn reads what the lanes have learnt.
    MacUpdates,
    /// A packet waits for this peer. It is repeated only after that wait or a connection has ended.
    Wanted(PeerId),
    Attached(ConnKey),
    /// A message that the lane does not handle itself, without its header.
    Message(ConnKey, Kind, Vec<u8>),
    /// The peer's first message has arrived, after [`Command::Activate`].
    Heard(ConnKey),
    Stalled(ConnKey),
    Resumed(ConnKey),
    /// The lane no longer uses the connection, and waits for [`Command::Detach`].
    Failed(ConnKey, Failure),
    /// The queue pair, and the memory of the ring if there was one.
    Detached(ConnKey, Detached, Option<Registration>),
    PoolLow {
        lane: usize,
        device: DeviceKey,
        receives: usize,
    },
    /// Chunks that have left a receive pool. No receive or send refers to them.
    PoolShrank(Vec<Registration>),
    /// The queues have had no connection for some time.
    DeviceIdle {
        lane: usize,
        device: DeviceKey,
    },
    /// The completion queue is dead, and every connection on it has failed.
    DeviceFailed {
        lane: usize,
        device: DeviceKey,
    },
    DeviceRemoved {
        lane: usize,
        device: DeviceKey,
        queues: Box<DeviceQueues>,
    },
}

/// Why a lane gave a connection up.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("the peer sent {0}")]
    Violation(#[from] crate::link::Violation),
    #[error("{0}")]
    Completion(Failed),
    #[error("nothing heard for {0} s")]
    Silent(u64),
    #[error("cannot {0}: {1}")]
    Call(&'static str, std::io::Error),
    #[error("{0}")]
    Resources(String),
}
