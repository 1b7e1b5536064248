//! A TUN queue that the test fills and empties, and the packets that it uses.

use std::collections::VecDeque;
use std::io;
use std::net::IpAddr;

use etherparse::{IpNumber, Ipv4Header, Ipv6Header, UdpHeader};
use rctun::buffer::{Cursor, Span};
use rctun::host::Tun;
use rctun::packet::OFFLOAD_LEN;

use super::pattern;

#[derive(Default)]
pub struct Queue {
    pub waiting: VecDeque<Vec<u8>>,
    /// Frames that the lane has read.
    pub read: u64,
    /// Writes fail, as on an interface that is down.
    pub down: bool,
    /// Segmented frames are refused as invalid.
    pub refuses_segments: bool,
    /// Everything fails, as on an interface that was deleted.
    pub deleted: bool,
    /// The frames written, end to end. Once these have grown, a write does not allocate.
    written: Vec<u8>,
    lengths: Vec<usize>,
}

impl Queue {
    pub fn take_written(&mut self) -> Vec<Vec<u8>> {
        let mut rest = &self.written[..];
        let frames = self.lengths.drain(..).map(|len| rest.split_off(..len).unwrap().to_vec());
        let frames = frames.map(without_allocation_hint).collect();
        self.written.clear();
        frames
    }
}

/// Checks that a large frame without offloads has a hint in `hdr_len`, and takes rctun's out again.
fn without_allocation_hint(mut frame: Vec<u8>) -> Vec<u8> {
    if frame.len() > 4096 && frame[0] & 1 == 0 {
        assert_ne!(frame[2..4], [0, 0]);
        frame[2] *= u8::from(frame[2..4] != [128, 0]);
    }
    frame
}

impl Tun for Queue {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        if self.deleted {
            return Err(nix::Error::EBADFD.into());
        }
        let frame = self.waiting.pop_front().ok_or(io::ErrorKind::WouldBlock)?;
        into[..frame.len()].copy_from_slice(&frame);
        self.read += 1;
        Ok(frame.len())
    }

    fn write(&mut self, frame: &[Span]) -> io::Result<()> {
        static ZEROS: [u8; 1 << 17] = [0; _];
        if self.down || self.deleted {
            return Err(nix::Error::EIO.into());
        }
        let mut start = [0; 2];
        if self.refuses_segments && Cursor::from(frame[0]).read(&mut start) && start[1] != 0 {
            return Err(nix::Error::EINVAL.into());
        }
        for span in frame {
            let start = self.written.len();
            self.written.extend_from_slice(&ZEROS[..span.size()]);
            span.copy_to(&mut self.written[start..]);
        }
        self.lengths.push(frame.iter().map(Span::size).sum());
        Ok(())
    }
}

/// A UDP packet that no other is equal to.
#[derive(Clone, Copy, Debug)]
pub struct Packet {
    pub from: IpAddr,
    pub to: IpAddr,
    pub flow: u16,
    pub serial: u32,
    /// With the IP header: at least [`Self::SHORTEST`].
    pub len: usize,
    pub may_fragment: bool,
}

impl Packet {
    pub const SHORTEST: usize = 52;

    /// The packet behind an empty offload header. It ends with its serial number.
    pub fn frame(&self) -> Vec<u8> {
        let mut frame = vec![0; OFFLOAD_LEN];
        let length = u16::try_from(self.len - if self.to.is_ipv4() { 20 } else { 40 }).unwrap();
        match (self.from, self.to) {
            (IpAddr::V4(from), IpAddr::V4(to)) => {
                let ip = Ipv4Header::new(length, 64, IpNumber::UDP, from.octets(), to.octets());
                Ipv4Header { dont_fragment: !self.may_fragment, ..ip.unwrap() }.write(&mut frame)
            }
            (IpAddr::V6(from), IpAddr::V6(to)) => Ipv6Header {
                payload_length: length,
                next_header: IpNumber::UDP,
                source: from.octets(),
                destination: to.octets(),
                ..Default::default()
            }
            .write(&mut frame),
            _ => panic!("{self:?} mixes families"),
        }
        .unwrap();
        let udp = UdpHeader { source_port: self.flow, destination_port: 9, length, checksum: 0 };
        frame.extend(udp.to_bytes());
        frame.extend(pattern(self.serial as usize, usize::from(length) - UdpHeader::LEN - 4));
        frame.extend(self.serial.to_be_bytes());
        frame
    }

    pub fn serial_of(frame: &[u8]) -> u32 {
        u32::from_be_bytes(*frame.last_chunk().unwrap())
    }
}

/// The type, the code and the last field of the ICMP message in `frame`, if that is what it holds.
pub fn icmp(frame: &[u8]) -> Option<(u8, u8, u16)> {
    let packet = &frame[OFFLOAD_LEN..];
    let message = match (packet[0] >> 4, packet[9], packet[6]) {
        (4, 1, _) => &packet[20..],
        (6, _, 58) => &packet[40..],
        _ => return None,
    };
    Some((message[0], message[1], u16::from_be_bytes([message[6], message[7]])))
}
