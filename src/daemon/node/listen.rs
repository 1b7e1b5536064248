//! Listening: one listener per transport and local address, updated to follow the host.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use super::Fabrics;
use crate::config::{Config, Transport};
use crate::daemon::sizing::uses;
use crate::daemon::status;
use crate::fabric::{Device, Error, Fabric};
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

    /// Listens where `config` and the host's addresses allow, and with no config nowhere. Returns
    /// whether any listener is new.
    pub fn update(
        &mut self,
        fabrics: &mut Fabrics,
        config: Option<&Config>,
        local: &[IpAddr],
    ) -> bool {
        let before: Vec<_> = self.open.keys().copied().collect();
        let warnings =
            Via::ALL.map(|via| self.update_via(fabrics.get(via), via, config, local)).concat();
        for warning in warnings.iter().filter(|warning| !self.warnings.contains(warning)) {
            log::warn!("{warning}");
        }
        self.warnings = warnings;
        self.open.keys().any(|listener| !before.contains(listener))
    }

    /// Returns warnings.
    fn update_via(
        &mut self,
        fabric: &mut dyn Fabric,
        via: Via,
        config: Option<&Config>,
        local: &[IpAddr],
    ) -> Vec<String> {
        let transport = if via == Via::Tcp { Transport::Tcp } else { Transport::Rdma };
        let interface =
            config.filter(|it| uses(it, &[transport, Transport::Auto])).map(|it| &it.interface);
        let (used, named) =
            (interface.is_some(), interface.is_some_and(|it| !it.listen.is_empty()));
        let wanted = Vec::from_iter(interface.into_iter().flat_map(|interface| {
            let port = if via == Via::Tcp { interface.tcp_port } else { interface.port };
            let addresses = if named { &interface.listen } else { local };
            addresses.iter().map(move |&ip| SocketAddr::new(ip, port))
        }));

        let open = &mut self.open;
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
        if used && warnings.is_empty() && self.devices(via).next().is_none() {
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
