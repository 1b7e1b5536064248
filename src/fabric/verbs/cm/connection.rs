//! One connection, as the control thread sees it.

use std::convert::Infallible;
use std::sync::{Arc, Weak, mpsc};
use std::thread;

use super::{CmId, Side};
use crate::fabric::verbs::explain;
use crate::fabric::verbs::queue_pair::Pair;
use crate::fabric::{ConnId, DeviceId, Error, Event};
use crate::mailbox::Mailbox;

/// The most iWARP handshakes in progress, abandoned ones included.
const MAX_HANDSHAKES: usize = 2048;
const HANDSHAKE_STACK: usize = 128 << 10;

pub struct Connection {
    pub id: Arc<CmId>,
    pub side: Side,
    pub device: DeviceId,
    pub pair: Weak<Pair>,
    /// Whether `Failed` or `Rejected` has been returned for it.
    pub ended: bool,
    established: bool,
    /// Dropping this ends the handshake's thread. Declared after `id`, so that the thread holds
    /// the last reference to the id.
    handshake: Option<mpsc::Sender<Infallible>>,
}

impl Connection {
    pub fn new(id: CmId, side: Side, device: DeviceId) -> Self {
        let (id, pair) = (Arc::new(id), Weak::new());
        Self { id, side, device, pair, ended: false, established: false, handshake: None }
    }

    /// Fails if this is a call that its caller has withdrawn.
    pub fn check_caller_waits(&self) -> Result<(), Error> {
        match self.side == Side::Accepting && self.id.is_withdrawn() {
            true => Err(Error::Other(explain::GAVE_UP.into())),
            false => Ok(()),
        }
    }

    /// Connects or accepts, on a transport where neither this nor cancelling it waits for the peer.
    pub fn handshake(&self, data: &[u8]) -> Result<(), Error> {
        self.pair()?.handshake(self.side, data).map_err(|error| Error::call(self.verb(), error))
    }

    /// Connects or accepts on a thread, which reports a failure to `mailbox`.
    ///
    /// siw makes its TCP connection inside `rdma_connect`, and on iWARP destroying a pair or an id
    /// waits for the handshake to end. So the thread holds both until the connection is established
    /// or closed, and destroys them if it is closed first.
    pub fn handshake_on_thread(
        &mut self,
        id: ConnId,
        data: &[u8],
        mailbox: &Mailbox<Event>,
    ) -> Result<(), Error> {
        if mailbox.senders() >= MAX_HANDSHAKES {
            return Err(Error::Other(format!("{MAX_HANDSHAKES} iWARP handshakes are unanswered")));
        }
        let (side, verb, pair) = (self.side, self.verb(), self.pair()?);
        let (data, mailbox) = (data.to_vec(), mailbox.sender());
        let (handshake, ended) = mpsc::channel();
        let run = move || {
            if let Err(error) = pair.handshake(side, &data) {
                mailbox.send(Event::Failed { id, reason: explain::handshake(verb, &error) });
            }
            let _ = ended.recv();
            drop(pair);
        };
        let thread = thread::Builder::new().name("handshake".into()).stack_size(HANDSHAKE_STACK);
        thread.spawn(run).map_err(|error| Error::call("start a thread for a handshake", error))?;
        self.handshake = Some(handshake);
        Ok(())
    }

    pub fn on_established(&mut self) {
        self.established = true;
        self.handshake = None;
    }

    fn verb(&self) -> &'static str {
        if self.side == Side::Connecting { "connect" } else { "accept" }
    }

    fn pair(&self) -> Result<Arc<Pair>, Error> {
        self.pair.upgrade().ok_or_else(|| Error::Other("the connection has no queue pair".into()))
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        // In any earlier state, destroying the id withdraws or refuses the request.
        if self.established {
            self.id.disconnect();
        }
    }
}
