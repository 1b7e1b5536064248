//! The metrics as text. Names and labels are a stable interface: add, but never rename or remove.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{Display, Write};

use crate::config::Mode;
use crate::daemon::status::{Device, Lane, Peer, PeerState, Status, Traffic};

/// Each family's help and samples, by name. The format requires a family's samples to be adjacent.
type Page = BTreeMap<String, (&'static str, String)>;

/// `silent` are the interfaces whose daemons do not answer.
pub fn render(statuses: &[Status], silent: &BTreeSet<String>) -> String {
    let mut page = Page::default();
    for status in statuses {
        interface(&mut page, status);
    }
    for name in silent {
        Scope { page: &mut page, labels: label("interface", name) }.up(false);
    }
    let mut out = String::new();
    for (name, (help, samples)) in page {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        let _ = write!(out, "# HELP {name} {help}\n# TYPE {name} {kind}\n{samples}");
    }
    out
}

fn label(name: &str, value: &str) -> String {
    let escaped = value.replace('\\', r"\\").replace('"', r#"\""#).replace('\n', r"\n");
    format!("{name}=\"{escaped}\"")
}

/// Adds samples that share some labels.
struct Scope<'a> {
    page: &'a mut Page,
    labels: String,
}

impl Scope<'_> {
    fn with(&mut self, name: &str, value: &str) -> Scope<'_> {
        Scope { page: self.page, labels: format!("{},{}", self.labels, label(name, value)) }
    }

    fn add(&mut self, name: &str, value: impl Display, help: &'static str) {
        let name = format!("rctun_{name}");
        let sample = format!("{name}{{{}}} {value}\n", self.labels);
        self.page.entry(name).or_insert((help, String::new())).1 += &sample;
    }

    fn up(&mut self, answers: bool) {
        self.add("up", u8::from(answers), "Whether the daemon answers.");
    }

    fn traffic(&mut self, of: &str, t: &Traffic) {
        for (direction, packets, bytes, messages, writes) in [
            ("rx", t.rx_packets, t.rx_bytes, t.rx_messages, t.rx_writes),
            ("tx", t.tx_packets, t.tx_bytes, t.tx_messages, t.tx_writes),
        ] {
            let mut s = self.with("direction", direction);
            let mut add = |what, value, help| s.add(&format!("{of}_{what}_total"), value, help);
            add("packets", packets, "Packets or frames. An offloaded frame counts as one.");
            add("bytes", bytes, "Bytes of packets or frames.");
            add("messages", messages, "Messages that carried packets.");
            add("writes", writes, "Messages that went by RDMA WRITE.");
        }
    }
}

fn interface(page: &mut Page, status: &Status) {
    let mut s = Scope { page, labels: label("interface", &status.interface) };
    s.up(true);
    s.with("version", &status.version).add("build_info", 1, "The daemon's version.");
    s.add("uptime_seconds", status.uptime_seconds, "Time since the daemon started.");
    s.add("mtu_bytes", status.mtu, "The interface's MTU.");
    s.add("authenticated", u8::from(status.authenticated), "Whether peers must prove a key.");
    s.add("warnings", status.warnings.len(), "Warnings that status shows now.");
    s.add("needs_reload", u8::from(status.needs_reload), "Whether the files have unapplied edits.");
    s.add("needs_restart", status.needs_restart.len(), "Settings that wait for a restart.");
    s.add("pool_bytes", status.pool_bytes, "The memory that all buffer pools and rings hold.");
    s.add("queue_pairs", status.queue_pairs, "Queue pairs in existence.");
    s.add("next_hop_routes", status.next_hop_routes, "Prefixes routed through a gateway.");
    s.add("route_dumps_total", status.route_dumps, "Times that all routes were read anew.");
    s.add("floating_addresses", status.floating.len(), "Floating addresses that this node claims.");
    s.add("kernel_drops_total", status.kernel_drops, "Packets that a full TUN queue dropped.");
    s.add("log_drops_total", status.log_drops, "Log lines dropped because the reader was slow.");
    for (reason, count) in &status.drops {
        s.with("reason", reason).add("drops_total", count, "Packets that rctun dropped.");
    }
    for (reason, count) in &status.refusals {
        s.with("reason", reason).add("refusals_total", count, "Handshakes refused.");
    }
    if let Some(cluster) = &status.cluster {
        s.add("cluster_members", cluster.members, "The other members that are alive.");
        s.add("cluster_searching", u8::from(cluster.searching), "Whether it has yet to join.");
        s.add("gossip_unsent_total", cluster.unsent, "Datagrams that could not be sent.");
        for (direction, datagrams, bytes) in [
            ("rx", cluster.rx_datagrams, cluster.rx_bytes),
            ("tx", cluster.tx_datagrams, cluster.tx_bytes),
        ] {
            let mut s = s.with("direction", direction);
            s.add("gossip_datagrams_total", datagrams, "Datagrams of gossip.");
            s.add("gossip_bytes_total", bytes, "Bytes of gossip, as UDP payloads.");
        }
        for (reason, count) in &cluster.refused {
            s.with("reason", reason).add("gossip_refused_total", count, "Datagrams refused.");
        }
    }
    for each in &status.devices {
        device(s.with("device", &each.name), each);
    }
    for (index, each) in status.lanes.iter().enumerate() {
        lane(s.with("lane", &index.to_string()), each);
    }
    for each in &status.peers {
        peer(s.with("peer", &each.name), each, status.mode);
    }
}

