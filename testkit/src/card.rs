//! One device: its keys, the faults waiting to strike it, and counts of what it holds and does.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Mutex, PoisonError, RwLock};

use super::wire::Wire;
use super::{Profile, Rule, lock};
use rctun::buffer::{Region, Sge};
use rctun::fabric::{Access, Device, DeviceId, Port, Registration};

/// A failure that strikes a device once, at the next call of its kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// Only a seeded part of the chain goes in.
    PostSend,
    PostReceive,
    /// A send completes with an error, and its pair fails.
    SendError,
    /// The same for the receive that the next message meets.
    ReceiveError,
    /// The completion queue dies when it next has something to give.
    Poll,
    CreateQueues,
    CreatePair,
    Register,
    Connect,
    Accept,
    /// Destroying a pair reports a failure.
    DestroyPair,
}

impl Fault {
    /// Those after which every buffer still returns to its pool.
    pub const ALL: [Self; 10] = [
        Self::PostSend,
        Self::PostReceive,
        Self::SendError,
        Self::ReceiveError,
        Self::Poll,
        Self::CreateQueues,
        Self::CreatePair,
        Self::Register,
        Self::Connect,
        Self::Accept,
    ];
}

/// The objects that are alive.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Census {
    pub ids: usize,
    pub pairs: usize,
    pub queues: usize,
    /// The queues whose notifications are moderated.
    pub moderated: usize,
    pub registrations: usize,
    /// The registrations that peers may write.
    pub writable: usize,
}

impl std::iter::Sum for Census {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), |a, b| Self {
            ids: a.ids + b.ids,
            pairs: a.pairs + b.pairs,
            queues: a.queues + b.queues,
            moderated: a.moderated + b.moderated,
            registrations: a.registrations + b.registrations,
            writable: a.writable + b.writable,
        })
    }
}

/// The work that was posted to send queues. It is counted only while buffers are watched.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    pub chains: usize,
    pub sends: usize,
    pub writes: usize,
    /// The writes that carried immediate data.
    pub immediates: usize,
    pub signalled: usize,
    pub inline: usize,
    /// Calls begun. These are always counted.
    pub calls: usize,
    /// So are the entries of the completion queues that were made.
    pub completion_entries: usize,
}

/// The counts of one address. They outlast its devices and its nodes, so that a leak shows.
#[derive(Default)]
pub(super) struct Counts {
    pub census: Mutex<Census>,
    pub traffic: Mutex<Traffic>,
}

pub(super) struct Card {
    pub device: Device,
    pub address: IpAddr,
    pub profile: Profile,
    pub wire: Arc<Wire>,
    pub counts: Arc<Counts>,
    pub removed: AtomicBool,
    /// Objects of every kind, which must all go before the device is forgotten.
    pub objects: AtomicU32,
    faults: AtomicU32,
    keys: RwLock<BTreeMap<u32, (Arc<Region>, Access)>>,
}

impl Card {
    pub fn new(address: IpAddr, profile: Profile, wire: Arc<Wire>, counts: Arc<Counts>) -> Self {
        let device = Device {
            id: DeviceId(wire.serial()),
            name: profile.name.into(),
            kind: "memory",
            max_receive_entries: profile.receive_entries,
            max_completions: profile.max_completions,
            max_queue_depth: 16_384,
            write: true,
            write_immediate: profile.write_immediate,
            numa_node: profile.numa_node,
        };
        let (removed, objects, faults, keys) = Default::default();
        Self { device, address, profile, wire, counts, removed, objects, faults, keys }
    }

    pub fn port(&self) -> Port {
        Port { number: 1, kind: "memory", mtu: (!self.profile.iwarp).then_some(self.profile.mtu) }
    }

    pub fn inject(&self, fault: Fault) {
        self.faults.fetch_or(1 << fault as u32, Relaxed);
    }

    pub fn clear_faults(&self) {
        self.faults.store(0, Relaxed);
    }

    /// Whether `fault` strikes now.
    pub fn strikes(&self, fault: Fault) -> bool {
        let bit = 1 << fault as u32;
        self.faults.load(Relaxed) & bit != 0 && self.faults.fetch_and(!bit, Relaxed) & bit != 0
    }

    pub fn report(&self, rule: Rule, what: impl std::fmt::Display) {
        self.wire.audit.report(rule, format!("{what} on {} ({})", self.address, self.profile.name));
    }

    /// Counts an object under one field of the census for as long as the result lives.
    pub fn count(self: &Arc<Self>, field: fn(&mut Census) -> &mut usize) -> Counted {
        *field(&mut lock(&self.counts.census)) += 1;
        self.objects.fetch_add(1, Relaxed);
        Counted { card: self.clone(), field }
    }

    pub fn register(self: &Arc<Self>, region: Arc<Region>, access: Access) -> Registration {
        let lkey = self.wire.serial();
        let mut keys = self.keys.write().unwrap_or_else(PoisonError::into_inner);
        keys.insert(lkey, (region.clone(), access));
        let key = Key {
            lkey,
            counted: self.count(|census| &mut census.registrations),
            _writable: (access == Access::RemoteWrite).then(|| self.count(|c| &mut c.writable)),
        };
        // The two keys differ, so that mixing them up shows.
        // SAFETY: the key was just given to this region, and dropping `key` withdraws it.
        unsafe { Registration::new(region, lkey, !lkey, Box::new(key)) }
    }

    pub fn registered_bytes(&self) -> usize {
        let keys = self.keys.read().unwrap_or_else(PoisonError::into_inner);
        keys.values().map(|(region, _)| region.size()).sum()
    }

    /// Runs `action` while `entry` is sure to stay mapped, if its key covers it with `access`.
    pub fn with_access<T>(
        &self,
        entry: &Sge,
        access: Access,
        action: impl FnOnce() -> T,
    ) -> Option<T> {
        let keys = self.keys.read().unwrap_or_else(PoisonError::into_inner);
        let (region, granted) = keys.get(&entry.lkey)?;
        let end = entry.addr.checked_sub(region.addr())?.checked_add(entry.length.into())?;
        (end <= region.size() as u64 && (access == Access::Local || access == *granted))
            .then(action)
    }
}

/// One object in the census.
pub(super) struct Counted {
    card: Arc<Card>,
    field: fn(&mut Census) -> &mut usize,
}

impl Drop for Counted {
    fn drop(&mut self) {
        *(self.field)(&mut lock(&self.card.counts.census)) -= 1;
        self.card.objects.fetch_sub(1, Relaxed);
    }
}

struct Key {
    lkey: u32,
    counted: Counted,
    _writable: Option<Counted>,
}

impl Drop for Key {
    fn drop(&mut self) {
        let card = &self.counted.card;
        let key = card.keys.write().unwrap_or_else(PoisonError::into_inner).remove(&self.lkey);
        if let Some((region, _)) = key {
            card.wire.audit.deregister(&region, self.lkey);
        }
    }
}
