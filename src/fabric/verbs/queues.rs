//! The data path: posting and polling, with no allocation.

use std::io;
use std::os::fd::BorrowedFd;
use std::ptr;
use std::sync::Arc;

use super::completion_queue::CompletionQueue;
use super::queue_pair::Pair;
use super::sys;
use crate::buffer::Sge;
use crate::fabric::{
    Completion, MAX_CHAIN, PostError, QueuePair, Queues, ReceiveRequest, SendOp, SendRequest,
};

/// Completions taken from the provider in one call.
const POLL_BATCH: usize = 64;

// Scatter lists go to the provider as they are.
const _: () = {
    use std::mem::offset_of;
    assert!(size_of::<Sge>() == size_of::<sys::ibv_sge>());
    assert!(offset_of!(Sge, length) == offset_of!(sys::ibv_sge, length));
    assert!(offset_of!(Sge, lkey) == offset_of!(sys::ibv_sge, lkey));
};

pub struct VerbsQueues {
    pairs: Vec<Option<Arc<Pair>>>,
    queue: Arc<CompletionQueue>,
    iwarp: bool,
    sends: [sys::ibv_send_wr; MAX_CHAIN],
    receives: [sys::ibv_recv_wr; MAX_CHAIN],
    polled: [sys::ibv_wc; POLL_BATCH],
}

// SAFETY: the pointers in the work requests are set before each post, and not used after it.
unsafe impl Send for VerbsQueues {}

impl VerbsQueues {
    pub fn new(queue: Arc<CompletionQueue>, iwarp: bool) -> Self {
        Self {
            pairs: Vec::new(),
            queue,
            iwarp,
            sends: [Default::default(); MAX_CHAIN],
            receives: [Default::default(); MAX_CHAIN],
            polled: [Default::default(); POLL_BATCH],
        }
    }

    fn pair(&self, index: usize) -> *mut sys::ibv_qp {
        self.pairs[index].as_ref().expect("a pair was adopted there").as_ptr()
    }
}

// SAFETY: these are the guarantees of an RC queue pair, with the one exception that
// `max_unsignalled_len` handles.
unsafe impl Queues for VerbsQueues {
    /// Soft-iWARP passes an unsignalled send of a page or more to TCP without copying it, and later
    /// sends complete while TCP still refers to it. Reusing the buffer then would corrupt the data.
    fn max_unsignalled_len(&self) -> usize {
        if self.iwarp { 4095 } else { usize::MAX }
    }

    /// No verb tells which providers need it.
    fn must_flush(&self) -> bool {
        true
    }

    fn adopt(&mut self, index: usize, pair: QueuePair) {
        let pair: Arc<Pair> = *pair.downcast();
        // In another completion queue, its `wr_id`s would free the buffers of another pair.
        assert!(pair.reports_to(&self.queue), "the pair was created for these queues");
        self.pairs.resize_with(self.pairs.len().max(index + 1), || None);
        assert!(self.pairs[index].replace(pair).is_none(), "the index is unused");
    }

    fn release(&mut self, index: usize) -> QueuePair {
        self.pairs[index].take().expect("a pair was adopted there").into()
    }

    unsafe fn post_send(&mut self, index: usize, sends: &[SendRequest]) -> Result<(), PostError> {
        let pair = self.pair(index);
        let chain = &mut self.sends[..sends.len()];
        for (request, send) in chain.iter_mut().zip(sends) {
            fill_send(request, send);
        }
        // SAFETY: the pair is live, the requests point into `sends`, and the caller guarantees
        // that the memory is valid.
        unsafe {
            post(
                chain,
                |request, next| (*request).next = next,
                |first, bad| sys::ibv_post_send(pair, first, bad),
            )
        }
    }

    unsafe fn post_receive(
        &mut self,
        index: usize,
        receives: &[ReceiveRequest],
    ) -> Result<(), PostError> {
        let pair = self.pair(index);
        let chain = &mut self.receives[..receives.len()];
        for (request, receive) in chain.iter_mut().zip(receives) {
            debug_assert!(receive.entries.iter().all(|entry| entry.length > 0));
            request.wr_id = receive.wr_id;
            request.sg_list = receive.entries.as_ptr().cast_mut().cast();
            request.num_sge = receive.entries.len().try_into().unwrap_or(i32::MAX);
        }
        // SAFETY: the pair is live, the requests point into `receives`, and the caller guarantees
        // that the memory is valid.
        unsafe {
            post(
                chain,
                |request, next| (*request).next = next,
                |first, bad| sys::ibv_post_recv(pair, first, bad),
            )
        }
    }

    fn poll(&mut self, into: &mut Vec<Completion>, mut max: usize) -> io::Result<()> {
        while max > 0 {
            let asked = max.min(POLL_BATCH);
            let found = self.queue.poll(&mut self.polled[..asked])?;
            into.extend(found.iter().map(completion));
            if found.len() < asked {
                break;
            }
            max -= asked;
        }
        Ok(())
    }

    fn arm(&mut self) -> io::Result<()> {
        self.queue.arm()
    }

    fn acknowledge(&mut self) {
        self.queue.acknowledge();
    }

    fn fd(&self) -> BorrowedFd<'_> {
        self.queue.fd()
    }

    fn moderate(&mut self, count: u16, micros: u16) -> bool {
        self.queue.moderate(count, micros).is_ok()
    }
}

impl From<Arc<Pair>> for QueuePair {
    fn from(pair: Arc<Pair>) -> Self {
        Self { max_inline: pair.max_inline, object: Box::new(pair) }
    }
}

