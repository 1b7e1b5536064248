use std::fs;
use std::os::unix::fs::PermissionsExt;

use proptest::prelude::*;

use super::*;

const HEAD: &str = "[interface]\naddress = \"198.51.100.1/24\"\n";
const PEER: &str = "[peer.b]\nendpoint = \"192.0.2.2\"\nallowed-ips = \"198.51.100.2\"\n";

/// Unless `text` names a key, a drop-in goes without one.
fn parse_text(text: &str) -> Result<Config, Error> {
    let file = |path: &str, text: &str| Text { path: path.into(), text: text.into() };
    let drop_ins = vec![file("no-key.toml", "interface.key-file = false")];
    Files { main: file("rct0.toml", text), drop_ins, skipped: Vec::new() }.parse()
}

fn parse(rest: &str) -> Result<Config, Error> {
    parse_text(&format!("{HEAD}{rest}"))
}

#[track_caller]
fn assert_says(error: impl ToString, parts: &[&str]) {
    let error = error.to_string();
    for part in parts {
        assert!(error.contains(part), "{part:?} is not in: {error}");
    }
}

fn write(path: &Path, content: impl AsRef<[u8]>, mode: u32) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, content).unwrap();
    fs::set_permissions(path, PermissionsExt::from_mode(mode)).unwrap();
}

#[test]
fn unset_keys_take_their_defaults() {
    let config = parse("").unwrap();
    let address = "198.51.100.1/24".parse().unwrap();
    assert_eq!(config.interface, Interface::new("rct0".into(), vec![address]));
    assert_eq!((config.peers, config.tuning), (vec![], Tuning::default()));
}

#[test]
fn bom_crlf_lists_and_prefix_lengths_change_nothing() {
    let plain = parse(PEER).unwrap();
    let windows = format!("\u{feff}{HEAD}{PEER}").replace('\n', "\r\n");
    assert_eq!(parse_text(&windows).unwrap(), plain);
    let long = "[peer.b]\nendpoint = ['192.0.2.2']\nallowed-ips = ['198.51.100.2/32']";
    assert_eq!(parse(long).unwrap(), plain);
}

#[test]
fn endpoints_take_every_usual_form() {
    let v6 = Host::Address("2001:db8::2".parse().unwrap());
    let v4 = Host::Address("192.0.2.2".parse().unwrap());
    for (text, host, port) in [
        ("2001:db8::2", v6.clone(), None),
        ("[2001:db8::2]", v6.clone(), None),
        ("[2001:DB8::2]:99", v6, Some(99)),
        ("192.0.2.2:99", v4, Some(99)),
        ("Node-b.example.", Host::Name("Node-b.example.".into()), None),
        ("b:4755", Host::Name("b".into()), Some(4755)),
    ] {
        let endpoint: Endpoint = text.parse().unwrap();
        assert_eq!(endpoint, Endpoint { host, port });
        assert_eq!(endpoint.to_string().parse(), Ok(endpoint));
    }
    for text in [
        "",
        "192.0.2",
        "192.0.2.256",
        "b:0",
        "b:65536",
        "b:+1",
        "[b]",
        "a b",
        "::",
        "fe80::1",
        "fe80::1%",
        "::1%eth0",
        "[fe80::1]%eth0",
    ] {
        assert!(text.parse::<Endpoint>().is_err(), "{text}");
    }
}

#[test]
fn peer_names_keep_dots_and_capitals() {
    let titles = ["Node", "Node.Rack1.example", "\"node.example\""];
    let peer = |(n, title)| {
        format!("[peer.{title}]\nendpoint = '192.0.2.{n}'\nallowed-ips = '198.51.100.{n}'\n")
    };
    let config = parse(&(2..).zip(titles).map(peer).collect::<String>()).unwrap();
    let names: Vec<_> = config.peers.iter().map(|peer| peer.name.as_str()).collect();
    assert_eq!(names, ["Node", "Node.Rack1.example", "node.example"]);
}

