//! The body of a control message: records, each a type, a length and a value.

use zerocopy::little_endian::U16;
use zerocopy::{FromBytes, IntoBytes};

use super::Violation;

const VERSION: u16 = 1;
const LONGEST_VERSION: usize = 32;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Record {
    /// The sender's version of rctun.
    Version(String),
}

impl Record {
    pub fn encode(&self) -> Vec<u8> {
        let (kind, value) = match self {
            Self::Version(version) => (VERSION, version.as_bytes()),
        };
        let len = u16::try_from(value.len()).expect("a record is shorter than a message");
        [[kind, len].map(U16::new).as_bytes(), value].concat()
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
            VERSION if value.len() <= LONGEST_VERSION && value.iter().all(u8::is_ascii_graphic) => {
                String::from_utf8(value.to_vec()).ok().map(Self::Version)
            }
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn golden_bytes() {
        assert_eq!(Record::Version("0.1.0".into()).encode(), b"\x01\x00\x05\x000.1.0");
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
