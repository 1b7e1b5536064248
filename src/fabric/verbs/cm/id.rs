//! `rdma_cm_id`: a listener, or one end of a connection.

use std::ffi::c_int;
use std::io;
use std::net::SocketAddr;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use nix::sys::socket::{SockaddrLike, SockaddrStorage};

use super::event_channel::EventChannel;
use crate::config::FabricSettings;
use crate::fabric::verbs::RETRIES;
use crate::fabric::verbs::sys::{self, context_of};
use crate::fabric::{MAX_ACCEPT_DATA, MAX_CONNECT_DATA, MAX_REJECT_DATA};

/// For each of the two steps of resolution.
const RESOLVE_TIMEOUT_MS: c_int = 2000;
/// The kernel's default maximum. It drops the requests that do not fit.
const BACKLOG: c_int = 1024;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Side {
    Connecting,
    Accepting,
}

pub struct CmId {
    raw: sys::Handle<sys::rdma_cm_id>,
    channel: Arc<EventChannel>,
}

impl CmId {
    /// A new id, whose events carry `key`.
    pub fn new(channel: &Arc<EventChannel>, key: u64) -> io::Result<Self> {
        let (mut raw, context) = (ptr::null_mut(), context_of(key));
        // SAFETY: the channel is live.
        sys::succeeded(unsafe {
            sys::rdma_create_id(channel.as_ptr(), &mut raw, context, sys::RDMA_PS_TCP)
        })?;
        Ok(Self { raw: sys::created(raw)?, channel: channel.clone() })
    }

    /// # Safety
    /// `raw` must be a live id on `channel` that nothing else owns.
    pub unsafe fn from_raw(
        channel: Arc<EventChannel>,
        raw: sys::Handle<sys::rdma_cm_id>,
        key: u64,
    ) -> Self {
        // SAFETY: the id is live, and this field is the application's.
        unsafe { (*raw.as_ptr()).context = context_of(key) };
        Self { raw, channel }
    }

    pub fn as_ptr(&self) -> *mut sys::rdma_cm_id {
        self.raw.as_ptr()
    }

    pub fn channel(&self) -> &Arc<EventChannel> {
        &self.channel
    }

    /// The device that the id is bound to. librdmacm keeps it open while the id lives.
    pub fn verbs(&self) -> Option<NonNull<sys::ibv_context>> {
        // SAFETY: the id is live.
        NonNull::new(unsafe { (*self.as_ptr()).verbs })
    }

    pub fn port(&self) -> u8 {
        // SAFETY: the id is live.
        unsafe { (*self.as_ptr()).port_num }
    }

    /// The key that its events carry.
    pub fn key(&self) -> u64 {
        // SAFETY: the id is live.
        unsafe { (*self.as_ptr()).context.addr() as u64 }
    }

    /// The MTU of its path, once it has one. On a request that is the caller's choice.
    pub fn path_mtu(&self) -> Option<u16> {
        // SAFETY: the id is live, and has at least one record where it counts any.
        let record = unsafe {
            let route = &(*self.as_ptr()).route;
            route.path_rec.as_ref().filter(|_| route.num_paths > 0)?
        };
        sys::mtu_bytes(record.mtu.into())
    }

    /// The local and the remote address, once both are known.
    pub fn addresses(&self) -> Option<(SocketAddr, SocketAddr)> {
        // SAFETY: the id is live, and each union is a `sockaddr_storage` that started as zeros.
        let (local, remote) = unsafe {
            let pair = &raw const (*self.as_ptr()).route.addr;
            (
                SockaddrStorage::from_raw((&raw const (*pair).__bindgen_anon_1).cast(), None)?,
                SockaddrStorage::from_raw((&raw const (*pair).__bindgen_anon_2).cast(), None)?,
            )
        };
        let convert = |address: SockaddrStorage| {
            let v4 = address.as_sockaddr_in().map(|&v4| SocketAddr::from(v4));
            v4.or_else(|| address.as_sockaddr_in6().map(|&v6| v6.into()))
        };
        convert(local).zip(convert(remote))
    }

    pub fn bind(&self, address: SocketAddr) -> io::Result<()> {
        let address = SockaddrStorage::from(address);
        // SAFETY: the id is live, and the address is only read.
        sys::succeeded(unsafe { sys::rdma_bind_addr(self.as_ptr(), sockaddr(&address)) })
    }

    pub fn listen(&self) -> io::Result<()> {
        // SAFETY: the id is live.
        sys::succeeded(unsafe { sys::rdma_listen(self.as_ptr(), BACKLOG) })
    }

    /// Sets the traffic class and the ACK timeout. Call it before resolving a route or accepting.
    pub fn set_options(&self, settings: &FabricSettings) -> io::Result<()> {
        settings.tos.map_or(Ok(()), |tos| self.set_option(sys::RDMA_OPTION_ID_TOS, tos))?;
        match self.set_option(sys::RDMA_OPTION_ID_ACK_TIMEOUT, settings.ack_timeout) {
            // A kernel without the option takes the timeout from the path.
            Err(error) if error.raw_os_error() == Some(libc::ENOSYS) => Ok(()),
            result => result,
        }
    }