#[inline]
fn fill_send(request: &mut sys::ibv_send_wr, send: &SendRequest) {
    request.wr_id = send.wr_id;
    request.sg_list = (&raw const send.data).cast_mut().cast();
    // mlx5 reads an entry of length zero as 2 GiB.
    request.num_sge = (send.data.length > 0).into();
    request.send_flags = if send.signalled { sys::IBV_SEND_SIGNALED } else { 0 }
        | if send.inline { sys::IBV_SEND_INLINE } else { 0 };
    request.opcode = match send.op {
        SendOp::Send => sys::IBV_WR_SEND,
        SendOp::Write { addr, rkey, immediate } => {
            request.wr.rdma.remote_addr = addr;
            request.wr.rdma.rkey = rkey;
            request.__bindgen_anon_1.imm_data = immediate.unwrap_or(0).to_be();
            immediate.map_or(sys::IBV_WR_RDMA_WRITE, |_| sys::IBV_WR_RDMA_WRITE_WITH_IMM)
        }
    };
}

/// Links `chain` with `link`, and passes it to `call`, which reports the first failed request.
#[inline]
fn post<W>(
    chain: &mut [W],
    link: impl Fn(*mut W, *mut W),
    call: impl FnOnce(*mut W, *mut *mut W) -> i32,
) -> Result<(), PostError> {
    let (first, len) = (chain.as_mut_ptr(), chain.len());
    if len == 0 {
        return Ok(());
    }
    for i in 1..len {
        link(first.wrapping_add(i - 1), first.wrapping_add(i));
    }
    link(first.wrapping_add(len - 1), ptr::null_mut());
    let mut bad = ptr::null_mut();
    sys::returned(call(first, &mut bad)).map_err(|source| {
        // When only the doorbell fails, rxe and siw report no bad request: all are in the queue.
        let posted = bad.addr().checked_sub(first.addr()).map_or(len, |at| at / size_of::<W>());
        PostError { posted, source }
    })
}

#[inline]
fn completion(wc: &sys::ibv_wc) -> Completion {
    let error = (wc.status != sys::IBV_WC_SUCCESS).then(|| sys::cause(wc.status));
    let mut completion =
        Completion { wr_id: wc.wr_id, error, vendor_code: 0, byte_len: 0, immediate: None };
    // The opcode decides, since mlx5 also flags the sender's completion as having immediate data.
    match wc.opcode {
        _ if error.is_some() => completion.vendor_code = wc.vendor_err,
        sys::IBV_WC_RECV => completion.byte_len = wc.byte_len,
        sys::IBV_WC_RECV_RDMA_WITH_IMM => {
            // SAFETY: both fields of the union are plain 32-bit integers.
            completion.immediate = Some(u32::from_be(unsafe { wc.__bindgen_anon_1.imm_data }));
        }
        _ => {}
    }
    completion
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_is_shown_with_the_cards_own_code() {
        let status = sys::IBV_WC_RETRY_EXC_ERR;
        let found = completion(&sys::ibv_wc { status, vendor_err: 0x81, ..Default::default() });
        let (cause, vendor_code) = (found.error.unwrap(), found.vendor_code);
        let text = crate::fabric::Failed { cause, vendor_code }.to_string();
        assert!(text.ends_with("retry limit (vendor error 0x81)"), "{text}");
    }

    /// Posts a chain of three to a provider that returns `result` and blames request `blamed`.
    fn post_three(result: i32, blamed: Option<usize>) -> Result<(), PostError> {
        let mut chain = [0_u64; 3];
        post(
            &mut chain,
            |_, _| {},
            |first, bad| {
                // SAFETY: `bad` points to a local of `post`.
                unsafe { *bad = blamed.map_or(ptr::null_mut(), |i| first.wrapping_add(i)) };
                result
            },
        )
    }

    #[test]
    fn a_failed_post_says_how_much_went_in() {
        assert!(post_three(0, None).is_ok());
        for (result, blamed, posted) in [(12, Some(0), 0), (-12, Some(2), 2), (12, None, 3)] {
            let error = post_three(result, blamed).unwrap_err();
            assert_eq!((error.posted, error.source.raw_os_error()), (posted, Some(12)));
        }
    }

    #[test]
    fn an_empty_send_has_no_entry() {
        let (op, data) = (SendOp::Send, Sge::default());
        let mut request = sys::ibv_send_wr { num_sge: 1, ..Default::default() };
        fill_send(
            &mut request,
            &SendRequest { wr_id: 1, op, data, signalled: true, inline: false },
        );
        assert_eq!(request.num_sge, 0);
    }

    #[test]
    fn only_a_successful_receive_has_immediate_data() {
        let immediate = |opcode, status| {
            let mut wc = sys::ibv_wc { opcode, status, ..Default::default() };
            wc.wc_flags = sys::IBV_WC_WITH_IMM;
            wc.__bindgen_anon_1.imm_data = 7_u32.to_be();
            completion(&wc).immediate
        };
        assert_eq!(immediate(sys::IBV_WC_RECV_RDMA_WITH_IMM, sys::IBV_WC_SUCCESS), Some(7));
        assert_eq!(immediate(sys::IBV_WC_RECV_RDMA_WITH_IMM, sys::IBV_WC_WR_FLUSH_ERR), None);
        assert_eq!(immediate(sys::IBV_WC_RDMA_WRITE, sys::IBV_WC_SUCCESS), None);
    }
}
