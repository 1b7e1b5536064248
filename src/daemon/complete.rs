//! Filling in what a config leaves to the host: the host part of its addresses, and its name.

use std::thread;
use std::time::{Duration, Instant};

use ipnet::IpNet;

use crate::cluster::MAX_NAME;
use crate::config::{Config, Interface};
use crate::host::{HostAddress, host_addresses};

/// How long a start waits for the interface of `host-from`. It is less than systemd allows a start.
const ADDRESS_WAIT: Duration = Duration::from_secs(60);
const ADDRESS_POLL: Duration = Duration::from_millis(200);

#[derive(Debug, thiserror::Error)]
pub enum Incomplete {
    #[error("interface.host-from: {0} has no address; bring it up with one, or name another")]
    NoAddress(String),
    #[error("interface.host-from: {0}")]
    NoHost(String),
    #[error("cannot list the host's addresses: {0}")]
    System(#[from] std::io::Error),
}

/// `running` are the node's addresses so far, if it runs.
pub fn complete(config: &mut Config, running: &[IpNet]) -> Result<(), Incomplete> {
    if config.interface.host_from.is_some() {
        take_host_part(config, &host_addresses()?, running)?;
    }
    if let Some(cluster) = &mut config.cluster {
        cluster.name.get_or_insert_with(host_name);
    }
    Ok(())
}

/// Gives a config with `host-from` its addresses. `all` are the host's, which include those of an
/// interface that an earlier daemon has kept.
pub fn take_host_part(
    config: &mut Config,
    all: &[HostAddress],
    running: &[IpNet],
) -> Result<(), Incomplete> {
    let Interface { name, host_from: Some(from), addresses, .. } = &config.interface else {
        return Ok(());
    };
    let kept = all.iter().filter(|it| it.interface == *name && it.is_lasting).map(|it| it.net);
    let has = Vec::from_iter(kept.chain(running.iter().copied()));
    let usable =
        all.iter().filter(|it| it.interface == *from && it.is_usable && !it.is_link_local());
    let mut sources = Vec::from_iter(usable);
    if sources.is_empty() {
        return Err(Incomplete::NoAddress(from.clone()));
    }
    sources.sort_by_key(|it| it.rank(&[]));
    let mut ips = Vec::from_iter(sources.iter().map(|it| it.ip()));
    // The host's own address may be away for a moment, and a service address must not take its place.
    for own in running.iter().filter(|own| addresses.iter().any(|it| it.trunc() == own.trunc())) {
        let mut same = sources.iter().filter(|it| it.ip().is_ipv4() == own.addr().is_ipv4());
        if same.next().is_some_and(|best| !best.is_lasting) {
            ips.push(own.addr());
        }
    }
    config.take_host_part(&ips, &has).map_err(Incomplete::NoHost)
}

/// At boot the address may come after the daemon.
pub(super) fn complete_at_start(config: &mut Config) -> Result<(), Incomplete> {
    let deadline = Instant::now() + ADDRESS_WAIT;
    let mut has_logged = false;
    loop {
        match complete(config, &[]) {
            Err(Incomplete::NoAddress(name)) if Instant::now() < deadline => {
                if !std::mem::replace(&mut has_logged, true) {
                    log::info!("waiting for {name} to have an address");
                }
                thread::sleep(ADDRESS_POLL);
            }
            outcome => return outcome,
        }
    }
}

fn host_name() -> String {
    let name = nix::unistd::gethostname().unwrap_or_default();
    let mut name = name.to_string_lossy().replace(char::is_control, "");
    name.truncate(name.floor_char_boundary(MAX_NAME));
    name
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The node's number, given eth0's addresses, of which a star marks those that come and go.
    fn number(eth0: &str, running: &str) -> String {
        let text = "[interface]\naddress = '198.51.100.0/24'\nhost-from = 'eth0'\nkey-file = false";
        let mut config = Config::parse(text, "rct0").unwrap();
        let all = Vec::from_iter(eth0.split(' ').map(|net| HostAddress {
            is_lasting: !net.ends_with('*'),
            ..HostAddress::new(net.trim_end_matches('*').parse().unwrap(), "eth0", 2)
        }));
        take_host_part(&mut config, &all, running.parse().ok().as_slice()).unwrap();
        config.interface.identity().to_string()
    }

    #[test]
    fn a_node_keeps_its_number_unless_its_lasting_address_changes() {
        for (eth0, running, expected) in [
            ("192.0.2.100/32* 192.0.2.2/24", "", "198.51.100.2"),
            ("192.0.2.100/32*", "", "198.51.100.100"),
            ("192.0.2.100/32*", "198.51.100.2/24", "198.51.100.2"),
            ("192.0.2.100/24 192.0.2.2/24*", "198.51.100.2/24", "198.51.100.2"),
            ("192.0.2.100/32* 192.0.2.3/24", "198.51.100.2/24", "198.51.100.3"),
        ] {
            assert_eq!(number(eth0, running), expected, "{eth0} after {running}");
        }
    }
}
