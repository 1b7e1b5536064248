//! The device, its addresses and its routes.

use std::fs;

use super::*;
use crate::routing::link_local;

pub(super) fn add_underlay() {
    ip("link add wire type veth peer name far");
    ip("address add 192.0.2.1/25 dev wire");
    ip("address add 2001:db8:f::1/64 dev wire nodad");
    ip("link set wire up");
    ip("link set far up");
}

/// Does what the daemon does, and checks that this comes to an end.
pub(super) fn reapply_until_stable(interface: &mut Interface, desired: &Desired) {
    for _ in 0..20 {
        let changes = changes(interface);
        if changes.deleted {
            interface.recreate().unwrap();
        }
        if !changes.drifted {
            return;
        }
        interface.apply(desired).unwrap();
    }
    panic!("the interface keeps reacting to its own changes");
}

fn column(text: &str, index: usize) -> Vec<String> {
    let mut words: Vec<_> =
        text.lines().map(|line| line.split_whitespace().nth(index).unwrap().to_owned()).collect();
    words.sort();
    words
}

fn addresses() -> Vec<String> {
    column(&ip("-o address show dev rct0"), 3)
}

pub(super) fn routes() -> Vec<String> {
    column(&ip("route show table all proto 82").replace("throw ", ""), 0)
}

pub(super) fn egress(address: &str) -> Option<String> {
    route_to(address.parse().unwrap()).unwrap().map(|egress| egress.interface)
}

fn own_link_local(desired: &Desired) -> String {
    format!("{}/64", link_local(desired.addresses[0].addr()))
}

#[test]
fn the_queues_are_long_and_have_no_discipline_unless_the_operator_chose_otherwise() {
    let _running = start(&desired(&[], &[]));
    let link = ip("link show rct0");
    assert!(link.contains("qdisc noqueue") && link.contains("qlen 8192"), "{link}");
    ip("tuntap add prepared mode tun multi_queue");
    ip("link set prepared txqueuelen 100");
    let _prepared = Interface::open(&spec("prepared"), true).unwrap();
    assert!(ip("link show prepared").contains("qlen 100"));
}

#[test]
fn a_name_in_use_is_refused() {
    let running = start(&desired(&[], &[]));
    let _queue = running.queue().unwrap();
    assert!(matches!(Interface::open(&spec("rct0"), true), Err(Error::InUse(_))));
    assert!(matches!(Leftovers::find(&spec("rct0")), Err(Error::InUse(_))));
    assert_eq!(addresses().len(), 3);
    ip("tuntap add single mode tun");
    ip("tuntap add tap mode tap multi_queue");
    for name in ["lo", "single", "tap"] {
        assert!(matches!(Interface::open(&spec(name), true), Err(Error::NameTaken(_))), "{name}");
        Leftovers::find(&spec(name)).unwrap().unwrap().remove_device().unwrap();
        ip(&format!("link show {name}"));
    }
    ip("tuntap add prepared mode tun multi_queue");
    // A descriptor that is given no packets, as one in systemd's store, is not in the way.
    let _held = Interface::open(&spec("prepared"), true).unwrap();
    Interface::open(&spec("prepared"), true).unwrap();
}

#[test]
fn a_persistent_device_that_is_renamed_does_not_stay() {
    let wanted = desired(&[], &[]);
    let mut interface = start(&wanted);
    interface.set_persistent(true).unwrap();
    ip("link set rct0 down");
    ip("link set rct0 name other");
    reapply_until_stable(&mut interface, &wanted);
    drop(interface);
    eventually(|| !ip("link").contains("other"));
    assert_eq!(addresses().len(), 3);
}

