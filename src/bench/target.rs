//! Finds the server's two addresses from any one name for it, by asking the daemons on this host.

use std::net::{IpAddr, SocketAddr, SocketAddrV6, ToSocketAddrs};

use super::{Error, Result};
use crate::daemon::status::{Peer, Status};

#[derive(Debug, PartialEq)]
pub struct Target {
    /// The server's address on the RDMA network.
    pub underlay: IpAddr,
    /// The index of the interface that `underlay` is on, if that is link-local.
    pub scope: u32,
    /// The server's address in the tunnel, or why none is known.
    pub tunnel: std::result::Result<IpAddr, String>,
}

fn scope_of(address: SocketAddr) -> u32 {
    if let SocketAddr::V6(v6) = address { v6.scope_id() } else { 0 }
}

impl Target {
    /// A port at one of its two addresses.
    pub fn at(&self, address: IpAddr, port: u16) -> SocketAddr {
        match address {
            IpAddr::V6(v6) if address == self.underlay => {
                SocketAddrV6::new(v6, port, 0, self.scope).into()
            }
            _ => SocketAddr::new(address, port),
        }
    }

    /// `server` is a peer's name, or an address or host name on either network.
    pub fn find(server: &str, daemons: &[Status]) -> Result<Self> {
        let peers = || daemons.iter().flat_map(|daemon| &daemon.peers);
        if let Some(target) = peers().filter(|peer| peer.name == server).find_map(Self::of) {
            return Ok(target);
        }
        let not_up =
            |name: &str| Error::Other(format!("peer {name} is not up; see `rctun status`"));
        let is_peer = peers().any(|peer| peer.name == server);
        let found =
            resolve(server).map_err(|error| if is_peer { not_up(server) } else { error })?;
        let (address, scope) = (found.ip(), scope_of(found));
        for peer in peers() {
            if peer.connections.iter().any(|connection| connection.remote.ip() == address) {
                let tunnel = peer.identity.ok_or_else(|| format!("peer {} is not up", peer.name));
                return Ok(Self { underlay: address, scope, tunnel });
            }
            if peer.identity == Some(address) || peer.allowed_ips.contains(&address.into()) {
                let target = Self::of(peer).ok_or_else(|| not_up(&peer.name))?;
                return Ok(Self { tunnel: Ok(address), ..target });
            }
        }
        let reason = match daemons {
            [] => "no daemon answers on this host; start one, or give --tunnel ADDRESS".into(),
            _ => format!("no peer is connected at {address}; see `rctun status`, or give --tunnel"),
        };
        Ok(Self { underlay: address, scope, tunnel: Err(reason) })
    }

    fn of(peer: &Peer) -> Option<Self> {
        let best = peer.connections.iter().min_by_key(|c| (c.transport != "rdma", c.stalled))?;
        Some(Self {
            underlay: best.remote.ip(),
            scope: scope_of(best.remote),
            tunnel: Ok(peer.identity?),
        })
    }
}

fn resolve(server: &str) -> Result<SocketAddr> {
    let bare = server.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(server);
    let found = (bare, 0).to_socket_addrs().ok().and_then(|mut addresses| addresses.next());
    found.ok_or_else(|| {
        Error::Other(format!("{server:?} is no peer's name, address or known host name"))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::daemon::status::Connection;

    fn ip(text: &str) -> IpAddr {
        text.parse().unwrap()
    }

    fn daemon() -> Status {
        let connection = |transport: &str, remote| Connection {
            flight_limit_bytes: 0,
            round_trip_seconds: 0.0,
            round_trips: 0,
            index: 0,
            lane: 0,
            transport: transport.into(),
            setup: None,
            device: String::new(),
            port: 0,
            kind: String::new(),
            path_mtu: None,
            local: (ip("192.0.2.1"), 1).into(),
            remote: (ip(remote), 1).into(),
            bulk: String::new(),
            cipher: None,
            key_changes: 0,
            stalled: false,
            age_seconds: 0.0,
            credits: 0,
            window: 0,
        };
        let up = Peer {
            name: "b".into(),
            identity: Some(ip("198.51.100.2")),
            allowed_ips: vec![ip("2001:db8::2").into()],
            connections: vec![connection("tcp", "203.0.113.2"), connection("rdma", "192.0.2.2")],
            ..Peer::default()
        };
        let allowed_ips = vec![ip("198.51.100.3").into()];
        let down = Peer { name: "c".into(), allowed_ips, ..Peer::default() };
        Status { peers: vec![down, up], ..Status::default() }
    }

    #[test]
    fn any_name_of_a_peer_gives_both_its_addresses() {
        for (server, underlay, tunnel) in [
            ("b", "192.0.2.2", "198.51.100.2"),
            ("192.0.2.2", "192.0.2.2", "198.51.100.2"),
            ("203.0.113.2", "203.0.113.2", "198.51.100.2"),
            ("198.51.100.2", "192.0.2.2", "198.51.100.2"),
            ("[2001:db8::2]", "192.0.2.2", "2001:db8::2"),
        ] {
            let expected = Target { underlay: ip(underlay), scope: 0, tunnel: Ok(ip(tunnel)) };
            assert_eq!(Target::find(server, &[daemon()]).unwrap(), expected, "{server}");
        }
    }

    #[test]
    fn a_tunnel_address_is_never_taken_for_the_underlay() {
        let error = Target::find("198.51.100.3", &[daemon()]).unwrap_err();
        assert!(error.to_string().contains("peer c is not up"), "{error}");
        let unknown = Target::find("192.0.2.9", &[daemon()]).unwrap();
        assert!(unknown.tunnel.unwrap_err().contains("no peer is connected at 192.0.2.9"));
    }
}
