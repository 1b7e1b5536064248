//! The TCP fabric against plain sockets, which write its frames by hand.

use std::fs::File;
use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::process::Command;

use nix::sys::resource::{Resource, setrlimit};
use rctun::buffer::CAPACITY;
use rctun::fabric::{Cause, Event};

use super::Bench;
use crate::support::endpoint::{DEPTH, Endpoint};
use crate::support::{eventually, pattern, readable};

const REQUEST: &[u8] = b"rctn\x01\x02hi";

fn plain_caller() -> (Bench, TcpStream, Endpoint) {
    let mut bench = Bench::tcp();
    let mut socket = TcpStream::connect(bench.address).unwrap();
    socket.set_nodelay(true).unwrap();
    socket.write_all(REQUEST).unwrap();
    let end = bench.accept();
    let mut answer = [0; 9];
    socket.read_exact(&mut answer).unwrap();
    assert_eq!(&answer, b"rctn\x02\x03yes");
    (bench, socket, end)
}

fn frame(message: &[u8]) -> Vec<u8> {
    [&u32::try_from(message.len()).unwrap().to_be_bytes(), message].concat()
}

/// Runs the listener, which must find no event, until it has closed `socket`.
fn wait_for_close(bench: &mut Bench, socket: &mut TcpStream) {
    socket.set_nonblocking(true).unwrap();
    eventually("the socket to be closed", || {
        readable(bench.listener.fd(), 10);
        assert!(bench.listener.next_event().is_none());
        (socket.read(&mut [0]).err().map(|e| e.kind()) != Some(ErrorKind::WouldBlock)).then_some(())
    });
}

#[test]
fn frames_may_be_split_anywhere() {
    let messages = [1, 700, 3, 9, 5100, 2].map(|len| pattern(len, len));
    let bytes = messages.each_ref().map(|message| frame(message)).concat();
    let (_bench, mut socket, mut end) = plain_caller();
    for piece in [1, 2, 3, 5, 7, 511, 513, 4000, bytes.len()] {
        (0..messages.len()).for_each(|slot| end.receive(slot));
        let mut received = Vec::new();
        for piece in bytes.chunks(piece) {
            socket.write_all(piece).unwrap();
            assert!(readable(end.queues.fd(), 30_000));
            received.extend(end.poll());
        }
        eventually("the rest", || {
            received.extend(end.poll());
            (received.len() == messages.len()).then_some(())
        });
        assert_eq!(Vec::from_iter(received.iter().map(|it| end.message(it))), messages);
    }
}

#[test]
fn a_full_socket_delays_sends_and_loses_none() {
    let (_bench, mut socket, mut end) = plain_caller();
    let (mut posted, mut completed) = (0, 0);
    while posted - completed < DEPTH {
        end.send(posted, &pattern(posted, CAPACITY));
        posted += 1;
        completed += end.poll().len();
    }
    let reader = std::thread::spawn(move || {
        let mut bytes = vec![0; 4 + CAPACITY];
        for n in 0..posted {
            socket.read_exact(&mut bytes).unwrap();
            assert!(bytes == frame(&pattern(n, CAPACITY)));
        }
        socket
    });
    while completed < posted {
        assert!(readable(end.queues.fd(), 30_000));
        completed += end.poll().iter().inspect(|it| assert_eq!(it.error, None)).count();
    }
    let _socket = reader.join().unwrap();
    assert!(!readable(end.queues.fd(), 0));
}

#[test]
fn a_bad_frame_or_the_end_of_the_stream_fails_the_receive() {
    let too_long = frame(&[1; CAPACITY + 1]);
    for bytes in [&too_long[..100], &[0xff; 4], &[0; 4], &[0, 0, 0, 2, 1], &[]] {
        let (_bench, mut socket, mut end) = plain_caller();
        end.receive(0);
        socket.write_all(bytes).unwrap();
        let _open = (bytes.len() == 4 || bytes.len() == 100).then_some(socket);
        assert!(eventually("a completion", || end.poll().pop()).error.is_some());
        assert!(!readable(end.queues.fd(), 0));
    }
}

#[test]
fn a_frame_without_a_receive_ends_the_connection() {
    let (mut bench, mut socket, mut end) = plain_caller();
    socket.write_all(&frame(b"x")).unwrap();
    assert!(readable(end.queues.fd(), 30_000));
    assert_eq!(end.poll(), []);
    assert!(matches!(bench.listener_event(), Event::Failed { .. }));
    end.receive(0);
    assert_eq!(end.poll()[0].error, Some(Cause::Other("a message came with no receive posted")));
}

#[test]
fn strangers_are_dropped_for_nonsense_and_for_silence() {
    let mut bench = Bench::tcp();
    for bytes in [b"GET / HTTP/1.1\r\n", &REQUEST[..7]] {
        let mut socket = TcpStream::connect(bench.address).unwrap();
        socket.write_all(bytes).unwrap();
        wait_for_close(&mut bench, &mut socket);
    }
}

/// Runs the calling test alone in a new process, and returns true in that process.
fn alone() -> bool {
    if std::env::var_os("RCTUN_TEST_ALONE").is_some() {
        return true;
    }
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", std::thread::current().name().unwrap()]).env("RCTUN_TEST_ALONE", "1");
    let output = String::from_utf8(command.output().unwrap().stdout).unwrap();
    assert!(output.contains("ok. 1 passed"), "{output}");
    false
}

#[test]
fn strangers_are_few_and_keep_no_caller_out() {
    if alone() {
        let descriptors = || std::fs::read_dir("/proc/self/fd").unwrap().count();
        let mut bench = Bench::tcp();
        let before = descriptors();
        let mut crowd = Vec::new();
        for _ in 0..300 {
            crowd.push(TcpStream::connect(bench.address).unwrap());
            assert!(bench.listener.next_event().is_none());
        }
        assert!(descriptors() <= before + crowd.len() + 256);
        bench.connect();
    }
}

#[test]
fn a_listener_without_descriptors_rests_and_recovers() {
    if alone() {
        let mut bench = Bench::tcp();
        let mut socket = TcpStream::connect(bench.address).unwrap();
        socket.write_all(REQUEST).unwrap();
        setrlimit(Resource::RLIMIT_NOFILE, 64, 64).unwrap();
        let hoard: Vec<_> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
        assert!(readable(bench.listener.fd(), 30_000));
        eventually("the listener to rest", || {
            assert!(bench.listener.next_event().is_none());
            (!readable(bench.listener.fd(), 0)).then_some(())
        });
        drop(hoard);
        assert_eq!(bench.request().2, b"hi");
    }
}
