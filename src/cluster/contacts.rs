//! The members that a node remembers across a restart, in case its seeds are dead by then.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

use super::limits::{FORGET, MAX_CONTACTS, MAX_ENDPOINTS};
use super::wire::{Presence, put_address, short_hash};
use super::{Gossip, Member};
use crate::config::Endpoint;

/// What it takes to greet a member that is not live.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Contact {
    pub identity: IpAddr,
    pub join_digest: u32,
    pub sockets: Vec<SocketAddr>,
}

impl Contact {
    pub(super) fn of(member: &Member) -> Self {
        let sockets = member.sockets().collect();
        Self { identity: member.identity(), join_digest: member.join_digest, sockets }
    }

    /// The receiver of a hello for this member alone: a hash of its identity, then its join digest.
    pub fn receiver(&self) -> u64 {
        u64::from(identity_hash(self.identity)) << 32 | u64::from(self.join_digest)
    }
}

fn identity_hash(identity: IpAddr) -> u32 {
    let mut bytes = Vec::new();
    put_address(&mut bytes, identity);
    short_hash(&bytes)
}

/// Stands for the cluster that a node was told to join. It is never zero, and ignores the order.
pub fn join_digest(join: &[Endpoint]) -> u32 {
    let lines = BTreeSet::from_iter(join.iter().map(|seed| format!("{seed}\n")));
    short_hash(String::from_iter(lines).as_bytes()).max(1)
}

impl Gossip {
    /// Takes an earlier run's [`Self::contacts`], and greets them until they are members.
    pub fn set_contacts(&mut self, mut contacts: Vec<Contact>) {
        contacts.retain(|contact| contact.identity != self.me.identity());
        contacts.truncate(MAX_CONTACTS);
        for contact in &mut contacts {
            contact.sockets.truncate(MAX_ENDPOINTS);
        }
        self.earlier_contacts = contacts;
        self.contacts_expire = self.now + FORGET;
        self.search_now();
    }

    /// The members to remember, sorted by identity: the live ones that follow this node in ring
    /// order, topped up with absent ones and then with earlier contacts.
    pub fn contacts(&self) -> Vec<Contact> {
        let ring = || self.holders.ring(self.me.identity());
        let live = ring().filter(|&(_, presence)| presence == Presence::Live);
        let absent = ring().filter(|&(_, presence)| presence != Presence::Live);
        let members = live.chain(absent).filter_map(|(identity, _)| self.member(identity));
        let earlier =
            self.earlier_contacts.iter().filter(|it| self.holders.run(it.identity).is_none());
        let all = members.map(|(member, _)| Contact::of(&member)).chain(earlier.cloned());
        let mut contacts = Vec::from_iter(all.take(MAX_CONTACTS));
        contacts.sort_by_key(|contact| contact.identity);
        contacts
    }

    /// Drops the earlier contacts that have become members, or have had their time.
    pub(super) fn expire_contacts(&mut self) {
        if self.is_alone() {
            self.contacts_expire = self.now + FORGET;
        } else if self.contacts_expire <= self.now {
            self.earlier_contacts.clear();
        }
        self.earlier_contacts.retain(|contact| !self.holders.is_in_use(contact.identity));
    }

    /// Keeps a member that is being forgotten as a contact, if this node has nobody else.
    pub(super) fn keep_as_contact(&mut self, member: &Member) {
        self.earlier_contacts.retain(|contact| contact.identity != member.identity());
        if self.is_alone()
            && self.holders.run(member.identity()) == Some(member.run)
            && self.earlier_contacts.len() < MAX_CONTACTS
        {
            self.earlier_contacts.push(Contact::of(member));
        }
    }

    /// Whether each half of a hello's receiver is zero or this node's. A sender that this node knows
    /// is in its cluster already, and may have missed a change of `join`.
    pub(super) fn is_hello_for_me(&self, sender: u64, receiver: u64) -> bool {
        let matches = |half: u64, own: u32| half == 0 || half == u64::from(own);
        matches(receiver >> 32, identity_hash(self.me.identity()))
            && (matches(receiver & u64::from(u32::MAX), self.me.join_digest)
                || self.roster.get(sender).is_some())
    }
}
