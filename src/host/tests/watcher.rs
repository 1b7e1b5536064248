//! The mirror of the kernel's routes, and the interface's addresses and groups.

use std::io::Write;
use std::net::IpAddr;
use std::process::Stdio;

use slotmap::KeyData;

use super::*;
use crate::routing::{Change, Destination, Forwarding, Mirror, PeerId, SourcePolicy, Target};

/// An interface whose peers 2 to 5 have the addresses 198.51.100.N, 2001:db8::N and fe80::N.
struct Router {
    mirror: Mirror,
    forwarding: Forwarding,
    dumps: usize,
    interface: Interface,
}

fn peer(number: u8) -> PeerId {
    KeyData::from_ffi(number.into()).into()
}

fn forwarding() -> Forwarding {
    let mut forwarding = Forwarding::default();
    for n in 2..=5 {
        let own = parsed(&[&format!("198.51.100.{n}/32"), &format!("2001:db8::{n}/128")]);
        let link_local = Destination::LinkLocal(format!("fe80::{n}").parse().unwrap());
        for claim in own.into_iter().map(Destination::Prefix).chain([link_local]) {
            forwarding.apply(&Change::Add(peer(n), claim));
        }
    }
    forwarding
}

/// The peers that flows to `address` go to.
fn peers(forwarding: &Forwarding, address: IpAddr) -> Vec<u8> {
    let goes_to =
        |n| (0..64).any(|it| forwarding.target(address, it << 26) == Target::Peer(peer(n)));
    (2..=5).filter(|&n| goes_to(n)).collect()
}

impl Router {
    fn start() -> Self {
        let interface = start(&desired(&[], &[]));
        ip("link add wire up type veth peer name far");
        ip("link set far up");
        ip("address add 192.0.2.1/25 dev wire");
        let (mirror, forwarding) = (Mirror::default(), forwarding());
        let mut router = Self { mirror, forwarding, dumps: 0, interface };
        router.follow();
        Self { dumps: 0, ..router }
    }

    /// Does what the daemon does.
    fn follow(&mut self) {
        while readable(&self.interface.fd(), 0) {
            self.interface.read_notifications(&mut self.mirror);
        }
        if self.interface.watcher.is_stale {
            self.interface.dump(true, &mut self.mirror).unwrap();
            self.dumps += 1;
        }
        self.mirror.take_changes().iter().for_each(|change| self.forwarding.apply(change));
    }

    /// Runs each `ip` command, and checks where `address` then goes, also for a daemon that starts.
    #[track_caller]
    fn expect(&mut self, address: &str, steps: &[(&str, &[u8])]) {
        let address = address.parse().unwrap();
        for &(command, wanted) in steps {
            ip(command);
            self.follow();
            assert_eq!(peers(&self.forwarding, address), wanted, "after {command}");
            let (mut mirror, mut fresh) = (Mirror::default(), forwarding());
            let index = nix::net::if_::if_nametoindex("rct0").unwrap();
            Watcher::dump(&netlink::Netlink::open(&[]).unwrap(), index, true, &mut mirror).unwrap();
            mirror.take_changes().iter().for_each(|change| fresh.apply(change));
            assert_eq!(peers(&fresh, address), wanted, "in a dump after {command}");
        }
    }
}

#[test]
fn ipv4_routes_are_followed_one_by_one() {
    let mut router = Router::start();
    let both = "nexthop via 198.51.100.4 nexthop via 198.51.100.5 weight 3 nexthop via 192.0.2.9";
    router.expect(
        "203.0.113.9",
        &[
            ("route add default via 198.51.100.5", &[5]),
            ("route add 203.0.113.0/24 via 198.51.100.2 metric 9", &[2]),
            ("route add 203.0.113.0/24 via 198.51.100.3 metric 20", &[2]),
            ("route add 203.0.113.0/24 via inet6 fe80::4 dev rct0", &[4]),
            ("route append 203.0.113.0/24 via 198.51.100.3", &[4]),
            ("route prepend 203.0.113.0/24 via inet6 2001:db8::5", &[5]),
            ("route del 203.0.113.0/24 via inet6 2001:db8::5", &[4]),
            ("route del 203.0.113.0/24 via 198.51.100.3 metric 0", &[4]),
            (&format!("route replace 203.0.113.0/24 {both}"), &[4, 5]),
            ("route replace 203.0.113.0/24 via 192.0.2.9", &[2]),
            ("route del 203.0.113.0/24 metric 9", &[3]),
            ("route add 203.0.113.8/29 dev rct0", &[]),
            ("route flush root 203.0.113.0/24", &[5]),
            ("route del default", &[]),
        ],
    );
    assert_eq!((router.dumps, router.mirror.count()), (0, 0));
}

