//! Checks of a configuration's running daemon.

use std::collections::HashMap;

use super::{Instance, Level, PEERS_SHOWN, Report, keys};
use crate::config::{Config, Encrypt, Fingerprint, Mode, read_keys};
use crate::daemon::socket;
use crate::daemon::status::{Peer, PeerState, SEARCH_PATIENCE, Status};

/// A round trip above this is more than any RDMA network has by itself.
const SLOW_SECONDS: f64 = 0.05;

pub(super) fn examine(report: &mut Report, instance: &Instance) {
    let (name, config) = (&instance.name, instance.config.as_ref().ok());
    let status = match (&instance.status, &instance.silence) {
        (Some(status), _) => status,
        (None, Some(busy @ socket::Error::Busy(_))) => {
            return report.error(Level::Warning, busy);
        }
        (None, Some(silence)) => {
            let fix = format!("continue it with SIGCONT, or run `systemctl restart rctun@{name}`");
            return report.flag(Level::Problem, silence.to_string(), fix);
        }
        (None, None) if config.is_none() => return,
        (None, None) => {
            let fix = format!("`systemctl enable --now rctun@{name}`");
            return report.flag(Level::Note, "the daemon is not running", fix);
        }
    };
    summary(report, status);
    if status.version != env!("CARGO_PKG_VERSION") {
        let text = format!("the daemon is version {}, unlike this command", status.version);
        report.flag(Level::Note, text, "restart it");
    }
    pending(report, name, status);
    for warning in &status.warnings {
        report.error(Level::Warning, warning);
    }
    let problems =
        status.peers.iter().flat_map(|peer| peer.problems.iter().map(move |it| (peer, it)));
    let problems = problems.map(|(peer, problem)| format!("peer {}: {problem}", peer.name));
    let misplaced = config.into_iter().flat_map(|it| callers_at_other_endpoints(it, status));
    for problem in problems.chain(misplaced).take(PEERS_SHOWN) {
        report.error(Level::Problem, problem);
    }
    let expected = || status.peers.iter().filter(|peer| peer.state != PeerState::Left);
    let troubles = expected().filter_map(|peer| Some((&peer.name, peer.trouble()?)));
    for (name, trouble) in troubles.take(PEERS_SHOWN) {
        report.error(Level::Warning, format!("peer {name} is not up: {trouble}"));
    }
    slow_paths(report, status);
    let key_file = config.and_then(|it| it.interface.key_file.as_deref());
    let in_file = key_file.and_then(|path| read_keys(path).ok());
    keys::examine(report, status, in_file.as_deref().map(Fingerprint::of_each).as_deref());
    let is_unknown = |it: &&Peer| {
        it.encrypt == Encrypt::Prefer && it.connections.is_empty() && it.its_encrypt.is_none()
    };
    if let unknown @ 1.. = expected().filter(is_unknown).count() {
        let text = format!("{unknown} of the peers are not connected, and may have encryption off");
        report.flag(Level::Note, text, "`rctun ping --all` shows the cipher of each");
    }
    let is_plain = |it: &&Peer| match it.connections.is_empty() {
        true => it.its_encrypt == Some(Encrypt::Off),
        false => !it.encrypted,
    };
    for peer in
        expected().filter(|it| it.encrypt == Encrypt::Prefer).filter(is_plain).take(PEERS_SHOWN)
    {
        let text = format!("traffic with peer {} is not encrypted", peer.name);
        report.flag(Level::Warning, text, "set encrypt = \"prefer\" there too");
    }
    let smaller = status.peers.iter().filter(|_| status.mode == Mode::Ethernet);
    let smaller =
        smaller.filter_map(|it| Some((&it.name, it.mtu.filter(|&mtu| mtu < status.mtu)?)));
    for (name, mtu) in smaller.take(PEERS_SHOWN) {
        let text = format!(
            "peer {name} has MTU {mtu} and this node {}, so longer frames for it are dropped",
            status.mtu
        );
        report.flag(Level::Warning, text, "give all nodes, or their bridges, the same MTU");
    }
    if let Some(peer) = status.peers.iter().find(|peer| peer.fallback) {
        let text = format!("peer {} has fallen back to TCP", peer.name);
        report.flag(Level::Warning, text, "run `rctun doctor` there too");
    }
}

