//! The node's own addresses on the underlay: one listener per transport and address, updated to
//! follow the host, and which of them a call leaves from.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use super::Fabrics;
use crate::config::{Config, Host, Peer, Setup};
use crate::daemon::status;
use crate::fabric::{Device, Error, Fabric};
use crate::host::{HostAddress, vrf_problem};
use crate::link::peer::{Call, Via};
use crate::warnings::Warnings;

#[derive(Default)]
pub(super) struct Listeners {
    open: BTreeMap<(Via, SocketAddr), Device>,
    /// The host's addresses, as given and as used.
    given: Vec<HostAddress>,
    local: Vec<HostAddress>,
    /// The addresses that `listen` has chosen, if any. Peers then know the node by those.
    named: Vec<IpAddr>,
    /// The interfaces that link-local endpoints are on.
    zones: BTreeSet<String>,
    /// Whether the set-up over TCP lacks a usable port.
    lacks_rails: bool,
    pub warnings: Warnings,
}

fn scope_of(address: SocketAddr) -> u32 {
    if let SocketAddr::V6(v6) = address { v6.scope_id() } else { 0 }
}

impl Listeners {
    pub fn configure(&mut self, config: &Config) {
        self.named = config.interface.listen.iter().filter_map(Host::ip).collect();
        self.mark_named();
        let endpoints = config.peers.iter().flat_map(|peer| &peer.endpoints);
        self.zones = endpoints.filter_map(|it| it.host.zone()).map(String::from).collect();
    }

    /// An address that the operator has named counts as lasting.
    fn mark_named(&mut self) {
        self.local.clone_from(&self.given);
        for own in &mut self.local {
            own.is_lasting |= self.named.contains(&own.ip());
        }
    }

    /// Notes that the fabric has closed a listener.
    pub fn lost(&mut self, via: Via, address: SocketAddr) {
        self.open.remove(&(via, address));
    }

    pub fn devices(&self, via: Via) -> impl Iterator<Item = &Device> {
        self.open.iter().filter(move |((other, _), _)| *other == via).map(|(_, device)| device)
    }

    pub fn addresses(&self, via: Via) -> impl Iterator<Item = IpAddr> {
        self.open.keys().filter(move |(other, _)| *other == via).map(|(_, address)| address.ip())
    }

    /// All of the host's addresses, outside the tunnel.
    pub fn local(&self) -> &[HostAddress] {
        &self.local
    }

    pub fn report(&self) -> Vec<status::Listener> {
        let listener = |(&(via, address), device): (&(Via, SocketAddr), &Device)| {
            status::Listener { transport: via.name().into(), address, device: device.name.clone() }
        };
        self.open.iter().map(listener).collect()
    }

    /// Gives a link-local `address` the present index of the interface `zone`.
    pub fn in_zone(
        &self,
        mut address: SocketAddr,
        zone: Option<&str>,
    ) -> Result<SocketAddr, String> {
        let Some(zone) = zone else { return Ok(address) };
        let found = self.local.iter().find(|it| it.is_link_local() && it.is_on(zone));
        let missing =
            || format!("{zone} has no link-local address; check that it exists and is up");
        if let SocketAddr::V6(v6) = &mut address {
            v6.set_scope_id(found.ok_or_else(missing)?.index);
        }
        Ok(address)
    }

    /// The address from which a call to one of a peer's `endpoints` should leave, or none to let the
    /// routing table choose. Endpoints take turns, so that two ports in one subnet make two rails.
    pub fn source(
        &self,
        (via, remote): (Via, SocketAddr),
        call: &Call,
        endpoints: usize,
    ) -> Option<SocketAddr> {
        let via = if via == Via::TcpSetup { Via::Tcp } else { via };
        let port = self.open.keys().find(|(other, _)| *other == via)?.1.port();
        let usable = self.local.iter().filter(|own| {
            let address = own.with_port(port);
            (address.is_ipv4(), scope_of(address)) == (remote.is_ipv4(), scope_of(remote))
                && self.open.contains_key(&(via, address))
        });
        let is_near = |own: &&HostAddress| own.net.contains(&remote.ip());
        let is_named = !self.named.is_empty();
        let mut chosen = Vec::from_iter(usable.clone().filter(is_near));
        if chosen.is_empty() && is_named && call.may_leave_from_afar {
            let links = Vec::from_iter(self.local.iter().filter(is_near).map(|own| own.index));
            chosen.extend(usable.filter(|own| links.is_empty() || links.contains(&own.index)));
        }
        let links = chosen.chunk_by(|a, b| a.index == b.index);
        let has_rails = endpoints > 1 && links.clone().count() > 1;
        // The routing table may choose a service address. Peers may also know the node by one, so every
        // other call leaves the choice to it.
        let has_passing = call.may_leave_from_afar
            && chosen.iter().any(|own| !own.is_lasting)
            && links.clone().count() == 1;
        if !(is_named || has_rails || has_passing) {
            return None;
        }
        let best = links.filter_map(|link| HostAddress::best(link.iter().copied(), &[remote.ip()]));
        let live = best.filter(|own| own.has_carrier);
        live.cycle().nth(call.endpoint).map(|own| own.with_port(0))
    }

