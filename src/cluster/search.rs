//! Looking for nodes that are not in the roster as live: seeds, contacts and absent members.
//!
//! It never stops, since that is how a partition heals and how a node that has no live seed is
//! found after a restart.

use std::net::SocketAddr;

use super::limits::{CLUSTER_HELLOS, FIRST_SEARCH, LONE_HELLOS, RAREST_SEARCH, SEARCH};
use super::wire::Body;
use super::{Contact, Gossip};

/// The receiver of a hello to a seed.
const ANYONE: u64 = 0;

impl Gossip {
    /// Sets where to look for the cluster. The list may be empty, or hold this node or dead ones.
    pub fn set_seeds(&mut self, mut seeds: Vec<SocketAddr>) {
        seeds.retain(|&seed| !self.is_own(seed));
        if !self.is_alone() {
            // A new seed may be in another cluster, and this node's turn to search may be far off.
            let new = seeds.iter().filter(|seed| !self.seeds.contains(seed));
            for seed in Vec::from_iter(new.copied().take(LONE_HELLOS)) {
                self.hello(seed, ANYONE);
            }
        } else if seeds != self.seeds {
            self.search_now();
        }
        self.seed_runs.retain(|seed, _| seeds.contains(seed));
        self.seeds = seeds;
    }

    /// Whether a seed other than this node is a live member.
    pub fn has_live_seed(&self) -> bool {
        self.seeds.iter().any(|&seed| self.holders.is_listening(seed))
            || self.seed_runs.values().any(|&run| self.roster.is_live(run))
    }

    pub(super) fn search_now(&mut self) {
        self.next_search = self.now;
        self.search_pause = FIRST_SEARCH;
    }

    pub(super) fn search(&mut self) {
        self.next_search = self.now + self.search_pause;
        self.search_pause = (self.search_pause * 2).min(SEARCH);

        let count = self.hellos_for(self.seeds.len());
        for seed in self.rng.choose_multiple(self.seeds.clone(), count) {
            self.hello(seed, ANYONE);
        }
        self.expire_contacts();
        let contacts = self.earlier_contacts.len();
        let count = if self.is_alone() { contacts } else { self.hellos_for(contacts) };
        for index in self.rng.choose_multiple(0..contacts, count) {
            self.greet(&self.earlier_contacts[index].clone());
        }
        let count = self.hellos_for(self.roster.count() - self.roster.live());
        if count > 0 {
            for run in self.rng.choose_multiple(self.roster.runs(false), count) {
                let is_wanted = self.roster.get(run).is_some_and(|known| !known.is_dismissed);
                let absent = self.roster.member(run).filter(|_| is_wanted);
                if absent.is_some_and(|member| !self.holders.is_in_use(member.identity())) {
                    self.ask(run);
                }
            }
        }
    }

    /// How many of `candidates` to try now. The members of a cluster share the work.
    fn hellos_for(&mut self, candidates: usize) -> usize {
        let live = self.roster.live();
        if live == 1 || candidates == 0 {
            return candidates.min(LONE_HELLOS);
        }
        let share = (CLUSTER_HELLOS * candidates).max(live / RAREST_SEARCH);
        (self.rng.usize(..live) < share).into()
    }

    /// Says hello wherever a member may be.
    pub(super) fn ask(&mut self, run: u64) {
        let route = self.roster.get(run).and_then(|known| known.route);
        if let Some(member) = self.roster.member(run) {
            let mut contact = Contact::of(&member);
            contact.sockets.extend(route.filter(|route| !contact.sockets.contains(route)));
            self.greet(&contact);
        } else if let Some(route) = route {
            // Only its probes have arrived, so its identity is unknown.
            self.hello(route, ANYONE);
        }
    }

    fn greet(&mut self, contact: &Contact) {
        for &socket in &contact.sockets {
            self.hello(socket, contact.receiver());
        }
    }

    fn hello(&mut self, to: SocketAddr, receiver: u64) {
        if !self.is_own(to) {
            let hello = Body::Hello { to, endpoints: self.me.endpoints.clone() };
            self.send(to, receiver, &hello.encode());
        }
    }
}
