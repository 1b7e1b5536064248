//! Between the peers' links and the fabrics: finds each event's peer, makes the calls that the
//! pacer allows, and carries out what the links decide.

mod answer;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use super::Lanes;
use super::announce::{Own, announce_keys};
use super::devices::Devices;
use super::listen::Listeners;
use super::log::{ErrorLog, Refusals};
use super::members::Members;
use super::names::Names;
use super::pacer::{Pacer, Priority, Progress};
use super::peers::PeerTable;
use crate::fabric::{self, Cause, Device, Failed, Path, PortChange};
use crate::lane::counters::ConnCounters;
use crate::lane::message::{Command, Failure};
use crate::link::dial::Dialer;
use crate::link::handshake::{Ends, Features, Identity, Terms};
use crate::link::machine;
use crate::link::peer::{self as link, Action, Call, ConnKey, Input, PeerState, Via};
use crate::link::refusal::Refusal;
use crate::link::seal::Seal;
use crate::routing::PeerId;

/// What the connector works on, and the time.
pub(super) struct Context<'a> {
    pub listeners: &'a Listeners,
    pub members: &'a Members,
    pub own: &'a Own,
    pub names: &'a mut Names,
    pub peers: &'a mut PeerTable,
    pub devices: &'a mut Devices,
    pub now: Instant,
}

/// Where an open connection is. Its state is its link's.
pub(super) struct Conn {
    pub peer: PeerId,
    pub number: usize,
    pub lane: usize,
    /// Set once the connection has a queue pair.
    pub path: Option<Path>,
    pub counters: Arc<ConnCounters>,
}

pub(super) struct Connector {
    lanes: Lanes,
    entropy: blake3::OutputReader,
    pub conns: BTreeMap<ConnKey, Conn>,
    /// The calls that we have answered, and whose callers are not yet proved.
    unproved: BTreeSet<ConnKey>,
    pacer: Pacer<PeerId, ConnKey>,
    pub errors: ErrorLog,
    pub refusals: Refusals,
    /// Whether any connection has been established.
    pub has_connected: bool,
}

/// The features that a device cannot offer.
fn lacking(device: &Device) -> Features {
    match (device.write, device.write_immediate) {
        (false, _) => Features::WRITE | Features::WRITE_IMMEDIATE,
        (true, false) => Features::WRITE_IMMEDIATE,
        (true, true) => Features::empty(),
    }
}

impl Connector {
    pub fn new(lanes: Lanes, seed: [u8; 32], now: Instant) -> Self {
        Self {
            lanes,
            entropy: blake3::Hasher::new_keyed(&seed).finalize_xof(),
            conns: BTreeMap::new(),
            unproved: BTreeSet::new(),
            pacer: Pacer::new(now),
            errors: ErrorLog::default(),
            refusals: Refusals::default(),
            has_connected: false,
        }
    }

    pub fn random<const N: usize>(&mut self) -> [u8; N] {
        let mut bytes = [0; N];
        self.entropy.fill(&mut bytes);
        bytes
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.pacer.deadline().into_iter().chain(self.errors.deadline()).min()
    }

    /// Runs one link's timer or makes one call, if any is due. Returns whether it did.
    pub fn poll(&mut self, cx: &mut Context) -> bool {
        self.errors.summarise(cx.now);
        if let Some(id) = cx.peers.due.pop_due(cx.now) {
            let activity = cx.peers[id].counters.iter().map(|it| it.activity()).sum();
            cx.peers.handle(id, Input::Timer { activity }, cx.now);
        } else if let Some(id) = self.pacer.next_caller(cx.now) {
            match cx.peers[id].link.next_call(cx.now) {
                Some(call) => self.call(cx, id, call),
                None => self.queue_calls(cx.peers, id),
            }
        } else {
            return false;
        }
        true
    }

    /// Gives the pacer the calls that a peer now wants, which are none if it is gone.
    pub fn queue_calls(&mut self, peers: &PeerTable, id: PeerId) {
        self.pacer.withdraw(id);
        let Some(peer) = peers.get(id) else { return };
        for (_, due, is_first_try) in peer.link.wanted_calls() {
            let priority = match (is_first_try, peer.link.connects()) {
                (true, _) => Priority::FirstTry,
                (false, 0) => Priority::NeverWorked,
                (false, _) => Priority::HasWorked,
            };
            self.pacer.request(id, priority, due);
        }
    }

    fn call(&mut self, cx: &mut Context, id: PeerId, call: Call) {
        let endpoints = &cx.peers[id].link.settings().endpoints;
        let host = &endpoints[call.endpoint].host;
        // The answer serves the next call. This one goes to the address already known, if any.
        if let Some(name) = host.name() {
            cx.names.request_for_call(name, id, call.is_first_try, cx.now);
        }
        let started = call.to.ok_or_else(String::new).and_then(|(via, remote)| {
            let remote = cx.listeners.in_zone(remote, host.zone())?;
            let source = cx.listeners.source((via, remote), &call, endpoints.len());
            let call = fabric::Call { remote, source, rail: call.target.endpoint };
            let conn = cx.devices.fabrics.get(via).resolve(call).map_err(|it| it.to_string())?;
            Ok(ConnKey(via, conn))
        });
        match started {
            Ok(key) => {
                self.open(key, id, call.number);
                self.pacer.progressed(key, Progress::Started, cx.now);
                cx.peers.handle(id, Input::Called { call, key, nonce: self.random() }, cx.now);
            }
            Err(reason) => cx.peers.handle(id, Input::NotCalled(call, &reason), cx.now),
        }
        if let Some(key) = self.pacer.one_too_many(cx.now) {
            let reason = "no answer yet, and other peers are waiting for their turn";
            self.tell_link(cx, key, Input::Failed(key, reason));
        }
    }

