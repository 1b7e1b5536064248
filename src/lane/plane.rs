//! What a lane carries, and a frame of either kind for the code that both modes share.

use super::ring::PLACED_AT;
use crate::config::Interface;
use crate::link::wire::{FIRST_FRAME, Kind};
use crate::packet::{EthernetFrame, Fit, Frame, Malformed, Offloads, Pieces, link_len_before_ip};

/// The longest Ethernet frame that is sent whole.
pub(super) const MAX_ETHERNET_FRAME: usize = PLACED_AT - FIRST_FRAME;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Plane {
    #[default]
    Ip,
    Ethernet,
}

impl Plane {
    pub fn of(interface: &Interface) -> Self {
        if interface.is_ethernet() { Self::Ethernet } else { Self::Ip }
    }

    /// The kind of the messages that carry frames.
    pub(super) fn data_kind(self) -> Kind {
        match self {
            Self::Ip => Kind::Data,
            Self::Ethernet => Kind::Ethernet,
        }
    }

    /// The length of the header in front of a frame's IP packet, if the frame has such a packet.
    pub(super) fn link_len(self, start: &[u8]) -> Option<usize> {
        match self {
            Self::Ip => Some(0),
            Self::Ethernet => link_len_before_ip(start),
        }
    }

    pub(super) fn parse(self, bytes: &[u8]) -> Result<AnyFrame<'_>, Malformed> {
        match self {
            Self::Ip => Frame::parse(bytes).map(AnyFrame::Ip),
            Self::Ethernet => EthernetFrame::parse(bytes).map(AnyFrame::Ethernet),
        }
    }
}

pub(super) enum AnyFrame<'a> {
    Ip(Frame<'a>),
    Ethernet(EthernetFrame<'a>),
}

impl AnyFrame<'_> {
    pub fn flow_hash(&self) -> u32 {
        match self {
            Self::Ip(frame) => frame.flow_hash(),
            Self::Ethernet(frame) => frame.flow_hash(),
        }
    }

    pub fn fit(&self, mtu: u16, offloads: Offloads) -> Fit<'_> {
        match self {
            Self::Ip(frame) => frame.fit(mtu, offloads),
            Self::Ethernet(frame) => frame.fit(mtu, offloads, MAX_ETHERNET_FRAME),
        }
    }

    pub fn received_pieces(&self) -> Result<Pieces<'_>, Malformed> {
        match self {
            Self::Ip(frame) => frame.received_pieces(),
            Self::Ethernet(frame) => frame.received_pieces(),
        }
    }
}
