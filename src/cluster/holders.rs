//! Which member holds each tunnel address, and the events that tell the caller so.
//!
//! The answer depends only on the live members' entries, so nodes with equal rosters agree. Events
//! are worked out when they are asked for: changes that the caller has not seen yet merge.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use rustc_hash::FxHashSet;

use super::fields;
use super::member::Member;
use super::roster::Roster;
use super::wire::Presence;

/// News of other members, by identity. This node's own identity is only ever in a conflict.
#[derive(Clone, Debug, PartialEq, Eq)]
#[expect(clippy::large_enum_variant, reason = "events are made one at a time, and most are `Up`")]
pub enum Event {
    /// A member is new, is back, or has changed. It replaces whatever had its identity, such as an
    /// earlier run. Addresses that it has lost in a conflict are left out.
    Up(Member),
    /// The member has stopped answering. An `Up`, `Left` or `Forgotten` follows.
    Silent(IpAddr),
    /// The member has stopped cleanly. An `Up` or `Forgotten` follows.
    Left(IpAddr),
    /// The member has been absent for [`super::FORGET`], no longer has this identity, or is forgotten at
    /// an operator's word.
    Forgotten(IpAddr),
    Conflict(Box<Conflict>),
}

/// Two live members have one address. Either may be this node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Conflict {
    pub address: IpAddr,
    /// The member that had the address first, and keeps it.
    pub first: Member,
    /// If the address is its identity, this member is not `Up` anywhere while the conflict lasts.
    pub second: Member,
}

/// What the caller was last told of an identity.
#[derive(Clone, PartialEq, Eq)]
struct Told {
    run: u64,
    /// Shared with the roster, until the entry there changes.
    fields: Arc<[u8]>,
    /// The [`fields::address_bits`] of the addresses that the member holds.
    held: u8,
    presence: Presence,
}

impl Told {
    fn member(&self) -> Option<Member> {
        let mut member = fields::parse(self.run, &self.fields).ok()?;
        member.addresses = fields::select_addresses(&member.addresses, self.held);
        Some(member)
    }
}

#[derive(Default)]
pub struct Holders {
    me: u64,
    /// Each address of each live run, and whether the run has yielded it.
    addresses: BTreeMap<(IpAddr, u64), bool>,
    /// Each socket of each live run.
    sockets: BTreeSet<(SocketAddr, u64)>,
    /// Live runs whose daemon has restarted. SWIM has yet to find them dead.
    replaced: FxHashSet<u64>,
    /// For an address and a run that lost it, the run that keeps it.
    conflicts: BTreeMap<(IpAddr, u64), u64>,
    told: BTreeMap<IpAddr, Told>,
    changed: BTreeSet<IpAddr>,
    events: VecDeque<Event>,
}

impl Holders {
    pub fn new(me: u64) -> Self {
        Self { me, ..Self::default() }
    }

    /// Takes in a change of one run: what it was and what it is, each only if live.
    pub fn update(&mut self, roster: &Roster, before: Option<&Member>, after: Option<&Member>) {
        if let Some(member) = before {
            self.replaced.remove(&member.run);
            for socket in member.sockets() {
                self.sockets.remove(&(socket, member.run));
            }
            for &address in &member.addresses {
                self.addresses.remove(&(address, member.run));
            }
        }
        if let Some(member) = after {
            for &address in &member.addresses {
                self.addresses.insert((address, member.run), member.yielded.contains(&address));
            }
            self.sockets.extend(member.sockets().map(|socket| (socket, member.run)));
            self.review_replaced(roster, member);
        }
        for member in before.into_iter().chain(after) {
            for other in self.other_runs(roster, member) {
                self.review_replaced(roster, &other);
                self.touch(roster, &other);
            }
            self.touch(roster, member);
        }
    }

    /// Has the next events cover an identity whose member has changed while not live.
    pub fn review(&mut self, identity: IpAddr) {
        if self.told.contains_key(&identity) || self.is_in_use(identity) {
            self.changed.insert(identity);
        } else if self.conflicts.range(all_runs(identity)).next().is_none() {
            self.changed.remove(&identity);
        }
    }

    pub fn is_in_use(&self, address: IpAddr) -> bool {
        self.runs_with(address).next().is_some()
    }

    /// Whether a live member receives gossip at `socket`.
    pub fn is_listening(&self, socket: SocketAddr) -> bool {
        self.sockets.range((socket, 0)..=(socket, u64::MAX)).next().is_some()
    }

    fn runs_with(&self, address: IpAddr) -> impl Iterator<Item = u64> {
        self.addresses.range(all_runs(address)).map(|(&(_, run), _)| run)
    }

    /// The other live runs of the same daemon.
    pub fn other_runs(&self, roster: &Roster, member: &Member) -> Vec<Member> {
        let others = self.runs_with(member.identity()).filter(|&run| run != member.run);
        others
            .filter_map(|run| roster.member(run))
            .filter(|other| other.is_same_daemon(member))
            .collect()
    }

    fn review_replaced(&mut self, roster: &Roster, member: &Member) {
        let newness = |run| (run == self.me, seniority(roster, run));
        let others = self.other_runs(roster, member);
        if others.iter().any(|other| newness(other.run) > newness(member.run)) {
            self.replaced.insert(member.run);
        } else {
            self.replaced.remove(&member.run);
        }
    }

