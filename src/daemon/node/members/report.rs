//! The cluster's part of the status.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::roll::name_of;
use super::{Members, Node};
use crate::cluster::{Conflict, Gossip, MAX_FLOATING, Member, Refusal};
use crate::daemon::status::{self, Status};

/// How long a node looks for the cluster before it warns.
const PATIENCE: Duration = Duration::from_secs(5);
/// The most members that get a warning each, for one kind of mistake.
const MOST_NAMED: usize = 8;

impl Members {
    pub(super) fn describe(&self, conflict: &Conflict) -> String {
        let own_run = self.membership.as_ref().map(|it| it.me().run);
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
        let membership = members.membership.as_ref();
        let counters = membership.map(|it| *it.counters()).unwrap_or_default();
        let alive = members.roll.known.values().filter(|it| it.is_alive).count() as u64;
        let seeds = members.other_seeds(&self.config, self.listeners.local());
        let is_searching = alive == 0 && (!seeds.is_empty() || members.seeds.has_unresolved());
        status.cluster = Some(status::Cluster {
            name: config.name.clone().unwrap_or_default(),
            endpoints: membership.map_or(Vec::new(), |it| it.me().endpoints.clone()),
            members: alive,
            searching: is_searching || membership.is_none(),
            tx_datagrams: counters.sent.datagrams,
            tx_bytes: counters.sent.bytes,
            rx_datagrams: counters.received.datagrams,
            rx_bytes: counters.received.bytes,
            unsent: counters.unsent,
            refused: Refusal::ALL.map(|it| (it.name().into(), counters.refused(it))).into(),
        });

        let warnings = &mut status.warnings;
        if membership.is_none() {
            let text =
                "this node cannot join until it listens on an address; see the other warnings";
            warnings.push(text.into());
        } else if is_searching && members.since.is_some_and(|since| now - since >= PATIENCE) {
            warnings.extend(members.seeds.errors());
            warnings.extend(seeds.first().map(|seed| {
                format!(
                    "no member answers at {seed}{}; start rctun there with the same key, and open \
                     that UDP port",
                    if seeds.len() > 1 { " or the rest of cluster.join" } else { "" }
                )
            }));
        }
        let conflicts = membership.into_iter().flat_map(Gossip::conflicts);
        warnings.extend(conflicts.take(MOST_NAMED).map(|it| members.describe(&it)));
        warnings.extend(members.refused.values().take(MOST_NAMED).cloned());
        if self.own_claims().claims.len() > MAX_FLOATING {
            warnings.push(format!(
                "gossip carries {MAX_FLOATING} floating addresses, so idle members cannot reach the \
                 others; advertise a prefix instead"
            ));
        }
        tell_names_apart(&mut status.peers);
    }
}

/// Host names need not be unique, but scripts and metrics go by a peer's name.
fn tell_names_apart(peers: &mut [status::Peer]) {
    let mut counts = HashMap::<_, usize>::new();
    peers.iter().for_each(|peer| *counts.entry(peer.name.clone()).or_default() += 1);
    for peer in peers.iter_mut().filter(|peer| peer.member && counts[&peer.name] > 1) {
        peer.name = format!("{}@{}", peer.name, peer.allowed_ips[0].addr());
    }
    peers.sort_by(|a, b| a.name.cmp(&b.name));
}
