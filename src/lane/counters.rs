//! What a lane counts. Only the lane writes a counter; the control thread reads it at any time.
//!
//! The counts are not exact at a close: a message that the device has acknowledged, but that the
//! receiver has not yet polled, is a drop on neither side.

use std::ops::AddAssign;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use super::example::Example;
use super::plane::Plane;

/// A number with one writer, so that adding needs no locked instruction.
#[derive(Debug, Default)]
pub struct Counter(AtomicU64);

impl Counter {
    pub fn get(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }

    pub(super) fn set(&self, value: usize) {
        self.0.store(value as u64, Ordering::Relaxed);
    }

    pub(super) fn add(&self, amount: usize) {
        self.0.store(self.get().wrapping_add(amount as u64), Ordering::Relaxed);
    }
}

/// A time with one writer, to the microsecond.
#[derive(Debug, Default)]
pub struct Time(Counter);

impl Time {
    pub fn get(&self) -> Duration {
        Duration::from_micros(self.0.get())
    }

    pub(super) fn set(&self, time: Duration) {
        self.0.set(microseconds(time));
    }
}

fn microseconds(time: Duration) -> usize {
    time.as_micros().try_into().unwrap_or(usize::MAX)
}

/// Why a packet was dropped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    NoRoute,
    PeerDown,
    QueueFull,
    TooBig,
    Malformed,
    BroadcastOff,
    /// Queued, or sent and not acknowledged, when its connection ended.
    ConnectionLost,
    ForeignSource,
    NoBuffer,
    TunRefused,
    /// The packet's flow has kept a long queue, and the packet could not be marked instead.
    Codel,
    /// No peer has joined its multicast group.
    NoListener,
    /// A message that failed its tag. It counts once, since its packets cannot be known.
    BadSeal,
    /// In Ethernet mode, the frame's sender has flooded more frames than it may.
    FloodLimit,
}

impl Reason {
    /// The names in `status`, in the order of the variants.
    pub const NAMES: [&str; 14] = [
        "no_route",
        "peer_down",
        "queue_full",
        "too_big",
        "malformed",
        "broadcast_off",
        "connection_lost",
        "foreign_source",
        "no_buffer",
        "tun_refused",
        "codel",
        "no_listener",
        "bad_seal",
        "flood_limit",
    ];
}

/// Traffic in one direction.
#[derive(Debug, Default)]
pub struct Flow {
    pub packets: Counter,
    pub bytes: Counter,
    pub messages: Counter,
    pub writes: Counter,
}

impl Flow {
    fn add(&self, load: Load) {
        self.packets.add(load.packets);
        self.bytes.add(load.bytes);
        self.messages.add(1);
    }
}

/// The IP packets in a message, and their bytes.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Load {
    pub packets: usize,
    pub bytes: usize,
}

impl AddAssign for Load {
    fn add_assign(&mut self, other: Self) {
        self.packets += other.packets;
        self.bytes += other.bytes;
    }
}

/// One lane's traffic with one peer, or with all.
#[derive(Debug, Default)]
#[repr(align(128))] // Another lane's counters must not be in the same two cache lines.
pub struct PeerCounters {
    pub tx: Flow,
    pub rx: Flow,
    pub drops: [Counter; Reason::NAMES.len()],
    /// What all the packets sent have spent in the flow queues.
    pub queue_delay: Time,
    /// Packets that left the flow queues with an ECN mark.
    pub marks: Counter,
    activity: Counter,
}

impl PeerCounters {
    /// A number that changes when a packet other than housekeeping goes to or comes from the peer.
    pub fn activity(&self) -> u64 {
        self.activity.get()
    }

    pub(super) fn note_activity(&self) {
        self.activity.add(1);
    }

    pub(super) fn left_queue(&self, load: Load, delay: Duration, marked: bool) {
        self.queue_delay.0.add(microseconds(delay).wrapping_mul(load.packets));
        self.marks.add(marked.into());
    }
}

#[derive(Debug, Default)]
pub struct LaneCounters {
    pub total: PeerCounters,
    /// By reason.
    pub examples: [Example; Reason::NAMES.len()],
    pub send_buffers_free: Counter,
    pub sends: Counter,
    pub inline_sends: Counter,
    pub send_completions: Counter,
    pub sleeps: Counter,
    /// One from when a read fails for good until the queue is replaced.
    pub tun_failed: Counter,
    /// A working lane turns at least once a second, which the watchdog relies on.
    pub turns: Counter,
    /// Where the addresses for `examples` lie in a frame.
    plane: Plane,
}

impl LaneCounters {
    pub(super) fn new(plane: Plane) -> Self {
        Self { plane, ..Self::default() }
    }

    pub(super) fn dropped(&self, peer: Option<&PeerCounters>, reason: Reason, packets: usize) {
        for counters in peer.into_iter().chain([&self.total]) {
            counters.drops[reason as usize].add(packets);
        }
    }

    /// Counts one frame, which starts with `start`, and keeps its addresses as an example.
    #[cold]
    pub(super) fn dropped_frame(&self, peer: Option<&PeerCounters>, reason: Reason, start: &[u8]) {
        self.dropped(peer, reason, 1);
        self.keep_example(reason, start);
    }

    pub(super) fn keep_example(&self, reason: Reason, start: &[u8]) {
        if let Some(skip) = self.plane.link_len(start) {
            self.examples[reason as usize].set(&start[skip..]);
        }
    }

    pub(super) fn sent(&self, peer: &PeerCounters, load: Load) {
        peer.tx.add(load);
        self.total.tx.add(load);
    }

    pub(super) fn received(&self, peer: &PeerCounters, load: Load) {
        peer.rx.add(load);
        self.total.rx.add(load);
    }

    pub(super) fn posted(&self, inline: bool) {
        self.sends.add(1);
        self.inline_sends.add(inline.into());
    }
}

#[derive(Debug, Default)]
#[repr(align(128))]
pub struct DeviceCounters {
    pub receive_buffers: Counter,
    pub receive_buffers_free: Counter,
    pub fragments_used: Counter,
    pub fragments_recycled: Counter,
    pub tiny_messages: Counter,
}

#[derive(Debug, Default)]
#[repr(align(128))]
pub struct ConnCounters {
    pub credits: Counter,
    pub window: Counter,
    pub queued_bytes: Counter,
    /// The mean for the packets of about the last second.
    pub queue_delay: Time,
    pub flight_limit: Counter,
    pub round_trip: Time,
    pub latest_round_trip: Time,
    /// How often that has been measured.
    pub round_trips: Counter,
    /// One while large messages go to the peer by RDMA WRITE.
    pub writing: Counter,
    /// Messages too long for one frame of a 1,500-byte underlay.
    pub large_sends: Counter,
    pub key_changes: Counter,
}
