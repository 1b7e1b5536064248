//! The commands as a user runs them, against a control socket that answers from a fixture.

mod hosts;
mod init;
mod metrics;
mod peers;
mod status;

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use rctun::config::read_keys;
use rctun::daemon::socket::{Request, Response, Server};
use rctun::daemon::status::{Cluster, Peer, PeerState, Status};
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

    fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_rctun"));
        command
            .args(line.split_whitespace())
            .current_dir(self.0.path())
            .env_clear()
            .env("RCTUN_CONFIG_DIR", self.0.path())
            .env("RCTUN_RUNTIME_DIR", self.0.path())
            .env("STATE_DIRECTORY", self.0.path())
            .env("RCTUN_HANDOVER", self.path("unit.handover"));
        command
    }

    fn run(&self, line: &str) -> Run {
        let output = self.command(line).output().unwrap();
        let [out, err] =
            [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
        Run { code: output.status.code().unwrap(), out, err }
    }

    /// Runs a command while `answer` serves the socket of rct0.
    fn run_against(&self, line: &str, answer: impl FnMut(Request) -> Response) -> Run {
        self.while_serving(|| self.run(line), answer)
    }

    fn while_serving<T: Send>(
        &self,
        client: impl FnOnce() -> T + Send,
        mut answer: impl FnMut(Request) -> Response,
    ) -> T {
        let mut server = Server::bind_at(self.path("rct0.sock")).unwrap();
        thread::scope(|scope| {
            let command = scope.spawn(client);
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
        self.run_on(line, &fixture())
    }

    fn run_on(&self, line: &str, status: &Status) -> Run {
        self.run_against(line, |_| Response::Status(Box::new(status.clone())))
    }
}

fn fixture() -> Status {
    serde_json::from_str(include_str!("../fixtures/status.json")).unwrap()
}

/// The node "own", with an idle member for each name. Their addresses count from 198.51.100.2.
fn cluster_of<T: ToString>(names: impl IntoIterator<Item = T>) -> Status {
    let member = |(number, name): (u32, T)| {
        let address = std::net::Ipv4Addr::from_bits(0xc633_6402 + number).into();
        Peer {
            name: name.to_string(),
            member: true,
            state: PeerState::Idle,
            addresses: vec![address],
            allowed_ips: vec![address.into()],
            ..Peer::default()
        }
    };
    let cluster = Some(Cluster { name: "own".into(), ..Cluster::default() });
    Status { cluster, peers: (0..).zip(names).map(member).collect(), ..fixture() }
}

#[test]
fn wait_ends_when_its_peers_are_up_and_says_what_is_not() {
    let node = Node::new();
    node.run_on_fixture("wait rct0 --peer b").ok();
    node.run_on_fixture("wait rct0 --any").ok();
    node.run_on_fixture("wait rct0 --count 1").ok();
    node.run_on_fixture("wait rct0 --count 2 --timeout 0").fails(75, "is down");
    node.run_on_fixture("wait rct0 --count 3").fails(64, "has only 2 peers");
    node.run_on_fixture("wait rct0 --peer c")
        .fails(64, "no peer has the name or tunnel address \"c\"");
    node.run_on_fixture("wait rct0 --timeout 0.1")
        .fails(75, "after 0.1 s: peer Odd \"name\" \\ é is down (two\\nlines");
    node.run("wait rct0 --timeout 0").fails(75, "error: no daemon is running for rct0");
    node.run_on_fixture("wait --peer 198.51.100.2").ok();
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
    let reloaded = || Response::Reloaded {
        changed: Some(vec!["the keys".into()]),
        needs_restart: vec!["tuning.lanes".into()],
    };
    let same = |_| Response::Reloaded { changed: Some(Vec::new()), needs_restart: Vec::new() };
    assert_eq!(node.run_against("reload", same).ok(), "rct0 reloaded, and nothing has changed\n");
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
        assert_eq!(run.ok(), "rct0 reloaded; changed: the keys\n");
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
fn a_command_takes_the_only_configuration() {
    let node = Node::new();
    node.run("check").fails(64, "has no configuration");
    let text = "[interface]\nname = 'rct7'\naddress = '198.51.100.1/24'\nkey-file = false";
    fs::write(node.path("one.toml"), text).unwrap();
    assert!(node.run("check").ok().contains("interface rct7"));
    node.run("wait --timeout 0").fails(75, "no daemon is running for rct7");
    node.run("reload").fails(69, "systemctl start rctun@one`");
    fs::write(node.path("two.toml"), text).unwrap();
    for command in ["check", "run", "down", "wait"] {
        node.run(command).fails(64, "name one of one, two");
    }
}

#[test]
fn every_command_and_flag_is_in_the_manual() {
    let (node, manual) = (Node::new(), include_str!("../../docs/commands.md"));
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
