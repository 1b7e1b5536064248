//! Commands from the control thread.

use std::time::Instant;

use zerocopy::IntoBytes;

use super::Lane;
use super::conn::{Conn, ConnIndex, Use};
use super::connections::Connections;
use super::counters::Reason;
use super::deadlines::Timer;
use super::device::LaneDevice;
use super::message::{Command, DeviceKey, Event, Failure, NewConn};
use super::peer::Peer;
use super::plane::Plane;
use super::ring::LocalRing;
use crate::fabric::Chunk;
use crate::host::Tun;
use crate::link::peer::ConnKey;
use crate::link::timers::{FLUSH, Timeouts};
use crate::link::wire::Kind;
use crate::routing::{Change, Destination};

/// The most commands in one turn, so that a storm of connections does not hold up packets.
const COMMAND_BUDGET: usize = 16;

impl<T: Tun> Lane<T> {
    /// Returns whether there was any.
    pub(super) fn run_commands(&mut self, now: Instant) -> bool {
        let (mut any, mut counted) = (false, 0);
        while let Some(command) = self.commands.take() {
            // New peers do not count, so that no packet is read before their routes are in place.
            counted += usize::from(!matches!(command, Command::AddPeer(..)));
            self.run_command(command, now);
            (any, self.cut_short) = (true, counted == COMMAND_BUDGET);
            if self.cut_short {
                break;
            }
        }
        any
    }

    fn run_command(&mut self, command: Command, now: Instant) {
        let connections = &mut self.connections;
        match command {
            Command::ReadMacUpdates => {}
            Command::AddPeer(id, counters) => {
                if self.plane == Plane::Ethernet {
                    self.switch.add_peer(id, now);
                }
                connections.peers.insert(id, Peer::new(counters));
            }
            Command::RemovePeer(id) => {
                self.drop_waiting(id, now);
                self.connections.peers.remove(id);
            }
            Command::PacketsWait(id, frames_wait) => {
                connections.peers[id].frames_wait = frames_wait;
                if !frames_wait {
                    self.drop_waiting(id, now);
                }
            }
            Command::WaitFor(unknown) => {
                self.router.unknown = unknown;
                self.route_again(now);
            }
            Command::Route(changes) => {
                for change in changes.iter() {
                    self.router.forwarding.apply(change);
                }
                self.route_again(now);
                for change in changes.iter() {
                    if let Change::Remove(id, Destination::Prefix(_) | Destination::Floating(_))
                    | Change::Add(id, Destination::LastResort) = *change
                    {
                        self.reroute_waiting(id, now);
                    }
                }
            }
            Command::AddDevice(new) => {
                self.numa_node = self.numa_node.or(new.numa_node);
                let device = LaneDevice::new(new, self.tuning.receive_buffers, now);
                let review = device.peak_use.period_end();
                connections.deadlines.set(Timer::Pool(self.devices.insert(device)), review);
            }
            Command::Grow(device, chunk) => self.grow(self.device_index(device), chunk, now),
            Command::RemoveDevice(device) => {
                let LaneDevice { queues, .. } = self.devices.remove(self.device_index(device));
                self.connections.events.send(Event::DeviceRemoved {
                    lane: self.index,
                    device,
                    queues,
                });
            }
            Command::DiscardSendBuffers => {
                self.tx.shrink();
                self.tx.pool_mut().discard_free();
            }
            Command::Attach(key, new) => self.attach(key, new, now),
            Command::Activate(key, terms, seal) => {
                let index = connections.index(key);
                let conn = &mut connections.conns[index];
                let nudges = std::mem::take(&mut conn.early_nudges);
                conn.seal = seal;
                if let Some(seal) = &mut conn.seal
                    && let Err(violation) = nudges.iter().try_for_each(|it| {
                        seal.decrypt(it[..].into(), &mut self.decrypted).map(drop)
                    })
                {
                    self.counters.dropped(Some(&conn.peer_counters), Reason::BadSeal, 1);
                    connections.fail(index, violation.into(), &mut self.tx, now);
                } else if connections.activate(index, terms, Timeouts::of(&self.tuning), now) {
                    connections.start(index, &mut self.tx, now);
                }
            }
            Command::Send(key, kind, body) => connections.send(key, kind, body),
            Command::Handled(key) => connections.service(connections.index(key)).credits.release(),
            Command::OfferRing(key, memory) => {
                let (index, (ring, offer)) = (connections.index(key), LocalRing::new(memory));
                connections.conns[index].local_ring = Some(ring);
                connections.send(key, Kind::Ring, offer.as_bytes().into());
            }
            Command::Stall(key) => connections.stall(connections.index(key), &mut self.tx, now),
            Command::Probe(key) => {
                let conn = connections.service(connections.index(key));
                conn.flight.probe_soon(now);
                conn.keepalive_due = true;
            }
            Command::Roles(id, roles) => {
                connections.set_roles(id, &roles, &mut self.tx, now);
                self.send_waiting(id, now);
            }
            Command::Detach(key) => {
                let index = connections.index(key);
                connections.close(index, &mut self.tx, now);
                connections.flushing.push((index, now + FLUSH));
            }
            Command::Reclaim(key, proof) => {
                let conn = connections.remove(key);
                let device = &mut self.devices[conn.device];
                device.conns.remove(conn.pair);
                let lost = device.queues.reclaim(conn.pair, proof, self.tx.pool_mut());
                self.counters.dropped(Some(&conn.peer_counters), Reason::ConnectionLost, lost);
            }
        }
    }

