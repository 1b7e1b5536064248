//! The control socket: one request and one response per connection, each a line of JSON.
//!
//! A request's type is in its `request` field, and a response's in its `response` field. Both sides
//! skip fields that they do not know, and a daemon answers an unknown request with an error, so a
//! command and a daemon of different versions are compatible.

mod client;
mod server;
#[cfg(test)]
mod tests;

use std::io;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

pub use self::client::{
    ask, ask_for_status, interfaces, ping, status, status_with_learnt, status_within,
};
pub use self::server::{ClientId, Server};
use super::status::{Peer, Status};
use crate::config::Snapshot;

/// The error sent when a limit on clients is reached. The client may retry.
pub(super) const BUSY: &str = "it is busy with other clients; try again";

/// The most peers in one [`Request::Ping`]. So many fit in any user's request.
pub const MAX_PINGED: usize = 64;

/// How long a reload may take.
pub const RELOAD_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "request", rename_all = "snake_case")]
pub enum Request {
    Status,
    /// The status, with each peer's learnt addresses.
    Learnt,
    /// The status, after starting a call to a member if no connection has worked yet.
    Connect,
    /// Connects these peers, each given by the first of its `allowed_ips`, and measures their round trips.
    Ping {
        peers: Vec<IpNet>,
    },
    /// Has every node forget an absent member.
    Forget {
        identity: IpAddr,
    },
    Reload {
        /// The files as the sender read them. If absent, the daemon reads them itself.
        snapshot: Option<Snapshot>,
    },
}

impl Request {
    /// Whether only root and the daemon's own user may make it.
    fn is_privileged(&self) -> bool {
        matches!(self, Self::Reload { .. } | Self::Forget { .. })
    }

    pub fn parse(line: &[u8]) -> Result<Self, String> {
        // The parser's own message may quote the line, which may hold keys.
        serde_json::from_slice(line).map_err(|_| {
            let version = env!("CARGO_PKG_VERSION");
            format!("not a request that rctun {version} knows; after an upgrade, restart it")
        })
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "response", rename_all = "snake_case")]
pub enum Response {
    Status(Box<Status>),
    /// The peers of a ping that still exist, as they were when it arrived.
    Pinged {
        peers: Vec<Peer>,
    },
    Forgotten,
    /// The new configuration is applied, except for the settings that need a restart.
    Reloaded {
        /// What differs now, such as `[peer.b]`.
        changed: Option<Vec<String>>,
        needs_restart: Vec<String>,
    },
    /// Nothing was changed.
    Failed {
        error: String,
    },
    /// The sender's user is not allowed to make this request.
    Denied,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("rctun already runs {}: stop it first, or give this interface another name", name(.0))]
    Running(PathBuf),
    #[error(
        "cannot create the control socket {}: {}; run as root, or name a folder of your own in \
         RCTUN_RUNTIME_DIR", .0.display(), .1
    )]
    Bind(PathBuf, io::Error),
    #[error("no daemon is running for {}", name(.0))]
    NotRunning(PathBuf),
    #[error("the daemon of {} does not answer; it may be stopped or stuck", name(.0))]
    Timeout(PathBuf),
    #[error("the daemon of {} is busy with other clients; try again", name(.0))]
    Busy(PathBuf),
    #[error("cannot talk to the daemon at {}: {}", .0.display(), .1)]
    Io(PathBuf, io::Error),
}

/// The interface that a socket is for.
pub fn name(socket: &Path) -> std::borrow::Cow<'_, str> {
    socket.file_stem().unwrap_or_default().to_string_lossy()
}

/// The folder of the sockets.
pub fn directory() -> PathBuf {
    let chosen = std::env::var_os("RCTUN_RUNTIME_DIR").filter(|path| !path.is_empty());
    chosen.map_or_else(|| "/run/rctun".into(), PathBuf::from)
}

pub fn path(interface: &str) -> PathBuf {
    directory().join(format!("{interface}.sock"))
}

fn encode(message: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    Ok(line)
}
