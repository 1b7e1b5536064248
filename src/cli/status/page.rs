//! The status as a page of text.

use std::collections::BTreeMap;
use std::fmt::Write;

use anstyle::Style;

use crate::cli::text::{BAD, BOLD, GOOD, WARN, bytes, count, delay, duration, join, plain};
use crate::config::{Encrypt, Mode};
use crate::daemon::status::{Cluster, Device, Peer, PeerState, Reasons, Status};

/// The most peers on a short page.
const MAX_PEERS_SHOWN: usize = 8;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Detail {
    /// Among many peers, only the first few that need attention.
    Short,
    EveryPeer,
    Verbose,
}

pub fn state(state: PeerState) -> (&'static str, Style) {
    match state {
        PeerState::Up => ("up", GOOD),
        PeerState::Idle => ("idle", GOOD),
        PeerState::Connecting => ("connecting", WARN),
        PeerState::Stalled => ("stalled", WARN),
        PeerState::Down => ("down", BAD),
        PeerState::Unreachable => ("unreachable", BAD),
        PeerState::Left => ("left", Style::new()),
    }
}

pub fn round_trip(peer: &Peer) -> String {
    peer.round_trip_seconds.map_or("-".into(), delay)
}

#[derive(Default)]
struct Page(String);

impl Page {
    fn heading(&mut self, style: Style, label: &str, name: &str) {
        let _ = writeln!(self.0, "{style}{label}: {}{style:#}", plain(name));
    }

    /// An empty value gets no line.
    fn styled(&mut self, label: &str, style: Style, value: &str) {
        if !value.is_empty() {
            let _ = writeln!(self.0, "  {BOLD}{label}{BOLD:#}: {style}{}{style:#}", plain(value));
        }
    }

    fn field(&mut self, label: &str, value: impl AsRef<str>) {
        self.styled(label, Style::new(), value.as_ref());
    }
}

pub fn render(status: &Status, detail: Detail) -> String {
    let mut page = Page::default();
    interface(&mut page, status);
    if detail == Detail::Verbose {
        interface_details(&mut page, status);
    }
    interface_troubles(&mut page, status);

    let mut shown = Vec::from_iter(&status.peers);
    if detail == Detail::Short && shown.len() > MAX_PEERS_SHOWN {
        page.field("peers", peer_counts(&status.peers));
        shown.retain(|it| !it.state.counts_as_up() || it.fallback || !it.problems.is_empty());
        shown.sort_by_key(|it| it.state == PeerState::Left);
        shown.truncate(MAX_PEERS_SHOWN);
    }
    for each in &shown {
        page.0.push('\n');
        peer(&mut page, each, status);
        if detail == Detail::Verbose {
            peer_details(&mut page, each);
        }
    }
    if let hidden @ 1.. = status.peers.len() - shown.len() {
        let hidden = count(hidden, "peer");
        let _ = writeln!(page.0, "\n{hidden} not shown; `rctun status --table` lists all");
    }
    page.0
}

/// Such as "3 up, 996 idle, 1 down".
fn peer_counts(peers: &[Peer]) -> String {
    let mut counts = BTreeMap::<_, usize>::new();
    for peer in peers {
        *counts.entry((!peer.state.counts_as_up(), state(peer.state).0)).or_default() += 1;
    }
    join(counts.into_iter().map(|((_, word), count)| format!("{count} {word}")))
}

fn interface(page: &mut Page, status: &Status) {
    page.heading(BOLD, "interface", &status.interface);
    if status.mode == Mode::Ethernet {
        page.field("mode", "ethernet");
        page.field("identity", join(status.identity));
        page.field("bridge", join(&status.bridge));
    }
    page.field("addresses", join(&status.addresses));
    page.field("floating", join(&status.floating));
    let uptime = duration(status.uptime_seconds);
    page.field("daemon", format!("version {}, pid {}, up {uptime}", status.version, status.pid));
    match status.authenticated {
        true => page.field("key fingerprint", join(&status.key_fingerprints)),
        false => page.styled("key", WARN, "none, so peers are unauthenticated"),
    }
    page.field("encrypt", status.encrypt.name());
    if let Some(it) = &status.cluster {
        page.styled("cluster", if it.searching { WARN } else { Style::new() }, &cluster(it));
    }
}

fn cluster(cluster: &Cluster) -> String {
    let place = match &cluster.endpoints[..] {
        [] => ", and has no address to give out yet".into(),
        endpoints => format!(" at {}", join(endpoints)),
    };
    let others = match cluster.members {
        0 => "no other member is alive".into(),
        1 => "1 other member is alive".into(),
        members => format!("{members} other members are alive"),
    };
    format!("this node is {}{place}; {others}", cluster.name)
}

