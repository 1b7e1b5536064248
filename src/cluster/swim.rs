//! `foca`, with its timers, and with rctun's format.

use std::collections::{BTreeMap, VecDeque};
use std::num::{NonZeroU8, NonZeroUsize};
use std::time::Instant;

use bytes::{Buf, BufMut};
use foca::{Foca, Header, Notification, State, Timer};
use rand::SeedableRng;
use rand::rngs::SmallRng;

use super::auth::MAX_BODY;
use super::limits::{ASK, ASKS, FANOUT, GOSSIP, MAX_BACKLOG, PROBE, PROBE_ANSWER, TRANSMISSIONS};
use super::wire::{self, Body, Entry, Id, Malformed, Update};

/// What SWIM wants done, or has found.
pub enum Output {
    Send {
        run: u64,
        body: Vec<u8>,
    },
    Up(Id),
    Down(Id),
    /// The member has a new generation, which may be up or down.
    Renewed(Id),
    /// The member has not answered a direct probe.
    Late(u64),
    /// The member has answered no probe. [`Swim::expire`] ends the suspicion.
    Suspected(u64, Suspicion),
}

pub struct Suspicion(Timer<Id>);

/// `foca` fails a call only for a message that makes no sense or a timer that came late. It has
/// then recovered by itself, so its errors are dropped here.
pub struct Swim {
    foca: Foca<Id, Codec, SmallRng, Entries>,
    runtime: Runtime,
    next_gossip: Instant,
}

impl Swim {
    pub fn new(run: u64, seed: u64, now: Instant) -> Self {
        let config = foca::Config {
            probe_period: PROBE,
            probe_rtt: PROBE_ANSWER,
            num_indirect_probes: const { NonZeroUsize::new(FANOUT).unwrap() },
            max_transmissions: const { NonZeroU8::new(TRANSMISSIONS).unwrap() },
            suspect_to_down_after: ASK * ASKS.into(),
            max_packet_size: const { NonZeroUsize::new(MAX_BODY - 1).unwrap() },
            remove_down_after: None,
            // Hellos and pulls do the work of these three, and carry the members' records too.
            notify_down_members: false,
            periodic_announce: None,
            periodic_announce_to_down_members: None,
            // `poll` does this, so that a node without news does not wake for it.
            periodic_gossip: None,
        };
        let id = Id { run, generation: 0 };
        let rng = SmallRng::seed_from_u64(seed);
        Self {
            foca: Foca::with_custom_broadcast(id, config, rng, Codec, Entries),
            runtime: Runtime { now, timers: BTreeMap::new(), set: 0, outputs: VecDeque::new() },
            next_gossip: now,
        }
    }

    pub fn id(&self) -> Id {
        *self.foca.identity()
    }

    /// Whether the member has been suspected by any node, and has not refuted that.
    pub fn suspects(&self, id: Id) -> bool {
        self.foca.iter_members().any(|it| *it.id() == id && it.state() == State::Suspect)
    }

    /// Timers that later calls set count from `now`.
    pub fn set_time(&mut self, now: Instant) {
        self.runtime.now = now;
    }

    pub fn next_output(&mut self) -> Option<Output> {
        self.runtime.outputs.pop_front()
    }

    /// Handles a message without what it carries, which the caller filters first.
    pub fn receive(&mut self, header: Header<Id>) {
        // A probe of an earlier generation is answered too, and so its sender learns of this one.
        let mut packet = Vec::new();
        wire::put_header(&mut packet, &Header { dst: self.id(), ..header });
        _ = self.foca.handle_data(&packet, &mut self.runtime);
    }

    /// Applies an update, and passes it on if it is news.
    pub fn relay(&mut self, update: Update) {
        _ = self.foca.apply_many([update].into_iter(), true, &mut self.runtime);
    }

    /// Applies an update, and tells nobody.
    pub fn apply(&mut self, update: Update) {
        _ = self.foca.apply_many([update].into_iter(), false, &mut self.runtime);
    }

    /// Declares the member down, unless it has refuted the suspicion.
    pub fn expire(&mut self, suspicion: Suspicion) {
        _ = self.foca.handle_timer(suspicion.0, &mut self.runtime);
    }

    /// Removes a member that is down.
    pub fn forget(&mut self, id: Id) {
        _ = self.foca.handle_timer(Timer::RemoveDown(id), &mut self.runtime);
    }

