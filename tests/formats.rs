//! Pins the formats that other people's files and programs depend on, and keeps the manual whole.

use std::time::Duration;

use rctun::cluster::Contact;
use rctun::config::*;
use rctun::config::{PortName, PortSettings};
use rctun::daemon::remembered;
use rctun::daemon::status::Status;
use serde_json::Value;

const EVERY_KEY: &str = include_str!("fixtures/every-key.toml");
const CLUSTER: &str = include_str!("fixtures/cluster.toml");
const GID_SUBNETS: &str = include_str!("fixtures/gid-subnets.toml");
const ETHERNET: &str = include_str!("fixtures/ethernet.toml");
const EXAMPLES: [&str; 3] = [
    include_str!("../etc/ethernet.toml"),
    include_str!("../etc/rct0.toml"),
    include_str!("../etc/cluster.toml"),
];

fn all<T: std::str::FromStr<Err: std::fmt::Debug>>(texts: &[&str]) -> Vec<T> {
    texts.iter().map(|text| text.parse().unwrap()).collect()
}

/// Opens a file that a release has read, as an upgrade leaves it.
fn upgraded(text: &str) -> Config {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("other.toml");
    std::fs::write(&path, text).unwrap();
    migrate(&path).unwrap();
    Config::load(&path).unwrap()
}

/// What [`EVERY_KEY`] means.
fn every_key() -> Config {
    let interface = Interface {
        name: "storage0".into(),
        addresses: all(&["198.51.100.1/24", "2001:db8::1/128"]),
        host_from: None,
        mode: Mode::Ip,
        bridge: None,
        identity: None,
        mtu: 9000,
        port: 5000,
        tcp_port: 5002,
        listen: vec![Host::Address([192, 0, 2, 1].into())],
        setup: Setup::Tcp,
        ports: PortSettings {
            devices: vec![
                PortName::Named("mlx5_0".into(), 2),
                PortName::Guid(0x0002_c903_00a1_b2c3),
            ],
            gid_subnets: Vec::new(),
            pkey: Some(1),
            service_level: 3,
            path_mtu: Some(2048),
        },
        netns: Some("/run/netns/blue".into()),
        transport: Transport::Auto,
        key_file: Some("/etc/rctun/cluster.key".into()),
        encrypt: Encrypt::Prefer,
        table: Some(100),
        broadcast: false,
        next_hops: false,
        source_check: false,
        floating: all(&["198.51.100.200/29", "2001:db8::f/128"]),
    };
    let peer = Peer {
        name: "B.example".into(),
        endpoints: all(&["192.0.2.2", "[2001:db8:1::2]:6000", "b.example"]),
        allowed_ips: all(&["198.51.100.2/32", "203.0.113.0/24"]),
        transport: Transport::Tcp,
        setup: Setup::RdmaCm,
        encrypt: Encrypt::Require,
    };
    let tuning = Tuning {
        lanes: Some(3),
        cpus: vec![2, 4],
        offload: false,
        packing: false,
        busy_poll: BusyPoll::Never,
        bulk: Bulk::Write,
        window: 128,
        send_buffers: 512,
        receive_buffers: 1000,
        fragment_size: 8192,
        scatter_entries: 6,
        tos: Some(104),
        ack_timeout: 20,
        keepalive: true,
        stall_timeout: Duration::from_millis(750),
        dead_timeout: Duration::from_secs(60),
    };
    Config { interface, peers: vec![peer], cluster: None, tuning }
}

#[test]
fn a_config_with_every_key_keeps_its_meaning() {
    assert_eq!(upgraded(EVERY_KEY), every_key());
}

#[test]
fn a_config_of_4b4b51e_keeps_its_meaning_with_its_key_and_without() {
    let text = include_str!("fixtures/every-key-4b4b51e.toml");
    let Config { interface, peers, tuning, .. } = every_key();
    let expected = |key_file, encrypt| Config {
        interface: Interface {
            key_file,
            encrypt,
            setup: Setup::RdmaCm,
            ports: PortSettings::default(),
            netns: None,
            next_hops: true,
            source_check: true,
            floating: Vec::new(),
            ..interface.clone()
        },
        peers: vec![Peer { encrypt, ..peers[0].clone() }],
        cluster: None,
        tuning: Tuning { ack_timeout: Tuning::default().ack_timeout, ..tuning.clone() },
    };
    assert_eq!(upgraded(text), expected(interface.key_file.clone(), Encrypt::Prefer));
    assert_eq!(upgraded(&text.replace("key-file", "#key-file")), expected(None, Encrypt::Off));
}

#[test]
fn a_config_of_a_cluster_keeps_its_meaning() {
    let config = upgraded(CLUSTER);
    let cluster = Cluster {
        join: all(&["192.0.2.1", "b.example:5000"]),
        name: Some("node 7".into()),
        advertise: all(&["203.0.113.0/25"]),
        accept: all(&["203.0.113.0/24", "2001:db8:b::/48"]),
        idle_timeout: Some(Duration::from_secs(60)),
    };
    assert_eq!(
        (config.interface.host_from.as_deref(), config.cluster),
        (Some("ib0"), Some(cluster))
    );
}

