//! The TUN interface: making it, keeping it, and bringing it to the desired state.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};
use std::{fs, io};

use ipnet::IpNet;
use netlink_packet_core::{NLM_F_APPEND, NLM_F_CREATE, NLM_F_EXCL, NLM_F_REPLACE};
use netlink_packet_route::RouteNetlinkMessage as Message;
use netlink_packet_route::link::LinkAttribute::Mtu;

use super::addresses::{self, Address};
use super::desired::Owner;
use super::links::Link;
use super::netlink::Netlink;
use super::routes::Route;
use super::tun::Descriptor;
use super::{Changes, Desired, Error, TunQueue, monitor};
use crate::packet::Offloads;

/// How long an exiting process may take to close its descriptors of the device.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(1);

/// The device, with its addresses and routes. These last until this, every [`TunQueue`] and every
/// copy of the [`keeper`](Self::keeper) are closed.
///
/// Its descriptor is readable when [`changes`](Self::changes) has notifications to read.
#[derive(Debug)]
pub struct Interface {
    name: String,
    owner: Owner,
    keeper: Descriptor,
    offloads: Offloads,
    netlink: Netlink,
    monitor: Netlink,
    /// The addresses that this process has asked for, since older kernels keep no mark on them.
    addresses: HashSet<IpNet>,
    /// The endpoints, and any prefix that conflicts with a foreign route. Only routes to these
    /// matter.
    watched: BTreeSet<IpAddr>,
    /// Whether a change of the underlay may call for other routes, or let a failed one succeed.
    depends_on_underlay: bool,
    /// What the last [`apply`](Self::apply) could not do, although the interface works.
    pub warning: Option<String>,
}

impl Interface {
    /// Creates the device, or takes it over. An `inherited` descriptor of another device, or of a
    /// deleted one, is closed.
    pub fn open(name: &str, offload: bool, inherited: Option<OwnedFd>) -> Result<Self, Error> {
        let no_netlink = |cause| Error::of("open a netlink socket".into(), cause);
        let netlink = Netlink::open(&[]).map_err(no_netlink)?;
        let monitor = Netlink::open(monitor::GROUPS).map_err(no_netlink)?;
        let inherited = inherited.and_then(|fd| Descriptor::adopt(fd, name));
        let (keeper, owner) = claim(&netlink, name, inherited)?;
        let mut interface = Self {
            name: name.to_owned(),
            owner,
            keeper,
            offloads: if offload { Offloads::ALL } else { Offloads::NONE },
            netlink,
            monitor,
            addresses: HashSet::new(),
            watched: BTreeSet::new(),
            depends_on_underlay: false,
            warning: None,
        };
        interface.offloads = interface.set_offloads()?;
        Ok(interface)
    }

    /// Recreates a deleted device. It then needs new queues, and [`apply`](Self::apply).
    pub fn recreate(&mut self) -> Result<(), Error> {
        (self.keeper, self.owner) = claim(&self.netlink, &self.name, None)?;
        self.set_offloads().map(drop)
    }