    /// Gossips an entry, in place of any earlier one of that member.
    pub fn spread(&mut self, entry: Entry) {
        if entry.id.run == self.id().run || self.foca.custom_broadcast_backlog() < MAX_BACKLOG {
            _ = self.foca.add_broadcast(&entry.encode());
        }
    }

    fn gossip_time(&self) -> Option<Instant> {
        let backlog = self.foca.updates_backlog() + self.foca.custom_broadcast_backlog();
        (backlog > 0 && self.foca.num_members() > 0).then_some(self.next_gossip)
    }

    pub fn deadline(&self) -> Option<Instant> {
        let timer = self.runtime.timers.first_key_value().map(|(&(when, _), _)| when);
        timer.into_iter().chain(self.gossip_time()).min()
    }

    pub fn poll(&mut self) {
        let now = self.runtime.now;
        while let Some(first) = self.runtime.timers.first_entry()
            && first.key().0 <= now
        {
            let timer = first.remove();
            let outputs = self.runtime.outputs.len();
            let probed = match timer {
                Timer::SendIndirectProbe { probed_id, .. } => Some(probed_id.run),
                _ => None,
            };
            _ = self.foca.handle_timer(timer, &mut self.runtime);
            if self.runtime.outputs.len() > outputs {
                self.runtime.outputs.extend(probed.map(Output::Late));
            }
        }
        if self.gossip_time().is_some_and(|when| when <= now) {
            self.next_gossip = now + GOSSIP;
            _ = self.foca.gossip(&mut self.runtime);
        }
    }
}

struct Runtime {
    now: Instant,
    timers: BTreeMap<(Instant, u64), Timer<Id>>,
    /// How many timers have been set. It orders those that are due at the same time.
    set: u64,
    outputs: VecDeque<Output>,
}

impl foca::Runtime<Id> for Runtime {
    fn notify(&mut self, notification: Notification<'_, Id>) {
        self.outputs.push_back(match notification {
            Notification::MemberUp(&id) => Output::Up(id),
            Notification::MemberDown(&id) => Output::Down(id),
            Notification::Rename(_, &id) | Notification::Rejoin(&id) => Output::Renewed(id),
            Notification::Active | Notification::Idle | Notification::Defunct => return,
        });
    }

    fn send_to(&mut self, to: Id, packet: &[u8]) {
        self.outputs.push_back(Output::Send { run: to.run, body: Body::encode_swim(packet) });
    }

    fn submit_after(&mut self, timer: Timer<Id>, after: std::time::Duration) {
        if let Timer::ChangeSuspectToDown { member_id, .. } = timer {
            self.outputs.push_back(Output::Suspected(member_id.run, Suspicion(timer)));
        } else {
            self.set += 1;
            self.timers.insert((self.now + after, self.set), timer);
        }
    }
}

impl foca::Identity for Id {
    type Addr = u64;

    fn addr(&self) -> u64 {
        self.run
    }

    fn renew(&self) -> Option<Self> {
        Some(Self { run: self.run, generation: self.generation.checked_add(1)? })
    }

    fn win_addr_conflict(&self, other: &Self) -> bool {
        self.generation > other.generation
    }
}

/// Writing cannot run out of room: a header goes into an empty packet, and an update into a `Vec`.
struct Codec;

impl foca::Codec<Id> for Codec {
    type Error = Malformed;

    fn encode_header(&mut self, header: &Header<Id>, mut to: impl BufMut) -> Result<(), Malformed> {
        wire::put_header(&mut to, header);
        Ok(())
    }

    fn decode_header(&mut self, mut data: impl Buf) -> Result<Header<Id>, Malformed> {
        wire::get_header(&mut data)
    }

    fn encode_member(&mut self, update: &Update, mut to: impl BufMut) -> Result<(), Malformed> {
        wire::put_update(&mut to, update);
        Ok(())
    }

    fn decode_member(&mut self, mut data: impl Buf) -> Result<Update, Malformed> {
        wire::get_update(&mut data)
    }
}

/// Takes the entries of [`Swim::spread`], all of which are news.
struct Entries;

struct Run(u64);

impl foca::Invalidates for Run {
    fn invalidates(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

impl foca::BroadcastHandler<Id> for Entries {
    type Key = Run;
    type Error = Malformed;

    fn receive_item(&mut self, mut entry: &[u8], _: Option<&Id>) -> Result<Option<Run>, Malformed> {
        Ok(Some(Run(entry.try_get_u64()?)))
    }
}
