//! Which member holds each tunnel address, and the events that tell the caller so.
//!
//! The answer depends only on the live members' entries, so nodes with equal rosters agree. Events
//! are worked out when they are asked for: changes that the caller has not seen yet merge.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::{IpAddr, SocketAddr};

use rustc_hash::{FxHashMap, FxHashSet};

use super::member::Member;
use super::roster::Roster;
use super::wire::Presence;

/// News of other members, by identity. This node's own identity is only ever in a conflict.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// A member is new, is back, or has changed. It replaces whatever had its identity, such as an
    /// earlier run. Addresses that it has lost in a conflict are left out.
    Up(Member),
    /// It has stopped answering. An `Up`, `Left` or `Forgotten` follows.
    Silent(IpAddr),
    /// It has stopped cleanly.
    Left(IpAddr),
    /// It has been silent for [`super::FORGET`], or no longer has this identity.
    Forgotten(IpAddr),
    Conflict(Box<Conflict>),
}

/// Two live members claim one address. Either may be this node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Conflict {
    pub address: IpAddr,
    /// It started first, and keeps the address.
    pub first: Member,
    /// If the address is its identity, it is not `Up` anywhere while the conflict lasts.
    pub second: Member,
}

/// What the caller was last told of an identity.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Told {
    run: u64,
    version: u32,
    /// A bit for each of its addresses that was left out.
    lost: u8,
    silent: bool,
}

#[derive(Default)]
pub struct Holders {
    me: u64,
    /// Each address of each live run.
    claims: BTreeSet<(IpAddr, u64)>,
    /// Each socket of each live run.
    sockets: BTreeSet<(SocketAddr, u64)>,
    /// Live runs whose daemon has restarted. SWIM has yet to find them dead.
    replaced: FxHashSet<u64>,
    /// For an address and a run that lost it, the run that keeps it.
    conflicts: BTreeMap<(IpAddr, u64), u64>,
    told: FxHashMap<IpAddr, Told>,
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
            member.sockets().for_each(|socket| _ = self.sockets.remove(&(socket, member.run)));
            for &address in &member.addresses {
                self.claims.remove(&(address, member.run));
            }
        }
        if let Some(member) = after {
            self.claims.extend(member.addresses.iter().map(|&address| (address, member.run)));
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
        if self.told.contains_key(&identity) || self.is_claimed(identity) {
            self.changed.insert(identity);
        } else if self.conflicts.range(all_runs(identity)).next().is_none() {
            self.changed.remove(&identity);
        }
    }

    pub fn is_claimed(&self, address: IpAddr) -> bool {
        self.claimants(address).next().is_some()
    }

    /// Whether a live member receives gossip at `socket`.
    pub fn is_listening(&self, socket: SocketAddr) -> bool {
        self.sockets.range((socket, 0)..=(socket, u64::MAX)).next().is_some()
    }

    fn claimants(&self, address: IpAddr) -> impl Iterator<Item = u64> {
        self.claims.range(all_runs(address)).map(|&(_, run)| run)
    }

    /// The other live runs of the same daemon: they have its identity and one of its sockets.
    fn other_runs(&self, roster: &Roster, member: &Member) -> Vec<Member> {
        let others = self.claimants(member.identity()).filter(|&run| run != member.run);
        others
            .filter_map(|run| roster.member(run))
            .filter(|other| other.identity() == member.identity())
            .filter(|other| other.sockets().any(|a| member.sockets().any(|b| a == b)))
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

    /// Marks a member's addresses as changed, and the identities of all others that claim them.
    fn touch(&mut self, roster: &Roster, member: &Member) {
        for &address in &member.addresses {
            let rivals = self.claimants(address).filter(|&run| run != member.run);
            let rivals: Vec<_> = rivals.filter_map(|run| roster.member(run)).collect();
            self.changed.extend(rivals.iter().map(Member::identity));
            self.review(address);
        }
    }

    fn contenders(&self, address: IpAddr) -> impl Iterator<Item = u64> {
        self.claimants(address).filter(|run| !self.replaced.contains(run))
    }

    fn holder(&self, roster: &Roster, address: IpAddr) -> Option<u64> {
        self.contenders(address).min_by_key(|&run| seniority(roster, run))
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
                Some(member) => self.tell_up(roster, member),
                None => self.tell_absent(roster, address),
            };
            self.events.extend(event);
            self.tell_conflicts(roster, address, holder);
        }
        self.events.pop_front()
    }

    fn tell_up(&mut self, roster: &Roster, mut member: Member) -> Option<Event> {
        let (run, mut lost) = (member.run, 0);
        member.addresses.retain(|&address| {
            let kept = self.holder(roster, address) == Some(run);
            lost = lost << 1 | u8::from(!kept);
            kept
        });
        let told = Told { run, version: roster.get(run)?.version, lost, silent: false };
        (self.told.insert(member.identity(), told) != Some(told)).then_some(Event::Up(member))
    }

    fn tell_absent(&mut self, roster: &Roster, identity: IpAddr) -> Option<Event> {
        let told = self.told.get_mut(&identity)?;
        let event = match roster.get(told.run).map(|known| known.presence) {
            Some(Presence::Silent) => {
                let was_silent = std::mem::replace(&mut told.silent, true);
                return (!was_silent).then_some(Event::Silent(identity));
            }
            Some(Presence::Left) => Event::Left(identity),
            Some(Presence::Live) | None => Event::Forgotten(identity),
        };
        self.told.remove(&identity);
        Some(event)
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
fn seniority(roster: &Roster, run: u64) -> (Option<u64>, u64) {
    (roster.get(run).map(|known| known.since), run)
}

fn conflict(roster: &Roster, address: IpAddr, first: u64, second: u64) -> Option<Conflict> {
    Some(Conflict { address, first: roster.member(first)?, second: roster.member(second)? })
}

fn all_runs(address: IpAddr) -> std::ops::RangeInclusive<(IpAddr, u64)> {
    (address, 0)..=(address, u64::MAX)
}
