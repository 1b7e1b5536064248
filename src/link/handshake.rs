//! The three steps that open a connection: request, accept, confirm.
//!
//! The first two travel as private data. The third is the connection's first message, which
//! iWARP wants from the connecting side anyway. With a key, the accept and the confirm each carry
//! a keyed hash over both nonces, both addresses and everything said so far.

use std::net::{IpAddr, Ipv6Addr};
use std::time::Duration;

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::noise::{self, Binding, Offer};
use super::refusal::Refusal;
use super::seal::{Cipher, SessionKeys};
use super::timers::MIN_KEEPALIVE;
use super::wire::{MAX_CONNECTIONS, MAX_WINDOW, MIN_WINDOW};
use crate::config::{Key, MAX_KEYS};
use crate::packet::Offloads;

pub(super) const MAGIC: [u8; 4] = *b"rctn";
/// The one version that this build speaks.
pub const VERSION: u8 = 1;

bitflags::bitflags! {
    /// What a node can do. A feature is used when both sides offer it. On the wire the low eight
    /// bits are the [`Offloads`].
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Features: u32 {
        const WRITE = 1 << 8;
        const WRITE_IMMEDIATE = 1 << 9;
        /// It confirms the delivery of messages that ask for that.
        const RECEIPTS = 1 << 10;
        /// It takes control messages.
        const CONTROL = 1 << 11;
        /// It wants its RDMA connections with this peer to be set up over TCP.
        const SETUP_TCP = 1 << 12;
        /// It answers a goodbye.
        const GOODBYE = 1 << 13;
        /// It knows the peer as a cluster member, and agrees to part from it when idle.
        const IDLE = 1 << 14;
        /// It wants the connection encrypted.
        const ENCRYPTION = 1 << 15;
        /// Its processor has instructions for AES-GCM.
        const AES = 1 << 16;
        /// It carries Ethernet frames, and not IP packets. Both sides must set this alike.
        const ETHERNET = 1 << 17;
        /// It has AEGIS-256X2, and the instructions that make it fast.
        const AEGIS = 1 << 18;
    }
}

impl Features {
    /// What every node offers. A peer that lacks one of these is refused.
    pub const MANDATORY: Self = Self::RECEIPTS.union(Self::CONTROL).union(Self::GOODBYE);
}

/// The smallest MTU that a peer may announce.
const MIN_MTU: u16 = 576;

pub type Nonce = [u8; 16];
type Proof = [u8; 32];

/// A node's first address, and a random number that changes each time its daemon starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Identity {
    address: [u8; 16],
    instance: U64,
}

impl Identity {
    pub fn new(address: IpAddr, instance: u64) -> Self {
        Self { address: octets(address), instance: instance.into() }
    }

    pub fn address(&self) -> IpAddr {
        Ipv6Addr::from(self.address).to_canonical()
    }

    pub fn instance(&self) -> u64 {
        self.instance.get()
    }

    /// Whether this node accepts when its request and `other`'s cross.
    pub fn accepts(&self, other: &Self) -> bool {
        self.address < other.address
    }
}

pub(super) fn octets(address: IpAddr) -> [u8; 16] {
    match address {
        IpAddr::V4(v4) => v4.to_ipv6_mapped().octets(),
        IpAddr::V6(v6) => v6.octets(),
    }
}

/// What one side offers and asks for. After [`Terms::agree`], what holds for sending to the peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Terms {
    pub mtu: u16,
    pub offloads: Offloads,
    pub features: Features,
    /// The receives it has posted.
    pub credits: u32,
    /// How often it wants to hear something.
    pub keepalive: Option<Duration>,
    /// How many connections it wants.
    pub connections: usize,
    /// How many endpoints it knows for the other side.
    pub endpoints: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct WireTerms {
    features: U32,
    mtu: U16,
    credits: U16,
    keepalive_ms: U32,
    connections: u8,
    endpoints: u8,
    reserved: [u8; 2],
}

