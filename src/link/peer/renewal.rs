//! Ending connections without losing a packet: by renewal under new terms, or by parting.
//!
//! An outdated connection is replaced as one on a worse path is: a new one is made, and the old one
//! drains. If the old one may not go on for that long, the nodes part. Each stops putting packets on
//! its connections, and says goodbye behind the last one. A connection is closed when its goodbye is
//! answered, and packets that come meanwhile wait for the next.

use std::time::Instant;

use super::{
    Action, Attempt, Cause, Conn, ConnKey, Liveness, PeerLink, PeerState, Role, Settings, Via, Want,
};
use crate::link::control::Record;
use crate::link::dial::Dialer;
use crate::link::handshake::Features;
use crate::link::machine;
use crate::link::timers::{LAST_PARTING, PARTING, PINGED, REKEY, RENEWAL, RESTART};

/// A connected peer's traffic is looked at this many times in one `idle-timeout`.
const IDLE_CHECKS: u32 = 4;

/// What the idle check last saw.
#[derive(Clone, Copy)]
pub(super) struct Activity {
    /// The packet count, once it has been read, and when it last changed.
    count: Option<u64>,
    changed: Instant,
    pub next_check: Instant,
}

impl Conn {
    /// When an encrypted connection is renewed for the sake of new keys. Its caller goes first.
    pub(super) fn rekey_time(&self) -> Option<Instant> {
        let age = if self.is_our_call { REKEY } else { REKEY + REKEY / 16 };
        (self.cipher().is_some() && !self.is_outdated).then(|| self.machine.since() + age)
    }
}

impl PeerLink {
    pub(super) fn is_parting(&self) -> bool {
        self.conns.iter().any(|conn| matches!(conn.role, Role::Parting { .. }))
    }

    pub(super) fn configure(&mut self, settings: Settings, now: Instant) {
        let old = std::mem::replace(&mut self.settings, settings);
        let new = self.settings.clone();
        if new.liveness != old.liveness {
            self.liveness_changed(now);
        }
        if new.want == Want::Never {
            self.part(now);
            return self
                .end_all(Cause::Parted, now, |_, it| !matches!(it.role, Role::Parting { .. }));
        }
        let has_other_paths = !new.has_paths_of(&old);
        let terms = |it: &Settings| (it.local.identity, it.local.mtu, it.features());
        if !has_other_paths
            && (terms(&new), &new.local.keys, new.requires_encryption())
                == (terms(&old), &old.local.keys, old.requires_encryption())
        {
            return;
        }
        self.end_all(Cause::Reconfigured, now, |_, conn| conn.proved().is_none());
        let listed = Vec::from_iter(self.conns.iter().map(|it| self.endpoint_of(it.remote.ip())));
        if has_other_paths {
            self.paths.rebuild(&old, &new);
        }
        self.paths.redial(Dialer::start_afresh, now);

        let (gained, lost) = (new.features() - old.features(), old.features() - new.features());
        for (conn, endpoint) in self.conns.iter_mut().zip(listed) {
            let proved = conn.proved().expect("the others have been closed");
            let agreed = proved.terms.features;
            let has_moved = endpoint.is_some_and(|at| !new.endpoints.contains(&old.endpoints[at]));
            let is_authorised = match &proved.key {
                Some(key) => new.local.keys.contains(key),
                None => new.local.keys.is_empty() && !has_moved,
            };
            // The old terms would refuse a larger packet, and the kernel would remember that.
            let is_forbidden = new.local.mtu > old.local.mtu
                || new.local.identity != old.local.identity
                || new.requires_encryption() && !agreed.contains(Features::ENCRYPTION);
            // A connection must not stay on a port or in a partition that is no longer allowed.
            let has_other_terms = new.local.mtu != old.local.mtu
                || !gained.is_empty()
                || agreed.intersects(lost)
                || conn.key.0 == Via::TcpSetup && new.local.rdma_ports != old.local.rdma_ports;
            let expires = if is_forbidden {
                Some(now)
            } else if !is_authorised || !new.allows(conn.key.0) || has_other_terms {
                Some(if new.paths() == 0 { now } else { now + RENEWAL })
            } else {
                None
            };
            conn.expires = conn.expires.into_iter().chain(expires).min();
            conn.is_outdated |= expires.is_some() || has_moved || !new.has_ports_of(&old);
            conn.target.take_if(|_| has_other_paths);
        }
    }

    fn liveness_changed(&mut self, now: Instant) {
        self.awaited_until = (self.settings.liveness == Liveness::Left).then(|| now + RESTART);
        // What the calls to an earlier run have shown may no longer hold.
        self.end_all(Cause::Reconfigured, now, |_, conn| conn.is_unanswered());
        self.paths.forget_failures();
        self.paths.go_back_to(None);
        self.has_parted = false;
        if self.attempt != Attempt::Failed {
            self.attempt = Attempt::None;
        }
    }

