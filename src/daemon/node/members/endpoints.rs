//! Which underlay addresses a member gives out, and which of another member's it calls.
//!
//! A host has addresses that mean nothing to others, such as those of a container bridge. `listen`
//! settles the matter. Without it, both sides keep to the networks that they evidently share.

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
    let mut all = Vec::from_iter(
        local.iter().filter(|it| open.contains(&it.net.addr()) && !it.is_link_local()),
    );
    let is_toward_cluster = |own: &&HostAddress| {
        let mut same_interface = local.iter().filter(|it| it.index == own.index);
        same_interface.any(|it| seeds.iter().any(|seed| it.net.contains(seed)))
            || interface.host_from.as_ref() == Some(&own.interface)
    };
    if interface.listen.is_empty() && !is_by_rdma_cm && all.iter().any(is_toward_cluster) {
        all.retain(is_toward_cluster);
    }
    let has_family =
        |own: &HostAddress| seeds.iter().any(|it| it.is_ipv4() == own.net.addr().is_ipv4());
    all.sort_by_key(|own| (!is_toward_cluster(own), !has_family(own)));
    all.into_iter().map(|own| own.net.addr()).take(MAX_ENDPOINTS).collect()
}

/// Those of a member's `endpoints` to call. They are of one family, since a wire with both is
/// still one path.
pub(super) fn theirs(config: &Config, endpoints: &[IpAddr], local: &[HostAddress]) -> Vec<IpAddr> {
    let is_in_tunnel = |ip: &IpAddr| {
        config.interface.netns.is_none()
            && config.interface.addresses.iter().any(|it| it.contains(ip))
    };
    let has_family = |ip: &IpAddr| {
        local.iter().any(|own| own.net.addr().is_ipv4() == ip.is_ipv4() && !own.is_link_local())
    };
    let is_own = |ip: &IpAddr| local.iter().any(|own| own.net.addr() == *ip);
    let is_on_link = |ip: &IpAddr| local.iter().any(|own| own.net.contains(ip));

    let mut all = Vec::from_iter(endpoints.iter().copied().filter(|it| !is_in_tunnel(it)));
    let mut prefer = |is_better: &dyn Fn(&IpAddr) -> bool| {
        if all.iter().any(is_better) {
            all.retain(is_better);
        }
    };
    // If all are our own, it is a second daemon on this host.
    prefer(&|ip| !is_own(ip));
    prefer(&has_family);
    if config.interface.listen.is_empty() {
        prefer(&is_on_link);
        if !all.iter().any(is_on_link) {
            all.truncate(1);
        }
    }
    let is_ipv4 = all.first().is_some_and(IpAddr::is_ipv4);
    all.retain(|ip| ip.is_ipv4() == is_ipv4);
    all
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
        let address = |(index, net): (u32, &str)| HostAddress {
            net: net.parse().unwrap(),
            interface: format!("eth{index}"),
            index,
            has_carrier: true,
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
            ("", "198.51.100.2 198.19.0.1 198.19.1.1", "198.19.0.1"),
            ("listen = '192.0.2.1'", "198.19.0.1 198.19.1.1", "198.19.0.1 198.19.1.1"),
            ("", "192.0.2.1", "192.0.2.1"),
            ("", "198.51.100.2", ""),
        ] {
            assert_eq!(theirs(&config(settings), &ips(given), &local()), ips(expected), "{given}");
        }
    }
}