    /// Adds a queue. The kernel spreads flows over the queues that are open.
    pub fn queue(&self) -> Result<TunQueue, Error> {
        // Queues are opened by name, which must not create a second device.
        self.link()?;
        let queue = TunQueue::open(&self.name, self.offloads)?;
        self.set_offloads()?;
        Ok(queue)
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

    /// The addresses of the other interfaces that are up, where a socket can be bound without a
    /// scope. Sorted.
    pub fn local_addresses(&self) -> io::Result<Vec<IpAddr>> {
        let mut up = HashMap::from([(self.owner.index, false)]);
        // If the query fails, the interface has just been deleted.
        let ask = |&index: &u32| Link::by_index(&self.netlink, index).is_ok_and(|link| link.up);
        let mut usable: Vec<_> = Address::all(&self.netlink)?
            .into_iter()
            .filter(|address| address.bindable && *up.entry(address.index).or_insert_with_key(ask))
            .map(|address| address.net.addr())
            .filter(|address| !matches!(address, IpAddr::V6(v6) if v6.is_unicast_link_local()))
            .collect();
        usable.sort_unstable();
        usable.dedup();
        Ok(usable)
    }

    /// What others have changed since the last call.
    pub fn changes(&mut self) -> Changes {
        let mut changes =
            monitor::read(&self.monitor, self.owner, &self.watched, self.netlink.port);
        changes.drifted |= changes.underlay && self.depends_on_underlay;
        changes.deleted = changes.drifted && self.is_deleted();
        changes
    }

    pub fn is_deleted(&self) -> bool {
        matches!(self.link(), Err(Error::Deleted(_)))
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
        let has_ipv6 = self.apply_link(desired.mtu.into())?;
        let addresses = self.apply_addresses(desired, has_ipv6);
        let routes = self.apply_routes(desired, has_ipv6);
        if let Err(Error::RouteTaken { prefix, .. }) = &routes {
            self.watched.insert(prefix.addr());
        }
        self.depends_on_underlay = addresses.and(routes)?;
        Ok(())
    }

    /// Returns whether the interface has IPv6.
    fn apply_link(&mut self, mtu: u32) -> Result<bool, Error> {
        let mut link = self.link()?;
        if link.mtu != mtu {
            link.set(&self.netlink, Mtu(mtu)).map_err(self.failed("set the MTU of"))?;
            // Crossing 1,280 removes IPv6, or brings it back with default settings.
            link = self.link()?;
        }
        self.refuse_router_advertisements(&link);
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
    fn refuse_router_advertisements(&mut self, link: &Link) {
        let name = &self.name;
        let previous = self.warning.take();
        if link.has_ipv6
            && link.accepts_router_advertisements
            && let Err(error) = fs::write(format!("/proc/sys/net/ipv6/conf/{name}/accept_ra"), "0")
        {
            let warning = format!(
                "cannot turn off router advertisements on {name}, so a peer can add routes: \
                 {error}; set net.ipv6.conf.default.accept_ra=0 before the daemon starts"
            );
            if previous.as_ref() != Some(&warning) {
                log::warn!("{warning}");
            }
            self.warning = Some(warning);
        }
    }

    fn apply_addresses(&mut self, desired: &Desired, has_ipv6: bool) -> Result<(), Error> {
        let possible = |net: &IpNet| has_ipv6 || net.addr().is_ipv4();
        let wanted: Vec<_> = desired.all_addresses().filter(possible).collect();
        self.addresses.extend(&wanted);

        // Remove first: removing a primary address also removes its wanted secondaries.
        for Address { index, net, automatic, .. } in self.present_addresses()? {
            if !wanted.contains(&net) && (automatic || self.addresses.contains(&net)) {
                addresses::remove(&self.netlink, index, net)
                    .map_err(self.failed(&format!("remove {net} from")))?;
            }
        }
        self.addresses.retain(|net| wanted.contains(net));
        let mut present: HashSet<_> = self.present_addresses()?.iter().map(|it| it.net).collect();
        let missing: Vec<_> = wanted.into_iter().filter(|&net| present.insert(net)).collect();
        for &net in &missing {
            addresses::add(&self.netlink, self.owner.index, net)
                .map_err(self.failed(&format!("add {net} to")))?;
        }
        addresses::wait_until_local(&self.netlink, self.owner.index, &missing);
        match desired.addresses.iter().find(|net| !possible(net)) {
            Some(&address) => Err(Error::NoIpv6 { name: self.name.clone(), address }),
            None => Ok(()),
        }
    }

    fn present_addresses(&self) -> Result<Vec<Address>, Error> {
        let mut all = Address::all(&self.netlink).map_err(self.failed("list the addresses of"))?;
        all.retain(|address| address.index == self.owner.index);
        Ok(all)
    }

    /// Returns whether the routes depend on the underlay's.
    fn apply_routes(&self, desired: &Desired, has_ipv6: bool) -> Result<bool, Error> {
        let without_underlay = desired.routes(self.owner, has_ipv6, &[]);
        let needs_pins = without_underlay.iter().any(|route| self.owner.owns_pin(route));
        let present = self.present_routes(needs_pins).map_err(self.failed("list the routes of"))?;
        let (ours, foreign): (Vec<_>, Vec<_>) =
            present.into_iter().partition(|it| self.owner.owns(it));
        let wanted = desired.routes(self.owner, has_ipv6, &foreign);
        if desired.table.is_some() {
            self.add_ecn_to_subnets(desired, &foreign);
        }

        let key = |route: &Route| (route.table, route.prefix, route.metric);
        let mut stale: HashMap<_, _> = ours.iter().map(|route| (key(route), route)).collect();
        let existing: HashSet<_> = stale.keys().copied().collect();
        let made_by_hand: HashSet<_> =
            foreign.iter().filter(|route| route.leads_to(self.owner.index)).map(key).collect();
        let missing: Vec<_> = wanted
            .iter()
            .filter(|&route| {
                stale.remove(&key(route)).is_none_or(|old| old.next_hop != route.next_hop)
            })
            .filter(|route| !made_by_hand.contains(&key(route)))
            .collect();

        // Add new routes before removing old ones, so that no packet is misrouted in between.
        let outcomes = self.netlink.change_all(missing.iter().map(|route| {
            let is_ours = self.owner.owns_pin(route) || existing.contains(&key(route));
            let mode = if is_ours { NLM_F_REPLACE } else { NLM_F_EXCL };
            (Message::NewRoute(route.message()), NLM_F_CREATE | mode)
        }));
        let outcomes = outcomes.map_err(self.failed("add routes to"))?;
        self.remove_routes(stale.into_values()).map_err(self.failed("remove routes from"))?;
        for (&Route { prefix, table, .. }, outcome) in missing.into_iter().zip(outcomes) {
            outcome.map_err(|cause| match cause.kind() {
                io::ErrorKind::AlreadyExists => {
                    Error::RouteTaken { name: self.name.clone(), prefix, table }
                }
                _ => self.failed(&format!("add a route to {prefix} for"))(cause),
            })?;
        }
        Ok(needs_pins)
    }

    /// The kernel makes the routes to the interface's own subnets, with no option for ECN. The
    /// replacements keep `proto kernel`, so they are still removed with their addresses.
    fn add_ecn_to_subnets(&self, desired: &Desired, present: &[Route]) {
        for old in present.iter().filter(|route| route.leads_to(self.owner.index)) {
            let Some(new) = old.subnet_route_with_ecn(&desired.addresses) else { continue };
            if let Err(error) = self.exchange_route(old, &new) {
                log::warn!("TCP to {} may go without ECN: {error}", old.prefix);
            }
        }
    }

    /// Avoids `NLM_F_REPLACE`, which could replace another interface's route to the same prefix.
    fn exchange_route(&self, old: &Route, new: &Route) -> io::Result<()> {
        let add = |route: &Route| (Message::NewRoute(route.message()), NLM_F_CREATE | NLM_F_APPEND);
        let remove = Message::DelRoute(old.message());
        // IPv4 allows both routes to exist at once. IPv6 treats them as the same route.
        if old.prefix.addr().is_ipv4() {
            let (message, flags) = add(new);
            self.netlink.change(message, flags)?;
            return self.netlink.change(remove, 0);
        }
        // The last request restores the old route if adding the new one failed.
        self.netlink.change_all([(remove, 0), add(new), add(old)])?.into_iter().take(2).collect()
    }

    /// The routes that are relevant to the interface. The list may have duplicates.
    fn present_routes(&self, with_underlay: bool) -> io::Result<Vec<Route>> {
        let mut routes = Route::all_into(&self.netlink, self.owner.index)?;
        routes.extend(Route::all_marked(&self.netlink)?);
        if with_underlay {
            routes.extend(Route::all_covering(&self.netlink, &self.watched)?);
        }
        Ok(routes)
    }

    fn remove_routes<'a>(&self, routes: impl Iterator<Item = &'a Route>) -> io::Result<()> {
        let requests = routes.map(|route| (Message::DelRoute(route.message()), 0));
        let outcomes = self.netlink.change_all(requests)?;
        let mut errors = outcomes.into_iter().filter_map(Result::err);
        errors.find(|error| error.raw_os_error() != Some(libc::ESRCH)).map_or(Ok(()), Err)
    }

    fn link(&self) -> Result<Link, Error> {
        let link = find(&self.netlink, &self.name)?.filter(|link| link.index == self.owner.index);
        link.ok_or_else(|| Error::Deleted(self.name.clone()))
    }

    fn set_offloads(&self) -> Result<Offloads, Error> {
        self.keeper.set_offloads(self.offloads).map_err(self.failed("set the offloads of"))
    }

    /// `action` is followed by the interface's name.
    fn failed(&self, action: &str) -> impl FnOnce(io::Error) -> Error {
        move |cause| Error::of(format!("{action} {}", self.name), cause)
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
    inherited: Option<Descriptor>,
) -> Result<(Descriptor, Owner), Error> {
    let keeper = match inherited {
        Some(keeper) => keeper,
        None => {
            await_descriptors(netlink, name, 0)?;
            Descriptor::open_detached(name)?
        }
    };
    let link = await_descriptors(netlink, name, 1)?.ok_or_else(|| Error::Deleted(name.into()))?;
    Ok((keeper, Owner::new(name, link.index)))
}

/// Waits until the device, if it exists, has no descriptors but `ours`.
fn await_descriptors(netlink: &Netlink, name: &str, ours: u32) -> Result<Option<Link>, Error> {
    let deadline = Instant::now() + RELEASE_TIMEOUT;
    loop {
        let Some(link) = find(netlink, name)? else { return Ok(None) };
        match link.descriptors {
            None => return Err(Error::NameTaken(name.into())),
            Some(count) if count <= ours => return Ok(Some(link)),
            Some(_) if Instant::now() > deadline => return Err(Error::InUse(name.into())),
            Some(_) => std::thread::sleep(RELEASE_TIMEOUT / 100),
        }
    }
}
