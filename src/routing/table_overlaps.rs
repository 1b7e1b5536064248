//! Finding the prefixes that two routing tables send different ways. A packet from the TUN does not
//! show which table routed it, so the lanes can follow only one.

use ipnet::IpNet;

use super::{Gateway, MAIN_TABLE};

/// A table's best route to a prefix.
pub(super) struct TableRoute<'a> {
    pub prefix: IpNet,
    pub table: u32,
    /// Empty for a route without a gateway, and `None` for one that rctun made.
    pub gateways: Option<&'a [Gateway]>,
}

impl TableRoute<'_> {
    fn agrees_with(&self, other: &Self) -> bool {
        self.gateways.unwrap_or_default() == other.gateways.unwrap_or_default()
    }

    /// Such as that of the interface's subnet. Its packets go to their destination itself, and no
    /// wider route is meant to take them.
    fn is_connected(&self) -> bool {
        self.table == MAIN_TABLE && self.gateways == Some(&[])
    }
}

pub(super) fn warning(mut routes: Vec<TableRoute>) -> Option<String> {
    // Each prefix then follows those that contain it.
    routes.sort_by_key(|route| (route.prefix, route.table != MAIN_TABLE, route.table));
    let (mut covering, mut disputes) = (Vec::<&TableRoute>::new(), Vec::new());
    for same in routes.chunk_by(|a, b| a.prefix == b.prefix) {
        covering.retain(|it| it.prefix.contains(&same[0].prefix));
        covering.extend(same);
        let is_longest = |route: &&&TableRoute| {
            let longest = covering.iter().rfind(|it| it.table == route.table);
            longest.is_some_and(|it| std::ptr::eq(*it, **route))
        };
        let mut others = covering.iter().filter(is_longest);
        let own = same.iter().rfind(|it| it.table == same[0].table).expect("it is not empty");
        let counts = |other: &TableRoute| other.prefix == own.prefix || !own.is_connected();
        let other = others.find(|it| counts(it) && !it.agrees_with(own));
        disputes.extend(other.map(|other| (own.prefix, [own.table, other.table])));
        if disputes.len() > 1 {
            break;
        }
    }
    let &(prefix, mut tables) = disputes.first()?;
    tables.sort_by_key(|&table| (table != MAIN_TABLE, table));
    let [one, other] =
        tables.map(|it| if it == MAIN_TABLE { "main".into() } else { it.to_string() });
    let more = if disputes.len() > 1 { " and other prefixes" } else { "" };
    Some(format!(
        "tables {one} and {other} have different next hops for {prefix}{more}, and rctun follows only \
         one, as a packet does not show which table routed it; make the routes agree, or use Ethernet mode"
    ))
}
