//! The commands as a user runs them, against a control socket that answers from a fixture.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use rctun::config::{Config, read_keys};
use rctun::daemon::socket::{Request, Response, Server};
use rctun::daemon::status::Status;
use tempfile::TempDir;

struct Run {
    code: i32,
    out: String,
    err: String,
}

impl Run {
    #[track_caller]
    fn ok(self) -> String {
        assert_eq!(self.code, 0, "{}", self.err);
        self.out
    }

    #[track_caller]
    fn fails(self, code: i32, text: &str) {
        assert!(self.code == code && self.err.contains(text), "{}: {}", self.code, self.err);
    }
}

/// A folder that stands for /etc/rctun, /run/rctun and /var/lib/rctun.
struct Node(TempDir);

impl Node {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn run(&self, line: &str) -> Run {
        let output = Command::new(env!("CARGO_BIN_EXE_rctun"))
            .args(line.split_whitespace())
            .current_dir(self.0.path())
            .env_clear()
            .env("RCTUN_CONFIG_DIR", self.0.path())
            .env("RCTUN_RUNTIME_DIR", self.0.path())
            .env("STATE_DIRECTORY", self.0.path())
            .env("RCTUN_HANDOVER", self.path("unit.handover"))
            .output()
            .unwrap();
        let [out, err] =
            [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
        Run { code: output.status.code().unwrap(), out, err }
    }

    /// Runs a command while `answer` serves the socket of rct0.
    fn run_against(&self, line: &str, mut answer: impl FnMut(Request) -> Response) -> Run {
        let mut server = Server::bind_at(self.path("rct0.sock")).unwrap();
        thread::scope(|scope| {
            let command = scope.spawn(|| self.run(line));
            while !command.is_finished() {
                for (client, request) in server.requests(Instant::now()) {
                    server.reply(&[client], &answer(request));
                }
                thread::sleep(Duration::from_millis(1));
            }
            command.join().unwrap()
        })
    }

    fn run_on_fixture(&self, line: &str) -> Run {
        self.run_against(line, |_| Response::Status(Box::new(fixture())))
    }
}

fn fixture() -> Status {
    serde_json::from_str(include_str!("fixtures/status.json")).unwrap()
}

#[test]
fn status_is_plain_text_off_a_terminal() {
    let node = Node::new();
    assert_eq!(node.run_on_fixture("").ok(), include_str!("fixtures/status.txt"));
    let json = |line| node.run_on_fixture(line).ok();
    assert_eq!(serde_json::from_str::<Status>(&json("status rct0 --json")).unwrap(), fixture());
    assert_eq!(serde_json::from_str::<Vec<Status>>(&json("status --json")).unwrap(), [fixture()]);

    assert!(node.run("").ok().contains("no interface is running"));
    assert_eq!(node.run("status --json").ok(), "[]\n");
    node.run("status rct0").fails(69, "systemctl start rctun@rct0");
    node.run("status ../rct0").fails(64, "cannot name an interface");
    node.run("top").fails(64, "needs a terminal");
}

#[test]
fn status_shows_one_peer_a_table_or_a_selection() {
    let node = Node::new();
    let run = |line| node.run_on_fixture(line).ok();
    let one = run("status b");
    assert!(one.contains("peer: b\n") && !one.contains("peer: Odd"), "{one}");
    assert_eq!(run("status --table"), include_str!("fixtures/table.txt"));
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
    node.run_on_fixture("status c").fails(69, "not running");
}

#[test]
fn metrics_keep_their_names_and_satisfy_promtool() {
    let node = Node::new();
    assert_eq!(node.run_on_fixture("metrics").ok(), include_str!("fixtures/metrics.prom"));
    node.run_on_fixture("metrics --output out.prom").ok();
    let file = fs::File::open(node.path("out.prom")).unwrap();
    assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o644);
    assert!(file.metadata().unwrap().len() > 0);
    let promtool =
        Command::new("promtool").args(["check", "metrics"]).stdin(Stdio::from(file)).status();
    assert!(promtool.expect("this test needs promtool").success());

    node.run("metrics rct0 --output out.prom").fails(69, "not running");
    let stale = fs::read_to_string(node.path("out.prom")).unwrap();
    assert!(stale.ends_with("rctun_up{interface=\"rct0\"} 0\n") && stale.lines().count() == 3);
}

