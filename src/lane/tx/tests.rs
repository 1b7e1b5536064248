//! [`TxQueues`] on a virtual clock.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::flows::QUANTUM;
use super::packet::Usage;
use super::queues::Request;
use super::store::CELLS;
use super::{FlowKey, Message, TxQueues};
use crate::buffer::TxBuffer;
use crate::lane::Plane;
use crate::lane::conn::ConnIndex;
use crate::lane::counters::{LaneCounters, Load, PeerCounters, Reason};
use crate::link::wire::{self, FIRST_FRAME, FULL_MESSAGE, HEADER_LEN, LENGTH_LEN};
use crate::packet::OFFLOAD_LEN;

const MILLISECOND: Duration = Duration::from_millis(1);
const CONNS: usize = 3;
const SMALLEST: usize = 40;
const LARGEST: usize = 65_520;
const ANY: Request = Request {
    sparse_only: false,
    may_be_shared: true,
    copies_shared: false,
    idle: true,
    round_trip: Duration::ZERO,
};

/// What the tests put into a packet, and read back from it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Sample {
    flow: u8,
    serial: u32,
    len: usize,
    ecn: u8,
}

impl Sample {
    /// An IPv6 header's first bytes, the flow and the serial number, then filling.
    fn write(self, buffer: &mut TxBuffer) -> (usize, Load) {
        let (prefix, frame) = buffer.bytes_mut()[HEADER_LEN..].split_at_mut(LENGTH_LEN);
        prefix.copy_from_slice(&wire::frame_prefix(OFFLOAD_LEN + self.len).to_bytes());
        let packet = &mut frame[OFFLOAD_LEN..][..self.len];
        packet.fill(self.serial.to_le_bytes()[0]);
        packet[..3].copy_from_slice(&[0x60, self.ecn << 4, self.flow]);
        packet[3..7].copy_from_slice(&self.serial.to_le_bytes());
        (FIRST_FRAME + OFFLOAD_LEN + self.len, Load { packets: 1, bytes: self.len })
    }

    fn all_in(message: &Message) -> Vec<Self> {
        let (mut rest, mut all) = (&message.buffer.bytes()[HEADER_LEN..message.len], Vec::new());
        while let Some((prefix, more)) = rest.split_first_chunk() {
            let (frame, more) = more.split_at(u16::from_le_bytes(*prefix).into());
            let packet = &frame[OFFLOAD_LEN..];
            assert!(packet[7..] == vec![packet[3]; packet.len() - 7], "a packet was changed");
            let serial = u32::from_le_bytes(*packet[3..].first_chunk().unwrap());
            all.push(Self { flow: packet[2], serial, len: packet.len(), ecn: packet[1] >> 4 });
            rest = more;
        }
        let bytes = all.iter().map(|sample| sample.len).sum();
        assert_eq!((message.load.packets, message.load.bytes), (all.len(), bytes));
        all
    }
}

fn index(conn: usize) -> ConnIndex {
    slotmap::KeyData::from_ffi(conn as u64).into()
}

struct Rig {
    tx: TxQueues,
    buffer: TxBuffer,
    peers: [Arc<PeerCounters>; CONNS],
    now: Instant,
    serial: u32,
    ecn: u8,
}

impl Rig {
    fn new(buffers: usize, packing: bool) -> Self {
        let mut tx =
            TxQueues::new(buffers, packing, Plane::Ip, Arc::<LaneCounters>::default()).unwrap();
        let peers: [Arc<PeerCounters>; CONNS] = Default::default();
        peers.iter().enumerate().for_each(|(conn, peer)| tx.open(index(conn), peer.clone()));
        let buffer = tx.pool_mut().take().unwrap();
        Self { tx, buffer, peers, now: Instant::now(), serial: 0, ecn: 0 }
    }

    fn fill_buffer(&mut self, flow: u8, len: usize) -> (usize, Load) {
        self.serial += 1;
        Sample { flow, serial: self.serial, len, ecn: self.ecn }.write(&mut self.buffer)
    }

