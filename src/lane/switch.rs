//! A lane's part of the switch in Ethernet mode: its learning table, and the limits on floods.
//!
//! Each lane has a table of its own. It tells the others what it has learnt before it delivers the
//! frame, and reads what they have told it before it forwards one. So even the first answer to an
//! address that has moved goes the new way, whichever lane reads it.

use std::hash::BuildHasher;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use rustc_hash::FxBuildHasher;
use slotmap::SecondaryMap;

use super::counters::Reason;
use super::message::{Command, Event};
use super::{Handle, Plane};
use crate::mailbox::Sender;
use crate::packet::{EthernetFrame, FloodKind, VlanMac};
use crate::routing::{MAX_MACS, MacTable, MacUpdate, PeerId, Side};
use crate::token_bucket::{Rate, TokenBucket};

/// An address that stays on its side is told again after this long. That keeps it from ageing,
/// and makes up for an update that found an inbox full.
const REFRESH: Duration = Duration::from_secs(5);
const INBOX: usize = 2 * MAX_MACS;
/// A reader that sleeps needs no update, and is woken only after this many, to empty its inbox.
const WAKE_EVERY: usize = 128;

/// New and moved addresses on one side.
const CHANGES: Rate = Rate::per_second(1000, 4096);
/// Frames of one [kind](FloodKind) from one local address that go to every peer.
const FLOODS_SENT: Rate = Rate::per_second(10_000, 1000);
/// Broadcast and multicast frames of one kind from one peer.
const FLOODS_RECEIVED: Rate = Rate::per_second(50_000, 5000);
/// Frames for [bridges](FloodKind::Bridges) from one side.
const BRIDGE_FRAMES: Rate = Rate::per_second(1000, 1000);
/// Local addresses are hashed to this many limits.
const SOURCE_BUCKETS: usize = 64;

struct Limits {
    changes: TokenBucket,
    bridge_frames: TokenBucket,
    /// Only for a peer.
    floods: [TokenBucket; FloodKind::COUNT],
}

impl Limits {
    fn new(now: Instant) -> Self {
        Self {
            changes: TokenBucket::new(CHANGES, now),
            bridge_frames: TokenBucket::new(BRIDGE_FRAMES, now),
            floods: [TokenBucket::new(FLOODS_RECEIVED, now); _],
        }
    }
}

/// How a lane exchanges updates with the rest of its node.
pub(super) struct Exchange {
    inbox: SyncSender<MacUpdate>,
    /// Set by [`connect`], before the lane's first turn.
    readers: OnceLock<Readers>,
}

/// The inboxes of the other lanes and of the control thread, and the mailboxes that wake those lanes.
struct Readers {
    inboxes: Vec<SyncSender<MacUpdate>>,
    lanes: Vec<Sender<Command>>,
}

/// Has each of `lanes` tell the others what it learns. Returns the control thread's inbox.
pub fn connect(lanes: &[Handle]) -> Receiver<MacUpdate> {
    let (control, inbox) = sync_channel(INBOX);
    for (index, lane) in lanes.iter().enumerate() {
        let others = || lanes[..index].iter().chain(&lanes[index + 1..]);
        let inboxes = others().map(|other| other.exchange.inbox.clone()).chain([control.clone()]);
        lane.exchange.readers.get_or_init(|| Readers {
            inboxes: inboxes.collect(),
            lanes: others().map(|other| other.commands.clone()).collect(),
        });
    }
    inbox
}

pub(super) struct Switch {
    table: MacTable,
    inbox: Receiver<MacUpdate>,
    exchange: Arc<Exchange>,
    control: Sender<Event>,
    told: usize,
    peers: SecondaryMap<PeerId, Limits>,
    local: Limits,
    sources: [[TokenBucket; FloodKind::COUNT]; SOURCE_BUCKETS],
}

impl Switch {
    pub fn new(plane: Plane, control: Sender<Event>, now: Instant) -> (Box<Self>, Arc<Exchange>) {
        let (sender, inbox) = sync_channel(if plane == Plane::Ethernet { INBOX } else { 0 });
        let exchange = Arc::new(Exchange { inbox: sender, readers: OnceLock::new() });
        let this = Self {
            table: MacTable::default(),
            inbox,
            exchange: exchange.clone(),
            control,
            told: 0,
            peers: SecondaryMap::new(),
            local: Limits::new(now),
            sources: [[TokenBucket::new(FLOODS_SENT, now); _]; _],
        };
        (Box::new(this), exchange)
    }

