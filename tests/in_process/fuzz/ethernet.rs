//! An Ethernet frame as a peer or the TAP gives it: checked, and fitted to a peer.
//!
//! The input is as for [`frames`]. [`MEND`] puts the IP length right only where there is no tag.

use rctun::packet::{EthernetFrame, Fit, HEADERS_LEN, LongHeader, OFFLOAD_LEN, Offloads};

use super::frames::{self, MEND, collect, mend};
use crate::support::pattern;

const SETTINGS_LEN: usize = 4;
const UNTAGGED_LEN: usize = 14;

/// Those of [`frames`] behind an Ethernet header, with two tags where the length is already right.
pub fn seeds() -> Vec<Vec<u8>> {
    let on_ethernet = |seed: Vec<u8>| {
        let (start, packet) = seed.split_at(SETTINGS_LEN + OFFLOAD_LEN);
        let tags: &[u8] =
            if start[2] & MEND == 0 { &[0x88, 0xa8, 0, 7, 0x81, 0, 0, 9] } else { &[] };
        let ether_type = if packet[0] >> 4 == 4 { [8, 0] } else { [0x86, 0xdd] };
        let link = [&[2, 0, 0, 0, 0, 2, 2, 0, 0, 0, 0, 1], tags, &ether_type].concat();
        let mut start = start.to_vec();
        for offset in [2, 6] {
            start[SETTINGS_LEN + offset] += u8::try_from(link.len()).unwrap();
        }
        [&start, &link, packet].concat()
    };
    frames::seeds().into_iter().map(on_ethernet).collect()
}

pub fn check(data: &[u8]) -> bool {
    let &[low, high, flags, blocks, ref start @ ..] = data else { return false };
    let (mtu, offloads) =
        (u16::from_le_bytes([low, high]).max(576), Offloads::from_bits_truncate(flags.into()));
    let mut bytes = [start, &pattern(0, 256 * usize::from(blocks))].concat();
    if flags & MEND != 0 {
        mend(bytes.get_mut(UNTAGGED_LEN..).unwrap_or_default());
    }
    let received = |frame: &[u8], taken| {
        EthernetFrame::check_received(&frame[..frame.len().min(HEADERS_LEN)], frame.len(), taken)
            .map(|(frame, handling)| {
                let _ = frame.flood_kind();
                ([frame.source(), frame.destination()], handling)
            })
    };
    let Ok(frame) = EthernetFrame::parse(&bytes) else {
        assert!(received(&bytes, Offloads::ALL).is_err());
        return false;
    };
    let macs = [frame.source(), frame.destination()];
    assert_eq!(received(&bytes, Offloads::ALL).unwrap().0, macs);
    assert!(LongHeader::for_ethernet(&bytes).is_some());
    let learning = frame.learning_frame();
    assert_eq!(received(&learning, Offloads::NONE).unwrap().0, [frame.source(); 2]);

    let mut pieces = frame.received_pieces().map_or(Vec::new(), |it| collect(it, &bytes));
    match frame.fit(mtu, offloads, usize::MAX) {
        Fit::Whole => assert!(received(&bytes, offloads).is_ok(), "the peer would refuse it"),
        Fit::Pieces(cut) => pieces.extend(collect(cut, &bytes)),
        Fit::TooBig => assert!(bytes.len() - OFFLOAD_LEN - UNTAGGED_LEN > mtu.into()),
        Fit::Malformed => assert_ne!(bytes[1], 0, "a frame that is not segmented always fits"),
    }
    for piece in pieces {
        assert_eq!(received(&piece, Offloads::NONE).unwrap().0, macs);
    }
    true
}
