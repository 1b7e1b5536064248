//! The control thread's loop, from the first wait to the last.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use arrayvec::ArrayVec;
use nix::poll::{PollFd, PollFlags, poll};

use super::Daemon;
use super::socket::{Request, Response};
use crate::host::{Signal, systemd};
use crate::lane::thread::timeout;

/// How long connections get to close in good order. What is left then goes with the process.
const FAREWELL: Duration = Duration::from_secs(1);

/// Sleeps until a descriptor is readable or `deadline`, and says which are.
fn wait<const N: usize>(fds: [Option<BorrowedFd>; N], deadline: Instant) -> [bool; N] {
    let mut watched: ArrayVec<_, N> =
        fds.into_iter().flatten().map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
    // An interrupted wait is an early one.
    let _ = poll(&mut watched, timeout(deadline, Instant::now()));
    let mut ready = watched.iter().map(|fd| fd.any() == Some(true));
    fds.map(|fd| fd.is_some() && ready.next() == Some(true))
}

impl Daemon {
    pub(super) fn serve(mut self) {
        loop {
            let now = Instant::now();
            let busy = self.node.turn(now);
            self.node.take_lookups().for_each(|name| self.resolver.request(&name));
            self.keep_up(now);

            let rest = self.upkeep.rests_until(now);
            let due =
                self.node.deadline().into_iter().chain(rest).fold(self.upkeep.due(), Ord::min);
            let [lanes, rdma, tcp] = self.node.fds().map(Some);
            let [signals, names, clients] =
                [self.signals.as_fd(), self.resolver.as_fd(), self.server.fd()].map(Some);
            let host = rest.is_none().then(|| self.interface.as_fd());
            let fds = [signals, host, names, clients, lanes, rdma, tcp];
            let [signalled, changed, resolved, ..] = wait(fds, if busy { now } else { due });

            let now = Instant::now();
            if signalled {
                for signal in self.signals.pending() {
                    match signal {
                        Signal::Stop => return self.stop(now),
                        Signal::Reload => drop(self.reload(None, now)),
                    }
                }
            }
            if changed {
                self.host_changed(now);
            }
            if resolved {
                self.names_resolved(now);
            }
            self.answer_clients(now);
        }
    }

    fn answer_clients(&mut self, now: Instant) {
        while let Some((client, request)) = self.server.next_request(now) {
            let response = match request {
                Request::Status => {
                    let mut status = self.node.status(now);
                    status.kernel_drops = self.interface.kernel_drops().unwrap_or(0);
                    status.warnings.extend(self.upkeep.warnings().cloned());
                    Response::Status(Box::new(status))
                }
                Request::Reload { snapshot } => self.reload(snapshot, now),
            };
            self.server.reply(client, &response);
        }
    }

    fn stop(mut self, now: Instant) {
        systemd::stopping();
        log::info!("stopping");
        self.node.stop(now);
        let deadline = now + FAREWELL;
        while Instant::now() < deadline {
            let busy = self.node.turn(Instant::now());
            if self.node.is_stopped() {
                return;
            }
            if !busy {
                wait(self.node.fds().map(Some), deadline);
            }
        }
        // A lane may be stuck, or have thousands of queue pairs to go: the kernel is quicker.
        std::mem::forget((self.lanes, self.node));
    }
}