#[test]
fn the_own_entry_is_skipped_but_a_covering_prefix_is_not() {
    let own = "[peer.a]\nallowed-ips = ['198.51.100.1', '203.0.113.0/24']\n";
    assert_eq!(parse(&format!("{own}{PEER}")).unwrap(), parse(PEER).unwrap());
    let hub = "[peer.hub]\nendpoint = '192.0.2.2'\nallowed-ips = '0.0.0.0/0'";
    assert_eq!(parse(hub).unwrap().peers.len(), 1);
}

#[test]
fn a_mistake_names_its_place_and_its_fix() {
    let cases: &[(&str, &[&str])] = &[
        ("mtu = 1500.7", &["rct0.toml:3: interface.mtu", "576 to 65520", "1500.7"]),
        ("mtu = '1500'", &["without quotes"]),
        ("mtu = 99999999999999999999999", &["576 to 65520"]),
        ("mtu = 1_0x\u{1b}c", &["found 10x\\u{1b}c"]),
        ("broadcast = 'on'", &["true or false"]),
        ("broadcast = 1", &["true or false"]),
        ("transport = 'RDMA'", &["\"rdma\" or \"tcp\" or \"auto\"", "did you mean \"rdma\""]),
        ("mut = 1500", &["rct0.toml:3", "did you mean \"mtu\""]),
        ("KeyFile = 'a'", &["did you mean \"key-file\""]),
        ("lanes = 2", &["belongs under [tuning]"]),
        ("zzz = 2", &["use one of address, host-from"]),
        ("[peers.b]", &["did you mean \"peer\""]),
        ("[[peer]]", &["[peer.NAME]"]),
        ("[peer]\nendpoint = 'b'", &["[peer.NAME]"]),
        ("[peer.b]\nAllowedIPs = 'x'", &["did you mean \"allowed-ips\""]),
        ("[peer.b]\nendpoint = 192.0.2.2", &["rct0.toml:4: endpoint", "quotes"]),
        ("[peer.b]", &["rct0.toml:3: peer.b.allowed-ips: missing"]),
        ("[peer.\"a\\nb\"]", &["\"a\\nb\" is not a peer name"]),
        ("[peer.a.b]\nendpoint = 'x'\n[peer.'a.b']\nendpoint = 'y'", &["already set"]),
        ("[peer.b]\nallowed-ips = '198.51.100.2'", &["peer.b.endpoint: missing", "key-file"]),
        ("[peer.b]\nallowed-ips = '198.51.100.2/24'", &["198.51.100.2/32", "198.51.100.0/24"]),
        ("[peer.b]\nallowed-ips = '198.51.100.2, 2001:db8::2'", &["write a list"]),
        ("[peer.b]\nallowed-ips = '198.51.100.010/32'", &["not an address"]),
        ("[peer.b]\nallowed-ips = '198.51.100.2/33'", &["0 to 32"]),
        ("[peer.b]\nallowed-ips = ['::2', '::2/128']", &["listed twice"]),
        ("[peer.b]\nallowed-ips = '::2'\nendpoint = '198.51.100.1'", &["the tunnel itself"]),
        ("[peer.b]\nallowed-ips = '::2'\nendpoint = 'b:65535'\ntransport = 'auto'", &["65536"]),
        ("mtu = 1279\n[peer.b]\nallowed-ips = '2001:db8::2'", &["at least 1280"]),
        ("port = 4756", &["interface.port", "differ"]),
        ("listen = '0.0.0.0'", &["every address"]),
        ("listen = '198.51.100.1'", &["the tunnel itself"]),
        ("name = '../x'", &["cannot name an interface"]),
        ("table = 255", &["\"main\", \"off\""]),
        ("[tuning]\nfragment-size = 5000", &["multiple of 4096"]),
        ("[tuning]\nstall-timeout = nan", &["0.5 to 3600"]),
        ("[tuning]\nstall-timeout = 30", &["dead-timeout (30s) must be more"]),
        ("[tuning]\nkeepalive = false\ndead-timeout = 9", &["no effect"]),
    ];
    for (text, parts) in cases {
        assert_says(parse(text).expect_err(text), parts);
    }
}

