//! The ports in use, kept up to date by their devices' events.
//!
//! Reading a port's state takes firmware commands, so that is done only after an event, and only for
//! the ports that the settings allow.

use std::path::Path;
use std::time::{Duration, Instant};

use super::ports::{self, Examined, Usable};
use crate::config::{PortName, PortSettings};
use crate::fabric::verbs::context::Context;
use crate::fabric::verbs::devices::Devices;
use crate::fabric::verbs::preflight;
use crate::fabric::{DeviceId, Error};
use crate::host::sysfs::{self, Kind, Port};
use crate::host::{HostAddress, host_addresses};
use crate::link::wire::MAX_CONNECTIONS;

/// How often to look for devices that have come, gone or been renamed, which nothing announces.
const LISTING_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct Rails {
    /// The configured ports, or else the fastest.
    pub names: Vec<PortName>,
    /// The default rails' ports, as they were when last seen.
    chosen: Vec<Port>,
    pub addresses: Vec<HostAddress>,
    /// The ports that the settings allow, and when they were last listed.
    listing: Vec<Port>,
    listed: Option<Instant>,
    examined: Vec<Examined>,
    /// The ports whose devices failed to open. They send no events, so they are tried again.
    unopened: Vec<Port>,
    /// Whether `examined` and `addresses` still hold.
    pub knows_ports: bool,
    pub knows_addresses: bool,
}

impl Rails {
    /// Fails unless some port is usable.
    pub fn refresh(&mut self, settings: &PortSettings, devices: &mut Devices) -> Result<(), Error> {
        let is_due = self.listed.is_none_or(|then| then.elapsed() >= LISTING_INTERVAL);
        if is_due || !self.knows_ports {
            let mut listing = sysfs::ports(Path::new("/"));
            let names = &settings.devices;
            listing.retain(|port| names.is_empty() || names.iter().any(|it| port.is_called(it)));
            self.knows_ports &= listing == self.listing && self.usable().next().is_some();
            self.knows_ports &= self.unopened.iter().all(|port| open(port, devices).is_err());
            (self.listing, self.listed) = (listing, Some(Instant::now()));
        }
        if !self.knows_ports {
            if !devices.any_usable() {
                preflight::devices().map_err(Error::NoDevice)?;
            }
            let ports = Vec::from_iter(self.listing.iter().map(|port| query(port, devices)));
            let failed = self
                .listing
                .iter()
                .zip(&ports)
                .filter(|(old, new)| old.open_error != new.open_error);
            self.unopened = failed.map(|(port, _)| port.clone()).collect();
            self.examined = ports::examine(&ports, settings);
            (self.knows_ports, self.knows_addresses) = (true, false);
        }
        if !self.knows_addresses {
            self.addresses =
                host_addresses().map_err(|it| Error::call("list the addresses", it))?;
            self.knows_addresses = true;
            self.choose(settings);
        }
        // The first port that this process may open has the most telling reason.
        let first_open = self.listing.iter().position(|it| it.open_error.is_none());
        let place = first_open.filter(|_| settings.devices.is_empty()).unwrap_or(0);
        match self.examined.get(place) {
            _ if self.usable().next().is_some() => Ok(()),
            Some((_, Err(why))) => Err(Error::NoDevice(why.clone())),
            _ => Err(Error::NoDevice("no RDMA device has a port".into())),
        }
    }

    fn choose(&mut self, settings: &PortSettings) {
        if !settings.devices.is_empty() {
            return self.names.clone_from(&settings.devices);
        }
        let fastest = ports::fastest(self.usable(), &self.addresses);
        // A rail that goes down or is removed keeps its place while another remains, since peers go by
        // the places. One that has only been renamed takes a new place.
        let has_others = fastest.is_empty() || fastest.iter().any(|it| self.names.contains(it));
        let is_usable = |old: &Port| {
            self.usable().any(|it| {
                it.port.name() == old.name() || it.port.guid.is_some() && it.port.guid == old.guid
            })
        };
        let waiting = self.chosen.iter().filter(|old| has_others && !is_usable(old));
        let ready = self.listing.iter().filter(|port| fastest.contains(&port.name()));
        let mut chosen = Vec::from_iter(waiting.chain(ready).cloned());
        chosen.sort_by(|a, b| (&a.device, a.number).cmp(&(&b.device, b.number)));
        chosen.truncate(MAX_CONNECTIONS);
        self.names = chosen.iter().map(Port::name).collect();
        self.chosen = chosen;
    }

    pub fn usable(&self) -> impl Iterator<Item = &Usable> + Clone {
        self.examined.iter().flat_map(|(_, outcome)| outcome)
    }

    /// The place of `port` among the rails.
    pub fn place(&self, port: &Port) -> Option<usize> {
        self.names.iter().position(|name| port.is_called(name))
    }

    /// The port of one rail, if it is usable. Call it after a [`Self::refresh`] that has succeeded.
    pub fn port(&self, rail: usize) -> Result<&Usable, Error> {
        let name = &self.names[rail % self.names.len()];
        match self.examined.iter().find(|it| it.0 == *name) {
            Some((_, outcome)) => outcome.as_ref().map_err(|why| Error::NoDevice(why.clone())),
            None => Err(Error::NoDevice(format!("{name} has been removed"))),
        }
    }
}

/// `port` with its state. Its device is opened first, so that no event is missed.
fn query(port: &Port, devices: &mut Devices) -> Port {
    let mut port = port.clone();
    if port.open_error.is_none() && matches!(port.kind, Kind::InfiniBand | Kind::Roce) {
        match open(&port, devices) {
            Ok(_) => port.query(),
            Err(error) => port.open_error = Some(error.to_string()),
        }
    }
    port
}

/// The port's device, which is opened on first use.
pub fn open(port: &Port, devices: &mut Devices) -> Result<DeviceId, Error> {
    let node = port.node.as_deref().unwrap_or_default();
    if let Some(known) = devices.find(|context| context.node() == node) {
        return Ok(known?.info.id);
    }
    let opened = Context::open(node).and_then(|it| devices.add(it, port.number));
    opened.map_err(|error| {
        let fix = "check that its provider is installed";
        Error::NoDevice(format!("cannot open {}: {error}; {fix}", port.device))
    })
}
