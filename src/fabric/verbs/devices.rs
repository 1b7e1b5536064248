//! The devices in use, each open from its first use until `forget` is called after its removal, and
//! what is made on them.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Weak};
use std::time::Duration;

use nix::sys::epoll::{Epoll, EpollCreateFlags};
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};

use super::cm::CmId;
use super::completion_queue::CompletionQueue;
use super::context::{AsyncEvent, Context};
use super::protection_domain::ProtectionDomain;
use super::queue_pair::Pair;
use super::queues::VerbsQueues;
use super::{explain, ready, watch};
use crate::buffer::Region;
use crate::fabric::{
    Access, Capacity, ConnId, Device, DeviceId, Error, Event, Queues, QueuesId, Registration,
};

/// How often to look for a removal that no event announces. The kernel notifies its clients in
/// turn, and if verbs comes before rdma_cm, it waits there for us to close the device.
const REMOVAL_CHECK: Duration = Duration::from_secs(1);
/// The timer's key. A device's is its id.
const TIMER: u64 = u64::MAX;

pub struct OpenDevice {
    pub info: Device,
    domain: Arc<ProtectionDomain>,
    /// Whether the device's removal has been reported.
    lost: bool,
}

impl OpenDevice {
    pub fn context(&self) -> &Arc<Context> {
        self.domain.context()
    }

    /// [`Self::info`], with a name that is never out of date.
    pub fn describe(&self) -> Device {
        Device { name: self.context().name(), ..self.info.clone() }
    }

    fn usable(&self) -> Result<&Self, Error> {
        if self.lost {
            return Err(Error::NoDevice(format!("{} has been removed", self.info.name)));
        }
        Ok(self)
    }
}

/// What the devices tell their fabric.
#[allow(clippy::large_enum_variant, reason = "few exist, and briefly")]
pub enum Notice {
    Event(Event),
    /// Data reached the connection before its handshake ended.
    FirstData(ConnId),
    /// The device is of no more use, for this reason.
    Lost(DeviceId, String),
    /// Another second has passed.
    Tick,
}

pub struct Devices {
    epoll: Epoll,
    timer: TimerFd,
    open: HashMap<DeviceId, OpenDevice>,
    queues: HashMap<QueuesId, Weak<CompletionQueue>>,
    notices: VecDeque<Notice>,
    /// The latest id of a device or of a completion queue.
    last_id: u32,
}

impl Devices {
    pub fn new() -> io::Result<Self> {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        let flags = TimerFlags::TFD_CLOEXEC | TimerFlags::TFD_NONBLOCK;
        let timer = TimerFd::new(ClockId::CLOCK_MONOTONIC, flags)?;
        watch(&epoll, &timer, TIMER)?;
        let (open, queues, notices) = Default::default();
        Ok(Self { epoll, timer, open, queues, notices, last_id: 0 })
    }

    pub fn get(&self, id: DeviceId) -> Result<&OpenDevice, Error> {
        let device = self.open.get(&id);
        device.ok_or_else(|| Error::NoDevice("the RDMA device has been removed".into()))?.usable()
    }

    /// An open device that fits. One that has been lost is an error, until it is forgotten.
    pub fn find(&self, fits: impl Fn(&Context) -> bool) -> Option<Result<&OpenDevice, Error>> {
        self.open.values().find(|device| fits(device.context())).map(OpenDevice::usable)
    }

    pub fn any_usable(&self) -> bool {
        self.open.values().any(|device| !device.lost)
    }

    /// Starts to use a device, whose kind is taken from `port`.
    pub fn add(&mut self, context: Context, port: u8) -> io::Result<DeviceId> {
        self.last_id += 1;
        let info = context.describe(DeviceId(self.last_id), port)?;
        let (id, domain) = (info.id, Arc::new(ProtectionDomain::new(Arc::new(context))?));
        self.timer.set(Expiration::Interval(REMOVAL_CHECK.into()), TimerSetTimeFlags::empty())?;
        watch(&self.epoll, domain.context(), id.0.into())?;
        self.open.insert(id, OpenDevice { info, domain, lost: false });
        Ok(id)
    }

    pub fn register(
        &self,
        device: DeviceId,
        region: Arc<Region>,
        access: Access,
    ) -> Result<Registration, Error> {
        let (device, size) = (self.get(device)?, region.size() as u64);
        device.domain.register(region, access).map_err(|error| {
            let action = format!("register {} on {}", explain::size(size), device.info.name);
            explain::pinning(action, error)
        })
    }

