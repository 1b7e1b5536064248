//! What to do with a frame for a peer that has a smaller MTU, or fewer offloads.

use super::fragments::Fragments;
use super::offload::plain_frame;
use super::segments::{Segments, Transport};
use super::{Frame, Handling, Malformed, OFFLOAD_LEN, Offloads, ip};

/// The most segments that a frame from a peer is cut into, since each takes a system call. Linux
/// stays below this at the smallest segment size that it accepts for TCP with timestamps.
const MAX_RECEIVED_SEGMENTS: usize = 2048;

/// How a frame can reach a peer.
#[derive(Debug)]
pub enum Fit<'a> {
    /// As it is.
    Whole,
    /// As other frames, which rely on no offload.
    Pieces(Pieces<'a>),
    /// Not at all: the sender has to be told the MTU.
    TooBig,
    /// Not at all: it would have to be cut, and its headers do not allow that.
    Malformed,
}

/// The frames that replace one frame. None is longer than the original.
#[derive(Debug)]
pub struct Pieces<'a> {
    kind: Kind<'a>,
    /// The Ethernet header that each gets. Empty in IP mode.
    link: &'a [u8],
}

#[derive(Debug)]
enum Kind<'a> {
    Segments(Segments<'a>),
    Fragments(Fragments<'a>),
    /// A payload until it is written, and where its unfinished checksum starts and lies.
    Finished(Option<&'a [u8]>, Option<(usize, usize)>),
}

impl<'a> Pieces<'a> {
    fn new(kind: Kind<'a>) -> Self {
        Self { kind, link: &[] }
    }

    /// One piece: `payload`, with its checksum finished.
    pub fn finished(payload: &'a [u8], checksum: Option<(usize, usize)>) -> Self {
        Self::new(Kind::Finished(Some(payload), checksum))
    }

    pub(super) fn behind(self, link: &'a [u8]) -> Self {
        Self { link, ..self }
    }

    /// Writes the next frame to `out` and returns its length. `None` means that there is no more, or
    /// that `out` is too short and the call may be repeated. The original frame's length is enough.
    pub fn next(&mut self, out: &mut [u8]) -> Option<usize> {
        let rest = out.get_mut(self.link.len()..)?;
        let len = match &mut self.kind {
            Kind::Segments(segments) => segments.next(rest)?,
            Kind::Fragments(fragments) => fragments.next(rest)?,
            Kind::Finished(payload, checksum) => {
                let copy = plain_frame(rest, (*payload)?.len())?;
                copy.copy_from_slice(payload.take()?);
                if let Some((start, field)) = *checksum {
                    let sum = ip::transport_checksum(&copy[start..]);
                    ip::set_word(copy, field, sum);
                }
                OFFLOAD_LEN + copy.len()
            }
        };
        if !self.link.is_empty() {
            plain_frame(out, self.link.len())?.copy_from_slice(self.link);
        }
        Some(self.link.len() + len)
    }
}

impl<'a> Frame<'a> {
    /// How this frame reaches a peer that has `mtu` and takes `offloads`.
    #[inline]
    pub fn fit(&self, mtu: u16, offloads: Offloads) -> Fit<'a> {
        let mtu = usize::from(mtu);
        let accepted = offloads.contains(self.needs) && self.handling() != Handling::Pieces;
        if accepted && self.packet.len() <= mtu {
            return Fit::Whole;
        }
        self.cut(mtu, accepted).unwrap_or(Fit::Malformed)
    }

    /// The pieces of a frame from a peer, for a TUN that is not given it whole.
    pub fn received_pieces(&self) -> Result<Pieces<'a>, Malformed> {
        if !self.offload.is_segmented() {
            return Ok(Pieces::new(Kind::Fragments(Fragments::new(self, usize::MAX)?)));
        }
        let transport = Transport::find(self)?;
        if transport.segments(self) > MAX_RECEIVED_SEGMENTS {
            return Err(Malformed);
        }
        Ok(Pieces::new(Kind::Segments(Segments::new(self, transport)?)))
    }

    /// The packets of a segmented frame.
    pub(super) fn segments(&self) -> Result<Pieces<'a>, Malformed> {
        Ok(Pieces::new(Kind::Segments(Segments::new(self, Transport::find(self)?)?)))
    }

    fn cut(&self, mtu: usize, accepted: bool) -> Result<Fit<'a>, Malformed> {
        let too_big = |len| len > mtu && !self.ip.may_fragment();
        if !self.offload.is_segmented() {
            if too_big(self.packet.len()) {
                return Ok(Fit::TooBig);
            }
            return Ok(Fit::Pieces(Pieces::new(Kind::Fragments(Fragments::new(self, mtu)?))));
        }
        // A TUN takes packets beyond its MTU, so long segments that may be fragmented go as they
        // are, and are fragmented by whichever host has to.
        let transport = Transport::find(self)?;
        Ok(if too_big(transport.longest_segment(self)) {
            Fit::TooBig
        } else if accepted {
            Fit::Whole
        } else {
            Fit::Pieces(Pieces::new(Kind::Segments(Segments::new(self, transport)?)))
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::super::icmp;
    use super::super::samples::{self, Sample, Wrapping};
    use super::*;

    fn fit(frame: &[u8], mtu: u16, offloads: Offloads) -> Fit<'_> {
        Frame::parse(frame).unwrap().fit(mtu, offloads)
    }

    #[test]
    fn the_mtu_is_exact() {
        for (v6, headers) in [(false, 40), (true, 60)] {
            let sample = Sample { v6, tcp: true, payload: 1500 - headers, ..Sample::default() };
            let large = Sample { payload: 9000, ..sample }.segmented(sample.payload);
            for frame in [sample.finished(), sample.unfinished(), large] {
                assert!(matches!(fit(&frame, 1500, Offloads::ALL), Fit::Whole));
                assert!(matches!(fit(&frame, 1499, Offloads::ALL), Fit::TooBig));
                assert!(matches!(fit(&frame, 1499, Offloads::NONE), Fit::TooBig));
            }
        }
    }

    #[test]
    fn a_tunnels_headers_count_towards_the_mtu() {
        let inner = Sample { tcp: true, payload: 9000, ..Sample::default() };
        let frame = Wrapping::vxlan(false).segmented(inner, 1460);
        assert!(matches!(fit(&frame, 1550, Offloads::ALL), Fit::Whole));
        assert!(matches!(fit(&frame, 1549, Offloads::ALL), Fit::TooBig));
    }

    #[test]
    fn a_peers_frame_is_cut_into_a_bounded_number_of_pieces() {
        let pieces = |payload| {
            let frame =
                Sample { v6: true, options: true, payload, ..Sample::default() }.segmented(1);
            Frame::parse(&frame)?.received_pieces().map(|it| samples::collect(it, &frame).len())
        };
        assert_eq!(pieces(MAX_RECEIVED_SEGMENTS), Ok(MAX_RECEIVED_SEGMENTS));
        assert_eq!(pieces(MAX_RECEIVED_SEGMENTS + 1), Err(Malformed));
    }

    #[test]
    fn a_lone_short_segment_counts_at_its_own_length() {
        let frame = Sample { payload: 100, ..Sample::default() }.segmented(9000);
        assert_eq!(samples::pieces(&frame, 576, Offloads::NONE).len(), 1);
    }

    #[test]
    fn long_segments_that_may_be_fragmented_are_delivered() {
        let frame = Sample { may_fragment: true, payload: 9000, ..Sample::default() };
        assert!(matches!(fit(&frame.segmented(3000), 1500, Offloads::ALL), Fit::Whole));
        assert_eq!(samples::pieces(&frame.segmented(3000), 1500, Offloads::NONE).len(), 3);
    }

    proptest! {
        #[test]
        fn a_checksum_is_finished_for_a_peer_without_offloads(sample in samples::any_sample()) {
            let pieces = samples::pieces(&sample.unfinished(), u16::MAX, Offloads::NONE);
            prop_assert_eq!(pieces, [sample.finished()]);
        }

        #[test]
        fn a_checksum_inside_a_tunnel_is_finished_by_either_side(
            wrapping in samples::any_wrapping(),
            inner in samples::any_sample(),
        ) {
            let (frame, finished) = (wrapping.unfinished(inner), [wrapping.finished(inner)]);
            prop_assert_eq!(samples::pieces(&frame, u16::MAX, Offloads::ALL), &finished[..]);
            let received = Frame::parse(&frame).unwrap().received_pieces().unwrap();
            prop_assert_eq!(samples::collect(received, &frame), finished);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(4096))]
        #[test]
        fn damaged_frames_yield_only_sound_ones(
            bytes in samples::damaged(),
            mtu in 0..400_u16,
            offloads in (0..16_u32).prop_map(Offloads::from_bits_truncate),
        ) {
            let Ok(frame) = Frame::parse(&bytes) else { return Ok(()) };
            frame.flow_hash();
            for piece in frame.received_pieces().map_or(vec![], |it| samples::collect(it, &bytes)) {
                prop_assert_eq!(&piece[..OFFLOAD_LEN], [0; OFFLOAD_LEN]);
                prop_assert_eq!(Frame::parse(&piece).unwrap().ip.source(), frame.ip.source());
            }
            let mut out = [0; icmp::MAX_LEN];
            if let Some(len) = icmp::reply(&frame, icmp::Error::TooBig(mtu), &mut out) {
                prop_assert_eq!(Frame::parse(&out[..len]).unwrap().destination(), frame.ip.source());
            }
            if matches!(frame.fit(mtu, offloads), Fit::Pieces(_)) {
                let pieces = samples::pieces(&bytes, mtu, offloads);
                prop_assert!(!pieces.is_empty());
                for piece in pieces {
                    prop_assert_eq!(&piece[..OFFLOAD_LEN], [0; OFFLOAD_LEN]);
                    prop_assert_eq!(Frame::parse(&piece).unwrap().destination(), frame.destination());
                }
            }
        }
    }
}
