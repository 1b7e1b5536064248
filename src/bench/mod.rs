//! `rctun bench`: raw RDMA, the tunnel and plain TCP, measured in the same way.
//!
//! Tests are independent. The client opens a TCP control connection and describes it, both
//! sides set up a [`Link`] and take opposite roles on it, and the server reports what it received.

mod cipher;
mod client;
mod cpu;
mod protocol;
mod rdma;
mod report;
mod server;
mod target;
mod tcp;
mod wait;

use std::io;
use std::time::Duration;

pub use cipher::CipherCost;
pub use client::Client;
pub use protocol::{Exercise, MAX_DURATION, MAX_STREAMS};
pub use report::{Latency, Path, Report, Row, Throughput};
pub use server::Server;
pub use target::Target;

use self::protocol::Flow;
use crate::config::FabricSettings;
use crate::fabric::{self, Fabric};

/// The control port. Raw RDMA takes the next one, since iWARP shares its ports with TCP.
pub const DEFAULT_PORT: u16 = 4757;

/// How long any step may take beyond its expected duration.
const STALL_TIMEOUT: Duration = Duration::from_secs(15);
/// The length of a message that measures a round trip.
const PING: usize = 64;
/// The most round trips in one test.
const MAX_PINGS: usize = 1_000_000;

/// The two ways to make a raw RDMA connection.
pub struct Fabrics {
    pub rdma_cm: Box<dyn Fabric>,
    pub tcp_setup: Box<dyn Fabric>,
}

impl Fabrics {
    fn configured(&mut self, over_tcp: bool, settings: &FabricSettings) -> &mut dyn Fabric {
        let fabric = if over_tcp { &mut *self.tcp_setup } else { &mut *self.rdma_cm };
        fabric.configure(settings);
        fabric
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Fabric(#[from] fabric::Error),
    #[error("{0}")]
    Io(io::Error),
    #[error("the other side did not answer in time")]
    Timeout,
    #[error("the other side went away")]
    Gone,
    #[error("the server says: {0}")]
    Server(String),
    #[error("{0}")]
    Other(String),
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        use io::ErrorKind::{BrokenPipe, ConnectionReset, TimedOut, UnexpectedEof, WouldBlock};
        match error.kind() {
            WouldBlock | TimedOut => Self::Timeout,
            UnexpectedEof | BrokenPipe | ConnectionReset => Self::Gone,
            _ => Self::Io(error),
        }
    }
}

type Result<T> = std::result::Result<T, Error>;

/// The connections of one test. One side calls `source` and the other `sink`; or one `ping` and
/// the other `echo`. `duration` is the same on both.
trait Link {
    fn source(&mut self, duration: Duration) -> Result<()>;
    fn sink(&mut self, duration: Duration) -> Result<Flow>;
    /// One round trip.
    fn ping(&mut self) -> Result<()>;
    /// Tells `echo` that no ping follows.
    fn finish(&mut self) -> Result<()>;
    fn echo(&mut self, duration: Duration) -> Result<()>;
}
