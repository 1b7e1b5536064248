//! Telling one interface's routes from those of administrators and of other daemons.
//!
//! Besides the routes into it, an interface has two kinds that outlast the device:
//!
//! - A *pin* keeps an endpoint out of the tunnel. It leads where the endpoint would go without the
//!   tunnel's routes.
//! - A *guard* is an `unreachable` route beside one into the tunnel. It takes that route's packets
//!   whenever the route is missing, so that they do not leave unencrypted by another.
//!
//! A metric derived from the interface's name marks each kind, so a later process finds them again.
//! A pin that has to win over a host route needs the lowest metric, and has that number as a tag.

use ipnet::IpNet;

use super::netlink::PROTOCOL;
use super::routes::{MIN_TAG, NextHop, Route};

const FIRST_PIN_METRIC: u32 = MIN_TAG;
/// The highest metrics, so that any other route to the same prefix wins. FRR reads the top byte as
/// the administrative distance, where 255 loses to every protocol too.
const FIRST_GUARD_METRIC: u32 = 255 << 24;

#[derive(Clone, Copy, Debug)]
pub(super) struct Owner {
    /// The interface's index.
    pub index: u32,
    /// 24 bits of a hash of its name.
    tag: u32,
}

impl Owner {
    pub fn new(name: &str, index: u32) -> Self {
        let [a, b, c, ..] = *blake3::hash(name.as_bytes()).as_bytes();
        Self { index, tag: u32::from_le_bytes([a, b, c, 0]) }
    }

    pub fn pin(self, table: u32, prefix: IpNet, next_hop: Option<NextHop>) -> Route {
        Route::new(table, prefix, FIRST_PIN_METRIC + self.tag, next_hop)
    }

    /// A pin that goes ahead of another route to the same `prefix`.
    pub fn overriding_pin(self, table: u32, prefix: IpNet, next_hop: Option<NextHop>) -> Route {
        let lowest = prefix.addr().is_ipv6().into();
        Route {
            tag: Some(FIRST_PIN_METRIC + self.tag),
            ..Route::new(table, prefix, lowest, next_hop)
        }
    }

    pub fn guard(self, table: u32, prefix: IpNet) -> Route {
        let metric = FIRST_GUARD_METRIC + self.tag;
        Route { is_unreachable: true, ..Route::new(table, prefix, metric, None) }
    }

    pub fn owns(self, route: &Route) -> bool {
        self.owns_pin(route)
            || self.owns_guard(route)
            || route.protocol == PROTOCOL && route.leads_to(self.index)
    }

    pub fn owns_pin(self, route: &Route) -> bool {
        route.protocol == PROTOCOL
            && route.tag.unwrap_or(route.metric) == FIRST_PIN_METRIC + self.tag
    }

    pub fn owns_guard(self, route: &Route) -> bool {
        route.protocol == PROTOCOL && route.metric == FIRST_GUARD_METRIC + self.tag
    }
}

/// Whether `route` is a pin or a guard of any interface.
pub(super) fn is_pin_or_guard(route: &Route) -> bool {
    route.protocol == PROTOCOL && route.tag.unwrap_or(route.metric) >= FIRST_PIN_METRIC
}
