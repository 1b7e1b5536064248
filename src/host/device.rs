//! Naming a TUN device, and becoming its only reader.

use std::io::{self, ErrorKind};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use netlink_packet_route::link::LinkAttribute;
use serde::{Deserialize, Serialize};

use super::Error;
use super::links::Link;
use super::namespace::{Namespace, within};
use super::netlink::Netlink;
use super::tun::Descriptor;
use crate::config::{self, Mode};
use crate::packet::Offloads;

/// The packets that each queue of a new TUN or TAP holds.
const KERNEL_QUEUE_LEN: u32 = 500;
/// Room for a burst while a lane waits for its CPU, and for the frames of thousands of TCP flows.
const QUEUE_LEN: u32 = 8192;
/// How long an exiting process may take to close its queues of the device.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(1);
const LOCK_TIMEOUT: Duration = Duration::from_secs(5);
const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// The settings of an interface that only another device can change.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeviceSpec {
    pub name: String,
    pub netns: Option<PathBuf>,
    pub mode: Mode,
}

impl DeviceSpec {
    pub fn of(interface: &config::Interface) -> Self {
        Self { name: interface.name.clone(), netns: interface.netns.clone(), mode: interface.mode }
    }

    /// Makes the device of a running daemon outlast that daemon. `offload` is the daemon's setting.
    pub fn make_persistent(&self, offload: bool) -> Result<(), Error> {
        let failed = self.failed("keep");
        within(self.namespace()?.as_ref(), || {
            let link = find(&Netlink::open(&[]).map_err(&failed)?, &self.name)?;
            if !link.is_some_and(|link| self.matches(&link)) {
                return Ok(());
            }
            let descriptor = Descriptor::open_detached(&self.name, self.mode)?;
            // The device is kept even if its offloads cannot be set.
            let offloads = descriptor.set_offloads(Offloads::all_if(offload));
            offloads.and(descriptor.set_persistent(true)).map_err(&failed)
        })
    }

    /// Makes the error for a failed call. `action` is followed by the interface's name.
    pub(super) fn failed(&self, action: &str) -> impl Fn(io::Error) -> Error + use<> {
        let action = format!("{action} {}", self.name);
        move |cause| Error::of(action.clone(), cause)
    }

    pub(super) fn namespace(&self) -> Result<Option<Namespace>, Error> {
        self.netns.as_deref().map(Namespace::open).transpose()
    }

    /// Whether a link of this name is a device of the kind that rctun makes.
    pub(super) fn matches(&self, link: &Link) -> bool {
        link.queues.is_some() && link.mode == self.mode
    }

    /// Creates the device in the calling thread's namespace, or takes over one that nobody reads.
    /// A multi-queue TUN would let a second daemon attach, and give it some of the packets.
    pub(super) fn claim(&self, netlink: &Netlink) -> Result<(Descriptor, Link), Error> {
        let name = &self.name;
        if self.await_release(netlink)?.is_some_and(|link| !self.matches(&link)) {
            return Err(Error::NameTaken(name.clone()));
        }
        let descriptor = Descriptor::open_detached(name, self.mode)?;
        let link = self.await_release(netlink)?.ok_or_else(|| Error::Deleted(name.clone()))?;
        descriptor.set_owner().map_err(self.failed("take over"))?;
        // Any other length is the operator's choice.
        if link.queue_len == KERNEL_QUEUE_LEN {
            // The device never stops a queue, so a discipline would only cost time, and `pfifo_fast`
            // 48 MiB at this length. This fails if the operator has chosen one, which then stays.
            let _ = link.go_without_qdisc(netlink);
            let length = LinkAttribute::TxQueueLen(QUEUE_LEN);
            link.set(netlink, length).map_err(self.failed("lengthen the queues of"))?;
        }
        Ok((descriptor, link))
    }

    /// Waits until no process reads the device, and returns the link of this name, if there is one.
    pub(super) fn await_release(&self, netlink: &Netlink) -> Result<Option<Link>, Error> {
        let deadline = Instant::now() + RELEASE_TIMEOUT;
        loop {
            let link = find(netlink, &self.name)?;
            if link.as_ref().and_then(|link| link.queues).unwrap_or(0) == 0 {
                return Ok(link);
            }
            if Instant::now() > deadline {
                return Err(Error::InUse(self.name.clone()));
            }
            std::thread::sleep(POLL_INTERVAL);
        }
    }
}

/// Keeps a start and a `down` of the interface `name` apart, until this is dropped. The unit's
/// `down` may still run when `systemctl stop` has returned.
///
/// The lock is an abstract socket name, which ends with its process. Any user can take such a name,
/// so after [`LOCK_TIMEOUT`] the caller goes on without it.
pub fn lock_device(name: &str) -> Option<UnixDatagram> {
    let address = SocketAddr::from_abstract_name(format!("rctun/{name}")).ok()?;
    let deadline = Instant::now() + LOCK_TIMEOUT;
    loop {
        match UnixDatagram::bind_addr(&address) {
            Err(error) if error.kind() == ErrorKind::AddrInUse && Instant::now() < deadline => {
                std::thread::sleep(POLL_INTERVAL);
            }
            outcome => return outcome.ok(),
        }
    }
}

pub(super) fn find(netlink: &Netlink, name: &str) -> Result<Option<Link>, Error> {
    Link::by_name(netlink, name).map_err(|cause| Error::of(format!("look up {name}"), cause))
}
