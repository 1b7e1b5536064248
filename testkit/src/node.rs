//! One node's control half.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};

use nix::errno::Errno;

use super::card::Card;
use super::cq::Cq;
use super::pair::Pair;
use super::queues::{Handle, MemoryQueues};
use super::switch::{End, Mailbox, Signal, State, Switch};
use super::{Fault, Rule, lock};
use rctun::buffer::Region;
use rctun::config::{FabricSettings, PortName};
use rctun::fabric::tcp::SetupRequest;
use rctun::fabric::{
    Access, Call, Capacity, ConnId, Device, DeviceId, Error, Event, Fabric, MAX_ACCEPT_DATA,
    MAX_CONNECT_DATA, MAX_REJECT_DATA, Path, QueuePair, Queues, QueuesId, Registration,
    SetupFabric,
};

/// A node's [`Fabric`]. Dropping it closes its listeners and connections, as an exit would.
pub struct Memory {
    switch: Arc<Mutex<Switch>>,
    mailbox: Arc<Mailbox>,
    addresses: Vec<IpAddr>,
    /// The devices that something has been made on, until they are forgotten.
    cards: BTreeMap<DeviceId, Arc<Card>>,
    queues: BTreeMap<u64, (DeviceId, Weak<Cq>)>,
}

impl Memory {
    pub(super) fn new(
        switch: Arc<Mutex<Switch>>,
        mailbox: Arc<Mailbox>,
        addresses: Vec<IpAddr>,
    ) -> Self {
        Self { switch, mailbox, addresses, cards: BTreeMap::new(), queues: BTreeMap::new() }
    }

    fn with_switch<T>(&self, action: impl FnOnce(&mut Switch) -> T) -> T {
        let mut switch = lock(&self.switch);
        let result = action(&mut switch);
        switch.run_on();
        result
    }

    fn card_at(&self, address: IpAddr) -> Result<Arc<Card>, Error> {
        let mine = self.addresses.contains(&address);
        let card = mine.then(|| lock(&self.switch).port(address).card.clone());
        match card.filter(|card| !card.removed.load(Relaxed)) {
            Some(card) if card.profile.reliable => Ok(card),
            Some(card) => Err(Error::NoDevice(format!(
                "{} has no reliable connections (RC), which rctun needs",
                card.profile.name
            ))),
            None => Err(Error::NoDevice(format!("no RDMA device has the address {address}"))),
        }
    }

    /// The device to make something on, unless it is gone or `fault` strikes.
    fn card(&mut self, device: DeviceId, fault: Fault) -> Result<Arc<Card>, Error> {
        let mut present = self.addresses.iter().filter_map(|&address| self.card_at(address).ok());
        let card = present.find(|card| card.device.id == device);
        let card = card.ok_or_else(|| Error::NoDevice("the device has been removed".into()))?;
        self.cards.insert(device, card.clone());
        survive(&card, fault)?;
        Ok(card)
    }

    /// Closes an end, which must have lost its pair by now.
    fn finish(&mut self, id: ConnId, last: impl FnOnce(&End) -> Signal) {
        self.with_switch(|switch| {
            let Some(end) = switch.ends.get(&id) else { return };
            if end.owner.strong_count() > 0 {
                end.card.report(Rule::DestroyedTooEarly, "an id was closed before its pair");
            }
            switch.close(id, last(end));
        });
    }
}

fn survive(card: &Card, fault: Fault) -> Result<(), Error> {
    if card.strikes(fault) {
        return Err(Error::call(format!("do {fault:?} on {}", card.profile.name), Errno::ENOMEM));
    }
    Ok(())
}

fn refuse(card: &Card, rule: Rule, what: String) -> Error {
    card.report(rule, &what);
    Error::call(what, Errno::EINVAL)
}

/// An end that is in one of `states`. One that has ended is no fault of the caller's.
fn end_in<'a>(switch: &'a mut Switch, id: ConnId, states: &[State]) -> Result<&'a mut End, Error> {
    match switch.ends.get_mut(&id).filter(|end| end.state != State::Ended) {
        None => Err(Error::call("use a connection that has ended", Errno::EINVAL)),
        Some(end) if states.contains(&end.state) => Ok(end),
        Some(end) => Err(refuse(&end.card, Rule::WrongCall, format!("go on from {:?}", end.state))),
    }
}

