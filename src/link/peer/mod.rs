//! All of one peer's connections, from the first call to the last goodbye.
//!
//! The control thread tells a [`PeerLink`] what happened and carries out the actions that it
//! returns. The link alone decides each connection's [`Role`], the peer's [`PeerState`], and whether
//! packets wait for the peer.

mod attempt;
mod handshakes;
mod paths;
mod renewal;
mod settings;
mod slot;
#[cfg(test)]
mod tests;

use std::net::{IpAddr, SocketAddr};
use std::time::Instant;

use serde::{Deserialize, Serialize};

use self::attempt::Attempt;
pub use self::paths::Call;
use self::paths::Paths;
use self::renewal::Activity;
pub use self::settings::{Liveness, Local, Settings, Want};
use self::slot::Cause;
pub use self::slot::{Conn, Role};
use super::control::Record;
use super::dial::Dialer;
use super::handshake::{Identity, Nonce, Responder, Terms};
use super::machine;
use super::refusal::Refusal;
use super::seal::SessionKeys;
use super::timers::{GRACE, RESTART};
use super::wire::Kind;

/// Which of a node's fabrics.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Via {
    Rdma,
    Tcp,
    /// RDMA that is set up over TCP.
    TcpSetup,
}

impl Via {
    pub const ALL: [Self; 3] = [Self::Rdma, Self::Tcp, Self::TcpSetup];

    /// The transport's name.
    pub fn name(self) -> &'static str {
        match self {
            Self::Rdma | Self::TcpSetup => "rdma",
            Self::Tcp => "tcp",
        }
    }
}

/// A connection, from its first step until its fabric has closed it. A fabric never reuses an id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ConnId(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ConnKey(pub Via, pub ConnId);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PeerState {
    /// A listed peer without a connection, or a member that has fallen silent.
    #[default]
    Down,
    /// A connection that is wanted is not yet made.
    Connecting,
    /// Every lane has a working connection.
    Up,
    /// One of the connections has been silent for longer than `stall-timeout`.
    Stalled,
    /// A member that is alive, and is connected when a packet needs it.
    Idle,
    /// A member that gossip hears, but that could not be connected.
    Unreachable,
    /// A member that has stopped cleanly, or has dropped `[cluster]`.
    Left,
}

impl PeerState {
    /// Whether all is well with the peer.
    pub fn counts_as_up(self) -> bool {
        matches!(self, Self::Up | Self::Idle)
    }

    /// Whether the peer is known to carry nothing now.
    pub fn is_absent(self) -> bool {
        matches!(self, Self::Down | Self::Unreachable | Self::Left)
    }
}

/// Checks that an identity is that of the link's peer.
pub type Admit<'a> = &'a dyn Fn(&Identity) -> Result<(), Refusal>;

