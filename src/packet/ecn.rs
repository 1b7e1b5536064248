//! Explicit congestion notification (RFC 3168).

use super::OFFLOAD_LEN;
use super::ip::{V4_LEN, set_word, word};

/// The two ECN bits. Both set is "congestion experienced", and neither is "not ECN-capable".
const ECN: u16 = 3;
const V4_PROTOCOL: usize = 9;
const V6_NEXT_HEADER: usize = 6;
const V4_CHECKSUM: usize = 10;

/// The ECN bits of a frame's IP header, as a mask of its first word.
fn ecn_mask(header: &[u8]) -> u16 {
    if is_v4(header) { ECN } else { ECN << 4 }
}

fn is_v4(header: &[u8]) -> bool {
    header[0] >> 4 == 4
}

/// Whether a frame's sender would understand a mark. `start` needs to hold only the fixed headers.
pub fn is_ecn_capable(start: &[u8]) -> bool {
    let header = start.get(OFFLOAD_LEN..OFFLOAD_LEN + V4_LEN);
    header.is_some_and(|header| word(header, 0) & ecn_mask(header) != 0)
}

/// Whether it is that, and TCP too, whose sender does slow down.
pub fn is_ecn_capable_tcp(start: &[u8]) -> bool {
    let protocol_at = || if is_v4(&start[OFFLOAD_LEN..]) { V4_PROTOCOL } else { V6_NEXT_HEADER };
    is_ecn_capable(start) && start[OFFLOAD_LEN + protocol_at()] == etherparse::IpNumber::TCP.0
}

/// Marks a frame as having met congestion, if it is ECN-capable. Returns whether it is marked now.
pub fn mark_congestion(start: &mut [u8]) -> bool {
    if !is_ecn_capable(start) {
        return false;
    }
    let header = &mut start[OFFLOAD_LEN..];
    let before = word(header, 0);
    let after = before | ecn_mask(header);
    set_word(header, 0, after);
    if is_v4(header) {
        // The header's sum rose by the bits that were set, so its complement falls by as much.
        let (checksum, borrow) = word(header, V4_CHECKSUM).overflowing_sub(after - before);
        set_word(header, V4_CHECKSUM, checksum - u16::from(borrow));
    }
    true
}

#[cfg(test)]
mod tests {
    use etherparse::{IpEcn, IpNumber, Ipv4Header, Ipv6Header};

    use super::*;

    fn frame(header: &[u8]) -> Vec<u8> {
        [&[0; OFFLOAD_LEN], header].concat()
    }

    fn v4(ecn: u8, identification: u16) -> Vec<u8> {
        let header = Ipv4Header::new(0, 64, IpNumber::UDP, [192, 0, 2, 1], [192, 0, 2, 2]).unwrap();
        let (dscp, ecn) = (46.try_into().unwrap(), IpEcn::try_new(ecn).unwrap());
        let mut header = Ipv4Header { dscp, ecn, identification, ..header };
        header.header_checksum = header.calc_header_checksum();
        frame(&header.to_bytes())
    }

    fn v6(ecn: u8, label: u16) -> Vec<u8> {
        let (traffic_class, flow_label) = (46 << 2 | ecn, u32::from(label).try_into().unwrap());
        frame(&Ipv6Header { traffic_class, flow_label, ..Default::default() }.to_bytes())
    }

    #[test]
    fn only_a_capable_packet_is_marked_and_its_checksum_stays_right() {
        // The identification takes the checksum through every value.
        for (build, other_field) in (0..=u16::MAX).flat_map(|n| [v4, v6].map(|build| (build, n))) {
            for (ecn, marked) in [(0, 0), (1, 3), (2, 3), (3, 3)] {
                let mut frame = build(ecn, other_field);
                assert_eq!(mark_congestion(&mut frame), ecn != 0);
                assert_eq!(frame, build(marked, other_field));
            }
        }
    }
}
