//! Acting on a message, all of whose bytes are the peer's to choose.

use arrayvec::ArrayVec;
use zerocopy::little_endian::U32;

use super::conn::{Conn, Session, Stage};
use super::counters::{LaneCounters, Load, PeerCounters, Reason};
use super::ring::{LocalRing, RemoteRing};
use crate::buffer::{Cursor, Spans};
use crate::host::{BATCH, Tun};
use crate::link::Violation;
use crate::link::handshake::Confirm;
use crate::link::wire::{self, Header, Kind};
use crate::packet::{HEADERS_LEN, OFFLOAD_LEN, Routes, check_received};

/// A frame up to this long is copied whole with its headers, and goes to the TUN in one piece.
const COPY_LIMIT: usize = 192;

/// Room for the private copies of one batch of frames.
pub(super) type Copies = [[u8; COPY_LIMIT]; BATCH];

pub(super) const NO_COPIES: Copies = [[0; COPY_LIMIT]; BATCH];

pub(super) struct Delivery<'a, T> {
    pub tun: &'a mut T,
    pub copies: &'a mut Copies,
    pub routes: &'a Routes,
    pub counters: &'a LaneCounters,
    /// The receive could not be replaced: the packets are dropped, and the grant still counts.
    pub starved: bool,
}

impl<T: Tun> Delivery<'_, T> {
    /// Acts on a message, unless it is a confirmation, which is the control thread's to judge.
    pub fn message(
        &mut self,
        conn: &mut Conn,
        mut message: Cursor,
        immediate: Option<u32>,
    ) -> Result<Option<Confirm>, Violation> {
        conn.credits.receive_filled()?;
        let session = match &conn.session {
            Some(session) if conn.confirm.is_none() => session,
            _ => {
                let kind = wire::read::<Header>(&mut message)?.kind()?;
                return match (conn.stage, kind) {
                    (Stage::Ready, Kind::Confirm) => wire::read(&mut message).map(Some),
                    (Stage::Proving, Kind::Credit) => Ok(None),
                    _ => Err(Violation::OutOfTurn),
                };
            }
        };
        let from = Sender { peer: conn.peer, session, counters: &conn.peer_counters };

        if let Some(len) = immediate {
            let mut written = LocalRing::take(&mut conn.local_ring, len)?;
            let header: Header = wire::read(&mut written)?;
            if header.kind()? != Kind::Data {
                return Err(Violation::OutOfTurn);
            }
            conn.credits.header_received(&header)?;
            conn.receipts.iter_mut().for_each(|receipts| receipts.header_received(&header));
            return self.frames(&from, written, true).map(|()| None);
        }

        let header: Header = wire::read(&mut message)?;
        conn.credits.header_received(&header)?;
        conn.receipts.iter_mut().for_each(|receipts| receipts.header_received(&header));
        match header.kind()? {
            Kind::Data => self.frames(&from, message, false)?,
            Kind::Credit => {}
            Kind::Placed => {
                let len: U32 = wire::read(&mut message)?;
                let mut written = LocalRing::take(&mut conn.local_ring, len.get())?;
                wire::read::<Header>(&mut written)?;
                self.frames(&from, written, true)?;
            }
            Kind::Ring if session.terms.write && conn.remote_ring.is_none() => {
                let offer = wire::read(&mut message)?;
                conn.remote_ring = Some(RemoteRing::new(offer, session.terms.write_immediate)?);
                conn.counters.writing.set(1);
            }
            Kind::Ring | Kind::Confirm => return Err(Violation::OutOfTurn),
        }
        Ok(None)
    }

    /// Writes a data message's frames to the TUN, a batch at a time.
    fn frames(
        &mut self,
        from: &Sender,
        mut message: Cursor,
        written: bool,
    ) -> Result<(), Violation> {
        let mut load = Load::default();
        let mut more = Ok(true);
        while more == Ok(true) {
            let (mut frames, mut lens) = (ArrayVec::<Spans, BATCH>::new(), [0; BATCH]);
            for copy in self.copies.iter_mut() {
                more = wire::frame_len(&mut message).map(|len| {
                    let spans = from.take_frame(&mut message, len, copy, self.routes);
                    match spans.and_then(|spans| {
                        if self.starved { Err(Reason::NoBuffer) } else { Ok(spans) }
                    }) {
                        Ok(spans) => {
                            lens[frames.len()] = len;
                            frames.push(spans);
                        }
                        Err(reason) => self.counters.dropped(Some(from.counters), reason, 1),
                    }
                    message.remaining() > 0
                });
                if more != Ok(true) {
                    break;
                }
            }
            let frames: ArrayVec<_, BATCH> = frames.iter().map(Spans::as_slice).collect();
            let taken = &mut [false; BATCH][..frames.len()];
            self.tun.write_many(&frames, taken);
            for (&taken, len) in taken.iter().zip(lens) {
                if taken {
                    load.packets += 1;
                    load.bytes += len - OFFLOAD_LEN;
                } else {
                    self.counters.dropped(Some(from.counters), Reason::TunRefused, 1);
                }
            }
        }
        self.counters.received(from.counters, load, written);
        more.map(drop)
    }
}

struct Sender<'a> {
    peer: usize,
    session: &'a Session,
    counters: &'a PeerCounters,
}

impl Sender<'_> {
    /// Takes a frame of `len` bytes, which `message` holds, and checks it. The spans start with
    /// the very copy of the headers that was checked, whatever the peer writes meanwhile.
    fn take_frame<'a, 'm: 'a>(
        &self,
        message: &mut Cursor<'m>,
        len: usize,
        copy: &'a mut [u8; COPY_LIMIT],
        routes: &Routes,
    ) -> Result<Spans<'a>, Reason> {
        let copy = &mut copy[..if len <= COPY_LIMIT { len } else { HEADERS_LEN }];
        let mut whole = message.read(copy);
        let copy = &*copy;
        let mut spans = Spans::new();
        spans.push(copy.into());
        whole &= message.advance(len - copy.len(), |span| spans.push(span));
        debug_assert!(whole);

        let headers = &copy[..len.min(HEADERS_LEN)];
        let source = check_received(headers, len, self.session.terms.offloads)
            .map_err(|_| Reason::Malformed)?;
        let is_own = routes.peer(source) == Some(self.peer) || source == self.session.link_local;
        is_own.then_some(spans).ok_or(Reason::ForeignSource)
    }
}