#[test]
fn addresses_are_checked_together() {
    let error = |text: &str| Config::parse(&format!("[interface]\n{text}"), "rct0").unwrap_err();
    assert_says(error(""), &["interface.address: missing"]);
    assert_says(error("address = '2001:db8::1/64'\nmtu = 1279"), &["at least 1280"]);
    assert_says(error("address = ['198.51.100.1/24', '198.51.100.1/25']"), &["twice"]);
    assert_says(error("address = '224.0.0.1'"), &["one host"]);
    let second = format!("address = ['198.51.100.1', '198.51.100.2']\n{PEER}");
    assert_says(error(&second), &["own address"]);
    assert_says(Config::parse(HEAD, "a name too long!").unwrap_err(), &["the file's name"]);
}

#[test]
fn what_two_peers_share_names_both() {
    let prefix = parse(&format!("{PEER}[peer.c]\nendpoint = 'c'\nallowed-ips = '198.51.100.2/32'"));
    assert_says(prefix.unwrap_err(), &["toml:8: peer.c.allowed-ips", "peer b", "toml:5"]);
    let endpoint = format!("{PEER}[peer.c]\nendpoint = '192.0.2.2:4755'\nallowed-ips = '::3'");
    assert_says(parse(&endpoint).unwrap_err(), &["peer.c.endpoint", "peer b"]);
}

#[test]
fn size_depth_and_peers_are_bounded() {
    assert_says(parse(&"#".repeat(2 << 20)).unwrap_err(), &["2 MiB"]);
    for deep in [format!("mtu = {}", "[".repeat(100_000)), format!("{}a = 1", "a.".repeat(100_000))]
    {
        assert_says(parse(&deep).unwrap_err(), &["80 levels"]);
    }
    let peer = |n| format!("[peer.n{n}]\nendpoint = 'n{n}'\nallowed-ips = '2001:db8::{n:x}'\n");
    let peers = |count| parse(&(0..count).map(peer).collect::<String>());
    assert_eq!(peers(MAX_PEERS).unwrap().peers.len(), MAX_PEERS);
    assert_says(peers(MAX_PEERS + 1).unwrap_err(), &["there are 4097 peers", "at most 4096"]);
}

#[test]
fn drop_ins_merge_in_order_and_keep_their_names() {
    let folder = tempfile::tempdir().unwrap();
    let at = |name: &str| folder.path().join(name);
    write(&at("x.toml"), format!("{HEAD}mtu = 1400\nkey-file = 'k'\n{PEER}"), 0o644);
    write(&at("x.toml.d/20.toml"), "interface.mtu = 9000\npeer.b.transport = 'tcp'", 0o644);
    write(&at("x.toml.d/10.toml"), "interface.mtu = 2000", 0o644);
    write(&at("x.toml.d/30.toml~"), "rubbish", 0o644);
    let Config { interface, peers, .. } = Config::load(&at("x.toml")).unwrap();
    assert_eq!((interface.name.as_str(), interface.mtu), ("x", 9000));
    assert_eq!(interface.key_file, Some(at("k")));
    assert_eq!((peers[0].transport, peers[0].endpoints.len()), (Transport::Tcp, 1));
    assert_eq!(Files::read(&at("x.toml")).unwrap().skipped, [at("x.toml.d/30.toml~")]);

    write(&at("x.toml.d/40.toml"), "\n[tuning]\nlanes = 0", 0o644);
    assert_says(Config::load(&at("x.toml")).unwrap_err(), &["40.toml:3: tuning.lanes"]);
}

#[test]
fn what_is_not_a_text_file_is_refused_at_once() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("x.toml");
    assert_says(Config::load(&path).unwrap_err(), &["x.toml", "rctun init"]);
    nix::unistd::mkfifo(&path, nix::sys::stat::Mode::S_IRWXU).unwrap();
    assert_says(Config::load(&path).unwrap_err(), &["not a regular file"]);
    fs::remove_file(&path).unwrap();
    for (bytes, says) in [(&b"\xff\xfe[\0"[..], "UTF-16"), (b"\n# caf\xe9", "x.toml:2: not UTF-8")]
    {
        write(&path, bytes, 0o644);
        assert_says(Config::load(&path).unwrap_err(), &[says]);
    }
}

