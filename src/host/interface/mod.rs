//! The TUN interface: making it, keeping it, and bringing it to the desired state.

mod addresses;
mod bridge;
mod routes;

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, io};

use ipnet::IpNet;
use netlink_packet_route::link::LinkAttribute::{Address, Mtu};

use super::desired::Owner;
use super::links::Link;
use super::monitor::Applied;
use super::namespace::{Namespace, within};
use super::netlink::Netlink;
use super::routes::Route;
use super::tun::Descriptor;
use super::{Changes, Desired, Error, HostAddress, TunQueue, Watcher, monitor, underlay};
use crate::config::Mode;
use crate::packet::Offloads;

/// The most prefixes that a message lists, and the most overlaps that get a warning.
const MOST_NAMED: usize = 8;

/// How long an exiting process may take to close its descriptors of the device.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(1);

/// The device, with its addresses and routes. These last until this, every [`TunQueue`] and every
/// copy of the [`keeper`](Self::keeper) are closed.
///
/// Its descriptor is readable when [`changes`](Self::changes) has notifications to read.
#[derive(Debug)]
pub struct Interface {
    name: String,
    mode: Mode,

    owner: Owner,
    keeper: Descriptor,
    offloads: Offloads,
    netlink: Netlink,
    monitor: Netlink,
    /// With `netns`, that namespace, and the same two sockets for the daemon's own.
    namespace: Option<Namespace>,
    outside: Option<[Netlink; 2]>,
    is_inherited: bool,
    /// See [`Self::record_addresses_in`].
    record: Option<PathBuf>,
    /// As of the last [`apply`](Self::apply): the MTU, and the other interfaces' addresses.
    mtu: Option<u32>,
    attached: Vec<HostAddress>,
    applied: Applied,
    /// The endpoints, and any prefix that conflicts with a foreign route. Only routes to these
    /// matter.
    watched: BTreeSet<IpAddr>,
    /// Whether a change of the underlay may call for other routes, or let a failed one succeed.
    depends_on_underlay: bool,
    /// What the last [`apply`](Self::apply) could not do, although the interface works.
    pub warnings: Vec<String>,
}

/// A socket for requests, and one for notifications.
fn sockets() -> Result<[Netlink; 2], Error> {
    let open =
        |groups| Netlink::open(groups).map_err(|it| Error::of("open a netlink socket".into(), it));
    Ok([open(&[])?, open(monitor::GROUPS)?])
}

impl Interface {
    /// Creates the device, or takes it over. An `inherited` descriptor of another device, or of a
    /// deleted one, is closed.
    pub fn open(name: &str, offload: bool, inherited: Option<OwnedFd>) -> Result<Self, Error> {
        Self::open_in(None, Mode::Ip, name, offload, inherited)
    }

    /// The same in the network namespace at `netns`, and for either mode.
    pub fn open_in(
        netns: Option<&Path>,
        mode: Mode,
        name: &str,
        offload: bool,
        inherited: Option<OwnedFd>,
    ) -> Result<Self, Error> {
        let namespace = netns.map(Namespace::open).transpose()?;
        let [netlink, monitor] = within(namespace.as_ref(), sockets)?;
        // An earlier process may have had the device in another namespace.
        let here = find(&netlink, name)?;
        let mut inherited =
            inherited.and_then(|fd| Descriptor::adopt(fd, name)).filter(|_| here.is_some());
        // A device cannot change its mode, and systemd's copy of the descriptor would keep it.
        if let Some(old) = here.filter(|it| it.mode != mode && inherited.is_some()) {
            old.delete(&netlink).map_err(|cause| Error::of(format!("replace {name}"), cause))?;
            inherited = None;
        }
        let is_inherited = inherited.is_some();
        let (keeper, owner) =
            within(namespace.as_ref(), || claim(&netlink, name, mode, inherited))?;
        let mut interface = Self {
            outside: netns.map(|_| sockets()).transpose()?,
            namespace,
            is_inherited,
            record: None,
            mtu: None,
            attached: Vec::new(),
            applied: Applied::default(),
            name: name.to_owned(),
            mode,

            owner,
            keeper,
            offloads: if offload { Offloads::ALL } else { Offloads::NONE },
            netlink,
            monitor,
            watched: BTreeSet::new(),
            depends_on_underlay: false,
            warnings: Vec::new(),
        };
        interface.offloads = interface.set_offloads()?;
        Ok(interface)
    }

    /// Recreates a deleted device. It then needs new queues, and [`apply`](Self::apply).
    pub fn recreate(&mut self) -> Result<(), Error> {
        if let Some(old) = self.namespace.as_ref().filter(|it| it.is_replaced()) {
            let new = Namespace::open(&old.path)?;
            [self.netlink, self.monitor] = new.enter(sockets)?;
            self.namespace = Some(new);
        }
        (self.keeper, self.owner) =
            within(self.namespace.as_ref(), || claim(&self.netlink, &self.name, self.mode, None))?;
        self.mtu = None;
        self.set_offloads().map(drop)
    }