fn interface_details(page: &mut Page, status: &Status) {
    page.field("mtu", mtu(status.mtu, &status.offloads));
    page.field("groups", join(status.groups.iter().flatten()));
    if status.next_hop_routes > 0 {
        page.field("routes via peers", status.next_hop_routes.to_string());
    }
    for listener in &status.listeners {
        let via = via(&listener.transport, &listener.device);
        page.field("listening", format!("{} ({via})", listener.address));
    }
    let buffers = bytes(status.pool_bytes);
    page.field("lanes", format!("{}, with {buffers} of buffers", status.lanes.len()));
    for each in &status.devices {
        device(page, each);
    }
}

fn interface_troubles(page: &mut Page, status: &Status) {
    page.field("dropped packets", drops(status));
    for (reason, it) in &status.last_drops {
        let age = duration(it.age_seconds);
        let text = format!("from {} to {}, {age} ago", it.source, it.destination);
        page.field(
            &format!("  last one dropped as \"{}\"", plain(&reason.replace('_', " "))),
            text,
        );
    }
    page.field("refused connections", reasons(&status.refusals));
    page.field("  last one", status.last_refusal.as_deref().unwrap_or_default());
    if let Some(cluster) = &status.cluster {
        page.field("refused gossip", reasons(&cluster.refused));
        for it in &cluster.wrong_keys {
            let text = format!("from {}, {} ago", it.from.ip(), duration(it.age_seconds));
            page.field("  wrong key", text);
        }
    }
    if status.log_drops > 0 {
        page.styled("log", WARN, &format!("{} dropped", count(status.log_drops, "line")));
    }
    if status.needs_reload {
        let text = format!("edited since it was loaded; run `rctun reload {}`", status.interface);
        page.styled("config", WARN, &text);
    }
    page.styled("waiting for a restart", WARN, &join(&status.needs_restart));
    for warning in &status.warnings {
        page.styled("warning", WARN, warning);
    }
}

/// Omits the device for TCP, whose only device has the transport's name.
fn via(transport: &str, device: &str) -> String {
    if transport == device { transport.to_owned() } else { format!("{transport} on {device}") }
}

fn mtu(mtu: u16, offloads: &[String]) -> String {
    match offloads {
        [] => format!("{mtu}, no offloads"),
        _ => format!("{mtu}, offloads: {}", offloads.join(" ")),
    }
}

pub fn drops(status: &Status) -> String {
    let mut counts = status.drops.clone();
    counts.insert("by the kernel".to_owned(), status.kernel_drops);
    Some(reasons(&counts)).filter(|text| !text.is_empty()).unwrap_or("none".to_owned())
}

pub fn codel_drops(peer: &Peer) -> u64 {
    peer.drops.get("codel").copied().unwrap_or(0)
}

fn reasons(counts: &Reasons) -> String {
    let counted = counts.iter().filter(|(_, count)| **count > 0);
    join(counted.map(|(reason, count)| format!("{count} {}", reason.replace('_', " "))))
}

fn device(page: &mut Page, device: &Device) {
    let numa = device.numa_node.map(|node| format!(", NUMA node {node}")).unwrap_or_default();
    page.field("device", format!("{} ({}{numa})", device.name, device.kind));
    let layout = &device.layout;
    let shape = match layout.fragments {
        0 => format!("{} bytes, flat", layout.head_bytes),
        n => format!("{}-byte head + {n} x {} bytes", layout.head_bytes, layout.fragment_bytes),
    };
    let buffers = device.receive_buffers;
    page.field("  receive buffers", format!("{buffers}, and more when needed; each {shape}"));
    let (used, recycled) = (device.fragments_used, device.fragments_recycled);
    let tiny = count(device.tiny_messages, "tiny message");
    page.field("  fragments", format!("{used} used, {recycled} recycled; {tiny}"));
}

