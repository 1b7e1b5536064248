//! What a node announces of itself: its floating addresses, and its multicast groups.
//!
//! Each value is a whole set. Of two from the same run of a node, the higher serial number counts.

use std::net::{IpAddr, Ipv6Addr};

use super::handshake::octets;
use super::wire::MAX_CONTROL_BODY;
use crate::routing::FloatingClaim;

/// The most floating addresses that a node claims.
pub const MAX_CLAIMS: usize = 128;
/// The most groups that a node names. With more, it asks for all.
pub const MAX_GROUPS: usize = 250;

const ADDRESS_LEN: usize = 16;
const CLAIM_LEN: usize = ADDRESS_LEN + size_of::<u64>();
/// Room for a record's type and length, the serial number, the flags and a tag.
const ROOM: usize = MAX_CONTROL_BODY - 13 - super::seal::TAG_LEN;
const _: () = assert!(MAX_CLAIMS * CLAIM_LEN <= ROOM && MAX_GROUPS * ADDRESS_LEN <= ROOM);

const EVERY_GROUP: u8 = 1;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct FloatingSet {
    pub serial: u64,
    /// In rising order of their addresses, IPv4 first.
    pub claims: Vec<FloatingClaim>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct GroupSet {
    pub serial: u64,
    /// In rising order, IPv4 first. `None` stands for every group.
    pub groups: Option<Vec<IpAddr>>,
}

fn address(octets: [u8; ADDRESS_LEN]) -> IpAddr {
    Ipv6Addr::from(octets).to_canonical()
}

/// Splits `bytes` into at most `most` entries, with nothing left over.
fn entries<const N: usize>(bytes: &[u8], most: usize) -> Option<&[[u8; N]]> {
    let (entries, rest) = bytes.as_chunks();
    (rest.is_empty() && entries.len() <= most).then_some(entries)
}

impl FloatingSet {
    pub fn encode(&self) -> Vec<u8> {
        let entry =
            |it: &FloatingClaim| octets(it.address).into_iter().chain(it.stamp.to_le_bytes());
        self.serial.to_le_bytes().into_iter().chain(self.claims.iter().flat_map(entry)).collect()
    }

    pub fn parse(value: &[u8]) -> Option<Self> {
        let (serial, rest) = value.split_first_chunk()?;
        let claim = |entry: &[u8; CLAIM_LEN]| {
            let stamp = u64::from_le_bytes(*entry.last_chunk()?);
            Some(FloatingClaim { address: address(*entry.first_chunk()?), stamp })
        };
        let claims: Vec<_> = entries(rest, MAX_CLAIMS)?.iter().map(claim).collect::<Option<_>>()?;
        let is_valid = claims.is_sorted_by(|a, b| a.address < b.address);
        is_valid.then_some(Self { serial: u64::from_le_bytes(*serial), claims })
    }
}

impl GroupSet {
    pub fn encode(&self) -> Vec<u8> {
        let flags = if self.groups.is_none() { EVERY_GROUP } else { 0 };
        let groups = self.groups.iter().flatten().copied().flat_map(octets);
        self.serial.to_le_bytes().into_iter().chain([flags]).chain(groups).collect()
    }

    pub fn parse(value: &[u8]) -> Option<Self> {
        let (serial, rest) = value.split_first_chunk()?;
        let (flags, rest) = rest.split_first()?;
        let groups = Vec::from_iter(entries(rest, MAX_GROUPS)?.iter().copied().map(address));
        let is_valid = groups.is_sorted_by(|a, b| a < b) && groups.iter().all(IpAddr::is_multicast);
        let groups = (flags & EVERY_GROUP == 0).then_some(groups);
        is_valid.then_some(Self { serial: u64::from_le_bytes(*serial), groups })
    }
}
