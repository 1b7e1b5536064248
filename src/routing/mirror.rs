//! The control thread's copy of the kernel's routes through the interface.
//!
//! The kernel may have several routes to a prefix. The one in force has the lowest metric in the
//! main table, or else in the table with the lowest number. The others are on standby.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;

use super::table_overlaps::{self, TableRoute};
use super::{Change, Gateway, NextHop};

pub const MAIN_TABLE: u32 = 254;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KernelRoute {
    pub table: u32,
    pub metric: u32,
    /// `None` if it does not lead into the interface. It may still replace one that does.
    pub next_hop: Option<NextHop>,
    /// Tells apart IPv4 routes that differ only in what is not kept here, such as their MTU.
    pub variant: u64,
}

impl KernelRoute {
    fn rank(&self) -> (bool, u32, u32) {
        (self.table != MAIN_TABLE, self.table, self.metric)
    }

    /// Empty for anything but a route with gateways of its own.
    fn gateways(&self) -> &[Gateway] {
        match &self.next_hop {
            Some(NextHop::Gateways(gateways)) => gateways,
            _ => &[],
        }
    }

    /// Takes out the gateways that `other` has.
    fn without(&self, other: &Self) -> Vec<Gateway> {
        let stays = |it: &&Gateway| other.gateways().iter().all(|gone| gone.address != it.address);
        self.gateways().iter().filter(stays).copied().collect()
    }
}

/// Where a new route goes among those with the same prefix, table and metric.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// There is no other.
    Only,
    First,
    Last,
    InsteadOfFirst,
}

/// A nexthop object.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Object {
    /// On this interface, with or without a gateway.
    Here(Option<IpAddr>),
    /// The ids of its members, each with its weight.
    Group(Vec<(u32, u32)>),
}

/// Applying an addition or a removal twice does no harm, so notifications may overlap a dump.
#[derive(Debug, Default)]
pub struct Mirror {
    /// In the order of their rank. No list is empty.
    routes: BTreeMap<IpNet, Vec<KernelRoute>>,
    objects: BTreeMap<u32, Object>,
    /// The gateways of the objects that lead into the interface.
    resolved: BTreeMap<u32, Arc<[Gateway]>>,
    changes: Vec<Change>,
}

impl Mirror {
    /// What the lanes have yet to be told.
    pub fn take_changes(&mut self) -> Vec<Change> {
        std::mem::take(&mut self.changes)
    }

    /// How many prefixes have a gateway or a nexthop object. This visits them all.
    pub fn count(&self) -> usize {
        let in_force = self.routes.values().filter_map(|routes| in_force(routes));
        in_force.filter(|next_hop| !next_hop.is_on_link()).count()
    }

    /// How many prefixes have any route.
    pub fn prefixes(&self) -> usize {
        self.routes.len()
    }

    pub fn add(&mut self, prefix: IpNet, mut new: KernelRoute, place: Place) {
        new.next_hop
            .take_if(|it| matches!(it, NextHop::Object(id) if !self.resolved.contains_key(id)));
        if new.next_hop.is_none() && !self.routes.contains_key(&prefix) {
            return;
        }
        self.edit(prefix, |routes| {
            if place == Place::Only {
                routes.retain(|it| it.rank() != new.rank());
            }
            if routes.contains(&new) {
                return;
            }
            let start = routes.partition_point(|it| it.rank() < new.rank());
            let end = routes.partition_point(|it| it.rank() <= new.rank());
            if place == Place::InsteadOfFirst {
                routes.drain(start..end.min(start + 1));
            } else if let Some(sibling) = sibling(prefix, routes, &new) {
                let mut all = [&sibling.without(&new), new.gateways()].concat();
                all.sort_unstable();
                return sibling.next_hop = Some(NextHop::Gateways(all.into()));
            }
            if new.next_hop.is_some() {
                routes.reserve_exact(1);
                routes.insert(if place == Place::Last { end } else { start }, new);
            }
        });
    }

    pub fn remove(&mut self, prefix: IpNet, old: &KernelRoute) {
        self.edit(prefix, |routes| match sibling(prefix, routes, old) {
            Some(sibling) => {
                let rest = sibling.without(old);
                sibling.next_hop = (!rest.is_empty()).then(|| NextHop::Gateways(rest.into()));
                routes.retain(|it| it.next_hop.is_some());
            }
            None => routes.retain(|it| it != old),
        });
    }

    /// Takes a nexthop object. `None` is one that was deleted, or is on another interface. Returns
    /// whether any object has begun to lead into the interface.
    pub fn set_object(&mut self, id: u32, object: Option<Object>) -> bool {
        match object {
            Some(object) => self.objects.insert(id, object),
            None => self.objects.remove(&id),
        };
        let has_member = |object: &Object| matches!(object, Object::Group(members) if members.iter().any(|it| it.0 == id));
        let groups = self.objects.iter().filter(|(_, object)| has_member(object));
        let affected = Vec::from_iter(groups.map(|(&group, _)| group).chain([id]));
        affected.into_iter().fold(false, |any, id| self.resolve_again(id) | any)
    }

