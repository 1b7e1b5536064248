//! Two links on a virtual clock, joined by wires that deliver in a seeded order.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use super::*;
use crate::config::{Encrypt, Endpoint, Host, Key, PortSettings, Setup, Transport};
use crate::link::handshake::{Ends, Features, Matched, Request};
use crate::link::timers::{REKEY, RENEWAL, RESTART, WAKE};
use crate::packet::Offloads;

const MILLISECOND: Duration = Duration::from_millis(1);
const IDLE: Want = Want::OnDemand { idle_timeout: Some(Duration::from_millis(40)) };

enum Wire {
    Request(Vec<u8>),
    Accept(Vec<u8>),
    Reject(Refusal),
    Message(Kind, Vec<u8>),
    Packet,
    HangUp,
}

fn address(side: usize) -> IpAddr {
    [192, 0, 2, [1, 2][side]].into()
}

fn ends(caller: usize) -> Ends {
    Ends { connecting: address(caller), accepting: address(1 - caller) }
}

struct Pair {
    links: [PeerLink; 2],
    /// What is on its way to each side, by connection.
    wires: BTreeMap<(usize, ConnKey), VecDeque<Wire>>,
    /// The packets that each side has yet to put on a connection, and that it has sent or received.
    waiting: [usize; 2],
    activity: [u64; 2],
    /// The roles as each side's lanes know them.
    roles: [BTreeMap<ConnKey, Role>; 2],
    lost: usize,
    errors: Vec<String>,
    is_cut: bool,
    rng: fastrand::Rng,
    now: Instant,
}

impl Pair {
    fn new(seed: u64, want: Want, liveness: Liveness) -> Self {
        let (now, mut rng) = (Instant::now(), fastrand::Rng::with_seed(seed));
        let links = [0, 1].map(|side| {
            let local = Local {
                identity: Identity::new(address(side), 1),
                keys: vec![Key([1; 32])],
                mtu: 9000,
                offloads: Offloads::ALL,
                features: Features::empty(),
                keepalive: None,
                lanes: rng.usize(1..4),
                port: 1,
                tcp_port: 2,
                rdma_ports: PortSettings::default(),
                rails: Vec::new(),
                has_rdma_cm: true,
            };
            let settings = Settings {
                local: Arc::new(local),
                endpoints: vec![Endpoint { host: Host::Address(address(1 - side)), port: None }],
                spares: Vec::new(),
                transport: Transport::Rdma,
                setup: Setup::RdmaCm,
                encrypt: Encrypt::Prefer,
                want,
                liveness,
            };
            PeerLink::new(settings, seed, now)
        });
        let (wires, roles, errors) = Default::default();
        Self {
            links,
            wires,
            roles,
            waiting: [0; 2],
            activity: [0; 2],
            lost: 0,
            errors,
            is_cut: false,
            rng,
            now,
        }
    }

    fn configure(&mut self, side: usize, change: impl FnOnce(&mut Settings, &mut Local)) {
        let mut settings = self.links[side].settings.clone();
        let mut local = Local::clone(&settings.local);
        change(&mut settings, &mut local);
        self.handle(side, Input::Configure(Settings { local: local.into(), ..settings }));
    }

    fn send(&mut self, from: usize, key: ConnKey, wire: Wire) {
        self.wires.entry((1 - from, key)).or_default().push_back(wire);
    }

    fn offer(&mut self, side: usize) {
        self.waiting[side] += 1;
        self.handle(side, Input::Needed);
    }

    fn handle(&mut self, side: usize, input: Input) {
        for action in self.links[side].handle(input, self.now) {
            match action {
                Action::Connect(key, data) => self.send(side, key, Wire::Request(data)),
                Action::Accept(key, data) => self.send(side, key, Wire::Accept(data)),
                Action::Send(key, kind, body) => self.send(side, key, Wire::Message(kind, body)),
                Action::Roles(roles) => {
                    let is_current = |role: &Role| matches!(role, Role::Current { .. });
                    self.roles[side].extend(roles);
                    let current = self.roles[side].values().filter(|it| is_current(it)).count();
                    assert!(current <= self.links[side].connections());
                }
                Action::Close(key) => {
                    self.roles[side].remove(&key);
                    for to in [0, 1] {
                        let unread = self.wires.remove(&(to, key)).unwrap_or_default();
                        self.lost += unread.iter().filter(|it| matches!(it, Wire::Packet)).count();
                    }
                    self.send(side, key, Wire::HangUp);
                }
                Action::Error(error) => self.errors.push(error.reason),
                _ => {}
            }
        }
        let current = Vec::from_iter(self.links[side].current().map(|it| (it.number, it.key)));
        assert_eq!(BTreeMap::from_iter(current.clone()).len(), current.len());
        while self.waiting[side] > 0 && !current.is_empty() {
            self.waiting[side] -= 1;
            self.activity[side] += 1;
            let (_, key) = current[self.rng.usize(..current.len())];
            self.send(side, key, Wire::Packet);
        }
    }