    /// Adds a queue. The kernel spreads flows over the queues that are open.
    pub fn queue(&self) -> Result<TunQueue, Error> {
        // Queues are opened by name, which must not create a second device.
        self.link()?;
        let queue = within(self.namespace.as_ref(), || {
            TunQueue::open(&self.name, self.mode, self.offloads)
        })?;
        self.set_offloads()?;
        Ok(queue)
    }

    /// Follows the device's addresses and groups, and its routes if `has_routes`. A device that is
    /// made anew needs another.
    pub fn watcher(&self, has_routes: bool) -> Result<Watcher, Error> {
        let (index, failed) = (self.owner.index, self.failed("watch"));
        within(self.namespace.as_ref(), || Watcher::open(index, has_routes).map_err(failed))
    }

    /// A descriptor that keeps the device from being deleted, and receives no packets.
    pub fn keeper(&self) -> BorrowedFd<'_> {
        self.keeper.0.as_fd()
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
                if self.mode == Mode::Ethernet {
                    let own = Link::by_index(&self.netlink, self.owner.index).ok();
                    let inside = own.and_then(|it| it.controller).unwrap_or(self.owner.index);
                    all.retain(|it| !self.rests_on(it.index, inside));
                }
                Ok(all)
            }
        }
    }

    /// Those of the other interfaces in this one's namespace.
    fn neighbouring_addresses(&self) -> io::Result<Vec<HostAddress>> {
        underlay::list(&self.netlink, Some(self.owner.index))
    }

    /// With `netns`, a second descriptor to watch for [`changes`](Self::changes).
    pub fn outside_fd(&self) -> Option<BorrowedFd<'_>> {
        self.outside.as_ref().map(|[_, monitor]| monitor.socket.as_fd())
    }

    /// What others have changed since the last call.
    pub fn changes(&mut self) -> Changes {
        let mut changes = monitor::read(
            &self.monitor,
            self.owner,
            &self.watched,
            &mut self.applied,
            self.netlink.port,
        );
        changes.drifted |= changes.underlay
            && (self.depends_on_underlay
                || self.neighbouring_addresses().is_ok_and(|now| now != self.attached));
        changes.deleted = changes.drifted && self.is_deleted();
        if let Some([netlink, monitor]) = &self.outside {
            let nobody = Owner::new(&self.name, 0);
            let nothing = &mut Applied::default();
            changes.underlay =
                monitor::read(monitor, nobody, &self.watched, nothing, netlink.port).underlay;
        }
        self.log_damage(changes);
        changes
    }

    fn log_damage(&mut self, changes: Changes) {
        let what = match changes {
            Changes { moved: true, deleted: true, .. } => {
                "was moved to another namespace, for which there is interface.netns; making it again"
            }
            Changes { deleted: true, .. } => "was deleted; making it again",
            Changes { was_down: true, .. } => "was set down; bringing it up again",
            _ => return,
        };
        log::warn!("{} {what}", self.name);
        let lost = std::mem::take(&mut self.applied.foreign_routes);
        if !lost.is_empty() {
            let named =
                Vec::from_iter(lost.iter().take(MOST_NAMED).map(IpNet::to_string)).join(", ");
            let more = if lost.len() > MOST_NAMED { " and more" } else { "" };
            log::warn!(
                "the routes that others had added through {} are gone: {named}{more}",
                self.name
            );
        }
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
        desired.check()?;
        self.watched = desired.endpoints.iter().copied().collect();
        self.depends_on_underlay = true;
        let mut warnings = Vec::new();
        let has_ipv6 = self.apply_link(desired, &mut warnings)?;

        let addresses = self.apply_addresses(desired, has_ipv6);

        self.attached =
            self.neighbouring_addresses().map_err(self.failed("list the addresses beside"))?;
        warnings.extend(self.apply_bridge(desired)?);
        let (overlaps, mut routed) = (desired.overlaps(&self.attached), Cow::Borrowed(desired));
        for (prefix, _) in overlaps.iter().filter(|(prefix, own)| *prefix == own.net.trunc()) {
            routed.to_mut().prefixes.remove(prefix);
        }
        warnings.extend(overlaps.into_iter().take(MOST_NAMED).map(Desired::overlap_warning));
        warnings.dedup();
        warnings.iter().filter(|it| !self.warnings.contains(it)).for_each(|it| log::warn!("{it}"));
        self.warnings = warnings;

        let routes = self.apply_routes(&routed, has_ipv6);
        if let Err(Error::RouteTaken { prefix, .. }) = &routes {
            self.watched.insert(prefix.addr());
        }
        self.depends_on_underlay = addresses.and(routes)? || desired.bridge.is_some();
        Ok(())
    }

    /// Returns whether the interface has IPv6.
    fn apply_link(&mut self, desired: &Desired, warnings: &mut Vec<String>) -> Result<bool, Error> {
        let (mut link, mtu) = (self.link()?, desired.mtu.into());
        if let Some(mac) = desired.mac.filter(|mac| link.mac != mac) {
            link.set(&self.netlink, Address(mac.into()))
                .map_err(self.failed("set the MAC address of"))?;
        }
        let was_ours = self.mtu.replace(mtu) == Some(mtu);
        if link.mtu != mtu {
            if was_ours {
                let (name, found) = (&self.name, link.mtu);
                log::warn!(
                    "the MTU of {name} was set to {found}, and is put back to {mtu}; set interface.mtu and reload"
                );
            }
            link.set(&self.netlink, Mtu(mtu)).map_err(self.failed("set the MTU of"))?;
            // Crossing 1,280 removes IPv6, or brings it back with default settings.
            link = self.link()?;
        }
        warnings.extend(self.refuse_router_advertisements(&link));
        if link.generates_link_local {
            link.stop_generating_link_local(&self.netlink)
                .map_err(self.failed("set up IPv6 on"))?;
        }
        if !link.up {
            link.set_up(&self.netlink).map_err(self.failed("bring up"))?;
        }
        Ok(link.has_ipv6)
    }

    /// A peer's router advertisement must not add routes. Netlink cannot change this setting, and
    /// a container may have `/proc/sys` read-only.
    fn refuse_router_advertisements(&self, link: &Link) -> Option<String> {
        let name = &self.name;
        let write = || Ok(fs::write(format!("/proc/sys/net/ipv6/conf/{name}/accept_ra"), "0"));
        let is_needed = link.has_ipv6 && link.accepts_router_advertisements;
        let error = is_needed.then(|| within(self.namespace.as_ref(), write))?.ok()?.err()?;
        Some(format!(
            "cannot turn off router advertisements on {name}, so a peer can add routes: {error}; \
             set net.ipv6.conf.default.accept_ra=0 before the daemon starts"
        ))
    }

    fn link(&self) -> Result<Link, Error> {
        let link = find(&self.netlink, &self.name)?.filter(|link| link.index == self.owner.index);
        link.ok_or_else(|| Error::Deleted(self.name.clone()))
    }

    fn set_offloads(&self) -> Result<Offloads, Error> {
        self.keeper.set_offloads(self.offloads).map_err(self.failed("set the offloads of"))
    }

    /// `action` is followed by the interface's name.
    fn failed(&self, action: &str) -> impl FnOnce(io::Error) -> Error + use<> {
        let action = format!("{action} {}", self.name);
        move |cause| Error::of(action, cause)
    }
}

