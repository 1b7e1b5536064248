//! The transports that carry messages, behind traits at the level of verbs.
//!
//! A fabric has two halves. The control thread holds the [`Fabric`], which makes and ends
//! connections. Each lane holds, per device, one [`Queues`]: a completion queue and the queue
//! pairs that report to it. No call of either half waits for the network.

mod chunk;
mod device_queues;
mod queues;
pub mod tcp;
pub mod verbs;

use std::any::Any;
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, mpsc};
use std::{fmt, io};

pub use chunk::{Chunk, WritableChunk};
pub use device_queues::{Destroyed, Destroying, Detached, DeviceQueues, Done, SIGNAL_EVERY};
pub use queues::{
    Cause, Completion, Failed, MAX_CHAIN, PostError, Queues, ReceiveRequest, SendOp, SendRequest,
};

use crate::buffer::{Pinned, Region};
use crate::config::{FabricSettings, PortName};
pub use crate::link::peer::ConnId;

/// The most private data that a connection request can carry on every RDMA transport.
pub const MAX_CONNECT_DATA: usize = 56;
/// The most private data in an acceptance.
pub const MAX_ACCEPT_DATA: usize = 196;
/// The most private data in a rejection.
pub const MAX_REJECT_DATA: usize = 148;

/// A device. One that is removed and comes back has a new id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct DeviceId(pub u32);

/// A device's name and limits.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Device {
    pub id: DeviceId,
    /// Such as `mlx5_0`.
    pub name: String,
    /// The [`Port::kind`] of the first port that was used.
    pub kind: &'static str,
    /// Scatter entries in one receive.
    pub max_receive_entries: usize,
    /// Entries in one completion queue.
    pub max_completions: usize,
    /// Work requests in one send or receive queue.
    pub max_queue_depth: usize,
    /// Whether the device can do RDMA WRITE.
    pub write: bool,
    /// Whether a WRITE can carry immediate data.
    pub write_immediate: bool,
    pub numa_node: Option<usize>,
}

/// A port of a device, as it is when a connection is made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Port {
    /// Counts from 1.
    pub number: u8,
    /// `InfiniBand`, `RoCE`, `iWARP`, `TCP` or `memory`.
    pub kind: &'static str,
    /// The largest packet payload that it takes. Only InfiniBand and RoCE have one.
    pub mtu: Option<u16>,
}

/// The two ends of a connection, and the local device between them.
#[derive(Clone, Debug)]
pub struct Path {
    pub device: Device,
    pub port: Port,
    /// The addresses of the handshake.
    pub local: SocketAddr,
    pub remote: SocketAddr,
    /// The packet payload that the connection uses, if the port has an MTU.
    pub mtu: Option<u16>,
    /// Which of the fabric's [rails](SetupFabric::rails) it takes.
    pub rail: usize,
    /// What the two fabrics told each other beside the private data. The proofs cover it.
    pub exchanged: Vec<u8>,
}

impl Path {
    pub fn new(device: Device, port: Port, local: SocketAddr, remote: SocketAddr) -> Self {
        Self { device, port, local, remote, mtu: port.mtu, rail: 0, exchanged: Vec::new() }
    }
}

/// Where a connection is to lead.
#[derive(Clone, Copy, Debug)]
pub struct Call {
    pub remote: SocketAddr,
    /// The local address, with port 0. Without one, the routing table chooses.
    pub source: Option<SocketAddr>,
    /// Which of the fabric's [rails](SetupFabric::rails) to take.
    pub rail: usize,
}

impl Call {
    pub fn to(remote: SocketAddr) -> Self {
        Self { remote, source: None, rail: 0 }
    }
}

/// What a device reports of one of its ports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PortChange {
    #[error("went down")]
    Down,
    #[error("is active")]
    Active,
    /// Peers go on sending to the old one.
    #[error("has a new LID")]
    Lid,
    #[error("has a changed GID table")]
    Gids,
    #[error("has a changed partition table")]
    Partitions,
}

