//! Frames that wait while their peer is being connected.
//!
//! The frames are copied, so that small frames for a thousand peers do not take a transmit buffer each.
//! A peer's room is allocated when its first frame waits, and freed when it connects.

use rustc_hash::FxHashMap;

use crate::routing::PeerId;

/// The bytes that may wait for all peers. One takes at most as much as it leaves free, so a lone
/// peer has room for TCP's widest window, and peers that never answer leave room for the next.
const MAX_BYTES: usize = 16 << 20;
const LENGTH_LEN: usize = size_of::<usize>();

/// One peer's frames, oldest first, each behind its length.
#[derive(Default)]
pub struct Frames(Vec<u8>);

impl Frames {
    pub fn iter(&self) -> impl Iterator<Item = &[u8]> {
        let mut rest = &self.0[..];
        std::iter::from_fn(move || {
            let (len, after) = rest.split_first_chunk()?;
            let frame;
            (frame, rest) = after.split_at(usize::from_ne_bytes(*len));
            Some(frame)
        })
    }
}

#[derive(Default)]
pub struct Parked {
    /// The frames under `None` wait for a route.
    by_peer: FxHashMap<Option<PeerId>, Frames>,
    bytes: usize,
}

impl Parked {
    /// Returns whether there was room.
    pub fn push(&mut self, peer: Option<PeerId>, frame: &[u8]) -> bool {
        let (Frames(bytes), size) =
            (self.by_peer.entry(peer).or_default(), LENGTH_LEN + frame.len());
        let has_room = (bytes.len() + size) + (self.bytes + size) <= MAX_BYTES;
        if has_room {
            bytes.extend(frame.len().to_ne_bytes());
            bytes.extend(frame);
            self.bytes += size;
        }
        has_room
    }

    /// Whether a frame has come for the peer since the last [`Self::take`], with or without room.
    pub fn has_waiting(&self, peer: PeerId) -> bool {
        self.by_peer.contains_key(&Some(peer))
    }

    pub fn take(&mut self, peer: Option<PeerId>) -> Frames {
        let frames = self.by_peer.remove(&peer).unwrap_or_default();
        self.bytes -= frames.0.len();
        frames
    }
}

#[cfg(test)]
mod tests {
    use slotmap::SlotMap;

    use super::*;

    #[test]
    fn frames_keep_their_order_and_each_peer_leaves_room_for_the_next() {
        let (mut ids, mut parked) = (SlotMap::<PeerId, ()>::default(), Parked::default());
        let peers = [(); 5].map(|()| Some(ids.insert(())));
        let frame = |fill| vec![fill; (64 << 10) - LENGTH_LEN];
        let kept = peers.map(|peer| (0..200).filter(|&n| parked.push(peer, &frame(n))).count());
        assert_eq!(kept, [128, 64, 32, 16, 8]);

        assert!(parked.take(peers[0]).iter().eq((0..128).map(frame)));
        assert_eq!(parked.take(peers[0]).iter().count(), 0);
        assert!(parked.push(peers[4], &frame(0)));
    }
}