    fn set_option(&self, name: u32, mut value: u8) -> io::Result<()> {
        let (level, name) = (sys::RDMA_OPTION_ID.cast_signed(), name.cast_signed());
        // SAFETY: the id is live, and the value is one byte long.
        sys::succeeded(unsafe {
            sys::rdma_set_option(self.as_ptr(), level, name, (&raw mut value).cast(), 1)
        })
    }

    /// The id must be bound to a device. For one that finds none, a librdmacm from before 2025
    /// follows a null pointer while it fetches the event.
    pub fn resolve_address(&self, remote: SocketAddr) -> io::Result<()> {
        self.verbs().ok_or(io::ErrorKind::NotConnected)?;
        let remote = SockaddrStorage::from(remote);
        // SAFETY: the id is live, the address is only read, and the source is optional.
        sys::succeeded(unsafe {
            let source = ptr::null_mut();
            sys::rdma_resolve_addr(self.as_ptr(), source, sockaddr(&remote), RESOLVE_TIMEOUT_MS)
        })
    }

    pub fn resolve_route(&self) -> io::Result<()> {
        self.verbs().ok_or(io::ErrorKind::NotConnected)?;
        // SAFETY: the id is live, and has the device that the call looks at.
        sys::succeeded(unsafe { sys::rdma_resolve_route(self.as_ptr(), RESOLVE_TIMEOUT_MS) })
    }

    /// Whether the caller has given up on this request. The kernel then has no attributes for its pair.
    pub fn is_withdrawn(&self) -> bool {
        let mut attr = sys::ibv_qp_attr { qp_state: sys::IBV_QPS_INIT, ..Default::default() };
        // SAFETY: the id is live, and the call only fills the attributes and the mask.
        sys::succeeded(unsafe { sys::rdma_init_qp_attr(self.as_ptr(), &mut attr, &mut 0) })
            .is_err_and(|error| error.raw_os_error() == Some(libc::EINVAL))
    }

    /// Calls `rdma_connect` or `rdma_accept`.
    ///
    /// # Safety
    /// The id must have a queue pair throughout the call.
    pub unsafe fn handshake(&self, side: Side, data: &[u8]) -> io::Result<()> {
        let max_len = if side == Side::Connecting { MAX_CONNECT_DATA } else { MAX_ACCEPT_DATA };
        let mut parameters = sys::rdma_conn_param {
            private_data: data.as_ptr().cast(),
            private_data_len: data_len(data, max_len)?,
            // No RDMA READ and no atomics, in either direction.
            responder_resources: 0,
            initiator_depth: 0,
            retry_count: RETRIES,
            // Credits guarantee a receive for every send, so a retry would only hide a bug.
            rnr_retry_count: 0,
            ..Default::default()
        };
        // SAFETY: the id and its queue pair are live, and the data is copied.
        sys::succeeded(unsafe {
            match side {
                Side::Connecting => sys::rdma_connect(self.as_ptr(), &mut parameters),
                Side::Accepting => sys::rdma_accept(self.as_ptr(), &mut parameters),
            }
        })
    }

    pub fn reject(&self, data: &[u8]) -> io::Result<()> {
        let len = data_len(data, MAX_REJECT_DATA)?;
        // SAFETY: the id is live, and the data is copied.
        sys::succeeded(unsafe { sys::rdma_reject(self.as_ptr(), data.as_ptr().cast(), len) })
    }

    /// Tells rdma_cm that data has arrived, in case the handshake's last message was lost. Usually
    /// that message was only late, and the call fails.
    pub fn notify_established(&self) {
        // SAFETY: the id is live.
        unsafe { sys::rdma_notify(self.as_ptr(), sys::IBV_EVENT_COMM_EST) };
    }

    /// Starts a disconnect, or replies to the peer's. It fails only if the connection has ended.
    pub fn disconnect(&self) {
        let _guard = self.channel.lock();
        // SAFETY: the id is live, and the lock keeps its queue pair, if it still has one.
        unsafe { sys::rdma_disconnect(self.as_ptr()) };
    }
}

impl Drop for CmId {
    fn drop(&mut self) {
        // SAFETY: a queue pair holds its id, so it is gone. Events are acknowledged when fetched.
        unsafe { sys::rdma_destroy_id(self.as_ptr()) };
    }
}

fn sockaddr(address: &SockaddrStorage) -> *mut sys::sockaddr {
    address.as_ptr().cast_mut().cast()
}

fn data_len(data: &[u8], max_len: usize) -> io::Result<u8> {
    let len = u8::try_from(data.len()).ok().filter(|_| data.len() <= max_len);
    len.ok_or_else(|| io::Error::from_raw_os_error(libc::EMSGSIZE))
}
