//! `rctun wait`.

use std::thread;
use std::time::{Duration, Instant};

use super::text::count;
use super::{Exit, Failure, Outcome, select, status};
use crate::config::parse_interface_name;
use crate::daemon::socket::{self, Request};
use crate::daemon::status::{PeerState, Status};

const INTERVAL: Duration = Duration::from_millis(50);
/// The minimum time allowed for one status request or a first connection, even if `--timeout` is shorter.
const MIN_REQUEST_TIMEOUT: Duration = Duration::from_secs(1);

/// Wait until every peer is up, or some of them
///
/// It also waits for the daemon to start, and to find its cluster. An idle member counts as up once
/// a connection to any member has worked, which it makes if need be. A member that has left is
/// ignored. When the time runs out it says what is still missing, and exits with 75.
#[derive(clap::Args)]
pub struct Args {
    /// The interface [default: the only one that is running, or else configured]
    #[arg(value_name = "IFACE", value_parser = parse_interface_name)]
    interface: Option<String>,
    /// Wait only for the peer with this name or tunnel address
    #[arg(long, value_name = "PEER")]
    peer: Option<String>,
    /// Wait for any one peer
    #[arg(long, conflicts_with_all = ["peer", "count"])]
    any: bool,
    /// Wait for this many peers; 0 waits only for the daemon
    #[arg(long, value_name = "N", conflicts_with = "peer")]
    count: Option<usize>,
    /// Give up after this long; 0 looks once
    #[arg(long, value_name = "SECONDS", default_value = "60", value_parser = seconds)]
    timeout: Duration,
}

pub fn seconds(text: &str) -> Result<Duration, &'static str> {
    let number = text.parse().ok().filter(|number| (0.0..=1e9).contains(number));
    number.map(Duration::from_secs_f64).ok_or("expected a number of seconds, like 30 or 0.5")
}

pub fn run(args: &Args) -> Outcome {
    let mut deadline = Instant::now() + args.timeout;
    let path = socket::path(&select::interface_to_come(args.interface.as_deref())?);
    let enough = args.count.or(args.any.then_some(1));
    let mut request = Request::Status;
    loop {
        let timeout = deadline.saturating_duration_since(Instant::now()).max(MIN_REQUEST_TIMEOUT);
        let missing = match socket::ask_for_status(&path, &request, timeout) {
            Ok(mut status) => {
                status.peers.retain(|peer| peer.state != PeerState::Left);
                let lacks_proof = enough != Some(0)
                    && !status.peers.is_empty()
                    && status.cluster.as_ref().is_some_and(|it| it.never_connected);
                match missing(&status, args.peer.as_deref(), enough)? {
                    Some(missing) => missing,
                    None if !lacks_proof => return Ok(()),
                    None => {
                        if std::mem::replace(&mut request, Request::Connect) == Request::Status {
                            deadline = deadline.max(Instant::now() + MIN_REQUEST_TIMEOUT);
                        }
                        "no connection to a member has worked yet".into()
                    }
                }
            }
            Err(error) => error.to_string(),
        };
        let left = deadline.saturating_duration_since(Instant::now());
        if left.is_zero() {
            let message = match args.timeout.as_secs_f64() {
                0.0 => missing,
                seconds => format!("gave up after {seconds} s: {missing}"),
            };
            return Err(Failure::new(Exit::TempFail, message));
        }
        thread::sleep(INTERVAL.min(left));
    }
}

/// Describes the peers that are not up yet, unless all are, or `enough`.
fn missing(
    status: &Status,
    only: Option<&str>,
    enough: Option<usize>,
) -> Result<Option<String>, Failure> {
    let (up, all) = status.peers_up();
    // Members may still come, so a cluster's lack of them is a reason to wait and not an error.
    if let Some(cluster) = &status.cluster {
        let lack = match (enough, only) {
            (Some(enough), _) if enough > all => {
                Some(format!("this node knows only {}", count(all, "peer")))
            }
            (_, Some(name)) if status.peers.iter().all(|it| !it.is_called(name)) => {
                Some(format!("no member has the name or address {name:?}"))
            }
            (None, None) if cluster.searching => Some("this node has found no other member".into()),
            _ => None,
        };
        if let Some(lack) = lack {
            let reason = status.warnings.first().map(|it| format!(" ({it})"));
            return Ok(Some(lack + &reason.unwrap_or_default()));
        }
    }
    match enough {
        Some(enough) if enough > all => {
            let message = format!("{} has only {}", status.interface, count(all, "peer"));
            return Err(Failure::new(Exit::Usage, message));
        }
        Some(enough) if up >= enough => return Ok(None),
        _ => {}
    }
    let wanted = status.peers.iter().filter(|peer| only.is_none_or(|name| peer.is_called(name)));
    if let (Some(name), 0) = (only, wanted.clone().count()) {
        return Err(Failure::new(
            Exit::Usage,
            select::no_such_peer(std::slice::from_ref(status), name),
        ));
    }
    let mut waiting = wanted.filter(|peer| !peer.state.counts_as_up());
    let Some(first) = waiting.next() else { return Ok(None) };
    let mut text = format!("peer {} is {}", first.name, status::state(first.state).0);
    if let Some(reason) =
        status.warnings.first().filter(|_| first.last_error.is_none()).cloned().or(first.trouble())
    {
        text += &format!(" ({reason})");
    }
    Ok(Some(match waiting.count() {
        0 => text,
        more => format!("{text}, with {} not up", count(more, "other peer")),
    }))
}
