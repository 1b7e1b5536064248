//! What a datagram does: first the checks, then what it asks for and what it tells.

use std::net::{IpAddr, SocketAddr};

use foca::{Header, State};

use super::auth::Envelope;
use super::counters::Refusal;
use super::limits::{DOUBT_SPREAD, MAX_ENTRIES, MAX_MEMBERS, MAX_VERSION};
use super::wire::{Body, Entry, Id, Presence, Update};
use super::{Gossip, fields};

impl Gossip {
    pub(super) fn handle(&mut self, from: SocketAddr, datagram: &[u8]) -> Result<(), Refusal> {
        let (envelope, body) = self.authenticator.verify(datagram)?;
        let body = Body::parse(body)?;
        let sender = envelope.sender;
        match &body {
            Body::Hello { to, endpoints } => {
                return self.answer_hello(from, envelope, *to, endpoints);
            }
            Body::Swim { header, .. } if header.src.run != sender => {
                return Err(Refusal::Malformed);
            }
            _ => self.accept(from, envelope)?,
        }
        match body {
            Body::Hello { .. } | Body::Welcome => self.welcomed(sender, from),
            Body::Swim { header, updates, entries } => {
                self.handle_swim(from, header, updates, &entries)?;
            }
            Body::Pull { start, digests } => {
                for body in self.page(start, &digests) {
                    self.send(from, sender, &body);
                }
            }
            Body::Entries { next, entries } => {
                let had_news = self.learn_all(&entries);
                self.pulled(sender, from, next, had_news);
                return Ok(());
            }
        }
        if envelope.digest == self.roster.digest() {
            self.has_caught_up = true;
        } else {
            self.pull(sender, from);
        }
        Ok(())
    }

    /// Nothing shows that a hello is fresh, so it changes no member, and its answer is no more than
    /// this node's run and clock.
    fn answer_hello(
        &mut self,
        from: SocketAddr,
        hello: Envelope,
        to: SocketAddr,
        endpoints: &[IpAddr],
    ) -> Result<(), Refusal> {
        // A seed can be this node, under an address that is none of its endpoints.
        if hello.sender == self.me.run {
            return Ok(());
        }
        self.seen.accept_hello(hello)?;
        let is_for_other_socket = !self.is_own(to) && self.holders.is_listening(to);
        if is_for_other_socket || !self.is_hello_for_me(hello.sender, hello.receiver) {
            return Err(Refusal::Misaddressed);
        }
        // Anyone can send a copy from another address, but not put that address under the tag.
        self.greeter = Some(from.ip()).filter(|it| endpoints.contains(it));
        // The sender would take the answer for stale if its clock were far ahead.
        let stamp = self.clock.stamp(self.now).max(hello.stamp);
        self.send_stamped(from, hello.sender, stamp, &Body::Welcome.encode());
        Ok(())
    }

    /// Passes a datagram that is for this run and is new, and notes that its sender lives.
    fn accept(&mut self, from: SocketAddr, envelope: Envelope) -> Result<(), Refusal> {
        if envelope.receiver != self.me.run || envelope.sender == self.me.run {
            return Err(Refusal::Misaddressed);
        }
        if envelope.stamp > self.clock.limit(self.now) {
            return Err(Refusal::Malformed);
        }
        self.seen.accept(envelope, self.clock.read(self.now))?;
        self.clock.advance_to(envelope.stamp, self.now);
        if self.since.is_none() {
            self.since = Some(self.clock.at_start());
            self.publish(Presence::Live);
        }
        if self.roster.get(envelope.sender).is_some_and(|known| known.route != Some(from)) {
            self.rerouted = self.roster.member(envelope.sender).map(|it| it.identity());
        }
        self.roster.set_route(envelope.sender, Some(from));
        if self.roster.is_live(envelope.sender) {
            self.doubts.end(envelope.sender);
        }
        Ok(())
    }

    fn welcomed(&mut self, run: u64, from: SocketAddr) {
        if self.seeds.contains(&from) {
            self.seed_runs.insert(from, run);
        }
        match self.roster.get(run).map(|known| (known.presence, known.generation)) {
            Some((Presence::Silent, generation)) if self.roster.live() < MAX_MEMBERS => {
                // To SWIM death is final, so the member has to be a new one.
                self.swim.forget(Id { run, generation });
                self.swim.apply(Update::alive(Id { run, generation }));
                self.follow_swim();
            }
            Some(_) => return,
            None => {}
        }
        self.send_entry(from, run, self.me.run);
    }