    fn advance(&mut self, side: usize, key: ConnKey, input: machine::Input) {
        self.handle(side, Input::Handshake(key, input, &|_| Ok(())));
    }

    fn answer(&mut self, side: usize, key: ConnKey, data: &[u8]) -> Result<(), Refusal> {
        let (link, from) = (&self.links[side], address(1 - side));
        let request = Request::parse(data)?;
        let matched = Matched::new(request, &link.settings.local.keys)?;
        link.check_crossing(key.0, from, &request, self.now)?;
        let (identity, terms) = (link.settings.local.identity, link.offer(Features::empty()));
        let us =
            matched.answer(identity, self.rng.u128(..).to_le_bytes(), ends(1 - side), terms).into();
        let (remote, number) = ((from, 9).into(), request.index());
        self.handle(side, Input::Answer { key, remote, rail: 0, number, us });
        self.advance(side, key, machine::Input::ReceivesPosted(&[]));
        Ok(())
    }

    /// Delivers one thing, and returns whether there was any.
    fn deliver(&mut self) -> bool {
        self.wires.retain(|_, wire| !wire.is_empty());
        let Some(&(side, key)) = self.rng.choice(self.wires.keys()).filter(|_| !self.is_cut) else {
            return false;
        };
        match self.wires.get_mut(&(side, key)).and_then(VecDeque::pop_front).unwrap() {
            Wire::Request(data) => {
                if let Err(refusal) = self.answer(side, key, &data) {
                    self.send(side, key, Wire::Reject(refusal));
                }
            }
            Wire::Accept(data) => {
                let terms = self.links[side].offer(Features::empty());
                let input = machine::Input::Accepted {
                    data: &data,
                    ends: ends(side),
                    exchanged: &[],
                    terms,
                };
                self.advance(side, key, input);
            }
            Wire::Reject(refusal) => {
                self.advance(side, key, machine::Input::Rejected(&refusal.encode()))
            }
            Wire::Message(kind, body) => {
                self.advance(side, key, machine::Input::Heard);
                self.advance(side, key, machine::Input::Message(kind, &body));
            }
            Wire::Packet if self.links[side].conn(key).is_none() => self.lost += 1,
            Wire::Packet => self.activity[side] += 1,
            Wire::HangUp => self.handle(side, Input::Ended(key, "hung up")),
        }
        true
    }

    /// Runs a side's timers, and makes a call if one is due.
    fn poll(&mut self, side: usize) {
        if self.links[side].deadline().is_some_and(|due| due <= self.now) {
            self.handle(side, Input::Timer { activity: self.activity[side] });
        }
        if let Some(call) = self.links[side].next_call(self.now) {
            let key = ConnKey(Via::Rdma, ConnId(self.rng.u64(..)));
            let nonce = self.rng.u128(..).to_le_bytes();
            self.handle(side, Input::Called { call, key, nonce });
            self.handle(side, Input::Routed { key, rail: 0 });
            self.advance(side, key, machine::Input::ReceivesPosted(&[]));
        }
    }

    fn run(&mut self, duration: Duration) {
        let end = self.now + duration;
        loop {
            (0..2).for_each(|side| self.poll(side));
            while self.deliver() {}
            let calls = self.links.iter().flat_map(PeerLink::wanted_calls).map(|(_, due, _)| due);
            match self.links.iter().filter_map(PeerLink::deadline).chain(calls).min() {
                Some(next) if next <= end => self.now = self.now.max(next),
                _ => return self.now = end,
            }
        }
    }

    fn states(&self) -> [PeerState; 2] {
        self.links.each_ref().map(PeerLink::state)
    }

    fn keys(&self) -> [BTreeSet<ConnKey>; 2] {
        self.links.each_ref().map(|link| link.conns.iter().map(|it| it.key).collect())
    }
}