    fn enqueue(&mut self, conn: usize, flow: u8, len: usize, count: usize) {
        for _ in 0..count {
            let (len, load) = self.fill_buffer(flow, len);
            self.tx.enqueue(
                index(conn),
                FlowKey::new(flow.into()),
                &mut self.buffer,
                len,
                load,
                self.now,
            );
        }
    }

    /// Returns whether there was a buffer for it.
    fn broadcast(&mut self, flow: u8, len: usize) -> bool {
        let (len, load) = self.fill_buffer(flow, len);
        let Some(buffer) = self.tx.swap(&mut self.buffer) else { return false };
        let message = Message { buffer, len, load, shared: true };
        for conn in 0..CONNS {
            self.tx.enqueue_shared(index(conn), FlowKey::new(flow.into()), &message, self.now);
        }
        self.tx.pool_mut().release(message.buffer);
        true
    }

    fn post(&mut self, conn: usize, request: Request) -> Option<Message> {
        let message = self.tx.dequeue(index(conn), request, self.now)?;
        self.tx.pool_mut().count_send(&message.buffer);
        Some(message)
    }

    fn complete(&mut self, message: Message) -> Vec<Sample> {
        let samples = Sample::all_in(&message);
        self.tx.pool_mut().release_sent(message.buffer);
        samples
    }

    /// The packets of a connection's next message.
    fn send(&mut self, conn: usize, request: Request) -> Vec<Sample> {
        self.post(conn, request).map(|message| self.complete(message)).unwrap_or_default()
    }

    fn next_flows(&mut self, request: Request) -> Vec<u8> {
        self.send(0, request).iter().map(|sample| sample.flow).collect()
    }

    fn drops(&self, conn: usize, reason: Reason) -> u64 {
        self.peers[conn].drops[reason as usize].get()
    }
}

#[test]
fn a_sparse_flow_goes_first_even_when_bulk_flows_may_not_go() {
    let mut rig = Rig::new(64, false);
    (1..=4).for_each(|flow| rig.enqueue(0, flow, LARGEST, 10));
    for turn in (1..=4).cycle().take(20) {
        rig.enqueue(0, 9, 100, 1);
        assert_eq!(rig.next_flows(Request { sparse_only: true, ..ANY }), [9]);
        assert_eq!(rig.next_flows(Request { sparse_only: true, ..ANY }), [0; 0]);
        assert_eq!(rig.next_flows(ANY), [turn]);
    }
}

#[test]
fn a_flow_that_always_empties_its_queue_cannot_starve_the_others() {
    let mut rig = Rig::new(64, false);
    rig.enqueue(0, 1, LARGEST, 20);
    let mut bytes = [0; 3];
    while rig.tx.backlog(index(0)).buffers > 0 {
        rig.enqueue(
            0,
            2,
            1000,
            usize::from(rig.tx.backlog(index(0)).cells == rig.tx.backlog(index(0)).buffers),
        );
        rig.send(0, ANY).iter().for_each(|sample| bytes[usize::from(sample.flow)] += sample.len);
    }
    assert!(bytes[2] <= bytes[1], "{bytes:?}");
}

#[test]
fn small_packets_of_any_flow_share_a_message_only_with_packing() {
    for (packing, first) in [(true, &[1, 1, 2, 3][..]), (false, &[1])] {
        let mut rig = Rig::new(16, packing);
        for (flow, len) in [(1, 100), (2, 4000), (3, 100), (1, 100)] {
            rig.enqueue(0, flow, len, 1);
        }
        let mut flows = rig.next_flows(ANY);
        flows.sort_unstable();
        assert_eq!(flows, first);
    }
}

