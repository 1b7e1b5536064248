//! What is found in a running daemon's status.

use super::*;
use crate::config::Fingerprint;
use crate::daemon::status::{Cluster, PeerState, Queue};

fn peer(name: &str, state: PeerState, keys: &[u32]) -> Peer {
    let key_fingerprints = keys.iter().copied().map(Fingerprint).collect();
    let endpoints = vec!["192.0.2.2".into()];
    Peer { name: name.into(), member: true, state, endpoints, key_fingerprints, ..Peer::default() }
}

fn member(keys: &[u32], peers: Vec<Peer>) -> Status {
    Status {
        key_fingerprints: keys.iter().copied().map(Fingerprint).collect(),
        cluster: Some(Cluster::default()),
        peers,
        ..Status::default()
    }
}

fn findings(status: Status) -> Vec<Finding> {
    let mut report = Report { findings: Vec::new(), subject: String::new() };
    daemon::examine(&mut report, &instance(config("192.0.2.2", ""), Some(status)));
    report.findings
}

fn worst(status: Status) -> Level {
    findings(status).iter().map(|it| it.level).max().unwrap()
}

#[test]
fn a_node_that_reaches_nobody_has_a_problem_unless_it_expects_nobody() {
    let with =
        |states: &[PeerState]| member(&[1], states.iter().map(|&it| peer("b", it, &[1])).collect());
    assert_eq!(worst(with(&[PeerState::Down, PeerState::Unreachable, PeerState::Left])), Problem);
    assert_eq!(worst(with(&[PeerState::Down, PeerState::Idle])), Warning);
    assert_eq!(worst(with(&[PeerState::Left])), Note);
    assert_finds(&findings(with(&[])), Note, "no other member has joined", "");
    let caller = Peer { member: false, endpoints: Vec::new(), ..peer("b", PeerState::Down, &[]) };
    assert_eq!(worst(member(&[1], vec![caller])), Warning);

    let mut searching = with(&[]);
    searching.cluster.as_mut().unwrap().searching = true;
    assert_eq!(worst(searching.clone()), Note);
    searching.uptime_seconds = 6.0;
    assert_finds(&findings(searching), Problem, "cut off", "");
}

#[test]
fn a_node_that_missed_the_new_key_is_named_on_both_sides() {
    let others = || vec![peer("b", PeerState::Idle, &[1, 2]), peer("c", PeerState::Idle, &[1])];
    let text = "removing key 00000001 would cut off c,";
    assert_finds(&findings(member(&[1, 2], others())), Warning, text, "add the new one there");
    let text = "only key 00000001, and is cut off if that is removed from b";
    assert_finds(&findings(member(&[1], others())), Warning, text, "add the new one here");
    assert_eq!(worst(member(&[2, 1], others()[..1].into())), Note);

    let older = vec![peer("d", PeerState::Up, &[])];
    assert_finds(
        &findings(member(&[1, 2], older.clone())),
        Warning,
        "cannot see the keys of d",
        "",
    );
    assert_eq!(worst(member(&[1], older)), Note);
}

#[test]
fn a_slow_path_is_a_warning_once_packets_wait_for_it() {
    let with = |seconds, bytes| {
        let queue = Queue { bytes, ..Queue::default() };
        let peer =
            Peer { round_trip_seconds: Some(seconds), queue, ..peer("b", PeerState::Up, &[1]) };
        member(&[1], vec![peer])
    };
    assert_finds(&findings(with(0.4, 1)), Warning, "round trip took 400 ms", "rate limit");
    assert_finds(&findings(with(0.4, 0)), Note, "round trip took 400 ms", "");
    assert_eq!(worst(with(0.001, 1)), Note);
}
