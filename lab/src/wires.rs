//! The wires between guests: pairs of sockets, whose ends the QEMU processes inherit.
//!
//! QEMU could listen for the other end itself, but it leaves a socket that it has accepted in
//! blocking mode. The whole guest then stands still whenever the far end does not read.

use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;

use anyhow::Result;

use crate::plan::{Plan, mac_address};

/// One guest's ends of the wires.
#[derive(Default)]
pub(crate) struct Plugs {
    /// For QEMU. They name the sockets by their numbers in this process.
    pub options: Vec<String>,
    pub sockets: Vec<OwnedFd>,
}

impl Plugs {
    /// Those of each guest. Two are joined directly; more go through a hub inside the first.
    pub fn of_all(plan: &Plan) -> Result<Vec<Self>> {
        let mut guests: Vec<_> = (0..plan.hosts).map(|_| Self::default()).collect();
        for wire in 0..plan.wires {
            let id = format!("wire{wire}");
            let (first, others) = guests.split_first_mut().expect("a lab has a host");
            if let [second] = others {
                first.join(&id, second, &id)?;
            } else {
                first.add("-netdev", format!("hubport,id={id},hubid={wire}"));
                for (other, number) in others.iter_mut().zip(2..) {
                    let leg = format!("{id}-{number}");
                    first.join(&leg, other, &id)?;
                    first.add("-netdev", format!("hubport,id=to-{leg},hubid={wire},netdev={leg}"));
                }
            }
            for (guest, number) in guests.iter_mut().zip(1..) {
                let mac = mac_address(number, wire);
                let card = format!("virtio-net-pci,id=nic{wire},netdev={id},mac={mac},romfile=");
                guest.add("-device", card);
            }
        }
        Ok(guests)
    }

    fn join(&mut self, id: &str, other: &mut Self, other_id: &str) -> Result<()> {
        let (near, far) = UnixStream::pair()?;
        for (plugs, id, socket) in [(self, id, near), (other, other_id, far)] {
            let number = socket.as_raw_fd();
            plugs.add("-netdev", format!("stream,id={id},addr.type=fd,addr.str={number}"));
            plugs.sockets.push(socket.into());
        }
        Ok(())
    }

    fn add(&mut self, option: &str, value: String) {
        self.options.extend([option.into(), value]);
    }
}
