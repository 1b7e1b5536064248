//! Turns the events of rdma_cm and of the devices into the fabric's own.

use super::connection::Connection;
use super::{CHANNEL, CmEvent, CmId, DEVICES, Side, Verbs};
use crate::fabric::verbs::devices::Notice;
use crate::fabric::verbs::{explain, ready, sys};
use crate::fabric::{ConnId, DeviceId, Error, Event, Path, PortChange};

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
        match ready(&self.epoll) {
            None => return false,
            Some(DEVICES) => self.devices.poll(),
            Some(CHANNEL) => {
                let key = self.new_key();
                match self.channel.as_ref().map(|channel| channel.fetch(key)) {
                    Some(Ok(event)) => self.on_cm_event(event, ConnId(key)),
                    _ => return false,
                }
            }
            Some(_) => self.mailbox.acknowledge(),
        }
        while let Some(notice) = self.devices.take_notice() {
            self.on_notice(notice);
        }
        true
    }

    fn on_cm_event(&mut self, mut event: CmEvent, new: ConnId) {
        let id = ConnId(event.key);
        if let Some(request) = event.request.take() {
            return self.on_request(new, request, event.data);
        }
        if event.kind == sys::RDMA_CM_EVENT_DEVICE_REMOVAL
            && let Some(device) = self.device_of_key(event.key)
        {
            return self.devices.removed(device);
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
        let anchored = || {
            let device = self.devices.find(|it| it.anchor().is_some_and(|id| id.key() == key));
            Some(device?.ok()?.info.id)
        };
        let listening = || self.listeners.get(&key).map(|listener| listener.device);
        let connected = self.connections.get(&ConnId(key)).map(|c| c.device);
        connected.or_else(listening).or_else(anchored)
    }

    fn on_request(&mut self, id: ConnId, request: CmId, data: Vec<u8>) {
        match self.path_of(&request) {
            Ok(path) => {
                let connection = Connection::new(request, Side::Accepting, path.device.id);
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
        let device = self.device_of(id, local)?;
        let port = self.devices.get(device.id)?.context().port(id.port());
        let port = port.map_err(|error| Error::call(format!("query {}", device.name), error))?;
        Ok(Path { mtu: port.mtu.and(id.path_mtu()), ..Path::new(device, port, local, remote) })
    }

    fn on_notice(&mut self, notice: Notice) {
        match notice {
            Notice::Event(event) => {
                self.may_have_moved |=
                    matches!(event, Event::PortChanged { change: PortChange::Gids, .. });
                self.mailbox.send(event);
            }
            Notice::FirstData(id) => {
                self.connections.get(&id).inspect(|it| it.id.notify_established());
            }
            Notice::Lost(device, reason) => {
                for (&id, _) in self.connections.iter().filter(|(_, it)| it.device == device) {
                    self.mailbox.send(Event::Failed { id, reason: reason.clone() });
                }
                let closed = self.listeners.extract_if(|_, listener| listener.device == device);
                let listeners = closed.map(|(_, listener)| listener.address).collect();
                self.mailbox.send(Event::DeviceRemoved { device, listeners });
            }
            Notice::Tick if std::mem::take(&mut self.may_have_moved) => {
                self.close_moved_listeners()
            }
            Notice::Tick => {}
        }
    }

    /// A listener answers only on the port that it was bound to. An Ethernet bond that fails over
    /// takes the address to another, and the kernel reports nothing to the listener.
    fn close_moved_listeners(&mut self) {
        let key = self.new_key();
        let moved = self.listeners.extract_if(|_, listener| {
            let Ok(spare) = CmId::new(listener.id.channel(), key) else { return false };
            spare.bind(super::any_port(listener.address)).is_ok()
                && (spare.verbs(), spare.port()) != (listener.id.verbs(), listener.id.port())
        });
        for (_, listener) in moved {
            self.mailbox.send(Event::ListenerLost { address: listener.address });
        }
    }
}