#[test]
fn an_argument_is_a_path_or_a_name() {
    assert_eq!(locate("rct0.1"), directory().join("rct0.1.toml"));
    assert_eq!(locate("rct0.toml"), Path::new("rct0.toml"));
    assert_eq!(locate("./rct0"), Path::new("./rct0"));
}

#[test]
fn key_files_are_strict_and_never_quoted() {
    let [a, b, c] = [1, 2, 3].map(|byte| Key([byte; 32]).encode());
    let keys = parse_keys(&format!("\u{feff}# old\r\n{a}\r\n\r\n  {b} # new\r\n")).unwrap();
    assert_eq!(keys, [Key([1; 32]), Key([2; 32])]);
    for (error, says) in [
        (parse_keys("# nothing").unwrap_err(), "no key"),
        (parse_keys(&a[..40]).unwrap_err(), "line 1 is not a key"),
        (parse_keys(&format!("{a}\n{a}")).unwrap_err(), "line 2 repeats"),
        (parse_keys(&format!("{b}\n{c}\n{a}")).unwrap_err(), "line 3 is a third"),
        (parse_keys(&Key([0; 32]).encode()).unwrap_err(), "zeros"),
        (parse(&format!("key-file = '{a}'")).unwrap_err(), "this is a key"),
        (parse(&format!("name = '{a}'")).unwrap_err(), "a secret key"),
        (Config::parse(&a, "x").unwrap_err(), "x.toml:1"),
    ] {
        assert!(!error.to_string().contains(&a[..8]), "{error}");
        assert_says(error, &[says]);
    }

    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("key");
    for mode in [0o644, 0o660, 0o602] {
        write(&path, &a, mode);
        assert_says(read_keys(&path).unwrap_err(), &["chmod 600"]);
    }
    write(&path, &a, 0o440);
    assert_eq!(read_keys(&path).unwrap(), [Key([1; 32])]);
    std::os::unix::fs::chown(&path, Some(65_534), None).expect("this test needs root");
    assert_says(read_keys(&path).unwrap_err(), &["chmod 600"]);
    write(&path, &a, 0o600);
    assert_eq!(read_keys(&path).unwrap(), [Key([1; 32])]);
}

#[test]
fn a_reload_takes_what_is_sent_for_its_own_file_only() {
    let folder = tempfile::tempdir().unwrap();
    let at = |name: &str| folder.path().join(name);
    let set_key = |byte| write(&at("key"), Key([byte; 32]).encode(), 0o600);
    for name in ["x.toml", "y.toml"] {
        write(&at(name), format!("{HEAD}key-file = 'key'"), 0o600);
    }
    set_key(1);
    let (source, first) = Source::open(&at("x.toml")).unwrap();
    assert_eq!(first.keys, [Key([1; 32])]);
    set_key(2);
    let [own, other] = ["x.toml", "y.toml"].map(|name| Snapshot::read(&at(name)).ok());
    set_key(3);
    assert_eq!(source.reload(own).unwrap().1.keys, [Key([2; 32])]);
    assert_eq!(source.reload(other).unwrap().1.keys, [Key([3; 32])]);
    fs::remove_file(at("key")).unwrap();
    assert_says(source.reload(None).unwrap_err(), &["no such file"]);
}

proptest! {
    #[test]
    fn any_damage_gives_a_config_or_a_placed_error(at in 0..100_usize, junk in "\\PC{0,6}|[\\[\\]\"'=.\n]{1,4}") {
        let mut text = format!("{HEAD}{PEER}");
        text.insert_str(at, &junk);
        if let Err(error) = Config::parse(&text, "rct0") {
            prop_assert!(error.to_string().contains("rct0.toml:"), "{}", error);
        }
    }
}