    pub fn create_queues(
        &mut self,
        device: DeviceId,
        entries: usize,
        vector: usize,
    ) -> Result<(QueuesId, Box<dyn Queues>), Error> {
        self.last_id += 1;
        let (id, context) = (QueuesId(self.last_id.into()), self.get(device)?.context());
        let queue = CompletionQueue::new(context, entries, vector, id.0).map_err(|error| {
            let action = format!("create a queue of {entries} completions on {}", context.name());
            explain::pinning(action, error)
        })?;
        let (queue, iwarp) = (Arc::new(queue), context.is_iwarp());
        self.queues.retain(|_, queue| queue.strong_count() > 0);
        self.queues.insert(id, Arc::downgrade(&queue));
        Ok((id, Box::new(VerbsQueues::new(queue, iwarp))))
    }

    /// The queue pair of the connection `id`. With a `cm_id`, rdma_cm sees to its state.
    pub fn create_pair(
        &self,
        (id, cm_id): (ConnId, Option<&Arc<CmId>>),
        device: DeviceId,
        queues: QueuesId,
        capacity: Capacity,
    ) -> Result<Arc<Pair>, Error> {
        let (device, queue) = (self.get(device)?, self.queues.get(&queues).and_then(Weak::upgrade));
        let queue = queue.ok_or_else(|| Error::Other("the completion queue is gone".into()))?;
        Pair::new(cm_id, &device.domain, queue, capacity, id.0).map(Arc::new).map_err(|error| {
            explain::pinning(format!("create a queue pair on {}", device.info.name), error)
        })
    }

    /// Closes a device that was lost. The last holder of its context does the closing.
    pub fn forget(&mut self, device: DeviceId) {
        if self.open.get(&device).is_some_and(|device| device.lost) {
            self.open.remove(&device);
        }
    }

    /// Takes note that the kernel has announced a device's removal.
    pub fn removed(&mut self, id: DeviceId) {
        self.open.get(&id).inspect(|device| device.context().mark_removed());
        self.mark_lost(id, "was removed");
    }

    fn mark_lost(&mut self, id: DeviceId, how: &str) {
        let Some(device) = self.open.get_mut(&id).filter(|device| !device.lost) else { return };
        device.lost = true;
        // The descriptor was added when the device was opened, so this cannot fail.
        let _ = self.epoll.delete(device.context());
        self.notices.push_back(Notice::Lost(id, format!("{} {how}", device.info.name)));
    }

    /// Reads one descriptor that is ready. [`Self::take_notice`] has the outcome.
    pub fn poll(&mut self) {
        match ready(&self.epoll).map(u32::try_from) {
            Some(Ok(id)) => self.fetch(DeviceId(id)),
            Some(Err(_)) => self.check_for_removals(),
            None => {}
        }
    }

    pub fn take_notice(&mut self) -> Option<Notice> {
        self.notices.pop_front()
    }

    fn check_for_removals(&mut self) {
        // The timer is non-blocking, and only has to be read.
        let _ = nix::unistd::read(&self.timer, &mut [0; 8]);
        let gone = self.open.values().filter(|it| !it.lost && it.context().is_removed());
        for id in gone.map(|device| device.info.id).collect::<Vec<_>>() {
            self.removed(id);
        }
        for device in self.open.values_mut().filter(|it| !it.lost) {
            device.info.name = device.context().name();
        }
        self.notices.push_back(Notice::Tick);
    }

    fn fetch(&mut self, id: DeviceId) {
        let Some(device) = self.open.get(&id) else { return };
        let notice = match device.context().fetch() {
            Ok(AsyncEvent::FirstData(key)) => Notice::FirstData(ConnId(key)),
            Ok(AsyncEvent::PairFailed(key, what)) => {
                let reason = format!("{} reports: {what}", device.info.name);
                Notice::Event(Event::Failed { id: ConnId(key), reason })
            }
            Ok(AsyncEvent::Port(port, change)) => {
                Notice::Event(Event::PortChanged { device: device.info.clone(), port, change })
            }
            Ok(AsyncEvent::QueueFailed(key)) => {
                let Some(queue) = self.queues.get(&QueuesId(key)).and_then(Weak::upgrade) else {
                    return;
                };
                queue.mark_dead();
                // The lane may be asleep, and no completion will wake it. Reporting the device as
                // removed makes the caller recreate everything on it.
                return self.mark_lost(id, "lost a completion queue");
            }
            Ok(AsyncEvent::Other(what)) => {
                return log::debug!("{} reports: {what}", device.info.name);
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
            Ok(AsyncEvent::DeviceFailed) | Err(_) => return self.mark_lost(id, "has failed"),
        };
        self.notices.push_back(notice);
    }
}

impl AsFd for Devices {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.0.as_fd()
    }
}
