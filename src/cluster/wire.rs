//! The body of a datagram. Numbers are big-endian, like the two counts that `foca` writes itself.

use std::net::{IpAddr, SocketAddr};

use bytes::{Buf, BufMut, TryGetError};
use foca::{Header, Message, State};

const HELLO: u8 = 1;
const WELCOME: u8 = 2;
const SWIM: u8 = 3;
const PULL: u8 = 4;
const ENTRIES: u8 = 5;

/// Members fall into buckets by the first byte of their run.
pub const BUCKETS: usize = 256;
/// What [`Body::Entries`] takes with no entry in it.
pub const EMPTY_ENTRIES: usize = 1 + 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("malformed gossip")]
pub struct Malformed;

impl From<TryGetError> for Malformed {
    fn from(_: TryGetError) -> Self {
        Self
    }
}

/// A member as SWIM knows it. One that hears of its own death goes on as the next generation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Id {
    pub run: u64,
    pub generation: u32,
}

/// SWIM's news of one member: alive, suspect or down.
pub type Update = foca::Member<Id>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Presence {
    Live = 0,
    Silent = 1,
    Left = 2,
}

/// All that one node tells another about a member.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry<'a> {
    pub id: Id,
    pub presence: Presence,
    /// Rises from 1 with each change of what follows, and when the member leaves.
    pub version: u32,
    /// Since when the member has had its addresses, on the cluster's clock.
    pub since: u64,
    /// Passed on as they came, so that fields of a later release cross this one.
    pub fields: &'a [u8],
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Body<'a> {
    /// Asks whoever is at `to` for its run and its clock. `endpoints` are the sender's.
    Hello {
        to: SocketAddr,
        endpoints: Vec<IpAddr>,
    },
    Welcome,
    Swim {
        header: Header<Id>,
        updates: Vec<Update>,
        entries: Vec<Entry<'a>>,
    },
    /// Asks for the entries, from run `start` on, of the buckets whose digests differ from these.
    Pull {
        start: u64,
        digests: Box<[u32; BUCKETS]>,
    },
    /// Unless `next` is zero, the answer to a pull was cut off before that run.
    Entries {
        next: u64,
        entries: Vec<Entry<'a>>,
    },
}

impl<'a> Body<'a> {
    pub fn parse(mut data: &'a [u8]) -> Result<Self, Malformed> {
        let data = &mut data;
        Ok(match data.try_get_u8()? {
            HELLO => Self::Hello {
                to: SocketAddr::new(get_address(data)?, data.try_get_u16()?),
                endpoints: get_list(data, get_address)?,
            },
            WELCOME => Self::Welcome,
            SWIM => {
                let header = get_header(data)?;
                let updates = (0..data.try_get_u16()?).map(|_| get_update(data));
                let updates = updates.collect::<Result<_, _>>()?;
                Self::Swim { header, updates, entries: get_list(data, get_entry)? }
            }
            PULL => {
                let start = data.try_get_u64()?;
                let mut digests = Box::new([0; BUCKETS]);
                for digest in digests.iter_mut() {
                    *digest = data.try_get_u32()?;
                }
                Self::Pull { start, digests }
            }
            ENTRIES => {
                Self::Entries { next: data.try_get_u64()?, entries: get_list(data, get_entry)? }
            }
            _ => return Err(Malformed),
        })
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut out = Vec::new();
        match self {
            Self::Hello { to, endpoints } => {
                out.put_u8(HELLO);
                put_address(&mut out, to.ip());
                out.put_u16(to.port());
                for &endpoint in endpoints {
                    put_address(&mut out, endpoint);
                }
            }
            Self::Welcome => out.put_u8(WELCOME),
            Self::Swim { header, updates, entries } => {
                out.put_u8(SWIM);
                put_header(&mut out, header);
                out.put_u16(updates.len().try_into().expect("the updates fit a datagram"));
                for update in updates {
                    put_update(&mut out, update);
                }
                for entry in entries {
                    put_sized(&mut out, &entry.encode());
                }
            }
            Self::Pull { start, digests } => {
                out.put_u8(PULL);
                out.put_u64(*start);
                for &digest in digests.iter() {
                    out.put_u32(digest);
                }
            }
            Self::Entries { next, entries } => {
                out.put_u8(ENTRIES);
                out.put_u64(*next);
                for entry in entries {
                    put_sized(&mut out, &entry.encode());
                }
            }
        }
        out
    }

    /// The body for a packet that `foca` has put together from headers, updates and entries.
    pub(super) fn encode_swim(packet: &[u8]) -> Vec<u8> {
        [&[SWIM], packet].concat()
    }
}

impl Entry<'_> {
    const FIXED: usize = 12 + 1 + 4 + 8;

    /// The bytes of the entry in a body, its length included.
    pub(super) fn size(&self) -> usize {
        2 + Self::FIXED + self.fields.len()
    }

    pub(super) fn encode(&self) -> Vec<u8> {
        let mut out = Vec::with_capacity(self.size());
        put_id(&mut out, self.id);
        out.put_u8(self.presence as u8);
        out.put_u32(self.version);
        out.put_u64(self.since);
        out.put_slice(self.fields);
        out
    }
}

