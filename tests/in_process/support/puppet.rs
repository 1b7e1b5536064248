//! A peer without a daemon, which says whatever its test makes it say.

use std::net::SocketAddr;

use rctun::config::{Bulk, Encrypt, Key};
use rctun::fabric::{Call, ConnId, Event, Fabric, Path};
use rctun::link::handshake::{Ends, Features, Identity, Initiator, Terms};
use rctun::link::refusal::Refusal;
use rctun::link::seal::{Cipher, Seal, TAG_LEN};
use rctun::link::wire::{self, HEADER_LEN, Header, Kind, MIN_WINDOW, RingOffer};
use rctun::packet::Offloads;
use rctun_testkit::{Memory, Options, Profile};
use zerocopy::{FromBytes, IntoBytes};

use super::cluster::{Cluster, Plan, SECOND};
use super::endpoint::{DEPTH, Endpoint};
use super::host::{Host, KEY, overlay, underlay};

/// It offers writes, so that a node which wants them gives it a ring.
pub const TERMS: Terms = Terms {
    mtu: 65_520,
    offloads: Offloads::ALL,
    features: Features::MANDATORY.union(Features::WRITE).union(Features::WRITE_IMMEDIATE),
    credits: 4 * MIN_WINDOW,
    keepalive: None,
    connections: 1,
    endpoints: 1,
};

/// A message that grants nothing.
pub fn message(kind: Kind, body: &[u8]) -> Vec<u8> {
    [Header::new(kind, None, false).as_bytes(), body].concat()
}

pub fn data(frame: &[u8]) -> Vec<u8> {
    message(Kind::Data, &[wire::frame_prefix(frame.len()).as_bytes(), frame].concat())
}

pub fn sealed(seal: &mut Seal, plain: &[u8]) -> Vec<u8> {
    let mut message = [plain, &[0; TAG_LEN]].concat();
    seal.encrypt_in_place(&mut message, plain.len());
    message
}

/// The first step of a handshake in the name of `host`.
pub fn initiator(host: usize, number: usize, keys: &[Key]) -> Initiator {
    Initiator::new(Identity::new(overlay(host), 7), number, keys, [9; 16])
}

const WATCHED: Options = Options { watch: 64, ..Options::stepped(1) };

/// Hosts 0 and 1 are connected, and a puppet stands in for host 2.
pub fn scene(profile: Profile) -> (Cluster, Puppet) {
    scene_with(profile, |_| ())
}

/// The same where encryption is required.
pub fn sealed_scene(profile: Profile) -> (Cluster, Puppet) {
    scene_with(profile, |host| host.set_encrypt(Encrypt::Require))
}

fn scene_with(profile: Profile, adjust: fn(&mut Host)) -> (Cluster, Puppet) {
    let mut cluster = Plan { profile, options: WATCHED, ..Plan::TRIO }.mesh(|host| {
        (host.config.tuning.bulk, host.config.tuning.window) = (Bulk::Write, 8);
        adjust(host);
    });
    (0..2).for_each(|host| cluster.start(host));
    cluster.run(SECOND);
    let puppet = Puppet::new(&cluster, 2);
    (cluster, puppet)
}

/// The ring that host 0 has offered.
pub fn ring_offer(end: &mut Endpoint) -> RingOffer {
    let received =
        end.poll().into_iter().filter(|completion| completion.wr_id < TERMS.credits.into());
    let offer = received.map(|it| end.message(&it)).find(|message| message[0] == Kind::Ring as u8);
    RingOffer::read_from_bytes(&offer.unwrap()[HEADER_LEN..]).unwrap()
}

/// It has the address of a host that is not running, and talks to host 0.
pub struct Puppet {
    fabric: Memory,
    host: usize,
    /// Events that came while it waited for another.
    events: Vec<Event>,
}

impl Puppet {
    pub fn new(cluster: &Cluster, host: usize) -> Self {
        let fabric = cluster.rdma.node(&[(underlay(host, 0), cluster.hosts[0].profile)]);
        Self { fabric, host, events: Vec::new() }
    }

    fn address(cluster: &Cluster, host: usize) -> SocketAddr {
        (underlay(host, 0), cluster.hosts[0].config.interface.port).into()
    }

    fn event(&mut self, cluster: &mut Cluster, wanted: impl Fn(&Event) -> bool) -> Option<Event> {
        cluster.settle();
        self.events.extend(std::iter::from_fn(|| self.fabric.next_event()));
        Some(self.events.remove(self.events.iter().position(wanted)?))
    }

    fn endpoint(&mut self, id: ConnId, path: &Path) -> Endpoint {
        let mut end = Endpoint::new(&mut self.fabric, id, &path.device, 2 * DEPTH);
        (0..TERMS.credits as usize).for_each(|slot| end.receive(slot));
        end
    }

