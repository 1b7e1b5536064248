use std::io::{Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::thread;
use std::time::Instant;

use nix::sys::resource::{Resource, setrlimit};
use tempfile::TempDir;

use super::server::{CLIENTS_PER_USER, REQUEST_TIMEOUT, UNTRUSTED_CLIENTS};
use super::*;
use crate::host::tests::{alone, readable};

const PATIENCE: Duration = Duration::from_secs(60);

fn bound() -> (TempDir, PathBuf, Server) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("rct0.sock");
    let server = Server::bind_at(path.clone()).unwrap();
    (folder, path, server)
}

/// Answers every request with `response` until `client` returns.
fn serving<T: Send>(
    server: &mut Server,
    response: &Response,
    client: impl FnOnce() -> T + Send,
) -> T {
    thread::scope(|scope| {
        let client = scope.spawn(client);
        while !client.is_finished() {
            while let Some((id, _)) = server.next_request(Instant::now()) {
                server.reply(id, response);
            }
            thread::yield_now();
        }
        client.join().unwrap()
    })
}

fn is_closed(mut stream: &UnixStream) -> bool {
    stream.set_nonblocking(true).unwrap();
    matches!(stream.read(&mut [0]), Ok(0))
}

#[test]
fn a_response_larger_than_the_socket_buffer_arrives_whole() {
    let (_folder, path, mut server) = bound();
    let status = Status { warnings: vec!["x\n".repeat(1 << 19)], ..Status::default() };
    let response = Response::Status(Box::new(status));
    let answer = serving(&mut server, &response, || ask(&path, &Request::Status, PATIENCE));
    assert_eq!(answer.unwrap(), response);
}

#[test]
fn unknown_fields_pass_and_unknown_requests_get_an_error() {
    let (_folder, path, mut server) = bound();
    let mut answer = |line: &'static [u8]| {
        serving(&mut server, &Response::Reloaded { needs_restart: vec![] }, || {
            let mut stream = UnixStream::connect(&path).unwrap();
            stream.write_all(line).unwrap();
            io::read_to_string(stream).unwrap()
        })
    };
    let reloaded = "{\"response\":\"reloaded\",\"needs_restart\":[]}\n";
    assert_eq!(answer(b"{\"request\":\"reload\",\"later\":1}\n"), reloaded);
    for line in [&b"{\"request\":\"later\"}\n"[..], b"\xff\n", b"\n"] {
        assert!(answer(line).starts_with("{\"response\":\"failed\""));
    }
}

#[test]
fn a_live_socket_is_refused_and_a_stale_one_replaced() {
    let (_folder, path, server) = bound();
    assert!(matches!(Server::bind_at(path.clone()), Err(Error::Running(_))));
    drop(server);
    assert!(!path.exists());
    drop(UnixListener::bind(&path).unwrap());
    assert!(matches!(ask(&path, &Request::Status, PATIENCE), Err(Error::NotRunning(_))));
    Server::bind_at(path).unwrap();
}

#[test]
fn silent_clients_make_room_and_expire() {
    let (_folder, path, mut server) = bound();
    let start = Instant::now();
    let mut connect = |_| {
        let stream = UnixStream::connect(&path).unwrap();
        assert_eq!(server.next_request(start), None);
        stream
    };
    let silent: Vec<_> = (0..=CLIENTS_PER_USER).map(&mut connect).collect();
    assert!(is_closed(&silent[0]) && !silent[1..].iter().any(is_closed));
    assert_eq!(server.next_request(start + REQUEST_TIMEOUT), None);
    assert!(silent.iter().all(is_closed));
}

#[test]
fn other_users_can_neither_reload_nor_crowd_out_root() {
    let (_folder, _path, mut server) = bound();
    let now = Instant::now();
    let mut connect = |user| {
        let (ours, theirs) = UnixStream::pair().unwrap();
        server.admit(theirs, user, now).unwrap();
        ours
    };
    let root = connect(0);
    let crowd: Vec<_> = (0..200).map(|n| connect(u32::MAX - n % 10)).collect();
    assert_eq!(crowd.iter().filter(|stream| !is_closed(stream)).count(), UNTRUSTED_CLIENTS);

    let (stranger, reload) = (&crowd[199], Request::Reload { snapshot: None });
    for mut stream in [stranger, &root] {
        stream.write_all(&encode(&reload).unwrap()).unwrap();
    }
    assert_eq!(server.next_request(now).unwrap().1, reload);
    assert_eq!(server.next_request(now), None);
    assert_eq!(io::read_to_string(stranger).unwrap(), "{\"response\":\"denied\"}\n");
}

#[test]
fn without_a_descriptor_to_spare_it_sleeps_and_answers_later() {
    if !alone() {
        return;
    }
    let (_folder, path, mut server) = bound();
    let request = || {
        let mut stream = UnixStream::connect(&path).unwrap();
        stream.write_all(&encode(&Request::Status).unwrap()).unwrap();
        stream
    };
    let early = request();
    setrlimit(Resource::RLIMIT_NOFILE, 64, 64).unwrap();
    let hoard: Vec<_> = std::iter::from_fn(|| early.try_clone().ok()).collect();
    assert_eq!(server.next_request(Instant::now()), None);
    assert!(!readable(&server.fd(), 0));

    drop(hoard);
    assert_eq!(server.next_request(Instant::now()).unwrap().1, Request::Status);
    let _late = request();
    assert!(readable(&server.fd(), 0));
}

#[test]
fn a_request_without_end_is_cut_off() {
    let (_folder, path, mut server) = bound();
    let endless = vec![b' '; 2 * Snapshot::MAX_JSON_BYTES];
    let send = || UnixStream::connect(&path).unwrap().write_all(&endless);
    assert!(serving(&mut server, &Response::Denied, send).is_err());
}

#[test]
fn a_daemon_that_does_not_answer_times_out() {
    let (_folder, path, _server) = bound();
    let answer = ask(&path, &Request::Status, Duration::from_millis(20));
    assert!(matches!(answer, Err(Error::Timeout(_))));
}
