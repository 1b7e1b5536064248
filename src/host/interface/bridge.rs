//! Keeping the interface in its bridge.

use std::collections::BTreeSet;

use netlink_packet_route::link::LinkAttribute::{Controller, IfAlias};

use super::Interface;
use crate::config::Mode;
use crate::host::device::find;
use crate::host::links::Link;
use crate::host::{Desired, Error, HostAddress};

/// The interface's alias while rctun has put it into a bridge. Unlike the process, it outlasts a restart.
const JOINED: &str = "bridged by rctun";
/// The most interfaces that are followed down from one that sits on another.
const MAX_STACKED: usize = 8;

impl Interface {
    /// The MTU to take from the bridge `name`, if there is such a bridge.
    pub fn bridge_mtu(&self, name: &str) -> Option<u16> {
        let bridge = find(&self.netlink, name).ok()?.filter(|link| link.is_bridge)?;
        bridge.mtu.clamp(576, 65_520).try_into().ok()
    }

    /// Joins the desired bridge, or leaves the one that it joined earlier. A bridge that cannot be
    /// joined gives a warning.
    pub(super) fn apply_bridge(&self, desired: &Desired) -> Result<Option<String>, Error> {
        let (link, mut index, mut warning) = (self.link()?, None, None);
        if let Some(name) = &desired.bridge {
            match self.usable_bridge(name, desired)? {
                Ok(found) => index = Some(found),
                Err(why) => warning = Some(why),
            }
        }
        if link.controller != index && (index.is_some() || link.alias == JOINED) {
            let alias = if index.is_some() { JOINED } else { "" };
            for attribute in [Controller(index.unwrap_or(0)), IfAlias(alias.into())] {
                link.set(&self.netlink, attribute)
                    .map_err(self.spec.failed("set the bridge of"))?;
            }
        }
        Ok(warning)
    }

    /// In Ethernet mode, the indexes of the other interfaces with an address whose frames may enter
    /// the tunnel: its bridge or bond, and VLANs and macvlans on top.
    pub(super) fn interfaces_above(&self) -> BTreeSet<u32> {
        self.above(&self.attached)
    }

    /// The same among the interfaces of `addresses`.
    pub(super) fn above(&self, addresses: &[HostAddress]) -> BTreeSet<u32> {
        if self.spec.mode != Mode::Ethernet {
            return BTreeSet::new();
        }
        let link = |index| Link::by_index(&self.netlink, index).ok();
        let controller = link(self.owner.index).and_then(|own| link(own.controller?));
        let base = controller.filter(|it| !it.is_vrf).map_or(self.owner.index, |it| it.index);
        let mut indexes = BTreeSet::from_iter(addresses.iter().map(|it| it.index));
        indexes.retain(|&index| self.rests_on(index, base));
        indexes
    }

    /// Whether the interface `index` is `base`, or sits on it.
    fn rests_on(&self, index: u32, base: u32) -> bool {
        let below = |&index: &u32| Link::by_index(&self.netlink, index).ok()?.parent;
        std::iter::successors(Some(index), below).take(MAX_STACKED).any(|it| it == base)
    }

    /// The index of the bridge `name`, or why the interface stays out of it.
    fn usable_bridge(&self, name: &str, desired: &Desired) -> Result<Result<u32, String>, Error> {
        let own = &self.spec.name;
        let Some(bridge) = find(&self.netlink, name)?.filter(|it| it.is_bridge) else {
            return Ok(Err(format!(
                "there is no bridge {name} for {own} to join; make it, or correct interface.bridge"
            )));
        };
        let mut networks = self
            .attached
            .iter()
            .filter(|it| !it.is_link_local() && self.rests_on(it.index, bridge.index));
        let endpoint =
            networks.find_map(|it| desired.endpoints.iter().find(|&ip| it.net.contains(ip)));
        Ok(match endpoint.filter(|_| !desired.is_isolated) {
            None => Ok(bridge.index),
            Some(endpoint) => Err(format!(
                "{own} stays out of {name}: the endpoint {endpoint} is on that bridge's network, \
                 so joining would make a loop; give rctun a bridge of its own"
            )),
        })
    }
}
