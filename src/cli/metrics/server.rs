//! Serves one page over HTTP: a thread and one request for each client.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::thread::{self, ScopedJoinHandle};
use std::time::{Duration, Instant};

use socket2::SockRef;

/// A further client takes the place of the oldest, so that idle ones cannot keep a scrape out.
const MAX_CLIENTS: usize = 16;
/// From a client's arrival to the end of its answer. Prometheus gives up after as long by default.
const CLIENT_TIME: Duration = Duration::from_secs(10);
const MAX_REQUEST_BYTES: usize = 8 << 10;
const MAX_HEADERS: usize = 64;
/// How often the clients' time is checked.
const TICK: Duration = Duration::from_secs(1);

struct Client<'scope> {
    stream: Arc<TcpStream>,
    arrived: Instant,
    thread: ScopedJoinHandle<'scope, io::Result<()>>,
}

/// Returns only if the listener cannot be set up.
pub fn serve(listener: &TcpListener, page: &(dyn Fn() -> String + Sync)) -> io::Result<()> {
    SockRef::from(listener).set_read_timeout(Some(TICK))?;
    thread::scope(|scope| {
        let mut clients = VecDeque::<Client>::new();
        loop {
            let accepted = listener.accept();
            clients.retain(|client| !client.thread.is_finished());
            for client in clients.iter().filter(|it| it.arrived.elapsed() >= CLIENT_TIME) {
                hang_up(&client.stream);
            }
            let stream = match accepted {
                Ok((stream, _)) => Arc::new(stream),
                Err(error) if error.kind() == ErrorKind::WouldBlock => continue,
                Err(error) => {
                    log::warn!("cannot accept a client: {error}");
                    thread::sleep(TICK);
                    continue;
                }
            };
            let is_full = clients.len() == MAX_CLIENTS;
            if let Some(oldest) = clients.pop_front_if(|_| is_full) {
                hang_up(&oldest.stream);
                drop(oldest.thread.join());
            }
            let shared = stream.clone();
            let spawned = thread::Builder::new().spawn_scoped(scope, move || {
                let outcome = answer(&shared, page);
                hang_up(&shared);
                outcome
            });
            match spawned {
                Ok(thread) => clients.push_back(Client { stream, arrived: Instant::now(), thread }),
                Err(error) => log::warn!("cannot serve a client: {error}"),
            }
        }
    })
}

/// Also ends any read or write that the client's thread is in.
fn hang_up(stream: &TcpStream) {
    // It fails only if the client has gone already.
    let _ = stream.shutdown(Shutdown::Both);
}

fn answer(mut stream: &TcpStream, page: &dyn Fn() -> String) -> io::Result<()> {
    // The stream has inherited the listener's timeout.
    stream.set_read_timeout(None)?;
    let request = read_request(stream)?;
    let wants_body = request.as_ref().is_none_or(|(method, _)| method != "HEAD");
    let (status, body) = match request {
        None => ("400 Bad Request", "not an HTTP request, or too long\n".into()),
        Some((method, _)) if method != "GET" && wants_body => {
            ("501 Not Implemented", "use GET\n".into())
        }
        Some((_, path)) if path == "/metrics" => ("200 OK", page()),
        Some(_) => ("404 Not Found", "the metrics are at /metrics\n".into()),
    };
    let head = format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n\
         Content-Length: {}\r\nConnection: close\r\n\r\n",
        body.len()
    );
    stream.write_all((head + if wants_body { &body } else { "" }).as_bytes())
}

/// The method, and the path without its query. None if the request is malformed or too long.
fn read_request(mut stream: &TcpStream) -> io::Result<Option<(String, String)>> {
    let (mut buffer, mut len) = ([0; MAX_REQUEST_BYTES], 0);
    loop {
        match stream.read(&mut buffer[len..])? {
            0 => return Ok(None),
            count => len += count,
        }
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut request = httparse::Request::new(&mut headers);
        match request.parse(&buffer[..len]) {
            Ok(httparse::Status::Partial) if len < MAX_REQUEST_BYTES => {}
            Ok(httparse::Status::Complete(_)) => {
                let path = request.path.and_then(|target| target.split('?').next());
                return Ok(request.method.map(String::from).zip(path.map(String::from)));
            }
            _ => return Ok(None),
        }
    }
}
