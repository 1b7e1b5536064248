//! Membership of multicast groups.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket};
use std::thread;

use anyhow::Result;
use nix::net::if_::if_nametoindex;

#[derive(clap::Args)]
pub struct Join {
    interface: String,
    /// The interface's IPv4 address
    address: Ipv4Addr,
    #[arg(required = true)]
    groups: Vec<IpAddr>,
}

impl Join {
    pub fn run(&self) -> Result<()> {
        let socket = UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0))?;
        for group in &self.groups {
            match group {
                IpAddr::V4(group) => socket.join_multicast_v4(group, &self.address)?,
                IpAddr::V6(group) => {
                    socket.join_multicast_v6(group, if_nametoindex(&*self.interface)?)?
                }
            }
        }
        eprintln!("ready");
        loop {
            thread::park();
        }
    }
}
