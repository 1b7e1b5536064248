//! Numbered packets of every kind, and the check that none is lost or refused.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};

use rctun::packet::OFFLOAD_LEN;

use super::{FLOATING, GATEWAY, GROUP, Operation, PREFIXES};
use crate::support::cluster::SECOND;
use crate::support::host::overlay;
use crate::support::tun::{Packet, icmp};

/// An EtherType for experiments.
const ETHER_TYPE: [u8; 2] = [0x88, 0xb5];
const BROADCAST: IpAddr = IpAddr::V4(Ipv4Addr::BROADCAST);

struct Sent {
    frame: Vec<u8>,
    from: usize,
    receivers: Vec<usize>,
}

#[derive(Default)]
pub struct Traffic {
    sent: BTreeMap<u32, Sent>,
    /// Each packet that has yet to arrive, with the host that it must reach. None is any host.
    due: Vec<(u32, Option<usize>)>,
    pub arrivals: Vec<u32>,
}

impl Traffic {
    /// Stops expecting the packets that a host's TUN was given, because its daemon is stopping.
    pub fn excuse(&mut self, from: usize) {
        self.due.retain(|(serial, _)| self.sent[serial].from != from);
    }
}

fn mac(address: IpAddr) -> [u8; 6] {
    match address {
        BROADCAST => [0xff; 6],
        GROUP => [1, 0, 0x5e, 0x7c, 0, 1],
        IpAddr::V4(address) => [2, 0, 0, 0, 0, address.octets()[3]],
        IpAddr::V6(_) => unreachable!("the packets are IPv4"),
    }
}

impl Operation {
    /// Queues a packet for a host, a group, all hosts, the first prefix or the floating address.
    pub(super) fn offer_any(&mut self, from: usize) {
        if self.machines[from].is_stopping {
            return;
        }
        let listens = |&it: &usize| {
            self.is_ethernet || self.machines[it].groups.as_ref().is_none_or(|it| !it.is_empty())
        };
        let settings = &self.machines[from].settings;
        let is_gateway = from == GATEWAY || settings.advertise.contains(&PREFIXES[0]);
        let (to, receivers) = match self.rng.usize(..10) {
            0 => (BROADCAST, self.others(from).map(Some).collect()),
            1 => (GROUP, self.others(from).filter(listens).map(Some).collect()),
            2 | 3 if !self.is_ethernet && !is_gateway => (PREFIXES[0].addr(), vec![None]),
            4 | 5 if !self.is_ethernet && !self.holders.contains(&from) => (FLOATING, vec![None]),
            _ => {
                let to = (from + self.rng.usize(1..self.hosts().len())) % self.hosts().len();
                (overlay(to), vec![Some(to)])
            }
        };
        let serial = self.offer(from, to);
        if !self.has_faults {
            self.traffic.due.extend(receivers.into_iter().map(|host| (serial, host)));
        }
    }

    /// Queues a packet, and returns its serial number.
    pub(super) fn offer(&mut self, from: usize, to: IpAddr) -> u32 {
        let packet = Packet { to, flow: self.rng.u16(..4), ..self.cluster.packet(from, from, 100) };
        let mut frame = packet.frame();
        if self.is_ethernet {
            let header = [&mac(to)[..], &mac(packet.from), &ETHER_TYPE].concat();
            frame.splice(OFFLOAD_LEN..OFFLOAD_LEN, header);
        }
        let lane = usize::from(packet.flow) % self.cluster.hosts[from].lanes();
        self.cluster.tun(from, lane).waiting.push_back(frame.clone());
        self.traffic.sent.insert(packet.serial, Sent { frame, from, receivers: Vec::new() });
        self.note(format!("  packet {} from {from} to {to}", packet.serial));
        packet.serial
    }

    pub(super) fn has_arrived(&self, serial: u32, host: usize) -> bool {
        self.traffic.sent[&serial].receivers.contains(&host)
    }

    /// Checks what has come out of the TUNs: unchanged, once, and without faults no ICMP error.
    pub(super) fn collect(&mut self) {
        for host in self.hosts() {
            for frame in self.cluster.delivered(host) {
                let serial = Packet::serial_of(&frame);
                if self.is_ethernet && frame[OFFLOAD_LEN + 12..][..2] != ETHER_TYPE {
                    // The frame only shows where a MAC address is.
                    continue;
                }
                if !self.is_ethernet && icmp(&frame).is_some() {
                    assert!(self.has_faults, "host {host} refused packet {serial}");
                    continue;
                }
                let traffic = &mut self.traffic;
                let sent = traffic.sent.get_mut(&serial).expect("a packet that was sent");
                assert!(frame == sent.frame, "packet {serial} was changed");
                assert!(!sent.receivers.contains(&host), "host {host} got packet {serial} twice");
                sent.receivers.push(host);
                traffic.due.retain(|it| it.0 != serial || it.1.is_some_and(|to| to != host));
                traffic.arrivals.push(serial);
            }
        }
    }

    pub(super) fn expect_deliveries(&mut self) {
        let have_arrived = self.run_until(10 * SECOND, |this| this.traffic.due.is_empty());
        assert!(have_arrived, "these packets were lost: {:?}", self.traffic.due);
    }
}
