//! What the control thread and a lane say to each other.
//!
//! A connection's life is `Attach` → `Attached` → `Activate` → `Roles`, and from any point
//! `Detach` → `Detached` → `Reclaim`. In between, the lane passes on the messages that it does not handle
//! itself. Each costs the peer a credit until it is `Handled`, which bounds both mailboxes.

use std::sync::Arc;

use super::counters::{ConnCounters, DeviceCounters, PeerCounters};
use crate::fabric::{
    Capacity, Chunk, Destroyed, Detached, DeviceId, DeviceQueues, Failed, QueuePair, Registration,
    WritableChunk,
};
use crate::link::handshake::Terms;
use crate::link::peer::{ConnKey, Role, Via};
use crate::link::seal::Seal;
use crate::link::wire::Kind;
use crate::routing::{Change, PeerId};

/// One of a lane's completion queues. The number tells apart those on the same device: a second is
/// made only if a reload adds more connections than the first has room for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct DeviceKey(pub Via, pub DeviceId, pub usize);

/// What a node that has just started has yet to learn. Frames that depend on it wait.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Unknown {
    #[default]
    Nothing,
    /// A packet without a route may be about to get one.
    Routes,
    /// The same, and a broadcast or multicast would miss some of its receivers.
    Peers,
}

pub enum Command {
    /// Wakes the lane, whose next turn reads what the others have learnt.
    ReadMacUpdates,
    /// Comes before any route or connection of the peer.
    AddPeer(PeerId, Arc<PeerCounters>),
    /// Comes after the peer's routes have been removed and its connections detached.
    RemovePeer(PeerId),
    /// Whether packets wait for the peer while it has no connection, as they do at first.
    PacketsWait(PeerId, bool),
    WaitFor(Unknown),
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
    /// The peer is proved, so take its packets.
    Activate(ConnKey, Terms, Option<Box<Seal>>),
    /// Send a message with this body. The lane adds the header.
    Send(ConnKey, Kind, Vec<u8>),
    /// The answer to [`Event::Message`].
    Handled(ConnKey),
    /// Offer the peer this memory for its large messages.
    OfferRing(ConnKey, WritableChunk),
    /// The connection's port is down, so do not wait for silence to tell.
    Stall(ConnKey),
    /// Measure the round trip now. A connection that can no longer send fails by that, before a packet does.
    Probe(ConnKey),
    /// The roles of a peer's connections. Only a current one is given packets. On a parting one,
    /// later messages of [`Command::Send`] follow the last packet.
    Roles(PeerId, Vec<(ConnKey, Role)>),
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
    /// A packet waits for this peer. The event is not repeated for the packets behind it.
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
