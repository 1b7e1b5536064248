//! What only InfiniBand has cannot run in the lab, so the attributes are checked one by one, on
//! tables written to resemble a card's.

use std::fs;
use std::net::Ipv6Addr;

use tempfile::TempDir;

use super::address::{ETHERNET, INFINIBAND};
use super::*;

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
        (ours, Address { gid: gid("fec0:0:0:1:2:c903:0:1"), ..theirs }),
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
fn ports_must_share_a_link_layer_and_a_partition() {
    let with = |pkey: u16| Address { pkey: pkey.into(), ..infiniband(1) };
    let refusal = |one, other| Address::check(&one, &other).unwrap_err();
    assert_eq!(Address::check(&with(0x0001), &with(0x8001)), Ok(()));
    assert!(refusal(with(0x8001), with(0x8002)).contains("0x8001 and 0x8002"));
    assert!(refusal(with(0x0001), with(0x0001)).contains("full member"));
    let roce = |roce_version| Address { link_layer: ETHERNET, roce_version, ..with(0xffff) };
    assert!(refusal(with(0xffff), roce(2)).contains("InfiniBand and the other RoCE v2"));
    assert!(refusal(roce(1), roce(2)).contains("RoCE v1"));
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
        for (index, gid) in gids.iter().enumerate() {
            let kind = if gid.ends_with(' ') { "IB/RoCE v1" } else { "RoCE v2" };
            self.set(device, &format!("ports/1/gids/{index}"), gid);
            self.set(device, &format!("ports/1/gid_attrs/types/{index}"), kind);
        }
    }

    fn ports(&self) -> Vec<Port> {
        sysfs::ports(self.0.path())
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
        found.map(|wanted| partition(&tree.ports()[0], wanted).ok()),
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
        let names = Vec::from_iter(names.iter().map(|name| name.parse().unwrap()));
        let ports = tree.ports();
        let text =
            |port: Result<&Port, String>| port.map_or_else(|why| why, |it| it.name().to_string());
        Vec::from_iter(usable_ports(&ports, &names).into_iter().map(text)).join("|")
    };
    assert!(chosen(&[]).starts_with("down:1 is not active"));
    assert!(chosen(&["iwarp"]).contains("only rdma_cm can connect iWARP"));
    tree.port("up", "InfiniBand", &["fe80::2:c903:0:2"]);
    assert_eq!(chosen(&[]), "up:1");
    assert!(chosen(&["0x0002c90300000002", "up:2"]).starts_with("up:1|there is no RDMA port up:2"));
}

#[test]
fn a_call_takes_the_gid_of_its_own_address_or_else_one_of_ipv4() {
    let tree = Tree::new();
    let table =
        ["fe80::1 ", "fe80::1", "::", "::ffff:192.0.2.1 ", "::ffff:192.0.2.1", "2001:db8::1"];
    tree.port("card", "Ethernet", &table);
    let gids = ports::gids(&tree.ports()[0]);
    let index = |source: &str| ports::gid_for_call(&gids, source.parse().unwrap()).unwrap().index;
    assert_eq!([index("203.0.113.1"), index("2001:db8::1")], [4, 5]);
}

#[test]
fn a_call_is_answered_in_its_subnet_or_else_on_its_rail() {
    let tree = Tree::new();
    tree.port("a", "InfiniBand", &["fe80::1"]);
    tree.port("b", "InfiniBand", &["fe80::2"]);
    tree.port("c", "InfiniBand", &["fec0::3"]);
    tree.port("d", "Ethernet", &["fe80::4", "::ffff:192.0.2.1"]);
    tree.port("e", "Ethernet", &["fe80::5", "::ffff:203.0.113.1"]);
    let (ports, subnets) =
        (tree.ports(), ["192.0.2.1/24", "203.0.113.1/24"].map(|it| it.parse().unwrap()));
    let rails = Vec::from_iter(ports.iter().map(Some));
    let answer = |link_layer, rail, theirs| {
        let roce_version = if link_layer == ETHERNET { 2 } else { 0 };
        let caller = Address { link_layer, roce_version, rail, gid: gid(theirs), ..infiniband(1) };
        let (_, port, gid) = ports::answer(&rails, &caller, &subnets).unwrap();
        (port.device.as_str(), gid.index)
    };
    assert_eq!([0, 1, 2].map(|rail| answer(INFINIBAND, rail, "fe80::9").0), ["a", "b", "a"]);
    assert_eq!(answer(INFINIBAND, 0, "fec0::9"), ("c", 0));
    assert_eq!(answer(ETHERNET, 3, "::ffff:203.0.113.9"), ("e", 1));
    assert_eq!(answer(ETHERNET, 4, "fe80::9"), ("e", 0));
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
