//! Reloading the config: all of it, or nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use super::socket::Response;
use super::{Daemon, complete, forbid_core_files, reconcile};
use crate::config::{Cluster, Config, IPV6_MIN_MTU, Loaded, Snapshot, Tuning};
use crate::host::systemd;

/// Gives `new` the running values of the settings that are fixed at the start, and names those
/// that differed.
fn keep_fixed_settings(running: &Config, new: &mut Config) -> Vec<String> {
    let mut differing = Vec::new();
    macro_rules! keep {
        ($table:ident: $($field:ident),*) => {$(
            if new.$table.$field != running.$table.$field {
                new.$table.$field = running.$table.$field.clone();
                differing.push(concat!(stringify!($table), ".", stringify!($field)).replace('_', "-"));
            }
        )*};
    }
    macro_rules! keep_tuning {
        ($($field:ident),*) => {
            // A field that is not listed fails to compile.
            let Tuning { $($field: _),* } = running.tuning;
            keep!(tuning: $($field),*);
        };
    }
    keep!(interface: name, netns);
    keep_tuning!(
        lanes,
        cpus,
        offload,
        packing,
        busy_poll,
        bulk,
        window,
        send_buffers,
        receive_buffers,
        fragment_size,
        scatter_entries,
        tos,
        ack_timeout,
        keepalive,
        stall_timeout,
        dead_timeout
    );
    differing
}

/// The tables that differ between two configurations. The name of a member stands alone, since it
/// may follow the host's.
fn changed_tables(old: &Config, new: &Config) -> Vec<String> {
    let [old_cluster, new_cluster] = [old, new].map(|it| it.cluster.clone());
    let [old_name, new_name] =
        [&old_cluster, &new_cluster].map(|it| it.as_ref().map(|it| it.name.clone()));
    let unnamed = |cluster: Option<Cluster>| cluster.map(|it| Cluster { name: None, ..it });
    let mut changed = Vec::new();
    if old.interface != new.interface {
        changed.push("[interface]".into());
    }
    if unnamed(old_cluster) != unnamed(new_cluster) {
        changed.push("[cluster]".into());
    }
    if old_name.zip(new_name).is_some_and(|(old, new)| old != new) {
        changed.push("this node's name".into());
    }
    let [old, new] =
        [old, new].map(|it| BTreeMap::from_iter(it.peers.iter().map(|peer| (&peer.name, peer))));
    let names = BTreeSet::from_iter(old.keys().chain(new.keys()));
    let peers = names.into_iter().filter(|&name| old.get(name) != new.get(name));
    changed.extend(peers.map(|name| format!("[peer.{name}]")));
    changed
}

impl Daemon {
    /// `sent` is the files as a client read them. Without, the daemon reads them.
    pub(super) fn reload(&mut self, sent: Option<Snapshot>, now: Instant) -> Response {
        systemd::reloading();
        let outcome = self.try_reload(sent, now);
        systemd::ready();
        match outcome {
            Ok(changed) => {
                let needs_restart = self.needs_restart.clone();
                let outcome = if changed.is_empty() { ", and nothing has changed" } else { "" };
                log::info!("reloaded the configuration{outcome}");
                if !needs_restart.is_empty() {
                    log::warn!("a restart is needed to change {}", needs_restart.join(", "));
                }
                Response::Reloaded { changed: Some(changed), needs_restart }
            }
            Err(error) => {
                log::error!("reload failed, and changed nothing: {error}");
                Response::Failed { error }
            }
        }
    }

    /// Returns what has changed.
    fn try_reload(&mut self, sent: Option<Snapshot>, now: Instant) -> Result<Vec<String>, String> {
        let (source, Loaded { mut config, keys }) =
            self.source.reload(sent).map_err(|error| error.to_string())?;
        forbid_core_files(&keys);
        let running = &self.node.config().interface;
        let has_same_source = running.host_from == config.interface.host_from;
        let addresses = if has_same_source { &running.addresses[..] } else { &[] };
        complete(&mut config, addresses).map_err(|error| error.to_string())?;
        if config.interface.mode != self.node.config().interface.mode {
            return Err("interface.mode cannot change on a reload; restart the daemon".into());
        }
        if config.interface.bridge.is_some() {
            // The running MTU holds while the bridge is missing.
            config.interface.mtu = self.node.config().interface.mtu;
        }
        config.interface.mtu = reconcile::mtu(&self.interface, &config);
        let needs_restart = keep_fixed_settings(self.node.config(), &mut config);
        // The kernel's part is the only one that can fail, so it goes first.
        let mut desired = self.desired(&config);
        // A higher MTU waits until the old connections are gone. They would refuse larger packets,
        // and the kernel would remember that for ten minutes.
        // A bridge would take the lower one from its new port.
        if desired.bridge.is_none() {
            desired.mtu = desired.mtu.min(self.node.config().interface.mtu.max(IPV6_MIN_MTU));
        }
        if let Err(error) = self.interface.apply_keeping_routes(&desired) {
            self.repair();
            return Err(error.to_string());
        }
        self.source = source;
        self.needs_restart = needs_restart;
        let mut changed = Vec::from_iter((keys != self.node.keys()).then(|| "the keys".into()));
        changed.extend(changed_tables(self.node.config(), &config));
        self.node.reconfigure(config, keys, now);
        self.repair();
        self.follow_config();
        self.follow_underlay(now);
        Ok(changed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::{BusyPoll, Interface};

    #[test]
    fn fixed_settings_are_named_and_kept_while_the_rest_changes() {
        let interface = Interface::new("rct0".into(), vec!["198.51.100.1/24".parse().unwrap()]);
        let running =
            Config { interface, peers: Vec::new(), cluster: None, tuning: Tuning::default() };
        let mut new = running.clone();
        (new.interface.mtu, new.tuning.busy_poll) = (9000, BusyPoll::Never);
        new.interface.netns = Some("/run/netns/blue".into());
        assert_eq!(
            keep_fixed_settings(&running, &mut new),
            ["interface.netns", "tuning.busy-poll"]
        );
        assert_eq!(
            (new.interface.mtu, new.interface.netns, new.tuning),
            (9000, None, running.tuning)
        );
    }
}