fn device(mut s: Scope<'_>, d: &Device) {
    s.add("device_receive_buffers", d.receive_buffers, "Receives that there is memory for.");
    s.add("device_receive_buffers_free", d.receive_buffers_free, "Receives in the pools.");
    s.add("device_fragments_used_total", d.fragments_used, "Fragments that messages filled.");
    s.add("device_fragments_recycled_total", d.fragments_recycled, "Fragments passed on unused.");
    s.add("device_tiny_messages_total", d.tiny_messages, "Receives posted again whole.");
}

fn lane(mut s: Scope<'_>, lane: &Lane) {
    s.traffic("lane", &lane.traffic);
    s.add("lane_send_buffers", lane.send_buffers, "Transmit buffers.");
    s.add("lane_send_buffers_free", lane.send_buffers_free, "Transmit buffers in the pool.");
    s.add("lane_sends_total", lane.sends, "Sends posted, of any kind.");
    s.add("lane_inline_sends_total", lane.inline_sends, "Sends posted inline.");
    s.add("lane_send_completions_total", lane.send_completions, "Completions of sends.");
    s.add("lane_sleeps_total", lane.sleeps, "Times that the lane went to sleep.");
}

fn peer(mut s: Scope<'_>, peer: &Peer, mode: Mode) {
    s.add("peer_up", u8::from(peer.state.counts_as_up()), "Whether the peer is up or idle.");
    // Every node reports on every member, and most are idle. Such a member gets two series: the
    // second is its problems if it has any, since those are alerted on.
    let is_idle = peer.state == PeerState::Idle;
    if !is_idle || !peer.problems.is_empty() {
        s.add("peer_problems", peer.problems.len(), "Mistakes in the set-up that status shows.");
    }
    if peer.member && (!is_idle || peer.problems.is_empty()) {
        s.add(
            "peer_idle",
            u8::from(is_idle),
            "Whether it is alive, and not connected until needed.",
        );
    }
    if !is_idle {
        peer_details(s, peer, mode);
    }
}

fn peer_details(mut s: Scope<'_>, peer: &Peer, mode: Mode) {
    let stalled = peer.connections.iter().filter(|each| each.stalled).count();
    let credits: u64 = peer.connections.iter().map(|each| each.credits).sum();
    let window: u64 = peer.connections.iter().map(|each| each.window).sum();
    if peer.member {
        let is = |state| u8::from(peer.state == state);
        let help = "Whether it is alive, but cannot be connected.";
        s.add("peer_unreachable", is(PeerState::Unreachable), help);
        s.add("peer_left", is(PeerState::Left), "Whether it has stopped cleanly.");
    }
    if mode == Mode::Ethernet {
        s.add("peer_learnt_addresses", peer.learnt_count, "MAC addresses learnt behind it.");
    }
    s.add("peer_state_seconds", peer.state_seconds, "Time since the peer's state changed.");
    s.add("peer_fallback", u8::from(peer.fallback), "Whether TCP stands in for RDMA.");
    s.add("peer_connections", peer.connections.len(), "Established connections.");
    s.add("peer_connections_stalled", stalled, "Connections that have gone silent.");
    if !peer.connections.is_empty() {
        s.add(
            "peer_encrypted",
            u8::from(peer.encrypted),
            "Whether all its connections are encrypted.",
        );
    }
    if let Some(cipher) = &peer.cipher {
        s.with("cipher", cipher).add("peer_cipher_info", 1, "The cipher of its connections.");
    }
    s.add("peer_connects_total", peer.connects, "Connections ever established.");
    s.add("peer_credits", credits, "Messages that may be sent to the peer now.");
    s.add("peer_window", window, "Receives posted for the peer.");
    let limit: u64 = peer.connections.iter().map(|each| each.flight_limit_bytes).sum();
    s.add("peer_flight_limit_bytes", limit, "Bytes that may be on their way to the peer.");
    if let Some(seconds) = peer.round_trip_seconds {
        s.add(
            "peer_round_trip_seconds",
            seconds,
            "The latest round trip of its slowest connection.",
        );
    }
    s.add("peer_floating_addresses", peer.floating.len(), "Floating addresses that go to it.");
    if let Some(groups) = &peer.groups {
        s.add("peer_groups", groups.len(), "Multicast groups that it has joined.");
    }
    let queue = &peer.queue;
    s.add("peer_queue_bytes", queue.bytes, "Bytes in the flow queues.");
    s.add(
        "peer_queue_delay_seconds",
        queue.delay_seconds,
        "The mean wait in the flow queues, over about a second.",
    );
    s.add(
        "peer_queue_wait_seconds_total",
        queue.total_delay_seconds,
        "The sum of all waits in the flow queues.",
    );
    s.add("peer_ecn_marks_total", queue.marks, "Packets marked as having met congestion.");
    s.traffic("peer", &peer.traffic);
    for (reason, count) in &peer.drops {
        s.with("reason", reason).add("peer_drops_total", count, "The peer's share of drops.");
    }
}
