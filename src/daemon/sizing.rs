//! How many lanes a node runs, and how much memory they lock.

use std::collections::BTreeSet;
use std::path::Path;

use super::node::MAX_UNPROVED;
use crate::buffer::{CAPACITY, Layout, MAX_ENTRIES, page_size};
use crate::config::{Bulk, Config, MAX_LANES, Tuning};
use crate::host::sysfs::{self, Device, Kind};
use crate::host::{cpu, limits};
use crate::lane::max_receives;
use crate::link::wire::MIN_WINDOW;

/// The default where no port calls for more, given as many CPUs.
const USUAL_LANES: usize = 4;
/// The Gbit/s that one lane is counted on to move.
const LANE_RATE: f64 = 12.0;

/// A completion queue cannot grow, so it has room for this many times the connections that are
/// expected, and for at least this many.
const GROWTH: usize = 4;
const MIN_CONNECTIONS: usize = 256;
/// The bytes of a completion on most cards.
const COMPLETION_SIZE: usize = 64;

/// The connections that a completion queue is made for, if `expected` are, and its entries. Each
/// receive has one, and there are as many again for sends.
pub fn completion_queue(tuning: &Tuning, expected: usize) -> (usize, usize) {
    let conns = MIN_CONNECTIONS.max(GROWTH * expected);
    (conns, 2 * (conns * MIN_WINDOW as usize + tuning.receive_buffers) + tuning.send_buffers)
}

/// What a host has to offer a daemon.
pub struct Resources<'a> {
    pub devices: &'a [Device],
    pub cpus: usize,
    /// The bytes that the daemon may lock, if that is known.
    pub lockable: Option<u64>,
}

/// The [`lane_count`] of this process.
pub fn lane_count_here(config: &Config) -> usize {
    let (root, cpus) = (Path::new("/"), cpu::count());
    // Reading the devices takes a file for each GID, and with few CPUs they change nothing.
    let devices = if cpus > USUAL_LANES { sysfs::devices(root) } else { Vec::new() };
    let lockable = limits::lockable_by(root, "self");
    lane_count(config, &Resources { devices: &devices, cpus, lockable })
}

/// The number of lanes: as configured, or else the default.
pub fn lane_count(config: &Config, resources: &Resources) -> usize {
    config.tuning.lanes.unwrap_or_else(|| default_lanes(config, resources))
}

/// Enough lanes for all rails together, as far as CPUs and locked memory allow.
pub fn default_lanes(config: &Config, resources: &Resources) -> usize {
    let usual = resources.cpus.min(USUAL_LANES);
    if !config.listens_for_rdma() {
        return usual;
    }
    let devices = resources.devices;
    let Some((cards, rate)) = rails(config, devices).or_else(|| fastest_slots(devices)) else {
        return usual;
    };
    let cpus = cpus_for_lanes(&config.tuning, &cards, resources.cpus);
    let each = (max_locked_by_lane(config, usual) * devices.len()) as u64;
    let affordable = resources.lockable.and_then(|bytes| usize::try_from(bytes / each).ok());
    lanes_for(rate).min(cpus).min(affordable.unwrap_or(MAX_LANES)).max(usual)
}

/// The lanes that it takes to move `rate` Gbit/s.
pub fn lanes_for(rate: f64) -> usize {
    (1..MAX_LANES).find(|&lanes| lanes as f64 * LANE_RATE >= rate).unwrap_or(MAX_LANES)
}

/// Of the `allowed` CPUs, how many the lanes would run on: those that they are pinned to, or else
/// those of the cards' NUMA nodes.
pub fn cpus_for_lanes(tuning: &Tuning, cards: &[&Device], allowed: usize) -> usize {
    let local = cards.iter().filter_map(|card| cpu::parse_list(card.local_cpus.as_deref()?));
    let cpus = match &tuning.cpus[..] {
        [] => BTreeSet::from_iter(local.flatten()),
        pinned => pinned.iter().copied().collect(),
    };
    if cpus.is_empty() { allowed } else { cpus.len().min(allowed) }
}

/// The cards of the ports that `devices` names, or else of the fastest ports, and the Gbit/s of those
/// ports together. A port without a link reports a rate that means nothing.
pub fn rails<'a>(config: &Config, devices: &'a [Device]) -> Option<(Vec<&'a Device>, f64)> {
    let ports = cards(devices).flat_map(|card| &card.ports);
    let linked = ports.filter(|it| it.is_active() || it.physical == "LinkUp");
    let ports = match &config.interface.ports.devices[..] {
        [] => sysfs::fastest(linked),
        names => linked.filter(|port| names.iter().any(|it| port.is_called(it))).collect(),
    };
    let rate = ports.iter().filter_map(|port| port.data_rate()).reduce(|a, b| a + b)?;
    let has_rail = |card: &&Device| ports.iter().any(|port| port.device == card.name);
    Some((devices.iter().filter(has_rail).collect(), rate))
}

/// The cards with the fastest PCIe links, and their Gbit/s together. At boot the daemon may start
/// before any port has a link, and a card's slot is made to suit its ports.
fn fastest_slots(devices: &[Device]) -> Option<(Vec<&Device>, f64)> {
    let rate = |card: &Device| Some(card.pcie.as_ref()?.narrowest.capacity());
    let best = cards(devices).filter_map(rate).max_by(f64::total_cmp)?;
    let fastest = Vec::from_iter(cards(devices).filter(|card| rate(card) == Some(best)));
    // The functions of one card share its slot.
    let slots = BTreeSet::from_iter(fastest.iter().map(|card| &card.slot)).len();
    Some((fastest, best * slots as f64))
}

/// The hardware that rctun can use. A software device is held back by the CPU, not by its port.
fn cards(devices: &[Device]) -> impl Iterator<Item = &Device> {
    let has_rc = |device: &Device| device.ports.iter().any(|port| port.kind != Kind::WithoutRc);
    devices.iter().filter(move |device| !device.software && has_rc(device))
}

/// The memory that a lane with one busy connection locks, per device.
pub fn working_set(tuning: &Tuning) -> usize {
    locked(tuning, 1)
}

/// The memory that a lane locks per device with all peers busy, if there are `lanes` lanes and no
/// peer has more.
pub fn max_locked_by_lane(config: &Config, lanes: usize) -> usize {
    let conns = config.peers.iter().map(|peer| peer.endpoints.len().max(lanes).div_ceil(lanes));
    locked(&config.tuning, conns.sum::<usize>().max(1))
}

fn locked(tuning: &Tuning, conns: usize) -> usize {
    // A receive's size depends on the device's scatter limit, so take the largest.
    let size = |entries| Layout::new(page_size(), entries, tuning.fragment_size).capacity();
    let receive = (1..=tuning.scatter_entries.min(MAX_ENTRIES)).map(size).max().unwrap_or(CAPACITY);
    // While two calls cross, or one replaces a connection, both have their first receives.
    let receives =
        max_receives(conns, conns.min(MAX_UNPROVED), tuning.receive_buffers, tuning.window);
    let ring_slots = if tuning.bulk == Bulk::Write { conns * tuning.window } else { 0 };
    let completions = completion_queue(tuning, conns).1 * COMPLETION_SIZE;
    (tuning.send_buffers + ring_slots) * CAPACITY + receives * receive + completions
}
