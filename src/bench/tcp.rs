//! A test over TCP, through the tunnel or over the underlay, depending on the address.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::time::{Duration, Instant};
use std::{io, panic, thread};

use super::protocol::Flow;
use super::wait::Deadline;
use super::{Error, Link, PING, Result, STALL_TIMEOUT};

/// The bytes in one read or write.
const BLOCK: usize = 128 << 10;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

pub fn connect(address: SocketAddr) -> Result<TcpStream> {
    let stream = TcpStream::connect_timeout(&address, CONNECT_TIMEOUT).map_err(|error| {
        let fix = match error.kind() {
            io::ErrorKind::ConnectionRefused => "run `rctun bench --server` there",
            _ => "check that it answers ping, and that no firewall blocks the port",
        };
        Error::Other(format!("cannot connect to {address}: {error}; {fix}"))
    })?;
    prepare(&stream)?;
    Ok(stream)
}

/// Turns off Nagle's algorithm, and gives every read and write a timeout.
pub fn prepare(stream: &TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(STALL_TIMEOUT))?;
    stream.set_write_timeout(Some(STALL_TIMEOUT))
}

/// One stream or more.
pub struct TcpLink(pub Vec<TcpStream>);

impl TcpLink {
    /// Runs `work` on every stream, a thread each, and adds up the results.
    fn on_each(&self, work: impl Fn(&TcpStream) -> Result<u64> + Sync) -> Result<u64> {
        let work = &work;
        thread::scope(|scope| {
            let start = |stream| thread::Builder::new().spawn_scoped(scope, move || work(stream));
            let threads = self.0.iter().map(start).collect::<io::Result<Vec<_>>>()?;
            let results = threads.into_iter().map(|thread| thread.join());
            results.map(|result| result.unwrap_or_else(|panic| panic::resume_unwind(panic))).sum()
        })
    }
}

impl Link for TcpLink {
    fn source(&mut self, duration: Duration) -> Result<()> {
        let end = Instant::now() + duration;
        let block = vec![0x5a; BLOCK];
        let write = |mut stream: &TcpStream| {
            let mut bytes = 0;
            while bytes == 0 || Instant::now() < end {
                bytes += stream.write(&block)? as u64;
            }
            stream.shutdown(Shutdown::Write)?;
            Ok(bytes)
        };
        self.on_each(write).map(drop)
    }

    fn sink(&mut self, duration: Duration) -> Result<Flow> {
        let (start, deadline) = (Instant::now(), Deadline::with_margin(duration));
        let bytes = self.on_each(|mut stream| {
            let (mut block, mut bytes) = (vec![0; BLOCK], 0);
            loop {
                deadline.left()?;
                match stream.read(&mut block)? {
                    0 => return Ok(bytes),
                    read => bytes += read as u64,
                }
            }
        })?;
        Ok(Flow { bytes, elapsed: start.elapsed() })
    }

    fn ping(&mut self) -> Result<()> {
        let mut message = [0; PING];
        self.0[0].write_all(&message)?;
        Ok(self.0[0].read_exact(&mut message)?)
    }

    fn finish(&mut self) -> Result<()> {
        Ok(self.0[0].shutdown(Shutdown::Write)?)
    }

    fn echo(&mut self, duration: Duration) -> Result<()> {
        let (deadline, mut message) = (Deadline::with_margin(duration), [0; PING]);
        loop {
            deadline.left()?;
            match self.0[0].read(&mut message)? {
                0 => return Ok(()),
                read => self.0[0].write_all(&message[..read])?,
            }
        }
    }
}
