//! Keeping the interface in its bridge.

use netlink_packet_route::link::LinkAttribute::Controller;

use super::{Interface, find};
use crate::host::{Desired, Error};

impl Interface {
    /// The MTU to take from the bridge `name`, if there is such a bridge.
    pub fn bridge_mtu(&self, name: &str) -> Option<u16> {
        let bridge = find(&self.netlink, name).ok()?.filter(|link| link.is_bridge)?;
        bridge.mtu.clamp(576, 65_520).try_into().ok()
    }

    /// Joins the desired bridge, or leaves the one that it joined earlier. A bridge that cannot be
    /// joined gives a warning.
    pub(super) fn apply_bridge(&mut self, desired: &Desired) -> Result<Option<String>, Error> {
        let (link, mut index, mut warning) = (self.link()?, None, None);
        if let Some(name) = &desired.bridge {
            match self.usable_bridge(name, desired)? {
                Ok(found) => index = Some(found),
                Err(why) => warning = Some(why),
            }
        }
        if link.controller != index && (index.is_some() || link.controller == self.joined) {
            link.set(&self.netlink, Controller(index.unwrap_or(0)))
                .map_err(self.failed("set the bridge of"))?;
        }
        self.joined = index;
        Ok(warning)
    }

    /// The index of the bridge `name`, or why the interface stays out of it.
    fn usable_bridge(&self, name: &str, desired: &Desired) -> Result<Result<u32, String>, Error> {
        let own = &self.name;
        let Some(bridge) = find(&self.netlink, name)?.filter(|it| it.is_bridge) else {
            return Ok(Err(format!(
                "there is no bridge {name} for {own} to join; make it, or correct interface.bridge"
            )));
        };
        let mut networks =
            self.attached.iter().filter(|it| it.index == bridge.index && !it.is_link_local());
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
