//! The control thread's copy of the learning table, for `status` and for the warning of a loop.

use std::collections::{BTreeMap, HashMap};
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use super::Node;
use super::peers::PeerTable;
use crate::daemon::status::{self, Status};
use crate::lane::{Handle, switch};
use crate::packet::VlanMac;
use crate::routing::{MAX_MACS, MacTable, MacUpdate, PeerId, Side};

/// An address flaps if it moves this many times within the period.
const FLAP_MOVES: u32 = 5;
const FLAP_PERIOD: Duration = Duration::from_secs(10);
/// For how long after its last move a flapping address is reported.
const FLAP_SHOWN: Duration = Duration::from_secs(30);
/// The most addresses whose moves are counted in one period.
const MAX_WATCHED: usize = 4096;
/// The most updates read in one turn.
const BUDGET: usize = 8192;

pub(super) struct MacMonitor {
    inbox: Receiver<MacUpdate>,
    table: MacTable,
    /// How often each address has moved since `period_start`.
    moves: BTreeMap<VlanMac, u32>,
    period_start: Instant,
    /// The warning of the latest flap, and its time.
    flap: Option<(String, Instant)>,
}

impl MacMonitor {
    pub fn new(lanes: &[Handle], now: Instant) -> Self {
        let (table, moves, flap) = Default::default();
        Self { inbox: switch::connect(lanes), table, moves, period_start: now, flap }
    }

    pub fn poll(&mut self, peers: &PeerTable, now: Instant) {
        self.flap.take_if(|(_, when)| now >= *when + FLAP_SHOWN);
        if now >= self.period_start + FLAP_PERIOD {
            self.moves.clear();
            self.period_start = now;
        }
        for _ in 0..BUDGET {
            let Ok(update) = self.inbox.try_recv() else { break };
            let holder = self.table.get(update.mac, now).map(|(side, _)| side);
            if let Some((from, to)) = holder.zip(update.side).filter(|(from, to)| from != to) {
                self.moved(update.mac, [from, to], peers, now);
            }
            self.table.apply(update);
        }
        self.table.sweep(now);
    }

    fn moved(&mut self, mac: VlanMac, sides: [Side; 2], peers: &PeerTable, now: Instant) {
        if self.moves.len() >= MAX_WATCHED && !self.moves.contains_key(&mac) {
            return;
        }
        let moves = self.moves.entry(mac).or_default();
        *moves = moves.saturating_add(1);
        if *moves == FLAP_MOVES {
            let [from, to] = sides.map(|side| name(side, peers));
            let text = format!(
                "{mac} flaps between {from} and {to}; look for a second link between their \
                 bridges, or a MAC address that is used twice"
            );
            if self.flap.is_none() {
                log::warn!("{text}");
            }
            self.flap = Some((text, now));
        }
    }

    pub fn count(&self, peer: PeerId) -> u64 {
        self.table.count(Side::Peer(peer)) as u64
    }

    pub fn warnings(&self, peers: &PeerTable) -> Vec<String> {
        let sides = peers.ids().map(Side::Peer).chain([Side::Local]);
        let full = sides.filter(|&side| self.table.count(side) >= MAX_MACS).map(|side| {
            format!(
                "{} has {MAX_MACS} MAC addresses, so frames for further ones are flooded; \
                 look there for what makes them",
                name(side, peers)
            )
        });
        self.flap.iter().map(|(text, _)| text.clone()).chain(full).collect()
    }

    pub fn by_peer(&self, now: Instant) -> HashMap<PeerId, Vec<status::MacEntry>> {
        let mut lists = HashMap::<_, Vec<_>>::new();
        for (mac, side, seen) in self.table.all(now) {
            let Side::Peer(peer) = side else { continue };
            let tags = mac.vlans.iter().rposition(|&id| id != 0).map_or(0, |last| last + 1);
            lists.entry(peer).or_default().push(status::MacEntry {
                mac: mac.mac(),
                vlans: mac.vlans[..tags].into(),
                age_seconds: (now - seen).as_secs_f64(),
            });
        }
        lists
    }
}

fn name(side: Side, peers: &PeerTable) -> String {
    match side {
        Side::Local => "this node".into(),
        Side::Peer(id) => {
            peers.get(id).map_or("a removed peer".into(), |it| format!("peer {}", it.entry.name))
        }
    }
}

impl Node {
    /// [`Self::status`], with each peer's learnt addresses.
    pub fn status_with_learnt(&self, now: Instant) -> Status {
        self.report(self.macs.as_ref().map(|it| it.by_peer(now)).unwrap_or_default(), now)
    }
}