#[test]
fn wait_ends_when_its_peers_are_up_and_says_what_is_not() {
    let node = Node::new();
    node.run_on_fixture("wait rct0 --peer b").ok();
    node.run_on_fixture("wait rct0 --any").ok();
    node.run_on_fixture("wait rct0 --count 1").ok();
    node.run_on_fixture("wait rct0 --count 2 --timeout 0").fails(75, "is down");
    node.run_on_fixture("wait rct0 --count 3").fails(64, "has only 2 peers");
    node.run_on_fixture("wait rct0 --peer c").fails(64, "no peer \"c\"");
    node.run_on_fixture("wait rct0 --timeout 0.1").fails(75, "is down (two\\nlines");
    node.run("wait rct0 --timeout 0").fails(75, "not running");
    node.run("wait rct0 --timeout nan").fails(64, "number of seconds");

    let mut asked = 0;
    let later = node.run_against("wait rct0", |_| {
        asked += 1;
        let mut status = fixture();
        status.peers.truncate(if asked < 3 { 2 } else { 1 });
        Response::Status(Box::new(status))
    });
    later.ok();
    assert_eq!(asked, 3);
}

#[test]
fn init_writes_two_nodes_that_fit_and_overwrites_nothing() {
    let (a, b) = (Node::new(), Node::new());
    let first = "init --address 198.51.100.1/24,2001:db8::1/64 --endpoint 192.0.2.1 \
                 --peer b.example=198.51.100.2,2001:db8::2@192.0.2.2";
    let steps = a.run(first).ok();
    let key = read_keys(&a.path("rct0.key")).unwrap();
    assert!(!steps.contains(&key[0].encode()));
    a.run(first).fails(73, "nothing is overwritten");
    assert_eq!(read_keys(&a.path("rct0.key")).unwrap(), key);

    let second = steps.lines().find_map(|line| line.strip_prefix("  rctun ")).unwrap();
    let second = second.replace(a.0.path().to_str().unwrap(), ".") + " --endpoint 192.0.2.2";
    b.run(&second).fails(78, "copy the key");
    fs::copy(a.path("rct0.key"), b.path("rct0.key")).unwrap();
    b.run(&second).ok();
    assert!(b.run("check rct0").ok().contains("198.51.100.2/24, 2001:db8::2/64), 1 peer, 1 key"));
    let peer = &Config::load(&b.path("rct0.toml")).unwrap().peers[0];
    assert_eq!(peer.endpoints, ["192.0.2.1".parse().unwrap()]);
    assert_eq!(format!("{:?}", peer.allowed_ips), "[198.51.100.1/32, 2001:db8::1/128]");
}

#[test]
fn init_joins_a_cluster_and_prints_the_command_for_the_other_nodes() {
    for (flags, others) in [
        ("--address 198.51.100.1/24", "--address ITS-ADDRESS/24"),
        (
            "--address 198.51.100.0/24 --host-from absent0",
            "--address 198.51.100.0/24 --host-from absent0",
        ),
    ] {
        let node = Node::new();
        let steps = node.run(&format!("init {flags} --join 192.0.2.1,b.example")).ok();
        let expected =
            format!("rctun init rct0 {others} --join 192.0.2.1 --join b.example --key-file /");
        assert!(steps.contains(&expected), "{steps}");
        assert!(node.run("check rct0").ok().contains("0 peers and a cluster, 1 key"));
        assert_eq!(Config::load(&node.path("rct0.toml")).unwrap().cluster.unwrap().join.len(), 2);
    }
}

#[test]
fn init_requires_encryption_unless_told_otherwise_and_passes_that_on() {
    for (flag, mode) in [
        ("", "require"),
        ("--encrypt", "require"),
        ("--encrypt prefer", "prefer"),
        ("--encrypt off", "off"),
    ] {
        let (first, second) = (Node::new(), Node::new());
        let steps =
            first.run(&format!("init --address 198.51.100.1/24 {flag} --join 192.0.2.1")).ok();
        let command = steps.lines().find_map(|line| line.strip_prefix("  rctun ")).unwrap();
        second.run(&command.replace("ITS-ADDRESS", "198.51.100.2")).ok();
        for node in [first, second] {
            let config = Config::load(&node.path("rct0.toml")).unwrap();
            assert_eq!(config.interface.encrypt.name(), mode, "{flag}");
        }
    }
}

