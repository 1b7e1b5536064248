//! A lane's thread: turn while there is work, spin a little, then sleep.

use std::io;
use std::os::fd::AsFd;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use arrayvec::ArrayVec;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::spin::Spin;
use super::{Lane, MAX_DEVICES};
use crate::host::{TunQueue, cpu};
use crate::mailbox::{Mailbox, Sender};

/// The watchdog takes a lane that does not turn for stuck.
const LONGEST_SLEEP: Duration = Duration::from_secs(1);

/// The wait for `poll` that ends no sooner than `deadline`.
pub fn timeout(deadline: Instant, now: Instant) -> PollTimeout {
    let millis = deadline.saturating_duration_since(now).as_nanos().div_ceil(1_000_000);
    millis.try_into().unwrap_or(PollTimeout::MAX)
}

enum Order {
    Tun(TunQueue),
    Stop,
}

/// A running lane. Dropping this stops it, and waits until its thread has ended.
pub struct Thread {
    orders: Sender<Order>,
    handle: Option<JoinHandle<()>>,
}

impl Thread {
    pub fn spawn(lane: Lane<TunQueue>) -> io::Result<Self> {
        let inbox = Mailbox::new()?;
        let orders = inbox.sender();
        let builder = std::thread::Builder::new().name(format!("lane{}", lane.index));
        let runner =
            Runner { spin: Spin::new(lane.tuning.busy_poll), lane, orders: inbox, placed: false };
        Ok(Self { orders, handle: Some(builder.spawn(move || runner.run())?) })
    }

    pub fn replace_tun(&self, tun: TunQueue) {
        self.orders.send(Order::Tun(tun));
    }
}

impl Drop for Thread {
    fn drop(&mut self) {
        self.orders.send(Order::Stop);
        // A panic in a lane has been reported already, and aborts a release build.
        let _ = self.handle.take().map(JoinHandle::join);
    }
}

struct Runner {
    lane: Lane<TunQueue>,
    orders: Mailbox<Order>,
    spin: Spin,
    placed: bool,
}

impl Runner {
    fn run(mut self) {
        let mut read_tun = true;
        loop {
            while let Some(order) = self.orders.take() {
                match order {
                    Order::Stop => return,
                    Order::Tun(tun) => self.lane.replace_tun(tun),
                }
            }
            if !self.placed {
                self.place();
            }
            self.lane.work(Instant::now(), read_tun);
            read_tun = self.lane.is_behind() || self.spin() || self.sleep();
        }
    }

    /// Moves the thread to its configured CPU, or else to its NUMA node once it has one.
    fn place(&mut self) {
        let (index, configured) = (self.lane.index, &self.lane.tuning.cpus);
        let cpus = if configured.is_empty() {
            let Some(node) = self.lane.numa_node() else { return };
            cpu::node_cpus(node)
        } else {
            Ok(vec![configured[index % configured.len()]])
        };
        self.placed = true;
        let pinned = cpus.and_then(|cpus| if cpus.is_empty() { Ok(()) } else { cpu::pin(&cpus) });
        if let Err(error) = pinned {
            log::warn!("lane {index} runs on any CPU: {error}; check tuning.cpus");
        }
    }

    /// Looks for work for as long as that is likely to save a wake-up. Returns whether it found some.
    fn spin(&mut self) -> bool {
        let allowance = self.spin.allowance();
        if allowance.is_zero() {
            return false;
        }
        let start = Instant::now();
        loop {
            let now = Instant::now();
            if self.lane.turn(now) {
                self.spin.found_work();
                return true;
            }
            // Whoever is about to give us work may be waiting for this very CPU.
            std::thread::yield_now();
            if now - start >= allowance {
                self.spin.found_nothing();
                return !self.spin.ever_sleeps();
            }
        }
    }

    /// Sleeps until something may have happened. Returns whether the TUN is worth a read.
    fn sleep(&mut self) -> bool {
        let lane = &mut self.lane;
        let now = Instant::now();
        // Arming covers only later completions, so the queues are polled once more.
        if lane.arm(now) && lane.work(now, false) {
            return false;
        }

        let devices = || lane.devices.iter().filter(|(_, device)| !device.dead);
        let mailboxes = [self.orders.as_fd(), lane.commands.as_fd()];
        let tun = lane.wants_tun(now).then(|| lane.tun.as_fd());
        let fds =
            mailboxes.into_iter().chain(devices().map(|(_, device)| device.queues.fd())).chain(tun);
        let mut fds: ArrayVec<_, { MAX_DEVICES + 3 }> =
            fds.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        let deadline = [lane.tx.pause_until(now), lane.deadline()]
            .into_iter()
            .flatten()
            .fold(now + LONGEST_SLEEP, Ord::min);
        lane.counters.sleeps.add(1);
        // If a signal interrupts the wait, the next turn only comes early.
        let _ = poll(&mut fds, timeout(deadline, now));

        let ready: ArrayVec<_, { MAX_DEVICES + 3 }> =
            fds.iter().map(|fd| fd.any() == Some(true)).collect();
        drop(fds);
        let mut ready = ready.into_iter();
        let mut next_is_ready = || ready.next() == Some(true);
        if next_is_ready() {
            self.orders.acknowledge();
        }
        if next_is_ready() {
            lane.commands.acknowledge();
        }
        for (_, device) in lane.devices.iter_mut().filter(|(_, device)| !device.dead) {
            if next_is_ready() {
                device.queues.acknowledge();
                device.armed = false;
            }
        }
        next_is_ready()
    }
}
