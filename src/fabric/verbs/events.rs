//! Turns the events of rdma_cm and of the devices into the fabric's own.

use std::io::ErrorKind;

use nix::sys::epoll::{EpollEvent, EpollTimeout};

use super::cm_id::{CmId, Side};
use super::connection::Connection;
use super::context::AsyncEvent;
use super::event_channel::CmEvent;
use super::{CHANNEL, MAILBOX, TIMER, Verbs, explain, sys};
use crate::fabric::{ConnId, DeviceId, Error, Event, Path, QueuesId};

impl Verbs {
    /// The next event in the mailbox. Those of closed or ended connections are discarded.
    pub(super) fn take_event(&mut self) -> Option<Event> {
        loop {
            let event = self.mailbox.take()?;
            let (id, ends) = match event {
                Event::Failed { id, .. } | Event::Rejected { id, .. } => (id, true),
                Event::FindingPath { id }
                | Event::Resolved { id, .. }
                | Event::Accepted { id, .. } => (id, false),
                _ => return Some(event),
            };
            if let Some(connection) = self.connections.get_mut(&id).filter(|c| !c.ended) {
                connection.ended = ends;
                return Some(event);
            }
        }
    }

    /// Handles one descriptor that is ready. Returns false if there was nothing to do.
    pub(super) fn poll_descriptors(&mut self) -> bool {
        let mut ready = [EpollEvent::empty()];
        if self.epoll.wait(&mut ready, EpollTimeout::ZERO) != Ok(1) {
            return false;
        }
        match ready[0].data() {
            MAILBOX => self.mailbox.acknowledge(),
            TIMER => self.check_for_removals(),
            CHANNEL => {
                let key = self.new_key();
                match self.channel.as_ref().map(|channel| channel.fetch(key)) {
                    Some(Ok(event)) => self.on_cm_event(event, ConnId(key)),
                    _ => return false,
                }
            }
            key => self.on_device_ready(key),
        }
        true
    }

    fn on_cm_event(&mut self, mut event: CmEvent, new: ConnId) {
        let id = ConnId(event.key);
        if let Some(request) = event.request.take() {
            return self.on_request(new, request, event.data);
        }
        if event.kind == sys::RDMA_CM_EVENT_DEVICE_REMOVAL
            && let Some(device) = self.device_of_key(event.key).and_then(|id| self.devices.get(&id))
        {
            device.context().mark_removed();
            return self.mark_lost(device.info.id, "was removed");
        }
        if event.kind == sys::RDMA_CM_EVENT_ADDR_CHANGE
            && let Some(listener) = self.listeners.remove(&event.key)
        {
            return self.mailbox.send(Event::ListenerLost { address: listener.address });
        }
        match self.on_connection_event(id, event) {
            Ok(None) => {}
            Ok(Some(event)) => self.mailbox.send(event),
            Err(error) => self.mailbox.send(Event::Failed { id, reason: error.to_string() }),
        }
    }

    /// The device of the connection, listener or anchor with this key.
    fn device_of_key(&self, key: u64) -> Option<DeviceId> {
        let anchored = || self.devices.values().find(|d| d.key == key).map(|d| d.info.id);
        let listening = || self.listeners.get(&key).map(|listener| listener.device);
        let connected = self.connections.get(&ConnId(key)).and_then(|c| c.device);
        connected.or_else(listening).or_else(anchored)
    }

    fn on_request(&mut self, id: ConnId, request: CmId, data: Vec<u8>) {
        match self.path_of(&request) {
            Ok(path) => {
                let connection = Connection::new(request, Side::Accepting, Some(path.device.id));
                self.connections.insert(id, connection);
                self.mailbox.send(Event::Request { id, path, data });
            }
            // Destroying the id refuses the request.
            Err(error) => log::debug!("refused a connection request: {error}"),
        }
    }

    fn on_connection_event(&mut self, id: ConnId, event: CmEvent) -> Result<Option<Event>, Error> {
        let Some(connection) = self.connections.get_mut(&id) else { return Ok(None) };
        let cm_id = connection.id.clone();
        Ok(match event.kind {
            sys::RDMA_CM_EVENT_ADDR_RESOLVED => {
                let device = self.path_of(&cm_id)?.device.id;
                self.connections.entry(id).and_modify(|c| c.device = Some(device));
                cm_id.resolve_route().map_err(|error| Error::call("find a path", error))?;
                Some(Event::FindingPath { id })
            }
            sys::RDMA_CM_EVENT_ROUTE_RESOLVED => {
                Some(Event::Resolved { id, path: self.path_of(&cm_id)? })
            }
            sys::RDMA_CM_EVENT_ESTABLISHED => {
                connection.on_established();
                let connecting = connection.side == Side::Connecting;
                connecting.then_some(Event::Accepted { id, data: event.data })
            }
            sys::RDMA_CM_EVENT_REJECTED if explain::is_from_daemon(&event) => {
                Some(Event::Rejected { id, data: event.data })
            }
            _ => explain::ending(&event).map(|reason| Event::Failed { id, reason }),
        })
    }

    fn path_of(&mut self, id: &CmId) -> Result<Path, Error> {
        let not_ip = || Error::Other("the connection has no IP addresses".into());
        let (local, remote) = id.addresses().ok_or_else(not_ip)?;
        Ok(Path { device: self.device_of(id, local)?, local, remote })
    }

    fn on_device_ready(&mut self, key: u64) {
        let Some(device) = self.devices.values().find(|device| device.key == key) else { return };
        match device.context().fetch() {
            Ok(AsyncEvent::FirstData(key)) => {
                if let Some(connection) = self.connections.get(&ConnId(key)) {
                    connection.id.notify_established();
                }
            }
            Ok(AsyncEvent::PairFailed(key, what)) => {
                let reason = format!("{} reports: {what}", device.info.name);
                self.mailbox.send(Event::Failed { id: ConnId(key), reason });
            }
            Ok(AsyncEvent::QueueFailed(key)) => {
                if let Some(queue) = self.queues.get(&QueuesId(key)).and_then(|q| q.upgrade()) {
                    queue.mark_dead();
                    // Its lane may be asleep, and no completion will wake it. Reporting the device
                    // as removed makes the caller recreate everything on it.
                    self.mark_lost(device.info.id, "lost a completion queue");
                }
            }
            Ok(AsyncEvent::Other(what)) => log::debug!("{} reports: {what}", device.info.name),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Ok(AsyncEvent::DeviceFailed) | Err(_) => self.mark_lost(device.info.id, "has failed"),
        }
    }
}
