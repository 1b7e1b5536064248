//! The TUN interface: making it, keeping it, and bringing it to the desired state.

mod addresses;
mod bridge;
mod follow;
mod link;
mod routes;

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::io;
use std::net::IpAddr;
use std::path::PathBuf;

use ipnet::IpNet;

use self::routes::OtherRoutes;
use super::device::find;
use super::groups::GroupFiles;
use super::leftovers::trim_for_stop;
use super::links::Link;
use super::monitor::Applied;
use super::namespace::{Namespace, within};
use super::netlink::Netlink;
use super::owner::Owner;
use super::tun::Descriptor;
use super::{
    Changes, Desired, DeviceSpec, Error, HostAddress, TunQueue, Watcher, notifications, underlay,
};
use crate::packet::Offloads;
use crate::warnings::Warnings;

/// The most prefixes that a message lists, and the most overlaps that get a warning.
const MAX_NAMED: usize = 8;

/// The device, with its addresses and routes. Unless it is persistent, these last until this and
/// every [`TunQueue`] are closed.
#[derive(Debug)]
pub struct Interface {
    spec: DeviceSpec,
    owner: Owner,
    /// A descriptor for the device's settings. It receives no packets.
    control: Descriptor,
    is_persistent: bool,
    offloads: Offloads,
    netlink: Netlink,
    subscription: Netlink,
    /// What the notifications have said since the changes were last taken.
    changes: Changes,
    changes_outside: Changes,
    pub watcher: Watcher,
    groups: GroupFiles,
    /// With `netns`, that namespace, and the same two sockets for the daemon's own.
    namespace: Option<Namespace>,
    outside: Option<[Netlink; 2]>,
    /// See [`Self::record_addresses_in`].
    record: Option<PathBuf>,
    /// Whether this process has made the device, and not yet given it its MAC address.
    is_new: bool,
    /// As of the last [`apply`](Self::apply): the MTU, the MAC address that the config stood for, the
    /// routes into the interface, and the other interfaces' addresses.
    mtu: Option<u32>,
    mac: Option<[u8; 6]>,
    own_routes: Vec<(u32, IpNet)>,
    attached: Vec<HostAddress>,
    applied: Applied,
    /// The endpoints, and any prefix that conflicts with a foreign route. Only routes to these
    /// matter.
    watched: BTreeSet<IpAddr>,
    /// Whether a change of the underlay may call for other routes, or let a failed one succeed.
    depends_on_underlay: bool,
    /// What the last [`apply`](Self::apply) could not do, although the interface works.
    pub warnings: Warnings,
}

/// A socket for requests, and one for notifications.
fn sockets() -> Result<[Netlink; 2], Error> {
    let failed = |error| Error::of("open a netlink socket".into(), error);
    Ok([Netlink::open(&[]).map_err(failed)?, notifications::subscribe().map_err(failed)?])
}

impl Interface {
    /// Creates the device, or takes over one that was left behind.
    pub fn open(spec: &DeviceSpec, offload: bool) -> Result<Self, Error> {
        let namespace = spec.namespace()?;
        let [netlink, subscription] = within(namespace.as_ref(), sockets)?;
        let (control, link) = within(namespace.as_ref(), || spec.claim(&netlink))?;
        let mut interface = Self {
            spec: spec.clone(),
            owner: Owner::new(&spec.name, link.index),
            control,
            is_persistent: link.is_persistent,
            offloads: Offloads::all_if(offload),
            netlink,
            subscription,
            changes: Changes::default(),
            changes_outside: Changes::default(),
            watcher: Watcher::new(link.index),
            groups: within(namespace.as_ref(), || Ok(GroupFiles::open()))?,
            outside: namespace.as_ref().map(|_| sockets()).transpose()?,
            namespace,
            record: None,
            is_new: !link.is_persistent,
            mtu: None,
            mac: None,
            own_routes: Vec::new(),
            attached: Vec::new(),
            applied: Applied::default(),
            watched: BTreeSet::new(),
            depends_on_underlay: false,
            warnings: Warnings::default(),
        };
        interface.offloads = interface.set_offloads()?;
        Ok(interface)
    }

    /// Whether the device and all its routes stay when this is dropped, or the process dies.
    pub fn set_persistent(&mut self, is_persistent: bool) -> Result<(), Error> {
        self.is_persistent = is_persistent;
        self.control
            .set_persistent(is_persistent)
            .map_err(self.spec.failed("set the persistence of"))
    }

    /// Recreates a deleted device. It then needs new queues, and [`apply`](Self::apply).
    pub fn recreate(&mut self) -> Result<(), Error> {
        // A device that was only renamed or moved must go too. For a deleted one this fails.
        let _ = self.control.set_persistent(false);
        if let Some(old) = self.namespace.as_ref().filter(|it| it.is_replaced()) {
            let new = Namespace::open(&old.path)?;
            self.groups = new.enter(|| Ok(GroupFiles::open()))?;
            [self.netlink, self.subscription] = new.enter(sockets)?;
            self.namespace = Some(new);
        }
        let (control, link) = within(self.namespace.as_ref(), || self.spec.claim(&self.netlink))?;
        self.control = control;
        self.owner.index = link.index;
        self.watcher = Watcher::new(link.index);
        self.is_new = true;
        self.mtu = None;
        self.set_persistent(self.is_persistent)?;
        self.set_offloads().map(drop)
    }

