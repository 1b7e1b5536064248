//! Turns the events of the sockets, the devices and the threads into the fabric's own.

use zerocopy::FromBytes;

use super::address::{Address, ETHERNET};
use super::{Class, Connection, Options, Progress, TcpSetup, class, closed, ports};
use crate::fabric::tcp::SetupRequest;
use crate::fabric::verbs::devices::Notice;
use crate::fabric::verbs::ready;
use crate::fabric::{ConnId, Error, Event, Fabric, MAX_REJECT_DATA, Path};

/// Starts a rejection that comes from the fabric and not from the daemon. Text follows.
const NO_PORT: &[u8] = b"port";

/// Splits a greeting's data into the sender's address, the daemon's data, and any options.
fn split(data: &[u8]) -> Result<(Address, &[u8], Option<Options>), Error> {
    let (address, data) = Address::parse(data).map_err(Error::Other)?;
    if !address.has_options() {
        return Ok((address, data, None));
    }
    let missing = |_| Error::Other("a queue pair's options are missing".into());
    let (data, options) = Options::read_from_suffix(data).map_err(missing)?;
    Ok((address, data, Some(options)))
}

impl TcpSetup {
    pub(super) fn poll(&mut self) -> Option<Event> {
        loop {
            let progress = self.mailbox.take().or_else(|| {
                ready(&self.epoll)?;
                self.mailbox.acknowledge();
                self.poll_sources();
                self.mailbox.take()
            })?;
            if let Some(event) = self.on_progress(progress) {
                return Some(event);
            }
        }
    }

    fn report(&self, event: Event) {
        self.mailbox.send(Progress::Event(event));
    }

    fn fail(&self, id: ConnId, error: &Error) {
        self.report(Event::Failed { id, reason: error.to_string() });
    }

    fn poll_sources(&mut self) {
        match self.sockets.next_event() {
            Some(Event::SetupRequest(request)) => self.on_request(request),
            Some(Event::Request { id, .. }) => self.sockets.close(id),
            Some(Event::Resolved { id, path }) => {
                self.on_connected(id, &path).unwrap_or_else(|error| self.fail(id, &error));
            }
            Some(Event::Accepted { id, data }) => {
                self.on_accepted(id, &data).unwrap_or_else(|error| self.fail(id, &error));
            }
            Some(Event::Rejected { id, data }) if data.starts_with(NO_PORT) => {
                let text =
                    String::from_utf8_lossy(&data[NO_PORT.len()..]).replace(char::is_control, " ");
                self.fail(id, &Error::Other(format!("refused by the peer: {text}")));
            }
            Some(Event::Failed { id, reason })
                if self.connections.get(&id).is_some_and(|it| it.local.is_none()) =>
            {
                let hint = "check that rctun runs there, and has setup = \"tcp\" too";
                self.report(Event::Failed { id, reason: format!("{reason}; {hint}") });
            }
            Some(event) => self.report(event),
            None => {}
        }
        self.devices.poll();
        while let Some(notice) = self.devices.take_notice() {
            match notice {
                Notice::Event(event) => {
                    self.rails.knows_ports &= !matches!(event, Event::PortChanged { .. });
                    self.report(event);
                }
                Notice::Lost(device, reason) => {
                    self.rails.knows_ports = false;
                    for (&id, connection) in &self.connections {
                        if connection.local.as_ref().is_some_and(|(_, it)| it.device.id == device) {
                            self.report(Event::Failed { id, reason: reason.clone() });
                        }
                    }
                    self.report(Event::DeviceRemoved { device, listeners: Vec::new() });
                }
                Notice::FirstData(_) | Notice::Tick => {}
            }
        }
    }