#[test]
fn calls_renewals_and_goodbyes_may_cross_in_any_order_and_lose_no_packet() {
    for seed in 0..300 {
        let (want, liveness) = [(Want::Always, Liveness::Unknown), (IDLE, Liveness::Alive(1))]
            [usize::from(seed % 2 == 1)];
        let mut pair = Pair::new(seed, want, liveness);
        for _ in 0..1500 {
            let (side, number) = (pair.rng.usize(..2), pair.rng.u8(..));
            match pair.rng.usize(..200) {
                0 => pair.configure(side, |it, _| {
                    it.encrypt = [Encrypt::Off, Encrypt::Prefer][usize::from(number % 2)]
                }),
                1 => pair.configure(side, |_, local| local.mtu = 9000 + u16::from(number)),
                2 => pair.configure(side, |_, local| {
                    local.keys = vec![Key([number % 2 + 2; 32]), Key([1; 32])]
                }),
                3 => pair.run(100 * MILLISECOND),
                4..10 => pair.offer(side),
                10..60 => pair.poll(side),
                60..70 => pair.now += MILLISECOND,
                _ => _ = pair.deliver(),
            }
        }
        pair.run(RESTART);
        let state = if want == IDLE { PeerState::Idle } else { PeerState::Up };
        assert_eq!(
            (pair.lost, pair.waiting, pair.states()),
            (0, [0; 2], [state; 2]),
            "seed {seed}"
        );
        assert_eq!(pair.keys()[0], pair.keys()[1], "seed {seed}");
    }
}

#[test]
fn an_encrypted_connection_is_renewed_once_in_its_period_and_outlasts_a_failure_to() {
    let mut pair = Pair::new(1, Want::Always, Liveness::Unknown);
    pair.run(REKEY - RENEWAL);
    let (first, count) = (pair.keys()[0].clone(), pair.links[0].connects);
    pair.run(REKEY);
    assert!(pair.keys()[0].is_disjoint(&first) && pair.errors.is_empty());
    assert_eq!(pair.links[0].connects, 2 * count);

    pair.is_cut = true;
    pair.run(REKEY / 8);
    assert_eq!(pair.states(), [PeerState::Up; 2]);
}

#[test]
fn a_replacement_that_fails_gives_its_role_back_in_one_step() {
    let mut pair = Pair::new(1, Want::Always, Liveness::Unknown);
    pair.run(RESTART);
    let old = pair.keys()[0].clone();
    pair.configure(0, |_, local| local.port += 1);
    pair.run(MILLISECOND);
    for key in &pair.keys()[0] - &old {
        pair.handle(0, Input::Ended(key, "lost"));
    }
    assert_eq!((&pair.keys()[0], pair.states()[0]), (&old, PeerState::Up));
}

#[test]
fn a_connection_under_a_removed_key_ends_even_if_the_peer_answers_nothing() {
    let mut pair = Pair::new(1, Want::Always, Liveness::Unknown);
    pair.run(RESTART);
    pair.is_cut = true;
    pair.configure(0, |_, local| local.keys = vec![Key([2; 32])]);
    pair.run(RENEWAL - MILLISECOND);
    assert!(pair.links[0].works());
    pair.run(MILLISECOND);
    assert!(!pair.links[0].works());
    pair.run(2 * RENEWAL);
    assert!(pair.links[0].conns.iter().all(|it| !it.role.is_established()));
}

#[test]
fn a_member_is_unreachable_from_a_failed_wake_until_a_call_works() {
    let mut pair = Pair::new(1, IDLE, Liveness::Alive(1));
    pair.is_cut = true;
    pair.handle(0, Input::Needed);
    pair.run(WAKE - MILLISECOND);
    assert!(pair.states()[0] == PeerState::Connecting && pair.links[0].packets_wait());
    pair.run(MILLISECOND);
    assert!(pair.states()[0] == PeerState::Unreachable && !pair.links[0].packets_wait());

    for (liveness, state) in
        [(Liveness::Silent, PeerState::Down), (Liveness::Alive(2), PeerState::Unreachable)]
    {
        pair.configure(0, |it, _| it.liveness = liveness);
        pair.run(10 * WAKE);
        assert_eq!(pair.states()[0], state);
    }
    pair.is_cut = false;
    pair.run(2 * WAKE);
    assert!(pair.states()[0] == PeerState::Idle && pair.links[0].connects > 0);
}

#[test]
fn packets_wait_for_a_member_that_has_left_and_connect_its_next_run() {
    for (absence, waits) in [(RESTART - MILLISECOND, true), (RESTART, false)] {
        let mut pair = Pair::new(1, IDLE, Liveness::Alive(1));
        pair.configure(0, |it, _| it.liveness = Liveness::Left);
        pair.offer(0);
        pair.run(absence);
        assert_eq!((pair.states()[0], pair.links[0].packets_wait()), (PeerState::Left, waits));
        pair.configure(0, |it, _| it.liveness = Liveness::Alive(2));
        pair.run(MILLISECOND);
        assert_eq!((pair.waiting, pair.activity), ([0; 2], [1; 2]));
    }
}