impl Terms {
    /// The peer's terms, reduced to what ours allow too.
    fn agree(&self, peer: &WireTerms) -> Result<Self, Refusal> {
        let (features, credits) = (peer.features.get(), u32::from(peer.credits.get()));
        let keepalive = Duration::from_millis(peer.keepalive_ms.get().into());
        let valid = peer.mtu.get() >= MIN_MTU
            && (MIN_WINDOW..=MAX_WINDOW).contains(&credits)
            && (1..=MAX_CONNECTIONS).contains(&peer.connections.into());
        let is_ethernet = self.features.contains(Features::ETHERNET);
        if is_ethernet != (features & Features::ETHERNET.bits() != 0) {
            return Err(Refusal::Mode { is_ethernet });
        }
        let mut shared = self.features & Features::from_bits_truncate(features);
        if shared.contains(Features::ENCRYPTION) {
            // A ring's message could change after its tag was checked, and a copy forfeits the gain.
            shared -= Features::WRITE | Features::WRITE_IMMEDIATE;
        }
        valid
            .then(|| Self {
                mtu: self.mtu.min(peer.mtu.get()),
                offloads: self.offloads & Offloads::from_bits_truncate(features),
                features: shared,
                credits,
                keepalive: (!keepalive.is_zero()).then(|| keepalive.max(MIN_KEEPALIVE)),
                connections: peer.connections.into(),
                endpoints: peer.endpoints.into(),
            })
            .ok_or(Refusal::Malformed)
    }

    fn encode(&self) -> WireTerms {
        let keepalive_ms = self.keepalive.unwrap_or_default().as_millis();
        WireTerms {
            features: (self.offloads.bits() | self.features.bits()).into(),
            mtu: self.mtu.into(),
            credits: u16::try_from(self.credits).unwrap_or(u16::MAX).into(),
            keepalive_ms: u32::try_from(keepalive_ms).unwrap_or(u32::MAX).into(),
            connections: self.connections.try_into().unwrap_or(u8::MAX),
            endpoints: self.endpoints.try_into().unwrap_or(u8::MAX),
            reserved: [0; 2],
        }
    }
}

/// The first step. Every version starts with the magic and the range of versions.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Request {
    magic: [u8; 4],
    oldest: u8,
    newest: u8,
    index: u8,
    keys: u8,
    identity: Identity,
    nonce: Nonce,
    /// Lets the other side pick a shared key, and refuse an unknown caller before it creates a queue pair.
    hints: [[u8; 4]; MAX_KEYS],
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Accept {
    magic: [u8; 4],
    version: u8,
    /// Which of the request's hints matched, from 1. Zero without a key.
    key: u8,
    reserved: [u8; 2],
    identity: Identity,
    nonce: Nonce,
    terms: WireTerms,
    proof: Proof,
}

/// The body of the third step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Confirm {
    terms: WireTerms,
    proof: Proof,
}

/// The underlay addresses of a connection. Proofs cover them, so a handshake cannot be relayed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ends {
    pub connecting: IpAddr,
    pub accepting: IpAddr,
}

impl Ends {
    const LEN: usize = 32;
    fn encode(self) -> [[u8; 16]; 2] {
        [self.connecting, self.accepting].map(octets)
    }

    fn parse(data: &[u8]) -> Option<Self> {
        let (both, _) = <[[u8; 16]; 2]>::read_from_prefix(data).ok()?;
        let [connecting, accepting] = both.map(|bytes| Ipv6Addr::from(bytes).to_canonical());
        Some(Self { connecting, accepting })
    }
}

impl std::fmt::Display for Ends {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} from {}", self.accepting, self.connecting)
    }
}

/// The outcome of a handshake.
#[derive(Clone, Debug)]
pub struct Proved {
    pub peer: Identity,
    pub terms: Terms,
    pub key: Option<Key>,
}

fn hint(key: &Key, nonce: &Nonce) -> [u8; 4] {
    let mut hint = [0; 4];
    let mut hasher = blake3::Hasher::new_keyed(&key.0);
    hasher.update(b"rctun hint").update(nonce).finalize_xof().fill(&mut hint);
    hint
}

/// What both proofs cover.
#[derive(Debug)]
struct Transcript {
    key: Option<Key>,
    ends: Ends,
    request: Request,
    accept: Accept,
    /// The addresses of the two queue pairs, where the set-up is over TCP.
    exchanged: Vec<u8>,
}