    /// Marks a member's addresses as changed, and the identities of all others that have them.
    fn touch(&mut self, roster: &Roster, member: &Member) {
        for &address in &member.addresses {
            let rivals = self.runs_with(address).filter(|&run| run != member.run);
            let rivals: Vec<_> = rivals.filter_map(|run| roster.member(run)).collect();
            self.changed.extend(rivals.iter().map(Member::identity));
            self.review(address);
        }
    }

    fn contenders(&self, address: IpAddr) -> impl Iterator<Item = u64> {
        self.runs_with(address).filter(|run| !self.replaced.contains(run))
    }

    /// The earliest of the runs that have the address and have not yielded it.
    pub fn holder(&self, roster: &Roster, address: IpAddr) -> Option<u64> {
        let candidates = self.contenders(address).filter(|&run| !self.addresses[&(address, run)]);
        candidates.min_by_key(|&run| seniority(roster, run))
    }

    /// The member as of the last event for `identity`.
    pub fn member(&self, identity: IpAddr) -> Option<(Member, Presence)> {
        let told = self.told.get(&identity)?;
        Some((told.member()?, told.presence))
    }

    /// The run of [`Self::member`].
    pub fn run(&self, identity: IpAddr) -> Option<u64> {
        self.told.get(&identity).map(|told| told.run)
    }

    /// The identities that have a [`Self::member`], in ring order from `start`.
    pub fn ring(&self, start: IpAddr) -> impl Iterator<Item = (IpAddr, Presence)> {
        let ring = self.told.range(start..).chain(self.told.range(..start));
        ring.map(|(&identity, told)| (identity, told.presence))
    }

    pub fn conflicts(&self, roster: &Roster) -> impl Iterator<Item = Conflict> {
        let conflicts = self.conflicts.iter();
        conflicts
            .filter_map(|(&(address, second), &first)| conflict(roster, address, first, second))
    }

    pub fn next_event(&mut self, roster: &Roster, own_identity: IpAddr) -> Option<Event> {
        while self.events.is_empty() {
            let address = self.changed.pop_first()?;
            let holder = self.holder(roster, address);
            let member =
                holder.filter(|_| address != own_identity).and_then(|run| roster.member(run));
            let event = match member.filter(|member| member.identity() == address) {
                Some(member) => self.tell_up(roster, &member),
                None => self.tell_absent(roster, address),
            };
            self.events.extend(event);
            self.tell_conflicts(roster, address, holder);
        }
        self.events.pop_front()
    }

    fn tell_up(&mut self, roster: &Roster, member: &Member) -> Option<Event> {
        let run = member.run;
        let held =
            fields::address_bits(&member.addresses, |it| self.holder(roster, it) == Some(run));
        let fields = roster.get(run)?.fields.clone();
        let told = Told { run, fields, held, presence: Presence::Live };
        let old = self.told.insert(member.identity(), told.clone());
        if old.as_ref() == Some(&told) { None } else { told.member().map(Event::Up) }
    }

    fn tell_absent(&mut self, roster: &Roster, identity: IpAddr) -> Option<Event> {
        let told = self.told.get_mut(&identity)?;
        let has_identity = roster.member(told.run).is_some_and(|it| it.identity() == identity);
        let presence = roster
            .get(told.run)
            .filter(|it| has_identity && !it.is_dismissed)
            .map(|known| known.presence);
        let (presence, event) = match presence {
            Some(Presence::Silent) => (Presence::Silent, Event::Silent(identity)),
            Some(Presence::Left) => (Presence::Left, Event::Left(identity)),
            Some(Presence::Live) | None => {
                self.told.remove(&identity);
                return Some(Event::Forgotten(identity));
            }
        };
        if presence == Presence::Left && told.presence != presence {
            // A farewell may bring the first news of the member's last change.
            let held = told.member()?.addresses;
            told.held =
                fields::address_bits(&roster.member(told.run)?.addresses, |it| held.contains(&it));
            told.fields = roster.get(told.run)?.fields.clone();
        }
        (std::mem::replace(&mut told.presence, presence) != presence).then_some(event)
    }

    fn tell_conflicts(&mut self, roster: &Roster, address: IpAddr, holder: Option<u64>) {
        let old: BTreeMap<_, _> =
            self.conflicts.extract_if(all_runs(address), |_, _| true).collect();
        let Some(first) = holder else { return };
        for second in self.contenders(address).filter(|&run| run != first).collect::<Vec<_>>() {
            self.conflicts.insert((address, second), first);
            if old.get(&(address, second)) != Some(&first) {
                let conflict = conflict(roster, address, first, second);
                self.events.extend(conflict.map(|conflict| Event::Conflict(conflict.into())));
            }
        }
    }
}

/// Lower for a run that started earlier.
pub fn seniority(roster: &Roster, run: u64) -> (Option<u64>, u64) {
    (roster.get(run).map(|known| known.since), run)
}

fn conflict(roster: &Roster, address: IpAddr, first: u64, second: u64) -> Option<Conflict> {
    Some(Conflict { address, first: roster.member(first)?, second: roster.member(second)? })
}

fn all_runs(address: IpAddr) -> std::ops::RangeInclusive<(IpAddr, u64)> {
    (address, 0)..=(address, u64::MAX)
}
