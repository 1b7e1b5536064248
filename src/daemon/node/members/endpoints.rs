//! Which underlay addresses a member gives out, and which of another member's it calls.
//!
//! A host has addresses that mean nothing to others, such as those of a container bridge. `listen`
//! settles the matter. Without it, both sides keep to the networks that they evidently share.

use std::collections::HashSet;
use std::net::IpAddr;

use crate::cluster::MAX_ENDPOINTS;
use crate::config::Config;
use crate::host::HostAddress;

/// The addresses that this node listens on.
pub(super) struct Listening {
    /// Through rdma_cm, so each is that of an RDMA port.
    pub rdma: Vec<IpAddr>,
    pub tcp: Vec<IpAddr>,
}

/// The addresses to give out, best first. `local` are the host's.
pub(super) fn own(
    config: &Config,
    listening: &Listening,
    local: &[HostAddress],
    seeds: &[IpAddr],
) -> Vec<IpAddr> {
    let interface = &config.interface;
    let is_by_rdma_cm =
        !interface.setup.has_tcp_endpoints(interface.transport) && !listening.rdma.is_empty();
    let open = if is_by_rdma_cm { &listening.rdma } else { &listening.tcp };
    let mut all =
        Vec::from_iter(local.iter().filter(|it| open.contains(&it.ip()) && !it.is_link_local()));
    let has_seed = |own: &HostAddress| seeds.iter().any(|seed| own.net.contains(seed));
    let is_named = |own: &HostAddress| interface.host_from.as_ref() == Some(&own.interface);
    let links_of = |test: &dyn Fn(&HostAddress) -> bool| {
        HashSet::<u32>::from_iter(local.iter().filter(|it| test(it)).map(|it| it.index))
    };
    let on_cluster_network = links_of(&|it| has_seed(it) || is_named(it));
    let toward_cluster = links_of(&|it| it.leads_to_seed || on_cluster_network.contains(&it.index));
    let is_on_cluster_network = |own: &HostAddress| on_cluster_network.contains(&own.index);
    let is_toward_cluster = |own: &HostAddress| toward_cluster.contains(&own.index);
    if interface.listen.is_empty() {
        let lasting = Vec::from_iter(all.iter().copied().filter(|it| it.is_lasting));
        let is_served_by = |own: &HostAddress, other: &HostAddress| match own.leads_to_seed {
            _ if own.ip().is_ipv4() != other.ip().is_ipv4() => false,
            // Across a router, the kernel's choice may be the only address with a way back.
            true => has_seed(other),
            false => own.index == other.index || is_toward_cluster(other),
        };
        all.retain(|own| own.is_lasting || !lasting.iter().any(|it| is_served_by(own, it)));
        if !is_by_rdma_cm && lasting.iter().any(|it| is_on_cluster_network(it)) {
            all.retain(|own| is_on_cluster_network(own));
        }
    }
    // Nodes pair their rails by their places in this list, which no similarity may change.
    let has_family = |own: &HostAddress| seeds.iter().any(|it| it.is_ipv4() == own.ip().is_ipv4());
    all.sort_by_key(|own| {
        (!is_toward_cluster(own), !has_family(own), own.rank(&[]), !own.leads_to_seed)
    });
    all.into_iter().map(HostAddress::ip).take(MAX_ENDPOINTS).collect()
}

/// Where a member is called.
#[derive(Debug, PartialEq)]
pub(super) struct Theirs {
    /// One address for each path. They are of one family, since a wire with both is still one path.
    pub paths: Vec<IpAddr>,
    /// If there is one path: the member's other addresses, to try in turn when that fails.
    pub spares: Vec<IpAddr>,
}

