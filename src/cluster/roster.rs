//! Every run of a daemon that this node knows, its own included, and digests of the live ones.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

use super::fields;
use super::member::Member;
use super::wire::{BUCKETS, Entry, Id, Presence, short_hash};

pub struct Known {
    pub generation: u32,
    pub presence: Presence,
    /// Zero while only its probes have arrived. It then has no fields.
    pub version: u32,
    pub since: u64,
    /// These bytes have been parsed once without an error.
    pub fields: Arc<[u8]>,
    /// Where the member was last heard from. Without this, datagrams go to all its endpoints.
    pub route: Option<SocketAddr>,
    /// Whether an operator has had the member forgotten. That ends when it is live again.
    pub is_dismissed: bool,
}

impl Known {
    pub fn is_live(&self) -> bool {
        self.presence == Presence::Live
    }

    fn entry(&self, run: u64) -> Option<Entry<'_>> {
        let Self { generation, presence, version, since, ref fields, .. } = *self;
        (version > 0).then_some(Entry {
            id: Id { run, generation },
            presence,
            version,
            since,
            fields,
        })
    }

    /// What the member adds to its bucket's digest.
    fn digest(&self, run: u64) -> u32 {
        if !self.is_live() || self.version == 0 {
            return 0;
        }
        let state = u128::from(run) << 64 | u128::from(self.generation) << 32;
        short_hash(&(state | u128::from(self.version)).to_be_bytes())
    }
}

pub struct Roster {
    known: BTreeMap<u64, Known>,
    live: usize,
    digests: Box<[u32; BUCKETS]>,
    digest: u32,
}

impl Roster {
    pub fn new() -> Self {
        Self { known: BTreeMap::new(), live: 0, digests: Box::new([0; BUCKETS]), digest: 0 }
    }

    pub fn count(&self) -> usize {
        self.known.len()
    }

    pub fn live(&self) -> usize {
        self.live
    }

    pub fn digest(&self) -> u32 {
        self.digest
    }

    pub fn digests(&self) -> Box<[u32; BUCKETS]> {
        self.digests.clone()
    }

    pub fn get(&self, run: u64) -> Option<&Known> {
        self.known.get(&run)
    }

    pub fn is_live(&self, run: u64) -> bool {
        self.get(run).is_some_and(Known::is_live)
    }

    pub fn entry(&self, run: u64) -> Option<Entry<'_>> {
        self.get(run)?.entry(run)
    }

    pub fn member(&self, run: u64) -> Option<Member> {
        fields::parse(run, self.entry(run)?.fields).ok()
    }

    pub fn live_member(&self, run: u64) -> Option<Member> {
        self.get(run).filter(|known| known.is_live()).and_then(|_| self.member(run))
    }

    /// The runs that are live, or those that are not.
    pub fn runs(&self, live: bool) -> impl Iterator<Item = u64> {
        self.known.iter().filter(move |(_, known)| known.is_live() == live).map(|(&run, _)| run)
    }

    /// The entries, from run `start` on, of the buckets whose digests are not `theirs`.
    pub fn differing(
        &self,
        start: u64,
        theirs: &[u32; BUCKETS],
    ) -> impl Iterator<Item = Entry<'_>> {
        let differs = |run| self.digests[bucket(run)] != theirs[bucket(run)];
        let known = self.known.range(start..).filter(move |&(&run, _)| differs(run));
        known.filter_map(|(&run, known)| known.entry(run))
    }

    /// Adds a live member of which nothing else is known yet.
    pub fn insert(&mut self, Id { run, generation }: Id) {
        let presence = Presence::Live;
        let fields = Arc::default();
        let known = Known {
            generation,
            presence,
            version: 0,
            since: 0,
            fields,
            route: None,
            is_dismissed: false,
        };
        let old = self.known.insert(run, known);
        debug_assert!(old.is_none());
        self.live += 1;
    }

    pub fn edit(&mut self, run: u64, edit: impl FnOnce(&mut Known)) {
        let Some(known) = self.known.get_mut(&run) else { return };
        let was_live = known.is_live();
        let before = known.digest(run);
        edit(known);
        known.is_dismissed &= !known.is_live();
        self.live = self.live + usize::from(known.is_live()) - usize::from(was_live);
        let change = before ^ known.digest(run);
        self.digests[bucket(run)] ^= change;
        self.digest ^= change;
    }

    pub fn set_route(&mut self, run: u64, route: Option<SocketAddr>) {
        if let Some(known) = self.known.get_mut(&run) {
            known.route = route;
        }
    }

    /// Removes a member that is not live.
    pub fn remove(&mut self, run: u64) -> Option<Id> {
        let known = self.known.remove(&run)?;
        debug_assert!(!known.is_live());
        Some(Id { run, generation: known.generation })
    }
}

fn bucket(run: u64) -> usize {
    run.to_be_bytes()[0].into()
}
