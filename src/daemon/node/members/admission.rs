//! What a member is to this node: a listed peer, refused, or a peer with these addresses and prefixes.
//!
//! The answer depends only on the member's own entry, the config and the listed peers.

use std::net::IpAddr;

use ipnet::IpNet;
use prefix_trie::joint::JointPrefixMap;

use super::endpoints::{self, Theirs};
use crate::cluster::{Member, Presence};
use crate::config::{Config, Endpoint, Host};
use crate::daemon::node::peer::Entry;
use crate::daemon::node::peers::PeerTable;
use crate::host::{HostAddress, is_default};
use crate::link::peer::{Liveness, Settings, Want};
use crate::routing::PeerId;

pub(super) enum Admission {
    /// A listed peer wins over a member, and its entry stays as it is.
    Listed,
    /// The member cannot be a peer, for this reason.
    Refused(String),
    Peer(Entry, Settings),
}

/// The `allowed-ips` of the listed peers, each with its peer's id and name.
#[derive(Default)]
pub(super) struct Listed(JointPrefixMap<IpNet, (PeerId, String)>);

impl Listed {
    pub fn new(peers: &PeerTable) -> Self {
        let mut prefixes = JointPrefixMap::new();
        for id in peers.ids().filter(|&id| peers[id].entry.member.is_none()) {
            for &prefix in &peers[id].entry.allowed_ips {
                prefixes.insert(prefix, (id, peers[id].entry.name.clone()));
            }
        }
        Self(prefixes)
    }

    pub fn covers(&self, address: IpAddr) -> bool {
        self.0.get_lpm(&address.into()).is_some()
    }

    pub fn admission(
        &self,
        config: &Config,
        peers: &PeerTable,
        (member, presence): &(Member, Presence),
        local: &[HostAddress],
    ) -> Admission {
        let (identity, interface) = (member.identity(), &config.interface);
        let covering = self.0.get_lpm(&identity.into()).map(|(net, it)| (net, &peers[it.0]));
        // A wide prefix, such as a gateway's default route, does not make every member that peer.
        if let Some((prefix, listed)) = covering
            && (prefix == identity.into()
                || listed.identity == Some(identity)
                || member.endpoints.iter().any(|&it| listed.link.endpoint_of(it).is_some()))
        {
            return Admission::Listed;
        }
        if let Some(why) = self.address_refusal(config, identity) {
            return Admission::Refused(why);
        }

        let mut entry = Entry { name: name_of(member), member: Some(identity), ..Entry::default() };
        for &address in &member.addresses {
            match self.address_refusal(config, address) {
                Some(why) => entry.problems.push(why),
                None => entry.allowed_ips.push(address.into()),
            }
        }
        for &prefix in member.advertise.iter().filter(|&&it| !is_own(config, it)) {
            match self.prefix_refusal(config, prefix) {
                Some(why) => entry.problems.push(why),
                None => entry.advertised.push(prefix),
            }
        }

        let [theirs, ours] = match interface.setup.has_tcp_endpoints(interface.transport) {
            true => [member.tcp_port, interface.tcp_port],
            false => [member.port, interface.port],
        };
        let endpoint =
            |ip| Endpoint { host: Host::Address(ip), port: Some(theirs).filter(|&it| it != ours) };
        let Theirs { paths, mut spares } = endpoints::theirs(config, &member.endpoints, local);
        // Trying an address takes it out of the tunnel, which one that is meant to be inside must not leave.
        spares.retain(|&spare| {
            let listed = self.0.get_lpm(&spare.into()).map(|(prefix, _)| prefix);
            let accepted = config.cluster.iter().flat_map(|it| &it.accept);
            let mut prefixes = accepted.chain(&member.advertise).copied().chain(listed);
            !prefixes.any(|it| it.contains(&spare) && !is_default(it))
        });
        let idle_timeout = config.cluster.as_ref().and_then(|it| it.idle_timeout);
        let settings = Settings {
            local: peers.local.clone(),
            endpoints: paths.into_iter().map(endpoint).collect(),
            spares,
            transport: interface.transport,
            setup: interface.setup,
            // The member takes its address from that entry, and must not lower what was asked for there.
            encrypt: covering.map_or(interface.encrypt, |(_, it)| {
                it.link.settings().encrypt.max(interface.encrypt)
            }),
            want: if interface.is_ethernet() {
                Want::Always
            } else {
                Want::OnDemand { idle_timeout }
            },
            liveness: match presence {
                Presence::Live => Liveness::Alive(member.run),
                Presence::Left => Liveness::Left,
                Presence::Silent => Liveness::Silent,
            },
        };
        Admission::Peer(entry, settings)
    }

    /// Whether this node routes a member's `prefix` into the tunnel.
    pub fn accepts(&self, config: &Config, prefix: IpNet) -> bool {
        !is_own(config, prefix) && self.prefix_refusal(config, prefix).is_none()
    }

    fn address_refusal(&self, config: &Config, address: IpAddr) -> Option<String> {
        let why = match self.0.get(&address.into()) {
            Some((_, name)) => format!("is given to peer {name}; remove one of them"),
            None if config.interface.is_ethernet() => return None,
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
        let why = match self.0.get(&prefix) {
            _ if !accepted.any(|it| it.contains(&prefix)) => {
                "is outside cluster.accept; add it there".into()
            }
            _ if prefix != prefix.trunc() => "has host bits set; correct it there".into(),
            _ if config.interface.addresses.iter().any(|it| it.contains(&prefix)) => {
                "lies in this interface's own subnet; use interface.floating for that".into()
            }
            Some((_, name)) => format!("is given to peer {name}; remove one of them"),
            None => return None,
        };
        Some(format!("advertises {prefix}, which is refused: it {why}"))
    }
}

/// Whether this node itself advertises `prefix`.
fn is_own(config: &Config, prefix: IpNet) -> bool {
    config.cluster.iter().any(|it| it.advertise.contains(&prefix))
}

pub(super) fn name_of(member: &Member) -> String {
    if member.name.is_empty() { member.identity().to_string() } else { member.name.clone() }
}