/// An input about a connection that has ended is ignored.
pub enum Input<'a> {
    Configure(Settings),
    /// A host name among the endpoints has these addresses.
    Addresses(&'a str, &'a [IpAddr]),
    /// Something has changed that may let a call succeed. The function is applied to each dialer.
    Redial(fn(&mut Dialer, Instant)),
    /// The node needs a connection now, as when a packet waits.
    Needed,
    /// An operator tests the peer. Connections that are made only for that are soon closed again.
    Pinged,
    /// Gossip says that a listed peer has stopped, which stands for its goodbye.
    Left,
    /// [`PeerLink::deadline`] may have passed. `activity` changes whenever a packet passes.
    Timer {
        activity: u64,
    },
    /// Close everything at once.
    Disconnect,

    /// The fabric has started a call of [`PeerLink::next_call`].
    Called {
        call: Call,
        key: ConnKey,
        nonce: Nonce,
    },
    /// The call could not be started, for a reason on this side.
    NotCalled(Call, &'a str),
    /// The fabric has chosen this local port for our call.
    Routed {
        key: ConnKey,
        rail: usize,
    },
    /// A call that has passed [`PeerLink::screen`] and [`PeerLink::check_crossing`].
    Answer {
        key: ConnKey,
        remote: SocketAddr,
        rail: usize,
        number: usize,
        us: Box<Responder>,
    },
    Handshake(ConnKey, machine::Input<'a>, Admit<'a>),
    /// The connection has fallen silent, or its port is down.
    Stalled(ConnKey, &'a str),
    Resumed(ConnKey),
    /// The peer or the fabric has ended the connection, which need not be an error.
    Ended(ConnKey, &'a str),
    /// The connection has failed on this side.
    Failed(ConnKey, &'a str),
}

#[derive(Debug)]
pub enum Action {
    /// Give this private data to the fabric.
    Connect(ConnKey, Vec<u8>),
    Accept(ConnKey, Vec<u8>),
    /// The peer has proved this identity. If it has restarted, its announcements start anew.
    Proved {
        identity: IpAddr,
        has_restarted: bool,
    },
    /// Let the lane take the connection's packets.
    Activate(ConnKey, Terms, Option<SessionKeys>),
    /// The connection is proved on both sides.
    Established(ConnKey, Terms),
    /// The role of every established connection. Each lane takes its share in one step.
    Roles(Vec<(ConnKey, Role)>),
    Send(ConnKey, Kind, Vec<u8>),
    /// A record that is not about the connections themselves.
    Receive(Record),
    Close(ConnKey),
    /// A handshake was refused, by either side, in these words.
    Refused(Refusal, String),
    Error(Error),
}

/// What went wrong with a call or a connection.
#[derive(Debug)]
pub struct Error {
    /// Such as "rdma to 192.0.2.2:4755".
    pub place: String,
    pub reason: String,
    /// Whether it is the peer's. Anyone can claim to be a peer, or replay its request, so the
    /// failure of an unproved caller counts only if it came from one of the peer's endpoints.
    pub is_peers: bool,
}

pub struct PeerLink {
    settings: Settings,
    paths: Paths,
    /// The open calls and connections, oldest first.
    conns: Vec<Conn>,
    /// What the latest handshake proved.
    proved: Option<(Identity, Terms)>,
    /// Connections ever established.
    connects: u64,
    attempt: Attempt,
    /// Whether a peer that is connected on demand is to be connected now.
    is_needed: bool,
    /// Whether the connections were made only for [`Input::Pinged`].
    is_only_pinged: bool,
    /// Whether the last connections ended with a goodbye, and no call has failed since.
    has_parted: bool,
    /// Until when packets wait for a peer that has left, since it may be restarting.
    awaited_until: Option<Instant>,
    activity: Option<Activity>,
    /// The latest sign of another mode, or of two nodes with one identity.
    pub conflict: Option<(Refusal, Instant)>,
    jitter: fastrand::Rng,
    actions: Vec<Action>,
}

impl PeerLink {
    /// `seed` need not be secret.
    pub fn new(settings: Settings, seed: u64, now: Instant) -> Self {
        let mut link = Self {
            paths: Paths::new(&settings),
            settings,
            conns: Vec::new(),
            proved: None,
            connects: 0,
            attempt: Attempt::None,
            is_needed: false,
            is_only_pinged: false,
            has_parted: false,
            awaited_until: None,
            activity: None,
            conflict: None,
            jitter: fastrand::Rng::with_seed(seed),
            actions: Vec::new(),
        };
        link.review_attempt(now);
        link
    }

    pub fn handle(&mut self, input: Input, now: Instant) -> Vec<Action> {
        match input {
            Input::Configure(settings) => self.configure(settings, now),
            Input::Addresses(name, list) => self.set_addresses(name, list, now),
            Input::Redial(reset) => self.paths.redial(reset, now),
            Input::Needed => {
                self.wake();
                self.is_only_pinged = false;
            }
            Input::Pinged => self.pinged(now),
            Input::Left => {
                if self.attempt.deadline().is_some() {
                    self.attempt = Attempt::fixed(RESTART, now);
                }
            }
            Input::Timer { activity } => self.run_timers(activity, now),
            Input::Disconnect => self.end_all(Cause::Reconfigured, now, |_, _| true),
            Input::Called { call, key, nonce } => self.called(&call, key, nonce, now),
            Input::NotCalled(call, reason) => self.not_called(&call, reason, now),
            Input::Routed { key, rail } => {
                if let Some(conn) = self.conn_mut(key) {
                    conn.rail = Some(rail);
                }
            }
            Input::Answer { key, remote, rail, number, us } => {
                self.answer(Conn::answer(key, number, remote, rail, *us, now), now);
            }
            Input::Handshake(key, input, admit) => self.advance(key, input, admit, now),
            Input::Stalled(key, reason) => self.stalled(key, reason, now),
            Input::Resumed(key) => self.resumed(key, now),
            Input::Ended(key, reason) => self.ended(key, reason, now),
            Input::Failed(key, reason) => self.end(key, Cause::Lost(reason), now),
        }
        self.part_if_expired(now);
        self.review_attempt(now);
        self.start_idle_checks(now);
        std::mem::take(&mut self.actions)
    }

    /// When to give the link [`Input::Timer`]. Calls have their own times: see [`Self::wanted_calls`].
    pub fn deadline(&self) -> Option<Instant> {
        let idle_check = self.activity.map(|it| it.next_check);
        let own = [self.attempt.deadline(), self.awaited_until, idle_check];
        self.conns.iter().filter_map(Conn::deadline).chain(own.into_iter().flatten()).min()
    }

    pub fn state(&self) -> PeerState {
        if self.current().any(|conn| conn.role == Role::Current { stalled: true }) {
            return PeerState::Stalled;
        }
        if self.current().next().is_some() {
            return if self.is_complete() { PeerState::Up } else { PeerState::Connecting };
        }
        let has_failed = self.attempt == Attempt::Failed;
        match self.settings.liveness {
            Liveness::Unknown | Liveness::Silent if self.has_parted && !has_failed => {
                PeerState::Connecting
            }
            Liveness::Unknown | Liveness::Silent => PeerState::Down,
            Liveness::Left => PeerState::Left,
            Liveness::Alive(_) if has_failed => PeerState::Unreachable,
            Liveness::Alive(_) if self.wants_connection() => PeerState::Connecting,
            Liveness::Alive(_) => PeerState::Idle,
        }
    }

    /// Whether a lane that has no connection to the peer keeps packets for it, or refuses them.
    pub fn packets_wait(&self) -> bool {
        match self.settings.liveness {
            Liveness::Silent if self.has_parted => self.attempt != Attempt::Failed,
            Liveness::Left | Liveness::Silent if self.current().next().is_none() => {
                self.awaited_until.is_some()
            }
            _ => self.attempt != Attempt::Failed,
        }
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// The identity and the terms of the latest handshake.
    pub fn proved(&self) -> Option<(Identity, Terms)> {
        self.proved
    }

    pub fn connects(&self) -> u64 {
        self.connects
    }

    /// The number of connections that the two nodes keep.
    pub fn connections(&self) -> usize {
        self.settings.connections().max(self.proved.map_or(0, |(_, terms)| terms.connections))
    }

    /// The connections that carry the peer's packets.
    pub fn current(&self) -> impl Iterator<Item = &Conn> + Clone {
        self.conns.iter().filter(|conn| matches!(conn.role, Role::Current { .. }))
    }

    pub fn conn(&self, key: ConnKey) -> Option<&Conn> {
        self.conns.iter().find(|conn| conn.key == key)
    }

    /// Whether a connection carries packets and is not stalled.
    pub fn works(&self) -> bool {
        self.conns.iter().any(|conn| conn.role == Role::Current { stalled: false })
    }

    fn conn_mut(&mut self, key: ConnKey) -> Option<&mut Conn> {
        self.conns.iter_mut().find(|conn| conn.key == key)
    }

    fn wake(&mut self) {
        // Connections that were brief only because the nodes parted must not delay this call.
        let is_calling = self.conns.iter().any(|conn| conn.role == Role::Calling);
        if self.state() == PeerState::Idle && !is_calling {
            self.paths.forget_failures();
        }
        self.is_needed = true;
    }

    fn is_complete(&self) -> bool {
        let wanted = self.connections();
        self.current().filter(|conn| conn.number < wanted).count() == wanted
    }

    /// Whether the peer is to be called while it has no connection.
    fn wants_connection(&self) -> bool {
        let is_there = matches!(self.settings.liveness, Liveness::Unknown | Liveness::Alive(_));
        match self.settings.want {
            Want::Never => false,
            // Only its connections showed that the member is alive, so they are made again at once.
            _ if self.settings.liveness == Liveness::Silent => self.has_parted,
            Want::Always => is_there,
            Want::OnDemand { .. } => {
                is_there && (self.is_needed || self.attempt == Attempt::Failed)
            }
        }
    }

    /// Starts, ends or fails the attempt to make the missing connections.
    fn review_attempt(&mut self, now: Instant) {
        self.dialer(self.connections() - 1, now);
        let is_listed = !self.settings.is_member();
        let has_current = self.current().next().is_some();
        if self.is_complete() && self.works() {
            self.attempt = Attempt::None;
            self.is_needed = false;
        } else if self.attempt.deadline().is_some_and(|until| now >= until) {
            self.attempt = Attempt::Failed;
        } else if !has_current && !self.wants_connection() {
            if self.attempt != Attempt::Failed {
                self.attempt = Attempt::None;
            }
        } else if self.attempt == Attempt::None {
            self.attempt =
                if is_listed { Attempt::fixed(GRACE, now) } else { Attempt::patient(now) };
            if self.settings.paths() == 0 {
                self.attempt.call_started(now);
            }
        }
        // Only a listed peer keeps stalled connections until `dead-timeout`.
        let is_given_up = match self.settings.liveness {
            Liveness::Unknown => false,
            Liveness::Alive(_) => self.attempt == Attempt::Failed,
            Liveness::Left | Liveness::Silent => true,
        };
        if is_given_up && has_current && !self.works() {
            self.is_needed = true;
            self.end_all(Cause::Reconfigured, now, |_, conn| conn.role.is_established());
        }
    }
}
