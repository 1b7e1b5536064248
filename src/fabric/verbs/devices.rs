//! The devices in use, each open from its first use until `forget` is called after its removal.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use nix::sys::timerfd::{Expiration, TimerSetTimeFlags};

use super::cm_id::CmId;
use super::context::Context;
use super::protection_domain::ProtectionDomain;
use super::{Verbs, explain};
use crate::fabric::{Device, DeviceId, Error, Event};

/// How often to look for a removal that no event announces. The kernel notifies its clients in
/// turn, and if verbs comes before rdma_cm, it waits there for us to close the device.
const REMOVAL_CHECK: Duration = Duration::from_secs(1);

pub struct OpenDevice {
    pub info: Device,
    pub domain: Arc<ProtectionDomain>,
    /// The key of its anchor's events, and of its own descriptor.
    pub key: u64,
    /// Whether its removal has been reported.
    pub lost: bool,
}

impl OpenDevice {
    pub fn context(&self) -> &Arc<Context> {
        self.domain.context()
    }

    fn usable(&self) -> Result<&Self, Error> {
        if self.lost {
            return Err(Error::NoDevice(format!("{} has been removed", self.info.name)));
        }
        Ok(self)
    }
}

impl Verbs {
    pub(super) fn device(&self, id: DeviceId) -> Result<&OpenDevice, Error> {
        let device = self.devices.get(&id);
        device.ok_or_else(|| Error::NoDevice("the RDMA device has been removed".into()))?.usable()
    }

    /// The device that `id` is bound to, at the address `local`. It is opened on first use.
    pub(super) fn device_of(&mut self, id: &CmId, local: SocketAddr) -> Result<Device, Error> {
        // The wildcard and loopback addresses bind to no device.
        let verbs = id.verbs().ok_or_else(|| explain::not_on_device(local))?;
        if let Some(known) = self.devices.values().find(|d| d.context().as_ptr() == verbs.as_ptr())
        {
            return Ok(known.usable()?.info.clone());
        }

        let key = self.new_key();
        let mut any_port = local;
        any_port.set_port(0);
        let anchor = CmId::new(id.channel(), key)
            .and_then(|anchor| anchor.bind(any_port).map(|()| anchor))
            .map_err(|error| explain::listen(any_port, error))?;
        if anchor.verbs() != Some(verbs) {
            return Err(explain::not_on_device(local));
        }
        let open = || {
            let context = Arc::new(Context::new(anchor)?);
            let info = context.describe(DeviceId(self.opened))?;
            let domain = Arc::new(ProtectionDomain::new(context)?);
            let every = Expiration::Interval(REMOVAL_CHECK.into());
            self.timer.set(every, TimerSetTimeFlags::empty())?;
            super::watch(&self.epoll, domain.context(), key)?;
            std::io::Result::Ok(OpenDevice { info, domain, key, lost: false })
        };
        let device = open().map_err(|error| {
            Error::NoDevice(format!("cannot open the RDMA device of {}: {error}", local.ip()))
        })?;
        self.opened += 1;
        let info = device.info.clone();
        self.devices.insert(info.id, device);
        Ok(info)
    }

    pub(super) fn check_for_removals(&mut self) {
        // The timer is non-blocking, and only has to be read.
        let _ = nix::unistd::read(&self.timer, &mut [0; 8]);
        let gone = self.devices.values().filter(|d| !d.lost && d.context().is_removed());
        for id in gone.map(|device| device.info.id).collect::<Vec<_>>() {
            self.mark_lost(id, "was removed");
        }
    }

    /// Closes the device's listeners, fails its connections, and reports it as removed.
    pub(super) fn mark_lost(&mut self, id: DeviceId, how: &str) {
        let Some(device) = self.devices.get_mut(&id).filter(|device| !device.lost) else { return };
        device.lost = true;
        // It was added when the device was opened, so this cannot fail.
        let _ = self.epoll.delete(device.context());
        for (&conn, _) in self.connections.iter().filter(|(_, c)| c.device == Some(id)) {
            let reason = format!("{} {how}", device.info.name);
            self.mailbox.send(Event::Failed { id: conn, reason });
        }
        let closed = self.listeners.extract_if(|_, listener| listener.device == id);
        let listeners = closed.map(|(_, listener)| listener.address).collect();
        self.mailbox.send(Event::DeviceRemoved { device: id, listeners });
    }
}