fn get_entry<'a>(data: &mut &'a [u8]) -> Result<Entry<'a>, Malformed> {
    let mut data = get_sized(data)?;
    let id = get_id(&mut data)?;
    let presence = match data.try_get_u8()? {
        0 => Presence::Live,
        1 => Presence::Silent,
        2 => Presence::Left,
        _ => return Err(Malformed),
    };
    let version = data.try_get_u32()?;
    let since = data.try_get_u64()?;
    (version > 0).then_some(Entry { id, presence, version, since, fields: data }).ok_or(Malformed)
}

fn put_id(out: &mut impl BufMut, id: Id) {
    out.put_u64(id.run);
    out.put_u32(id.generation);
}

fn get_id(data: &mut impl Buf) -> Result<Id, Malformed> {
    Ok(Id { run: data.try_get_u64()?, generation: data.try_get_u32()? })
}

pub(super) fn put_header(out: &mut impl BufMut, header: &Header<Id>) {
    let (kind, probe, third) = match header.message {
        Message::Ping(probe) => (1, probe, None),
        Message::Ack(probe) => (2, probe, None),
        Message::PingReq { target, probe_number } => (3, probe_number, Some(target)),
        Message::IndirectPing { origin, probe_number } => (4, probe_number, Some(origin)),
        Message::IndirectAck { target, probe_number } => (5, probe_number, Some(target)),
        Message::ForwardedAck { origin, probe_number } => (6, probe_number, Some(origin)),
        // Of these, `Swim` makes `foca` send only the first.
        Message::Gossip
        | Message::Announce
        | Message::Feed
        | Message::Broadcast
        | Message::TurnUndead => (0, 0, None),
    };
    put_id(out, header.src);
    out.put_u16(header.src_incarnation);
    put_id(out, header.dst);
    out.put_slice(&[kind, probe]);
    if let Some(id) = third {
        put_id(out, id);
    }
}

pub(super) fn get_header(data: &mut impl Buf) -> Result<Header<Id>, Malformed> {
    let src = get_id(data)?;
    let src_incarnation = data.try_get_u16()?;
    let dst = get_id(data)?;
    let kind = data.try_get_u8()?;
    let probe_number = data.try_get_u8()?;
    let message = match kind {
        0 => Message::Gossip,
        1 => Message::Ping(probe_number),
        2 => Message::Ack(probe_number),
        3 => Message::PingReq { target: get_id(data)?, probe_number },
        4 => Message::IndirectPing { origin: get_id(data)?, probe_number },
        5 => Message::IndirectAck { target: get_id(data)?, probe_number },
        6 => Message::ForwardedAck { origin: get_id(data)?, probe_number },
        _ => return Err(Malformed),
    };
    Ok(Header { src, src_incarnation, dst, message })
}

pub(super) fn put_update(out: &mut impl BufMut, update: &Update) {
    put_id(out, *update.id());
    out.put_u16(update.incarnation());
    out.put_u8(match update.state() {
        State::Alive => 0,
        State::Suspect => 1,
        State::Down => 2,
    });
}

pub(super) fn get_update(data: &mut impl Buf) -> Result<Update, Malformed> {
    let id = get_id(data)?;
    let incarnation = data.try_get_u16()?;
    let state = match data.try_get_u8()? {
        0 => State::Alive,
        1 => State::Suspect,
        2 => State::Down,
        _ => return Err(Malformed),
    };
    Ok(Update::new(id, incarnation, state))
}

/// The first four bytes of BLAKE3.
pub(super) fn short_hash(data: &[u8]) -> u32 {
    u32::from_be_bytes(*blake3::hash(data).as_bytes().first_chunk().expect("a hash has 32 bytes"))
}

pub(super) fn put_address(out: &mut Vec<u8>, address: IpAddr) {
    match address {
        IpAddr::V4(v4) => out.extend([4].into_iter().chain(v4.octets())),
        IpAddr::V6(v6) => out.extend([6].into_iter().chain(v6.octets())),
    }
}

pub(super) fn get_address(data: &mut &[u8]) -> Result<IpAddr, Malformed> {
    match data.try_get_u8()? {
        4 => Ok(IpAddr::V4(data.try_get_u32()?.into())),
        6 => Ok(IpAddr::V6(data.try_get_u128()?.into())),
        _ => Err(Malformed),
    }
}

pub(super) fn put_sized(out: &mut Vec<u8>, value: &[u8]) {
    out.put_u16(value.len().try_into().expect("a value is shorter than a datagram"));
    out.put_slice(value);
}

pub(super) fn get_sized<'a>(data: &mut &'a [u8]) -> Result<&'a [u8], Malformed> {
    let len = data.try_get_u16()?.into();
    data.split_off(..len).ok_or(Malformed)
}

/// Reads items until `data` ends.
pub(super) fn get_list<'a, T>(
    mut data: &'a [u8],
    get: impl Fn(&mut &'a [u8]) -> Result<T, Malformed>,
) -> Result<Vec<T>, Malformed> {
    std::iter::from_fn(|| (!data.is_empty()).then(|| get(&mut data))).collect()
}
