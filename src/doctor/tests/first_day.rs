//! What a new user's host has that the lab's do not.

use super::*;

fn with_address_on(
    tree: &Tree,
    interfaces: &[(&str, &str)],
    instances: &[Instance],
) -> Vec<Finding> {
    let addresses =
        interfaces.iter().map(|(name, net)| HostAddress::new(net.parse().unwrap(), name, 0));
    examine(&Machine { addresses: addresses.collect(), ..tree.machine() }, instances)
}

#[test]
fn a_virtual_function_without_a_guid_is_named_with_its_cure() {
    let tree = Tree::roce();
    assert_healthy(&tree.set(DEVICE, &[("node_guid", "0002:c903:00a1:b2c3")]).findings());
    let findings = tree.set(DEVICE, &[("node_guid", "0000:0000:0000:0000")]).findings();
    assert_finds(&findings, Problem, "node GUID is zero", "rebind its driver");
}

#[test]
fn a_partitions_interface_belongs_to_its_port() {
    let address = "00:00:10:49:fe:80:00:00:00:00:00:00:00:02:c9:03:00:a1:b2:c3";
    for (file, fitting, other) in [("iflink", "4", "5"), ("address", address, "00:01")] {
        let tree = Tree::infiniband();
        tree.set("sys/class/net/net0", &[("ifindex", "4")]);
        tree.set(&format!("{PORT}/gids"), &[("0", "fe80:0000:0000:0000:0002:c903:00a1:b2c3")]);
        let findings = |value| {
            tree.set("sys/class/net/net0.8001", &[("type", "32"), (file, value)]);
            with_address_on(&tree, &[("net0.8001", "192.0.2.1/24")], &[])
        };
        assert_finds(&findings(fitting), Level::Ok, "net0.8001 has 192.0.2.1/24", "");
        assert_finds(&findings(other), Problem, "no IP address", "ip address add");
    }
}

#[test]
fn a_missing_file_costs_only_the_fact_that_it_holds() {
    for make in [Tree::infiniband, Tree::roce] {
        let in_port =
            ["state", "phys_state", "sm_lid", "rate"].map(|file| format!("{PORT}/{file}"));
        let in_device = ["node_type", "node_desc"].map(|file| format!("{DEVICE}/{file}"));
        let in_net = ["dev_port", "type", "mtu"].map(|file| format!("sys/class/net/net0/{file}"));
        let tree = make();
        for file in in_port.iter().chain(&in_device).chain(&in_net) {
            fs::remove_file(tree.0.path().join(file)).unwrap();
            assert_healthy(&tree.findings());
            assert_finds(&tree.findings(), Level::Ok, "net0 has 192.0.2.1/24", "");
        }
    }
}

#[test]
fn an_infiniband_port_without_an_address_is_led_to_a_setup_over_tcp() {
    let tree = Tree::infiniband();
    tree.set(&format!("{PORT}/pkeys"), &[("0", "0xffff")]);
    let management = [("eno1", "203.0.113.7/24")];
    assert_finds(
        &with_address_on(&tree, &management, &[]),
        Problem,
        "no IP address",
        "setup = \"tcp\"",
    );
    fs::remove_dir_all(tree.0.path().join(CARD).join("net")).unwrap();
    assert_finds(
        &with_address_on(&tree, &management, &[]),
        Problem,
        "no network interface",
        "setup = \"tcp\"",
    );

    let with = |more| {
        let machine =
            Machine { rdma_cm: Err("no rdma_ucm".into()), addresses: Vec::new(), ..tree.machine() };
        examine(
            &machine,
            &[instance(config("203.0.113.2", &format!("setup = 'tcp'\n{more}")), None)],
        )
    };
    assert!(with("").iter().all(|finding| finding.level < Problem), "{:#?}", with(""));
    assert_finds(&with(""), Level::Ok, "over TCP, and use card0:1", "");
    assert_finds(&with("pkey = 0x8001"), Problem, "not in partition 0x0001", "subnet manager");
    assert_finds(
        &with("devices = ['card0', 'card0:2']"),
        Warning,
        "no RDMA port card0:2",
        "rdma link",
    );
}

#[test]
fn two_ports_in_one_subnet_get_a_warning() {
    let (tree, second) = (Tree::roce(), format!("{DEVICE}/ports/2"));
    tree.set(&second, &[("state", "4: ACTIVE"), ("link_layer", "Ethernet")]);
    tree.set(&format!("{second}/gid_attrs/ndevs"), &[("0", "net1")]);
    let with = |other| with_address_on(&tree, &[("net0", "192.0.2.1/25"), ("net1", other)], &[]);
    assert_finds(
        &with("192.0.2.11/25"),
        Warning,
        "net0 and net1 are both in 192.0.2.0/25",
        "subnet of its own",
    );
    assert_healthy(&with("192.0.2.129/25"));
}

#[test]
fn services_that_get_in_the_way_are_named() {
    let tree = Tree::infiniband();
    assert_finds(
        &tree.set("run", &[("firewalld.pid", "1")]).findings(),
        Note,
        "firewalld",
        "--add-interface",
    );
    let bound = tree.set("etc/firewalld/zones", &[("trusted.xml", "<interface name=\"rct0\"/>")]);
    assert!(bound.findings().iter().all(|it| !it.text.contains("firewalld")));
    assert_finds(
        &tree.set("run", &[("ibacm.port", "6125")]).findings(),
        Warning,
        "ibacm",
        "shipped unit",
    );
}

#[test]
fn a_prefix_that_is_one_of_the_hosts_networks_is_named_before_the_daemon_runs() {
    let other = "[peer.c]\nendpoint = '192.0.2.2:1'\nallowed-ips = '192.0.2.128/25'";
    let findings = Tree::roce().findings_with("192.0.2.2", other);
    assert_finds(
        &findings,
        Warning,
        "takes that part of 192.0.2.0/24 away from net0",
        "remove the prefix",
    );
}
