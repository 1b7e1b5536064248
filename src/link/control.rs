//! The body of a control message: records, each a type, a length and a value.

use zerocopy::little_endian::U16;
use zerocopy::{FromBytes, IntoBytes};

use super::Violation;
use super::announce::{FloatingSet, GroupSet};
use crate::config::Fingerprint;

const VERSION: u16 = 1;
const FLOATING: u16 = 2;
const GROUPS: u16 = 3;
const GOODBYE: u16 = 4;
const GOODBYE_HEARD: u16 = 5;
const OLDER_CLOSED: u16 = 6;
const KEYS: u16 = 7;
const LONGEST_VERSION: usize = 32;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Record {
    /// The sender's version of rctun.
    Version(String),
    /// All floating addresses that it has.
    Floating(FloatingSet),
    /// All multicast groups that it has joined.
    Groups(GroupSet),
    /// It sends no more packets on this connection.
    Goodbye,
    /// The answer to that. It follows the sender's own goodbye.
    GoodbyeHeard,
    /// It has closed every older connection that has this one's number.
    OlderClosed,
    /// The fingerprints of its keys.
    Keys(Vec<Fingerprint>),
}

/// Whether a message that has yet to be sent is outdated by a `newer` one. That is so if both are
/// the same kind of set, each of which is sent as a message of its own.
pub fn is_outdated(queued: &[u8], newer: &[u8]) -> bool {
    let kind = |body: &[u8]| body.first_chunk().copied().map(u16::from_le_bytes);
    matches!(kind(newer), Some(FLOATING | GROUPS | KEYS)) && kind(queued) == kind(newer)
}

impl Record {
    pub fn encode(&self) -> Vec<u8> {
        let (kind, value) = match self {
            Self::Version(version) => (VERSION, version.as_bytes().to_vec()),
            Self::Floating(claims) => (FLOATING, claims.encode()),
            Self::Groups(groups) => (GROUPS, groups.encode()),
            Self::Goodbye => (GOODBYE, Vec::new()),
            Self::GoodbyeHeard => (GOODBYE_HEARD, Vec::new()),
            Self::OlderClosed => (OLDER_CLOSED, Vec::new()),
            Self::Keys(fingerprints) => (KEYS, Fingerprint::encode_list(fingerprints)),
        };
        let len = u16::try_from(value.len()).expect("a record is shorter than a message");
        [[kind, len].map(U16::new).as_bytes(), &value].concat()
    }

    /// Reads a message's records. One of an unknown type, or with an invalid value, is skipped.
    pub fn parse_all(mut body: &[u8]) -> Result<Vec<Self>, Violation> {
        let mut records = Vec::new();
        while !body.is_empty() {
            let ([kind, len], rest) =
                <[U16; 2]>::read_from_prefix(body).map_err(|_| Violation::Truncated)?;
            let (value, rest) =
                rest.split_at_checked(len.get().into()).ok_or(Violation::Truncated)?;
            records.extend(Self::parse(kind.get(), value));
            body = rest;
        }
        Ok(records)
    }

    fn parse(kind: u16, value: &[u8]) -> Option<Self> {
        match kind {
            VERSION => parse_version(value).map(Self::Version),
            FLOATING => FloatingSet::parse(value).map(Self::Floating),
            GROUPS => GroupSet::parse(value).map(Self::Groups),
            GOODBYE => Some(Self::Goodbye),
            GOODBYE_HEARD => Some(Self::GoodbyeHeard),
            OLDER_CLOSED => Some(Self::OlderClosed),
            KEYS => Fingerprint::parse_list(value).map(Self::Keys),
            _ => None,
        }
    }
}

/// A version of rctun as another node gives it, if it is short and safe to print.
pub fn parse_version(value: &[u8]) -> Option<String> {
    let is_valid = value.len() <= LONGEST_VERSION && value.iter().all(u8::is_ascii_graphic);
    is_valid.then(|| String::from_utf8_lossy(value).into())
}

#[cfg(test)]
mod tests {
    use std::net::IpAddr;

    use super::super::announce::{MAX_CLAIMS, MAX_GROUPS};
    use super::*;
    use crate::routing::FloatingClaim;