    /// The event to return, if any. Those of closed or ended connections are discarded.
    fn on_progress(&mut self, progress: Progress) -> Option<Event> {
        let id = match &progress {
            Progress::Ready(id, _)
            | Progress::Event(
                Event::Resolved { id, .. } | Event::Failed { id, .. } | Event::Rejected { id, .. },
            ) => Some(*id),
            Progress::Event(_) => None,
        };
        let connection = match id {
            Some(id) => Some(self.connections.get_mut(&id).filter(|it| !it.ended)?),
            None => None,
        };
        let event = match progress {
            Progress::Event(event) => event,
            Progress::Ready(id, data) if connection.as_ref()?.is_caller => {
                Event::Accepted { id, data }
            }
            Progress::Ready(id, data) => {
                Event::Failed { id, reason: self.sockets.accept(id, &data).err()?.to_string() }
            }
        };
        if let Some(connection) = connection {
            connection.ended = matches!(event, Event::Failed { .. } | Event::Rejected { .. });
        }
        Some(event)
    }

    /// Our call has its TCP connection.
    fn on_connected(&mut self, id: ConnId, tcp: &Path) -> Result<(), Error> {
        let rail = self.connections.get(&id).ok_or_else(closed)?.rail;
        self.refresh()?;
        let usable = self.rails.port(rail)?.clone();
        let gid = usable.gid_for_call(self.handshake(tcp));
        let (tos, level) = (self.settings.tos, self.settings.ports.service_level);
        let mut class = Class { traffic_class: tos.unwrap_or(0), service_level: level };
        if usable.link_layer() == ETHERNET {
            class = class::of(&usable.port, gid.among(&self.rails.addresses), tos)
                .map_err(|error| Error::call("ask rdma_cm for the traffic class", error))?;
            if level != 0 {
                class.service_level = level;
            }
        }
        let (local, path) = self.local((rail, &usable, gid), class, tcp)?;
        self.connections.get_mut(&id).ok_or_else(closed)?.local = Some((local, path.clone()));
        self.report(Event::Resolved { id, path });
        Ok(())
    }

    fn on_accepted(&mut self, id: ConnId, data: &[u8]) -> Result<(), Error> {
        let (remote, data, options) = split(data)?;
        let connection = self.connections.get_mut(&id).ok_or_else(closed)?;
        let (local, _) = connection.local.as_ref().ok_or_else(closed)?;
        Address::check(&local.address, &remote).map_err(Error::Other)?;
        connection.remote = Some(remote);
        connection.options = options;
        self.bring_up(id, data.into())
    }

    pub(super) fn on_request(&mut self, request: SetupRequest) {
        // If this fails the socket is closed, and the caller tries again.
        let Ok((id, tcp, data)) = self.sockets.take_over(request) else { return };
        if let Err(error) = self.answer(id, &tcp, &data) {
            log::debug!("refused a call from {}: {error}", tcp.remote.ip());
            let mut data = [NO_PORT, error.to_string().as_bytes()].concat();
            data.truncate(MAX_REJECT_DATA);
            self.sockets.reject(id, &data);
        }
    }

    fn answer(&mut self, id: ConnId, tcp: &Path, data: &[u8]) -> Result<(), Error> {
        let (remote, data, options) = split(data)?;
        self.refresh()?;
        let ports = self.rails.usable().map(|it| (self.rails.place(&it.port), it));
        let (rail, usable, gid) =
            ports::answer(ports, &remote, self.handshake(tcp)).expect("a port is usable");
        let rail = rail.unwrap_or(usize::from(remote.rail) % self.rails.names.len());
        let class =
            Class { traffic_class: remote.traffic_class, service_level: remote.service_level };
        let (local, path) = self.local((rail, &usable.clone(), gid), class, tcp)?;
        Address::check(&remote, &local.address).map_err(Error::Other)?;
        let connection = Connection {
            rail: path.rail,
            local: Some((local, path.clone())),
            remote: Some(remote),
            options,
            ..Connection::default()
        };
        self.connections.insert(id, connection);
        self.report(Event::Request { id, path, data: data.into() });
        Ok(())
    }
}