    fn open(&mut self, key: ConnKey, peer: PeerId, number: usize) {
        let lane = number % self.lanes.len();
        self.conns.insert(key, Conn { peer, number, lane, path: None, counters: Arc::default() });
    }

    /// Our call is asking for a path, or has been given `path`.
    pub fn call_progressed(&mut self, cx: &mut Context, key: ConnKey, path: Option<Path>) {
        if self.conns.get(&key).is_none_or(|conn| conn.path.is_some()) {
            return;
        }
        let Some(path) = path else {
            return self.pacer.progressed(key, Progress::FindingPath, cx.now);
        };
        self.pacer.progressed(key, Progress::Requesting, cx.now);
        self.tell_link(cx, key, Input::Routed { key, rail: path.rail });
        self.create_pair(cx, key, path);
    }

    /// Gives a connection its queue pair, and hands that to its lane.
    fn create_pair(&mut self, cx: &mut Context, key: ConnKey, path: Path) {
        let conn = self.conns.get_mut(&key).expect("the connection is open");
        let links = cx.peers.all().map(|peer| &peer.link);
        let in_use = links.filter(|it| !matches!(it.state(), PeerState::Idle | PeerState::Left));
        let expected = || in_use.map(|link| link.connections().div_ceil(self.lanes.len())).sum();
        match cx.devices.create_pair(key, conn, &path.device, expected) {
            Ok(()) => conn.path = Some(path),
            Err(error) => self.tell_link(cx, key, Input::Failed(key, &error.to_string())),
        }
    }

    /// The connection's path, with what its fabric has learnt since the path was first reported.
    fn updated_path(&mut self, cx: &mut Context, key: ConnKey) -> Option<Path> {
        let path = self.conns.get_mut(&key)?.path.as_mut()?;
        if key.0 == Via::TcpSetup
            && let Some(new) = cx.devices.fabrics.tcp_setup.path(key.1)
        {
            *path = new;
        }
        Some(path.clone())
    }

    pub fn receives_posted(&mut self, cx: &mut Context, key: ConnKey) {
        if let Some(path) = self.updated_path(cx, key) {
            self.advance(cx, key, machine::Input::ReceivesPosted(&path.exchanged));
        }
    }

    /// The peer has accepted our call.
    pub fn accepted(&mut self, cx: &mut Context, key: ConnKey, data: &[u8]) {
        let Some(path) = self.updated_path(cx, key) else { return };
        let ends = Ends { connecting: path.local.ip(), accepting: path.remote.ip() };
        let terms = cx.peers[self.conns[&key].peer].link.offer(lacking(&path.device));
        let input = machine::Input::Accepted { data, ends, exchanged: &path.exchanged, terms };
        self.advance(cx, key, input);
    }

    /// Gives a connection's handshake an input.
    pub fn advance(&self, cx: &mut Context, key: ConnKey, input: machine::Input) {
        let Some(&Conn { peer: id, path: ref far, .. }) = self.conns.get(&key) else { return };
        let is_our_call = !self.unproved.contains(&key);
        let member = cx.peers[id].entry.member;
        cx.peers.handle_with(id, |link, directory| {
            let admit = |who: &Identity| match (directory.peer(who.address()) == Some(id), far) {
                (true, Some(path)) => cx.members.admit(member, who, path.remote.ip()),
                _ if is_our_call => Err(Refusal::WrongPeer(who.address())),
                _ => Err(Refusal::UnknownPeer),
            };
            link.handle(Input::Handshake(key, input, &admit), cx.now)
        });
    }

    /// Gives the link of an open connection an input.
    pub fn tell_link(&self, cx: &mut Context, key: ConnKey, input: Input) {
        if let Some(conn) = self.conns.get(&key) {
            cx.peers.handle(conn.peer, input, cx.now);
        }
    }

    /// Sends a command to the lane of an open connection.
    pub fn tell_lane(&self, key: ConnKey, command: Command) {
        if let Some(conn) = self.conns.get(&key) {
            self.lanes[conn.lane].commands.send(command);
        }
    }