    fn claims(addresses: impl IntoIterator<Item = IpAddr>) -> Record {
        let claims = addresses.into_iter().map(|address| FloatingClaim { address, stamp: 0x0403 });
        Record::Floating(FloatingSet { serial: 0x0201, claims: claims.collect() })
    }

    fn groups(groups: Option<Vec<IpAddr>>) -> Record {
        Record::Groups(GroupSet { serial: 0x0201, groups })
    }

    #[test]
    fn golden_bytes_of_announcements() {
        let (serial, mapped) = (b"\x01\x02\0\0\0\0\0\0", b"\0\0\0\0\0\0\0\0\0\0\xff\xff");
        let v6 = b"\xff\x05\0\0\0\0\0\0\0\0\0\0\0\0\0\x09";
        let cases: [(_, &[&[u8]]); 3] = [
            (
                claims([[198, 51, 100, 200].into()]),
                &[&[2, 0, 32, 0], serial, mapped, &[198, 51, 100, 200], &[3, 4, 0, 0, 0, 0, 0, 0]],
            ),
            (
                groups(Some(vec![[233, 252, 0, 1].into(), (*v6).into()])),
                &[&[3, 0, 41, 0], serial, &[0], mapped, &[233, 252, 0, 1], v6],
            ),
            (groups(None), &[&[3, 0, 9, 0], serial, &[1]]),
        ];
        for (record, bytes) in cases {
            assert_eq!(record.encode(), bytes.concat());
            assert_eq!(Record::parse_all(&bytes.concat()), Ok(vec![record]));
        }
    }

    #[test]
    fn a_set_that_is_too_long_or_out_of_order_is_skipped() {
        let many = |count| Vec::from_iter((0..=255).take(count).map(|n| [233, 252, 0, n].into()));
        let is_read = |record: Record| Record::parse_all(&record.encode()).unwrap() == [record];
        assert!(is_read(claims(many(MAX_CLAIMS))) && !is_read(claims(many(MAX_CLAIMS + 1))));
        assert!(is_read(groups(Some(many(MAX_GROUPS)))));
        for list in [many(MAX_GROUPS + 1), many(1).repeat(2), vec![[192, 0, 2, 1].into()]] {
            assert!(!is_read(groups(Some(list))));
        }
        assert!(!is_read(claims(many(1).repeat(2))));
    }

    #[test]
    fn only_a_set_of_the_same_kind_outdates_a_message() {
        let all = [Record::Version("1".into()), claims([]), groups(None)].map(|it| it.encode());
        let outdated = all.each_ref().map(|new| all.each_ref().map(|old| is_outdated(old, new)));
        assert_eq!(outdated, [[false; 3], [false, true, false], [false, false, true]]);
    }

    #[test]
    fn golden_bytes() {
        assert_eq!(Record::Version("0.1.0".into()).encode(), b"\x01\x00\x05\x000.1.0");
        let keys = Record::Keys(vec![Fingerprint(0x0102_0304)]);
        assert_eq!(keys.encode(), [7, 0, 4, 0, 1, 2, 3, 4]);
        assert_eq!(Record::parse_all(&keys.encode()), Ok(vec![keys]));
        for (record, kind) in
            [(Record::Goodbye, 4), (Record::GoodbyeHeard, 5), (Record::OlderClosed, 6)]
        {
            assert_eq!(record.encode(), [kind, 0, 0, 0]);
            assert_eq!(Record::parse_all(&[kind, 0, 0, 0]), Ok(vec![record]));
        }
    }

    #[test]
    fn unknown_and_invalid_records_are_skipped_and_a_cut_one_is_a_violation() {
        let version = Record::Version("9.9".into());
        let invalid = ["a\nb".into(), "9".repeat(33)].map(|text| Record::Version(text).encode());
        let body = [b"\xff\x7f\x02\x00hi".to_vec(), invalid.concat(), version.encode()].concat();
        assert_eq!(Record::parse_all(&body), Ok(vec![version]));
        for cut in 1..7 {
            assert_eq!(Record::parse_all(&body[..body.len() - cut]), Err(Violation::Truncated));
        }
    }
}
