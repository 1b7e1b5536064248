//! `rctun bench` on loopback: the command as a user runs it, and its RDMA half on the `memory`
//! fabric, which fails on a send without a receive.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{IpAddr, Ipv4Addr, TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::Duration;

use rctun::bench::{Client, Fabrics, Path, Server, Target};
use rctun::config::FabricSettings;
use rctun_testkit::{Network, Options, Profile};
use serde_json::Value;

/// `rctun bench`, on a host where no daemon runs.
fn command(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_rctun"));
    command.arg("bench").args(arguments.split_whitespace());
    command.env_clear().env("RCTUN_RUNTIME_DIR", "/nonexistent");
    command
}

/// The exit code, the output and the errors.
fn run(arguments: &str) -> (i32, String, String) {
    let output = command(arguments).output().unwrap();
    let [out, err] = [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
    (output.status.code().unwrap(), out, err)
}

/// A server on 127.0.0.1, with 127.0.0.2 standing in for its tunnel address.
struct Running {
    child: Child,
    port: u16,
}

impl Running {
    fn start() -> Self {
        let mut server = command("--server --port 0 --listen 127.0.0.1 --listen 127.0.0.2");
        let child = server.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        let mut running = Self { child, port: 0 };
        let mut line = String::new();
        BufReader::new(running.child.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        running.port = line.split([' ', '.']).find_map(|word| word.parse().ok()).unwrap();
        running
    }

    fn client(&self, arguments: &str) -> (i32, String, String) {
        run(&format!("127.0.0.1 --port {} --seconds 0.05 {arguments}", self.port))
    }

    /// Sends one line, and hangs up after the first line of the answer.
    fn ask(&self, line: &str) -> String {
        let mut stream = TcpStream::connect((Ipv4Addr::LOCALHOST, self.port)).unwrap();
        stream.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        stream.write_all(format!("{line}\n").as_bytes()).unwrap();
        BufReader::new(stream).lines().next().and_then(Result::ok).unwrap_or_default()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }
}

#[test]
fn each_path_gets_its_figures_or_a_reason() {
    let (code, out, err) = Running::start().client("--tunnel 127.0.0.2 --streams 3 --json");
    assert_eq!((code, err.as_str()), (0, ""));
    let report: Value = serde_json::from_str(&out).unwrap();
    let [rdma, tunnel, tcp] = &report["paths"].as_array().unwrap()[..] else { panic!("{out}") };
    assert!(rdma["send"].is_null(), "{rdma}");
    assert!(rdma["error"].as_str().unwrap().starts_with("the server says: "), "{rdma}");
    for (row, path, address) in [(tunnel, "tunnel", "127.0.0.2"), (tcp, "tcp", "127.0.0.1")] {
        assert!(row["path"] == path && row["address"] == address && row["via"] == "lo", "{row}");
        assert!(row["error"].is_null(), "{row}");
        for flow in [&row["send"], &row["receive"]] {
            assert!(flow["bytes"].as_u64().unwrap() > 0, "{row}");
        }
        let time = |key| row["round_trip"][key].as_f64().unwrap();
        assert!(0.0 < time("median_micros") && time("median_micros") <= time("p99_micros"));
    }
}

#[test]
fn a_path_that_was_asked_for_must_work() {
    let server = Running::start();
    let (code, out, _) = server.client("--only tunnel,tcp");
    assert_eq!(code, 69);
    assert!(out.contains("tunnel: no daemon answers") && out.contains("bit/s"), "{out}");
    assert!(!out.contains("RDMA") && !out.contains('\x1b'), "{out}");
    // The server does not listen there.
    let (code, out, _) = server.client("--only tunnel --tunnel 127.0.0.3");
    assert!(code == 69 && out.contains("cannot connect to 127.0.0.3"), "{out}");
    assert_eq!(server.client("--only tcp").0, 0);
}

#[test]
fn the_server_outlasts_bad_clients() {
    let server = Running::start();
    let test = |streams: u8, secs: u64| {
        let carrier = serde_json::json!({"tcp": {"streams": streams}});
        let duration = serde_json::json!({"secs": secs, "nanos": 0});
        let test =
            serde_json::json!({"carrier": carrier, "exercise": "send", "duration": duration});
        serde_json::json!({"test": test}).to_string()
    };
    assert_eq!(server.ask("GET / HTTP/1.1"), "");
    assert_eq!(server.ask(&"x".repeat(10_000)), "");
    assert!(server.ask(r#"{"hello":{"version":99}}"#).contains("not 99"));
    assert!(server.ask(&test(0, 1)).contains("1 to 64 streams"));
    assert!(server.ask(&test(1, u64::MAX)).contains("at most 60s"));
    // This one leaves in the middle of its test.
    assert!(server.ask(&test(1, 60)).contains("ready"));
    let (code, out, err) = server.client("--only tcp");
    assert_eq!(code, 0, "{out}{err}");
}

#[test]
fn the_client_says_what_is_wrong() {
    for arguments in ["", "--server ::1", "::1 --seconds 0", "::1 --streams 65", "::1 --only udp"] {
        assert_eq!(run(arguments).0, 64, "{arguments}");
    }
    let stranger = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let port = stranger.local_addr().unwrap().port();
    thread::scope(|scope| {
        scope.spawn(|| {
            let (mut stream, _) = stranger.accept().unwrap();
            stream.write_all(b"220 ready\n").unwrap();
            let _ = stream.read_to_end(&mut Vec::new());
        });
        let (code, _, err) = run(&format!("127.0.0.1 --port {port}"));
        assert!(code == 69 && err.contains("not rctun bench"), "{err}");
    });
    // The port is still ours, but not on this address.
    let (code, _, err) = run(&format!("127.0.0.2 --port {port}"));
    assert!(code == 69 && err.contains("run `rctun bench --server` there"), "{err}");
}

#[test]
fn raw_rdma_keeps_within_its_credits() {
    let [here, there] = [1, 2].map(|last| IpAddr::from([127, 0, 0, last]));
    for profile in [Profile::MLX5, Profile::SIW, Profile::HFI1] {
        let network = Network::new(Options { watch: 64, ..Options::IMMEDIATE });
        let node = |address| Fabrics {
            rdma_cm: Box::new(network.node(&[(address, profile)])),
            tcp_setup: Box::new(network.node(&[])),
        };
        let mut server = Server::bind(&[there], 0, node(there), FabricSettings::default()).unwrap();
        let mut client = Client {
            target: Target { underlay: there, scope: 0, tunnel: Err(String::new()) },
            port: server.port().unwrap(),
            duration: Duration::from_millis(100),
            streams: 1,
            fabrics: node(here),
            settings: FabricSettings::default(),
            over_tcp: false,
        };
        let row = thread::scope(|scope| {
            let client = scope.spawn(|| client.measure(Path::Rdma, |_| {}));
            while !client.is_finished() {
                server.serve(Duration::from_millis(10)).unwrap();
            }
            client.join().unwrap()
        });
        assert_eq!(row.error, None);
        for flow in [row.send.unwrap(), row.receive.unwrap()] {
            assert!(flow.bytes > 0 && flow.bytes % 65_536 == 0, "{flow:?}");
        }
        assert!(row.round_trip.unwrap().count > 0);
        assert!(network.violations().is_empty());
    }
}