    fn resolve_again(&mut self, id: u32) -> bool {
        let Some(gateways) = self.resolve(id) else {
            if self.resolved.remove(&id).is_some() {
                self.remove_users(id);
                self.changes.push(Change::Object(id, None));
            }
            return false;
        };
        self.changes.push(Change::Object(id, Some(gateways.clone())));
        self.resolved.insert(id, gateways).is_none()
    }

    /// An object's gateways on this interface, if it leads there. Groups do not nest.
    fn resolve(&self, id: u32) -> Option<Arc<[Gateway]>> {
        let members = match self.objects.get(&id)? {
            Object::Here(_) => &[(id, 1)][..],
            Object::Group(members) => members,
        };
        let here = members.iter().filter_map(|&(id, weight)| match self.objects.get(&id)? {
            Object::Here(address) => Some(address.map(|address| Gateway { address, weight })),
            Object::Group(_) => None,
        });
        let mut here = here.peekable();
        here.peek().is_some().then(|| here.flatten().collect())
    }

    /// The kernel deletes an object's IPv4 routes with it, and does not say so.
    fn remove_users(&mut self, id: u32) {
        let uses = |route: &KernelRoute| route.next_hop == Some(NextHop::Object(id));
        let users = self.routes.iter().filter(|(_, routes)| routes.iter().any(uses));
        for prefix in Vec::from_iter(users.map(|(&prefix, _)| prefix)) {
            self.edit(prefix, |routes| routes.retain(|it| !uses(it)));
        }
    }

    /// Becomes `fresh`. The lanes are told only of the differences.
    pub fn replace_with(&mut self, mut fresh: Self) {
        fresh.changes.retain(|change| matches!(change, Change::Object(..)));
        let mut changes = self.take_changes();
        changes.append(&mut fresh.changes);
        for (&prefix, routes) in &fresh.routes {
            let old = self.routes.remove(&prefix).unwrap_or_default();
            changes.extend(differences(for_lanes(prefix, &old), for_lanes(prefix, routes)));
        }
        for (&prefix, old) in &self.routes {
            changes.extend(differences(for_lanes(prefix, old), for_lanes(prefix, &[])));
        }
        let gone = self.resolved.keys().filter(|id| !fresh.resolved.contains_key(id));
        changes.extend(gone.map(|&id| Change::Object(id, None)));
        *self = Self { changes, ..fresh };
    }

    /// Says which tables disagree, if any do. `own` are the tables and prefixes of rctun's own routes.
    /// This visits all routes.
    pub fn warning(&self, own: &[(u32, IpNet)]) -> Option<String> {
        let tables = self.routes.values().flatten().map(|route| route.table);
        if tables.chain(own.iter().map(|it| it.0)).all(|table| table == MAIN_TABLE) {
            return None;
        }
        let own = own.iter().map(|&(table, prefix)| TableRoute { prefix, table, gateways: None });
        let mirrored = self.routes.iter().flat_map(|(&prefix, routes)| {
            routes.chunk_by(|a, b| a.table == b.table).map(move |routes| {
                let gateways = match &routes[0].next_hop {
                    Some(NextHop::Object(id)) => self.resolved.get(id).map_or(&[][..], |it| it),
                    _ => routes[0].gateways(),
                };
                TableRoute { prefix, table: routes[0].table, gateways: Some(gateways) }
            })
        });
        table_overlaps::warning(own.chain(mirrored).collect())
    }

    fn edit(&mut self, prefix: IpNet, change: impl FnOnce(&mut Vec<KernelRoute>)) {
        let mut routes = self.routes.remove(&prefix).unwrap_or_default();
        let before = for_lanes(prefix, &routes);
        change(&mut routes);
        self.changes.extend(differences(before, for_lanes(prefix, &routes)));
        if !routes.is_empty() {
            self.routes.insert(prefix, routes);
        }
    }
}

fn in_force(routes: &[KernelRoute]) -> Option<&NextHop> {
    routes.first()?.next_hop.as_ref()
}

/// All that the lanes are told of the routes to one prefix.
fn for_lanes(prefix: IpNet, routes: &[KernelRoute]) -> [Change; 3] {
    let is_main = routes.first().is_some_and(|route| route.table == MAIN_TABLE);
    let standby = routes.iter().skip(1).filter_map(|route| route.next_hop.clone());
    [
        Change::Route(prefix, in_force(routes).filter(|_| is_main).cloned()),
        Change::OtherRoute(prefix, in_force(routes).filter(|_| !is_main).cloned()),
        Change::Standby(prefix, standby.filter(|it| !it.is_on_link()).collect()),
    ]
}

fn differences(old: [Change; 3], new: [Change; 3]) -> impl Iterator<Item = Change> {
    new.into_iter().zip(old).filter_map(|(new, old)| (new != old).then_some(new))
}

/// IPv6 joins the gateways of equal routes into one multipath route, and may add or remove any of
/// them alone. This finds the route that the gateways of `part` belong to.
fn sibling<'a>(
    prefix: IpNet,
    routes: &'a mut [KernelRoute],
    part: &KernelRoute,
) -> Option<&'a mut KernelRoute> {
    let joins = prefix.addr().is_ipv6() && !part.gateways().is_empty();
    routes.iter_mut().find(|it| joins && it.rank() == part.rank() && !it.gateways().is_empty())
}
