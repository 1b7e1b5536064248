//! `rctun init`.

use rctun::config::Config;

use super::*;

#[test]
fn init_writes_two_nodes_that_fit_and_overwrites_nothing() {
    let (a, b) = (Node::new(), Node::new());
    let first = "init --address 198.51.100.1/24,2001:db8::1/64 --endpoint 192.0.2.1 \
                 --peer b.example=198.51.100.2,2001:db8::2@192.0.2.2";
    let steps = a.run(first).ok();
    let key = read_keys(&a.path("rct0.key")).unwrap();
    assert!(!steps.contains(&key[0].encode()));
    assert!(a.run(first).ok().starts_with("Kept "));
    let other = a.run(&format!("{first} --encrypt off"));
    assert!(other.out.contains("-encrypt = \"require\"\n+encrypt = \"off\"\n"), "{}", other.out);
    other.fails(73, "nothing is overwritten");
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
        let steps =
            node.run(&format!("init {flags} --endpoint 192.0.2.1 --join 192.0.2.1,b.example")).ok();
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
        let steps = first
            .run(&format!(
                "init --address 198.51.100.1/24 {flag} --endpoint 192.0.2.1 --join 192.0.2.1"
            ))
            .ok();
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
fn only_the_first_node_in_join_makes_the_key() {
    let node = Node::new();
    let join = "init --address 198.51.100.2/24 --endpoint 192.0.2.2 --join 203.0.113.77,192.0.2.2";
    node.run(join).fails(78, "name it with --key-file");
    assert_eq!(fs::read_dir(node.0.path()).unwrap().count(), 0);
    node.run("genkey rct0.key").ok();
    node.run(join).ok();
    fs::remove_file(node.path("rct0.key")).unwrap();
    node.run(join).fails(78, "copy the key");
}

#[test]
fn a_second_init_keeps_the_port_that_the_first_chose() {
    let node = Node::new();
    node.run("init first --address 198.51.100.1/24 --endpoint 192.0.2.1").ok();
    let second = "init second --address 203.0.113.1/24 --endpoint 192.0.2.1";
    node.run(second).ok();
    fs::remove_file(node.path("first.toml")).unwrap();
    assert!(node.run(second).ok().contains("--port 4759"));
}
