//! Checking a message and delivering its packets. Every byte of it is untrusted.

use std::io::ErrorKind;
use std::time::Instant;

use arrayvec::ArrayVec;
use zerocopy::IntoBytes;

use crate::buffer::{Cursor, Span, Spans};
use crate::host::{BATCH, Tun};
use crate::lane::conn::Conn;
use crate::lane::counters::{LaneCounters, Load, PeerCounters, Reason};
use crate::lane::plane::Plane;
use crate::lane::ring::{self, RemoteRing};
use crate::lane::switch::Switch;
use crate::link::Violation;
use crate::link::handshake::Features;
use crate::link::wire::{self, Header, Kind, MAX_CONTROL_BODY, MAX_MESSAGE};
use crate::packet::{
    EthernetFrame, HEADERS_LEN, Handling, OFFLOAD_LEN, Offloads, ask_for_pages, check_received,
    is_housekeeping, may_advertise_a_router,
};
use crate::routing::SourcePolicy;

/// Room for private copies, which a peer cannot change once they have been checked.
pub struct Copies {
    /// The start of each frame of a batch. A short frame goes to the TUN from here in one piece.
    headers: [[u8; HEADERS_LEN]; BATCH],
    cutter: Cutter,
}

impl Copies {
    pub const EMPTY: Self =
        Self { headers: [[0; _]; _], cutter: Cutter { frame: [0; _], piece: [0; _], budget: 0 } };
}

pub(super) struct Delivery<'a, T> {
    pub tun: &'a mut T,
    pub copies: &'a mut Copies,
    pub sources: SourcePolicy<'a>,
    /// In Ethernet mode, what takes the place of `sources`.
    pub switch: &'a mut Switch,
    pub plane: Plane,
    pub now: Instant,
    pub counters: &'a LaneCounters,
    /// The receive could not be replaced: the packets are dropped, and the grant still counts.
    pub pool_is_empty: bool,
}

