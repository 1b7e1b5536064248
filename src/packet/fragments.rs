//! One packet with its checksum finished, in IPv4 fragments if it exceeds the MTU.

use super::ip::{self, FRAGMENT_OFFSET, FRAGMENT_WORD, MORE_FRAGMENTS, set_word, word};
use super::offload::plain_frame;
use super::{Frame, Malformed, OFFLOAD_LEN};

/// Fragment offsets count in this many bytes.
const UNIT: usize = 8;

const OPTION_END: u8 = 0;
const OPTION_NOP: u8 = 1;
const OPTION_COPIED: u8 = 0x80;

#[derive(Debug)]
pub(super) struct Fragments<'a> {
    header: &'a [u8],
    payload: &'a [u8],
    /// The finished checksum, and its place in the payload.
    checksum: Option<(usize, u16)>,
    /// The payload that fits the MTU.
    room: usize,
    /// Where the next fragment starts in the payload.
    offset: Option<usize>,
}

impl<'a> Fragments<'a> {
    /// Only an IPv4 packet may exceed `mtu`.
    pub fn new(frame: &Frame<'a>, mtu: usize) -> Result<Self, Malformed> {
        let (header, payload) = frame.packet.split_at(frame.ip.len());
        let room = mtu.saturating_sub(header.len());
        if payload.len() > room {
            let base = usize::from(word(header, FRAGMENT_WORD) & FRAGMENT_OFFSET) * UNIT;
            if room < UNIT || base + frame.packet.len() > usize::from(u16::MAX) {
                return Err(Malformed);
            }
        }
        let checksum = frame.offload.checksum().map(|(start, field)| {
            (field - header.len(), ip::transport_checksum(&frame.packet[start..]))
        });
        Ok(Self { header, payload, checksum, room, offset: Some(0) })
    }

    pub fn next(&mut self, out: &mut [u8]) -> Option<usize> {
        let offset = self.offset?;
        let rest = &self.payload[offset..];
        let more = rest.len() > self.room;
        let data = if more { &rest[..self.room / UNIT * UNIT] } else { rest };

        let len = self.header.len() + data.len();
        let (header, payload) = plain_frame(out, len)?.split_at_mut(self.header.len());
        header.copy_from_slice(self.header);
        payload.copy_from_slice(data);

        if let Some((field, sum)) = self.checksum {
            // Byte by byte, since nothing keeps the field from straddling two fragments.
            for (at, byte) in (field..).zip(sum.to_be_bytes()) {
                if let Some(place) = at.checked_sub(offset).and_then(|at| payload.get_mut(at)) {
                    *place = byte;
                }
            }
        }
        if offset > 0 {
            blank_uncopied(&mut header[ip::V4_LEN..]);
        }
        if offset > 0 || more {
            // Adding keeps the offset and the flag of a packet that was a fragment already.
            let place = word(header, FRAGMENT_WORD) + u16::try_from(offset / UNIT).ok()?;
            set_word(header, FRAGMENT_WORD, if more { place | MORE_FRAGMENTS } else { place });
            ip::finish_v4(header, len.try_into().ok()?);
        }

        self.offset = more.then_some(offset + data.len());
        Some(OFFLOAD_LEN + len)
    }
}

/// Overwrites the options that belong in the first fragment only. The header keeps its length.
fn blank_uncopied(mut options: &mut [u8]) {
    loop {
        let len = match *options {
            [] | [OPTION_END, ..] => return,
            [OPTION_NOP, ..] => 1,
            [_, len, ..] if (2..=options.len()).contains(&len.into()) => len.into(),
            _ => return,
        };
        let (option, rest) = options.split_at_mut(len);
        if option[0] & OPTION_COPIED == 0 {
            option.fill(OPTION_NOP);
        }
        options = rest;
    }
}

#[cfg(test)]
mod tests {
    use etherparse::Ipv4Header;
    use proptest::prelude::*;

    use super::super::samples::{self, Sample};
    use super::super::{Fit, Offloads};
    use super::*;

    #[test]
    fn a_fragment_that_ends_beyond_any_datagram_is_malformed() {
        let mut frame = Sample { payload: 2000, ..Sample::default() }.finished();
        set_word(&mut frame, OFFLOAD_LEN + FRAGMENT_WORD, FRAGMENT_OFFSET);
        assert!(matches!(Frame::parse(&frame).unwrap().fit(576, Offloads::ALL), Fit::Malformed));
    }

    proptest! {
        #[test]
        fn fragments_of_fragments_reassemble(
            sample in samples::any_sample(),
            first_mtu in 600..1500_u16,
            mtu in 68..300_u16,
        ) {
            let payload = sample.payload + 1500;
            let sample = Sample { v6: false, may_fragment: true, payload, ..sample };
            let mut fragments = Vec::new();
            for frame in samples::pieces(&sample.unfinished(), first_mtu, Offloads::ALL) {
                prop_assert!(frame.len() - OFFLOAD_LEN <= first_mtu.into());
                fragments.extend(samples::pieces(&frame, mtu, Offloads::ALL));
            }

            let whole = sample.finished();
            let (original, expected) = Ipv4Header::from_slice(&whole[OFFLOAD_LEN..]).unwrap();
            let mut joined = Vec::new();
            for frame in &fragments {
                let (header, data) = Ipv4Header::from_slice(&frame[OFFLOAD_LEN..]).unwrap();
                prop_assert!(header.total_len <= mtu);
                prop_assert_eq!(usize::from(header.total_len), frame.len() - OFFLOAD_LEN);
                prop_assert_eq!(header.header_checksum, header.calc_header_checksum());
                prop_assert_eq!(header.identification, original.identification);
                prop_assert_eq!(usize::from(header.fragment_offset.value()) * UNIT, joined.len());
                let mut options = original.options.to_vec();
                if sample.options && !joined.is_empty() {
                    options[..samples::RECORD_ROUTE_LEN].fill(OPTION_NOP);
                }
                prop_assert_eq!(header.options.to_vec(), options);
                joined.extend_from_slice(data);
                prop_assert_eq!(header.more_fragments, joined.len() < expected.len());
            }
            prop_assert_eq!(joined, expected);
        }
    }
}
