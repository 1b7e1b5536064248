//! Thousands of busy TCP flows, with one thread at each end.

use std::ffi::OsString;
use std::io::{ErrorKind, Read, Write};
use std::net::{Ipv6Addr, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::socket::{Backlog, listen};
use serde_json::json;
use signal_hook::consts::SIGTERM;
use socket2::SockRef;

use crate::flag_for;

const BLOCK: u32 = 128 << 10;
/// A flow that brings nothing for this long counts as silent.
const SILENCE: Duration = Duration::from_secs(3);

#[derive(clap::Args)]
pub struct Send {
    to: SocketAddr,
    #[arg(long)]
    flows: usize,
    #[arg(long)]
    congestion: OsString,
}

impl Send {
    pub fn run(&self) -> Result<()> {
        let connect = |_| {
            let stream = TcpStream::connect(self.to)?;
            SockRef::from(&stream).set_tcp_congestion(self.congestion.as_encoded_bytes())?;
            // This bounds the kernel's memory, and leaves the flow's window alone.
            SockRef::from(&stream).set_tcp_notsent_lowat(BLOCK / 2)?;
            // What is unsent at the end would otherwise hold that memory for minutes.
            SockRef::from(&stream).set_linger(Some(Duration::ZERO))?;
            Ok(stream)
        };
        let flows = (0..self.flows).map(connect).collect::<Result<Vec<_>>>()?;
        let block = vec![1; BLOCK as usize];
        eprintln!("ready");
        serve(&flows, EpollFlags::EPOLLOUT, |flow| (&flows[flow]).write(&block).map(drop))
    }
}

#[derive(clap::Args)]
pub struct Receive {
    port: u16,
    #[arg(long)]
    flows: usize,
}

impl Receive {
    pub fn run(&self) -> Result<()> {
        let listener = TcpListener::bind((Ipv6Addr::UNSPECIFIED, self.port))?;
        listen(&listener, Backlog::MAXCONN)?;
        eprintln!("ready");
        let flows = listener.incoming().take(self.flows).collect::<Result<Vec<_>, _>>()?;
        let (mut block, mut bytes, start) = (vec![0; BLOCK as usize], 0, Instant::now());
        // When each flow last brought something, and the longest that it has not.
        let mut heard = vec![(start, Duration::ZERO); flows.len()];
        serve(&flows, EpollFlags::EPOLLIN, |flow| {
            bytes += (&flows[flow]).read(&mut block)?;
            let (last, longest) = heard[flow];
            heard[flow] = (Instant::now(), longest.max(last.elapsed()));
            Ok(())
        })?;
        let silent = heard.iter().filter(|(last, longest)| last.elapsed().max(*longest) > SILENCE);
        let seconds = start.elapsed().as_secs_f64();
        println!("{}", json!({"bytes": bytes, "seconds": seconds, "silent": silent.count()}));
        Ok(())
    }
}

/// Calls `each` with the place of every flow that is ready, until SIGTERM.
fn serve(
    flows: &[TcpStream],
    ready: EpollFlags,
    mut each: impl FnMut(usize) -> std::io::Result<()>,
) -> Result<()> {
    let (stop, epoll) = (flag_for(SIGTERM)?, Epoll::new(EpollCreateFlags::empty())?);
    for (flow, place) in flows.iter().zip(0..) {
        flow.set_nonblocking(true)?;
        epoll.add(flow, EpollEvent::new(ready, place))?;
    }
    let mut events = [EpollEvent::empty(); 64];
    while !stop.load(Ordering::Relaxed) {
        let count = match epoll.wait(&mut events, 100_u8) {
            Err(Errno::EINTR) => 0,
            count => count?,
        };
        for event in &events[..count] {
            match each(event.data().try_into()?) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                outcome => outcome?,
            }
        }
    }
    Ok(())
}
