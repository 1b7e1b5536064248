//! `rctun status`.

use std::collections::BTreeMap;
use std::fmt::Write;

use anstyle::Style;
use wildmatch::WildMatch;

use super::text::{
    BAD, BOLD, GOOD, WARN, bytes, count, delay, duration, join, json, plain, print, table,
};
use super::{Exit, Failure, Outcome};
use crate::config::{Encrypt, Mode, parse_interface_name};
use crate::daemon::socket;
use crate::daemon::status::{Device, Peer, PeerState, Reasons, Status};

/// Show each interface and its peers
#[derive(clap::Args, Default)]
pub struct Args {
    /// An interface, or a peer's name [default: all interfaces that are running]
    #[arg(value_name = "IFACE|PEER")]
    name: Option<String>,
    /// Print JSON: an object for IFACE, or without it a list of them
    #[arg(long)]
    json: bool,
    /// Print one line for each peer
    #[arg(long, conflicts_with = "json")]
    table: bool,
    /// List the MAC addresses that are learnt behind each peer, in Ethernet mode
    #[arg(long, conflicts_with = "table")]
    learnt: bool,
    /// Show only the peers with this name, in which * and ? are wildcards; may be repeated
    #[arg(long, value_name = "NAME")]
    peer: Vec<String>,
    /// Show only the peers in these states
    #[arg(long, value_delimiter = ',', value_parser = ["up", "connecting", "stalled", "down", "idle", "unreachable", "left"])]
    state: Vec<String>,
}

/// The interface `name`, or else the peer of that name in each interface that has one.
fn find(name: &str) -> (Vec<Status>, Outcome) {
    let interface = parse_interface_name(name);
    if interface.is_err() || !socket::interfaces().iter().any(|it| it == name) {
        let mut statuses = gather(None).0;
        for status in &mut statuses {
            status.peers.retain(|peer| peer.name == name);
        }
        statuses.retain(|status| !status.peers.is_empty());
        if !statuses.is_empty() {
            return (statuses, Ok(()));
        }
    }
    match interface {
        Ok(name) => gather(Some(&name)),
        Err(why) => (
            Vec::new(),
            Err(Failure::new(Exit::Usage, format!("no peer has that name, and {why}"))),
        ),
    }
}

pub fn run(args: &Args) -> Outcome {
    let (mut statuses, outcome) = args.name.as_deref().map_or_else(|| gather(None), find);
    let patterns = Vec::from_iter(args.peer.iter().map(|it| WildMatch::new(it)));
    for status in &mut statuses {
        if args.learnt && status.mode == Mode::Ethernet {
            let mut listed = socket::status_with_learnt(&status.interface)?.peers;
            listed.retain(|peer| status.peers.iter().any(|it| it.name == peer.name));
            status.peers = listed;
        }
        status.peers.retain(|peer| {
            (patterns.is_empty() || patterns.iter().any(|it| it.matches(&peer.name)))
                && (args.state.is_empty() || args.state.iter().any(|it| it == state(peer.state).0))
        });
    }
    if args.json {
        match (&args.name, statuses.first()) {
            (None, _) => print(&json(&statuses)?)?,
            (Some(_), Some(status)) => print(&json(status)?)?,
            (Some(_), None) => {}
        }
    } else if args.table && !statuses.is_empty() {
        print(&render_table(&statuses))?;
    } else if statuses.is_empty() && outcome.is_ok() {
        print(&format!("{NONE_RUNNING}\n"))?;
    } else {
        print(&statuses.iter().map(render).collect::<Vec<_>>().join("\n"))?;
    }
    outcome
}

pub const NONE_RUNNING: &str =
    "no interface is running; `rctun init` sets one up, and `rctun --help` lists the commands";

/// A daemon's status, with what only a command can add to it.
pub fn fetch(interface: &str) -> Result<Status, socket::Error> {
    let mut status = socket::status(interface)?;
    status.needs_reload = status.config.as_ref().is_some_and(|origin| origin.has_changed());
    Ok(status)
}

