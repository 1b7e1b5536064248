//! A node's state and its lanes' counters, gathered into a [`Status`].

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use super::Node;
use super::peer::Peer;
use crate::buffer::{CAPACITY, Layout};
use crate::cluster::Member;
use crate::config::{Bulk, Encrypt, Fingerprint};
use crate::daemon::status::{self, Reasons, Status, Traffic};
use crate::host::stderr;
use crate::lane::counters::{PeerCounters, Reason};
use crate::link::handshake::Features;
use crate::link::names;
use crate::link::peer::{Conn, PeerState, Role, Via};
use crate::link::refusal::Refusal;
use crate::link::seal::Cipher;
use crate::link::wire::OVERHEAD;
use crate::routing::{Destination, PeerId};
use crate::warnings::Warnings;

/// For how long after its last sign a second node with a peer's identity is reported.
const CONFLICT_SHOWN: Duration = Duration::from_secs(30);

fn traffic<'a>(counters: impl Iterator<Item = &'a PeerCounters>) -> Traffic {
    counters.fold(Traffic::default(), |sum, PeerCounters { tx, rx, .. }| Traffic {
        tx_packets: sum.tx_packets + tx.packets.get(),
        tx_bytes: sum.tx_bytes + tx.bytes.get(),
        rx_packets: sum.rx_packets + rx.packets.get(),
        rx_bytes: sum.rx_bytes + rx.bytes.get(),
        tx_messages: sum.tx_messages + tx.messages.get(),
        rx_messages: sum.rx_messages + rx.messages.get(),
        tx_writes: sum.tx_writes + tx.writes.get(),
        rx_writes: sum.rx_writes + rx.writes.get(),
    })
}

fn drops<'a>(counters: impl Iterator<Item = &'a PeerCounters> + Clone) -> Reasons {
    let sum = |reason: usize| counters.clone().map(|counters| counters.drops[reason].get()).sum();
    Reason::NAMES.into_iter().enumerate().map(|(reason, name)| (name.into(), sum(reason))).collect()
}

impl Node {
    /// All of the status but what concerns the host and the files.
    pub fn status(&self, now: Instant) -> Status {
        self.report(HashMap::new(), now)
    }

    pub(super) fn report(
        &self,
        mut learnt: HashMap<PeerId, Vec<status::MacEntry>>,
        now: Instant,
    ) -> Status {
        let interface = &self.config.interface;
        let peer = |id| status::Peer {
            learnt: learnt.remove(&id).unwrap_or_default(),
            ..self.peer_status(id, now)
        };
        let mut peers: Vec<_> = self.peers.ids().map(peer).collect();
        peers.sort_by(|a, b| a.name.cmp(&b.name));
        let mut status = Status {
            interface: interface.name.clone(),
            version: env!("CARGO_PKG_VERSION").into(),
            pid: std::process::id(),
            uptime_seconds: (now - self.started).as_secs_f64(),
            addresses: interface.addresses.clone(),
            mtu: interface.mtu,
            mode: interface.mode,
            identity: Some(interface.identity()),
            bridge: interface.bridge.clone(),
            offloads: names(self.peers.local.offloads),
            authenticated: !self.peers.local.keys.is_empty(),
            key_fingerprints: Fingerprint::of_each(self.keys()),
            encrypt: interface.encrypt,
            listeners: self.listeners.report(),
            warnings: self.warnings().cloned().collect(),
            pool_bytes: self.devices.resident_bytes() as u64,
            queue_pairs: self.devices.pairs() as u64,
            devices: self.device_status(),
            lanes: self.lanes.iter().map(lane_status).collect(),
            peers,
            drops: drops(self.lanes.iter().map(|lane| &lane.counters.total)),
            last_drops: self.last_drops(),
            fabric: self.config.fabric_settings(),
            log_drops: stderr::dropped_lines(),
            refusals: self.connector.refusals.counts(),
            last_refusal: self.connector.refusals.last.clone(),
            ..Status::default()
        };
        if self.config.tuning.bulk == Bulk::Write && status.peers.iter().any(|peer| peer.encrypted)
        {
            let text = "bulk = \"write\" is off on encrypted connections; remove it from [tuning]";
            status.warnings.push(text.into());
        }
        status.warnings.extend(self.macs.iter().flat_map(|it| it.warnings(&self.peers)));
        self.report_announcements(&mut status);
        self.report_cluster(&mut status, now);
        status
    }

