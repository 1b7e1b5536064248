//! The interface against the real kernel. Each test's thread has a network namespace of its own,
//! which ends with it, and checks the results with `ip`.

mod frames;
mod guards;
mod interface;
mod pins;
mod watcher;

use std::net::UdpSocket;
use std::os::fd::AsFd;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, thread};

use nix::poll::{PollFd, PollFlags, poll};
use nix::sched::{CloneFlags, unshare};

use super::*;
use crate::config::Mode;
use crate::packet::Frame;
use crate::routing::Mirror;

/// For tests that change the whole process. Runs the calling test again in a process of its own,
/// and checks that it passes. Returns true in that process.
pub fn alone() -> bool {
    alone_after("true")
}

/// Like [`alone`], in a process that a shell `script` has prepared.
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
        mac: None,
        bridge: None,
        mtu: 65_520,
        addresses: parsed(&["198.51.100.1/25", "2001:db8::1/64"]),
        table: Some(254),
        prefixes: parsed(prefixes).into_iter().collect(),
        is_guarded: false,
        endpoints: parsed(endpoints),
        is_isolated: false,
    }
}

fn spec(name: &str) -> DeviceSpec {
    DeviceSpec { name: name.into(), netns: None, mode: Mode::Ip }
}

fn open() -> Interface {
    Interface::open(&spec("rct0"), true).unwrap()
}

fn start(desired: &Desired) -> Interface {
    enter_namespace();
    let mut interface = open();
    interface.apply(desired).unwrap();
    interface
}

/// Reads all waiting notifications, and returns what they mean.
fn changes(interface: &mut Interface) -> Changes {
    while readable(&interface.fd(), 0) {
        interface.read_notifications(&mut Mirror::default());
    }
    interface.take_changes()
}

fn eventually(mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(20);
    while !holds() {
        assert!(Instant::now() < deadline, "{}", ip("route show table all"));
        thread::sleep(Duration::from_millis(5));
    }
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
