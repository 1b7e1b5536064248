//! The outside of a datagram: a header, the body, and a tag for each of the sender's keys.

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::counters::Refusal;
use super::limits::MAX_DATAGRAM;
use crate::config::{Key, MAX_KEYS};

const MAGIC: [u8; 4] = *b"rctg";
const VERSION: u8 = 1;
const TAG: usize = 16;
pub const MAX_BODY: usize = MAX_DATAGRAM - size_of::<Header>() - MAX_KEYS * TAG;

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Header {
    magic: [u8; 4],
    version: u8,
    tags: u8,
    body_len: U16,
    sender: U64,
    receiver: U64,
    stamp: U64,
    digest: U32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Envelope {
    /// The sender's run.
    pub sender: u64,
    /// The receiver's run. In a hello, zero or a [`super::Contact::receiver`].
    pub receiver: u64,
    /// The cluster's clock. A sender never uses one twice.
    pub stamp: u64,
    /// The digest of the live members that the sender knows.
    pub digest: u32,
}

/// Keys for gossip alone, derived from the cluster's.
pub struct Authenticator(Vec<Key>);

impl Authenticator {
    /// With no key, no datagram is accepted.
    pub fn new(keys: &[Key]) -> Self {
        let derive = |key: &Key| Key(blake3::derive_key("rctun gossip 1", &key.0));
        Self(keys.iter().take(MAX_KEYS).map(derive).collect())
    }

    /// `body` has at most [`MAX_BODY`] bytes.
    pub fn sign(&self, envelope: Envelope, body: &[u8]) -> Vec<u8> {
        debug_assert!(body.len() <= MAX_BODY);
        let header = Header {
            magic: MAGIC,
            version: VERSION,
            tags: self.0.len().try_into().expect("there are at most two keys"),
            body_len: U16::new(body.len().try_into().expect("a body fits a datagram")),
            sender: envelope.sender.into(),
            receiver: envelope.receiver.into(),
            stamp: envelope.stamp.into(),
            digest: envelope.digest.into(),
        };
        let mut datagram = [header.as_bytes(), body].concat();
        let covered = datagram.len();
        for key in &self.0 {
            datagram.extend(tag(key, &datagram[..covered]));
        }
        datagram
    }

    pub fn verify<'a>(&self, datagram: &'a [u8]) -> Result<(Envelope, &'a [u8]), Refusal> {
        match datagram.strip_prefix(&MAGIC) {
            None => return Err(Refusal::Stranger),
            Some([version, ..]) if *version != VERSION => return Err(Refusal::Version),
            Some(_) => {}
        }
        let (header, rest) = Header::ref_from_prefix(datagram).map_err(|_| Refusal::Truncated)?;
        let body_len = usize::from(header.body_len.get());
        let count = usize::from(header.tags);
        if body_len > MAX_BODY || count > MAX_KEYS || rest.len() > body_len + count * TAG {
            return Err(Refusal::Oversized);
        }
        if rest.len() < body_len + count * TAG {
            return Err(Refusal::Truncated);
        }
        let (covered, tags) = datagram.split_at(size_of::<Header>() + body_len);
        let is_signed_with = |key| {
            let ours = padded(&tag(key, covered));
            tags.chunks_exact(TAG).any(|theirs| padded(theirs) == ours)
        };
        if !self.0.iter().any(is_signed_with) {
            return Err(Refusal::WrongKey);
        }
        let envelope = Envelope {
            sender: header.sender.get(),
            receiver: header.receiver.get(),
            stamp: header.stamp.get(),
            digest: header.digest.get(),
        };
        Ok((envelope, &rest[..body_len]))
    }
}

/// The answer to a datagram that was signed with no key of ours. It has no tag, so its receiver counts
/// a wrong key too, and can tell that from a blocked port. It reveals nothing, is shorter than what it
/// answers, and gets no answer itself.
pub(super) fn wrong_key_answer(refused: &[u8]) -> Option<Vec<u8>> {
    let (header, _) = Header::ref_from_prefix(refused).ok()?;
    let envelope = Envelope { sender: 0, receiver: 0, stamp: 0, digest: 0 };
    (header.tags > 0).then(|| Authenticator::new(&[]).sign(envelope, &[]))
}

fn tag(key: &Key, covered: &[u8]) -> [u8; TAG] {
    *blake3::keyed_hash(&key.0, covered).as_bytes().first_chunk().expect("a hash has 32 bytes")
}

/// A tag as a `Hash`, which compares in constant time.
fn padded(tag: &[u8]) -> blake3::Hash {
    let mut bytes = [0; blake3::OUT_LEN];
    bytes[..TAG].copy_from_slice(tag);
    bytes.into()
}