#[test]
fn a_missing_device_node_or_capability_is_named() {
    use nix::mount::{MsFlags, mount};
    enter_namespace();
    unshare(CloneFlags::CLONE_NEWNS).unwrap();
    mount::<str, _, str, str>(None, "/", None, MsFlags::MS_REC | MsFlags::MS_PRIVATE, None)
        .unwrap();
    // Capabilities belong to the thread. This is version 3 of the call, and an empty set.
    let without_capabilities = thread::spawn(|| {
        let (header, sets) = ([0x2008_0522_u32, 0], [0_u32; 6]);
        // SAFETY: capset reads a header of two words, and two sets of three.
        assert_eq!(unsafe { libc::syscall(libc::SYS_capset, &header, &sets) }, 0);
        Interface::open(&spec("rct0"), true).unwrap_err().to_string()
    });
    assert!(without_capabilities.join().unwrap().starts_with("cannot create rct0: CAP_NET_ADMIN"));
    mount::<_, _, _, str>(Some("none"), "/dev/net", Some("tmpfs"), MsFlags::empty(), None).unwrap();
    assert!(Interface::open(&spec("rct0"), true).unwrap_err().to_string().contains("modprobe tun"));
}

#[test]
fn tcp_into_the_tunnel_uses_ecn_and_a_subnets_route_still_goes_with_its_address() {
    let has_ecn =
        |address: &&str| ip(&format!("route get fibmatch {address}")).contains("features ecn");
    let targets = ["198.51.100.2", "2001:db8::2", "203.0.113.9", "2001:db8:1::9"];
    let wanted = desired(&["203.0.113.0/25", "2001:db8:1::/48"], &[]);
    let mut interface = start(&Desired { table: None, ..wanted.clone() });
    assert!(!targets[..2].iter().any(has_ecn));

    // rctun's routes with ECN taken off, and a setting made by hand.
    ip("route add 203.0.113.0/25 dev rct0 proto 82");
    ip("route add 2001:db8:1::/48 dev rct0 proto 82");
    ip("route change 198.51.100.0/25 dev rct0 proto kernel scope link src 198.51.100.1 initcwnd 7");
    add_underlay();
    ip("route append 198.51.100.0/25 dev wire metric 9");
    interface.apply(&wanted).unwrap();
    reapply_until_stable(&mut interface, &wanted);
    assert!(targets.iter().all(has_ecn), "{}", ip("route show table all"));
    assert!(ip("route show dev rct0").contains("src 198.51.100.1 initcwnd 7"));
    assert!(!has_ecn(&"192.0.2.2"));

    ip("link set rct0 down");
    reapply_until_stable(&mut interface, &wanted);
    assert!(targets.iter().all(has_ecn), "{}", ip("route show table all"));

    interface.apply(&Desired { addresses: parsed(&["192.0.2.129/25"]), ..wanted }).unwrap();
    let left = ip("route show table all dev rct0");
    assert!(!left.contains("198.51.100.0") && !left.contains("2001:db8::/64"), "{left}");
    assert_eq!(egress("198.51.100.2").as_deref(), Some("wire"));
}

#[test]
fn apply_adds_and_removes_only_its_own() {
    let old = desired(&["198.51.100.2/32", "203.0.113.0/25", "2001:db8:1::/48"], &[]);
    let mut interface = start(&old);
    let link_local = own_link_local(&old);
    assert_eq!(addresses(), ["198.51.100.1/25", "2001:db8::1/64", &link_local]);
    assert_eq!(routes(), ["2001:db8:1::/48", "203.0.113.0/25"]);
    assert_eq!(egress("203.0.113.9").unwrap(), "rct0");

    ip("address add 192.0.2.200/32 dev rct0");
    ip("route add 192.0.2.0/26 dev rct0");
    let new = Desired {
        addresses: parsed(&["198.51.100.3/25", "2001:db8::1/60"]),
        table: Some(1000),
        ..desired(&["203.0.113.128/25"], &[])
    };
    interface.apply(&new).unwrap();
    let expected = ["192.0.2.200/32", "198.51.100.3/25", "2001:db8::1/60", &own_link_local(&new)];
    assert_eq!(addresses(), expected);
    assert_eq!(routes(), ["203.0.113.128/25"]);
    assert!(ip("route show table 1000").contains("203.0.113.128/25"));

    interface.apply(&Desired { table: None, ..old }).unwrap();
    assert_eq!(addresses(), ["192.0.2.200/32", "198.51.100.1/25", "2001:db8::1/64", &link_local]);
    assert!(routes().is_empty());
    assert!(ip("route").contains("192.0.2.0/26"));
}

