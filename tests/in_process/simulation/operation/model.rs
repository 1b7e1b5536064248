//! Who has each address and prefix, derived from scratch from the configs and the peers' states.

use std::net::IpAddr;

use ipnet::IpNet;
use rctun::daemon::status::{Peer, PeerState, Status};
use rctun::link::timers::RESTART;

use super::{FLOATING, Operation, PREFIXES, SPREAD, index_of, peer_in};
use crate::support::cluster::SECOND;
use crate::support::host::{self, overlay, overlay6};

/// The answers that are right. There are several only when no candidate is present.
type Owners = Vec<Option<usize>>;

fn is_present(peer: &Peer) -> bool {
    !matches!(peer.state, PeerState::Down | PeerState::Unreachable | PeerState::Left)
}

impl Operation {
    fn lists(&self, index: usize, other: usize) -> bool {
        self.cluster.hosts[index].config.peers.iter().any(|it| it.name == host::name(other))
    }

    /// The hosts that may have `prefix` at host `index`, the lowest identity first.
    fn gateways(&self, index: usize, prefix: IpNet) -> Vec<usize> {
        let config = |host: usize| &self.cluster.hosts[host].config;
        if let Some(peer) = config(index).peers.iter().find(|it| it.allowed_ips.contains(&prefix)) {
            return vec![index_of(&peer.name)];
        }
        let advertises =
            |host| config(host).cluster.iter().any(|it| it.advertise.contains(&prefix));
        let accepts = config(index).cluster.iter().any(|it| it.accept.contains(&prefix));
        let members = self.others(index).filter(|&other| !self.lists(index, other));
        members.filter(|&other| accepts && !advertises(index) && advertises(other)).collect()
    }

    fn prefix_owners(&self, index: usize, status: &Status, prefix: IpNet) -> Owners {
        let gateways = self.gateways(index, prefix);
        let peers = Vec::from_iter(gateways.into_iter().filter_map(|it| peer_in(status, it)));
        if let Some(peer) = peers.iter().find(|it| is_present(it)) {
            return vec![Some(index_of(&peer.name))];
        }
        let may_lapse = peers.iter().all(|it| it.state == PeerState::Left);
        peers.iter().map(|it| Some(index_of(&it.name))).chain(may_lapse.then_some(None)).collect()
    }

    fn floating_owners(&self, status: &Status) -> Owners {
        let mut peers = self.holders.iter().filter_map(|&it| peer_in(status, it));
        if let Some(peer) = peers.clone().rfind(|it| is_present(it)) {
            return vec![Some(index_of(&peer.name))];
        }
        let awaited = peers.rfind(|it| it.state_seconds <= RESTART.as_secs_f64());
        vec![None, awaited.map(|it| index_of(&it.name))]
    }

    /// Compares one node's status with the model.
    fn compare(&self, index: usize) -> Result<(), String> {
        let status = self.cluster.status(index);
        let check = |what: IpNet, right: Owners| {
            let has = |it: &&Peer| {
                it.allowed_ips.contains(&what) || it.floating.iter().any(|&it| what == it.into())
            };
            let shown =
                Vec::from_iter(status.peers.iter().filter(has).map(|it| index_of(&it.name)));
            match shown.len() <= 1 && right.contains(&shown.first().copied()) {
                true => Ok(()),
                false => Err(format!("host {index} gives {what} to {shown:?}, not to {right:?}")),
            }
        };
        for other in self.others(index) {
            match peer_in(&status, other) {
                None if self.may_lack_news => continue,
                Some(peer) if peer.member != self.lists(index, other) => {}
                _ => return Err(format!("host {index} lacks host {other}, or mistakes its kind")),
            }
            check(overlay(other).into(), vec![Some(other)])?;
            check(overlay6(other).into(), vec![Some(other)])?;
        }
        if self.may_lack_news {
            return Ok(());
        }
        for prefix in PREFIXES {
            check(prefix, self.prefix_owners(index, &status, prefix))?;
        }
        check(FLOATING.into(), self.floating_owners(&status))
    }

    /// Checks the routes of every running node, once gossip has had time to spread the news.
    pub(super) fn expect_routes(&mut self) {
        let compare_all = |this: &Self| {
            this.hosts().filter(|&it| this.is_awake(it)).try_for_each(|it| this.compare(it))
        };
        if !self.run_until(2 * SECOND, |this| compare_all(this).is_ok()) {
            compare_all(self).unwrap();
        }
    }

    /// Checks where real packets go and whose are taken, in a cluster without faults.
    pub(super) fn expect_routes_of_packets(&mut self) {
        self.note("packets try the routes".into());
        // The status shows no gateway on standby, so news of one may still be on its way.
        self.wait(SPREAD);
        self.come_to_rest();
        self.expect_routes();
        for index in self.hosts() {
            for other in self.others(index) {
                let serial = self.offer(index, overlay(other));
                let has_arrived = self.run_until(SECOND, |this| this.has_arrived(serial, other));
                assert!(has_arrived, "packet {serial} was lost");
            }
        }
        if self.is_ethernet {
            return;
        }
        for index in self.hosts() {
            for prefix in PREFIXES {
                self.expect_route(index, prefix.addr(), &self.gateways(index, prefix));
            }
            let holder = Vec::from_iter(self.others(index).filter(|it| self.holders.contains(it)));
            self.expect_route(index, FLOATING, &holder);
            let [_, other] = self.two_hosts();
            if other != index {
                self.expect_route(index, overlay6(other), &[other]);
            }
        }
    }

    /// The first of `hosts` gets the packets for `address`, and all of them may send from it.
    fn expect_route(&mut self, index: usize, address: IpAddr, hosts: &[usize]) {
        let receivers = self.cluster.receivers(index, address);
        assert_eq!(receivers, hosts[..hosts.len().min(1)], "from host {index} to {address}");
        assert_eq!(self.cluster.senders(index, address), hosts, "from {address} to host {index}");
    }
}