#[test]
fn init_with_bad_flags_writes_nothing() {
    let node = Node::new();
    let with = |peer| node.run(&format!("init --address 198.51.100.1/24 --peer {peer}"));
    with("192.0.2.2").fails(64, "ADDRESS@ENDPOINT");
    with("198.51.100.1@192.0.2.2").fails(64, "own address");
    with("198.51.100.2@198.51.100.1").fails(64, "the tunnel itself");
    with("198.51.100.2@198.51.100.9").fails(64, "the tunnel itself");
    assert_eq!(fs::read_dir(node.0.path()).unwrap().count(), 0);
}

#[test]
fn genkey_makes_new_private_keys() {
    let node = Node::new();
    assert_ne!(node.run("genkey").ok(), node.run("genkey").ok());
    node.run("genkey key").ok();
    assert_eq!(read_keys(&node.path("key")).unwrap().len(), 1);
    node.run("genkey key").fails(73, "nothing is overwritten");
}

#[test]
fn reload_reports_the_outcome_and_hands_a_service_its_files() {
    let node = Node::new();
    let reloaded = || Response::Reloaded { needs_restart: vec!["tuning.lanes".into()] };
    node.run_against("reload rct0", |_| reloaded()).fails(0, "restart: tuning.lanes");
    node.run_against("reload rct0", |_| Response::Denied).fails(77, "only root");
    let failed = |_| Response::Failed { error: "no good".into() };
    node.run_against("reload rct0", failed).fails(78, "no good (nothing was changed)");

    let text = "[interface]\nname = 'rct0'\naddress = '198.51.100.1'\nkey-file = 'key'\n";
    fs::write(node.path("unit.toml"), text).unwrap();
    node.run("genkey key").ok();
    node.run("hand-over unit").ok();
    for line in ["reload unit", "reload rct0"] {
        let run = node.run_against(line, |request| {
            let Request::Reload { snapshot: Some(sent) } = request else { return Response::Denied };
            assert_eq!(sent.load().unwrap().keys, read_keys(&node.path("key")).unwrap());
            reloaded()
        });
        assert_eq!(run.ok(), "rct0 reloaded\n");
    }
    fs::write(node.path("unit.toml"), format!("{text}mtu = 1")).unwrap();
    node.run_against("reload rct0", |_| reloaded()).fails(78, "unit.toml:5: interface.mtu");
}

#[test]
fn check_refuses_what_the_daemon_would() {
    let node = Node::new();
    let check = |rest: &str| {
        let text = format!("[interface]\naddress = '198.51.100.1/24'\n{rest}");
        fs::write(node.path("x.toml"), text).unwrap();
        node.run("check x")
    };
    assert!(
        check("key-file = false").ok().contains("interface x (198.51.100.1/24), 0 peers, no key")
    );
    check("").fails(78, "`rctun genkey FILE` and name that file here, or set key-file = false");
    check("mtu = 1").fails(78, "x.toml:3: interface.mtu");
    check("key-file = 'none'").fails(78, "no such file");
    let looping =
        "key-file = false\n[peer.b]\nendpoint = '198.51.100.2'\nallowed-ips = '198.51.100.2'";
    check(looping).fails(78, "into the tunnel itself");
}

#[test]
fn every_command_and_flag_is_in_the_manual() {
    let (node, manual) = (Node::new(), include_str!("../docs/commands.md"));
    let help = node.run("--help").ok();
    let listed = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let names: Vec<_> = listed.map_while(|line| line.split_whitespace().next()).collect();
    assert!(names.contains(&"status"), "{help}");
    for name in names.into_iter().filter(|name| *name != "help") {
        let section = manual.split("\n### ").find(|text| text.starts_with(&format!("{name}\n")));
        let section = section.unwrap_or_else(|| panic!("docs/commands.md lacks {name}"));
        let help = node.run(&format!("{name} --help")).ok();
        let flags = help.split(|c: char| !c.is_alphanumeric() && c != '-');
        for flag in flags.filter(|w| w.starts_with("--") && !["--help", "--log-level"].contains(w))
        {
            assert!(section.contains(flag), "docs/commands.md lacks {name} {flag}");
        }
    }
}