#[test]
fn a_link_local_endpoint_names_its_interface() {
    for (text, port) in [("fe80::2%eth0.7", None), ("[fe80::2%eth0.7]:5000", Some(5000))] {
        let endpoint: Endpoint = text.parse().unwrap();
        assert_eq!((endpoint.host.zone(), endpoint.port), (Some("eth0.7"), port));
        assert_eq!(endpoint.to_string(), text);
    }
}

#[test]
fn a_setting_that_only_a_setup_over_tcp_uses_needs_one() {
    for setting in [
        "devices = 'mlx5_0'",
        "gid-subnets = '192.0.2.0/24'",
        "pkey = 0x8001",
        "service-level = 3",
        "path-mtu = 1024",
    ] {
        assert!(parse(setting).unwrap_err().to_string().contains("without setup = \"tcp\""));
        assert!(parse(&format!("setup = 'tcp'\n{setting}")).is_ok());
    }
    for wrong in [
        "pkey = 0x8000",
        "pkey = '0x8001'",
        "service-level = 16",
        "path-mtu = 1500",
        "netns = 'a/b'",
    ] {
        let error = parse(&format!("setup = 'tcp'\n{wrong}")).unwrap_err().to_string();
        assert!(error.contains(":4: interface.") && error.contains("expected"), "{error}");
    }
}

#[test]
fn too_many_peers_are_counted() {
    let peer = |n: usize| format!("peer.p{n} = {{ allowed-ips = '2001:db8::1:{n:x}' }}\n");
    let text = String::from_iter((0..5000).map(peer)) + "[interface]\naddress = '198.51.100.1/24'";
    let error = Config::parse(&text, "rct0").unwrap_err().to_string();
    assert!(error.contains("there are 5000 peers, and an interface takes at most 4096"), "{error}");
}

#[test]
fn each_mistake_in_a_cluster_is_named_with_its_fix() {
    let own = "address = '198.51.100.1/24'\nkey-file = 'k'";
    let nine = Vec::from_iter((1..10).map(|n| format!("198.51.100.{n}/24")));
    for (interface, cluster, parts) in [
        ("address = '198.51.100.1/24'", "join = []", &["key-file", "genkey"][..]),
        (own, "", &[":4: cluster.join", "missing"]),
        (own, "join = '198.51.100.2'", &["cluster.join", "the tunnel itself"]),
        (own, "join = 'fe80::1%ib0'", &["link-local", "[peer.NAME]"]),
        (own, "join = []\nname = \"a\\nb\"", &["cluster.name", "control characters"]),
        (own, "join = []\nidle-timeout = 0.5", &["at least 1 second"]),
        (own, "join = []\nadvertise = '198.51.100.8/29'", &["interface.floating"]),
        (own, "join = []\nhost-from = 'ib0'", &["belongs under [interface]"]),
        (own, "join = []\nacept = []", &["did you mean \"accept\""]),
        ("address = '198.51.100.1'\nkey-file = 'k'", "join = []", &["no room for members"]),
        ("address = '198.51.100.0/24'\nkey-file = 'k'", "join = []", &["set host-from"]),
        (&format!("address = {nine:?}\nkey-file = 'k'"), "join = []", &["the most is 8"]),
        (&format!("{own}\nhost-from = 'ib0'"), "join = []", &["198.51.100.1/24 is no network"]),
        (&format!("{own}\nhost-from = '192.0.2.1'"), "join = []", &["name of an interface"]),
        (&format!("{own}\nhost-from = 'rct0'"), "join = []", &["that is the tunnel"]),
    ] {
        let text = format!("[interface]\n{interface}\n[cluster]\n{cluster}");
        assert_says(Config::parse(&text, "rct0").unwrap_err(), parts);
    }
}

#[test]
fn encrypt_needs_a_key_and_a_peer_takes_the_interfaces_unless_it_has_its_own() {
    assert_says(parse("encrypt = 'prefer'").unwrap_err(), &["interface.encrypt", "key-file"]);
    assert_says(
        parse(&format!("{PEER}encrypt = 'require'")).unwrap_err(),
        &["peer.b.encrypt", "key-file"],
    );
    assert_says(parse("encrypt = true").unwrap_err(), &["\"off\" or \"prefer\" or \"require\""]);
    let of_peer = |own| {
        parse(&format!("key-file = 'k'\nencrypt = 'require'\n{PEER}{own}")).unwrap().peers[0]
            .encrypt
    };
    assert_eq!([of_peer(""), of_peer("encrypt = 'off'")], [Encrypt::Require, Encrypt::Off]);
}