/// What a fabric tells the control thread. Private data may arrive padded with zeros.
#[derive(Debug)]
pub enum Event {
    /// The remote host has answered, and the fabric is asking its path service for a path.
    FindingPath {
        id: ConnId,
    },
    /// [`Fabric::resolve`] found a path. Create a queue pair, post receives, then connect.
    Resolved {
        id: ConnId,
        path: Path,
    },
    /// A peer asks to connect. Reject it; or create a queue pair, post receives, then accept.
    Request {
        id: ConnId,
        path: Path,
        data: Vec<u8>,
    },
    /// The peer accepted our request. Only the connecting side gets this, and it must send first.
    Accepted {
        id: ConnId,
        data: Vec<u8>,
    },
    /// The peer's daemon rejected our request, and said why.
    Rejected {
        id: ConnId,
        data: Vec<u8>,
    },
    /// The connection could not be made, or has ended. It still has to be closed.
    Failed {
        id: ConnId,
        reason: String,
    },
    /// The device is gone or dead, and its listeners are closed. Close its connections, drop its
    /// queues and registrations, then call [`Fabric::forget`].
    DeviceRemoved {
        device: DeviceId,
        listeners: Vec<SocketAddr>,
    },
    /// The listener has been closed because its address moved. Listen again.
    ListenerLost {
        address: SocketAddr,
    },
    PortChanged {
        device: Device,
        port: u8,
        change: PortChange,
    },
    /// A caller on the TCP port wants an RDMA connection. Pass the request to
    /// [`SetupFabric::adopt`], or drop it.
    SetupRequest(tcp::SetupRequest),
}

/// Why a call to a fabric failed, in words for the log and for `status`.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// No device serves the address, or there is none at all. That can change at any time.
    #[error("{0}")]
    NoDevice(String),
    /// The text names the limit, what was asked for, and the fix.
    #[error("{0}")]
    LockedMemory(String),
    /// `action` follows the word "cannot", as in "create a queue pair on mlx5_0".
    #[error("cannot {action}: {source}")]
    Call { action: String, source: io::Error },
    #[error("{0}")]
    Other(String),
}

impl Error {
    pub fn call(action: impl Into<String>, source: impl Into<io::Error>) -> Self {
        Self::Call { action: action.into(), source: source.into() }
    }
}

/// Who may write registered memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// The local device reads it for sends, and writes it for receives.
    Local,
    /// Peers that know the key may write it too.
    RemoteWrite,
}

/// A region that a device may use until this is dropped, on any thread.
#[derive(Debug)]
pub struct Registration {
    pub lkey: u32,
    pub rkey: u32,
    // Declared before the region, so that the memory is deregistered before it is unmapped.
    _object: Box<dyn Any + Send>,
    region: Arc<Region>,
    /// For memory whose pages may be discarded once no device has it.
    _pinned: Option<Pinned>,
}

impl Registration {
    /// # Safety
    /// The keys must name `region` and nothing else, and dropping `object` must end the device's
    /// access to it.
    pub unsafe fn new(
        region: Arc<Region>,
        lkey: u32,
        rkey: u32,
        object: Box<dyn Any + Send>,
    ) -> Self {
        Self { lkey, rkey, _object: object, region, _pinned: None }
    }

    pub fn region(&self) -> &Arc<Region> {
        &self.region
    }
}

/// Identifies a [`Queues`] to the fabric that made it, after the queues have moved to their lane.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct QueuesId(pub u64);

/// The sizes of a queue pair. Sends have one gather entry.
#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    pub sends: usize,
    pub receives: usize,
    pub receive_entries: usize,
}

/// A queue pair that is being passed to or from a lane.
pub struct QueuePair {
    /// The longest send that may be posted inline. It can be zero.
    pub max_inline: usize,
    pub object: Box<dyn PairObject>,
}