#[test]
fn a_standing_queue_gets_marks_if_it_can_take_them_and_else_drops() {
    for (ecn, len) in [(0, 1000), (0, 9000), (2, 1000), (2, 9000)] {
        let mut rig = Rig::new(64, false);
        rig.ecn = ecn;
        // A new flow's first quantum counts as sparse.
        rig.enqueue(0, 1, len, 40);
        (0..20).for_each(|_| drop(rig.send(0, ANY)));
        rig.tx.take_mean_delay(index(0));
        let mut marked = 0;
        for _ in 0..400 {
            rig.now += MILLISECOND;
            rig.enqueue(0, 1, len, 1);
            rig.enqueue(0, 2, 100, 1);
            let [sparse, bulk] = [(); 2].map(|()| rig.send(0, ANY)[0]);
            assert_eq!((sparse.flow, sparse.ecn, bulk.flow), (2, ecn, 1));
            marked += u64::from(bulk.ecn == 3);
        }
        let (marks, drops) = (rig.peers[0].marks.get(), rig.drops(0, Reason::Codel));
        assert_eq!((marks, marks > 0, drops > 0), (marked, ecn != 0, ecn == 0));
        // Half of the packets, the sparse ones, did not wait at all.
        let mean = rig.tx.take_mean_delay(index(0));
        assert!((8 * MILLISECOND..=10 * MILLISECOND).contains(&mean), "{mean:?}");
        assert_eq!(rig.peers[0].queue_delay.get().as_millis(), (mean * 800).as_millis());
    }
}

#[test]
fn a_broadcast_is_marked_only_for_the_connection_where_it_waited() {
    for (ecn, copies_shared) in [(0, false), (0, true), (2, false), (2, true)] {
        let (mut rig, request) = (Rig::new(64, false), Request { copies_shared, ..ANY });
        rig.ecn = ecn;
        let mut marked = 0;
        for step in 0..400 {
            rig.now += MILLISECOND;
            assert!(rig.broadcast(1, 9000));
            // Connection 0 stays 20 packets behind, and so gets each one after the others.
            for conn in 1..CONNS {
                assert_eq!(rig.send(conn, request)[0].ecn, ecn);
            }
            if step >= 20 {
                marked += u64::from(rig.send(0, request)[0].ecn == 3);
            }
        }
        let (marks, drops) = (rig.peers[0].marks.get(), rig.drops(0, Reason::Codel));
        assert_eq!((marks, marks > 0, drops > 0), (marked, ecn != 0, ecn == 0));
    }
}

#[test]
fn the_largest_flow_of_the_largest_connection_pays_for_a_lack_of_memory() {
    for (len, room) in [(60_000, 8 * 64 * 16 / 15), (100, CELLS)] {
        let mut rig = Rig::new(64, false);
        // One connection's flows are each smaller than the other's, but together they are larger.
        (0..20).for_each(|flow| rig.enqueue(0, flow, len, room / 20));
        (0..3).for_each(|flow| rig.enqueue(1, flow, len, room / 10));
        rig.enqueue(0, 50, len, 1);
        assert!(rig.drops(0, Reason::QueueFull) > 0);
        assert_eq!(rig.drops(1, Reason::QueueFull), 0);
        let sent = std::iter::from_fn(|| rig.next_flows(ANY).pop());
        assert_eq!(sent.filter(|&flow| flow == 50).count(), 1);
    }
}

#[test]
fn thousands_of_large_frames_wait_without_loss_and_their_memory_goes_back() {
    for (flows, len, each) in [(250, LARGEST, 8), (1, 8000, 1000)] {
        let mut rig = Rig::new(256, true);
        (0..flows).for_each(|flow| rig.enqueue(0, flow, len, each));
        rig.tx.shrink();
        assert!(rig.tx.census().0.pages <= usize::from(flows) * each * len.div_ceil(4096));
        let mut sent = 0;
        while let count @ 1.. = rig.send(0, ANY).len() {
            (sent, rig.now) = (sent + count, rig.now + 2 * MILLISECOND);
        }
        assert_eq!(sent, usize::from(flows) * each);
        rig.tx.shrink();
        assert_eq!(rig.tx.census().1, (0, None));
    }
}

