//! `rctun status`.

use super::*;

#[test]
fn status_is_plain_text_off_a_terminal() {
    let node = Node::new();
    assert_eq!(node.run_on_fixture("").ok(), include_str!("../fixtures/status.txt"));
    let json = |line| node.run_on_fixture(line).ok();
    assert_eq!(serde_json::from_str::<Status>(&json("status rct0 --json")).unwrap(), fixture());
    assert_eq!(serde_json::from_str::<Vec<Status>>(&json("status --json")).unwrap(), [fixture()]);

    let verbose = node.run_on_fixture("status --verbose").ok();
    assert_eq!(verbose, include_str!("../fixtures/status-verbose.txt"));

    assert!(node.run("").ok().contains("`rctun init` writes one"));
    fs::write(node.path("rct0.toml"), "").unwrap();
    assert!(node.run("").ok().contains("start it with `systemctl start rctun@rct0`"));
    assert_eq!(node.run("status --json").ok(), "[]\n");
    node.run("status rct0").fails(69, "systemctl start rctun@rct0");
    node.run("status ../rct0").fails(64, "no peer has");
    node.run("top").fails(64, "needs a terminal");
}

#[test]
fn status_shows_one_peer_a_table_or_a_selection() {
    let node = Node::new();
    let run = |line| node.run_on_fixture(line).ok();
    let one = run("status b");
    assert!(one.contains("peer: b\n") && !one.contains("peer: Odd"), "{one}");
    assert_eq!(run("status --table"), include_str!("../fixtures/table.txt"));
    for (flags, names) in [
        ("--state down,stalled", &["Odd"][..]),
        ("--peer O*é", &["Odd"]),
        ("--peer ? --peer x", &["b"]),
        ("--peer b --state down", &[]),
    ] {
        let table = node.run_on_fixture(&format!("status rct0 --table {flags}")).ok();
        let shown = table.lines().skip(1).map(|line| line.split_whitespace().nth(1).unwrap());
        assert_eq!(Vec::from_iter(shown), names, "{flags}");
    }
    assert_eq!(serde_json::from_str::<Status>(&run("status b --json")).unwrap().peers.len(), 1);
    assert_eq!(run("status 198.51.100.2"), one);
    assert!(!run("status 2001:db8::1").contains("peer: "));
    node.run_on_fixture("status c").fails(69, "did you mean \"b\"?");
    node.run_on_fixture("status 198.51.100.3").fails(69, "`rctun status --table` lists the peers");
}

#[test]
fn among_many_peers_only_those_in_trouble_are_shown_unasked() {
    let (node, mut status) = (Node::new(), cluster_of((0..1000).map(|n| format!("n{n}"))));
    status.peers[700].state = PeerState::Down;
    let page = node.run_on("status", &status).ok();
    assert!(page.contains("peers: 999 idle, 1 down") && page.contains("member: n700\n"), "{page}");
    assert!(page.lines().count() < 25 && page.contains("999 peers not shown"), "{page}");
    for flag in ["--verbose", "--peer n*"] {
        let page = node.run_on(&format!("status {flag}"), &status).ok();
        assert_eq!(page.matches("\nmember: ").count(), 1000);
    }
}
