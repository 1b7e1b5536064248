//! What only InfiniBand has cannot run in the lab, so the attributes are checked one by one, on
//! tables written to resemble a card's.

use std::fs;
use std::net::Ipv6Addr;

use tempfile::TempDir;

use super::address::{ETHERNET, INFINIBAND};
use super::*;
use crate::config::PortSettings;
use crate::host::HostAddress;
use crate::host::sysfs::{self, Port};

fn gid(text: &str) -> [u8; 16] {
    text.parse::<Ipv6Addr>().unwrap().octets()
}

fn infiniband(host: u8) -> Address {
    Address {
        link_layer: INFINIBAND,
        pair_number: (0x100 + u32::from(host)).into(),
        first_sequence: (0xab_cd00 + u32::from(host)).into(),
        lid: (0x10 + u16::from(host)).into(),
        pkey: 0x8001.into(),
        mtu: (1024 << host).into(),
        service_level: 2 + host,
        traffic_class: 0x60 + host,
        gid: gid(&format!("fe80::2:c903:0:{host}")),
        ..Address::default()
    }
}

fn local(address: Address) -> Local {
    Local { address, port: 2, gid_index: 3, pkey_index: 5 }
}

#[test]
fn golden_bytes() {
    let address = Address { rail: 9, needs_global_header: 1, ..infiniband(1) };
    let hex: String = address.as_bytes().iter().map(|byte| format!("{byte:02x}")).collect();
    let parts = ["01000901", "01010000", "01cdab00", "1100", "0180", "0008", "0361"];
    assert_eq!(hex, parts.concat() + "fe800000000000000002c90300000001");
    assert_eq!(
        Address::parse(&[address.as_bytes(), b"rest"].concat()),
        Ok((address, &b"rest"[..]))
    );
}

#[test]
fn an_impossible_address_is_refused() {
    let good = infiniband(1);
    for bad in [
        Address { link_layer: 3, ..good },
        Address { roce_version: 2, ..good },
        Address { pair_number: 1.into(), ..good },
        Address { pair_number: NUMBER_MASK.into(), ..good },
        Address { first_sequence: (1 << 24).into(), ..good },
        Address { lid: 0.into(), ..good },
        Address { lid: 0xc000.into(), ..good },
        Address { mtu: 1500.into(), ..good },
        Address { service_level: 16, ..good },
    ] {
        assert!(Address::parse(bad.as_bytes()).is_err(), "{bad:?}");
    }
    assert!(Address::parse(&good.as_bytes()[..ADDRESS_LEN - 1]).is_err());
}

/// The masks are those that ibv_modify_qp(3) lists for RC, written as numbers.
#[test]
fn each_step_has_exactly_these_attributes() {
    let (ours, theirs) = (local(infiniband(2)), infiniband(1));
    let (init, mask) = ours.init(false);
    assert_eq!((init.qp_state, init.port_num, init.pkey_index), (sys::IBV_QPS_INIT, 2, 5));
    assert_eq!((mask, init.qp_access_flags, ours.init(true).0.qp_access_flags), (0x39, 0, 2));

    let (rtr, mask) = ours.ready_to_receive(&theirs, &theirs);
    assert_eq!(
        (rtr.qp_state, mask, rtr.path_mtu),
        (sys::IBV_QPS_RTR, 0x12_9181, sys::IBV_MTU_2048)
    );
    assert_eq!((rtr.dest_qp_num, rtr.rq_psn), (0x101, 0xab_cd01));
    assert_eq!((rtr.max_dest_rd_atomic, rtr.min_rnr_timer), (0, 12));
    let path = rtr.ah_attr;
    assert_eq!((path.dlid, path.sl, path.port_num), (0x11, 3, 2));
    assert_eq!((path.is_global, path.src_path_bits, path.static_rate), (0, 0, 0));
    assert_eq!(ours.ready_to_receive(&theirs, &ours.address).0.ah_attr.sl, 4);

    let (rts, mask) = ours.ready_to_send(19);
    assert_eq!((rts.qp_state, mask, rts.sq_psn), (sys::IBV_QPS_RTS, 0x1_2e01, 0xab_cd02));
    assert_eq!((rts.timeout, rts.retry_cnt, rts.rnr_retry, rts.max_rd_atomic), (19, 7, 0, 0));
}