#[test]
fn one_flow_holds_no_more_than_the_transmit_pool_would() {
    let mut rig = Rig::new(16, false);
    rig.enqueue(0, 1, LARGEST, 100);
    assert!((16..=21).contains(&rig.tx.backlog(index(0)).packets));
}

#[test]
fn a_backlog_leaves_buffers_for_the_frames_of_other_connections() {
    let mut rig = Rig::new(64, false);
    (0..50).for_each(|flow| rig.enqueue(0, flow, LARGEST, 4));
    rig.enqueue(1, 1, LARGEST, 10);
    assert_eq!(rig.tx.backlog(index(1)).buffers, 10);
    // Nor do broadcasts that nobody takes use up the pool.
    assert!((0..50).all(|_| rig.broadcast(2, 9000)) && rig.tx.pool().available() >= 8);
    assert!((0..CONNS).all(|conn| rig.drops(conn, Reason::QueueFull) == 0));
}

#[test]
fn a_burst_of_broadcasts_is_kept_once_for_all_peers() {
    let mut rig = Rig::new(256, true);
    assert!((0..180).all(|_| rig.broadcast(1, LARGEST)));
    assert_eq!(rig.tx.census().1, (0, None));
}

#[test]
fn the_last_quarter_of_the_pool_is_posted_one_buffer_to_a_connection() {
    let (mut rig, busy) = (Rig::new(16, false), Request { idle: false, ..ANY });
    rig.enqueue(0, 1, 100, 20);
    let posted = Vec::from_iter(std::iter::from_fn(|| rig.post(0, busy)));
    assert_eq!(posted.len(), 12);

    let last = Vec::from_iter(std::iter::from_fn(|| rig.post(0, ANY)));
    assert_eq!(last.len(), 3);
    while rig.tx.next_ready().is_some() {}
    posted.into_iter().for_each(|message| drop(rig.complete(message)));
    rig.tx.wake_deferred();
    assert_eq!(rig.tx.next_ready(), Some(index(0)));
}

#[derive(Clone, Debug)]
enum Step {
    Enqueue { flow: u8, len: usize, count: usize },
    Broadcast { len: usize },
    Post { conn: usize, sparse_only: bool, may_be_shared: bool, idle: bool },
    Complete,
    Wait(u32),
    MoveFlows { from: usize, to: usize },
    Reconnect(usize),
}

fn lengths() -> impl Strategy<Value = usize> {
    prop_oneof![SMALLEST..600, 4000..4200_usize, SMALLEST..=LARGEST, Just(LARGEST)]
}