#[test]
fn a_config_of_ethernet_mode_keeps_its_meaning() {
    let Config { interface, peers, .. } = upgraded(ETHERNET);
    assert_eq!((interface.mode, interface.bridge.as_deref()), (Mode::Ethernet, Some("br0")));
    assert_eq!(
        (interface.identity().to_string(), interface.addresses),
        ("198.51.100.1".into(), vec![])
    );
    assert_eq!(
        Vec::from_iter(peers.into_iter().map(|it| it.allowed_ips)),
        [all(&["198.51.100.2/32"])]
    );
    let converted = EVERY_KEY.replace("[interface]", "[interface]\nmode = 'ethernet'");
    assert_eq!(Config::parse(&converted, "other").unwrap().interface.mtu, 9000);
}

#[test]
fn a_config_with_gid_subnets_keeps_its_meaning() {
    let subnets = upgraded(GID_SUBNETS).interface.ports.gid_subnets;
    assert_eq!(subnets, all(&["192.0.2.0/24", "2001:db8:f0::/48"]));
}

#[test]
fn keys_that_do_not_go_with_the_mode_are_refused() {
    for (old, new, words) in [
        ("mode = \"ethernet\"", "", "bridge: needs interface.mode"),
        ("[interface]", "[interface]\naddress = '198.51.100.1/24'", "put it on the bridge"),
        ("[interface]", "[interface]\nmtu = 9000", "mtu: is taken from the bridge"),
        ("identity = \"198.51.100.1\"", "", "interface.identity: missing"),
        ("identity = \"198.51.100.2\"", "", "peer.b.identity: missing"),
        ("100.2\"", "100.2/24\"", "without a prefix length"),
        (
            "[peer.b]",
            "[peer.c]\nendpoint = '192.0.2.3'\nidentity = '198.51.100.2'\n[peer.b]",
            "identity: 198.51.100.2/32 is already given",
        ),
    ] {
        let error =
            Config::parse(&ETHERNET.replacen(old, new, 1), "other").unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
    }
}

#[test]
fn a_key_file_keeps_its_meaning() {
    let keys = parse_keys(include_str!("fixtures/rotation.keys"));
    assert_eq!(keys, Ok(vec![Key([1; 32]), Key([2; 32])]));
}

/// New fields may appear, and no old one may go or change.
fn assert_keeps(now: &Value, pinned: &Value, path: &str) {
    match pinned {
        Value::Object(fields) => fields.iter().for_each(|(name, field)| {
            let path = format!("{path}.{name}");
            assert_keeps(now.get(name).unwrap_or_else(|| panic!("{path} is gone")), field, &path);
        }),
        Value::Array(items) => {
            items.iter().enumerate().for_each(|(at, item)| assert_keeps(&now[at], item, path));
        }
        _ => assert_eq!(now, pinned, "{path}"),
    }
}

#[test]
fn status_json_keeps_every_field() {
    let text = include_str!("fixtures/status.json");
    let now = serde_json::to_value(serde_json::from_str::<Status>(text).unwrap()).unwrap();
    assert_keeps(&now, &serde_json::from_str(text).unwrap(), "status");
}

#[test]
fn every_key_is_in_the_manual_the_example_and_the_fixture() {
    let manual = include_str!("../docs/configuration.md");
    for (table, keys) in [
        ("interface", INTERFACE_KEYS),
        ("peer.NAME", PEER_KEYS),
        ("cluster", CLUSTER_KEYS),
        ("tuning", TUNING_KEYS),
    ] {
        let title = format!("`[{table}]`");
        let section = manual.split("\n## ").find(|text| text.starts_with(&title)).unwrap();
        let headings = section.lines().filter_map(|line| line.strip_prefix("### "));
        assert_eq!(headings.collect::<Vec<_>>(), keys, "docs/configuration.md, {title}");
        for key in keys {
            let sets = |line: &str| line.trim_start_matches('#').starts_with(&format!("{key} = "));
            assert!(EXAMPLES.concat().lines().any(sets), "{key} is not in an example");
            assert!(
                [EVERY_KEY, CLUSTER, ETHERNET, GID_SUBNETS].concat().lines().any(sets),
                "{key} is not in a fixture"
            );
        }
    }
}

#[test]
fn the_examples_show_the_true_defaults() {
    EXAMPLES.into_iter().for_each(assert_shows_the_true_defaults);
}

fn assert_shows_the_true_defaults(example: &str) {
    let has_no_default = ["#lanes", "#tos", "#pkey", "#path-mtu", "#netns", "#name = \"node"];
    let uncommented = example.lines().map(|line| match line.strip_prefix('#') {
        Some(setting) if setting.starts_with(char::is_alphabetic) => {
            if has_no_default.iter().any(|key| line.starts_with(key)) { "" } else { setting }
        }
        _ => line,
    });
    let uncommented = uncommented.collect::<Vec<_>>().join("\n");
    let example = Config::parse(example, "rct0").unwrap();
    assert_eq!(Config::parse(&uncommented, "rct0"), Ok(example));
}

#[test]
fn remembered_members_open_only_whole_and_under_their_own_join_list() {
    let text = include_str!("fixtures/rct0.members");
    let sockets = ["192.0.2.2:4755", "[2001:db8::2]:4755"].map(|it| it.parse().unwrap()).into();
    let contact = Contact { identity: [198, 51, 100, 2].into(), join_digest: 8, sockets };
    assert_eq!(remembered::parse(text, 7), [contact]);
    assert_eq!(remembered::parse(text, 8), []);
    for damaged in ["", &text[..text.len() / 2], &text.replace(r#""format":1"#, r#""format":2"#)] {
        assert_eq!(remembered::parse(damaged, 7), []);
    }
}
