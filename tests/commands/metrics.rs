//! `rctun metrics`, and the alert rules.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;
use std::process::{Child, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::*;

#[test]
fn metrics_keep_their_names_and_satisfy_promtool() {
    let node = Node::new();
    assert_eq!(node.run_on_fixture("metrics").ok(), include_str!("../fixtures/metrics.prom"));
    node.run_on_fixture("metrics --output out.prom").ok();
    let file = fs::File::open(node.path("out.prom")).unwrap();
    assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o644);
    assert!(file.metadata().unwrap().len() > 0);
    let promtool =
        Command::new("promtool").args(["check", "metrics"]).stdin(Stdio::from(file)).status();
    assert!(promtool.expect("this test needs promtool").success());

    node.run("metrics rct0 --output out.prom").fails(69, "no daemon is running");
    let stale = fs::read_to_string(node.path("out.prom")).unwrap();
    assert!(stale.ends_with("rctun_up{interface=\"rct0\"} 0\n") && stale.lines().count() == 3);
    fs::write(node.path("rct0.toml"), "").unwrap();
    assert_eq!(node.run("metrics").ok(), stale);
}

#[test]
fn an_idle_member_has_two_series_even_with_a_problem() {
    let mut status = cluster_of(["b", "c"]);
    status.peers[1].problems.push("a problem".into());
    let page = Node::new().run_on("metrics", &status).ok();
    let series = Vec::from_iter(page.lines().filter(|line| line.contains("peer=")));
    let expected = [("idle", "b"), ("problems", "c"), ("up", "b"), ("up", "c")]
        .map(|(name, peer)| format!(r#"rctun_peer_{name}{{interface="rct0",peer="{peer}"}} 1"#));
    assert_eq!(series, expected);
}

#[test]
fn the_alert_rules_pass_their_tests_and_use_series_that_exist() {
    let tests = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/alerts-test.yml");
    let promtool = Command::new("promtool").args(["test", "rules", tests]).status();
    assert!(promtool.expect("this test needs promtool").success());

    let mut status = cluster_of(["b"]);
    status.peers[0].state = PeerState::Down;
    status.cluster.as_mut().unwrap().refused.insert("wrong_key".into(), 0);
    let page = Node::new().run_on("metrics", &status).ok();
    let rules = include_str!("../../packaging/prometheus/alerts.yml");
    let words = rules.split(|c: char| !c.is_alphanumeric() && c != '_');
    let names = Vec::from_iter(words.filter(|word| word.starts_with("rctun_")));
    assert!(names.contains(&"rctun_peer_fallback"));
    for name in names {
        assert!(page.contains(&format!("\n{name}{{")), "there is no {name}");
    }
}

/// `rctun metrics rct0 --listen`, until it is dropped.
struct Exporter {
    process: Child,
    address: String,
}

impl Exporter {
    fn start(node: &Node) -> Self {
        let mut command = node.command("metrics rct0 --listen 127.0.0.1:0");
        let mut process = command.stderr(Stdio::piped()).spawn().unwrap();
        let line = BufReader::new(process.stderr.as_mut().unwrap()).lines().next();
        let address = line.unwrap().unwrap().split('/').nth(2).unwrap().into();
        Self { process, address }
    }

    fn connect(&self) -> TcpStream {
        let stream = TcpStream::connect(&self.address).unwrap();
        stream.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        stream
    }

    fn ask(&self, request: &str) -> String {
        let mut stream = self.connect();
        stream.write_all(request.as_bytes()).unwrap();
        std::io::read_to_string(stream).unwrap()
    }
}

impl Drop for Exporter {
    fn drop(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }
}

const SCRAPE: &str = "GET /metrics?a=b HTTP/1.1\r\nHost: x\r\n\r\n";

#[test]
fn the_exporter_serves_the_metrics_and_nothing_else() {
    let node = Node::new();
    let mut exporter = Exporter::start(&node);
    let page = node.while_serving(|| exporter.ask(SCRAPE), |_| Response::Status(fixture().into()));
    let (head, body) = page.split_once("\r\n\r\n").unwrap();
    assert!(head.starts_with("HTTP/1.1 200") && head.contains(&format!("h: {}\r", body.len())));
    assert_eq!(body, include_str!("../fixtures/metrics.prom"));
    assert!(exporter.ask(SCRAPE).ends_with("rctun_up{interface=\"rct0\"} 0\n"));
    let head = exporter.ask(&SCRAPE.replace("GET", "HEAD"));
    assert!(head.starts_with("HTTP/1.1 200") && head.ends_with("\r\n\r\n"), "{head}");

    let endless = format!("GET /{}", "a".repeat((8 << 10) - 5));
    for (request, code) in [
        ("GET /../metrics HTTP/1.0\r\n\r\n", 404),
        ("POST /metrics HTTP/1.1\r\n\r\n", 501),
        ("\x16\x03\x01", 400),
        (&endless, 400),
    ] {
        assert!(exporter.ask(request).starts_with(&format!("HTTP/1.1 {code}")), "{request}");
    }
    node.run(&format!("metrics --listen {}", exporter.address)).fails(71, "cannot listen on");
    kill(Pid::from_raw(exporter.process.id().cast_signed()), Signal::SIGTERM).unwrap();
    assert!(exporter.process.wait().unwrap().success());
}

#[test]
fn idle_clients_keep_no_scrape_out_and_are_few_and_dropped_in_time() {
    let node = Node::new();
    let exporter = Exporter::start(&node);
    let idle = Vec::from_iter((0..100).map(|_| exporter.connect()));
    assert!(exporter.ask(SCRAPE).starts_with("HTTP/1.1 200"));
    let threads = fs::read_dir(format!("/proc/{}/task", exporter.process.id())).unwrap().count();
    assert!(threads < 24, "{threads} threads");
    for mut stream in idle {
        stream.read_to_end(&mut Vec::new()).unwrap();
    }
}
