//! Many cluster members in one process, for a daemon to be measured among. Each gossips as a daemon
//! does, from a UDP port of its own, and none takes a call.

use std::net::{IpAddr, Ipv6Addr, SocketAddr, UdpSocket};
use std::path::PathBuf;
use std::time::{Instant, SystemTime};

use anyhow::Result;
use clap::Parser;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use rctun::cluster::{Gossip, MAX_DATAGRAM, Member};
use rctun::config::{Key, read_keys};

const FIRST_PORT: u16 = 10_000;
/// The longest sleep in milliseconds. One more member starts after each.
const STEP: u8 = 5;

#[derive(Parser)]
struct Args {
    count: u16,
    /// This host's address
    endpoint: IpAddr,
    /// The member to join
    seed: SocketAddr,
    key_file: PathBuf,
}

fn start(args: &Args, keys: &[Key], number: u16) -> Result<(UdpSocket, Gossip)> {
    let port = FIRST_PORT + number;
    let me = Member {
        run: fastrand::u64(1..),
        name: format!("idle{number}"),
        addresses: vec![Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 1, number).into()],
        endpoints: vec![args.endpoint],
        port,
        tcp_port: port,
        groups: Some(Vec::new()),
        ..Member::default()
    };
    let mut gossip = Gossip::new(me, keys, fastrand::u64(..), Instant::now(), SystemTime::now())?;
    gossip.set_seeds(vec![args.seed]);
    let socket = UdpSocket::bind((args.endpoint, port))?;
    socket.set_nonblocking(true)?;
    Ok((socket, gossip))
}

fn main() -> Result<()> {
    let args = Args::parse();
    let (keys, epoll) = (read_keys(&args.key_file)?, Epoll::new(EpollCreateFlags::empty())?);
    let (mut members, mut ready) = (Vec::new(), [EpollEvent::empty(); 256]);
    let (mut unstarted, mut buffer) = (0..args.count, [0; MAX_DATAGRAM + 1]);
    let began = Instant::now();
    loop {
        let is_due = began.elapsed().as_millis() >= u128::from(STEP) * u128::from(unstarted.start);
        if let Some(number) = is_due.then(|| unstarted.next()).flatten() {
            let (socket, _) = members.push_mut(start(&args, &keys, number)?);
            epoll.add(&*socket, EpollEvent::new(EpollFlags::EPOLLIN, number.into()))?;
        }
        let count = epoll.wait(&mut ready, STEP)?;
        for event in &ready[..count] {
            let (socket, gossip) = &mut members[usize::try_from(event.data())?];
            while let Ok((len, from)) = socket.recv_from(&mut buffer) {
                gossip.receive(from, &buffer[..len], Instant::now());
            }
        }
        for (socket, gossip) in &mut members {
            let now = Instant::now();
            if gossip.deadline().is_some_and(|due| due <= now) {
                gossip.poll(now);
            }
            while let Some((to, datagram)) = gossip.next_datagram() {
                // Gossip survives a loss.
                let _ = socket.send_to(&datagram, to);
            }
        }
    }
}