    fn last_drops(&self) -> BTreeMap<String, status::DroppedPacket> {
        let latest = |(reason, name): (usize, &str)| {
            let examples =
                self.lanes.iter().filter_map(|lane| lane.counters.examples[reason].get());
            let (when, [source, destination]) = examples.max()?;
            let age_seconds = when.elapsed().unwrap_or_default().as_secs_f64();
            Some((name.into(), status::DroppedPacket { source, destination, age_seconds }))
        };
        Reason::NAMES.into_iter().enumerate().filter_map(latest).collect()
    }

    fn warnings(&self) -> impl Iterator<Item = &String> {
        let Self { listeners, devices, .. } = self;
        [&listeners.warnings, &devices.memory_warning, &devices.placement.warning]
            .into_iter()
            .flat_map(Warnings::iter)
    }

    /// The state in one line.
    pub fn summary(&self) -> String {
        let states = || self.peers.all().map(|peer| peer.link.state());
        let up = states().filter(|state| state.counts_as_up()).count();
        let all = states().filter(|&state| state != PeerState::Left).count();
        let warning = self.warnings().next().map(|warning| format!("; {warning}"));
        format!("{up} of {all} peers up{}", warning.unwrap_or_default())
    }

    fn device_status(&self) -> Vec<status::Device> {
        let mut devices = BTreeMap::new();
        for (&(key, _), queues) in &self.devices.queues {
            // A card that is used with both kinds of set-up has two ids.
            let (layout, key) = (queues.layout, (key.0 == Via::Tcp, &queues.device.name));
            let device = devices.entry(key).or_insert_with(|| status::Device {
                name: queues.device.name.clone(),
                kind: queues.device.kind.into(),
                numa_node: queues.device.numa_node,
                layout: status::Layout {
                    head_bytes: layout.head() as u64,
                    fragment_bytes: if layout.fragments() == 0 {
                        0
                    } else {
                        layout.fragment() as u64
                    },
                    fragments: layout.fragments() as u64,
                    tiny_bytes: Layout::TINY as u64,
                    overhead_bytes: OVERHEAD as u64,
                },
                ..Default::default()
            });
            device.receive_buffers += queues.counters.receive_buffers.get();
            device.receive_buffers_free += queues.counters.receive_buffers_free.get();
            device.fragments_used += queues.counters.fragments_used.get();
            device.fragments_recycled += queues.counters.fragments_recycled.get();
            device.tiny_messages += queues.counters.tiny_messages.get();
        }
        devices.into_values().collect()
    }