/// A node that has peers or seeds to connect to, and reaches none of them, is cut off.
fn summary(report: &mut Report, status: &Status) {
    let (up, all) = status.peers_up();
    let is_searching = status.cluster.as_ref().is_some_and(|it| it.searching);
    let is_sought = |peer: &Peer| peer.state != PeerState::Left && !peer.endpoints.is_empty();
    let is_in_vain = status.peers.iter().any(is_sought)
        || is_searching && status.uptime_seconds >= SEARCH_PATIENCE.as_secs_f64();
    let (level, text) = match all {
        _ if is_in_vain && status.peers.iter().all(|peer| peer.state.is_absent()) => {
            (Level::Problem, "but this node is cut off from all others".into())
        }
        0 if is_searching => (Level::Note, "and is looking for its cluster".into()),
        0 if status.cluster.is_some() => (Level::Note, "and no other member has joined".into()),
        0 => (Level::Note, "and has no peers".into()),
        _ if up == all => (Level::Ok, format!("with {up} of {all} peers up")),
        _ => (Level::Note, format!("with {up} of {all} peers up")),
    };
    report.say(level, format!("the daemon runs, {text}"));
    if level != Level::Problem
        && all > 0
        && status.cluster.as_ref().is_some_and(|it| it.never_connected)
    {
        let text = "no member has been connected yet, so the fabric is untested";
        report.flag(Level::Note, text, "`rctun ping --all`");
    }
}

/// A long round trip alone may be distance, or a busy moment. With packets waiting, it holds them up.
fn slow_paths(report: &mut Report, status: &Status) {
    let times = status.peers.iter().filter_map(|peer| Some((peer, peer.round_trip_seconds?)));
    for (peer, seconds) in times.filter(|&(_, seconds)| seconds >= SLOW_SECONDS).take(PEERS_SHOWN) {
        let (level, effect) = match peer.queue.bytes {
            0 => (Level::Note, ""),
            _ => (Level::Warning, ", and packets queue for it"),
        };
        let (name, time) = (&peer.name, seconds * 1e3);
        let text =
            format!("the path to peer {name} is slow: a round trip took {time:.0} ms{effect}");
        let fix =
            "look for a rate limit, a slow link or a busy host; `rctun bench` measures the path";
        report.flag(level, text, fix);
    }
}

fn pending(report: &mut Report, name: &str, status: &Status) {
    if status.needs_reload {
        let fix = format!("`rctun reload {}`", status.interface);
        report.flag(Level::Warning, "the files have been edited since the daemon loaded them", fix);
    }
    if !status.needs_restart.is_empty() {
        let text =
            format!("these settings wait for a restart: {}", status.needs_restart.join(", "));
        report.flag(Level::Warning, text, format!("`systemctl restart rctun@{name}`"));
    }
}

/// With a key, peers whose endpoints are swapped still connect, by their own calls.
fn callers_at_other_endpoints(config: &Config, status: &Status) -> Vec<String> {
    let mut owners = HashMap::<_, Vec<_>>::new();
    for peer in &config.peers {
        let addresses = peer
            .endpoints
            .iter()
            .filter(|it| it.host.zone().is_none())
            .filter_map(|it| it.host.ip());
        addresses.for_each(|address| owners.entry(address).or_default().push(&peer.name));
    }
    let misplaced = status.peers.iter().filter_map(|peer| {
        peer.connections.iter().find_map(|connection| {
            let (from, name) = (connection.remote.ip(), &peer.name);
            let owner = owners.get(&from).filter(|owners| !owners.contains(&name))?[0];
            // Two daemons may share a host, and the owner is then connected there too.
            let at_same = |other: &Peer| {
                other.name == *owner && other.connections.iter().any(|it| it.remote.ip() == from)
            };
            (!status.peers.iter().any(at_same)).then(|| {
                format!("peer {owner}: peer {name} is at its endpoint {from}; correct its endpoint, allowed-ips or identity")
            })
        })
    });
    misplaced.take(PEERS_SHOWN).collect()
}