impl AsFd for Interface {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.monitor.socket.as_fd()
    }
}

impl Drop for Interface {
    /// Pins go through other interfaces, so deleting the device would not remove them.
    fn drop(&mut self) {
        let removed = Route::all_marked(&self.netlink).and_then(|routes| {
            self.remove_routes(routes.iter().filter(|route| self.owner.owns_pin(route)))
        });
        if let Err(error) = removed {
            log::warn!("cannot remove the routes that {} made for endpoints: {error}", self.name);
        }
    }
}

fn find(netlink: &Netlink, name: &str) -> Result<Option<Link>, Error> {
    Link::by_name(netlink, name).map_err(|cause| Error::of(format!("look up {name}"), cause))
}

/// Gets the only descriptor of the device. A multi-queue TUN would let a second daemon attach, and
/// give it some of the packets.
fn claim(
    netlink: &Netlink,
    name: &str,
    mode: Mode,
    inherited: Option<Descriptor>,
) -> Result<(Descriptor, Owner), Error> {
    let keeper = match inherited {
        Some(keeper) => keeper,
        None => {
            await_descriptors(netlink, name, mode, 0)?;
            Descriptor::open_detached(name, mode)?
        }
    };
    let link =
        await_descriptors(netlink, name, mode, 1)?.ok_or_else(|| Error::Deleted(name.into()))?;
    Ok((keeper, Owner::new(name, link.index)))
}

/// Waits until the device, if it exists, has no descriptors but `ours`.
fn await_descriptors(
    netlink: &Netlink,
    name: &str,
    mode: Mode,
    ours: u32,
) -> Result<Option<Link>, Error> {
    let deadline = Instant::now() + RELEASE_TIMEOUT;
    loop {
        let Some(link) = find(netlink, name)? else { return Ok(None) };
        match link.descriptors.filter(|_| link.mode == mode) {
            None => return Err(Error::NameTaken(name.into())),
            Some(count) if count <= ours => return Ok(Some(link)),
            Some(_) if Instant::now() > deadline => return Err(Error::InUse(name.into())),
            Some(_) => std::thread::sleep(RELEASE_TIMEOUT / 100),
        }
    }
}