#[test]
fn the_global_header_is_used_only_where_it_is_needed() {
    let (ours, theirs) = (infiniband(2), infiniband(1));
    let roce = |address| Address { link_layer: ETHERNET, roce_version: 2, ..address };
    for (ours, theirs) in [
        (ours, Address { needs_global_header: 1, ..theirs }),
        (Address { needs_global_header: 1, ..ours }, theirs),
        (roce(ours), roce(theirs)),
    ] {
        let path = local(ours).ready_to_receive(&theirs, &theirs).0.ah_attr;
        // SAFETY: both fields of the union are plain bytes.
        assert_eq!((path.is_global, unsafe { path.grh.dgid.raw }), (1, theirs.gid));
        assert_eq!(
            (path.grh.sgid_index, path.grh.hop_limit, path.grh.traffic_class),
            (3, 255, 0x61)
        );
    }
}

#[test]
fn ports_must_share_a_link_layer_a_subnet_and_a_partition() {
    let with = |pkey: u16| Address { pkey: pkey.into(), ..infiniband(1) };
    let refusal = |one, other| Address::check(&one, &other).unwrap_err();
    assert_eq!(Address::check(&with(0x0001), &with(0x8001)), Ok(()));
    assert!(refusal(with(0x8001), with(0x8002)).contains("0x8001 and 0x8002"));
    assert!(refusal(with(0x0001), with(0x0001)).contains("full member"));
    let routed = Address { gid: gid("fec0:0:0:1:2:c903:0:1"), ..with(0xffff) };
    assert!(refusal(with(0xffff), routed).contains("cannot cross a router"));
    let roce = |roce_version| Address { link_layer: ETHERNET, roce_version, ..with(0xffff) };
    assert!(refusal(with(0xffff), roce(2)).contains("InfiniBand and the other RoCE v2"));
    assert!(refusal(roce(1), roce(2)).contains("RoCE v1"));
}

fn host(addresses: &str) -> Vec<HostAddress> {
    addresses
        .split_whitespace()
        .map(|net| HostAddress::new(net.parse().unwrap(), "eth", 1))
        .collect()
}

fn handshake<'a>(local: &str, remote: &str, addresses: &'a [HostAddress]) -> Handshake<'a> {
    Handshake { local: local.parse().unwrap(), remote: remote.parse().unwrap(), addresses }
}

struct Tree(TempDir);

impl Tree {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn set(&self, device: &str, file: &str, text: &str) {
        let path = self.0.path().join("sys/class/infiniband").join(device).join(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }

    /// An active port 1. A GID that ends in a space is one of RoCE v1.
    fn port(&self, device: &str, link_layer: &str, gids: &[&str]) {
        self.set(device, "ports/1/link_layer", link_layer);
        self.set(device, "ports/1/state", "4: ACTIVE");
        self.set(device, "ports/1/pkeys/0", "0xffff");
        for (index, gid) in gids.iter().enumerate() {
            let kind = if gid.ends_with(' ') { "IB/RoCE v1" } else { "RoCE v2" };
            self.set(device, &format!("ports/1/gids/{index}"), gid);
            self.set(device, &format!("ports/1/gid_attrs/types/{index}"), kind);
        }
    }

    fn ports(&self) -> Vec<Port> {
        sysfs::devices(self.0.path()).into_iter().flat_map(|device| device.ports).collect()
    }

    fn usable(&self, settings: &PortSettings) -> Vec<Usable> {
        ports::examine(&self.ports(), settings).into_iter().flat_map(|it| it.1).collect()
    }

