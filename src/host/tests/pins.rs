//! Endpoints stay out of the tunnel.

use super::interface::{add_underlay, egress, reapply_until_stable, routes};
use super::*;

#[test]
fn an_endpoint_inside_the_tunnel_is_refused() {
    let mut interface = start(&desired(&[], &[]));
    for endpoint in ["198.51.100.2", "2001:db8::2", "203.0.113.2"] {
        let looping = desired(&["203.0.113.2/32"], &[endpoint]);
        assert!(looping.loops(looping.endpoints[0]));
        assert!(matches!(interface.apply(&looping), Err(Error::Loop { .. })));
        assert!(routes().is_empty());
    }
}

#[test]
fn endpoints_stay_on_the_underlay_as_it_changes() {
    let (near, far) = ("192.0.2.2", ["203.0.113.2", "2001:db8:e::2"]);
    let wanted = desired(&["0.0.0.0/0", "::/0"], &[near, far[0], far[1]]);
    let mut interface = start(&wanted);
    assert_eq!([near, far[0], far[1]].map(egress), [None, None, None]);
    assert_eq!(["203.0.113.3", "2001:db8:e::3"].map(|it| egress(it).unwrap()), ["rct0"; 2]);

    add_underlay();
    for gateways in [["192.0.2.7", "2001:db8:f::7"], ["192.0.2.8", "2001:db8:f::8"]] {
        for (gateway, endpoint) in gateways.into_iter().zip(far) {
            ip(&format!("route replace default via {gateway}"));
            reapply_until_stable(&mut interface, &wanted);
            assert!(ip(&format!("route get {endpoint}")).contains(gateway));
        }
    }
    assert_eq!(routes(), ["0.0.0.0/1", "128.0.0.0/1", far[1], far[0], "8000::/1", "::/1"]);
    ip("route replace default nexthop via 192.0.2.7 nexthop via 192.0.2.8");
    reapply_until_stable(&mut interface, &wanted);
    assert_eq!(ip("route show proto 82").matches("nexthop").count(), 2);

    ip("link set wire down");
    reapply_until_stable(&mut interface, &wanted);
    assert_eq!([near, far[0], far[1]].map(egress), [None, None, None]);
    ip("link set wire up");
    ip("route add default via 192.0.2.7");
    reapply_until_stable(&mut interface, &wanted);
    assert_eq!([near, far[0]].map(|it| egress(it).unwrap()), ["wire"; 2]);

    drop(interface);
    eventually(|| routes().is_empty());
    assert!(ip("route").contains("default via 192.0.2.7"));
}

#[test]
fn only_a_route_to_an_endpoint_is_a_change_of_the_underlay() {
    let wanted = desired(&[], &["203.0.113.2", "2001:db8:e::2"]);
    let mut interface = start(&wanted);
    reapply_until_stable(&mut interface, &wanted);
    for (prefix, matters) in [
        ("203.0.113.128/25", false),
        ("203.0.113.1/32", false),
        ("203.0.113.2/32", true),
        ("0.0.0.0/0", true),
        ("2001:db8:d::/48", false),
        ("2001:db8:e::/48", true),
    ] {
        for action in ["add", "del"] {
            ip(&format!("route {action} {prefix} dev lo"));
            assert_eq!(changes(&mut interface).underlay, matters, "{action} {prefix}");
        }
    }
}

#[test]
fn another_table_lets_endpoints_through() {
    let _interface = start(&Desired { table: Some(7), ..desired(&["0.0.0.0/0"], &["192.0.2.2"]) });
    add_underlay();
    ip("rule add lookup 7");
    assert_eq!(["192.0.2.2", "192.0.2.3"].map(|it| egress(it).unwrap()), ["wire", "rct0"]);
}

/// An endpoint behind a router, a wider prefix, the router, and a gateway in the tunnel.
const FAR: [[&str; 4]; 2] = [
    ["203.0.113.2", "203.0.113.0/24", "192.0.2.7", "198.51.100.2"],
    ["2001:db8:e::2", "2001:db8:e::/48", "2001:db8:f::7", "2001:db8::2"],
];

/// Runs each `ip` command, and does what the daemon would. The endpoint must then go by `router`,
/// with or without a pin.
#[track_caller]
fn stays_outside(wanted: &Desired, router: &str, steps: &[(String, bool)]) {
    let mut interface = start(wanted);
    add_underlay();
    ip(&format!("route add default via {router}"));
    reapply_until_stable(&mut interface, wanted);
    for (command, is_pinned) in steps {
        ip(command);
        while changes(&mut interface).drifted {
            interface.apply(wanted).unwrap();
        }
        let all = ip("route show table all");
        let way = ip(&format!("route get {}", wanted.endpoints[0]));
        assert!(way.contains(&format!("via {router} ")), "after {command}: {way}{all}");
        assert_eq!(all.contains("proto 82"), *is_pinned, "after {command}: {all}");
    }
}

