//! `rctun status`.

mod page;

use wildmatch::WildMatch;

use self::page::Detail;
pub use self::page::{codel_drops, drops, round_trip, state};
use super::text::{bytes, duration, join, json, plain, print, table};
use super::{Exit, Failure, Outcome, select};
use crate::config::{Mode, parse_interface_name};
use crate::daemon::socket;
use crate::daemon::status::{Peer, Status};

/// Show each interface and its peers
#[derive(clap::Args, Default)]
pub struct Args {
    /// An interface, or a peer's name or tunnel address [default: all interfaces that are running]
    #[arg(value_name = "IFACE|PEER")]
    name: Option<String>,
    /// Show every peer, and also listeners, offloads, buffers, credits and queues
    #[arg(short, long, conflicts_with_all = ["json", "table"])]
    verbose: bool,
    /// Print JSON: an object for IFACE, or without it a list of them
    #[arg(long)]
    json: bool,
    /// Print one line for each peer, with its address, state, version, cipher and key
    #[arg(long, conflicts_with = "json")]
    table: bool,
    /// List the MAC addresses that are learnt behind each peer, in Ethernet mode
    #[arg(long, conflicts_with = "table")]
    learnt: bool,
    /// Show only this peer, by tunnel address or by a name with * and ? as wildcards; may be repeated
    #[arg(long, value_name = "PEER")]
    peer: Vec<String>,
    /// Show only the peers in these states
    #[arg(long, value_delimiter = ',', value_parser = ["up", "connecting", "stalled", "down", "idle", "unreachable", "left"])]
    state: Vec<String>,
}

/// The interface `name`, or else each interface that has a node of that name, with only that peer.
fn find(name: &str) -> (Vec<Status>, Outcome) {
    if socket::interfaces().iter().any(|it| it == name) {
        return select::gather(Some(name));
    }
    let (mut statuses, outcome) = select::gather(None);
    let has_node = |status: &Status| {
        status.is_called(name) || status.peers.iter().any(|peer| peer.is_called(name))
    };
    if statuses.iter().any(has_node) {
        statuses.retain(has_node);
        for status in &mut statuses {
            status.peers.retain(|peer| peer.is_called(name));
        }
        return (statuses, Ok(()));
    }
    let failure = match parse_interface_name(name) {
        Ok(_) if statuses.is_empty() || select::config_name(name).is_some() => {
            socket::Error::NotRunning(socket::path(name)).into()
        }
        Ok(_) => Failure::new(Exit::Unavailable, select::no_such_peer(&statuses, name)),
        Err(_) => Failure::new(Exit::Usage, select::no_such_peer(&statuses, name)),
    };
    (Vec::new(), outcome.and(Err(failure)))
}

pub fn run(args: &Args) -> Outcome {
    let (mut statuses, outcome) = args.name.as_deref().map_or_else(|| select::gather(None), find);
    let patterns = Vec::from_iter(args.peer.iter().map(|it| (it, WildMatch::new(it))));
    let is_named = |peer: &Peer| {
        patterns.iter().any(|(word, pattern)| pattern.matches(&peer.name) || peer.is_called(word))
    };
    for status in &mut statuses {
        if args.learnt && status.mode == Mode::Ethernet {
            let mut listed = socket::status_with_learnt(&status.interface)?.peers;
            listed.retain(|peer| status.peers.iter().any(|it| it.name == peer.name));
            status.peers = listed;
        }
        status.peers.retain(|peer| {
            (patterns.is_empty() || is_named(peer))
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
        print(&format!("{}\n", plain(&select::none_running())))?;
    } else {
        let detail = match args.verbose {
            true => Detail::Verbose,
            false if args.learnt || !patterns.is_empty() || !args.state.is_empty() => {
                Detail::EveryPeer
            }
            false => Detail::Short,
        };
        print(&Vec::from_iter(statuses.iter().map(|it| page::render(it, detail))).join("\n"))?;
    }
    outcome
}

/// The cipher of a peer's connections, or else that of the next one. `none` is plain.
pub fn cipher(peer: &Peer) -> Option<&str> {
    match peer.connections.is_empty() {
        true => peer.next_cipher.as_deref(),
        false => Some(peer.cipher.as_deref().unwrap_or("none")),
    }
}

/// A cell of a table, with a dash for what is unknown.
pub fn cell(text: Option<impl ToString>) -> String {
    text.map(|it| plain(&it.to_string())).filter(|it| !it.is_empty()).unwrap_or("-".into())
}

fn render_table(statuses: &[Status]) -> String {
    let row = |(status, peer): (&Status, &Peer)| {
        let connected =
            peer.connections.first().map(|it| format!("{} {}", it.device, it.remote.ip()));
        [
            status.interface.clone(),
            plain(&peer.name),
            cell(peer.addresses.first()),
            state(peer.state).0.into(),
            cell(peer.version.as_ref()),
            cell(cipher(peer)),
            cell(Some(join(&peer.key_fingerprints).replace(' ', ""))),
            cell(connected.as_ref().or(peer.endpoints.first())),
            duration(peer.state_seconds),
            round_trip(peer),
            bytes(peer.traffic.rx_bytes),
            bytes(peer.traffic.tx_bytes),
            peer.drops.values().sum::<u64>().to_string(),
        ]
    };
    let heading = [
        "interface",
        "peer",
        "address",
        "state",
        "version",
        "cipher",
        "key",
        "path",
        "for",
        "round trip",
        "received",
        "sent",
        "drops",
    ];
    table(heading, select::all_peers(statuses).map(row), 8)
}