    /// Calls host 0, and returns the connection with the acceptance's data.
    pub fn call(
        &mut self,
        cluster: &mut Cluster,
        request: &[u8],
    ) -> Result<(Endpoint, Vec<u8>), Refusal> {
        self.fabric.resolve(Call::to(Self::address(cluster, 0))).unwrap();
        let resolved = self.event(cluster, |event| matches!(event, Event::Resolved { .. }));
        let Some(Event::Resolved { id, path }) = resolved else { panic!("no path") };
        let end = self.endpoint(id, &path);
        self.fabric.connect(id, request).unwrap();
        match self
            .event(cluster, |it| matches!(it, Event::Accepted { .. } | Event::Rejected { .. }))
        {
            Some(Event::Accepted { data, .. }) => Ok((end, data)),
            Some(Event::Rejected { data, .. }) => {
                end.close(&mut self.fabric);
                Err(Refusal::decode(&data))
            }
            _ => panic!("no answer"),
        }
    }

    /// The message that confirms an acceptance.
    pub fn confirmation(&self, initiator: &Initiator, acceptance: &[u8]) -> Vec<u8> {
        let ends = Ends { connecting: underlay(self.host, 0), accepting: underlay(0, 0) };
        message(
            Kind::Confirm,
            initiator.accepted(acceptance, ends, &[], &TERMS).unwrap().1.as_bytes(),
        )
    }

    /// Goes through a whole, honest handshake.
    pub fn connect(&mut self, cluster: &mut Cluster, keys: &[Key]) -> Endpoint {
        let initiator = initiator(self.host, 0, keys);
        let (mut end, acceptance) = self.call(cluster, initiator.request()).unwrap();
        end.send(DEPTH - 1, &self.confirmation(&initiator, &acceptance));
        cluster.settle();
        assert_eq!(cluster.peer(0, self.host).connections.len(), 1);
        end
    }

    /// The same for an encrypted connection. `early` makes what is sent right behind the
    /// confirmation, before host 0 has seen that.
    pub fn connect_sealed(
        &mut self,
        cluster: &mut Cluster,
        early: impl FnOnce(&mut Seal) -> Vec<Vec<u8>>,
    ) -> (Endpoint, Box<Seal>) {
        let initiator = initiator(self.host, 0, std::slice::from_ref(&KEY));
        let (mut end, acceptance) = self.call(cluster, initiator.request()).unwrap();
        let ends = Ends { connecting: underlay(self.host, 0), accepting: underlay(0, 0) };
        let terms = Terms {
            features: Features::ENCRYPTION | Cipher::offer(true) | Features::MANDATORY,
            ..TERMS
        };
        let (proved, confirm) = initiator.accepted(&acceptance, ends, &[], &terms).unwrap();
        let (keys, answer) = Initiator::agree_on_keys(&acceptance, &proved).unwrap().unwrap();
        let mut seal = Seal::new(&keys);
        end.send(DEPTH - 1, &message(Kind::Confirm, &[confirm.as_bytes(), &answer].concat()));
        for (n, bytes) in early(&mut seal).iter().enumerate() {
            end.send(DEPTH - 2 - n, bytes);
        }
        cluster.rdma.settle();
        cluster.settle();
        (end, seal)
    }

    /// Listens until host 0 calls, and returns the connection with the request's data.
    pub fn await_call(&mut self, cluster: &mut Cluster) -> (Endpoint, Vec<u8>) {
        self.await_call_after(cluster, |cluster| {
            let now = cluster.now;
            cluster.daemon(0).node.underlay_changed(now);
        })
    }

    /// The same for the call that host 0 makes as it starts.
    pub fn await_first_call(&mut self, cluster: &mut Cluster) -> (Endpoint, Vec<u8>) {
        self.await_call_after(cluster, |cluster| cluster.start(0))
    }

    fn await_call_after(
        &mut self,
        cluster: &mut Cluster,
        prompt: impl FnOnce(&mut Cluster),
    ) -> (Endpoint, Vec<u8>) {
        let address = Self::address(cluster, self.host);
        self.fabric.listen(address).unwrap();
        prompt(cluster);
        let request = self.event(cluster, |event| matches!(event, Event::Request { .. }));
        let Some(Event::Request { id, path, data }) = request else { panic!("no call") };
        self.fabric.unlisten(address);
        (self.endpoint(id, &path), data)
    }

    pub fn accept(&mut self, end: &Endpoint, acceptance: &[u8]) {
        self.fabric.accept(end.id, acceptance).unwrap();
    }

    pub fn hang_up(&mut self, end: Endpoint) {
        end.close(&mut self.fabric);
    }

    /// Whether host 0 has ended the connection.
    pub fn was_dropped(&mut self, cluster: &mut Cluster, end: &Endpoint) -> bool {
        self.event(cluster, |it| matches!(it, Event::Failed { id, .. } if *id == end.id)).is_some()
    }
}
