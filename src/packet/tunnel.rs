//! Segmented frames that travel in a UDP tunnel, such as VXLAN or Geneve.
//!
//! ```text
//! | outer IP | UDP | the tunnel's own headers | inner IP | TCP or UDP | payload |
//!                                             ^ hdr_len  ^ csum_start
//! ```

use etherparse::{IpNumber, Ipv6ExtensionsSlice, UdpHeader};

use super::ip::{self, UDP_LENGTH, word};
use super::{Frame, Malformed};

/// Where the headers of a tunnel frame lie in its packet.
#[derive(Clone, Copy, Debug)]
pub(super) struct Tunnel<'a> {
    pub udp_start: usize,
    pub inner_start: usize,
    pub inner: ip::Header<'a>,
}

impl<'a> Tunnel<'a> {
    /// The headers must follow each other without overlap, and their lengths must agree.
    pub fn find(frame: &Frame<'a>) -> Result<Self, Malformed> {
        let (udp_start, len) = (udp_start(frame)?, frame.ip.packet_len());
        let inner_start = usize::from(frame.offload.hdr_len);
        let rest = frame.packet.get(inner_start..).ok_or(Malformed)?;
        let inner = ip::Header::parse(rest, len - inner_start)?;
        let is_valid = udp_start + UdpHeader::LEN <= inner_start
            && usize::from(word(frame.packet, udp_start + UDP_LENGTH)) == len - udp_start
            && inner_start + inner.len() <= frame.offload.csum_start.into()
            && frame.offload.can_segment(inner);
        is_valid.then_some(Self { udp_start, inner_start, inner }).ok_or(Malformed)
    }
}

fn udp_start(frame: &Frame) -> Result<usize, Malformed> {
    let (protocol, start) = match frame.ip {
        ip::Header::V4(_) => (frame.ip.protocol(), frame.ip.len()),
        ip::Header::V6(_) => {
            let rest = &frame.packet[ip::V6_LEN..];
            match Ipv6ExtensionsSlice::from_slice(frame.ip.protocol(), rest) {
                Ok((headers, protocol, _)) if !headers.is_fragmenting_payload() => {
                    (protocol, ip::V6_LEN + headers.slice().len())
                }
                _ => return Err(Malformed),
            }
        }
    };
    (protocol == IpNumber::UDP).then_some(start).ok_or(Malformed)
}
