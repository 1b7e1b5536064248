//! One end of a connection, worked by hand: a queue pair and slots of registered memory.

use std::sync::Arc;

use rctun::buffer::{CAPACITY, Region, Sge};
use rctun::fabric::{
    Capacity, Completion, ConnId, Device, Fabric, PostError, Queues, ReceiveRequest, Registration,
    SendOp, SendRequest,
};

/// Work requests in each queue. Slots below this are for receives, the next as many for sends.
pub const DEPTH: usize = 32;
/// A slot's size, which leaves room for a message that is too long for a daemon.
pub const SLOT: usize = 2 * CAPACITY;

pub struct Endpoint {
    pub id: ConnId,
    pub queues: Box<dyn Queues>,
    pub memory: Registration,
    pub max_inline: usize,
    entries: usize,
}

impl Endpoint {
    pub fn new(fabric: &mut dyn Fabric, id: ConnId, device: &Device, completions: usize) -> Self {
        let region = Arc::new(Region::new(2 * DEPTH * SLOT).unwrap());
        let memory = Registration::local(fabric, device.id, region).unwrap();
        let (queues_id, mut queues) = fabric.create_queues(device.id, completions, 0).unwrap();
        let entries = device.max_receive_entries.min(3);
        let capacity = Capacity { sends: DEPTH, receives: DEPTH, receive_entries: entries };
        let pair = fabric.create_pair(id, queues_id, capacity).unwrap();
        let max_inline = pair.max_inline;
        queues.adopt(0, pair);
        Self { id, queues, memory, max_inline, entries }
    }

    pub fn entry(&self, slot: usize, len: usize) -> Sge {
        assert!(slot < 2 * DEPTH && len <= SLOT);
        Sge::new(self.memory.region().addr() + (slot * SLOT) as u64, len, self.memory.lkey)
    }

    pub fn write(&mut self, slot: usize, bytes: &[u8]) {
        // SAFETY: the entry lies in the region, and no other thread of a test uses this slot.
        unsafe { self.entry(slot, bytes.len()).as_ptr().copy_from(bytes.as_ptr(), bytes.len()) }
    }

    /// A slot as a scatter list of [`CAPACITY`] bytes, with uneven entries and gaps between them.
    fn scatter(&self, slot: usize) -> arrayvec::ArrayVec<Sge, 3> {
        let lengths = [&[CAPACITY][..], &[9, CAPACITY - 9], &[9, 5000, CAPACITY - 5009]];
        let mut next = self.entry(slot, 0);
        let cut = |&len: &usize| {
            next = Sge::new(next.addr + u64::from(next.length) + 8, len, next.lkey);
            next
        };
        lengths[self.entries - 1].iter().map(cut).collect()
    }

    /// The message that a completion of [`Self::receive`] announces.
    pub fn message(&self, completion: &Completion) -> Vec<u8> {
        assert_eq!(completion.error, None);
        let list = self.scatter(completion.wr_id.try_into().unwrap());
        // SAFETY: the entries lie in the region, and their receive has completed.
        let bytes = |e: &Sge| unsafe { std::slice::from_raw_parts(e.as_ptr(), e.length as usize) };
        list.iter().map(bytes).collect::<Vec<_>>().concat()[..completion.byte_len as usize].into()
    }

    /// Posts a slot as a receive whose id is the slot's number.
    pub fn receive(&mut self, slot: usize) {
        let entries = self.scatter(slot);
        self.post_receive(slot as u64, &entries).unwrap();
    }

    pub fn post_receive(&mut self, wr_id: u64, entries: &[Sge]) -> Result<(), PostError> {
        // SAFETY: tests post this endpoint's memory, which outlives the pair. They break the
        // other rules only on the memory fabric, which checks them before it acts.
        unsafe { self.queues.post_receive(0, &[ReceiveRequest { wr_id, entries }]) }
    }

    /// Fills send slot `n`, and returns a signalled request whose id is the slot's number.
    pub fn request(&mut self, n: usize, bytes: &[u8]) -> SendRequest {
        let slot = DEPTH + n % DEPTH;
        self.write(slot, bytes);
        let data = self.entry(slot, bytes.len());
        SendRequest { wr_id: slot as u64, op: SendOp::Send, data, signalled: true, inline: false }
    }

    pub fn post(&mut self, sends: &[SendRequest]) -> Result<(), PostError> {
        // SAFETY: as in `post_receive`.
        unsafe { self.queues.post_send(0, sends) }
    }

    pub fn send(&mut self, n: usize, bytes: &[u8]) {
        let request = self.request(n, bytes);
        self.post(&[request]).unwrap();
    }

    pub fn poll(&mut self) -> Vec<Completion> {
        let mut completions = Vec::new();
        self.queues.poll(&mut completions, 4 * DEPTH).unwrap();
        completions
    }

    /// Destroys everything in the order that a fabric asks for.
    pub fn close(self, fabric: &mut dyn Fabric) {
        let id = self.id;
        drop(self);
        fabric.close(id);
    }
}