/// Private data as it will arrive.
fn private_data(card: &Card, data: &[u8], max: usize) -> Result<Vec<u8>, Error> {
    if data.len() > max {
        return Err(refuse(card, Rule::BeyondDevice, format!("send {} private bytes", data.len())));
    }
    let mut data = data.to_vec();
    data.resize(if card.profile.iwarp { data.len() } else { max }, 0);
    Ok(data)
}

/// Checks that an end is ready to connect or accept, and moves it on.
fn advance(end: &mut End, fault: Fault, next: State) -> Result<(), Error> {
    if end.owner.strong_count() == 0 {
        return Err(refuse(&end.card, Rule::WrongCall, format!("do {fault:?} without a pair")));
    }
    survive(&end.card, fault)?;
    end.state = next;
    Ok(())
}

/// How many leading bits two addresses of one family share.
fn nearness(a: IpAddr, b: IpAddr) -> Option<u32> {
    match (a, b) {
        (IpAddr::V4(a), IpAddr::V4(b)) => Some((a.to_bits() ^ b.to_bits()).leading_zeros()),
        (IpAddr::V6(a), IpAddr::V6(b)) => Some((a.to_bits() ^ b.to_bits()).leading_zeros()),
        _ => None,
    }
}

// SAFETY: a card registers exactly the given region, and lets peers write it only if asked to.
unsafe impl Fabric for Memory {
    fn fd(&self) -> BorrowedFd<'_> {
        self.mailbox.bell.fd()
    }

    fn next_event(&mut self) -> Option<Event> {
        let mut events = lock(&self.mailbox.events);
        let next = events.pop_front();
        self.mailbox.bell.set(!events.is_empty());
        next.map(|(_, event)| event)
    }

    fn listen(&mut self, address: SocketAddr) -> Result<Device, Error> {
        let card = self.card_at(address.ip())?;
        if !lock(&self.switch).port(address.ip()).listeners.insert(address.port()) {
            return Err(Error::call(format!("listen on {address}"), Errno::EADDRINUSE));
        }
        Ok(card.device.clone())
    }

    fn unlisten(&mut self, address: SocketAddr) {
        if self.addresses.contains(&address.ip()) {
            lock(&self.switch).port(address.ip()).listeners.remove(&address.port());
        }
    }

    fn configure(&mut self, _settings: &FabricSettings) {}

    /// Without a source, the path leaves from the node's address that is nearest to the remote one.
    fn resolve(&mut self, Call { remote, source, .. }: Call) -> Result<ConnId, Error> {
        let ranked = self.addresses.iter().filter_map(|&a| Some((nearness(a, remote.ip())?, a)));
        let local = source.map(|it| it.ip()).or(ranked.max().map(|(_, address)| address));
        let local = local.ok_or_else(|| Error::NoDevice(format!("no device reaches {remote}")))?;
        let card = self.card_at(local)?;
        lock(&card.counts.traffic).calls += 1;
        Ok(self.with_switch(|switch| {
            let ends = (SocketAddr::new(local, 49_152), remote);
            let id = switch.open(card, self.mailbox.clone(), ends, State::Resolving);
            switch.find_path(id);
            id
        }))
    }

    unsafe fn register(
        &mut self,
        device: DeviceId,
        region: Arc<Region>,
        access: Access,
    ) -> Result<Registration, Error> {
        Ok(self.card(device, Fault::Register)?.register(region, access))
    }

    fn create_queues(
        &mut self,
        device: DeviceId,
        entries: usize,
        _vector: usize,
    ) -> Result<(QueuesId, Box<dyn Queues>), Error> {
        let card = self.card(device, Fault::CreateQueues)?;
        if entries > card.device.max_completions {
            return Err(refuse(&card, Rule::BeyondDevice, format!("hold {entries} completions")));
        }
        if entries > card.profile.affordable_completions {
            return Err(Error::call(format!("create a queue of {entries} entries"), Errno::ENOMEM));
        }
        lock(&card.counts.traffic).completion_entries += entries;
        let cq = Arc::new(Cq::new(entries, !card.wire.audit.thorough()));
        let id = card.wire.serial().into();
        self.queues.retain(|_, (_, cq)| cq.strong_count() > 0);
        self.queues.insert(id, (device, Arc::downgrade(&cq)));
        Ok((QueuesId(id), Box::new(MemoryQueues::new(card, cq))))
    }

    fn create_pair(
        &mut self,
        id: ConnId,
        queues: QueuesId,
        capacity: Capacity,
    ) -> Result<QueuePair, Error> {
        let mut switch = lock(&self.switch);
        let cut = switch.is_cut(id);
        // As with rdma_cm, a connection whose end has not been noticed yet still gets its pair.
        let end = match switch.ends.get_mut(&id) {
            Some(end) if end.state == State::Ended && !end.card.removed.load(Relaxed) => end,
            _ => end_in(&mut switch, id, &[State::Resolved, State::Requested])?,
        };
        let (card, device) = (&end.card, &end.card.device);
        let cq = self.queues.get(&queues.0).filter(|(on, _)| *on == device.id);
        let cq = cq.and_then(|(_, cq)| cq.upgrade()).filter(|_| end.owner.strong_count() == 0);
        let cq = cq.ok_or_else(|| refuse(card, Rule::WrongCall, format!("use {queues:?}")))?;
        if capacity.sends.max(capacity.receives) > device.max_queue_depth
            || capacity.receive_entries > device.max_receive_entries
        {
            return Err(refuse(card, Rule::BeyondDevice, format!("create a pair of {capacity:?}")));
        }
        survive(card, Fault::CreatePair)?;
        let pair = Arc::new(Pair::new(card.clone(), cq, capacity));
        pair.set_cut(cut);
        let owner = Arc::new(card.count(|census| &mut census.pairs));
        (end.pair, end.owner) = (Arc::downgrade(&pair), Arc::downgrade(&owner));
        Ok(Handle::wrap(pair, capacity, owner))
    }

    fn connect(&mut self, id: ConnId, data: &[u8]) -> Result<(), Error> {
        self.with_switch(|switch| {
            let end = end_in(switch, id, &[State::Resolved])?;
            let data = private_data(&end.card, data, MAX_CONNECT_DATA)?;
            advance(end, Fault::Connect, State::Connecting)?;
            switch.signal(id, Signal::Knock(data));
            Ok(())
        })
    }

    fn accept(&mut self, id: ConnId, data: &[u8]) -> Result<(), Error> {
        self.with_switch(|switch| {
            let end = end_in(switch, id, &[State::Requested])?;
            let data = private_data(&end.card, data, MAX_ACCEPT_DATA)?;
            advance(end, Fault::Accept, State::Connected)?;
            let (ours, caller) = (end.pair.clone(), end.peer.expect("a request has a caller"));
            let theirs = switch.ends.get(&caller).map(|end| end.pair.clone()).unwrap_or_default();
            for (pair, peer) in [(&ours, &theirs), (&theirs, &ours)] {
                pair.upgrade().inspect(|pair| pair.join(peer.clone()));
            }
            switch.signal(caller, Signal::Accepted(data));
            Ok(())
        })
    }

    fn reject(&mut self, id: ConnId, data: &[u8]) {
        self.finish(id, |end| {
            if !matches!(end.state, State::Requested | State::Ended) || data.first() == Some(&0) {
                end.card.report(Rule::WrongCall, format_args!("a rejection when {:?}", end.state));
            }
            Signal::Rejected(private_data(&end.card, data, MAX_REJECT_DATA).unwrap_or_default())
        });
    }

    fn flush(&mut self, id: ConnId) {
        let switch = lock(&self.switch);
        switch
            .ends
            .get(&id)
            .filter(|end| end.card.profile.completions_point_to_pair)
            .inspect(|end| end.fail_pair());
    }

    fn close(&mut self, id: ConnId) {
        self.finish(id, |_| Signal::Failed("the peer disconnected"));
    }

    fn forget(&mut self, device: DeviceId) {
        if let Some(card) = self.cards.remove(&device)
            && card.objects.load(Relaxed) > 0
        {
            card.report(Rule::DestroyedTooEarly, "a device was forgotten while in use");
        }
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        self.with_switch(|switch| {
            self.addresses.iter().for_each(|&address| switch.port(address).listeners.clear());
            let mine =
                switch.ends.iter().filter(|(_, end)| Arc::ptr_eq(&end.mailbox, &self.mailbox));
            for id in mine.map(|(&id, _)| id).collect::<Vec<_>>() {
                switch.close(id, Signal::Failed("the peer disconnected"));
            }
        });
    }
}

/// A stand-in for the set-up over TCP, which has one rail and exchanges no addresses.
impl SetupFabric for Memory {
    fn rails(&mut self) -> Result<Vec<PortName>, Error> {
        Ok(vec![PortName::Guid(1)])
    }

    fn adopt(&mut self, _request: SetupRequest) {}

    fn path(&self, _id: ConnId) -> Option<Path> {
        None
    }
}
