//! Checks of a configuration's running daemon.

use std::collections::HashMap;

use super::{Instance, Level, PEERS_SHOWN, Report};
use crate::config::{Config, Encrypt, Mode};
use crate::daemon::socket;
use crate::daemon::status::{Peer, PeerState, Status};

pub(super) fn examine(report: &mut Report, instance: &Instance, config: &Config) {
    let name = &instance.name;
    let status = match (&instance.status, &instance.silence) {
        (Some(status), _) => status,
        (None, Some(busy @ socket::Error::Busy(_))) => {
            return report.error(Level::Warning, busy);
        }
        (None, Some(silence)) => {
            let fix = format!("continue it with SIGCONT, or run `systemctl restart rctun@{name}`");
            return report.flag(Level::Problem, silence.to_string(), fix);
        }
        (None, None) => {
            let fix = format!("`systemctl enable --now rctun@{name}`");
            return report.flag(Level::Note, "the daemon is not running", fix);
        }
    };
    let (up, all) = status.peers_up();
    let level = if up == all { Level::Ok } else { Level::Note };
    report.say(level, format!("the daemon runs, with {up} of {all} peers up"));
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
    for problem in problems.chain(callers_at_other_endpoints(config, status)).take(PEERS_SHOWN) {
        report.error(Level::Problem, problem);
    }
    let expected = || status.peers.iter().filter(|peer| peer.state != PeerState::Left);
    for peer in expected().filter(|peer| !peer.state.counts_as_up()).take(PEERS_SHOWN) {
        let Peer { name, last_error, .. } = peer;
        let silence =
            "it has fallen silent; start rctun there, and check that UDP reaches its port";
        let text = match (peer.state, last_error) {
            (PeerState::Unreachable, error) => {
                let error = error.as_deref().unwrap_or("it gives no address that can be called");
                format!("member {name} answers gossip, but no call: {error}")
            }
            (PeerState::Down, _) if peer.member => format!("peer {name} is not up: {silence}"),
            (_, Some(error)) => format!("peer {name} is not up: {error}"),
            (_, None) if peer.member => format!("peer {name} is not up: it is being connected"),
            (_, None) => format!("peer {name} is not up: it has not called; start rctun there"),
        };
        report.error(Level::Warning, text);
    }
    let is_unknown = |it: &&Peer| {
        it.encrypt == Encrypt::Prefer && it.connections.is_empty() && it.its_encrypt.is_none()
    };
    if let unknown @ 1.. = expected().filter(is_unknown).count() {
        let text =
            format!("whether {unknown} of the peers encrypt is unknown, as they are not connected");
        let fix = format!("connect all members with `ping -c 2 ff02::1%{}`", status.interface);
        report.flag(Level::Note, text, fix);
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