    fn handle_swim(
        &mut self,
        from: SocketAddr,
        header: Header<Id>,
        updates: Vec<Update>,
        entries: &[Entry],
    ) -> Result<(), Refusal> {
        let sender = header.src;
        match self.roster.get(sender.run) {
            // Its probe is answered though its entry is still on the way.
            None => {
                self.admit(sender)?;
                self.roster.set_route(sender.run, Some(from));
            }
            Some(known) if known.is_live() => {}
            Some(_) if self.may_return(sender) => {}
            // Told of its death, it comes back as the next generation.
            Some(_) => {
                self.send_entry(from, sender.run, sender.run);
                return Ok(());
            }
        }
        self.swim.receive(header);
        self.follow_swim();
        self.learn_all(entries);
        for update in updates {
            let id = *update.id();
            let wanted = if id.run == self.me.run {
                id == self.swim.id()
            } else {
                self.roster.is_live(id.run) || self.may_return(id)
            };
            if wanted && self.is_sudden_death(&update) {
                self.doubts.start(id.run, self.now, None);
            } else if wanted {
                self.swim.relay(update);
                self.follow_swim();
            }
        }
        Ok(())
    }

    /// Whether an update tells of the death of a live member that nobody was known to suspect. A
    /// node that has been cut off brings such news of members that never left.
    fn is_sudden_death(&self, update: &Update) -> bool {
        let id = *update.id();
        update.state() == State::Down
            && id.run != self.me.run
            && self.roster.is_live(id.run)
            && !self.swim.suspects(id)
    }

    /// Whether `id` is a later generation of a silent member, and there is room for it.
    fn may_return(&self, id: Id) -> bool {
        let silent = self.roster.get(id.run).filter(|known| known.presence == Presence::Silent);
        silent.is_some_and(|known| id.generation > known.generation)
            && self.roster.live() < MAX_MEMBERS
    }

    fn admit(&mut self, id: Id) -> Result<(), Refusal> {
        if self.roster.live() >= MAX_MEMBERS {
            return Err(Refusal::Full);
        }
        if self.roster.count() >= MAX_ENTRIES {
            let oldest = self.absent.keys().find(|&run| !self.is_connected(run));
            self.remove(oldest.ok_or(Refusal::Full)?);
        }
        self.roster.insert(id);
        self.swim.apply(Update::alive(id));
        self.follow_swim();
        Ok(())
    }

    /// Passes on the entries that are news, and returns whether there was one.
    fn learn_all(&mut self, entries: &[Entry]) -> bool {
        let mut had_news = false;
        for entry in entries {
            match self.learn(entry) {
                Ok(false) => {}
                Ok(true) => {
                    had_news = true;
                    self.spread(entry.id.run);
                }
                Err(reason) => self.counters.refuse(reason),
            }
        }
        had_news
    }

    /// Returns whether the entry was news.
    fn learn(&mut self, entry: &Entry) -> Result<bool, Refusal> {
        let run = entry.id.run;
        if run == self.me.run {
            self.learn_own(entry);
            return Ok(false);
        }
        let newer = match self.roster.get(run) {
            // Taking in the absent would pass them back and forth, and none would be forgotten.
            None if entry.presence != Presence::Live => return Ok(false),
            Some(known) if known.presence == Presence::Left => return Ok(false),
            known => known.is_none_or(|known| entry.version > known.version),
        };
        if newer {
            let member = fields::parse(run, entry.fields)?;
            if self.roster.get(run).is_none() {
                self.admit(entry.id)?;
            }
            self.take_notices(&member);
            self.edit(run, |known| {
                known.version = entry.version;
                known.since = entry.since;
                known.fields = entry.fields.into();
                if entry.presence == Presence::Left {
                    known.presence = Presence::Left;
                }
            });
        }
        Ok(self.learn_presence(entry) || newer)
    }

    /// Refutes this node's death, and corrects an entry of its run that it cannot have published.
    fn learn_own(&mut self, entry: &Entry) {
        let Some(own) = self.roster.entry(self.me.run) else { return };
        let has_other_content = (entry.since, entry.fields) != (own.since, own.fields);
        let is_foreign =
            entry.version > own.version || entry.version == own.version && has_other_content;
        if entry.presence == Presence::Left
            || entry.id.generation > self.swim.id().generation
            || is_foreign && entry.version >= MAX_VERSION
        {
            self.is_forged = true;
            return;
        }
        if is_foreign {
            self.roster.edit(self.me.run, |known| known.version = entry.version);
            self.publish(Presence::Live);
        }
        if entry.presence == Presence::Silent && entry.id == self.swim.id() {
            self.swim.apply(Update::down(entry.id));
            self.follow_swim();
        }
    }

    /// Returns whether the entry brought a new generation.
    fn learn_presence(&mut self, entry: &Entry) -> bool {
        let Some(known) = self.roster.get(entry.id.run) else { return false };
        let ours = Id { generation: known.generation, ..entry.id };
        let renewed = entry.id.generation > ours.generation;
        match (known.presence, entry.presence) {
            (Presence::Left, _) => self.swim.apply(Update::down(ours)),
            (_, Presence::Live) if renewed && (known.is_live() || self.may_return(entry.id)) => {
                self.swim.apply(Update::alive(entry.id));
                self.follow_swim();
                return true;
            }
            (held, told) if held != told && entry.id.generation >= ours.generation => {
                let when = self.now + DOUBT_SPREAD.mul_f32(self.rng.f32());
                self.doubts.start(ours.run, when, None);
            }
            _ => return false,
        }
        self.follow_swim();
        false
    }
}