impl<T: Tun> Delivery<'_, T> {
    /// [`Self::message`] on an encrypted connection. The message is decrypted into `room`.
    pub fn encrypted_message(
        &mut self,
        conn: &mut Conn,
        message: Cursor,
        room: &mut [u8],
    ) -> Result<Option<(Kind, Vec<u8>)>, Violation> {
        let seal = conn.seal.as_mut().ok_or(Violation::BadSeal);
        match seal.and_then(|seal| seal.decrypt(message, room)) {
            Ok(plain) => self.message(conn, plain.into(), None),
            Err(violation) => {
                self.counters.dropped(Some(&conn.peer_counters), Reason::BadSeal, 1);
                Err(violation)
            }
        }
    }

    /// Acts on a message, or returns its kind and body if it is one for the control thread.
    pub fn message<'m>(
        &mut self,
        conn: &'m mut Conn,
        mut message: Cursor<'m>,
        immediate: Option<u32>,
    ) -> Result<Option<(Kind, Vec<u8>)>, Violation> {
        conn.credits.receive_filled()?;
        let Some(terms) = conn.session.as_ref().map(|session| &session.terms) else {
            return before_proof(conn, message).map(Some);
        };
        let from = Sender {
            plane: self.plane,
            sources: self.sources,
            now: self.now,
            offloads: terms.offloads,
            counters: &conn.peer_counters,
            lane_counters: self.counters,
        };

        let data_kind = self.plane.data_kind();
        let counters = [from.counters, &self.counters.total];
        let (header, kind) =
            ring::read_header(&mut message, immediate, &mut conn.local_ring, data_kind, counters)?;
        conn.credits.header_received(&header)?;
        conn.receipts.header_received(&header);
        match kind {
            _ if kind == data_kind => self.frames(&from, message)?,
            Kind::Credit => {}
            Kind::Ring
                if terms.features.contains(Features::WRITE) && conn.remote_ring.is_none() =>
            {
                conn.remote_ring =
                    Some(RemoteRing::new(wire::read(&mut message)?, terms.features)?);
                conn.counters.writing.set(1);
            }
            kind => return for_control(kind, message).map(Some),
        }
        Ok(None)
    }

    /// Writes a data message's frames to the TUN, a batch at a time.
    fn frames(&mut self, from: &Sender, mut message: Cursor) -> Result<(), Violation> {
        self.copies.cutter.budget = CUTTING_BUDGET;
        let mut load = Load::default();
        let mut is_activity = self.plane == Plane::Ethernet;
        let mut more = Ok(true);
        while more == Ok(true) {
            let (mut frames, mut lens) = (ArrayVec::<Spans, BATCH>::new(), [0; BATCH]);
            // A frame that may have to be cut ends the batch, and so keeps its place in the order.
            let mut last = None;
            for copy in &mut self.copies.headers {
                more = wire::frame_len(&mut message).map(|len| {
                    match from.take_frame(&mut message, len, copy, self.switch, &mut is_activity) {
                        Some((spans, _)) if self.pool_is_empty => {
                            from.drop_spans(Reason::NoBuffer, &spans)
                        }
                        Some((spans, Handling::Whole)) => {
                            lens[frames.len()] = len;
                            frames.push(spans);
                        }
                        Some((spans, handling)) => last = Some((spans, handling, len)),
                        None => {}
                    }
                    message.remaining() > 0
                });
                if more != Ok(true) || last.is_some() {
                    break;
                }
            }
            let mut count = |outcome, spans: &[Span], len| match outcome {
                Ok(()) => {
                    load.packets += 1;
                    load.bytes += len - OFFLOAD_LEN;
                }
                Err(reason) => from.drop_spans(reason, spans),
            };
            let frames: ArrayVec<_, BATCH> = frames.iter().map(Spans::as_slice).collect();
            let taken = &mut [false; BATCH][..frames.len()];
            self.tun.write_many(&frames, taken);
            for ((&taken, spans), len) in taken.iter().zip(&frames).zip(lens) {
                count(if taken { Ok(()) } else { Err(Reason::TunRefused) }, spans, len);
            }
            if let Some((spans, handling, len)) = &last {
                count(
                    self.copies.cutter.write(self.tun, spans, *handling, self.plane),
                    spans,
                    *len,
                );
            }
        }
        if is_activity {
            from.counters.note_activity();
        }
        self.counters.received(from.counters, load);
        more.map(drop)
    }
}

/// The control thread may have proved the peer by the time that it sees this message, and would then
/// trust it. So only a confirmation passes, and the nudges that follow one.
#[cold]
fn before_proof(conn: &mut Conn, mut message: Cursor) -> Result<(Kind, Vec<u8>), Violation> {
    let header: Header = wire::read(&mut message)?;
    let (kind, body) = for_control(header.kind()?, message)?;
    match kind {
        Kind::Confirm => {}
        Kind::Credit => conn.early_nudges.push([header.as_bytes(), &body].concat()),
        _ => return Err(Violation::OutOfTurn),
    }
    Ok((kind, body))
}

/// Copies a message's body for the control thread.
#[cold]
fn for_control(kind: Kind, mut message: Cursor) -> Result<(Kind, Vec<u8>), Violation> {
    if matches!(kind, Kind::Data | Kind::Ethernet | Kind::Placed | Kind::Ring) {
        return Err(Violation::OutOfTurn);
    }
    let mut body = vec![0; message.remaining().min(MAX_CONTROL_BODY)];
    let is_whole = message.read(&mut body) && message.remaining() == 0;
    is_whole.then_some((kind, body)).ok_or(Violation::Oversized)
}

/// What the pieces of one message may cost, in bytes. A peer chooses how many there are, and how
/// long the headers that each repeats, and must not keep the lane from its other peers.
const CUTTING_BUDGET: usize = 1 << 20;
/// What even the shortest piece costs, for its system call.
const MIN_PIECE_COST: usize = 512;

/// Room for a frame that the TUN is not given whole, and for one of its pieces.
struct Cutter {
    frame: [u8; MAX_MESSAGE],
    piece: [u8; MAX_MESSAGE],
    /// What is left of [`CUTTING_BUDGET`] for the present message.
    budget: usize,
}