    pub(super) fn peer_status(&self, id: PeerId, now: Instant) -> status::Peer {
        let peer = &self.peers[id];
        let Peer { entry, link, .. } = peer;
        let mut connections =
            Vec::from_iter(link.current().filter_map(|it| self.conn_status(it, now)));
        connections.sort_by_key(|connection| connection.index);
        let known = link.proved().filter(|_| !connections.is_empty());
        let member = entry.member.and_then(|it| self.members.member(it)).map(|(member, _)| member);
        let is_held =
            |&prefix: &_| self.peers.owners.owner(Destination::Prefix(prefix)) == Some(id);
        let held = entry.advertised.iter().copied().filter(is_held);
        let counters = peer.counters.iter().map(|counters| &**counters);
        let mut drops = drops(counters.clone());
        drops.retain(|_, count| *count > 0);
        let is_encrypted = connections.iter().all(|it| it.cipher.is_some());
        let cipher = connections.first().filter(|_| is_encrypted).and_then(|it| it.cipher.clone());
        let key_fingerprints =
            member.as_ref().map_or(&peer.key_fingerprints, |it| &it.key_fingerprints);
        status::Peer {
            addresses: self.tunnel_addresses(peer),
            next_cipher: member.as_ref().and_then(|it| self.next_cipher(peer, it)),
            name: entry.name.clone(),
            member: entry.member.is_some(),
            state: link.state(),
            state_seconds: (now - peer.state_since).as_secs_f64(),
            endpoints: link.settings().endpoints.iter().map(ToString::to_string).collect(),
            unresolved: link
                .names()
                .filter(|(_, found)| found.is_empty())
                .map(|(name, _)| name.into())
                .collect(),
            allowed_ips: entry.allowed_ips.iter().copied().chain(held).collect(),
            identity: known.map(|(identity, _)| identity.address()),
            version: known.and(peer.version.clone()).or_else(|| member.as_ref()?.version.clone()),
            its_encrypt: member.as_ref().and_then(|it| it.encrypt),
            key_fingerprints: key_fingerprints.clone(),
            mtu: known.map(|(_, terms)| terms.mtu),
            offloads: known.map(|(_, terms)| names(terms.offloads)).unwrap_or_default(),
            encrypt: link.settings().encrypt,
            encrypted: cipher.is_some(),
            cipher,
            transport: link.settings().transport,
            fallback: peer.is_on_fallback(),
            round_trip_seconds: self.round_trip(peer).map(|it| it.as_secs_f64()),
            floating: self.peers.floating_addresses(id),
            groups: peer.announced.groups.clone(),
            problems: self.problems(id, member.as_ref(), now),
            connections,
            connects: link.connects(),
            learnt_count: self.macs.as_ref().map_or(0, |it| it.count(id)),
            learnt: Vec::new(),
            traffic: traffic(counters),
            queue: self.queue_status(peer),
            drops,
            last_error: peer.log.last.as_ref().map(|(text, _)| text.clone()),
            last_error_seconds: peer.log.last.as_ref().map(|&(_, when)| (now - when).as_secs_f64()),
        }
    }

    /// A peer's own addresses, with its identity first. A listed peer's `allowed-ips` may also have
    /// hosts behind it, so only those in the interface's subnets count.
    fn tunnel_addresses(&self, peer: &Peer) -> Vec<IpAddr> {
        let subnets = &self.config.interface.addresses;
        let hosts = Peer::hosts(&peer.entry.allowed_ips);
        let near = hosts.clone().filter(|it| subnets.iter().any(|net| net.contains(it)));
        let first = peer.identity.or_else(|| near.clone().chain(hosts).next());
        first.into_iter().chain(near.filter(|&it| Some(it) != first)).collect()
    }

    /// The cipher that a new connection to a member would have, if gossip tells enough.
    fn next_cipher(&self, peer: &Peer, member: &Member) -> Option<String> {
        let common = Features::from_bits_truncate(member.ciphers?) & self.peers.local.features;
        let encrypts = ![peer.link.settings().encrypt, member.encrypt?].contains(&Encrypt::Off);
        Some(if encrypts { Cipher::fastest(common).name() } else { "none" }.into())
    }

