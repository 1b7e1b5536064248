//! `ibv_context`: an open device, either our own or borrowed from librdmacm.

use std::ffi::CStr;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicBool, Ordering};

use super::cm::CmId;
use super::sys;
use crate::fabric::{Device, DeviceId, Port, PortChange};
use crate::host::sysfs;

pub struct Context {
    raw: sys::Handle<sys::ibv_context>,
    /// The character device's directory in sysfs, and its inode, as a later device may reuse the name.
    node: (String, u64),
    removed: AtomicBool,
    /// An id bound to the device, since librdmacm may close a device that has none. It also receives
    /// the event for the device's removal. A context without one is ours to close.
    anchor: Option<CmId>,
}

/// A copy of an asynchronous event, which is already acknowledged.
pub enum AsyncEvent {
    /// Data reached the queue pair with this key before its handshake ended.
    FirstData(u64),
    PairFailed(u64, &'static str),
    QueueFailed(u64),
    DeviceFailed,
    Port(u8, PortChange),
    Other(&'static str),
}

impl Context {
    /// The device that `anchor` is bound to.
    pub fn of(anchor: CmId) -> io::Result<Self> {
        let raw = anchor.verbs().ok_or(io::Error::from_raw_os_error(libc::ENODEV))?;
        Self::new(sys::Handle(raw), Some(anchor))
    }

    /// Opens the device whose character device is `node`, without librdmacm.
    pub fn open(node: &str) -> io::Result<Self> {
        let mut opened = sys::with_devices(|device| {
            // SAFETY: the device is in a list that is still live, and the context keeps it.
            let open = || unsafe { sys::ibv_open_device(std::ptr::from_ref(device).cast_mut()) };
            (sys::text(&device.dev_name) == node).then(|| sys::created(open()))
        });
        Self::new(opened.pop().ok_or(io::Error::from_raw_os_error(libc::ENODEV))??, None)
    }

    fn new(raw: sys::Handle<sys::ibv_context>, anchor: Option<CmId>) -> io::Result<Self> {
        let mut context = Self { raw, node: (String::new(), 0), removed: false.into(), anchor };
        let path = sys::text(&context.device().dev_path);
        let inode = fs::metadata(&path)?.ino();
        context.node = (path, inode);
        sys::set_nonblocking(context.as_fd())?;
        Ok(context)
    }

    pub fn anchor(&self) -> Option<&CmId> {
        self.anchor.as_ref()
    }

    pub fn as_ptr(&self) -> *mut sys::ibv_context {
        self.raw.as_ptr()
    }

    /// The device's present name. libibverbs keeps the first that it saw, and udev renames devices.
    pub fn name(&self) -> String {
        sysfs::read(format!("{}/ibdev", self.node.0))
            .unwrap_or_else(|| sys::text(&self.device().name))
    }

    /// The name of its character device, such as `uverbs0`.
    pub fn node(&self) -> String {
        sys::text(&self.device().dev_name)
    }

    fn device(&self) -> &sys::ibv_device {
        // SAFETY: an open context keeps its device, which never changes.
        unsafe { &*(*self.as_ptr()).device }
    }

    pub fn is_iwarp(&self) -> bool {
        self.device().transport_type == sys::IBV_TRANSPORT_IWARP
    }

    pub fn completion_vectors(&self) -> usize {
        // SAFETY: the context is open.
        count(unsafe { (*self.as_ptr()).num_comp_vectors }).max(1)
    }

    pub fn query_port(&self, number: u8) -> io::Result<sys::ibv_port_attr> {
        let mut port = sys::ibv_port_attr::default();
        // SAFETY: the context is open. The exported `ibv_query_port` fills a prefix of the struct.
        sys::returned(unsafe {
            sys::ibv_query_port(self.as_ptr(), number, (&raw mut port).cast())
        })?;
        Ok(port)
    }

    pub fn port(&self, number: u8) -> io::Result<Port> {
        Ok(self.describe_port(number, &self.query_port(number)?))
    }

    pub fn describe_port(&self, number: u8, port: &sys::ibv_port_attr) -> Port {
        let mtu = sys::mtu_bytes(port.active_mtu);
        match u32::from(port.link_layer) {
            _ if self.is_iwarp() => Port { number, kind: "iWARP", mtu: None },
            sys::IBV_LINK_LAYER_ETHERNET => Port { number, kind: "RoCE", mtu },
            _ => Port { number, kind: "InfiniBand", mtu },
        }
    }

    pub fn query_device(&self) -> io::Result<sys::ibv_device_attr> {
        let mut limits = sys::ibv_device_attr::default();
        // SAFETY: the context is open.
        sys::returned(unsafe { sys::ibv_query_device(self.as_ptr(), &mut limits) })?;
        Ok(limits)
    }

    pub fn describe(&self, id: DeviceId, port: u8) -> io::Result<Device> {
        let (limits, kind) = (self.query_device()?, self.port(port)?.kind);
        Ok(Device {
            id,
            name: self.name(),
            kind,
            max_receive_entries: count(limits.max_sge),
            max_completions: count(limits.max_cqe),
            max_queue_depth: count(limits.max_qp_wr),
            write: true,
            // Some iWARP cards have it, but no verb reports which, or whether the peer's does.
            write_immediate: !self.is_iwarp(),
            numa_node: sysfs::number(format!("{}/device/numa_node", self.node.0)),
        })
    }

    /// Takes one asynchronous event, or fails with `WouldBlock`.
    pub fn fetch(&self) -> io::Result<AsyncEvent> {
        let mut event = sys::ibv_async_event::default();
        // SAFETY: the context is open. The event's type says which object it names, and destroying
        // that object waits for the acknowledgement. The text is a string literal for any type.
        unsafe {
            sys::succeeded(sys::ibv_get_async_event(self.as_ptr(), &mut event))?;
            let text = CStr::from_ptr(sys::ibv_event_type_str(event.event_type));
            let text = text.to_str().unwrap_or("unknown");
            let pair = || (*event.element.qp).qp_context.addr() as u64;
            let port =
                |change| AsyncEvent::Port(event.element.port_num.try_into().unwrap_or(0), change);
            let copy = match event.event_type {
                sys::IBV_EVENT_COMM_EST => AsyncEvent::FirstData(pair()),
                sys::IBV_EVENT_QP_FATAL
                | sys::IBV_EVENT_QP_REQ_ERR
                | sys::IBV_EVENT_QP_ACCESS_ERR => AsyncEvent::PairFailed(pair(), text),
                sys::IBV_EVENT_CQ_ERR => {
                    AsyncEvent::QueueFailed((*event.element.cq).cq_context.addr() as u64)
                }
                sys::IBV_EVENT_DEVICE_FATAL => AsyncEvent::DeviceFailed,
                sys::IBV_EVENT_PORT_ERR => port(PortChange::Down),
                sys::IBV_EVENT_PORT_ACTIVE => port(PortChange::Active),
                sys::IBV_EVENT_LID_CHANGE => port(PortChange::Lid),
                sys::IBV_EVENT_GID_CHANGE => port(PortChange::Gids),
                sys::IBV_EVENT_PKEY_CHANGE => port(PortChange::Partitions),
                _ => AsyncEvent::Other(text),
            };
            sys::ibv_ack_async_event(&mut event);
            Ok(copy)
        }
    }

    /// Records that the kernel has announced the device's removal.
    pub fn mark_removed(&self) {
        self.removed.store(true, Ordering::Relaxed);
    }

    /// Whether the kernel is removing the device, or has done so.
    pub fn is_removed(&self) -> bool {
        let (path, inode) = &self.node;
        self.removed.load(Ordering::Relaxed)
            || match fs::metadata(path) {
                Ok(node) => node.ino() != *inode,
                Err(error) => error.kind() == io::ErrorKind::NotFound,
            }
    }

    /// Closes the device's two descriptors by replacing them with /dev/null, so that their numbers
    /// stay valid for librdmacm to close later.
    ///
    /// Removing rxe or siw waits for every descriptor, and librdmacm closes a removed device only
    /// once it finds another.
    fn close_descriptors(&self) -> io::Result<()> {
        let null = File::open("/dev/null")?;
        // SAFETY: the anchor keeps the context allocated, so both numbers are still its own, and
        // they stay open. Later calls on it fail, as they do on any removed device.
        unsafe {
            for fd in [(*self.as_ptr()).async_fd, (*self.as_ptr()).cmd_fd] {
                nix::errno::Errno::result(libc::dup3(null.as_raw_fd(), fd, libc::O_CLOEXEC))?;
            }
        }
        Ok(())
    }
}

/// The descriptor of asynchronous events.
impl AsFd for Context {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open as long as the context.
        unsafe { BorrowedFd::borrow_raw((*self.as_ptr()).async_fd) }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if self.anchor.is_none() {
            // SAFETY: we opened it, and every object made on it holds it, so none is left.
            unsafe { sys::ibv_close_device(self.as_ptr()) };
            return;
        }
        // A device that failed but is still there keeps its descriptors: it may recover, and
        // librdmacm would then hand out this context again.
        if self.is_removed()
            && let Err(error) = self.close_descriptors()
        {
            log::warn!("cannot let go of {}: {error}; its removal waits for our exit", self.name());
        }
    }
}

fn count(value: i32) -> usize {
    value.try_into().unwrap_or(0)
}