/// A fabric's own type for a queue pair. Dropping it destroys the pair too, but reports no failure.
pub trait PairObject: Any + Send {
    /// Destroys the pair, now or later on another thread, and then sends the outcome. After `Ok`
    /// the device uses none of the pair's buffers. Its completions may still be queued.
    fn destroy(self: Box<Self>, outcome: mpsc::Sender<io::Result<()>>) {
        drop(self);
        let _ = outcome.send(Ok(()));
    }
}

impl QueuePair {
    /// Recovers the fabric's own type. Panics if another fabric made the pair.
    pub fn downcast<T: PairObject>(self) -> Box<T> {
        (self.object as Box<dyn Any>).downcast().expect("the pair is of this fabric")
    }
}

impl fmt::Debug for QueuePair {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("QueuePair").finish_non_exhaustive()
    }
}

/// The control thread's half of a fabric.
///
/// Every id that `resolve` returns or an [`Event::Request`] carries must be closed, after its
/// queue pair has been dropped. A closed id gets no more events, and an id that is closed or
/// unknown makes a call fail or do nothing.
///
/// # Safety
/// [`Self::register`] must return a registration of the region that it was given, with no more
/// access than was asked for, and must give that region to nothing else.
pub unsafe trait Fabric: Send {
    /// The descriptor to sleep on once [`Self::next_event`] has returned `None`. It never changes.
    fn fd(&self) -> BorrowedFd<'_>;

    fn next_event(&mut self) -> Option<Event>;

    /// Listens on one local address, and returns its device.
    fn listen(&mut self, address: SocketAddr) -> Result<Device, Error>;

    fn unlisten(&mut self, address: SocketAddr);

    /// Applies to the connections that are made from now on.
    fn configure(&mut self, settings: &FabricSettings);

    /// Says that an interface or an address has changed, which may have moved a listener's address
    /// to another device.
    fn underlay_changed(&mut self) {}

    /// Starts to find a path.
    fn resolve(&mut self, call: Call) -> Result<ConnId, Error>;

    /// [`Chunk`], [`WritableChunk`] and [`Registration::local`] are the safe ways to call this.
    ///
    /// # Safety
    /// With [`Access::RemoteWrite`], no reference to the region's bytes may exist while the
    /// registration does.
    unsafe fn register(
        &mut self,
        device: DeviceId,
        region: Arc<Region>,
        access: Access,
    ) -> Result<Registration, Error>;

    /// Creates a completion queue of at least `entries` entries. It interrupts by the completion
    /// vector `vector`, modulo the device's count.
    fn create_queues(
        &mut self,
        device: DeviceId,
        entries: usize,
        vector: usize,
    ) -> Result<(QueuesId, Box<dyn Queues>), Error>;

    /// Creates the connection's queue pair, with both its queues reporting to `queues`.
    fn create_pair(
        &mut self,
        id: ConnId,
        queues: QueuesId,
        capacity: Capacity,
    ) -> Result<QueuePair, Error>;

    fn connect(&mut self, id: ConnId, data: &[u8]) -> Result<(), Error>;

    fn accept(&mut self, id: ConnId, data: &[u8]) -> Result<(), Error>;

    /// Refuses a request and closes its id. `data` does not start with a zero byte.
    fn reject(&mut self, id: ConnId, data: &[u8]);

    /// Makes the device give back the work of a pair whose queues [must be
    /// flushed](Queues::must_flush).
    fn flush(&mut self, _id: ConnId) {}

    /// Ends the connection in whatever state it is, and tells the peer.
    fn close(&mut self, id: ConnId);

    /// Closes a removed device, once all its objects are dropped. The kernel's removal waits for this.
    fn forget(&mut self, device: DeviceId);
}

/// A fabric that sets its connections up over TCP, so that no address chooses its local port.
pub trait SetupFabric: Fabric {
    /// The local ports that a [`Call`] can choose from.
    fn rails(&mut self) -> Result<Vec<PortName>, Error>;

    /// Answers a call that came in on the TCP fabric's listener.
    fn adopt(&mut self, request: tcp::SetupRequest);

    /// The connection's whole path, once the two sides have exchanged their addresses.
    fn path(&self, id: ConnId) -> Option<Path>;
}
