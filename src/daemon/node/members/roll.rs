//! The other members, and the peer entry that each one gets.
//!
//! A listed peer wins over a member. Of several members that advertise one prefix, the live one
//! with the lowest identity gets it, so all nodes agree and the next takes over when it fails.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ipnet::IpNet;
use prefix_trie::joint::JointPrefixMap;

use super::endpoints;
use crate::cluster::Member;
use crate::config::{self, Config, Endpoint, Host};
use crate::host::HostAddress;
use crate::routing::PeerId;

pub(super) struct Known {
    pub member: Member,
    pub is_alive: bool,
    pub peer: Option<PeerId>,
}

#[derive(Default)]
pub(super) struct Roll {
    /// By identity.
    pub known: BTreeMap<IpAddr, Known>,
    /// The prefixes that live members advertise, with their identities.
    advertisers: BTreeSet<(IpNet, IpAddr)>,
    /// The `allowed-ips` of the listed peers, with each peer's place in the config.
    listed: JointPrefixMap<IpNet, usize>,
}

/// What a member is to this node.
pub(super) enum Standing {
    /// It is a listed peer, whose entry stays as it is.
    Listed,
    /// It cannot be a peer, for this reason.
    Refused(String),
    /// Its entry, and a sentence on each of its claims that is left out.
    Peer(config::Peer, Vec<String>),
}

impl Roll {
    pub fn configure(&mut self, config: &Config) {
        let peers = config.peers.iter().enumerate();
        self.listed =
            peers.flat_map(|(at, peer)| peer.allowed_ips.iter().map(move |&it| (it, at))).collect();
    }

    /// Takes what is now known of `identity`. Returns the other members whose entries may change.
    pub fn update(
        &mut self,
        identity: IpAddr,
        member: Option<Member>,
        is_alive: bool,
    ) -> Vec<IpAddr> {
        let old = self.known.remove(&identity);
        let peer = old.as_ref().and_then(|it| it.peer);
        let mut prefixes = old.map_or(Vec::new(), |it| it.member.advertise);
        prefixes.iter().for_each(|&prefix| _ = self.advertisers.remove(&(prefix, identity)));
        if let Some(member) = member {
            if is_alive {
                self.advertisers.extend(member.advertise.iter().map(|&it| (it, identity)));
            }
            prefixes.extend(&member.advertise);
            self.known.insert(identity, Known { member, is_alive, peer });
        }
        let first_two = prefixes.into_iter().flat_map(|prefix| self.advertisers_of(prefix).take(2));
        first_two.filter(|&other| other != identity).collect()
    }

    fn advertisers_of(&self, prefix: IpNet) -> impl Iterator<Item = IpAddr> {
        let from = self.advertisers.range((prefix, IpAddr::from([0; 4]))..);
        from.take_while(move |it| it.0 == prefix).map(|it| it.1)
    }

    pub fn is_in_listed_prefix(&self, address: IpAddr) -> bool {
        self.listed.get_lpm(&address.into()).is_some()
    }

    /// A wide prefix, such as a gateway's default route, does not make every member that peer.
    fn is_listed(&self, config: &Config, member: &Member) -> bool {
        let identity = IpNet::from(member.identity());
        self.listed.get_lpm(&identity).is_some_and(|(prefix, &at)| {
            let mut endpoints = config.peers[at].endpoints.iter().filter_map(|it| it.host.ip());
            prefix == identity || endpoints.any(|it| member.endpoints.contains(&it))
        })
    }

    pub fn standing(&self, config: &Config, member: &Member, local: &[HostAddress]) -> Standing {
        if self.is_listed(config, member) {
            return Standing::Listed;
        }
        if let Some(why) = self.address_refusal(config, member.identity()) {
            return Standing::Refused(why);
        }
        let mut problems = Vec::new();
        let mut is_allowed =
            |refusal: Option<String>| refusal.map(|why| problems.push(why)).is_none();
        let addresses = member.addresses.iter().copied();
        let mut allowed_ips = Vec::from_iter(
            addresses.filter(|&it| is_allowed(self.address_refusal(config, it))).map(IpNet::from),
        );
        allowed_ips.extend(member.advertise.iter().filter(|&&prefix| {
            let holder = self.advertisers_of(prefix).next();
            let is_ours = config.cluster.iter().any(|it| it.advertise.contains(&prefix));
            is_allowed(self.prefix_refusal(config, prefix).filter(|_| !is_ours))
                && holder == Some(member.identity())
                && !is_ours
        }));

        let interface = &config.interface;
        let [theirs, ours] = match interface.has_tcp_endpoints() {
            true => [member.tcp_port, interface.tcp_port],
            false => [member.port, interface.port],
        };
        let endpoint =
            |ip| Endpoint { host: Host::Address(ip), port: Some(theirs).filter(|&it| it != ours) };
        let entry = config::Peer {
            name: name_of(member),
            endpoints: endpoints::theirs(config, &member.endpoints, local)
                .into_iter()
                .map(endpoint)
                .collect(),
            allowed_ips,
            transport: interface.transport,
            setup: interface.setup,
        };
        Standing::Peer(entry, problems)
    }

    fn address_refusal(&self, config: &Config, address: IpAddr) -> Option<String> {
        let why = match self.listed.get(&address.into()) {
            Some(&at) => format!("is given to peer {}; remove one of them", config.peers[at].name),
            None if config.interface.addresses.iter().any(|it| it.contains(&address)) => {
                return None;
            }
            None => "is outside this interface's subnets; correct interface.address there or here"
                .into(),
        };
        Some(format!("its address {address} is refused: it {why}"))
    }

    fn prefix_refusal(&self, config: &Config, prefix: IpNet) -> Option<String> {
        let mut accepted = config.cluster.iter().flat_map(|it| &it.accept);
        let why = match self.listed.get(&prefix) {
            _ if !accepted.any(|it| it.contains(&prefix)) => {
                "is outside cluster.accept; add it there".into()
            }
            _ if prefix != prefix.trunc() => "has host bits set; correct it there".into(),
            _ if config.interface.addresses.iter().any(|it| it.contains(&prefix)) => {
                "lies in this interface's own subnet; use interface.floating for that".into()
            }
            Some(&at) => format!("is given to peer {}; remove one of them", config.peers[at].name),
            None => return None,
        };
        Some(format!("advertises {prefix}, which is refused: it {why}"))
    }
}

pub(super) fn name_of(member: &Member) -> String {
    if member.name.is_empty() { member.identity().to_string() } else { member.name.clone() }
}
