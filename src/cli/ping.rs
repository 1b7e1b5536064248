//! `rctun ping`.

use std::collections::{BTreeSet, VecDeque};
use std::net::IpAddr;
use std::thread;
use std::time::{Duration, Instant};

use serde::Serialize;

use super::status::{cell, cipher};
use super::text::{BAD, count, delay, join, json, plain, print, table};
use super::wait::seconds;
use super::{Exit, Failure, Outcome, select};
use crate::config::parse_interface_name;
use crate::daemon::socket::{self, MAX_PINGED};
use crate::daemon::status::{Connection, Peer, PeerState, Status};

/// The time between two requests to the daemon.
const INTERVAL: Duration = Duration::from_millis(40);
/// The peers that each request may add: 100 a second. The daemon soon closes the connections that were
/// made for a ping, so only a few hundred exist at a time.
const NEW_PER_REQUEST: usize = 4;

/// Connect to peers over the real fabric, and show the path and the round trip of each
///
/// Every connection to a peer has to answer. Idle members are connected for the test, 100 a second at
/// most. For a peer that fails it gives the reason, and then exits with 69.
#[derive(clap::Args)]
pub struct Args {
    /// A peer's name or tunnel address [default: as with --all]
    #[arg(value_name = "PEER")]
    peers: Vec<String>,
    /// Test every peer, except members that have left
    #[arg(long, conflicts_with = "peers")]
    all: bool,
    /// Look only among the peers of this interface
    #[arg(long, value_name = "IFACE", value_parser = parse_interface_name)]
    interface: Option<String>,
    /// How long each peer may take
    #[arg(long, value_name = "SECONDS", default_value = "10", value_parser = seconds)]
    timeout: Duration,
    /// Print a JSON list, with an object for each peer
    #[arg(long)]
    json: bool,
}

/// What `--json` prints for a peer. Field names are a promise: add, but never rename or remove.
#[derive(Serialize)]
struct Report {
    interface: String,
    name: String,
    address: Option<IpAddr>,
    ok: bool,
    /// Why the peer failed, and what to do.
    error: Option<String>,
    version: Option<String>,
    endpoints: Vec<String>,
    /// The rest is null or empty for a peer that failed. The cipher of a plain connection is `none`.
    cipher: Option<String>,
    round_trip_seconds: Option<f64>,
    paths: BTreeSet<Path>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize)]
struct Path {
    transport: String,
    device: String,
    local: IpAddr,
    remote: IpAddr,
}

impl Path {
    fn of(connection: &Connection) -> Self {
        let Connection { transport, device, local, remote, .. } = connection.clone();
        Self { transport, device, local: local.ip(), remote: remote.ip() }
    }
}

/// A peer that is being tested.
struct Test {
    /// The peer as it was before its first probe.
    before: Peer,
    started: Instant,
    has_probed: bool,
}

pub fn run(args: &Args) -> Outcome {
    let statuses = select::gather_all(args.interface.as_deref())?;
    if let Some(word) = args.peers.iter().find(|it| select::peers(&statuses, it).is_empty()) {
        return Err(Failure::new(Exit::Usage, select::no_such_peer(&statuses, word)));
    }
    let is_wanted = |peer: &&Peer| match args.peers.is_empty() {
        true => peer.state != PeerState::Left,
        false => args.peers.iter().any(|word| peer.is_called(word)),
    };
    let mut reports = Vec::new();
    for status in &statuses {
        let peers = status.peers.iter().filter(is_wanted).collect();
        reports.extend(test_all(&status.interface, peers, args.timeout)?);
    }
    reports.sort_by(|a, b| (&a.interface, &a.name).cmp(&(&b.interface, &b.name)));
    print(&if args.json { json(&reports)? } else { render(&reports) })?;
    let clusters = statuses.iter().filter_map(|status| status.cluster.as_ref());
    let refused: u64 = clusters.map(|cluster| cluster.refused_members).sum();
    let message = match reports.iter().filter(|it| !it.ok).count() {
        0 if reports.is_empty() => no_peer(&statuses),
        0 if refused > 0 && args.peers.is_empty() => {
            format!(
                "this node refuses {} as a peer; `rctun status` says why",
                count(refused, "member")
            )
        }
        0 => return Ok(()),
        1 if reports.len() == 1 => format!("{} failed", reports[0].name),
        failed => format!("{failed} of {} failed", count(reports.len(), "peer")),
    };
    Err(Failure::new(Exit::Unavailable, message))
}

fn no_peer(statuses: &[Status]) -> String {
    let warning = statuses.iter().find_map(|status| status.warnings.first());
    format!("there is no peer to test{}", warning.map(|it| format!(": {it}")).unwrap_or_default())
}