#[test]
fn the_paths_of_an_ipv6_route_come_and_go_alone() {
    let mut router = Router::start();
    let both = "nexthop via fe80::4 dev rct0 nexthop via 2001:db8::5";
    router.expect(
        "2001:db8:a::9",
        &[
            ("route add 2001:db8:a::/48 via fe80::2 dev rct0", &[2]),
            ("route append 2001:db8:a::/48 via 2001:db8::3", &[2, 3]),
            ("route del 2001:db8:a::/48 via fe80::2 dev rct0", &[3]),
            (&format!("route replace 2001:db8:a::/48 {both}"), &[4, 5]),
            ("route add 2001:db8:a::/48 via 2001:db8::2 metric 5", &[2]),
            ("route del 2001:db8:a::/48 metric 5", &[4, 5]),
            ("route replace 2001:db8:a::/48 via 2001:db8::3", &[3]),
            ("route del 2001:db8:a::/48", &[]),
        ],
    );
    assert_eq!(router.dumps, 0);
}

#[test]
fn nexthop_objects_and_their_groups_are_followed() {
    for compatible in ["1", "0"] {
        let mut router = Router::start();
        std::fs::write("/proc/sys/net/ipv4/nexthop_compat_mode", compatible).unwrap();
        router.expect(
            "203.0.113.9",
            &[
                ("nexthop add id 1 via 198.51.100.2 dev rct0", &[]),
                ("nexthop add id 2 via fe80::3 dev rct0", &[]),
                ("nexthop add id 3 group 1/2,5", &[]),
                ("route add 203.0.113.0/24 nhid 1", &[2]),
                ("nexthop replace id 1 via 198.51.100.4 dev rct0", &[4]),
                ("route replace 203.0.113.0/24 nhid 3", &[3, 4]),
                ("nexthop del id 2", &[4]),
                ("nexthop replace id 1 via 192.0.2.9 dev wire", &[]),
                ("nexthop replace id 1 via 198.51.100.5 dev rct0", &[5]),
                ("nexthop del id 3", &[]),
                ("nexthop add id 3 group 1", &[]),
            ],
        );
    }
}

#[test]
fn the_main_table_decides_and_a_table_that_disagrees_is_named() {
    for (address, wide, narrow, gateway) in [
        ("203.0.113.9", "203.0.113.0/24", "203.0.113.0/25", "198.51.100."),
        ("2001:db8:a::9", "2001:db8:a::/48", "2001:db8:a::/64", "2001:db8::"),
    ] {
        let mut router = Router::start();
        let mut step = |verb, prefix, to: u8, table, wanted| {
            let command = format!("route {verb} {prefix} via {gateway}{to} table {table}");
            router.expect(address, &[(&command, &[wanted])]);
            router.mirror.warning(&[]).unwrap_or_default()
        };
        assert_eq!(step("add", "default", 2, "1000", 2), "");
        assert_eq!(step("add", narrow, 2, "1000", 2), "");
        let warning = step("add", wide, 3, "main", 3);
        for words in ["tables main and 1000", wide, "other prefixes", "Ethernet mode"] {
            assert!(warning.contains(words), "{warning}");
        }
        assert!(step("add", wide, 3, "1000", 3).contains(&format!("{narrow}, and")));
        assert_eq!(step("replace", narrow, 3, "1000", 3), "");
        assert_eq!(step("del", wide, 3, "main", 3), "");
    }
}

#[test]
fn a_peers_prefix_in_the_main_table_wins_over_a_narrower_route_of_another() {
    let (mut router, prefix) = (Router::start(), "203.0.113.0/24".parse().unwrap());
    router.forwarding.apply(&Change::Add(peer(2), Destination::Prefix(prefix)));
    ip("route add 203.0.113.0/25 via 198.51.100.3 table 200");
    router.follow();
    for (is_in_main, wanted) in [(true, 2), (false, 3)] {
        router.forwarding.apply(&Change::PrefixesInMain(is_in_main));
        assert_eq!(peers(&router.forwarding, "203.0.113.9".parse().unwrap()), [wanted]);
    }
    assert!(router.mirror.warning(&[(254, prefix)]).unwrap().contains("main and 200"));
}

#[test]
fn a_route_by_source_is_named_while_it_exists() {
    let mut router = Router::start();
    for (verb, is_named) in [("add", true), ("del", false)] {
        let command = format!("route {verb} 2001:db8:a::/48 from 2001:db8::/64 via 2001:db8::2");
        router.expect("2001:db8:a::9", &[(&command, &[])]);
        let warning = router.interface.watcher.warning();
        assert_eq!(warning.is_some_and(|it| it.contains("2001:db8:a::/48")), is_named);
    }
}