#[test]
fn a_key_means_prefer_unless_encrypt_says_otherwise() {
    let of = |more| {
        let config = parse(&format!("key-file = 'k'\n{more}\n{PEER}")).unwrap();
        (config.interface.encrypt, config.peers[0].encrypt, config.encrypts())
    };
    assert_eq!(of(""), (Encrypt::Prefer, Encrypt::Prefer, true));
    assert_eq!(of("encrypt = 'off'"), (Encrypt::Off, Encrypt::Off, false));
    let one_peer = format!("key-file = 'k'\nencrypt = 'off'\n{PEER}encrypt = 'require'");
    assert!(parse(&one_peer).unwrap().encrypts());
}

#[test]
fn going_without_a_key_has_to_be_said() {
    let alone = |rest: &str| Config::parse(&format!("{HEAD}{rest}"), "rct0");
    let both_ways =
        ["rct0.toml:1: interface.key-file: missing", "rctun genkey", "key-file = false"];
    assert_says(alone(PEER).unwrap_err(), &both_ways);
    let keyless = alone(&format!("key-file = false\n{PEER}")).unwrap();
    assert_eq!((keyless.encrypts(), keyless.interface.key_file), (false, None));
    assert_says(alone("key-file = true").unwrap_err(), &["a path in quotes, or false"]);
    for needs_a_key in ["encrypt = 'prefer'", "[cluster]\njoin = []"] {
        for choice in ["", "key-file = false"] {
            let error = alone(&format!("{choice}\n{needs_a_key}")).unwrap_err().to_string();
            assert!(error.contains("needs a key") && !error.contains("false"), "{error}");
        }
    }
}

#[test]
fn a_key_wins_over_false_in_any_other_file() {
    let folder = tempfile::tempdir().unwrap();
    let at = |name: &str| folder.path().join(name);
    let key = format!("key-file = '{}'", at("k").display());
    for (main, drop_in) in [(key.as_str(), "key-file = false"), ("key-file = false", &key)] {
        write(&at("x.toml"), format!("{HEAD}{main}"), 0o644);
        write(&at("x.toml.d/10.toml"), format!("[interface]\n{drop_in}"), 0o644);
        assert_eq!(Config::load(&at("x.toml")).unwrap().interface.key_file, Some(at("k")));
    }
}

#[test]
fn migrating_adds_a_drop_in_only_where_the_choice_of_a_key_is_missing() {
    let folder = tempfile::tempdir().unwrap();
    let at = |name: &str| folder.path().join(name);
    write(&at("x.toml.d/key.toml"), "interface.key-file = 'k'", 0o644);
    for (name, rest) in [("x.toml", PEER), ("y.toml", "key-file = false"), ("z.toml", "mtu = 1")] {
        write(&at(name), format!("{HEAD}{rest}"), 0o644);
        assert_eq!(migrate(&at(name)).unwrap(), None, "{name}");
    }

    let text = format!("\u{feff}{HEAD}{PEER}").replace('\n', "\r\n");
    write(&at("rct0.toml"), &text, 0o644);
    assert_eq!(migrate(&at("rct0.toml")).unwrap(), Some(at("rct0.toml.d/00-no-key.toml")));
    assert_eq!(Config::load(&at("rct0.toml")), parse(PEER));
    assert_eq!(fs::read_to_string(at("rct0.toml")).unwrap(), text);
    assert_eq!(migrate(&at("rct0.toml")).unwrap(), None);

    write(&at("rct0.toml.d/00-no-key.toml"), "interface.mtu = 9000", 0o644);
    assert_says(migrate(&at("rct0.toml")).unwrap_err(), &["in the way"]);
}