fn steps() -> impl Strategy<Value = Step> {
    let count = prop_oneof![20 => 1..6_usize, 1 => Just(600)];
    prop_oneof![
        8 => (0..6_u8, lengths(), count).prop_map(|(flow, len, count)| {
            Step::Enqueue { flow, len, count: if len > 5000 { count.min(30) } else { count } }
        }),
        2 => lengths().prop_map(|len| Step::Broadcast { len }),
        12 => (0..CONNS, any::<[bool; 3]>()).prop_map(|(conn, [sparse_only, may_be_shared, idle])| {
            Step::Post { conn, sparse_only, may_be_shared, idle }
        }),
        6 => Just(Step::Complete),
        3 => (0..150_u32).prop_map(Step::Wait),
        1 => (0..CONNS, 0..CONNS).prop_map(|(from, to)| Step::MoveFlows { from, to }),
        1 => (0..CONNS).prop_map(Step::Reconnect),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn each_packet_leaves_whole_and_in_order_or_is_counted_and_no_memory_is_lost(
        packing: bool,
        ecn in 0..3_u8,
        steps in prop::collection::vec(steps(), 0..150),
    ) {
        const BROADCAST: u8 = 200;
        let mut rig = Rig::new(16, packing);
        rig.ecn = ecn;
        let mut conn_of = [0, 0, 1, 1, 2, 2];
        let (mut offered, mut sent, mut posted) = (0, 0, Vec::new());
        let mut newest = BTreeMap::new();
        for step in steps {
            match step {
                Step::Enqueue { flow, len, count } => {
                    rig.enqueue(conn_of[usize::from(flow)], flow, len, count);
                    offered += count;
                }
                Step::Broadcast { len } => offered += CONNS * usize::from(rig.broadcast(BROADCAST, len)),
                Step::Post { conn, sparse_only, may_be_shared, idle } => {
                    let request = Request { sparse_only, may_be_shared, idle, copies_shared: conn == 0, ..ANY };
                    let Some(message) = rig.post(conn, request) else { continue };
                    prop_assert!(message.len <= FULL_MESSAGE && (may_be_shared && conn != 0 || !message.shared));
                    prop_assert!(packing || message.load.packets == 1);
                    for Sample { flow, serial, .. } in Sample::all_in(&message) {
                        let key = (flow, (flow == BROADCAST).then_some(conn));
                        prop_assert!(newest.insert(key, serial) < Some(serial));
                        sent += 1;
                    }
                    posted.push(message);
                }
                Step::Complete if posted.is_empty() => {}
                Step::Complete => drop(rig.complete(posted.remove(0))),
                Step::Wait(time) => rig.now += time * MILLISECOND,
                Step::MoveFlows { from, to } => {
                    conn_of = conn_of.map(|conn| if conn == from { to } else { conn });
                    let stays = FlowKey::new(BROADCAST.into());
                    rig.tx.move_flows(index(from), |flow| index(if flow == stays { from } else { to }));
                }
                Step::Reconnect(conn) => {
                    rig.tx.close(index(conn));
                    rig.tx.open(index(conn), rig.peers[conn].clone());
                }
            }
            let mut sum = Usage::default();
            (0..CONNS).for_each(|conn| sum += rig.tx.backlog(index(conn)));
            let dropped: u64 = rig.peers.iter().flat_map(|it| &it.drops).map(|it| it.get()).sum();
            prop_assert_eq!((offered - sent - sum.packets) as u64, dropped);
            let (usage, (cells, pages)) = rig.tx.census();
            prop_assert_eq!((usage, pages.unwrap_or(0)), (sum, sum.pages));
            // Each packet that is elsewhere counts as one cell.
            prop_assert!((sum.buffers..=sum.packets).contains(&(sum.cells - cells)));
            prop_assert!(sum.cells <= CELLS && sum.pages <= 8 * 16 * 16);
        }
        (0..CONNS).for_each(|conn| rig.tx.close(index(conn)));
        posted.into_iter().for_each(|message| drop(rig.complete(message)));
        prop_assert_eq!((rig.tx.pool().available(), rig.tx.pool().posted()), (15, 0));
        rig.tx.shrink();
        prop_assert_eq!(rig.tx.census(), (Usage::default(), (0, None)));
    }

    #[test]
    fn busy_flows_get_equal_bytes_whatever_their_packets_size(
        packing: bool,
        lengths in prop::collection::vec(lengths().prop_map(|len| len.max(500)), 2..6),
    ) {
        const EACH: usize = 600_000;
        let mut rig = Rig::new(1024, packing);
        for (flow, &len) in (0..).zip(&lengths) {
            rig.enqueue(0, flow, len, EACH.div_ceil(len));
        }
        let mut bytes = vec![0; lengths.len()];
        while bytes.iter().all(|&bytes| bytes < EACH - 2 * FULL_MESSAGE) {
            for sample in rig.send(0, ANY) {
                bytes[usize::from(sample.flow)] += LENGTH_LEN + OFFLOAD_LEN + sample.len;
            }
            let spread = bytes.iter().max().unwrap() - bytes.iter().min().unwrap();
            prop_assert!(spread <= QUANTUM + FULL_MESSAGE, "{:?}", bytes);
        }
    }
}
