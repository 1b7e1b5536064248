//! The least program that carries frames between two offloading TUN devices, with no wire. It is
//! the limit for any TUN daemon.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::io::ErrorKind;
use std::os::fd::AsFd;
use std::process::ExitCode;
use std::sync::Mutex;
use std::{mem, thread};

use anyhow::Result;
use clap::Parser;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::eventfd::{EfdFlags, EventFd};
use rctun::buffer::CAPACITY;
use tun_rs::{DeviceBuilder, SyncDevice};

/// Frames in one direction before the other gets its turn.
const BURST: usize = 64;
/// Frames under way in each direction between two threads.
const BUFFERS: usize = 64;

/// Makes a device `relay` in each of two network namespaces, and relays until it is killed.
#[derive(Parser)]
struct Options {
    #[arg(num_args = 2, required = true)]
    namespaces: Vec<String>,
    /// Give each device a thread, which sleeps until it is handed a frame, as two hosts must
    #[arg(long)]
    two_threads: bool,
}

fn main() -> ExitCode {
    rctun_lab::exit_code(run(&Options::parse()).map(drop))
}

fn run(options: &Options) -> Result<Infallible> {
    let (a, b) = (device(&options.namespaces[0])?, device(&options.namespaces[1])?);
    if !options.two_threads {
        return relay(&a, &b);
    }
    let (at_a, at_b) = (Desk::new()?, Desk::new()?);
    // Neither thread returns unless it fails, and the other must not outlive it.
    let serve = |device, own: &Desk, other| {
        let Err(error) = own.serve(device, other);
        eprintln!("error: {error:#}");
        std::process::exit(1)
    };
    thread::scope(|scope| {
        scope.spawn(|| serve(&a, &at_a, &at_b));
        serve(&b, &at_b, &at_a)
    })
}

fn device(namespace: &str) -> Result<SyncDevice> {
    rctun_bench::enter_namespace(namespace)?;
    let device = DeviceBuilder::new().name("relay").offload(true).enable(true).build_sync()?;
    device.set_nonblocking(true)?;
    Ok(device)
}

fn read(device: &SyncDevice, buffer: &mut [u8]) -> Result<Option<usize>> {
    match device.recv(buffer) {
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
        len => Ok(Some(len?)),
    }
}

fn relay(a: &SyncDevice, b: &SyncDevice) -> Result<Infallible> {
    let mut buffer = vec![0; CAPACITY];
    let mut waits = [a, b].map(|device| PollFd::new(device.as_fd(), PollFlags::POLLIN));
    loop {
        let mut idle = true;
        for (from, to) in [(a, b), (b, a)] {
            for _ in 0..BURST {
                let Some(len) = read(from, &mut buffer)? else { break };
                to.send(&buffer[..len])?;
                idle = false;
            }
        }
        if idle {
            poll(&mut waits, PollTimeout::NONE)?;
        }
    }
}

/// Where a thread is handed frames, and gets its buffers back. Frames are never copied, and the
/// bell costs a system call only while the thread sleeps.
struct Desk {
    trays: Mutex<Trays>,
    bell: EventFd,
}

#[derive(Default)]
struct Trays {
    frames: VecDeque<(Vec<u8>, usize)>,
    /// A stack, so that the buffers in use stay in the cache.
    empty: Vec<Vec<u8>>,
    asleep: bool,
    /// Whether it sleeps for want of a buffer.
    starved: bool,
}

impl Desk {
    fn new() -> Result<Self> {
        let trays = Trays { empty: vec![vec![0; CAPACITY]; BUFFERS], ..Trays::default() };
        Ok(Self { trays: trays.into(), bell: EventFd::from_flags(EfdFlags::EFD_NONBLOCK)? })
    }

    fn with<T>(&self, action: impl FnOnce(&mut Trays) -> T) -> T {
        action(&mut self.trays.lock().expect("a panic ends the process"))
    }

    /// `leave` says whether what it left is worth waking for.
    fn hand(&self, leave: impl FnOnce(&mut Trays) -> bool) -> Result<()> {
        if self.with(|trays| leave(trays) && mem::take(&mut trays.asleep)) {
            self.bell.write(1)?;
        }
        Ok(())
    }

    fn serve(&self, device: &SyncDevice, other: &Self) -> Result<Infallible> {
        let mut waits =
            [self.bell.as_fd(), device.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        let mut frames = VecDeque::new();
        loop {
            self.with(|trays| {
                trays.asleep = false;
                mem::swap(&mut trays.frames, &mut frames);
            });
            for (buffer, len) in frames.drain(..) {
                device.send(&buffer[..len])?;
                other.hand(|trays| {
                    trays.empty.push(buffer);
                    trays.starved
                })?;
            }
            self.forward(device, other)?;

            let (asleep, starved) = self.with(|trays| {
                (trays.asleep, trays.starved) = (trays.frames.is_empty(), trays.empty.is_empty());
                (trays.asleep, trays.starved)
            });
            if asleep {
                poll(&mut waits[..if starved { 1 } else { 2 }], PollTimeout::NONE)?;
                if waits[0].any() == Some(true) {
                    self.bell.read()?;
                }
            }
        }
    }

    fn forward(&self, device: &SyncDevice, other: &Self) -> Result<()> {
        for _ in 0..BURST {
            let Some(mut buffer) = self.with(|trays| trays.empty.pop()) else { break };
            let Some(len) = read(device, &mut buffer)? else {
                self.with(|trays| trays.empty.push(buffer));
                break;
            };
            other.hand(|trays| {
                trays.frames.push_back((buffer, len));
                true
            })?;
        }
        Ok(())
    }
}