    /// The rails, and then the problems.
    fn rails(&self, settings: &PortSettings, addresses: &str) -> String {
        let (names, problems) = ports::rails(&self.ports(), settings, &host(addresses));
        Vec::from_iter(names.iter().map(PortName::to_string).chain(problems)).join("|")
    }
}

#[test]
fn a_partition_is_looked_up_by_its_value() {
    let tree = Tree::new();
    for (index, key) in
        ["0x7fff", "0x0000", "0x0001", "0x8002", "0x8001", "0x0003"].iter().enumerate()
    {
        tree.set("card", &format!("ports/1/pkeys/{index}"), key);
    }
    let found = [None, Some(1), Some(3), Some(0x7fff), Some(4)];
    assert_eq!(
        found.map(|wanted| ports::partition(&tree.ports()[0], wanted).ok()),
        [Some((3, 0x8002)), Some((4, 0x8001)), Some((5, 3)), Some((0, 0x7fff)), None]
    );
}

#[test]
fn ports_are_chosen_by_name_by_guid_or_for_being_active() {
    let tree = Tree::new();
    tree.port("down", "InfiniBand", &["fe80::2:c903:0:1"]);
    tree.set("down", "ports/1/state", "2: INIT");
    tree.port("iwarp", "Ethernet", &[]);
    tree.set("iwarp", "node_type", "4: RNIC");
    let chosen = |names: &[&str]| {
        let devices = names.iter().map(|name| name.parse().unwrap()).collect();
        tree.rails(&PortSettings { devices, ..PortSettings::default() }, "")
    };
    assert!(chosen(&[]).starts_with("down:1 is not active"));
    assert!(chosen(&["iwarp"]).contains("only rdma_cm can connect iWARP"));
    tree.port("up", "InfiniBand", &["fe80::2:c903:0:2"]);
    assert_eq!(chosen(&[]), "up:1");
    assert!(chosen(&["0x0002c90300000002", "up:2"]).starts_with("up:1|there is no RDMA port up:2"));
}

#[test]
fn the_default_rails_are_the_fastest_ports_that_can_be_opened() {
    let tree = Tree::new();
    let cards = [("fast1", 400), ("fast0", 400), ("management", 25), ("virtual", 400)];
    for (number, (device, rate)) in cards.into_iter().enumerate() {
        tree.port(device, "Ethernet", &[&format!("::ffff:192.0.2.{number}")]);
        tree.set(device, "ports/1/rate", &format!("{rate} Gb/sec"));
        tree.set(&format!("../infiniband_verbs/uverbs{number}"), "ibdev", device);
        tree.set("../../../dev/infiniband", &format!("uverbs{number}"), "");
    }
    tree.set("virtual", "device/physfn", "");
    let rails = |addresses| tree.rails(&PortSettings::default(), addresses);
    assert_eq!(rails(""), "fast0:1|fast1:1");
    assert_eq!(rails("192.0.2.0/24 192.0.2.2/24"), "fast1:1");

    let hide = |node| fs::remove_file(tree.0.path().join("dev/infiniband").join(node)).unwrap();
    ["uverbs0", "uverbs1"].into_iter().for_each(hide);
    assert_eq!(rails(""), "virtual:1");
    ["uverbs2", "uverbs3"].into_iter().for_each(hide);
    assert!(rails("").starts_with("cannot open fast0: /dev/infiniband/uverbs1: No such file"));
}

/// A pod's view: the default GID and the host's come first, and departed pods have left a gap.
#[test]
fn a_call_takes_the_gid_of_an_address_of_its_own_namespace() {
    let tree = Tree::new();
    let own =
        ["fe80::2", "::ffff:192.0.2.1 ", "::ffff:192.0.2.1", "2001:db8::1", "::ffff:198.18.0.1"];
    tree.port(
        "card",
        "Ethernet",
        &[&["fe80::1", "::ffff:203.0.113.1"][..], &["::"; 38], &own].concat(),
    );
    let index = |subnets: &[&str], local, remote, addresses| {
        let gid_subnets = subnets.iter().map(|it| it.parse().unwrap()).collect();
        let usable = tree.usable(&PortSettings { gid_subnets, ..PortSettings::default() });
        usable[0].gid_for_call(handshake(local, remote, &host(addresses))).index
    };
    let (all, far) = ("fe80::2/64 192.0.2.1/24 2001:db8::1/64 198.18.0.1/24", "198.19.0.1");
    assert_eq!(index(&[], far, far, "fe80::2/64"), 40);
    assert_eq!(index(&[], far, far, all), 42);
    assert_eq!(index(&[], "2001:db8::1", "2001:db8:1::2", all), 43);
    assert_eq!(index(&[], far, "198.18.0.2", all), 44);
    assert_eq!(index(&["198.18.0.0/15"], "192.0.2.1", "192.0.2.2", all), 44);
    let gid_subnets = vec!["198.51.100.0/24".parse().unwrap()];
    let elsewhere = PortSettings { gid_subnets, ..PortSettings::default() };
    assert!(tree.rails(&elsewhere, all).starts_with("card:1 has no GID in gid-subnets"));
}

#[test]
fn a_call_is_answered_in_its_subnet_or_at_the_called_address_or_on_its_rail() {
    let tree = Tree::new();
    tree.port("a", "InfiniBand", &["fe80::1"]);
    tree.port("b", "InfiniBand", &["fe80::2"]);
    tree.port("c", "InfiniBand", &["fec0::3"]);
    tree.port("d", "Ethernet", &["fe80::4", "::ffff:192.0.2.1", "::ffff:198.18.0.1"]);
    tree.port("e", "Ethernet", &["fe80::5", "::ffff:203.0.113.1"]);
    let usable = tree.usable(&PortSettings::default());
    let addresses = host("fe80::4/64 fe80::5/64 192.0.2.1/24 198.18.0.1/24 203.0.113.1/24");
    let answer_to = |link_layer, rail, theirs, [called, from]: [&str; 2]| {
        let roce_version = if link_layer == ETHERNET { 2 } else { 0 };
        let caller = Address { link_layer, roce_version, rail, gid: gid(theirs), ..infiniband(1) };
        let rails = usable.iter().enumerate().map(|(rail, port)| (Some(rail), port));
        let (_, it, gid) =
            ports::answer(rails, &caller, handshake(called, from, &addresses)).unwrap();
        (it.port.device.as_str(), gid.index)
    };
    let answer = |link_layer, rail, theirs| answer_to(link_layer, rail, theirs, ["::1", "::2"]);
    assert_eq!([0, 1, 2].map(|rail| answer(INFINIBAND, rail, "fe80::9").0), ["a", "b", "a"]);
    assert_eq!(answer(INFINIBAND, 0, "fec0::9"), ("c", 0));
    assert_eq!(answer(ETHERNET, 3, "::ffff:203.0.113.9"), ("e", 1));
    assert_eq!(answer(ETHERNET, 4, "fe80::9"), ("e", 0));

    let routed = |rail, from| answer_to(ETHERNET, rail, "::ffff:192.0.3.9", ["198.18.0.1", from]);
    assert_eq!(routed(4, "192.0.3.9"), ("d", 2));
    assert_eq!([3, 4].map(|rail| routed(rail, "192.0.4.9")), [("d", 2), ("e", 1)]);
}

proptest::proptest! {
    #[test]
    fn a_changed_address_is_refused_or_gives_valid_attributes(changes: Vec<(u8, u8)>) {
        let mut bytes = infiniband(1).as_bytes().to_vec();
        changes.iter().take(4).for_each(|&(at, byte)| bytes[usize::from(at) % ADDRESS_LEN] = byte);
        if let Ok((theirs, _)) = Address::parse(&bytes) {
            let (attr, _) = local(infiniband(2)).ready_to_receive(&theirs, &theirs);
            assert!((2..NUMBER_MASK).contains(&attr.dest_qp_num) && attr.rq_psn <= NUMBER_MASK);
            assert!((1..=5).contains(&attr.path_mtu) && attr.ah_attr.sl < 16);
        }
    }
}