#[test]
fn a_restart_removes_what_the_last_process_left() {
    let mut first = start(&desired(&["203.0.113.0/24"], &[]));
    first.set_persistent(true).unwrap();
    drop(first);
    assert_eq!(routes(), ["203.0.113.0/24"]);
    let new = Desired { addresses: parsed(&["198.51.100.1/25"]), ..desired(&[], &[]) };
    let mut second = open();
    second.apply_keeping_routes(&new).unwrap();
    assert_eq!(routes(), ["203.0.113.0/24"]);
    second.apply(&new).unwrap();
    assert_eq!(addresses(), ["198.51.100.1/25", &own_link_local(&new)]);
    assert!(routes().is_empty());
}

#[test]
fn thousands_of_routes_come_and_go() {
    let prefixes = (1..=5000).map(|n| format!("2001:db8:{n:x}::/48").parse().unwrap()).collect();
    let many = Desired { prefixes, ..desired(&[], &[]) };
    let mut interface = start(&many);
    reapply_until_stable(&mut interface, &many);
    assert_eq!(routes().len(), 5000);
    interface.apply(&desired(&["2001:db8:7::/48"], &[])).unwrap();
    assert_eq!(routes(), ["2001:db8:7::/48"]);
}

#[test]
fn a_foreign_route_is_never_replaced() {
    let mut interface = start(&desired(&[], &[]));
    add_underlay();
    for prefix in ["203.0.113.0/24", "2001:db8:1::/48"] {
        ip(&format!("route add {prefix} dev wire"));
        let wanted = desired(&[prefix], &[]);
        assert!(matches!(interface.apply(&wanted), Err(Error::RouteTaken { .. })));
        assert!(routes().is_empty());
        changes(&mut interface);
        ip(&format!("route del {prefix} dev wire"));
        reapply_until_stable(&mut interface, &wanted);
        assert_eq!(routes(), [prefix]);
        ip(&format!("route replace {prefix} dev rct0"));
        interface.apply(&wanted).unwrap();
    }
}

#[test]
fn ipv6_may_be_missing() {
    let both = desired(&["203.0.113.0/24", "2001:db8:1::/48"], &[]);
    let v4 = Desired { addresses: both.addresses[..1].to_vec(), ..both.clone() };
    let mut interface = start(&Desired { mtu: 576, ..v4.clone() });
    assert_eq!([addresses(), routes()], [["198.51.100.1/25"], ["203.0.113.0/24"]]);

    interface.apply(&both).unwrap();
    reapply_until_stable(&mut interface, &both);
    assert_eq!(addresses(), ["198.51.100.1/25", "2001:db8::1/64", &own_link_local(&both)]);

    fs::write("/proc/sys/net/ipv6/conf/rct0/disable_ipv6", "1").unwrap();
    assert!(matches!(interface.apply(&both), Err(Error::NoIpv6 { .. })));
    interface.apply(&v4).unwrap();
    assert_eq!([addresses(), routes()], [["198.51.100.1/25"], ["203.0.113.0/24"]]);
}

#[test]
fn damage_is_noticed_and_undone() {
    let wanted = desired(&["203.0.113.0/24", "2001:db8:1::/48"], &[]);
    let mut interface = start(&wanted);
    let mut queue = interface.queue().unwrap();
    let state = || (addresses(), routes(), ip("link show up").contains("mtu 65520"));
    let sound = state();
    for damage in [
        "route del 203.0.113.0/24",
        "route del 2001:db8:1::/48",
        "address flush dev rct0",
        "link set rct0 down",
        "link set rct0 mtu 1000",
        "link del rct0",
    ] {
        reapply_until_stable(&mut interface, &wanted);
        ip(damage);
        assert!(readable(&interface.fd(), 20));
        reapply_until_stable(&mut interface, &wanted);
        assert_eq!(state(), sound, "{damage}");
    }
    assert_eq!(queue.read(&mut [0; 100]).unwrap_err().raw_os_error(), Some(libc::EBADFD));
    let mut queue = interface.queue().unwrap();
    socket("198.51.100.1", "203.0.113.1").send(b"x").unwrap();
    assert!(next_frame(&mut queue).ends_with(b"x"));
}