#[test]
fn any_gateway_of_a_prefix_may_send_from_it() {
    for (address, prefix, gateway) in [
        ("203.0.113.9", "203.0.113.0/24", "198.51.100."),
        ("2001:db8:a::9", "2001:db8:a::/48", "2001:db8::"),
    ] {
        let mut router = Router::start();
        for (command, wanted) in [
            (format!("add default via {gateway}5 metric 7"), &[5][..]),
            (format!("add {prefix} via {gateway}2 metric 10"), &[2]),
            (format!("add default via {gateway}4 metric 8"), &[2]),
            (format!("add {prefix} via {gateway}3 metric 20"), &[2, 3]),
            (format!("add {prefix} via {gateway}4 table 200"), &[2, 3, 4]),
            (format!("del {prefix} metric 20"), &[2, 4]),
        ] {
            ip(&format!("route {command}"));
            router.follow();
            let may_send = |&n: &u8| {
                SourcePolicy { forwarding: &router.forwarding, sender: peer(n) }
                    .admits(address.parse().unwrap())
            };
            assert_eq!(Vec::from_iter((2..=5).filter(may_send)), wanted, "after {command}");
        }
    }
}

#[test]
fn routes_that_the_kernel_removes_without_notice_go() {
    let mut router = Router::start();
    let both = "nexthop via 198.51.100.3 nexthop via 192.0.2.9";
    router.expect(
        "203.0.113.9",
        &[
            ("address add 192.0.2.200/32 dev lo", &[]),
            ("route add 203.0.113.0/24 via 198.51.100.2 src 192.0.2.200", &[2]),
            ("address del 192.0.2.200/32 dev lo", &[]),
            (&format!("route add 203.0.113.0/24 {both}"), &[3]),
            ("link del wire", &[]),
            ("route add 203.0.113.0/24 via 198.51.100.4", &[4]),
            ("link set rct0 down", &[]),
            ("link set rct0 up", &[]),
            ("route add 203.0.113.0/24 via 198.51.100.5", &[5]),
            ("address del 198.51.100.1/25 dev rct0", &[]),
        ],
    );
}

#[test]
fn lost_notifications_are_made_up_for_by_a_dump() {
    let mut router = Router::start();
    router.expect("203.0.113.9", &[("route add 203.0.113.0/24 via 198.51.100.2", &[2])]);
    nix::sys::socket::setsockopt(&router.interface.fd(), nix::sys::socket::sockopt::RcvBuf, &4096)
        .unwrap();
    let mut batch = Command::new("ip").args(["-batch", "-"]).stdin(Stdio::piped()).spawn().unwrap();
    for n in 0..1000 {
        let line = format!("route add 2001:db8:a:{n:x}::/64 via 2001:db8::3\n");
        batch.stdin.as_ref().unwrap().write_all(line.as_bytes()).unwrap();
    }
    assert!(batch.wait().unwrap().success());
    router.expect("203.0.113.9", &[("route del 203.0.113.0/24", &[])]);
    assert_eq!((router.dumps, router.mirror.count()), (1, 1000));
    router.expect("2001:db8:a:3e7::1", &[("route del 2001:db8:a::/64", &[3])]);
    assert_eq!((router.dumps, router.mirror.count()), (1, 999));
}

#[test]
fn damage_that_a_dump_overtakes_still_calls_for_a_repair() {
    let mut router = Router::start();
    router.interface.take_changes();
    ip("link set rct0 mtu 1400");
    router.interface.dump(true, &mut router.mirror).unwrap();
    assert!(router.interface.take_changes().drifted);
}

#[test]
fn addresses_and_groups_are_read() {
    let mut router = Router::start();
    let [floating, v4, v6] =
        ["198.51.100.99", "233.252.0.1", "ff05::9"].map(|it| it.parse::<IpAddr>().unwrap());
    for (verb, is_there) in [("add", true), ("del", false)] {
        ip(&format!("address {verb} {floating}/32 dev rct0"));
        ip(&format!("address {verb} {v4}/32 dev rct0 autojoin"));
        ip(&format!("address {verb} {v6}/128 dev rct0 autojoin"));
        ip(&format!("address {verb} 233.252.0.2/32 dev wire autojoin"));
        router.follow();
        assert_eq!(router.interface.watcher.addresses().any(|it| it == floating), is_there);
        let mut groups = router.interface.groups().unwrap().unwrap();
        groups.retain(|&group| !crate::routing::is_control_group(group));
        assert_eq!(groups, if is_there { vec![v4, v6] } else { vec![] });
    }
    router.interface.watcher.take_link_change();
    for (link, is_ours) in [("wire", false), ("rct0", true)] {
        ip(&format!("link set {link} allmulticast on"));
        router.follow();
        assert_eq!(router.interface.watcher.take_link_change(), is_ours);
    }
    assert_eq!(router.interface.groups().unwrap(), None);
}