    /// Adds a queue. The kernel spreads flows over the queues that are open.
    pub fn queue(&self) -> Result<TunQueue, Error> {
        // Queues are opened by name, which must not create a second device.
        self.link()?;
        let queue = within(self.namespace.as_ref(), || {
            TunQueue::open(&self.spec.name, self.spec.mode, self.offloads)
        })?;
        self.set_offloads()?;
        Ok(queue)
    }

    /// The offloads that frames from the device may rely on.
    pub fn offloads(&self) -> Offloads {
        self.offloads
    }

    /// How many packets the kernel has dropped because a queue was full, or there was none.
    pub fn kernel_drops(&self) -> io::Result<u64> {
        Ok(Link::by_index(&self.netlink, self.owner.index)?.dropped)
    }

    /// The addresses of the underlay: those of the other interfaces in the daemon's namespace,
    /// except those that are reached through this one.
    pub fn local_addresses(&self) -> io::Result<Vec<HostAddress>> {
        match &self.outside {
            Some([netlink, _]) => underlay::list(netlink, None),
            None => {
                let mut all = self.neighbouring_addresses()?;
                let inside = self.above(&all);
                all.retain(|it| !inside.contains(&it.index));
                Ok(all)
            }
        }
    }

    /// The addresses of the other interfaces in this one's namespace.
    fn neighbouring_addresses(&self) -> io::Result<Vec<HostAddress>> {
        underlay::list(&self.netlink, Some(self.owner.index))
    }

    pub fn is_deleted(&self) -> bool {
        self.namespace_is_replaced() || matches!(self.link(), Err(Error::Deleted(_)))
    }

    /// Whether `netns` now names another namespace. Nothing announces that.
    pub fn namespace_is_replaced(&self) -> bool {
        self.namespace.as_ref().is_some_and(Namespace::is_replaced)
    }

    /// Changes whatever differs from `desired`, and nothing else. Addresses and routes that
    /// somebody else made are left alone.
    ///
    /// A route loop is refused before anything changes. After any other error the state may be
    /// partly applied; applying the previous state undoes that.
    pub fn apply(&mut self, desired: &Desired) -> Result<(), Error> {
        self.apply_with(desired, OtherRoutes::Remove)
    }

    /// [`Self::apply`] without removing any route, for a state that lacks the members' prefixes, or
    /// that may yet be undone: packets would leave by another route in the meantime.
    pub fn apply_keeping_routes(&mut self, desired: &Desired) -> Result<(), Error> {
        self.apply_with(desired, OtherRoutes::Keep)
    }

    fn apply_with(&mut self, desired: &Desired, others: OtherRoutes) -> Result<(), Error> {
        desired.check()?;
        self.watched = desired.endpoints.iter().copied().collect();
        self.depends_on_underlay = true;
        let mut warnings = Vec::new();
        let has_ipv6 = self.apply_link(desired, &mut warnings)?;

        let addresses = self.apply_addresses(desired, has_ipv6);

        self.attached =
            self.neighbouring_addresses().map_err(self.spec.failed("list the addresses beside"))?;
        warnings.extend(self.apply_bridge(desired)?);
        let (overlaps, mut routed) = (desired.overlaps(&self.attached), Cow::Borrowed(desired));
        for (prefix, _) in overlaps.iter().filter(|(prefix, own)| *prefix == own.net.trunc()) {
            routed.to_mut().prefixes.remove(prefix);
        }
        warnings.extend(overlaps.into_iter().take(MAX_NAMED).map(Desired::overlap_warning));
        warnings.dedup();

        let routes = self.apply_routes(&routed, has_ipv6, others, &mut warnings);
        self.warnings.set(warnings);
        if let Err(Error::RouteTaken { prefix, .. }) = &routes {
            self.watched.insert(prefix.addr());
        }
        self.depends_on_underlay = addresses.and(routes)?
            || desired.bridge.is_some()
            || !self.interfaces_above().is_empty();
        Ok(())
    }

    fn link(&self) -> Result<Link, Error> {
        let link =
            find(&self.netlink, &self.spec.name)?.filter(|link| link.index == self.owner.index);
        link.ok_or_else(|| Error::Deleted(self.spec.name.clone()))
    }

    fn set_offloads(&self) -> Result<Offloads, Error> {
        self.control.set_offloads(self.offloads).map_err(self.spec.failed("set the offloads of"))
    }
}

impl Drop for Interface {
    /// Guards and pins do not go with the device.
    fn drop(&mut self) {
        if !self.is_persistent
            && let Err(error) = trim_for_stop(&self.netlink, self.owner)
        {
            log::warn!("cannot remove the routes of {}: {error}", self.spec.name);
        }
    }
}