impl Transcript {
    /// A `Hash` compares in constant time. Without a key it is all zeros.
    fn proof(&self, label: &[u8], more: &[u8]) -> blake3::Hash {
        let Some(key) = &self.key else { return Proof::default().into() };
        blake3::Hasher::new_keyed(&key.0)
            .update(label)
            .update(self.ends.encode().as_bytes())
            .update(self.request.as_bytes())
            .update(&self.accept.as_bytes()[..size_of::<Accept>() - size_of::<Proof>()])
            .update(&self.exchanged)
            .update(more)
            .finalize()
    }

    fn accept_proof(&self) -> blake3::Hash {
        self.proof(b"rctun accept", &[])
    }

    fn confirm_proof(&self, terms: &WireTerms) -> blake3::Hash {
        self.proof(b"rctun confirm", terms.as_bytes())
    }
}

impl Request {
    /// Reads private data, which may be padded.
    pub fn parse(data: &[u8]) -> Result<Self, Refusal> {
        let Some(&[oldest, newest, ..]) = data.strip_prefix(&MAGIC) else {
            return Err(Refusal::Malformed);
        };
        if !(oldest..=newest).contains(&VERSION) {
            return Err(Refusal::Version { oldest, newest });
        }
        let (request, _) = Self::read_from_prefix(data).map_err(|_| Refusal::Malformed)?;
        let valid = request.index() < MAX_CONNECTIONS && usize::from(request.keys) <= MAX_KEYS;
        valid.then_some(request).ok_or(Refusal::Malformed)
    }

    /// The number of the connection that it asks for.
    pub fn index(&self) -> usize {
        self.index.into()
    }

    /// Who it claims to come from.
    pub fn identity(&self) -> Identity {
        self.identity
    }
}

/// The connecting side, between its request and the answer.
#[derive(Debug)]
pub struct Initiator {
    request: Request,
    keys: Vec<Key>,
}

impl Initiator {
    /// `index` is below [`MAX_CONNECTIONS`], and `nonce` is fresh.
    pub fn new(identity: Identity, index: usize, keys: &[Key], nonce: Nonce) -> Self {
        let index = index.try_into().expect("a connection's number fits a byte");
        let (oldest, newest, hints) = (VERSION, VERSION, Default::default());
        let mut request =
            Request { magic: MAGIC, oldest, newest, index, keys: 0, identity, nonce, hints };
        for (slot, key) in request.hints.iter_mut().zip(keys) {
            *slot = hint(key, &nonce);
            request.keys += 1;
        }
        Self { request, keys: keys.to_vec() }
    }

    pub fn request(&self) -> &[u8] {
        self.request.as_bytes()
    }

    /// Who an answer claims to come from.
    pub fn answered_by(data: &[u8]) -> Option<Identity> {
        Some(Accept::read_from_prefix(data).ok()?.0.identity)
    }

    /// Checks the answer, and gives the confirmation to send. See [`Responder::cover`] for
    /// `exchanged`.
    pub fn accepted(
        &self,
        data: &[u8],
        ends: Ends,
        exchanged: &[u8],
        ours: &Terms,
    ) -> Result<(Proved, Confirm), Refusal> {
        let (accept, rest) = Accept::read_from_prefix(data).map_err(|_| Refusal::Malformed)?;
        if accept.magic != MAGIC {
            return Err(Refusal::Malformed);
        }
        if accept.version != VERSION {
            return Err(Refusal::Version { oldest: accept.version, newest: accept.version });
        }
        let key = match usize::from(accept.key).checked_sub(1) {
            None if self.keys.is_empty() => None,
            None => return Err(Refusal::MissingKey),
            Some(index) => Some(self.keys.get(index).ok_or(Refusal::Malformed)?.clone()),
        };
        let exchanged = exchanged.into();
        let mut transcript = Transcript { key, ends, request: self.request, accept, exchanged };
        if transcript.accept_proof() != accept.proof {
            transcript.ends = Ends::parse(rest).ok_or(Refusal::WrongKey)?;
            return Err(match transcript.accept_proof() == accept.proof {
                true => Refusal::Translated { ours: ends, theirs: transcript.ends },
                false => Refusal::WrongKey,
            });
        }
        let terms = ours.encode();
        let confirm = Confirm { terms, proof: transcript.confirm_proof(&terms).into() };
        let terms = ours.agree(&accept.terms)?;
        Ok((Proved { peer: accept.identity, terms, key: transcript.key }, confirm))
    }

