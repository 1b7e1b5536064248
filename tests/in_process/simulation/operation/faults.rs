//! Faults, and the check that no peer shows as up that a node has failed to reach.

use std::time::{Duration, Instant};

use rctun::daemon::status::PeerState;
use rctun::link::timers::RESTART;

use super::{Operation, peer_in, pick};
use crate::support::cluster::SECOND;
use crate::support::host::{overlay, underlay};

/// How long after a packet for it a peer that cannot be reached may still show as up.
const NOTICE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    Kill(usize),
    Freeze(usize),
    CutRdma([usize; 2]),
    CutUdp([usize; 2]),
    /// No datagram reaches or leaves the host.
    CutAllUdp(usize),
    SlowNames,
    FailingNames,
}

/// A peer that host `from` had a packet for, and could not reach.
pub struct Unreached {
    pub from: usize,
    to: usize,
    /// From when the peer must not show as up or idle.
    shown_by: Instant,
    /// The count of its connections. A new one ends the check.
    connects: u64,
}

impl Operation {
    pub(super) fn strike(&mut self) {
        let pair @ [index, other] = self.two_hosts();
        let faults = [
            Fault::Kill(index),
            Fault::Freeze(index),
            Fault::CutRdma(pair),
            Fault::CutRdma(pair),
            Fault::CutUdp(pair),
            Fault::CutAllUdp(index),
            pick(&mut self.rng, &[Fault::SlowNames, Fault::FailingNames]),
        ];
        let fault = pick(&mut self.rng, &faults);
        self.mix();
        self.note(format!("{fault:?}"));
        self.faults.push(fault);
        self.may_lack_news |= self.cluster.now < self.news_until;
        match fault {
            Fault::Kill(_) if self.cluster.hosts[index].daemon.is_none() => self.start(index),
            Fault::Kill(_) => self.end_daemon(index),
            Fault::Freeze(_) => {
                self.cluster.hosts[index].frozen = self.cluster.hosts[index].daemon.is_some();
                self.unreached.retain(|it| it.from != index);
            }
            Fault::CutRdma(_) => {
                self.cluster.rdma.cut(underlay(index, 0), underlay(other, 0));
                self.rdma_cuts.push(pair);
            }
            Fault::CutUdp(_) => self.cluster.udp_cuts.extend([(index, other), (other, index)]),
            Fault::CutAllUdp(_) => {
                let cuts = self.others(index).flat_map(|it| [(index, it), (it, index)]);
                self.cluster.udp_cuts.extend(cuts);
            }
            Fault::SlowNames => self.names.delay = 5 * SECOND,
            Fault::FailingNames => self.names.fails = true,
        }
        self.mix();
        self.probe_between(other, index);
    }

    pub(super) fn probe(&mut self) {
        let [from, to] = self.two_hosts();
        self.probe_between(from, to);
    }

    /// Sends a packet, notes what its sender must show from then on, and lets time pass.
    fn probe_between(&mut self, from: usize, to: usize) {
        self.settle();
        let status = self.is_awake(from).then(|| self.cluster.status(from));
        if let Some(peer) = status.as_ref().and_then(|it| peer_in(it, to)) {
            let serial = self.offer(from, overlay(to));
            self.settle();
            let is_cut = self.rdma_cuts.iter().any(|it| it.contains(&from) && it.contains(&to));
            // No call is made to a member that gossip has given up.
            let is_called =
                !peer.member || !matches!(peer.state, PeerState::Down | PeerState::Left);
            if is_called && (is_cut || !self.is_awake(to) && peer.connections.is_empty()) {
                // Silence on a connection takes time to notice, and the lack of a connection none.
                let delay = if peer.connections.is_empty() { Duration::ZERO } else { NOTICE };
                let shown_by = self.cluster.now + delay;
                self.unreached.push(Unreached { from, to, shown_by, connects: peer.connects });
            }
            let is_udp = |it: &Fault| matches!(it, Fault::CutUdp(_) | Fault::CutAllUdp(_));
            if peer.state == PeerState::Up && self.faults.iter().all(is_udp) {
                // A node that is cut off while it joins keeps its floods for the members that it lacks.
                let has_arrived = self.run_until(RESTART, |this| this.has_arrived(serial, to));
                assert!(has_arrived, "a cut of UDP cost packet {serial}");
            }
        }
        let pause = pick(&mut self.rng, &[0, 0, 100, 1000, 3500, 10_500]);
        self.wait(Duration::from_millis(pause));
    }

    pub(super) fn check_unreached(&mut self) {
        let cluster = &self.cluster;
        self.unreached.retain(|&Unreached { from, to, shown_by, connects }| {
            if cluster.now < shown_by {
                return true;
            }
            let peer = cluster.peer(from, to);
            let is_unreached = peer.connects == connects;
            assert!(
                !(is_unreached && peer.state.counts_as_up()),
                "host {from} has not reached host {to}, and shows it as {:?}",
                peer.state
            );
            is_unreached
        });
    }

    /// Ends every fault, and runs until the cluster has recovered.
    pub(super) fn mend(&mut self) {
        if self.faults.is_empty() {
            return;
        }
        self.note("the faults end".into());
        // A connection that is healed in time goes on working.
        let now = self.cluster.now;
        let had_connection = |it: &Unreached| {
            now < it.shown_by || !self.cluster.peer(it.from, it.to).connections.is_empty()
        };
        self.unreached.retain(|it| !had_connection(it));
        for [a, b] in self.rdma_cuts.drain(..) {
            self.cluster.rdma.heal(underlay(a, 0), underlay(b, 0));
        }
        self.cluster.udp_cuts.clear();
        self.names.delay = Duration::ZERO;
        self.names.fails = false;
        for index in self.hosts() {
            self.cluster.hosts[index].frozen = false;
            if self.cluster.hosts[index].daemon.is_none() {
                self.start(index);
            } else if self.machines[index].needs_reload {
                self.reload(index, "what it has missed");
            }
        }
        self.mix();
        self.come_to_rest();
        // A suspicion or a stall that began under the faults has yet to show.
        self.wait(3 * SECOND);
        self.come_to_rest();
        self.faults.clear();
        self.may_lack_news = false;
        self.expect_routes();
    }
}
