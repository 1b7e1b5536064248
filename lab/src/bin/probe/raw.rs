//! IP packets that no ordinary socket would make.

use std::fs;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::path::PathBuf;

use anyhow::{Context, Result};
use nix::sys::socket::{
    AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType, SockaddrStorage, recv, sendto,
    setsockopt, socket, sockopt,
};
use nix::sys::time::TimeVal;

#[derive(clap::Args)]
pub struct Packets {
    /// A JSON list of pairs: a name, and a list of bytes
    file: PathBuf,
}

impl Packets {
    pub fn send(&self) -> Result<()> {
        for (name, packet) in self.read()? {
            let (family, to) = match packet.first().map(|byte| byte >> 4) {
                Some(4) => (AddressFamily::Inet, SocketAddr::from((field::<4>(&packet, 16)?, 0))),
                _ => (AddressFamily::Inet6, SocketAddr::from((field::<16>(&packet, 24)?, 0))),
            };
            let raw = socket(family, SockType::Raw, SockFlag::empty(), SockProtocol::Raw)?;
            sendto(raw.as_raw_fd(), &packet, &SockaddrStorage::from(to), MsgFlags::empty())
                .context(name)?;
        }
        Ok(())
    }

    pub fn expect(&self) -> Result<()> {
        let mut missing = self.read()?;
        let (family, all) = (AddressFamily::Packet, SockProtocol::EthAll);
        let tap = socket(family, SockType::Datagram, SockFlag::empty(), all)?;
        setsockopt(&tap, sockopt::RcvBufForce, &(32 << 20))?;
        setsockopt(&tap, sockopt::ReceiveTimeout, &TimeVal::new(60, 0))?;
        eprintln!("ready");
        let mut buffer = vec![0; 1 << 16];
        while !missing.is_empty() {
            let length = recv(tap.as_raw_fd(), &mut buffer, MsgFlags::empty())?;
            missing.retain(|(name, packet)| {
                let arrived = *packet == buffer[..length];
                if arrived {
                    eprintln!("arrived: {name}");
                }
                !arrived
            });
        }
        Ok(())
    }

    fn read(&self) -> Result<Vec<(String, Vec<u8>)>> {
        Ok(serde_json::from_slice(&fs::read(&self.file)?)?)
    }
}

fn field<const N: usize>(packet: &[u8], offset: usize) -> Result<[u8; N]> {
    Ok(packet.get(offset..offset + N).context("a packet is too short")?.try_into()?)
}