fn test_all(
    interface: &str,
    mut waiting: VecDeque<&Peer>,
    timeout: Duration,
) -> Result<Vec<Report>, Failure> {
    let (mut tests, mut reports) = (Vec::<Test>::new(), Vec::new());
    while !(waiting.is_empty() && tests.is_empty()) {
        let new = waiting.len().min(NEW_PER_REQUEST).min(MAX_PINGED - tests.len());
        let start =
            |peer: &Peer| Test { before: peer.clone(), started: Instant::now(), has_probed: false };
        tests.extend(waiting.drain(..new).map(start));
        let keys = tests.iter().filter_map(|test| test.before.allowed_ips.first().copied());
        let peers = socket::ping(interface, keys.collect())?;
        tests.retain_mut(|test| {
            let key = test.before.allowed_ips.first();
            let peer = peers.iter().find(|peer| peer.allowed_ips.first() == key);
            let outcome = match peer {
                Some(peer) => test.outcome(peer, timeout),
                None => Some(Err("it is no longer a peer".into())),
            };
            let Some(outcome) = outcome else { return true };
            reports.push(test.report(interface, peer.unwrap_or(&test.before), outcome.err()));
            false
        });
        thread::sleep(INTERVAL);
    }
    Ok(reports)
}

impl Test {
    /// Judges the peer as it is now. None while the test goes on.
    fn outcome(&mut self, peer: &Peer, timeout: Duration) -> Option<Result<(), String>> {
        if !std::mem::replace(&mut self.has_probed, true) {
            self.before.connections.clone_from(&peer.connections);
            return None;
        }
        let has_answered = |now: &Connection| {
            let before = self.before.connections.iter().find(|it| it.index == now.index);
            now.round_trips > 0 && before.is_none_or(|it| it.round_trips != now.round_trips)
        };
        if peer.state == PeerState::Up && peer.connections.iter().all(has_answered) {
            return Some(Ok(()));
        }
        // A listed peer or an unreachable member is called again within seconds, which may work.
        let elapsed = self.started.elapsed();
        let has_new_error = peer.last_error_seconds.is_some_and(|age| age < elapsed.as_secs_f64());
        let is_called =
            peer.state == PeerState::Unreachable || !peer.member && !peer.endpoints.is_empty();
        let has_failed = peer.state.is_absent() && (has_new_error || !is_called);
        let silence = || format!("no answer within {} s", timeout.as_secs_f64());
        (has_failed || elapsed >= timeout).then(|| Err(peer.trouble().unwrap_or_else(silence)))
    }

    fn report(&self, interface: &str, peer: &Peer, error: Option<String>) -> Report {
        let answered = Some(peer).filter(|_| error.is_none());
        Report {
            interface: interface.into(),
            // Only the whole status tells equal names apart.
            name: self.before.name.clone(),
            address: peer.addresses.first().copied(),
            ok: error.is_none(),
            error,
            version: peer.version.clone(),
            endpoints: peer.endpoints.clone(),
            cipher: answered.and_then(cipher).map(String::from),
            round_trip_seconds: answered.and_then(|it| it.round_trip_seconds),
            paths: answered.iter().flat_map(|it| &it.connections).map(Path::of).collect(),
        }
    }
}

/// A table of the peers that answered, and then a line for each that did not.
fn render(reports: &[Report]) -> String {
    let path = |it: &Path| match it.transport == it.device {
        true => format!("{} to {}", it.transport, it.remote),
        false => format!("{} on {} to {}", it.transport, it.device, it.remote),
    };
    let row = |it: &Report| {
        // A rail that has failed costs no connection, since another takes its place.
        let used = BTreeSet::from_iter(it.paths.iter().map(|path| path.remote)).len();
        let unused = (used < it.endpoints.len())
            .then(|| format!("only {used} of {} endpoints", it.endpoints.len()));
        [
            plain(&it.name),
            cell(it.address),
            plain(&join(it.paths.iter().map(path).chain(unused))),
            cell(it.cipher.as_ref()),
            cell(it.version.as_ref()),
            cell(it.round_trip_seconds.map(delay)),
        ]
    };
    let mut out = String::new();
    if reports.iter().any(|it| it.ok) {
        let heading = ["peer", "address", "path", "cipher", "version", "round trip"];
        out += &table(heading, reports.iter().filter(|it| it.ok).map(row), 5);
    }
    for report in reports {
        if let Some(error) = &report.error {
            let (name, address) = (plain(&report.name), cell(report.address));
            out += &format!("{BAD}{name} ({address}) failed{BAD:#}: {}\n", plain(error));
        }
    }
    out
}
