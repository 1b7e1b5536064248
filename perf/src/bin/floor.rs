//! The least that two nodes can do. Each has a thread and an offloading TUN device. It copies every
//! frame into the other's ring, in place of DMA. There is no protocol, no check and no queue.

use std::convert::Infallible;
use std::io::ErrorKind;
use std::os::fd::AsFd;
use std::process::ExitCode;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Mutex, MutexGuard};

use anyhow::Result;
use clap::Parser;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::eventfd::{EfdFlags, EventFd};
use rctun::buffer::{CAPACITY, TxBuffer, TxPool};
use tun_rs::{DeviceBuilder, SyncDevice};

/// The frames in a ring. Of the powers of two from 4 to 128, none is faster.
const SLOTS: usize = 32;

/// Makes a device `floor` in each of two network namespaces, and joins them until it is killed.
#[derive(Parser)]
struct Options {
    near: String,
    far: String,
}

fn main() -> ExitCode {
    rctun_lab::exit_code(run(&Options::parse()))
}

fn run(Options { near, far }: &Options) -> Result<()> {
    let [near, far] = [Node::new(near)?, Node::new(far)?];
    let threads = rctun_lab::in_parallel([(&near, &far), (&far, &near)], |(node, peer)| {
        let Err(error) = node.serve(peer);
        // The other thread must not outlive this one.
        eprintln!("error: {error:#}");
        std::process::exit(1)
    });
    threads.map(|_: Vec<()>| ())
}

/// Keeps what different threads write in different cache lines.
#[derive(Default)]
#[repr(align(128))]
struct Apart<T>(T);

struct Frame {
    buffer: TxBuffer,
    len: usize,
}

struct Node {
    device: SyncDevice,
    /// The frames from the peer. The counts below keep the two threads from ever meeting at a lock.
    ring: Vec<Apart<Mutex<Frame>>>,
    filled: Apart<AtomicUsize>,
    emptied: Apart<AtomicUsize>,
    asleep: Apart<AtomicBool>,
    bell: EventFd,
}

impl Node {
    fn new(namespace: &str) -> Result<Self> {
        rctun_bench::enter_namespace(namespace)?;
        let device = DeviceBuilder::new().name("floor").offload(true).enable(true).build_sync()?;
        device.set_nonblocking(true)?;
        // Such a pool lies on huge pages, as rctun's buffers do.
        let mut pool = TxPool::new(SLOTS)?;
        let buffers = std::iter::from_fn(|| pool.take());
        let ring = buffers.map(|buffer| Apart(Frame { buffer, len: 0 }.into())).collect();
        let (filled, emptied, asleep) = Default::default();
        let bell = EventFd::from_flags(EfdFlags::EFD_NONBLOCK)?;
        Ok(Self { device, ring, filled, emptied, asleep, bell })
    }

    fn waiting(&self) -> usize {
        self.filled.0.load(SeqCst) - self.emptied.0.load(SeqCst)
    }

    fn has_room(&self) -> bool {
        self.waiting() < self.ring.len()
    }

    fn slot(&self, count: &Apart<AtomicUsize>) -> MutexGuard<'_, Frame> {
        self.ring[count.0.load(SeqCst) % self.ring.len()].0.lock().expect("a panic ends all")
    }

    fn wake(&self) -> Result<()> {
        if self.asleep.0.swap(false, SeqCst) {
            self.bell.write(1)?;
        }
        Ok(())
    }

    fn serve(&self, peer: &Self) -> Result<Infallible> {
        let mut frame = vec![0; CAPACITY];
        loop {
            let delivered = self.deliver(peer)?;
            if !self.send(peer, &mut frame)? && !delivered {
                self.sleep(peer)?;
            }
        }
    }

    /// Writes the frames of the ring to the device. Returns whether there was any.
    fn deliver(&self, peer: &Self) -> Result<bool> {
        let mut any = false;
        while self.waiting() > 0 {
            let frame = self.slot(&self.emptied);
            self.device.send(&frame.buffer.bytes()[..frame.len])?;
            drop(frame);
            self.emptied.0.fetch_add(1, SeqCst);
            if self.waiting() + 1 >= self.ring.len() {
                peer.wake()?;
            }
            any = true;
        }
        Ok(any)
    }

    /// Moves the frames of the device to the peer's ring. Returns whether there was any.
    fn send(&self, peer: &Self, frame: &mut [u8]) -> Result<bool> {
        let mut any = false;
        while peer.has_room() {
            let len = match self.device.recv(frame) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                len => len?,
            };
            let mut slot = peer.slot(&peer.filled);
            slot.buffer.bytes_mut()[..len].copy_from_slice(&frame[..len]);
            slot.len = len;
            drop(slot);
            peer.filled.0.fetch_add(1, SeqCst);
            peer.wake()?;
            any = true;
        }
        Ok(any)
    }

    fn sleep(&self, peer: &Self) -> Result<()> {
        self.asleep.0.store(true, SeqCst);
        let mut waits =
            [self.bell.as_fd(), self.device.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        if self.waiting() == 0 {
            poll(&mut waits[..1 + usize::from(peer.has_room())], PollTimeout::NONE)?;
            if waits[0].any() == Some(true) {
                self.bell.read()?;
            }
        }
        self.asleep.0.store(false, SeqCst);
        Ok(())
    }
}