    pub fn add_peer(&mut self, peer: PeerId, now: Instant) {
        self.peers.insert(peer, Limits::new(now));
    }

    /// What each turn does.
    pub fn maintain(&mut self, now: Instant) {
        self.read_inbox();
        self.table.sweep(now);
    }

    #[inline]
    fn read_inbox(&mut self) {
        self.inbox.try_iter().take(INBOX).for_each(|update| self.table.apply(update));
    }

    /// Learns from a frame that `peer` has sent, and says whether it may enter.
    #[inline]
    pub fn admit(
        &mut self,
        peer: PeerId,
        frame: &EthernetFrame,
        now: Instant,
    ) -> Result<(), Reason> {
        self.read_inbox();
        let source = frame.source();
        let limits =
            self.peers.get_mut(peer).filter(|_| !source.is_group()).ok_or(Reason::ForeignSource)?;
        let is_admitted = match frame.destination().is_group().then(|| frame.flood_kind()) {
            None => true,
            Some(FloodKind::Bridges) => limits.bridge_frames.take(now),
            Some(kind) => limits.floods[kind as usize].take(now),
        };
        self.learn(source, Side::Peer(peer), now);
        is_admitted.then_some(()).ok_or(Reason::FloodLimit)
    }

    /// Learns from a frame of the TAP, and says whether its source is new on this node.
    #[inline]
    pub fn learn_local(&mut self, source: VlanMac, now: Instant) -> bool {
        self.read_inbox();
        !source.is_group() && self.learn(source, Side::Local, now)
    }

    /// The peer that has `destination`, if that is known.
    #[inline]
    pub fn peer_of(&self, destination: VlanMac, now: Instant) -> Option<PeerId> {
        match self.table.get(destination, now)? {
            (Side::Peer(peer), _) => Some(peer),
            (Side::Local, _) => None,
        }
    }

    /// Returns whether `source` has become an address of `side`.
    #[inline]
    fn learn(&mut self, source: VlanMac, side: Side, now: Instant) -> bool {
        match self.table.get(source, now) {
            Some((holder, seen)) if holder == side => {
                if now >= seen + REFRESH {
                    self.tell(source, Some(side), now);
                }
                false
            }
            known => self.change_side(source, side, known.map(|(_, seen)| seen), now),
        }
    }

    #[cold]
    fn change_side(
        &mut self,
        source: VlanMac,
        side: Side,
        seen: Option<Instant>,
        now: Instant,
    ) -> bool {
        let changes = match side {
            Side::Local => &mut self.local.changes,
            Side::Peer(peer) => &mut self.peers[peer].changes,
        };
        let is_allowed = self.table.count(side) < MAX_MACS && changes.take(now);
        // A turn's time may be older than an update that another lane has made since.
        let when = seen.map_or(now, |seen| now.max(seen + Duration::from_nanos(1)));
        // If it cannot be learnt, its old side is forgotten: frames for it are flooded, and find it.
        if is_allowed || seen.is_some() {
            self.tell(source, is_allowed.then_some(side), when);
        }
        is_allowed
    }

    /// Whether a frame of the TAP may go to every peer.
    pub fn may_flood(&mut self, frame: &EthernetFrame, now: Instant) -> bool {
        let kind = frame.flood_kind();
        if kind == FloodKind::Bridges {
            return self.local.bridge_frames.take(now);
        }
        let bucket = FxBuildHasher.hash_one(frame.source()) % SOURCE_BUCKETS as u64;
        self.sources[usize::try_from(bucket).expect("it is small")][kind as usize].take(now)
    }

    #[cold]
    fn tell(&mut self, mac: VlanMac, side: Option<Side>, when: Instant) {
        let update = MacUpdate { mac, side, when };
        self.table.apply(update);
        let Some(readers) = self.exchange.readers.get() else { return };
        for inbox in &readers.inboxes {
            _ = inbox.try_send(update);
        }
        self.told = (self.told + 1) % WAKE_EVERY;
        if self.told == 0 {
            for lane in &readers.lanes {
                lane.send(Command::ReadMacUpdates);
            }
            self.control.send(Event::MacUpdates);
        }
    }
}