fn peer(page: &mut Page, peer: &Peer, status: &Status) {
    let (word, style) = state(peer.state);
    page.heading(style, if peer.member { "member" } else { "peer" }, &peer.name);
    page.styled("state", style, &format!("{word} for {}", duration(peer.state_seconds)));
    for problem in &peer.problems {
        page.styled("problem", BAD, problem);
    }
    if peer.fallback {
        page.styled("fallback", WARN, "on TCP until RDMA works again");
    }
    if let Some(trouble) = peer.trouble() {
        page.styled("reason", style, &trouble);
    }
    match &peer.endpoints[..] {
        [] => page.field("endpoint", "none, so the peer has to connect"),
        endpoints => page.field("endpoint", join(endpoints)),
    }
    page.styled("waiting for the address of", WARN, &join(&peer.unresolved));
    if status.mode == Mode::Ip {
        page.field(if peer.member { "addresses" } else { "allowed ips" }, join(&peer.allowed_ips));
    } else {
        page.field("identity", join(peer.addresses.first()));
        page.field("learnt addresses", peer.learnt_count.to_string());
    }
    for it in &peer.learnt {
        let ids = Vec::from_iter(it.vlans.iter().map(u16::to_string)).join(".");
        let vlan = if ids.is_empty() { "untagged".into() } else { format!("VLAN {ids}") };
        page.field(
            &format!("  {}", plain(&it.mac)),
            format!("{vlan}, {} ago", duration(it.age_seconds)),
        );
    }
    page.field("floating", join(&peer.floating));
    paths(page, peer);
    match &peer.cipher {
        Some(cipher) => page.field("encrypted", cipher),
        None if peer.connections.is_empty() => {}
        None if peer.encrypt == Encrypt::Off => page.field("encrypted", "no"),
        None => page.styled("encrypted", WARN, "no, since the peer has it off"),
    }
    if peer.key_fingerprints != status.key_fingerprints {
        page.styled("key fingerprint", WARN, &join(&peer.key_fingerprints));
    }
    page.field("version", peer.version.as_deref().unwrap_or_default());
    page.field("round trip", peer.round_trip_seconds.map(delay).unwrap_or_default());
    let amount = |size, packets| format!("{} ({})", bytes(size), count(packets, "packet"));
    let traffic = &peer.traffic;
    if traffic.rx_packets + traffic.tx_packets > 0 {
        let received = amount(traffic.rx_bytes, traffic.rx_packets);
        let sent = amount(traffic.tx_bytes, traffic.tx_packets);
        page.field("transfer", format!("{received} received, {sent} sent"));
    }
    page.field("dropped packets", reasons(&peer.drops));
}

fn paths(page: &mut Page, peer: &Peer) {
    let mut paths = BTreeMap::<_, Vec<_>>::new();
    for each in &peer.connections {
        let path = (&each.transport, &each.device, each.port, each.local.ip(), each.remote.ip());
        paths.entry(path).or_default().push(each);
    }
    for ((transport, device, port, local, remote), connections) in paths {
        let mut text = format!("{}, {local} to {remote}, ", via(transport, device));
        text += &count(connections.len(), "connection");
        if let Some(mtu) = connections.iter().filter_map(|each| each.path_mtu).min() {
            text += &format!(", {} port {port}, path MTU {mtu}", connections[0].kind);
        }
        if connections.iter().any(|each| each.setup.as_deref() == Some("tcp")) {
            text += ", set up over TCP";
        }
        if connections.iter().any(|each| each.bulk == "write") {
            text += ", bulk by write";
        }
        match connections.iter().filter(|each| each.stalled).count() {
            0 => page.field("path", text),
            stalled => page.styled("path", WARN, &format!("{text}, {stalled} stalled")),
        }
    }
}

fn peer_details(page: &mut Page, peer: &Peer) {
    page.field("encrypt there", peer.its_encrypt.map(Encrypt::name).unwrap_or_default());
    page.field("groups", join(peer.groups.iter().flatten()));
    page.field("mtu", peer.mtu.map(|size| mtu(size, &peer.offloads)).unwrap_or_default());
    if !peer.connections.is_empty() {
        let credits: u64 = peer.connections.iter().map(|each| each.credits).sum();
        let window: u64 = peer.connections.iter().map(|each| each.window).sum();
        let text = format!("{credits} to send, {window} to receive; both grow with the traffic");
        page.field("credits", text);
        let (queue, drops) = (&peer.queue, count(codel_drops(peer), "CoDel drop"));
        let (wait, marks) = (delay(queue.delay_seconds), count(queue.marks, "ECN mark"));
        page.field("queue", format!("{}, delay {wait}; {marks}, {drops}", bytes(queue.bytes)));
    }
    if let Some(error) = &peer.last_error {
        let age = peer.last_error_seconds.map(|age| format!(" ({} ago)", duration(age)));
        page.field("last error", format!("{error}{}", age.unwrap_or_default()));
    }
}
