//! Keeping a device's buffers, queues and interrupts on its NUMA node.

use std::io;

use crate::buffer::Region;
use crate::config::Tuning;
use crate::fabric::Device;
use crate::host::{cpu, numa};
use crate::warnings::Warnings;

#[derive(Default)]
pub(super) struct Placement {
    /// Why memory could not be placed. It stays, as that memory may.
    pub warning: Warnings,
}

impl Placement {
    pub fn place(&mut self, region: &Region, device: &Device) {
        self.attempt(device, |node| numa::place(region, node));
    }

    /// Places the queues that are made while the result lives.
    pub fn near(&mut self, device: &Device) -> Option<numa::Preference> {
        self.attempt(device, numa::Preference::new)
    }

    fn attempt<T>(&mut self, device: &Device, call: impl Fn(usize) -> io::Result<T>) -> Option<T> {
        let node = device.numa_node?;
        let warn = |error: io::Error| {
            let fix = match error.kind() {
                io::ErrorKind::PermissionDenied => "give the container CAP_SYS_NICE",
                _ => "allow the daemon that node's memory",
            };
            self.warning.set([format!(
                "cannot put buffers on NUMA node {node}, near {}, which costs speed: {error}; {fix}",
                device.name
            )]);
        };
        call(node).map_err(warn).ok()
    }
}

pub(super) fn completion_vector(lane: usize, tuning: &Tuning, device: &Device) -> usize {
    let local = device.numa_node.and_then(|node| cpu::of_node(node).ok());
    cpu::completion_vector(lane, &tuning.cpus, &local.unwrap_or_default())
}