    /// Hands back the queue pairs of closed connections, once their completions have been polled.
    pub(super) fn detach_flushed(&mut self, now: Instant) {
        let Connections { flushing, conns, events, deadlines, .. } = &mut self.connections;
        flushing.retain(|&(index, deadline)| {
            let conn = &mut conns[index];
            let LaneDevice { queues, dead, .. } = &mut self.devices[conn.device];
            if !(*dead
                || queues.is_flushed(conn.pair)
                || now >= deadline && !queues.may_have_more())
            {
                deadlines.set(Timer::Flush(index), deadline);
                return true;
            }
            let ring = conn.local_ring.take().map(|ring| ring.memory.registration);
            events.send(Event::Detached(conn.key, queues.detach(conn.pair), ring));
            false
        });
    }

    fn device_index(&self, key: DeviceKey) -> usize {
        let found = self.devices.iter().find(|(_, device)| device.key == key);
        found.expect("a device is added before it is used").0
    }

    fn attach(&mut self, key: ConnKey, new: NewConn, now: Instant) {
        let at = self.device_index(new.device);
        let (device, counters) =
            (&mut self.devices[at], &self.connections.peers[new.peer].counters);
        let pair = device.conns.vacant_key();
        let index =
            self.connections.insert(Conn::new(key, &new, [at, pair], counters.clone(), now));
        device.conns.insert(index);
        device.note_use();
        device.sharers.reserve(device.conns.len());
        device.queues.attach(pair, new.pair, new.capacity);
        self.post_first_receives(index, now);
    }

    fn post_first_receives(&mut self, index: ConnIndex, now: Instant) {
        let conn = &mut self.connections.conns[index];
        let device = &mut self.devices[conn.device];
        let event = match device.post_first_receives(conn) {
            Ok(true) => Some(Event::Attached(conn.key)),
            Ok(false) => device.ask_for_memory(self.index, true, now),
            Err(failure) => return self.connections.fail(index, failure, &mut self.tx, now),
        };
        if let Some(event) = event {
            self.connections.events.send(event);
        }
    }

    fn grow(&mut self, device: usize, chunk: Result<Chunk, String>, now: Instant) {
        let outcome = self.devices[device].grow(chunk, now);
        for index in Vec::from_iter(self.devices[device].conns.iter().map(|(_, &index)| index)) {
            let conn = &self.connections.conns[index];
            match (&outcome, conn.usage) {
                (Ok(()), Use::NeedsMemory) => self.post_first_receives(index, now),
                (Ok(()), _) if conn.shares_allowance => _ = self.connections.service(index),
                (Err(why), Use::NeedsMemory) => {
                    self.connections.fail(
                        index,
                        Failure::Resources(why.clone()),
                        &mut self.tx,
                        now,
                    );
                }
                _ => {}
            }
        }
    }
}
