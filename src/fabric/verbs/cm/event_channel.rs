//! `rdma_event_channel`: where the events of every [`CmId`] arrive.

use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::{self, NonNull};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{io, slice};

use super::CmId;
use crate::fabric::verbs::sys;

pub struct EventChannel {
    raw: sys::Handle<sys::rdma_event_channel>,
    fetching: Mutex<()>,
}

/// A copy of an event. The original is already acknowledged, so no destructor can wait for it.
pub struct CmEvent {
    pub kind: sys::rdma_cm_event_type,
    /// The key of the id concerned; for a request, that of the listener.
    pub key: u64,
    /// A negative errno, or a reason code of the transport.
    pub status: i32,
    pub data: Vec<u8>,
    /// The new id of a connection request.
    pub request: Option<CmId>,
}

impl EventChannel {
    pub fn new() -> io::Result<Arc<Self>> {
        // SAFETY: the call has no preconditions.
        let raw = sys::created(unsafe { sys::rdma_create_event_channel() })?;
        let channel = Self { raw, fetching: Mutex::new(()) };
        sys::set_nonblocking(channel.as_fd())?;
        Ok(Arc::new(channel))
    }

    pub fn as_ptr(&self) -> *mut sys::rdma_event_channel {
        self.raw.as_ptr()
    }

    /// Blocks [`Self::fetch`], in which librdmacm modifies the queue pair of the event's id.
    pub fn lock(&self) -> MutexGuard<'_, ()> {
        self.fetching.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Takes one event, or fails with `WouldBlock`. A new id gets `request_key` as its key.
    pub fn fetch(self: &Arc<Self>, request_key: u64) -> io::Result<CmEvent> {
        let _guard = self.lock();
        let mut raw = ptr::null_mut();
        // SAFETY: the channel is live, and no queue pair is removed from its id while the lock is held.
        sys::succeeded(unsafe { sys::rdma_get_cm_event(self.as_ptr(), &mut raw) })?;
        // SAFETY: until it is acknowledged, the event, its data and its id stay valid. Our ids are
        // all connected ones, so `conn` is the union's field. A request's id is ours to destroy.
        unsafe {
            let sys::rdma_cm_event { id, event: kind, status, param, .. } = *raw;
            let data = match param.conn.private_data.cast::<u8>() {
                data if data.is_null() => Vec::new(),
                data => slice::from_raw_parts(data, param.conn.private_data_len.into()).to_vec(),
            };
            let key = (*id).context.addr() as u64;
            let request = (kind == sys::RDMA_CM_EVENT_CONNECT_REQUEST).then(|| {
                CmId::from_raw(self.clone(), sys::Handle(NonNull::new_unchecked(id)), request_key)
            });
            sys::rdma_ack_cm_event(raw);
            Ok(CmEvent { kind, key, status, data, request })
        }
    }
}

impl AsFd for EventChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open until the channel is destroyed.
        unsafe { BorrowedFd::borrow_raw((*self.as_ptr()).fd) }
    }
}

impl Drop for EventChannel {
    fn drop(&mut self) {
        // SAFETY: every id holds the channel, so none is left.
        unsafe { sys::rdma_destroy_event_channel(self.as_ptr()) }
    }
}