    /// A lane reports that a connection has stalled, or with a `failure` that it has failed.
    pub fn lane_trouble(&self, cx: &mut Context, key: ConnKey, failure: Option<&Failure>) {
        let Some(conn) = self.conns.get(&key) else { return };
        let mut reason = failure.map_or("stalled".into(), ToString::to_string);
        let is_silence = matches!(
            failure,
            None | Some(
                Failure::Silent(_)
                    | Failure::Completion(Failed { cause: Cause::Unacknowledged, .. })
            )
        );
        let is_suspect = is_silence && conn.counters.large_sends.get() > 0;
        if is_suspect && cx.peers[conn.peer].falls_silent_again(key, cx.now) {
            reason += "; new connections work until they carry large packets, so check that the \
                       underlay's MTU is the same from end to end";
        }
        let input = match failure {
            None => Input::Stalled(key, &reason),
            Some(Failure::Completion(_)) => Input::Ended(key, &reason),
            Some(_) => Input::Failed(key, &reason),
        };
        self.tell_link(cx, key, input);
    }

    pub fn port_changed(
        &self,
        cx: &mut Context,
        via: Via,
        device: &Device,
        port: u8,
        change: PortChange,
    ) {
        let reason = format!("port {port} of {} {change}", device.name);
        let is_harmful = matches!(change, PortChange::Down | PortChange::Lid);
        log::log!(if is_harmful { log::Level::Warn } else { log::Level::Info }, "{reason}");
        let is_on_port = |path: &Path| (path.device.id, path.port.number) == (device.id, port);
        for (&key, conn) in &self.conns {
            if !(key.0 == via && conn.path.as_ref().is_some_and(is_on_port)) {
                continue;
            }
            match (change, cx.peers[conn.peer].link.conn(key).map(|it| it.role)) {
                (PortChange::Down, Some(role)) if role.is_established() => {
                    self.tell_lane(key, Command::Stall(key));
                    self.tell_link(cx, key, Input::Stalled(key, &reason));
                }
                _ if is_harmful => self.tell_link(cx, key, Input::Failed(key, &reason)),
                // The event names no entry, and one that was deleted and added again looks unchanged.
                (PortChange::Gids | PortChange::Partitions, Some(link::Role::Current { .. })) => {
                    self.tell_lane(key, Command::Probe(key));
                }
                _ => {}
            }
        }
        if matches!(change, PortChange::Active | PortChange::Partitions) {
            cx.peers.redial_all(Dialer::reset_backoff, cx.now);
        }
    }

    pub fn carry_out(&mut self, cx: &mut Context, id: PeerId, action: Action) {
        let mut outcome = Ok(());
        match action {
            Action::Close(key) => {
                self.conns.remove(&key);
                self.unproved.remove(&key);
                self.pacer.ended(key);
                cx.devices.close(key);
            }
            _ if cx.peers.get(id).is_none() => {}
            Action::Connect(key, data) => {
                outcome =
                    cx.devices.fabrics.get(key.0).connect(key.1, &data).map_err(|it| (key, it));
            }
            Action::Accept(key, data) => {
                outcome =
                    cx.devices.fabrics.get(key.0).accept(key.1, &data).map_err(|it| (key, it));
            }
            Action::Proved { identity, has_restarted } => {
                let peer = &mut cx.peers[id];
                peer.identity = Some(identity);
                if has_restarted {
                    peer.version = None;
                    peer.key_fingerprints.clear();
                    peer.silences = None;
                    peer.announced.restarted();
                }
                cx.peers.changed.insert(id);
                // The peer's first packet may come from the link-local address of that identity.
                cx.peers.update_routes(id);
                cx.peers.flush_routes();
            }
            Action::Activate(key, terms, keys) => {
                self.tell_lane(key, Command::Activate(key, terms, keys.as_ref().map(Seal::new)));
            }
            Action::Established(key, terms) => self.established(cx, id, key, terms),
            Action::Roles(roles) => {
                let mut by_lane = BTreeMap::<_, Vec<_>>::new();
                for (key, role) in roles {
                    by_lane.entry(self.conns[&key].lane).or_default().push((key, role));
                }
                for (lane, roles) in by_lane {
                    self.lanes[lane].commands.send(Command::Roles(id, roles));
                }
            }
            Action::Send(key, kind, body) => self.tell_lane(key, Command::Send(key, kind, body)),
            Action::Receive(record) => cx.peers.receive(id, record),
            Action::Refused(refusal, text) => {
                self.refusals.count(refusal, format!("peer {}: {text}", cx.peers[id].entry.name));
            }
            Action::Error(link::Error { place, reason, is_peers }) => {
                self.errors.record(is_peers.then(|| &mut cx.peers[id]), &place, &reason, cx.now);
            }
        }
        if let Err((key, error)) = outcome {
            self.tell_link(cx, key, Input::Ended(key, &error.to_string()));
        }
    }

    fn established(&mut self, cx: &mut Context, id: PeerId, key: ConnKey, terms: Terms) {
        self.unproved.remove(&key);
        self.pacer.ended(key);
        self.has_connected = true;
        cx.own.announce(self, key);
        announce_keys(self, key, &cx.peers.local.keys);
        if terms.features.contains(Features::WRITE)
            && let Err(error) = cx.devices.offer_ring(key)
        {
            let place = "cannot set up bulk = \"write\"";
            self.errors.record(Some(&mut cx.peers[id]), place, &error.to_string(), cx.now);
        }
    }
}
