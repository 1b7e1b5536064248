//! The cluster's part of the status.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::Members;
use super::admission::name_of;
use crate::cluster::{Conflict, Gossip, MAX_ENDPOINTS, Member, Presence, Refusal};
use crate::daemon::node::Node;
use crate::daemon::node::log::MAX_NAMED;
use crate::daemon::status::{self, SEARCH_PATIENCE, Status};

impl Members {
    pub(super) fn describe(&self, conflict: &Conflict) -> String {
        let own_run = self.gossip.as_ref().map(|it| it.me().run);
        let [first, second] = [&conflict.first, &conflict.second].map(|member: &Member| {
            match own_run == Some(member.run) {
                true => "this node".to_owned(),
                false => format!("member {} at {}", name_of(member), member.endpoints[0]),
            }
        });
        format!(
            "{first} and {second} both have the address {}, and {first} had it first and keeps it; \
             give {second} another",
            conflict.address
        )
    }
}

impl Node {
    pub(in crate::daemon::node) fn report_cluster(&self, status: &mut Status, now: Instant) {
        let Some(config) = &self.config.cluster else { return };
        let members = &self.members;
        let gossip = members.gossip.as_ref();
        let counters = gossip.map(|it| *it.counters()).unwrap_or_default();
        let known = members.identities().into_iter().filter_map(|it| members.member(it));
        let alive = known.filter(|(_, presence)| *presence == Presence::Live).count() as u64;
        let (own, seeds): (Vec<_>, Vec<_>) =
            self.seeds().into_iter().partition(|&it| self.is_own(it));
        let names = Self::seed_names(&self.config).map(|name| (name, self.names.get(name)));
        let names = Vec::from_iter(names);
        let has_unresolved =
            names.iter().any(|(_, it)| it.is_none_or(|it| it.addresses.is_empty()));
        let is_searching = alive == 0 && (!seeds.is_empty() || has_unresolved);
        let wrong_keys = Vec::from_iter(gossip.into_iter().flat_map(|it| it.wrong_keys(now)));
        let sender =
            |&(from, age): &(_, Duration)| status::Sender { from, age_seconds: age.as_secs_f64() };
        status.cluster = Some(status::Cluster {
            name: config.name.clone().unwrap_or_default(),
            endpoints: gossip.map_or(Vec::new(), |it| it.me().endpoints.clone()),
            members: alive,
            refused_members: members.refused.len() as u64,
            searching: is_searching || gossip.is_none(),
            never_connected: !self.connector.has_connected,
            tx_datagrams: counters.sent.datagrams,
            tx_bytes: counters.sent.bytes,
            rx_datagrams: counters.received.datagrams,
            rx_bytes: counters.received.bytes,
            unsent: counters.unsent,
            refused: Refusal::ALL.map(|it| (it.name().into(), counters.refused(it))).into(),
            wrong_keys: wrong_keys.iter().map(sender).collect(),
        });

        let warnings = &mut status.warnings;
        for (from, _) in &wrong_keys {
            let from = from.ip();
            let peer = self.peers.all().find(|peer| peer.link.endpoint_of(from).is_some());
            let who = peer.map_or("the node", |peer| &peer.entry.name);
            let fix = match is_searching {
                true => "copy the cluster's key file to this node, and run `rctun reload`",
                false => {
                    "if it belongs in this cluster, copy the key file to it, and run `rctun \
                     reload` there"
                }
            };
            warnings.push(format!("{who} at {from} has another key; {fix}"));
        }
        let has_waited = members.joining_since.is_some_and(|since| now - since >= SEARCH_PATIENCE);
        let lacks_seed = own.is_empty() && !gossip.is_some_and(Gossip::has_live_seed);
        if gossip.is_none() {
            let text =
                "this node cannot join until it listens on an address; see the other warnings";
            warnings.push(text.into());
        } else if has_waited && (is_searching || lacks_seed) {
            warnings.extend(names.iter().filter_map(|(name, it)| {
                Some(format!(
                    "cannot resolve {name} of cluster.join: {}",
                    it.as_ref()?.error.as_ref()?
                ))
            }));
            let rest = if seeds.len() > 1 { " or the rest of cluster.join" } else { "" };
            let fix = match is_searching {
                true => {
                    "; check that rctun runs there with the same key, and that this UDP port is open"
                }
                false => {
                    ", so a new node would not find the cluster; name a live member in cluster.join"
                }
            };
            let silent = seeds.iter().find(|&seed| wrong_keys.iter().all(|(from, _)| from != seed));
            warnings.extend(silent.map(|seed| format!("no member answers at {seed}{rest}{fix}")));
        }
        if let Some(surplus) =
            self.config.interface.listen.get(MAX_ENDPOINTS..).filter(|it| !it.is_empty())
        {
            warnings.push(format!(
                "a member gives out at most {MAX_ENDPOINTS} addresses, and interface.listen has {} \
                 more; remove those that members need not connect to",
                surplus.len()
            ));
        }
        let conflicts = gossip.into_iter().flat_map(Gossip::conflicts);
        warnings.extend(conflicts.take(MAX_NAMED).map(|it| members.describe(&it)));
        warnings.extend(members.refused.values().take(MAX_NAMED).cloned());
        tell_names_apart(&mut status.peers);
    }
}

/// Host names need not be unique, but scripts and metrics go by a peer's name.
fn tell_names_apart(peers: &mut [status::Peer]) {
    let mut counts = HashMap::<_, usize>::new();
    for peer in peers.iter() {
        *counts.entry(peer.name.clone()).or_default() += 1;
    }
    for peer in peers.iter_mut().filter(|peer| peer.member && counts[&peer.name] > 1) {
        peer.name = format!("{}@{}", peer.name, peer.allowed_ips[0].addr());
    }
    peers.sort_by(|a, b| a.name.cmp(&b.name));
}
