//! Forgetting an absent member on every node, at an operator's word.
//!
//! The node that is told lists the identity in its own entry, as a *notice*. A notice therefore
//! spreads and heals as entries do, and a release that does not know the field passes it on. Each node
//! acts once on a notice, and only if the member is absent in its own view too.
//!
//! The member's runs stay in the roster for their hour, where nothing shows them. Otherwise a node that
//! has missed the death would bring the member back as a new one.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Instant;

use super::limits::{FORGET, MAX_MEMBERS, NOTICE_SPREAD, NOTICE_WAIT};
use super::{Gossip, Member, Presence, fields};

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CannotForget {
    #[error("it is alive; stop rctun there first")]
    Alive,
    /// The earlier notices have yet to spread.
    #[error("too many members were forgotten just now; try again")]
    Busy,
    #[error("this node's own gossip entry is too large to carry that; do it on another node")]
    NoRoom,
}

#[derive(Default)]
pub(super) struct Notices {
    /// This node's notices and when each was given, oldest first.
    given: Vec<(IpAddr, Instant)>,
    /// The notices that have not been acted on, and when each lapses.
    pending: BTreeMap<IpAddr, Instant>,
    /// See [`Gossip::take_forgotten`].
    done: BTreeSet<IpAddr>,
}

impl Gossip {
    /// Has every node forget the absent member `identity`, which this node need not know.
    pub fn forget(&mut self, identity: IpAddr, now: Instant) -> Result<(), CannotForget> {
        self.set_time(now);
        if self.is_alive(identity) {
            return Err(CannotForget::Alive);
        }
        let mut given = self.notices.given.clone();
        given.retain(|&(other, _)| other != identity);
        given.push((identity, self.now));
        while !self.has_room_for(&given) {
            match given.remove(0) {
                _ if given.is_empty() => return Err(CannotForget::NoRoom),
                (_, when) if self.now - when < NOTICE_SPREAD => return Err(CannotForget::Busy),
                _ => {}
            }
        }
        self.notices.given = given;
        self.notices.pending.insert(identity, self.now + NOTICE_WAIT);
        self.review_notices();
        Ok(())
    }

    /// The identities that were forgotten by a notice since the last call. The caller may know of them
    /// from before this run, so they need not have had an event.
    pub fn take_forgotten(&mut self) -> BTreeSet<IpAddr> {
        std::mem::take(&mut self.notices.done)
    }

    /// Takes the new and the withdrawn notices of a member's entry, before the roster has that entry.
    pub(super) fn take_notices(&mut self, member: &Member) {
        if member.forgotten.is_empty() && self.notices.pending.is_empty() {
            return;
        }
        let known = self.roster.member(member.run).map(|it| it.forgotten).unwrap_or_default();
        for withdrawn in known.iter().filter(|it| !member.forgotten.contains(it)) {
            self.notices.pending.remove(withdrawn);
        }
        for &identity in member.forgotten.iter().filter(|it| !known.contains(it)) {
            if self.notices.pending.len() < MAX_MEMBERS {
                self.notices.pending.insert(identity, self.now + NOTICE_WAIT);
            }
        }
    }

    /// Acts on the pending notices, and brings those in this node's entry up to date.
    pub(super) fn review_notices(&mut self) {
        for (identity, lapses) in std::mem::take(&mut self.notices.pending) {
            if self.now >= lapses {
                continue;
            }
            if self.is_alive(identity) {
                self.notices.pending.insert(identity, lapses);
            } else {
                self.dismiss(identity);
            }
        }
        // A notice ends when its member returns, or a later restart of that member would be affected.
        let (holders, now) = (&self.holders, self.now);
        self.notices.given.retain(|&(it, when)| now - when < FORGET && !holders.is_in_use(it));
        let listed = identities(&self.notices.given);
        if listed != self.me.forgotten {
            self.me.forgotten = listed;
            self.publish(Presence::Live);
        }
    }

    fn is_alive(&self, identity: IpAddr) -> bool {
        self.holders.is_in_use(identity) || self.connected.contains(&identity)
    }

    fn has_room_for(&self, notices: &[(IpAddr, Instant)]) -> bool {
        let me = Member { forgotten: identities(notices), ..self.me.clone() };
        fields::parse(me.run, &fields::encode(&me)).is_ok_and(|it| it.forgotten == me.forgotten)
    }

    fn dismiss(&mut self, identity: IpAddr) {
        let has_identity =
            |&run: &u64| self.roster.member(run).is_some_and(|it| it.identity() == identity);
        for run in Vec::from_iter(self.roster.runs(false).filter(has_identity)) {
            self.roster.edit(run, |known| known.is_dismissed = true);
        }
        self.holders.review(identity);
        self.earlier_contacts.retain(|contact| contact.identity != identity);
        self.notices.done.insert(identity);
    }
}

fn identities(notices: &[(IpAddr, Instant)]) -> Vec<IpAddr> {
    notices.iter().map(|&(identity, _)| identity).collect()
}