/// Chooses among a member's `endpoints`.
pub(super) fn theirs(config: &Config, endpoints: &[IpAddr], local: &[HostAddress]) -> Theirs {
    let is_in_tunnel = |ip: &IpAddr| {
        config.interface.netns.is_none()
            && config.interface.addresses.iter().any(|it| it.contains(ip))
    };
    let has_family = |ip: &IpAddr| {
        local.iter().any(|own| own.ip().is_ipv4() == ip.is_ipv4() && !own.is_link_local())
    };
    let is_own = |ip: &IpAddr| local.iter().any(|own| own.ip() == *ip);
    let is_on_link = |ip: &IpAddr| local.iter().any(|own| own.net.contains(ip));
    let prefer = |all: &mut Vec<IpAddr>, is_better: &dyn Fn(&IpAddr) -> bool| {
        if all.iter().any(is_better) {
            all.retain(is_better);
        }
    };

    let mut spares = Vec::from_iter(endpoints.iter().copied().filter(|it| !is_in_tunnel(it)));
    // If all are our own, it is a second daemon on this host.
    prefer(&mut spares, &|ip| !is_own(ip));
    prefer(&mut spares, &has_family);
    let mut paths = spares.clone();
    if config.interface.listen.is_empty() {
        prefer(&mut paths, &is_on_link);
        if !paths.iter().any(is_on_link) {
            paths.truncate(1);
        }
    }
    let is_ipv4 = paths.first().is_some_and(IpAddr::is_ipv4);
    paths.retain(|ip| ip.is_ipv4() == is_ipv4);
    spares.retain(|ip| matches!(paths[..], [only] if only != *ip));
    Theirs { paths, spares }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ips(text: &str) -> Vec<IpAddr> {
        text.split_whitespace().map(|it| it.parse().unwrap()).collect()
    }

    /// A container bridge, and two ports of which the first has both families.
    fn local() -> Vec<HostAddress> {
        let all = [
            (1, "198.18.0.1/24"),
            (2, "192.0.2.1/24"),
            (3, "203.0.113.1/25"),
            (2, "2001:db8:f0::1/64"),
        ];
        let address = |(index, net): (u32, &str)| {
            HostAddress::new(net.parse().unwrap(), &format!("eth{index}"), index)
        };
        all.map(address).into()
    }

    fn config(more: &str) -> Config {
        let text = format!("[interface]\naddress = '198.51.100.0/24'\nkey-file = 'k'\n{more}");
        Config::parse(&text, "rct0").unwrap()
    }

    #[test]
    fn a_node_gives_out_its_rdma_ports_or_else_the_interface_toward_the_cluster() {
        let tcp = Vec::from_iter(local().iter().map(|it| it.net.addr()));
        let listening = Listening { rdma: ips("192.0.2.1 203.0.113.1"), tcp };
        for (settings, seeds, expected) in [
            ("", "203.0.113.9", "203.0.113.1 192.0.2.1"),
            ("transport = 'tcp'", "192.0.2.9", "192.0.2.1 2001:db8:f0::1"),
            ("setup = 'tcp'", "2001:db8:f0::9", "2001:db8:f0::1 192.0.2.1"),
            ("transport = 'tcp'\nhost-from = 'eth3'", "", "203.0.113.1"),
            ("transport = 'tcp'", "", "198.18.0.1 192.0.2.1 203.0.113.1 2001:db8:f0::1"),
        ] {
            assert_eq!(own(&config(settings), &listening, &local(), &ips(seeds)), ips(expected));
        }
    }

    #[test]
    fn a_member_is_called_on_the_networks_that_it_shares_with_this_node() {
        for (settings, given, expected) in [
            (
                "",
                "198.18.0.1 198.19.0.1 192.0.2.2 2001:db8:f0::2 203.0.113.2",
                "192.0.2.2 203.0.113.2",
            ),
            ("", "198.51.100.2 198.19.0.1 198.19.1.1", "198.19.0.1 | 198.19.1.1"),
            ("", "198.19.0.1 198.18.0.2", "198.18.0.2 | 198.19.0.1"),
            ("listen = '192.0.2.1'", "198.19.0.1 198.19.1.1", "198.19.0.1 198.19.1.1"),
            ("", "192.0.2.1", "192.0.2.1"),
            ("", "198.51.100.2", ""),
        ] {
            let Theirs { paths, spares } = theirs(&config(settings), &ips(given), &local());
            let (expected, others) = expected.split_once('|').unwrap_or((expected, ""));
            assert_eq!((paths, spares), (ips(expected), ips(others)), "{given}");
        }
    }

    #[test]
    fn an_address_that_comes_and_goes_is_given_out_only_if_no_lasting_one_serves() {
        let passing = |net: &str, index| HostAddress {
            is_lasting: false,
            ..HostAddress::new(net.parse().unwrap(), "other", index)
        };
        let mut local =
            [vec![passing("198.19.0.1/32", 9), passing("192.0.2.100/32", 2)], local()].concat();
        local.truncate(4);
        let tcp = Vec::from_iter(local.iter().map(HostAddress::ip));
        let listening = Listening { rdma: Vec::new(), tcp };
        for (source, expected) in [
            ("192.0.2.1", "192.0.2.1 198.18.0.1"),
            ("192.0.2.100", "192.0.2.1 192.0.2.100 198.18.0.1"),
            ("198.19.0.1", "198.19.0.1 198.18.0.1 192.0.2.1"),
            ("", "198.18.0.1 192.0.2.1 198.19.0.1"),
        ] {
            local.iter_mut().for_each(|it| it.leads_to_seed = ips(source) == [it.ip()]);
            let given = own(&config("transport = 'tcp'"), &listening, &local, &ips("203.0.113.9"));
            assert_eq!(given, ips(expected), "{source}");
        }
    }
}
