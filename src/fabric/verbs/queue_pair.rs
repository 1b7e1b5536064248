//! `ibv_qp`: the send and receive queues of one reliable connection.

use std::io;
use std::ptr;
use std::sync::Arc;

use super::cm_id::{CmId, Side, context_of};
use super::completion_queue::CompletionQueue;
use super::protection_domain::ProtectionDomain;
use super::sys;
use crate::fabric::{Capacity, PairObject};

/// The inline sizes to try. No verb reports a device's limit; these are the common ones.
const INLINE_SIZES: [u32; 7] = [256, 216, 128, 96, 80, 48, 0];

pub struct Pair {
    raw: sys::Handle<sys::ibv_qp>,
    pub max_inline: usize,
    /// Set by [`Self::destroy`], after which the pair is only dropped.
    destroyed: bool,
    id: Arc<CmId>,
    queue: Arc<CompletionQueue>,
    _domain: Arc<ProtectionDomain>,
}

impl Pair {
    /// The queue pair of `id`, ready for receives. Its asynchronous events carry `key`.
    pub fn new(
        id: &Arc<CmId>,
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
                qp_context: context_of(key),
                send_cq: queue.as_ptr(),
                recv_cq: queue.as_ptr(),
                cap: sys::ibv_qp_cap { max_inline_data, ..wanted },
                qp_type: sys::IBV_QPT_RC,
                ..Default::default()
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
        let (id, _domain) = (id.clone(), domain.clone());
        let pair = Self { raw, max_inline, destroyed: false, id, queue, _domain };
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

    pub fn handshake(&self, side: Side, data: &[u8]) -> io::Result<()> {
        // SAFETY: this is the id's queue pair.
        unsafe { self.id.handshake(side, data) }
    }

    /// Moves the pair to the error state, in which it touches no buffer.
    fn set_error_state(&self) -> io::Result<()> {
        let mut attr = sys::ibv_qp_attr { qp_state: sys::IBV_QPS_ERR, ..Default::default() };
        let mask = sys::IBV_QP_STATE.cast_signed();
        // SAFETY: the pair is live. The transition is valid from any state, unless the device is gone.
        sys::ended(unsafe { sys::ibv_modify_qp(self.as_ptr(), &mut attr, mask) })
    }

    fn destroy(&mut self) -> io::Result<()> {
        if std::mem::replace(&mut self.destroyed, true) {
            return Ok(());
        }
        // These are the two steps of `rdma_destroy_qp`, kept apart because the second can take seconds
        // on iWARP and must not hold up events.
        let guard = self.id.channel().lock();
        // SAFETY: the id is live, and the lock keeps librdmacm from reading it.
        unsafe { (*self.id.as_ptr()).qp = ptr::null_mut() };
        drop(guard);
        // SAFETY: nothing refers to the pair any more. Events are acknowledged when fetched.
        sys::ended(unsafe { sys::ibv_destroy_qp(self.as_ptr()) })
    }
}

impl Drop for Pair {
    fn drop(&mut self) {
        if let Err(error) = self.destroy() {
            log::warn!("cannot destroy a queue pair: {error}");
        }
    }
}

/// A lane's reference to a pair. The thread of an unfinished iWARP handshake may hold another.
impl PairObject for Arc<Pair> {
    fn destroy(self: Box<Self>) -> io::Result<()> {
        match Arc::try_unwrap(*self) {
            Ok(mut pair) => pair.destroy(),
            Err(shared) => shared.set_error_state(),
        }
    }
}
