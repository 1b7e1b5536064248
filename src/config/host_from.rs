//! `host-from`: a node takes the host part of its addresses from another interface, so that one
//! file serves every node.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;

use super::Config;

fn bits(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(v4) => v4.to_bits().into(),
        IpAddr::V6(v6) => v6.to_bits(),
    }
}

/// `network`, with as many of the last bits of `source` as its prefix leaves free.
fn with_host_part(network: IpNet, source: IpAddr) -> Result<IpNet, String> {
    let all = bits(network.addr()) | bits(source) & bits(network.hostmask());
    let address = match network {
        IpNet::V4(_) => {
            IpAddr::from(Ipv4Addr::from_bits(u32::try_from(all).expect("it is masked")))
        }
        IpNet::V6(_) => Ipv6Addr::from_bits(all).into(),
    };
    if address == network.addr() || address.is_ipv4() && address == network.broadcast() {
        return Err(format!(
            "{source} gives {address}, which is no host of {network}; use a shorter prefix"
        ));
    }
    Ok(IpNet::new_assert(address, network.prefix_len()))
}

impl Config {
    /// Completes the interface's addresses from `sources`, which are those of the interface that
    /// `host-from` names, the best first. Each takes one of its own family if there is any.
    ///
    /// A node keeps an address that it `has` as long as any source gives it.
    ///
    /// # Panics
    /// If there is no source.
    pub fn take_host_part(&mut self, sources: &[IpAddr], has: &[IpNet]) -> Result<(), String> {
        for network in &mut self.interface.addresses {
            let from = |source: &IpAddr| with_host_part(network.trunc(), *source);
            let same = sources.iter().find(|it| it.is_ipv4() == network.addr().is_ipv4());
            let kept = sources.iter().flat_map(from).find(|it| has.contains(it));
            *network = kept.map_or_else(|| from(same.unwrap_or(&sources[0])), Ok)?;
        }
        self.remove_own_entry();
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn complete(networks: &str, sources: &[&str]) -> Result<Config, String> {
        let text = format!(
            "[interface]\naddress = {networks}\nhost-from = 'ib0'\nkey-file = false\n\
             [peer.seven]\nendpoint = '192.0.2.7'\nallowed-ips = '198.51.100.7'"
        );
        let mut config = Config::parse(&text, "rct0").unwrap();
        config
            .take_host_part(&Vec::from_iter(sources.iter().map(|it| it.parse().unwrap())), &[])?;
        Ok(config)
    }

    #[test]
    fn each_network_takes_the_last_bits_of_its_own_family_or_else_of_the_other() {
        let both = "['198.51.100.0/24', '2001:db8::/64']";
        for (networks, sources, expected) in [
            (both, &["192.0.2.7", "2001:db8:f0::9"][..], "[198.51.100.7/24, 2001:db8::9/64]"),
            (both, &["192.0.2.7", "192.0.2.8"], "[198.51.100.7/24, 2001:db8::c000:207/64]"),
            (both, &["2001:db8:f0::109"], "[198.51.100.9/24, 2001:db8::109/64]"),
            ("'198.18.0.0/16'", &["192.0.2.0"], "[198.18.2.0/16]"),
        ] {
            let addresses = complete(networks, sources).unwrap().interface.addresses;
            assert_eq!(format!("{addresses:?}"), expected);
        }
    }

    #[test]
    fn a_host_part_of_all_zeros_or_all_ones_is_refused() {
        for source in ["192.0.2.128", "192.0.2.127"] {
            let error = complete("'198.51.100.0/25'", &[source]).unwrap_err();
            assert!(error.contains("no host of 198.51.100.0/25"), "{error}");
        }
    }

    #[test]
    fn the_own_entry_of_a_shared_peer_list_is_skipped() {
        let peers = |source| complete("'198.51.100.0/24'", &[source]).unwrap().peers.len();
        assert_eq!([peers("192.0.2.7"), peers("192.0.2.8")], [0, 1]);
    }
}
