//! The interface against the real kernel. Each test's thread has a network namespace of its own,
//! which ends with it, and `ip` is the independent witness.

use std::net::UdpSocket;
use std::os::fd::AsFd;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use nix::poll::{PollFd, PollFlags, poll};
use nix::sched::{CloneFlags, unshare};
use nix::sys::socket::{setsockopt, sockopt};

use super::*;
use crate::buffer::Span;
use crate::packet::{Fit, Frame, Offloads, icmp, link_local};

/// For tests that change the whole process. Runs the calling test again in a process of its own,
/// and checks that it passes. Returns true in that process.
pub fn alone() -> bool {
    alone_after("true")
}

/// The same, in a process that a shell `script` has prepared.
pub fn alone_after(script: &str) -> bool {
    const MARK: &str = "RCTUN_TEST_ALONE";
    if env::var_os(MARK).is_some() {
        return true;
    }
    let mut command = Command::new("sh");
    command.args(["-ec", &format!(r#"{script}; exec "$0" --exact "$1""#)]).env(MARK, "1");
    command.arg(env::current_exe().unwrap()).arg(thread::current().name().unwrap());
    let output = command.output().unwrap();
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && text.contains(" 1 passed"), "{text}");
    false
}

pub fn readable(fd: &impl AsFd, seconds: u16) -> bool {
    poll(&mut [PollFd::new(fd.as_fd(), PollFlags::POLLIN)], seconds * 1000).unwrap() > 0
}

fn enter_namespace() {
    unshare(CloneFlags::CLONE_NEWNET).expect("these tests need root, for network namespaces");
    ip("link set lo up");
}

fn ip(arguments: &str) -> String {
    let output = Command::new("ip").args(arguments.split(' ')).output().unwrap();
    assert!(output.status.success(), "ip {arguments}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn parsed<T: std::str::FromStr<Err: std::fmt::Debug>>(texts: &[&str]) -> Vec<T> {
    texts.iter().map(|text| text.parse().unwrap()).collect()
}

fn desired(prefixes: &[&str], endpoints: &[&str]) -> Desired {
    Desired {
        mtu: 65_520,
        addresses: parsed(&["198.51.100.1/25", "2001:db8::1/64"]),
        table: Some(254),
        prefixes: parsed(prefixes),
        endpoints: parsed(endpoints),
    }
}

fn open() -> Interface {
    Interface::open("rct0", true, None).unwrap()
}

fn start(desired: &Desired) -> Interface {
    enter_namespace();
    let mut interface = open();
    interface.apply(desired).unwrap();
    interface
}

fn add_underlay() {
    ip("link add wire type veth peer name far");
    ip("address add 192.0.2.1/25 dev wire");
    ip("address add 2001:db8:f::1/64 dev wire nodad");
    ip("link set wire up");
    ip("link set far up");
}

fn eventually(mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(20);
    while !holds() {
        assert!(Instant::now() < deadline, "{}", ip("route show table all"));
        thread::sleep(Duration::from_millis(5));
    }
}

/// Does what the daemon does, and checks that this comes to an end.
fn heal(interface: &mut Interface, desired: &Desired) {
    for _ in 0..20 {
        let changes = interface.changes();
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

fn routes() -> Vec<String> {
    column(&ip("route show table all proto 82").replace("throw ", ""), 0)
}

fn egress(address: &str) -> Option<String> {
    route_to(address.parse().unwrap()).unwrap().map(|egress| egress.interface)
}

fn own_link_local(desired: &Desired) -> String {
    format!("{}/64", link_local(desired.addresses[0].addr()))
}

/// The next frame that is not the kernel's own multicast.
fn next_frame(queue: &mut TunQueue) -> Vec<u8> {
    let mut buffer = vec![0; 1 << 17];
    loop {
        assert!(readable(queue, 20));
        let len = queue.read(&mut buffer).unwrap();
        if !Frame::parse(&buffer[..len]).unwrap().destination().is_multicast() {
            return buffer[..len].to_vec();
        }
    }
}

fn socket(own: &str, peer: &str) -> UdpSocket {
    let socket = UdpSocket::bind((own, 7)).unwrap();
    socket.connect((peer, 7)).unwrap();
    socket.set_read_timeout(Some(Duration::from_secs(20))).unwrap();
    socket
}

/// Each own address with a peer's, and where a frame holds the two.
const PAIRS: [(&str, &str, std::ops::Range<usize>); 2] =
    [("198.51.100.1", "198.51.100.2", 22..30), ("2001:db8::1", "2001:db8::2", 18..50)];

#[test]
fn the_kernel_takes_frames_whole_scattered_and_cut() {
    let interface = start(&desired(&[], &[]));
    let mut queue = interface.queue().unwrap();
    for (own, peer, addresses) in PAIRS {
        let socket = socket(own, peer);
        let sent: Vec<u8> = (0..=250).cycle().take(3000).collect();
        let mut received = [0; 4000];
        for (segment, mtu, offloads) in [
            (3000_u16, 9000, Offloads::ALL),
            (3000, 9000, Offloads::NONE),
            (1001, 1280, Offloads::ALL),
            (1001, 1280, Offloads::NONE),
        ] {
            setsockopt(&socket, sockopt::UdpGsoSegment, &i32::from(segment)).unwrap();
            socket.send(&sent).unwrap();
            let mut frame = next_frame(&mut queue);
            // Swapping the addresses turns the frame around and keeps its sums.
            frame[addresses.clone()].rotate_left(addresses.len() / 2);
            match Frame::parse(&frame).unwrap().fit(mtu, offloads) {
                Fit::Whole => {
                    queue.write(&frame.chunks(700).map(Span::from).collect::<Vec<_>>()).unwrap();
                }
                Fit::Pieces(mut pieces) => {
                    while let Some(len) = pieces.next(&mut received) {
                        queue.write(&[received[..len].into()]).unwrap();
                    }
                }
                other => panic!("{other:?}"),
            }
            for datagram in sent.chunks(segment.into()) {
                let len = socket.recv(&mut received).unwrap();
                assert_eq!(&received[..len], datagram);
            }
        }
    }
}

/// Returns whether the frames went through io_uring.
fn turn_batches_around() -> bool {
    enter_namespace();
    fs::write("/proc/sys/net/ipv6/conf/default/disable_ipv6", "1").unwrap();
    let (mut interface, mut v4) = (open(), desired(&[], &[]));
    v4.addresses.truncate(1);
    interface.apply(&v4).unwrap();
    let mut queue = interface.queue().unwrap();
    let (own, peer, addresses) = PAIRS[0].clone();
    let socket = socket(own, peer);
    let mut buffers = [[0; 100]; BATCH + 2];
    for count in 0..=buffers.len() {
        (0..count).for_each(|len| assert_eq!(socket.send(&[7; 50][..len]).unwrap(), len));
        let mut lens = [usize::MAX; BATCH + 2];
        queue.read_many(&mut buffers.each_mut().map(|buffer| &mut buffer[..]), &mut lens);
        assert_eq!(lens, std::array::from_fn(|n| if n < count { 38 + n } else { 0 }));

        // Every third frame is scattered, and every fifth is no IP packet.
        let is_sound = |n: &usize| n % 5 != 4;
        let frames =
            buffers.iter_mut().zip(lens).take(count).enumerate().map(|(n, (frame, len))| {
                frame[addresses.clone()].rotate_left(4);
                frame[10] *= u8::from(is_sound(&n));
                frame[..len].chunks(if n % 3 == 0 { 7 } else { len }).map(Span::from).collect()
            });
        let frames: Vec<Vec<Span>> = frames.collect();
        let mut written: Vec<_> = (0..count).map(|n| !is_sound(&n)).collect();
        queue.write_many(&frames.iter().map(Vec::as_slice).collect::<Vec<_>>(), &mut written);
        assert!(written.into_iter().eq((0..count).map(|n| is_sound(&n))));
        for len in (0..count).filter(is_sound) {
            assert_eq!(socket.recv(&mut [0; 100]).unwrap(), len);
        }
    }
    ip("link del rct0");
    let mut lens = [1; BATCH + 2];
    queue.read_many(&mut buffers.each_mut().map(|buffer| &mut buffer[..]), &mut lens);
    assert_eq!(lens, [0; BATCH + 2]);
    queue.batches()
}

#[test]
fn batches_keep_their_order_and_use_io_uring_where_it_serves() {
    let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
    let version: Vec<u32> = parsed(&release.split(['.', '-']).take(2).collect::<Vec<_>>());
    let serves = version >= vec![6, 4] && io_uring::IoUring::new(1).is_ok();
    assert_eq!(turn_batches_around(), serves);
}

#[test]
fn batches_keep_their_order_without_io_uring() {
    if alone_after("export RCTUN_IO_URING=0") {
        assert!(!turn_batches_around());
    }
}

#[test]
fn the_kernel_believes_icmp_errors() {
    let interface = start(&desired(&[], &[]));
    fs::write("/proc/sys/net/ipv4/conf/all/rp_filter", "1").unwrap();
    let mut queue = interface.queue().unwrap();
    for (own, peer, _) in PAIRS {
        socket(own, peer).send(&[0; 3000]).unwrap();
        let (frame, mut out) = (next_frame(&mut queue), [0; icmp::MAX_LEN]);
        let len = icmp::reply(&Frame::parse(&frame).unwrap(), icmp::Error::TooBig(1400), &mut out);
        queue.write(&[out[..len.unwrap()].into()]).unwrap();
        eventually(|| ip(&format!("route get {peer}")).contains("mtu 1400"));
    }
}

#[test]
fn offloads_are_set_anew_and_drops_are_counted() {
    let first = start(&desired(&[], &[]));
    assert!(first.offloads().contains(Offloads::CHECKSUM | Offloads::TSO));
    let socket = socket("198.51.100.1", "198.51.100.2");
    let kept = first.keeper().try_clone_to_owned().unwrap();
    drop(first);

    let second = Interface::open("rct0", false, Some(kept)).unwrap();
    let mut queue = second.queue().unwrap();
    assert_eq!(second.offloads(), Offloads::NONE);
    socket.send(b"x").unwrap();
    assert_eq!(next_frame(&mut queue)[..10], [0; 10]);

    let before = second.kernel_drops().unwrap();
    (0..2000).for_each(|_| drop(socket.send(b"x")));
    assert!(second.kernel_drops().unwrap() >= before + 1000);
    drop((second, queue));
    eventually(|| !ip("link").contains("rct0"));
}

#[test]
fn a_write_does_not_move_its_flow() {
    let interface = start(&desired(&[], &[]));
    let mut queues = [interface.queue().unwrap(), interface.queue().unwrap()];
    let (own, peer, addresses) = PAIRS[0].clone();
    let socket = socket(own, peer);
    let send = |queues: &mut [TunQueue]| {
        socket.send(b"x").unwrap();
        let (mut frame, mut taker) = ([0; 200], None);
        eventually(|| {
            taker =
                queues.iter_mut().position(|queue| queue.read(&mut frame).is_ok_and(|n| n == 39));
            taker.is_some()
        });
        (taker.unwrap(), frame)
    };
    let (usual, mut frame) = send(&mut queues);
    frame[addresses].rotate_left(4);
    queues[1 - usual].write(&[frame[..39].into()]).unwrap();
    assert_eq!(socket.recv(&mut frame).unwrap(), 1);
    assert_eq!(send(&mut queues).0, usual);
}

#[test]
fn a_name_in_use_is_refused() {
    let _running = start(&desired(&[], &[]));
    assert!(matches!(Interface::open("rct0", true, None), Err(Error::InUse(_))));
    assert_eq!(addresses().len(), 3);
    ip("tuntap add single mode tun");
    ip("tuntap add tap mode tap multi_queue");
    for name in ["lo", "single", "tap"] {
        assert!(matches!(Interface::open(name, true, None), Err(Error::NameTaken(_))), "{name}");
    }
    ip("tuntap add prepared mode tun multi_queue");
    let prepared = Interface::open("prepared", true, None).unwrap();

    let foreign = prepared.keeper().try_clone_to_owned().unwrap();
    let _other = Interface::open("rct1", true, Some(foreign)).unwrap();
    assert!(ip("link").contains("rct1"));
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
        Interface::open("rct0", true, None).unwrap_err().to_string()
    });
    assert!(without_capabilities.join().unwrap().starts_with("cannot create rct0: CAP_NET_ADMIN"));
    mount::<_, _, _, str>(Some("none"), "/dev/net", Some("tmpfs"), MsFlags::empty(), None).unwrap();
    assert!(Interface::open("rct0", true, None).unwrap_err().to_string().contains("modprobe tun"));
}

#[test]
fn apply_adds_and_removes_only_its_own() {
    let old = desired(&["198.51.100.2/32", "203.0.113.0/25", "2001:db8:1::/48"], &[]);
    let mut interface = start(&old);
    let link_local = own_link_local(&old);
    assert_eq!(addresses(), ["198.51.100.1/25", "2001:db8::1/64", &link_local]);
    assert_eq!(routes(), ["2001:db8:1::/48", "203.0.113.0/25"]);
    let found = route_to("203.0.113.9".parse().unwrap()).unwrap().unwrap();
    assert_eq!((found.mtu, found.source), (65_520, Some(old.addresses[0].addr())));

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
    let first = start(&desired(&["203.0.113.0/24"], &[]));
    let kept = first.keeper().try_clone_to_owned().unwrap();
    drop(first);
    assert_eq!(routes(), ["203.0.113.0/24"]);
    let new = Desired { addresses: parsed(&["198.51.100.1/25"]), ..desired(&[], &[]) };
    let mut second = Interface::open("rct0", true, Some(kept)).unwrap();
    second.apply(&new).unwrap();
    assert_eq!(addresses(), ["198.51.100.1/25", &own_link_local(&new)]);
    assert!(routes().is_empty());
}

#[test]
fn thousands_of_routes_come_and_go() {
    let prefixes = (1..=5000).map(|n| format!("2001:db8:{n:x}::/48").parse().unwrap()).collect();
    let many = Desired { prefixes, ..desired(&[], &[]) };
    let mut interface = start(&many);
    heal(&mut interface, &many);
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
        interface.changes();
        ip(&format!("route del {prefix} dev wire"));
        heal(&mut interface, &wanted);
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
    heal(&mut interface, &both);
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
        heal(&mut interface, &wanted);
        ip(damage);
        assert!(readable(&interface, 20));
        heal(&mut interface, &wanted);
        assert_eq!(state(), sound, "{damage}");
    }
    assert_eq!(queue.read(&mut [0; 100]).unwrap_err().raw_os_error(), Some(libc::EBADFD));
    let mut queue = interface.queue().unwrap();
    socket("198.51.100.1", "203.0.113.1").send(b"x").unwrap();
    assert!(next_frame(&mut queue).ends_with(b"x"));
}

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
            heal(&mut interface, &wanted);
            assert!(ip(&format!("route get {endpoint}")).contains(gateway));
        }
    }
    assert_eq!(routes(), ["0.0.0.0/1", "128.0.0.0/1", far[1], far[0], "8000::/1", "::/1"]);
    ip("route replace default nexthop via 192.0.2.7 nexthop via 192.0.2.8");
    heal(&mut interface, &wanted);
    assert_eq!(ip("route show proto 82").matches("nexthop").count(), 2);

    ip("link set wire down");
    heal(&mut interface, &wanted);
    assert_eq!([near, far[0], far[1]].map(egress), [None, None, None]);
    ip("link set wire up");
    ip("route add default via 192.0.2.7");
    heal(&mut interface, &wanted);
    assert_eq!([near, far[0]].map(|it| egress(it).unwrap()), ["wire"; 2]);

    drop(interface);
    eventually(|| routes().is_empty());
    assert!(ip("route").contains("default via 192.0.2.7"));
}

#[test]
fn another_table_lets_endpoints_through() {
    let _interface = start(&Desired { table: Some(7), ..desired(&["0.0.0.0/0"], &["192.0.2.2"]) });
    add_underlay();
    ip("rule add lookup 7");
    assert_eq!(["192.0.2.2", "192.0.2.3"].map(|it| egress(it).unwrap()), ["wire", "rct0"]);
}

#[test]
fn local_addresses_are_those_that_can_be_bound() {
    let wanted = desired(&[], &[]);
    let mut interface = start(&wanted);
    heal(&mut interface, &wanted);
    add_underlay();
    assert!(interface.changes().underlay);
    ip("link add idle type veth peer name lonely");
    ip("address add 203.0.113.1/24 dev idle");
    ip("link set lonely up");
    ip("address add 2001:db8:d::1/64 dev lonely");
    let usable = parsed::<std::net::IpAddr>(&["127.0.0.1", "192.0.2.1", "::1", "2001:db8:f::1"]);
    eventually(|| interface.local_addresses().unwrap() == usable);
}