    /// Listens where `config` and the host's addresses allow, and with no config nowhere. Returns
    /// whether a listener or a port is new. `warning` is about the ports for a set-up over TCP.
    pub fn update(
        &mut self,
        fabrics: &mut Fabrics,
        config: Option<&Config>,
        local: &[HostAddress],
        warning: Option<String>,
    ) -> bool {
        if self.given != local {
            self.given = local.into();
            self.mark_named();
        }
        let before: Vec<_> = self.open.keys().copied().collect();
        let rdma = self.update_via(
            &mut *fabrics.rdma,
            Via::Rdma,
            config.filter(|it| it.listens_for_rdma()),
        );
        let tcp =
            self.update_via(&mut *fabrics.tcp, Via::Tcp, config.filter(|it| it.listens_for_tcp()));
        // Otherwise rdma_cm is only there for peers that lack the set-up over TCP.
        let needs_rdma_cm = config.is_some_and(|it| it.uses_setup(Setup::RdmaCm));
        let has_new_rails =
            std::mem::replace(&mut self.lacks_rails, warning.is_some()) && warning.is_none();
        let rdma = rdma.into_iter().filter(|_| needs_rdma_cm);
        let is_open = |own: &HostAddress| self.open.keys().any(|(_, it)| it.ip() == own.ip());
        let vrf = config.and_then(|config| vrf_problem(&self.local, config, is_open));
        self.warnings.set(vrf.into_iter().chain(rdma).chain(tcp).chain(warning));
        has_new_rails || self.open.keys().any(|listener| !before.contains(listener))
    }

    /// Whether a peer may be behind `own`, which is on a bridge of containers or virtual machines. That
    /// is ruled out only if the config shows where all peers are, and that is elsewhere.
    fn may_lead_to_peers(&self, own: &HostAddress, config: &Config) -> bool {
        let leads_to_cluster = |it: &HostAddress| {
            it.leads_to_seed || config.interface.host_from.as_ref() == Some(&it.interface)
        };
        let is_placed = |peer: &Peer| {
            !peer.endpoints.is_empty() && peer.endpoints.iter().all(|it| it.host.ip().is_some())
        };
        let knows_all = config.peers.iter().all(is_placed)
            && (config.cluster.is_none() || self.local.iter().any(leads_to_cluster));
        let has_other = self.local.iter().any(|it| !it.is_on_guest_bridge && !it.is_link_local());
        let mut endpoints = config.endpoints().filter_map(|it| it.host.ip());
        !(knows_all && has_other)
            || leads_to_cluster(own)
            || endpoints.any(|it| own.net.contains(&it))
    }

    fn wanted(&self, config: &Config, port: u16) -> Vec<Result<SocketAddr, String>> {
        let named = &config.interface.listen;
        if named.is_empty() {
            let is_wanted = |own: &&HostAddress| match own.is_link_local() {
                true => self.zones.iter().any(|zone| own.is_on(zone)),
                false => !own.is_on_guest_bridge || self.may_lead_to_peers(own, config),
            };
            let local = self.local.iter().filter(is_wanted);
            return local.map(|own| Ok(own.with_port(port))).collect();
        }
        let address =
            |host: &Host| Some(self.in_zone(SocketAddr::new(host.ip()?, port), host.zone()));
        named.iter().filter_map(address).collect()
    }

