//! Any bytes as a datagram of gossip, and as what a holder of the key could authenticator.
//!
//! The input is first taken as a datagram. Then it is taken as steps, each of which is a byte that
//! gives the sender and a pause, a length of two bytes, and a body.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::{Duration, Instant, SystemTime};

use foca::{Header, Message};
use rctun::cluster::auth::{Authenticator, Envelope, MAX_BODY};
use rctun::cluster::wire::{Body, Entry, Id, Presence, Update};
use rctun::cluster::{Event, FORGET, Gossip, MAX_DATAGRAM, Member, Refusal, fields};
use rctun_testkit::gossip::{KEY, identity, member, socket};

/// The run of the node under test. Senders have the runs from 1 to 4.
const ME: u64 = 4;
const PAUSES: [Duration; 4] =
    [Duration::ZERO, Duration::from_millis(500), Duration::from_secs(5), FORGET];

pub fn seeds() -> Vec<Vec<u8>> {
    let step = |first: u8, body: &[u8]| {
        [&[first][..], &u16::try_from(body.len()).unwrap().to_be_bytes(), body].concat()
    };
    let records = [member(1), member(2), Member { addresses: vec![identity(1)], ..member(3) }];
    let records = records.each_ref().map(fields::encode);
    let id = |run| Id { run, generation: 0 };
    let entries = |presence, version| {
        let entry = |(run, fields)| Entry { id: id(run), presence, version, since: run, fields };
        Vec::from_iter((1..).zip(records.iter().map(Vec::as_slice)).map(entry))
    };
    let told = |presence, version| Body::Entries { next: 0, entries: entries(presence, version) };
    let header = Header { src: id(1), src_incarnation: 0, dst: id(ME), message: Message::Ping(7) };
    let updates = vec![Update::down(id(2)), Update::alive(id(3)), Update::down(id(ME))];
    let bodies = [
        Body::Hello { to: socket(0), endpoints: vec![socket(1).ip()] },
        Body::Welcome,
        Body::Swim { header, updates, entries: entries(Presence::Live, 2) },
        Body::Pull { start: 0, digests: Box::new([0; 256]) },
        told(Presence::Silent, 1),
        told(Presence::Left, 2),
    ];
    let first = step(0, &told(Presence::Live, 1).encode());
    let seed = |body: Body| [first.clone(), step(4, &body.encode()), step(8, &[2])].concat();
    bodies.map(seed).into()
}

struct Subject {
    gossip: Gossip,
    now: Instant,
    /// The identities that events have told of, and not as forgotten.
    known: BTreeSet<IpAddr>,
}

impl Subject {
    fn refused(&self) -> u64 {
        Refusal::ALL.into_iter().map(|reason| self.gossip.counters().refused(reason)).sum()
    }

    /// Checks all that the node has to say, and returns whether there was anything.
    fn drain(&mut self) -> bool {
        let mut any = false;
        while let Some((_, datagram)) = self.gossip.next_datagram() {
            assert!(datagram.len() <= MAX_DATAGRAM);
            Body::parse(Authenticator::new(&[KEY]).verify(&datagram).unwrap().1).unwrap();
            any = true;
        }
        while let Some(event) = self.gossip.next_event() {
            match event {
                Event::Up(member) => {
                    member.check().unwrap();
                    assert!(member.run != ME && member.identity() != identity(0));
                    self.known.insert(member.identity());
                    assert_eq!(
                        self.gossip.member(member.identity()),
                        Some((member, Presence::Live))
                    );
                }
                Event::Silent(absent) | Event::Left(absent) => {
                    assert!(self.known.contains(&absent))
                }
                Event::Forgotten(gone) => assert!(self.known.remove(&gone)),
                Event::Conflict(conflict) => assert_ne!(conflict.first.run, conflict.second.run),
            }
            any = true;
        }
        assert!(self.gossip.identities().eq(self.known.iter().copied()));
        any
    }

    /// Gives it a datagram that must be refused without effect.
    fn refuse(&mut self, datagram: &[u8]) {
        let before = self.refused();
        self.gossip.receive(socket(1), datagram, self.now);
        assert!(self.refused() == before + 1 && !self.drain());
    }

    fn pause(&mut self, pause: Duration) {
        self.now += pause;
        for _ in 0..10 {
            self.gossip.poll(self.now);
            self.drain();
            if self.gossip.deadline() > Some(self.now) {
                return;
            }
        }
        panic!("it never rests");
    }
}

pub fn check(mut data: &[u8]) -> bool {
    let (me, now, authenticator) =
        (Member { run: ME, ..member(0) }, Instant::now(), Authenticator::new(&[KEY]));
    let wall = SystemTime::UNIX_EPOCH + FORGET;
    let gossip = Gossip::new(me, &[KEY], 1, now, wall).unwrap();
    let mut subject = Subject { gossip, now, known: BTreeSet::new() };
    subject.refuse(data);

    let mut valid = true;
    while let [first, high, low, rest @ ..] = data {
        let len = usize::from(u16::from_be_bytes([*high, *low])).min(rest.len()).min(MAX_BODY);
        let body;
        (body, data) = rest.split_at(len);
        if let Ok(parsed) = Body::parse(body) {
            assert_eq!(Body::parse(&parsed.encode()), Ok(parsed));
        }
        let (sender, before) = (u64::from(first % 4) + 1, subject.refused());
        subject.now += Duration::from_nanos(1);
        let stamp = subject.gossip.clock(subject.now);
        let datagram =
            authenticator.sign(Envelope { sender, receiver: ME, stamp, digest: 0 }, body);
        subject.gossip.receive(socket(usize::from(first % 4) + 1), &datagram, subject.now);
        valid &= subject.refused() == before;
        subject.drain();
        // A node's own hello is ignored, and not counted.
        if sender != ME {
            subject.refuse(&datagram);
        }
        subject.pause(PAUSES[usize::from(first / 4 % 4)]);
    }
    (0..12).for_each(|_| subject.pause(PAUSES[1]));
    valid && data.is_empty()
}
