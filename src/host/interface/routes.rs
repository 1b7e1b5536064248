//! Bringing the interface's routes to the desired state.

use std::collections::{HashMap, HashSet};
use std::io;

use ipnet::IpNet;
use netlink_packet_core::{NLM_F_APPEND, NLM_F_CREATE, NLM_F_EXCL, NLM_F_REPLACE};
use netlink_packet_route::RouteNetlinkMessage as Message;

use super::{Interface, MAX_NAMED};
use crate::host::owner::is_pin_or_guard;
use crate::host::pins::{Entry, TunnelRoutes};
use crate::host::routes::{self, MAIN_TABLE, NextHop, Route};
use crate::host::rules::OwnTables;
use crate::host::{Desired, Error};

/// What becomes of the interface's own routes that are not among the desired ones.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum OtherRoutes {
    Keep,
    Remove,
}

/// What tells routes apart.
fn key(route: &Route) -> (u32, IpNet, u32, Option<u32>) {
    (route.table, route.prefix, route.metric, route.tag)
}

impl Interface {
    /// Returns whether the routes depend on the underlay's.
    pub(super) fn apply_routes(
        &mut self,
        desired: &Desired,
        has_ipv6: bool,
        others: OtherRoutes,
        warnings: &mut Vec<String>,
    ) -> Result<bool, Error> {
        let failed = self.spec.failed("list the routes of");
        let mut ours = Route::all_marked(&self.netlink).map_err(&failed)?;
        ours.retain(|route| self.owner.owns(route));
        let mut foreign = Route::all_into(&self.netlink, self.owner.index).map_err(&failed)?;
        foreign.retain(|route| !self.owner.owns(route));

        // Pins come first, so that no endpoint is in the tunnel even for a moment.
        let pins = self.pins(desired, has_ipv6, &foreign).map_err(&failed)?;
        let depends_on_underlay = pins.is_some();
        let mut wanted = pins.unwrap_or_default();
        warnings.extend(wanted.iter().filter(|pin| pin.tag.is_some()).take(MAX_NAMED).map(|pin| {
            let (name, endpoint) = (&self.spec.name, pin.prefix.addr());
            format!(
                "the route to {endpoint} through {name} is overridden, since that is an endpoint and would \
                 make a loop; remove the route, or use another endpoint"
            )
        }));
        wanted.extend(desired.routes(self.owner, has_ipv6, &self.attached));
        if desired.table.is_some() {
            self.add_ecn_to_subnets(desired, &foreign);
        }

        let subnets = desired.addresses.iter().map(IpNet::trunc);
        self.applied.prefixes = wanted.iter().map(|route| route.prefix).chain(subnets).collect();
        let into = wanted.iter().filter(|route| route.leads_to(self.owner.index));
        self.own_routes = into.map(|route| (route.table, route.prefix)).collect();
        self.applied.set_foreign_routes(&foreign, self.owner.index);

        // A pin that goes ahead of somebody else's route cannot be replaced without the risk of
        // replacing that one.
        let is_outdated = |old: &&Route| {
            old.tag.is_some()
                && !wanted.iter().any(|new| key(new) == key(old) && new.next_hop == old.next_hop)
        };
        routes::remove(&self.netlink, ours.iter().filter(is_outdated))
            .map_err(self.spec.failed("remove routes from"))?;
        let current = ours.iter().filter(|route| !is_outdated(route));
        let mut stale: HashMap<_, _> = current.map(|route| (key(route), route)).collect();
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
            let is_ours = is_pin_or_guard(route) || existing.contains(&key(route));
            let mode = match route.tag {
                Some(_) => 0,
                None if is_ours => NLM_F_REPLACE,
                None => NLM_F_EXCL,
            };
            (Message::NewRoute(route.message()), NLM_F_CREATE | mode)
        }));
        let outcomes = outcomes.map_err(self.spec.failed("add routes to"))?;
        if others == OtherRoutes::Remove {
            routes::remove(&self.netlink, stale.into_values())
                .map_err(self.spec.failed("remove routes from"))?;
        }
        for (&Route { prefix, table, .. }, outcome) in missing.into_iter().zip(outcomes) {
            // The whole kernel may lack IPv6, and then nothing can leave by it either.
            if prefix.addr().is_ipv6() && !has_ipv6 {
                continue;
            }
            outcome.map_err(|cause| match cause.kind() {
                io::ErrorKind::AlreadyExists => {
                    Error::RouteTaken { name: self.spec.name.clone(), prefix, table }
                }
                _ => self.spec.failed(&format!("add a route to {prefix} for"))(cause),
            })?;
        }
        Ok(depends_on_underlay)
    }

    /// The pins, or `None` if no route into the tunnel covers an endpoint. `foreign` are the routes
    /// that others have made into the interface.
    fn pins(
        &self,
        desired: &Desired,
        has_ipv6: bool,
        foreign: &[Route],
    ) -> io::Result<Option<Vec<Route>>> {
        if desired.is_isolated {
            return Ok(None);
        }
        let endpoints = &self.watched;
        let mut inside = self.interfaces_above();
        let mut shared = Vec::new();
        for &index in &inside {
            shared.extend(Route::all_into(&self.netlink, index)?);
        }
        inside.insert(self.owner.index);
        let entries = shared.iter().map(|it| (it, Entry::Shared));
        let entries = entries.chain(foreign.iter().map(|it| (it, Entry::Direct)));
        let entries = Vec::from_iter(entries.filter(|(route, _)| route.covers_any(endpoints)));
        let objects = HashSet::<_>::from_iter(entries.iter().filter_map(|(route, _)| route.object));
        let has_others = entries.iter().any(|(route, _)| route.table != MAIN_TABLE);
        let rules =
            has_others.then(|| OwnTables::read(&self.netlink, &self.attached)).transpose()?;

        let mut tunnel = TunnelRoutes::default();
        for (route, entry) in entries {
            tunnel.insert(route.table, route.prefix, entry);
        }
        if let Some(table) = desired.table {
            for prefix in desired.taken(has_ipv6) {
                tunnel.insert(table, prefix, Entry::Direct);
            }
        }
        if !tunnel.cover_any(endpoints) {
            return Ok(None);
        }
        let covering = Route::all_covering(&self.netlink, endpoints)?;
        let is_inside = |route: &&Route| {
            route.next_hop.iter().flat_map(NextHop::interfaces).any(|it| inside.contains(&it))
                || route.object.is_some_and(|id| objects.contains(&id))
        };
        let underlay = Vec::from_iter(covering.iter().filter(|route| !is_inside(route)));
        let mut pins = tunnel.pins(self.owner, endpoints, &underlay);
        pins.retain(|pin| {
            [Some(MAIN_TABLE), desired.table].contains(&Some(pin.table))
                || rules.as_ref().is_some_and(|it| it.route(pin.table, pin.prefix.addr()))
        });
        Ok(Some(pins))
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
}
