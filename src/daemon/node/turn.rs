//! One turn of a node: passing each event to the part that it concerns, and settling what follows.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Instant;

use super::connector::{Connector, Context};
use super::{Fabrics, Node};
use crate::fabric;
use crate::lane::message::{Command, Event, Unknown};
use crate::link::machine;
use crate::link::peer::{ConnKey, Input, Via};
use crate::link::timers::GRACE;

/// Events taken from one source in one turn, so that a flood of calls cannot hold up the rest.
const EVENT_BUDGET: usize = 256;

impl Node {
    /// The connector, and all that it works on.
    fn connector(&mut self, now: Instant) -> (&mut Connector, Context<'_>) {
        let Self { listeners, members, own, names, peers, devices, connector, .. } = self;
        (connector, Context { listeners, members, own, names, peers, devices, now })
    }

    /// Carries out what the links have decided, and derives what follows from each changed member
    /// and peer.
    pub(super) fn derive(&mut self, now: Instant) {
        loop {
            if let Some((id, action)) = self.peers.actions.pop_front() {
                let (connector, cx) = &mut self.connector(now);
                connector.carry_out(cx, id, action);
            } else if let Some(id) = self.members.next_changed(&self.config, &mut self.peers, now) {
                self.peers.refresh(id, now);
            } else if let Some(id) = self.peers.schedule_next() {
                self.connector.queue_calls(&self.peers, id);
            } else {
                break;
            }
        }
    }

    /// Derives what follows from all changes, and tells the lanes.
    pub(super) fn settle(&mut self, now: Instant) {
        self.derive(now);
        self.peers.flush();
        let unknown = self.unknown_at(now);
        if std::mem::replace(&mut self.unknown, unknown) != unknown {
            self.peers.tell_lanes(|| Command::WaitFor(unknown));
        }
    }

    /// What a node that has just started or joined has yet to learn.
    fn unknown_at(&self, now: Instant) -> Unknown {
        let is_joining = self.config.cluster.is_some() && !self.members.has_joined;
        let is_new = now < self.started + GRACE;
        let awaits_claims = is_new && !self.config.interface.floating.is_empty();
        match is_joining {
            // Listed peers wait for their broadcasts only briefly, for members that are remembered.
            true if self.config.peers.is_empty() || is_new && !self.contacts().is_empty() => {
                Unknown::Peers
            }
            _ if is_joining || awaits_claims => Unknown::Routes,
            _ => Unknown::Nothing,
        }
    }

    /// The descriptors that become readable when a turn is due.
    pub fn fds(&self) -> [BorrowedFd<'_>; 4] {
        let Fabrics { rdma, tcp, tcp_setup } = &self.devices.fabrics;
        [self.events.as_fd(), rdma.fd(), tcp.fd(), tcp_setup.fd()]
    }

    /// When a turn is due even if no descriptor becomes readable.
    pub fn deadline(&self) -> Option<Instant> {
        let claims =
            (self.unknown != self.unknown_at(self.started + GRACE)).then(|| self.started + GRACE);
        let all = [
            self.peers.due.next_time(),
            self.connector.deadline(),
            self.members.deadline(),
            claims,
        ];
        all.into_iter().flatten().min()
    }

    /// Handles what is waiting, up to a bound. Call it again before sleeping if it returns true.
    pub fn turn(&mut self, now: Instant) -> bool {
        let mut busy = false;
        self.events.acknowledge();
        for _ in 0..EVENT_BUDGET {
            let Some(event) = self.events.take() else { break };
            self.lane_event(event, now);
            self.settle(now);
            busy = true;
        }
        self.devices.poll_destroying();
        for via in Via::ALL {
            for _ in 0..EVENT_BUDGET {
                let Some(event) = self.devices.fabrics.get(via).next_event() else { break };
                self.fabric_event(via, event, now);
                self.settle(now);
                busy = true;
            }
        }
        if let Some(macs) = &mut self.macs {
            macs.poll(&self.peers, now);
        }
        if std::mem::take(&mut self.own.has_changed) {
            self.update_gossip(now);
        }
        busy |= self.members.poll(&self.config, &mut self.peers, EVENT_BUDGET, now);
        for _ in 0..EVENT_BUDGET {
            self.settle(now);
            let (connector, cx) = &mut self.connector(now);
            if !connector.poll(cx) {
                return busy;
            }
            busy = true;
        }
        self.settle(now);
        true
    }

    fn lane_event(&mut self, event: Event, now: Instant) {
        let (connector, cx) = &mut self.connector(now);
        match event {
            Event::MacUpdates => {}
            Event::Wanted(id) => cx.peers.handle(id, Input::Needed, now),
            Event::Attached(key) => connector.receives_posted(cx, key),
            Event::Heard(key) => connector.advance(cx, key, machine::Input::Heard),
            Event::Message(key, kind, body) => {
                connector.advance(cx, key, machine::Input::Message(kind, &body));
                // The lane must have what the message leads to before it grants the credit again.
                self.settle(now);
                self.connector.tell_lane(key, Command::Handled(key));
            }
            Event::Stalled(key) => connector.lane_trouble(cx, key, None),
            Event::Resumed(key) => connector.tell_link(cx, key, Input::Resumed(key)),
            Event::Failed(key, failure) => connector.lane_trouble(cx, key, Some(&failure)),
            Event::Detached(key, pair, ring) => cx.devices.destroy_pair(key, pair, ring),
            Event::PoolLow { lane, device, receives } => {
                cx.devices.grow_pool(device, lane, receives)
            }
            Event::PoolShrank(chunks) => drop(chunks),
            Event::DeviceIdle { lane, device } => cx.devices.retire_if_idle(device, lane),
            Event::DeviceFailed { lane, device } => {
                for (key, reason) in cx.devices.retire(device, lane) {
                    connector.tell_link(cx, key, Input::Failed(key, &reason));
                }
            }
            Event::DeviceRemoved { lane, device, queues } => {
                cx.devices.destroy_queues(device, lane, queues)
            }
        }
    }

    fn fabric_event(&mut self, via: Via, event: fabric::Event, now: Instant) {
        use fabric::Event as E;
        let (connector, cx) = &mut self.connector(now);
        let key = |id| ConnKey(via, id);
        match event {
            E::FindingPath { id } => connector.call_progressed(cx, key(id), None),
            E::Resolved { id, path } => connector.call_progressed(cx, key(id), Some(path)),
            E::Request { id, path, data } => connector.requested(cx, key(id), path, &data),
            E::Accepted { id, data } => connector.accepted(cx, key(id), &data),
            E::Rejected { id, data } => {
                connector.advance(cx, key(id), machine::Input::Rejected(&data))
            }
            E::Failed { id, reason } => {
                connector.tell_link(cx, key(id), Input::Ended(key(id), &reason))
            }
            E::DeviceRemoved { device, listeners } => {
                for (key, reason) in cx.devices.remove(via, device) {
                    connector.tell_link(cx, key, Input::Failed(key, &reason));
                }
                for address in listeners {
                    self.listeners.lost(via, address);
                }
            }
            E::ListenerLost { address } => self.listeners.lost(via, address),
            E::PortChanged { device, port, change } => {
                connector.port_changed(cx, via, &device, port, change)
            }
            E::SetupRequest(request) => connector.setup_requested(cx, request),
        }
    }
}
