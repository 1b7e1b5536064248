//! `ibv_qp`: the send and receive queues of one reliable connection.

use std::io;
use std::ptr;
use std::sync::{Arc, OnceLock, mpsc};

use super::cm::{CmId, Side};
use super::completion_queue::CompletionQueue;
use super::protection_domain::ProtectionDomain;
use super::sys;
use crate::fabric::{Capacity, PairObject};

/// The inline sizes to try. No verb reports a device's limit; these are the common ones.
const INLINE_SIZES: [u32; 7] = [256, 216, 128, 96, 80, 48, 0];

pub struct Pair {
    raw: sys::Handle<sys::ibv_qp>,
    pub max_inline: usize,
    /// Where the thread that drops the pair reports whether destroying it worked.
    outcome: OnceLock<mpsc::Sender<io::Result<()>>>,
    id: Option<Arc<CmId>>,
    queue: Arc<CompletionQueue>,
    _domain: Arc<ProtectionDomain>,
}

impl Pair {
    /// The queue pair of `id`, ready for receives; or without one, a pair in the state RESET. Its
    /// asynchronous events carry `key`.
    pub fn new(
        id: Option<&Arc<CmId>>,
        domain: &Arc<ProtectionDomain>,
        queue: Arc<CompletionQueue>,
        capacity: Capacity,
        key: u64,
    ) -> io::Result<Self> {
        let int = |n| u32::try_from(n).map_err(|_| io::ErrorKind::InvalidInput);
        let wanted = sys::ibv_qp_cap {
            max_send_wr: int(capacity.sends)?,
            max_recv_wr: int(capacity.receives)?,
            max_send_sge: 1,
            max_recv_sge: int(capacity.receive_entries)?,
            max_inline_data: 0,
        };
        let create = |max_inline_data| {
            let mut attr = sys::ibv_qp_init_attr {
                qp_context: sys::context_of(key),
                send_cq: queue.as_ptr(),
                recv_cq: queue.as_ptr(),
                cap: sys::ibv_qp_cap { max_inline_data, ..wanted },
                qp_type: sys::IBV_QPT_RC,
                ..Default::default()
            };
            let Some(id) = id else {
                // SAFETY: the domain and the queue are live, and kept by the pair.
                let raw = unsafe { sys::ibv_create_qp(domain.as_ptr(), &mut attr) };
                return Ok((sys::created(raw)?, attr.cap));
            };
            let _guard = id.channel().lock();
            // SAFETY: all three are live and kept by the pair. The call refuses an id that has a
            // pair already, or another device than the domain.
            unsafe {
                sys::succeeded(sys::rdma_create_qp(id.as_ptr(), domain.as_ptr(), &mut attr))?;
                Ok((sys::created((*id.as_ptr()).qp)?, attr.cap))
            }
        };
        let mut made: io::Result<_> = Err(io::ErrorKind::InvalidInput.into());
        for size in INLINE_SIZES {
            made = made.or_else(|_| create(size));
        }
        let (raw, granted) = made?;
        let max_inline = granted.max_inline_data as usize;
        let (id, _domain) = (id.cloned(), domain.clone());
        let pair = Self { raw, max_inline, outcome: OnceLock::new(), id, queue, _domain };
        let enough = granted.max_send_wr >= wanted.max_send_wr
            && granted.max_recv_wr >= wanted.max_recv_wr
            && granted.max_recv_sge >= wanted.max_recv_sge;
        if enough { Ok(pair) } else { Err(io::Error::other("the device granted smaller queues")) }
    }

    pub fn as_ptr(&self) -> *mut sys::ibv_qp {
        self.raw.as_ptr()
    }

    pub fn reports_to(&self, queue: &Arc<CompletionQueue>) -> bool {
        Arc::ptr_eq(&self.queue, queue)
    }

    pub fn number(&self) -> u32 {
        // SAFETY: the pair is live, and its number never changes.
        unsafe { (*self.as_ptr()).qp_num }
    }

    /// Connects or accepts through rdma_cm.
    pub fn handshake(&self, side: Side, data: &[u8]) -> io::Result<()> {
        let id = self.id.as_ref().ok_or(io::ErrorKind::Unsupported)?;
        // SAFETY: this is the id's queue pair.
        unsafe { id.handshake(side, data) }
    }

    /// Sets the attributes that `mask` names.
    pub fn modify(&self, (mut attr, mask): (sys::ibv_qp_attr, u32)) -> io::Result<()> {
        // SAFETY: the pair is live, and the attributes hold no pointer.
        sys::returned(unsafe { sys::ibv_modify_qp(self.as_ptr(), &mut attr, mask.cast_signed()) })
    }

    /// Moves the pair to the error state, in which it touches no buffer and flushes its work. That
    /// is valid from any state.
    pub fn set_error_state(&self) -> io::Result<()> {
        let attr = sys::ibv_qp_attr { qp_state: sys::IBV_QPS_ERR, ..Default::default() };
        match self.modify((attr, sys::IBV_QP_STATE)) {
            // The device is gone, and does no more work.
            Err(error) if error.raw_os_error() == Some(libc::EIO) => Ok(()),
            result => result,
        }
    }
}

impl Drop for Pair {
    fn drop(&mut self) {
        // The two steps of `rdma_destroy_qp` are kept apart, because the second can take seconds
        // on iWARP and must not hold up events.
        if let Some(id) = &self.id {
            let _guard = id.channel().lock();
            // SAFETY: the id is live, and the lock keeps librdmacm from reading it.
            unsafe { (*id.as_ptr()).qp = ptr::null_mut() };
        }
        // SAFETY: nothing refers to the pair any more. Events are acknowledged when fetched.
        let result = unsafe { sys::ibv_destroy_qp(self.as_ptr()) };
        match self.outcome.get() {
            Some(outcome) => _ = outcome.send(sys::ended(result)),
            None => sys::destroyed("a queue pair", result),
        }
    }
}

/// A lane's reference to a pair. The thread of an unfinished handshake may hold another, and then
/// destroys the pair when the handshake ends.
impl PairObject for Arc<Pair> {
    fn destroy(self: Box<Self>, outcome: mpsc::Sender<io::Result<()>>) {
        self.outcome.get_or_init(|| outcome);
    }
}
