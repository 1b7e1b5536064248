//! `rctun ping` and `rctun forget`.

use std::collections::BTreeSet;

use rctun::daemon::socket::MAX_PINGED;

use super::*;

#[test]
fn ping_takes_a_few_new_peers_at_a_time_and_only_a_new_answer_counts() {
    let mut status = cluster_of((0..150).map(|n| format!("n{n:03}")));
    for peer in &mut status.peers {
        (peer.state, peer.connections) = (PeerState::Up, fixture().peers.remove(0).connections);
        peer.connections[0].round_trips = 5;
    }
    let mut asked = BTreeSet::new();
    let run = Node::new().run_against("ping --all --json --timeout 3", |request| {
        let Request::Ping { peers } = request else {
            return Response::Status(status.clone().into());
        };
        let new = peers.iter().filter(|&&it| asked.insert(it)).count();
        assert!(new <= 4 && peers.len() <= MAX_PINGED, "{new} new of {}", peers.len());
        // Every second peer is frozen.
        for peer in status.peers.iter_mut().step_by(2) {
            peer.connections[0].round_trips += 1;
        }
        let wanted = status.peers.iter().filter(|it| peers.contains(&it.allowed_ips[0]));
        Response::Pinged { peers: wanted.cloned().collect() }
    });
    let reports: Vec<serde_json::Value> = serde_json::from_str(&run.out).unwrap();
    for (number, report) in reports.iter().enumerate() {
        assert_eq!(report["ok"], number % 2 == 0, "{report}");
    }
    assert_eq!(reports[0]["paths"][0]["device"], "rxe0");
    assert_eq!(reports[1]["error"], "no answer within 3 s");
    run.fails(69, "75 of 150 peers failed");
}

#[test]
fn ping_shows_an_endpoint_that_is_not_in_use_and_fails_for_a_refused_member() {
    let mut status = fixture();
    status.peers[0].endpoints.push("203.0.113.2".into());
    status.peers.truncate(1);
    status.cluster = Some(Cluster { refused_members: 1, ..Cluster::default() });
    let run = Node::new().run_against("ping", |request| {
        status.peers[0].connections[0].round_trips += 1;
        match request {
            Request::Ping { .. } => Response::Pinged { peers: status.peers.clone() },
            _ => Response::Status(status.clone().into()),
        }
    });
    assert!(run.out.contains("rdma on rxe0 to 192.0.2.2, only 1 of 2 endpoints"));
    run.fails(69, "refuses 1 member");
}

#[test]
fn ping_of_nobody_fails() {
    let node = Node::new();
    node.run_on("ping", &cluster_of([""; 0])).fails(69, "no peer to test");
    node.run_on("ping own", &cluster_of(["b"])).fails(64, "is this node");
    node.run_on("ping b nod2", &cluster_of(["b", "node2"])).fails(64, "did you mean \"node2\"");
    node.run("ping").fails(69, "no daemon is running");
}

#[test]
fn forget_takes_only_an_absent_member_or_an_unknown_address() {
    let mut status = cluster_of(["idle", "gone", "listed"]);
    (status.peers[1].state, status.peers[2].member) = (PeerState::Left, false);
    let mut forgotten = Vec::new();
    let mut run = |peer: &str| {
        Node::new().run_against(&format!("forget {peer}"), |request| match request {
            Request::Forget { identity } => {
                forgotten.push(identity.to_string());
                Response::Forgotten
            }
            _ => Response::Status(status.clone().into()),
        })
    };
    run("idle").fails(69, "stop rctun there first");
    run("listed").fails(64, "is a listed peer");
    run("198.51.100.1").fails(64, "is this node");
    run("192.0.2.3").fails(64, "no peer has");
    run("other").fails(64, "no peer has");
    assert!(run("gone").ok().starts_with("This node forgot gone (198.51.100.3)"));
    assert!(run("198.51.100.9").ok().contains("does not know"));
    assert_eq!(forgotten, ["198.51.100.3", "198.51.100.9"]);
}