    /// For an answer that [`Self::accepted`] has proved, if the connection is to be encrypted: its
    /// keys, and what has to follow the confirmation.
    pub fn agree_on_keys(
        data: &[u8],
        proved: &Proved,
    ) -> Result<Option<(SessionKeys, noise::Message)>, Refusal> {
        let Some(cipher) = Cipher::agreed(proved.terms.features) else { return Ok(None) };
        let (accept, rest) = Accept::read_from_prefix(data).map_err(|_| Refusal::Malformed)?;
        let offer = rest.get(Ends::LEN..).ok_or(Refusal::Malformed)?;
        let key = proved.key.as_ref().ok_or(Refusal::MissingKey)?;
        Binding::new(key, &accept.proof).answer(offer, cipher).map(Some)
    }
}

/// A request whose hint matches one of our keys, or that has no hint while we have no key.
#[derive(Debug)]
pub struct Matched {
    request: Request,
    key: Option<(u8, Key)>,
}

impl Matched {
    pub fn new(request: Request, keys: &[Key]) -> Result<Self, Refusal> {
        let hints = &request.hints[..request.keys.into()];
        if hints.is_empty() != keys.is_empty() {
            return Err(Refusal::MissingKey);
        }
        let key = keys.iter().find_map(|key| {
            let ours = hint(key, &request.nonce);
            (1..).zip(hints).find(|(_, theirs)| **theirs == ours).map(|(n, _)| (n, key.clone()))
        });
        (key.is_some() || keys.is_empty()).then_some(Self { request, key }).ok_or(Refusal::WrongKey)
    }

    /// Makes the answer. `nonce` is fresh.
    pub fn answer(self, identity: Identity, nonce: Nonce, ends: Ends, ours: Terms) -> Responder {
        let (number, key) = self.key.unzip();
        let accept = Accept {
            magic: MAGIC,
            version: VERSION,
            key: number.unwrap_or(0),
            reserved: [0; 2],
            identity,
            nonce,
            terms: ours.encode(),
            proof: Proof::default(),
        };
        let transcript =
            Transcript { key, ends, request: self.request, accept, exchanged: Vec::new() };
        let mut responder = Responder { transcript, ours };
        responder.cover(&[]);
        responder
    }
}

/// The accepting side, between its answer and the confirmation.
#[derive(Debug)]
pub struct Responder {
    transcript: Transcript,
    ours: Terms,
}

impl Responder {
    pub fn accept(&self) -> &[u8] {
        self.transcript.accept.as_bytes()
    }

    /// Makes the proofs cover what the fabrics have exchanged too.
    pub fn cover(&mut self, exchanged: &[u8]) {
        self.transcript.exchanged = exchanged.into();
        self.transcript.accept.proof = self.transcript.accept_proof().into();
    }

    /// What follows [`Self::accept`]: with a key, the addresses that the proof covers. They only
    /// serve to explain a failure.
    pub fn seen_addresses(&self) -> Vec<u8> {
        self.transcript.key.iter().flat_map(|_| self.transcript.ends.encode().concat()).collect()
    }

    /// If we offer encryption: our half of the key agreement, and what follows
    /// [`Self::seen_addresses`]. Whether the caller wants it is not known yet.
    pub fn offer_keys(&self) -> Result<Option<(Offer, noise::Message)>, Refusal> {
        let Transcript { key, accept, .. } = &self.transcript;
        let key = key.as_ref().filter(|_| self.ours.features.contains(Features::ENCRYPTION));
        key.map(|key| Binding::new(key, &accept.proof).offer()).transpose()
    }

    pub fn confirmed(&self, confirm: &Confirm) -> Result<Proved, Refusal> {
        if self.transcript.confirm_proof(&confirm.terms) != confirm.proof {
            return Err(Refusal::WrongKey);
        }
        Ok(Proved {
            peer: self.transcript.request.identity,
            terms: self.ours.agree(&confirm.terms)?,
            key: self.transcript.key.clone(),
        })
    }
}

#[cfg(test)]
mod tests;
