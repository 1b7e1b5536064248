//! The control thread's loop.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use arrayvec::ArrayVec;
use nix::poll::{PollFd, PollFlags, poll};

use super::Daemon;
use super::record::Record;
use super::throttle::Throttle;
use crate::host::{Changes, Signal, resolver, systemd};
use crate::lane::thread::timeout;
use crate::link::timers::FIRST_RETRY;

/// How long connections get to close when the daemon stops. The kernel closes what is left.
const STOP_TIMEOUT: Duration = Duration::from_secs(1);

/// The least time between two readings of the multicast groups, each of which may go to every peer.
const GROUPS_PAUSE: Duration = Duration::from_millis(20);

/// The least time between two updates of the kernel's routes for members.
const ROUTES_PAUSE: Duration = Duration::from_millis(20);

/// The longest that the loop ignores a source of work.
const MAX_PAUSE: Duration = Duration::from_secs(1);

/// Sleeps until a descriptor is readable or `deadline`, and says which are.
fn wait<const N: usize>(fds: [Option<BorrowedFd>; N], deadline: Instant) -> [bool; N] {
    let mut watched: ArrayVec<_, N> =
        fds.into_iter().flatten().map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
    // If a signal interrupts the wait, the next turn only comes early.
    let _ = poll(&mut watched, timeout(deadline, Instant::now()));
    let mut ready = watched.iter().map(|fd| fd.any() == Some(true));
    fds.map(|fd| fd.is_some() && ready.next() == Some(true))
}

impl Daemon {
    pub(super) fn serve(mut self) {
        let throttle = |min_pause| Throttle::new(min_pause, MAX_PAUSE);
        // A change of the host makes calls due, which must not happen more often than retries do.
        let [mut host, mut groups, mut routes] =
            [FIRST_RETRY, GROUPS_PAUSE, ROUTES_PAUSE].map(throttle);
        let [mut names, mut clients, mut statuses] = [Duration::ZERO; 3].map(throttle);
        loop {
            let now = Instant::now();
            let busy = self.node.turn(now);
            while let Some(name) = self.node.next_lookup() {
                resolver::resolve(name, &self.names);
            }
            if host.paused_until(now).is_none() {
                // Most notifications on a router change nothing here, and earn no pause.
                let changes = self.interface.take_changes();
                if changes != Changes::default() {
                    host.run(|now| self.host_changed(changes, now));
                }
            }
            if routes.paused_until(now).is_none() {
                let needs_pins = self.interface.note_endpoints(&self.node.take_moved_endpoints());
                if self.node.take_route_change() || needs_pins {
                    routes.run(|_| self.repair());
                }
            }
            self.reconcile(now);
            self.gossip.send(&mut self.node);
            if statuses.paused_until(now).is_none() && !self.status_requests.is_empty() {
                statuses.run(|now| self.answer_status_requests(now));
            }

            let pauses = [&host, &names, &clients, &groups, &routes, &statuses]
                .map(|it| it.paused_until(now));
            let due = pauses.into_iter().flatten().chain(self.node.deadline());
            let due = due
                .chain(self.follower.deadline(&self.interface))
                .fold(self.reconciler.due, Ord::min);
            let [lanes, rdma, tcp, tcp_setup] = self.node.fds().map(Some);
            let fds = [
                Some(self.signals.as_fd()),
                Some(self.interface.fd()),
                self.interface.outside_fd(),
                pauses[1].is_none().then(|| self.names.as_fd()),
                pauses[2].is_none().then(|| self.server.fd()),
                pauses[3].is_none().then(|| self.follower.groups_changed.as_fd()),
                Some(self.gossip.fd()),
                lanes,
                rdma,
                tcp,
                tcp_setup,
            ];
            let [signalled, notified, notified_outside, resolved, asked, joined, gossiped, ..] =
                wait(fds, if busy { now } else { due });

            if signalled {
                for signal in self.signals.pending() {
                    match signal {
                        Signal::Stop => return self.stop(Instant::now()),
                        Signal::Reload => drop(self.reload(None, Instant::now())),
                    }
                }
            }
            self.follow_interface(notified || notified_outside, Instant::now());
            if gossiped {
                self.gossip.receive(&mut self.node, Instant::now());
            }
            if joined {
                groups.run(|_| self.follower.announce_groups(&mut self.interface, &mut self.node));
            }
            if resolved {
                names.run(|now| self.names_resolved(now));
            }
            if asked {
                clients.run(|now| self.serve_clients(now));
            }
        }
    }

    /// Makes the interface end with this process, also if an earlier one kept it.
    fn give_up_interface(&mut self) {
        if let Err(error) = self.interface.set_persistent(false) {
            log::warn!("{error}");
        }
        // Guards stay, and the next daemon needs the record to know whose they are.
        if !self.node.config().encrypts() {
            Record::remove(&self.node.config().interface.name);
        }
    }

    fn stop(mut self, now: Instant) {
        systemd::stopping();
        log::info!("stopping");
        if !self.keep {
            self.give_up_interface();
        }
        self.node.stop(now);
        self.gossip.send(&mut self.node);
        let deadline = now + STOP_TIMEOUT;
        while Instant::now() < deadline {
            let busy = self.node.turn(Instant::now());
            if self.node.is_stopped() {
                return;
            }
            if !busy {
                wait(
                    self.node.fds().map(Some),
                    self.node.deadline().map_or(deadline, |it| it.min(deadline)),
                );
            }
        }
        // A lane may be stuck, or have thousands of queue pairs to go: the kernel is quicker.
        std::mem::forget((self.lanes, self.node));
    }
}