/// The status of one interface or of all. If one daemon fails, the others are still queried.
pub fn gather(interface: Option<&str>) -> (Vec<Status>, Outcome) {
    let names = interface.map_or_else(socket::interfaces, |name| vec![name.to_owned()]);
    let (mut statuses, mut outcome) = (Vec::new(), Outcome::Ok(()));
    for name in names {
        match fetch(&name) {
            Ok(status) => statuses.push(status),
            Err(error) if outcome.is_ok() => outcome = Err(error.into()),
            Err(error) => log::error!("{error}"),
        }
    }
    (statuses, outcome)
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

fn render_table(statuses: &[Status]) -> String {
    let row = |(status, peer): (&Status, &Peer)| {
        let connected =
            peer.connections.first().map(|it| format!("{} {}", it.device, it.remote.ip()));
        let path = connected.or_else(|| peer.endpoints.first().cloned()).unwrap_or("-".into());
        [
            status.interface.clone(),
            plain(&peer.name),
            state(peer.state).0.into(),
            plain(&path),
            duration(peer.state_seconds),
            round_trip(peer),
            bytes(peer.traffic.rx_bytes),
            bytes(peer.traffic.tx_bytes),
            peer.drops.values().sum::<u64>().to_string(),
        ]
    };
    let peers =
        statuses.iter().flat_map(|status| status.peers.iter().map(move |peer| (status, peer)));
    let heading =
        ["interface", "peer", "state", "path", "for", "round trip", "received", "sent", "drops"];
    table(heading, peers.map(row), 4)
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

fn render(status: &Status) -> String {
    let mut page = Page::default();
    page.heading(BOLD, "interface", &status.interface);
    if status.mode == Mode::Ethernet {
        page.field("mode", "ethernet");
        page.field("identity", join(status.identity));
        page.field("bridge", join(&status.bridge));
    }
    page.field("addresses", join(&status.addresses));
    page.field("floating", join(&status.floating));
    page.field("groups", join(status.groups.iter().flatten()));
    if status.next_hop_routes > 0 {
        page.field("routes via peers", status.next_hop_routes.to_string());
    }
    page.field("mtu", mtu(status.mtu, &status.offloads));
    let uptime = duration(status.uptime_seconds);
    page.field("daemon", format!("version {}, pid {}, up {uptime}", status.version, status.pid));
    for listener in &status.listeners {
        let via = via(&listener.transport, &listener.device);
        page.field("listening", format!("{} ({via})", listener.address));
    }
    match status.authenticated {
        true => page.field("key", "peers must prove it"),
        false => page.styled("key", WARN, "none, so peers are unauthenticated"),
    }
    if status.encrypt != Encrypt::Off {
        page.field("encrypt", status.encrypt.name());
    }
    if let Some(cluster) = &status.cluster {
        let others = count(cluster.members, "other member");
        let text = format!("{} at {}, with {others}", cluster.name, join(&cluster.endpoints));
        page.styled("cluster", if cluster.searching { WARN } else { Style::new() }, &text);
        page.field("  key fingerprints", join(&cluster.key_fingerprints));
        page.field("  refused gossip", reasons(&cluster.refused));
    }
    let buffers = bytes(status.pool_bytes);
    page.field("lanes", format!("{}, with {buffers} of buffers", status.lanes.len()));
    for each in &status.devices {
        device(&mut page, each);
    }
    page.field("drops", drops(status));
    for (reason, it) in &status.last_drops {
        let text =
            format!("{} to {} ({} ago)", it.source, it.destination, duration(it.age_seconds));
        page.field(&format!("  last {}", plain(&reason.replace('_', " "))), text);
    }
    page.field("refused", reasons(&status.refusals));
    page.field("last refusal", status.last_refusal.as_deref().unwrap_or_default());
    if status.log_drops > 0 {
        page.styled("log", WARN, &format!("{} dropped", count(status.log_drops, "line")));
    }
    if status.needs_reload {
        page.styled(
            "config",
            WARN,
            &format!("edited since it was loaded; run `rctun reload {}`", status.interface),
        );
    }
    page.styled("waiting for a restart", WARN, &join(&status.needs_restart));
    for warning in &status.warnings {
        page.styled("warning", WARN, warning);
    }
    for each in &status.peers {
        page.0.push('\n');
        peer(&mut page, each, status.mode);
    }
    page.0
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
    let (all, free) = (device.receive_buffers, device.receive_buffers_free);
    page.field("  receives", format!("{shape}; {free} of {all} free"));
    let (used, recycled) = (device.fragments_used, device.fragments_recycled);
    let tiny = count(device.tiny_messages, "tiny message");
    page.field("  fragments", format!("{used} used, {recycled} recycled; {tiny}"));
}

fn peer(page: &mut Page, peer: &Peer, mode: Mode) {
    let (word, style) = state(peer.state);
    page.heading(style, if peer.member { "member" } else { "peer" }, &peer.name);
    page.styled("state", style, &format!("{word} for {}", duration(peer.state_seconds)));
    for problem in &peer.problems {
        page.styled("problem", BAD, problem);
    }
    if peer.fallback {
        page.styled("fallback", WARN, "on TCP until RDMA works again");
    }
    match &peer.endpoints[..] {
        [] => page.field("endpoint", "none, so it has to call"),
        endpoints => page.field("endpoint", join(endpoints)),
    }
    page.styled("waiting for the address of", WARN, &join(&peer.unresolved));
    if mode == Mode::Ip {
        page.field("allowed ips", join(&peer.allowed_ips));
    } else {
        page.field("identity", join(peer.identity));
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
    page.field("groups", join(peer.groups.iter().flatten()));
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
    match &peer.cipher {
        Some(cipher) => page.field("encrypted", cipher),
        None if peer.connections.is_empty() => {}
        None if peer.encrypt == Encrypt::Off => page.field("encrypted", "no"),
        None => page.styled("encrypted", WARN, "no, since the peer does not offer it"),
    }
    page.field("its encrypt", peer.its_encrypt.map(Encrypt::name).unwrap_or_default());
    page.field("key fingerprints", join(&peer.key_fingerprints));
    page.field("version", peer.version.as_deref().unwrap_or_default());
    page.field("mtu", peer.mtu.map(|size| mtu(size, &peer.offloads)).unwrap_or_default());
    let amount = |size, packets| format!("{} ({})", bytes(size), count(packets, "packet"));
    let traffic = &peer.traffic;
    let (received, sent) = (
        amount(traffic.rx_bytes, traffic.rx_packets),
        amount(traffic.tx_bytes, traffic.tx_packets),
    );
    page.field("transfer", format!("{received} received, {sent} sent"));
    if !peer.connections.is_empty() {
        let credits = join(peer.connections.iter().map(|each| each.credits));
        let windows = join(peer.connections.iter().map(|each| each.window));
        page.field("credits", format!("{credits} to send; {windows} to receive"));
        let (queue, drops) = (&peer.queue, count(codel_drops(peer), "CoDel drop"));
        let (wait, marks) = (delay(queue.delay_seconds), count(queue.marks, "ECN mark"));
        page.field("queue", format!("{}, delay {wait}; {marks}, {drops}", bytes(queue.bytes)));
    }
    page.field("drops", reasons(&peer.drops));
    if let Some(error) = &peer.last_error {
        let age = peer.last_error_seconds.map(|age| format!(" ({} ago)", duration(age)));
        page.field("last error", format!("{error}{}", age.unwrap_or_default()));
    }
}