    pub(super) fn run_timers(&mut self, activity: u64, now: Instant) {
        self.awaited_until.take_if(|until| now >= *until);
        let is_due = |conn: &&Conn| conn.deadline().is_some_and(|due| due <= now);
        let due = self.conns.iter().filter(is_due).map(|conn| (conn.key, conn.number, conn.role));
        for (key, number, role) in Vec::from_iter(due) {
            match role {
                Role::Calling | Role::Answering => {
                    self.advance(key, machine::Input::Timer, &|_| Ok(()), now);
                }
                Role::Current { .. } => {
                    self.dialer(number, now).start_afresh(now);
                    if let Some(conn) = self.conn_mut(key) {
                        conn.is_outdated = true;
                    }
                }
                Role::Draining { .. } => self.end(key, Cause::Replaced, now),
                Role::Parting { .. } => {
                    self.end(key, Cause::Lost("the peer did not confirm a clean disconnect"), now)
                }
            }
        }
        self.check_idle(activity, now);
    }

    /// Both nodes must agree to idle connections, and the peer must be known to be there for the next.
    fn may_idle(&self) -> bool {
        matches!(self.settings.liveness, Liveness::Alive(_))
            && self.works()
            && self.proved.is_some_and(|(_, terms)| terms.features.contains(Features::IDLE))
    }

    pub(super) fn start_idle_checks(&mut self, now: Instant) {
        if self.settings.idle_timeout().is_some() && self.may_idle() {
            self.activity.get_or_insert(Activity { count: None, changed: now, next_check: now });
        }
    }

    /// A ping wakes an idle peer, and puts off the closing of a connected one.
    pub(super) fn pinged(&mut self, now: Instant) {
        if self.state() == PeerState::Idle {
            self.wake();
            self.is_only_pinged = true;
        }
        if let Some(activity) = &mut self.activity {
            activity.changed = now;
        }
    }

    fn check_idle(&mut self, count: u64, now: Instant) {
        let Some(timeout) = self.settings.idle_timeout().filter(|_| self.may_idle()) else {
            return self.activity = None;
        };
        let count = Some(count);
        self.is_only_pinged &=
            self.activity.is_none_or(|it| it.count.is_none() || it.count == count);
        let timeout = if self.is_only_pinged { timeout.min(PINGED) } else { timeout };
        let changed = self.activity.filter(|it| it.count == count).map_or(now, |it| it.changed);
        let next_check = (changed + timeout).min(now + timeout / IDLE_CHECKS);
        self.activity = Some(Activity { count, changed, next_check });
        if now >= changed + timeout {
            self.part(now);
        }
    }

    /// Parts if a current connection may no longer be used. Returns whether it did.
    pub(super) fn part_if_expired(&mut self, now: Instant) -> bool {
        // No call will replace a connection whose number is no longer in use.
        let is_surplus = |conn: &Conn| conn.is_outdated && conn.number >= self.connections();
        let has_expired =
            self.current().any(|conn| is_surplus(conn) || conn.expires.is_some_and(|it| it <= now));
        if has_expired {
            self.part(now);
        }
        has_expired
    }

    /// Says goodbye on each working connection, and gives up the calls that carry nothing yet.
    fn part(&mut self, now: Instant) {
        self.is_needed |= self.conns.iter().any(|it| it.role == Role::Current { stalled: true });
        self.end_all(Cause::Parted, now, |_, conn| {
            conn.proved().is_none() || conn.role == Role::Current { stalled: true }
        });
        let working = Vec::from_iter(self.current().map(|conn| conn.key));
        self.say_goodbye(&working, now);
        for conn in &mut self.conns {
            conn.expires = Some(now);
        }
        self.activity = None;
        self.is_only_pinged = false;
        self.has_parted = !working.is_empty();
        if !self.settings.is_member() && self.has_parted {
            self.attempt = Attempt::fixed(RESTART, now);
        }
    }

    fn say_goodbye(&mut self, keys: &[ConnKey], now: Instant) {
        let wait = if self.settings.want == Want::Never { LAST_PARTING } else { PARTING };
        for conn in self.conns.iter_mut().filter(|conn| keys.contains(&conn.key)) {
            conn.role = Role::Parting { until: now + wait, answered: false };
        }
        self.actions.push(Action::Roles(self.roles()));
        for &key in keys {
            self.send(key, &Record::Goodbye);
        }
    }

    pub(super) fn goodbye_received(&mut self, key: ConnKey, now: Instant) {
        match self.conn(key).map(|conn| conn.role) {
            Some(Role::Current { .. }) => {
                self.resumed(key, now);
                self.part(now);
            }
            // The peer had not yet seen the replacement, and will say goodbye on that one too.
            Some(Role::Draining { .. }) => self.say_goodbye(&[key], now),
            _ => {}
        }
        if let Some(Conn { role: Role::Parting { answered, .. }, .. }) = self.conn_mut(key)
            && !std::mem::replace(answered, true)
        {
            self.send(key, &Record::GoodbyeHeard);
        }
    }

    pub(super) fn goodbye_answered(&mut self, key: ConnKey, now: Instant) {
        if self.conn(key).is_some_and(|conn| matches!(conn.role, Role::Parting { .. })) {
            self.end(key, Cause::Parted, now);
        }
    }
}