#[test]
fn no_route_that_others_make_takes_an_endpoint() {
    for [endpoint, prefix, router, gateway] in FAR {
        let rule = if endpoint.contains(':') { "-6 rule" } else { "rule" };
        let steps = [
            (format!("route add {prefix} via {gateway}"), true),
            (format!("route add {endpoint} via {gateway}"), true),
            (format!("route del {endpoint} dev rct0"), true),
            (format!("route replace {prefix} nexthop via {gateway} nexthop via {router}"), true),
            (format!("route del {prefix}"), false),
            (format!("route add default via {gateway} table 9"), false),
            (format!("{rule} add fwmark 7 lookup 9"), false),
            (format!("{rule} add uidrange 1000-1000 lookup 9"), false),
            (format!("{rule} add ipproto tcp dport 5432 lookup 9"), false),
            (format!("{rule} add to {router} lookup 9"), false),
            (format!("{rule} add not fwmark 8 lookup 9"), true),
            (format!("route add {endpoint} dev rct0 table 9"), true),
            (format!("{rule} del not fwmark 8 lookup 9"), false),
        ];
        stays_outside(&Desired { table: None, ..desired(&[], &[endpoint]) }, router, &steps);
    }
}

#[test]
fn pins_work_where_the_kernel_reports_only_nexthop_objects() {
    for [endpoint, prefix, router, gateway] in FAR {
        let wanted = desired(&[], &[endpoint]);
        let mut interface = start(&wanted);
        std::fs::write("/proc/sys/net/ipv4/nexthop_compat_mode", "0").unwrap();
        add_underlay();
        let family = if endpoint.contains(':') { "-6" } else { "-4" };
        ip(&format!("nexthop add id 1 via {router} dev wire"));
        ip(&format!("nexthop add id 2 via {gateway} dev rct0"));
        ip(&format!("{family} route add default nhid 1"));
        ip(&format!("route add {prefix} nhid 2"));
        reapply_until_stable(&mut interface, &wanted);
        assert_eq!(egress(endpoint).unwrap(), "wire");
        assert!(ip(&format!("{family} route show proto 82")).contains("nhid 1"));
    }
}

#[test]
fn a_pin_keeps_the_underlays_encapsulation() {
    let wanted = desired(&["203.0.113.0/24"], &["203.0.113.2"]);
    let mut interface = start(&wanted);
    add_underlay();
    ip("route add default encap ip id 7 dst 192.0.2.9 via 192.0.2.7");
    reapply_until_stable(&mut interface, &wanted);
    assert!(ip("route show 203.0.113.2").contains("encap ip id 7"));
}

#[test]
fn only_an_endpoint_that_a_route_into_the_tunnel_covers_calls_for_pins() {
    let mut interface = start(&desired(&["203.0.113.0/25"], &[]));
    ip("route add 2001:db8:e::/48 via 2001:db8::2");
    changes(&mut interface);
    for (endpoint, is_covered) in [
        ("203.0.113.2", true),
        ("203.0.113.200", false),
        ("2001:db8:e::2", true),
        ("2001:db8:f::2", false),
    ] {
        assert_eq!(
            interface.note_endpoints(&[endpoint.parse().unwrap()].into()),
            is_covered,
            "{endpoint}"
        );
    }
}

#[test]
fn a_route_through_the_interfaces_bridge_takes_no_endpoint() {
    enter_namespace();
    add_underlay();
    ip("link add br0 up type bridge");
    ip("address add 198.18.0.1/24 dev br0");
    ip("route add default via 192.0.2.7");
    ip("route add 203.0.113.0/24 via 198.18.0.2");
    let wanted = Desired {
        addresses: Vec::new(),
        bridge: Some("br0".into()),
        ..desired(&[], &["203.0.113.2"])
    };
    let mut interface =
        Interface::open(&DeviceSpec { mode: Mode::Ethernet, ..spec("rct0") }, true).unwrap();
    interface.apply(&wanted).unwrap();
    assert_eq!(["203.0.113.2", "203.0.113.3"].map(|it| egress(it).unwrap()), ["wire", "br0"]);
}