impl Cutter {
    /// Writes a checked frame to the TUN, in pieces unless it is a tunnel frame that the TUN takes.
    fn write(
        &mut self,
        tun: &mut impl Tun,
        spans: &[Span],
        handling: Handling,
        plane: Plane,
    ) -> Result<(), Reason> {
        if handling == Handling::Tunnel {
            match tun.write(spans) {
                Err(error) if error.kind() == ErrorKind::InvalidInput => {}
                outcome => return outcome.map_err(|_| Reason::TunRefused),
            }
        }
        let mut len = 0;
        for span in spans {
            span.copy_to(&mut self.frame[len..]);
            len += span.size();
        }
        let frame = plane.parse(&self.frame[..len]).map_err(|_| Reason::Malformed)?;
        let mut pieces = frame.received_pieces().map_err(|_| Reason::Malformed)?;
        while let Some(len) = pieces.next(&mut self.piece) {
            let left = self.budget.checked_sub(len.max(MIN_PIECE_COST));
            self.budget = left.ok_or(Reason::Malformed)?;
            ask_for_pages(&mut self.piece, len);
            tun.write(&[self.piece[..len].into()]).map_err(|_| Reason::TunRefused)?;
        }
        Ok(())
    }
}

struct Sender<'a> {
    plane: Plane,
    now: Instant,
    sources: SourcePolicy<'a>,
    offloads: Offloads,
    counters: &'a PeerCounters,
    lane_counters: &'a LaneCounters,
}

impl Sender<'_> {
    /// Counts the drop of a frame that [`Self::take_frame`] has passed.
    #[cold]
    fn drop_spans(&self, reason: Reason, spans: &[Span]) {
        let mut start = [0; HEADERS_LEN];
        spans[0].copy_to(&mut start);
        self.lane_counters.dropped_frame(Some(self.counters), reason, &start);
    }

    fn check_ethernet(
        &self,
        switch: &mut Switch,
        headers: &[u8],
        len: usize,
    ) -> Result<Handling, Reason> {
        let (frame, handling) = EthernetFrame::check_received(headers, len, self.offloads)
            .map_err(|_| Reason::Malformed)?;
        switch.admit(self.sources.sender, &frame, self.now).map(|()| handling)
    }

    /// Takes a frame of `len` bytes, which `message` holds, and checks it. The spans start with
    /// the checked copy of the headers, so a peer that writes its ring cannot change them. A frame
    /// that fails is counted as dropped. An IP packet other than housekeeping sets `is_activity`.
    fn take_frame<'a, 'm: 'a>(
        &self,
        message: &mut Cursor<'m>,
        len: usize,
        copy: &'a mut [u8; HEADERS_LEN],
        switch: &mut Switch,
        is_activity: &mut bool,
    ) -> Option<(Spans<'a>, Handling)> {
        let copy = &mut copy[..len.min(HEADERS_LEN)];
        let mut whole = message.read(copy);
        ask_for_pages(copy, len);
        let copy = &*copy;
        let mut spans = Spans::new();
        spans.push(copy.into());
        whole &= message.advance(len - copy.len(), |span| spans.push(span));
        debug_assert!(whole);

        let reason = match self.plane {
            Plane::Ip => match check_received(copy, len, self.offloads) {
                Ok((source, handling))
                    if (self.sources.admits(source) || self.sources.admits_error(source, copy))
                        && !may_advertise_a_router(copy) =>
                {
                    *is_activity = *is_activity || !is_housekeeping(copy);
                    return Some((spans, handling));
                }
                Ok(_) => Reason::ForeignSource,
                Err(_) => Reason::Malformed,
            },
            Plane::Ethernet => match self.check_ethernet(switch, copy, len) {
                Ok(handling) => return Some((spans, handling)),
                Err(reason) => reason,
            },
        };
        self.lane_counters.dropped_frame(Some(self.counters), reason, copy);
        None
    }
}
