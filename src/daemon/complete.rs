//! Filling in what a config leaves to the host: the host part of its addresses, and its name.

use std::thread;
use std::time::{Duration, Instant};

use crate::cluster::MAX_NAME;
use crate::config::Config;
use crate::host::host_addresses;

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

pub fn complete(config: &mut Config) -> Result<(), Incomplete> {
    if let Some(name) = config.interface.host_from.clone() {
        let all = host_addresses()?.into_iter();
        let usable = all.filter(|it| it.interface == name && !it.is_link_local());
        let sources = Vec::from_iter(usable.map(|it| it.net.addr()));
        if sources.is_empty() {
            return Err(Incomplete::NoAddress(name));
        }
        config.take_host_part(&sources).map_err(Incomplete::NoHost)?;
    }
    if let Some(cluster) = &mut config.cluster {
        cluster.name.get_or_insert_with(host_name);
    }
    Ok(())
}

/// At boot the address may come after the daemon.
pub(super) fn complete_at_start(config: &mut Config) -> Result<(), Incomplete> {
    let deadline = Instant::now() + ADDRESS_WAIT;
    let mut has_logged = false;
    loop {
        match complete(config) {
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
