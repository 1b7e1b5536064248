use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::thread;
use std::time::Instant;

use nix::sys::resource::{Resource, setrlimit};
use nix::unistd::seteuid;
use tempfile::TempDir;

use super::server::{CLIENTS_PER_USER, REQUEST_TIMEOUT, UNTRUSTED_CLIENTS};
use super::*;
use crate::host::tests::{alone, readable};

const TIMEOUT: Duration = Duration::from_secs(60);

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
            for (id, _) in server.requests(Instant::now()) {
                server.reply(&[id], response);
            }
            thread::yield_now();
        }
        client.join().unwrap()
    })
}

fn is_closed(mut stream: &UnixStream) -> bool {
    stream.set_nonblocking(true).unwrap();
    stream.read_to_end(&mut Vec::new()).is_ok()
}

#[test]
fn a_response_larger_than_the_socket_buffer_arrives_whole() {
    let (_folder, path, mut server) = bound();
    let status = Status { warnings: vec!["x\n".repeat(1 << 19)], ..Status::default() };
    let response = Response::Status(Box::new(status));
    let answer = serving(&mut server, &response, || ask(&path, &Request::Status, TIMEOUT));
    assert_eq!(answer.unwrap(), response);
}

#[test]
fn unknown_fields_pass_and_unknown_requests_get_an_error() {
    let (_folder, path, mut server) = bound();
    let mut answer = |line: &'static [u8]| {
        serving(&mut server, &Response::Reloaded { changed: None, needs_restart: vec![] }, || {
            let mut stream = UnixStream::connect(&path).unwrap();
            stream.write_all(line).unwrap();
            io::read_to_string(stream).unwrap()
        })
    };
    let reloaded = "{\"response\":\"reloaded\",\"changed\":null,\"needs_restart\":[]}\n";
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
    assert!(matches!(ask(&path, &Request::Status, TIMEOUT), Err(Error::NotRunning(_))));
    Server::bind_at(path).unwrap();
}

#[test]
fn silent_clients_make_room_and_expire() {
    let (_folder, path, mut server) = bound();
    let start = Instant::now();
    let mut connect = |_| {
        let stream = UnixStream::connect(&path).unwrap();
        assert_eq!(server.requests(start), []);
        stream
    };
    let silent: Vec<_> = (0..=CLIENTS_PER_USER).map(&mut connect).collect();
    assert!(is_closed(&silent[0]) && !silent[1..].iter().any(is_closed));
    assert_eq!(server.requests(start + REQUEST_TIMEOUT), []);
    assert!(silent.iter().all(is_closed));
}

#[test]
fn a_client_that_is_being_answered_keeps_its_place_and_a_later_one_is_told_why_it_has_none() {
    let (_folder, path, mut server) = bound();
    let status = Status { warnings: vec!["x".repeat(1 << 20)], ..Status::default() };
    let response = Response::Status(Box::new(status));
    let slow_readers = [(); CLIENTS_PER_USER].map(|()| {
        let mut stream = UnixStream::connect(&path).unwrap();
        stream.write_all(&encode(&Request::Status).unwrap()).unwrap();
        let [(id, _)] = server.requests(Instant::now())[..] else { panic!("no request") };
        server.reply(&[id], &response);
        stream
    });
    serving(&mut server, &response, || {
        let refused = status_within(&path, Duration::from_secs(4));
        assert!(matches!(refused, Err(Error::Busy(_))), "{refused:?}");
        for stream in slow_readers {
            assert_eq!(
                serde_json::from_reader::<_, Response>(io::BufReader::new(stream)).unwrap(),
                response
            );
        }
        assert_eq!(ask(&path, &Request::Status, TIMEOUT).unwrap(), response);
    });
}

#[test]
fn a_socket_that_was_removed_with_its_folder_is_put_back() {
    let (folder, path, mut server) = bound();
    std::fs::remove_dir_all(folder.path()).unwrap();
    server.restore();
    let answer = serving(&mut server, &Response::Denied, || ask(&path, &Request::Status, TIMEOUT));
    assert_eq!(answer.unwrap(), Response::Denied);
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
    assert_eq!(Vec::from_iter(server.requests(now).into_iter().map(|it| it.1)), [reload]);
    assert_eq!(io::read_to_string(stranger).unwrap(), "{\"response\":\"denied\"}\n");
}

#[test]
fn a_long_reload_from_another_user_is_denied() {
    let (_folder, _path, mut server) = bound();
    let (mut ours, theirs) = UnixStream::pair().unwrap();
    server.admit(theirs, u32::MAX, Instant::now()).unwrap();
    ours.write_all(&[b' '; 8192]).unwrap();
    assert_eq!(server.requests(Instant::now()), []);
    assert_eq!(io::read_to_string(ours).unwrap(), "{\"response\":\"denied\"}\n");
}

#[test]
fn root_is_answered_in_one_round_behind_a_backlog_of_another_user() {
    if !alone() {
        return;
    }
    let (folder, path, mut server) = bound();
    std::fs::set_permissions(&folder, PermissionsExt::from_mode(0o755)).unwrap();
    let request = || {
        let mut stream = UnixStream::connect(&path).unwrap();
        stream.write_all(&encode(&Request::Reload { snapshot: None }).unwrap()).unwrap();
        stream
    };
    seteuid(65_534.into()).expect("this test needs root");
    let _backlog = [(); 100].map(|()| request());
    seteuid(0.into()).unwrap();
    let _root = request();
    assert_eq!(server.requests(Instant::now()).len(), 1);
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
    let duplicates: Vec<_> = std::iter::from_fn(|| early.try_clone().ok()).collect();
    assert_eq!(server.requests(Instant::now()), []);
    assert!(!readable(&server.fd(), 0));

    drop(duplicates);
    assert_eq!(server.requests(Instant::now())[0].1, Request::Status);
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

/// Asks a stand-in for the daemon, which `answer` plays on the first connection. Later connections
/// get no answer.
fn ask_stand_in(
    timeout: Duration,
    answer: impl FnOnce(&UnixStream) + Send,
) -> Result<Response, Error> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("rct0.sock");
    let listener = UnixListener::bind(&path).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| {
            let (stream, _) = listener.accept().unwrap();
            answer(&stream);
            // Stays open until the client hangs up.
            io::read_to_string(stream).unwrap();
        });
        ask(&path, &Request::Status, timeout)
    })
}

#[test]
fn time_that_runs_out_behind_other_clients_is_not_blamed_on_a_stuck_daemon() {
    let busy = encode(&Response::Failed { error: BUSY.into() }).unwrap();
    let answer = ask_stand_in(Duration::from_secs(2), |mut it| it.write_all(&busy).unwrap());
    assert!(matches!(answer, Err(Error::Busy(_))), "{answer:?}");
}

#[test]
fn an_answer_that_keeps_arriving_is_read_to_its_end() {
    let (timeout, line) = (Duration::from_secs(2), encode(&Response::Denied).unwrap());
    let answer = ask_stand_in(timeout, |mut stream| {
        for byte in &line {
            thread::sleep(2 * timeout / u32::try_from(line.len()).unwrap());
            stream.write_all(&[*byte]).unwrap();
        }
    });
    assert_eq!(answer.unwrap(), Response::Denied);
}

#[test]
fn an_answer_that_stops_half_way_times_out() {
    let answer = ask_stand_in(Duration::from_secs(2), |mut it| it.write_all(b"{").unwrap());
    assert!(matches!(answer, Err(Error::Timeout(_))), "{answer:?}");
}
