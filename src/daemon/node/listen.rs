//! Listening: one listener per transport and local address, kept in step with the host.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::time::Instant;

use super::Node;
use crate::config::Transport;
use crate::daemon::status;
use crate::fabric::{Device, Error};
use crate::lane::message::Via;

#[derive(Default)]
pub(super) struct Listeners {
    open: BTreeMap<(Via, SocketAddr), Device>,
    pub warnings: Vec<String>,
}

impl Listeners {
    /// Notes that the fabric has closed a listener.
    pub fn lost(&mut self, via: Via, address: SocketAddr) {
        self.open.remove(&(via, address));
    }

    pub fn devices(&self, via: Via) -> impl Iterator<Item = &Device> {
        self.open.iter().filter(move |((other, _), _)| *other == via).map(|(_, device)| device)
    }

    pub fn report(&self) -> Vec<status::Listener> {
        let listener = |(&(via, address), device): (&(Via, SocketAddr), &Device)| {
            status::Listener { transport: via.name().into(), address, device: device.name.clone() }
        };
        self.open.iter().map(listener).collect()
    }
}

impl Node {
    /// Listens wherever the config and the host's addresses, `local`, allow, and nowhere else.
    /// A device can appear without any notice, so call this every second or so.
    pub fn listen(&mut self, local: &[IpAddr], now: Instant) {
        let before: Vec<_> = self.listeners.open.keys().copied().collect();
        let warnings: Vec<_> =
            Via::ALL.into_iter().flat_map(|via| self.listen_via(via, local)).collect();
        for warning in warnings.iter().filter(|warning| !self.listeners.warnings.contains(warning))
        {
            log::warn!("{warning}");
        }
        self.listeners.warnings = warnings;
        if self.listeners.open.keys().any(|listener| !before.contains(listener)) {
            self.hurry(now);
        }
    }

    fn uses(&self, via: Via) -> bool {
        let unused = if via == Via::Tcp { Transport::Rdma } else { Transport::Tcp };
        let by_default = self.peers.is_empty() && self.config.interface.transport != unused;
        !self.stopping && (by_default || self.peers.iter().any(|(_, peer)| peer.allows(via)))
    }

    /// Returns what is amiss.
    fn listen_via(&mut self, via: Via, local: &[IpAddr]) -> Vec<String> {
        let (used, interface) = (self.uses(via), &self.config.interface);
        let named = !interface.listen.is_empty();
        let port = if via == Via::Tcp { interface.tcp_port } else { interface.port };
        let addresses = if named { &interface.listen } else { local };
        let wanted: Vec<_> =
            addresses.iter().filter(|_| used).map(|&ip| SocketAddr::new(ip, port)).collect();

        let (fabric, open) = (self.fabrics.get(via), &mut self.listeners.open);
        open.retain(|&(other, address), _| {
            let stale = other == via && !wanted.contains(&address);
            if stale {
                fabric.unlisten(address);
            }
            !stale
        });
        let (mut warnings, mut no_device) = (Vec::new(), None);
        for address in wanted {
            if open.contains_key(&(via, address)) {
                continue;
            }
            match fabric.listen(address) {
                Ok(device) => {
                    log::info!("listening for {} on {address} ({})", via.name(), device.name);
                    open.insert((via, address), device);
                }
                // Most addresses of a host have no RDMA device, which matters only if all lack one.
                Err(Error::NoDevice(why)) if !named => drop(no_device.get_or_insert(why)),
                Err(error) => warnings.push(error.to_string()),
            }
        }
        if used && warnings.is_empty() && self.listeners.devices(via).next().is_none() {
            let no_address = || {
                format!(
                    "no address to listen for {} on; give the underlay interface one",
                    via.name()
                )
            };
            warnings.push(no_device.unwrap_or_else(no_address));
        }
        warnings.dedup();
        warnings
    }
}
