//! Bringing the device's own settings to the desired state. One that the config does not give is set
//! only on a new device, and is the operator's from then on.

use std::fs;
use std::net::IpAddr;

use netlink_packet_route::link::LinkAttribute::{Address, Mtu};

use super::Interface;
use crate::config::Mode;
use crate::host::links::Link;
use crate::host::namespace::within;
use crate::host::{Desired, Error};
use crate::routing::mac_of_link_local;

impl Interface {
    /// Returns whether the interface has IPv6.
    pub(super) fn apply_link(
        &mut self,
        desired: &Desired,
        warnings: &mut Vec<String>,
    ) -> Result<bool, Error> {
        let (mut link, mtu) = (self.link()?, desired.mtu.into());
        if let Some(mac) = desired.mac.filter(|mac| link.mac != mac)
            && (self.is_new || self.has_derived_mac(&link)?)
        {
            link.set(&self.netlink, Address(mac.into()))
                .map_err(self.spec.failed("set the MAC address of"))?;
        }
        self.mac = desired.mac;
        let was_ours = self.mtu.replace(mtu) == Some(mtu);
        if link.mtu != mtu {
            if was_ours {
                let (name, found) = (&self.spec.name, link.mtu);
                log::warn!(
                    "the MTU of {name} was set to {found}, and is put back to {mtu}; set interface.mtu and reload"
                );
            }
            link.set(&self.netlink, Mtu(mtu)).map_err(self.spec.failed("set the MTU of"))?;
            // Crossing 1,280 removes IPv6, or brings it back with default settings.
            link = self.link()?;
        }
        // In IP mode the lanes drop them, whatever the setting.
        let is_exposed = self.spec.mode == Mode::Ethernet;
        warnings.extend(self.refuse_router_advertisements(&link).filter(|_| is_exposed));
        if link.generates_link_local {
            link.stop_generating_link_local(&self.netlink)
                .map_err(self.spec.failed("set up IPv6 on"))?;
        }
        if !link.up {
            link.set_up(&self.netlink).map_err(self.spec.failed("bring up"))?;
        }
        self.is_new = false;
        Ok(link.has_ipv6)
    }

    /// Whether the MAC address is that of an earlier identity, under this daemon or the one before.
    fn has_derived_mac(&self, link: &Link) -> Result<bool, Error> {
        let addresses =
            self.present_addresses()?.into_iter().filter_map(|it| match it.net.addr() {
                IpAddr::V6(v6) if v6.is_unicast_link_local() => Some(mac_of_link_local(v6)),
                _ => None,
            });
        Ok(addresses.chain(self.mac).any(|mac| link.mac == mac))
    }

    /// A peer's router advertisement must not add routes. Netlink cannot change this setting, and
    /// a container may have `/proc/sys` read-only.
    fn refuse_router_advertisements(&self, link: &Link) -> Option<String> {
        let name = &self.spec.name;
        // Writing nothing leaves the operator's value, and still shows whether ours could be set.
        let value = if self.is_new || link.generates_link_local { "0" } else { "" };
        let write = || Ok(fs::write(format!("/proc/sys/net/ipv6/conf/{name}/accept_ra"), value));
        let is_needed = link.accepts_router_advertisements;
        let error = is_needed.then(|| within(self.namespace.as_ref(), write))?.ok()?.err()?;
        link.has_ipv6.then(|| format!(
            "cannot turn off router advertisements on {name}, so a peer can add routes: {error}; \
             set net.ipv6.conf.default.accept_ra=0 before the daemon starts"
        ))
    }
}
