//! Searching all that this host sends and receives on one interface.

use std::os::fd::AsRawFd;
use std::path::PathBuf;

use anyhow::Result;
use nix::errno::Errno;
use nix::net::if_::if_nametoindex;
use nix::sys::socket::{
    AddressFamily, LinkAddr, SockFlag, SockProtocol, SockType, recvfrom, setsockopt, socket,
    sockopt,
};
use nix::sys::time::TimeVal;

#[derive(clap::Args)]
pub struct Capture {
    interface: String,
    /// The text to look for
    marker: String,
    /// End once this file exists and the host is quiet
    #[arg(long)]
    until: PathBuf,
}

impl Capture {
    pub fn run(&self) -> Result<()> {
        let (index, marker) = (if_nametoindex(self.interface.as_str())?, self.marker.as_bytes());
        let tap =
            socket(AddressFamily::Packet, SockType::Raw, SockFlag::empty(), SockProtocol::EthAll)?;
        setsockopt(&tap, sockopt::RcvBufForce, &(32 << 20))?;
        setsockopt(&tap, sockopt::ReceiveTimeout, &TimeVal::new(0, 100_000))?;
        eprintln!("ready");
        let (mut buffer, mut bytes, mut marked) = (vec![0; 1 << 17], 0, 0);
        loop {
            match recvfrom::<LinkAddr>(tap.as_raw_fd(), &mut buffer) {
                Ok((len, Some(from))) if from.ifindex() == index as usize => {
                    bytes += len;
                    marked +=
                        usize::from(buffer[..len].windows(marker.len()).any(|it| it == marker));
                }
                Err(Errno::EAGAIN) if self.until.exists() => break,
                Ok(_) | Err(Errno::EAGAIN) => {}
                Err(error) => return Err(error.into()),
            }
        }
        println!("{}", serde_json::json!({ "bytes": bytes, "marked": marked }));
        Ok(())
    }
}
