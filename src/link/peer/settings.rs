//! What the node asks of its connections to one peer.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use super::Via;
use crate::config::{Encrypt, Endpoint, Key, PortName, PortSettings, Setup, Transport};
use crate::link::handshake::{Features, Identity};
use crate::packet::Offloads;

/// The settings that all of a node's peers share.
#[derive(Clone, PartialEq)]
pub struct Local {
    pub identity: Identity,
    pub keys: Vec<Key>,
    pub mtu: u16,
    pub offloads: Offloads,
    /// Of the ciphers, `ETHERNET` and the two kinds of write, those that the node has.
    pub features: Features,
    /// The keepalive interval to ask for.
    pub keepalive: Option<Duration>,
    pub lanes: usize,
    pub port: u16,
    pub tcp_port: u16,
    /// How a set-up over TCP chooses its local ports, and those that it has chosen.
    pub rdma_ports: PortSettings,
    pub rails: Vec<PortName>,
    pub has_rdma_cm: bool,
}

/// When the peer is to be connected.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Want {
    Always,
    /// From its first packet until none has passed for `idle_timeout`.
    OnDemand {
        idle_timeout: Option<Duration>,
    },
    /// The node is stopping.
    Never,
}

/// What is known of the peer's daemon, apart from its connections.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Liveness {
    /// Only a call can tell, as for a listed peer.
    Unknown,
    /// The number changes when the daemon restarts.
    Alive(u64),
    Left,
    Silent,
}

#[derive(Clone, PartialEq)]
pub struct Settings {
    pub local: Arc<Local>,
    pub endpoints: Vec<Endpoint>,
    /// Further addresses of the first endpoint, tried in turn as those of a host name are.
    pub spares: Vec<IpAddr>,
    pub transport: Transport,
    pub setup: Setup,
    pub encrypt: Encrypt,
    pub want: Want,
    pub liveness: Liveness,
}

impl Settings {
    pub fn allows(&self, via: Via) -> bool {
        match via {
            Via::Rdma => self.transport != Transport::Tcp,
            Via::Tcp => self.transport != Transport::Rdma,
            Via::TcpSetup => self.setup == Setup::Tcp && self.transport != Transport::Tcp,
        }
    }

    pub fn is_fallback(&self, via: Via) -> bool {
        self.transport == Transport::Auto && via == Via::Tcp
    }

    /// Whether a call by `via` only covers the case that the peer lacks the set-up over TCP.
    pub(super) fn is_second_try(&self, via: Via) -> bool {
        via == Via::Rdma && self.allows(Via::TcpSetup)
    }

    /// The ways to reach the peer: one per endpoint, or per local port if that is more.
    pub(super) fn paths(&self) -> usize {
        match self.endpoints.len() {
            endpoints @ 1.. if self.allows(Via::TcpSetup) => endpoints.max(self.local.rails.len()),
            endpoints => endpoints,
        }
    }

    /// Whether a call under these settings goes where it goes under `other`.
    pub(super) fn has_paths_of(&self, other: &Self) -> bool {
        let key = |it: &Self| (it.transport, it.setup, it.paths());
        (&self.endpoints, &self.spares) == (&other.endpoints, &other.spares)
            && key(self) == key(other)
            && self.has_ports_of(other)
    }

    pub(super) fn has_ports_of(&self, other: &Self) -> bool {
        let (ours, theirs) = (&self.local, &other.local);
        let has_same_rails = ours.rdma_ports == theirs.rdma_ports && ours.rails == theirs.rails;
        (ours.port, ours.tcp_port) == (theirs.port, theirs.tcp_port)
            && (has_same_rails || !self.allows(Via::TcpSetup))
    }

    /// The connections that this node wants: one per lane, or per path if that is more.
    pub(super) fn connections(&self) -> usize {
        self.local.lanes.max(self.paths())
    }

    pub(super) fn idle_timeout(&self) -> Option<Duration> {
        match self.want {
            Want::OnDemand { idle_timeout } => idle_timeout,
            Want::Always | Want::Never => None,
        }
    }

    /// The features that this node offers, on a device that lacks none.
    pub(super) fn features(&self) -> Features {
        let mut features = Features::MANDATORY | Features::ENCRYPTION | self.local.features;
        if self.encrypt == Encrypt::Off {
            features -= Features::ENCRYPTION | Features::AES | Features::AEGIS;
        }
        features.set(Features::SETUP_TCP, self.allows(Via::TcpSetup));
        features.set(Features::IDLE, self.idle_timeout().is_some());
        features
    }

    pub(super) fn requires_encryption(&self) -> bool {
        self.encrypt == Encrypt::Require
    }

    /// Whether the peer is a member of the cluster, and not listed.
    pub fn is_member(&self) -> bool {
        self.liveness != Liveness::Unknown
    }
}