    /// Returns warnings.
    fn update_via(
        &mut self,
        fabric: &mut dyn Fabric,
        via: Via,
        config: Option<&Config>,
    ) -> Vec<String> {
        let interface = config.map(|it| &it.interface);
        let wanted = config.zip(interface).map_or(Vec::new(), |(config, it)| {
            self.wanted(config, if via == Via::Tcp { it.tcp_port } else { it.port })
        });
        self.open.retain(|&(other, address), _| {
            let stale = other == via && !wanted.contains(&Ok(address));
            if stale {
                fabric.unlisten(address);
            }
            !stale
        });
        let Some(interface) = interface else { return Vec::new() };
        let (mut warnings, mut no_device) = (Vec::new(), None);
        for address in wanted {
            let Ok(address) = address.map_err(|why| warnings.push(why)) else { continue };
            if self.open.contains_key(&(via, address)) {
                continue;
            }
            match fabric.listen(address) {
                Ok(device) => {
                    log::info!("listening for {} on {address} ({})", via.name(), device.name);
                    self.open.insert((via, address), device);
                }
                // Most addresses of a host have no RDMA device, which matters only if all lack one.
                Err(Error::NoDevice(why)) if interface.listen.is_empty() => {
                    no_device.get_or_insert(why);
                }
                Err(error) => warnings.push(error.to_string()),
            }
        }
        if warnings.is_empty() && self.devices(via).next().is_none() {
            let transport = via.name();
            let fix = "give the underlay interface one";
            warnings.push(
                no_device.unwrap_or(format!("no address to listen for {transport} on; {fix}")),
            );
        }
        warnings.dedup();
        warnings
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fabric::tcp::Tcp;
    use crate::link::dial::DialTarget;

    /// The source of a call to 127.0.0.9, from a host whose first address there comes and goes.
    fn source(listen: &str, may_leave_from_afar: bool) -> Option<String> {
        let text = format!("[interface]\naddress = '198.51.100.1/24'\nkey-file = false\n{listen}");
        let config = Config::parse(&text, "rct0").unwrap();
        let own = |net: &str| HostAddress::new(net.parse().unwrap(), "eth0", 2);
        let given =
            vec![HostAddress { is_lasting: false, ..own("127.0.0.2/24") }, own("127.0.0.1/24")];
        let mut listeners = Listeners { given, ..Listeners::default() };
        listeners.configure(&config);
        let mut tcp = Tcp::new().unwrap();
        for address in listeners.wanted(&config, 0).into_iter().flatten() {
            listeners.open.insert((Via::Tcp, address), tcp.listen(address).unwrap());
        }
        let (to, target) =
            ((Via::Tcp, ([127, 0, 0, 9], 0).into()), DialTarget { endpoint: 0, fallback: false });
        let call = Call {
            number: 0,
            target,
            endpoint: 0,
            to: Some(to),
            is_first_try: true,
            may_leave_from_afar,
        };
        listeners.source(to, &call, 1).map(|it| it.ip().to_string())
    }

    #[test]
    fn a_lasting_address_takes_turns_with_the_routing_tables_choice() {
        assert_eq!(source("", true).unwrap(), "127.0.0.1");
        assert_eq!(source("", false), None);
    }

    #[test]
    fn a_bridge_of_guests_is_left_out_only_if_all_peers_are_known_to_be_elsewhere() {
        let bridge = HostAddress::new("203.0.113.1/24".parse().unwrap(), "br0", 3);
        let port = HostAddress::new("192.0.2.1/24".parse().unwrap(), "eth0", 2);
        let local = vec![port, HostAddress { is_on_guest_bridge: true, ..bridge }];
        let listeners = Listeners { local, ..Listeners::default() };
        let peer = "[peer.b]\nallowed-ips = '198.51.100.2'\n";
        for (rest, count) in [
            (format!("{peer}endpoint = '192.0.2.2'"), 1),
            (format!("{peer}endpoint = '203.0.113.2'"), 2),
            (format!("{peer}endpoint = 'b.example'"), 2),
            (peer.into(), 2),
            ("[cluster]\njoin = []".into(), 2),
            ("host-from = 'eth0'\n[cluster]\njoin = []".into(), 1),
            ("host-from = 'br0'\n[cluster]\njoin = []".into(), 2),
        ] {
            let host = u8::from(!rest.contains("host-from"));
            let text =
                format!("[interface]\naddress = '198.51.100.{host}/24'\nkey-file = 'k'\n{rest}");
            let config = Config::parse(&text, "rct0").unwrap();
            assert_eq!(listeners.wanted(&config, 1).len(), count, "{rest}");
        }
    }

    #[test]
    fn an_address_in_listen_counts_as_lasting() {
        assert_eq!(source("listen = ['127.0.0.2', '127.0.0.1']", true).unwrap(), "127.0.0.2");
    }
}