    /// Mistakes in the cluster's set-up that concern a peer, each with its fix.
    fn problems(&self, id: PeerId, member: Option<&Member>, now: Instant) -> Vec<String> {
        let Peer { entry, link, .. } = &self.peers[id];
        let conflict = link.conflict.filter(|&(_, when)| now - when < CONFLICT_SHOWN);
        let mut problems = Vec::from_iter(conflict.map(|(refusal, _)| refusal.to_string()));
        for (who, at) in link.wrong_peers() {
            if member.is_some() {
                problems.push(format!("at {at}, {}", Refusal::WrongPeer(who).describe(true)));
                continue;
            }
            let name = self.peers.directory.peer(who).map(|other| &self.peers[other].entry.name);
            let who = name.map_or(who.to_string(), |name| format!("peer {name} ({who})"));
            problems.push(format!(
                "{who} answers at {at}; correct its endpoint, allowed-ips or identity"
            ));
        }
        match (link.settings().encrypt, member.and_then(|it| it.encrypt)) {
            (Encrypt::Require, Some(Encrypt::Off)) => {
                problems.push(Refusal::NoEncryption.to_string())
            }
            (Encrypt::Off, Some(Encrypt::Require)) => problems.push(
                "it requires encryption, and this node has it off; set encrypt = \"prefer\" here"
                    .into(),
            ),
            _ => {}
        }
        problems.extend(entry.problems.iter().cloned().chain(self.peers.refused_claims(id)));
        problems
    }

    /// The slowest connection counts, since the others may be idle and meet no queue.
    fn round_trip(&self, peer: &Peer) -> Option<Duration> {
        let working = peer.link.current().filter(|it| it.role == Role::Current { stalled: false });
        let times =
            working.map(|it| self.connector.conns[&it.key].counters.latest_round_trip.get());
        times.filter(|time| !time.is_zero()).max()
    }

    fn queue_status(&self, peer: &Peer) -> status::Queue {
        let conns = peer.link.current().map(|it| &self.connector.conns[&it.key].counters);
        let delay = conns.clone().map(|counters| counters.queue_delay.get()).max();
        let total_delay: Duration = peer.counters.iter().map(|it| it.queue_delay.get()).sum();
        status::Queue {
            bytes: conns.map(|counters| counters.queued_bytes.get()).sum(),
            delay_seconds: delay.unwrap_or_default().as_secs_f64(),
            total_delay_seconds: total_delay.as_secs_f64(),
            marks: peer.counters.iter().map(|counters| counters.marks.get()).sum(),
        }
    }

    fn conn_status(&self, state: &Conn, now: Instant) -> Option<status::Connection> {
        let (key, conn) = (state.key, &self.connector.conns[&state.key]);
        let path = conn.path.as_ref()?;
        Some(status::Connection {
            index: conn.number as u64,
            lane: conn.lane as u64,
            transport: key.0.name().into(),
            device: path.device.name.clone(),
            setup: match key.0 {
                Via::Rdma => Some("rdma-cm".into()),
                Via::TcpSetup => Some("tcp".into()),
                Via::Tcp => None,
            },
            port: path.port.number,
            kind: path.port.kind.into(),
            path_mtu: path.mtu,
            local: path.local,
            remote: path.remote,
            bulk: if conn.counters.writing.get() == 0 { "send" } else { "write" }.into(),
            cipher: state.cipher().map(|it| it.name().into()),
            key_changes: conn.counters.key_changes.get(),
            stalled: state.role == Role::Current { stalled: true },
            age_seconds: (now - state.machine.since()).as_secs_f64(),
            credits: conn.counters.credits.get(),
            window: conn.counters.window.get(),
            flight_limit_bytes: conn.counters.flight_limit.get(),
            round_trip_seconds: conn.counters.round_trip.get().as_secs_f64(),
            round_trips: conn.counters.round_trips.get(),
        })
    }
}

fn lane_status(lane: &crate::lane::Handle) -> status::Lane {
    let counters = &lane.counters;
    status::Lane {
        traffic: traffic([&counters.total].into_iter()),
        send_buffers: (lane.tx_region.size() / CAPACITY) as u64,
        send_buffers_free: counters.send_buffers_free.get(),
        sends: counters.sends.get(),
        inline_sends: counters.inline_sends.get(),
        send_completions: counters.send_completions.get(),
        sleeps: counters.sleeps.get(),
    }
}
