//! Keeping the interface in its bridge.

use netlink_packet_route::link::LinkAttribute::Controller;

use super::{Interface, find};
use crate::host::Error;

impl Interface {
    /// The MTU to take from the bridge `name`, if there is such a bridge.
    pub fn bridge_mtu(&self, name: &str) -> Option<u16> {
        let bridge = find(&self.netlink, name).ok()?.filter(|link| link.is_bridge)?;
        bridge.mtu.clamp(576, 65_520).try_into().ok()
    }

    /// Joins the bridge `wanted`, or leaves the one that it joined earlier. A bridge that is not
    /// there yet gives a warning.
    pub(super) fn apply_bridge(&mut self, wanted: Option<&str>) -> Result<Option<String>, Error> {
        let link = self.link()?;
        let bridge = wanted.map(|name| find(&self.netlink, name)).transpose()?.flatten();
        let index = bridge.filter(|it| it.is_bridge).map(|it| it.index);
        if link.controller != index && (index.is_some() || link.controller == self.joined) {
            link.set(&self.netlink, Controller(index.unwrap_or(0)))
                .map_err(self.failed("set the bridge of"))?;
        }
        self.joined = index;
        Ok(wanted.filter(|_| index.is_none()).map(|name| {
            format!(
                "there is no bridge {name} for {} to join; make it, or correct interface.bridge",
                self.name
            )
        }))
    }
}