#[test]
fn local_addresses_are_those_that_can_be_bound() {
    let wanted = desired(&[], &[]);
    let mut interface = start(&wanted);
    reapply_until_stable(&mut interface, &wanted);
    add_underlay();
    assert!(changes(&mut interface).underlay);
    ip("link add idle type veth peer name lonely");
    ip("address add 203.0.113.1/24 dev idle");
    ip("link set lonely up");
    ip("address add 2001:db8:d::1/64 dev lonely");
    let usable = parsed::<ipnet::IpNet>(&["192.0.2.1/25", "2001:db8:f::1/64"]);
    eventually(|| {
        let found =
            interface.local_addresses().unwrap().into_iter().filter(|it| !it.is_link_local());
        found.map(|it| it.net).eq(usable.iter().copied())
    });
}

/// An address that never seemed to be in use would only make every start slow.
#[test]
fn every_kind_of_address_is_seen_to_be_in_use() {
    let mut desired = desired(&[], &[]);
    desired.addresses.extend(parsed::<ipnet::IpNet>(&["2001:db8:1::1/128"]));
    let _interface = start(&desired);
    let netlink = netlink::Netlink::open(&[]).unwrap();
    let index = nix::net::if_::if_nametoindex("rct0").unwrap();
    let is_local = |address| routes::is_local(&netlink, index, address);
    assert_eq!(desired.all_addresses().filter(|net| is_local(net.addr())).count(), 4);
    assert!(!is_local("2001:db8::2".parse().unwrap()));
    assert!(!is_local("2001:db8:2::1".parse().unwrap()));
}

#[test]
fn addresses_that_come_and_go_are_told_from_lasting_ones() {
    enter_namespace();
    add_underlay();
    for address in [
        "192.0.2.100/32 dev wire",
        "192.0.2.101/25 dev wire",
        "2001:db8:f::100/64 dev wire nodad preferred_lft 0",
        "203.0.113.1/24 dev lo",
    ] {
        ip(&format!("address add {address}"));
    }
    let lasting =
        host_addresses().unwrap().into_iter().filter(|it| it.is_lasting && !it.is_link_local());
    assert_eq!(
        Vec::from_iter(lasting.map(|it| it.net)),
        parsed(&["192.0.2.1/25", "2001:db8:f::1/64"])
    );
}

#[test]
fn a_mac_address_follows_the_identity_until_the_operator_sets_one() {
    enter_namespace();
    let of = |identity: &str| Desired {
        addresses: parsed(&[&format!("{identity}/24")]),
        mac: Some(crate::routing::mac_address(identity.parse().unwrap())),
        ..desired(&[], &[])
    };
    let restart = |identity| {
        let mut interface =
            Interface::open(&DeviceSpec { mode: Mode::Ethernet, ..spec("rct0") }, true).unwrap();
        interface.set_persistent(true).unwrap();
        interface.apply(&of(identity)).unwrap();
        interface
    };
    let has_mac =
        |mac: &str| assert!(ip("link show rct0").contains(mac), "{}", ip("link show rct0"));
    drop(restart("198.51.100.2"));
    let mut interface = restart("198.51.100.1");
    has_mac("fe:bd:4d:02:f5:34");
    let accept_ra = "/proc/sys/net/ipv6/conf/rct0/accept_ra";
    assert_eq!(std::fs::read_to_string(accept_ra).unwrap(), "0\n");

    ip("link set rct0 address 02:00:5e:00:53:01");
    std::fs::write(accept_ra, "2").unwrap();
    interface.apply(&of("198.51.100.3")).unwrap();
    drop(interface);
    let _interface = restart("198.51.100.3");
    has_mac("02:00:5e:00:53:01");
    assert_eq!(std::fs::read_to_string(accept_ra).unwrap(), "2\n");
}
